"""Transitions that record how an attempt ended.

Those of a side effect are not fenced by the run's lease. The attempt's number is their fence, so the truth is
recorded whoever owns the run by then.
"""

from collections.abc import Sequence
from typing import NamedTuple

from durable_agent import policy, transcript
from durable_agent.journal.storage.db import Db
from durable_agent.journal.transitions import effects, rows
from durable_agent.journal.transitions.calls import Step
from durable_agent.journal.transitions.rows import Lease
from durable_agent.policy import Failure, Work
from durable_agent.records import CallRef
from durable_agent.transcript import Entry, Outcome


class Ending(NamedTuple):
    verdict: Outcome | Failure
    duration_ms: int
    backoff: float | None = None
    """The wait before the next attempt, if there is to be one."""


def record(db: Db, lease: Lease, step: Step, ending: Ending) -> Entry | None:
    """Returns the call if this attempt has ended it."""
    ref, verdict = CallRef(lease.run_id, step.call.seq), ending.verdict
    if not step.work:
        rows.fence(db, lease)
    if isinstance(verdict, Failure):
        verdict = verdict._replace(message=rows.redacted(verdict.message, step.subject or step.call))
        _note_failure(db, ref, step, verdict, ending)
    if not step.work:
        return _end(db, ref, step, verdict, ending) if isinstance(verdict, Outcome) else None

    sender, work = step.work.call or ref, effects.load(db, step.work.key)
    if isinstance(verdict, Outcome):
        if effects.apply(db, work, policy.Succeeded(step.work.attempt), by="its attempt") is work:
            return None
        if sender == ref:
            return _end(db, ref, step, verdict, ending)
        rows.end_call(db, sender, verdict)
        return None  # The policy says what becomes of the twin, as for any call that finds its effect done.

    event = policy.failure_of(step.work, verdict)
    if effects.apply(db, work, event) is not work and isinstance(event, policy.Refused):
        rows.end_call(db, sender, transcript.reported(verdict.category, verdict.message), ending.duration_ms)
    return None


def withdraw(db: Db, lease: Lease, step: Step) -> None:
    """Take back an intent whose attempt was never started."""
    if step.call.child and not step.work:
        return  # Its one attempt began when the sub-agent's run did.
    if step.work and step.before:
        work = effects.load(db, step.work.key)
        if effects.apply(db, work, policy.Withdrawn(step.work.attempt, step.before)) is work:
            return
    db.run(
        "UPDATE entries SET attempts = attempts - 1 WHERE run_id = :run_id AND seq = :seq AND attempts = :attempts",
        run_id=lease.run_id,
        seq=step.call.seq,
        attempts=step.call.attempts,
    )


def withdraw_if_committed(db: Db, lease: Lease, steps: Sequence[Step]) -> None:
    """Their commit may never have happened, and then the same attempt's number may be somebody else's."""
    for step in steps:
        if step.work and step.before and effects.load(db, step.work.key).owner == step.work.owner:
            withdraw(db, lease, step)


def mark_overdue(db: Db, intent: Work) -> None:
    """The attempt's thread runs on past its deadline, or past its caller."""
    effects.apply(db, effects.load(db, intent.key), policy.PassedDeadline(intent.attempt))


def record_recovery(db: Db, doubted: Work, outcome: Outcome) -> None:
    """The provider has confirmed the effect."""
    work = effects.load(db, doubted.key)
    if doubted.call and effects.apply(db, work, policy.Succeeded(doubted.attempt), by="recover") is not work:
        rows.note(db, doubted.call.run_id, "recovered", call=doubted.call.seq, happened=True)
        rows.end_call(db, doubted.call, outcome)


def _end(db: Db, ref: CallRef, step: Step, outcome: Outcome, ending: Ending) -> Entry | None:
    recorded = rows.end_call(db, ref, outcome, ending.duration_ms)
    return step.call.ended(recorded) if recorded else None


def _note_failure(db: Db, ref: CallRef, step: Step, failure: Failure, ending: Ending) -> None:
    # The message may quote the arguments that were sent, and those of another thread may be another customer's.
    sender = step.work.call if step.work and step.work.call else ref
    may_quote = rows.share_a_thread(db, ref.run_id, sender.run_id)
    rows.note(
        db,
        ref.run_id,
        "attempt-failed",
        call=ref.seq,
        tool=step.call.tool,
        attempt=step.call.attempts,
        category=failure.category,
        message=failure.message if may_quote else "An earlier call was sent again, and failed.",
        in_doubt=bool(step.work) and not failure.harmless,
        duration_ms=ending.duration_ms,
        backoff=ending.backoff,
    )
