"""Detailed views of one run or one question, for the `Journal` methods of the same names."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import Any

from durable_agent import clock, credentials, policy, transcript
from durable_agent.entries import CallEntry, PromptEntry, ReplyEntry, usage
from durable_agent.journal.queries import lookups, origins
from durable_agent.journal.queries.lookups import TREE, Tenant
from durable_agent.journal.schema import codec, formats
from durable_agent.journal.schema.rows import ATTEMPTS, EFFECTS, ENTRIES, NOTES, PROMPTS, QUESTIONS, QuestionRow
from durable_agent.journal.storage.db import Db
from durable_agent.records import Attempt, Branch, CallRef, Evidence, Message, Note, RunInfo, TimelineEntry, Usage

# The `timeline` view is not used, because it hides the calls that a pruned run keeps for its doubts and keys.
_WITH_STATUS = codec.joined(ENTRIES, codec.values(formats.ENTRY_STATUS))
_UNDO_SHOWN: dict[str | None, Any] = {
    "undone": "undone",
    "standing": "standing",
    "kept": "standing",
    "unknown": "unknown",
}
_STOPS = ("paused", "failed", "cancelled", "interrupted", "crashed", "resumed")


def root(db: Db, run_id: str, tenant: Tenant) -> RunInfo:
    """Return the root of a run's tree. Lists call this for each item, so a damaged run is marked and does not raise."""
    return lookups.infos(db, [lookups.listed_row(db, lookups.listed_row(db, run_id, tenant).root)])[0]


def tree(db: Db, run_id: str, tenant: Tenant) -> list[Branch]:
    top = lookups.run_row(db, run_id, tenant).root
    found = db.rows(lookups.LISTED_RUNS, f"FROM runs r WHERE run_id IN ({TREE}) ORDER BY id", run_id=top)
    members = lookups.infos(db, found)
    used = {member.run_id: Usage(cost=Decimal(0)) for member in members}
    sql = f"""SELECT run_id, input_tokens, output_tokens, cached_tokens, cost FROM entries
        WHERE run_id IN ({TREE}) AND kind = 'model'"""
    for member_id, *reply in db.all(sql, run_id=top):
        used[member_id] += usage(*reply)
    children = defaultdict(list)
    for member in reversed(members[1:]):  # A run is younger than its parent, so its own sum is complete by now.
        children[member.parent_run_id].append(member)
        used[str(member.parent_run_id)] += used[member.run_id]
    branches, ahead = [], [(members[0], 0)]
    while ahead:
        member, depth = ahead.pop()
        branches.append(Branch(member, depth, used[member.run_id]))
        ahead += [(child, depth + 1) for child in children[member.run_id]]
    return branches


def timeline(db: Db, run_id: str, tenant: Tenant) -> list[TimelineEntry]:
    if lookups.run_row(db, run_id, tenant).removed:
        return []
    rest = "FROM entries e WHERE e.run_id = :run_id AND e.kind IN ('prompt', 'model', 'tool') ORDER BY e.seq"
    changes, shown, model = origins.changes(db, run_id), [], None
    for entry, (status,) in db.rows(_WITH_STATUS, rest, run_id=run_id):
        model = changes[entry.seq].model if entry.seq in changes else model
        shown.append(_shown(entry, status, model if entry.kind == "model" else None))
    return shown


def calls(db: Db, refs: Sequence[CallRef]) -> list[TimelineEntry]:
    """Return those of the calls that the journal still has, in the order given."""
    if not refs:
        return []
    places = ", ".join(f"(CAST(:run_{n} AS text), CAST(:seq_{n} AS integer))" for n in range(len(refs)))
    params = {
        f"{name}_{n}": value for n, ref in enumerate(refs) for name, value in zip(("run", "seq"), ref, strict=True)
    }
    rest = f"FROM (VALUES {places}) place CROSS JOIN entries e WHERE e.run_id = place.column1 AND e.seq = place.column2"
    found = {call.ref: _shown(call, status) for call, (status,) in db.rows(_WITH_STATUS, rest, **params)}
    return [found[ref] for ref in refs if ref in found]


def imported_history(db: Db, run_id: str, tenant: Tenant) -> list[Message]:
    lookups.run_row(db, run_id, tenant)
    prompts = db.rows(PROMPTS, "FROM entries e WHERE run_id = :run_id AND seq = 1 AND kind = 'prompt'", run_id=run_id)
    return shown_history(json.loads(prompts[0].data or "{}").get("history", []) if prompts else [])


def shown_history(history: list[Message]) -> list[Message]:
    """Return imported messages with their calls' secret arguments hidden. This also changes the given messages."""
    hidden = []
    for function in (asked["function"] for message in history for asked in message.get("tool_calls") or ()):
        with suppress(ValueError, AttributeError):  # Another program's model may have sent anything as arguments.
            hidden += transcript.shown(function["arguments"], None)[1]
            function["arguments"] = transcript.quoted(function["arguments"], None)
    return list(credentials.remove(history, hidden))


def attempts(db: Db, run_id: str, tenant: Tenant) -> list[Attempt]:
    if lookups.run_row(db, run_id, tenant).removed:
        return []
    found = db.rows(ATTEMPTS, "FROM attempts a WHERE run_id = :run_id ORDER BY seq, number", run_id=run_id)
    return [
        Attempt(
            row.seq,
            row.number,
            datetime.fromisoformat(row.started_at),
            bool(row.after_backoff),
            row.ending,
            row.duration_ms,
        )
        for row in found
    ]


