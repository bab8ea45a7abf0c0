"""Reading and writing single rows. Transitions are made of these."""

import json
from typing import Any, NamedTuple

from durable_agent import clock, credentials
from durable_agent.errors import JournalError, RunCancelledError
from durable_agent.journal.storage.db import Db
from durable_agent.records import CallRef
from durable_agent.text import storable, to_json
from durable_agent.transcript import WAITING, Entry, Outcome, Parking, as_entry, shown

ENTRY = ", ".join(f"e.{column}" for column in Entry._fields).replace("e.effect", "e.work")
IS_MESSAGE = "e.kind IN ('prompt', 'model', 'tool', 'compaction', 'omission')"


class Tenure(NamedTuple):
    """The right to write to a run. It has no expiry: the next owner's epoch ends it."""

    run_id: str
    epoch: int


def fence(db: Db, tenure: Tenure) -> tuple[int, str | None]:
    """Returns the run's `last_seq` and `tools`, which saves a reply a statement."""
    row = db.one("SELECT status, epoch, owner, last_seq, tools FROM runs WHERE run_id = :run_id", run_id=tenure.run_id)
    status, epoch, owner, last_seq, tools = row or (None, None, None, 0, None)
    if status == "cancelled":
        raise cancelled(tenure.run_id)
    if epoch != tenure.epoch:
        raise JournalError(f"Another process has taken over run {tenure.run_id!r}. Call again to get its result.")
    if owner != db.backend.owner:
        raise JournalError(
            f"The connection to {db.backend.location} was lost, and with it the hold on run {tenure.run_id!r}. "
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


def clear_crashes(db: Db, run_id: str) -> None:
    """A reply or an outcome shows that the run's tree is not what kills its process at this point."""
    db.run(
        """UPDATE runs SET crashes = 0
        WHERE run_id = (SELECT coalesce(root_run_id, run_id) FROM runs WHERE run_id = :run_id) AND crashes > 0""",
        run_id=run_id,
    )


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
    clear_crashes(db, ref.run_id)
    if outcome.category == "unknown":
        db.run(
            """UPDATE runs SET has_unknown = 1
            WHERE run_id IN (:run_id, (SELECT root_run_id FROM runs WHERE run_id = :run_id))""",
            run_id=ref.run_id,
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


def close_question(db: Db, about: CallRef, decision: str = "closed", by: str | None = None) -> None:
    """Events have overtaken the open question about this call, if there is one."""
    wake_waiters(db, about)
    db.run(
        """UPDATE questions SET decision = :decision, decided_by = :by, decided_at = :now
        WHERE run_id = :run_id AND seq = :seq AND decision IS NULL""",
        run_id=about.run_id,
        seq=about.seq,
        decision=decision,
        by=by,
        now=clock.stamp(),
    )


def wake_waiters(db: Db, about: CallRef) -> None:
    """There is news for the runs that have paused on the open question about this call."""
    db.run(
        """UPDATE runs SET due_at = :now, due_at_once = 1 WHERE status = 'paused' AND run_id IN (
            SELECT w.run_id FROM questions q JOIN waiters w ON w.question_id = q.id
            WHERE q.run_id = :run_id AND q.seq = :seq AND q.decision IS NULL)""",
        run_id=about.run_id,
        seq=about.seq,
        now=clock.stamp(),
    )


def load_defaults(db: Db, ref: CallRef) -> dict[str, Any]:
    """The constant defaults that the call was last shown or attempted with."""
    (text,) = db.one("SELECT defaults FROM entries WHERE run_id = :run_id AND seq = :seq", **ref._asdict())
    return dict(json.loads(text or "{}"))


def redacted(message: str, call: Entry) -> str:
    """What an error of this call says, fit to be stored and read by the model."""
    return credentials.redact(message, *shown(call.args, call.secrets)[1])


def share_a_thread(db: Db, one: str, other: str) -> bool:
    """Whether one run may be told about another's call. Two runs that have no thread may."""
    sql = "SELECT DISTINCT thread_key FROM runs WHERE run_id IN (:one, :other)"
    return one == other or len(db.all(sql, one=one, other=other)) == 1
