"""Chooses the run that answers a framework's call: a recorded one that is replayed or continued, or a new one.

An *execution* is one `run` or `invoke` of the framework. After a crash or a pause, a new execution asks for the same
calls again, under new ids. So each recorded call that the history does not show is replayed once, in order. Any
other call gets a new run, which the engine judges like every call. The engine is then told which recorded calls the
model has not seen finish, since the new call may be one of those in other words.

The guard keeps *notes* in each run's metadata, which say how the run was asked for:

    traits, meanings  Digests of its values and its function, to recognise it however it is spelled.
    reply             The reply that first asked for it. The calls of one reply have no order among themselves.
    marks             The framework's calls that it has answered, to find it in a history.
    execution, turn   The execution and the user's request that asked for it last.
    is_over           Whether the user's request has had its answer. It is missing if the guard cannot know.
    progress          See `History.progress`.

A run that the journal's first format recorded, or that was pruned, has no notes, and is known by its arguments.
"""

import asyncio
import math
import threading
import uuid
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, takewhile
from typing import Any, NamedTuple

from durable_agent import forms, repeats
from durable_agent.entries import Unseen
from durable_agent.integrations.guard_arguments import meanings_of
from durable_agent.integrations.guard_history import History, form_of
from durable_agent.journal.queries import guarded
from durable_agent.journal.queries.guarded import Recorded
from durable_agent.journal.storage.db import Db
from durable_agent.records import ToolOutcome
from durable_agent.repeats import Traits
from durable_agent.tools import identity, released_keys
from durable_agent.tools.definition import Tool
from durable_agent.tools.identity import Arguments
from durable_agent.transcript import arguments_of


class _Place(NamedTuple):
    """A call's position among the recorded calls, and the reply that asked for it."""

    position: float
    reply: str | None

    @classmethod
    def of(cls, call: Recorded) -> "_Place":
        return cls(call.position, call.notes.get("reply"))

    def allows(self, call: Recorded) -> bool:
        """Return True if the call may be replayed after this place: it came later, or in the same reply."""
        return call.position > self.position or (self.reply is not None and self.reply == call.notes.get("reply"))


_START, _END = _Place(0, None), _Place(math.inf, None)


class Choice(NamedTuple):
    """The run that is to answer a call."""

    run_id: str
    args: str
    """The JSON with which the run was recorded, or is to be."""
    exists: bool
    """True if the journal has the run already."""
    place: _Place = _END
    unseen: tuple[Unseen, ...] = ()
    """The recorded calls that the model has not seen finish, and that this call may be repeating."""
    may_be_recorded: bool = False
    """True if the call equals a recorded one that cannot be replayed, and that the model may never have heard of."""
    is_reworded: bool = False
    """True if the run is that of an approved call whose free text differs from this call's."""


class _First(NamedTuple):
    """The first call of an execution with some arguments: its reply, and a future that is set when it ends."""

    reply: Hashable
    over: Future[None]


