"""What a database must provide: queries, locks, loading and saving rows, and knowing who is alive."""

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
"""A pause between batches of upkeep: longer than a process that waits to write sleeps between its tries."""
_NAME = re.compile(r"(?<![:\w]):(\w+)")
WRITE_PATIENCE = 60.0
"""The seconds for which a write waits for another process."""

T = TypeVar("T")
Values = Sequence[Any]
Lock = tuple[str, Any]
"""What kind of thing is locked, and which one."""
Wanted = Mapping[Lookup[Any], Sequence[Any]]
Assumed = Mapping[Lookup[Any], Mapping[Any, int]]
"""For each value of a lookup, the version of the head row that it finds, or 0 if it finds nothing."""
Changes = Sequence[tuple[Shape, Iterable[list[Any]]]]


class Loaded(NamedTuple):
    rows: Mapping[Lookup[Any], Sequence[Values]]
    refused: set[Lock]
    question_ids: Sequence[int]
    has_damage: bool = False
    """Some of the rows have a stand-in for a damaged value."""


class UnsettledCommit(JournalError):
    """Nobody can tell yet whether the transaction was committed. `result` is the transition's, if it was."""

    def __init__(self, message: str = "", result: Any = None) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return JournalError, self.args


class Missing(Exception):
    """What was asked for has not been fetched yet. It has been noted, and the caller will be run again."""


class Stale(Exception):
    """Nothing was written, because another process or a lost connection came in between. It is safe to decide again."""


class Db(ABC):
    """Runs queries. They are plain SQL with `:name` parameters, the same for every database."""

    backend: "Backend"

    @abstractmethod
    def all(self, sql: str, /, **params: Any) -> list[Any]: ...

    def one(self, sql: str, /, **params: Any) -> Any:
        """The first row, or None."""
        rows = self.all(sql, **params)
        return rows[0] if rows else None

    def rows(self, source: Source[T], rest: str, /, **params: Any) -> list[T]:
        """The only way to read content. `rest` is the query from its FROM on."""
        return list(self.each_row(source, rest, **params))

    def each_row(self, source: Source[T], rest: str, /, **params: Any) -> Iterator[T]:
        """`rows` for a caller that keeps few of them. Thousands at once would keep the garbage collector busy."""
        source = self.backend.vault.readable(source)
        return map(source.decode, self.all(select(source, rest), **params))

    def stored(self, key: str) -> str:
        """An effect's key, or another of a table's `hashes`, as a parameter for a query."""
        cipher = self.backend.vault.cipher
        return cipher.hide(key) if cipher else key

    def rows_of_all(self, queries: Sequence[tuple[Source[T], str]], /, **params: Any) -> list[T]:
        """The `rows` of several queries in one list. On a server they share a round trip."""
        return [row for source, rest in queries for row in self.rows(source, rest, **params)]

    def follow_indexes(self) -> None:  # noqa: B027
        """For the rest of this read, take rows in the order of an index instead of sorting them. SQLite does anyway."""


class Connection(Db):
    """Statements go straight to the driver's cursor: SQLAlchemy's result objects cost more than the statements do."""

    _numbered = False
    """Whether the driver marks a parameter as `$1` instead of `?`."""
    _placeholder = "?"
    """How `cursor` marks one."""
    LOCK_FREE_ROWS = ""
    """In `Backend.maintaining`, the end of a SELECT that locks its rows, and leaves out those that others hold."""

    def __init__(self, backend: "Backend") -> None:
        self.backend = backend
        self._connection = backend.connect()
        self.cursor: Any = self._connection.cursor()
        self._execute: Callable[[str, Values], Any] = self.cursor.execute

    def run(self, sql: str, /, **params: Any) -> Any:
        """Returns a cursor. Use it up before the next statement."""
        return self._execute(*positional(sql, params, self._numbered))

    def all(self, sql: str, /, **params: Any) -> list[Any]:
        rows: list[Any] = self.run(sql, **params).fetchall()
        return rows

    def lock(self, locks: Iterable[Lock]) -> set[Lock]:
        """In `Backend.maintaining`, take the locks that transitions take. Returns those that others hold."""
        return set()

    def lock_all(self) -> None:
        """In `Backend.maintaining`, keep every other writer out until the end of the transaction."""

    def stream(self, sql: str) -> Generator[Any, None, None]:
        """The rows one by one, however many there are."""
        yield from self.cursor.execute(sql)

    def update_each(self, table: str, columns: Sequence[str], key: Sequence[str], rows: Sequence[Values]) -> None:
        """Each row has the new values of the columns, and then those of its key."""
        written, matched = ([f"{name} = {self._placeholder}" for name in names] for names in (columns, key))
        self.cursor.executemany(f"UPDATE {table} SET {', '.join(written)} WHERE {' AND '.join(matched)}", rows)

    def close(self) -> None:
        self.cursor.close()
        self._connection.close()


