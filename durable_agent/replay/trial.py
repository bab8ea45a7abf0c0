"""Executes one run of a replay. The engine's own driver runs, with the record in place of the tools and the journal.

An agent's loop and a workflow's execution reach the world in two ways: they hand over calls, and they write through
their session. A `Trial` answers the calls. It is also their session, which has no store, so it can write nothing.
"""

import asyncio
import heapq
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, TypeVar, cast

from durable_agent import transcript
from durable_agent.engine import delegation
from durable_agent.engine.budget import Budget
from durable_agent.engine.calls.planning import annotated, defect_of, remember_secrets
from durable_agent.engine.driver import Driver
from durable_agent.engine.loop import Loop
from durable_agent.engine.ownership import described, setting_for
from durable_agent.engine.runtime.session import Session
from durable_agent.engine.setting import Setting
from durable_agent.engine.workflow import waiting
from durable_agent.engine.workflow.driver import WorkflowDriver
from durable_agent.engine.workflow.execution import Execution, let_others_run
from durable_agent.engine.workflow.steps import Step, Steps
from durable_agent.entries import CallEntry, Entry, Outcome, PromptEntry
from durable_agent.errors import InvalidInputError, LimitExceededError, StepFailedError
from durable_agent.journal.queries.recordings import RecordedRun, Recording
from durable_agent.journal.storage.store import Store
from durable_agent.journal.transitions import entries, messages, pauses, runs, undoing
from durable_agent.journal.transitions.calls import Turn
from durable_agent.journal.transitions.entries import Tenure
from durable_agent.journal.transitions.pauses import Stuck
from durable_agent.journal.transitions.runs import Claim, RunSpec
from durable_agent.replay.differences import NewEffect
from durable_agent.replay.matching import AnyTool, Record, Recorded, Role, Track, is_open
from durable_agent.text import to_json
from durable_agent.tools import undo
from durable_agent.tools.results import encode

T = TypeVar("T")
E = TypeVar("E", bound=Entry)

_SPARE_REPLIES = 50
"""A model may make twice as many replies as in the record, plus this number. Without a limit it might never stop."""
_NO_RECORDING = transcript.reported("not-run", "This is a replay, and no result is recorded for this call.")
_TAKEN_AS_DONE = transcript.returned(None, "This is a replay, so take this as done. No result is recorded for it.")


class RecordEnds(Exception):
    """Raised where the recorded run got no further, so that nobody knows what would come next."""


class DepsMissing(InvalidInputError):
    """Raised when the code may need the deps that the recorded run had, and the replay was given none."""


class _Setting(Setting):
    def require_deps(self, user: str) -> None:
        if self.had_deps and self.deps is None:
            raise DepsMissing(
                f"Run {self.tenure.run_id!r} had deps, which {user} may need, so it was not replayed. Pass deps, or "
                "--deps on the command line. No tool gets them, so a stand-in will do."
            )


@dataclass(slots=True)
class Findings:
    """The state that all runs of one replay share: the record, and what has been found so far."""

    recording: Recording
    record: Record
    deps: Any
    new: list[NewEffect] = field(default_factory=list)
    now_reads: list[Recorded] = field(default_factory=list)
    """The recorded side effects whose tools have since become reads."""
    done: dict[tuple[str, str], CallEntry] = field(default_factory=dict)
    """The side effects that have succeeded, by function and form."""
    unrecorded_reads: int = 0
    is_reordered: bool = False
    has_agent_failed: bool = False

    def repeats_failure(self, error: BaseException, run: RecordedRun) -> bool:
        """Return whether a workflow failed exactly as the recorded run did, which shows that it has not changed.

        The failure of an agent or a reached limit never counts, since it shows nothing about the code.
        """
        return not (self.has_agent_failed or isinstance(error, LimitExceededError)) and described(error) == run.error


class _Done(NamedTuple):
    """A side effect of the replay that a failing block would undo."""

    call: CallEntry
    tool: AnyTool
    recorded: Recorded | None


