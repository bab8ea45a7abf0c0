"""Format 2: what calls are compared by, and what an approval covers. No stored key changes."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from durable_agent import forms
from durable_agent.text import to_json
from durable_agent.transcript import ERASED, arguments_of

revision = "0002"
down_revision = "0001"

_BATCH = 5000


def upgrade() -> None:
    for name in ("due_at_once", "has_unknown", "restored", "stranded"):
        op.add_column("runs", _count(name))
    op.add_column("entries", sa.Column("defaults", sa.Text()))
    op.add_column("entries", _count("waived"))
    op.add_column("entries", sa.Column("secrets", sa.Text()))
    op.add_column("work", sa.Column("mark", sa.BigInteger()))
    op.add_column("work", sa.Column("values_mark", sa.BigInteger()))
    op.add_column("work", sa.Column("traits", sa.Text()))
    op.add_column("questions", sa.Column("covers", sa.Text()))

    op.execute("""
        UPDATE runs SET has_unknown = 1 WHERE run_id IN (
            SELECT run_id FROM entries WHERE category = 'unknown'
            UNION SELECT r.root_run_id FROM entries e JOIN runs r ON r.run_id = e.run_id WHERE e.category = 'unknown')
    """)
    op.execute("UPDATE runs SET due_at_once = 1 WHERE status = 'running' AND due_at IS NOT NULL")
    _mark_effects(op.get_bind())
    _name_repeated_calls(op.get_bind())

    op.create_index("work_by_mark", "work", ["mark"])
    _partial_index("work_by_values_mark", "work", "values_mark", "values_mark IS NOT NULL")
    _partial_index("work_of_format_1", "work", "scope", "traits IS NULL")
    _partial_index("runs_due_at_once", "runs", "due_at", "due_at_once = 1 AND due_at IS NOT NULL")
    _partial_index("runs_stranded", "runs", "id", "stranded = 1")
    is_open = "thread_key IS NOT NULL AND (status <> 'completed' OR has_unknown = 1)"
    _partial_index("runs_open_in_thread", "runs", "thread_key", is_open)
    _partial_index("runs_due_by_tenant", "runs", "tenant, due_at, id", "due_at IS NOT NULL")
    _partial_index("runs_taken", "runs", "status, agent, kind", "status = 'running' AND due_at IS NULL")
    is_unfinished = "thread_key IS NOT NULL AND (status = 'running' OR due_at IS NOT NULL)"
    _partial_index("runs_unfinished_in_thread", "runs", "thread_key, id", is_unfinished)
    _partial_index("open_doubts", "questions", "work", "decision IS NULL AND reason = 'unknown-outcome'")


def _mark_effects(connection: sa.Connection) -> None:
    """An effect whose arguments are erased gets no mark. Its key alone stops its repeats."""
    select = sa.text("""
        SELECT w.key, w.scope, r.tenant, r.thread_id, coalesce(r.root_run_id, r.run_id), e.tool, e.args, e.data
        FROM work w
        JOIN entries e ON e.run_id = coalesce(w.done_run_id, w.run_id) AND e.seq = coalesce(w.done_seq, w.seq)
        JOIN runs r ON r.run_id = e.run_id
        WHERE w.key > :after ORDER BY w.key LIMIT :limit
    """)
    update = sa.text("UPDATE work SET mark = :mark, values_mark = :in_thread WHERE key = :key")
    after = ""
    while found := connection.execute(select, {"after": after, "limit": _BATCH}).all():
        if marks := [_marks(*row[:-1]) for row in found if row[-1] != ERASED]:
            connection.execute(update, marks)
        after = found[-1][0]


def _marks(key: str, window: str, tenant: str | None, thread: str | None, root: str, tool: str, args: str) -> Any:
    form = forms.loose(arguments_of(args))
    within = {"run": root, "thread": thread, "cross-run": None}[window]
    # With idempotency="args", a call is now also compared with the earlier runs of its thread.
    in_thread = forms.mark(forms.scope(tenant, "thread", thread, tool), form) if thread and window == "run" else None
    return {"key": key, "mark": forms.mark(forms.scope(tenant, window, within, tool), form), "in_thread": in_thread}


def _name_repeated_calls(connection: sa.Connection) -> None:
    """Format 1 knew only the last call that did an effect, which is the repeated one unless it came later."""
    found = connection.exec_driver_sql("""
        SELECT q.id, w.done_run_id, w.done_seq FROM questions q JOIN work w ON w.key = q.work
        JOIN entries e ON e.run_id = w.done_run_id AND e.seq = w.done_seq
        WHERE q.reason = 'repeat' AND NOT (e.run_id = q.run_id AND e.seq = q.seq)
            AND (q.decision IS NULL OR e.started_at <= q.asked_at)
    """)
    covers = [
        {"id": number, "covers": to_json({"calls": [[run_id, seq, 0]], "same": True})} for number, run_id, seq in found
    ]
    if covers:
        connection.execute(sa.text("UPDATE questions SET covers = :covers WHERE id = :id"), covers)


def _count(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.Integer(), server_default=sa.text("0"), nullable=False)


def _partial_index(name: str, table: str, columns: str, where: str) -> None:
    op.create_index(name, table, columns.split(", "), sqlite_where=sa.text(where), postgresql_where=sa.text(where))
