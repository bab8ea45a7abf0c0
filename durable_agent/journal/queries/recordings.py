"""All that a replay needs of a run: its entries, those of the runs below it, and its thread as that stood then."""

import json
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from durable_agent import transcript
from durable_agent.entries import Entry
from durable_agent.errors import RunConflictError
from durable_agent.journal.queries import history, lookups
from durable_agent.journal.queries.lookups import TREE, Tenant
from durable_agent.journal.schema import codec
from durable_agent.journal.schema.rows import ENTRIES, RUNS, Run
from durable_agent.journal.storage.db import Db

_RECORDED = "e.kind IN ('prompt', 'model', 'tool', 'output', 'completed')"
_WITH_RUN = codec.joined(
    ENTRIES,
    RUNS.only(
        *("run_id", "status", "kind", "agent", "tenant", "thread_id", "thread_key", "root_run_id", "metadata"),
        *("updated_at", "error", "had_deps", "undoing", "removed", "forked_from", "lineage"),
    ),
)
_EARLIER = "r.thread_key = :key AND r.kind = 'agent' AND r.id < (SELECT id FROM runs WHERE run_id = :run_id)"


class RecordedRun(NamedTuple):
    run_id: str
    agent: str | None
    status: Literal["running", "paused", "failed", "completed", "cancelled"]
    """The run's status. A run that had completed before it was undone counts as completed."""
    error: str | None
    entries: list[Entry]


class Recording(NamedTuple):
    runs: list[RecordedRun]
    """The run itself, followed by the runs below it."""
    is_workflow: bool
    earlier: list[Entry]
    """The history of the thread's earlier runs, as this run was given it."""
    thread_id: str | None
    tenant: str | None
    metadata: dict[str, Any]
    had_deps: bool
    hides_secrets: bool = False
    """True if the recording comes from a file, which has a placeholder for each secret argument."""


def recording(db: Db, run_id: str, tenant: Tenant) -> Recording:
    run, entries = _run_with_entries(db, run_id, tenant)
    _check_is_kept(run_id, run)
    if run.kind == "tool":
        raise RunConflictError(f"Run {run_id!r} is a single call, with no model or workflow to replay.")
    members, found = [run], {run_id: entries}
    if any(entry.kind == "tool" and entry.child for entry in entries):
        members = db.rows(lookups.LISTED_RUNS, f"FROM runs r WHERE run_id IN ({TREE}) ORDER BY id", run_id=run_id)
        for member in members:
            _check_is_kept(run_id, member)
        found = _entries_of_tree(db, run_id)
    root = lookups.run_row(db, run.root) if run.root_run_id else run
    home = lookups.run_row(db, str(root.lineage)) if root.forked_from else root  # A fork reads its original's thread.
    asked_at = next((entry.started_at for entry in entries if entry.kind == "model"), None)
    return Recording(
        [_recorded(member, found[member.run_id]) for member in members],
        "workflow" in json.loads(entries[0].data or "{}"),
        _thread_then(db, run_id, home, asked_at or run.updated_at) if home.thread_key and run.kind == "agent" else [],
        home.thread_id,
        run.tenant,
        json.loads(root.metadata),
        bool(run.had_deps or root.had_deps),
    )


def _check_is_kept(run_id: str, run: Run) -> None:
    if run.removed:
        what = "it" if run.run_id == run_id else f"run {run.run_id!r}, which it needs,"
        raise RunConflictError(f"Run {run_id!r} cannot be replayed: {what} has been {run.removed}.")


def _run_with_entries(db: Db, run_id: str, tenant: Tenant) -> tuple[Run, list[Entry]]:
    """Return a run and its entries in one query, since trips to a server dominate the overhead of a short replay."""
    rest = f"""FROM entries e LEFT JOIN runs r ON r.run_id = :run_id AND e.seq = 1
        WHERE e.run_id = :run_id AND {_RECORDED} ORDER BY e.seq"""
    found = db.rows(_WITH_RUN, rest, run_id=run_id)
    if found and found[0][0].seq == 1 and tenant in (..., found[0][1].tenant):
        return found[0][1], [entry for entry, _ in found]
    return lookups.run_row(db, run_id, tenant), []  # The run is missing, another tenant's, or removed.


def _entries_of_tree(db: Db, run_id: str) -> dict[str, list[Entry]]:
    rest = f"FROM entries e WHERE e.run_id IN ({TREE}) AND {_RECORDED} ORDER BY e.run_id, e.seq"
    return {member: list(own) for member, own in groupby(db.rows(ENTRIES, rest, run_id=run_id), attrgetter("run_id"))}


def _recorded(run: Run, entries: list[Entry]) -> RecordedRun:
    said = [entry for entry in entries if entry.kind != "completed"]
    status = "completed" if len(said) < len(entries) else "cancelled" if run.undoing else run.status
    return RecordedRun(run.run_id, run.agent, status, run.error, said)


def _thread_then(db: Db, run_id: str, home: Run, moment: str) -> list[Entry]:
    """Return the history that the run was given. An earlier run may since have been answered, resumed or undone."""
    thread = {"key": home.thread_key, "run_id": home.run_id}
    # A thread is pruned whole. So if an earlier run is pruned and this one is not, that run was gone before this one
    # began, and this one never saw it.
    unusual = f"FROM runs r WHERE {_EARLIER} AND (r.removed = 'erased' OR r.removed IS NULL AND r.updated_at > :moment)"
    changed = {run.run_id: run for run in db.rows(lookups.LISTED_RUNS, unusual, moment=moment, **thread)}
    for run in (home, *changed.values()):
        _check_is_kept(run_id, run)
    found: list[Entry] = []
    for earlier, own in groupby(history.entries_of_thread(db, str(home.thread_key), home.run_id), attrgetter("run_id")):
        now = list(own)
        found += _run_then(db, earlier, now, moment) if earlier in changed else now
    return history.as_history(db, found)


def _run_then(db: Db, run_id: str, entries: list[Entry], moment: str) -> Iterator[Entry]:
    """Yield a run's entries as they stood at that moment. Any later change to the run has left a note or a reply."""
    then = {"run_id": run_id, "moment": moment}
    sql = (
        "SELECT seq, kind, started_at > :moment FROM entries WHERE run_id = :run_id AND kind NOT IN ('prompt', 'tool')"
    )
    marks = db.all(sql, **then)
    until = min((seq for seq, _, is_later in marks if is_later), default=None)
    if until is None:
        yield from entries
        return
    sql = """SELECT seq FROM questions
        WHERE run_id = :run_id AND asked_at <= :moment AND (decided_at IS NULL OR decided_at > :moment)"""
    asked = {seq for (seq,) in db.all(sql, **then)}
    waiting = {seq for (seq,) in db.all("SELECT seq FROM waits WHERE run_id = :run_id AND since <= :moment", **then)}
    past = {kind for _, kind, is_later in marks if not is_later}
    fate: transcript.RunFate = "cancelled" if past & {"cancelled", "undoing"} else "asked" if asked else "unfinished"
    for entry in entries:
        if entry.seq >= until:
            return
        if entry.kind == "tool" and (entry.seq in asked or (entry.end_seq or until) >= until):
            had_begun = bool(entry.attempts and str(entry.started_at) <= moment)
            was = {"waiting": int(entry.seq in waiting), "child": entry.child if had_begun else None}
            call = entry._replace(data=None, format=None, original_run_id=None, undo=None, **was)  # type: ignore[arg-type]
            yield transcript.left_open(call, had_begun and bool(entry.effect), fate)
        else:
            yield entry._replace(undo=None) if entry.kind == "tool" and "undoing" not in past else entry
