"""Telling `on_pause` about each question: at least once, and from one worker only."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from durable_agent.engine.runtime.invoke import call_hook
from durable_agent.engine.runtime.session import Session, caught
from durable_agent.errors import JournalError, RunPausedError, paused_by
from durable_agent.journal.queries import announcements
from durable_agent.journal.storage.store import Store
from durable_agent.journal.transitions.announcements import end_announcement, take_announcement
from durable_agent.logs import logger
from durable_agent.records import Question
from durable_agent.tools.retry import Retry
from durable_agent.worker.dispatcher import POLL_SECONDS
from durable_agent.worker.reader import Reader

log = logger(__name__)

_DEADLINE = timedelta(seconds=30)
_BACKOFF = Retry(attempts=10**9, initial=1, max_delay=60)
_AT_ONCE = 10


class Pager:
    def __init__(self, store: Store, agents: list[str], on_pause: Callable[[RunPausedError], Any]) -> None:
        self._store, self._agents, self._on_pause = store, agents, on_pause
        self._read = Reader(store)
        self._calls: dict[str, asyncio.Task[None]] = {}
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._failed: dict[str, tuple[int, float]] = {}
        """For a run: how often the hook has failed, and when to try again."""
        self._stopping = False

    async def serve(self) -> None:
        while True:
            try:
                await self._look()
            except Exception as error:
                level = logging.DEBUG if isinstance(error, JournalError) else logging.ERROR
                log.log(level, "Questions cannot be announced now", exc_info=True)
            await asyncio.sleep(POLL_SECONDS)

    async def drain(self, grace: float) -> None:
        """A page that is cut off is sent again by the next worker, so those under way may finish."""
        self._stopping = True
        for patience in (grace, 1.0):
            if self._calls:
                await asyncio.wait(self._calls.values(), timeout=patience)
            for task in self._calls.values():
                task.cancel()

    async def _look(self) -> None:
        calling = set(self._calls)
        by_run = defaultdict(list)
        for question in await self._read(announcements.unannounced, self._agents):
            by_run[question.run_id].append(question)
        self._failed = {run_id: was for run_id, was in self._failed.items() if run_id in by_run or run_id in calling}
        now = asyncio.get_running_loop().time()
        for run_id, asked in by_run.items():
            if run_id not in calling and self._failed.get(run_id, (0, 0))[1] <= now:
                self._calls[run_id] = asyncio.create_task(self._page(run_id, asked))

    async def _page(self, run_id: str, asked: list[Question]) -> None:
        try:
            async with self._turns:
                error = None if self._stopping else await caught(self._announce(asked))
        finally:
            del self._calls[run_id]
        count = self._failed.pop(run_id, (0, 0))[0] + 1
        if error:
            log.warning("on_pause failed for run %r, and will be called again", run_id, exc_info=error)
            self._failed[run_id] = count, asyncio.get_running_loop().time() + (_BACKOFF.delay(count) or 0)

    async def _announce(self, asked: list[Question]) -> None:
        session, succeeded = Session(self._store), False
        if asked := await session.write(take_announcement, asked):
            try:
                if not session.interrupted:
                    await call_hook(self._on_pause, _DEADLINE, paused_by(asked, self._store.flag))
                    succeeded = True
            finally:
                await session.write(end_announcement, asked, succeeded, owed=True)
