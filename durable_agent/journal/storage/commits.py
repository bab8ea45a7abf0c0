"""How the news of a commit reaches the tasks that wait for it."""

import asyncio
import os
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Any

_WAKE_AT_ONCE = 20
"""Tasks woken in one turn of a loop. Thousands share a commit, and would stall whatever else the loop serves."""
_LONGEST_HOLD = 0.05
"""Seconds that news may wait for the writer's next sync. That is enough for the transitions of hundreds of runs."""

News = tuple["Commit", Any, BaseException | None]

_mailboxes: weakref.WeakValueDictionary[int, "Mailbox"] = weakref.WeakValueDictionary()


class Commit(asyncio.Future[Any]):
    """What one task awaits for a queued write. The write happens whatever becomes of that task."""

    def __init__(self, mailbox: "Mailbox") -> None:
        super().__init__(loop=mailbox.loop)
        self.mailbox = mailbox
        self._resume: tuple[Context, Callable[..., object]] | None = None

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


class _Pipe:
    """Closed when nobody holds it. Any sooner, a writer might write to another file that has got its number."""

    def __init__(self) -> None:
        self.bell, self.button = ends = os.pipe()
        os.set_blocking(self.bell, False)
        for end in ends:
            weakref.finalize(self, os.close, end).atexit = False


class Mailbox:
    """Where writer threads leave one loop's news.

    `call_soon_threadsafe` would do, but the loop empties its own pipe after the callback. By then the task has
    queued its next write, and the two threads would pass the GIL to and fro.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.busy = False
        """Tasks are being woken, or were in this turn of the loop."""
        self._news: deque[News] = deque()
        pipe = _Pipe()
        self._pipe: _Pipe | None = pipe
        # The loop would otherwise keep the context variables of its first run alive.
        Context().run(loop.add_reader, pipe.bell, self._open, pipe.bell)

    @classmethod
    def of_running_loop(cls) -> "Mailbox":
        loop = asyncio.get_running_loop()
        if mailbox := _mailboxes.get(id(loop)):
            return mailbox
        # An exception that somebody keeps may hold the mailbox of a closed loop, and would hold its descriptors.
        for reference in _mailboxes.valuerefs():
            if (old := reference()) and old.loop.is_closed():
                old._pipe = None
                _mailboxes.pop(id(old.loop), None)
        return _mailboxes.setdefault(id(loop), cls(loop))

    def post(self, news: list[News]) -> None:
        if pipe := self._pipe:
            self._news += news
            os.write(pipe.button, b"!")

    def hold(self, news: list[News]) -> Callable[[], None]:
        """Returns what posts the news. The loop soon calls that itself, since the writer may have to wait."""
        unposted = [news]

        def post() -> None:
            with suppress(IndexError):
                self.post(unposted.pop())

        with suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(self.loop.call_later, _LONGEST_HOLD, post)
        return post

    def _open(self, bell: int) -> None:
        try:
            os.read(bell, 256)
        except BlockingIOError:  # A loop that SystemExit has cut short calls twice for one ring.
            return
        if self.busy:
            return
        if getattr(self.loop, "_nest_patched", False):
            # Under nest_asyncio a task may run the loop again, which cannot enter this callback a second time.
            self.busy = True
            self.loop.call_soon(self._wake_some)
        elif len(self._news) == 1:
            Commit.settle(*self._news.popleft())
        else:
            self._wake_some()

    def _wake_some(self) -> None:
        self.busy = bool(self._news)
        if self.busy:
            self.loop.call_soon(self._wake_some)  # First, in case a task raises KeyboardInterrupt.
            for _ in range(_WAKE_AT_ONCE):
                if self._news:
                    Commit.settle(*self._news.popleft())
