"""The receipts table in the user's database, which says whether the transaction of an attempt has committed.

A receipt's key is the effect's provider key. An attempt inserts it first, and commits it with the tool's writes.
A missing receipt proves nothing, because its attempt may yet commit. So whoever wants to know tries to insert a *void*
receipt. The database makes that wait for an attempt that holds the key, and a void that is committed shuts out an
attempt that has not got so far. Attempts with a higher number may replace it.

    begun   The tool is running. Others see this only if the tool has committed through the driver by itself.
    done    The transaction has committed, with this outcome.
    void    No attempt up to this number has committed, and none of them can.

One more row describes the table itself. Its `outcome` is a random id, by which an intent names the database that
will have its receipt. Its `started_at` is that of the newest receipt that was pruned: about attempts up to then, the
lack of a receipt says nothing.

An encrypted journal puts an HMAC in the place of the key, and encrypts the outcome, with secrets that outlast a change
of its key. An attempt from before the journal was converted may yet commit under the plain key, so each intent says
which key its attempt uses. `hide` moves such receipts to their hidden keys. To an unencrypted copy of the journal,
they then look as if they had been pruned.
"""

import json
import uuid
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from durable_agent import policy, transcript
from durable_agent.entries import Outcome, Parking, Result

if TYPE_CHECKING:
    from sqlalchemy import Connection, MetaData, Table, TextClause

TABLE = "durable_agent_receipts"
_SELF = "(this table)"
HIDDEN = "hidden:"
"""The prefix of a receipt's key in an encrypted journal, and of the database's id in the intent of its attempt."""
_DONE_AND_UNREADABLE = "This was already done earlier, so it was not run again. Its result cannot be decrypted."
_CREATION_LOCK = 0x6461_7263_7074

key_prefix = ""
"""A prefix for every receipt's key.

`crash_everywhere` plays one run many times, each in a new journal, and sets this to keep their receipts apart.
"""


class _Box(Protocol):
    def seal(self, text: str, place: str) -> str: ...

    def open(self, stored: str, place: str) -> str: ...


class Cipher(Protocol):
    """The part of an encrypted journal's cipher that receipts need."""

    @property
    def lasting(self) -> _Box: ...

    def blind_receipt(self, key: str) -> str: ...


class Claim(NamedTuple):
    """One attempt, as its intent in the journal describes it."""

    key: str
    attempt: int
    database: str
    started_at: str
    run_id: str
    tenant: str | None
    cipher: Cipher | None

    @classmethod
    def of(cls, effect: policy.Effect, tenant: str | None, cipher: Cipher | None) -> "Claim":
        assert effect.receipt and effect.call
        return cls(
            key_prefix + effect.provider_key, effect.attempt, *effect.receipt, effect.call.run_id, tenant, cipher
        )

    @property
    def hidden_key(self) -> str:
        """The receipt's key as an encrypted journal stores it. Without a cipher it is the plain key."""
        return _hidden(self.cipher, self.key) if self.cipher else self.key

    @property
    def stored_key(self) -> str:
        """The key, hidden or plain, under which this attempt writes its receipt."""
        return self.hidden_key if self.database.startswith(HIDDEN) else self.key


class Undecidable(Exception):
    """The receipts table cannot say whether the attempt committed. The message says why, in words for a person."""


def receipts_table(metadata: "MetaData") -> "Table":
    """Declare the table that `transaction=` needs on your SQLAlchemy `MetaData`, and return it.

    Call this beside your models, so that your own migrations create the table and do not drop it. Otherwise the table
    is created when it is first needed.
    """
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
    """Return the database's id, first creating the receipts table and the id if they are missing.

    A role that may not create tables can use a table that exists.
    """
    from sqlalchemy import MetaData
    from sqlalchemy.schema import CreateTable

    if not exists(connection):
        if connection.dialect.name == "postgresql":
            # In PostgreSQL, IF NOT EXISTS fails when two transactions create the table at once.
            _run(connection, f"SELECT pg_advisory_xact_lock({_CREATION_LOCK})")
        create = CreateTable(receipts_table(MetaData()), if_not_exists=True)
        connection.exec_driver_sql(str(create.compile(dialect=connection.dialect)))
    insert = f"""INSERT INTO {TABLE} (key, state, attempt, started_at, outcome) VALUES (:key, 'table', 0, '', :id)
        ON CONFLICT (key) DO NOTHING"""
    _run(connection, insert, key=_SELF, id=uuid.uuid4().hex)
    return str(_run(connection, f"SELECT outcome FROM {TABLE} WHERE key = :key", key=_SELF).scalar_one())


