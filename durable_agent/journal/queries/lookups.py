"""Reading the journal."""

import json
from datetime import datetime
from types import EllipsisType
from typing import Any

from durable_agent import transcript
from durable_agent.errors import DecisionError, RunNotFoundError
from durable_agent.journal.storage.db import Db
from durable_agent.journal.transitions import family, precedents, rows
from durable_agent.records import Question, RunInfo
from durable_agent.text import to_json
from durable_agent.transcript import Entry, as_entry

Tenant = str | EllipsisType | None
"""`...` is every tenant. None is the runs that have none, so a missing value never opens everything."""

RUN = """run_id, status, agent, thread_id, tenant, metadata, owner, error, created_at, updated_at, removed, due_at,
    title, kind, parent_run_id"""


def thread_key(tenant: str | None, thread_id: str | None) -> str | None:
    return None if thread_id is None else to_json([tenant, thread_id])


def no_such_run(run_id: str, remedy: str = "Check the id and the journal.") -> RunNotFoundError:
    return RunNotFoundError(f"There is no run {run_id!r}. {remedy}")


def run(db: Db, run_id: str, tenant: Tenant) -> RunInfo:
    row = db.one(
        f"SELECT {RUN} FROM runs WHERE run_id = :run_id AND {of_tenant(tenant)}", run_id=run_id, **bind_tenant(tenant)
    )
    if not row:
        raise no_such_run(run_id)
    return run_info(row, _is_held(db, row[1], row[6]))


def thread_entries(db: Db, tenant: str | None, thread_id: str, before: int = 2**62) -> list[Entry]:
    """The runs of a thread as a history in which every call has ended."""
    found = db.all(
        f"""SELECT {rows.ENTRY}, r.run_id FROM runs r JOIN entries e ON e.run_id = r.run_id
        WHERE r.thread_key = :key AND r.id < :before AND r.removed IS NULL AND r.kind = 'agent' AND {rows.IS_MESSAGE}
        ORDER BY r.id, e.seq""",
        key=thread_key(tenant, thread_id),
        before=before,
    )
    entries = [as_entry(row[:-1]) for row in found]
    for at, entry in enumerate(entries):
        if entry.kind == "tool" and not entry.category:
            entries[at] = _left_open(db, found[at][-1], entry)
        elif entry.data and entry.kind in ("prompt", "tool") and not _has_reply(entries, at):
            # An attachment may be why there was no reply, and the provider would refuse every later run for it too.
            entries[at] = transcript.without_attachments(entry)
    return entries


def _has_reply(entries: list[Entry], at: int) -> bool:
    kinds = (entries[n].kind for n in range(at + 1, len(entries)))
    return next((kind for kind in kinds if kind in ("prompt", "model")), None) == "model"


def estimated_tokens(db: Db, run_id: str) -> int:
    """Of a run and its sub-agents."""
    sql = f"""SELECT data FROM entries
        WHERE run_id IN ({family.TREE}) AND kind = 'model' AND data LIKE :mention"""
    found = db.all(sql, run_id=run_id, mention='%"estimated_tokens"%')
    return sum(json.loads(data).get("estimated_tokens", 0) for (data,) in found)


def pending(db: Db, run_id: str | None, tenant: Tenant, limit: int | None = None, after: int = 0) -> list[Question]:
    """A run's questions include those about other runs' calls that it waits on."""
    where, params = of_tenant(tenant), bind_tenant(tenant)
    if run_id is not None:
        # A finished run waits on nothing, but a cancelled sub-agent may have left it a doubt.
        runs = family.TREE if run(db, run_id, tenant).status in ("completed", "cancelled") else ":run_id"
        where += f""" AND id IN (SELECT question_id FROM waiters WHERE run_id IN ({runs})
            UNION SELECT id FROM questions WHERE run_id IN ({runs}))"""
        params["run_id"] = run_id
    sql = f"""SELECT p.*, (SELECT secrets FROM entries e WHERE e.run_id = p.run_id AND e.seq = p.seq)
        FROM pending p WHERE {where} AND id > :after ORDER BY id {at_most(limit)}"""
    return list(map(_question, db.all(sql, after=after, **params)))


def question(db: Db, question_id: int, tenant: Tenant) -> tuple[Question, str, str | None, str | None]:
    """A question, open or not, with its work's key, its decision and who made that."""
    row = db.one(
        f"""SELECT q.id, q.run_id, q.seq, r.agent, r.thread_id, r.tenant, e.tool, e.args, q.reason, q.idempotency_key,
            q.detail, q.asked_at, e.secrets, q.work, q.decision, q.decided_by
        FROM questions q JOIN runs r ON r.run_id = q.run_id JOIN entries e ON e.run_id = q.run_id AND e.seq = q.seq
        WHERE q.id = :id AND {of_tenant(tenant)}""",
        id=question_id,
        **bind_tenant(tenant),
    )
    if not row:
        raise DecisionError(f"There is no question {question_id}. `durable-agent pending` lists the open ones.")
    return _question(row[:-3]), row[-3], row[-2], row[-1]


def _left_open(db: Db, run_id: str, call: Entry) -> Entry:
    status, is_asked = db.one(
        """SELECT status, EXISTS (SELECT 1 FROM questions WHERE run_id = :run_id AND decision IS NULL)
        FROM runs WHERE run_id = :run_id""",
        run_id=run_id,
    )
    fate: transcript.RunFate = "cancelled" if status == "cancelled" else "asked" if is_asked else "unfinished"
    return transcript.left_open(call, precedents.may_have_happened(db, call.effect), fate)


def of_tenant(tenant: Tenant) -> str:
    return "1 = 1" if tenant is ... else "tenant IS NULL" if tenant is None else "tenant = :tenant"


def bind_tenant(tenant: Tenant) -> dict[str, Any]:
    return {"tenant": tenant} if isinstance(tenant, str) else {}


def at_most(limit: int | None) -> str:
    return f"LIMIT {min(limit, 2**62):d}" if limit else ""


def _is_held(db: Db, status: str, owner: str | None) -> bool:
    return status == "running" and owner is not None and db.backend.is_alive(db, owner)


def run_info(row: Any, held: bool) -> RunInfo:
    run_id, status, agent, thread_id, tenant, metadata, owner, error, created_at, updated_at, *rest = row
    removed, due_at, title, kind, parent_run_id = rest
    if status == "running" and not held:
        status = "queued" if due_at else "crashed"
    return RunInfo(
        run_id,
        status,
        agent,
        thread_id,
        tenant,
        json.loads(metadata),
        owner,
        error,
        _time(created_at),
        _time(updated_at),
        removed,
        due_at and _time(due_at),
        title or "",
        kind,
        parent_run_id,
    )


def _question(row: Any) -> Question:
    number, run_id, seq, agent, thread_id, tenant, tool, args, reason, key, detail, asked_at, secrets = row
    values, _ = transcript.shown(args, secrets)
    return Question(number, run_id, seq, agent, thread_id, tenant, tool, values, reason, key, detail, _time(asked_at))


_time = datetime.fromisoformat
