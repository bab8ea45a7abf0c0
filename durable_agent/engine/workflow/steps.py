"""A workflow's steps by name: which are recorded, which this execution has reached, and which are equal."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from durable_agent import forms, repeats, transcript
from durable_agent.entries import CallEntry, Entry
from durable_agent.errors import CodeChangedError, InvalidInputError, LimitExceededError
from durable_agent.journal.transitions.calls import Plan
from durable_agent.journal.transitions.pauses import Stuck
from durable_agent.journal.transitions.workflows import was_dropped
from durable_agent.text import storable, to_json
from durable_agent.tools import given, identity
from durable_agent.tools.definition import Tool
from durable_agent.tools.reading import plain

MAX_STEPS = 200_000
_MOST_COMPARED = 200

Gate = AbstractAsyncContextManager[Any]
"""What a step passes before it does anything. A semaphore bounds how many run at once."""


@dataclass(slots=True, eq=False)
class Block:
    """An `undo_on_failure` block that this execution has entered. `blocks.py` says what happens in one."""

    name: str
    outer: "Block | None"
    has_failed: bool = False
    """Now or in an earlier execution. Nothing starts in it any more, except for its undos."""
    is_left: bool = False
    """The function has come to the end of its body."""
    reached: set[str] = field(default_factory=set)
    """The names of its steps, with those of the blocks inside it."""
    started: list["Step"] = field(default_factory=list)

    def outwards(self) -> Iterator["Block"]:
        yield self
        if self.outer:
            yield from self.outer.outwards()

    def failed(self) -> "Block | None":
        """The outermost of this block and those around it that has failed."""
        return (self.outer and self.outer.failed()) or (self if self.has_failed else None)

    def path(self) -> str:
        return storable(to_json([block.name for block in self.outwards()]))


@dataclass(slots=True, eq=False)
class Step:
    """A step that this execution has reached. Its `call` has no `seq` until it is journaled."""

    tool: Tool[..., Any] | None
    call: CallEntry
    is_deliberate: bool = False
    """It is told apart from equal calls by its name, since the workflow makes it on purpose."""
    gate: Gate = field(default_factory=nullcontext)
    ended: asyncio.Future[CallEntry] = field(default_factory=asyncio.Future)
    """It is cancelled if nobody wants the step any more."""
    stuck: Stuck | None = None
    concern: str | None = None
    """Why a person must approve the step, whatever its tool says."""
    block: Block | None = None
    """The innermost one that it is in."""
    amend: Callable[[Plan], Plan] | None = None
    """Changes the plan of a step that the engine makes itself, such as an undo. No limit counts such a step."""
    task: asyncio.Task[None] | None = None
    """Kept only in a block, whose undoing must wait for it."""

    @property
    def is_barred(self) -> bool:
        failed = self.block and self.block.failed()
        return failed is not None and not (self.amend and failed is self.block)


class Steps:
    def __init__(self, run_id: str, entries: list[Entry], is_nested: bool) -> None:
        """A workflow `is_nested` if it is itself a step, and so is told apart from its siblings by that step's name."""
        self._run_id, self.is_nested = run_id, is_nested
        self.calls = {entry.seq: entry for entry in entries if entry.kind == "tool"}
        """Every call of the run as it now stands, by its position."""
        # A step that has failed for a passing reason, or was dropped, has had no effect, and starts afresh.
        latest = {call.step: call for call in self.calls.values()}
        self._recorded = {
            name: call
            for name, call in latest.items()
            if name and call.category != "transient" and not was_dropped(call)
        }
        self._reached: dict[str, Tool[..., Any] | None] = {}
        self.latest = {name: call.seq for name, call in latest.items() if name}
        """The position of each name's last call."""
        self._failures: dict[str, CallEntry] | None = None
        self._equal: dict[str, defaultdict[str, list[CallEntry]]] = {}
        """For each tool with side effects, its steps by the loose form of their arguments."""
        self.unread_children = {name: call.child for name, call in self._recorded.items() if call.child}
        """The unreached steps that are runs of their own, until `add_below` is given their calls."""
        self._behind: dict[str, defaultdict[str, deque[tuple[str, CallEntry]]]] = {}
        """Like `_equal`, for the recorded calls, each with the name of the step that it is or is inside."""
        self._unsorted: defaultdict[str, list[tuple[str, CallEntry]]] = defaultdict(list)
        """By tool, the recorded calls that `_behind` does not have yet."""
        for name, call in self._recorded.items():
            self._unsorted[call.tool].append((name, call))

    def reach(self, name: str, tool: Tool[..., Any], args: dict[str, Any], keeps_args: bool = False) -> CallEntry:
        """The step's recorded call, or a new one. With `keeps_args`, recorded arguments stand whatever is given now."""
        if name in self._reached:
            raise InvalidInputError(
                f"Run {self._run_id!r} uses the step name {name!r} twice, so the second was not run. "
                f'Give each step its own name; in a loop, add the item\'s id, as in f"{name}-{{id}}".'
            )
        recorded = self._recorded.get(name)
        if recorded and recorded.tool != tool.name:
            raise self._changed(recorded, f"it was a call of {recorded.tool!r}, and is now one of {tool.name!r}")
        call = recorded or CallEntry(tool.name, "", step=name)
        try:
            is_plain_replay = recorded and (keeps_args or given.as_json(args, "args") == recorded.as_proposed)
            checked = None if is_plain_replay else given.arguments(tool, args)
        except InvalidInputError as error:
            raise InvalidInputError(f"Step {name!r} of run {self._run_id!r}: {error}") from None
        if checked and recorded:
            self._check_same(recorded, tool, *checked)
        elif checked:
            call = call._replace(args=checked[0])
        if not recorded and len(self._reached) >= MAX_STEPS:
            raise LimitExceededError(
                f"Step {name!r} was not run: a workflow may have {MAX_STEPS:,} steps, and run {self._run_id!r} has "
                "that many. Make a workflow of each part of the job, and run those as steps."
            )
        self._reached[name] = tool
        self.unread_children.pop(name, None)
        return call

    def is_taken(self, name: str) -> bool:
        return name in self._reached or name in self._recorded

    def own(self, name: str) -> CallEntry | None:
        """Reach a step that the engine makes itself, and may make more than once. Returns its last call."""
        self._reached.setdefault(name, None)
        return self.calls[self.latest[name]] if name in self.latest else None

    def failure_of(self, name: str) -> CallEntry | None:
        """The last call of this undo that was refused or could not be made."""
        if self._failures is None:
            self._failures = {str(call.step): call for call in self.calls.values() if _is_failed_undo(call)}
        if (last := self.own(name)) and _is_failed_undo(last):
            self._failures[name] = last
        return self._failures.get(name)

    def is_reached(self, call: CallEntry) -> bool:
        return call.step in self._reached

    def have_been_reached(self, calls: list[CallEntry]) -> Callable[[], bool]:
        """A test that is cheap to repeat, however many the calls are."""
        ahead = list(calls)

        def test() -> bool:
            while ahead and self.is_reached(ahead[-1]):
                ahead.pop()
            return not ahead

        return test

    def tool_of(self, call: CallEntry) -> Tool[..., Any] | None:
        """The tool with which this execution has reached a call's step."""
        return self._reached.get(str(call.step))

    def _check_same(self, recorded: CallEntry, tool: Tool[..., Any], text: str, values: dict[str, Any]) -> None:
        """The same values may be spelled in another way, as a set's are in each process."""
        try:
            then = identity.read(tool.parameters, recorded.as_proposed, tool.parameters.validate(recorded.as_proposed))
            now = identity.read(tool.parameters, text, values)
            if identity.meaning(tool.name, then) == identity.meaning(tool.name, now):
                return
        except ValueError:
            pass
        shown = (transcript.shown(args, recorded.secrets)[0] for args in (recorded.as_proposed, text))
        raise self._changed(recorded, repeats.differences(*shown) or "a secret argument differs")

    def _changed(self, recorded: CallEntry, how: str) -> CodeChangedError:
        return CodeChangedError(
            f"Step {recorded.step!r} of run {self._run_id!r} is not the one that was recorded: {how}. Nothing was run. "
            "Compute arguments only from the workflow's own and from earlier steps, so get the time or a random id "
            "from a step. If it is meant to run as well as the recorded one, give it another name."
        )

    def is_deliberate(self, tool: Tool[..., Any], call: CallEntry) -> bool:
        """Note a step that is about to run. The first of equal calls is judged as any call is, and the rest by name."""
        if not _is_told_apart_by_name(tool):
            return False
        equal = self._equal_to(tool, call)
        if not call.seq:
            equal.append(call)
        return self.is_nested or equal[0].step != call.step

    def add_below(self, name: str, calls: list[CallEntry]) -> None:
        """Note the calls inside an unreached step, since a deploy may have moved one of them out of it."""
        if self.unread_children.pop(name, None):
            for call in calls:
                self._unsorted[call.tool].append((name, call))

    def left_behind(self, tool: Tool[..., Any], call: CallEntry) -> list[CallEntry]:
        """The equal calls that are recorded under, or inside, steps which this execution has not reached."""
        if call.seq or not (self._recorded and _is_told_apart_by_name(tool)):
            return []
        by_form = self._behind.setdefault(tool.name, defaultdict(deque))
        for name, recorded in self._unsorted.pop(tool.name, ()):
            if name not in self._reached and not recorded.is_engines:
                by_form[_form(tool, recorded)].append((name, recorded))
        equal = by_form.get(_form(tool, call)) if by_form else None
        while equal and equal[0][0] in self._reached:
            equal.popleft()  # Otherwise each of many equal steps would look at all the others again.
        return list(islice((other for name, other in equal or () if name not in self._reached), _MOST_COMPARED))

    def unreached(self) -> list[CallEntry]:
        """The recorded steps that this execution has not reached, as they now stand."""
        return [self.calls[call.seq] for name, call in self._recorded.items() if name not in self._reached]

    def _equal_to(self, tool: Tool[..., Any], call: CallEntry) -> list[CallEntry]:
        if tool.name not in self._equal:
            self._equal[tool.name] = defaultdict(list)
            for recorded in self._recorded.values():
                if recorded.tool == tool.name and not recorded.is_engines:
                    self._equal[tool.name][_form(tool, recorded)].append(recorded)
        return self._equal[tool.name][_form(tool, call)]


def _form(tool: Tool[..., Any], call: CallEntry) -> str:
    defaults = plain(tool.parameters.defaults) if tool.parameters.defaults else {}
    return forms.loose(defaults | transcript.arguments_of(call.as_proposed))


def _is_failed_undo(call: CallEntry) -> bool:
    return bool(call.undoes) and call.category in ("permanent", "malformed", "unknown-tool")


def _is_told_apart_by_name(tool: Tool[..., Any]) -> bool:
    """A tool that declares a key or `idempotency="args"` has said itself which calls are duplicates."""
    return tool.acts and tool.rules.on_repeat in ("ask", "run")
