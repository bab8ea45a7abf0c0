"""A close look at one run, or at one question."""

import json
from datetime import datetime
from typing import Any

from durable_agent import policy, transcript
from durable_agent.journal import formats, queries, rows
from durable_agent.journal.db import Db
from durable_agent.journal.queries import Tenant
from durable_agent.records import CallRef, Evidence, Note, Question, TimelineEntry
from durable_agent.transcript import Entry

# Not from the `timeline` view, which hides the calls that a pruned run keeps for its doubts and keys.
_ENTRIES = f"""SELECT e.run_id, e.seq, e.kind, e.tool, e.args, {formats.ENTRY_STATUS}, e.category, e.content,
        e.attempts, e.started_at, e.duration_ms, CASE e.kind WHEN 'tool' THEN e.data END, e.work, e.generation,
        e.input_tokens, e.output_tokens, e.cached_tokens, e.cost
    FROM entries e WHERE e.run_id = :run_id"""


def timeline(db: Db, run_id: str, tenant: Tenant) -> list[TimelineEntry]:
    if queries.run(db, run_id, tenant).removed:
        return []
    sql = f"{_ENTRIES} AND e.kind IN ('prompt', 'model', 'tool') ORDER BY e.seq"
    return list(map(_entry, db.all(sql, run_id=run_id)))


def notes(db: Db, run_id: str, tenant: Tenant) -> list[Note]:
    if queries.run(db, run_id, tenant).removed:
        return []
    sql = "SELECT id, message, note FROM questions WHERE run_id = :run_id"
    words = {number: {"message": message, "note": note} for number, message, note in db.all(sql, run_id=run_id)}
    found = _notes(db, run_id, "kind NOT IN ('prompt', 'model', 'tool')")
    for note in found:
        if note.kind == "decision":
            note.data.update(words[note.data["question"]])
    return found


def evidence(db: Db, question_id: int, tenant: Tenant) -> Evidence:
    question, key, decision, decided_by = queries.question(db, question_id, tenant)
    (decided_at,) = db.one("SELECT decided_at FROM questions WHERE id = :id", id=question_id)
    work = rows.load_work(db, key) if key else None
    failures = _notes(db, question.run_id, "kind = 'attempt-failed'")
    waiting = db.all(
        f"""SELECT run_id FROM runs WHERE run_id IN (SELECT run_id FROM waiters WHERE question_id = :id)
        AND {queries.of_tenant(tenant)} ORDER BY id""",
        id=question_id,
        **queries.bind_tenant(tenant),
    )
    return Evidence(
        question,
        decision,
        decided_by,
        decided_at and datetime.fromisoformat(decided_at),
        _call(db, CallRef(question.run_id, question.seq)),
        [note for note in failures if note.data["call"] == question.seq],
        _repeated(db, question, decision, work) if work and question.reason == "repeat" else None,
        bool(work and not decision and question.reason == "unknown-outcome" and _is_executing(db, work)),
        [] if decision else [run_id for (run_id,) in waiting],
    )


def _repeated(db: Db, question: Question, decision: str | None, work: policy.Work) -> TimelineEntry | None:
    """Work knows only the last call that did it, which after an answer may be this one or a later one."""
    if not work.done_by or work.done_by == (question.run_id, question.seq):
        return None
    call = _call(db, work.done_by)
    return None if decision and call.started_at and call.started_at > question.asked_at else call


def _is_executing(db: Db, work: policy.Work) -> bool:
    if not (work.in_flight and work.owner) or rows.has_vanished(db, work):
        return False
    return not policy.can_answer(work._replace(lost=db.backend.fate(db, work.owner) == "lost"), "retry")


def _notes(db: Db, run_id: str, where: str) -> list[Note]:
    sql = f"SELECT seq, kind, started_at, data FROM entries WHERE run_id = :run_id AND {where} ORDER BY seq"
    found = db.all(sql, run_id=run_id)
    return [Note(seq, kind, datetime.fromisoformat(at), json.loads(data or "{}")) for seq, kind, at, data in found]


def _call(db: Db, ref: CallRef) -> TimelineEntry:
    return _entry(db.one(f"{_ENTRIES} AND e.seq = :seq", **ref._asdict()))


def _entry(row: Any) -> TimelineEntry:
    run_id, seq, kind, tool, args, status, category, content, attempts, at, ms, data, key, generation, *used = row
    return TimelineEntry(
        run_id,
        seq,
        kind,
        tool,
        args and transcript.arguments_of(args),
        status,
        category,
        content,
        attempts if kind == "tool" else None,
        at and datetime.fromisoformat(at),
        ms,
        transcript.usage(*used) if kind == "model" else None,
        transcript.duplicate_of(data),
        policy.Work(key, generation=generation).provider_key if attempts and generation is not None else None,
        Entry(seq, kind, data=data).child,
    )
