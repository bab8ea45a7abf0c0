"""What a transition sees of the database, and what a database must provide."""

import functools
import re
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from operator import itemgetter
from typing import Any

from durable_agent import clock
from durable_agent.errors import JournalError
from durable_agent.journal.storage.processes import Fate

TURN_FOR_OTHERS = 0.006
"""A pause between batches of upkeep: longer than a process that waits to write sleeps between its tries."""
_NAME = re.compile(r"(?<![:\w]):(\w+)")
Values = Sequence[Any]


class UnsettledCommit(JournalError):
    """Nobody can tell yet whether the transaction was committed. `result` is the transition's, if it was."""

    def __init__(self, message: str = "", result: Any = None) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return JournalError, self.args


class Db:
    """One connection. Statements are plain SQL with `:name` parameters, the same for every database.

    They go straight to the driver's cursor: SQLAlchemy's result objects cost more than the statements do.
    """

    _numbered = False
    """Whether the driver marks a parameter as `$1` instead of `?`."""

    def __init__(self, backend: "Backend") -> None:
        self.backend = backend
        self._connection = backend.connect()
        self.cursor: Any = self._connection.cursor()
        self._execute: Callable[[str, Values], Any] = self.cursor.execute
        self._send = self._execute
        self.set_time()

    def set_time(self) -> None:
        """Everything in one transaction happens at one moment."""
        self.now = clock.now()
        self.stamp = clock.stamp(self.now)

    def run(self, sql: str, /, **params: Any) -> None:
        """For a statement whose result is not needed. A later one may raise its failure."""
        statement, values_of = _positional(sql, self._numbered)
        self._send(statement, values_of(params))

    def insert(self, table: str, row: dict[str, Any]) -> None:
        """Where speed counts, leave out what is NULL: sqlite3 takes as long to bind one as to run a short statement."""
        self._send(_insert(table, self._numbered, *row), tuple(row.values()))

    def execute(self, sql: str, params: dict[str, Any]) -> Any:
        """Returns a cursor. Use it up before the next statement."""
        statement, values_of = _positional(sql, self._numbered)
        return self._execute(statement, values_of(params))

    def changes(self, sql: str, /, **params: Any) -> bool:
        """Whether the statement changed a row."""
        return bool(self.execute(sql, params).rowcount)

    def all(self, sql: str, /, **params: Any) -> list[Any]:
        rows: list[Any] = self.execute(sql, params).fetchall()
        return rows

    def one(self, sql: str, /, **params: Any) -> Any:
        """The first row, or None."""
        rows = self.execute(sql, params).fetchall()
        return rows[0] if rows else None

    def follow_indexes(self) -> None:
        """For the rest of this read, take rows in the order of an index instead of sorting them. SQLite does anyway."""

    def close(self) -> None:
        self.cursor.close()
        self._connection.close()


@functools.lru_cache(maxsize=512)
def _positional(sql: str, numbered: bool) -> tuple[str, Callable[[dict[str, Any]], Values]]:
    """psycopg's fast path has no names, and sqlite3 lets go of the GIL to look up each one."""
    names = list(dict.fromkeys(_NAME.findall(sql))) if numbered else _NAME.findall(sql)
    statement = _NAME.sub(lambda name: f"${names.index(name[1]) + 1}" if numbered else "?", sql)
    return statement, itemgetter(*names) if len(names) > 1 else lambda params: [params[name] for name in names]


@functools.lru_cache(maxsize=256)
def _insert(table: str, numbered: bool, *columns: str) -> str:
    return _positional(f"INSERT INTO {table} ({', '.join(columns)}) VALUES (:{', :'.join(columns)})", numbered)[0]


class Backend(ABC):
    """Where databases differ: connecting, locking, and knowing who is alive."""

    location: str
    """The path or URL, fit to be shown."""
    driver_errors: tuple[type[Exception], ...]

    @property
    @abstractmethod
    def owner(self) -> str:
        """The name under which this process holds runs and attempts. Known once it has written."""

    @abstractmethod
    def connect(self) -> Any:
        """A new connection of the driver."""

    @abstractmethod
    def is_alive(self, db: Db, owner: str) -> bool: ...

    def fate(self, db: Db, owner: str) -> Fate:
        """Whether an attempt that this owner started can still be executing."""
        return "alive" if self.is_alive(db, owner) else "dead"

    @abstractmethod
    def write(self, changes: Callable[[Db], None]) -> None:
        """One transaction, which is on disk when this returns. The first one creates or migrates the journal."""

    @abstractmethod
    def reading(self) -> AbstractContextManager[Db]:
        """A snapshot. It never creates or migrates anything, and never waits for a writer."""

    @abstractmethod
    def revision(self) -> str | None:
        """The journal's format, or None if none has been created here yet."""

    @abstractmethod
    def is_gone(self) -> bool:
        """The journal that was opened is no longer the one at this location."""

    def rest(self) -> None:  # noqa: B027 - a server has nothing to put away
        """Nobody in this process is using the journal, so its files may be copied or replaced before the next use."""

    @abstractmethod
    def give_space_back(self) -> None:
        """After pruning. It does not stall live runs."""

    @abstractmethod
    def wipe(self) -> None:
        """After erasing: leave as few deleted bytes as the database allows."""

    @abstractmethod
    def copy_into(self, copy: sqlite3.Connection) -> None:
        """Fill an empty SQLite database from one snapshot."""

    @abstractmethod
    def pause_for_fork(self) -> None: ...

    @abstractmethod
    def resume_after_fork(self, *, in_child: bool) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
