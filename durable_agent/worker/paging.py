"""Calls the `on_pause` hook for each question: at least once, and from one worker only.

The pager reads the unannounced questions 100 at a time, so a poll costs the same however many there are. One pass over
all of them is a *round*. After a successful call of the hook the next starts at once, but after a failed one it waits
for the next poll. So a hook that is down gets a few calls a second, and not one for each question.

Each round begins again at the lowest id, because on PostgreSQL a question may be committed after one with a higher id.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from durable_agent.engine.runtime.invoke import call_hook
from durable_agent.engine.runtime.session import Session, caught
from durable_agent.errors import JournalError, RunPausedError, paused_by
from durable_agent.journal.queries import announcements
from durable_agent.journal.queries.announcements import Unannounced
from durable_agent.journal.storage.store import Store
from durable_agent.journal.transitions.announcements import end_announcement, take_announcement
from durable_agent.logs import logger
from durable_agent.tools.retry import Retry
from durable_agent.worker.dispatcher import POLL_SECONDS
from durable_agent.worker.reader import Reader

log = logger(__name__)

_DEADLINE = timedelta(seconds=30)
_BACKOFF = Retry(attempts=10**9, initial=1, max_delay=60)
_AT_ONCE = 10
_PAGE = 100


class Pager:
    """Announces the questions of a worker's agents, with one call of `on_pause` for each run that has new ones."""

    def __init__(self, store: Store, agents: list[str], on_pause: Callable[[RunPausedError], Any]) -> None:
        self._store, self._agents, self._on_pause = store, agents, on_pause
        self._read = Reader(store)
        self._calls: dict[str, asyncio.Task[None]] = {}
        self._failed: dict[str, tuple[int, float]] = {}
        """For each run id, how often the hook has failed and the loop time at which to try again."""
        self._position = 0
        """The id of the last question that this round has passed."""
        self._met: set[str] = set()
        """The runs that this round has seen. When the round ends, the failures of all other runs are forgotten."""
        self._succeeded = asyncio.Event()
        self._stopping = False

    async def serve(self) -> None:
        loop, poll_at = asyncio.get_running_loop(), 0.0
        while True:
            self._succeeded.clear()
            try:
                if loop.time() >= poll_at:
                    poll_at = loop.time() + POLL_SECONDS
                    await self._call_newest()
                await self._go_round()
            except Exception as error:
                level = logging.DEBUG if isinstance(error, JournalError) else logging.ERROR
                log.log(level, "Questions cannot be announced now", exc_info=True)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(poll_at):
                    await self._succeeded.wait()

    async def drain(self, grace: float) -> None:
        """Let the hook calls under way finish, since the next worker would repeat a call that is cut off."""
        self._stopping = True
        for patience in (grace, 1.0):
            if self._calls:
                await asyncio.wait(self._calls.values(), timeout=patience)
            for task in self._calls.values():
                task.cancel()

    async def _call_newest(self) -> None:
        """Announce the newest questions, so that they need not wait behind thousands for which the hook fails."""
        if self._position:
            found = await self._read(announcements.newest, self._agents, _PAGE)
            # Half of the calls are left to the round, which a stream of new questions would otherwise stop.
            self._call([question for question in found if question.run_id not in self._failed], _AT_ONCE // 2)

    async def _go_round(self) -> None:
        """Announce the next questions of this round, and start a new round after the last."""
        found = await self._read(announcements.unannounced, self._agents, self._position, _PAGE)
        if left := self._call(found, _AT_ONCE):
            self._position = left.id - 1
        elif len(found) == _PAGE:
            self._position = found[-1].id
        else:
            self._failed = {run_id: was for run_id, was in self._failed.items() if run_id in self._met}
            self._position, self._met = 0, set()

    def _call(self, questions: Iterable[Unannounced], most: int) -> Unannounced | None:
        """Start up to `most` calls of the hook. Return the first question for which there was no room."""
        now, enough = asyncio.get_running_loop().time(), min(len(self._calls) + most, _AT_ONCE)
        for question in questions:
            run_id = question.run_id
            self._met.add(run_id)
            if question.is_free and run_id not in self._calls and self._failed.get(run_id, (0, 0))[1] <= now:
                if len(self._calls) == enough:
                    return question
                self._calls[run_id] = asyncio.create_task(self._page(run_id))
        return None

    async def _page(self, run_id: str) -> None:
        """Announce a run's questions, and set a backoff if that fails."""
        try:
            error = await caught(self._announce(run_id))
        finally:
            del self._calls[run_id]
        count = self._failed.pop(run_id, (0, 0))[0] + 1
        if error:
            log.warning("on_pause failed for run %r, and will be called again", run_id, exc_info=error)
            self._failed[run_id] = count, asyncio.get_running_loop().time() + (_BACKOFF.delay(count) or 0)

    async def _announce(self, run_id: str) -> None:
        """Claim a run's unannounced questions in the journal, call the hook, and record whether it succeeded."""
        session, succeeded = Session(self._store), False
        asked = await self._read(announcements.of_run, self._agents, run_id)
        if asked and not self._stopping and (asked := await session.write(take_announcement, asked)):
            try:
                if not session.interrupted:
                    await call_hook(self._on_pause, _DEADLINE, paused_by(asked, self._store.flag))
                    succeeded = True
            finally:
                await session.write(end_announcement, asked, succeeded, owed=True)
        if succeeded:
            self._succeeded.set()