class Trial(Session):
    """The replay of one run. Each sub-agent or child workflow gets a trial of its own."""

    def __init__(
        self, findings: Findings, driver: Driver, track: Track, prompt: PromptEntry, path: Role, above: Budget | None
    ) -> None:
        super().__init__(cast(Store, None))
        self._findings, self._driver, self.track, self._path = findings, driver, track, path
        self._run_id, self._positions = prompt.run_id, itertools.count(1)
        self._undoable: dict[int, list[_Done]] = {}
        """The effects that can be undone, by the position of the call that made them, itself or through a sub-agent."""
        self.is_undoing_unfinished = False
        known = findings.recording
        self._claim = Claim(
            Tenure(self._run_id, 0),
            [self.placed(prompt)],
            known.thread_id,
            known.metadata,
            earlier=() if above else known.earlier,
            had_deps=known.had_deps,
        )
        self.budget = Budget(self._run_id, driver.limits, self._claim, above, driver.model)
        findings.record.tools |= {(track.role, name): tool for name, tool in driver.tools.items()}

    async def play(self) -> Any:
        """Execute the run and return its output. Raise `RecordEnds` if the record ends first."""
        driver, claim, known = self._driver, self._claim, self._findings.recording
        spec = RunSpec(self._run_id, None, None, known.thread_id, known.tenant, "{}", None)
        live = setting_for(self, spec, driver, claim, self.budget, self._findings.deps)
        self._setting = _Setting(*(getattr(live, each.name) for each in fields(live)))
        try:
            if isinstance(driver, Loop):
                return await self._converse(driver)
            assert isinstance(driver, WorkflowDriver)
            return await self._execute(driver)
        finally:
            self._findings.is_reordered |= self.track.is_reordered

    async def _converse(self, loop: Loop) -> Any:
        try:
            return (await loop.converse(self._setting, self._claim, self, lambda _: self.track.is_interrupted())).output
        except Exception as error:
            self._findings.has_agent_failed |= not isinstance(error, RecordEnds)
            raise

    async def _execute(self, workflow: WorkflowDriver) -> Any:
        found = self._claim.entries
        execution = _Execution(self, self._setting, transcript.workflow_arguments(found[0])[1])
        try:
            return (await workflow.output_of(execution, found))[0]
        except Exception as error:
            run = self.track.run
            if run and run.status == "cancelled" and self._is_as_recorded(error, run):
                raise RecordEnds from error
            raise
        finally:
            await execution.close()

    def _is_as_recorded(self, error: BaseException, run: RecordedRun) -> bool:
        """Return whether a workflow's error agrees with a recorded run that was cancelled.

        The cancellation may have followed a failure, or may have ended a step.
        """
        if isinstance(error, BaseExceptionGroup):
            return all(self._is_as_recorded(inner, run) for inner in error.exceptions)
        if isinstance(error, StepFailedError):
            return error.outcome.observation != _NO_RECORDING.content and self.track.is_interrupted()
        return self._findings.repeats_failure(error, run)

    def placed(self, entry: E) -> E:
        """Return the entry with this run's id and its next position, as the journal would."""
        return cast(E, entry._replace(run_id=self._run_id, seq=next(self._positions)))

    # These methods stand in for the journal.

    async def write(self, transition: Callable[..., T], *args: Any, owed: bool = False) -> T:
        stand_ins: dict[Callable[..., Any], Callable[..., Any]] = {
            runs.append: self.placed,
            runs.reject: lambda turn, objection: [self._replied(turn), self.placed(objection)],
            runs.complete: self._complete,
            messages.read: self._messages,
            pauses.with_news: lambda blocked: [],
            pauses.pause: self._end,
            undoing.stop_children: lambda positions: None,
            undoing.stop_calls: self._undo,
            undoing.mark: lambda calls, mark: None,
        }
        # Each transition first takes the run's `Tenure`, which no stand-in needs.
        result: T = stand_ins[transition](*args[1:])
        return result

    def _end(self, *_: object) -> None:
        raise RecordEnds

    def _replied(self, turn: Turn) -> Entry:
        assert turn.reply
        track = self.track
        track.replies += 1
        if track.replies > 2 * track.recorded_replies + _SPARE_REPLIES:
            raise LimitExceededError(
                f"The model of run {self._run_id!r} had not stopped after {track.replies} replies, "
                f"where the record has {track.recorded_replies}."
            )
        return self.placed(turn.reply)

    def _complete(self, answer: Turn) -> list[Entry]:
        """Record the final reply, and deliver the next recorded messages, since no run completes with one unread."""
        ahead = self.track.interruptions
        return [self._replied(answer), *(self._messages() if ahead and ahead[0].messages else ())]

    def _messages(self) -> list[PromptEntry]:
        if not (self.track.interruptions and (found := self.track.take_messages())):
            raise RecordEnds
        return list(map(self.placed, found))

    def _undo(self, positions: Sequence[int]) -> dict[str, list[Entry]]:
        """Compare the undos of these calls with the record, and leave the engine no undo to execute."""
        findings = self._findings
        for call, tool, recorded in (done for seq in positions for done in self._undoable.pop(seq, ())):
            assert tool.undo
            then = findings.record.undos.get(recorded.call.ref) if recorded else None
            if then and then.call.tool == tool.undo.name:
                then.is_taken = True
            elif not (recorded and self.is_undoing_unfinished):
                filled = undo.fill(tool, call)
                asked = CallEntry(filled.name, filled.args, undoes=to_json(call.ref))
                findings.new.append(NewEffect(asked, tool.undo, self.track.role, self._path))
        if self.is_undoing_unfinished:
            raise RecordEnds
        return {self._run_id: []}

    # These methods stand in for an agent's `Batches`.

    async def resume(self) -> None:
        """Do nothing. A replay starts from the prompt, so no call is open."""

    async def run(self, turn: Turn) -> None:
        """Answer the calls of one model reply from the record."""
        reply, setting = self._replied(turn), self._setting
        calls = [self.placed(annotated(setting, call)) for call in turn.calls]
        remember_secrets(calls)
        ended: list[CallEntry | None] = []
        for call in calls:
            if not self.budget.take_calls(1):
                self.budget.check_calls()
            if defect := defect_of(setting, call):
                self.track.excuse(call)
                ended.append(_ended(call, transcript.reported(defect.category, entries.redacted(defect.message, call))))
            else:
                tool = setting.tools[call.tool]
                ended.append(await self.answer(tool, call, *self.find(tool, call)))
        if not all(ended):
            # This waits for the end of the loop, because the recorded run asked for the reply's other calls too.
            raise RecordEnds
        self._claim.entries.extend([reply, *filter(None, ended)])

    # These methods answer the calls of both agents and workflows.

    def find(self, tool: AnyTool, call: CallEntry) -> tuple[Recorded | None, str]:
        """Return the recorded call that matches this one, or None, together with the call's form."""
        track, record = self.track, self._findings.record
        record.tools[track.role, tool.name] = tool
        form = record.meaning(tool, call.args).form
        recorded = track.find(tool, call, form, by_name=tool in waiting.TOOLS)
        return recorded or (track.child_like(call, self._driver.tools) if tool.delegation else None), form

    async def answer(self, tool: AnyTool, call: CallEntry, recorded: Recorded | None, form: str) -> CallEntry | None:
        """Return the call with its outcome, or None if the record ends at this call."""
        if not recorded and not tool.delegation and self.track.ends_at(tool, call):
            if tool.options.side_effect:
                self._effect(tool, call, None, form)  # The effect is still compared with the record.
            return None
        if not recorded and call.step and self.track.is_interrupted():
            return None
        if tool.delegation and (not recorded or recorded.call.child):
            return await self._delegate(tool, call, recorded)
        if tool.options.side_effect:
            return self._effect(tool, call, recorded, form)
        if recorded:
            if recorded.was_effect(tool):
                self._findings.now_reads.append(recorded)
            return _as_recorded(call, recorded.call)
        if tool is waiting.sleep:
            return _ended(call, transcript.returned(None))
        self._findings.unrecorded_reads += 1
        return _ended(call, _NO_RECORDING)

    def _effect(self, tool: AnyTool, call: CallEntry, recorded: Recorded | None, form: str) -> CallEntry | None:
        """Answer a side effect, and note it as new unless the recorded run made it too."""
        findings, track = self._findings, self.track
        original = findings.done.get((tool.qualname, form))
        # A key function may tell equal arguments apart, and nobody can know without calling it.
        reuses = tool.rules.on_repeat in ("reuse", "reuse-in-run") and not callable(tool.options.idempotency_key)
        if original and reuses and not recorded:
            return _ended(call, transcript.duplicate(call, original, may_show=True, did_as_asked=True))
        if recorded:
            then = recorded.call
            is_no_duplicate_now = then.original_run_id in findings.record.runs and tool.rules.on_repeat == "run"
            # The second case is a tool that was a read when the run was recorded.
            is_new = is_no_duplicate_now or bool(then.attempts and not recorded.was_effect(tool))
            ended = _as_recorded(call, then)
        else:
            # A workflow needs a value to go on, so a step with other arguments gets the result recorded under its name.
            named, is_new = track.step_like(call), True
            unrecorded = _ended(call, _TAKEN_AS_DONE)._replace(effect="new", attempts=1)
            ended = _as_recorded(call, named.call._replace(proposed=None)) if named else unrecorded
            track.stage += 1
        if is_new:
            findings.new.append(NewEffect(call, tool, track.role, self._path))
        if ended and ended.category == "ok":
            findings.done.setdefault((tool.qualname, form), ended)
        if ended and ended.has_acted and tool.undo:
            self._undoable[call.seq] = [_Done(ended, tool, recorded or track.step_like(call))]
        return ended

    async def _delegate(self, tool: AnyTool, call: CallEntry, recorded: Recorded | None) -> CallEntry | None:
        """Replay a sub-agent or child workflow, and return the call with its output as the outcome."""
        assert tool.delegation
        record, then = self._findings.record, recorded and recorded.call
        if not (prompt := tool.delegation.prompt_for(call.args)):
            return _ended(call, delegation.EMPTY_PROMPT)
        if then:
            run_id, track = str(then.child), record.tracks[str(then.child)]
        else:
            run_id = delegation.child_id(self._run_id, tool.name, call.seq)
            track = Track(record, (*self.track.role, tool.name), None)
            self.track.stage += 1
        prompt, path, call = prompt._replace(run_id=run_id), (*self._path, tool.name), call._replace(child=run_id)
        child = Trial(self._findings, tool.delegation.driver, track, prompt, path, self.budget)
        try:
            outcome = transcript.returned(encode(await child.play()))
        except RecordEnds:
            outcome = None
        finally:
            self._undoable[call.seq] = [done for some in child._undoable.values() for done in some]
        if then and then.category and then.category != "ok":
            return _as_recorded(call, then)  # Somebody stopped the sub-agent, which no new code would change.
        return outcome and _ended(call, outcome)._replace(attempts=1)


