"""Finding the recorded call that answers a call of the replay. Nothing here does I/O.

Two calls are equal if today's tool would receive the same values from them. Each recorded side effect answers one
equal call, in any order. What is left over on either side is a difference (`differences.py`).

A read may have been recorded several times, before and after a write. So each call has a *stage*, which is the number
of side effects and sub-agents that came before it in its run, and a read gets the answer of the stage that it is at.
"""

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from durable_agent import forms, repeats, transcript
from durable_agent.engine.calls.planning import BLANK_KEY
from durable_agent.engine.loop import OBJECTION
from durable_agent.engine.workflow.driver import is_completion
from durable_agent.entries import CallEntry, PromptEntry
from durable_agent.journal.queries.recordings import RecordedRun, Recording
from durable_agent.journal.transitions.workflows import was_dropped
from durable_agent.text import to_json
from durable_agent.tools import identity
from durable_agent.tools.definition import Tool

AnyTool = Tool[..., Any]
Role = tuple[str, ...]
"""The names of the sub-agents that lead to a run. The runs of one role can answer each other's calls."""

MOST_COMPARED = 50
"""A call is compared with so many others for likeness, which keeps the time linear in the number of calls."""
_stage_of = attrgetter("stage")


@dataclass(slots=True, eq=False)
class Recorded:
    call: CallEntry
    stage: int
    role: Role
    is_taken: bool = False

    def was_effect(self, tool: AnyTool | None) -> bool:
        """Only the tool can tell that of a call which never started. If it is gone, the call may have been one."""
        call = self.call
        if call.effect or call.duplicate_of:
            return True
        return not call.attempts and call.category in (None, "not-run") and (not tool or tool.options.side_effect)


class Interruption(NamedTuple):
    """A point at which a user wrote to the run. Without `messages`, the run was stopped there and its record ends."""

    replies: int
    stage: int
    overtaken: list[CallEntry]
    """The calls that it kept from starting."""
    messages: list[PromptEntry]


class Meaning(NamedTuple):
    """What a call's arguments mean to today's tool."""

    form: str
    constants: repeats.Json
    values: repeats.Json


@dataclass(slots=True)
class _Equal:
    """The equal calls of one recorded run."""

    in_order: list[Recorded] = field(default_factory=list)
    free: deque[Recorded] = field(default_factory=deque)


class Record:
    """The recorded calls of a whole tree of runs."""

    def __init__(self, recording: Recording) -> None:
        self.runs = {run.run_id: run for run in recording.runs}
        self.tracks: dict[str, Track] = {}
        self.tools: dict[tuple[Role, str], AnyTool] = {}
        """Today's tools, as far as the replay has met them."""
        self.undos: dict[object, Recorded] = {}
        """The undos that a workflow's blocks made, by the call that each takes back."""
        self.hides_secrets = recording.hides_secrets
        self._calls: defaultdict[tuple[Role, str], list[Recorded]] = defaultdict(list)
        self._equal: dict[tuple[Role, str], dict[str, dict[str, _Equal]]] = {}
        roles: dict[str | None, Role] = {}
        for run in recording.runs:
            track = self.tracks[run.run_id] = Track(self, roles.get(run.run_id, ()), run)
            for recorded in track.calls:
                roles[recorded.call.child] = (*track.role, recorded.call.tool)
                self._calls[track.role, recorded.call.tool].append(recorded)

    def meaning(self, tool: AnyTool, args: str) -> Meaning:
        if self.hides_secrets:
            args = transcript.quoted(args, tool.secrecy.declared(args))
        try:
            arguments = identity.read(tool.parameters, args, tool.parameters.validate(args))
        except Exception:
            return Meaning(forms.exact(transcript.arguments_of(args)), {}, {})
        return Meaning(identity.meaning(tool.name, arguments), arguments.reading.constants, arguments.reading.data)

    def old_defaults(self, tool: AnyTool, call: CallEntry) -> dict[str, Any]:
        """The defaults that a recorded call got, and that today's tool has changed."""
        today = self.meaning(tool, call.as_proposed).constants if call.constants else {}
        then = call.constants.items()
        return {name: value for name, value in then if name in today and forms.exact(value) != forms.exact(today[name])}

    def form_of(self, tool: AnyTool, call: CallEntry) -> str:
        """The same for a recorded call and for a call of the replay that asks for the same."""
        if call.category in ("malformed", "unknown-tool") and BLANK_KEY not in (call.content or ""):
            return ""  # It was refused then, so it is no answer to a call that would run now.
        if old := self.old_defaults(tool, call):
            return self.meaning(tool, to_json(transcript.arguments_of(call.as_proposed) | old)).form
        return self.meaning(tool, call.as_proposed).form

    def equal(self, role: Role, tool: AnyTool, form: str) -> dict[str, _Equal]:
        """By run."""
        if (key := (role, tool.name)) not in self._equal:
            by_form = self._equal[key] = {}
            for recorded in self._calls.get(key, ()):
                by_run = by_form.setdefault(self.form_of(tool, recorded.call), {})
                equal = by_run.setdefault(recorded.call.run_id, _Equal())
                equal.in_order.append(recorded)
                equal.free.append(recorded)
        return self._equal[key].get(form, {})


