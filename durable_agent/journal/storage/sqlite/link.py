"""Loading and saving rows in SQLite. One process writes at a time, so a transaction holds every lock at once."""

import time
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any

from durable_agent.journal.schema.codec import Lookup, Shape
from durable_agent.journal.storage.db import (
    Assumed,
    Changes,
    Connection,
    Loaded,
    Lock,
    Stale,
    Wanted,
    confirm_key,
    in_parts,
)
from durable_agent.journal.storage.vault import SECRET

_LONG_WAIT = 0.25
"""The seconds of waiting for the write lock after which a batch is decided again, with a fresh time."""


class SQLiteLink:
    """The `Link` for one SQLite transaction.

    `acquire` waits until this process may write, and returns the seconds that it waited.
    """

    def __init__(self, db: Connection, has_format_1: bool, acquire: Callable[[], float]) -> None:
        self.backend, self.db, self.has_format_1 = db.backend, db, has_format_1
        self._acquire, self._execute = acquire, db.cursor.execute
        self._cipher, self._has_begun = db.backend.vault.cipher, False
        self._last_question_id: int | None = None

    def load(self, locks: Iterable[Lock], wanted: Wanted, question_ids: int) -> Loaded:
        self._begin()
        rows = {
            lookup: [
                row
                for value in values
                for row in self._execute(_select(lookup), value if isinstance(value, tuple) else (value,)).fetchall()
            ]
            for lookup, values in wanted.items()
        }
        return Loaded(rows, set(), self._new_question_ids(question_ids) if question_ids else ())

    def save(self, locks: Iterable[Lock], assumed: Assumed, changes: Changes) -> None:
        if self._begin() > _LONG_WAIT and changes:
            raise Stale  # The times in the rows, such as an attempt's deadline, were set before the wait.
        for lookup, versions in assumed.items():
            found = {}
            for some in in_parts(list(versions)):
                found.update(self._execute(_versions(lookup, len(some)), some).fetchall())
            if found != {value: version for value, version in versions.items() if version}:
                raise Stale
        for shape, rows in changes:
            self.db.cursor.executemany(_write(shape), rows)

    def answer_queries(self) -> None:
        """Do nothing, since each query was answered when it was asked."""

    def commit(self) -> None:
        self._execute("COMMIT")

    def _begin(self) -> float:
        """Take the write lock and begin the transaction, unless that is done. Return the seconds spent waiting."""
        if self._has_begun:
            return 0.0
        waited = self._acquire()
        asked_at = time.monotonic()
        self._execute("BEGIN IMMEDIATE")  # An application that shares the file may hold SQLite's own lock.
        self._has_begun = True
        [(secret,)] = self._execute(SECRET).fetchall()
        confirm_key(self.backend.vault, secret, self._cipher)
        return waited + time.monotonic() - asked_at

    def _new_question_ids(self, count: int) -> range:
        if self._last_question_id is None:
            (self._last_question_id,) = self.db.one("SELECT seq FROM sqlite_sequence WHERE name = 'questions'") or (0,)
        first = (self._last_question_id or 0) + 1
        self._last_question_id = first + count - 1
        return range(first, first + count)


@cache
def _select(lookup: Lookup[Any]) -> str:
    table = lookup.table
    conditions = [f"{table.alias}.{column} = ?" for column in lookup.columns] + [lookup.where or "TRUE"]
    return f"""SELECT {", ".join(table.selected)}, {"version" if lookup.finds_head else 0}
        FROM {table.name} {table.alias} WHERE {" AND ".join(conditions)} LIMIT {lookup.limit or -1}"""


@lru_cache(maxsize=256)
def _versions(lookup: Lookup[Any], count: int) -> str:
    table, [column] = lookup.table, lookup.columns
    return f"""SELECT {column}, {"version" if lookup.finds_head else -1} FROM {table.name} {table.alias}
        WHERE {column} IN ({", ".join("?" * count)}) AND {lookup.where or "TRUE"}"""


@cache
def _write(shape: Shape) -> str:
    table = shape.table
    if table.is_shared:
        given, [key] = ", ".join(f"? AS {column}" for column in shape.written), table.key
        return f"""INSERT INTO {table.name} ({", ".join(shape.written)}) SELECT * FROM (SELECT {given}) given
            WHERE NOT EXISTS (SELECT 1 FROM {table.name} old WHERE old.{key} = given.{key})"""
    if shape.verb == "insert":
        return f"INSERT INTO {table.name} ({', '.join(shape.written)}) VALUES ({', '.join('?' * len(shape.written))})"
    where = " AND ".join(f"{column} = ?" for column in shape.matched)
    if shape.verb == "delete":
        return f"DELETE FROM {table.name} WHERE {where}"
    values = [f"{column} = ?" for column in shape.written] + ["version = version + 1"] * (table.head is table)
    return f"UPDATE {table.name} SET {', '.join(values)} WHERE {where}"
