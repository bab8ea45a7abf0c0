"""Finding the runs that are due, and executing as many of them at once as is allowed."""

import asyncio
import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from durable_agent.agent import Agent, driver_of
from durable_agent.engine.ownership import execute
from durable_agent.engine.runtime.listener import Listener
from durable_agent.engine.runtime.session import Session, caught
from durable_agent.errors import (
    CodeChangedError,
    DurableAgentError,
    JournalError,
    RunBusyError,
    RunCancelledError,
    RunPausedError,
)
from durable_agent.events import Event, TextDelta, TextDiscarded
from durable_agent.journal.storage.db import Db
from durable_agent.journal.storage.store import Store
from durable_agent.journal.transitions import schedule
from durable_agent.journal.transitions.runs import RunSpec
from durable_agent.journal.transitions.schedule import MAX_CRASHES, Due
from durable_agent.logs import logger
from durable_agent.worker.provisions import Provisions
from durable_agent.worker.reader import Reader
from durable_agent.worker.signals import Signals

log = logger(__name__)

POLL_SECONDS = 0.5
_LAST_TRY = MAX_CRASHES - 1
_BATCH = 25
"""Runs taken in one turn of the event loop, so that a backlog does not stall it."""


@dataclass(slots=True)
class _Active:
    session: Session
    task: asyncio.Task[None]
    crashes: int
    position: int = 0
    """Its last journaled event, if it is streamed."""


