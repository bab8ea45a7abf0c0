"""The inbox: the open questions that match a person's filters."""

from typing import Any
from urllib.parse import urlencode

from starlette.responses import Response

from durable_agent import InvalidInputError
from durable_agent.inspector import filters
from durable_agent.inspector.filters import Count
from durable_agent.inspector.visit import Routes, Visit, link
from durable_agent.records import DECISIONS, Question

PAGE = 20
AT_ONCE = 500
"""The most questions that one confirmation lists."""
FILTERS = ("search", "reason", "tool", "agent", "thread", "tenant", "since", "until")


def inbox(visit: Visit) -> Response:
    journal, given, after = visit.journal, filters.given_for(visit, FILTERS), visit.number("after")
    # The overview reads every run and obeys no filter, so a filtered list leaves it out.
    overview = None if any(given.values()) else journal.overview(tenant=visit.user.tenant)
    view = {name: value for name, value in (given | {"after": after}).items() if value}
    values: dict[str, Any] = {
        "given": given,
        "view": urlencode(view),
        "overview": overview,
        "names": journal.names(tenant=visit.user.tenant),
        "reasons": DECISIONS,
        "at_once": AT_ONCE,
    }
    try:
        wanted = matching(visit, given)
        if overview is None:
            found, count = _filtered(visit, wanted, after)
        else:
            found, count = journal.pending(limit=PAGE + 1, after=after, **wanted), Count(overview.questions, True)
    except InvalidInputError as error:
        return visit.page("inbox.html", 400, refusal=str(error), **values)

    # Without the script, an answer loads this page again. The answered card then stays where it was.
    just_answered = visit.number("answered")
    numbers = {question.id for question in found[:PAGE]} | ({just_answered} if just_answered else set())
    return visit.page(
        "inbox.html",
        refusal=None,
        cards=[journal.evidence(number, tenant=visit.user.tenant) for number in sorted(numbers)],
        following=found[PAGE - 1].id if len(found) > PAGE else None,
        count=count,
        wanted=wanted,
        live=link(visit.request, "/", count=visit.text("count"), **view),
        **values,
    )


def _filtered(visit: Visit, wanted: dict[str, Any], after: int | None) -> tuple[list[Question], Count]:
    """Return the questions from this page on, and the number of matches on all pages.

    One query does both where it can, since a search has to read every question.
    """
    bound = None if visit.text("count") else AT_ONCE + 1
    counted = visit.journal.pending(limit=bound, **wanted)
    found = [question for question in counted if question.id > (after or 0)]
    if len(counted) != bound:
        return found, Count(len(counted), True)
    if len(found) <= PAGE:
        found = visit.journal.pending(limit=PAGE + 1, after=after, **wanted)
    return found, Count(AT_ONCE, False)


def matching(visit: Visit, given: filters.Given) -> dict[str, Any]:
    """Return the filters as arguments for `Journal.pending`."""
    since, until = filters.period(given)
    return {name: given[name] for name in ("search", "reason", "tool", "agent")} | {
        "thread_id": given["thread"],
        "tenant": filters.narrowed(visit, given["tenant"] or ...),
        "since": since,
        "until": until,
    }


def answered(visit: Visit) -> dict[str, Any]:
    """Return the template value for the question that was just answered.

    It is read from the journal, so that an address cannot fake the notice.
    """
    number = visit.number("answered")
    return {"answered": number and visit.journal.evidence(number, tenant=visit.user.tenant)}


ROUTES: Routes = [("GET", "/", inbox)]
