"""The journal in figures: what state its runs are in, and how its tools fare."""

import math
from collections import Counter, defaultdict
from datetime import datetime
from typing import Any, get_args

from durable_agent import transcript
from durable_agent.entries import CallEntry
from durable_agent.journal.queries import filters, lookups
from durable_agent.journal.queries.calls import IS_REJECTED
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.schema import codec
from durable_agent.journal.schema.damage import damage_in
from durable_agent.journal.schema.rows import CALLS, EFFECTS, EffectRow
from durable_agent.journal.storage.db import Db
from durable_agent.records import Fate, InFlight, Overview, Stats, Status, ToolStats

# The `in_flight` view visits every paused and cancelled run. This finds their attempts faster, through their questions.
_EFFECTS = """
    FROM (
        SELECT work FROM questions q WHERE decision IS NULL AND reason = 'unknown-outcome'
            AND (SELECT state FROM work w WHERE w.key = q.work) IN ('executing', 'overdue')
        UNION SELECT e.work FROM runs r CROSS JOIN entries e WHERE r.status IN ('running', 'failed')
            AND e.run_id = r.run_id AND e.seq > r.reply_seq AND e.category IS NULL
    ) met CROSS JOIN work w CROSS JOIN entries e CROSS JOIN runs r
    WHERE w.key = met.work AND e.run_id = w.run_id AND e.seq = w.seq AND r.run_id = w.run_id
        AND (w.state IN ('executing', 'overdue') OR w.state = 'doubt' AND NOT EXISTS (
            SELECT 1 FROM questions q WHERE q.run_id = w.run_id AND q.seq = w.seq AND q.decision IS NULL))"""

_WITHOUT_KEY = codec.joined(
    CALLS.only("run_id", "seq", "tool", "started_at", args="{}"), EFFECTS.only("state", "owner")
)


def overview(db: Db, tenant: Tenant) -> Overview:
    own, params = lookups.of_tenant(tenant), lookups.bind_tenant(tenant)
    counts: dict[Status, int] = dict.fromkeys(get_args(Status), 0)
    counts.update(
        db.all(f"SELECT status, count(*) FROM runs WHERE removed IS NULL AND {own} GROUP BY status", **params)
    )
    # Sub-agents are subtracted afterwards, so that the count above can be read from an index alone.
    sql = f"""SELECT status, count(*) FROM runs WHERE parent_run_id IS NOT NULL AND removed IS NULL AND {own}
        GROUP BY status || '', status"""  # Grouped by status alone, SQLite would walk every run.
    for status, count in db.all(sql, **params):
        counts[status] -= count
    sql = f"""SELECT owner, due_at IS NOT NULL, count(*) FROM runs
        WHERE status = 'running' AND parent_run_id IS NULL AND {own} GROUP BY 1, 2"""
    running = db.all(sql, **params)
    source = _WITHOUT_KEY if db.backend.vault.lacks_key else codec.lenient(codec.joined(CALLS, EFFECTS))
    effects = db.rows(source, f"{_EFFECTS} AND {own} ORDER BY e.started_at, e.run_id, e.seq", **params)
    live = lookups.alive(db, {row[0] for row in running})
    # A process that has lost its session holds no run any more, but it may still finish its effect.
    executors = {row.owner for _, row in effects if row.owner and row.state != "doubt"}
    fates = {owner: db.backend.fate(db, owner) for owner in executors}
    for owner, is_due, count in running:
        if owner not in live:
            counts["running"] -= count
            counts["queued" if is_due else "crashed"] += count
    of_own_runs = "" if tenant is ... else f"AND EXISTS (SELECT 1 FROM runs r WHERE r.run_id = q.run_id AND {own})"
    (questions,) = db.one(f"SELECT count(*) FROM questions q WHERE decision IS NULL {of_own_runs}", **params)
    return Overview(counts, questions, [_in_flight(call, row, fates) for call, row in effects])


def tool_stats(db: Db, runs: int, tenant: Tenant) -> Stats:
    newest = filters.newest_runs(runs, tenant, "run_id")
    (covered,) = db.one(f"SELECT count(*) FROM ({newest}) newest", **lookups.bind_tenant(tenant))
    own = f"""FROM runs r JOIN entries e ON e.run_id = r.run_id AND e.seq > coalesce(r.forked_at, 0)
        WHERE r.run_id IN ({newest})"""
    params = lookups.bind_tenant(tenant)
    calls = defaultdict(list)
    failures = Counter[str]()
    sql = f"SELECT tool, {IS_REJECTED}, category, duration_ms, original_run_id {own} AND e.kind = 'tool'"
    for tool, is_rejected, *call in db.all(sql, **params):
        calls[tool].append(call)
        failures[tool] += bool(is_rejected)
    sql = f"""SELECT e.tool, count(*) FROM attempts a JOIN entries e ON e.run_id = a.run_id AND e.seq = a.seq
        WHERE a.run_id IN ({newest}) AND a.ending <> 'returned' GROUP BY e.tool"""
    failures.update(dict(db.all(sql, **params)))
    tools = [_tool_stats(tool, made, failures[tool]) for tool, made in calls.items()]
    return Stats(covered, sorted(tools, key=lambda stats: (-stats.calls, stats.tool)))


def _tool_stats(tool: str, calls: list[Any], failures: int) -> ToolStats:
    categories = Counter(category for category, _, _ in calls if category)
    duplicates = sum(1 for _, _, original in calls if original)
    times = sorted(ms for _, ms, _ in calls if ms is not None)
    median, p95 = (times[math.ceil(len(times) * percent / 100) - 1] if times else None for percent in (50, 95))
    return ToolStats(tool, len(calls), dict(categories.most_common()), failures, duplicates, median, p95)


def _in_flight(call: CallEntry, row: EffectRow, fates: dict[str, Fate]) -> InFlight:
    args = {} if damage_in(call) else transcript.shown(call.args, call.secrets)[0]
    at = datetime.fromisoformat(str(call.started_at))
    assert row.state in ("executing", "overdue", "doubt")
    fate = fates[row.owner] if row.owner and row.state != "doubt" else None
    key, alive = row.effect.provider_key if row.key else "", fate in ("alive", "lost")
    return InFlight(call.run_id, call.seq, call.tool, args, key, row.owner, at, row.state, alive, fate)
