"""What a transition sees of the database, and what a database must provide."""

import functools
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from durable_agent import clock
from durable_agent.errors import JournalError
from durable_agent.journal.processes import Fate

TURN_FOR_OTHERS = 0.006
"""A pause between batches of upkeep: longer than a process that waits to write sleeps between its tries."""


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

    def __init__(self, backend: "Backend") -> None:
        self.backend = backend
        self._connection = backend.connect()
        self.cursor: Any = self._connection.cursor()
        self.execute: Callable[[str, dict[str, Any]], Any] = self.cursor.execute
        self.send = self.execute
        self.set_time()

    def set_time(self) -> None:
        """Everything in one transaction happens at one moment."""
        self.now = clock.now()

    @property
    def stamp(self) -> str:
        return clock.stamp(self.now)

    def run(self, sql: str, /, **params: Any) -> None:
        """For a statement whose result is not needed. A later one may raise its failure."""
        self.send(sql, params)

    def changes(self, sql: str, /, **params: Any) -> bool:
        """Whether the statement changed a row."""
        return bool(self.execute(sql, params).rowcount)

    def insert(self, table: str, /, **values: Any) -> None:
        # For sqlite3, binding a NULL costs as much as a short statement.
        given = {column: value for column, value in values.items() if value is not None}
        self.send(_insert(table, *given), given)

    def all(self, sql: str, /, **params: Any) -> list[Any]:
        rows: list[Any] = self.execute(sql, params).fetchall()
        return rows

    def each(self, sql: str, /, **params: Any) -> Iterable[Any]:
        """`all` without the list. Use it up before the next statement."""
        rows: Iterable[Any] = self.execute(sql, params)
        return rows

    def one(self, sql: str, /, **params: Any) -> Any:
        """The first row, or None."""
        rows = self.execute(sql, params).fetchall()
        return rows[0] if rows else None

    def close(self) -> None:
        self.cursor.close()
        self._connection.close()


@functools.lru_cache(maxsize=256)
def _insert(table: str, *columns: str) -> str:
    return f"INSERT INTO {table} ({', '.join(columns)}) VALUES (:{', :'.join(columns)})"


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
