"""Transitions of calls that wait after their tool has finished, and of the results that are delivered to them."""

from durable_agent import actions, clock, transcript
from durable_agent.entries import OVERTAKEN, CallEntry, Outcome, Result
from durable_agent.errors import InvalidInputError
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.schema.rows import DELIVERIES, WAITS, WAITS_IN_TREE, WAITS_NAMED, Delivery, Run, WaitRow
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions import entries, family
from durable_agent.records import CallRef, Category


def outcome(tx: Transaction, call: CallEntry) -> Outcome | None:
    """Return the outcome of a waiting call, or None if it must go on waiting."""
    wait = tx.get(WAITS, call.ref)
    assert wait
    delivery = _delivery_for(tx, wait)
    delivered_at = clock.parse(delivery and delivery.delivered_at)
    ending = actions.after_wait(wait.name is not None, clock.parse(wait.until), delivered_at, tx.now)
    # The tool itself had its effect, so the model must not read a missing result as a failure and try again.
    missing: Category = "unknown" if call.effect else "empty-result"
    if delivery and (delivery.format == "passed-on" or _is_taken(tx, wait)):
        # The answer to one question must not pass for the answer to the next.
        said = f"The call was carried out, but the one result named {wait.name!r} has gone to an earlier call."
        return transcript.reported(missing, said)
    if wait.format == "asked" and ending == "over":
        return transcript.reported(missing, f"The question was asked, but nobody had answered by {wait.until}.")
    if ending == "over":
        text, format = (
            (delivery.result, delivery.format) if delivery and delivery.format else (wait.result, wait.format)
        )
        if format in ("text", "json"):
            return transcript.returned(Result(text or "", format))
        return transcript.returned(None, "The wait is over.")
    if ending == "expired":
        said = f"The call was carried out, but no result had arrived by the deadline, {wait.until}."
        return transcript.reported(missing, said)
    if entries.run_of(tx, call.run_id).unread and not call.is_engines:
        said = f"{OVERTAKEN} the wait was given up{' without an answer' * (wait.format == 'asked')}."
        done = f"{said} The call itself was carried out."
        return transcript.returned(None, done) if call.effect else transcript.reported("not-run", said)
    return None


def cut_short(call: CallEntry) -> Outcome:
    """Return the outcome of a call whose wait is given up. Its tool has finished, so any effect has happened."""
    if call.effect:
        return transcript.returned(None, "This was carried out, but its result was not waited for.")
    return transcript.reported("not-run", "The wait was given up.")


def deliver(tx: Transaction, run_id: str, name: str, result: Result | None, tenant: Tenant) -> bool:
    """Store a result for the wait of that name, in this run or else in a sub-agent's. The wait may begin later.

    Returns False if the result is not taken, because one was delivered before or because it is too late.
    """
    run = entries.run_of(tx, run_id, tenant)
    if run.is_over or tx.get(DELIVERIES, (run_id, name)):
        return False

    def is_unanswered(wait: WaitRow) -> bool:
        line = family.above(tx, entries.run_of(tx, wait.run_id))
        return run_id in (member.run_id for member in line) and not tx.get(DELIVERIES, (wait.run_id, name))

    def is_open(wait: WaitRow) -> bool:
        is_late = wait.until and wait.until <= tx.stamp
        return not (is_late or entries.run_of(tx, wait.run_id).is_over or _call_of(tx, wait).category)

    unanswered = tx.find(WAITS_NAMED, (run_id, name))
    if not unanswered:
        # A sub-agent takes the root's lock to look for a result above it before it pauses. This takes the same lock, so
        # whichever comes second sees the other.
        below = tx.find(WAITS_IN_TREE, (entries.run_of(tx, run.root).run_id, name))
        unanswered = [wait for wait, counts in zip(below, tx.each(below, is_unanswered), strict=True) if counts]
    waiting = {
        wait.run_id: wait for wait, counts in zip(unanswered, tx.each(unanswered, is_open), strict=True) if counts
    }
    if unanswered and not waiting:
        return False
    first_at = _first_delivery_below(tx, run, name)
    if first_at and not any(wait.since <= first_at for wait in waiting.values()):
        # Only a call that was waiting beside that sub-agent is known to expect a result of its own.
        tx.put(Delivery(run_id, name, first_at, None, "passed-on"))
        if run_id in waiting:
            family.wake(tx, run_id)
        return False
    if len(waiting) > 1:
        raise InvalidInputError(
            f"Several sub-agents of run {run_id!r} wait for {name!r}. Nothing was delivered. "
            f"Deliver it to the tool's ctx.run_id, which is one of {', '.join(map(repr, sorted(waiting)))}."
        )
    tx.put(Delivery(run_id, name, tx.stamp, *(result or (None, None))))
    for wait in waiting.values():
        _delivery_for(tx, wait)
        family.wake(tx, wait.run_id)
    return True


def _first_delivery_below(tx: Transaction, run: Run, name: str) -> str | None:
    """Return when a result of that name was first delivered to a run below this one, waiting for it or not."""
    found = tx.each(family.tree(tx, run)[1:], lambda member: tx.get(DELIVERIES, (member.run_id, name)))
    return min((delivery.delivered_at for delivery in found if delivery), default=None)


def _delivery_for(tx: Transaction, wait: WaitRow) -> Delivery | None:
    """Return the result for this wait, if one has been delivered.

    If a sub-agent has none of its own, it takes over the nearest one that a run above it was given and is not waiting
    for.
    """
    if wait.name is None:
        return None
    if own := tx.get(DELIVERIES, (wait.run_id, wait.name)):
        return own
    for run in family.above(tx, entries.run_of(tx, wait.run_id)):
        kept = tx.get(DELIVERIES, (run.run_id, wait.name))
        is_fit = kept and kept.format != "passed-on" and kept.delivered_at <= (wait.until or kept.delivered_at)
        if kept and is_fit and not tx.find(WAITS_NAMED, (run.run_id, wait.name)):
            tx.update(kept, result=None, format="passed-on")
            return tx.put(kept, run_id=wait.run_id)
    return None


def _is_taken(tx: Transaction, wait: WaitRow) -> bool:
    """Return whether another call of the run has already received the result of this name."""
    named = tx.find(WAITS_NAMED, (wait.run_id, wait.name))
    return "ok" in tx.each(named, lambda other: _call_of(tx, other).category)


def _call_of(tx: Transaction, wait: WaitRow) -> CallEntry:
    return entries.call_at(tx, CallRef(wait.run_id, wait.seq))
