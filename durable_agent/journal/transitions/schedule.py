"""Transitions that make a run due: after a crash, a passing failure or a new deploy."""

from collections.abc import Sequence
from datetime import timedelta

from durable_agent import clock
from durable_agent.journal.queries.schedule import AHEAD_OF_THE_CLOCK, Orphans
from durable_agent.journal.storage.db import Db
from durable_agent.journal.transitions import effects, family, rows
from durable_agent.tools.retry import Retry

MAX_CRASHES = 5
# Long enough for a daily quota, and a wrong header cannot shelve a run for good.
_LONGEST_RETRY_AFTER = 24 * 3600


def retry_stranded(db: Db, run_id: str) -> None:
    sql = """UPDATE runs SET due_at = :now, due_at_once = 1
        WHERE run_id = :run_id AND stranded = 1 AND status = 'failed'"""
    db.run(sql, run_id=run_id, now=clock.stamp())


def adopt(db: Db, found: Orphans) -> None:
    requeue(db, found.run_ids)
    if found.clock_went_back:
        db.run(f"UPDATE runs SET due_at = :now WHERE {AHEAD_OF_THE_CLOCK}", now=clock.stamp())
    for key in found.keys:
        effects.current(db, key)  # It records the doubt, and wakes the runs that wait on it.


def requeue(db: Db, run_ids: Sequence[str]) -> None:
    """Make crashed runs due, unless they seem to be what kills their process."""
    for run_id in run_ids:
        row = db.one("SELECT owner FROM runs WHERE run_id = :id AND status = 'running' AND due_at IS NULL", id=run_id)
        if not row or (row[0] and db.backend.is_alive(db, row[0])):
            continue
        if row[0]:
            rows.note(db, run_id, "crashed", owner=row[0])
        crashes = _count_setback(db, run_id, "crashes") if row[0] else 0
        if crashes < MAX_CRASHES:
            db.run("UPDATE runs SET owner = NULL WHERE run_id = :id", id=run_id)
            make_due(db, run_id, clock.stamp())
            continue
        error = (
            f"Parked: its process died {crashes} times in a row while the run made no progress. "
            "Find out why, then resume it."
        )
        sql = "UPDATE runs SET status = 'failed', owner = NULL, error = :error, crashes = 0 WHERE run_id = :id"
        db.run(sql, id=run_id, error=error)
        rows.note(db, run_id, "failed", error=error)


def retry_later(db: Db, run_id: str, retry: Retry, retry_after: float = 0) -> None:
    """After a failure that may pass. When the attempts are used up, the run waits for a person."""
    if not db.one("SELECT agent FROM runs WHERE run_id = :run_id", run_id=run_id)[0]:
        return  # No worker can take it, so its followers would wait for ever.
    delay = retry.delay(_count_setback(db, run_id, "failures"))
    if delay is None:
        db.run("UPDATE runs SET failures = 0 WHERE run_id = :run_id", run_id=run_id)
    else:
        delay = max(delay, min(retry_after, _LONGEST_RETRY_AFTER))
        make_due(db, run_id, clock.stamp(clock.now() + timedelta(seconds=delay)))


def fail_interrupted(db: Db, run_id: str, error: str, retry: Retry) -> None:
    """For an interruption that may come at the same place every time, and so must use up attempts."""
    sql = """UPDATE runs SET status = 'failed', error = :error, due_at = NULL
        WHERE run_id = :run_id AND status = 'running' AND owner IS NULL"""
    if db.changes(sql, run_id=run_id, error=error):
        rows.note(db, run_id, "failed", error=error)
        retry_later(db, run_id, retry)


def make_due(db: Db, run_id: str, at: str) -> None:
    sql = "UPDATE runs SET due_at = :at, due_at_once = :at_once WHERE run_id = :run_id"
    db.run(sql, run_id=run_id, at=at, at_once=int(at <= clock.stamp()))


def _count_setback(db: Db, run_id: str, kind: str) -> int:
    """How many of this kind there have now been since the run's last reply or outcome."""
    (progress,) = db.one(
        f"SELECT count(*) FROM entries WHERE run_id IN ({family.TREE}) AND (kind = 'model' OR category IS NOT NULL)",
        run_id=run_id,
    )
    db.run(
        "UPDATE runs SET crashes = 0, failures = 0, progress = :progress WHERE run_id = :id AND progress <> :progress",
        id=run_id,
        progress=progress,
    )
    (count,) = db.one(f"UPDATE runs SET {kind} = {kind} + 1 WHERE run_id = :run_id RETURNING {kind}", run_id=run_id)
    return int(count)
