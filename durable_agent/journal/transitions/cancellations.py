"""Ending a run and its sub-agents for good, without losing a doubt."""

from durable_agent import policy
from durable_agent.entries import CallEntry
from durable_agent.errors import RunConflictError
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.schema.rows import OPEN_CALLS, OPEN_QUESTIONS, Run
from durable_agent.journal.storage.transaction import Transaction, overlooks_damage
from durable_agent.journal.transitions import effects, entries, family, questions


@overlooks_damage
def cancel(tx: Transaction, run_id: str, tenant: Tenant) -> None:
    """Cancel a run and the runs below it.

    A process that owns the run stays its owner until it notices, since it must still record its effect in flight.
    """
    run = entries.run_of(tx, run_id, tenant)
    if run.status == "completed":
        raise RunConflictError(f"Run {run_id!r} has completed, so there is nothing to cancel.")
    if run.undoing:
        return  # The run is cancelled already, and a second request must not stop its undos.
    tx.each(family.tree(tx, run), lambda member: cancel_alone(tx, member))
    if run.status != "cancelled" and run.parent_run_id:
        family.wake(tx, run.parent_run_id)


def cancel_alone(tx: Transaction, run: Run) -> None:
    """Cancel one run without its sub-agents, unless it has completed."""
    if run.status == "completed":
        return
    if run.status == "cancelled":
        ask_about_doubts(tx, run.run_id)  # Its owner may have died since.
        return
    tx.update(run, status="cancelled", due_at=None, stranded=0)
    stop_asking(tx, run.run_id)
    ask_about_doubts(tx, run.run_id)
    entries.note(tx, run.run_id, "cancelled")


def stop_asking(tx: Transaction, run_id: str) -> None:
    """Close the questions about whether the run's calls may run. Those about doubts stay."""
    questions.stop_waiting(tx, run_id)
    for question in tx.find(OPEN_QUESTIONS, run_id):
        if question.reason != "unknown-outcome":
            tx.update(question, decision="closed", decided_at=tx.stamp)


@overlooks_damage
def ask_about_doubts(tx: Transaction, run_id: str) -> None:
    """Open a question for each doubt of a cancelled run. Nothing will resume the run, so nothing else would ask."""

    def ask(call: CallEntry) -> None:
        effect = effects.apply(tx, effects.current(tx, str(call.effect)), policy.CallDropped(call.ref))
        # An attempt in flight gets a question too, since its process may yet die. A definite outcome closes it.
        if effect.unsettled and call.attempts:
            questions.ask_about_doubt(tx, call.ref, effect, effect.why or "its last attempt was still running")

    tx.each([call for call in tx.find(OPEN_CALLS, run_id) if call.effect], ask)
