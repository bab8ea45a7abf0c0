"""The migration to format 2. It changes no stored key.

Format 2 adds what calls are compared by, what an approval covers, typed columns for entries, and a row for each
attempt.
"""

import json
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa
from alembic import op

from durable_agent import clock, forms
from durable_agent.text import storable, to_json
from durable_agent.transcript import arguments_of

revision = "0002"
down_revision = "0001"

_BATCH = 5000


def upgrade() -> None:
    for name in ("due_at_once", "has_unknown", "restored", "stranded", "asleep", "undoing", "unread"):
        op.add_column("runs", _count(name))
    op.add_column("entries", sa.Column("defaults", sa.Text()))
    op.add_column("entries", _count("waived"))
    op.add_column("entries", sa.Column("secrets", sa.Text()))
    op.add_column("entries", _count("estimated_tokens"))
    for name in ("unreadable", "unseen", "child", "original_run_id"):
        op.add_column("entries", sa.Column(name, sa.Text()))
    op.add_column("entries", sa.Column("original_seq", sa.Integer()))
    for name in ("waiting", "erased", "questioned"):
        op.add_column("entries", _count(name))
    for name in ("step", "blocks", "received"):
        op.add_column("entries", sa.Column(name, sa.Text()))
    op.add_column("entries", sa.Column("undo_mark", sa.BigInteger()))
    op.add_column("entries", sa.Column("undo_near", sa.BigInteger()))
    for name in ("undo_facts", "undo", "undoes", "proposed", "approved_by"):
        op.add_column("entries", sa.Column(name, sa.Text()))
    op.add_column("entries", sa.Column("confirmed_ms", sa.BigInteger()))
    op.add_column("entries", sa.Column("origin", sa.Text()))
    op.add_column("work", sa.Column("mark", sa.BigInteger()))
    op.add_column("work", sa.Column("values_mark", sa.BigInteger()))
    op.add_column("work", sa.Column("traits", sa.Text()))
    op.add_column("work", sa.Column("receipt", sa.Text()))
    op.add_column("questions", sa.Column("covers", sa.Text()))
    op.add_column("waits", sa.Column("root_run_id", sa.Text()))
    op.add_column("runs", sa.Column("forked_from", sa.Text()))
    op.add_column("runs", sa.Column("forked_at", sa.Integer()))
    op.add_column("runs", sa.Column("lineage", sa.Text()))
    for table in ("runs", "work"):
        op.add_column(table, sa.Column("version", sa.BigInteger(), server_default=sa.text("1"), nullable=False))
    op.execute("ALTER TABLE runs DROP COLUMN progress")
    op.create_table(
        "unshared_calls",
        sa.Column("run_id", sa.Text(), primary_key=True),
        sa.Column("call_run_id", sa.Text(), primary_key=True),
        sa.Column("call_seq", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("tool", sa.Text(), nullable=False),
        _count("waived"),
        _count("reused"),
        sqlite_with_rowid=False,
    )
    op.create_table("encryption", sa.Column("secret", sa.Text(), primary_key=True), sqlite_with_rowid=False)
    op.create_table(
        "attempts",
        sa.Column("run_id", sa.Text(), primary_key=True),
        sa.Column("seq", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("number", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("started_at", sa.Text(), nullable=False),
        _count("after_backoff"),
        sa.Column("ending", sa.Text()),
        sa.Column("duration_ms", sa.BigInteger()),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "origins",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("digest", sa.Text(), nullable=False),
        *(sa.Column(name, sa.Text()) for name in ("model", "host", "instructions", "schemas", "content")),
    )

    op.execute("""
        UPDATE runs SET has_unknown = 1 WHERE run_id IN (
            SELECT run_id FROM entries WHERE category = 'unknown'
            UNION SELECT r.root_run_id FROM entries e JOIN runs r ON r.run_id = e.run_id WHERE e.category = 'unknown')
    """)
    op.execute("UPDATE runs SET due_at_once = 1 WHERE status = 'running' AND due_at IS NOT NULL")
    op.execute("UPDATE entries SET questioned = 1 WHERE (run_id, seq) IN (SELECT run_id, seq FROM questions)")
    op.execute("""
        UPDATE waits SET root_run_id = coalesce(r.root_run_id, r.run_id) FROM runs r WHERE r.run_id = waits.run_id
    """)
    for table in ("waiters", "waits", "writers"):
        _drop_rowid(op.get_bind(), table)
    _type_entries(op.get_bind())
    json_list = "json_group_array" if op.get_bind().dialect.name == "sqlite" else "json_agg"
    op.execute(f"""
        UPDATE entries SET undo_facts = '[' || reuse.run_ids || ',null,[]]' FROM (
            SELECT original_run_id, original_seq, CAST({json_list}(DISTINCT run_id) AS text) AS run_ids
            FROM entries WHERE original_run_id <> run_id GROUP BY original_run_id, original_seq) reuse
        WHERE entries.run_id = reuse.original_run_id AND entries.seq = reuse.original_seq
    """)
    _list_attempts(op.get_bind())
    _mark_effects(op.get_bind())
    _name_repeated_calls(op.get_bind())
    _replace_views()
    _list_effects()

    is_step = sa.text("step IS NOT NULL")
    op.create_index("steps_by_end", "entries", ["run_id", "end_seq"], sqlite_where=is_step, postgresql_where=is_step)
    _partial_index("calls_by_undo_mark", "entries", "undo_mark", "undo_mark IS NOT NULL")
    _partial_index("calls_by_undo_near", "entries", "undo_near", "undo_near IS NOT NULL")
    is_unusual = "category <> 'ok' OR original_run_id IS NOT NULL OR kind = 'attempt-failed'"
    _partial_index("unusual_entries", "entries", "run_id", is_unusual)
    _partial_index("replies_by_origin", "entries", "origin", "origin IS NOT NULL")
    op.create_index("origins_by_digest", "origins", ["digest"])
    for name in ("instructions", "schemas"):
        _partial_index(f"origins_by_{name}", "origins", name, f"{name} IS NOT NULL")
    op.create_index("waits_in_tree", "waits", ["root_run_id", "name"])
    op.create_index("work_by_mark", "work", ["mark"])
    _partial_index("work_by_values_mark", "work", "values_mark", "values_mark IS NOT NULL")
    _partial_index("work_of_format_1", "work", "scope", "traits IS NULL")
    _partial_index("runs_due_at_once", "runs", "due_at", "due_at_once = 1 AND due_at IS NOT NULL")
    _partial_index("runs_held_in_thread", "runs", "thread_key", "thread_key IS NOT NULL AND owner IS NOT NULL")
    _partial_index("runs_stranded", "runs", "id", "stranded = 1")
    _partial_index("runs_by_lineage", "runs", "lineage, root_run_id", "lineage IS NOT NULL")
    _partial_index("runs_forked_in_thread", "runs", "thread_key", "lineage = run_id")
    is_open = "thread_key IS NOT NULL AND (status <> 'completed' OR has_unknown = 1)"
    _partial_index("runs_open_in_thread", "runs", "thread_key, root_run_id, status", is_open)
    is_at_top = "thread_key IS NOT NULL AND root_run_id IS NULL"
    _partial_index("runs_at_top_of_thread", "runs", "thread_key, root_run_id, id", is_at_top)
    _partial_index("runs_due_by_tenant", "runs", "tenant, due_at, id", "due_at IS NOT NULL")
    _partial_index("runs_taken", "runs", "status, agent, kind", "status = 'running' AND due_at IS NULL")
    is_unfinished = "thread_key IS NOT NULL AND (status = 'running' OR due_at IS NOT NULL)"
    _partial_index("runs_unfinished_in_thread", "runs", "thread_key, id", is_unfinished)
    _partial_index("open_doubts", "questions", "work", "decision IS NULL AND reason = 'unknown-outcome'")


def _drop_rowid(connection: sa.Connection, table: str) -> None:
    """Make a SQLite table WITHOUT ROWID, so that its key needs no separate index. That takes creating it anew."""
    if connection.dialect.name == "sqlite":
        sql = "SELECT sql FROM sqlite_master WHERE tbl_name = ? AND sql IS NOT NULL ORDER BY type <> 'table'"
        create, *indexes = connection.exec_driver_sql(sql, (table,)).scalars()
        for statement in (
            f"CREATE TEMPORARY TABLE kept AS SELECT * FROM {table}",
            f"DROP TABLE {table}",
            f"{create} WITHOUT ROWID",
            f"INSERT INTO {table} SELECT * FROM temp.kept",
            "DROP TABLE temp.kept",
            *indexes,
        ):
            connection.exec_driver_sql(statement)


def _entries(connection: sa.Connection, columns: str, where: str) -> Iterator[list[Any]]:
    """Yield the matching entries in batches. Each row starts with `run_id` and `seq`."""
    select = sa.text(f"""
        SELECT run_id, seq, {columns} FROM entries WHERE (run_id, seq) > (:run_id, :seq) AND {where}
        ORDER BY run_id, seq LIMIT :limit
    """)
    after = {"run_id": "", "seq": 0}
    while found := connection.execute(select, after | {"limit": _BATCH}).all():
        yield list(found)
        after = {"run_id": found[-1][0], "seq": found[-1][1]}


def _type_entries(connection: sa.Connection) -> None:
    """Move fields into columns of their own from the JSON object in which format 1 kept them for a reply or a call."""
    update = sa.text("""
        UPDATE entries SET data = :data, estimated_tokens = :estimated_tokens, unreadable = :unreadable, child = :child,
            original_run_id = :original_run_id, original_seq = :original_seq, waiting = :waiting, erased = :erased
        WHERE run_id = :run_id AND seq = :seq
    """)
    for found in _entries(connection, "data", "kind IN ('model', 'tool') AND data IS NOT NULL"):
        if changed := [
            {"run_id": run_id, "seq": seq, **typed} for run_id, seq, data in found if (typed := _typed(data))
        ]:
            connection.execute(update, changed)


def _typed(text: str) -> dict[str, Any] | None:
    data = json.loads(text)
    names = set(data)
    typed = {name: int(data.pop(name, 0)) for name in ("estimated_tokens", "waiting", "erased")}
    words = {name: data.pop(name, None) for name in ("unreadable", "child")}
    run_id, seq = data.pop("duplicate_of", (None, None))
    if names == set(data):
        return None
    words["data"] = to_json(data) if data else None
    stored = {name: value and storable(value) for name, value in words.items()}
    return typed | stored | {"original_run_id": run_id, "original_seq": seq}


def _list_attempts(connection: sa.Connection) -> None:
    """Fill `attempts` from all that format 1 has: a call's first start, its last duration and a note per failure."""
    op.execute("""
        INSERT INTO attempts (run_id, seq, number, started_at, ending, duration_ms)
        SELECT run_id, seq, attempts, started_at, CASE WHEN duration_ms IS NOT NULL OR waiting = 1 THEN 'returned' END,
            duration_ms
        FROM entries WHERE kind = 'tool' AND attempts > 0 AND started_at IS NOT NULL
    """)
    insert = sa.text("""
        INSERT INTO attempts (run_id, seq, number, started_at, ending, duration_ms)
        VALUES (:run_id, :call, :attempt, :started_at, :ending, :duration_ms) ON CONFLICT (run_id, seq, number)
        DO UPDATE SET started_at = excluded.started_at, ending = excluded.ending, duration_ms = excluded.duration_ms
    """)
    # The attempt after a failure is assumed to have started when its backoff ended.
    follow = sa.text("""
        UPDATE attempts SET started_at = :next_at, after_backoff = :backed_off
        WHERE run_id = :run_id AND seq = :call AND number = :attempt + 1
    """)
    for found in _entries(connection, "started_at, data", "kind = 'attempt-failed'"):
        failures = [_failure(run_id, datetime.fromisoformat(at), json.loads(data)) for run_id, _, at, data in found]
        connection.execute(insert, failures)
        connection.execute(follow, failures)


def _failure(run_id: str, at: datetime, note: dict[str, Any]) -> dict[str, Any]:
    return note | {
        "run_id": run_id,
        "started_at": clock.stamp(at - timedelta(milliseconds=note["duration_ms"])),
        "ending": "in-doubt" if note["in_doubt"] else "failed",
        "next_at": clock.stamp(at + timedelta(seconds=note["backoff"] or 0)),
        "backed_off": int(bool(note["backoff"])),
    }


def _mark_effects(connection: sa.Connection) -> None:
    """Compute the marks by which duplicates find each effect.

    An effect whose arguments are erased gets no mark. Only its key stops its duplicates.
    """
    select = sa.text("""
        SELECT w.key, w.scope, r.tenant, r.thread_id, coalesce(r.root_run_id, r.run_id), e.tool, e.args, e.erased
        FROM work w
        JOIN entries e ON e.run_id = coalesce(w.done_run_id, w.run_id) AND e.seq = coalesce(w.done_seq, w.seq)
        JOIN runs r ON r.run_id = e.run_id
        WHERE w.key > :after ORDER BY w.key LIMIT :limit
    """)
    update = sa.text("UPDATE work SET mark = :mark, values_mark = :in_thread WHERE key = :key")
    after = ""
    while found := connection.execute(select, {"after": after, "limit": _BATCH}).all():
        if marks := [_marks(*row[:-1]) for row in found if not row[-1]]:
            connection.execute(update, marks)
        after = found[-1][0]


def _marks(key: str, window: str, tenant: str | None, thread: str | None, root: str, tool: str, args: str) -> Any:
    form = forms.loose(arguments_of(args))
    within = {"run": root, "thread": thread, "cross-run": None}[window]
    # With idempotency="args", format 2 also compares a call with the earlier runs of its thread.
    in_thread = forms.mark(forms.scope(tenant, "thread", thread, tool), form) if thread and window == "run" else None
    return {"key": key, "mark": forms.mark(forms.scope(tenant, window, within, tool), form), "in_thread": in_thread}


def _name_repeated_calls(connection: sa.Connection) -> None:
    """Record in each question about a duplicate which earlier call it means.

    Format 1 knew only the last call that did an effect. That is the call meant, unless it came after the question.
    """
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


def _replace_view(name: str, select: str) -> None:
    """Replace a view in a way that keeps its grants and users' views on it. SQLite cannot, and does not need to."""
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    if is_sqlite:
        op.execute(f"DROP VIEW {name}")
    op.execute(f"{'CREATE' if is_sqlite else 'CREATE OR REPLACE'} VIEW {name} AS {select}")


def _if_plain(value: str) -> str:
    """Return SQL for the value that gives NULL in an encrypted journal, so that no view shows ciphertext."""
    return f"CASE WHEN NOT EXISTS (SELECT 1 FROM encryption) THEN {value} END"


def _replace_views() -> None:
    pending = f"""
        SELECT q.id, q.run_id, q.seq, r.agent, r.thread_id, r.tenant, e.tool, {_if_plain("e.args")} AS args,
            q.reason, {_if_plain("q.idempotency_key")} AS idempotency_key, {_if_plain("q.detail")} AS detail,
            q.asked_at, {_if_plain("e.step")} AS step
        FROM questions q
        JOIN runs r ON r.run_id = q.run_id
        JOIN entries e ON e.run_id = q.run_id AND e.seq = q.seq
        WHERE q.decision IS NULL
    """
    timeline = f"""
        SELECT e.run_id, e.seq, e.kind, e.tool, {_if_plain("e.args")} AS args,
            CASE
                WHEN e.kind <> 'tool' OR e.category IS NOT NULL THEN 'done'
                ELSE coalesce(
                    (SELECT 'waiting' FROM waits w WHERE w.run_id = e.run_id AND w.seq = e.seq),
                    (SELECT CASE w.state WHEN 'executing' THEN 'in-flight' ELSE 'in-doubt' END
                     FROM work w WHERE w.key = e.work AND w.state IN ('executing', 'overdue', 'doubt')),
                    (SELECT 'awaiting-approval'
                     FROM questions q WHERE q.run_id = e.run_id AND q.seq = e.seq AND q.decision IS NULL),
                    CASE e.attempts WHEN 0 THEN 'not-started' ELSE 'started' END)
            END AS status,
            e.category, {_if_plain("e.content")} AS content, CASE e.kind WHEN 'tool' THEN e.attempts END AS attempts,
            e.started_at, e.duration_ms, e.input_tokens, e.output_tokens, e.cached_tokens, e.cost,
            {_if_plain("e.step")} AS step
        FROM entries e
        JOIN runs r ON r.run_id = e.run_id
        WHERE e.kind IN ('prompt', 'model', 'tool') AND r.removed IS NULL
    """
    waiting = """
        SELECT w.run_id, w.seq, r.tenant, e.tool, w.name, w.until, w.since
        FROM runs r
        JOIN waits w ON w.run_id = r.run_id
        JOIN entries e ON e.run_id = w.run_id AND e.seq = w.seq
        WHERE r.status IN ('running', 'paused', 'failed') AND e.category IS NULL
            AND (w.name IS NOT NULL OR w.until IS NOT NULL)
    """
    in_flight = f"""
        SELECT e.run_id, e.seq, e.tool, {_if_plain("e.args")} AS args,
            {_if_plain("substr(w.key, 1, 48)")} || '-' || w.generation AS idempotency_key,
            w.owner, e.started_at, w.state, w.deadline, r.tenant
        FROM runs r
        CROSS JOIN entries e
        CROSS JOIN work w
        WHERE r.status IN ('running', 'paused', 'failed', 'cancelled')
            AND e.run_id = r.run_id AND e.seq > r.reply_seq AND e.category IS NULL
            AND w.key = e.work AND w.run_id = e.run_id AND w.seq = e.seq
            AND w.state IN ('executing', 'overdue', 'doubt')
    """
    _replace_view("in_flight", in_flight)
    _replace_view("waiting", waiting)
    _replace_view("pending", pending)
    _replace_view("timeline", timeline)


def _list_effects() -> None:
    """Create the `effects` view and fill the columns that it reads.

    Format 1 did not record when an effect was confirmed, so that is estimated from its call's duration.
    """
    op.execute("""
        UPDATE entries SET confirmed_ms = coalesce(duration_ms, 0)
        WHERE kind = 'tool' AND work IS NOT NULL AND attempts > 0 AND original_run_id IS NULL AND (
            category IN ('ok', 'empty-result') OR waiting = 1
            OR category = 'unknown' AND substr(content, 1, 34) = '[unknown] The call was carried out'
            OR EXISTS (SELECT 1 FROM work w
                WHERE w.key = entries.work AND w.done_run_id = entries.run_id AND w.done_seq = entries.seq))
    """)
    op.execute("""
        UPDATE entries SET approved_by = (
            SELECT decided_by FROM questions q
            WHERE q.run_id = entries.run_id AND q.seq = entries.seq AND q.decision = 'approve'
            ORDER BY q.id DESC LIMIT 1)
        WHERE questioned = 1
    """)
    confirmed_at = {
        "sqlite": "strftime('%Y-%m-%dT%H:%M:%fZ', e.started_at, (e.confirmed_ms / 1000.0) || ' seconds')",
        "postgresql": """to_char(CAST(e.started_at AS timestamp) + e.confirmed_ms * interval '1 millisecond',
            'YYYY-MM-DD"T"HH24:MI:SS.MS"Z"')""",
    }[op.get_bind().dialect.name]
    op.get_bind().exec_driver_sql(f"""
        CREATE VIEW effects AS
        SELECT e.run_id, e.seq, r.tenant, e.tool, CASE e.erased WHEN 0 THEN {_if_plain("e.args")} END AS args,
            CASE WHEN e.format IS NOT NULL THEN substr({_if_plain("e.content")}, e.result_at + 1) END AS result,
            {_if_plain("substr(e.work, 1, 48)")} || '-' || e.generation AS idempotency_key,
            {confirmed_at} AS finished_at,
            e.approved_by, coalesce(e.undo, '') = 'undone' AS undone
        FROM entries e
        JOIN runs r ON r.run_id = e.run_id
        WHERE e.confirmed_ms IS NOT NULL
    """)


def _count(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.Integer(), server_default=sa.text("0"), nullable=False)


def _partial_index(name: str, table: str, columns: str, where: str) -> None:
    op.create_index(name, table, columns.split(", "), sqlite_where=sa.text(where), postgresql_where=sa.text(where))
