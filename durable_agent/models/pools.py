"""The connections and SDK clients of each event loop.

A connection belongs to the loop that opened it. So each loop has one pool, which all models share and
which closes with the loop; a model owns nothing that needs closing.
"""

import asyncio
import functools
import importlib
import os
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import anyio
import anyio.to_thread

T = TypeVar("T")

NO_KEEP_ALIVE = {"Connection": "close"}
"""The header for a user's own transport, which may outlive this loop and so must keep no connection of it."""


async def client_of(owner: object, build: Callable[["Pool"], T]) -> T:
    """Return the owner's client for the running loop. On first use, `build` makes it in a thread."""
    pool = await _pool_of_this_loop()
    if owner not in pool.clients:
        async with pool.lock:
            if owner not in pool.clients:
                # Importing an SDK and loading certificates would stall the loop.
                pool.clients[owner] = await anyio.to_thread.run_sync(build, pool, limiter=pool.thread)
    client: T = pool.clients[owner]
    return client


@functools.lru_cache(maxsize=1)
def _trust(*environment: str | None) -> Any:
    """Return the HTTP library's default TLS context. The arguments serve only as the cache's key.

    Each blocking call has a new loop, and loading the certificates again would cost more than its run.
    """
    from openai import DefaultAsyncHttpxClient

    # The SDK's versions are built on different libraries, which trust different stores.
    client = next(base for base in DefaultAsyncHttpxClient.__mro__ if base.__name__ == "AsyncClient")
    return importlib.import_module(client.__module__.partition(".")[0]).create_ssl_context()


class Pool:
    """One event loop's HTTP connections, and the SDK clients that use them."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.clients: WeakKeyDictionary[object, Any] = WeakKeyDictionary()
        self.lock = anyio.Lock()
        # The pool has its own limiter, so that an application with no spare thread still gets replies.
        self.thread = anyio.CapacityLimiter(1)
        self.lifetime = self._until_shutdown(loop)
        self._http: Any = None

    def http(self) -> Any:
        if self._http is None:
            from http.cookiejar import CookieJar, DefaultCookiePolicy

            from openai import DefaultAsyncHttpxClient

            # Models with different keys share the pool, so it must remember no cookies.
            cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
            trust = _trust(os.getenv("SSL_CERT_FILE"), os.getenv("SSL_CERT_DIR"))
            self._http = DefaultAsyncHttpxClient(cookies=cookies, verify=trust)
        return self._http

    async def _until_shutdown(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
        """Close the pool when the loop ends. The only notice that a loop gives is closing its suspended generators."""
        try:
            yield
        finally:
            _pools.pop(loop, None)
            if self._http is not None and not loop.is_closed():
                await self._http.aclose()


_pools: dict[asyncio.AbstractEventLoop, Pool] = {}


async def _pool_of_this_loop() -> Pool:
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        for other in _pools.copy():
            if other.is_closed():  # The loop was closed without shutting down its generators.
                _pools.pop(other, None)
        _pools[loop] = Pool(loop)
        await anext(_pools[loop].lifetime)
    return _pools[loop]
