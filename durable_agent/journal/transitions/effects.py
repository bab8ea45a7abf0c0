"""The row of an effect, and `apply`, the one way in which it changes."""

from datetime import datetime
from functools import cache
from typing import Any

from durable_agent import clock, policy
from durable_agent.journal.storage.db import Db
from durable_agent.journal.storage.processes import Fate
from durable_agent.journal.transitions import rows
from durable_agent.policy import Work
from durable_agent.records import CallRef
from durable_agent.repeats import Identity
from durable_agent.text import storable

_TEXTS = ("owner", "why", "defaults")
_TIMES = ("first_at", "safe_until", "deadline", "ended_at")
_STATE = ("state", "generation", "attempt", "run_id", "seq", "done_run_id", "done_seq", "doubted", *_TEXTS, *_TIMES)
_LOAD = f"""SELECT {", ".join(_STATE)}, EXISTS (
    SELECT 1 FROM questions q WHERE q.run_id = w.run_id AND q.seq = w.seq AND q.decision IS NULL
) FROM work w WHERE key = :key"""


def apply(db: Db, work: Work, event: policy.Event, identity: Identity | None = None, by: str | None = None) -> Work:
    """Record an event, and tell the runs that wait for the effect. Returns `work` itself if the event is ignored.

    A call that starts an attempt with its own arguments gives its `identity`. `by` names whoever reports a success.
    """
    changed = policy.after(work, event, db.now)
    if changed is work:
        return work
    _save(db, changed, identity, is_new=not work.attempt)
    # Whoever takes a person's answer closes that question with it.
    if work.is_asked_about and work.call and not (changed.in_flight or isinstance(event, policy.Answered)):
        if changed.state != policy.DOUBT:
            rows.close_question(db, work.call, *(("done", by) if isinstance(event, policy.Succeeded) else ()))
        elif work.state != policy.EXECUTING or work.owner != db.backend.owner:
            # The runs that paused while the attempt ran can now try `recover`, or send it again.
            rows.wake_waiters(db, work.call)
    return changed


def load(db: Db, key: str) -> Work:
    row = db.one(_LOAD, key=key)
    if not row:
        return Work(key)
    state, generation, attempt, run_id, seq, done_run_id, done_seq, doubted, owner, why, defaults, *stamps, asked = row
    call, done_by = run_id and CallRef(run_id, seq), done_run_id and CallRef(done_run_id, done_seq)
    first_at, safe_until, deadline, ended_at = [stamp and datetime.fromisoformat(stamp) for stamp in stamps]
    return Work(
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


def current(db: Db, key: str) -> Work:
    """The effect as it stands, once it is known whether the process that executes it still lives."""
    work = load(db, key)
    fate = _fate(db, work)
    if fate == "dead":
        return apply(db, work, policy.ProcessDied())
    return work._replace(lost=True) if fate == "lost" else work


def has_vanished(db: Db, work: Work) -> bool:
    return _fate(db, work) == "dead"


def _fate(db: Db, work: Work) -> Fate | None:
    if not (work.in_flight and work.owner):
        return None
    fate = db.backend.fate(db, work.owner)
    return "dead" if fate == "lost" and not policy.may_still_execute(work, clock.now()) else fate


def _save(db: Db, work: Work, identity: Identity | None, is_new: bool) -> None:
    """Only the columns that are not NULL are bound, since sqlite3 is slow to bind a None."""
    stored: dict[str, Any] = {
        "key": work.key,
        "state": work.state,
        "generation": work.generation,
        "attempt": work.attempt,
        "doubted": int(work.doubted),
    }
    if work.call:
        stored["run_id"], stored["seq"] = work.call
    if work.done_by:
        stored["done_run_id"], stored["done_seq"] = work.done_by
    for column in _TIMES:
        if moment := getattr(work, column):
            stored[column] = clock.stamp(moment)
    for column in _TEXTS:
        if text := getattr(work, column):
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
