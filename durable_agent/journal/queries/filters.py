"""The conditions that the lists of runs, calls and questions share, and the names that a filter can take."""

from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import islice
from typing import Any, TypeVar, get_args

from durable_agent import clock
from durable_agent.checks import require
from durable_agent.journal.queries import lookups
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.queries.search import without_case
from durable_agent.journal.schema import labels
from durable_agent.journal.storage.db import Db, among
from durable_agent.records import Names

T = TypeVar("T")
Condition = tuple[str, dict[str, Any]]
"""A SQL condition, in which `r` is the run, and its parameters."""

_RUNS_FOR_NAMES = 10_000
"""How many runs `names` reads. Web pages ask for the names at every visit, so it does not read them all."""
_EARLIEST, _LATEST = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)


def all_of(conditions: Iterable[Condition]) -> Condition:
    parts = list(conditions)
    where = " AND ".join(f"({sql})" for sql, _ in parts) or "1 = 1"
    return where, {name: value for _, params in parts for name, value in params.items()}


def one_of(column: str, values: Iterable[object]) -> Condition:
    listed, params = among(column.replace(".", "_"), values)
    return f"{column} IN {listed}" if params else "1 = 0", params


def first(items: Iterable[T], limit: int | None) -> Iterator[T]:
    return islice(items, limit and min(limit, 2**62))


def check_choice(name: str, value: object, choices: Any) -> None:
    require(value in (None, *get_args(choices)), name, "one of " + ", ".join(get_args(choices)), value)


def between(time: str, since: datetime | None, until: datetime | None) -> Iterator[Condition]:
    """Yield the conditions that keep the SQL expression `time` at or after `since`, and before `until`."""
    for name, sign, moment in (("since", ">=", since), ("until", "<", until)):
        if moment is not None:
            is_moment = isinstance(moment, datetime) and moment.utcoffset() is not None
            require(is_moment, name, "a datetime with a time zone, such as datetime.now(UTC)", moment)
            yield f"{time} {sign} :{name}", {name: clock.stamp(min(max(moment, _EARLIEST), _LATEST).astimezone(UTC))}


def of_runs(db: Db, tenant: Tenant, agent: str | None, thread_id: str | None) -> Iterator[Condition]:
    """Yield the conditions on a run's tenant, agent and thread."""
    yield lookups.of_tenant(tenant), lookups.bind_tenant(tenant)
    if agent is not None:
        yield one_of("r.agent", _meant(db, agent, ("r.agent = :agent", {"agent": agent}), _agents, tenant))
    if thread_id is not None:
        yield "r.thread_id = :thread_id", {"thread_id": thread_id}
        if tenant is not ...:  # The index of threads is by their key, which includes the tenant.
            yield "r.thread_key = :thread_key", {"thread_key": lookups.thread_key(tenant, thread_id)}


def tools_meant(db: Db, typed: str, tenant: Tenant) -> list[str]:
    """Return the names of the tools that a typed name stands for. See `_meant`."""
    return _meant(db, typed, has_called([typed]), _tools, tenant) or [typed]  # A pruned run may have called it.


def has_called(tools: list[str]) -> Condition:
    marks = {f"mark_{n}": labels.tool_mark(tool) for n, tool in enumerate(tools)}
    # SQLite's LIKE would ignore case, and the two databases share no other test for a substring.
    return " OR ".join(f"replace(r.tools, :{mark}, '') <> r.tools" for mark in marks), marks


def may_have_called(tools: list[str]) -> Condition:
    """Return `has_called`, widened to pruned runs. Those have lost their list of tools, but may have kept a call."""
    sql, marks = has_called(tools)
    return f"{sql} OR r.removed IS NOT NULL", marks


def position_of(db: Db, run_id: str, tenant: Tenant, remedy: str) -> int:
    """Return the run's row id, which orders runs by creation. If there is no such run, the error ends with `remedy`."""
    sql = f"SELECT id FROM runs WHERE run_id = :run_id AND {lookups.of_tenant(tenant)}"
    if not (found := db.one(sql, run_id=run_id, **lookups.bind_tenant(tenant))):
        raise lookups.no_such_run(run_id, remedy)
    return int(found[0])


def newest_runs(count: int, tenant: Tenant, column: str) -> str:
    """Return SQL that selects `column` from the newest `count` runs."""
    own = lookups.of_tenant(tenant)
    return f"SELECT {column} FROM runs WHERE removed IS NULL AND {own} ORDER BY id DESC {lookups.at_most(count)}"


def names(db: Db, tenant: Tenant) -> Names:
    newest = newest_runs(_RUNS_FOR_NAMES, tenant, "agent, tools")
    found = db.all(f"SELECT DISTINCT agent, tools FROM ({newest}) newest", **lookups.bind_tenant(tenant))
    tools = {tool for _, marks in found for tool in labels.tools_in(marks)}
    return Names(sorted({agent for agent, _ in found if agent}), sorted(tools))


def _agents(db: Db, tenant: Tenant) -> set[str]:
    return {agent for (agent,) in _distinct(db, "agent", tenant) if agent}


def _tools(db: Db, tenant: Tenant) -> set[str]:
    return {tool for (marks,) in _distinct(db, "tools", tenant) for tool in labels.tools_in(marks)}


def _distinct(db: Db, column: str, tenant: Tenant) -> list[Any]:
    sql = f"SELECT DISTINCT {column} FROM runs WHERE {lookups.of_tenant(tenant)}"
    return db.all(sql, **lookups.bind_tenant(tenant))


def _meant(db: Db, typed: str, has_it: Condition, known: Callable[[Db, Tenant], set[str]], tenant: Tenant) -> list[str]:
    """Return the typed name if a run has exactly that one, and otherwise the known names that differ only in case.

    A model that calls "Refund" has not called `refund`, so a filter for the one must not list the other.
    """
    where, params = all_of([has_it, (lookups.of_tenant(tenant), lookups.bind_tenant(tenant))])
    if db.one(f"SELECT 1 FROM runs r WHERE {where} LIMIT 1", **params):
        return [typed]
    return [name for name in known(db, tenant) if without_case(name) == without_case(typed.strip())]
