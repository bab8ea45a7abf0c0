"""Loading and saving rows in PostgreSQL, with one round trip for each load and one for the commit.

Each statement takes all of its rows as one JSON array. Locks on runs and effects are only tried, never waited for, so a
process that freezes with some of them stops only the transitions that need those.

A save is sent together with its COMMIT, before the client can know whether its assumptions hold. So the server checks
them, and keeps the verdict in `durable_agent.sound`, a setting that lasts for the transaction. Every write does nothing
unless that setting is true.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from durable_agent.journal.schema.codec import Lookup, Shape, Source
from durable_agent.journal.storage.db import (
    Assumed,
    Backend,
    Changes,
    Db,
    Loaded,
    Lock,
    Missing,
    Stale,
    Wanted,
    confirm_key,
    positional,
    select,
)
from durable_agent.journal.storage.postgres.pipeline import Answer, Pipeline
from durable_agent.journal.storage.postgres.sessions import (
    LOCK_ALL,
    MOST_LOCKS,
    TRY_LOCKS,
    Session,
    lock_names,
    shared_sessions,
)
from durable_agent.journal.storage.vault import SECRET
from durable_agent.text import to_json

_IS_SOUND = "current_setting('durable_agent.sound') = 'true'"
_COMMITS_PER_PLAN = 64
T = TypeVar("T")


class Queries(Db):
    """A `Db` that collects the queries of a whole batch, so that they share round trips.

    A new query is sent and raises `Missing`. Asked again after the pipeline's next `wait`, it returns its rows.
    """

    def __init__(self, backend: Backend, pipeline: Pipeline) -> None:
        self.backend, self._pipeline = backend, pipeline
        self._answers: dict[object, Answer] = {}

    def all(self, sql: str, /, **params: Any) -> list[Any]:
        asked = sql, *params.items()
        if asked not in self._answers:
            self._answers[asked] = self._pipeline.send(*positional(sql, params, numbered=True))
            raise Missing
        if not self._answers[asked].has_come:
            raise Missing
        return self._answers[asked].rows()

    def rows_of_all(self, queries: Sequence[tuple[Source[T], str]], /, **params: Any) -> list[T]:
        for source, rest in queries:
            with suppress(Missing):  # A missing answer must not keep the other queries from being sent.
                self.all(select(self.backend.vault.readable(source), rest), **params)
        return super().rows_of_all(queries, **params)


class PostgresLink:
    """The `Link` for one PostgreSQL transaction. `number` counts the transactions of the backend."""

    def __init__(self, session: Session, pipeline: Pipeline, number: int, has_format_1: bool) -> None:
        self.backend, self.db, self.has_format_1 = session.backend, Queries(session.backend, pipeline), has_format_1
        self._pipeline, self._number, self._cipher = pipeline, number, session.backend.vault.cipher
        self._journal_key, self._server_pid = session.journal_key, session.connection.server_pid
        self._locks: set[Lock] = set()
        self._verdict: Answer | None = None
        self.writes = self.has_sent_commit = False
        if number % _COMMITS_PER_PLAN == 0:
            # A plan that suited a nearly empty table would otherwise be kept until the server next analyses it.
            pipeline.send("DISCARD PLANS", ())
        pipeline.send("BEGIN", ())

    def load(self, locks: Iterable[Lock], wanted: Wanted, question_ids: int) -> Loaded:
        send, (tried, refusals) = self._pipeline.send, self._lock(locks)
        found = {lookup: send(_select(lookup), [_records(lookup.columns, values)]) for lookup, values in wanted.items()}
        sql = "SELECT nextval(pg_get_serial_sequence('questions', 'id')) FROM generate_series(1, CAST($1 AS integer))"
        ids = send(sql, [question_ids]) if question_ids else None
        secret = send(f"{SECRET} WHERE $1", [True])  # A statement with a parameter is prepared only once.
        self._pipeline.wait()
        confirm_key(self.backend.vault, secret.rows()[0][0], self._cipher)
        refused = {tried[at] for (at,) in refusals.rows()} if refusals else set()
        rows = {lookup: answer.rows() for lookup, answer in found.items()}
        return Loaded(rows, refused, [number for (number,) in ids.rows()] if ids else ())

    def save(self, locks: Iterable[Lock], assumed: Assumed, changes: Changes) -> None:
        send, self.writes = self._pipeline.send, bool(changes)
        self._lock(locks, must_get_all=True)
        given = [to_json(versions) for versions in assumed.values()]
        secret = self._cipher.wrapped if self._cipher else None
        counted = [self._number, self.backend.owner] if changes else []
        self._verdict = send(_check(self.writes, *assumed), [*given, self._server_pid, secret, *counted])
        for shape, rows in changes:
            send(_write(shape), [_records(shape.written + shape.matched, rows)])

    def answer_queries(self) -> None:
        self._pipeline.wait()
        assert self._verdict
        [(is_sound, server_pid, secret)] = self._verdict.rows()
        if server_pid != self._server_pid:
            raise shared_sessions(self.backend)
        confirm_key(self.backend.vault, secret, self._cipher)
        if is_sound != "true":
            raise Stale

    def commit(self) -> None:
        self.has_sent_commit = True
        self._pipeline.send("COMMIT", ())
        self.answer_queries()

    def _lock(self, locks: Iterable[Lock], must_get_all: bool = False) -> tuple[list[Lock], Answer | None]:
        """Send the statement that tries these locks. Return them in order, and the answer that lists those refused.

        With `must_get_all`, a refusal makes the transaction unsound instead, so that it writes nothing.
        """
        tried = list(set(locks))
        self._locks.update(tried)
        if len(self._locks) > MOST_LOCKS:
            self._pipeline.send(LOCK_ALL, [self._journal_key])
        elif tried:
            spoil = "set_config('durable_agent.sound', 'false', true)"
            sql = f"SELECT {spoil} FROM ({TRY_LOCKS}) refused" if must_get_all else TRY_LOCKS
            return tried, self._pipeline.send(sql, [self._journal_key, lock_names(tried)])
        return tried, None


def _records(columns: Sequence[str], rows: Iterable[Any]) -> str:
    whole = (row if isinstance(row, tuple | list) else (row,) for row in rows)
    return to_json([dict(zip(columns, row, strict=True)) for row in whole])


def _given(table: str) -> str:
    return f"json_populate_recordset(NULL::{table}, $1) given"


@cache
def _select(lookup: Lookup[Any]) -> str:
    table = lookup.table
    conditions = [f"{table.alias}.{column} = given.{column}" for column in lookup.columns] + [lookup.where or "TRUE"]
    return f"""SELECT found.* FROM {_given(table.name)}, LATERAL (
        SELECT {", ".join(table.selected)}, {f"{table.alias}.version" if lookup.finds_head else 0}
        FROM {table.name} {table.alias} WHERE {" AND ".join(conditions)} LIMIT {lookup.limit or "ALL"}) found"""


@cache
def _check(writes: bool, *assumed: Lookup[Any]) -> str:
    """Return the statement that checks a save's assumptions and sets `durable_agent.sound`.

    For a commit that writes, it also stores the commit's number in `writers`. The check fails if the process has given
    up on this session.
    """
    conditions = [_IS_SOUND, f"pg_backend_pid() = ${len(assumed) + 1}"]
    conditions.append(f"(SELECT * FROM secret) IS NOT DISTINCT FROM ${len(assumed) + 2}")
    for at, lookup in enumerate(assumed, 1):
        table, [column] = lookup.table, lookup.columns
        value = "CAST(given.key AS bigint)" if lookup.locked == "mark" else "given.key"
        conditions.append(
            f"""NOT EXISTS (SELECT FROM json_each_text(${at}) given WHERE CAST(given.value AS bigint) <> coalesce((
                SELECT {"version" if lookup.finds_head else -1} FROM {table.name} {table.alias}
                WHERE {table.alias}.{column} = {value} AND {lookup.where or "TRUE"} LIMIT 1), 0))"""
        )
    holds = " AND ".join(conditions)
    sound = f"SELECT WHERE {holds}"
    if writes:
        sound = f"""UPDATE writers SET commits = ${len(assumed) + 3}, since = now()
            WHERE owner = ${len(assumed) + 4} AND commits >= 0 AND {holds} RETURNING 1"""
    return f"""WITH secret AS ({SECRET}), sound AS ({sound})
        SELECT set_config('durable_agent.sound', CAST(EXISTS (SELECT FROM sound) AS text), true), pg_backend_pid(),
            (SELECT * FROM secret)"""


@cache
def _write(shape: Shape) -> str:
    table, columns = shape.table, ", ".join(shape.written)
    if shape.verb == "insert":
        insert = f"INSERT INTO {table.name} ({columns}) SELECT {columns} FROM {_given(table.name)} WHERE {_IS_SOUND}"
        if table.is_shared:
            # Any number of writers can hold this lock, which keeps maintenance from deleting the row before the commit.
            # A row that maintenance has locked first may be about to go, so it is inserted again.
            [key] = table.key
            insert += f""" AND NOT EXISTS (
                SELECT FROM {table.name} old WHERE old.{key} = given.{key} FOR KEY SHARE SKIP LOCKED)"""
        return insert
    where = " AND ".join([*(f"old.{column} = given.{column}" for column in shape.matched), _IS_SOUND])
    if shape.verb == "delete":
        return f"DELETE FROM {table.name} old USING {_given(table.name)} WHERE {where}"
    values = [f"{column} = given.{column}" for column in shape.written]
    values += ["version = old.version + 1"] * (table.head is table)
    return f"UPDATE {table.name} old SET {', '.join(values)} FROM {_given(table.name)} WHERE {where}"
