"""Finds the runs that are due, and executes as many of them at once as the worker allows.

A run needs a *place* while it works, and the worker has `concurrency` places. A run is *stranded* if some version of
its agent could not continue it. `suspects.py` explains what a *suspect* is.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from durable_agent.engine.ownership import execute
from durable_agent.engine.runtime.listener import Listener
from durable_agent.engine.runtime.places import Occupant, Places, Ticket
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
from durable_agent.journal.queries import schedule
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.queries.schedule import Due
from durable_agent.journal.schema.damage import DamagedValueError
from durable_agent.journal.storage.store import Store
from durable_agent.journal.transitions.runs import RunSpec
from durable_agent.journal.transitions.schedule import adopt, fail_damaged
from durable_agent.logs import logger
from durable_agent.runnable import Runnable, driver_of
from durable_agent.tools.retry import Retry
from durable_agent.worker.provisions import Provisions
from durable_agent.worker.reader import Reader
from durable_agent.worker.signals import Signals
from durable_agent.worker.suspects import Suspects
from durable_agent.worker.turns import Turns

log = logger(__name__)

POLL_SECONDS = 0.5
_SUSPECT_POLL_SECONDS = 0.02
_BATCH = 25
"""The most runs that are started in one turn of the event loop, so that a backlog does not stall the loop."""
_RUNS_PER_PLACE = 30
"""The most runs that a worker holds for each place. A run that waits needs no place, but stays in memory."""
_NEW_RUNS = object()
"""The queue in which new runs wait for a place. It takes turns with each tenant's runs that are back from a wait."""


@dataclass(slots=True)
class _Active:
    """A run that this worker is executing."""

    session: Session
    task: asyncio.Task[None]
    tenant: str | None
    crashes: int
    position: int = 0
    """The seq of the run's last journaled event. It is tracked only if the worker streams."""


