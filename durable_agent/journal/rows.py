"""Reading and writing single rows. Transitions are made of these."""

from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

from durable_agent import clock, policy
from durable_agent.errors import JournalError, RunCancelledError
from durable_agent.journal.db import Db
from durable_agent.journal.processes import Fate
from durable_agent.policy import Work
from durable_agent.records import CallRef, Window
from durable_agent.text import storable, to_json
from durable_agent.transcript import WAITING, Entry, Outcome, Parking, as_entry

ENTRY = ", ".join(f"e.{column}" for column in Entry._fields)
IS_MESSAGE = "e.kind IN ('prompt', 'model', 'tool', 'compaction')"


class Lease(NamedTuple):
    """The right to write to a run. It has no expiry: the next owner's epoch ends it."""

    run_id: str
    epoch: int


def fence(db: Db, lease: Lease) -> tuple[int, str | None]:
    """Returns the run's `last_seq` and `tools`, which saves a reply a statement."""
    row = db.one("SELECT status, epoch, owner, last_seq, tools FROM runs WHERE run_id = :run_id", run_id=lease.run_id)
    status, epoch, owner, last_seq, tools = row or (None, None, None, 0, None)
    if status == "cancelled":
        raise cancelled(lease.run_id)
    if epoch != lease.epoch:
        raise JournalError(f"Another process has taken over run {lease.run_id!r}. Call again to get its result.")
    if owner != db.backend.owner:
        raise JournalError(
            f"The connection to {db.backend.location} was lost, and with it the hold on run {lease.run_id!r}. "
            "Call again to continue it; nothing is repeated."
        )
    return last_seq, tools


def cancelled(run_id: str) -> RunCancelledError:
    return RunCancelledError(f"Run {run_id!r} was cancelled for good. Use a new run id to start afresh.")


def next_seq(db: Db, run_id: str) -> int:
    """A new position in a run. Two statements, since SQLite builds a temporary table for each RETURNING."""
    (last,) = db.one("SELECT last_seq FROM runs WHERE run_id = :run_id", run_id=run_id)
    return _take_seq(db, run_id, last + 1)


def _take_seq(db: Db, run_id: str, seq: int) -> int:
    sql = "UPDATE runs SET last_seq = :seq, updated_at = :now WHERE run_id = :run_id"
    db.run(sql, run_id=run_id, seq=seq, now=db.stamp)
    return seq


def note(db: Db, run_id: str, kind: str, **data: Any) -> None:
    """Add an entry that the model never sees."""
    db.run(
        # The late news of an attempt must not put content back into an erased run.
        """INSERT INTO entries (run_id, seq, kind, started_at, data) SELECT run_id, :seq, :kind, :now, :data
        FROM runs WHERE run_id = :run_id AND coalesce(removed, '') <> 'erased'""",
        run_id=run_id,
        seq=next_seq(db, run_id),
        kind=kind,
        now=db.stamp,
        data=storable(to_json(data)),
    )


def insert(db: Db, run_id: str, entry: Entry, now: str) -> None:
    """Add a prompt or a compaction."""
    row = {"run_id": run_id, "seq": entry.seq, "kind": entry.kind, "started_at": now}
    db.insert("entries", row | {"content": entry.content, "data": entry.data})


def load_entries(db: Db, run_id: str) -> list[Entry]:
    sql = f"SELECT {ENTRY} FROM entries e WHERE e.run_id = :run_id AND {IS_MESSAGE} ORDER BY e.seq"
    return list(map(as_entry, db.execute(sql, {"run_id": run_id})))


def load_call(db: Db, ref: CallRef) -> Entry:
    sql = f"SELECT {ENTRY} FROM entries e WHERE e.run_id = :run_id AND e.seq = :seq"
    return as_entry(db.one(sql, run_id=ref.run_id, seq=ref.seq))


def end_call(db: Db, ref: CallRef, outcome: Outcome, duration_ms: int | None = None) -> Outcome | None:
    """Give a call its outcome, unless it has one. It needs no lease: whoever learns the truth records it.

    Returns the outcome if the run may go on from it. Otherwise its owner asks again, and learns why not.
    """
    row = db.one(
        """SELECT e.content, r.status, r.reply_seq, r.last_seq FROM entries e JOIN runs r ON r.run_id = e.run_id
        WHERE e.run_id = :run_id AND e.seq = :seq AND e.category IS NULL""",
        run_id=ref.run_id,
        seq=ref.seq,
    )
    if not row:
        return None
    if outcome.parking:
        _park(db, ref, outcome.parking)
        return None
    word, status, reply_seq, last_seq = row
    if word:
        outcome = outcome.with_word(word)
    # A reply keeps one position free after its calls. An only call ends there if nothing has come between,
    # which spares the commit a page.
    is_free = (reply_seq, last_seq) == (ref.seq - 1, ref.seq + 1)
    db.run(
        """UPDATE entries SET category = :category, content = :content, format = :format, result_at = :result_at,
            data = nullif(:data, ''), duration_ms = :duration_ms, end_seq = :end_seq
        WHERE run_id = :run_id AND seq = :seq""",
        run_id=ref.run_id,
        seq=ref.seq,
        category=outcome.category,
        content=outcome.content,
        format=outcome.format,
        result_at=outcome.result_at,
        data=outcome.data or "",  # sqlite3 is slow to bind a None.
        duration_ms=duration_ms,
        end_seq=last_seq if is_free else _take_seq(db, ref.run_id, last_seq + 1),
    )
    return None if status == "cancelled" else outcome


