"""What a new step of a workflow inherits from the recorded steps that it may be a renamed copy of.

The engine finds those steps (see `engine/workflow/preparing.py`), and lists them in the new step's `unseen`. One of
them makes the new step ask if its effect would be repeated, or if a person has had a say about it. The new code may no
longer ask for approval, so nothing else would uphold that person's decision.
"""

from durable_agent.entries import CallEntry, Unseen
from durable_agent.journal.schema.rows import CALLS, LIKENESS_APPROVED, QuestionRow
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions import questions
from durable_agent.journal.transitions.precedents import NOT_HAPPENED, Precedent
from durable_agent.policy import Rules
from durable_agent.text import shorten

_DECIDED = {
    "approve": "approved",
    "deny": "denied",
    "skip": "skipped",
    "abandon": "abandoned",
    "retry": "ordered to be sent again",
}


def inherited(tx: Transaction, step: CallEntry, rules: Rules) -> list[Precedent]:
    """Return the recorded steps because of which a person must be asked before this one is attempted.

    They do not keep a keyed step from reusing an effect that is done, since that attempts nothing.
    """

    def may_be_repeated(earlier: CallEntry) -> bool:
        if earlier.undo == "undone" or earlier.waived >= LIKENESS_APPROVED:
            return False
        if earlier.category:
            return earlier.category not in NOT_HAPPENED
        # An open step may yet run. A key lets only one of the two act, and an approval has accepted that risk.
        return rules.on_repeat in ("ask", "run") and bool(earlier.attempts or not step.approved)

    def judge(marked: Unseen) -> Precedent | None:
        if not (earlier := tx.get(CALLS, marked.ref)):
            return None
        if marked.why == "renamed" and may_be_repeated(earlier):
            return Precedent(earlier.ref, "renamed", LIKENESS_APPROVED)
        # No waiver silences a decision, as one approval must not overrule the denials of several equal steps. Nor does
        # this approval waive an effect that is done, since the person is not told of a repeat.
        waiver = 0 if earlier.is_begun else LIKENESS_APPROVED
        return Precedent(earlier.ref, "decided", waiver) if decision(tx, earlier) else None

    return list(filter(None, tx.each([marked for marked in step.unseen_calls if marked.is_step], judge)))


def decision(tx: Transaction, step: CallEntry) -> str | None:
    """Return a sentence on what a person has decided about a step, or was asked to. Return None if there is nothing."""
    asked = filter(_is_about_running, questions.about(tx, step))
    last = max(asked, key=lambda one: (not one.decision, one.decided_at or "", one.id), default=None)
    subject = f"Step {step.step!r}" if step.step else "That call"
    if last and last.decision not in _DECIDED:
        state = "was never answered" if last.decision else "had no answer yet"
        return f"{subject} was put to a person in question {last.id}, which {state}"
    # A step has no question of its own if it shared the doubt of another call, or if a fork has copied it.
    if not (decided := last.decision if last else step.decision):
        return None
    edit = " with other arguments" if step.proposed and decided == "approve" else ""
    who = f" by {last.decided_by!r}" if last and last.decided_by else ""
    why = f", saying {shorten(last.message, 300)!r}" if last and last.message else ""
    return f"{subject} was {_DECIDED[decided]}{edit}{who}{why}"


def _is_about_running(question: QuestionRow) -> bool:
    if question.reason == "unknown-outcome":
        return question.decision in (None, *_DECIDED)
    return question.reason in ("approval", "repeat")
