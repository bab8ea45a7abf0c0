"""Finding calls across runs.

A search may have to read every call in the journal. It does so in many short reads, a few runs at a time, so that it
keeps no other reader waiting and no snapshot open.
"""

from collections.abc import Iterator
from datetime import datetime
from typing import Literal, NamedTuple

from durable_agent.journal.queries import details, filters, lookups
from durable_agent.journal.queries.filters import Condition, all_of, one_of
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.queries.search import SEARCHED, Search
from durable_agent.journal.schema import formats
from durable_agent.journal.schema.rows import CALLS
from durable_agent.journal.storage.db import Db, in_parts
from durable_agent.journal.storage.store import Store
from durable_agent.records import CallRef, Category, TimelineEntry

IS_REJECTED = "e.category IN ('malformed', 'unknown-tool') AND e.attempts = 0"
"""SQL for a call that never reached a tool. It counts as one failed attempt, made by the model."""
_HAS_FAILED_ATTEMPT = f"""{IS_REJECTED} OR e.attempts > 0 AND EXISTS (
    SELECT 1 FROM attempts a WHERE a.run_id = e.run_id AND a.seq = e.seq AND a.ending <> 'returned')"""
# A call that never started is as old as the reply that asked for it.
_TIME = """coalesce(e.started_at,
    (SELECT started_at FROM entries earlier WHERE earlier.run_id = e.run_id AND earlier.seq < e.seq
        AND earlier.started_at IS NOT NULL ORDER BY earlier.seq DESC LIMIT 1))"""
_USUAL = (None, "ok", "open")
_PLACES = CALLS.only("run_id", "seq")
_RUNS_AT_ONCE = 500
_SEQS_AT_ONCE = 5000


class Filter(NamedTuple):
    """The filters of `Journal.calls`."""

    search: str | None
    tool: str | None
    category: Category | Literal["open"] | None
    since: datetime | None
    until: datetime | None
    agent: str | None
    thread_id: str | None
    run_id: str | None
    runs: int | None
    has_failed_attempt: bool
    duplicate: bool | None
    before: CallRef | None


class _Candidate(NamedTuple):
    """A run that may have a call that is wanted."""

    position: int
    run_id: str
    last_seq: int
    forked_at: int
    """The calls up to this position are copies. They are listed under the run that made them."""


def calls(store: Store, wanted: Filter, tenant: Tenant, limit: int | None) -> list[TimelineEntry]:
    found = list(filters.first(_matching(store, wanted, tenant), limit))
    return [call for part in in_parts(found) for call in store.read(details.calls, part)]


def count(store: Store, wanted: Filter, tenant: Tenant, at_most: int | None) -> int:
    return sum(1 for _ in filters.first(_matching(store, wanted, tenant), at_most))


def _matching(store: Store, wanted: Filter, tenant: Tenant) -> Iterator[CallRef]:
    search = Search.of(wanted.search)
    of_runs, of_calls = store.read(_conditions, wanted, tenant)
    for runs in _batches(store, of_runs):
        positions = {run.run_id: run.position for run in runs}
        where, params = all_of([one_of("e.run_id", positions), of_calls])
        found = store.read(Db.each_row, SEARCHED if search else _PLACES, f"FROM entries e WHERE {where}", **params)
        copied = {run.run_id: run.forked_at for run in runs}
        refs = [call.ref for call in found if call.seq > copied[call.run_id] and (not search or search.finds(call))]
        yield from sorted(refs, key=lambda ref: (-positions[ref.run_id], -ref.seq))


def _batches(store: Store, of_runs: Condition) -> Iterator[list[_Candidate]]:
    """Yield the matching runs, newest first, in batches with about equal numbers of entries."""
    below = 2**63 - 1
    while runs := store.read(_candidates, of_runs, below):
        batch, size = [], 0
        for run in runs:
            batch.append(run)
            size += run.last_seq
            if size >= _SEQS_AT_ONCE or run is runs[-1]:
                yield batch
                batch, size = [], 0
        if len(runs) < _RUNS_AT_ONCE:
            return
        below = runs[-1].position


def _candidates(db: Db, of_runs: Condition, below: int) -> list[_Candidate]:
    where, params = of_runs
    sql = f"""SELECT id, run_id, last_seq, coalesce(forked_at, 0) FROM runs r WHERE {where} AND id < :below
        ORDER BY id DESC LIMIT {_RUNS_AT_ONCE}"""
    return [_Candidate(*row) for row in db.all(sql, below=below, **params)]


def _conditions(db: Db, wanted: Filter, tenant: Tenant) -> tuple[Condition, Condition]:
    """Return the filter as two conditions: one on a run `r`, and one on a call `e`."""
    filters.check_choice("category", wanted.category, Literal[Category, "open"])
    of_runs = [*filters.of_runs(db, tenant, wanted.agent, wanted.thread_id), ("coalesce(removed, '') <> 'erased'", {})]
    of_calls = [("e.kind = 'tool'", {}), *filters.between(_TIME, wanted.since, wanted.until)]
    of_runs += [*filters.between("updated_at", wanted.since, None), *filters.between("created_at", None, wanted.until)]
    if wanted.run_id is not None:
        lookups.run_row(db, wanted.run_id, tenant)
        of_runs.append(one_of("r.run_id", [wanted.run_id]))
    if wanted.runs is not None:
        oldest = f"SELECT min(id) FROM ({filters.newest_runs(wanted.runs, tenant, 'id')}) newest"
        [position] = db.one(oldest, **lookups.bind_tenant(tenant))
        of_runs.append(("removed IS NULL AND id >= :oldest", {"oldest": position or 0}))
    if wanted.tool is not None:
        tools = filters.tools_meant(db, wanted.tool, tenant)
        of_runs.append(filters.may_have_called(tools))
        of_calls.append(one_of("e.tool", tools))
    if wanted.category == "open":
        of_runs.append(("status <> 'completed'", {}))
        of_calls.append(("e.category IS NULL", {}))
    elif wanted.category is not None:
        of_calls.append(one_of("e.category", [wanted.category]))
    if wanted.has_failed_attempt:
        of_calls.append((_HAS_FAILED_ATTEMPT, {}))
    if wanted.duplicate is not None:
        of_calls.append((f"e.original_run_id IS {'NOT NULL' if wanted.duplicate else 'NULL'}", {}))
    if wanted.has_failed_attempt or wanted.duplicate or wanted.category not in _USUAL:
        of_runs.append(_has_unusual(wanted))
    if last := wanted.before:
        remedy = "For the next page, give the run_id and seq of the last call on this one."
        of_runs.append(("id <= :last", {"last": filters.position_of(db, last.run_id, tenant, remedy)}))
        of_calls.append(("e.run_id <> :run_id OR e.seq < :seq", last._asdict()))
    return all_of(of_runs), all_of(of_calls)


def _has_unusual(wanted: Filter) -> Condition:
    """Return a condition that skips the runs with no call of the rare kind that is wanted.

    A small index covers failures and duplicates. It finds failed attempts by the notes that they leave.
    """
    if wanted.category not in _USUAL:
        test = "e.category = :category"
    else:
        test = "e.original_run_id IS NOT NULL" if wanted.duplicate else f"e.kind = 'attempt-failed' OR {IS_REJECTED}"
    sql = f"EXISTS (SELECT 1 FROM entries e WHERE e.run_id = r.run_id AND ({formats.IS_UNUSUAL}) AND ({test}))"
    return sql, {"category": wanted.category}
