"""The pages of one run, one entry, one thread and an imported history."""

from bisect import bisect_left
from contextlib import suppress
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from durable_agent import DecisionError, clock, commands, wording
from durable_agent.commands import app_words
from durable_agent.inspector import controls, display, lists, questions, states, waterfall
from durable_agent.inspector.filters import narrowed
from durable_agent.inspector.visit import Routes, Visit, link
from durable_agent.records import Note, Origin, Question, RunInfo, TimelineEntry, Wait

_TURNS = 10
_ROWS = 400
_BRANCHES = 200
_INPUTS = 30


def run(visit: Visit) -> Response:
    """Show a run with its questions, its timeline, its sub-agents and its controls."""
    journal, run_id, tenant = visit.journal, visit.id(), visit.user.tenant
    # The status is read first. A page that shows the run as finished stops updating, so it must have all entries.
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
    # Up to two pages of rows are shown, so that a live run has room to grow below the reader's position.
    shown = rows[start : start + 2 * _ROWS]
    tree = journal.tree(run_id, tenant=tenant)
    root = tree[0].run
    # Once a run is due, at least one of its waits is over, and the journal does not say which.
    waits = journal.waits(root.run_id, tenant=tenant) if root.status == "paused" and not root.is_due else []
    over = info.status in ("completed", "cancelled") and not asked and all(e.status != "in-flight" for e in entries)
    # A run is crashed as soon as its process has lost its session, though that process may still finish an effect.
    needs_fates = info.status == "crashed" or any(states.depends_on_process(entry, info) for entry in entries)
    in_flight = journal.overview(tenant=info.tenant).in_flight if needs_fates else []
    members = {branch.run.run_id for branch in tree}
    # A workflow may have thousands of children. Each is also linked from the row of its step.
    own = next(at for at, branch in enumerate(tree) if branch.run.run_id == run_id)
    first_branch = 0 if own < _BRANCHES else own - _BRANCHES // 2
    read, unread = _messages(entries, notes)
    offered = controls.offered(
        visit, info, notes, may_have_effects=len(tree) > 1 or any(map(states.may_stand, entries))
    )
    again: dict[str, Any] = {"id": run_id, "from": start, "answered": visit.number("answered"), "form": offered["form"]}
    return visit.page(
        "run.html",
        run=info,
        in_flight=[effect for effect in in_flight if effect.fate and effect.run_id in members],
        cards=[journal.evidence(question.id, tenant=tenant) for question in asked[: questions.PAGE]],
        more=len(asked) > questions.PAGE,
        may_act={(effect.run_id, effect.seq) for effect in in_flight if effect.alive},
        controls=offered,
        history=_history(visit, info),
        read=read,
        unread=unread,
        is_ended=info.status == "cancelled" or info.is_undoing,
        by_seq={entry.seq: entry for entry in entries},
        inputs=_inputs(visit, run_id, shown, asked),
        origins=_origins(visit),
        models=list(dict.fromkeys(entry.model for entry in entries if entry.model)),
        rows=shown,
        scale=waterfall.Scale(shown),
        start=start,
        total=len(rows),
        earlier=max(start - 2 * _ROWS, 0),
        steps=sum(entry.kind == "model" for entry in entries),
        calls=sum(entry.kind == "tool" and entry.seq > (info.forked_at or 0) for entry in entries),
        usage=tree[own].usage,
        tree=tree[first_branch : first_branch + _BRANCHES],
        family=len(tree),
        forks=journal.forks(run_id, tenant=tenant),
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
    """Show one entry, message or output of a run in full."""
    seq = visit.number("seq")
    for found in visit.journal.timeline(visit.id(), tenant=visit.user.tenant):
        if found.seq == seq:
            so_far = [pair for at, pair in _origins(visit).items() if at <= found.seq] if found.model else []
            return visit.page("entry.html", entry=found, origin=so_far[-1] if so_far else None)
    for note in visit.journal.notes(visit.id(), tenant=visit.user.tenant):
        if note.seq == seq and note.kind in ("output", "message"):
            words = {"run_id": visit.id(), "seq": seq, "kind": note.kind, "content": wording.story(note)[0]}
            return visit.page("entry.html", entry=words | {"tool": None, "step": None}, origin=None)
    raise HTTPException(404, "The run has no such entry.")


def thread(visit: Visit) -> Response:
    """Show a thread as a conversation, a few runs at a time."""
    thread_id, tenant = visit.id(), narrowed(visit, visit.text("tenant"))
    before = visit.text("before")
    found = visit.journal.runs(thread_id=thread_id, kind="agent", tenant=tenant, before=before, limit=_TURNS + 1)
    if not found and not visit.journal.runs(thread_id=thread_id, tenant=tenant, limit=1):
        raise HTTPException(404, f"There is no thread {thread_id!r}, or its runs were removed.")
    turns = [_turn(visit, info) for info in reversed(found[:_TURNS])]
    return visit.page(
        "thread.html",
        thread_id=thread_id,
        tenant=tenant,
        turns=turns,
        # Only the first run of a thread can have brought a history.
        history=_history(visit, turns[0][0]) if 0 < len(found) <= _TURNS else [],
        more=len(found) > _TURNS,
        may_act=states.may_act(visit, ((entry, info) for info, entries, _ in turns for entry in entries)),
    )


def imported(visit: Visit) -> Response:
    """Show the whole conversation that a run was given as its `history`."""
    info = visit.journal.run(visit.id(), tenant=visit.user.tenant)
    return visit.page("history.html", run=info, history=_history(visit, info))


def _history(visit: Visit, info: RunInfo) -> list[tuple[str, str]]:
    """Return the role and the text of each message that the run was given as its `history`."""
    messages = visit.journal.history(info.run_id, tenant=info.tenant) if info.kind == "agent" else []
    return [(message["role"], display.said(message)) for message in messages]


def _origins(visit: Visit) -> dict[int, tuple[Origin, Origin | None]]:
    """Return each origin of the run, paired with the one before it, by the position of its first reply."""
    found = visit.journal.origins(visit.id(), tenant=visit.user.tenant)
    return {origin.seq: (origin, before) for before, origin in zip([None, *found], found, strict=False)}


def _turn(visit: Visit, info: RunInfo) -> tuple[RunInfo, list[TimelineEntry], list[Note]]:
    """Return one run of a thread with its entries and its unread messages."""
    entries = visit.journal.timeline(info.run_id, tenant=info.tenant)
    # A run cannot complete with a message unread.
    notes = [] if info.status == "completed" else visit.journal.notes(info.run_id, tenant=info.tenant)
    return info, entries, _messages(entries, notes)[1]


def _messages(entries: list[TimelineEntry], notes: list[Note]) -> tuple[set[int], list[Note]]:
    """Return the positions of the prompts that were sent as messages, and the messages that are still unread."""
    read, unread = set(), [note for note in notes if note.kind == "message"]
    for found in entries:
        if unread and found.kind == "prompt" and found.seq > unread[0].seq and found.content == unread[0].data["text"]:
            read.add(found.seq)
            del unread[0]
    return read, unread


def _inputs(visit: Visit, run_id: str, shown: list[waterfall.Row], asked: list[Question]) -> dict[int, str]:
    """Return the text that each tool asked a person for input with, by the position of its call.

    Each closed question costs a query, so only the latest few are read.
    """
    notes = [row.note for row in shown if row.note]
    numbers = {number for note in notes if note.kind == "paused" for number in note.data.get("questions", ())}
    decided = {note.data["question"]: note.data["decision"] for note in notes if note.kind == "decision"}
    # A question that was never answered is known only from the pause that it caused.
    closed = [n for n in numbers | set(decided) if decided.get(n, "answer") == "answer"]
    found = list(asked)
    for number in sorted(set(closed) - {question.id for question in asked})[-_INPUTS:]:
        with suppress(DecisionError):  # The question may have been another run's, and been pruned with that run.
            found.append(visit.journal.evidence(number, tenant=visit.user.tenant).question)
    return {q.seq: q.detail for q in found if q.reason == "input" and q.run_id == run_id}


def _delivery(visit: Visit, wait: Wait) -> str | None:
    return wait.name and _command(visit, "deliver", ids=[wait.run_id, wait.name])


def _command(visit: Visit, *words: str, ids: list[str]) -> str | None:
    """Return a shell command to suggest.

    A tenant's user gets None, since they have no shell on the server and should not learn where the journal is.
    """
    if visit.user.tenant is not ...:
        return None
    return commands.command(visit.journal.flag, *words, ids=ids)


ROUTES: Routes = [
    ("GET", "/run", run),
    ("GET", "/entry", entry),
    ("GET", "/thread", thread),
    ("GET", "/history", imported),
    *lists.ROUTES,
    *controls.ROUTES,
]
