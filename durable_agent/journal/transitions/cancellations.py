"""Ending a run and its sub-agents for good, without losing a doubt."""

from durable_agent import clock, policy
from durable_agent.errors import RunConflictError
from durable_agent.journal.queries import lookups
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.storage.db import Db
from durable_agent.journal.transitions import effects, family, questions, rows
from durable_agent.records import CallRef


def cancel(db: Db, run_id: str, tenant: Tenant) -> None:
    """The owner, if there is one, stays until it notices: its effect in flight must still be recorded."""
    info = lookups.run(db, run_id, tenant)
    if info.status == "completed":
        raise RunConflictError(f"Run {run_id!r} has completed, so there is nothing to cancel.")
    for member in (run_id, *family.below(db, run_id)):
        _cancel(db, member, lookups.run(db, member, ...).status)
    if info.status != "cancelled":
        family.wake(db, info.parent_run_id)


def _cancel(db: Db, run_id: str, status: str) -> None:
    if status == "completed":
        return
    if status == "cancelled":
        ask_about_doubts(db, run_id)  # Its owner may have died since.
        return
    db.run("UPDATE runs SET status = 'cancelled', due_at = NULL, stranded = 0 WHERE run_id = :run_id", run_id=run_id)
    db.run("DELETE FROM waiters WHERE run_id = :run_id", run_id=run_id)
    db.run(
        """UPDATE questions SET decision = 'closed', decided_at = :now
        WHERE run_id = :run_id AND decision IS NULL AND reason <> 'unknown-outcome'""",
        run_id=run_id,
        now=clock.stamp(),
    )
    ask_about_doubts(db, run_id)
    rows.note(db, run_id, "cancelled")


def ask_about_doubts(db: Db, run_id: str) -> None:
    """Nothing will resume a cancelled run, so its doubts would otherwise never reach a person."""
    sql = "SELECT seq, work, attempts FROM entries WHERE run_id = :run_id AND category IS NULL AND work IS NOT NULL"
    for seq, key, attempts in db.all(sql, run_id=run_id):
        ref = CallRef(run_id, seq)
        effect = effects.apply(db, effects.current(db, key), policy.CallDropped(ref))
        # Also of an attempt in flight, since its process may yet die. A definite outcome closes the question.
        if effect.unsettled and attempts:
            questions.ask_about_doubt(db, ref, effect, effect.why or "its last attempt was still running")
