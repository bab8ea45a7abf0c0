"""Calls a user's function, sync or async, under a deadline."""

import asyncio
import inspect
import math
import signal
import traceback
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import partial
from types import AsyncGeneratorType
from typing import Any

import anyio

from durable_agent.engine.runtime.threads import in_thread
from durable_agent.errors import NotAppliedError, ToolTimeout
from durable_agent.tools.definition import is_async
from durable_agent.tools.plain_data import FINISHED
from durable_agent.tools.results import loaded


class Exited(Exception):
    """A user's function has tried to end the process, as argparse does. That is a failure like any other."""


class Invocation:
    """One call of a function, made on the event loop if `on_loop` and otherwise in a thread."""

    def __init__(self, function: Callable[[], Any], on_loop: bool, timeout: timedelta | None) -> None:
        self._function = function
        self._on_loop = on_loop
        self._timeout = timeout.total_seconds() if timeout else math.inf
        self.thread: Future[Any] | None = None
        """The future of the function's thread. If it is still set after `run`, nobody waits for that thread."""

    async def run(self) -> Any:
        """Call the function and return its result. Raise `ToolTimeout` at the deadline."""
        deadline = asyncio.get_running_loop().time() + self._timeout
        try:
            value = self._function() if self._on_loop else await self._run_in_thread(deadline)
            return await self._await(value, deadline) if _is_pending(value) else value
        except SystemExit as error:
            if _is_from_a_signal(error):
                raise
            raise Exited(f"It called sys.exit({error.code!r}).") from error

    async def _await(self, value: Any, deadline: float) -> Any:
        # Unlike asyncio.timeout, anyio's scope cancels again if the function swallows the cancellation. It also shows
        # the function its deadline, and fails one that leaves open a scope which could cut off a later effect.
        with anyio.CancelScope(deadline=deadline):
            while _is_pending(value):
                value = await value
            return value
        raise self._overdue()

    async def _run_in_thread(self, deadline: float) -> Any:
        # asyncio.wrap_future would not do: it cannot carry a StopIteration, and would never wake.
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(woken.set)

        try:
            thread = self.thread = in_thread(self._function)
        except RuntimeError as error:
            raise NotAppliedError("No thread could be started for it.") from error
        thread.add_done_callback(wake)
        alarm = loop.call_at(deadline, woken.set) if deadline < math.inf else None
        try:
            await woken.wait()
        finally:
            if alarm:
                alarm.cancel()
        if not thread.done():
            raise self._overdue()
        self.thread = None
        return thread.result()

    def _overdue(self) -> ToolTimeout:
        return ToolTimeout(f"The attempt passed its deadline of {self._timeout:g} s.")


def _is_pending(value: Any) -> bool:
    return type(value) not in FINISHED and inspect.isawaitable(value)


def _is_from_a_signal(error: SystemExit) -> bool:
    """Return True if a signal handler raised the exit, as a server's does in whatever async tool is running."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def to_the_end(function: Callable[[], Any]) -> Any:
    """Call a tool, and also finish a generator or a future that it returns, whose work may yet fail."""
    return _drained(function())


def _drained(value: Any) -> Any:
    if type(value) in FINISHED:
        return value
    if inspect.isawaitable(value):
        return _Awaited(value)
    if isinstance(value, Future):
        return _Awaited(asyncio.wrap_future(value)) if asyncio._get_running_loop() else _drained(value.result())
    if isinstance(value, AsyncGeneratorType):
        return _items(value)
    return loaded(value)


class _Awaited:
    """Awaits a tool's awaitable. Unlike a coroutine, it can close that awaitable even if it was never started."""

    __slots__ = ("_awaitable",)

    def __init__(self, awaitable: Any) -> None:
        self._awaitable = awaitable

    def close(self) -> None:
        getattr(self._awaitable, "close", lambda: None)()

    def __await__(self) -> Any:
        return self._result().__await__()

    async def _result(self) -> Any:
        return _drained(await self._awaitable)


async def _items(source: AsyncIterator[Any]) -> list[Any]:
    return [item async for item in source]


async def call_hook(hook: Callable[..., Any], timeout: timedelta | None, *args: Any) -> Any:
    """Call a user's sync or async function under a deadline, and return its result."""
    return await Invocation(partial(hook, *args), is_async(hook), timeout).run()
