"""Finding the runs that a worker should continue. A run is *due* from its `due_at` on.

Whatever makes a run ready sets that column, so an idle worker only reads one small index and checks which processes are
alive.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from durable_agent import clock, policy
from durable_agent.journal.queries import lookups
from durable_agent.journal.schema import codec
from durable_agent.journal.schema.rows import EFFECTS
from durable_agent.journal.storage.db import Db, among, in_parts

_ROOTS = "('agent', 'workflow')"
"""The kinds of run that a worker takes, as SQL. See `records.RESUMABLE`."""
_DUE = "run_id, agent, tenant, crashes"
_IN_ORDER = "ORDER BY r.tenant, r.due_at, r.id"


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
    """The keys of effects that a run has paused on, and whose process has vanished while executing them."""
    ahead_of_the_clock: list[str]
    """Runs that were made due at once, but whose `due_at` is in the future because a clock was set back."""


def due(db: Db, agents: Sequence[str], tenant: str | None, limit: int) -> list[Due]:
    """Return one tenant's runs that can be taken now, the longest due first. Call `db.follow_indexes` first."""
    can_be_taken, params = _can_be_taken(agents)
    # With `tenant = :tenant`, PostgreSQL may take the order from `runs_by_due_at`, and read through every other
    # tenant's backlog. A list keeps the tenant a part of the order, which only `runs_due_by_tenant` then provides.
    whose = "r.tenant IS NULL" if tenant is None else "r.tenant IN (:tenant, :tenant)"
    sql = f"SELECT {_DUE} FROM runs r WHERE {whose} AND {can_be_taken} {_IN_ORDER} LIMIT {limit:d}"
    return list(map(Due._make, db.all(sql, **params, **lookups.bind_tenant(tenant))))


def due_among(db: Db, agents: Sequence[str], run_ids: Sequence[str]) -> set[str]:
    """Return those of the given runs, at most a few hundred, that can be taken now."""
    can_be_taken, params = _can_be_taken(agents)
    listed, ids = among("run", run_ids)
    db.follow_indexes()
    # In the WHERE clause, the condition would tempt the planner to go through all due runs instead of these.
    found = db.all(f"SELECT r.run_id, {can_be_taken} FROM runs r WHERE r.run_id IN {listed}", **params, **ids)
    return {run_id for run_id, is_due in found if is_due}


def tenants_with_due_runs(db: Db, agents: Sequence[str]) -> list[str | None]:
    """Return the tenants that have a run that can be taken now, starting with the one whose run has been due longest.

    Call `db.follow_indexes` first.
    """
    can_be_taken, params = _can_be_taken(agents)
    if not db.one("SELECT 1 FROM runs WHERE due_at <= :now ORDER BY due_at LIMIT 1", **params):
        return []

    def first(whose: str) -> str:
        return f"(SELECT r.id FROM runs r WHERE {whose} AND {can_be_taken} {_IN_ORDER} LIMIT 1)"

    # Each step jumps through the index to the next tenant, so the length of a tenant's queue costs nothing.
    tenant_before = "(SELECT tenant FROM runs WHERE id = firsts.id)"
    found = db.all(
        f"""WITH RECURSIVE firsts (id) AS (
            SELECT {first("r.tenant IS NOT NULL")}
            UNION ALL SELECT {first(f"r.tenant > {tenant_before}")} FROM firsts WHERE id IS NOT NULL)
        SELECT (SELECT tenant FROM runs WHERE id = heads.id)
        FROM (SELECT id FROM firsts UNION ALL SELECT {first("r.tenant IS NULL")}) AS heads
        WHERE id IS NOT NULL ORDER BY (SELECT due_at FROM runs WHERE id = heads.id), id""",
        **params,
    )
    return [tenant for (tenant,) in found]


def _can_be_taken(agents: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """Return the condition that a worker can take the run `r`. A thread's runs go in the order of their creation."""
    of_agents, names = among_agents(agents)
    # The first line of the inner condition matches the index `runs_unfinished_in_thread`, so finished runs are never
    # read. It avoids NOT EXISTS, which PostgreSQL may turn into a join that reads the whole queue for a single run.
    condition = f"""r.due_at <= :now AND r.agent IN {of_agents} AND r.kind IN {_ROOTS}
        AND (r.thread_key IS NULL OR (
        SELECT e.id FROM runs e
        WHERE e.thread_key IS NOT NULL AND (e.status = 'running' OR e.due_at IS NOT NULL)
            AND e.thread_key = r.thread_key AND e.id < r.id AND e.agent IN {of_agents} AND e.kind IN {_ROOTS}
            AND (e.status IN ('running', 'failed') OR e.due_at <= :now)
        ORDER BY e.id DESC LIMIT 1) IS NULL)"""
    return condition, {"now": clock.stamp(), **names}


def crashes_of(db: Db, run_ids: Sequence[str]) -> dict[str, int]:
    found: dict[str, int] = {}
    for listed, ids in (among("run", part) for part in in_parts(run_ids)):
        found.update(db.all(f"SELECT run_id, crashes FROM runs WHERE run_id IN {listed}", **ids))
    return found


def stranded(db: Db, agents: Sequence[str]) -> list[Due]:
    """Return the runs that some version of their agent could not continue. Another version may be able to."""
    of_agents, names = among_agents(agents)
    sql = f"""SELECT {_DUE} FROM runs
        WHERE stranded = 1 AND kind IN {_ROOTS} AND agent IN {of_agents} ORDER BY id"""
    return list(map(Due._make, db.all(sql, **names)))


def orphans(db: Db, agents: Sequence[str]) -> Orphans | None:
    """Return what dead processes have left behind, or None. This is a read, so that an idle worker writes nothing."""
    db.follow_indexes()
    ahead = db.all("SELECT run_id FROM runs WHERE due_at_once = 1 AND due_at > :now LIMIT 500", now=clock.stamp())
    found = Orphans(_crashed(db, agents)[:500], _vanished(db), [run_id for (run_id,) in ahead])
    return found if any(found) else None


def _vanished(db: Db) -> list[str]:
    found = db.rows(
        codec.lenient(EFFECTS),
        """FROM questions q JOIN work w ON w.key = q.work
        WHERE q.decision IS NULL AND q.reason = 'unknown-outcome' AND w.state IN ('executing', 'overdue')""",
    )
    fates = {owner: db.backend.fate(db, owner) for owner in {row.owner for row in found} if owner}
    return [row.key for row in found if row.owner and policy.has_vanished(row.effect, fates[row.owner], clock.now())]


def _crashed(db: Db, agents: Sequence[str]) -> list[str]:
    of_agents, names = among_agents(agents)
    # The first two conditions match the index `runs_taken`, so queued runs are never read.
    where = f"status = 'running' AND due_at IS NULL AND kind IN {_ROOTS} AND agent IN {of_agents}"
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
    return among("agent", agents)
