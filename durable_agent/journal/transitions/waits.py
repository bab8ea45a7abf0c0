"""Transitions of calls that have parked their run, and of the results that they wait for."""

from datetime import datetime

from durable_agent import clock, policy, transcript
from durable_agent.errors import InvalidInputError
from durable_agent.journal.queries import lookups
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.storage.db import Db
from durable_agent.journal.transitions import family
from durable_agent.records import CallRef, Category, Wait
from durable_agent.transcript import Entry, Outcome, Result

_WITH_CALL = "waits w JOIN entries e ON e.run_id = w.run_id AND e.seq = w.seq"
_WITH_DELIVERY = "waits w LEFT JOIN deliveries d ON d.run_id = w.run_id AND d.name = w.name"
_PASSED_ON = "passed-on"
"""The format of a delivery whose result has moved to a sub-agent. The row stays, so that a repeat is refused."""


def outcome(db: Db, ref: CallRef, call: Entry) -> Outcome | None:
    """None while the call waits on."""
    _take_from_above(db, ref)
    name, until, text, format, delivered_at = db.one(
        f"""SELECT w.name, w.until, coalesce(d.result, w.result), coalesce(d.format, w.format), d.delivered_at
        FROM {_WITH_DELIVERY} WHERE w.run_id = :run_id AND w.seq = :seq""",
        **ref._asdict(),
    )
    ending = policy.after_wait(name is not None, _time(until), _time(delivered_at), clock.now())
    # The tool itself did its work, so the model must not read a missing result as a failure and try again.
    missing: Category = "unknown" if call.effect else "empty-result"
    if delivered_at and (format == _PASSED_ON or _is_taken(db, ref.run_id, name)):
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
    """Keep a result for the wait of that name, in this run or else in one of its sub-agents, now or later."""
    info, now = lookups.run(db, run_id, tenant), clock.stamp()
    if info.status in ("completed", "cancelled") or _has_delivery(db, run_id, name):
        return False
    named = db.all(
        f"""SELECT w.run_id, w.seq, (w.until IS NULL OR :now < w.until)
            AND EXISTS (SELECT 1 FROM waiting o WHERE o.run_id = w.run_id AND o.seq = w.seq)
        FROM {_WITH_DELIVERY}
        WHERE w.run_id IN ({family.TREE}) AND w.name = :name AND d.name IS NULL""",
        run_id=run_id,
        name=name,
        now=now,
    )
    unanswered = [wait for wait in named if wait[0] == run_id] or named
    waiting = {waiter: CallRef(waiter, seq) for waiter, seq, is_open in unanswered if is_open}
    if unanswered and not waiting:
        return False
    if len(waiting) > 1:
        raise InvalidInputError(
            f"Several sub-agents of run {run_id!r} wait for {name!r}. Nothing was delivered. "
            f"Deliver it to the tool's ctx.run_id, which is one of {', '.join(map(repr, sorted(waiting)))}."
        )
    text, format = result or (None, None)
    _keep(db, run_id, name, text, format, now)
    for ref in waiting.values():
        _take_from_above(db, ref)
        family.wake(db, ref.run_id)
    return True


def _take_from_above(db: Db, ref: CallRef) -> None:
    """If a sub-agent's wait has no result, move to it the nearest one that a run above was given and has no use for."""
    found = db.one(
        """WITH RECURSIVE above (run_id, distance) AS (
            SELECT parent_run_id, 1 FROM runs WHERE run_id = :run_id
            UNION ALL SELECT r.parent_run_id, distance + 1 FROM runs r JOIN above ON r.run_id = above.run_id)
        SELECT d.run_id, d.name, d.result, d.format, d.delivered_at
        FROM above JOIN deliveries d ON d.run_id = above.run_id JOIN waits w ON w.name = d.name
        WHERE w.run_id = :run_id AND w.seq = :seq AND (w.until IS NULL OR d.delivered_at <= w.until)
            AND coalesce(d.format, '') <> :passed_on
            AND NOT EXISTS (SELECT 1 FROM waits own WHERE own.run_id = d.run_id AND own.name = d.name)
        ORDER BY distance LIMIT 1""",
        passed_on=_PASSED_ON,
        **ref._asdict(),
    )
    if not found:
        return
    holder, name, text, format, delivered_at = found
    if not _has_delivery(db, ref.run_id, name):
        _keep(db, ref.run_id, name, text, format, delivered_at)
        sql = "UPDATE deliveries SET result = NULL, format = :passed_on WHERE run_id = :run_id AND name = :name"
        db.run(sql, passed_on=_PASSED_ON, run_id=holder, name=name)


def _keep(db: Db, run_id: str, name: str, text: str | None, format: str | None, delivered_at: str) -> None:
    db.run(
        """INSERT INTO deliveries (run_id, name, result, format, delivered_at)
        VALUES (:run_id, :name, :text, :format, :delivered_at)""",
        run_id=run_id,
        name=name,
        text=text,
        format=format,
        delivered_at=delivered_at,
    )


def _has_delivery(db: Db, run_id: str, name: str) -> bool:
    return bool(db.one("SELECT 1 FROM deliveries WHERE run_id = :run_id AND name = :name", run_id=run_id, name=name))


def open_waits(db: Db, run_id: str | None, tenant: Tenant) -> list[Wait]:
    """A run's waits include those of its sub-agents."""
    where, params = lookups.of_tenant(tenant), lookups.bind_tenant(tenant)
    if run_id is not None:
        lookups.run(db, run_id, tenant)
        where, params = f"run_id IN ({family.TREE})", {"run_id": run_id}
    found = db.all(f"SELECT run_id, seq, tool, name, until FROM waiting WHERE {where} ORDER BY since, seq", **params)
    return [Wait(run_id, seq, tool, name, _time(until)) for run_id, seq, tool, name, until in found]


def _is_taken(db: Db, run_id: str, name: str) -> bool:
    sql = f"SELECT 1 FROM {_WITH_CALL} WHERE w.run_id = :run_id AND w.name = :name AND e.category = 'ok'"
    return bool(db.one(sql, run_id=run_id, name=name))


def _time(stamp: str | None) -> datetime | None:
    return datetime.fromisoformat(stamp) if stamp else None
