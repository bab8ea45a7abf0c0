"""The pages that only read: runs, one run, one entry, a thread and the tools."""

from bisect import bisect_left
from datetime import timedelta
from types import EllipsisType
from typing import Any, get_args

from starlette.exceptions import HTTPException
from starlette.responses import Response

from durable_agent import clock, commands
from durable_agent.commands import app_words
from durable_agent.inspector import questions, waterfall
from durable_agent.inspector.visit import Routes, Visit, link
from durable_agent.records import Kind, Status, Wait

_RUNS = 50
_TURNS = 10
_ROWS = 400
_BRANCHES = 200
_PERIODS = {"hour": timedelta(hours=1), "day": timedelta(days=1), "week": timedelta(7), "month": timedelta(30)}
_FILTERS = ("search", "status", "period", "kind", "agent", "tool", "thread", "tenant")


def runs(visit: Visit) -> Response:
    given: dict[str, Any] = {name: (visit.text(name) or "").strip() or None for name in _FILTERS}
    if given["period"] not in (None, *_PERIODS):
        raise HTTPException(400, f"In the address, period must be one of {', '.join(_PERIODS)}.")
    found = visit.journal.runs(
        search=given["search"],
        status=given["status"],
        since=given["period"] and clock.now() - _PERIODS[given["period"]],
        kind=given["kind"],
        agent=given["agent"],
        tool=given["tool"],
        thread_id=given["thread"],
        tenant=_tenant(visit, given["tenant"] or ...),
        before=visit.text("before"),
        limit=_RUNS + 1,
    )
    choices = {"statuses": get_args(Status), "kinds": get_args(Kind), "periods": _PERIODS}
    return visit.page("runs.html", runs=found[:_RUNS], more=len(found) > _RUNS, given=given, **choices)


def run(visit: Visit) -> Response:
    journal, run_id, tenant = visit.journal, visit.id(), visit.user.tenant
    # The status is read first: a page that calls the run finished, and so stops updating, holds all of it.
    info = journal.run(run_id, tenant=tenant)
    entries = journal.timeline(run_id, tenant=tenant)
    asked = journal.pending(run_id, limit=questions.PAGE + 1, tenant=tenant)
    attempts, notes = journal.attempts(run_id, tenant=tenant), journal.notes(run_id, tenant=tenant)
    rows = waterfall.rows(entries, attempts, notes, clock.now() if info.status == "running" else None)

    start = max(len(rows) - _ROWS, 0)
    if (first := visit.number("from")) is not None:
        start = min(first, len(rows))
    elif seq := visit.number("at"):
        start = min(start, bisect_left([row.seq for row in rows], seq))
    # Twice a page, so that a live run has room to grow below its reader.
    shown = rows[start : start + 2 * _ROWS]
    tree = journal.tree(run_id, tenant=tenant)
    root = tree[0].run
    # Once a run is due, at least one of its waits is over, and the journal does not say which.
    waits = journal.waits(root.run_id, tenant=tenant) if root.status == "paused" and not root.is_due else []
    over = info.status in ("completed", "cancelled") and not asked and all(e.status != "in-flight" for e in entries)
    # A run is crashed as soon as its process has lost its session, though that process may still finish an effect.
    in_flight = journal.overview(tenant=info.tenant).in_flight if info.status == "crashed" else []
    members = {branch.run.run_id for branch in tree}
    # A workflow may have thousands of children. Each is also linked from the row of its step.
    own = next(at for at, branch in enumerate(tree) if branch.run.run_id == run_id)
    first_branch = 0 if own < _BRANCHES else own - _BRANCHES // 2
    again: dict[str, Any] = {"id": run_id, "from": start, "answered": visit.number("answered")}
    return visit.page(
        "run.html",
        run=info,
        in_flight=[effect for effect in in_flight if effect.fate and effect.run_id in members],
        cards=[journal.evidence(question.id, tenant=tenant) for question in asked[: questions.PAGE]],
        more=len(asked) > questions.PAGE,
        rows=shown,
        scale=waterfall.Scale(shown),
        start=start,
        total=len(rows),
        earlier=max(start - 2 * _ROWS, 0),
        steps=sum(entry.kind == "model" for entry in entries),
        calls=sum(entry.kind == "tool" for entry in entries),
        usage=tree[own].usage,
        tree=tree[first_branch : first_branch + _BRANCHES],
        family=len(tree),
        undone=sum(entry.undo == "undone" for entry in entries),
        standing=[entry for entry in entries if entry.undo in ("standing", "unknown")],
        started=entries[0] if entries and entries[0].args is not None else None,
        returned=next((note for note in notes if note.kind == "output"), None),
        root=root,
        asked_above=root.run_id != run_id and bool(journal.pending(root.run_id, limit=1, tenant=tenant)),
        waits=[(wait, _delivery(visit, wait)) for wait in waits],
        output=entries[-1] if entries and info.status == "completed" else None,
        resume=_command(visit, "resume", *app_words(), ids=[root.run_id]),
        live=None if over else link(visit.request, "/run", **again),
        **questions.answered(visit),
    )


def entry(visit: Visit) -> Response:
    seq = visit.number("seq")
    for found in visit.journal.timeline(visit.id(), tenant=visit.user.tenant):
        if found.seq == seq:
            return visit.page("entry.html", entry=found)
    for note in visit.journal.notes(visit.id(), tenant=visit.user.tenant):
        if note.seq == seq and note.kind == "output":
            output = {"run_id": visit.id(), "seq": seq, "kind": note.kind, "content": note.data["output"]}
            return visit.page("entry.html", entry=output | {"tool": None, "step": None})
    raise HTTPException(404, "The run has no such entry.")


def thread(visit: Visit) -> Response:
    thread_id, tenant = visit.id(), _tenant(visit, visit.text("tenant"))
    before = visit.text("before")
    found = visit.journal.runs(thread_id=thread_id, kind="agent", tenant=tenant, before=before, limit=_TURNS + 1)
    if not found and not visit.journal.runs(thread_id=thread_id, tenant=tenant, limit=1):
        raise HTTPException(404, f"There is no thread {thread_id!r}, or its runs were removed.")
    turns = [(info, visit.journal.timeline(info.run_id, tenant=tenant)) for info in reversed(found[:_TURNS])]
    return visit.page("thread.html", thread_id=thread_id, tenant=tenant, turns=turns, more=len(found) > _TURNS)


def tools(visit: Visit) -> Response:
    return visit.page("tools.html", stats=visit.journal.tool_stats(tenant=visit.user.tenant))


def _tenant(visit: Visit, asked: str | EllipsisType | None) -> str | EllipsisType | None:
    """An address can narrow what a user sees, and never widen it."""
    own = visit.user.tenant
    if own is not ... and isinstance(asked, str) and asked != own:
        raise HTTPException(404, "There is nothing here for your tenant.")
    return asked if own is ... else own


def _delivery(visit: Visit, wait: Wait) -> str | None:
    return wait.name and _command(visit, "deliver", ids=[wait.run_id, wait.name])


def _command(visit: Visit, *words: str, ids: list[str]) -> str | None:
    """None for a tenant's user, who has no shell there and should not learn where the journal is."""
    if visit.user.tenant is not ...:
        return None
    return commands.command(visit.journal.flag, *words, ids=ids)


ROUTES: Routes = [
    ("GET", "/runs", runs),
    ("GET", "/run", run),
    ("GET", "/entry", entry),
    ("GET", "/thread", thread),
    ("GET", "/calls", tools),
    ("GET", "/tools", tools),
]