def begin(connection: "Connection", claim: Claim) -> Outcome | None:
    """Insert the attempt's receipt and return None, or return the outcome if the effect has one already.

    Raise `Undecidable` if the attempt must not go ahead, as when it has been voided.
    """
    # A committed 'begun' receipt leads to a question, so a later attempt is one that a person has ordered.
    has_won, _, outcome = _insert(connection, claim, "begun", replaces="'void', 'begun'")
    if not (has_won or outcome):
        raise Undecidable("it was given up before its transaction began")
    return outcome


def finish(connection: "Connection", claim: Claim, outcome: Outcome) -> bool:
    """Add the outcome to the receipt.

    Return False if the receipt is gone, because the transaction that inserted it was rolled back.
    """
    sql = f"""UPDATE {TABLE} SET state = 'done', outcome = :outcome
        WHERE key = :key AND state = 'begun' AND attempt = :attempt"""
    key, text = claim.stored_key, _encoded(outcome)
    stored = claim.cipher.lasting.seal(text, key) if claim.cipher else text
    return bool(_run(connection, sql, key=key, attempt=claim.attempt, outcome=stored).rowcount)


def has_leaked(connection: "Connection", claim: Claim) -> bool:
    """Return True if the attempt's receipt outlived a rollback, which means that the tool committed by itself."""
    sql = f"SELECT 1 FROM {TABLE} WHERE key = :key AND state = 'begun' AND attempt = :attempt"
    return bool(_run(connection, sql, key=claim.stored_key, attempt=claim.attempt).all())


def void(connection: "Connection", claim: Claim) -> Outcome | None:
    """Return the attempt's outcome if it has committed. Otherwise void the attempt and return None.

    Once the caller commits the void receipt, the attempt can never commit. Raise `Undecidable` if the table cannot
    tell.
    """
    moved = f"SELECT 1 FROM {TABLE} WHERE key = :key"
    if claim.stored_key != claim.hidden_key and _run(connection, moved, key=claim.hidden_key).all():
        claim = claim._replace(database=HIDDEN + claim.database)
    _, state, outcome = _insert(connection, claim, "void", replaces="'void'")
    if state == "begun":
        raise Undecidable("the tool committed a part of its work by itself")
    return outcome


def _insert(connection: "Connection", claim: Claim, state: str, replaces: str) -> tuple[bool, str, Outcome | None]:
    """Insert a receipt, or replace that of an earlier attempt if its state is among `replaces`.

    Return whether the write happened, and the state and outcome that the receipt then has.
    """
    # `started_at` never goes back, whatever the clocks do, so that pruning a receipt covers every attempt before it.
    sql = f"""INSERT INTO {TABLE} AS r (key, state, attempt, started_at, run_id, tenant)
        VALUES (:key, '{state}', :attempt, :started_at, :run_id, :tenant)
        ON CONFLICT (key) DO UPDATE SET state = excluded.state, attempt = excluded.attempt, run_id = excluded.run_id,
            started_at = CASE WHEN r.started_at > excluded.started_at THEN r.started_at ELSE excluded.started_at END
        WHERE r.state IN ({replaces}) AND r.attempt < excluded.attempt RETURNING 1"""
    has_won = bool(_run(connection, sql, **claim._replace(key=claim.stored_key)._asdict()).all())
    # This is read after the insert, so that it sees any pruning that made room for the insert.
    sql = f"SELECT key, state, attempt, started_at, outcome FROM {TABLE} WHERE key IN (:key, :hidden, :table)"
    rows = {row.key: row for row in _run(connection, sql, key=claim.key, hidden=claim.hidden_key, table=_SELF)}
    table, receipt = rows.get(_SELF), rows[claim.stored_key]
    if not table or table.outcome != claim.database.removeprefix(HIDDEN):
        raise Undecidable("it began in another database, or its receipts table has been replaced")
    for done in (row for row in rows.values() if row.state == "done"):
        return False, done.state, _opened(claim.cipher, done.key, done.outcome)
    is_kept = not has_won and (receipt.attempt, receipt.started_at) == (claim.attempt, claim.started_at)
    if claim.started_at <= table.started_at and not is_kept:
        raise Undecidable("the receipts of that time have been pruned or encrypted")
    return has_won, receipt.state, None


