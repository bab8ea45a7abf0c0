"""The link between an undo and the effect that it takes back. `undoing.py` begins and ends the undoing of a whole run.

An undo is an ordinary call with an effect of its own. Its *target* is the call whose effect it undoes. A model or a
workflow may also call the undo tool itself, as when it cancels a booking. Such a *direct call* names no target, so its
possible targets are found by hashes of their arguments, called *marks*. That keeps an effect from being undone twice
without a question.
"""

import json
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from durable_agent import forms, policy, repeats
from durable_agent.entries import CallEntry
from durable_agent.journal.schema.rows import CALLS, CALLS_BY_UNDO_MARK, CALLS_BY_UNDO_NEAR
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions import entries
from durable_agent.policy import Effect
from durable_agent.records import CallRef
from durable_agent.repeats import Identity, Reading, Traits
from durable_agent.text import to_json
from durable_agent.transcript import arguments_of

_RUNS_NAMED = 3


class Undo(NamedTuple):
    """What the engine knows about a call that is an undo."""

    concerns: Sequence[str]
    """The reasons why a person must approve the undo. `concern` adds those that other runs can cause."""
    beside: Container[CallRef]
    """All the calls that are being undone together."""


class Trail(NamedTuple):
    """What is recorded and looked up with a call's intent, if its tool has an undo tool or is one."""

    received: str | None
    """The values that the tool got and that its undo needs, as JSON."""
    mark: int | None
    """The mark by which a direct call of the undo tool finds this call."""
    near: int | None
    """The mark by which a direct call in the same thread or run finds this call, even if either has free text."""
    may_undo: Sequence[int]
    """The marks of the calls that this one may be undoing, as a direct call of their undo tool."""
    may_reword: Sequence[tuple[int, tuple[str, ...]]]
    """The `near` marks of more such calls, each with the parameters that must agree except in free text."""

    def with_marks(self, stored: Callable[[int], int]) -> "Trail":
        """Return a copy with each mark as an encrypted journal stores it."""
        mark, near = (None if own is None else stored(own) for own in (self.mark, self.near))
        may_reword = [(stored(sought), names) for sought, names in self.may_reword]
        return Trail(self.received, mark, near, list(map(stored, self.may_undo)), may_reword)


class _Facts(NamedTuple):
    """The other calls that bear on undoing a call."""

    reused_by: Sequence[str] = ()
    """The roots of the first few other trees that have reused the effect. One more is kept than a question names."""
    earlier: CallRef | None = None
    """The call that had done the same effect before."""
    direct: Sequence[CallRef] = ()
    """The direct calls of the undo tool that may be about this call."""
    duplicates: Sequence[CallRef] = ()
    """The calls in the same tree that have reused the effect."""

    @classmethod
    def of(cls, call: CallEntry) -> "_Facts":
        reused_by, earlier, *lists = json.loads(call.undo_facts or "[[],null]")
        return cls(reused_by, earlier and CallRef(*earlier), *([CallRef(*ref) for ref in refs] for refs in lists))


def key_for(target: CallEntry) -> str:
    """Return the key of the target's undo. It depends only on what is undone, so no two calls can both make it."""
    key = forms.key(policy.UNDO_PREFIX, f"{target.effect}-{target.generation}")
    return policy.UNDO_PREFIX + key[len(policy.UNDO_PREFIX) :]


def identity_for(target: CallEntry) -> Identity:
    key = key_for(target)
    mark, traits = forms.mark(key, ""), Traits("", [], forms.digest(forms.exact({})), [], key)
    return Identity("run", key, mark, [], [mark], [], traits, Reading({}, (), (), {}, (), ()), by_function=False)


def leave_trail(tx: Transaction, call: CallEntry, sender: CallRef, trail: Trail, intent: Effect) -> None:
    """Store what a later undo of this call needs, and note the call on the earlier calls that it may be undoing."""
    if intent.doubted:
        return  # An attempt in doubt is sent again exactly as it was, so there is nothing new to record.
    if sender != call.ref:
        tx.update(entries.call_at(tx, sender), received="{}")  # The sender's generated values may differ this time.
        return

    for target in targets_of(tx, call, trail):
        if call.ref not in (direct := _Facts.of(target).direct):
            _note(tx, target, direct=[*direct, call.ref])
    if trail.received:
        call = tx.update(call, received=trail.received, undo_mark=trail.mark, undo_near=trail.near)
        if intent.done_by:
            _note(tx, call, earlier=intent.done_by)


