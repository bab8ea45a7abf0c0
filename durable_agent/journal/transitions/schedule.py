"""Which runs should be continued without anybody asking. A run is due from its `due_at` on.

Whatever makes a run ready sets that column, so an idle worker looks at one small index and at who is alive.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from durable_agent import clock
from durable_agent.journal.storage.db import Db
from durable_agent.journal.transitions import effects, family, rows
from durable_agent.tools.retry import Retry

MAX_CRASHES = 5
# Long enough for a daily quota, and a wrong header cannot shelve a run for good.
_LONGEST_RETRY_AFTER = 24 * 3600
_AHEAD_OF_THE_CLOCK = "due_at_once = 1 AND due_at > :now"


class Due(NamedTuple):
    run_id: str
    agent: str
    tenant: str | None
    crashes: int
    """How often in a row a process has died while the run made no progress."""


class Orphans(NamedTuple):
    """What dead processes have left behind."""

    run_ids: list[str]
    """Running runs that no live process holds, and that are not due yet."""
    keys: list[str]
    """Work that was still executing when a run paused on it."""
    clock_went_back: bool
    """Some run was to go on at once, at a time that has since moved into the future."""


def due(db: Db, agents: Sequence[str], limit: int, crashes: int | None = None, run_id: str | None = None) -> list[Due]:
    """Longest due first. A thread's runs take their turns in the order in which they were started."""
    among, names = among_agents(agents)
    found = db.all(
        f"""SELECT r.run_id, r.agent, r.tenant, r.crashes FROM runs r
        WHERE r.due_at <= :now AND r.agent IN {among} AND r.kind = 'agent' AND NOT EXISTS (
            SELECT 1 FROM runs e WHERE e.thread_key = r.thread_key AND e.id < r.id AND e.agent IN {among}
                AND e.kind = 'agent'
                AND (e.status = 'running' OR e.due_at <= :now OR (e.status = 'failed' AND e.due_at > :now)))
            {"" if crashes is None else f"AND r.crashes = {crashes:d}"}
            {"" if run_id is None else "AND r.run_id = :run_id"}
        ORDER BY r.due_at, r.id LIMIT :limit""",
        run_id=run_id,
        now=clock.stamp(),
        limit=limit,
        **names,
    )
    return list(map(Due._make, found))


def stranded(db: Db, agents: Sequence[str]) -> list[Due]:
    """The runs that some version of their agent could not continue. Another version may be able to."""
    among, names = among_agents(agents)
    sql = f"""SELECT run_id, agent, tenant, crashes FROM runs
        WHERE stranded = 1 AND kind = 'agent' AND agent IN {among} ORDER BY id"""
    return list(map(Due._make, db.all(sql, **names)))


def retry_stranded(db: Db, run_id: str) -> None:
    sql = """UPDATE runs SET due_at = :now, due_at_once = 1
        WHERE run_id = :run_id AND stranded = 1 AND status = 'failed'"""
    db.run(sql, run_id=run_id, now=clock.stamp())


def orphans(db: Db, agents: Sequence[str]) -> Orphans | None:
    """A read, so that a worker with nothing to do writes nothing."""
    is_ahead = db.one(f"SELECT 1 FROM runs WHERE {_AHEAD_OF_THE_CLOCK} LIMIT 1", now=clock.stamp())
    found = Orphans(_crashed(db, agents), _vanished(db), bool(is_ahead))
    return found if any(found) else None


def adopt(db: Db, found: Orphans) -> None:
    requeue(db, found.run_ids)
    if found.clock_went_back:
        db.run(f"UPDATE runs SET due_at = :now WHERE {_AHEAD_OF_THE_CLOCK}", now=clock.stamp())
    for key in found.keys:
        effects.current(db, key)  # It records the doubt, and wakes the runs that wait on it.


def _vanished(db: Db) -> list[str]:
    found = db.all(
        """SELECT w.key FROM questions q JOIN work w ON w.key = q.work
        WHERE q.decision IS NULL AND q.reason = 'unknown-outcome' AND w.state IN ('executing', 'overdue')"""
    )
    return [key for (key,) in found if effects.has_vanished(db, effects.load(db, key))]


def _crashed(db: Db, agents: Sequence[str]) -> list[str]:
    among, names = among_agents(agents)
    where = f"status = 'running' AND due_at IS NULL AND kind = 'agent' AND agent IN {among}"
    owners = [owner for (owner,) in db.all(f"SELECT DISTINCT coalesce(owner, '') FROM runs WHERE {where}", **names)]
    return [
        run_id
        for owner in owners
        if not (owner and db.backend.is_alive(db, owner))
        for (run_id,) in db.all(
            f"SELECT run_id FROM runs WHERE {where} AND coalesce(owner, '') = :owner", owner=owner, **names
        )
    ]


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


def among_agents(agents: Sequence[str]) -> tuple[str, dict[str, Any]]:
    names = {f"agent_{n}": agent for n, agent in enumerate(agents)}
    return f"({', '.join(f':{name}' for name in names)})", names