class Track:
    """One recorded run, and how far the replay has got in it. A sub-agent that is new has an empty one."""

    def __init__(self, record: Record, role: Role, run: RecordedRun | None) -> None:
        self._record, self.role, self.run = record, role, run
        self.calls: list[Recorded] = []
        self.steps: dict[str | None, Recorded] = {}
        """A workflow's steps by name, and the failures of its blocks."""
        self.interruptions: deque[Interruption] = deque()
        self.recorded_replies = self.replies = self.stage = 0
        self.is_reordered = self._is_overtaken = False
        self._latest_start = 0
        self._reads: Counter[tuple[str, int]] = Counter()
        if run:
            self._read(run)
        self._children = deque(recorded for recorded in self.calls if recorded.call.child)
        self._open = [each for each in self.calls if is_open(each.call) and not (each.call.step or each.call.child)]
        """The calls at which an agent's record ends."""
        self._unasked = {each.call.tool: deque[Recorded]() for each in self._open}
        """For their tools, the recorded calls that no altered call has stood in for."""
        for recorded in self.calls:
            if recorded.call.tool in self._unasked:
                self._unasked[recorded.call.tool].append(recorded)

    def _read(self, run: RecordedRun) -> None:
        stage, overtaken = 0, list[CallEntry]()
        # A step that has failed for a passing reason starts afresh, so only its last call counts.
        last = {entry.step: entry for entry in run.entries if entry.kind == "tool"}
        for before, entry in zip(run.entries, run.entries[1:], strict=False):
            if entry.kind == "model":
                self.recorded_replies += 1
            elif entry.kind == "prompt" and not (before.kind == "model" and entry.content.startswith(OBJECTION)):
                if not self.interruptions or self.interruptions[-1].replies < self.recorded_replies:
                    self.interruptions.append(Interruption(self.recorded_replies, stage, overtaken, []))
                self.interruptions[-1].messages.append(entry)
                overtaken = []
            elif entry.kind != "tool" or (entry.step and last[entry.step] is not entry):
                continue
            elif entry.is_overtaken and not (entry.attempts or entry.step):
                overtaken.append(entry)
            else:
                self._file(Recorded(entry, stage, self.role))
                stage += _moves_on(entry)
        if overtaken or run.status in ("running", "cancelled"):
            self.interruptions.append(Interruption(self.recorded_replies, stage, overtaken, []))

    def _file(self, recorded: Recorded) -> None:
        call = recorded.call
        if call.undoes and call.blocks:  # An operator has ordered any other undo, and the code has no say in those.
            self._record.undos[call.undo_of] = recorded
        elif call.step:
            self.steps[call.step] = recorded
        if not (call.is_engines or is_completion(call)):
            self.calls.append(recorded)

    def is_interrupted(self) -> bool:
        """Whether the replay has got as far as the recorded run had when it was next interrupted."""
        ahead = self.interruptions[0] if self.interruptions else None
        if not ahead or self._is_overtaken:
            return bool(ahead)
        is_as_far = self.replies >= ahead.replies and self.stage >= ahead.stage
        return is_as_far and (bool(ahead.messages) or not self._awaits_effect())

    def _awaits_effect(self) -> bool:
        """A replay that stopped short of the record's last side effect would report it as dropped."""
        tools = self._record.tools
        return any(not each.is_taken and each.was_effect(tools.get((self.role, each.call.tool))) for each in self._open)

    def ends_at(self, tool: AnyTool, call: CallEntry) -> bool:
        """Whether this call, which has no equal in the record, stands in for one that has no outcome there."""
        if call.step:
            named = self.step_like(call)
            return bool(named and is_open(named.call))
        left = self._unasked.get(call.tool)
        if not left or (not tool.options.side_effect and self._awaits_effect()):
            return False
        while left and left[0].is_taken:
            left.popleft()
        free = (each for each in islice(left, MOST_COMPARED) if not each.is_taken)
        if not (closest := max(free, key=partial(likeness, call), default=None)):
            return False
        left.remove(closest)
        return is_open(closest.call)

    def take_messages(self) -> list[PromptEntry]:
        self._is_overtaken = False
        return self.interruptions.popleft().messages

    def find(self, tool: AnyTool, call: CallEntry, form: str, by_name: bool = False) -> Recorded | None:
        """The recorded call that is equal to this one. `by_name` lets a step's name alone decide."""
        named = self.step_like(call)
        # The original of a duplicate goes first, since the step may be that very one under a new name.
        is_free = named and not (named.is_taken or named.call.duplicate_of)
        if by_name or (named and is_free and self._record.form_of(tool, named.call) == form):
            return named and self.take(named)
        if self.is_interrupted() and (overtaken := self._overtaken(tool, form)):
            return overtaken
        equal = self._record.equal(self.role, tool, form)
        own = equal.get(self.run.run_id) if self.run else None
        if tool.delegation:
            found = own and _first_free([own])
        elif tool.options.side_effect:
            found = (own and _first_free([own])) or _first_free(equal.values())
        else:
            found = self._read_now(own, form) if own else next((each.in_order[0] for each in equal.values()), None)
        return self.take(found) if found else self._overtaken(tool, form)

    def step_like(self, call: CallEntry) -> Recorded | None:
        """The recorded step with this one's name and tool."""
        named = self.steps.get(call.step)
        return named if named and named.call.tool == call.tool else None

    def child_like(self, call: CallEntry, tools: Container[str]) -> Recorded | None:
        """The recorded sub-agent for a call whose prompt is worded otherwise, or whose sub-agent has a new name."""
        if (named := self.steps.get(call.step)) and named.call.child and not named.is_taken:
            return self.take(named)
        while self._children and self._children[0].is_taken:
            self._children.popleft()
        free = [each for each in islice(self._children, MOST_COMPARED) if not each.is_taken]
        gone = [] if call.step else [each for each in free if each.call.tool not in tools]
        candidates = [each for each in free if each.call.tool == call.tool] or gone
        found = max(candidates, key=partial(likeness, call), default=None)
        return found and self.take(found)

    def excuse(self, call: CallEntry) -> None:
        """The call cannot be made. If the recorded run stopped before it had looked at the same call, neither asked."""
        for recorded in reversed(self.calls):
            then = recorded.call
            if then.category or then.attempts or then.questioned:
                break
            recorded.is_taken |= (then.tool, then.args) == (call.tool, call.args)

    def take(self, recorded: Recorded) -> Recorded:
        call, is_own = recorded.call, self.run and recorded.call.run_id == self.run.run_id
        recorded.is_taken = True
        if _moves_on(call):
            self.stage = max(self.stage, recorded.stage if is_own else 0) + 1
        if is_own and call.effect and not call.duplicate_of:
            self.is_reordered |= (call.end_seq or self._latest_start) < self._latest_start
            self._latest_start = max(self._latest_start, call.start_seq or call.seq)
        return recorded

    def _overtaken(self, tool: AnyTool, form: str) -> Recorded | None:
        """Once the model has read the message, the same call would run, and so needs another record."""
        for call in self.interruptions[0].overtaken if self.interruptions else ():
            if call.tool == tool.name and self._record.form_of(tool, call) == form:
                self._is_overtaken = True
                return Recorded(call, self.stage, self.role)
        return None

    def _read_now(self, equal: _Equal, form: str) -> Recorded:
        """The answers of this stage in their order, as for a poll. If it has none, the latest before it will do."""
        answers = equal.in_order
        start, end = (find(answers, self.stage, key=_stage_of) for find in (bisect_left, bisect_right))
        given = self._reads[form, self.stage]
        self._reads[form, self.stage] += 1
        return answers[max(min(start + given, end - 1), 0)]


def is_open(call: CallEntry) -> bool:
    """Whether the record has no outcome for it."""
    return not call.category or was_dropped(call)


def likeness(call: CallEntry, recorded: Recorded) -> float:
    """The share of words that their arguments have in common."""
    words, others = _words(call.args), _words(recorded.call.as_proposed)
    return len(words & others) / (len(words | others) or 1)


def _words(args: str) -> set[str]:
    return set(re.findall(r"\w+", args.lower()))


def _moves_on(call: CallEntry) -> bool:
    return bool(call.effect or call.child or call.duplicate_of) and not call.is_engines


def _first_free(runs: Iterable[_Equal]) -> Recorded | None:
    for equal in runs:
        while equal.free:
            if not (recorded := equal.free.popleft()).is_taken:
                return recorded
    return None
