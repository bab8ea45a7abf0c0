"""Reading a run, a question, a wait or a release, as the records that callers get."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from types import EllipsisType
from typing import Any

from durable_agent import clock, forms, transcript
from durable_agent.entries import CallEntry
from durable_agent.errors import DecisionError, RunNotFoundError
from durable_agent.journal.schema import codec
from durable_agent.journal.schema.damage import MARK, damage_in, refuse_damaged
from durable_agent.journal.schema.rows import CALLS, QUESTIONS, RELEASES, RUNS, QuestionRow, ReleaseRow, Run
from durable_agent.journal.storage.db import Db, among, in_parts
from durable_agent.records import Question, Release, RunInfo, Wait
from durable_agent.text import to_json

Tenant = str | EllipsisType | None
"""The scope of a query. `...` is every tenant, and None is the runs that have none, so a missing value never opens all.
"""

TREE = """WITH RECURSIVE tree (run_id) AS (
    SELECT CAST(:run_id AS text) UNION ALL SELECT r.run_id FROM runs r JOIN tree ON r.parent_run_id = tree.run_id
) SELECT run_id FROM tree"""
"""SQL for the ids of the run `:run_id` and of every run below it."""

LISTED_RUNS = RUNS.without("search", "tools")
_ASKING_RUN = RUNS.only("agent", "thread_id", "tenant")
_ASKED_CALL = CALLS.only("tool", "args", "secrets", "step")
_MESSAGES = "SELECT count(*) FROM entries m WHERE m.kind = 'message' AND m.run_id"
_CAME_BEFORE_CHILD = """EXISTS (
    SELECT 1 FROM entries c WHERE c.run_id = m.run_id AND c.seq > m.seq AND c.child IN (
        WITH RECURSIVE above (run_id) AS (
            SELECT q.run_id UNION ALL SELECT a.parent_run_id FROM runs a JOIN above ON a.run_id = above.run_id
        ) SELECT run_id FROM above WHERE run_id IS NOT NULL))"""
"""SQL for whether the root got the message `m` before it made the call that led to the child run of question `q`."""
_LATER_MESSAGES = codec.values(
    f"""(SELECT CASE top.kind WHEN 'agent' THEN (
            {_MESSAGES} = top.run_id AND m.seq > CASE top.run_id WHEN q.run_id THEN q.seq ELSE 0 END
                AND (top.run_id = q.run_id OR NOT {_CAME_BEFORE_CHILD})) ELSE 0 END
        + (SELECT CAST(coalesce(sum(1 + ({_MESSAGES} = later.run_id)), 0) AS integer) FROM runs later
            WHERE later.thread_key = home.thread_key AND later.root_run_id IS NULL AND later.id > home.id
                AND later.kind = 'agent')
    FROM runs top JOIN runs home ON home.run_id = coalesce(top.lineage, top.run_id)
    WHERE top.run_id = coalesce(r.root_run_id, r.run_id))"""
)
"""SQL for `Question.later_messages`. Each later run of the thread counts as one message, for its prompt."""
_ASKED = codec.joined(QUESTIONS, _ASKING_RUN, _ASKED_CALL, _LATER_MESSAGES)
_LISTED = codec.joined(
    QUESTIONS.only("id", "run_id", "seq", "reason", "detail", "asked_at", "idempotency_key"),
    _ASKING_RUN,
    _ASKED_CALL,
    _LATER_MESSAGES,
)
_FROM_ASKED = """FROM questions q JOIN runs r ON r.run_id = q.run_id
    JOIN entries e ON e.run_id = q.run_id AND e.seq = q.seq"""
_time = datetime.fromisoformat


def thread_key(tenant: str | None, thread_id: str | None) -> str | None:
    """Return the tenant and the thread as the one value that the `thread_key` column holds."""
    return None if thread_id is None else to_json([tenant, thread_id])


def of_tenant(tenant: Tenant) -> str:
    """Return the SQL condition for a tenant. `bind_tenant` gives its parameters."""
    return "1 = 1" if tenant is ... else "tenant IS NULL" if tenant is None else "tenant = :tenant"


def bind_tenant(tenant: Tenant) -> dict[str, Any]:
    return {"tenant": tenant} if isinstance(tenant, str) else {}


def at_most(limit: int | None) -> str:
    return f"LIMIT {min(limit, 2**62):d}" if limit else ""


def no_such_run(run_id: str, remedy: str = "Check the id and the journal.") -> RunNotFoundError:
    return RunNotFoundError(f"There is no run {run_id!r}. {remedy}")


def no_such_question(question_id: int) -> DecisionError:
    return DecisionError(f"There is no question {question_id}. `durable-agent pending` lists the open ones.")


def run_row(db: Db, run_id: str, tenant: Tenant = ...) -> Run:
    """Return a run's row. Raise if the run is missing, belongs to another tenant, or cannot be decrypted."""
    refuse_damaged(found := listed_row(db, run_id, tenant))
    return found


