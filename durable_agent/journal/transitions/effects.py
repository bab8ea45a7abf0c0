"""The row of an effect, and `apply`, the one way in which it changes."""

from datetime import datetime
from functools import cache
from typing import Any

from durable_agent import clock, policy
from durable_agent.journal.storage.db import Db
from durable_agent.journal.storage.processes import Fate
from durable_agent.journal.transitions import rows
from durable_agent.policy import Effect
from durable_agent.records import CallRef
from durable_agent.repeats import Identity
from durable_agent.text import storable

_TEXTS = ("owner", "why", "defaults")
_TIMES = ("first_at", "safe_until", "deadline", "ended_at")
_STATE = ("state", "generation", "attempt", "run_id", "seq", "done_run_id", "done_seq", "doubted", *_TEXTS, *_TIMES)
_LOAD = f"""SELECT {", ".join(_STATE)}, EXISTS (
    SELECT 1 FROM questions q WHERE q.run_id = w.run_id AND q.seq = w.seq AND q.decision IS NULL
) FROM work w WHERE key = :key"""


def apply(
    db: Db, effect: Effect, event: policy.Event, identity: Identity | None = None, by: str | None = None
) -> Effect:
    """Record an event, and tell the runs that wait for the effect. Returns `work` itself if the event is ignored.

    A call that starts an attempt with its own arguments gives its `identity`. `by` names whoever reports a success.
    """
    changed = policy.after(effect, event, db.now)
    if changed is effect:
        return effect
    _save(db, changed, identity, is_new=not effect.attempt)
    # Whoever takes a person's answer closes that question with it.
    if effect.is_asked_about and effect.call and not (changed.in_flight or isinstance(event, policy.Answered)):
        if changed.state != policy.DOUBT:
            rows.close_question(db, effect.call, *(("done", by) if isinstance(event, policy.Succeeded) else ()))
        elif effect.state != policy.EXECUTING or effect.owner != db.backend.owner:
            # The runs that paused while the attempt ran can now try `recover`, or send it again.
            rows.wake_waiters(db, effect.call)
    return changed


def load(db: Db, key: str) -> Effect:
    row = db.one(_LOAD, key=key)
    if not row:
        return Effect(key)
    state, generation, attempt, run_id, seq, done_run_id, done_seq, doubted, owner, why, defaults, *stamps, asked = row
    call, done_by = run_id and CallRef(run_id, seq), done_run_id and CallRef(done_run_id, done_seq)
    first_at, safe_until, deadline, ended_at = [stamp and datetime.fromisoformat(stamp) for stamp in stamps]
    return Effect(
        key,
        state,
        generation,
        attempt,
        call,
        done_by,
        bool(doubted),
        first_at,
        safe_until,
        deadline,
        ended_at,
        owner,
        why,
        defaults,
        is_asked_about=bool(asked) and (state in (policy.EXECUTING, policy.OVERDUE, policy.DOUBT)),
    )


def current(db: Db, key: str) -> Effect:
    """The effect as it stands, once it is known whether the process that executes it still lives."""
    effect = load(db, key)
    fate = _fate(db, effect)
    if fate == "dead":
        return apply(db, effect, policy.ProcessDied())
    return effect._replace(lost=True) if fate == "lost" else effect


def has_vanished(db: Db, effect: Effect) -> bool:
    return _fate(db, effect) == "dead"


def _fate(db: Db, effect: Effect) -> Fate | None:
    if not (effect.in_flight and effect.owner):
        return None
    fate = db.backend.fate(db, effect.owner)
    return "dead" if fate == "lost" and not policy.may_still_execute(effect, clock.now()) else fate


def _save(db: Db, effect: Effect, identity: Identity | None, is_new: bool) -> None:
    """Only the columns that are not NULL are bound, since sqlite3 is slow to bind a None."""
    stored: dict[str, Any] = {
        "key": effect.key,
        "state": effect.state,
        "generation": effect.generation,
        "attempt": effect.attempt,
        "doubted": int(effect.doubted),
    }
    if effect.call:
        stored["run_id"], stored["seq"] = effect.call
    if effect.done_by:
        stored["done_run_id"], stored["done_seq"] = effect.done_by
    for column in _TIMES:
        if moment := getattr(effect, column):
            stored[column] = clock.stamp(moment)
    for column in _TEXTS:
        if text := getattr(effect, column):
            stored[column] = storable(text)
    if identity:
        stored["mark"], stored["traits"] = identity.mark, storable(identity.traits.encoded())
        if identity.values_marks[0] != identity.mark:
            stored["values_mark"] = identity.values_marks[0]
    if is_new:
        assert identity
        stored["scope"] = identity.window
        db.insert("work", stored)
    else:
        db.run(_update(*stored), **stored)


@cache
def _update(*given: str) -> str:
    columns = (*_STATE, "mark", "values_mark", "traits") if "traits" in given else _STATE
    values = (f"{column} = {':' + column if column in given else 'NULL'}" for column in columns)
    return f"UPDATE work SET {', '.join(values)} WHERE key = :key"
