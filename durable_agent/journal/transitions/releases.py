"""Letting an effect that is done, or abandoned, be done again on purpose."""

from durable_agent import policy
from durable_agent.entries import CallEntry
from durable_agent.errors import DecisionError
from durable_agent.journal.queries import lookups
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.schema.rows import CALLS, OPEN_CALLS_FOR_EFFECT, ReleaseRow
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions import effects, entries
from durable_agent.policy import Effect
from durable_agent.records import CallRef, Release


def release(tx: Transaction, ref: CallRef, by: str | None, note: str | None, tenant: Tenant, dry_run: bool) -> Release:
    """Free the call's effect so that it can be done under a new key, and return the audit record."""
    run = entries.run_of(tx, ref.run_id, tenant)
    holder, effect = _held_key(tx, ref)
    record = ReleaseRow(*holder.ref, run.tenant, holder.tool, effect.provider_key, by, note, tx.stamp)
    if not dry_run:
        effects.apply(tx, effect, policy.Released())
        tx.put(record)
        entries.note(tx, holder.run_id, "released", call=holder.seq, by=by)
    return lookups.release_of(record)


def _held_key(tx: Transaction, ref: CallRef) -> tuple[CallEntry, Effect]:
    """Return the call that holds the effect, and the effect. Raise `DecisionError` if it cannot be released."""
    what = f"Call {ref.seq} of run {ref.run_id!r}"
    if not (call := tx.get(CALLS, ref)):
        raise DecisionError(f"{what} does not exist. Take the seq of a tool call from the run's timeline.")
    if call.duplicate_of:
        return _held_key(tx, call.duplicate_of)
    effect = effects.load(tx, call.effect or "")
    if call.undoes:
        raise DecisionError(f"{what} is an undo, which is made only once. Its effect can be done again as it is.")
    if effect.unsettled or effect.state in (policy.RETRY, policy.UNDOING):
        raise DecisionError(
            f"{what} cannot be released: its effect is in flight, in doubt, being undone or about to be retried. "
            "Let it finish, or answer its question, first."
        )
    # Otherwise the same command, given twice, would release the effect that was done in between.
    if ref != effect.holder:
        raise DecisionError(
            f"{what} holds no key: it had no effect, was undone, was released already, or a later call has done the "
            "effect again. Name the call that last did it."
        )
    if waiting := tx.find(OPEN_CALLS_FOR_EFFECT, effect.key):
        raise DecisionError(
            f"{what} cannot be released yet: run {waiting[0].run_id!r} has waited for its outcome, and would do the "
            "effect again instead. Resume or cancel that run first."
        )
    return call, effect
