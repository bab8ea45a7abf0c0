"""Transitions of calls that have parked their run, and of the results that they wait for."""

from datetime import datetime

from durable_agent import clock, policy, transcript
from durable_agent.journal import family, queries
from durable_agent.journal.db import Db
from durable_agent.journal.queries import Tenant
from durable_agent.records import CallRef, Wait
from durable_agent.transcript import Entry, Outcome, Result

_WITH_DELIVERY = "waits w LEFT JOIN deliveries d ON d.run_id = w.run_id AND d.name = w.name"


def outcome(db: Db, ref: CallRef, call: Entry) -> Outcome | None:
    """None while the call waits on."""
    name, until, text, format, delivered_at = db.one(
        f"""SELECT w.name, w.until, coalesce(d.result, w.result), coalesce(d.format, w.format), d.delivered_at
        FROM {_WITH_DELIVERY} WHERE w.run_id = :run_id AND w.seq = :seq""",
        **ref._asdict(),
    )
    ending = policy.after_wait(name is not None, _time(until), _time(delivered_at), clock.now())
    if ending == "over":
        return transcript.returned(Result(text, format)) if format else transcript.returned(None, "The wait is over.")
    if ending == "expired":
        # The tool itself did its work, so the model must not read this as a failure and try again.
        said = f"The call was carried out, but no result had arrived by the deadline, {until}."
        return transcript.reported("unknown" if call.work else "empty-result", said)
    return None


def next_due(db: Db, run_id: str) -> str | None:
    """When the first of a run's waits ends, as far as that is known, or a paused sub-agent of it is due."""
    (due,) = db.one(
        f"""SELECT min(due) FROM (
            SELECT coalesce(d.delivered_at, w.until) AS due FROM {_WITH_DELIVERY}
            JOIN entries e ON e.run_id = w.run_id AND e.seq = w.seq WHERE w.run_id = :run_id AND e.category IS NULL
            UNION ALL SELECT due_at FROM runs WHERE parent_run_id = :run_id AND status = 'paused') AS dues""",
        run_id=run_id,
    )
    return None if due is None else str(due)


def deliver(db: Db, run_id: str, name: str, result: Result | None, tenant: Tenant) -> bool:
    info, now = queries.run(db, run_id, tenant), clock.stamp()
    deadlines = [
        until
        for (until,) in db.all(
            "SELECT until FROM waits WHERE run_id = :run_id AND name = :name", run_id=run_id, name=name
        )
    ]
    if info.status in ("completed", "cancelled") or (deadlines and all(until and until < now for until in deadlines)):
        return False
    text, format = result or (None, None)
    is_first = db.run(
        """INSERT INTO deliveries (run_id, name, result, format, delivered_at)
        VALUES (:run_id, :name, :text, :format, :now) ON CONFLICT DO NOTHING""",
        run_id=run_id,
        name=name,
        text=text,
        format=format,
        now=now,
    )
    if is_first and deadlines:
        family.wake(db, run_id)
    return bool(is_first)


def open_waits(db: Db, run_id: str | None, tenant: Tenant) -> list[Wait]:
    """A run's waits include those of its sub-agents."""
    where, params = queries.of_tenant(tenant), queries.bind_tenant(tenant)
    if run_id is not None:
        queries.run(db, run_id, tenant)
        where, params = f"run_id IN ({family.TREE})", {"run_id": run_id}
    found = db.all(f"SELECT run_id, seq, tool, name, until FROM waiting WHERE {where} ORDER BY since, seq", **params)
    return [Wait(run_id, seq, tool, name, _time(until)) for run_id, seq, tool, name, until in found]


def _time(stamp: str | None) -> datetime | None:
    return datetime.fromisoformat(stamp) if stamp else None
