"""Finding the effect that a call asks for, and the earlier calls that it may be repeating. Start at `find`.

A *precedent* is an earlier call that is similar enough for a person to be asked before the new call runs. If they
approve, the earlier call is *waived*: its `waived` level rises, so that it does not cause the same question again. The
level is `UNRELATED_APPROVED` if the approved call was clearly different, in which case similar calls still ask. It is
`LIKENESS_APPROVED` if the approved call was similar.
"""

import json
from collections.abc import Iterable
from typing import Literal, NamedTuple

from durable_agent import forms, repeats, transcript
from durable_agent.entries import CallEntry, Outcome, Unseen
from durable_agent.journal.schema.rows import (
    CALLS,
    EFFECTS,
    EFFECTS_BY_MARK,
    EFFECTS_BY_VALUES,
    LIKENESS_APPROVED,
    SOME_EFFECTS_BY_MARK,
    UNRELATED_APPROVED,
    EffectRow,
)
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions import effects, entries, family, undos
from durable_agent.policy import Effect, Rules
from durable_agent.records import CallRef
from durable_agent.repeats import Earlier, Identity
from durable_agent.transcript import arguments_of

NOT_HAPPENED = ("transient", "permanent", "malformed", "unknown-tool", "not-run")
_PROPOSAL = "edit "
"""The start of the key of a row that records what an edited call first asked for. No effect's key starts so."""


class Precedent(NamedTuple):
    """An earlier call that a person must compare with a new one."""

    ref: CallRef
    why: Literal["same", "alike", "open", "abandoned", "hidden", "renamed", "decided", "edited", "proposed", "forked"]
    waiver: int
    """What the earlier call's `waived` becomes if the person approves."""


def find(tx: Transaction, call: CallEntry, rules: Rules, identity: Identity) -> tuple[Effect, list[Precedent]]:
    """Return the call's own effect, and the earlier calls that it may be repeating without certainly doing so."""
    own = effects.current(tx, call.effect) if call.effect else None
    if own and own.holder:
        return own, []  # A call stays with the effect that it first met, whatever a deploy has made of its tool.
    if rules.on_repeat == "run":
        return own or effects.current(tx, identity.key, likely_none=True), []
    # A fork often asks for what its original did. Guessing that such a call is new would compare it with all the
    # original's calls, only to find afterwards that it is a duplicate.
    lineage = call.run_id and entries.run_of(tx, call.run_id).lineage  # The calls that `check` makes up have no run.
    is_likely_new = not (own or call.questioned or lineage)
    resembling = _resembling(tx, identity, is_likely_new)
    if not (resembling or own):
        return Effect(identity.key), []
    verdicts = [(earlier, repeats.compare(identity, earlier, rules.on_repeat != "ask")) for earlier in resembling]
    verdicts = [(earlier, verdict) for earlier, verdict in verdicts if verdict != "new"]
    proposals = [earlier.key for earlier, _ in verdicts if earlier.key.startswith(_PROPOSAL)]
    verdicts = [(earlier, verdict) for earlier, verdict in verdicts if earlier.key not in proposals]
    found = tx.each(verdicts, lambda judged: effects.current(tx, judged[0].key))
    holders, taken, unused = [], set(), [own] if own else []
    for (earlier, verdict), effect in zip(verdicts, found, strict=True):
        if verdict == "same" and effect.holder and (earlier.traits or _names_agree(tx, call, rules, effect.holder)):
            return effect, []
        if effect.holder:
            holders.append(effect.holder)
        if effect.holder or verdict == "unsure":
            # Even if this effect has not happened, other calls may wait for it and take this call's outcome for theirs.
            taken.add(effect.key)
        else:
            # This effect has not happened, but its generation says which provider keys are used up.
            unused.append(effect)
    own = next((effect for effect in unused if effect.key not in taken), None)
    if not own:
        own = effects.current(tx, identity.spare_key) if identity.key in taken else Effect(identity.key)
    return own, alike(tx, holders) + [found for found in _edited(tx, call, proposals) if found.ref not in holders]


