"""`Flow`: the object with which a workflow's function makes its steps."""

import asyncio
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Hashable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeAlias, TypeVar, cast, overload

from pydantic import ValidationError

from durable_agent import transcript
from durable_agent.agent import Agent
from durable_agent.checks import check_id, is_count, is_number, require
from durable_agent.engine.workflow import waiting
from durable_agent.engine.workflow.blocks import Blocks, OnlyAsync
from durable_agent.engine.workflow.driver import WorkflowDriver
from durable_agent.engine.workflow.execution import Execution
from durable_agent.engine.workflow.steps import Step
from durable_agent.entries import CallEntry
from durable_agent.errors import InvalidInputError, StepFailedError
from durable_agent.keywords import tools_by_name
from durable_agent.logs import logger
from durable_agent.records import ToolOutcome
from durable_agent.runnable import Runnable, driver_of
from durable_agent.tools.context import Deps, ToolContext
from durable_agent.tools.definition import Tool
from durable_agent.tools.given import ResultType
from durable_agent.tools.parameters import complaint

log = logger(__name__)

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])
K = TypeVar("K", bound=Hashable)
When = datetime | timedelta | float


if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession
    from sqlalchemy.orm import Session

    class _Filled(ToolContext[Any], Connection, Session, AsyncConnection, AsyncSession):  # type: ignore[misc]
        """Fits each kind of parameter that the engine fills in."""

    # A type can leave out a function's first parameter, but no later one. So for a tool that has a filled parameter
    # further on, only the result is inferred, and the arguments are checked when the step runs.
    _FilledLater: TypeAlias = (
        Callable[Concatenate[Any, _Filled, ...], R]
        | Callable[Concatenate[Any, Any, _Filled, ...], R]
        | Callable[Concatenate[Any, Any, Any, _Filled, ...], R]
        | Callable[Concatenate[Any, Any, Any, Any, _Filled, ...], R]
        | Callable[Concatenate[Any, Any, Any, Any, Any, _Filled, ...], R]
        | Callable[Concatenate[Any, Any, Any, Any, Any, Any, _Filled, ...], R]
        | Callable[Concatenate[Any, Any, Any, Any, Any, Any, Any, _Filled, ...], R]
    )


def _must_be_awaited(method: F) -> F:
    """Keep each step's coroutine until it starts, so that a forgotten `await` cannot lose an effect unnoticed."""

    @functools.wraps(method)
    def asked(flow: "Flow[Any]", name: str, /, *args: Any, **kwargs: Any) -> Any:
        step = flow._not_started[str(name)] = method(flow, name, *args, **kwargs)
        return step

    return cast(F, asked)


