"""Checks whether new code could continue an unfinished run.

The engine's own code claims the run, and plans and advances its open calls. It does so in a *rehearsal*, which forgets
every write and stops before each attempt and each request to a model. An open question gets the answer that lets its
call run.
"""

import asyncio
import copy
import itertools
import json
from collections.abc import Callable, Collection, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from durable_agent import actions, credentials, repeats
from durable_agent.engine.budget import Budget
from durable_agent.engine.calls.planning import plan, remember_secrets
from durable_agent.engine.driver import Driver
from durable_agent.engine.ownership import setting_for
from durable_agent.engine.runtime.session import Session
from durable_agent.engine.setting import Setting
from durable_agent.engine.undoing import Undoing
from durable_agent.engine.workflow.driver import WorkflowDriver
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
from durable_agent.journal.queries import history
from durable_agent.journal.schema.rows import Run
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions import answers, calls, questions, renames, runs, workflows
from durable_agent.journal.transitions.entries import call_at
from durable_agent.journal.transitions.runs import Claim, Parent, RunSpec
from durable_agent.preflight.branches import Branches
from durable_agent.preflight.stage import REPLAY_PATIENCE, Stage
from durable_agent.records import Decision, is_completion
from durable_agent.text import plural, shorten
from durable_agent.tools import undo
from durable_agent.tools.definition import Tool

T = TypeVar("T")

_MOST_NAMED = 5
_LETS_IT_RUN: dict[str, Decision] = {"approval": "approve", "repeat": "approve", "unknown-outcome": "retry"}


class Obstacle(Exception):
    """Raised if the new code would make the run stop or need a person."""


class Unknown(Exception):
    """Raised if only executing the run could tell whether the new code fits it."""


@contextmanager
def _noted_in(unknowns: list[Unknown]) -> Iterator[None]:
    """Collect an `Unknown` and go on, so that it does not hide an obstacle in another part of the run."""
    try:
        yield
    except Unknown as why:
        unknowns.append(why)


def _raise_any(unknowns: list[Unknown]) -> None:
    if unknowns:
        raise Unknown(". Also, ".join(list(dict.fromkeys(map(str, unknowns)))[:_MOST_NAMED]))


async def rehearse(stage: Stage, run: Run, name: str | None, driver: Driver) -> None:
    """Return if `driver` could continue the run. Raise `Obstacle` if it could not, or `Unknown` if nobody can tell."""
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
            unknowns: list[Unknown] = []
            for call in claim.entries:
                if call.kind == "tool" and not call.category:
                    with _noted_in(unknowns):
                        await _advance(setting, call, driver.tools.get(call.tool))
            budget.take_step()
            _raise_any(unknowns)
    except Exception as error:
        if any(_is_for_want_of_deps(setting, cause) for cause in _causes(error)):
            raise Unknown("its workflow uses deps. Give them with --deps") from None
        raise


async def _advance(setting: Setting, call: CallEntry, tool: Tool[..., Any] | None) -> None:
    """Take an open call up to its next attempt, and raise `Obstacle` if the new code gets in its way."""
    session, tenure = setting.session, setting.tenure
    remember_secrets([call])
    planned = await _plan(setting, call, tool)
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


async def _plan(setting: Setting, call: CallEntry, tool: Tool[..., Any] | None) -> calls.Plan:
    if tool:
        setting = replace(setting, tools={**setting.tools, call.tool: _without_hooks(tool)})
    return (await plan(setting, call)).plan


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
    """Copy the tool, so that planning neither calls `needs_approval` nor connects to its `transaction=` database."""
    made = copy.copy(tool)
    made.options, made.database = replace(tool.options, needs_approval=bool(tool.options.needs_approval)), None
    return made


async def _resume_child(setting: Setting, call: CallEntry, driver: Driver) -> None:
    parent = Parent(setting.tenure, call.seq, setting.place.root_run_id)
    spec = RunSpec(str(call.child), None, call.tool, None, setting.tenant, "{}", driver.thread_tool, parent=parent)
    with suppress(RunCancelledError):  # The parent is told that its child was cancelled, and goes on.
        await _resume(
            setting.session, spec._replace(is_workflow=not driver.model), driver, setting.deps, setting.budget
        )


