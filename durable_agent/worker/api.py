"""The public classes of the worker: `Worker`, and the `RunHandle` that its `start` returns."""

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
"""The keywords of `Agent.run` that `start` refuses, since they cannot reach a run in another process."""


class _Parts(NamedTuple):
    """The objects that exist only while a worker is running, inside its `async with` block."""

    journal: Journal
    dispatcher: Dispatcher
    pager: Pager | None
    signals: Signals
    read: Reader
    tasks: list[asyncio.Task[None]]


@dataclass(frozen=True)
class RunHandle(Generic[Output]):
    """A run that `Worker.start` has journaled. Each method calls the worker's method of the same name for this run."""

    run_id: str
    tenant: str | None
    _worker: "Worker" = field(repr=False)

    async def result(self) -> RunResult[Output]:
        """Wait until the run completes, and return its result. `Worker.result` lists the errors that this raises."""
        return await self._worker.result(self.run_id, tenant=self.tenant)

    def events(self, *, after: int = 0) -> AsyncGenerator[Event, None]:
        """Yield the run's events whose `seq` is above `after`, and then new ones until the run ends."""
        return self._worker.events(self.run_id, after=after, tenant=self.tenant)

    async def cancel(self, *, undo: bool = False) -> None:
        """End the run for good. With `undo`, also have its side effects undone."""
        await self._worker.cancel(self.run_id, undo=undo, tenant=self.tenant)


class Worker:
    """Executes the runs of its agents and workflows: new ones, and those that crashed, were answered or are due again.

    Use it as an async context manager for an app's lifespan. Any number of workers may share a journal. Outside the
    `async with` block, its methods raise `InvalidInputError`. A method that is given a `tenant` sees only that tenant's
    runs.

    Args:
        journal: An open `Journal`, or the path or URL of one, which the worker then opens and closes.
        agents: The agents and workflows whose runs it executes. Each needs a name of its own.
        deps: A function `fn(run)` that returns the `deps` each time a run starts or resumes. If it is a generator, it
            yields them, and is finished when the run stops.
        concurrency: The most runs that work at once. A run that is only waiting does not count.
        on_pause: A function `fn(paused)` that gets a `RunPausedError` when a run has new questions. It is called again
            if it fails.
        retry: How to retry a run that failed for a transient reason. The count of attempts starts again whenever the
            run makes progress.
        grace: The seconds that effects in flight get to finish at shutdown.
        stream: Whether to stream the model's text to the callers of `events` in this process.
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
        """The worker's open journal, for the operations that `Worker` lacks. Its methods block the calling thread."""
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
        """Journal a run for a worker to execute, and return its handle without waiting for the run.

        `agent` is one of this worker's agents or workflows, or its name. It may be left out if the worker has only one.
        An agent takes a `prompt`, and a workflow takes `args`. Repeating the call with the same `run_id` starts nothing
        new, but gives a failed run another try.

        Raises:
            InvalidInputError: The agent is not this worker's, or a keyword is unknown or invalid.
            RunConflictError: The `run_id` belongs to different work, or its run has been removed.
        """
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
        """Wait until the run completes, in this process or another, and return its result.

        If the run fails and no retry is scheduled, this raises the run's error. An error that is not one of this
        package's is raised as a `DurableAgentError`.

        Raises:
            RunPausedError: The run needs a person's answer.
            RunCancelledError: The run was cancelled.
            RunNotFoundError: There is no such run.
            RunConflictError: The run has been pruned or erased.
            RunBusyError: This worker shut down before the run ended.
        """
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
        """Yield the run's events whose `seq` is above `after`, and then new ones as they happen.

        The iteration stops when the run ends or this worker shuts down, but not when the run pauses. Unlike in
        `Journal.events`, the output of `RunCompleted` has the agent's output type. If the worker has `stream` set and
        executes the run itself, the model's text is yielded as it arrives. Raises `RunNotFoundError` if there is no
        such run.
        """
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
        """Return the open questions of one run and its sub-agents, or of all runs. See `Journal.pending`."""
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
        """Answer a question, and return it. Its run then continues by itself.

        The arguments are those of `Journal.resolve`. Raises `DecisionError` if the answer is refused.
        """
        journal, dispatcher, *_ = self._running
        answer = partial(
            journal.resolve, result=result, args=args, message=message, by=by, note=note, version=version, tenant=tenant
        )
        question: Question = await call_hook(answer, None, question_id, decision)
        dispatcher.wake(question.tenant)
        return question

    async def send(self, run_id: str, text: str, *, id: str | None = None, tenant: Tenant = ...) -> bool:
        """Give an agent's run a message from its user. A run that has paused or failed then continues by itself.

        Return False if the run has ended. Sending again with the same `id` changes nothing. See `Journal.send`.
        """
        journal, dispatcher, _, signals, *_ = self._running
        accepted: bool = await call_hook(partial(journal.send, id=id, tenant=tenant), None, run_id, text)
        dispatcher.wake()
        signals.changed(run_id)
        return accepted

    async def deliver(self, run_id: str, name: str, result: Any = None, *, tenant: Tenant = ...) -> bool:
        """Give a run the result called `name`, which it waits for or will wait for. The run continues by itself.

        Return False if the run already has that result, or if it is too late. See `Journal.deliver`.
        """
        journal, dispatcher, *_ = self._running
        accepted: bool = await call_hook(partial(journal.deliver, tenant=tenant), None, run_id, name, result)
        dispatcher.wake()
        return accepted

    async def cancel(self, run_id: str, *, undo: bool = False, tenant: Tenant = ...) -> None:
        """End a run for good. An effect in flight still finishes and is recorded. See `Journal.cancel`.

        With `undo`, the run's side effects are undone too. `result` waits until they are, and then raises.
        """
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
        """Keep the journal open for a waiting caller, which reads it once more after the worker has stopped."""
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
        """Return the worker's own agent with the name of `given`, and refuse `given` if its settings differ.

        Only the name is journaled, so other settings would never reach the process that executes the run.
        """
        own = self._agent(_name_of(given))
        if differing := differences(given, own):
            raise InvalidInputError(
                f"This {own.name!r} differs from the worker's in: {', '.join(differing)}. Nothing was started. "
                "Pass the worker's own or its name, or give the Worker this one too, under another name."
            )
        return own

    async def _typed(self, event: RunCompleted, read: Reader) -> RunCompleted:
        """Return the event with its output parsed as the agent's output type."""
        info = await read(lookups.run, event.run_id, ...)
        if agent := self._agents.get(info.agent or ""):
            with suppress(InvalidAnswer):  # The type has changed, but the caller still needs the last event.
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
    """Return a worker's agents and workflows. The command line can be given a worker in place of them."""
    return list(worker._agents.values())


def _name_of(agent: Runnable[Any]) -> str:
    if agent.name is None:
        raise InvalidInputError(
            "A Worker finds its runs by their agent's name. Give the agent a name: Agent(name=...)."
        )
    return agent.name
