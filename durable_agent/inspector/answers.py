"""Shows one question on a page of its own, and records the answer to it."""

from typing import Any
from urllib.parse import parse_qsl

from starlette.responses import RedirectResponse, Response

from durable_agent import DecisionError, InvalidInputError
from durable_agent.inspector import cards
from durable_agent.inspector.visit import Routes, Visit, link
from durable_agent.text import from_json


def question(visit: Visit, refusal: str | None = None, status: int = 200, *, repeated: bool = False) -> Response:
    """Show one question.

    `refusal` says why an answer was not recorded. `repeated` is True if the same decision had been recorded before, so
    that this form's message and note were not.
    """
    evidence = visit.journal.evidence(_id(visit), tenant=visit.user.tenant)
    return visit.page("question.html", status, evidence=evidence, refusal=refusal, repeated=repeated)


def answer(visit: Visit) -> Response:
    """Record the answer in a question's form, and return to the page that it came from."""
    number, form, tenant = _id(visit), visit.form, visit.user.tenant
    decision: Any = form.get("decision")
    # This does not use `visit.cards`, whose cache would then show the answered question as it was before.
    card, shown = cards.Cards(visit.journal, tenant).read(number), form.get("version")
    try:
        visit.journal.resolve(
            number,
            decision,
            result=_result(form),
            args=_changed_args(form),
            message=form.get("message") or None,
            note=form.get("note") or None,
            by=visit.user.name,
            version=shown or None,
            tenant=tenant,
        )
    except DecisionError as error:
        return question(visit, str(error), 409)
    except InvalidInputError as error:
        # The form that comes back is for the present version, so this is the last chance to mention a change.
        has_changed = shown not in (None, card.version)
        return question(visit, str(error) + " The question has also changed, so read it again." * has_changed, 400)
    if card.evidence.decision and (form.get("message") or form.get("note")):
        return question(visit, status=409, repeated=True)
    if "in-place" in form:  # answers.js takes the answered card from this page.
        return question(visit)
    if run_id := visit.text("run"):
        return RedirectResponse(link(visit.request, "/run", id=run_id, answered=number), 303)
    view = dict(parse_qsl(form.get("view", ""))) | {"answered": number}
    return RedirectResponse(link(visit.request, "/", **view) + f"#question-{number}", 303)


def _id(visit: Visit) -> int:
    visit.id()
    return visit.number("id") or 0


def _result(form: dict[str, str]) -> Any:
    if not (text := form.get("result")):
        if form.get("decision") == "answer":
            raise InvalidInputError("The answer is empty. Type it, and send it again.")
        return None
    if form.get("decision") not in ("done", "answer"):
        raise InvalidInputError("You gave a result, which fits only “It happened”. Clear it, or choose that answer.")
    if "json" not in form:
        return text
    try:
        return from_json(text)
    except ValueError as error:
        raise InvalidInputError(f"The result is not JSON: {error}. Correct it, or untick the box.") from error


def _changed_args(form: dict[str, str]) -> dict[str, Any] | None:
    """Return the arguments that the person edited, or None if they left them as they were.

    The form's `shown` field has the digest of the arguments that the box was filled with.
    """
    if form.get("decision") != "approve" or not ("shown" in form or "args" in form):
        return None
    if not (text := form.get("args")):
        raise InvalidInputError("The box of arguments is empty. Give all the arguments, as a JSON object.")
    try:
        args = from_json(text)
    except ValueError as error:
        hint = ' JSON takes only straight quotes ("), not curly ones.' if "“" in text or "”" in text else ""
        raise InvalidInputError(f"The arguments are not JSON: {error}.{hint} Correct them, and try again.") from error
    if not isinstance(args, dict):
        raise InvalidInputError('The arguments must be a JSON object with all their names, as in {"amount": 15}.')
    return None if cards.digest(args) == form.get("shown") else args


ROUTES: Routes = [("GET", "/question", question), ("POST", "/answer", answer)]