class _Execution(Execution):
    """Runs a workflow's function as if for the first time, and answers each step from the record."""

    def __init__(self, trial: Trial, setting: Setting, secrets: Sequence[str]) -> None:
        super().__init__(setting, Steps(setting.tenure.run_id, [], is_nested=False), secrets)
        self._trial = trial
        self._ahead = deque(trial.track.calls)
        self._failures = {each.call.end_seq for each in self._ahead if each.call.category not in (None, "ok")}
        self._turns: list[tuple[int, int, asyncio.Event, asyncio.Event]] = []
        self._usher: asyncio.Task[None] | None = None

    async def _carry_out(self, setting: Setting, step: Step) -> CallEntry | Stuck:
        trial, track = self._trial, self._trial.track
        step.call = call = trial.placed(step.call)
        self._note_placed(step)
        if call.is_engines:
            failure = track.steps.get(call.step)
            if not failure and track.is_interrupted():
                return Stuck(call.seq)
            trial.is_undoing_unfinished = bool(failure and failure.call.undo == "block")
            return _ended(call, transcript.returned(None))
        assert step.tool
        recorded, form = trial.find(step.tool, call)
        track.is_reordered &= not self._has_branches
        if not (self._failures and self._has_branches and recorded and recorded.call.end_seq):
            return await trial.answer(step.tool, call, recorded, form) or Stuck(call.seq)
        heapq.heappush(self._turns, (recorded.call.end_seq, call.seq, turn := asyncio.Event(), over := asyncio.Event()))
        if not self._usher or self._usher.done():
            self._usher = asyncio.create_task(self._end_in_order())
        try:
            ended = await trial.answer(step.tool, call, recorded, form)
            await turn.wait()
        finally:
            over.set()
        return ended or Stuck(call.seq)

    async def _end_in_order(self) -> None:
        """Let the steps of parallel branches end in their recorded order.

        A failure may cancel other branches, which must by then be as far as they were in the recorded run.
        """
        while self._turns:
            await let_others_run()
            if self._turns[0][0] in self._failures:
                await self.let_branches_run(self._has_caught_up)
                self._has_caught_up(gives_up=True)
            _, _, turn, over = heapq.heappop(self._turns)
            turn.set()
            await over.wait()

    def _has_caught_up(self, gives_up: bool = False) -> bool:
        """Return whether the function has asked for every step that was recorded before the next step's end.

        With `gives_up`, stop expecting the steps that it has not asked for.
        """
        ahead, position = self._ahead, self._turns[0][0]
        while ahead and ahead[0].call.seq < position:
            if not (ahead[0].is_taken or gives_up):
                return False
            ahead.popleft()
        return True


def _ended(call: CallEntry, outcome: Outcome) -> CallEntry:
    original_run_id, original_seq = outcome.duplicate_of or (None, None)
    told = call._replace(category=outcome.category, content=outcome.content, format=outcome.format, data=outcome.data)
    return told._replace(result_at=outcome.result_at, original_run_id=original_run_id, original_seq=original_seq)


def _as_recorded(call: CallEntry, then: CallEntry) -> CallEntry | None:
    """Return the call with the outcome of the recorded call `then`, or None if that has no outcome.

    If a person edited the recorded call's arguments, the same edit applies to this call.
    """
    if is_open(then):
        return None
    args, proposed = (then.args, call.args) if then.proposed else (call.args, None)
    ended = then._replace(run_id=call.run_id, seq=call.seq, call_id=call.call_id, step=call.step, blocks=call.blocks)
    return ended._replace(tool=call.tool, args=args, proposed=proposed, undo=None, secrets=call.secrets or then.secrets)