class _Replay(Execution):
    """Replays a workflow's function, and notes the steps that it asks to start or continue."""

    def __init__(self, setting: Setting, steps: Steps) -> None:
        super().__init__(setting, steps, only_recalls=True)
        self.accepts_undone = False
        self.open_steps: list[Step] = []
        self._branches = Branches()
        self._waits_for_no_step = self._has_timer = False

    async def run(self, function: Callable[[], Coroutine[Any, Any, T]]) -> T:
        async def watched() -> T:
            self._branches.watch()
            return await function()

        return await super().run(watched)

    async def let_branches_run(self, is_enough: Callable[[], bool]) -> None:
        """Also note what the branches wait for.

        The replay ends after the last call of this method, so this is the last moment at which they are alive.
        """
        await super().let_branches_run(is_enough)
        if not (self._is_stopping or is_enough()):
            self._waits_for_no_step, self._has_timer = self._branches.waits_for_no_step(), self._branches.has_timer()

    def may_hide(self, calls: list[CallEntry]) -> bool:
        """Return whether a lock or a timer could have kept even unchanged code from reaching these steps."""
        # A timeout can have taken the function past a step that is still open, but only to steps that came later.
        first = min(call.seq for call in calls)
        is_behind = any(self.steps.latest.get(str(step.call.step), first) < first for step in self.open_steps)
        return self._waits_for_no_step or (self._has_timer and is_behind)

    def start(self, step: Step) -> "asyncio.Future[CallEntry]":
        if not step.call.category:
            self.open_steps.append(step)
        return super().start(step)


async def _replay(setting: Setting, driver: WorkflowDriver, claim: Claim) -> None:
    """Replay a workflow from its recorded outcomes, and check its open steps, its unreached steps and its undos."""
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
    unknowns: list[Unknown] = []
    for step in replay.open_steps:
        if step.call.seq:
            with _noted_in(unknowns):
                await _advance(setting, step.call, step.tool)
    new = await _begin_new(replay, unreached)
    for block in [call.step for call in steps.calls.values() if call.undo == "block"]:
        inside = [call for call in steps.calls.values() if block in json.loads(call.blocks or "[]")]
        tools = {call.seq: made for call in inside if (made := steps.tool_of(call))}
        await _undo(setting, claim.entries, [call.seq for call in inside], tools)
    if unreached:
        with _noted_in(unknowns):
            await (_leave_behind(setting, steps, unreached) if ending else _stop_short(replay, unreached, new))
    with _noted_in(unknowns):
        await _fail_open_blocks(replay, claim.entries)
    _raise_any(unknowns)


async def _begin_new(replay: _Replay, unreached: list[CallEntry]) -> list[CallEntry]:
    """Begin the new steps that may stand for recorded ones, and return their calls. Raise if one would ask so."""
    setting, tools, begun = replay.setting, {call.tool for call in unreached}, []
    for step in (step for step in replay.open_steps if not step.call.seq):
        await replay.preparer.note_forerunners(step)
        if not (step.call.unseen or (step.call.tool in tools and step.call.step not in replay.steps.latest)):
            continue
        planned = await _plan(setting, step.call, step.tool)
        ruling = await setting.session.write(calls.add_call, setting.tenure, step.call, planned)
        begun.append(ruling.call)
        if isinstance(ruling.action, actions.AskPermission) and (
            found := await setting.session.write(_asked_because_of, ruling.call)
        ):
            earlier, decision = found
            if earlier.run_id == ruling.call.run_id and earlier.step == step.call.step:
                continue  # It starts afresh under its own name, and would ask with any code.
            said = f"{decision}. " if decision else ""
            raise Obstacle(
                f"A person would be asked whether step {step.call.step!r} of run {setting.tenure.run_id!r} is the "
                f"recorded step {earlier.step or earlier.tool!r} under a new name. {said}"
                "Keep the old name until the run has ended."
            )
    return begun


