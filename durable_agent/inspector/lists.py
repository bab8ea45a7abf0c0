"""The pages that look across runs: the list of runs, the list of calls, and the statistics of each tool."""

from collections import Counter, defaultdict
from typing import Any, get_args

from starlette.responses import Response

from durable_agent import InvalidInputError
from durable_agent.inspector import filters, states
from durable_agent.inspector.filters import Given
from durable_agent.inspector.visit import Routes, Visit
from durable_agent.records import CallRef, Category, Kind, Status, TimelineEntry

_PAGE = 50
_NEWEST_RUNS = 1000
"""The number of newest runs whose calls the Tools page counts.

If a search of runs finds nothing, the calls of these runs are searched too, in order to suggest the Calls page.
"""
_SHARED = ("search", "since", "until", "agent", "tool", "thread", "tenant")
_OUTCOMES = (*get_args(Category), "open")
_ONLY: dict[str, dict[str, bool]] = {
    "duplicates": {"duplicate": True},
    "no-duplicates": {"duplicate": False},
    "with-failed-attempts": {"has_failed_attempt": True},
}


def runs(visit: Visit) -> Response:
    given = filters.given_for(visit, (*_SHARED, "status", "kind"))
    frame = _frame(visit, given) | {"statuses": get_args(Status), "kinds": get_args(Kind)}
    try:
        shared = _shared(visit, given)
        wanted: dict[str, Any] = shared | {"status": given["status"], "kind": given["kind"]}
        found = visit.journal.runs(**wanted, before=visit.text("before"), limit=_PAGE + 1)
    except InvalidInputError as error:
        return visit.page("runs.html", 400, **frame, refusal=str(error))
    is_in_vain = given["search"] and not found and not visit.text("before")
    return visit.page(
        "runs.html",
        **frame,
        refusal=None,
        wanted=wanted,
        runs=found[:_PAGE],
        count=filters.count(visit, len(found), _PAGE, lambda most: visit.journal.count_runs(**wanted, at_most=most)),
        next=found[_PAGE - 1].run_id if found[_PAGE:] else None,
        in_calls=is_in_vain and visit.journal.calls(**shared, runs=_NEWEST_RUNS, limit=1),
        for_calls={name: given[name] for name in _SHARED},
    )


def calls(visit: Visit) -> Response:
    journal, given = visit.journal, filters.given_for(visit, (*_SHARED, "outcome", "only", "run", "runs"))
    frame = _frame(visit, given) | {"outcomes": _OUTCOMES, "only": _ONLY}
    try:
        wanted = _wanted_calls(visit, given)
        found = journal.calls(**wanted, before=_before(visit), limit=_PAGE + 1)
    except InvalidInputError as error:
        return visit.page("calls.html", 400, **frame, refusal=str(error))
    shown = found[:_PAGE]
    infos = {run_id: journal.run(run_id, tenant=visit.user.tenant) for run_id in {call.run_id for call in shown}}
    may_act = states.may_act(visit, ((call, infos[call.run_id]) for call in shown))
    fates = [states.fate(call, infos[call.run_id], (call.run_id, call.seq) in may_act) for call in shown]
    # A tally of one page among several could pass for the whole truth about an order.
    is_whole = len(found) <= _PAGE and not visit.text("before")
    return visit.page(
        "calls.html",
        **frame,
        refusal=None,
        wanted=wanted,
        rows=[(call, infos[call.run_id], fate) for call, fate in zip(shown, fates, strict=True)],
        count=filters.count(visit, len(found), _PAGE, lambda most: journal.count_calls(**wanted, at_most=most)),
        next=f"{shown[-1].seq}:{shown[-1].run_id}" if found[_PAGE:] else None,
        tally=_by_tool(shown, fates) if given["search"] and is_whole else {},
    )


def tools(visit: Visit) -> Response:
    stats = visit.journal.tool_stats(runs=_NEWEST_RUNS, tenant=visit.user.tenant)
    return visit.page("tools.html", stats=stats, window=_NEWEST_RUNS)


def _frame(visit: Visit, given: Given) -> dict[str, Any]:
    """Return the values that the filter form above a list needs."""
    return {"given": given, "names": visit.journal.names(tenant=visit.user.tenant)}


def _shared(visit: Visit, given: Given) -> dict[str, Any]:
    """Return the filters that runs and calls have in common, as arguments for the journal."""
    since, until = filters.period(given)
    tenant = filters.narrowed(visit, given["tenant"] or ...)
    same = {name: given[name] for name in ("search", "agent", "tool")}
    return same | {"thread_id": given["thread"], "since": since, "until": until, "tenant": tenant}


def _wanted_calls(visit: Visit, given: Given) -> dict[str, Any]:
    if (only := given["only"]) and only not in _ONLY:
        raise InvalidInputError(f"In the address, only must be one of {', '.join(_ONLY)}.")
    own = {"category": given["outcome"], "run_id": given["run"], "runs": visit.number("runs")}
    return _shared(visit, given) | own | (_ONLY[only] if only else {})


def _before(visit: Visit) -> CallRef | None:
    if not (text := visit.text("before")):
        return None
    seq, _, run_id = text.partition(":")
    if not (run_id and seq.isdecimal() and len(seq) < 10):
        raise InvalidInputError("The address does not say where this page begins. Check that all of it was copied.")
    return CallRef(run_id, int(seq))


def _by_tool(found: list[TimelineEntry], fates: list[str]) -> dict[str, Counter[str]]:
    """Count the calls' states for each tool, leaving out the tools that had neither a side effect nor a duplicate."""
    tally: dict[str, Counter[str]] = defaultdict(Counter)
    for call, fate in zip(found, fates, strict=True):
        tally[str(call.tool)][fate] += 1
    acting = {call.tool for call in found if call.idempotency_key or call.duplicate_of}
    return {tool: counts for tool, counts in tally.items() if tool in acting}


ROUTES: Routes = [("GET", "/runs", runs), ("GET", "/calls", calls), ("GET", "/tools", tools)]