class Dispatcher:
    """Polls the journal for due runs, and executes each in a task of its own."""

    def __init__(
        self,
        store: Store,
        agents: Mapping[str, Runnable[Any]],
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
        """The runs that could not be claimed. They wait for the next poll, or they would be tried in a tight loop."""
        self.unfit: set[str] = set()
        """The stranded runs that this worker's code cannot continue. They are left to another version."""
        self._places, self._turns = Places(concurrency), Turns(self._names)
        self._stranded: list[Due] = []
        """The stranded runs that this worker has yet to try."""
        self._news: set[Tenant] = set()
        """The tenants whose runs may have become due, where `...` means any tenant.

        They are kept apart from `_turns`, which a journal read uses in another thread.
        """
        self._woken = asyncio.Event()
        self._suspect_waits = asyncio.Event()
        """Set while a suspect is held back because other suspects are executing."""
        self._draining = False

    def wake(self, tenant: Tenant = ...) -> None:
        """Note that a run of this tenant, or of any tenant, may have become due."""
        self._news.add(tenant)
        self._woken.set()

    async def serve(self) -> None:
        """Find and execute runs until this task is cancelled."""
        async with asyncio.TaskGroup() as duties:
            duties.create_task(_repeat(self._look_around, POLL_SECONDS))
            duties.create_task(_repeat(self._fill_places, 0))
            duties.create_task(_repeat(self._clear_suspects, _SUSPECT_POLL_SECONDS))

    async def drain(self, grace: float) -> None:
        """Stop each run at its next safe point. An effect that outlasts the grace period is left in doubt."""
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

    async def _look_around(self) -> None:
        """Find the runs that have become due through another process, the death of one, or the passing of time."""
        self._resting.clear()
        if orphans := await self._read(schedule.orphans, self._names):
            session = Session(self._store)
            await session.write(adopt, orphans)
            if session.interrupted:
                raise asyncio.CancelledError
        unfit = set(self.unfit)
        stranded = await self._read(schedule.stranded, self._names)
        self.unfit -= unfit - {run.run_id for run in stranded}
        self._stranded = [run for run in stranded if run.run_id not in self.unfit]
        self._suspect_waits.clear()  # The next `_choose` sets it again if a suspect is still held back.
        self.wake()

    async def _clear_suspects(self) -> None:
        """Notice that an executing suspect has made progress, so that another suspect can start.

        The journal resets a run's crash count when the run makes progress.
        """
        await self._suspect_waits.wait()
        suspects = {run_id: run for run_id, run in self.active.items() if run.crashes}
        for run_id, crashes in (await self._read(schedule.crashes_of, list(suspects))).items():
            if not crashes:
                suspects[run_id].crashes = 0
                self.wake()

    async def _fill_places(self) -> None:
        """Wait for a wake-up and a free place, and then start a batch of due runs."""
        await self._woken.wait()
        tickets = [self._places.ask(_NEW_RUNS)]
        try:
            await tickets[0].wait()
            tickets += [self._places.ask(_NEW_RUNS) for _ in range(min(self._places.free, _BATCH - 1))]
            self._woken.clear()
            for run in await self._choose(len(tickets)):
                if not self._draining:
                    self._launch(run, tickets.pop())
            if self._turns.has_more or self._stranded:
                self._woken.set()
        finally:
            for ticket in tickets:
                self._places.give_back(ticket)

    async def _choose(self, room: int) -> list[Due]:
        """Return up to `room` runs to start. Stranded runs that this worker has not tried come first."""
        news, self._news = self._news, set()
        self._turns.join(tenant for tenant in news if tenant is not ...)
        if ... in news:
            self._turns.want_survey()
        # A run of ours is due until its claim is committed, and again if the connection that held it is lost.
        skipped = self._resting | self.active.keys()
        held = Counter(run.tenant for run in self.active.values())
        spare = _RUNS_PER_PLACE * self._concurrency - len(self.active)
        suspects = Suspects(self._concurrency, (run.crashes for run in self.active.values()))

        def admit(run: Due) -> bool:
            return run.run_id not in skipped and suspects.admit(run.crashes)

        def may_start(tenant: str | None) -> bool:
            # No tenant holds more than it leaves to the others, so its waiting runs cannot shut them out.
            return held[tenant] < spare

        # With nothing to spare, `may_start` turns every tenant away until a run ends or the next poll comes.
        room = max(min(room, spare), 1)
        untried, self._stranded = self._stranded[:room], self._stranded[room:]
        skipped |= self.unfit.intersection(run.run_id for run in untried)
        stranded = [run for run in untried if may_start(run.tenant) and admit(run)]
        chosen = stranded or await self._read(self._turns.take, room, admit, may_start)
        if suspects.has_refused:
            self._suspect_waits.set()
        return chosen

    def _launch(self, run: Due, ticket: Ticket) -> None:
        listener = Listener(run.run_id, self._publish) if self._stream else None
        session = Session(self._store.hold(), listener, self._stream)
        session.occupant = Occupant(self._places, ticket, run.tenant)
        task = asyncio.create_task(self._execute(session, session.occupant, run))
        self.active[run.run_id] = _Active(session, task, run.tenant, run.crashes)

    async def _publish(self, event: Event) -> None:
        run = self.active[event.run_id]
        if isinstance(event, TextDelta | TextDiscarded):
            self._signals.streamed(event, run.position)
        else:
            run.position = event.seq or run.position
            self._signals.changed(event.run_id, followers_only=True)

    async def _execute(self, session: Session, occupant: Occupant, run: Due) -> None:
        driver = driver_of(self._agents[run.agent])
        spec = RunSpec(run.run_id, None, run.agent, None, run.tenant, "{}", driver.thread_tool, only_if_due=True)
        spec = spec._replace(is_workflow=not driver.model)
        standing = self._provisions.standing(self._read, run.run_id)
        try:
            ending = await caught(session.host(execute(session, spec, driver, standing)))
            if isinstance(ending, DamagedValueError) and not session.claimed:
                with suppress(JournalError):  # The run then stays due, and this is tried again.
                    await session.write(fail_damaged, run.run_id, f"{type(ending).__name__}: {ending}")
        finally:
            was_suspect = self.active.pop(run.run_id).crashes
            occupant.leave()
            session.store.release()
        if isinstance(ending, CodeChangedError):
            self.unfit.add(run.run_id)
        if not session.claimed:
            self._resting.add(run.run_id)
        stopped = session.interrupted and isinstance(ending, asyncio.CancelledError)
        unremarkable = isinstance(ending, RunBusyError | RunPausedError | RunCancelledError)
        if isinstance(ending, BaseException) and not (stopped or unremarkable):
            expected = isinstance(ending, DurableAgentError)
            name, outlook = type(ending).__name__, _outlook(ending, standing.retry if session.claimed else None)
            log.warning("Run %r failed: %s%s", run.run_id, name, outlook, exc_info=None if expected else ending)
        self._signals.changed(run.run_id)
        self.wake(... if was_suspect else run.tenant)


def _outlook(error: BaseException, retry: Retry | None) -> str:
    """Return the end of the log message for a run that a journal error stopped, or "" for any other error.

    It gives no exact time for the retry. That is decided when the journal records the failure, which the journal may
    not be able to do yet.
    """
    if not isinstance(error, JournalError):
        return ""
    if isinstance(error, DamagedValueError):
        return f". {error}"  # This message is safe to log: it names a row and quotes no content.
    if not retry:
        return ". It will be tried again as soon as the journal can be reached."
    return (
        f". It will be tried again once the journal can be reached, after a backoff of up to {retry.initial:g} s "
        f"that grows to {retry.max_delay:g} s, unless that was the last of {retry.attempts} attempts in a row."
    )


async def _repeat(duty: Callable[[], Awaitable[None]], pause: float) -> None:
    """Call `duty` forever, `pause` seconds apart. Of consecutive failures, only the first is logged as an error."""
    failing = False
    while True:
        try:
            await duty()
            failing = False
        except Exception as error:  # If this task ended, the service would look healthy and run nothing.
            trace = None if isinstance(error, JournalError) else error
            log.log(logging.DEBUG if failing else logging.ERROR, "The worker keeps trying: %s", error, exc_info=trace)
            failing = True
        await asyncio.sleep(POLL_SECONDS if failing else pause)