def _asked_because_of(tx: Transaction, call: CallEntry) -> tuple[CallEntry, str | None] | None:
    """Return a recorded step that the question about this new step names, and what a person has decided about it."""
    question, marked = questions.open_about(tx, call.ref), {earlier.ref for earlier in call.unseen_calls}
    for ref in (ref for ref in (question.earlier_calls if question else ()) if ref in marked):
        return (earlier := call_at(tx, ref)), renames.decision(tx, earlier)
    return None


async def _decided_among(setting: Setting, unreached: list[CallEntry]) -> list[CallEntry]:
    """Return the side effects, among and inside these steps, that would ask a person again under another name."""
    read, run_id = setting.session.store.read, setting.tenure.run_id
    below = read(history.calls_below, [call.child for call in unreached if call.child])
    # A step that a later question names has been renamed by an earlier deploy.
    named = {ref for question in read(history.questions_below, run_id) for ref in question.earlier_calls}
    found = [
        call
        for call in itertools.chain(unreached, *below)
        if (call.questioned or call.decision) and not (call.ref in named or call.is_engines or is_completion(call))
    ]
    return [call for call in found if await setting.session.write(renames.decision, call)]


async def _stop_short(replay: _Replay, unreached: list[CallEntry], new: list[CallEntry]) -> None:
    """Check the recorded steps that the function has not reached, while it waits for steps that have not ended."""
    setting, steps = replay.setting, replay.steps
    # No step starts in a block that has failed, and undoing the block deals with the steps in it.
    failed = {call.step for call in steps.calls.values() if call.undo in ("block", "undone-block")}
    unreached = [call for call in unreached if failed.isdisjoint(json.loads(call.blocks or "[]"))]
    decided = await _decided_among(setting, unreached)  # This comes first, since dropping a step closes its question.
    positions = [call.seq for call in unreached]
    left = await setting.session.write(workflows.drop_unstarted, setting.tenure, [], positions, False)
    # A declared key finds the effect under any name.
    reused = steps.reused() | {call.duplicate_of for call in new}
    acted = [steps.calls[seq] for seq in sorted({*left.effects, *left.started}) if steps.calls[seq].ref not in reused]
    known = reused | {call.ref for call in acted}
    at_stake = acted + [call for call in decided if call.ref not in known]
    if not at_stake or _may_complete(steps):
        return
    said = (
        f"replay of run {setting.tenure.run_id!r} stops without reaching "
        f"{plural(len(at_stake), 'recorded step')} with a side effect: {_listed(at_stake)}. "
    )
    if alike := [call for call in new if not call.duplicate_of and call.tool in {each.tool for each in at_stake}]:
        said += f"It comes to a new step of the same tool, which may do that effect again: {_listed(alike)}. "
    said += (
        "The check cannot see past a step that has yet to run. If such a recorded step comes later under its old name, "
        "all is well. If it was renamed, a person is asked about it, or with other arguments it runs as a new step"
    )
    if acted:
        said += " and may repeat the effect. If it was removed, a person is asked whether the run may complete"
    if replay.may_hide(at_stake):
        raise Unknown(f"the {said}. It waits for a lock, a timer or the like, so unchanged code may stop there too")
    raise Obstacle(f"The {said}. Keep the recorded steps, by name and ahead of new ones, until the run has ended.")


def _listed(steps: list[CallEntry]) -> str:
    more = f" and {len(steps) - _MOST_NAMED:,} more" if steps[_MOST_NAMED:] else ""
    return ", ".join(f"{call.step!r} ({call.tool})" for call in steps[:_MOST_NAMED]) + more


def _may_complete(steps: Steps) -> bool:
    """Return whether a person has already allowed the workflow to complete without some recorded steps."""
    return any(is_completion(call) and call.approved for call in steps.calls.values())