def keep_proposal(tx: Transaction, call: CallEntry, proposal: Identity) -> None:
    """Record what an edited call first asked for, so that a later call that asks for the same finds it."""
    _resembling(tx, proposal, likely_none=False)  # This locks the marks, so that no such call misses the row.
    key = proposal_key(call.ref)
    tx.put(EffectRow.of(Effect(key, call=call.ref), tx.get(EFFECTS, key), proposal))


def proposal_key(call: CallRef) -> str:
    return f"{_PROPOSAL}{call.seq} {call.run_id}"


def of_proposal(tx: Transaction, call: CallEntry, rules: Rules, proposal: Identity) -> list[Precedent]:
    """Return the earlier calls that an edited call would have repeated as proposed. An edit must not hide those."""
    if rules.on_repeat == "run":
        return []
    resembling = _resembling(tx, proposal, likely_none=False)
    keys = [one.key for one in resembling if repeats.compare(proposal, one, rules.on_repeat != "ask") != "new"]
    held = tx.each((key for key in keys if not key.startswith(_PROPOSAL)), lambda key: effects.load(tx, key).holder)
    found = alike(tx, [ref for ref in held if ref and ref != call.ref])
    found += _edited(tx, call, [key for key in keys if key.startswith(_PROPOSAL)])
    return [Precedent(ref, "proposed", LIKENESS_APPROVED) for ref in dict.fromkeys(one.ref for one in found)]


def _edited(tx: Transaction, call: CallEntry, keys: list[str]) -> list[Precedent]:
    """Return the edited calls behind these proposal keys that may have had an effect, as precedents.

    The tool never received what they proposed, so a new call is never certainly their duplicate.
    """

    def counts(ref: CallRef) -> bool:
        earlier = tx.get(CALLS, ref)
        if not earlier or ref == call.ref or earlier.category in NOT_HAPPENED or earlier.undo == "undone":
            return False
        return earlier.waived < LIKENESS_APPROVED

    refs = [ref for ref in tx.each(keys, lambda key: effects.load(tx, key).call) if ref]
    return [
        Precedent(ref, "edited", LIKENESS_APPROVED)
        for ref, does in zip(refs, tx.each(refs, counts), strict=True)
        if does
    ]


def alike(tx: Transaction, refs: list[CallRef]) -> list[Precedent]:
    """Return these calls as precedents, except for those that have been waived."""
    calls = zip(refs, tx.each(refs, lambda ref: tx.get(CALLS, ref)), strict=True)
    waived = {ref for ref, call in calls if call and call.waived >= LIKENESS_APPROVED}
    return [Precedent(ref, "alike", LIKENESS_APPROVED) for ref in refs if ref not in waived]


def among_unseen(tx: Transaction, call: CallEntry, identity: Identity, unseen: Iterable[Unseen]) -> list[Precedent]:
    """Return those calls, among the ones that the model has not seen finish, that this call may be repeating."""

    def judge(marked: Unseen) -> Precedent | None:
        earlier = tx.get(CALLS, marked.ref)
        if not earlier or earlier.erased or earlier.category in NOT_HAPPENED or earlier.undo == "undone":
            return None  # A call that may still happen is not pruned.
        is_dropped = not earlier.category and entries.run_of(tx, earlier.run_id).status == "cancelled"
        if is_dropped and not may_have_happened(tx, earlier):
            return None
        now, then = arguments_of(call.args), arguments_of(earlier.args)
        if marked.tool != call.tool and not (now and now.keys() == then.keys() and may_have_happened(tx, earlier)):
            return None  # Only a doubt with the same parameters suggests that a deploy has renamed its tool.
        usual = {**identity.reading.constants, **json.loads(earlier.defaults or "{}")}
        versions = (then, arguments_of(earlier.as_proposed))
        is_reworded = any(repeats.is_reworded(v, now) or repeats.is_reworded(usual | v, usual | now) for v in versions)
        waiver = LIKENESS_APPROVED if is_reworded else UNRELATED_APPROVED
        asks = earlier.waived < waiver and (is_reworded or marked.why == "open")
        return Precedent(marked.ref, marked.why, waiver) if asks else None

    return list(filter(None, tx.each(unseen, judge)))