@dataclass
class Progress:
    """The state of one execution within one `work_id`.

    It has a lock, since parallel calls may be in several threads.
    """

    lock: threading.Lock = field(default_factory=threading.Lock)
    taken: set[str] = field(default_factory=set)
    """The ids of the runs that the execution's calls have been given."""
    active: set[str] = field(default_factory=set)
    """The ids of the taken runs that are executing now."""
    ended: dict[tuple[Hashable, str], Choice] = field(default_factory=dict)
    """The choice of each call that has ended, by its reply and its mark."""
    runs_of: dict[Hashable, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The ids of the runs of each reply."""
    asked_in: dict[Hashable, set[tuple[str, str]]] = field(default_factory=lambda: defaultdict(set))
    """The tool and the JSON of each call of a reply."""
    reached: dict[Hashable, _Place] = field(default_factory=dict)
    """The furthest place among the finished calls of each reply."""
    first_with: dict[str, _First] = field(default_factory=dict)
    """The first call with each digest of `meanings_of`, for tools that reuse a result within an execution."""


class Execution:
    """One `run` or `invoke` of the framework, with its progress for each tenant and `work_id`."""

    def __init__(self) -> None:
        self.id = uuid.uuid4().hex[:16]
        self.works: dict[tuple[str | None, str], Progress] = {}


class Request:
    """One call of an execution, from the choice of its run to its end."""

    def __init__(
        self,
        execution: Execution,
        where: tuple[str | None, str],
        history: History,
        mark: str,
        name: str,
        tool: Tool[..., Any],
        text: str,
        arguments: Arguments,
    ) -> None:
        """Register the call with its execution.

        `where` is the tenant and the `work_id`, and `name` is the framework's name for the tool.
        """
        self._execution, self._where, self._history, self.mark = execution, where, history, mark
        self._name, self._tool, self._text, self._arguments = name, tool, text, arguments
        self._progress = progress = execution.works.setdefault(where, Progress())
        self._form = forms.exact(arguments.sent)
        self._traits = identity.traits_of(tool, arguments.reading, forms.exact(arguments.reading.data))
        self._meanings = meanings_of(tool, text, arguments)
        scope = forms.scope(where[0], "thread", where[1], tool.name)
        # Two processes that make the same new call at once arrive at the same id, and so share its run.
        self._hash = forms.key(scope, self._traits.function + self._form)
        self._prefixes: tuple[str, ...] = ()
        """The possible prefixes of the ids of this call's runs. A new run gets the last."""
        self._choice: Choice | None = None
        self._over: Future[None] = Future()
        self._over.set_running_or_notify_cancel()  # A waiter that is cancelled must not cancel it.
        with progress.lock:
            reuses = self._meanings if tool.rules.on_repeat == "reuse-in-run" else ()
            firsts = [progress.first_with.setdefault(meaning, _First(history.reply, self._over)) for meaning in reuses]
            self._first = next((first for first in firsts if first.over is not self._over), None)
            progress.asked_in[history.reply].add((tool.name, self._form))
            self.beside: Container[str] = progress.runs_of[history.reply]
            """The ids of the runs of this reply. The set grows while the reply's other calls choose theirs."""

    @property
    def repeats_in_execution(self) -> bool:
        """True if the tool reuses results within an execution, and this one has made an equal call before."""
        return self._first is not None

    async def wait_for_turn(self) -> None:
        """Wait until an equal call that came earlier in the same reply has ended, if this one is to reuse it."""
        # The Agents SDK does not show the other calls of a reply. It starts them together, so let them get this far.
        await asyncio.sleep(0)
        if self._first and self._first.reply == self._history.reply:
            # If this call overtook the earlier one, that one would find the effect done and ask a person.
            await asyncio.wrap_future(self._first.over)

    @property
    def notes(self) -> dict[str, Any]:
        """The notes that are updated each time that a run is asked for."""
        turn = self._history.turn
        notes: dict[str, Any] = {"execution": self._execution.id, "progress": self._history.progress}
        if turn:
            notes["turn"] = turn.words, turn.message_id
        return notes | {"is_over": False} if turn and turn.has_known_end else notes

    @property
    def first_notes(self) -> dict[str, Any]:
        """The notes that a new run starts with."""
        reply = forms.digest(f"{self._execution.id} {self._history.reply}")
        return self.notes | {"traits": self._traits, "meanings": self._meanings, "reply": reply, "marks": [self.mark]}

    def choose(self, db: Db) -> Choice:
        """Choose the run that answers this call, and reserve it so that no parallel call takes it."""
        progress, reply = self._progress, self._history.reply
        with progress.lock:
            # Middleware that retries a call, or a node, asks for the very same call once more.
            choice = progress.ended.pop((reply, self.mark), None) or self._choose(db)
            if not self._over.done():  # Otherwise the call was cancelled while this thread read the journal.
                self._choice = choice
                progress.taken.add(choice.run_id)
                progress.runs_of[reply].add(choice.run_id)
                progress.active.add(choice.run_id)
        return choice

    def end(self, outcome: ToolOutcome | None) -> None:
        """Record that the call is over. `outcome` is None if it raised."""
        progress, reply = self._progress, self._history.reply
        with progress.lock:
            self._over.set_result(None)
            if not (choice := self._choice):
                return
            progress.active.discard(choice.run_id)
            progress.ended[reply, self.mark] = choice._replace(exists=True)
            # After a new effect, an older result may be out of date, as "the light is on" is after turning it off.
            if outcome and (choice.place != _END or (outcome.usable and not outcome.duplicate_of)):
                progress.reached[reply] = max(progress.reached.get(reply, _START), choice.place, key=_position)

    def _choose(self, db: Db) -> Choice:
        """Return the first equal recorded run that may be continued or replayed.

        Failing that, return an approved run that differs only in its wording, or else a new run.
        """
        progress, cipher = self._progress, db.backend.vault.cipher
        # A guess at the arguments could be checked against the plain hash. So in an encrypted journal, it names only
        # the runs from before the journal was converted.
        hashes = [self._hash, cipher.blind(self._hash)] if cipher else [self._hash]
        self._prefixes = tuple(f"{self._tool.name}-{each[:32]}-" for each in hashes)
        calls = guarded.calls(db, *self._where)
        others = [
            call
            for call in calls
            if call.tool == self._tool.name and call.run_id not in self.beside and call.run_id not in progress.active
        ]
        cut_short = {call.notes.get("execution") for call in calls if call.status not in ("completed", "cancelled")}
        is_unsure = False
        for call in others:
            is_taken = call.run_id in progress.taken and call.is_delivered
            if call.removed or (is_taken and self._tool.rules.on_repeat != "run") or not self._is_same(db, call):
                continue
            if not call.is_open:
                if self._is_shown(call) or (is_taken and not self._history.is_kept):
                    is_unsure = False  # The model knows of a later equal call, so it asks for another on purpose.
                    continue
                if not (is_taken or self._is_same_request(call, cut_short)) or guarded.is_released(db, call):
                    continue
                # A run is replayed only once, yet an inner agent that is started again has not seen it.
                if is_taken or not self._is_in_order(call, calls):
                    is_unsure = True
                    continue
            # A call that failed without an effect is tried anew, and so is judged anew.
            unseen = tuple(self._unseen(db, others)) if call.category == "transient" else ()
            return Choice(call.run_id, call.args, True, _Place.of(call), unseen)
        for call in others:
            # A model that words a call anew at each restart would otherwise be approved again and again, in vain.
            if call.is_open and self._rewords(call) and guarded.is_cleared(db, call):
                return Choice(call.run_id, call.args, True, _Place.of(call), is_reworded=True)
        run_id, exists, follows_removed = self._new_id(db, calls)
        return Choice(run_id, self._text, exists, _END, tuple(self._unseen(db, others)), is_unsure or follows_removed)

    def _new_id(self, db: Db, calls: list[Recorded]) -> tuple[str, bool, bool]:
        """Return an id for a new run, and two flags.

        The first is True if that run exists but has no call yet. The second is True if the last equal call was pruned
        or erased.
        """
        recorded = {call.run_id for call in calls if not call.removed}
        follows_removed = False
        for prefix in self._prefixes:
            for number in count(1):
                run_id = f"{prefix}{number}"
                is_used = run_id in recorded or run_id in self._progress.taken
                is_removed = not is_used and guarded.is_removed(db, run_id)
                if not (is_used or is_removed):
                    break
                follows_removed = not is_used
            if is_removed is not None:
                break
        return run_id, is_removed is not None, follows_removed

    def _is_same(self, db: Db, call: Recorded) -> bool:
        """Return True if the recorded call is the same call as this one.

        Equal JSON is enough, even if a default has since come out differently.
        """
        if call.run_id.startswith(self._prefixes):
            return True
        notes, (sent, received, reading) = call.notes, self._arguments
        if "traits" not in notes:
            then = arguments_of(call.args)
            if not self._resembles(then):
                return False
            if forms.exact(then) == self._form:
                return True
            meanings = released_keys.meanings(call.tool, received, sent, self._tool.parameters.defaults)
            return repeats.names_in(then) == repeats.names_in(sent) and guarded.meaning(db, call) in meanings
        traits, own = Traits(*notes["traits"]), self._traits
        if traits.function != own.function:
            return False
        if reading.generated and not set(notes["meanings"]).isdisjoint(self._meanings):
            # A generated value, such as a fresh UUID, is never the same twice, and all the others are equal.
            traits = traits._replace(names=own.names, values=own.values)
        return (traits.values == own.values or traits.names != own.names) and repeats.has_values_of(reading, traits)

    def _rewords(self, call: Recorded) -> bool:
        is_asked_for = form_of(call.args) in self._parallel
        return not is_asked_for and repeats.is_reworded(arguments_of(call.args), self._arguments.sent)

    def _is_shown(self, call: Recorded) -> bool:
        """Return True if the model has seen how the recorded call ended."""
        history = self._history
        if not call.is_delivered:
            return False
        if history.omits_this_execution and call.run_id in self._progress.taken:
            return True
        notes = call.notes
        # Frameworks fill in a failure for a call whose result a crash has cost them.
        accepted = ("result",) if call.category == "ok" else ("result", "failure")
        if any(history.answer_to(mark) in accepted for mark in notes.get("marks", ())):
            return True
        is_comparable = "traits" not in notes and call.tool == self._tool.name
        return is_comparable and history.shows_result_of(self._name, form_of(call.args))

    def _is_in_order(self, call: Recorded, calls: list[Recorded]) -> bool:
        """Return True if no later call has been replayed or shown to the model.

        A replay tells the model that the call has just happened, which is untrue once a later one has.
        """
        history = self._history
        if call.notes.get("progress") in history.earlier_progress:
            return False
        if not all(place.allows(call) for reply, place in self._progress.reached.items() if reply != history.reply):
            return False
        later = takewhile(lambda other: other is not call, reversed(calls))
        return all(
            _Place.of(other).allows(call)
            for other in later
            if other.run_id not in self._progress.taken and self._is_shown(other)
        )

    def _is_same_request(self, call: Recorded, cut_short: Container[str | None]) -> bool:
        """Return True if the recorded call belongs to the user's current request.

        A conversation has many requests, and a user who orders a coffee again wants another coffee, not the old
        receipt. `cut_short` holds the executions that left a run unfinished.
        """
        turn, notes = self._history.turn, call.notes
        if not turn:
            return True
        words, message_id = notes.get("turn", (None, None))
        if call.status == "cancelled":
            return bool(words == turn.words)
        if not call.is_delivered or (message_id and message_id == turn.message_id and words == turn.words):
            return True
        if any(map(self._history.answer_to, notes.get("marks", ()))):
            return True  # The history has the call, without its result.
        return words == turn.words and (notes["execution"] in cut_short or not notes.get("is_over", True))

    def _unseen(self, db: Db, others: list[Recorded]) -> Iterator[Unseen]:
        """Yield the recorded calls that the model has not seen finish, and that this call may be repeating."""
        if self._tool.rules.is_keyed or self._tool.rules.on_repeat == "run":
            return
        for call in others:
            if not call.may_be_repeated:
                continue
            is_open = not call.category and not call.waiting
            if not is_open and (not self._resembles(arguments_of(call.args)) or self._is_shown(call)):
                continue
            if form_of(call.args) not in self._parallel and not guarded.is_released(db, call):
                yield Unseen(call.run_id, call.seq, call.tool, "open" if is_open else "hidden")

    @cached_property
    def _parallel(self) -> set[str]:
        """The forms of the reply's other calls of this tool.

        If one of them asks for a recorded call, this call is not a repeat of that one.
        """
        asked = {form for tool, form in self._progress.asked_in[self._history.reply] if tool == self._tool.name}
        return (asked | self._history.parallel(self._name)) - {self._form}

    def _resembles(self, then: dict[str, Any]) -> bool:
        """Return True if this call may be a rewording of one with the arguments `then`.

        This is only a quick filter. The engine decides, since it knows the defaults.
        """
        now = self._arguments.sent
        return all(
            part == now[name] or repeats.is_reworded(part, now[name]) for name, part in then.items() if name in now
        )


def _position(place: _Place) -> float:
    return place.position