def notes(db: Db, run_id: str, tenant: Tenant) -> list[Note]:
    run = lookups.run_row(db, run_id, tenant)
    if run.removed:
        return []
    answered = {row.id: row for row in db.rows(QUESTIONS, "FROM questions q WHERE run_id = :run_id", run_id=run_id)}
    # A note holds the backoff that was planned, even if the run stopped or asked a person instead. It is shown only if
    # it was waited out, or is being waited out now.
    sql = "SELECT seq, number - 1 FROM attempts WHERE run_id = :run_id AND after_backoff = 1"
    sat_out = set(map(tuple, db.all(sql, run_id=run_id)))
    found = _notes(db, run_id, "kind NOT IN ('prompt', 'model', 'tool')")
    last_stop = max((note.seq for note in found if note.kind in _STOPS), default=0)
    sql = """SELECT seq, attempts FROM entries
        WHERE run_id = :run_id AND seq > :seq AND kind = 'tool' AND category IS NULL"""
    latest = set(map(tuple, db.all(sql, run_id=run_id, seq=run.reply_seq)))
    for note in found:
        if note.kind == "decision":
            question = answered[note.data["question"]]
            note.data.update(message=question.message, note=question.note)
        elif note.kind == "output":
            note.data["output"] = transcript.shown_output(note.data)
            note.data.pop("shown", None)
        elif note.kind == "attempt-failed":
            attempt = note.data["call"], note.data["attempt"]
            is_under_way = attempt in latest and note.seq > last_stop
            if not (attempt in sat_out or is_under_way):
                note.data["backoff"] = None
    return found


def evidence(db: Db, question_id: int, tenant: Tenant) -> Evidence:
    question, row = lookups.question(db, question_id, tenant)
    failures = _notes(db, row.run_id, "kind = 'attempt-failed'")
    waiting = db.all(
        f"""WITH RECURSIVE held (run_id) AS (
            SELECT run_id FROM waiters WHERE question_id = :id
            UNION SELECT parent.run_id FROM held JOIN runs r ON r.run_id = held.run_id
                JOIN runs parent ON parent.run_id = r.parent_run_id
                WHERE r.status = 'paused' AND parent.status = 'paused')
        SELECT run_id FROM runs WHERE run_id IN (SELECT run_id FROM held)
            AND {lookups.of_tenant(tenant)} ORDER BY id""",
        id=question_id,
        **lookups.bind_tenant(tenant),
    )
    [call] = calls(db, [row.about])
    return Evidence(
        question,
        row.decision,
        row.decided_by,
        clock.parse(row.decided_at),
        call,
        [note for note in failures if note.data["call"] == row.seq],
        _repeated(db, row),
        not row.decision and row.reason == "unknown-outcome" and _is_executing(db, str(row.effect)),
        [] if row.decision else [run_id for (run_id,) in waiting],
    )


def _repeated(db: Db, question: QuestionRow) -> TimelineEntry | None:
    """Return the likeliest call to have had its effect by now, among the other calls that a question names."""
    ranks = {"ok": 0, "unknown": 1, None: 2}
    earlier = calls(db, question.earlier_calls)
    return min(earlier, key=lambda call: (ranks.get(call.category, 3), not call.attempts), default=None)


def _is_executing(db: Db, key: str) -> bool:
    for effect in (row.effect for row in db.rows(EFFECTS, "FROM work w WHERE key = :key", key=db.stored(key))):
        if effect.in_flight and effect.owner:
            fate = db.backend.fate(db, effect.owner)
            can_retry = policy.can_answer(effect._replace(lost=fate == "lost"), "retry")
            return not (can_retry or policy.has_vanished(effect, fate, clock.now()))
    return False


def _notes(db: Db, run_id: str, where: str) -> list[Note]:
    found = db.rows(NOTES, f"FROM entries e WHERE run_id = :run_id AND {where} ORDER BY seq", run_id=run_id)
    return [Note(row.seq, row.kind, datetime.fromisoformat(str(row.started_at)), json.loads(row.data)) for row in found]


def _shown(entry: PromptEntry | ReplyEntry | CallEntry, status: Any, model: str | None = None) -> TimelineEntry:
    call = entry if entry.kind == "tool" else None
    values, hidden = transcript.shown(call.args, call.secrets) if call else (None, [])
    if entry.kind == "prompt":
        values, _ = transcript.workflow_arguments(entry)
    was_sent = call and call.attempts and call.generation is not None
    return TimelineEntry(
        entry.run_id,
        entry.seq,
        entry.kind,
        call and call.tool,
        values,
        status,
        call and call.category,
        credentials.remove(entry.content, hidden),
        call and call.attempts,
        clock.parse(entry.started_at),
        None if entry.kind == "prompt" else entry.duration_ms,
        entry.usage if entry.kind == "model" else None,
        call and call.duplicate_of,
        policy.Effect(str(call.effect), generation=call.generation or 0).provider_key if call and was_sent else None,
        call and call.child,
        call and call.step,
        _UNDO_SHOWN.get(call.undo) if call else None,
        call and call.undo_of,
        transcript.proposed(call) if call else None,
        model,
    )
