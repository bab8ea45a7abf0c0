"""Whether new code could continue an unfinished run.

The engine's own code claims the run, and plans and advances its open calls, in a rehearsal. That stops short of each
attempt and each request to a model. An open question gets the answer that lets its call run.
"""

import asyncio
import copy
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from durable_agent import actions, credentials, repeats
from durable_agent.engine.budget import Budget
from durable_agent.engine.calls.planning import plan, remember_secrets
from durable_agent.engine.driver import Driver
from durable_agent.engine.ownership import setting_for
from durable_agent.engine.runtime.session import Session
from durable_agent.engine.setting import Setting
from durable_agent.engine.undoing import Undoing
from durable_agent.engine.workflow.driver import WorkflowDriver, is_completion
from durable_agent.engine.workflow.execution import Execution
from durable_agent.engine.workflow.steps import Step, Steps
from durable_agent.entries import CallEntry, Entry
from durable_agent.errors import (
    DecisionError,
    DurableAgentError,
    InvalidInputError,
    JournalError,
    PermanentError,
    RunCancelledError,
    RunConflictError,
    StepFailedError,
)
from durable_agent.journal.schema.rows import Run
from durable_agent.journal.transitions import answers, calls, questions, runs, workflows
from durable_agent.journal.transitions.runs import Claim, Parent, RunSpec
from durable_agent.preflight.stage import REPLAY_PATIENCE, Stage
from durable_agent.records import Decision
from durable_agent.text import plural, shorten
from durable_agent.tools import undo
from durable_agent.tools.definition import Tool

_LETS_IT_RUN: dict[str, Decision] = {"approval": "approve", "repeat": "approve", "unknown-outcome": "retry"}


class Obstacle(Exception):
    """The run would stop, or would need a person, because of this code."""


class Unknown(Exception):
    """Nobody can tell without executing the run."""


async def rehearse(stage: Stage, run: Run, name: str | None, driver: Driver) -> None:
    """Raises `Obstacle` or `Unknown`, unless the run could go on."""
    spec = RunSpec(run.run_id, None, name, None, run.tenant, "{}", driver.thread_tool, is_workflow=not driver.model)
    try:
        await _resume(stage.session(), spec, driver, stage.deps, None)
    except (Obstacle, Unknown, JournalError):
        raise
    except RunConflictError:
        raise Obstacle(
            f"It was started by the {run.kind} {run.agent!r}, and in this code that is the name of another kind. "
            "Give the new one a name of its own, and keep the old one until its runs have ended."
        ) from None
    except Exception as error:
        kind = type(error).__name__
        if (run.error or "").partition(":")[0] == kind and not isinstance(error, InvalidInputError):
            raise Unknown(f"it has already failed with {kind}, as it would with this code") from None
        if isinstance(error, DurableAgentError):
            raise Obstacle(f"It would fail with {_named(error)}") from None
        said = shorten(credentials.redact_traceback(str(error)), 300)
        raise Obstacle(f"Its workflow would raise {kind}: {said}. Correct the code, or cancel the run.") from None


async def _resume(session: Session, spec: RunSpec, driver: Driver, deps: Any, above: Budget | None) -> None:
    claim = await session.write(runs.claim, spec)
    assert isinstance(claim, Claim)
    if not claim.tenure:
        driver.recorded(spec.run_id, claim)
        return
    budget = Budget(spec.run_id, driver.limits, claim, above, driver.model)
    setting = setting_for(session, spec, driver, claim, budget, deps)
    try:
        if claim.tenure.is_undoing:
            tools = await driver.recall(setting, claim.entries)
            await _undo(setting, claim.entries, [call.seq for call in claim.entries if call.kind == "tool"], tools)
        elif isinstance(driver, WorkflowDriver):
            await _replay(setting, driver, claim)
        else:
            for call in claim.entries:
                if call.kind == "tool" and not call.category:
                    await _advance(setting, call, driver.tools.get(call.tool))
            budget.take_step()
    except Exception as error:
        if any(_is_for_want_of_deps(setting, cause) for cause in _causes(error)):
            raise Unknown("its workflow uses deps. Give them with --deps") from None
        raise


