"""Recording which process is to *announce* a question, by calling `on_pause`, and whether it has done so."""

from collections.abc import Sequence

from durable_agent.journal.schema.rows import QUESTIONS
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.records import Question


def take_announcement(tx: Transaction, asked: Sequence[Question]) -> list[Question]:
    """Claim and return those of the questions that are open, unannounced, and not claimed by a live process."""

    def take(question: Question) -> Question | None:
        row = tx.get(QUESTIONS, (question.run_id, question.id))
        if not row or row.decision or row.announced or tx.is_alive(row.announcer):
            return None
        tx.update(row, announcer=tx.owner)
        return question

    return list(filter(None, tx.each(asked, take)))


def end_announcement(tx: Transaction, asked: Sequence[Question], succeeded: bool) -> None:
    """Give up the claim on these questions. If the announcement failed, another process can then make it."""
    for row in tx.each(asked, lambda question: tx.get(QUESTIONS, (question.run_id, question.id))):
        if row:
            tx.update(row, announcer=None, announced=int(succeeded))
