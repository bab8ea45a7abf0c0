"""What a service calls."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, NamedTuple, Self, cast, overload

from durable_agent import errors
from durable_agent.agent import Agent
from durable_agent.checks import is_count, is_number, require
from durable_agent.engine.model.answers import InvalidAnswer
from durable_agent.engine.model.prompts import Prompt
from durable_agent.engine.ownership import RUN_RETRY
from durable_agent.engine.runtime.invoke import call_hook
from durable_agent.engine.runtime.session import outlast
from durable_agent.errors import InvalidInputError, RunBusyError, RunPausedError
from durable_agent.events import Event, RunCompleted
from durable_agent.journal.api import Journal, store_of
from durable_agent.journal.arguments import check_following
from durable_agent.journal.queries import feed, lookups
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.storage.locations import Location, locate
from durable_agent.journal.storage.writer import Write
from durable_agent.journal.transitions import runs
from durable_agent.keywords import check_callback
from durable_agent.records import Decision, Message, Output, Question, RunInfo, RunResult
from durable_agent.runnable import Runnable, differences, driver_of, keywords_of, spec_for
from durable_agent.tools.retry import Retry
from durable_agent.worker.dispatcher import Dispatcher
from durable_agent.worker.paging import Pager
from durable_agent.worker.provisions import Provisions
from durable_agent.worker.reader import Reader
from durable_agent.worker.signals import Signals
from durable_agent.worker.status import status_of
from durable_agent.workflows import Workflow

_CALLERS_OWN = ("journal", "deps", "on_event", "busy_timeout")


class _Parts(NamedTuple):
    """What a worker has between entering and leaving."""

    journal: Journal
    dispatcher: Dispatcher
    pager: Pager | None
    signals: Signals
    read: Reader
    tasks: list[asyncio.Task[None]]


@dataclass(frozen=True)
class RunHandle(Generic[Output]):
    run_id: str
    tenant: str | None
    _worker: "Worker" = field(repr=False)

    async def result(self) -> RunResult[Output]:
        return await self._worker.result(self.run_id, tenant=self.tenant)

    def events(self, *, after: int = 0) -> AsyncGenerator[Event, None]:
        return self._worker.events(self.run_id, after=after, tenant=self.tenant)

    async def cancel(self, *, undo: bool = False) -> None:
        await self._worker.cancel(self.run_id, undo=undo, tenant=self.tenant)


class Worker:
    """Executes the runs of its agents and workflows: new ones, and those that crashed, were answered or are due again.

    Use it as an async context manager for an app's lifespan. Any number of workers may share a journal.

    Args:
        deps: `fn(run)` gives the `deps` for each run or resume. A generator that yields them is entered around it.
        on_pause: `fn(paused)` gets a `RunPausedError` for new questions, and is called again if it fails.
        retry: For runs that failed for a passing reason. Progress renews the attempts.
        grace: Seconds for effects in flight to finish at shutdown.
        stream: Stream the model's text to this process's followers.
    """

    def __init__(
        self,
        journal: Journal | Location,
        agents: Sequence[Runnable[Any]],
        *,
        deps: Callable[[RunInfo], Any] | None = None,
        concurrency: int = 100,
        on_pause: Callable[[RunPausedError], Any] | None = None,
        retry: Retry = RUN_RETRY,
        grace: float = 20.0,
        stream: bool = False,
    ) -> None:
        require(
            isinstance(agents, list | tuple) and agents, "agents", "a list of one or more Agents or workflows", agents
        )
        for agent in agents:
            require(isinstance(agent, Runnable), "Each of agents", "an Agent or a workflow", agent)
        self._agents = {_name_of(agent): agent for agent in agents}
        require(len(self._agents) == len(agents), "agents", "of different names", [agent.name for agent in agents])
        require(is_count(concurrency), "concurrency", "1 or more", concurrency)
        if on_pause is not None:
            check_callback("on_pause", "fn(paused)", on_pause)
        require(is_number(grace), "grace", "0 or more seconds", grace)
        self._given = journal if isinstance(journal, Journal) else locate(journal)
        self._on_pause, self._grace = on_pause, grace
        self._dispatch = partial(
            Dispatcher, agents=self._agents, provisions=Provisions(deps, retry), concurrency=concurrency, stream=stream
        )
        self._open: _Parts | None = None

    async def __aenter__(self) -> Self:
        require(not self._open, "A Worker", "entered once at a time", self)
        given = self._given
        journal = given if isinstance(given, Journal) else await call_hook(Journal, None, given)
        try:
            await call_hook(store_of(journal).prepare, None)
        except BaseException:
            await self._close(journal)
            raise
        store, signals = store_of(journal), Signals()
        dispatcher, read = self._dispatch(store, signals=signals), Reader(store)
        pager = Pager(store, list(self._agents), self._on_pause) if self._on_pause else None
        duties = [signals.watch(read, dispatcher.active), dispatcher.serve(), *([pager.serve()] if pager else [])]
        self._open = _Parts(journal, dispatcher, pager, signals, read, list(map(asyncio.create_task, duties)))
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        stopping = asyncio.create_task(self._stop())
        try:
            await asyncio.shield(stopping)
        finally:
            await outlast(stopping)

    @property
    def journal(self) -> Journal:
        """For what else a journal can do. Its methods block."""
        return self._running.journal

    @overload
    async def start(
        self,
        agent: Agent[Output],
        *,
        run_id: str,
        prompt: Prompt | None = None,
        history: Sequence[Message] | None = None,
        thread_id: str | None = None,
        tenant: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> RunHandle[Output]: ...
    @overload
    async def start(
        self,
        agent: Workflow[Output],
        *,
        run_id: str,
        args: Mapping[str, Any] | None = None,
        thread_id: str | None = None,
        tenant: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> RunHandle[Output]: ...
    @overload
    async def start(self, agent: str | None = None, *, run_id: str, **keywords: Any) -> RunHandle[Any]: ...
    async def start(self, agent: Runnable[Any] | str | None = None, **keywords: Any) -> RunHandle[Any]:
        """Journal a run and return. The same call again starts nothing new, but gives a failed run another try."""
        journal, dispatcher, *_ = self._running
        chosen = self._registered(agent) if isinstance(agent, Runnable) else self._agent(agent)
        for name in keywords.keys() & _CALLERS_OWN:
            raise InvalidInputError(f"start takes no {name}: the run may be executed by another process.")
        known = [name for name in keywords_of(chosen) if name not in _CALLERS_OWN]
        if unknown := keywords.keys() - known:
            raise InvalidInputError(
                f"start has no keyword {min(unknown)!r}. For {chosen.name!r}, they are: {', '.join(known)}. "
                "Other settings belong to the Agent, the workflow or the Worker."
            )
        spec = spec_for(chosen, {**keywords, "journal": journal})
        # Once queued, the write happens even if the caller is cancelled, and the next poll finds the run.
        committed: Future[None] = Future()
        committed.set_running_or_notify_cancel()
        store_of(journal).submit(Write(runs.submit, (spec,), waiter=committed))
        await asyncio.wrap_future(committed)
        dispatcher.wake(spec.tenant)
        return RunHandle(spec.run_id, spec.tenant, self)

    async def result(self, run_id: str, *, tenant: Tenant = ...) -> RunResult[Any]:
        """Wait until the run completes, whoever executes it. It raises once the run needs a person."""
        check_following(run_id, 0, tenant)
        parts = self._running
        with parts.signals.subscribed(run_id) as inbox, self._holding():
            while True:
                last = parts.signals.closed
                status = await parts.read(status_of, run_id, tenant)
                if status.pending:
                    raise errors.paused_by(status.pending, parts.journal.flag)
                # If another version of the agent could not continue the run, this worker is about to try.
                is_stranded = isinstance(status.failure, errors.CodeChangedError)
                is_next = is_stranded and status.info.agent in self._agents and run_id not in parts.dispatcher.unfit
                if status.failure and (last or not is_next):
                    raise status.failure
                if result := status.result(driver_of(self._agent(status.info.agent or ""))):
                    return result
                if last:
                    raise RunBusyError(
                        f"The worker shut down before run {run_id!r} ended. The next worker continues it: ask there."
                    )
                await inbox.wait()

    async def events(self, run_id: str, *, after: int = 0, tenant: Tenant = ...) -> AsyncGenerator[Event, None]:
        """`Journal.events` with a typed answer, and with `stream` the text that this process is receiving."""
        check_following(run_id, after, tenant)
        parts, replayed = self._running, True
        with parts.signals.subscribed(run_id, follows=True) as inbox, self._holding():
            while True:
                if inbox.stale:
                    inbox.stale, last = False, parts.signals.closed
                    found, over = await parts.read(feed.follow, run_id, after, tenant, replayed)
                    for event in found:
                        for text in inbox.text_between(after, event.seq or after):
                            yield text
                        after = event.seq or after
                        yield await self._typed(event, parts.read) if isinstance(event, RunCompleted) else event
                    if over or last:
                        return
                for text in inbox.text_between(after, after + 1):
                    yield text
                replayed = False
                await inbox.wait()

    async def pending(self, run_id: str | None = None, *, tenant: Tenant = ...) -> list[Question]:
        return cast(list[Question], await call_hook(partial(self.journal.pending, run_id, tenant=tenant), None))

    async def resolve(
        self,
        question_id: int,
        decision: Decision,
        *,
        result: Any = None,
        args: Mapping[str, Any] | None = None,
        message: str | None = None,
        by: str | None = None,
        note: str | None = None,
        version: str | None = None,
        tenant: Tenant = ...,
    ) -> Question:
        """Answer a question. Its run continues by itself."""
        journal, dispatcher, *_ = self._running
        answer = partial(
            journal.resolve, result=result, args=args, message=message, by=by, note=note, version=version, tenant=tenant
        )
        question: Question = await call_hook(answer, None, question_id, decision)
        dispatcher.wake(question.tenant)
        return question

    async def send(self, run_id: str, text: str, *, id: str | None = None, tenant: Tenant = ...) -> bool:
        """`Journal.send`. A run that has paused or failed continues by itself."""
        journal, dispatcher, _, signals, *_ = self._running
        accepted: bool = await call_hook(partial(journal.send, id=id, tenant=tenant), None, run_id, text)
        dispatcher.wake()
        signals.changed(run_id)
        return accepted

    async def deliver(self, run_id: str, name: str, result: Any = None, *, tenant: Tenant = ...) -> bool:
        """`Journal.deliver`. The run continues by itself."""
        journal, dispatcher, *_ = self._running
        accepted: bool = await call_hook(partial(journal.deliver, tenant=tenant), None, run_id, name, result)
        dispatcher.wake()
        return accepted

    async def cancel(self, run_id: str, *, undo: bool = False, tenant: Tenant = ...) -> None:
        """`Journal.cancel`. With `undo`, `result` waits until the effects are undone, and then raises."""
        journal, dispatcher, _, signals, *_ = self._running
        await call_hook(partial(journal.cancel, run_id, undo=undo, tenant=tenant), None)
        if active := dispatcher.active.get(run_id):
            active.session.interrupt()
        dispatcher.wake()
        signals.changed(run_id)

    @property
    def _running(self) -> _Parts:
        if not self._open:
            raise InvalidInputError("This Worker is not running. Use it inside `async with worker:`.")
        return self._open

    @contextmanager
    def _holding(self) -> Iterator[None]:
        """A waiter takes its last look after the worker has stopped."""
        store = store_of(self.journal).hold()
        try:
            yield
        finally:
            store.release()

    def _agent(self, name: str | None) -> Runnable[Any]:
        if name is None and len(self._agents) == 1:
            return next(iter(self._agents.values()))
        require(name in self._agents, "agent", f"one of this worker's: {', '.join(self._agents)}", name)
        return self._agents[str(name)]

    def _registered(self, given: Runnable[Any]) -> Runnable[Any]:
        """Only the name is journaled, so other settings would never reach whoever executes the run."""
        own = self._agent(_name_of(given))
        if differing := differences(given, own):
            raise InvalidInputError(
                f"This {own.name!r} differs from the worker's in: {', '.join(differing)}. Nothing was started. "
                "Pass the worker's own or its name, or give the Worker this one too, under another name."
            )
        return own

    async def _typed(self, event: RunCompleted, read: Reader) -> RunCompleted:
        info = await read(lookups.run, event.run_id, ...)
        if agent := self._agents.get(info.agent or ""):
            with suppress(InvalidAnswer):  # The type has changed since, and a follower still needs the end.
                return replace(event, output=driver_of(agent).read_output(event.output or ""))
        return event

    async def _stop(self) -> None:
        journal, dispatcher, pager, signals, _, tasks = self._running
        _watcher, *takers = tasks
        try:
            for task in takers:
                task.cancel()
            await asyncio.gather(dispatcher.drain(self._grace), *([pager.drain(self._grace)] if pager else []))
        finally:
            self._open = None
            signals.close()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=1)
            await self._close(journal)

    async def _close(self, journal: Journal) -> None:
        if journal is not self._given:
            await call_hook(journal.close, None)


def agents_of(worker: Worker) -> list[Runnable[Any]]:
    """For the command line, which can be given a worker in place of its agents."""
    return list(worker._agents.values())


def _name_of(agent: Runnable[Any]) -> str:
    if agent.name is None:
        raise InvalidInputError(
            "A Worker finds its runs by their agent's name. Give the agent a name: Agent(name=...)."
        )
    return agent.name
