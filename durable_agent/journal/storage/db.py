"""The interfaces that each database implements, and helpers for the SQL that all of them share.

A `Backend` is one journal in one database. It hands out a `Db` for queries, a `Link` for the loads and the save of one
commit, and a `Connection` for maintenance such as pruning.
"""

import functools
import re
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

from durable_agent.errors import JournalError
from durable_agent.journal.schema.codec import Lookup, Shape, Source
from durable_agent.journal.storage.vault import Vault
from durable_agent.records import Fate

TURN_FOR_OTHERS = 0.006
"""The seconds to pause between batches of maintenance. A waiting writer polls more often, so it gets a turn."""
_NAME = re.compile(r"(?<![:\w]):(\w+)")
WRITE_PATIENCE = 60.0
"""The seconds for which a write waits for another process."""

T = TypeVar("T")
Values = Sequence[Any]
Lock = tuple[str, Any]
"""The name of a lock: the kind of thing that is locked and its id, such as `("runs", run_id)`."""
Wanted = Mapping[Lookup[Any], Sequence[Any]]
"""The rows to load: for each lookup, the values to search for."""
Assumed = Mapping[Lookup[Any], Mapping[Any, int]]
"""What a commit has assumed: for each value of a lookup, the version of the head row found, or 0 for no row."""
Changes = Sequence[tuple[Shape, Iterable[list[Any]]]]
"""The rows to write, grouped by the statement that writes them."""


class Loaded(NamedTuple):
    """The result of `Link.load`."""

    rows: Mapping[Lookup[Any], Sequence[Values]]
    refused: set[Lock]
    """The locks that another process holds."""
    question_ids: Sequence[int]
    has_damage: bool = False
    """True if some of the rows have a stand-in for a damaged value. See `schema/damage.py`."""


class UnsettledCommit(JournalError):
    """The connection was lost during a commit, and nobody can tell yet whether the commit went through.

    `result` is what the transition returned, which holds only if it did.
    """

    def __init__(self, message: str = "", result: Any = None) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return JournalError, self.args


class Missing(Exception):
    """A row or an answer has not been fetched yet. The request has been noted, and the caller will be run again."""


class Stale(Exception):
    """Nothing was written, because another process or a lost connection came in between. It is safe to decide again."""


class Db(ABC):
    """Something that runs queries, which are plain SQL with `:name` parameters, the same for every database."""

    backend: "Backend"

    @abstractmethod
    def all(self, sql: str, /, **params: Any) -> list[Any]:
        """Return all rows of the query, as tuples. Content must be read with `rows` instead."""

    def one(self, sql: str, /, **params: Any) -> Any:
        """Return the first row of the query, or None."""
        rows = self.all(sql, **params)
        return rows[0] if rows else None

    def rows(self, source: Source[T], rest: str, /, **params: Any) -> list[T]:
        """Select the columns of `source` and return typed rows. `rest` is the query from its FROM on.

        This is the only way to read content, since it decrypts the rows of an encrypted journal.
        """
        return list(self.each_row(source, rest, **params))

    def each_row(self, source: Source[T], rest: str, /, **params: Any) -> Iterator[T]:
        """Decode the `rows` one at a time, for a caller that keeps few of them.

        Thousands of decoded rows at once would keep the garbage collector busy.
        """
        source = self.backend.vault.readable(source)
        return map(source.decode, self.all(select(source, rest), **params))

    def stored(self, key: str) -> str:
        """Return an effect's key, or another of a table's `hashes`, in the stored form that a query must use."""
        cipher = self.backend.vault.cipher
        return cipher.hide(key) if cipher else key

    def rows_of_all(self, queries: Sequence[tuple[Source[T], str]], /, **params: Any) -> list[T]:
        """Return the `rows` of several queries in one list. On a server the queries share a round trip."""
        return [row for source, rest in queries for row in self.rows(source, rest, **params)]

    def follow_indexes(self) -> None:  # noqa: B027
        """Make the rest of this read take rows in the order of an index instead of sorting them, as SQLite does."""


