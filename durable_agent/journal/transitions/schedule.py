"""Transitions that make a run due for a worker after a crash, a transient failure or a new deploy."""

from collections.abc import Sequence
from datetime import timedelta

from durable_agent import clock
from durable_agent.journal.queries.schedule import Orphans
from durable_agent.journal.schema.rows import RUNS, Run
from durable_agent.journal.storage.transaction import Transaction, overlooks_damage
from durable_agent.journal.transitions import effects, entries, family
from durable_agent.tools.retry import Retry

MAX_CRASHES = 5
# This is long enough for a daily quota, and keeps a wrong Retry-After header from shelving a run for good.
_LONGEST_RETRY_AFTER = 24 * 3600


def retry_stranded(tx: Transaction, run_id: str) -> None:
    """Make a run due that some version of its agent could not continue, so that this version can try."""
    run = entries.run_of(tx, run_id)
    if run.stranded and run.status == "failed":
        family.make_due(tx, run, tx.stamp)


@overlooks_damage
def adopt(tx: Transaction, found: Orphans) -> None:
    """Recover the runs and effects that dead processes have left behind.

    Locked rows are skipped, so that a frozen process that holds some cannot keep every worker from the rest.
    """

    def bring_forward(run_id: str) -> None:
        run = entries.run_of(tx, run_id)
        if run.due_at and run.due_at_once:
            family.make_due(tx, run, min(run.due_at, tx.stamp))

    tx.each_free(found.run_ids, lambda run_id: _requeue(tx, tx.get(RUNS, run_id)))
    tx.each_free(found.ahead_of_the_clock, bring_forward)
    # Loading such an effect records its doubt, and wakes the runs that wait for it.
    tx.each_free(found.keys, lambda key: effects.current(tx, key))


def requeue(tx: Transaction, run_ids: Sequence[str]) -> None:
    """Make crashed runs due, unless they seem to be what kills their process."""
    tx.each(run_ids, lambda run_id: _requeue(tx, tx.get(RUNS, run_id)))


def _requeue(tx: Transaction, run: Run | None) -> None:
    if not run or run.status != "running" or run.due_at or tx.is_alive(run.owner):
        return
    crashes = run.crashes + bool(run.owner)
    fate = tx.fate(run.owner) if run.owner else "dead"
    if run.owner:
        entries.note(tx, run.run_id, "crashed", owner=run.owner, fate=fate)
    if crashes < MAX_CRASHES:
        family.make_due(tx, tx.update(run, owner=None, crashes=crashes), tx.stamp)
        return
    how = "died" if fate == "dead" else "lost touch with the journal or died"
    error = (
        f"Parked: its process {how} {crashes} times in a row while the run made no progress. "
        "Find out why, then resume it."
    )
    tx.update(run, status="failed", owner=None, error=error, crashes=0)
    entries.note(tx, run.run_id, "failed", error=error)


def retry_later(tx: Transaction, run: Run, retry: Retry, retry_after: float = 0) -> None:
    """Schedule a run's next try after a transient failure. If its tries are used up, it waits for a person."""
    if not run.agent:
        return  # No worker can take an unnamed run, so anyone following its events would wait for ever.
    delay = retry.delay(run.failures + 1)
    tx.update(run, failures=0 if delay is None else run.failures + 1)
    if delay is not None:
        delay = max(delay, min(retry_after, _LONGEST_RETRY_AFTER))
        family.make_due(tx, run, clock.stamp(tx.now + timedelta(seconds=delay)))


@overlooks_damage
def fail_damaged(tx: Transaction, run_id: str, error: str) -> None:
    """Fail a run that is too damaged to be claimed. No retry can mend it, so it waits for a person."""
    run = entries.run_of(tx, run_id)
    if (run.due_at or run.stranded) and not (run.is_over or tx.is_alive(run.owner)):
        tx.update(run, status="failed", owner=None, error=error, due_at=None, stranded=0)
        entries.note(tx, run_id, "failed", error=error)


def fail_interrupted(tx: Transaction, run_id: str, error: str, retry: Retry) -> None:
    """Count an interruption as a failure, because it may recur at the same place and so must use up retries."""
    run = entries.run_of(tx, run_id)
    if run.status == "running" and not run.owner:
        entries.note(tx, run_id, "failed", error=error)
        retry_later(tx, tx.update(run, status="failed", error=error, due_at=None), retry)
