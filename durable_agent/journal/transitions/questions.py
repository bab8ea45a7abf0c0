"""Transitions that ask a person, and that take the answer."""

from typing import NamedTuple

from durable_agent import clock, policy, transcript
from durable_agent.errors import DecisionError
from durable_agent.journal.queries import lookups
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.storage.db import Db
from durable_agent.journal.transitions import effects, permissions, rows
from durable_agent.policy import Effect
from durable_agent.records import DECISIONS, CallRef, Decision, Question, Reason
from durable_agent.text import storable
from durable_agent.transcript import Result

OPERATOR_SAYS = "The operator says: "


class Answer(NamedTuple):
    decision: Decision
    result: Result | None
    message: str | None
    by: str | None
    note: str | None


def ask(db: Db, about: CallRef, reason: Reason, detail: str, covers: str) -> None:
    """Open a question about whether a call may run."""
    wait_on(db, about, _open(db, about, reason, detail, covers=covers))


def ask_about_doubt(db: Db, asker: CallRef, effect: Effect, detail: str) -> None:
    """Open a question, or join the one that is open. A doubt has one question, whichever call meets it."""
    about = effect.call or asker
    found = db.one(
        "SELECT id, reason, detail FROM questions WHERE run_id = :run_id AND seq = :seq AND decision IS NULL",
        **about._asdict(),
    )
    if found and found[1] != "unknown-outcome":
        # An answer to the old question would have been given without knowing this.
        rows.close_question(db, about)
        found = None
    if found and not found[2].startswith(storable(detail)):
        db.run("UPDATE questions SET detail = :detail WHERE id = :id", id=found[0], detail=storable(detail))
    wait_on(db, asker, found[0] if found else _open(db, about, "unknown-outcome", detail, doubted=effect))


def _open(
    db: Db, about: CallRef, reason: Reason, detail: str, covers: str | None = None, doubted: Effect | None = None
) -> int:
    (number,) = db.one(
        """INSERT INTO questions (run_id, seq, reason, work, idempotency_key, detail, covers, asked_at)
        VALUES (:run_id, :seq, :reason, :work, :idempotency_key, :detail, :covers, :now) RETURNING id""",
        **about._asdict(),
        reason=reason,
        work=doubted and doubted.key,
        idempotency_key=doubted and doubted.provider_key,
        detail=storable(detail),
        covers=covers,
        now=clock.stamp(),
    )
    return int(number)


def wait_on(db: Db, waiter: CallRef, question_id: int) -> None:
    db.run(
        "INSERT INTO waiters (run_id, seq, question_id) VALUES (:run_id, :seq, :id) ON CONFLICT DO NOTHING",
        **waiter._asdict(),
        id=question_id,
    )


def predates(db: Db, question_id: int, call: CallRef) -> bool:
    """Whether the question was asked before this call was first attempted."""
    sql = """SELECT 1 FROM questions q, entries e
        WHERE q.id = :id AND e.run_id = :run_id AND e.seq = :seq AND q.asked_at <= e.started_at"""
    return bool(db.one(sql, id=question_id, **call._asdict()))


def resolve(db: Db, question_id: int, answer: Answer, tenant: Tenant) -> Question:
    question, key, earlier, earlier_by = lookups.question(db, question_id, tenant)
    about, choices = CallRef(question.run_id, question.seq), DECISIONS[question.reason]
    if answer.decision not in choices:
        raise DecisionError(
            f"Question {question_id} ({question.reason}) takes {', '.join(choices)}; not {answer.decision}."
        )
    if earlier:
        _check_same(db, question, answer, earlier, earlier_by)
        return question

    ended = [about]
    if question.reason == "unknown-outcome":
        effect = effects.current(db, key)
        if effect.lost and not policy.can_answer(effect, answer.decision):
            raise DecisionError(
                f"Question {question_id} cannot be answered {answer.decision!r} yet: {effect.owner} may be executing "
                f"the attempt until its deadline, {clock.stamp(effect.deadline)}. Answer after that."
            )
        if not policy.can_answer(effect, answer.decision):
            raise DecisionError(
                f"Question {question_id} cannot be answered yet: an attempt is still running in {effect.owner}. "
                "Wait for it to end, or end that process."
            )
        effect = effects.apply(db, effect, policy.ANSWERS[answer.decision])
        if lookups.run(db, question.run_id, ...).status == "cancelled":
            effects.apply(db, effect, policy.CallDropped(about))
        if answer.decision in ("skip", "abandon"):
            ended += _twins(db, question_id, key, about)
    elif answer.decision == "approve":
        permissions.approve(db, question)

    rows.wake_waiters(db, about)
    db.run(
        """UPDATE questions SET decision = :decision, message = :message, note = :note, decided_by = :by,
            decided_at = :now WHERE id = :id""",
        id=question_id,
        decision=answer.decision,
        message=answer.message,
        note=answer.note,
        by=answer.by,
        now=clock.stamp(),
    )
    rows.note(
        db, about.run_id, "decision", call=about.seq, question=question_id, decision=answer.decision, by=answer.by
    )
    if answer.message:
        for ref in ended:
            rows.leave_word(db, ref, OPERATOR_SAYS + answer.message)
    if answer.decision == "deny" and permissions.repeats_what_is_done(db, question):
        # Told only of the denial, the model would take the effect for missing, and say so or try other words.
        rows.leave_word(db, about, "An earlier call like it was carried out.")
    if outcome := _outcome(answer):
        for ref in ended:
            rows.end_call(db, ref, outcome)
            rows.close_question(db, ref)
    return question


def _check_same(db: Db, question: Question, answer: Answer, earlier: str, by: str | None) -> None:
    if earlier == "closed":
        raise DecisionError(f"Question {question.id} no longer needs an answer. Look at run {question.run_id!r} again.")
    recorded = rows.load_call(db, CallRef(question.run_id, question.seq)).result
    other_result = answer.result is not None and answer.result != recorded
    if earlier != answer.decision or other_result:
        who = f" by {by}" if by else ""
        how = " with another result" if earlier == answer.decision else ""
        raise DecisionError(f"Question {question.id} was already answered {earlier!r}{who}{how}. That decision stands.")


def _twins(db: Db, question_id: int, key: str, about: CallRef) -> list[CallRef]:
    found = db.all(
        """SELECT w.run_id, w.seq FROM waiters w JOIN entries e ON e.run_id = w.run_id AND e.seq = w.seq
        WHERE w.question_id = :id AND e.work = :key AND e.category IS NULL""",
        id=question_id,
        key=key,
    )
    # A call from another thread may be another customer's. It is judged anew when its run goes on.
    return [CallRef(*row) for row in found if row != about and rows.share_a_thread(db, row[0], about.run_id)]


def _outcome(answer: Answer) -> transcript.Outcome | None:
    """None for the decisions after which the call is attempted."""
    if answer.decision == "done":
        return transcript.returned(answer.result, "" if answer.result else "An operator confirmed that this was done.")
    if answer.decision == "skip":
        return transcript.reported("not-run", "An operator confirmed that this did not happen, and skipped it.")
    if answer.decision == "abandon":
        return transcript.reported(policy.GIVEN_UP.category, policy.GIVEN_UP.message)
    if answer.decision == "deny":
        return transcript.reported("not-run", "An operator denied this call, so it was not run.")
    return None
