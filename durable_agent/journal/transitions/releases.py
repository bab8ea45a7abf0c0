"""Letting work that is done, or abandoned, be done again on purpose."""

from datetime import datetime

from durable_agent import clock, policy, transcript
from durable_agent.errors import DecisionError
from durable_agent.journal.queries import lookups
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.storage.db import Db
from durable_agent.journal.transitions import effects, rows
from durable_agent.policy import Effect
from durable_agent.records import CallRef, Release


def release(db: Db, named: CallRef, by: str | None, note: str | None, tenant: Tenant, dry_run: bool) -> Release:
    info = lookups.run(db, named.run_id, tenant)
    holder, tool, effect = _held_key(db, named)
    now = clock.stamp()
    record = Release(*holder, info.tenant, tool, effect.provider_key, by, note, datetime.fromisoformat(now))
    if dry_run:
        return record
    effects.apply(db, effect, policy.Released())
    key = {"tenant": info.tenant, "tool": tool, "idempotency_key": effect.provider_key}
    db.insert("releases", holder._asdict() | key | {"released_by": by, "note": note, "released_at": now})
    rows.note(db, holder.run_id, "released", call=holder.seq, by=by)
    return record


def is_released(db: Db, call: CallRef) -> bool:
    return bool(db.one("SELECT 1 FROM releases WHERE run_id = :run_id AND seq = :seq", **call._asdict()))


def releases(db: Db, tenant: Tenant) -> list[Release]:
    found = db.all(
        f"""SELECT run_id, seq, tenant, tool, idempotency_key, released_by, note, released_at
        FROM releases WHERE {lookups.of_tenant(tenant)} ORDER BY id""",
        **lookups.bind_tenant(tenant),
    )
    return [
        Release(run_id, seq, whose, tool, key, by, note, datetime.fromisoformat(at))
        for run_id, seq, whose, tool, key, by, note, at in found
    ]


def _held_key(db: Db, ref: CallRef) -> tuple[CallRef, str, Effect]:
    what = f"Call {ref.seq} of run {ref.run_id!r}"
    if not db.one("SELECT 1 FROM entries WHERE run_id = :run_id AND seq = :seq AND kind = 'tool'", **ref._asdict()):
        raise DecisionError(f"{what} does not exist. Take the seq of a tool call from the run's timeline.")
    call = rows.load_call(db, ref)
    if original := transcript.duplicate_of(call.data):
        return _held_key(db, original)
    effect = effects.load(db, call.effect or "")
    if effect.unsettled or effect.state == policy.RETRY:
        raise DecisionError(
            f"{what} cannot be released: its work is in flight, in doubt or about to be retried. "
            "Let it finish, or answer its question, first."
        )
    # Otherwise the same command, given twice, would release the work that was done in between.
    if ref != effect.holder:
        raise DecisionError(
            f"{what} holds no key: it had no effect, was released already, or a later call has done the work again. "
            "Name the call that last did it."
        )
    waiting = db.one(
        """SELECT e.run_id FROM runs r JOIN entries e ON e.run_id = r.run_id
        WHERE r.status IN ('running', 'paused', 'failed') AND e.work = :key AND e.category IS NULL""",
        key=effect.key,
    )
    if waiting:
        raise DecisionError(
            f"{what} cannot be released yet: run {waiting[0]!r} has waited for its outcome, and would do the work "
            "again instead. Resume or cancel that run first."
        )
    return ref, call.tool, effect
