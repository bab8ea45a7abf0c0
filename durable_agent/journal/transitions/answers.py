"""The transition that takes a person's answer to a question."""

from typing import NamedTuple

from durable_agent import actions, clock, policy, transcript
from durable_agent.entries import DENIED, SKIPPED, CallEntry, Outcome, Result
from durable_agent.errors import DecisionError
from durable_agent.journal.queries import lookups
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.schema.rows import CALLS, WAITERS_OF_QUESTION, WAITS, QuestionRow, Waiter
from durable_agent.journal.storage.transaction import Transaction, overlooks_damage
from durable_agent.journal.transitions import edits, effects, entries, family, permissions, questions
from durable_agent.records import DECISIONS, CallRef, Decision, Question, is_completion

OPERATOR_SAYS = "The operator says: "


class Answer(NamedTuple):
    decision: Decision
    result: Result | None
    message: str | None
    by: str | None
    note: str | None
    args: str | None = None
    """The JSON of the arguments with which a person approves the call, if they are not the call's own."""
    version: str | None = None
    """The version of the question that the person saw."""


def resolve(tx: Transaction, question_id: int, answer: Answer, tenant: Tenant) -> Question:
    """Record a person's answer, and return the question. Giving the same answer again changes nothing."""
    # Abandoning needs no knowledge of the call, so it works even if the call cannot be decrypted.
    take = overlooks_damage(_resolve) if answer.decision == "abandon" else _resolve
    return take(tx, question_id, answer, tenant)


def _resolve(tx: Transaction, question_id: int, answer: Answer, tenant: Tenant) -> Question:
    question = questions.by_id(tx, question_id)
    if not question or tenant not in (..., entries.run_of(tx, question.run_id).tenant):
        raise lookups.no_such_question(question_id)
    call, choices = entries.call_at(tx, question.about), DECISIONS[question.reason]
    if answer.decision not in choices:
        raise DecisionError(
            f"Question {question_id} ({question.reason}) takes {', '.join(choices)}; not {answer.decision}."
        )
    if question.decision:
        _check_same(question, call, answer)
    else:
        _check_can_take(tx, question, call, answer)
        _apply(tx, question, answer)
    return _as_shown(tx, question)


def _as_shown(tx: Transaction, question: QuestionRow) -> Question:
    run, call = entries.run_of(tx, question.run_id), entries.call_at(tx, question.about)
    return lookups.question_of(question, run, call, tx.query(lookups.later_messages, question.id))


def _check_can_take(tx: Transaction, question: QuestionRow, call: CallEntry, answer: Answer) -> None:
    if answer.version is not None:
        _check_version(_as_shown(tx, question), answer.version)
    if answer.args and call.is_engines:
        raise DecisionError(
            f"Question {question.id} is about an undo, whose arguments come from the effect that it takes back. "
            "Approve it as it is, or deny it and undo the effect by hand."
        )
    if answer.args and is_completion(call):
        raise DecisionError(
            f"Question {question.id} asks whether its run may complete, so it has no arguments to change. "
            "Approve or deny it without any."
        )
    wait = tx.get(WAITS, call.ref) if question.reason == "input" else None
    if wait and wait.until and wait.until <= tx.stamp:
        raise DecisionError(f"Question {question.id} took answers until {wait.until}. Its run goes on without one.")


def _check_version(question: Question, shown: str) -> None:
    if shown.partition("_")[0] != question.version.partition("_")[0]:
        raise DecisionError(
            f"Question {question.id} has changed since it was shown, so it was not answered. Read it again."
        )
    if shown != question.version:
        raise DecisionError(
            f"The user has written again since question {question.id} was shown, so it was not answered. "
            "Read their message first."
        )