class Connection(Db):
    """A connection that can also write. It uses the driver's cursor directly.

    SQLAlchemy's result objects would cost more than the statements do.
    """

    _numbered = False
    """True if `run` must mark a parameter as `$1` instead of `?`."""
    _placeholder = "?"
    """The mark of a parameter in a statement that is given to `cursor`."""
    LOCK_FREE_ROWS = ""
    """The clause that makes a SELECT lock its rows and skip those that others hold, in `Backend.maintaining`."""

    def __init__(self, backend: "Backend") -> None:
        self.backend = backend
        self._connection = backend.connect()
        self.cursor: Any = self._connection.cursor()
        self._execute: Callable[[str, Values], Any] = self.cursor.execute

    def run(self, sql: str, /, **params: Any) -> Any:
        """Execute a statement and return a cursor, which must be read before the next statement."""
        return self._execute(*positional(sql, params, self._numbered))

    def all(self, sql: str, /, **params: Any) -> list[Any]:
        rows: list[Any] = self.run(sql, **params).fetchall()
        return rows

    def lock(self, locks: Iterable[Lock]) -> set[Lock]:
        """Try to take the locks that transitions take, and return those that others hold.

        This is for use in `Backend.maintaining`. On SQLite that already keeps all other writers out.
        """
        return set()

    def lock_all(self) -> None:
        """In `Backend.maintaining`, keep every other writer out until the end of the transaction."""

    def stream(self, sql: str) -> Generator[Any, None, None]:
        """Yield the rows of a query without holding all of them in memory."""
        yield from self.cursor.execute(sql)

    def update_each(self, table: str, columns: Sequence[str], key: Sequence[str], rows: Sequence[Values]) -> None:
        """Update many rows. Each item of `rows` has the new values of `columns`, followed by the values of `key`."""
        written, matched = ([f"{name} = {self._placeholder}" for name in names] for names in (columns, key))
        self.cursor.executemany(f"UPDATE {table} SET {', '.join(written)} WHERE {' AND '.join(matched)}", rows)

    def close(self) -> None:
        self.cursor.close()
        self._connection.close()


def confirm_key(vault: Vault, secret: str | None, used: object) -> None:
    """Raise `Stale` if the journal's cipher is not `used`, the one that the transaction began with.

    `secret` is what the query `vault.SECRET` gave under the transaction's locks. `JournalError` is raised if this
    process does not have the journal's key.
    """
    vault.admit_writer(secret)
    if vault.cipher is not used:
        raise Stale


def select(source: Source[Any], rest: str) -> str:
    return f"SELECT {', '.join(source.selected)} {rest}"


def positional(sql: str, params: dict[str, Any], numbered: bool) -> tuple[str, Values]:
    """Return the statement and its values with positional parameters instead of named ones.

    psycopg's fast path takes no names, and sqlite3 releases the GIL to look up each one.
    """
    statement, names = _without_names(sql, numbered)
    return statement, [params[name] for name in names]


@functools.lru_cache(maxsize=512)
def _without_names(sql: str, numbered: bool) -> tuple[str, list[str]]:
    names = list(dict.fromkeys(_NAME.findall(sql))) if numbered else _NAME.findall(sql)
    return _NAME.sub(lambda name: f"${names.index(name[1]) + 1}" if numbered else "?", sql), names


def among(name: str, values: Iterable[object]) -> tuple[str, dict[str, Any]]:
    """Return the SQL that follows IN to match any of the values, such as `(:run_0, :run_1)`, and its parameters."""
    params = {f"{name}_{n}": value for n, value in enumerate(values)}
    return f"({', '.join(f':{name}' for name in params) or 'NULL'})", params


def in_parts(values: Sequence[T]) -> list[Sequence[T]]:
    """Split the values into parts that are small enough for one statement's parameters, or for one commit."""
    return [values[at : at + 500] for at in range(0, len(values), 500)]


