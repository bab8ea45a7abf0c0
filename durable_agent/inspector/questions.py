"""The inbox, a question's evidence, and its answer."""

from typing import Any

from starlette.responses import RedirectResponse, Response

from durable_agent import DecisionError, InvalidInputError
from durable_agent.inspector.visit import Routes, Visit, link
from durable_agent.text import from_json

PAGE = 20


def inbox(visit: Visit) -> Response:
    tenant = visit.user.tenant
    found = visit.journal.pending(limit=PAGE + 1, after=visit.number("after"), tenant=tenant)
    return visit.page(
        "inbox.html",
        cards=[visit.journal.evidence(asked.id, tenant=tenant) for asked in found[:PAGE]],
        more=len(found) > PAGE,
        overview=visit.journal.overview(tenant=tenant),
        **answered(visit),
    )


def question(visit: Visit, refusal: str | None = None, status: int = 200, *, repeated: bool = False) -> Response:
    evidence = visit.journal.evidence(_id(visit), tenant=visit.user.tenant)
    return visit.page("question.html", status, evidence=evidence, refusal=refusal, repeated=repeated)


def answer(visit: Visit) -> Response:
    number, form, tenant = _id(visit), visit.form, visit.user.tenant
    decision: Any = form.get("decision")
    earlier = visit.journal.evidence(number, tenant=tenant).decision
    try:
        visit.journal.resolve(
            number,
            decision,
            result=_result(form),
            message=form.get("message") or None,
            note=form.get("note") or None,
            by=visit.user.name,
            tenant=tenant,
        )
    except DecisionError as error:
        return question(visit, str(error), 409)
    except InvalidInputError as error:
        return question(visit, str(error), 400)
    if earlier and (form.get("message") or form.get("note")):
        return question(visit, status=409, repeated=True)
    run_id = visit.text("run")
    return RedirectResponse(link(visit.request, "/run" if run_id else "/", id=run_id, answered=number), 303)


def answered(visit: Visit) -> dict[str, Any]:
    """The question that was just answered. It is read from the journal, so an address cannot fake the notice."""
    number = visit.number("answered")
    return {"answered": number and visit.journal.evidence(number, tenant=visit.user.tenant)}


def _id(visit: Visit) -> int:
    visit.id()
    return visit.number("id") or 0


def _result(form: dict[str, str]) -> Any:
    if not (text := form.get("result")):
        return None
    if form.get("decision") != "done":
        raise InvalidInputError("You gave a result, which fits only “It happened”. Clear it, or choose that answer.")
    if "json" not in form:
        return text
    try:
        return from_json(text)
    except ValueError as error:
        raise InvalidInputError(f"The result is not JSON: {error}. Correct it, or untick the box.") from error


ROUTES: Routes = [("GET", "/", inbox), ("GET", "/question", question), ("POST", "/answer", answer)]