def targets_of(tx: Transaction, call: CallEntry, trail: Trail) -> list[CallEntry]:
    """Lock and return the calls that this direct call of their undo tool may be about."""

    def reworded(search: tuple[int, tuple[str, ...]]) -> list[CallEntry]:
        mark, names = search
        now = arguments_of(call.args)

        def agrees(then: repeats.Json) -> bool:
            return all(repeats.is_reworded(then[name], now[name]) for name in names if name in then and name in now)

        near = tx.find(CALLS_BY_UNDO_NEAR, mark, likely_none=True)
        return [target for target in near if agrees(arguments_of(target.args))]

    found = tx.each(trail.may_undo, lambda mark: tx.find(CALLS_BY_UNDO_MARK, mark, likely_none=True))
    refs = {target.ref for targets in found + tx.each(trail.may_reword, reworded) for target in targets}
    return list(filter(None, tx.each(sorted(refs), lambda ref: tx.get(CALLS, ref))))


def note_duplicate(tx: Transaction, call: CallEntry, original: CallEntry) -> None:
    """Record on the original call that another call has reused its effect.

    A duplicate with other arguments counts too. It gets no usable result, but its caller is told that the effect is
    done, and so will not ask for it again.
    """
    facts, root = _Facts.of(original), entries.run_of(tx, call.run_id).root
    if root != entries.run_of(tx, original.run_id).root:
        note_reuse(tx, original, root)
    elif original.received:
        _note(tx, original, duplicates=[*facts.duplicates, call.ref])


def note_reuse(tx: Transaction, call: CallEntry, root: str) -> None:
    """Record that another run relies on the call's effect, as a duplicate or in the history of a fork."""
    known = _Facts.of(call).reused_by
    if root not in known and len(known) <= _RUNS_NAMED:
        _note(tx, call, reused_by=[*known, root])


def direct_call(tx: Transaction, ref: CallRef) -> str | None:
    """Return a warning for a person if the undo tool was called directly for this call's effect."""
    target = tx.get(CALLS, ref)
    for direct in _Facts.of(target).direct if target and target.undo_facts else ():
        call = tx.get(CALLS, direct)  # If it has been pruned, nobody knows how it ended.
        if not call or call.category in (None, "ok", "unknown"):
            return (
                f"call {direct.seq} of run {direct.run_id!r} has called the effect's undo tool directly, "
                "and may have undone all of it or a part"
            )
    return None


def concern(tx: Transaction, call: CallEntry, undo: Undo) -> str | None:
    """Return why a person must approve this undo, or None if nobody needs to."""
    assert call.undo_of
    target = entries.call_at(tx, call.undo_of)
    facts, said = _Facts.of(target), list(undo.concerns)
    if facts.reused_by:
        said.append(f"{_runs_have(facts.reused_by)} been told that the effect is done, and may rely on it")
    elif any(ref not in undo.beside for ref in facts.duplicates):
        said.append("a call that is not being undone has reused the effect, and may rely on it")
    if direct := direct_call(tx, target.ref):
        said.append(direct)
    about = f"it would undo {target.tool}, call {target.seq} of run {target.run_id!r}, but "
    return about + "; and ".join(said) if said else None


def _runs_have(run_ids: Sequence[str]) -> str:
    """Return the start of a sentence about these runs, such as "runs 'a' and 'b' have"."""
    *first, last = [*map(repr, run_ids[:_RUNS_NAMED]), *["others"] * (len(run_ids) > _RUNS_NAMED)]
    return f"runs {', '.join(first)} and {last} have" if first else f"run {last} has"


def redacted(tx: Transaction, message: str, call: CallEntry) -> str:
    """Redact like `entries.redacted`. For an undo, also hide its target's secrets, which it gets without recording."""
    target = tx.get(CALLS, call.undo_of) if call.undo_of else None
    return entries.redacted(entries.redacted(message, target) if target else message, call)


def tell_target(tx: Transaction, before: Effect, undo: Effect) -> tuple[str, policy.UndoNews] | None:
    """Pass a change of an undo's effect on to its target. Return the key of the target's effect, and its event."""
    ref = undo.call or before.call
    call = tx.get(CALLS, ref) if ref else None
    # If the undoing has been cancelled, the target may be pruned or erased.
    if not (call and call.undo_of and (target := tx.get(CALLS, call.undo_of))):
        return None
    key = str(target.effect)
    if undo.unsettled:
        return key, policy.UndoStarted(target.ref)
    if undo.state == policy.DONE:
        tx.update(target, undo="undone")
        return key, policy.Undone(target.ref, _standing_before(tx, target))
    if undo.state == policy.ABANDONED:
        tx.update(target, undo="unknown")
    is_unknown = undo.state == policy.ABANDONED or target.is_abandoned
    return key, policy.UndoLeftUnknown(target.ref) if is_unknown else policy.UndoMissed(target.ref)


def _standing_before(tx: Transaction, target: CallEntry) -> CallRef | None:
    """Return the latest earlier call that did the same effect and has not been undone."""
    call: CallEntry | None = target
    while call and (earlier := _Facts.of(call).earlier):
        if (call := tx.get(CALLS, earlier)) and call.undo != "undone":
            return earlier
    return None


def _note(tx: Transaction, call: CallEntry, **facts: object) -> None:
    tx.update(call, undo_facts=to_json(list((_Facts.of(call)._asdict() | facts).values())))