class Dispatcher:
    def __init__(
        self,
        store: Store,
        agents: Mapping[str, Agent[Any]],
        provisions: Provisions,
        concurrency: int,
        signals: Signals,
        stream: bool,
    ) -> None:
        self._store, self._agents, self._names = store, agents, list(agents)
        self._provisions, self._concurrency = provisions, concurrency
        self._signals, self._stream = signals, stream
        self._read = Reader(store)
        self.active: dict[str, _Active] = {}
        self._resting: set[str] = set()
        """Runs that could not be taken. They wait for the next poll, or they would be tried without pause."""
        self.unfit: set[str] = set()
        """The stranded runs that this worker's code cannot continue. They are left to another version."""
        self._woken = asyncio.Event()
        self._draining = False

    def wake(self) -> None:
        self._woken.set()

    async def serve(self) -> None:
        loop, look_around_at, failing = asyncio.get_running_loop(), 0.0, False
        while True:
            self._woken.clear()
            try:
                if loop.time() >= look_around_at:
                    look_around_at = loop.time() + POLL_SECONDS
                    self._resting.clear()
                    await self._find_crashes()
                    await self._take_stranded()
                await self._take_due()
                failing = False
            except Exception as error:  # Were this task to end, the service would look well and run nothing.
                trace = None if isinstance(error, JournalError) else error
                log.log(
                    logging.DEBUG if failing else logging.ERROR, "The worker keeps trying: %s", error, exc_info=trace
                )
                failing = True
            with suppress(TimeoutError):
                async with asyncio.timeout_at(look_around_at):
                    await self._woken.wait()

    async def drain(self, grace: float) -> None:
        """Stop each run at its next safe place. An effect that outlasts the grace period is left in doubt."""
        self._draining = True
        for run in self.active.values():
            run.session.interrupt()
        await self._wait_for_runs(grace)
        for run_id, run in self.active.items():
            log.warning("Run %r is cut off: it did not stop within %g s of shutdown", run_id, grace)
            run.session.abort()
        await self._wait_for_runs(2.0)

    async def _wait_for_runs(self, seconds: float) -> None:
        if self.active:
            await asyncio.wait([run.task for run in self.active.values()], timeout=seconds)

    async def _find_crashes(self) -> None:
        if found := await self._read(schedule.orphans, self._names):
            session = Session(self._store)
            await session.write(schedule.adopt, found)
            if session.interrupted:
                raise asyncio.CancelledError

    async def _take_stranded(self) -> None:
        unfit = set(self.unfit)
        found = await self._read(schedule.stranded, self._names)
        self.unfit -= unfit - {run.run_id for run in found}
        fresh = [run for run in found if run.run_id not in self.unfit and run.run_id not in self.active]
        for run in fresh[: 0 if self._draining else min(self._concurrency - len(self.active), _BATCH)]:
            self._launch(run)

    async def _take_due(self) -> None:
        room = min(self._concurrency - len(self.active), _BATCH)
        if room <= 0:
            return
        suspects = Counter(run.crashes for run in self.active.values())
        limits = {crashes: self._at_once(crashes) - suspects[crashes] for crashes in range(MAX_CRASHES)}
        if any(suspects[crashes] for crashes in range(1, _LAST_TRY)):
            limits[_LAST_TRY] = 0
        # Those that are being taken are still due until their claim is committed.
        skipped = self._resting | {run_id for run_id, run in self.active.items() if not run.session.claimed}
        found = await self._read(_select, self._names, room, limits, skipped)
        fresh = [run for run in found if run.run_id not in self.active and not self._draining]
        for run in fresh:
            self._launch(run)
        if fresh and len(found) == _BATCH:
            self.wake()

    def _at_once(self, crashes: int) -> int:
        """One run that kills the process takes its neighbours with it. Ever fewer together tells them apart."""
        return 1 if crashes == _LAST_TRY else max(self._concurrency // 10 ** max(crashes - 1, 0), 1)

    def _launch(self, run: Due) -> None:
        listener = Listener(run.run_id, self._publish) if self._stream else None
        session = Session(self._store.hold(), listener, self._stream)
        task = asyncio.create_task(self._execute(session, run))
        self.active[run.run_id] = _Active(session, task, run.crashes)

    async def _publish(self, event: Event) -> None:
        run = self.active[event.run_id]
        if isinstance(event, TextDelta | TextDiscarded):
            self._signals.streamed(event, run.position)
        else:
            run.position = event.seq or run.position
            self._signals.changed(event.run_id, followers_only=True)

    async def _execute(self, session: Session, run: Due) -> None:
        driver = driver_of(self._agents[run.agent])
        spec = RunSpec(run.run_id, None, run.agent, None, run.tenant, "{}", driver.thread_tool, only_if_due=True)
        standing = self._provisions.standing(self._read, run.run_id)
        try:
            ending = await caught(session.host(execute(session, spec, driver, standing)))
        finally:
            del self.active[run.run_id]
            session.store.release()
        if isinstance(ending, CodeChangedError):
            self.unfit.add(run.run_id)
        if not session.claimed:
            self._resting.add(run.run_id)
        stopped = session.interrupted and isinstance(ending, asyncio.CancelledError)
        unremarkable = isinstance(ending, RunBusyError | RunPausedError | RunCancelledError)
        if isinstance(ending, BaseException) and not (stopped or unremarkable):
            expected = isinstance(ending, DurableAgentError)
            log.warning("Run %r failed: %s", run.run_id, type(ending).__name__, exc_info=None if expected else ending)
        self._signals.changed(run.run_id)
        self.wake()


def _select(db: Db, names: list[str], room: int, limits: dict[int, int], skipped: set[str]) -> list[Due]:
    """The runs to take now, within the limit for each count of crashes."""
    found = schedule.due(db, names, room + len(skipped))
    if any(run.crashes > 1 for run in found):
        # Suspects that must wait their turn would otherwise hide the runs behind them.
        order = [*range(_LAST_TRY - 1, 0, -1), _LAST_TRY, 0]
        found = [run for crashes in order for run in schedule.due(db, names, room + len(skipped), crashes)]
    taken: list[Due] = []
    for run in found:
        if run.run_id not in skipped and len(taken) < room and limits[run.crashes] > 0:
            limits[run.crashes] -= 1
            taken.append(run)
            if run.crashes:
                limits[_LAST_TRY] = 0  # Another suspect's crash must not be what parks a run.
    return taken
