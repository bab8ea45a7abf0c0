"""The forms that act on a run: send it a message, deliver a result, fork it, and cancel it with or without undo."""

import secrets
from bisect import bisect_left
from typing import Any

from starlette.responses import RedirectResponse, Response

from durable_agent import InvalidInputError, RunConflictError, forms
from durable_agent.inspector.states import may_stand
from durable_agent.inspector.visit import Routes, Visit, link
from durable_agent.records import RESUMABLE, Note, RunInfo
from durable_agent.text import from_json

_LISTED = 20
_RUNS_READ = 20
_POINTS = 200


def offered(visit: Visit, run: RunInfo, notes: list[Note], *, may_have_effects: bool) -> dict[str, Any]:
    """Return the values that decide which controls a run's page offers to this user."""
    can_act = visit.can_answer and not run.removed and not run.is_undoing
    can_cancel = can_act and not _is_over(run)
    takes_messages = can_cancel and run.kind == "agent"
    # The message form has a random id, which the page's live updates send back. An update therefore neither replaces
    # the form nor removes it while somebody is typing.
    form = visit.text("form") or (secrets.token_urlsafe(9) if takes_messages else None)
    own = [note for note in notes if note.kind == "message" and (note.data["id"] or "").startswith(_sender(visit))]
    return {
        "form": form if visit.can_answer else None,
        "takes_messages": takes_messages,
        "sent": len(own),
        "can_cancel": can_cancel,
        "can_undo": can_act and _is_root(run) and (can_cancel or may_have_effects),
        "can_fork": can_act and _is_root(run),
    }


def send(visit: Visit) -> Response:
    """Send the text of the message form to the run."""
    run_id, tenant, text = visit.id(), visit.user.tenant, visit.form.get("text", "")
    # A form that is sent twice makes one message. After the Back button the same form may have other text, which makes
    # a new message.
    message_id = _sender(visit) + forms.digest(forms.exact([visit.form.get("form"), text]))[:24]

    def refused(status: int, why: str, *, can_retry: bool = False) -> Response:
        run = visit.journal.run(run_id, tenant=tenant)
        return visit.page("unsent.html", status, run=run, why=why, can_retry=can_retry)

    if not text:
        return refused(400, "It is empty. Write what the agent should know.", can_retry=True)
    try:
        is_sent = visit.journal.send(run_id, text, id=message_id, tenant=tenant)
    except InvalidInputError as error:
        return refused(400, str(error), can_retry=True)
    except RunConflictError as error:
        return refused(409, str(error))
    if not is_sent:
        return refused(409, "The run has ended, so its model will read nothing more.")
    return _back_to(visit, run_id)


def delivery(visit: Visit, status: int = 200, *, refusal: str | None = None, is_delivered: bool = False) -> Response:
    """Show the form that delivers a result.

    It has a page of its own, where no live update can remove it when the wait ends.
    """
    run, name = visit.journal.run(visit.id(), tenant=visit.user.tenant), _name(visit)
    wait = next((w for w in visit.journal.waits(run.run_id, tenant=visit.user.tenant) if w.name == name), None)
    calls = visit.journal.timeline(wait.run_id, tenant=visit.user.tenant) if wait else []
    call = next((entry for entry in calls if wait and entry.seq == wait.seq), None)
    values = {"run": run, "name": name, "wait": wait, "call": call, "refusal": refusal, "is_delivered": is_delivered}
    return visit.page("deliver.html", status, **values)


def deliver(visit: Visit) -> Response:
    """Deliver the result in the form, and show whether the run accepted it."""
    run_id, name, tenant = visit.id(), _name(visit), visit.user.tenant
    try:
        is_delivered = visit.journal.deliver(run_id, name, _result(visit.form), tenant=tenant)
    except InvalidInputError as error:
        return delivery(visit, 400, refusal=str(error))
    if is_delivered:
        return delivery(visit, is_delivered=True)
    if _is_over(visit.journal.run(run_id, tenant=tenant)):
        return delivery(visit, 409, refusal="The run has ended.")
    why = "The run has a result of this name already, perhaps from your own first click, or the deadline has passed."
    return delivery(visit, 409, refusal=why)