async def _advance(setting: Setting, call: CallEntry, tool: Tool[..., Any] | None) -> None:
    session, tenure = setting.session, setting.tenure
    remember_secrets([call])
    planned = (await plan(replace(setting, tools={call.tool: _without_hooks(tool)} if tool else {}), call)).plan
    defect, what = planned.state.defect, f"call {call.seq} of run {call.run_id!r} ({call.tool})"
    planned.state.cannot_redo = defect is not None  # The engine learns this only as it is about to attempt the call.
    if call.child and not defect:
        assert tool and tool.delegation
        return await _resume_child(setting, call, tool.delegation.driver)
    ruling = await session.write(calls.advance, tenure, call.seq, planned)
    if defect and (call.child or ruling.call.args != call.args or (call.step and ruling.call.category == "malformed")):
        raise Obstacle(
            f"This code no longer takes the arguments of {what}. {credentials.redact(defect.message)} "
            "Keep the parameters as they were until the run has ended, or cancel it."
        )
    if decision := await _let_run(session, call):
        try:
            after = await session.write(calls.advance, tenure, call.seq, planned)
        except InvalidInputError as error:
            raise Obstacle(f"If a person answers {decision!r}, it would fail with {_named(error)}") from None
        ruling = ruling if isinstance(ruling.action, actions.AskPermission) else after
    change = repeats.changed(call.constants, planned.constants or {})
    if change and isinstance(ruling.action, actions.AskPermission):
        raise Obstacle(
            f"A person would be asked again about {what}, since its defaults have changed: {change}. "
            "Keep the defaults until the run has ended, or have it approved again after the deploy."
        )
    return None


async def _let_run(session: Session, call: CallEntry) -> Decision | None:
    """Answer the open question about a call, if there is one, and return that answer."""
    question = await session.write(questions.open_about, call.ref)
    if question and (decision := _LETS_IT_RUN.get(question.reason)):
        with suppress(DecisionError):  # An attempt that is still running will settle the call by itself.
            await session.write(answers.resolve, question.id, answers.Answer(decision, None, None, None, None), ...)
            return decision
    return None


def _named(error: Exception) -> str:
    return f"{type(error).__name__}: {credentials.redact(str(error))}"


def _without_hooks(tool: Tool[..., Any]) -> Tool[..., Any]:
    """Planning would otherwise call `needs_approval`, and connect to the database of `transaction=`."""
    made = copy.copy(tool)
    made.options, made.database = replace(tool.options, needs_approval=bool(tool.options.needs_approval)), None
    return made


async def _resume_child(setting: Setting, call: CallEntry, driver: Driver) -> None:
    parent = Parent(setting.tenure, call.seq, setting.place.root_run_id)
    spec = RunSpec(str(call.child), None, call.tool, None, setting.tenant, "{}", driver.thread_tool, parent=parent)
    with suppress(RunCancelledError):  # Its parent is told so, and goes on.
        await _resume(
            setting.session, spec._replace(is_workflow=not driver.model), driver, setting.deps, setting.budget
        )


class _Replay(Execution):
    """Notes the steps that the function wants to have started or continued."""

    def __init__(self, setting: Setting, steps: Steps) -> None:
        super().__init__(setting, steps, only_recalls=True)
        self.accepts_undone = False
        self.open_steps: list[Step] = []

    def start(self, step: Step) -> "asyncio.Future[CallEntry]":
        if not step.call.category:
            self.open_steps.append(step)
        return super().start(step)


