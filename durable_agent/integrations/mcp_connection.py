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
# Loops are kept by process id, because a fork inherits no thread, and must not use or close its parent's pipes.
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_links: set["_Link"] = set()


def submit(body: Coroutine[Any, Any, T]) -> Future[T]:
    """Run a coroutine on the event loop that this process's connections share, starting the loop if necessary."""
    if os.getpid() not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(os.getpid(), loop) is loop:
            threading.Thread(target=loop.run_forever, name="durable-agent mcp", daemon=True).start()
            atexit.register(lambda: wait([submit(_close(None))], _EXIT_SECONDS))
        else:
            loop.close()
    return asyncio.run_coroutine_threadsafe(body, _loops[os.getpid()])


class Connection:
    """A lasting connection to one server, which replaces its `_Link` as needed. Run its coroutines through `submit`."""

    def __init__(self, transport: Transport, label: str, timeout: float, *, is_process: bool) -> None:
        self.transport, self.label, self.timeout, self.is_process = transport, label, timeout, is_process
        self._link: _Link | None = None

    async def use(self, request: Callable[[ClientSession], Awaitable[T]], patience: float) -> T:
        """Make the request at most once, waiting up to `patience` seconds for a live session.

        Raise `NotAppliedError` if no server answered in time, in which case the request was not made.
        """
        last_moment = anyio.current_time() + patience
        while True:
            deadline = min(last_moment, anyio.current_time() + self.timeout)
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
                elif not await self._is_alive(link, deadline, last_moment):
                    link.retired = True
                    continue
                assert link.session
                return await request(link.session)
            finally:
                link.users -= 1
                link.stop_if_unused()

    async def _is_alive(self, link: "_Link", deadline: float, last_moment: float) -> bool:
        """Return True if the link's server answers, and False if the link should be replaced.

        Silence over a network may mean a dead connection. A process that has died closes its pipe instead, so a silent
        process is only busy, and this raises `NotAppliedError`. Ending the process could cut an effect in half, and a
        second one would not share its state.
        """
        now = anyio.current_time()
        with anyio.move_on_after(last_moment - now if self.is_process else (deadline - now) / 2):
            return await link.answers()
        if self.is_process:
            raise NotAppliedError(f"The MCP server {self.label} is running, but was too busy to take the call.")
        log.info("The MCP server %s is silent, so it is connected anew", self.label)
        return False

    async def close(self) -> None:
        await _close(self)


class _Link:
    """One MCP session, and for a command also its process. A retired link takes no new requests."""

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

    async def answers(self) -> bool:
        """Return True if the server answers a harmless request.

        Without this check, a call to a server that died while idle would look like a call that killed it, and be a
        doubt.
        """
        assert self.session
        try:
            await self.session.list_tools()  # Newer versions of the protocol have no ping.
        except Exception:
            log.info("The MCP server %s is gone, so it is connected anew", self.owner.label, exc_info=True)
            return False
        return True

    def stop_if_unused(self) -> None:
        """Close a retired link once it has no users. Closing it during a call would leave that call in doubt."""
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
    """Return the server's tools from all pages of its list."""
    tools: dict[str, Tool] = {}
    cursor, seen = None, set[str | None]()
    while cursor not in seen:
        seen.add(cursor)
        page = await session.list_tools(params=PaginatedRequestParams(cursor=cursor))
        tools |= {listed.name: listed for listed in page.tools}
        cursor = page.next_cursor
    return list(tools.values())


async def _close(owner: Connection | None) -> None:
    """Close the links of one connection, or of all if `owner` is None, once their calls have ended."""
    links = [link for link in _links if link.pid == os.getpid() and owner in (None, link.owner)]
    for link in links:
        link.retired = True
        link.stop_if_unused()
    if links:
        await asyncio.wait([link.task for link in links])


def _cause(error: BaseException) -> str:
    """Return the name of the error's type.

    Its message is left out, since it may carry a URL and a model may read this.
    """
    if isinstance(error, BaseExceptionGroup):
        return _cause(error.exceptions[0])
    if isinstance(error, MCPError):
        return type(error.__cause__ or error).__name__
    return type(error).__name__
