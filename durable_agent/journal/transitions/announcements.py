"""Which process tells `on_pause` about a question, and whether one has."""

from collections.abc import Sequence

from durable_agent.journal.schema.rows import QUESTIONS
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.records import Question


def take_announcement(tx: Transaction, asked: Sequence[Question]) -> list[Question]:
    """Those of the questions that this process is now to announce."""

    def take(question: Question) -> Question | None:
        row = tx.get(QUESTIONS, (question.run_id, question.id))
        if not row or row.decision or row.announced or tx.is_alive(row.announcer):
            return None
        tx.update(row, announcer=tx.owner)
        return question

    return list(filter(None, tx.each(asked, take)))


def end_announcement(tx: Transaction, asked: Sequence[Question], succeeded: bool) -> None:
    for row in tx.each(asked, lambda question: tx.get(QUESTIONS, (question.run_id, question.id))):
        if row:
            tx.update(row, announcer=None, announced=int(succeeded))
