"""The receipts table in the user's database, which says whether the transaction of an attempt has committed.

A receipt's key is the effect's provider key. An attempt inserts it first, and commits it with the tool's writes.
A missing receipt proves nothing, because its attempt may yet commit. So whoever wants to know tries to insert a *void*
receipt. The database makes that wait for an attempt that holds the key, and a void that is committed shuts out an
attempt that has not got so far. Attempts with a higher number may replace it.

    begun   The tool is running. Others see this only if the tool has committed through the driver, behind our back.
    done    The transaction has committed, with this outcome.
    void    No attempt up to this number has committed, and none of them can.

One more row describes the table itself. Its `outcome` is a random id, by which an intent names the database that
will have its receipt. Its `started_at` is that of the newest receipt that was pruned: about attempts up to then, the
lack of a receipt says nothing.
"""

import json
import uuid
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from durable_agent import transcript
from durable_agent.entries import Outcome, Parking, Result

if TYPE_CHECKING:
    from sqlalchemy import Connection, MetaData, Table, TextClause

TABLE = "durable_agent_receipts"
_SELF = "(this table)"
_CREATION_LOCK = 0x6461_7263_7074

key_prefix = ""
"""The crash kit plays one run many times, each in a new journal, and sets this to keep their receipts apart."""


class Claim(NamedTuple):
    """One attempt, as its intent in the journal describes it."""

    key: str
    attempt: int
    database: str
    started_at: str
    run_id: str
    tenant: str | None


class Undecidable(Exception):
    """This table cannot speak for the attempt. The message says why, in words for a person."""


def receipts_table(metadata: "MetaData") -> "Table":
    """Declare the table that `transaction=` needs, so that your own migrations create it and do not drop it."""
    from sqlalchemy import Column, Integer, Table, Text

    return Table(
        TABLE,
        metadata,
        Column("key", Text, primary_key=True),
        Column("state", Text, nullable=False),
        Column("attempt", Integer, nullable=False),
        Column("started_at", Text, nullable=False),
        Column("run_id", Text),
        Column("tenant", Text),
        Column("outcome", Text),
        keep_existing=True,
    )


def exists(connection: "Connection") -> bool:
    from sqlalchemy import inspect

    return inspect(connection).has_table(TABLE)


def database_id(connection: "Connection") -> str:
    """Make the table and its id, where they are missing. A role that may not create tables can use one that exists."""
    from sqlalchemy import MetaData
    from sqlalchemy.schema import CreateTable

    if not exists(connection):
        if connection.dialect.name == "postgresql":
            # There, IF NOT EXISTS fails when two transactions create the table at once.
            _run(connection, f"SELECT pg_advisory_xact_lock({_CREATION_LOCK})")
        create = CreateTable(receipts_table(MetaData()), if_not_exists=True)
        connection.exec_driver_sql(str(create.compile(dialect=connection.dialect)))
    insert = f"""INSERT INTO {TABLE} (key, state, attempt, started_at, outcome) VALUES (:key, 'table', 0, '', :id)
        ON CONFLICT (key) DO NOTHING"""
    _run(connection, insert, key=_SELF, id=uuid.uuid4().hex)
    return str(_run(connection, f"SELECT outcome FROM {TABLE} WHERE key = :key", key=_SELF).scalar_one())


def begin(connection: "Connection", claim: Claim) -> Outcome | None:
    """Take the key for an attempt. Returns the outcome instead if the effect has one already."""
    # A committed 'begun' has gone to a person, so a later attempt is one that they have ordered.
    has_won, _, outcome = _insert(connection, claim, "begun", replaces="'void', 'begun'")
    if not (has_won or outcome):
        raise Undecidable("it was given up before its transaction began")
    return outcome


def finish(connection: "Connection", claim: Claim, outcome: Outcome) -> bool:
    """Add the outcome. False if the receipt is gone, because the transaction that inserted it was rolled back."""
    sql = f"""UPDATE {TABLE} SET state = 'done', outcome = :outcome
        WHERE key = :key AND state = 'begun' AND attempt = :attempt"""
    return bool(_run(connection, sql, key=claim.key, attempt=claim.attempt, outcome=_encoded(outcome)).rowcount)


def has_leaked(connection: "Connection", claim: Claim) -> bool:
    """After a rollback: whether the attempt's receipt was committed all the same."""
    sql = f"SELECT 1 FROM {TABLE} WHERE key = :key AND state = 'begun' AND attempt = :attempt"
    return bool(_run(connection, sql, key=claim.key, attempt=claim.attempt).all())