def listed_row(db: Db, run_id: str, tenant: Tenant = ...) -> Run:
    """Return a run's row like `run_row`, but with stand-ins for the values that cannot be decrypted."""
    found = db.rows(codec.lenient(LISTED_RUNS), "FROM runs r WHERE run_id = :run_id", run_id=run_id)
    if not found or tenant not in (..., found[0].tenant):
        raise no_such_run(run_id)
    return found[0]


def run(db: Db, run_id: str, tenant: Tenant) -> RunInfo:
    return infos(db, [run_row(db, run_id, tenant)])[0]


def forks(db: Db, run_id: str, tenant: Tenant) -> list[RunInfo]:
    rest = """FROM runs r WHERE lineage = :lineage AND root_run_id IS NULL AND forked_from = :run_id
        AND removed IS NULL ORDER BY id"""
    lineage = run_row(db, run_id, tenant).lineage
    return infos(db, db.rows(codec.lenient(LISTED_RUNS), rest, lineage=lineage, run_id=run_id)) if lineage else []


def below(db: Db, run_id: str) -> list[str]:
    return [member for (member,) in db.all(TREE, run_id=run_id) if member != run_id]


def alive(db: Db, owners: set[str | None]) -> set[str]:
    return {owner for owner in owners if owner and db.backend.is_alive(db, owner)}


def infos(db: Db, found: Sequence[Run], live: set[str] | None = None) -> list[RunInfo]:
    """Return the rows as `RunInfo` records. Each owner's liveness is checked once, unless `live` gives the answer."""
    if live is None:
        live = alive(db, {run.owner for run in found if run.status == "running"})
    # A sub-agent has its root's metadata.
    metadata = {run.run_id: run.metadata for run in found}
    metadata |= {root: listed_row(db, root).metadata for root in {run.root for run in found} - metadata.keys()}
    return [
        RunInfo(
            run.run_id,
            run.status if run.status != "running" or run.owner in live else "queued" if run.due_at else "crashed",
            run.agent,
            run.thread_id,
            run.tenant,
            json.loads(metadata[run.root]),
            run.owner,
            (damage := damage_in(run, [metadata[run.root]])) or run.error,
            _time(run.created_at),
            _time(run.updated_at),
            run.removed,
            clock.parse(run.due_at),
            MARK if damage else run.title or "",
            run.kind,
            run.parent_run_id,
            bool(run.undoing),
            run.forked_from,
            run.forked_at,
            damage,
        )
        for run in found
    ]


def pending(db: Db, run_id: str, tenant: Tenant) -> list[Question]:
    return [question_of(*found) for found in open_questions(db, run_id, tenant, of_tenant(tenant), bind_tenant(tenant))]