class Link(Protocol):
    """The database's side of one `Transaction`."""

    @property
    def backend(self) -> "Backend": ...

    @property
    def db(self) -> Db:
        """The `Db` for queries.

        It may raise `Missing`, and the next `load` or `answer_queries` then fetches the answer.
        """

    @property
    def has_format_1(self) -> bool:
        """True if the journal holds effects from format 1. Only then are their old keys worth computing."""

    def load(self, locks: Iterable[Lock], wanted: Wanted, question_ids: int) -> Loaded:
        """Take those of the locks that are free, read the wanted rows, and reserve `question_ids` new question ids.

        Each row has one more value at its end: its version if it is a head row, and otherwise 0.
        """

    def save(self, locks: Iterable[Lock], assumed: Assumed, changes: Changes) -> None:
        """Write the changes if all the locks are free and all assumptions hold.

        Otherwise nothing is written, and this call or a later one raises `Stale`.
        """

    def answer_queries(self) -> None:
        """Fetch the answers to the queries that have raised `Missing` since the save."""

    def commit(self) -> None:
        """Commit the transaction. It is on disk when this returns."""


class Backend(ABC):
    """One journal in one database. Subclasses differ in how they connect, lock, and tell who is alive."""

    location: str
    """The journal's path or URL, without credentials, so that it can be shown."""
    vault: Vault
    driver_errors: tuple[type[Exception], ...]

    @property
    @abstractmethod
    def owner(self) -> str:
        """The name under which this process holds runs and attempts. It is known once the process has written."""

    @abstractmethod
    def connect(self) -> Any:
        """Open a new connection of the database's driver."""

    @abstractmethod
    def is_alive(self, db: Db, owner: str) -> bool:
        """Return whether the process with this owner name still holds the lock that shows it as alive."""

    def fate(self, db: Db, owner: str) -> Fate:
        """Return what is known of this owner's process, which tells whether its attempts can still be executing."""
        return "alive" if self.is_alive(db, owner) else "dead"

    @abstractmethod
    def writing(self) -> AbstractContextManager[Link]:
        """Open one transaction, which is rolled back if the block raises. The first creates or migrates the journal."""

    @abstractmethod
    def maintaining(self) -> AbstractContextManager[Callable[[], AbstractContextManager[Connection]]]:
        """Give a function that opens transactions for maintenance, which changes many rows with SQL of its own.

        Such a transaction must `lock` what it changes, and increment the `version` of each run and effect that it
        changes.
        """

    @abstractmethod
    def reading(self) -> AbstractContextManager[Db]:
        """Open a snapshot for queries. This never creates or migrates anything, and never waits for a writer."""

    @abstractmethod
    def scanning(self) -> AbstractContextManager[Connection]:
        """Open a snapshot on a connection of its own, for a long read that must not keep other reads waiting."""

    @abstractmethod
    def may_be_one_rows_fault(self, error: Exception) -> bool:
        """Return whether a commit that failed with this error might succeed without some of its changes."""

    @abstractmethod
    def revision(self) -> str | None:
        """Return the journal's format, such as "0002", or None if no journal has been created here yet."""

    @abstractmethod
    def is_gone(self) -> bool:
        """Return whether the journal that was opened has since been deleted or replaced."""

    def rest(self) -> None:  # noqa: B027 - a server has nothing to put away
        """Let go of the journal's files while this process is idle, so that they can be copied or replaced."""

    @abstractmethod
    def give_space_back(self) -> None:
        """Free the space of pruned rows, without stalling live runs."""

    @abstractmethod
    def wipe(self) -> None:
        """Leave as few bytes of deleted rows on disk as the database allows. Erasing calls this."""

    @abstractmethod
    def rebuild(self) -> None:
        """Wipe the old rows after encrypting. Nothing else uses the journal then, so this may block readers too."""

    @abstractmethod
    def engine_for(self, table: str) -> Any:
        """Return a SQLAlchemy engine for the journal's database if it has this application table, or else None."""

    @abstractmethod
    def copy_into(self, copy: sqlite3.Connection) -> None:
        """Copy one snapshot of the journal into an empty SQLite database."""

    @abstractmethod
    def pause_for_fork(self) -> None:
        """Wait until no thread is using a connection, and keep it so until `resume_after_fork`."""

    @abstractmethod
    def resume_after_fork(self, *, in_child: bool) -> None:
        """Let the parent's threads go on, or in the child, let go of what keeps the parent's locks alive."""

    @abstractmethod
    def close(self) -> None:
        """Close the connections. Other processes then stop seeing this owner as alive."""
