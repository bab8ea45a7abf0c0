"""Threads for sync tools, hooks and blocking callers.

A hung tool keeps its thread for ever. So these are daemons, which cannot hold up the exit as an executor's
would, and there is no limit to them, so that hung ones starve nobody.
"""

import asyncio
import contextvars
import os
import queue
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import closing
from typing import Any, TypeVar

T = TypeVar("T")
_Inbox = queue.SimpleQueue[Callable[[], None]]

_IDLE_SECONDS = 2.0
_idle: dict[_Inbox, bool] = {}
os.register_at_fork(after_in_child=_idle.clear)


class _Loop(asyncio.SelectorEventLoop):
    """Keeps the real clock. Under a test's frozen one, no backoff or deadline would ever end."""

    time = staticmethod(time.monotonic)


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Start the function with the caller's context variables."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    context = contextvars.copy_context()
    try:
        inbox, _ = _idle.popitem()
    except KeyError:
        inbox = _Inbox()
        threading.Thread(target=_serve, args=(inbox,), name="durable-agent tool", daemon=True).start()

    def job() -> None:
        report: Callable[[Any], None]
        try:
            value: Any = context.run(function)
            report = future.set_result
        except BaseException as error:
            value, report = error, future.set_exception
        # Idle before reporting, so that the caller's next function finds this thread.
        _idle[inbox] = True
        report(value)

    inbox.put(job)
    return future


def block_on(body: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine from blocking code. Ctrl-C cancels it, and is raised once it has ended."""
    if asyncio._get_running_loop():
        return block_on_another_thread(body)
    results: list[T] = []

    async def keep_result() -> None:
        # The task must not return it: restoring the Ctrl-C handler formats the task, with all that it returned.
        results.append(await body)

    # With a factory, the runner leaves the thread's current event loop as it was.
    with closing(body), asyncio.Runner(loop_factory=_Loop) as runner:
        runner.run(keep_result())
    return results.pop()


def block_on_another_thread(body: Coroutine[Any, Any, T]) -> T:
    """A thread that is running a loop already, as a notebook's is, cannot run another."""
    interrupt: Future[None] = Future()

    running: Future[T] | None = None
    try:
        running = in_thread(lambda: block_on(until(interrupt, body)))
        return running.result()
    finally:
        # Otherwise the run would go on to its next effect behind the back of whoever stopped it.
        if not (running and running.done()):
            interrupt.set_result(None)
            wait([running] if running else [])


async def until(stop: Future[None], body: Coroutine[Any, Any, T]) -> T:
    """Run `body`, and cancel it once another thread or a signal handler settles `stop`."""
    task = asyncio.create_task(body)
    asyncio.wrap_future(stop).add_done_callback(lambda _: task.cancel())
    return await task


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS)()
        except queue.Empty:
            if _idle.pop(inbox, False):
                return