async def _fail_open_blocks(replay: _Replay, entries: list[Entry]) -> None:
    """Check that each block which the function is still inside could be undone, since it may yet fail.

    This check must come last, because it stops the block's steps.
    """
    steps = replay.steps
    blocks = {block for step in replay.open_steps if step.block for block in step.block.outwards()}
    for block in sorted((block for block in blocks if not block.outer), key=lambda block: block.name):
        inside = [steps.calls[steps.latest[name]] for name in block.reached if name in steps.latest]
        tools = {call.seq: made for call in inside if (made := steps.tool_of(call))}
        await _undo(replay.setting, entries, [call.seq for call in inside], tools, block.name)


async def _leave_behind(setting: Setting, steps: Steps, unreached: list[CallEntry]) -> None:
    """Check the recorded steps that the function has returned without reaching."""
    decided = await _decided_among(setting, unreached) if steps.is_nested else []
    for call in (call for call in unreached if not call.category):
        await _let_run(setting.session, call)
    positions = [call.seq for call in unreached]
    left = await setting.session.write(workflows.drop_unstarted, setting.tenure, [], positions, False)
    for seq in left.started:
        await _advance(setting, steps.calls[seq], None)
    reused = steps.reused()
    forgotten = [steps.calls[seq] for seq in left.effects if steps.calls[seq].ref not in reused]
    if forgotten and not _may_complete(steps):
        raise Obstacle(
            f"Its workflow would return without reaching {plural(len(forgotten), 'recorded step')} with a side effect, "
            f"such as {forgotten[0].step!r} of run {setting.tenure.run_id!r}, so a person would be asked whether "
            "it may complete. Keep those steps until the run has ended."
        )
    if decided:
        raise Unknown(
            f"its child run {setting.tenure.run_id!r} no longer reaches {_listed(decided)}, about which a person was "
            "asked. They would be asked again if such a step has moved to another workflow"
        )


class _Undoing(Undoing):
    """Checks that the tool of each undo can be found, and executes no undo."""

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


class _PossibleUndoing(_Undoing):
    """Checks the undos that would be needed if a block failed, which it has not so far."""

    block_name = ""

    async def _stop(self) -> list[CallEntry]:
        for doubt in await Undoing._stop(self):
            if doubt.received:
                await self._undo(doubt, await self._tool_of(doubt), None)
        return []

    async def _undo(self, target: CallEntry, tool: Tool[..., Any] | None, unknown: CallEntry | None) -> Any:
        filled = undo.fill(tool, target)
        is_renamed = tool and json.loads(target.received or "{}").get("function", tool.qualname) != tool.qualname
        if filled.tool and not is_renamed:
            return "undone"
        why = filled.concerns[0].partition(", so it cannot be undone now")[0]
        said = (
            f"block {self.block_name!r} fails, call {target.seq} of run {target.run_id!r} ({target.tool}) would not be "
            f"undone without a person: {why}"
        )
        if target.step and not tool:
            raise Unknown(f"if its {said}")  # The replay of an unchanged child may stop short too.
        raise Obstacle(f"If its {said}. Keep the tool and its undo as they were until the run has left the block.")


async def _undo(
    setting: Setting,
    entries: list[Entry],
    positions: Collection[int],
    tools: Mapping[int, Tool[..., Any]],
    open_block: str | None = None,
) -> None:
    """Rehearse undoing the calls at these positions. `open_block` names their block, if that has not failed yet."""
    execution = Execution(setting, Steps(setting.tenure.run_id, entries, is_nested=False), only_recalls=True)
    undoing = _Undoing(execution, positions, tools)
    if open_block:
        undoing = _PossibleUndoing(execution, positions, tools)
        undoing.block_name = open_block
    try:
        await execution.run(undoing.run)
    finally:
        await execution.close()


def _causes(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _causes(inner)
    else:
        yield error


def _is_for_want_of_deps(setting: Setting, error: BaseException) -> bool:
    """Return whether this is the error with which the engine refuses to go on without the run's deps."""
    try:
        setting.require_deps("its workflow")
    except InvalidInputError as refusal:
        return refusal.args == error.args
    return False