class Flow(Generic[Deps]):
    """The first argument of a workflow, with which it makes its steps.

    Each step takes a `name` that is unique within the run, by which a resume finds the step's record. A step that is
    refused, denied, skipped or abandoned raises `StepFailedError`, and does so again on every resume. A step that has
    to wait, for a person or anything else, pauses the whole run, which the function cannot catch.
    """

    def __init__(self, execution: Execution) -> None:
        self._execution, self._setting = execution, execution.setting
        self._blocks = Blocks(execution)
        self._known: dict[int, tuple[object, Tool[..., Any], ResultType]] = {}
        self._not_started: dict[str, Coroutine[Any, Any, Any]] = {}

    @property
    def run_id(self) -> str:
        """The id of this run."""
        return self._setting.tenure.run_id

    @property
    def tenant(self) -> str | None:
        """The tenant that the run belongs to, or None."""
        return self._setting.tenant

    @property
    def metadata(self) -> dict[str, Any]:
        """The JSON metadata that the run was started with."""
        return self._setting.metadata

    @property
    def deps(self) -> Deps:
        """The caller's `deps`. Raises `InvalidInputError` if the run had deps and was resumed without them."""
        self._setting.require_deps("its workflow")
        deps: Deps = self._setting.deps
        return deps

    @overload
    async def call(self, name: str, tool: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    async def call(self, name: str, tool: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    async def call(
        self, name: str, tool: Callable[Concatenate["_Filled", P], Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    async def call(
        self, name: str, tool: Callable[Concatenate["_Filled", P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
    @overload
    async def call(self, name: str, tool: "_FilledLater[Awaitable[R]]", /, *args: Any, **kwargs: Any) -> R: ...
    @overload
    async def call(self, name: str, tool: "_FilledLater[R]", /, *args: Any, **kwargs: Any) -> R: ...
    @_must_be_awaited
    async def call(self, name: str, tool: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a tool as the step `name`, and return its result. All the tool's options apply.

        The result is recorded as JSON and read back into the tool's return type. Raises `StepFailedError` if the call
        fails for good, and `CodeChangedError` if the step was recorded with another tool or other arguments.
        """
        await self._admit(name)
        made, result_type = self._tool_of(name, tool)
        names = made.parameters.names[: len(args)]
        fits = len(names) == len(args) and kwargs.keys().isdisjoint(names)
        require(fits, f"The arguments of step {name!r}", f"those of {made.name}, each given once", args)
        return await self._step(name, made, dict(zip(names, args, strict=True)) | kwargs, result_type)

    @_must_be_awaited
    async def run(
        self, name: str, agent: Runnable[R], /, *, prompt: str | None = None, args: Mapping[str, Any] | None = None
    ) -> R:
        """Run an agent with a `prompt`, or another workflow with `args`, as a child of this run. Return its output.

        An agent keeps the prompt that was recorded for it, so a prompt may be reworded between resumes.
        """
        await self._admit(name)
        require(isinstance(agent, Runnable), f"What step {name!r} runs", "an Agent or a workflow", agent)
        made, result_type = self._tool_of(name, agent)
        if isinstance(agent, Agent):
            require(isinstance(prompt, str) and args is None, f"Step {name!r}", "given prompt= and no args", prompt)
            args = {"prompt": prompt}
        else:
            require(prompt is None, f"Step {name!r}", "given args= and no prompt, since it runs a workflow", prompt)
        output: R = await self._step(name, made, args or {}, result_type)
        return output

    @_must_be_awaited
    async def map(
        self,
        name: str,
        target: Callable[..., Any] | Runnable[Any],
        items: Mapping[K, Mapping[str, Any] | str],
        /,
        *,
        concurrency: int = 10,
    ) -> dict[K, ToolOutcome]:
        """Call `target` once for each item, as the step "name/key", and return each step's outcome under its key.

        An item's value is the arguments for a tool or a workflow, or the prompt for an agent. A step that fails raises
        nothing here, so look at each outcome's `usable`. At most `concurrency` steps run at once, which is also the
        most that one crash can leave in doubt.
        """
        await self._admit(name)
        require(is_count(concurrency), f"The concurrency of step {name!r}", "1 or more", concurrency)
        require(isinstance(items, Mapping), f"The items of step {name!r}", "a dict from each id to arguments", items)
        made, _ = self._tool_of(name, target)
        gate, steps, block = asyncio.Semaphore(concurrency), [], self._blocks.innermost
        # All are checked before any starts, so that a bad item does not leave the job half done.
        for key, item in items.items():
            is_stable = isinstance(key, str) or type(key).__repr__ is not object.__repr__
            require(is_stable, f"Each key of step {name!r}", "an id that prints the same in every process", key)
            await self._admit(step_name := f"{name}/{key}")
            args = {"prompt": item} if isinstance(target, Agent) and isinstance(item, str) else item
            steps.append(Step(made, self._reach(step_name, made, args), gate=gate, block=block))
        if block or self._execution.only_recalls:
            await self._blocks.before([step.call for step in steps], block)
        ended = await asyncio.gather(*map(self._execution.start, steps))
        return {key: transcript.outcome_of(call) for key, call in zip(items, ended, strict=True)}

    @_must_be_awaited
    async def sleep(self, name: str, /, until: When) -> None:
        """Wait for a `timedelta` or a number of seconds, or until a `datetime` that has a time zone.

        The run pauses and holds no process meanwhile: its caller gets `RunWaitingError`, and a worker or a later call
        continues it. The time that was first recorded stands, whatever a resume passes.
        """
        await self._admit(name)
        await self._step(name, waiting.sleep, {"until": _when(name, until)}, self._tool_of(name, waiting.sleep)[1])

    @_must_be_awaited
    async def wait_for(self, name: str, /, *, deadline: When | None = None) -> Any:
        """Pause the run until `Journal.deliver(run_id, name, result)`, and return that result as JSON values.

        `deadline` takes the same forms as the time of `sleep`. If it passes first, this raises `StepFailedError`.
        """
        await self._admit(name)
        args = {"name": name, "deadline": None if deadline is None else _when(name, deadline)}
        return await self._step(name, waiting.wait_for, args, self._tool_of(name, waiting.wait_for)[1])

    def undo_on_failure(self, name: str) -> AbstractAsyncContextManager[None]:
        """Return an `async with` block whose effects are undone if a `StepFailedError` or a `PermanentError` leaves it.

        The effects are undone newest first, each by its tool's `undo`, and the error is then raised. A resume finishes
        the undos, starts nothing else in the block, and raises the error again. `name` must differ from every step's.
        """
        return OnlyAsync(name, self._block(name))

    @asynccontextmanager
    async def _block(self, name: str) -> AsyncIterator[None]:
        await self._admit(name)
        async with self._blocks.undo_on_failure(name):
            yield

    async def _admit(self, name: str) -> None:
        self._not_started.pop(str(name), None)
        check_id("A step's name", name)
        await self._execution.admit(name)

    def _check_all_awaited(self) -> None:
        """Raise if the function has returned without awaiting a step. One whose task was cancelled does not count."""
        steps = self._not_started
        forgotten = [name for name, step in steps.items() if inspect.getcoroutinestate(step) == inspect.CORO_CREATED]
        for name in forgotten:
            steps[name].close()
        if forgotten:
            raise InvalidInputError(
                f"Step {forgotten[0]!r} of run {self.run_id!r} was never awaited, so it has not run and the run is not "
                "complete. Put `await` before it, and call again."
            )

    def _reach(self, name: str, made: Tool[..., Any], args: Any) -> CallEntry:
        require(isinstance(args, Mapping), f"The arguments of step {name!r}", "a dict", args)
        if made.thread_tool and self._setting.thread_id is None:
            raise InvalidInputError(
                f'Step {name!r} was not run: tool {made.thread_tool!r} has idempotency_window="thread", but the run '
                "has no thread_id. Give it one, or choose another window."
            )
        # A time or a prompt may come out differently at each resume, and only the first one counts.
        keeps_args = made in waiting.TOOLS or bool(made.delegation and made.delegation.takes_prompt)
        is_taken = self._execution.steps.is_taken(name)
        try:
            call = self._execution.steps.reach(name, made, dict(args), keeps_args)
            if (block := self._blocks.innermost) or call.undo:
                self._blocks.note_reached(call, block)
        except Exception as error:
            # Only the bad arguments of a new step are the function's to handle: nothing has run under that name.
            if is_taken or not isinstance(error, InvalidInputError):
                self._execution.fail(error)
            raise
        return call

    async def _step(self, name: str, made: Tool[..., Any], args: Mapping[str, Any], result_type: ResultType) -> Any:
        call, block = self._reach(name, made, args), self._blocks.innermost
        if result_type.unrecorded and not call.seq:
            raise InvalidInputError(
                f"Step {name!r} was not run: its result would come back without {result_type.unrecorded}, since a "
                "secret and a field with repr=False or exclude=True are never recorded. Return a type without it."
            )
        if block or self._execution.only_recalls:
            await self._blocks.before([call], block)
        call = (
            call
            if call.category and not call.is_overtaken
            else await self._execution.start(Step(made, call, block=block))
        )
        # A read that has found nothing has still returned its empty value.
        if call.is_overtaken or (call.category != "ok" and not (call.category == "empty-result" and call.result)):
            raise StepFailedError(
                f"Step {name!r} of run {self.run_id!r} has failed: {call.content}", transcript.outcome_of(call)
            )
        try:
            return result_type.read(call.result)
        except ValidationError as error:
            if call.questioned and call.duration_ms is None and call.category == "ok" and not call.duplicate_of:
                # The tool did not return this, and a person's answer cannot be given again. The effect is done.
                words = "The result that step %r of run %r was confirmed with does not fit its type, so it gives None"
                log.warning(words, name, self.run_id)
                return None
            misfit = InvalidInputError(
                f"Step {name!r} of run {self.run_id!r} has run, but its recorded result does not fit the return type "
                f"of {made.name}: {complaint(error)}. Correct that annotation, and call again; nothing is repeated."
            )
            raise self._execution.fail(misfit) from None

    def _tool_of(self, name: str, target: Any) -> tuple[Tool[..., Any], ResultType]:
        # The target is kept beside its id, so that no other object can get that id.
        if known := self._known.get(id(target)):
            return known[1:]
        try:
            if isinstance(target, Agent):
                made = (target if target.name else replace(target, name="agent")).as_tool()
                result_type = ResultType(target.output_type or str, made.name)
            elif isinstance(target, Runnable) and isinstance(driver := driver_of(target), WorkflowDriver):
                made, result_type = target.as_tool(), driver.output
            else:
                [made] = tools_by_name([target]).values()
                result_type = ResultType(Any, made.name) if made.delegation else ResultType.of(made.function, made.name)
        except InvalidInputError as error:
            raise InvalidInputError(f"Step {name!r} was not run: {error}") from None
        self._known[id(target)] = target, made, result_type
        return made, result_type


def _when(name: str, when: When) -> datetime | float:
    seconds = when.total_seconds() if isinstance(when, timedelta) else when
    # Seconds past the epoch, taken as a span, would be a wait of decades.
    is_valid = (
        seconds.utcoffset() is not None if isinstance(seconds, datetime) else is_number(seconds, -1e9) and seconds < 1e9
    )
    require(
        is_valid, f"The time of step {name!r}", "a timedelta, seconds from now, or a datetime with a time zone", when
    )
    return seconds
