"""Approving a call with different arguments from those that it was made with.

From then on the call's `args` are the person's, and it is planned and checked like any other call. `proposed` keeps
what the model or the workflow asked for, which is what its history shows and what a replay is matched with.
"""

from typing import Any

from durable_agent import forms, transcript
from durable_agent.credentials import REDACTED
from durable_agent.entries import CallEntry
from durable_agent.errors import DecisionError
from durable_agent.journal.schema.rows import QuestionRow
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions import entries, permissions, questions
from durable_agent.text import shorten, storable, to_json
from durable_agent.transcript import arguments_of

_ABSENT: Any = object()


def approve(tx: Transaction, question: QuestionRow, given: str) -> None:
    """Approve the question's call with the `given` arguments, which are JSON and replace all of the call's own."""
    call = entries.call_at(tx, question.about)
    sent, typed = arguments_of(call.args), arguments_of(given)
    meant = _with_secrets(typed, transcript.shown(call.args, call.secrets)[0], sent, question.id)
    covers = question.covered
    if forms.exact(meant) == forms.exact(sent):
        permissions.approve(tx, question)
    else:
        # What the question said about duplicates and risks was about the old arguments. So this approval settles none
        # of it, and the changed call is asked about again if any of it still holds.
        covers = {"calls": covers.get("calls", []), "before": {"args": call.args, "covers": covers}}
        _change(tx, call, given if meant == typed else storable(to_json(meant)), approved="approval")
    tx.update(question, covers=storable(to_json(covers | {"edit": digest(given)})))


def digest(given: str) -> str:
    """Return the hash by which a second answer is recognised as having the same arguments."""
    return forms.digest(forms.exact(arguments_of(given)))


def take_back(tx: Transaction, call: CallEntry, problem: str) -> CallEntry:
    """Restore the previous arguments and ask the question again, because the tool rejects the person's arguments."""
    answered = [question for question in questions.about(tx, call) if "before" in question.covered]
    question = max(answered, key=lambda question: (question.decided_at or "", question.id))
    before = question.covered["before"]
    covers = before["covers"]
    why = covers.setdefault("detail", question.detail)
    tried = shorten(transcript.quoted(call.args, call.secrets), 1000)
    detail = f"{why}. It was approved with the arguments {tried}, which cannot be used. {problem.rstrip('.')}"
    call = _change(tx, call, before["args"], approved=None)
    questions.ask(tx, call.ref, question.reason, entries.redacted(detail, call), storable(to_json(covers)))
    return call


def _change(tx: Transaction, call: CallEntry, args: str, approved: str | None) -> CallEntry:
    proposed = None if args == call.as_proposed else call.as_proposed
    return tx.update(call, args=args, proposed=proposed, approved=approved, effect=None, generation=None)


def _with_secrets(typed: Any, shown: Any, sent: Any, question_id: int) -> Any:
    """Return the arguments that a person `typed`, with each secret's placeholder replaced by the secret.

    `sent` is the call's real arguments, and `shown` is the same with placeholders, which is what the person edited.
    """
    if shown is not _ABSENT and shown != sent and typed == shown:
        return sent
    if isinstance(typed, dict | list):
        places = dict(enumerate(typed)) if isinstance(typed, list) else typed
        # In a list of another length, nobody can tell which item a placeholder has come from.
        is_alike = type(shown) is type(sent) is type(typed) and (isinstance(typed, dict) or len(typed) == len(shown))
        known = (range(len(shown)) if isinstance(shown, list) else shown) if is_alike else ()
        parts = {
            at: _with_secrets(part, *((shown[at], sent[at]) if at in known else (_ABSENT, _ABSENT)), question_id)
            for at, part in places.items()
        }
        return list(parts.values()) if isinstance(typed, list) else parts
    if isinstance(typed, str) and REDACTED in typed and typed != sent:
        raise DecisionError(
            f"Question {question_id} was not answered: {shorten(typed, 100)!r} hides a secret, and has been changed or "
            "moved. Leave that value as it was shown, or give all of it."
        )
    return typed
