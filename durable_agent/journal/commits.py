"""How the news of a commit reaches the tasks that wait for it."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import Any

_WAKE_AT_ONCE = 10
"""Tasks woken in one turn of a loop. Thousands share a commit, and would stall whatever else the loop serves."""


class Commit(asyncio.Future[Any]):
    """What one task awaits for a queued write. The write happens whatever becomes of that task."""

    _resume: tuple[Context, Callable[..., object]] | None = None

    def add_done_callback(self, fn: Callable[..., object], /, *, context: Context | None = None) -> None:
        self._resume = Context() if context is None else context, fn

    def cancel(self, msg: Any = None) -> bool:
        """The task must learn the result, so its cancellation arrives only with that."""
        return False

    def settle(self, result: Any, error: BaseException | None) -> None:
        """The task goes on within this call. An ordinary future would cost it another turn of the loop."""
        if error:
            self.set_exception(error)
        else:
            self.set_result(result)
        if resume := self._resume:
            self._resume = None
            resume[0].run(resume[1], self)


Answer = tuple[Commit, Any, BaseException | None]


class Waker:
    def __init__(self) -> None:
        self.waking: dict[asyncio.AbstractEventLoop, deque[Answer]] = {}
        """The answers that each loop has yet to hand out."""

    def wake(self, loop: asyncio.AbstractEventLoop, answers: list[Answer]) -> None:
        """Runs in the loop. Answers join the end of those that it is still handing out."""
        if loop in self.waking:
            self.waking[loop] += answers
        elif len(answers) == 1:
            Commit.settle(*answers[0])
        else:
            self.waking[loop] = deque(answers)
            self._wake_some(loop)

    def _wake_some(self, loop: asyncio.AbstractEventLoop) -> None:
        if answers := self.waking[loop]:
            loop.call_soon(self._wake_some, loop)  # First, in case a task below raises KeyboardInterrupt.
            for _ in range(_WAKE_AT_ONCE):
                if answers:
                    Commit.settle(*answers.popleft())
        else:
            del self.waking[loop]
