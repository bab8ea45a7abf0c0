"""Opening and closing questions, and the runs that wait for them. `answers.py` takes a person's answer."""

from collections.abc import Iterable
from typing import Any

from durable_agent import transcript
from durable_agent.entries import CallEntry, Outcome
from durable_agent.journal.schema.rows import (
    CALLS,
    OPEN_CALLS,
    OPEN_QUESTIONS,
    QUESTION_BY_ID,
    QUESTIONS,
    QUESTIONS_OF_CALL,
    WAITERS,
    WAITERS_OF_QUESTION,
    WAITERS_OF_RUN,
    QuestionRow,
    Waiter,
)
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions import entries, family
from durable_agent.policy import Effect
from durable_agent.records import CallRef, Reason
from durable_agent.text import storable

_BEHIND_A_QUESTION = transcript.reported(
    "not-run", "This call came after a question, whose answer may change it. Ask for it again if it is still wanted."
)


def by_id(tx: Transaction, question_id: int) -> QuestionRow | None:
    found = tx.find(QUESTION_BY_ID, question_id)
    return tx.get(QUESTIONS, (found[0].run_id, question_id)) if found else None


def about(tx: Transaction, call: CallEntry | None) -> list[QuestionRow]:
    """Return the questions about a call. The open one, if there is one, comes last.

    Sorting by id would not do that, because ids are allocated before all locks are held.
    """
    asked = tx.find(QUESTIONS_OF_CALL, call.ref) if call and call.questioned else []
    return sorted(asked, key=lambda question: not question.decision)


def open_about(tx: Transaction, ref: CallRef) -> QuestionRow | None:
    """Return the open question about a call, or None. A call has at most one."""
    asked = about(tx, tx.get(CALLS, ref))
    return asked[-1] if asked and not asked[-1].decision else None


def has_order_to_run(asked: Iterable[QuestionRow]) -> bool:
    """Return whether a person has answered any of these questions by saying that the call is to run."""
    return any(question.decision in ("approve", "retry") for question in asked)


def awaited_by(tx: Transaction, run_id: str) -> list[QuestionRow]:
    """Return the open questions about a run's calls, and those of other runs that it waits on, oldest first."""
    own = {question.id: question for question in tx.find(OPEN_QUESTIONS, run_id)}
    others = {waiter.question_id for waiter in tx.find(WAITERS_OF_RUN, run_id)} - own.keys()
    found = tx.each(others, lambda question_id: by_id(tx, question_id))
    return sorted([*own.values(), *(question for question in found if question and not question.decision)])


def ask(tx: Transaction, ref: CallRef, reason: Reason, detail: str, covers: str) -> None:
    """Open a question about whether a call may run."""
    tx.put(Waiter(*ref, _open(tx, ref, reason, detail, covers=covers).id))


def ask_for_input(tx: Transaction, ref: CallRef, text: str) -> None:
    """Open the question that a tool has returned, unless the call or its run has been stopped meanwhile."""
    call, run = tx.get(CALLS, ref), entries.run_of(tx, ref.run_id)
    if call and not call.category and not run.is_over and (call.undoes or not (run.undoing or run.unread)):
        close(tx, ref)
        ask(tx, ref, "input", entries.redacted(text, call), "{}")
        # A model that asks "Shall I pay?" and pays in one reply must hear the answer first.
        for later in () if call.step else tx.find(OPEN_CALLS, ref.run_id):
            if not later.attempts:
                close_and_end(tx, later, _BEHIND_A_QUESTION)


def ask_about_doubt(tx: Transaction, asker: CallRef, effect: Effect, detail: str) -> None:
    """Open a question, or join the one that is open. A doubt has one question, whichever call meets it."""
    ref = effect.call or asker
    question = open_about(tx, ref)
    if not (question and question.reason == "unknown-outcome"):
        close(tx, ref)  # An answer to an earlier question would have been given without knowing this.
        question = _open(tx, ref, "unknown-outcome", detail, effect=effect.key, idempotency_key=effect.provider_key)
        # `wait_on` is not used here. The new id changes each time that this transition is rerun, so looking it up would
        # cost each transition in the batch its own trip to the database.
        tx.put(Waiter(*asker, question.id))
        return
    if not question.detail.startswith(storable(detail)):
        tx.update(question, detail=detail)
    wait_on(tx, asker, question.id)


def _open(tx: Transaction, ref: CallRef, reason: Reason, detail: str, **more: Any) -> QuestionRow:
    tx.update(entries.call_at(tx, ref), questioned=1)
    return tx.put(QuestionRow(tx.new_question_id(), *ref, reason, storable(detail), tx.stamp, **more))


def wait_on(tx: Transaction, waiter: CallRef, question_id: int) -> None:
    """Record that a call waits on a question, so that its run is woken when the question is answered or closed."""
    if not tx.get(WAITERS, (*waiter, question_id)):
        tx.put(Waiter(*waiter, question_id))


def stop_waiting(tx: Transaction, run_id: str) -> None:
    for waiter in tx.find(WAITERS_OF_RUN, run_id):
        tx.delete(waiter)


def close(tx: Transaction, ref: CallRef, decision: str = "closed", by: str | None = None) -> None:
    """Close the open question about this call, if there is one, because it has stopped needing an answer."""
    if question := open_about(tx, ref):
        wake_waiters(tx, question)
        tx.update(question, decision=decision, decided_by=by, decided_at=tx.stamp)


def close_and_end(tx: Transaction, call: CallEntry, outcome: Outcome) -> CallEntry:
    """End a call, close its open question if it has one, and return the call."""
    close(tx, call.ref)
    return entries.end_call(tx, call.ref, outcome) or call


def wake_waiters(tx: Transaction, question: QuestionRow) -> None:
    """Wake the runs that have paused on this question, and the runs above them."""

    def wake(waiter: Waiter) -> None:
        if entries.run_of(tx, waiter.run_id).status == "paused" and tx.get(WAITERS, waiter):
            family.wake(tx, waiter.run_id)

    tx.each(tx.find(WAITERS_OF_QUESTION, question.id), wake)
