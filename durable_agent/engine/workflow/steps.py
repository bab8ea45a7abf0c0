"""A workflow's steps by name: which are recorded, which this execution has reached, and which equal each other."""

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
from durable_agent.records import CallRef
from durable_agent.text import storable, to_json
from durable_agent.tools import given, identity
from durable_agent.tools.definition import Tool
from durable_agent.tools.reading import plain

MAX_STEPS = 200_000
MOST_COMPARED = 200

Gate = AbstractAsyncContextManager[Any]
"""A context manager that a step enters before it does anything. `flow.map` uses a semaphore, to limit concurrency."""


@dataclass(slots=True, eq=False)
class Block:
    """An `undo_on_failure` block that this execution has entered. `blocks.py` says what happens in one."""

    name: str
    outer: "Block | None"
    has_failed: bool = False
    """True if the block has failed, now or in an earlier execution. Only its undos may then start in it."""
    is_left: bool = False
    """True once the function has left the block's body."""
    reached: set[str] = field(default_factory=set)
    """The names of the steps reached in this block, including those in the blocks inside it."""
    started: list["Step"] = field(default_factory=list)

    def outwards(self) -> Iterator["Block"]:
        """Yield this block and then each enclosing block."""
        yield self
        if self.outer:
            yield from self.outer.outwards()

    def failed(self) -> "Block | None":
        """Return the outermost failed block among this one and those that enclose it, or None."""
        return (self.outer and self.outer.failed()) or (self if self.has_failed else None)

    def path(self) -> str:
        """Return the names of this block and the enclosing ones, as the JSON that is stored with each step."""
        return storable(to_json([block.name for block in self.outwards()]))


@dataclass(slots=True, eq=False)
class Step:
    """A step that this execution has reached. Its `call` has no `seq` until it is journaled."""

    tool: Tool[..., Any] | None
    call: CallEntry
    is_deliberate: bool = False
    """True if the workflow repeats an equal call on purpose, so that the step's name tells the two apart."""
    gate: Gate = field(default_factory=nullcontext)
    ended: asyncio.Future[CallEntry] = field(default_factory=asyncio.Future)
    """The future that the function awaits. It is cancelled if the function stops waiting for the step."""
    stuck: Stuck | None = None
    concern: str | None = None
    """A reason why a person must approve the step, whatever its tool's options say."""
    block: Block | None = None
    """The innermost block that contains this step."""
    amend: Callable[[Plan], Plan] | None = None
    """A function that changes the plan. Only the engine's own steps, such as undos, have one. No limit counts them."""
    task: asyncio.Task[None] | None = None
    """The task that runs the step. It is kept only inside a block, which must wait for it before undoing anything."""

    @property
    def is_barred(self) -> bool:
        """True if a block around the step has failed, unless the step is part of undoing that very block."""
        failed = self.block and self.block.failed()
        return failed is not None and not (self.amend and failed is self.block)


