"""Finding runs: by filter, by search, or by a mistyped id."""

import difflib
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple, get_args

from durable_agent import clock
from durable_agent.checks import require
from durable_agent.journal.queries import lookups
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.schema import labels
from durable_agent.journal.storage.db import Db, among
from durable_agent.records import Kind, RunInfo, Status

_SEARCH_CHARS = 1000
_CANDIDATES = 40
_EARLIEST, _LATEST = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)

_Condition = tuple[str, dict[str, Any]]


class Filter(NamedTuple):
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
    conditions = list(_conditions(db, wanted, tenant))
    live = None
    if wanted.status in ("queued", "running", "crashed"):
        owners = db.all("SELECT DISTINCT owner FROM runs WHERE status = 'running'")
        live = lookups.alive(db, {owner for (owner,) in owners})
        conditions.append(_held_as(wanted.status, live))
    where = " AND ".join(sql for sql, _ in conditions)
    found = db.rows(
        lookups.LISTED_RUNS,
        f"FROM runs r WHERE {where} ORDER BY id DESC {lookups.at_most(limit)}",
        **{name: value for _, params in conditions for name, value in params.items()},
    )
    return lookups.infos(db, found, live)


def similar_ids(db: Db, run_id: str, tenant: Tenant) -> list[str]:
    """Comparing every id would take seconds, so the database names the few that are worth it."""
    typed = run_id.strip().lower()
    own, params = lookups.of_tenant(tenant), lookups.bind_tenant(tenant)
    # One slip leaves the start or the end intact: the longer the shared end, the likelier.
    ends = {f"end_{n}": _containing(typed[len(typed) * n // 4 :]) for n in range(4)}
    has = [f"lower(run_id) LIKE :{name} ESCAPE '!'" for name in ends]
    rank = " ".join(f"WHEN {test} THEN {n}" for n, test in enumerate(has))
    # Bounded, or the walk would cross the whole journal for a small tenant, whose newest runs are tried anyway.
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
    """A part of an id, such as the start of a UUID, counts however long the whole is."""
    ratio = difflib.SequenceMatcher(None, typed, known).ratio()
    return max(ratio, 0.9 + ratio / 10) if len(typed) >= 4 and typed in known else ratio


def _conditions(db: Db, wanted: Filter, tenant: Tenant) -> Iterator[_Condition]:
    status, search = wanted.status, wanted.search
    require(status in (None, *get_args(Status)), "status", "one of " + ", ".join(get_args(Status)), status)
    yield f"removed IS NULL AND {lookups.of_tenant(tenant)}", lookups.bind_tenant(tenant)
    stored = "running" if status in ("queued", "crashed") else status
    require(wanted.kind in (None, *get_args(Kind)), "kind", "one of " + ", ".join(get_args(Kind)), wanted.kind)
    equal = {"status": stored, "kind": wanted.kind, "agent": wanted.agent, "thread_id": wanted.thread_id}
    for column, value in equal.items():
        if value is not None:
            yield f"{column} = :{column}", {column: value}
    for name, sign, moment in (("since", ">=", wanted.since), ("until", "<", wanted.until)):
        if moment is not None:
            is_moment = isinstance(moment, datetime) and moment.utcoffset() is not None
            require(is_moment, name, "a datetime with a time zone, such as datetime.now(UTC)", moment)
            yield (
                f"created_at {sign} :{name}",
                {name: clock.stamp(min(max(moment, _EARLIEST), _LATEST).astimezone(UTC))},
            )
    if wanted.due:
        yield "id IN (SELECT id FROM runs WHERE due_at <= :now)", {"now": clock.stamp()}
    if wanted.tool is not None:
        # SQLite's LIKE would ignore case, and the two databases share no other test for a part.
        yield "replace(tools, :tool, '') <> tools", {"tool": labels.tool_mark(wanted.tool)}
    if search is not None:
        is_text = isinstance(search, str) and len(search) <= _SEARCH_CHARS
        require(is_text, "search", f"a string of at most {_SEARCH_CHARS:,} characters", search)
        yield "search LIKE :search ESCAPE '!'", {"search": _containing(labels.fold(search))}
    if wanted.before is not None:
        sql = f"SELECT id FROM runs WHERE run_id = :run_id AND {lookups.of_tenant(tenant)}"
        last = db.one(sql, run_id=wanted.before, **lookups.bind_tenant(tenant))
        if not last:
            raise lookups.no_such_run(wanted.before, "For the next page, give the id of the last run on this one.")
        yield "id < :before", {"before": last[0]}


def _held_as(status: Status, live: set[str]) -> _Condition:
    """Only the locks can tell these three apart."""
    listed, owners = among("owner", live)
    held = f"coalesce(owner, '') IN {listed}" if owners else "1 = 0"
    unheld = f"NOT ({held}) AND due_at IS {'NOT NULL' if status == 'queued' else 'NULL'}"
    return held if status == "running" else unheld, owners


def _containing(text: str) -> str:
    return "%" + re.sub("[!%_]", r"!\g<0>", text) + "%"