def _park(db: Db, ref: CallRef, parking: Parking) -> None:
    text, format = parking.result or (None, None)
    db.run("UPDATE entries SET data = :data WHERE run_id = :run_id AND seq = :seq", data=WAITING, **ref._asdict())
    db.run(
        """INSERT INTO waits (run_id, seq, name, until, since, format, result)
        VALUES (:run_id, :seq, :name, :until, :now, :format, :text) ON CONFLICT DO NOTHING""",
        **ref._asdict(),
        name=parking.name,
        until=parking.until,
        now=clock.stamp(),
        format=format,
        text=text,
    )


def leave_word(db: Db, ref: CallRef, word: str) -> None:
    """Keep an operator's message with an open call, for the model to read with its outcome."""
    db.run(
        """UPDATE entries SET content = coalesce(content || ' ', '') || :word
        WHERE run_id = :run_id AND seq = :seq AND category IS NULL""",
        word=word,
        **ref._asdict(),
    )


_WORK_TEXTS = ("owner", "why", "defaults")
_WORK_TIMES = ("first_at", "safe_until", "deadline", "ended_at")
_WORK = (
    *("state", "generation", "attempt", "run_id", "seq", "done_run_id", "done_seq", "doubted"),
    *_WORK_TEXTS,
    *_WORK_TIMES,
)
_LOAD_WORK = f"SELECT {', '.join(_WORK)} FROM work WHERE key = :key"
_IS_CURRENT = "AND attempt = :attempt AND state <> 'free' AND state <> 'done' AND state <> 'abandoned'"
_IS_UNASKED = f"""{_IS_CURRENT} AND NOT EXISTS (
    SELECT 1 FROM questions q WHERE q.run_id = work.run_id AND q.seq = work.seq AND q.decision IS NULL)"""


def load_work(db: Db, key: str) -> Work:
    row = db.one(_LOAD_WORK, key=key)
    if not row:
        return Work(key)
    state, generation, attempt, run_id, seq, done_run_id, done_seq, doubted, owner, why, defaults, *stamps = row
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
    )


def current_work(db: Db, key: str) -> Work:
    """The work as it stands, once it is known whether the process that executes it still lives."""
    work = load_work(db, key)
    fate = _fate(db, work)
    if fate != "dead":
        return work._replace(lost=True) if fate == "lost" else work
    work = policy.vanished(work, clock.now())
    save_work(db, work)
    if work.call:
        wake_waiters(db, work.call)
    return work


def has_vanished(db: Db, work: Work) -> bool:
    return _fate(db, work) == "dead"


def _fate(db: Db, work: Work) -> Fate | None:
    if not (work.in_flight and work.owner):
        return None
    fate = db.backend.fate(db, work.owner)
    return "dead" if fate == "lost" and not policy.may_still_execute(work, clock.now()) else fate


def wake_waiters(db: Db, about: CallRef) -> None:
    """There is news for the runs that have paused on the open question about this call."""
    db.run(
        """UPDATE runs SET due_at = :now WHERE status = 'paused' AND run_id IN (
            SELECT w.run_id FROM questions q JOIN waiters w ON w.question_id = q.id
            WHERE q.run_id = :run_id AND q.seq = :seq AND q.decision IS NULL)""",
        run_id=about.run_id,
        seq=about.seq,
        now=clock.stamp(),
    )


def save_work(db: Db, work: Work, scope: Window | None = None) -> None:
    """`scope` is given with the first intent, which creates the row."""
    stored = _stored(work)
    if scope:
        stored["scope"] = scope
        db.insert("work", stored)
    else:
        db.run(_update_work(*stored), **stored)


def conclude_work(db: Db, work: Work, unless_asked: bool = False) -> bool:
    """Save what became of an attempt, unless a later one or a final decision has overtaken it.

    A process that was wrongly taken for dead may come back with the truth, which is still worth having.
    """
    stored = _stored(work)
    return db.changes(_update_work(*stored, condition=_IS_UNASKED if unless_asked else _IS_CURRENT), **stored)


def _stored(work: Work) -> dict[str, Any]:
    """The columns that are not NULL."""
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
    for column in _WORK_TIMES:
        if moment := getattr(work, column):
            stored[column] = clock.stamp(moment)
    for column in _WORK_TEXTS:
        if text := getattr(work, column):
            stored[column] = storable(text)
    return stored


@cache
def _update_work(*given: str, condition: str = "") -> str:
    values = (f"{column} = {':' + column if column in given else 'NULL'}" for column in _WORK)
    return f"UPDATE work SET {', '.join(values)} WHERE key = :key {condition}"
