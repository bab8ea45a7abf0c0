"""The first format of the journal."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "deliveries",
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("delivered_at", sa.Text(), nullable=False),
        sa.Column("format", sa.Text(), nullable=True),
        sa.Column("result", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("run_id", "name"),
    )
    op.create_table(
        "entries",
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("seq", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("tool", sa.Text(), nullable=True),
        sa.Column("call_id", sa.Text(), nullable=True),
        sa.Column("category", sa.Text(), nullable=True),
        sa.Column("format", sa.Text(), nullable=True),
        sa.Column("result_at", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("attempts", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("work", sa.Text(), nullable=True),
        sa.Column("generation", sa.Integer(), nullable=True),
        sa.Column("approved", sa.Text(), nullable=True),
        sa.Column("input_tokens", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("output_tokens", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("cached_tokens", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("cost", sa.Text(), nullable=True),
        sa.Column("start_seq", sa.Integer(), nullable=True),
        sa.Column("end_seq", sa.Integer(), nullable=True),
        sa.Column("started_at", sa.Text(), nullable=True),
        sa.Column("duration_ms", sa.BigInteger(), nullable=True),
        sa.Column("args", sa.Text(), nullable=True),
        sa.Column("data", sa.Text(), nullable=True),
        sa.Column("content", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("run_id", "seq"),
    )
    op.create_table(
        "questions",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("seq", sa.Integer(), nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("work", sa.Text(), nullable=True),
        sa.Column("idempotency_key", sa.Text(), nullable=True),
        sa.Column("detail", sa.Text(), nullable=False),
        sa.Column("asked_at", sa.Text(), nullable=False),
        sa.Column("decision", sa.Text(), nullable=True),
        sa.Column("message", sa.Text(), nullable=True),
        sa.Column("note", sa.Text(), nullable=True),
        sa.Column("decided_by", sa.Text(), nullable=True),
        sa.Column("decided_at", sa.Text(), nullable=True),
        sa.Column("announced", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("announcer", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index(
        "one_open_question_per_call",
        "questions",
        ["run_id", "seq"],
        unique=True,
        sqlite_where=sa.text("decision IS NULL"),
        postgresql_where=sa.text("decision IS NULL"),
    )
    op.create_index("questions_by_call", "questions", ["run_id", "seq"])
    op.create_index(
        "questions_to_announce",
        "questions",
        ["id"],
        sqlite_where=sa.text("decision IS NULL AND announced = 0"),
        postgresql_where=sa.text("decision IS NULL AND announced = 0"),
    )
    op.create_table(
        "releases",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("seq", sa.Integer(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=True),
        sa.Column("tool", sa.Text(), nullable=False),
        sa.Column("idempotency_key", sa.Text(), nullable=False),
        sa.Column("released_by", sa.Text(), nullable=True),
        sa.Column("note", sa.Text(), nullable=True),
        sa.Column("released_at", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("releases_by_run", "releases", ["run_id"])
    op.create_table(
        "runs",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("agent", sa.Text(), nullable=True),
        sa.Column("thread_id", sa.Text(), nullable=True),
        sa.Column("tenant", sa.Text(), nullable=True),
        sa.Column("metadata", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("created_at", sa.Text(), nullable=False),
        sa.Column("updated_at", sa.Text(), nullable=False),
        sa.Column("thread_key", sa.Text(), nullable=True),
        sa.Column("kind", sa.Text(), server_default="agent", nullable=False),
        sa.Column("parent_run_id", sa.Text(), nullable=True),
        sa.Column("root_run_id", sa.Text(), nullable=True),
        sa.Column("epoch", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("last_seq", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("had_deps", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("due_at", sa.Text(), nullable=True),
        sa.Column("crashes", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("failures", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("progress", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("removed", sa.Text(), nullable=True),
        sa.Column("removed_seq", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("reply_seq", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("tools", sa.Text(), nullable=True),
        sa.Column("title", sa.Text(), nullable=True),
        sa.Column("search", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(
        "runs_by_due_at",
        "runs",
        ["due_at", "id"],
        sqlite_where=sa.text("due_at IS NOT NULL"),
        postgresql_where=sa.text("due_at IS NOT NULL"),
    )
    op.create_index(
        "runs_by_parent",
        "runs",
        ["parent_run_id"],
        sqlite_where=sa.text("parent_run_id IS NOT NULL"),
        postgresql_where=sa.text("parent_run_id IS NOT NULL"),
    )
    op.create_index("runs_by_run_id", "runs", ["run_id"], unique=True)
    op.create_index("runs_by_status", "runs", ["status", "id", "tenant", "removed"])
    op.create_index(
        "runs_by_thread",
        "runs",
        ["thread_key", "id"],
        sqlite_where=sa.text("thread_key IS NOT NULL"),
        postgresql_where=sa.text("thread_key IS NOT NULL"),
    )
    op.create_table(
        "waiters",
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("seq", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("question_id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.PrimaryKeyConstraint("run_id", "seq", "question_id"),
    )
    op.create_index("waiters_by_question", "waiters", ["question_id"])
    op.create_table(
        "waits",
        sa.Column("run_id", sa.Text(), nullable=False),
        sa.Column("seq", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("name", sa.Text(), nullable=True),
        sa.Column("until", sa.Text(), nullable=True),
        sa.Column("since", sa.Text(), nullable=False),
        sa.Column("format", sa.Text(), nullable=True),
        sa.Column("result", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("run_id", "seq"),
    )
    op.create_table(
        "work",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("generation", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("attempt", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("run_id", sa.Text(), nullable=True),
        sa.Column("seq", sa.Integer(), nullable=True),
        sa.Column("done_run_id", sa.Text(), nullable=True),
        sa.Column("done_seq", sa.Integer(), nullable=True),
        sa.Column("doubted", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("first_at", sa.Text(), nullable=True),
        sa.Column("safe_until", sa.Text(), nullable=True),
        sa.Column("deadline", sa.Text(), nullable=True),
        sa.Column("ended_at", sa.Text(), nullable=True),
        sa.Column("owner", sa.Text(), nullable=True),
        sa.Column("why", sa.Text(), nullable=True),
        sa.Column("defaults", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("key"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "writers",
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("since", sa.Text(), nullable=False),
        sa.Column("commits", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("owner"),
    )
    op.execute("""
        CREATE VIEW timeline AS
        SELECT e.run_id, e.seq, e.kind, e.tool, e.args,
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
            e.category, e.content, CASE e.kind WHEN 'tool' THEN e.attempts END AS attempts,
            e.started_at, e.duration_ms, e.input_tokens, e.output_tokens, e.cached_tokens, e.cost
        FROM entries e
        JOIN runs r ON r.run_id = e.run_id
        WHERE e.kind IN ('prompt', 'model', 'tool') AND r.removed IS NULL
    """)
    op.execute("""
        CREATE VIEW pending AS
        SELECT q.id, q.run_id, q.seq, r.agent, r.thread_id, r.tenant, e.tool, e.args, q.reason,
            q.idempotency_key, q.detail, q.asked_at
        FROM questions q
        JOIN runs r ON r.run_id = q.run_id
        JOIN entries e ON e.run_id = q.run_id AND e.seq = q.seq
        WHERE q.decision IS NULL
    """)
    op.execute("""
        CREATE VIEW waiting AS
        SELECT w.run_id, w.seq, r.tenant, e.tool, w.name, w.until, w.since
        FROM runs r
        JOIN waits w ON w.run_id = r.run_id
        JOIN entries e ON e.run_id = w.run_id AND e.seq = w.seq
        WHERE r.status IN ('running', 'paused', 'failed') AND e.category IS NULL
    """)
    op.execute("""
        CREATE VIEW in_flight AS
        SELECT e.run_id, e.seq, e.tool, e.args, substr(w.key, 1, 48) || '-' || w.generation AS idempotency_key,
            w.owner, e.started_at, w.state, w.deadline, r.tenant
        FROM runs r
        CROSS JOIN entries e
        CROSS JOIN work w
        WHERE r.status IN ('running', 'paused', 'failed', 'cancelled')
            AND e.run_id = r.run_id AND e.seq > r.reply_seq AND e.category IS NULL
            AND w.key = e.work AND w.run_id = e.run_id AND w.seq = e.seq
            AND w.state IN ('executing', 'overdue', 'doubt')
    """)
