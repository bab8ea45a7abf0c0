"""Transitions that record how an attempt ended.

Those of a side effect are not fenced by the run's lease. The attempt's number is their fence, so the truth is
recorded whoever owns the run by then.
"""

from collections.abc import Sequence
from typing import NamedTuple

from durable_agent import clock, policy, transcript
from durable_agent.journal import questions, rows
from durable_agent.journal.calls import Step
from durable_agent.journal.db import Db
from durable_agent.journal.rows import Lease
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
        _note_failure(db, ref, step, verdict, ending)
    if not step.work:
        return _end(db, ref, step, verdict, ending) if isinstance(verdict, Outcome) else None

    sender = step.work.call or ref
    if isinstance(verdict, Outcome):
        if not _succeed(db, step.work, "its attempt"):
            return None
        if sender == ref:
            return _end(db, ref, step, verdict, ending)
        rows.end_call(db, sender, verdict)
        return None  # The policy says what becomes of the twin, as for any call that finds its work done.

    work = rows.load_work(db, step.work.key)
    if work.attempt != step.work.attempt or not (work.unsettled or work.state == "retry"):
        return None
    was_overdue = work.state == "overdue" or work.owner != db.backend.owner
    work = policy.failed(work._replace(doubted=step.work.doubted), verdict, clock.now())
    rows.save_work(db, work)
    if was_overdue:
        rows.wake_waiters(db, sender)  # Now `recover` or another attempt may settle it.
    if work.state == "free":
        questions.close(db, sender, "closed")
        if verdict.refused:
            rows.end_call(db, sender, transcript.reported(verdict.category, verdict.message), ending.duration_ms)
    return None


def withdraw(db: Db, lease: Lease, step: Step) -> None:
    """Take back an intent whose attempt was never started."""
    if step.call.child and not step.work:
        return  # Its one attempt began when the sub-agent's run did.
    if step.work and step.before:
        work = rows.load_work(db, step.work.key)
        if work.attempt != step.work.attempt or not work.unsettled:
            return
        rows.save_work(db, step.before._replace(attempt=work.attempt))
        if work.call and step.before.state != "doubt":
            questions.close(db, work.call, "closed")
    db.run(
        "UPDATE entries SET attempts = attempts - 1 WHERE run_id = :run_id AND seq = :seq AND attempts = :attempts",
        run_id=lease.run_id,
        seq=step.call.seq,
        attempts=step.call.attempts,
    )


def withdraw_if_committed(db: Db, lease: Lease, steps: Sequence[Step]) -> None:
    """Their commit may never have happened, and then the same attempt's number may be somebody else's."""
    for step in steps:
        if step.work and step.before and rows.load_work(db, step.work.key).owner == step.work.owner:
            withdraw(db, lease, step)


def mark_overdue(db: Db, intent: Work) -> None:
    """The attempt's thread runs on past its deadline, or past its caller."""
    db.run(
        "UPDATE work SET state = 'overdue' WHERE key = :key AND attempt = :attempt AND state = 'executing'",
        key=intent.key,
        attempt=intent.attempt,
    )


def record_recovery(db: Db, doubted: Work, outcome: Outcome) -> None:
    """The provider has confirmed the effect."""
    if doubted.call and _succeed(db, doubted, "recover"):
        rows.note(db, doubted.call.run_id, "recovered", call=doubted.call.seq, happened=True)
        rows.end_call(db, doubted.call, outcome)


def _succeed(db: Db, work: Work, by: str) -> bool:
    done = policy.succeeded(work)
    if rows.conclude_work(db, done, unless_asked=True):  # The usual case takes one statement.
        return True
    succeeded = rows.conclude_work(db, done)
    if succeeded and work.call:
        questions.close(db, work.call, "done", by)
    return succeeded


def _end(db: Db, ref: CallRef, step: Step, outcome: Outcome, ending: Ending) -> Entry | None:
    recorded = rows.end_call(db, ref, outcome, ending.duration_ms)
    return step.call.ended(recorded) if recorded else None


def _note_failure(db: Db, ref: CallRef, step: Step, failure: Failure, ending: Ending) -> None:
    rows.note(
        db,
        ref.run_id,
        "attempt-failed",
        call=ref.seq,
        tool=step.call.tool,
        attempt=step.call.attempts,
        category=failure.category,
        message=failure.message,
        in_doubt=bool(step.work) and not failure.harmless,
        duration_ms=ending.duration_ms,
        backoff=ending.backoff,
    )
