"""Transitions that begin and end the undoing of a run, or of a block of a workflow.

A run that is cancelled with `undo=True` is marked as `undoing` and made due. Until its effects are undone it is
running, paused or failed like any other run, so that workers recover it and page for it, and `prune` leaves it alone.
Only the runs below it are cancelled at once. All undos are calls of the run that does the undoing.
"""

from collections.abc import Sequence
from typing import Literal

from durable_agent import actions, policy, transcript
from durable_agent.entries import CallEntry, Entry
from durable_agent.errors import RunConflictError
from durable_agent.journal.queries import history
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.schema.rows import OPEN_CALLS
from durable_agent.journal.storage.batch import afterwards
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions import cancellations, effects, entries, family, questions, waits
from durable_agent.journal.transitions.entries import Tenure
from durable_agent.records import CallRef

_CHILD_STOPPED = transcript.reported(
    "unknown", "This was stopped before it finished, so that its work could be undone."
)
_UNWANTED = transcript.reported(actions.UNWANTED.category, actions.UNWANTED.message)


def request(tx: Transaction, run_id: str, tenant: Tenant) -> None:
    """Cancel the runs below this one, and queue this one to have its effects undone.

    A process that owns the run stays its owner until it notices, since it must still record its effect in flight.
    """
    run = entries.run_of(tx, run_id, tenant)
    if run.removed:
        raise RunConflictError(f"Run {run_id!r} has been {run.removed}, so nothing is left to undo it from.")
    if run.parent_run_id:
        raise RunConflictError(
            f"Run {run_id!r} is a sub-agent's, and the runs above it rely on what it did, so nothing was cancelled. "
            f"Cancel {run.root!r} with undo, which undoes its sub-agents' effects too."
        )
    if not run.undoing:
        cancellations.stop_asking(tx, run_id)
        tx.each(family.tree(tx, run)[1:], lambda member: cancellations.cancel_alone(tx, member))
        tx.update(run, status="running", undoing=1, error=None, stranded=0, asleep=0, crashes=0, failures=0)
        entries.note(tx, run_id, "undoing")
    if not run.undoing or run.status == "failed":
        family.make_due(tx, run, tx.stamp)


def stop_children(tx: Transaction, tenure: Tenure, positions: Sequence[int]) -> None:
    """Cancel the runs that these calls have started, so that none of them begins another effect."""
    entries.fence(tx, tenure)

    def stop(seq: int) -> None:
        if child := entries.call_at(tx, CallRef(tenure.run_id, seq)).child:
            members = family.tree(tx, entries.run_of(tx, child))
            tx.each(members, lambda member: cancellations.cancel_alone(tx, member))

    tx.each(positions, stop)


def stop_calls(tx: Transaction, tenure: Tenure, positions: Sequence[int]) -> dict[str, list[Entry]]:
    """End these calls and those of the runs below them, except for undos and for attempts that are not settled.

    Returns the calls as they now stand, with the prompt and the calls of each run below, by run.
    """
    stop_children(tx, tenure, positions)
    own = tx.each(positions, lambda seq: _stop(tx, entries.call_at(tx, CallRef(tenure.run_id, seq))))
    trees = tx.each(filter(None, (call.child for call in own)), lambda top: family.tree(tx, entries.run_of(tx, top)))
    below = [member for tree in trees for member in tree]
    unfinished = (member.run_id for member in below if member.status != "completed")
    tx.each(unfinished, lambda run_id: tx.each(tx.find(OPEN_CALLS, run_id), lambda call: _stop(tx, call)))
    run_ids = [member.run_id for member in below]
    return afterwards(lambda db: {tenure.run_id: list[Entry](own)} | history.prompts_and_calls(db, run_ids))


def _stop(tx: Transaction, call: CallEntry) -> CallEntry:
    """End one open call and return it, unless it is an undo or has an attempt that must be settled first."""
    if call.category or call.undoes:
        return call
    if call.waiting:
        outcome = waits.outcome(tx, call) or waits.cut_short(call)
    elif call.child:
        outcome = _CHILD_STOPPED
    else:
        outcome = _UNWANTED
        if call.effect:
            effect = effects.current(tx, call.effect)
            if effect.unsettled and (effect.call == call.ref or call.undo == "stand-in"):
                return call
            effects.apply(tx, effect, policy.CallDropped(call.ref))
    return questions.close_and_end(tx, call, outcome)


def mark(
    tx: Transaction, tenure: Tenure, refs: Sequence[CallRef], why: Literal["standing", "kept", "undone-block"]
) -> None:
    """Record that the undoing is finished with these calls. A call that is undone is marked by its undo instead."""
    entries.fence(tx, tenure)
    tx.each(refs, lambda ref: tx.update(entries.call_at(tx, ref), undo=why))


def finish(tx: Transaction, tenure: Tenure, summary: str) -> None:
    """Mark the run as cancelled. Every later caller is told the `summary` of what was undone and what still stands."""
    run = entries.fence(tx, tenure)
    questions.stop_waiting(tx, run.run_id)
    tx.update(run, status="cancelled", undoing=0, owner=None, due_at=None, error=summary, crashes=0, stranded=0)
    entries.note(tx, run.run_id, "cancelled")
