"""The journal's tables and views in SQL.

A change here needs a migration, and a test compares the two. `new_journal.sql` is generated from this module, by
`python -m durable_agent.journal.schema.tables`.

A run's *tree* is the run with the runs of its sub-agents, and its *root* is the run at the top. A call is *open* until
it has a `category`, which is its outcome.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Index,
    Integer,
    MetaData,
    NullPool,
    Table,
    Text,
    create_engine,
    text,
)

from durable_agent.journal.schema import formats

_Id = BigInteger().with_variant(Integer, "sqlite")
metadata = MetaData()


def _text(name: str, *, required: bool = False) -> Column[str]:
    return Column(name, Text, nullable=not required)


def _count(name: str) -> Column[int]:
    return Column(name, Integer, nullable=False, server_default=text("0"))


def _version() -> Column[int]:
    """Return the column that counts changes to a row and to those that belong to it. See `storage/transaction.py`."""
    return Column("version", BigInteger, nullable=False, server_default=text("1"))


def _index(name: str, *columns: str, where: str, **options: Any) -> Index:
    return Index(name, *columns, sqlite_where=text(where), postgresql_where=text(where), **options)


# One row for each run.
runs = Table(
    "runs",
    metadata,
    Column("id", _Id, primary_key=True),
    _text("run_id", required=True),
    _text("status", required=True),
    _text("agent"),
    _text("thread_id"),
    _text("tenant"),
    _text("metadata", required=True),
    _text("owner"),
    _text("error"),
    _text("created_at", required=True),
    _text("updated_at", required=True),
    _text("thread_key"),  # The tenant and the thread in one value, which an index and `=` can handle.
    Column("kind", Text, nullable=False, server_default="agent"),  # Only an agent's run is in its thread's history.
    _text("parent_run_id"),
    _text("root_run_id"),
    _count("epoch"),  # How often a process has taken the run. An execution with an older number has lost it.
    _count("last_seq"),
    _count("had_deps"),  # 1 if some caller gave the run deps, which its tools presumably need.
    _text("due_at"),  # The time from which a worker should continue the run.
    _count("crashes"),  # Consecutive crashes. Reset when the run's tree records a new reply or outcome.
    _count("failures"),  # Consecutive failures that may be temporary. Reset like `crashes`.
    _text("removed"),  # 'pruned' or 'erased' if the row is a tombstone, which keeps the id from being used again.
    _count("removed_seq"),  # The `last_seq` when the run was last pruned or erased.
    # The next four are copies that spare lists a visit to `entries`. `labels.py` makes the last three of them.
    _count("reply_seq"),  # The `seq` of the last reply, or 0 in a workflow. Every open call comes after it.
    _text("tools"),
    _text("title"),
    _text("search"),
    _count("due_at_once"),  # 1 if `due_at` is not a timer, so that a clock that is set back must not delay the run.
    _count("has_unknown"),  # 1 if a call of this run, or of a run below it, has ended as "unknown".
    _count("restored"),  # The number of backups in which the run was unfinished. See `permissions.has_caught_up`.
    _count("stranded"),  # 1 if some version of the agent could not continue the run.
    _count("asleep"),  # Whether the run's parent may skip it until it is due. See `transitions/family.py`.
    _count("undoing"),  # 1 if it is cancelled, and executes only to undo its effects. See `transitions/undoing.py`.
    _count("unread"),  # The number of messages that its root's model has not read. See `transitions/messages.py`.
    _text("forked_from"),  # The run whose history a fork shares, up to the entry `forked_at`.
    Column("forked_at", Integer),
    _text("lineage"),  # The first original run, in its tree and those of all its forks. See `transitions/lineage.py`.
    _version(),
    Index("runs_by_run_id", "run_id", unique=True),
    # This is enough to count runs without reading their rows.
    Index("runs_by_status", "status", "id", "tenant", "removed"),
    _index("runs_by_due_at", "due_at", "id", where="due_at IS NOT NULL"),
    _index("runs_by_parent", "parent_run_id", where="parent_run_id IS NOT NULL"),
    _index("runs_by_thread", "thread_key", "id", where="thread_key IS NOT NULL"),
    _index(
        "runs_at_top_of_thread",
        "thread_key",
        "root_run_id",  # It is always NULL here, but SQLite would otherwise prefer `runs_by_thread`.
        "id",
        where="thread_key IS NOT NULL AND root_run_id IS NULL",
    ),
    _index("runs_held_in_thread", "thread_key", where="thread_key IS NOT NULL AND owner IS NOT NULL"),
    _index("runs_due_at_once", "due_at", where="due_at_once = 1 AND due_at IS NOT NULL"),
    _index("runs_due_by_tenant", "tenant", "due_at", "id", where="due_at IS NOT NULL"),
    _index("runs_taken", "status", "agent", "kind", where="status = 'running' AND due_at IS NULL"),
    _index(
        "runs_unfinished_in_thread",
        "thread_key",
        "id",
        where="thread_key IS NOT NULL AND (status = 'running' OR due_at IS NOT NULL)",
    ),
    _index("runs_stranded", "id", where="stranded = 1"),
    _index("runs_by_lineage", "lineage", "root_run_id", where="lineage IS NOT NULL"),
    _index("runs_forked_in_thread", "thread_key", where="lineage = run_id"),
    _index(
        "runs_open_in_thread",
        "thread_key",
        "root_run_id",
        "status",
        where="thread_key IS NOT NULL AND (status <> 'completed' OR has_unknown = 1)",
    ),
)

# Everything that happened in a run, in order: the prompt, replies and calls, and between them notes on
# failed attempts, pauses, decisions and resumes. A call's row is updated as it starts and ends, and each of
# those moments takes a `seq` too. `entries.py` has a type for each kind, which names the columns that it uses.
entries = Table(
    "entries",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("seq", Integer, primary_key=True, autoincrement=False),
    _text("kind", required=True),
    _text("tool"),
    _text("call_id"),
    _text("category"),
    _text("format"),
    _count("result_at"),
    _count("attempts"),
    _text("work"),  # The key of the call's effect, in the table `work`.
    Column("generation", Integer),  # The effect's generation when the call last attempted it.
    _text("approved"),
    _count("input_tokens"),
    _count("output_tokens"),
    _count("cached_tokens"),
    _text("cost"),
    Column("start_seq", Integer),
    Column("end_seq", Integer),
    _text("started_at"),
    Column("duration_ms", BigInteger),
    # The long values come last, so that SQLite reads the others without passing over them.
    _text("args"),
    _text("data"),
    _text("content"),
    _text("defaults"),  # The constant defaults that the call was last shown or attempted with.
    _count("waived"),  # Which later calls do not ask a question because of this one. See `rows.LIKENESS_APPROVED`.
    _text("secrets"),  # The paths of the arguments that the call's tool declares secret.
    _count("estimated_tokens"),  # An estimate of the tokens that the model provider did not count for a reply.
    _text("unreadable"),  # The reason why what the model sent could not be kept as the call's arguments.
    _text("unseen"),  # The earlier calls that the model had not seen finish when it asked for this open one.
    _text("child"),  # The run of the sub-agent that the call has started.
    _text("original_run_id"),  # This and `original_seq` name the call that this one is a duplicate of.
    Column("original_seq", Integer),
    _count("waiting"),  # 1 if a call's tool has finished and paused the run (see `waits`), or a message is unread.
    _count("erased"),  # 1 if the call is kept only for its key, without its arguments and its result.
    _count("questioned"),  # 1 if a question has been asked about the call.
    _text("step"),  # The name of a workflow's step.
    _text("blocks"),  # The names of the `undo_on_failure` blocks around the step.
    _text("received"),  # If the tool has an undo, the values that it got and that the undo needs. See `tools/undo.py`.
    Column("undo_mark", BigInteger),  # The hash by which a direct call of the tool's undo finds this call.
    Column("undo_near", BigInteger),  # The hash by which a reworded direct call in the same thread or run finds it.
    _text("undo_facts"),  # Other calls that bear on undoing this one. See `transitions/undos.py`.
    # What undoing has done with the effect: 'undone', 'standing' (it has no undo), 'kept' (by a person) or 'unknown'.
    # Three more values mark special calls. A 'stand-in' has no effect of its own, and only settles a doubt of a
    # cancelled run below. A 'block' records the failure of an `undo_on_failure` block, and becomes an 'undone-block'
    # after the block's last undo.
    _text("undo"),
    _text("undoes"),  # The call whose effect this one undoes.
    _text("proposed"),  # The arguments that were asked for, if a person has replaced them with `args`.
    _text("approved_by"),  # Who last approved the call. The question says so too, but pruning removes that.
    # How long after `started_at` the call's own effect was known to have happened. A timestamp would take more room.
    Column("confirmed_ms", BigInteger),
    # The digest in `origins` of what produced this reply and those after it. It is set only on the first reply of an
    # execution, and on each reply where it changes. For a message, it is a hash of the id that the sender gave.
    _text("origin"),
    _index("replies_by_origin", "origin", where="origin IS NOT NULL"),
    _index("unusual_entries", "run_id", where=formats.IS_UNUSUAL),
    _index("calls_by_undo_mark", "undo_mark", where="undo_mark IS NOT NULL"),
    _index("calls_by_undo_near", "undo_near", where="undo_near IS NOT NULL"),
    _index("steps_by_end", "run_id", "end_seq", where="step IS NOT NULL"),
)

# What produced the replies. A row is either a text, or an origin, which names a model and two texts. All runs share
# these rows, and find them by their digest, a hash of what they say. A digest can occur twice: two processes may store
# the same row at the same moment, and a unique index would make one of them wait.
origins = Table(
    "origins",
    metadata,
    Column("id", _Id, primary_key=True),
    _text("digest", required=True),
    _text("model"),
    _text("host"),
    _text("instructions"),  # This and `schemas` each hold the digest of a text.
    _text("schemas"),
    _text("content"),
    Index("origins_by_digest", "digest"),
    _index("origins_by_instructions", "instructions", where="instructions IS NOT NULL"),
    _index("origins_by_schemas", "schemas", where="schemas IS NOT NULL"),
)

# One row for each execution of a tool, written with its intent.
attempts = Table(
    "attempts",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("seq", Integer, primary_key=True, autoincrement=False),
    Column("number", Integer, primary_key=True, autoincrement=False),
    _text("started_at", required=True),
    _count("after_backoff"),  # 1 if the attempt was made after the backoff that followed the previous one.
    _text("ending"),  # 'returned', 'failed' or 'in-doubt'. NULL while it runs, and if its process died.
    Column("duration_ms", BigInteger),
    sqlite_with_rowid=False,
)

# One row for each effect in the outside world. `policy.Effect` says what the columns mean. The table keeps the name
# that it has in format 1.
# A row whose key starts with 'edit' is not an effect. It lets later calls find the arguments that were proposed for a
# call before a person edited them.
work = Table(
    "work",
    metadata,
    Column("key", Text, primary_key=True),
    _text("scope", required=True),
    _text("state", required=True),
    _count("generation"),
    _count("attempt"),
    _text("run_id"),
    Column("seq", Integer),
    _text("done_run_id"),
    Column("done_seq", Integer),
    _count("doubted"),
    _text("first_at"),
    _text("safe_until"),
    _text("deadline"),
    _text("ended_at"),
    _text("owner"),
    _text("why"),
    _text("defaults"),
    # The next three are what later calls are compared with, to find duplicates. See `repeats.py`.
    Column("mark", BigInteger),
    Column("values_mark", BigInteger),  # NULL where it equals `mark`.
    _text("traits"),
    _text("receipt"),  # For an unsettled attempt with `transaction=`: its database's id, a space, and its start time.
    _version(),
    Index("work_by_mark", "mark"),
    _index("work_by_values_mark", "values_mark", where="values_mark IS NOT NULL"),
    _index("work_of_format_1", "scope", where="traits IS NULL"),
    sqlite_with_rowid=False,
)

# One row for each question. It is open while `decision` is NULL.
questions = Table(
    "questions",
    metadata,
    Column("id", _Id, primary_key=True),
    _text("run_id", required=True),
    Column("seq", Integer, nullable=False),
    _text("reason", required=True),
    _text("work"),
    _text("idempotency_key"),
    _text("detail", required=True),
    _text("asked_at", required=True),
    _text("decision"),
    _text("message"),
    _text("note"),
    _text("decided_by"),
    _text("decided_at"),
    _count("announced"),
    _text("announcer"),
    _text("covers"),  # What an approval settles. See `transitions/permissions.py`.
    _index("questions_to_announce", "id", where="decision IS NULL AND announced = 0"),
    _index("open_doubts", "work", where="decision IS NULL AND reason = 'unknown-outcome'"),
    Index("questions_by_call", "run_id", "seq"),
    _index("one_open_question_per_call", "run_id", "seq", where="decision IS NULL", unique=True),
    # Ids are never reused, because an old link or command must not answer a new question.
    sqlite_autoincrement=True,
)

# The calls that wait on each question: the one that it is about, and the duplicates that share its doubt. The call of a
# sub-agent has no rows for its child's questions, since they would be written anew at every resume.
waiters = Table(
    "waiters",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("seq", Integer, primary_key=True, autoincrement=False),
    Column("question_id", BigInteger, primary_key=True, autoincrement=False),
    Index("waiters_by_question", "question_id"),
    sqlite_with_rowid=False,
)

# The calls that have paused their run to wait for a time, a result from outside or a person's answer.
waits = Table(
    "waits",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("seq", Integer, primary_key=True, autoincrement=False),
    _text("name"),
    _text("until"),
    _text("since", required=True),
    _text("format"),
    _text("result"),
    _text("root_run_id"),
    Index("waits_in_tree", "root_run_id", "name"),
    sqlite_with_rowid=False,
)

# The results that were delivered from outside. One may come before the call that waits for it.
deliveries = Table(
    "deliveries",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    _text("delivered_at", required=True),
    _text("format"),
    _text("result"),
)

# For each root run of a lineage (a run and its forks), the side effects that the others have attempted and that its own
# history lacks. See `transitions/lineage.py`.
unshared_calls = Table(
    "unshared_calls",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("call_run_id", Text, primary_key=True),
    Column("call_seq", Integer, primary_key=True, autoincrement=False),
    _text("tool", required=True),
    _count("waived"),  # This is like a call's `waived`, but holds only for this run.
    _count("reused"),  # 1 for the first call of its tool whose effect this run has since reused as a duplicate.
    sqlite_with_rowid=False,
)

# The audit record of keys that an operator released. Pruning leaves it alone.
releases = Table(
    "releases",
    metadata,
    Column("id", _Id, primary_key=True),
    _text("run_id", required=True),
    Column("seq", Integer, nullable=False),
    _text("tenant"),
    _text("tool", required=True),
    _text("idempotency_key", required=True),
    _text("released_by"),
    _text("note"),
    _text("released_at", required=True),
    Index("releases_by_run", "run_id"),
)

# On PostgreSQL, one row for each writing session. `commits` is the number of its last commit, which settles a commit
# whose acknowledgement was lost. It is -1 once the process has given up on the session, which can then commit nothing
# more.
writers = Table(
    "writers",
    metadata,
    Column("owner", Text, primary_key=True),
    _text("since", required=True),
    Column("commits", BigInteger, nullable=False, server_default=text("0")),
    sqlite_with_rowid=False,
)

# An encrypted journal has one row here, with its secret, wrapped by the user's key. See `cipher.py`.
encryption = Table("encryption", metadata, Column("secret", Text, primary_key=True), sqlite_with_rowid=False)


def _if_plain(value: str) -> str:
    """Return SQL for the value that gives NULL in an encrypted journal, so that no view shows ciphertext."""
    return f"CASE WHEN NOT EXISTS (SELECT 1 FROM encryption) THEN {value} END"


_VIEWS = {
    "timeline": f"""
        SELECT e.run_id, e.seq, e.kind, e.tool, {_if_plain("e.args")} AS args,
            {formats.ENTRY_STATUS} AS status,
            e.category, {_if_plain("e.content")} AS content, CASE e.kind WHEN 'tool' THEN e.attempts END AS attempts,
            e.started_at, e.duration_ms, e.input_tokens, e.output_tokens, e.cached_tokens, e.cost,
            {_if_plain("e.step")} AS step
        FROM entries e
        JOIN runs r ON r.run_id = e.run_id
        WHERE e.kind IN ('prompt', 'model', 'tool') AND r.removed IS NULL
    """,
    "pending": f"""
        SELECT q.id, q.run_id, q.seq, r.agent, r.thread_id, r.tenant, e.tool, {_if_plain("e.args")} AS args,
            q.reason, {_if_plain("q.idempotency_key")} AS idempotency_key, {_if_plain("q.detail")} AS detail,
            q.asked_at, {_if_plain("e.step")} AS step
        FROM questions q
        JOIN runs r ON r.run_id = q.run_id
        JOIN entries e ON e.run_id = q.run_id AND e.seq = q.seq
        WHERE q.decision IS NULL
    """,
    "waiting": """
        SELECT w.run_id, w.seq, r.tenant, e.tool, w.name, w.until, w.since
        FROM runs r
        JOIN waits w ON w.run_id = r.run_id
        JOIN entries e ON e.run_id = w.run_id AND e.seq = w.seq
        WHERE r.status IN ('running', 'paused', 'failed') AND e.category IS NULL
            AND (w.name IS NOT NULL OR w.until IS NOT NULL)
    """,
    # CROSS JOIN holds SQLite to this order, in which it visits only the last calls of unfinished runs.
    "in_flight": f"""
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
    """,
    "effects": f"""
        SELECT e.run_id, e.seq, r.tenant, e.tool, CASE e.erased WHEN 0 THEN {_if_plain("e.args")} END AS args,
            CASE WHEN e.format IS NOT NULL THEN substr({_if_plain("e.content")}, e.result_at + 1) END AS result,
            {_if_plain("substr(e.work, 1, 48)")} || '-' || e.generation AS idempotency_key,
            {{confirmed_at}} AS finished_at,
            e.approved_by, coalesce(e.undo, '') = 'undone' AS undone
        FROM entries e
        JOIN runs r ON r.run_id = e.run_id
        WHERE e.confirmed_ms IS NOT NULL
    """,
}
_CONFIRMED_AT = {
    "sqlite": "strftime('%Y-%m-%dT%H:%M:%fZ', e.started_at, (e.confirmed_ms / 1000.0) || ' seconds')",
    "postgresql": """to_char(CAST(e.started_at AS timestamp) + e.confirmed_ms * interval '1 millisecond',
        'YYYY-MM-DD"T"HH24:MI:SS.MS"Z"')""",
}


def create(connection: Connection) -> None:
    """Create a new journal as the migrations would leave it, in a fraction of their time."""
    metadata.create_all(connection, checkfirst=False)
    for name, query in _VIEWS.items():
        select = query.format(confirmed_at=_CONFIRMED_AT[connection.dialect.name])
        connection.exec_driver_sql(f"CREATE VIEW {name} AS {select}")
    version = Table(
        formats.VERSION_TABLE, MetaData(), Column("version_num", Text, primary_key=True), sqlite_with_rowid=False
    )
    version.create(connection)
    connection.execute(version.insert().values(version_num=formats.REVISIONS[-1]))


def sqlite_script() -> str:
    """Return the text of `new_journal.sql`."""
    with create_engine("sqlite://", poolclass=NullPool).connect() as connection:
        create(connection)
        made = connection.exec_driver_sql(
            "SELECT sql FROM sqlite_master WHERE name NOT LIKE 'sqlite%' ORDER BY type <> 'table', type, name"
        )
        lines = [line.rstrip() for (sql,) in made for line in f"{sql.strip()};".splitlines()]
    stamp = f"INSERT INTO {formats.VERSION_TABLE} VALUES ('{formats.REVISIONS[-1]}');"
    return "\n".join(["-- Written by: python -m durable_agent.journal.schema.tables", *lines, stamp, ""])


if __name__ == "__main__":
    formats.NEW_JOURNAL.write_text(sqlite_script())
