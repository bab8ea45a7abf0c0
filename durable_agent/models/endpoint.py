"""Where requests go, and the SDK client that takes them there from the running event loop.

A connection belongs to the loop that opened it. So each loop has one pool, which all models share and
which closes with the loop; a model owns nothing that needs closing.
"""

import asyncio
import functools
import importlib
import os
import re
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

import anyio
import anyio.to_thread

from durable_agent import credentials
from durable_agent.errors import InvalidInputError, ModelError

if TYPE_CHECKING:
    from openai import AsyncOpenAI

_OPENAI = "https://api.openai.com/v1"
_NO_KEY = "no-api-key"  # The SDK insists on a key even where the server wants none.


class Endpoint:
    """The errors here quote no value, because any of them may hold a credential."""

    def __init__(self, base_url: str | None, api_key: str | None, client: "AsyncOpenAI | None") -> None:
        if client is not None:
            from openai import AsyncOpenAI

            if not isinstance(client, AsyncOpenAI):
                raise InvalidInputError(
                    f"client must be an AsyncOpenAI or AsyncAzureOpenAI; got {type(client).__name__}."
                )
            if base_url is not None or api_key is not None:
                raise InvalidInputError("A client has its own base_url and api_key: pass either it or them.")
        self._base_url = None if base_url is None else _checked_url(str(base_url), "base_url")
        self._api_key = None if api_key is None else _checked_key(api_key, "api_key")
        self._client = client

    async def client(self) -> "AsyncOpenAI":
        pool = await _pool_of_this_loop()
        if self not in pool.clients:
            async with pool.lock:
                if self not in pool.clients:
                    # Importing the SDK and loading certificates would stall the loop.
                    pool.clients[self] = await anyio.to_thread.run_sync(self._build, pool, limiter=pool.thread)
        return pool.clients[self]

    def _build(self, pool: "_Pool") -> "AsyncOpenAI":
        from openai import AsyncOpenAI

        if self._client is None:
            url = self._base_url or _checked_url(os.getenv("OPENAI_BASE_URL") or _OPENAI, "OPENAI_BASE_URL")
            key = self._api_key or _checked_key(os.getenv("OPENAI_API_KEY", ""), "OPENAI_API_KEY")
            if not key and urlsplit(url).hostname == urlsplit(_OPENAI).hostname:
                raise ModelError(
                    "There is no API key for OpenAI. Set OPENAI_API_KEY or pass api_key; "
                    "for a local server, set OPENAI_BASE_URL or pass base_url."
                )
            return AsyncOpenAI(base_url=url, api_key=key or _NO_KEY, max_retries=0, http_client=pool.http())
        # The SDK makes this class only when it was given no http_client, so there are no settings to lose.
        if type(self._client._client).__name__ == "AsyncHttpxClientWrapper":
            return self._client.with_options(max_retries=0, http_client=pool.http())
        # The user's own transport may outlive this loop, so no connection of this loop may stay in it.
        return self._client.with_options(max_retries=0, default_headers={"Connection": "close"})


def provider_of(client: "AsyncOpenAI") -> str:
    """The address without credentials or query: fit for the journal."""
    url = urlsplit(str(client.base_url))
    return url.netloc.rpartition("@")[2] + url.path.rstrip("/")


def redact(text: str, client: "AsyncOpenAI", request: Any) -> str:
    """Remove the credentials that a provider or proxy may have quoted.

    `request` is the HTTP library's, or None if none was made. Only it has a token that was fetched for the occasion.
    """
    sent = [*request.headers.multi_items(), *request.url.params.multi_items()] if request else []
    own = client.api_key, client.base_url.password, getattr(client, "_azure_ad_token", None)
    return credentials.redact(text, *own, *credentials.in_request(sent))


def _checked_url(text: str, field: str) -> str:
    url = text.strip().rstrip("/")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise InvalidInputError(f"{field} must be an http:// or https:// URL, such as http://localhost:11434/v1.")
    return url.removesuffix("/chat/completions").removesuffix("/responses")


def _checked_key(key: object, field: str) -> str:
    if not isinstance(key, str) or not re.fullmatch("[ -~]*", key.strip()):
        raise InvalidInputError(f"{field} must be one line of ASCII text. Copy the key again.")
    return key.strip()


@functools.lru_cache(maxsize=1)
def _trust(*environment: str | None) -> Any:
    """The HTTP library's default TLS context. Loading certificates would cost each blocking call more than its run."""
    from openai import DefaultAsyncHttpxClient

    # The SDK's versions are built on different libraries, which trust different stores.
    client = next(base for base in DefaultAsyncHttpxClient.__mro__ if base.__name__ == "AsyncClient")
    return importlib.import_module(client.__module__.partition(".")[0]).create_ssl_context()


class _Pool:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.clients: WeakKeyDictionary[Endpoint, AsyncOpenAI] = WeakKeyDictionary()
        self.lock = anyio.Lock()
        self.thread = anyio.CapacityLimiter(1)  # Its own, so a host with no spare thread still gets replies.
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
        """Closing its suspended generators is the only notice a loop gives that it is ending."""
        try:
            yield
        finally:
            _pools.pop(loop, None)
            if self._http is not None and not loop.is_closed():
                await self._http.aclose()


_pools: dict[asyncio.AbstractEventLoop, _Pool] = {}


async def _pool_of_this_loop() -> _Pool:
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        for other in _pools.copy():
            if other.is_closed():  # Closed by hand, without that notice.
                _pools.pop(other, None)
        _pools[loop] = _Pool(loop)
        await anext(_pools[loop].lifetime)
    return _pools[loop]
