"""A connection to an MCP server that is replaced when it dies, and that knows whether a request was sent.

The SDK's client must be entered and left by one task, and it cancels that task when its transport fails. So it lives
on a loop of its own, where it can take no run down with it, and where it outlasts the loop of each blocking call.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import anyio
from mcp import Client, ClientSession, MCPError
from mcp.types import PaginatedRequestParams, Tool

from durable_agent.errors import NotAppliedError
from durable_agent.logs import logger

log = logger(__name__)
T = TypeVar("T")
Transport = Callable[[], AbstractAsyncContextManager[Any]]

_EXIT_SECONDS = 10
# By process id: a fork inherits no thread, and must neither use nor close its parent's pipes.
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_links: set["_Link"] = set()


def submit(body: Coroutine[Any, Any, T]) -> Future[T]:
    """Run it on the loop of the connections."""
    if os.getpid() not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(os.getpid(), loop) is loop:
            threading.Thread(target=loop.run_forever, name="durable-agent mcp", daemon=True).start()
            atexit.register(lambda: wait([submit(_close(None))], _EXIT_SECONDS))
        else:
            loop.close()
    return asyncio.run_coroutine_threadsafe(body, _loops[os.getpid()])


class Connection:
    """Its coroutines run through `submit`."""

    def __init__(self, transport: Transport, label: str, timeout: float) -> None:
        self.transport, self.label, self.timeout = transport, label, timeout
        self._link: _Link | None = None

    async def use(self, request: Callable[[ClientSession], Awaitable[T]], patience: float) -> T:
        """Make the request once. `NotAppliedError` means that no server answered in time, so it was not made."""
        deadline = anyio.current_time() + min(patience, self.timeout)
        while True:
            if not self._link or self._link.retired or self._link.pid != os.getpid():
                self._link = _Link(self)
            link = self._link
            link.users += 1
            try:
                if not link.settled.is_set():
                    with anyio.CancelScope(deadline=deadline):
                        await link.settled.wait()
                    if not link.session:
                        raise NotAppliedError(f"The MCP server {self.label} could not be reached ({link.problem}).")
                elif not await link.answers((deadline - anyio.current_time()) / 2):
                    link.retired = True
                    continue
                assert link.session
                return await request(link.session)
            finally:
                link.users -= 1
                link.stop_if_unused()

    async def close(self) -> None:
        await _close(self)


class _Link:
    """One session, and for stdio one process."""

    def __init__(self, owner: Connection) -> None:
        self.owner, self.pid = owner, os.getpid()
        self.session: ClientSession | None = None
        self.problem = "it did not answer in time"
        self.settled = asyncio.Event()
        self.users, self.retired = 0, False
        self._stop = asyncio.Event()
        self.task = asyncio.create_task(self._live())
        _links.add(self)
        self.task.add_done_callback(lambda _: _links.discard(self))

    async def answers(self, seconds: float) -> bool:
        """A request to a server that died while idle would look just like one that it died of, and be a doubt."""
        assert self.session
        try:
            with anyio.fail_after(seconds):
                await self.session.list_tools()  # Newer versions of the protocol have no ping.
        except Exception:
            log.info("The MCP server %s is gone, so it is connected anew", self.owner.label, exc_info=True)
            return False
        return True

    def stop_if_unused(self) -> None:
        """Closing under a call in flight would turn it into a doubt."""
        if self.retired and not self.users:
            self._stop.set()

    async def _live(self) -> None:
        try:
            with anyio.fail_after(self.owner.timeout) as connecting:
                # A result that breaks its own schema still proves that the effect happened.
                async with Client(self.owner.transport(), cache=None, validate_tool_results=False) as client:
                    await list_tools(client.session)  # The SDK learns from it which arguments go into headers.
                    connecting.deadline = float("inf")
                    self.session = client.session
                    self.settled.set()
                    await self._stop.wait()
        except Exception as error:
            log.warning("The connection to the MCP server %s failed", self.owner.label, exc_info=True)
            self.problem = _cause(error)
        finally:
            self.retired = True
            self.settled.set()


async def list_tools(session: ClientSession) -> list[Tool]:
    tools: dict[str, Tool] = {}
    cursor, seen = None, set[str | None]()
    while cursor not in seen:
        seen.add(cursor)
        page = await session.list_tools(params=PaginatedRequestParams(cursor=cursor))
        tools |= {listed.name: listed for listed in page.tools}
        cursor = page.next_cursor
    return list(tools.values())


async def _close(owner: Connection | None) -> None:
    links = [link for link in _links if link.pid == os.getpid() and owner in (None, link.owner)]
    for link in links:
        link.retired = True
        link.stop_if_unused()
    if links:
        await asyncio.wait([link.task for link in links])


def _cause(error: BaseException) -> str:
    """Types and codes only: a model may read this, and messages carry URLs."""
    if isinstance(error, BaseExceptionGroup):
        return _cause(error.exceptions[0])
    if isinstance(error, MCPError):
        return type(error.__cause__ or error).__name__
    return type(error).__name__
