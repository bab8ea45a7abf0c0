"""Transitions of calls that have parked their run, and of the results that they wait for."""

from datetime import datetime

from durable_agent import clock, policy, transcript
from durable_agent.errors import InvalidInputError
from durable_agent.journal import family, queries
from durable_agent.journal.db import Db
from durable_agent.journal.queries import Tenant
from durable_agent.records import CallRef, Category, Wait
from durable_agent.transcript import Entry, Outcome, Result

_WITH_CALL = "waits w JOIN entries e ON e.run_id = w.run_id AND e.seq = w.seq"
_WITH_DELIVERY = "waits w LEFT JOIN deliveries d ON d.run_id = w.run_id AND d.name = w.name"


def outcome(db: Db, ref: CallRef, call: Entry) -> Outcome | None:
    """None while the call waits on."""
    name, until, text, format, delivered_at = db.one(
        f"""SELECT w.name, w.until, coalesce(d.result, w.result), coalesce(d.format, w.format), d.delivered_at
        FROM {_WITH_DELIVERY} WHERE w.run_id = :run_id AND w.seq = :seq""",
        **ref._asdict(),
    )
    ending = policy.after_wait(name is not None, _time(until), _time(delivered_at), clock.now())
    # The tool itself did its work, so the model must not read a missing result as a failure and try again.
    missing: Category = "unknown" if call.work else "empty-result"
    if delivered_at and _is_taken(db, ref.run_id, name):
        # The answer to one question must not pass for the answer to the next.
        said = f"The call was carried out, but the one result named {name!r} has gone to an earlier call."
        return transcript.reported(missing, said)
    if ending == "over":
        return transcript.returned(Result(text, format)) if format else transcript.returned(None, "The wait is over.")
    if ending == "expired":
        said = f"The call was carried out, but no result had arrived by the deadline, {until}."
        return transcript.reported(missing, said)
    return None


def next_due(db: Db, run_id: str) -> str | None:
    """When the first of a run's waits ends, as far as that is known, or a paused sub-agent of it is due.

    One that has ended already is either news, which forestalls the pause, or behind a call that is still stuck.
    """
    (due,) = db.one(
        f"""SELECT min(due) FROM (
            SELECT w.until AS due FROM {_WITH_CALL} WHERE w.run_id = :run_id AND e.category IS NULL
            UNION ALL SELECT due_at FROM runs WHERE parent_run_id = :run_id AND status = 'paused') AS dues
        WHERE due > :now""",
        now=clock.stamp(),
        run_id=run_id,
    )
    return None if due is None else str(due)


def deliver(db: Db, run_id: str, name: str, result: Result | None, tenant: Tenant) -> bool:
    info, now = queries.run(db, run_id, tenant), clock.stamp()
    sql = f"SELECT e.category, w.until FROM {_WITH_CALL} WHERE w.run_id = :run_id AND w.name = :name"
    are_open = [not ended and (not until or now < until) for ended, until in db.all(sql, run_id=run_id, name=name)]
    if info.status in ("completed", "cancelled") or (are_open and not any(are_open)):
        return False
    if not are_open and (below := [wait for wait in open_waits(db, run_id, tenant) if wait.name == name]):
        raise InvalidInputError(
            f"Run {run_id!r} does not wait for {name!r}, but its sub-agent does. Nothing was delivered. "
            f"Deliver it to run {below[0].run_id!r}, the tool's ctx.run_id."
        )
    text, format = result or (None, None)
    is_first = db.changes(
        """INSERT INTO deliveries (run_id, name, result, format, delivered_at)
        VALUES (:run_id, :name, :text, :format, :now) ON CONFLICT DO NOTHING""",
        run_id=run_id,
        name=name,
        text=text,
        format=format,
        now=now,
    )
    if is_first and are_open:
        family.wake(db, run_id)
    return is_first


def open_waits(db: Db, run_id: str | None, tenant: Tenant) -> list[Wait]:
    """A run's waits include those of its sub-agents."""
    where, params = queries.of_tenant(tenant), queries.bind_tenant(tenant)
    if run_id is not None:
        queries.run(db, run_id, tenant)
        where, params = f"run_id IN ({family.TREE})", {"run_id": run_id}
    found = db.all(f"SELECT run_id, seq, tool, name, until FROM waiting WHERE {where} ORDER BY since, seq", **params)
    return [Wait(run_id, seq, tool, name, _time(until)) for run_id, seq, tool, name, until in found]


def _is_taken(db: Db, run_id: str, name: str) -> bool:
    sql = f"SELECT 1 FROM {_WITH_CALL} WHERE w.run_id = :run_id AND w.name = :name AND e.category = 'ok'"
    return bool(db.one(sql, run_id=run_id, name=name))


def _time(stamp: str | None) -> datetime | None:
    return datetime.fromisoformat(stamp) if stamp else None