def undone_already(tx: Transaction, call: CallEntry, trail: undos.Trail) -> str | None:
    """Return a warning if an undo has done, or may have done, what this direct call of the undo tool asks for."""
    targets = undos.targets_of(tx, call, trail)

    def is_done_again(target: CallEntry, since: str) -> bool:
        later = (each for each in targets if each.category == "ok" and (each.started_at or "") >= since)
        return any(
            (each.tool, each.undo_mark) == (target.tool, target.undo_mark)
            and each.undo not in ("undone", "unknown")
            and repeats.is_reworded(arguments_of(each.args), arguments_of(target.args))
            for each in later
            if each.ref != target.ref
        )

    def is_undone(target: CallEntry) -> bool:
        holder = effects.load(tx, undos.key_for(target)).holder
        if not (holder or target.undo in ("undone", "unknown")):
            return False
        undo = tx.get(CALLS, holder) if holder else None
        return not is_done_again(target, (undo or target).started_at or "")

    undone = [target for target, is_so in zip(targets, tx.each(targets, is_undone), strict=True) if is_so]
    if not undone:
        return None
    last = max(undone, key=lambda target: target.started_at or "")
    return f"it may repeat the undo of {last.tool}, call {last.seq} of run {last.run_id!r}, which was sent already"


def may_have_happened(tx: Transaction, call: CallEntry) -> bool:
    """Return whether the effect of a call that has no outcome may have happened."""
    return call.effect is not None and effects.load(tx, call.effect).may_have_happened


def duplicate(tx: Transaction, call: CallEntry, identity: Identity | None, effect: Effect) -> Outcome:
    """Record that the call reuses an effect that is done already, and return the call's outcome."""
    assert effect.done_by
    original = entries.call_at(tx, effect.done_by)
    undos.note_duplicate(tx, call, original)
    did_as_asked = not (identity and identity.traits.key) or _agrees(tx, call, identity, original, effect)
    return transcript.duplicate(call, original, family.share_a_thread(tx, call.run_id, original.run_id), did_as_asked)


def _agrees(tx: Transaction, call: CallEntry, identity: Identity, original: CallEntry, effect: Effect) -> bool:
    """Return whether the call's arguments outside the idempotency key equal those that the effect was done with."""
    row = tx.get(EFFECTS, effect.key)
    traits = row and row.traits
    if traits and repeats.has_values_of(identity.reading, repeats.Traits.decoded(traits)):
        return True
    then, now, constants = arguments_of(original.args), arguments_of(call.args), identity.reading.constants
    if not traits:
        return bool(original.erased) or forms.loose({**constants, **then}) == forms.loose({**constants, **now})
    # With the same JSON and the same constant defaults, only a generated value can differ.
    return forms.exact(then) == forms.exact(now) and not repeats.changed(original.constants, constants)


def _names_agree(tx: Transaction, call: CallEntry, rules: Rules, holder: CallRef) -> bool:
    """Return whether the call spells out the same parameters as the format 1 call that holds the effect.

    Format 1 did not distinguish a default that was spelled out from one left out, and the default may have changed
    since.
    """
    earlier = entries.call_at(tx, holder)
    if rules.is_keyed or earlier.erased:
        return True
    return bool(repeats.names_in(arguments_of(earlier.args)) == repeats.names_in(arguments_of(call.args)))


def _resembling(tx: Transaction, identity: Identity, likely_none: bool) -> list[Earlier]:
    """Return the stored effects that share a key or a mark with this identity, and so are worth comparing."""
    # A key function that adds the time can give any number of effects the same JSON. A few of them tell as much as all.
    by_mark = SOME_EFFECTS_BY_MARK if identity.by_function else EFFECTS_BY_MARK
    searches = [(EFFECTS.by_key, key) for key in {identity.key, *identity.released_keys}]
    marks = {identity.mark, *identity.whole_marks, *identity.values_marks}
    found = tx.each(
        [*searches, *((lookup, mark) for mark in marks for lookup in (by_mark, EFFECTS_BY_VALUES))],
        lambda search: tx.find(*search, likely_none),
    )
    return sorted({Earlier(row.key, row.mark, row.values_mark, row.traits) for rows in found for row in rows})