def open_questions(
    db: Db, run_id: str | None, tenant: Tenant, where: str, params: dict[str, Any], limit: int | None = None
) -> Iterator[tuple[QuestionRow, Run, CallEntry, tuple[int]]]:
    """Return the rows of the open questions that match `where`, as the arguments of `question_of`.

    A run's questions include its sub-agents', and those about other runs' calls that any of them waits on.
    """
    if run_id is not None:
        listed_row(db, run_id, tenant)
        where += f""" AND q.id IN (SELECT question_id FROM waiters WHERE run_id IN ({TREE})
            UNION SELECT id FROM questions WHERE run_id IN ({TREE}))"""
    rest = f"{_FROM_ASKED} WHERE q.decision IS NULL AND {where} ORDER BY q.id {at_most(limit)}"
    return db.each_row(codec.lenient(_LISTED), rest, run_id=run_id, **params)


def questions(db: Db, ids: Sequence[int]) -> list[Question]:
    """Return the questions with these ids, whether they are open or not."""
    found = []
    for listed, params in (among("id", part) for part in in_parts(sorted(ids))):
        found += db.rows(_ASKED, f"{_FROM_ASKED} WHERE q.id IN {listed} ORDER BY q.id", **params)
    return [question_of(*rows) for rows in found]


def question(db: Db, question_id: int, tenant: Tenant) -> tuple[Question, QuestionRow]:
    for row, run, call, later in db.rows(_ASKED, f"{_FROM_ASKED} WHERE q.id = :id", id=question_id):
        if tenant in (..., run.tenant):
            return question_of(row, run, call, later), row
    raise no_such_question(question_id)


def later_messages(db: Db, question_id: int) -> tuple[int]:
    found: list[Any] = db.rows(_LATER_MESSAGES, f"{_FROM_ASKED} WHERE q.id = :id", id=question_id)
    return found[0] if found else (0,)


def question_of(row: QuestionRow, run: Run, call: CallEntry, later: tuple[int]) -> Question:
    damage = damage_in(row, call)
    values = {} if damage else transcript.shown(call.args, call.secrets)[0]
    detail, (messages,) = f"{MARK} {damage}" if damage else row.detail, later
    said = forms.digest(forms.exact([row.id, row.run_id, row.seq, row.reason, detail]))[:12]
    return Question(
        row.id,
        row.run_id,
        row.seq,
        run.agent,
        run.thread_id,
        run.tenant,
        call.tool,
        values,
        row.reason,
        row.idempotency_key,
        detail,
        _time(row.asked_at),
        call.step,
        messages,
        damage,
        f"{said}_{messages}" if messages else said,
    )


def open_waits(db: Db, run_id: str | None, tenant: Tenant) -> list[Wait]:
    """Return the open waits: all of them, or those of one run and its sub-agents."""
    sql = f"SELECT run_id, seq, tool, name, until FROM waiting WHERE {of_tenant(tenant)} ORDER BY since, seq"
    if run_id is not None:
        run_row(db, run_id, tenant)
        # With the view, a query planner may go through all unfinished runs instead of these few.
        sql = f"""SELECT w.run_id, w.seq, e.tool, w.name, w.until
            FROM ({TREE}) tree JOIN waits w ON w.run_id = tree.run_id
            JOIN entries e ON e.run_id = w.run_id AND e.seq = w.seq
            WHERE e.category IS NULL AND (w.name IS NOT NULL OR w.until IS NOT NULL)
                AND (SELECT status FROM runs WHERE run_id = tree.run_id) <> 'cancelled'
            ORDER BY w.since, w.seq"""
    found = db.all(sql, run_id=run_id, **bind_tenant(tenant))
    return [Wait(run_id, seq, tool, name, clock.parse(until)) for run_id, seq, tool, name, until in found]


def releases(db: Db, tenant: Tenant) -> list[Release]:
    found = db.rows(RELEASES, f"FROM releases x WHERE {of_tenant(tenant)} ORDER BY id", **bind_tenant(tenant))
    return list(map(release_of, found))


def release_of(row: ReleaseRow) -> Release:
    return Release(*row[:-1], _time(row.released_at))
