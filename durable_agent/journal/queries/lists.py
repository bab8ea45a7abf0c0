"""Finding runs: by filter, by search, or by a mistyped id."""

import difflib
import functools
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from durable_agent import clock
from durable_agent.journal.queries import filters, lookups
from durable_agent.journal.queries.filters import Condition
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.queries.search import Search
from durable_agent.journal.schema import codec, labels
from durable_agent.journal.schema.rows import RUNS
from durable_agent.journal.storage.db import Db, among, in_parts
from durable_agent.records import Kind, RunInfo, Status

_CANDIDATES = 40
_SEARCHED = codec.lenient(codec.joined(codec.values("r.id"), RUNS.only("agent", "search")))
_SEARCHED_AT_ONCE = 500


class Filter(NamedTuple):
    """The filters of `Journal.runs`."""

    status: Status | None
    agent: str | None
    thread_id: str | None
    tool: str | None
    since: datetime | None
    until: datetime | None
    search: str | None
    before: str | None
    kind: Kind | None
    due: bool


def runs(db: Db, wanted: Filter, tenant: Tenant, limit: int | None) -> list[RunInfo]:
    condition, live = _where(db, wanted, tenant)
    parts = [condition]
    if (ids := _found_by_decrypting(db, wanted, condition)) is not None:
        parts = [filters.one_of("id", part) for part in in_parts(list(filters.first(ids, limit)))]
    rest = f"ORDER BY id DESC {lookups.at_most(limit)}"
    found = [
        run
        for where, params in parts
        for run in db.rows(codec.lenient(lookups.LISTED_RUNS), f"FROM runs r WHERE {where} {rest}", **params)
    ]
    return lookups.infos(db, found, live)


def count(db: Db, wanted: Filter, tenant: Tenant, at_most: int | None) -> int:
    (where, params), _ = _where(db, wanted, tenant)
    if (ids := _found_by_decrypting(db, wanted, (where, params))) is not None:
        return sum(1 for _ in filters.first(ids, at_most))
    sql = f"SELECT count(*) FROM (SELECT 1 FROM runs r WHERE {where} {lookups.at_most(at_most)}) found"
    return int(db.one(sql, **params)[0])


