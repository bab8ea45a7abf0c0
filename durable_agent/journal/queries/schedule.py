"""Which runs should be continued without anybody asking. A run is due from its `due_at` on.

Whatever makes a run ready sets that column, so an idle worker looks at one small index and at who is alive.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from durable_agent import clock
from durable_agent.journal.storage.db import Db
from durable_agent.journal.transitions import effects

AHEAD_OF_THE_CLOCK = "due_at_once = 1 AND due_at > :now"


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


def orphans(db: Db, agents: Sequence[str]) -> Orphans | None:
    """A read, so that a worker with nothing to do writes nothing."""
    is_ahead = db.one(f"SELECT 1 FROM runs WHERE {AHEAD_OF_THE_CLOCK} LIMIT 1", now=clock.stamp())
    found = Orphans(_crashed(db, agents), _vanished(db), bool(is_ahead))
    return found if any(found) else None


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


def among_agents(agents: Sequence[str]) -> tuple[str, dict[str, Any]]:
    names = {f"agent_{n}": agent for n, agent in enumerate(agents)}
    return f"({', '.join(f':{name}' for name in names)})", names
