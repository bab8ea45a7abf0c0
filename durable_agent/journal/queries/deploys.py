"""What a journal holds that new code must be compatible with: unfinished runs, and keys that outlive their runs."""

from collections.abc import Iterator
from typing import NamedTuple

from durable_agent.entries import CallEntry
from durable_agent.journal.queries.lookups import LISTED_RUNS, Tenant, bind_tenant, of_tenant
from durable_agent.journal.schema import codec, labels
from durable_agent.journal.schema.rows import CALLS, EFFECTS, RUNS, EffectRow, Run
from durable_agent.journal.storage.db import Db
from durable_agent.records import Kind

_PAGE = 2000
_THREAD = "coalesce(r.thread_id, (SELECT thread_id FROM runs WHERE run_id = r.lineage))"
"""SQL for the thread in which a run's effects count. For a fork, that is its original's thread."""
# As an expression, the first value is the key as it is stored and ordered, also in an encrypted journal.
_KEYS = codec.joined(
    EFFECTS.only("key", "scope", "traits"),
    CALLS.only("run_id", "seq", "tool", "args", "step", "erased", "started_at"),
    codec.values("w.key || ''", "r.agent", "r.tenant", _THREAD, "top.agent", "top.kind", "top.had_deps"),
)


class Starter(NamedTuple):
    """The agent, workflow or program for which a root run was started."""

    name: str | None
    kind: Kind


class StoredKey(NamedTuple):
    """An effect that blocks its duplicates in a thread or across runs, with a few fields of the call that made it."""

    effect: EffectRow
    call: CallEntry
    agent: str | None
    """The agent of the call's own run, which may be a sub-agent."""
    tenant: str | None
    thread_id: str | None
    starter: Starter
    had_deps: bool


def has_runs(db: Db, tenant: Tenant) -> bool:
    """Return whether there is any run. Pruned and erased runs count, since their keys still block duplicates."""
    return bool(db.one(f"SELECT 1 FROM runs WHERE {of_tenant(tenant)} LIMIT 1", **bind_tenant(tenant)))


def tools_called(db: Db) -> dict[Starter, dict[str, str]]:
    """Return the tools that each agent and workflow has called in any tenant, each with the newest run that did."""
    found: dict[Starter, dict[str, str]] = {}
    rest = """FROM runs r WHERE r.id IN (
        SELECT max(id) FROM runs WHERE kind IN ('agent', 'workflow') GROUP BY agent, kind, tools) ORDER BY r.id"""
    for run in db.rows(RUNS.only("run_id", "agent", "kind", "tools"), rest):
        called = found.setdefault(Starter(run.agent, run.kind), {})
        called.update(dict.fromkeys(labels.tools_in(run.tools), run.run_id))
    return found


def unfinished(db: Db, tenant: Tenant) -> Iterator[Run]:
    """Yield the unfinished root runs of agents and workflows."""
    rest = f"""FROM runs r WHERE status = :status AND id > :after AND kind IN ('agent', 'workflow')
        AND {of_tenant(tenant)} ORDER BY id LIMIT {_PAGE}"""
    source = codec.joined(LISTED_RUNS, codec.values("r.id"))
    for status in ("paused", "running", "failed"):
        after = 0
        while page := db.rows(source, rest, status=status, after=after, **bind_tenant(tenant)):
            yield from (run for run, _ in page)
            (after,) = page[-1][1]


def stored_keys(db: Db, tenant: Tenant) -> Iterator[StoredKey]:
    """Yield the keys that outlive their runs, even pruned and erased ones. Refused, released and undone ones do not."""
    # CROSS JOIN keeps SQLite to this order, in which a page starts where the one before it ended.
    rest = f"""FROM work w CROSS JOIN entries e CROSS JOIN runs r CROSS JOIN runs top
        WHERE w.key > :after AND w.scope <> 'run' AND (w.state <> 'free' OR w.done_run_id IS NOT NULL)
            AND e.run_id = coalesce(w.done_run_id, w.run_id) AND e.seq = coalesce(w.done_seq, w.seq)
            AND r.run_id = e.run_id AND top.run_id = coalesce(r.root_run_id, r.run_id)
            {"" if tenant is ... else f"AND r.{of_tenant(tenant)}"}
        ORDER BY w.key LIMIT {_PAGE}"""
    after = ""
    db.follow_indexes()
    while page := db.rows(_KEYS, rest, after=after, **bind_tenant(tenant)):
        for effect, call, (_, agent, whose, thread_id, name, kind, had_deps) in page:
            yield StoredKey(effect, call, agent, whose, thread_id, Starter(name, kind), bool(had_deps))
        after = page[-1][2][0]