def similar_ids(db: Db, run_id: str, tenant: Tenant) -> list[str]:
    """Return the ids that `run_id` may be a typo of. Comparing all would take seconds, so SQL picks the candidates."""
    typed = run_id.strip().lower()
    own, params = lookups.of_tenant(tenant), lookups.bind_tenant(tenant)
    # One typo leaves the start or the end intact. The longer the shared end is, the likelier the match.
    ends = {f"end_{n}": _containing(typed[len(typed) * n // 4 :]) for n in range(4)}
    has = [f"lower(run_id) LIKE :{name} ESCAPE '!'" for name in ends]
    rank = " ".join(f"WHEN {test} THEN {n}" for n, test in enumerate(has))
    # Without a limit, this would walk the whole journal for a small tenant, whose newest runs are tried anyway.
    near = "(SELECT run_id, tenant FROM runs WHERE run_id {} :run_id ORDER BY run_id {} LIMIT 2000) near"
    candidates = {
        found
        for source in (
            f"{near.format('>', 'ASC')} WHERE {own} ORDER BY run_id",
            f"{near.format('<', 'DESC')} WHERE {own} ORDER BY run_id DESC",
            f"runs WHERE {own} AND {has[-1]} ORDER BY CASE {rank} END, id DESC",
            f"runs WHERE {own} ORDER BY id DESC",
        )
        for (found,) in db.all(f"SELECT run_id FROM {source} LIMIT {_CANDIDATES}", run_id=run_id, **ends, **params)
    }
    scores = {found: _likeness(typed, found.lower()) for found in sorted(candidates - {run_id})}
    return sorted((found for found in scores if scores[found] >= 0.7), key=lambda found: -scores[found])[:3]


def _likeness(typed: str, known: str) -> float:
    """Score two ids from 0 to 1. A part of an id, such as the start of a UUID, scores high however long the id is."""
    ratio = difflib.SequenceMatcher(None, typed, known).ratio()
    return max(ratio, 0.9 + ratio / 10) if len(typed) >= 4 and typed in known else ratio


def _found_by_decrypting(db: Db, wanted: Filter, condition: Condition) -> Iterator[int] | None:
    """Search an encrypted journal in Python, and return the row ids of the matching runs, newest first.

    Returns None if there is no search or the journal is plain, since the SQL condition is then enough.
    """
    if not (db.backend.vault.is_encrypted and (search := Search.of(wanted.search))):
        return None
    text, is_agent = labels.fold(str(wanted.search)), functools.cache(search.is_in)
    return (number for (number,), run in _pages(db, condition) if text in (run.search or "") or is_agent(run.agent))


def _pages(db: Db, condition: Condition) -> Iterator[Any]:
    (where, params), below = condition, 2**63 - 1
    rest = f"FROM runs r WHERE {where} AND id < :below ORDER BY id DESC LIMIT {_SEARCHED_AT_ONCE}"
    while page := db.rows(_SEARCHED, rest, below=below, **params):
        yield from page
        (below,), _ = page[-1]


def _where(db: Db, wanted: Filter, tenant: Tenant) -> tuple[Condition, set[str] | None]:
    """Return the filter as a condition, and the set of live owners if building the condition had to find them."""
    conditions = list(_conditions(db, wanted, tenant))
    live = None
    if wanted.status in ("queued", "running", "crashed"):
        owners = db.all("SELECT DISTINCT owner FROM runs WHERE status = 'running'")
        live = lookups.alive(db, {owner for (owner,) in owners})
        conditions.append(_held_as(wanted.status, live))
    return filters.all_of(conditions), live


def _conditions(db: Db, wanted: Filter, tenant: Tenant) -> Iterator[Condition]:
    filters.check_choice("status", wanted.status, Status)
    filters.check_choice("kind", wanted.kind, Kind)
    yield "removed IS NULL", {}
    yield from filters.of_runs(db, tenant, wanted.agent, wanted.thread_id)
    stored = "running" if wanted.status in ("queued", "crashed") else wanted.status
    for column, value in {"status": stored, "kind": wanted.kind}.items():
        if value is not None:
            yield f"{column} = :{column}", {column: value}
    yield from filters.between("created_at", wanted.since, wanted.until)
    if wanted.due:
        yield "id IN (SELECT id FROM runs WHERE due_at <= :now)", {"now": clock.stamp()}
    if wanted.tool is not None:
        yield filters.has_called(filters.tools_meant(db, wanted.tool, tenant))
    if (search := Search.of(wanted.search)) and not db.backend.vault.is_encrypted:
        is_agent, agents = filters.one_of(
            "agent", (name for name in filters.names(db, tenant).agents if search.is_in(name))
        )
        pattern = _containing(labels.fold(str(wanted.search)))
        yield f"search LIKE :search ESCAPE '!' OR {is_agent}", {"search": pattern, **agents}
    if wanted.before is not None:
        remedy = "For the next page, give the id of the last run on this one."
        yield "id < :before", {"before": filters.position_of(db, wanted.before, tenant, remedy)}


def _held_as(status: Status, live: set[str]) -> Condition:
    """Return the condition for "running", "queued" or "crashed". All are stored as "running", so liveness decides."""
    listed, owners = among("owner", live)
    held = f"coalesce(owner, '') IN {listed}" if owners else "1 = 0"
    unheld = f"NOT ({held}) AND due_at IS {'NOT NULL' if status == 'queued' else 'NULL'}"
    return held if status == "running" else unheld, owners


def _containing(text: str) -> str:
    return "%" + re.sub("[!%_]", r"!\g<0>", text) + "%"
