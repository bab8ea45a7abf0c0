"""The earlier calls that bear on a call: the effect that it asks for again, and those that it may be repeating."""

import json
from collections.abc import Iterable, Iterator
from functools import cache
from operator import itemgetter
from typing import Literal, NamedTuple

from durable_agent import forms, policy, repeats, transcript
from durable_agent.journal.storage.db import Db
from durable_agent.journal.transitions import effects, family, rows
from durable_agent.policy import Effect, Rules
from durable_agent.records import CallRef
from durable_agent.repeats import Earlier, Identity
from durable_agent.transcript import Entry, Unseen, arguments_of

UNRELATED_APPROVED, LIKENESS_APPROVED = 1, 2
"""What `entries.waived` says of an earlier call: a person has let a different call run beside it, or a similar one."""

_NOT_HAPPENED = ("transient", "permanent", "malformed", "unknown-tool", "not-run")
_ABANDONED = transcript.reported(policy.GIVEN_UP.category, policy.GIVEN_UP.message).content


class Precedent(NamedTuple):
    """An earlier call that a person must compare with a new one."""

    ref: CallRef
    why: Literal["same", "alike", "open", "abandoned", "hidden"]
    waiver: int
    """What the earlier call's `waived` becomes if the person approves."""


def find(db: Db, call: Entry, rules: Rules, identity: Identity) -> tuple[Effect, list[Precedent]]:
    """The call's own effect, and the earlier calls of which nobody can be sure whether it repeats them."""
    own = effects.current(db, call.effect) if call.effect else None
    if own and own.holder:
        return own, []  # A call stays with the effect that it first met, whatever a deploy has made of its tool.
    if rules.on_repeat == "run":
        return own or effects.current(db, identity.key), []
    holders, taken, unused = [], set(), [own] if own else []
    for earlier in _resembling(db, identity):
        verdict = repeats.compare(identity, earlier, rules.on_repeat != "ask")
        if verdict == "new":
            continue
        effect = effects.current(db, earlier.key)
        if verdict == "same" and effect.holder and (earlier.traits or _names_agree(db, call, rules, effect.holder)):
            return effect, []
        if effect.holder:
            holders.append(effect.holder)
        if effect.holder or verdict == "unsure":
            # Even if it has not happened, other calls may wait for it, and would take this call's outcome for theirs.
            taken.add(effect.key)
        else:
            unused.append(effect)  # It has not happened, but its count says which provider keys are used up.
    own = next((effect for effect in unused if effect.key not in taken), None)
    if not own:
        own = effects.current(db, identity.spare_key) if identity.key in taken else Effect(identity.key)
    return own, alike(db, holders)


def alike(db: Db, calls: Iterable[CallRef]) -> list[Precedent]:
    return [Precedent(ref, "alike", LIKENESS_APPROVED) for ref in calls if _waived(db, ref) < LIKENESS_APPROVED]


def among_unseen(db: Db, call: Entry, identity: Identity, unseen: Iterable[Unseen]) -> Iterator[Precedent]:
    """Those of the calls that the model has not seen finish which this one may be asking for again."""
    for earlier in unseen:
        found = db.one(
            """SELECT e.args, e.defaults, e.waived, e.category, e.work, e.data, r.status
            FROM entries e JOIN runs r ON r.run_id = e.run_id WHERE e.run_id = :run_id AND e.seq = :seq""",
            **earlier.ref._asdict(),
        )
        if not found:
            continue  # It was pruned, which a call that may still happen is not.
        args, defaults, waived, category, key, data, status = found
        is_dropped = not category and status == "cancelled" and not may_have_happened(db, key)
        if category in _NOT_HAPPENED or is_dropped or data == transcript.ERASED:
            continue
        now, then = arguments_of(call.args), arguments_of(args)
        if earlier.tool != call.tool and not (now and now.keys() == then.keys() and may_have_happened(db, key)):
            continue  # Only a doubt with the same parameters suggests that a deploy has renamed its tool.
        usual = {**identity.reading.constants, **json.loads(defaults or "{}")}
        is_reworded = repeats.is_reworded(then, now) or repeats.is_reworded(usual | then, usual | now)
        waiver = LIKENESS_APPROVED if is_reworded else UNRELATED_APPROVED
        if waived < waiver and (is_reworded or earlier.why == "open"):
            yield Precedent(earlier.ref, earlier.why, waiver)


def may_have_happened(db: Db, key: str | None) -> bool:
    """Of the effect of a call that has no outcome."""
    return bool(key) and effects.load(db, str(key)).state not in (policy.FREE, policy.RETRY)


def unseen_by(db: Db, root: str, position: int, thread: str | None, has_model: bool) -> list[Unseen]:
    """The calls in a thread that a run's model is not shown as finished. `position` is that of the run's `root`."""
    where, params = "r.thread_key = :key", {"key": thread}
    if thread is None:
        where, params = f"r.run_id IN ({family.TREE})", {"run_id": root}
    # Nobody has heard what a sub-agent that never answered has done, so its finished effects count too.
    is_unheard = "r.kind = 'sub-agent' AND r.status <> 'completed'"
    found = db.all(
        f"""SELECT e.run_id, e.seq, e.tool, e.category, e.content, e.data, r.status, r.owner,
            top.run_id, top.id, top.kind
        FROM runs r JOIN runs top ON top.run_id = coalesce(r.root_run_id, r.run_id)
        JOIN entries e ON e.run_id = r.run_id
            AND e.seq > CASE WHEN r.has_unknown = 1 OR {is_unheard} THEN 0 ELSE r.reply_seq END
        WHERE {where} AND (r.status <> 'completed' OR r.has_unknown = 1) AND e.kind = 'tool'
            AND (e.category IS NULL OR e.category = 'unknown' OR e.work IS NOT NULL AND {is_unheard})
        ORDER BY r.id, e.seq""",
        **params,
    )
    unseen = []
    for run_id, seq, tool, category, content, data, status, owner, top, top_position, kind in found:
        if category == "unknown":
            if (content or "").startswith(_ABANDONED):
                unseen.append(Unseen(run_id, seq, tool, "abandoned"))
        elif (top == root and status != "cancelled") or data == transcript.WAITING:
            continue  # The runs of one tree take turns to act, and each hears what those before it have done.
        elif not has_model:
            # A program makes its calls on purpose, also side by side. Only one that was left behind is suspect.
            if not (category or (owner and db.backend.is_alive(db, owner))):
                unseen.append(Unseen(run_id, seq, tool, "hidden"))
        elif top_position <= position or kind == "tool":
            unseen.append(Unseen(run_id, seq, tool, "hidden" if category else "open"))
    return unseen


