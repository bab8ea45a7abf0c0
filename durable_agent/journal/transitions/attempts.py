"""Transitions that record how an attempt ended.

Those of a side effect are not fenced by the run's lease. The attempt's number is their fence, so the truth is
recorded whoever owns the run by then.
"""

from collections.abc import Sequence
from typing import NamedTuple

from durable_agent import policy, transcript
from durable_agent.journal.storage.db import Db
from durable_agent.journal.transitions import effects, rows
from durable_agent.journal.transitions.calls import Ruling
from durable_agent.journal.transitions.rows import Tenure
from durable_agent.policy import Effect, Failure
from durable_agent.records import CallRef
from durable_agent.transcript import Entry, Outcome


class Ending(NamedTuple):
    verdict: Outcome | Failure
    duration_ms: int
    backoff: float | None = None
    """The wait before the next attempt, if there is to be one."""


def record(db: Db, tenure: Tenure, ruling: Ruling, ending: Ending) -> Entry | None:
    """Returns the call if this attempt has ended it."""
    ref, verdict = CallRef(tenure.run_id, ruling.call.seq), ending.verdict
    if not ruling.effect:
        rows.fence(db, tenure)
    if isinstance(verdict, Failure):
        verdict = verdict._replace(message=rows.redacted(verdict.message, ruling.subject or ruling.call))
        _note_failure(db, ref, ruling, verdict, ending)
    if not ruling.effect:
        return _end(db, ref, ruling, verdict, ending) if isinstance(verdict, Outcome) else None

    sender, effect = ruling.effect.call or ref, effects.load(db, ruling.effect.key)
    if isinstance(verdict, Outcome):
        if effects.apply(db, effect, policy.Succeeded(ruling.effect.attempt), by="its attempt") is effect:
            return None
        if sender == ref:
            return _end(db, ref, ruling, verdict, ending)
        rows.end_call(db, sender, verdict)
        return None  # The policy says what becomes of the twin, as for any call that finds its effect done.

    event = policy.failure_of(ruling.effect, verdict)
    if effects.apply(db, effect, event) is not effect and isinstance(event, policy.Refused):
        rows.end_call(db, sender, transcript.reported(verdict.category, verdict.message), ending.duration_ms)
    return None


def withdraw(db: Db, tenure: Tenure, ruling: Ruling) -> None:
    """Take back an intent whose attempt was never started."""
    if ruling.call.child and not ruling.effect:
        return  # Its one attempt began when the sub-agent's run did.
    if ruling.effect and ruling.before:
        effect = effects.load(db, ruling.effect.key)
        if effects.apply(db, effect, policy.Withdrawn(ruling.effect.attempt, ruling.before)) is effect:
            return
    db.run(
        "UPDATE entries SET attempts = attempts - 1 WHERE run_id = :run_id AND seq = :seq AND attempts = :attempts",
        run_id=tenure.run_id,
        seq=ruling.call.seq,
        attempts=ruling.call.attempts,
    )


def withdraw_if_committed(db: Db, tenure: Tenure, rulings: Sequence[Ruling]) -> None:
    """Their commit may never have happened, and then the same attempt's number may be somebody else's."""
    for ruling in rulings:
        if ruling.effect and ruling.before and effects.load(db, ruling.effect.key).owner == ruling.effect.owner:
            withdraw(db, tenure, ruling)


def mark_overdue(db: Db, intent: Effect) -> None:
    """The attempt's thread runs on past its deadline, or past its caller."""
    effects.apply(db, effects.load(db, intent.key), policy.PassedDeadline(intent.attempt))


def record_recovery(db: Db, doubted: Effect, outcome: Outcome) -> None:
    """The provider has confirmed the effect."""
    effect = effects.load(db, doubted.key)
    if doubted.call and effects.apply(db, effect, policy.Succeeded(doubted.attempt), by="recover") is not effect:
        rows.note(db, doubted.call.run_id, "recovered", call=doubted.call.seq, happened=True)
        rows.end_call(db, doubted.call, outcome)


def _end(db: Db, ref: CallRef, ruling: Ruling, outcome: Outcome, ending: Ending) -> Entry | None:
    recorded = rows.end_call(db, ref, outcome, ending.duration_ms)
    return ruling.call.ended(recorded) if recorded else None


def _note_failure(db: Db, ref: CallRef, ruling: Ruling, failure: Failure, ending: Ending) -> None:
    # The message may quote the arguments that were sent, and those of another thread may be another customer's.
    sender = ruling.effect.call if ruling.effect and ruling.effect.call else ref
    may_quote = rows.share_a_thread(db, ref.run_id, sender.run_id)
    rows.note(
        db,
        ref.run_id,
        "attempt-failed",
        call=ref.seq,
        tool=ruling.call.tool,
        attempt=ruling.call.attempts,
        category=failure.category,
        message=failure.message if may_quote else "An earlier call was sent again, and failed.",
        in_doubt=bool(ruling.effect) and not failure.harmless,
        duration_ms=ending.duration_ms,
        backoff=ending.backoff,
    )
