"""Threads for sync tools and hooks, and the way for blocking code to run a coroutine.

A hung tool keeps its thread for ever. So these threads are daemons, which cannot hold up the exit as an executor's
would, and their number is not limited, so that hung ones starve nobody.
"""

import asyncio
import contextvars
import math
import os
import queue
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from durable_agent.engine.runtime.shared_loop import SharedLoop
from durable_agent.errors import DurableAgentError

T = TypeVar("T")
_Inbox = queue.SimpleQueue[Callable[[], None]]

_IDLE_SECONDS = 2.0
_idle: dict[_Inbox, bool] = {}
os.register_at_fork(after_in_child=_idle.clear)

_TURN_SECONDS = 0.05
_LOOP_PATIENCE = 5.0
_loop_number = contextvars.ContextVar("loop_number", default=0)
"""The number of the enclosing run's shared loop, which also serves a run that one of its sync tools starts."""


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Start the function in a thread, with the caller's context variables."""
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
        # Mark the thread idle before reporting, so that the caller's next function finds it.
        _idle[inbox] = True
        report(value)

    inbox.put(job)
    return future


def block_on(body: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine from blocking code, on the shared loop.

    An exception in the waiting thread, such as Ctrl-C's, cancels the coroutine and is raised once that has ended.
    """
    running = asyncio._get_running_loop()
    # An async tool that makes a blocking call holds up its own loop, which therefore cannot serve the call.
    number = running.number + 1 if isinstance(running, SharedLoop) else _loop_number.get()
    outcome: Future[T] = Future()
    try:
        _refuse_greenlets()
        while not _see_through(SharedLoop.numbered(number), body, outcome):
            number, outcome = number + 1, Future()
        return outcome.result()
    finally:
        if outcome.cancel():  # It has not started, and now it never will.
            body.close()


def _see_through(loop: SharedLoop, body: Coroutine[Any, Any, T], outcome: Future[T]) -> bool:
    """Wait until `outcome` is settled. Return False, with `body` not started, if blocking code holds up the loop."""
    interrupt: Future[None] = Future()

    async def attend() -> None:
        if outcome.set_running_or_notify_cancel():
            _loop_number.set(loop.number)
            try:
                outcome.set_result(await until(interrupt, body))
            except BaseException as error:
                outcome.set_exception(error)

    try:
        loop.callers.add(outcome)
        loop.submit(attend)
        # Whatever holds up the loop may be waiting for this very thread, or may hang for good.
        if not _wait(outcome, _LOOP_PATIENCE) and outcome.cancel():
            return False
        return _wait(outcome)
    finally:
        loop.callers.discard(outcome)
        # Otherwise the run would go on to its next effect behind the back of whoever stopped it.
        if not outcome.cancel() and not outcome.done():
            interrupt.set_result(None)
            _wait(outcome)


def _wait(outcome: Future[T], seconds: float = math.inf) -> bool:
    """Wait in short turns, because a signal that the kernel hands to another thread does not wake this one."""
    while seconds > 0:
        with suppress(TimeoutError):
            outcome.exception(_TURN_SECONDS)
            return True
        seconds -= _TURN_SECONDS
    return False


def _refuse_greenlets() -> None:
    """Raise if threads are greenlets. They would all share the one running loop that asyncio allows a thread."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if (gevent and gevent.is_module_patched("threading")) or (eventlet and eventlet.is_monkey_patched("thread")):
        raise DurableAgentError(
            "gevent or eventlet has replaced this process's threads with greenlets, and a run needs real threads. "
            "Nothing was run. Use gunicorn's --worker-class gthread or Celery's --pool prefork, or leave the run "
            "to a worker in a process that is not monkey-patched."
        )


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
