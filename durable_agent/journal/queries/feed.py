"""Turning a run's entries into events. Live, replayed and followed events are all made here, so they cannot differ."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from durable_agent import credentials, events, transcript
from durable_agent.entries import Entry, NoteEntry
from durable_agent.journal.queries import lookups
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.schema.rows import ENTRIES
from durable_agent.journal.storage.db import Db, among, in_parts

POLL_SECONDS = 0.2


def follow(db: Db, run_id: str, after: int, tenant: Tenant, replayed: bool) -> tuple[list[events.Event], bool]:
    """Return the events above `after`, and whether the run is over unless it is resumed. A pause is not an end."""
    info = lookups.run(db, run_id, tenant)
    if info.removed:
        return [], True
    # The effect in flight of a cancelled run is still to be recorded.
    lingers = info.status == "cancelled" and info.owner and db.backend.is_alive(db, info.owner)
    over = info.status in ("completed", "cancelled", "failed") and not info.due_at and not lingers
    return since(db, run_id, after, replayed), over


def marks(db: Db, run_ids: Sequence[str]) -> dict[str, object]:
    """Return a value for each run that changes whenever the run has something new to follow."""
    found: dict[str, object] = {}
    for listed, ids in (among("id", part) for part in in_parts(run_ids)):
        sql = f"SELECT run_id, last_seq, owner, due_at, removed FROM runs WHERE run_id IN {listed}"
        found |= {row[0]: tuple(row) for row in db.all(sql, **ids)}
    return found


def since(db: Db, run_id: str, after: int, replayed: bool = False) -> list[events.Event]:
    """Return the events whose `seq` is above `after`, in order."""
    # A call's row has a lower `seq` than its start and end events, so rows below `after` are needed too. For an agent,
    # they go back no further than the last reply before `after`. A workflow's steps are found by their `end_seq`.
    entries = db.rows(
        ENTRIES,
        """FROM entries e WHERE e.run_id = :run_id AND e.seq IN (
            SELECT seq FROM entries WHERE run_id = :run_id AND (seq > :after OR start_seq > :after OR end_seq > :after)
                AND seq >= CASE (SELECT reply_seq FROM runs WHERE run_id = :run_id) WHEN 0 THEN :after ELSE coalesce((
                    SELECT seq FROM entries WHERE run_id = :run_id AND seq <= :after AND kind = 'model'
                    ORDER BY seq DESC LIMIT 1), 0) END
            UNION ALL SELECT seq FROM entries WHERE run_id = :run_id AND step IS NOT NULL AND end_seq > :after
            UNION ALL SELECT seq FROM entries
                WHERE run_id = :run_id AND step IS NOT NULL AND end_seq IS NULL AND start_seq > :after)""",
        run_id=run_id,
        after=after,
    )
    # An answer and the run's completion share a commit, so they are neighbours.
    answer = next((entry.seq - 1 for entry in entries if entry.kind == "completed"), None)
    made = [event for entry in entries for event in _events(db, entry, answer, replayed)]
    return sorted((event for event in made if (event.seq or 0) > after), key=lambda event: event.seq or 0)


def _events(db: Db, entry: Entry, answer: int | None, replayed: bool) -> Iterator[events.Event]:
    at: dict[str, Any] = {"run_id": entry.run_id, "seq": entry.seq, "replayed": replayed}
    match entry.kind:
        case "model":
            yield events.ModelReplied(**at, text=entry.content, usage=entry.usage, final=entry.seq == answer)
        case "tool":
            args, hidden = transcript.shown(entry.args, entry.secrets)
            if entry.start_seq:
                at["seq"] = entry.start_seq
                yield events.CallStarted(**at, call=entry.seq, tool=entry.tool, args=args, step=entry.step)
            if entry.end_seq:
                at["seq"] = entry.end_seq
                outcome = transcript.outcome_of(entry)
                if hidden:  # A result may echo its call's secret.
                    result, observation = credentials.remove([outcome.result, outcome.observation], hidden)
                    outcome = replace(outcome, result=result, observation=observation)
                yield events.CallFinished(**at, call=entry.seq, outcome=outcome)
        case "completed":
            rest = """FROM entries e WHERE run_id = :run_id AND seq < :seq AND kind IN ('model', 'tool', 'output')
                ORDER BY seq DESC LIMIT 1"""
            [last] = db.rows(ENTRIES, rest, run_id=entry.run_id, seq=entry.seq)
            output = transcript.shown_output(json.loads(last.data)) if isinstance(last, NoteEntry) else last.content
            yield events.RunCompleted(**at, output=output)
        case "failed":
            yield events.RunFailed(**at, error=json.loads(entry.data or "")["error"])
        case kind if kind in _NOTES:
            yield _NOTES[kind](**at, **json.loads(entry.data or "{}"))


_NOTES: dict[str, type[events.Event]] = {
    kind.type: kind for kind in (events.AttemptFailed, events.MessageSent, events.RunPaused, events.RunCancelled)
}
