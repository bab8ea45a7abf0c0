"""Tells the callers of `Worker.result` and `Worker.events` that a run has changed, so that they need not each poll."""

import asyncio
from collections import deque
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress

from durable_agent.events import Event
from durable_agent.journal.queries import feed
from durable_agent.worker.reader import Reader

_LOOK_ANYWAY_SECONDS = 10.0
"""How long a caller waits for a signal before it reads the journal anyway.

The death of a run's owner changes no row, and a journal that cannot be read signals nothing.
"""


class Inbox:
    """The notifications for one caller that waits on a run."""

    def __init__(self, follows: bool) -> None:
        self.follows = follows
        """True if the caller wants every event, and not only the end of the run."""
        self.stale = True
        """True if the journal may hold something that the caller has not read."""
        self.bell = asyncio.Event()
        self.text: deque[tuple[int, Event]] = deque()
        """The pieces of streamed text, each with the seq of the journaled event that it follows."""

    async def wait(self) -> None:
        try:
            async with asyncio.timeout(_LOOK_ANYWAY_SECONDS):
                await self.bell.wait()
        except TimeoutError:
            self.stale = True
        self.bell.clear()

    def text_between(self, after: int, before: int) -> Iterator[Event]:
        """Remove and yield the text that was streamed between the events `after` and `before`.

        Older text is dropped, since the complete reply has been delivered already.
        """
        while self.text and self.text[0][0] < before:
            position, event = self.text.popleft()
            if position >= after:
                yield event


class Signals:
    """The inboxes of all callers that wait on a run of one worker."""

    def __init__(self) -> None:
        self._inboxes: dict[str, set[Inbox]] = {}
        self._wanted = asyncio.Event()
        self.closed = False

    @contextmanager
    def subscribed(self, run_id: str, *, follows: bool = False) -> Iterator[Inbox]:
        inbox = Inbox(follows)
        self._inboxes.setdefault(run_id, set()).add(inbox)
        self._wanted.set()
        try:
            yield inbox
        finally:
            self._inboxes[run_id].discard(inbox)
            if not self._inboxes[run_id]:
                del self._inboxes[run_id]

    def changed(self, run_id: str, *, followers_only: bool = False) -> None:
        """Wake the callers that wait on this run, so that they read the journal again."""
        for inbox in self._inboxes.get(run_id, ()):
            if inbox.follows or not followers_only:
                inbox.stale = True
                inbox.bell.set()

    def streamed(self, event: Event, position: int) -> None:
        """Pass streamed text to the run's followers. `position` is the seq of the event that it follows."""
        for inbox in self._inboxes.get(event.run_id, ()):
            if inbox.follows:
                inbox.text.append((position, event))
                inbox.bell.set()

    def close(self) -> None:
        self.closed = True
        for run_id in self._inboxes:
            self.changed(run_id)

    async def watch(self, read: Reader, local: Container[str]) -> None:
        """Poll the journal on behalf of every waiting caller, with one read for all of them.

        `local` holds the runs that this worker executes. Those signal their own end, so they are polled only for
        callers that want every event.
        """
        seen: dict[str, object] = {}
        while True:
            if not self._inboxes:
                self._wanted.clear()
                await self._wanted.wait()
            await asyncio.sleep(feed.POLL_SECONDS)
            watched = [
                run_id
                for run_id, inboxes in self._inboxes.items()
                if run_id not in local or any(inbox.follows for inbox in inboxes)
            ]
            with suppress(Exception):  # Each caller gets the error itself when it next reads the journal.
                before, seen = seen, await read(feed.marks, watched)
                for run_id in watched:
                    if seen.get(run_id) != before.get(run_id):
                        self.changed(run_id)