async def _replay(setting: Setting, driver: WorkflowDriver, claim: Claim) -> None:
    steps = Steps(setting.tenure.run_id, claim.entries, claim.is_step)
    recorded = [call for call in steps.unreached() if not (call.is_engines or is_completion(call))]
    replay = _Replay(setting, steps)
    try:
        async with asyncio.timeout(REPLAY_PATIENCE):
            ending = await driver.retrace(replay, claim.entries, recorded)
    except TimeoutError:
        raise Unknown(f"its workflow waited {REPLAY_PATIENCE:g} s for something that is no step") from None
    unreached = [call for call in recorded if not steps.is_reached(call)]
    for error in (end for end in ending if isinstance(end, BaseException)):
        # A refused step is how some workflows end, whichever code they run.
        if unreached or not all(isinstance(cause, StepFailedError | PermanentError) for cause in _causes(error)):
            raise error if isinstance(error, Exception) else RuntimeError(repr(error))
    for step in replay.open_steps:
        if step.call.seq:
            await _advance(setting, step.call, step.tool)
        elif step.tool and (equal := steps.left_behind(step.tool, step.call)):
            raise Obstacle(
                f"A person would be asked whether step {step.call.step!r} of run {setting.tenure.run_id!r} is the "
                f"recorded step {equal[0].step!r} under a new name. Keep the old name until the run has ended."
            )
    for block in [call.step for call in steps.calls.values() if call.undo == "block"]:
        inside = [call for call in steps.calls.values() if block in json.loads(call.blocks or "[]")]
        tools = {call.seq: made for call in inside if (made := steps.tool_of(call))}
        await _undo(setting, claim.entries, [call.seq for call in inside], tools)
    if unreached and not ending:
        raise Unknown("the replay of its workflow comes to a step that has yet to run, before some recorded steps")
    if unreached:
        await _leave_behind(setting, steps, unreached)


async def _leave_behind(setting: Setting, steps: Steps, unreached: list[CallEntry]) -> None:
    """The function has returned without these steps."""
    for call in (call for call in unreached if not call.category):
        await _let_run(setting.session, call)
    positions = [call.seq for call in unreached]
    left = await setting.session.write(workflows.drop_unstarted, setting.tenure, [], positions, False)
    for seq in left.started:
        await _advance(setting, steps.calls[seq], None)
    reused = {call.duplicate_of for call in steps.calls.values()}
    forgotten = [steps.calls[seq] for seq in left.effects if steps.calls[seq].ref not in reused]
    if forgotten and not any(is_completion(call) and call.approved for call in steps.calls.values()):
        raise Obstacle(
            f"Its workflow would return without reaching {plural(len(forgotten), 'recorded step')} with a side effect, "
            f"such as {forgotten[0].step!r} of run {setting.tenure.run_id!r}, so a person would be asked whether "
            "it may complete. Keep those steps until the run has ended."
        )


class _Undoing(Undoing):
    """Looks for the tool of each undo, and makes none."""

    async def _stop(self) -> list[CallEntry]:
        await super()._stop()
        return []

    async def _undo(self, target: CallEntry, tool: Tool[..., Any] | None, unknown: CallEntry | None) -> Any:
        if not (filled := undo.fill(tool, target)).tool:
            raise Obstacle(
                f"It is being undone, and a person would be asked about call {target.seq} of run {target.run_id!r}: "
                f"{filled.concerns[0]}."
            )
        return "undone"


async def _undo(
    setting: Setting, entries: list[Entry], positions: Collection[int], tools: Mapping[int, Tool[..., Any]]
) -> None:
    execution = Execution(setting, Steps(setting.tenure.run_id, entries, is_nested=False), only_recalls=True)
    try:
        await execution.run(_Undoing(execution, positions, tools).run)
    finally:
        await execution.close()


def _causes(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _causes(inner)
    else:
        yield error


def _is_for_want_of_deps(setting: Setting, error: BaseException) -> bool:
    try:
        setting.require_deps("its workflow")
    except InvalidInputError as refusal:
        return refusal.args == error.args
    return False