class Steps:
    """The steps of one run, as the journal has recorded them and as one execution reaches them."""

    def __init__(self, run_id: str, entries: list[Entry], is_nested: bool) -> None:
        """Index a run's entries. `is_nested` says that the workflow is itself a step of another workflow.

        The name of that step then tells this workflow's effects apart from those of its siblings.
        """
        self._run_id, self.is_nested = run_id, is_nested
        self.calls = {entry.seq: entry for entry in entries if entry.kind == "tool"}
        """The current state of every call of the run, by its position."""
        # A step that has failed transiently, or was dropped, has had no effect, and starts afresh.
        latest = {call.step: call for call in self.calls.values()}
        self._recorded = {
            name: call
            for name, call in latest.items()
            if name and call.category != "transient" and not was_dropped(call)
        }
        self._given_up = {
            name: call
            for name, call in latest.items()
            if name and name not in self._recorded and (call.questioned or call.decision)
        }
        """The steps that start afresh although a person was asked about them."""
        self._reached: dict[str, Tool[..., Any] | None] = {}
        self.latest = {name: call.seq for name, call in latest.items() if name}
        """The position of each name's last call."""
        self._failures: dict[str, CallEntry] | None = None
        self._equal: dict[str, defaultdict[str, list[CallEntry]]] = {}
        """For each tool with side effects, its steps, grouped by their normalised arguments (see `forms.loose`)."""
        self.unread_children = {name: call.child for name, call in self._recorded.items() if call.child}
        """The child run's id for each unreached step that has one, until `add_below` is given that run's calls."""
        self.has_children = any(call.child for call in self.calls.values())
        """True if an earlier execution has started a child run."""
        self._behind: dict[str, defaultdict[str, deque[tuple[str, CallEntry]]]] = {}
        """The recorded calls, by tool and `likenesses`. Each comes with the name of the step that it is, or is in."""
        self._unsorted: defaultdict[str, list[tuple[str, CallEntry]]] = defaultdict(list)
        """The recorded calls that have not been put into `_behind` yet, by tool."""
        for name, call in (self._recorded | self._given_up).items():
            self._unsorted[call.tool].append((name, call))

    def reach(self, name: str, tool: Tool[..., Any], args: dict[str, Any], keeps_args: bool = False) -> CallEntry:
        """Note that the function has asked for a step, and return its recorded call or a new one.

        Raise `CodeChangedError` if the record has another tool or other arguments. With `keeps_args`, the recorded
        arguments are used whatever is given now.
        """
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
        """Reach a step that the engine makes itself, possibly more than once, and return its last call, if any."""
        self._reached.setdefault(name, None)
        return self.calls[self.latest[name]] if name in self.latest else None

    def failure_of(self, name: str) -> CallEntry | None:
        """Return the last call of the named undo step that was refused or could not be made."""
        if self._failures is None:
            self._failures = {str(call.step): call for call in self.calls.values() if _is_failed_undo(call)}
        if (last := self.own(name)) and _is_failed_undo(last):
            self._failures[name] = last
        return self._failures.get(name)

    def is_reached(self, call: CallEntry) -> bool:
        return call.step in self._reached

    def have_been_reached(self, calls: list[CallEntry]) -> Callable[[], bool]:
        """Return a function that tests whether all these calls have been reached. It is cheap to call often."""
        ahead = list(calls)

        def test() -> bool:
            while ahead and self.is_reached(ahead[-1]):
                ahead.pop()
            return not ahead

        return test

    def tool_of(self, call: CallEntry) -> Tool[..., Any] | None:
        """Return the tool with which this execution has reached the call's step, if it has."""
        return self._reached.get(str(call.step))

    def _check_same(self, recorded: CallEntry, tool: Tool[..., Any], text: str, values: dict[str, Any]) -> None:
        """Raise unless the arguments mean the same as the recorded ones. A set's order, for one, differs by process."""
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
        """Note a step that is about to run, and return True if its name is to tell it apart from equal calls.

        The first of several equal steps is checked for duplicates as any call is. The rest are deliberate repeats, and
        so are all the steps of a nested workflow.
        """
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
        """Return the recorded calls that equal a new call and belong to steps which this execution has not reached."""
        if call.seq or not ((self._recorded or self._given_up) and tool.acts):
            return []
        by_form = self._behind.setdefault(tool.name, defaultdict(deque))
        for name, recorded in self._unsorted.pop(tool.name, ()):
            if name not in self._reached and not recorded.is_engines:
                for form in likenesses(tool, recorded):
                    by_form[form].append((name, recorded))
        equal = by_form.get(likenesses(tool, call)[0]) if by_form else None
        while equal and equal[0][0] in self._reached:
            equal.popleft()  # Otherwise each of many equal steps would look at all the others again.
        return list(islice((other for name, other in equal or () if name not in self._reached), MOST_COMPARED))

    def forerunner(self, call: CallEntry) -> CallEntry | None:
        """Return the last call under a new call's own name, if starting afresh would lose an edit or a question."""
        last = self._given_up.get(str(call.step))
        return last if last and last.tool == call.tool and (last.proposed or was_dropped(last)) else None

    def unreached(self) -> list[CallEntry]:
        """Return the current state of each recorded step that this execution has not reached."""
        return [self.calls[call.seq] for name, call in self._recorded.items() if name not in self._reached]

    def reused(self) -> set[CallRef | None]:
        """Return the calls whose results the reached steps have reused. Their effects count as reached too."""
        return {call.duplicate_of for call in self.calls.values() if self.is_reached(call)}

    def _equal_to(self, tool: Tool[..., Any], call: CallEntry) -> list[CallEntry]:
        if tool.name not in self._equal:
            self._equal[tool.name] = defaultdict(list)
            for recorded in self._recorded.values():
                if recorded.tool == tool.name and not recorded.is_engines:
                    self._equal[tool.name][_form(tool, recorded.as_proposed)].append(recorded)
        return self._equal[tool.name][_form(tool, call.as_proposed)]


def likenesses(tool: Tool[..., Any], call: CallEntry) -> list[str]:
    """Return the forms by which a step is recognised under another name: as it was proposed, and as it was edited."""
    return list(dict.fromkeys(_form(tool, args) for args in (call.as_proposed, call.args)))


def _form(tool: Tool[..., Any], args: str) -> str:
    """Return the normalised arguments, or only those of the key if the tool names them."""
    defaults = plain(tool.parameters.defaults) if tool.parameters.defaults else {}
    values = defaults | transcript.arguments_of(args)
    if tool.key_names and all(name in values for name in tool.key_names):
        values = {name: values[name] for name in tool.key_names}
    return forms.loose(values)


def _is_failed_undo(call: CallEntry) -> bool:
    return bool(call.undoes) and call.category in ("permanent", "malformed", "unknown-tool")


def _is_told_apart_by_name(tool: Tool[..., Any]) -> bool:
    """Return False for a read, and for a tool whose key or `idempotency="args"` says which calls are duplicates."""
    return tool.acts and tool.rules.on_repeat in ("ask", "run")
