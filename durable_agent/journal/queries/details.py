"""A close look at one run, or at one question."""

import json
from collections import defaultdict
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from durable_agent import credentials, policy, transcript
from durable_agent.journal.queries import lists, lookups
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.schema import formats
from durable_agent.journal.storage.db import Db
from durable_agent.journal.transitions import effects, family, permissions
from durable_agent.records import Branch, CallRef, Evidence, Note, Question, RunInfo, TimelineEntry, Usage
from durable_agent.transcript import Entry

# Not from the `timeline` view, which hides the calls that a pruned run keeps for its doubts and keys.
_ENTRIES = f"""SELECT e.run_id, e.seq, e.kind, e.tool, e.args, {formats.ENTRY_STATUS}, e.category, e.content,
        e.attempts, e.started_at, e.duration_ms, CASE e.kind WHEN 'tool' THEN e.data END, e.work, e.generation,
        e.input_tokens, e.output_tokens, e.cached_tokens, e.cost, e.secrets
    FROM entries e WHERE e.run_id = :run_id"""


def root(db: Db, run_id: str, tenant: Tenant) -> RunInfo:
    info = lookups.run(db, run_id, tenant)
    return lookups.run(db, family.root(db, run_id), ...) if info.parent_run_id else info


def tree(db: Db, run_id: str, tenant: Tenant) -> list[Branch]:
    top = root(db, run_id, tenant).run_id
    found = db.all(f"SELECT {lookups.RUN} FROM runs WHERE run_id IN ({family.TREE}) ORDER BY id", run_id=top)
    members = lists.infos(db, found)
    used = {member.run_id: Usage(cost=Decimal(0)) for member in members}
    sql = f"""SELECT run_id, input_tokens, output_tokens, cached_tokens, cost FROM entries
        WHERE run_id IN ({family.TREE}) AND kind = 'model'"""
    for member_id, *reply in db.all(sql, run_id=top):
        used[member_id] += transcript.usage(*reply)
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


def pending(db: Db, run_id: str | None, tenant: Tenant, limit: int | None, after: int) -> list[Question]:
    """A root waits on a sub-agent's question only while it is paused, but shows it in any state."""
    members = [run_id, *(family.below(db, run_id) if run_id else ())]
    found = {asked.id: asked for member in members for asked in lookups.pending(db, member, tenant, limit, after)}
    return [found[number] for number in sorted(found)[:limit]]


def timeline(db: Db, run_id: str, tenant: Tenant) -> list[TimelineEntry]:
    if lookups.run(db, run_id, tenant).removed:
        return []
    sql = f"{_ENTRIES} AND e.kind IN ('prompt', 'model', 'tool') ORDER BY e.seq"
    return list(map(_entry, db.all(sql, run_id=run_id)))


def notes(db: Db, run_id: str, tenant: Tenant) -> list[Note]:
    if lookups.run(db, run_id, tenant).removed:
        return []
    sql = "SELECT id, message, note FROM questions WHERE run_id = :run_id"
    words = {number: {"message": message, "note": note} for number, message, note in db.all(sql, run_id=run_id)}
    found = _notes(db, run_id, "kind NOT IN ('prompt', 'model', 'tool')")
    for note in found:
        if note.kind == "decision":
            note.data.update(words[note.data["question"]])
    for at, note in enumerate(found):
        if note.data.get("backoff") and not _sat_out(db, run_id, found, at):
            note.data["backoff"] = None
    return found


def _sat_out(db: Db, run_id: str, found: list[Note], at: int) -> bool:
    """The journal holds the backoff that was planned, also when the run stopped or asked a person instead."""
    failure, stopped = found[at], False
    call, following = failure.data["call"], failure.data["attempt"] + 1
    end, retried = failure.at + timedelta(seconds=failure.data["backoff"]), False
    for note in map(found.__getitem__, range(at + 1, len(found))):
        if note.kind in ("paused", "failed", "cancelled", "interrupted", "crashed", "resumed"):
            stopped = True
            if note.at <= end:
                return False
        elif note.data.get("call") == call and note.kind == "attempt-failed":
            return not (retried and note.data["attempt"] == following)
        elif note.data.get("call") == call:
            retried |= note.data.get("decision") == "retry"
    entry = _call(db, CallRef(run_id, call))
    if entry.attempts == following - 1:
        return not stopped and entry.status != "done"
    return not (retried and entry.attempts == following)


def evidence(db: Db, question_id: int, tenant: Tenant) -> Evidence:
    question, key, decision, decided_by = lookups.question(db, question_id, tenant)
    decided_at, covers = db.one("SELECT decided_at, covers FROM questions WHERE id = :id", id=question_id)
    effect = effects.load(db, key) if key else None
    failures = _notes(db, question.run_id, "kind = 'attempt-failed'")
    waiting = db.all(
        f"""SELECT run_id FROM runs WHERE run_id IN (SELECT run_id FROM waiters WHERE question_id = :id)
        AND {lookups.of_tenant(tenant)} ORDER BY id""",
        id=question_id,
        **lookups.bind_tenant(tenant),
    )
    return Evidence(
        question,
        decision,
        decided_by,
        decided_at and datetime.fromisoformat(decided_at),
        _call(db, CallRef(question.run_id, question.seq)),
        [note for note in failures if note.data["call"] == question.seq],
        _repeated(db, covers),
        bool(effect and not decision and question.reason == "unknown-outcome" and _is_executing(db, effect)),
        [] if decision else [run_id for (run_id,) in waiting],
    )


def _repeated(db: Db, covers: str | None) -> TimelineEntry | None:
    """Of the other calls that a question is about, the one that is the likeliest by now to have had its effect."""
    found = (db.one(f"{_ENTRIES} AND e.seq = :seq", **ref._asdict()) for ref in permissions.earlier_calls(covers))
    ranks = {"ok": 0, "unknown": 1, None: 2}
    calls = [_entry(row) for row in found if row]
    return min(calls, key=lambda call: (ranks.get(call.category, 3), not call.attempts), default=None)


def _is_executing(db: Db, effect: policy.Effect) -> bool:
    if not (effect.in_flight and effect.owner) or effects.has_vanished(db, effect):
        return False
    return not policy.can_answer(effect._replace(lost=db.backend.fate(db, effect.owner) == "lost"), "retry")


def _notes(db: Db, run_id: str, where: str) -> list[Note]:
    sql = f"SELECT seq, kind, started_at, data FROM entries WHERE run_id = :run_id AND {where} ORDER BY seq"
    found = db.all(sql, run_id=run_id)
    return [Note(seq, kind, datetime.fromisoformat(at), json.loads(data or "{}")) for seq, kind, at, data in found]


def _call(db: Db, ref: CallRef) -> TimelineEntry:
    return _entry(db.one(f"{_ENTRIES} AND e.seq = :seq", **ref._asdict()))


def _entry(row: Any) -> TimelineEntry:
    run_id, seq, kind, tool, args, status, category, content, attempts, at, ms, data, key, generation, *rest = row
    *used, secrets = rest
    values, hidden = transcript.shown(args, secrets) if args else (None, [])
    return TimelineEntry(
        run_id,
        seq,
        kind,
        tool,
        values,
        status,
        category,
        credentials.remove(content, hidden),
        attempts if kind == "tool" else None,
        at and datetime.fromisoformat(at),
        ms,
        transcript.usage(*used) if kind == "model" else None,
        transcript.duplicate_of(data),
        policy.Effect(key, generation=generation).provider_key if attempts and generation is not None else None,
        Entry(seq, kind, data=data).child,
    )
