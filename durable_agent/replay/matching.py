"""Finds the recorded call that answers a call of the replay. Nothing here does I/O.

Two calls are equal if the current tool would receive the same values from them. A call's *form* is a string that equal
calls share. Each recorded side effect answers one equal call, in any order. What is left over on either side is a
difference (`differences.py`).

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
from durable_agent.entries import CallEntry, PromptEntry
from durable_agent.journal.queries.recordings import RecordedRun, Recording
from durable_agent.journal.transitions.workflows import was_dropped
from durable_agent.records import is_completion
from durable_agent.text import to_json
from durable_agent.tools import identity
from durable_agent.tools.definition import Tool

AnyTool = Tool[..., Any]
Role = tuple[str, ...]
"""The names of the sub-agents that lead to a run. The runs of one role can answer each other's calls."""

MOST_COMPARED = 50
"""The most calls that one call is compared with for likeness. This keeps the time linear in the number of calls."""
_stage_of = attrgetter("stage")


@dataclass(slots=True, eq=False)
class Recorded:
    """A call of the recorded run."""

    call: CallEntry
    stage: int
    role: Role
    is_taken: bool = False
    """True once a call of the replay has been matched with this one."""

    def was_effect(self, tool: AnyTool | None) -> bool:
        """Return whether the call was a side effect.

        For a call that never started, only the current `tool` can tell. If that tool is gone, the call counts as one.
        """
        call = self.call
        if call.effect or call.duplicate_of:
            return True
        return not call.attempts and call.category in (None, "not-run") and (not tool or tool.options.side_effect)


class Interruption(NamedTuple):
    """A point at which a user sent the run messages. If there are no `messages`, the record ends at this point."""

    replies: int
    stage: int
    overtaken: list[CallEntry]
    """The calls that the interruption kept from starting."""
    messages: list[PromptEntry]


class Meaning(NamedTuple):
    """A call's arguments as the current tool reads them."""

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
        """The current tools that the replay has met so far, by role and name."""
        self.undos: dict[object, Recorded] = {}
        """The undos that a workflow's blocks made, by the call that each one undoes."""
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
        """Read JSON arguments as `tool` would. Arguments that it refuses get a form from their exact values."""
        if self.hides_secrets:
            args = transcript.quoted(args, tool.secrecy.declared(args))
        try:
            arguments = identity.read(tool.parameters, args, tool.parameters.validate(args))
        except Exception:
            return Meaning(forms.exact(transcript.arguments_of(args)), {}, {})
        return Meaning(identity.meaning(tool.name, arguments), arguments.reading.constants, arguments.reading.data)

    def old_defaults(self, tool: AnyTool, call: CallEntry) -> dict[str, Any]:
        """Return the default values that a recorded call got and that the current tool has changed."""
        today = self.meaning(tool, call.as_proposed).constants if call.constants else {}
        then = call.constants.items()
        return {name: value for name, value in then if name in today and forms.exact(value) != forms.exact(today[name])}

    def form_of(self, tool: AnyTool, call: CallEntry) -> str:
        """Return the form of a recorded call. A call of the replay that asks for the same thing has the same form."""
        if call.category in ("malformed", "unknown-tool") and BLANK_KEY not in (call.content or ""):
            return ""  # The call was refused, so it cannot answer a call that would run now.
        if old := self.old_defaults(tool, call):
            return self.meaning(tool, to_json(transcript.arguments_of(call.as_proposed) | old)).form
        return self.meaning(tool, call.as_proposed).form

    def equal(self, role: Role, tool: AnyTool, form: str) -> dict[str, _Equal]:
        """Return the recorded calls that have this role, tool and form, by run id."""
        if (key := (role, tool.name)) not in self._equal:
            by_form = self._equal[key] = {}
            for recorded in self._calls.get(key, ()):
                by_run = by_form.setdefault(self.form_of(tool, recorded.call), {})
                equal = by_run.setdefault(recorded.call.run_id, _Equal())
                equal.in_order.append(recorded)
                equal.free.append(recorded)
        return self._equal[key].get(form, {})