def confirm_key(vault: Vault, secret: str | None, used: object) -> None:
    """For a transaction that has read `vault.SECRET` under its locks, and that works with the cipher `used`."""
    vault.admit_writer(secret)
    if vault.cipher is not used:
        raise Stale


def select(source: Source[Any], rest: str) -> str:
    return f"SELECT {', '.join(source.selected)} {rest}"


def positional(sql: str, params: dict[str, Any], numbered: bool) -> tuple[str, Values]:
    """psycopg's fast path has no names, and sqlite3 lets go of the GIL to look up each one."""
    statement, names = _without_names(sql, numbered)
    return statement, [params[name] for name in names]


@functools.lru_cache(maxsize=512)
def _without_names(sql: str, numbered: bool) -> tuple[str, list[str]]:
    names = list(dict.fromkeys(_NAME.findall(sql))) if numbered else _NAME.findall(sql)
    return _NAME.sub(lambda name: f"${names.index(name[1]) + 1}" if numbered else "?", sql), names


def among(name: str, values: Iterable[object]) -> tuple[str, dict[str, Any]]:
    """What follows IN to test for any of the values, and its parameters."""
    params = {f"{name}_{n}": value for n, value in enumerate(values)}
    return f"({', '.join(f':{name}' for name in params) or 'NULL'})", params


def in_parts(values: Sequence[T]) -> list[Sequence[T]]:
    """Few enough at a time for one statement's parameters, or for one commit."""
    return [values[at : at + 500] for at in range(0, len(values), 500)]


class Link(Protocol):
    """The database's side of one `Transaction`."""

    @property
    def backend(self) -> "Backend": ...

    @property
    def db(self) -> Db:
        """For queries. It may raise `Missing`, to have them all answered by the next `load` or `answer_queries`."""

    @property
    def has_format_1(self) -> bool:
        """Only a journal that holds effects of format 1 is worth working out their names for."""

    def load(self, locks: Iterable[Lock], wanted: Wanted, question_ids: int) -> Loaded:
        """Take the locks that are free, and then read. Each row ends with its version, or with 0 if it is no head."""

    def save(self, locks: Iterable[Lock], assumed: Assumed, changes: Changes) -> None:
        """Write only if all the locks are free and all that was assumed holds. If not, this or a later call raises."""

    def answer_queries(self) -> None: ...

    def commit(self) -> None:
        """It is on disk when this returns."""


class Backend(ABC):
    """Where databases differ: connecting, locking, and knowing who is alive."""

    location: str
    """The path or URL, fit to be shown."""
    vault: Vault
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
    def writing(self) -> AbstractContextManager[Link]:
        """One transaction, which is rolled back if the block raises. The first creates or migrates the journal."""

    @abstractmethod
    def maintaining(self) -> AbstractContextManager[Callable[[], AbstractContextManager[Connection]]]:
        """For upkeep, which changes many rows with SQL of its own. It gives a function that opens a transaction.

        Such a transaction must `lock` what it changes, and raise the `version` of each run and effect that it changes.
        """

    @abstractmethod
    def reading(self) -> AbstractContextManager[Db]:
        """A snapshot. It never creates or migrates anything, and never waits for a writer."""

    @abstractmethod
    def scanning(self) -> AbstractContextManager[Connection]:
        """A snapshot on a connection of its own, for a long read that must not keep the others waiting."""

    @abstractmethod
    def may_be_one_rows_fault(self, error: Exception) -> bool:
        """Whether a commit that failed with this error might succeed without some of its changes."""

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
    def rebuild(self) -> None:
        """`wipe` for after encrypting, when nothing else uses the journal, so that it may keep readers waiting too."""

    @abstractmethod
    def engine_for(self, table: str) -> Any:
        """A SQLAlchemy engine for the journal's database, if an application's table of this name is there for it."""

    @abstractmethod
    def copy_into(self, copy: sqlite3.Connection) -> None:
        """Fill an empty SQLite database from one snapshot."""

    @abstractmethod
    def pause_for_fork(self) -> None: ...

    @abstractmethod
    def resume_after_fork(self, *, in_child: bool) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
