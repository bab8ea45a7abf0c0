"""Answers many questions at once: first a confirmation that lists them, and then a report on each.

The confirmation's form names every question that it lists, with the version that it showed. No filter is applied
again when the form comes back, so a question that was asked or changed in the meantime is never answered.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from starlette.responses import Response

from durable_agent import DecisionError, InvalidInputError, JournalError, RunNotFoundError
from durable_agent.inspector import filters, questions
from durable_agent.inspector.cards import Card
from durable_agent.inspector.visit import Routes, Visit
from durable_agent.records import DECISIONS, Evidence

_TICKED = re.compile(r"q([0-9]{1,18})")


class _Line(NamedTuple):
    """One line of the report: what became of a question. It has no `evidence` if the question could not be read."""

    number: int
    evidence: Evidence | None
    outcome: Literal["recorded", "already-answered", "left-open", "refused", "uncertain"]
    why: str = ""


def confirm(visit: Visit) -> Response:
    """List the questions that were ticked, or all that match the filters, for the person to confirm."""
    more = False
    if visit.text("all"):
        wanted = questions.matching(visit, filters.given_for(visit, questions.FILTERS))
        found = visit.journal.pending(limit=questions.AT_ONCE + 1, **wanted)
        numbers, more = [question.id for question in found[: questions.AT_ONCE]], len(found) > questions.AT_ONCE
    else:
        numbers = list(_ticked(visit.request.query_params))
    return _confirmation(visit, numbers, more=more)


def answer(visit: Visit) -> Response:
    """Answer each ticked question of the confirmation, and show the report."""
    form, ticked = visit.form, _ticked(visit.form)
    if refusal := _refusal(form, ticked):
        listed = _ticked({f"q{number}": "" for number in form.get("listed", "").split()})
        return _confirmation(visit, list(listed | ticked), refusal=refusal)
    lines: list[_Line] = []
    is_down = False
    for number, version in ticked.items():
        if is_down:  # Each further try could wait as long for the journal as the one that failed.
            lines.append(_Line(number, None, "left-open", "It was not tried, since the journal is unavailable."))
            continue
        try:
            lines.append(_answer_one(visit, number, version))
        except JournalError:
            is_down = True
            lines.append(_Line(number, None, "uncertain", "The journal failed. It is safe to send the form again."))
    return visit.page("report.html", lines=lines, given=_filters(visit))


def _refusal(form: dict[str, str], ticked: dict[int, str]) -> str | None:
    if not ticked:
        return "No question is ticked."
    if not any(form.get(f"decision-{reason}") for reason in DECISIONS):
        return "Choose an answer below the questions that it is for."
    if form.get("decision-input") and not form.get("result"):
        return "The answer is empty. Type it, and send it again."
    if form.get("result") and not form.get("decision-input"):
        return "You typed an answer. Choose “Answer” to give it, or clear it."
    return None


def _answer_one(visit: Visit, number: int, version: str) -> _Line:
    form, evidence = visit.form, None
    try:
        card = visit.cards.read(number)
        evidence = card.evidence
        decision: Any = form.get(f"decision-{evidence.question.reason}")
        if not decision and not evidence.decision:
            return _Line(number, evidence, "left-open", "You chose no answer for it.")
        if not decision:
            return _Line(number, evidence, "already-answered")
        if decision == "retry" and card.is_stopped and not evidence.decision:
            return _Line(number, evidence, "refused", "Its run was cancelled, so the call cannot run again.")
        visit.journal.resolve(
            number,
            decision,
            result=form.get("result") if decision == "answer" else None,
            message=form.get("message") or None,
            note=form.get("note") or None,
            by=visit.user.name,
            version=version,
            tenant=visit.user.tenant,
        )
    except (DecisionError, InvalidInputError, RunNotFoundError) as error:
        return _Line(number, evidence, "refused", str(error))
    return _Line(number, evidence, "already-answered" if evidence.decision else "recorded")


def _confirmation(visit: Visit, numbers: list[int], *, more: bool = False, refusal: str | None = None) -> Response:
    groups: dict[str, list[Card]] = {reason: [] for reason in DECISIONS}
    left_out = []
    for number in numbers:
        try:
            card = visit.cards.read(number)
        except DecisionError:
            left_out.append((number, "does not exist any more"))
            continue
        if card.evidence.decision:
            left_out.append((number, "has been settled"))
        elif not card.fits:
            left_out.append((number, "is too long for a list, and is answered on its own page"))
        else:
            groups[card.evidence.question.reason].append(card)
    return visit.page(
        "confirm.html",
        400 if refusal else 200,
        groups={reason: cards for reason, cards in groups.items() if cards},
        listed=[card.evidence.question.id for cards in groups.values() for card in cards],
        left_out=left_out,
        more=more,
        refusal=refusal,
        given=_filters(visit),
    )


def _filters(visit: Visit) -> filters.Given:
    """Return the filters of the inbox that the person came from, for the link back to it."""
    return filters.given_for(visit, questions.FILTERS)


def _ticked(fields: Mapping[str, str]) -> dict[int, str]:
    """Return the version of each question whose box was ticked, by id and oldest first."""
    found = {int(match[1]): version for name, version in fields.items() if (match := _TICKED.fullmatch(name))}
    if len(found) > questions.AT_ONCE:
        raise InvalidInputError(f"At most {questions.AT_ONCE} questions are answered at once. Select fewer.")
    return dict(sorted(found.items()))


ROUTES: Routes = [("GET", "/several", confirm), ("POST", "/answer-several", answer)]