def _apply(tx: Transaction, question: QuestionRow, answer: Answer) -> None:
    about, (decision, _, message, by, note, args, _) = question.about, answer
    ended = [about]
    if question.reason == "unknown-outcome":
        _settle(tx, question, decision)
        if decision in ("skip", "abandon"):
            ended += _equal_calls(tx, question)
    elif args:
        edits.approve(tx, question, args)
    elif decision == "approve":
        permissions.approve(tx, question)
    if decision == "approve":
        tx.update(entries.call_at(tx, about), approved_by=by)

    questions.wake_waiters(tx, question)
    tx.update(question, decision=decision, message=message, note=note, decided_by=by, decided_at=tx.stamp)
    # The call's own arguments may change again, so the note keeps those that this approval was for.
    call = entries.call_at(tx, about)
    edit = {"args": transcript.shown(call.args, call.secrets)[0]} if call.proposed else {}
    entries.note(tx, about.run_id, "decision", call=about.seq, question=question.id, decision=decision, by=by, **edit)
    if message:
        for ref in ended:
            entries.leave_word(tx, ref, OPERATOR_SAYS + message)
    if decision == "deny" and permissions.repeats_what_is_done(tx, question):
        # Told only of the denial, the model would take the effect for missing, and say so or try other words.
        entries.leave_word(tx, about, "An earlier call like it was carried out.")
    if outcome := _outcome(answer):
        for ref in ended:
            entries.end_call(tx, ref, outcome)
            questions.close(tx, ref)


def _settle(tx: Transaction, question: QuestionRow, decision: Decision) -> None:
    """Apply a person's decision about a doubt to its effect."""
    effect = effects.current(tx, str(question.effect))
    if effect.lost and not policy.can_answer(effect, decision):
        raise DecisionError(
            f"Question {question.id} cannot be answered {decision!r} yet: {effect.owner} may be executing "
            f"the attempt until its deadline, {clock.stamp(effect.deadline)}. Answer after that."
        )
    if not policy.can_answer(effect, decision):
        raise DecisionError(
            f"Question {question.id} cannot be answered yet: an attempt is still running in {effect.owner}. "
            "Wait for it to end, or end that process."
        )
    effect = effects.apply(tx, effect, policy.ANSWERS[decision])
    run = entries.run_of(tx, question.run_id)
    if run.status == "cancelled" or (run.unread and not entries.call_at(tx, question.about).is_engines):
        effects.apply(tx, effect, policy.CallDropped(question.about))


def _check_same(question: QuestionRow, call: CallEntry, answer: Answer) -> None:
    """Raise unless this answer is the one that the question already has."""
    if question.decision == "closed":
        why = ", since a message from the user has ended its call" * call.is_overtaken
        raise DecisionError(
            f"Question {question.id} no longer needs an answer{why}. Look at run {question.run_id!r} again."
        )
    has_other_args = question.covered.get("edit") != (answer.args and edits.digest(answer.args))
    if question.decision != answer.decision or answer.result not in (None, call.result) or has_other_args:
        who = f" by {question.decided_by}" if question.decided_by else ""
        other = "other arguments" if has_other_args else "another result"
        how = f" with {other}" if question.decision == answer.decision else ""
        raise DecisionError(
            f"Question {question.id} was already answered {question.decision!r}{who}{how}. That decision stands."
        )


def _equal_calls(tx: Transaction, question: QuestionRow) -> list[CallRef]:
    """Return the other calls of the thread that wait for the same doubt, and so end in the same way."""

    def sharing(waiter: Waiter) -> CallRef | None:
        call = tx.get(CALLS, (waiter.run_id, waiter.seq))
        if not call or call.category or call.effect != question.effect or call.ref == question.about:
            return None
        # A call from another thread may be another customer's. It is judged anew when its run goes on.
        return call.ref if family.share_a_thread(tx, call.run_id, question.run_id) else None

    return list(filter(None, tx.each(tx.find(WAITERS_OF_QUESTION, question.id), sharing)))


def _outcome(answer: Answer) -> Outcome | None:
    """Return the outcome that the answer gives the call, or None if the call is now to be attempted."""
    if answer.decision == "done":
        return transcript.returned(answer.result, "" if answer.result else "An operator confirmed that this was done.")
    if answer.decision == "answer":
        return transcript.returned(answer.result)
    if answer.decision == "skip":
        return transcript.reported("not-run", SKIPPED)
    if answer.decision == "abandon":
        return transcript.reported(actions.GIVEN_UP.category, actions.GIVEN_UP.message)
    if answer.decision == "deny":
        return transcript.reported("not-run", DENIED)
    return None