def confirmation(visit: Visit, status: int = 200, *, refusal: str | None = None) -> Response:
    """Show what cancelling the run would do, without changing anything."""
    journal, tenant, undo = visit.journal, visit.user.tenant, bool(visit.text("undo"))
    run = journal.run(visit.id(), tenant=tenant)
    members = {run.run_id: run}
    for branch in journal.tree(run.run_id, tenant=tenant):
        if branch.run.parent_run_id in members:
            members[branch.run.run_id] = branch.run
    read = list(members)[:_RUNS_READ]
    effects = [call for run_id in read for call in journal.timeline(run_id, tenant=tenant) if may_stand(call)]
    effects.sort(key=lambda call: (call.started_at or run.created_at, call.seq), reverse=True)
    asked = journal.pending(run.run_id, limit=1000, tenant=tenant)
    return visit.page(
        "cancel.html",
        status,
        run=run,
        undo=undo,
        refusal=refusal,
        obstacle=_obstacle(run, undo),
        is_over=_is_over(run),
        can_undo=_is_root(run),
        members=members,
        unread_runs=len(members) - len(read),
        unfinished=sum(not _is_over(member) for member in members.values() if member is not run),
        closing=sum(question.reason != "unknown-outcome" for question in asked),
        effects=effects[:_LISTED],
        unlisted=len(effects[_LISTED:]),
    )


def cancel(visit: Visit) -> Response:
    try:
        visit.journal.cancel(visit.id(), undo=bool(visit.text("undo")), tenant=visit.user.tenant)
    except RunConflictError as error:
        return confirmation(visit, 409, refusal=str(error))
    return _back_to(visit, visit.id())


def fork_form(visit: Visit, status: int = 200, *, refusal: str | None = None) -> Response:
    """Show the form that forks a run, with the entries that a fork can start from."""
    run = visit.journal.run(visit.id(), tenant=visit.user.tenant)
    entries = visit.journal.timeline(run.run_id, tenant=visit.user.tenant)
    # Only the last call of a reply is offered. The journal refuses whatever else does not work, and says why.
    inner = {entry.seq - 1 for entry in entries if entry.tool and not entry.step}
    points = [entry for entry in entries if entry.kind != "model" and entry.status == "done" and entry.seq not in inner]
    at = min(bisect_left([entry.seq for entry in points], visit.number("at") or _seq(visit) or 1), len(points) - 1)
    listed = points[max(at - _POINTS // 2, 0) :][:_POINTS]
    return visit.page(
        "fork.html",
        status,
        run=run,
        refusal=refusal,
        can_fork=_is_root(run) and not (run.removed or run.is_undoing),
        points=listed,
        is_cut=len(listed) < len(points),
        chosen=points[at].seq if points else None,
        # The id is made with the form, so a form that arrives twice makes one fork.
        new_run_id=visit.form.get("new") or f"{run.run_id[:40]}-fork-{secrets.token_hex(3)}",
    )


def fork(visit: Visit) -> Response:
    try:
        made = visit.journal.fork(visit.id(), _seq(visit), visit.form.get("new", ""), tenant=visit.user.tenant)
    except (InvalidInputError, RunConflictError) as error:
        return fork_form(visit, 409 if isinstance(error, RunConflictError) else 400, refusal=str(error))
    return _back_to(visit, made.run_id)


def _seq(visit: Visit) -> int:
    """Return the entry number in the form, or 0 if there is none. No entry has the number 0."""
    typed = visit.form.get("seq", "")
    return int(typed) if typed.isdecimal() and len(typed) < 19 else 0


def _obstacle(run: RunInfo, undo: bool) -> str | None:
    """Return the reason why the run cannot be cancelled or undone, or None if it can."""
    if run.removed:
        return f"The run has been {run.removed}."
    if run.is_undoing:
        return "The run is cancelled already, and its effects are being undone."
    if undo:
        return None if _is_root(run) else "Only the run of an agent or a workflow can be undone, and only as a whole."
    return f"The run is {run.status}, so there is nothing to cancel." if _is_over(run) else None


def _is_over(run: RunInfo) -> bool:
    return run.status in ("completed", "cancelled")


def _is_root(run: RunInfo) -> bool:
    return run.kind in RESUMABLE and not run.parent_run_id


def _sender(visit: Visit) -> str:
    """Return the prefix of the ids of this user's messages."""
    return f"inspector-{forms.digest(visit.user.name)[:12]}-"


def _name(visit: Visit) -> str:
    if not (name := visit.text("name")):
        raise InvalidInputError("The address lacks the name of the result. Check that all of it was copied.")
    return name


def _result(form: dict[str, str]) -> Any:
    text = form.get("result") or None
    try:
        return from_json(text) if text and "json" in form else text
    except ValueError as error:
        raise InvalidInputError(f"It is not JSON: {error}. Correct it, or untick the box.") from error


def _back_to(visit: Visit, run_id: str) -> Response:
    return RedirectResponse(link(visit.request, "/run", id=run_id), 303)


ROUTES: Routes = [
    ("POST", "/send", send),
    ("GET", "/deliver", delivery),
    ("POST", "/deliver", deliver),
    ("GET", "/cancel", confirmation),
    ("POST", "/cancel", cancel),
    ("GET", "/fork", fork_form),
    ("POST", "/fork", fork),
]