class Track:
    """One recorded run, and how far the replay has got in it.

    A sub-agent that is not in the record has an empty track.
    """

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
        """An agent's calls that have no outcome. The record ends at them."""
        self._unasked = {each.call.tool: deque[Recorded]() for each in self._open}
        """For each tool of a call in `_open`, the recorded calls that no altered call has stood in for."""
        for recorded in self.calls:
            if recorded.call.tool in self._unasked:
                self._unasked[recorded.call.tool].append(recorded)

    def _read(self, run: RecordedRun) -> None:
        stage, overtaken = 0, list[CallEntry]()
        # A step that failed for a transient reason starts afresh, so only its last call counts.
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
        # An undo outside a block was ordered by an operator, so it does not depend on the code.
        if call.undoes and call.blocks:
            self._record.undos[call.undo_of] = recorded
        elif call.step:
            self.steps[call.step] = recorded
        if not (call.is_engines or is_completion(call)):
            self.calls.append(recorded)

    def is_interrupted(self) -> bool:
        """Return whether the replay has reached the next point at which the recorded run was interrupted."""
        ahead = self.interruptions[0] if self.interruptions else None
        if not ahead or self._is_overtaken:
            return bool(ahead)
        is_as_far = self.replies >= ahead.replies and self.stage >= ahead.stage
        return is_as_far and (bool(ahead.messages) or not self._awaits_effect())

    def _awaits_effect(self) -> bool:
        """Return whether the record ends at a side effect that the replay has not asked for yet.

        If the replay stopped now, it would report that effect as dropped.
        """
        tools = self._record.tools
        return any(not each.is_taken and each.was_effect(tools.get((self.role, each.call.tool))) for each in self._open)

    def ends_at(self, tool: AnyTool, call: CallEntry) -> bool:
        """Return whether the record ends at this call, which has no equal in the record.

        It does if the call stands in for a recorded call that has no outcome.
        """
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
        """Move past the next interruption, and return its messages."""
        self._is_overtaken = False
        return self.interruptions.popleft().messages

    def find(self, tool: AnyTool, call: CallEntry, form: str, by_name: bool = False) -> Recorded | None:
        """Take and return the recorded call that equals this one, or None.

        With `by_name`, a step is matched by its name and tool, whatever its arguments.
        """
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
        """Return the recorded step that has this call's step name and tool, or None."""
        named = self.steps.get(call.step)
        return named if named and named.call.tool == call.tool else None

    def child_like(self, call: CallEntry, tools: Container[str]) -> Recorded | None:
        """Take the recorded sub-agent call for a call whose prompt is reworded, or whose sub-agent is renamed."""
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
        """Note that the replay could not make this call, because its tool or its arguments are invalid.

        If the recorded run stopped before it checked the same call, neither run asked for the effect, so it is not
        reported as dropped.
        """
        for recorded in reversed(self.calls):
            then = recorded.call
            if then.category or then.attempts or then.questioned:
                break
            recorded.is_taken |= (then.tool, then.args) == (call.tool, call.args)

    def take(self, recorded: Recorded) -> Recorded:
        """Mark a recorded call as matched, advance the stage, and note whether effects came in another order."""
        call, is_own = recorded.call, self.run and recorded.call.run_id == self.run.run_id
        recorded.is_taken = True
        if _moves_on(call):
            self.stage = max(self.stage, recorded.stage if is_own else 0) + 1
        if is_own and call.effect and not call.duplicate_of:
            self.is_reordered |= (call.end_seq or self._latest_start) < self._latest_start
            self._latest_start = max(self._latest_start, call.start_seq or call.seq)
        return recorded

    def _overtaken(self, tool: AnyTool, form: str) -> Recorded | None:
        """Return an equal call that the next interruption kept from starting, or None.

        It matches only until the model has read the message. After that the same call would run, so it needs another
        recorded call.
        """
        for call in self.interruptions[0].overtaken if self.interruptions else ():
            if call.tool == tool.name and self._record.form_of(tool, call) == form:
                self._is_overtaken = True
                return Recorded(call, self.stage, self.role)
        return None

    def _read_now(self, equal: _Equal, form: str) -> Recorded:
        """Choose the recorded answer for a read.

        Repeated reads get the answers of this stage in order, as a poll needs. If the stage has none, they get the
        latest answer before it, or else the first after it.
        """
        answers = equal.in_order
        start, end = (find(answers, self.stage, key=_stage_of) for find in (bisect_left, bisect_right))
        given = self._reads[form, self.stage]
        self._reads[form, self.stage] += 1
        return answers[max(min(start + given, end - 1), 0)]


def is_open(call: CallEntry) -> bool:
    """Return whether the record has no outcome for this call."""
    return not call.category or was_dropped(call)


def likeness(call: CallEntry, recorded: Recorded) -> float:
    """Return the share of words, from 0 to 1, that the two calls' arguments have in common."""
    words, others = _words(call.args), _words(recorded.call.as_proposed)
    return len(words & others) / (len(words | others) or 1)


def _words(args: str) -> set[str]:
    return set(re.findall(r"\w+", args.lower()))


def _moves_on(call: CallEntry) -> bool:
    """Return whether the call advances its run's stage."""
    return bool(call.effect or call.child or call.duplicate_of) and not call.is_engines


def _first_free(runs: Iterable[_Equal]) -> Recorded | None:
    for equal in runs:
        while equal.free:
            if not (recorded := equal.free.popleft()).is_taken:
                return recorded
    return None