def close_period(connection: "Connection", before: str, tenant: dict[str, str | None]) -> str:
    """Record that the receipts from before `before` are to be pruned, and return the time of the newest of them.

    `tenant` is `{"tenant": name}`, or empty for all tenants. The caller commits this before it deletes anything, so
    that whoever misses a receipt can see why.
    """
    sql = f"SELECT max(started_at) FROM {TABLE} WHERE {_prunable(tenant)} AND started_at < :before"
    newest = str(_run(connection, sql, before=before, **tenant).scalar() or "")
    _note_missing(connection, newest)
    return newest


def _note_missing(connection: "Connection", newest: str) -> None:
    sql = f"UPDATE {TABLE} SET started_at = :newest WHERE key = :key AND started_at < :newest"
    _run(connection, sql, key=_SELF, newest=newest)


def delete_some(connection: "Connection", newest: str, tenant: dict[str, str | None]) -> int:
    """Delete one batch of the receipts up to `newest`, and return their number.

    Batches are small because in SQLite the application cannot write meanwhile.
    """
    due = f"{_prunable(tenant)} AND started_at <= :newest"
    sql = f"DELETE FROM {TABLE} WHERE {due} AND key IN (SELECT key FROM {TABLE} WHERE {due} LIMIT 5000)"
    return int(_run(connection, sql, newest=newest, **tenant).rowcount)


def erase(connection: "Connection", run_ids: Sequence[str]) -> None:
    """Remove the results from these runs' receipts. The receipts still say that their effects happened."""
    from sqlalchemy import bindparam

    _overwrite_deleted(connection)
    sql = _statement(f"UPDATE {TABLE} SET outcome = :outcome WHERE state = 'done' AND run_id IN :runs")
    erased = _encoded(transcript.returned(None, transcript.DONE_AND_ERASED))
    connection.execute(sql.bindparams(bindparam("runs", expanding=True)), {"outcome": erased, "runs": list(run_ids)})


def plain_after(connection: "Connection", key: str) -> list[Any]:
    """Return the `key`, `run_id` and `tenant` of the next batch of receipts after `key` that are not hidden."""
    sql = f"""SELECT key, run_id, tenant FROM {TABLE}
        WHERE key > :key AND key NOT LIKE '{HIDDEN}%' AND state <> 'table' ORDER BY key LIMIT 500"""
    return list(_run(connection, sql, key=key))


def hide(connection: "Connection", cipher: Cipher, keys: Sequence[str]) -> None:
    """Store these receipts as an encrypted journal would have."""
    from sqlalchemy import bindparam

    _overwrite_deleted(connection)
    take = _statement(f"DELETE FROM {TABLE} WHERE key IN :keys RETURNING *")
    taken = connection.execute(take.bindparams(bindparam("keys", expanding=True)), {"keys": list(keys)}).mappings()
    rows = [{**row, "key": _hidden(cipher, row["key"])} for row in taken]
    for row in rows:
        row["outcome"] = row["outcome"] and cipher.lasting.seal(row["outcome"], row["key"])
    # A later attempt may have left a receipt under the hidden key already.
    sql = f"""INSERT INTO {TABLE} AS r (key, state, attempt, started_at, run_id, tenant, outcome)
        VALUES (:key, :state, :attempt, :started_at, :run_id, :tenant, :outcome)
        ON CONFLICT (key) DO UPDATE SET state = 'done', outcome = excluded.outcome WHERE excluded.state = 'done'"""
    if rows:
        connection.execute(_statement(sql), rows)
        _note_missing(connection, max(row["started_at"] for row in rows))


def _hidden(cipher: Cipher, key: str) -> str:
    return HIDDEN + cipher.blind_receipt(key)[:48]


def _opened(cipher: Cipher | None, key: str, stored: str) -> Outcome:
    """Return a stored outcome, decrypting it if necessary.

    It is plain JSON if it is from before the journal was encrypted, or has been erased.
    """
    if not cipher or stored.startswith("{"):
        return _decoded(stored)
    try:
        text = cipher.lasting.open(stored, key)
    except Exception:
        # Another journal wrote it, or it is damaged. Either way, the receipt proves that the effect happened.
        return transcript.returned(None, _DONE_AND_UNREADABLE)
    return _decoded(text)


def _overwrite_deleted(connection: "Connection") -> None:
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("PRAGMA secure_delete = ON").close()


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
