"""Tells what the branches of a replayed workflow are waiting for.

Unchanged code reaches every recorded step from the recorded outcomes, unless a lock, a sleep or a timeout is in its
way. To tell whether one is, the check runs on an event loop that notes each replay's tasks and timers.
"""

import asyncio
from contextvars import ContextVar
from typing import Any

_watching: ContextVar["Branches | None"] = ContextVar("branches", default=None)
_JOINING = ("wait", "wait_for", "TaskGroup", "as_completed", "_AsCompletedIterator")
"""The parts of asyncio in which a task only waits for other tasks, or for what it has passed to them."""


class Branches:
    """The tasks, threads and timers that one replayed workflow has started."""

    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()
        self.threads: list[asyncio.Future[Any]] = []
        self.timers: list[asyncio.TimerHandle] = []

    def watch(self) -> None:
        """From now on, note the tasks and timers that this task and those below it start."""
        _watching.set(self)

    def waits_for_no_step(self) -> bool:
        """Return whether some branch waits for something other than a step, such as a lock or a thread."""
        is_in_a_thread = not all(work.done() for work in self.threads)
        return is_in_a_thread or any(_waits_for_no_step(task) for task in self.tasks if not task.done())

    def has_timer(self) -> bool:
        now = asyncio.get_running_loop().time()
        return any(timer.when() > now and not timer.cancelled() for timer in self.timers)


class WatchedLoop(asyncio.SelectorEventLoop):
    """An event loop that adds each new task, thread and timer to the `Branches` that watches its creator."""

    def create_task(self, *args: Any, **kwargs: Any) -> "asyncio.Task[Any]":
        task: asyncio.Task[Any] = super().create_task(*args, **kwargs)
        if branches := _watching.get():
            branches.tasks.add(task)
            task.add_done_callback(branches.tasks.discard)
        return task

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        work = super().run_in_executor(executor, func, *args)
        if branches := _watching.get():
            branches.threads.append(work)
        return work

    def call_at(self, *args: Any, **kwargs: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        timer = super().call_at(*args, **kwargs)
        if branches := _watching.get():
            branches.timers.append(timer)
        return timer


def _waits_for_no_step(task: "asyncio.Task[Any]") -> bool:
    """Return whether the task waits for something other than a step or another task.

    A task waits inside asyncio's own code for locks, queues, sleeps, threads and sockets, but not for a step.
    """
    inner: Any = task.get_coro()
    while frame := getattr(inner, "cr_frame", None):
        if frame.f_globals.get("__name__", "").startswith("asyncio."):
            name = frame.f_code.co_qualname.partition(".")[0]
            if name not in _JOINING:
                return True
            if name != "wait_for":
                return False
        inner = inner.cr_await
    return False
