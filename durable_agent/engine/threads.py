"""Threads for sync tools and hooks.

A hung tool keeps its thread for ever. So these are daemons, which cannot hold up the exit as an executor's
would, and there is no limit to them, so that hung ones starve nobody.
"""

import contextvars
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
_Inbox = queue.SimpleQueue[Callable[[], None]]

_IDLE_SECONDS = 2.0
_idle: dict[_Inbox, bool] = {}
os.register_at_fork(after_in_child=_idle.clear)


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


def _serve(inbox: _Inbox) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS)()
        except queue.Empty:
            if _idle.pop(inbox, False):
                return