def later_in_thread(db: Db, position: int, thread: str) -> list[Unseen]:
    """A run that is resumed does not see what the thread's later runs have done meanwhile."""
    found = db.all(
        """SELECT e.run_id, e.seq, e.tool FROM runs r JOIN entries e ON e.run_id = r.run_id
        WHERE r.thread_key = :key AND r.id > :position AND r.kind <> 'tool' AND e.kind = 'tool'
            AND (r.root_run_id IS NULL OR (SELECT id FROM runs WHERE run_id = r.root_run_id) > :position)
            AND (e.work IS NOT NULL OR e.category IS NULL) ORDER BY r.id, e.seq""",
        key=thread,
        position=position,
    )
    return [Unseen(run_id, seq, tool, "hidden") for run_id, seq, tool in found]


def has_format_1(db: Db) -> bool:
    """Only a journal that holds effects of format 1 is worth working out their names for."""
    return bool(db.one("SELECT 1 FROM work WHERE traits IS NULL LIMIT 1"))


def is_abandoned(call: Entry) -> bool:
    return call.category == "unknown" and (call.content or "").startswith(_ABANDONED)


def duplicate(db: Db, ref: CallRef, call: Entry, identity: Identity | None, effect: Effect) -> transcript.Outcome:
    """The outcome of a call whose effect is done already."""
    assert effect.done_by
    original = rows.load_call(db, effect.done_by)
    did_as_asked = not (identity and identity.traits.key) or _agrees(db, call, identity, original, effect)
    shown = original if rows.share_a_thread(db, ref.run_id, effect.done_by.run_id) else None
    return transcript.duplicate(call, shown, effect.done_by, did_as_asked)


def _agrees(db: Db, call: Entry, identity: Identity, original: Entry, effect: Effect) -> bool:
    """Whether the arguments outside the key are those that ran."""
    assert effect.done_by
    (traits,) = db.one("SELECT traits FROM work WHERE key = :key", key=effect.key)
    if traits and repeats.has_values_of(identity.reading, repeats.Traits.decoded(traits)):
        return True
    then, now, constants = arguments_of(original.args), arguments_of(call.args), identity.reading.constants
    if not traits:
        is_erased = original.data == transcript.ERASED
        return is_erased or forms.loose({**constants, **then}) == forms.loose({**constants, **now})
    # With the same JSON and the same constant defaults, only a generated value can differ.
    return forms.exact(then) == forms.exact(now) and not changed(rows.load_defaults(db, effect.done_by), constants)


def changed(then: repeats.Json, now: repeats.Json) -> str:
    """How recorded defaults now come out, in words. A default that was added since is no change."""
    return repeats.differences(then, {name: now[name] for name in then if name in now})


def _names_agree(db: Db, call: Entry, rules: Rules, holder: CallRef) -> bool:
    """Format 1 took a default that was spelled out for one left out, though the default may have changed since."""
    earlier = rows.load_call(db, holder)
    if rules.is_keyed or earlier.data == transcript.ERASED:
        return True
    return bool(repeats.names_in(arguments_of(earlier.args)) == repeats.names_in(arguments_of(call.args)))


def _waived(db: Db, ref: CallRef) -> int:
    row = db.one("SELECT waived FROM entries WHERE run_id = :run_id AND seq = :seq", **ref._asdict())
    return int(row[0]) if row else 0


def _resembling(db: Db, identity: Identity) -> list[Earlier]:
    keys = {identity.key, *identity.released_keys}
    marks = {identity.mark, *identity.whole_marks, *identity.values_marks}
    params = dict(zip(_names(len(keys), len(marks)), (*keys, *marks), strict=True))
    found = db.execute(_search(len(keys), len(marks), identity.by_function), params).fetchall()
    return list(map(Earlier._make, sorted(set(found), key=itemgetter(0)))) if found else []


@cache
def _names(keys: int, marks: int) -> list[str]:
    return [f"k{n}" for n in range(keys)] + [f"m{n}" for n in range(marks)]


@cache
def _search(keys: int, marks: int, by_function: bool) -> str:
    """Each part uses one index. With OR between them, a planner might read the whole table."""
    names = _names(keys, marks)
    by_key, by_mark, by_values = (
        f"SELECT key, mark, values_mark, traits FROM work WHERE {column} IN (:{', :'.join(among)})"
        for column, among in (("key", names[:keys]), ("mark", names[keys:]), ("values_mark", names[keys:]))
    )
    if by_function:
        # A key function that adds the time gives any number of effects one JSON. A few of them tell as much as all.
        by_mark = f"SELECT * FROM ({by_mark} LIMIT 100) AS few"
    return f"{by_key} UNION ALL {by_mark} UNION ALL {by_values}"