def void(connection: "Connection", claim: Claim) -> Outcome | None:
    """The attempt's outcome if it has committed. Otherwise it never will, once this transaction has."""
    _, state, outcome = _insert(connection, claim, "void", replaces="'void'")
    if state == "begun":
        raise Undecidable("the tool committed a part of its work by itself")
    return outcome


def _insert(connection: "Connection", claim: Claim, state: str, replaces: str) -> tuple[bool, str, Outcome | None]:
    """Whether the insert won, and then the receipt's state and outcome."""
    # `started_at` never goes back, whatever the clocks do, so that pruning a receipt covers every attempt before it.
    sql = f"""INSERT INTO {TABLE} AS r (key, state, attempt, started_at, run_id, tenant)
        VALUES (:key, '{state}', :attempt, :started_at, :run_id, :tenant)
        ON CONFLICT (key) DO UPDATE SET state = excluded.state, attempt = excluded.attempt, run_id = excluded.run_id,
            started_at = CASE WHEN r.started_at > excluded.started_at THEN r.started_at ELSE excluded.started_at END
        WHERE r.state IN ({replaces}) AND r.attempt < excluded.attempt RETURNING 1"""
    has_won = bool(_run(connection, sql, **claim._asdict()).all())
    # This is read after the insert, so that it sees any pruning that made room for the insert.
    sql = f"SELECT key, state, started_at, outcome FROM {TABLE} WHERE key IN (:key, :table)"
    rows = {row.key: row for row in _run(connection, sql, key=claim.key, table=_SELF)}
    table, receipt = rows.get(_SELF), rows[claim.key]
    if not table or table.outcome != claim.database:
        raise Undecidable("it began in another database, or its receipts table has been replaced")
    if receipt.state == "done":
        return False, receipt.state, _decoded(receipt.outcome)
    if claim.started_at <= table.started_at:
        raise Undecidable("the receipts of that time have been pruned")
    return has_won, receipt.state, None


def close_period(connection: "Connection", before: str, tenant: dict[str, str | None]) -> str:
    """Note that the receipts before this time are to be pruned, and return the time of the newest.

    `tenant` is empty for all tenants. This is committed first, so that whoever misses a receipt can see why.
    """
    sql = f"SELECT max(started_at) FROM {TABLE} WHERE {_prunable(tenant)} AND started_at < :before"
    newest = str(_run(connection, sql, before=before, **tenant).scalar() or "")
    sql = f"UPDATE {TABLE} SET started_at = :newest WHERE key = :key AND started_at < :newest"
    _run(connection, sql, key=_SELF, newest=newest)
    return newest


def delete_some(connection: "Connection", newest: str, tenant: dict[str, str | None]) -> int:
    """A batch at a time, since in SQLite the application cannot write meanwhile."""
    due = f"{_prunable(tenant)} AND started_at <= :newest"
    sql = f"DELETE FROM {TABLE} WHERE {due} AND key IN (SELECT key FROM {TABLE} WHERE {due} LIMIT 5000)"
    return int(_run(connection, sql, newest=newest, **tenant).rowcount)


def erase(connection: "Connection", run_ids: Sequence[str]) -> None:
    """Take the results out of these runs' receipts, which go on saying that their effects happened."""
    from sqlalchemy import bindparam

    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("PRAGMA secure_delete = ON").close()
    sql = _statement(f"UPDATE {TABLE} SET outcome = :outcome WHERE state = 'done' AND run_id IN :runs")
    erased = _encoded(transcript.returned(None, transcript.DONE_AND_ERASED))
    connection.execute(sql.bindparams(bindparam("runs", expanding=True)), {"outcome": erased, "runs": list(run_ids)})


def _prunable(tenant: dict[str, str | None]) -> str:
    whose = "" if not tenant else " AND tenant IS NULL" if tenant["tenant"] is None else " AND tenant = :tenant"
    return f"state <> 'table'{whose}"


def _encoded(outcome: Outcome) -> str:
    return json.dumps(outcome._asdict())


def _decoded(text: str) -> Outcome:
    fields = json.loads(text)
    if fields["parking"]:
        name, until, result, question = fields["parking"]
        fields["parking"] = Parking(name, until, result and Result(*result), question)
    return Outcome(**fields)


def _run(connection: "Connection", sql: str, **values: object) -> Any:
    return connection.execute(_statement(sql), values)


@cache
def _statement(sql: str) -> "TextClause":
    from sqlalchemy import text

    return text(sql)
