"""Transitions that record how an attempt ended.

For a side effect, they do not require that the process still owns the run. They check the attempt's number instead, so
the truth is recorded whoever owns the run by then.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from durable_agent import policy, transcript
from durable_agent.entries import CallEntry, Outcome
from durable_agent.journal.schema.rows import ATTEMPTS, CALLS
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions import effects, entries, family, questions, undos
from durable_agent.journal.transitions.calls import Ruling
from durable_agent.journal.transitions.entries import Tenure
from durable_agent.policy import Effect, Failure
from durable_agent.records import CallRef


class Ending(NamedTuple):
    """How an attempt ended."""

    verdict: Outcome | Failure
    duration_ms: int
    backoff: float | None = None
    """The seconds to wait before the next attempt, if there is to be one."""


def record(tx: Transaction, tenure: Tenure, ruling: Ruling, ending: Ending) -> CallEntry | None:
    """Record how an attempt ended, and return the call if that has ended it and its run may go on.

    After None, the run's owner calls `calls.advance` to learn what comes next.
    """
    ref, intent, verdict = ruling.call.ref, ruling.effect, ending.verdict
    run = entries.run_of(tx, ref.run_id) if intent else entries.fence(tx, tenure)
    sender = intent.call if intent and intent.call else ref
    in_doubt = isinstance(verdict, Failure) and intent is not None and not verdict.harmless
    if attempt := tx.get(ATTEMPTS, (*ref, ruling.call.attempts)):
        how = "returned" if isinstance(verdict, Outcome) else "in-doubt" if in_doubt else "failed"
        # The one attempt of a sub-agent spans all the resumes of its run.
        since = tx.now - datetime.fromisoformat(attempt.started_at) if ruling.call.child else timedelta(0)
        ending = ending._replace(duration_ms=max(ending.duration_ms, since // timedelta(milliseconds=1)))
        tx.update(attempt, ending=how, duration_ms=ending.duration_ms)

    if isinstance(verdict, Outcome):
        if intent and not _tell(tx, intent, policy.Succeeded(intent.attempt), by="its attempt"):
            return None
        # If another call's arguments were sent, the policy says what becomes of this one, as for any duplicate.
        ended = _end_call(tx, sender, verdict, ending.duration_ms if sender == ref else None)
        is_stopped = run.status == "cancelled" or (run.undoing and not tenure.is_undoing)
        return ended if sender == ref and not is_stopped else None

    message = undos.redacted(tx, verdict.message, ruling.subject or ruling.call)
    # The message may quote the arguments that were sent, and those of another thread may be another customer's.
    may_quote = family.share_a_thread(tx, ref.run_id, sender.run_id)
    entries.note(
        tx,
        ref.run_id,
        "attempt-failed",
        call=ref.seq,
        tool=ruling.call.tool,
        attempt=ruling.call.attempts,
        category=verdict.category,
        message=message if may_quote else "An earlier call was sent again, and failed.",
        in_doubt=in_doubt,
        duration_ms=ending.duration_ms,
        backoff=ending.backoff,
    )
    if intent:
        event = policy.failure_of(intent, verdict._replace(message=message))
        if _tell(tx, intent, event) and isinstance(event, policy.Refused):
            entries.end_call(tx, sender, transcript.reported(verdict.category, message), ending.duration_ms)
    return None


def withdraw(tx: Transaction, tenure: Tenure, ruling: Ruling) -> None:
    """Take back an intent whose attempt was never started."""
    intent, ref, number = ruling.effect, ruling.call.ref, ruling.call.attempts
    if ruling.call.child and not intent:
        return  # A sub-agent's one attempt began when its run did.
    if intent and ruling.before and not _tell(tx, intent, policy.Withdrawn(intent.attempt, ruling.before)):
        return
    if (call := tx.get(CALLS, ref)) and call.attempts == number:
        tx.update(call, attempts=number - 1)
    if attempt := tx.get(ATTEMPTS, (*ref, number)):
        tx.delete(attempt)


def withdraw_if_committed(tx: Transaction, tenure: Tenure, rulings: Sequence[Ruling]) -> None:
    """Take back intents whose commit may have failed.

    If it did fail, another process may have used the same attempt number since, so each effect's owner is checked.
    """
    for ruling in rulings:
        if ruling.effect and ruling.before and effects.load(tx, ruling.effect.key).owner == ruling.effect.owner:
            withdraw(tx, tenure, ruling)


def mark_overdue(tx: Transaction, intent: Effect) -> None:
    """Record that the attempt's thread is still running after its deadline, or after its caller has left."""
    _tell(tx, intent, policy.PassedDeadline(intent.attempt))


def record_recovery(tx: Transaction, doubted: Effect, outcome: Outcome) -> None:
    """Record that the provider has confirmed an effect that was in doubt."""
    if doubted.call and _tell(tx, doubted, policy.Succeeded(doubted.attempt), by="recover"):
        entries.note(tx, doubted.call.run_id, "recovered", call=doubted.call.seq, happened=True)
        _end_call(tx, doubted.call, outcome)


def _end_call(tx: Transaction, ref: CallRef, outcome: Outcome, duration_ms: int | None = None) -> CallEntry | None:
    """End the call with what its tool returned. If that is a question for a person, open the question instead."""
    ended = entries.end_call(tx, ref, outcome, duration_ms)
    if outcome.parking and outcome.parking.question:
        questions.ask_for_input(tx, ref, outcome.parking.question)
    return ended


def _tell(tx: Transaction, intent: Effect, news: policy.News, by: str | None = None) -> bool:
    """Apply news of an attempt to its effect. Return False if the news came too late to count."""
    effect = effects.load(tx, intent.key)
    return effects.apply(tx, effect, news, by=by) is not effect
