"""Checks the database that a tool names with `transaction=`, and opens real transactions on it.

SQLAlchemy's classes are recognised by name, so that a program without such a tool never imports SQLAlchemy.
"""

import os
import typing
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from durable_agent.errors import InvalidInputError
from durable_agent.tools.foreign import lineage

if TYPE_CHECKING:
    from sqlalchemy import Connection

T = TypeVar("T")

_SOURCES = {f"sqlalchemy.{name}" for name in ("Engine", "AsyncEngine", "sessionmaker", "async_sessionmaker")}
_HANDLES = ("Session", "AsyncSession", "Connection", "AsyncConnection")
_ids: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
"""The id of each database. It is kept by engine and not by tool, since a guard makes a new tool for each call."""
SOURCE_RULE = "a SQLAlchemy Engine, AsyncEngine, sessionmaker or async_sessionmaker"


def is_source(value: object) -> bool:
    """Return True if the value is of a class that `transaction=` accepts."""
    return not lineage(value).isdisjoint(_SOURCES)


def handle_of(annotation: Any) -> str | None:
    """Return the name of the SQLAlchemy session or connection class in an annotation, or None if it has none."""
    if isinstance(annotation, type):
        ours = {base.__name__ for base in annotation.__mro__ if str(base.__module__).startswith("sqlalchemy.")}
        return next((name for name in _HANDLES if name in ours), None)
    return next(filter(None, map(handle_of, typing.get_args(annotation))), None)


class Database:
    """The engine or sessionmaker that was given as `transaction=`, whether it is sync or async."""

    def __init__(self, source: Any) -> None:
        self._source, self._pid = source, os.getpid()
        names = lineage(source)
        self.is_async = not names.isdisjoint(("sqlalchemy.AsyncEngine", "sqlalchemy.async_sessionmaker"))
        self.makes_sessions = names.isdisjoint(("sqlalchemy.Engine", "sqlalchemy.AsyncEngine"))
        # A sessionmaker is often given its engine later, when the application starts.
        if not self.makes_sessions or source.kw.get("bind") or source.kw.get("binds"):
            self.engine()

    @property
    def id(self) -> str:
        """The id in the database's receipts table, as last seen. It is empty until the database has been reached."""
        return _ids.get(self._source, "")

    @id.setter
    def id(self, seen: str) -> None:
        _ids[self._source] = seen

    def engine(self) -> Any:
        """Return the engine, or raise `InvalidInputError` if it cannot give each call a transaction of its own."""
        engine = self._source.kw.get("bind") if self.makes_sessions else self._source
        if problem := self._problem(engine):
            raise InvalidInputError(f"transaction= {problem}")
        if self._pid != os.getpid():
            # A forked process must not use its parent's connections: a kill would leave them in our transaction.
            self._pid = os.getpid()
            getattr(engine, "sync_engine", engine).dispose(close=False)
        return engine

    def _problem(self, engine: Any) -> str | None:
        if not is_source(engine) or (self.makes_sessions and any(map(self._source.kw.get, ("binds", "twophase")))):
            return "needs a sessionmaker that is bound to one engine. Give it bind=engine, and no binds or twophase."
        if engine.dialect.name not in ("sqlite", "postgresql"):
            return f"works with SQLite and PostgreSQL, not with {engine.dialect.name}. Use recover= instead."
        if not lineage(engine.pool).isdisjoint(("sqlalchemy.StaticPool", "sqlalchemy.SingletonThreadPool")):
            return "needs a connection of its own for each call. Use a database in a file, with the default pool."
        return None

    def session(self, connection: Any) -> Any:
        """Return a session that takes over the transaction that the connection is in."""
        from sqlalchemy.orm import Session

        make: Any = self._source if self.makes_sessions else Session
        if self.is_async and not self.makes_sessions:
            from sqlalchemy.ext.asyncio import AsyncSession as make
        # A guard hands the returned objects to its framework, which reads them after the session has closed.
        return make(bind=connection, join_transaction_mode="control_fully", expire_on_commit=False)

    def transact(self, work: Callable[["Connection"], T]) -> Any:
        """Run the engine's own `work` in a transaction, commit it, and return its result.

        If the database is async, the caller must await what this returns.
        """

        def commit(connection: "Connection") -> T:
            with transaction(connection, is_ours=True):
                result = work(connection)
                connection.commit()
                return result

        async def commit_async() -> Any:
            async with self.engine().connect() as connection:
                return await connection.run_sync(commit)

        if self.is_async:
            return commit_async()
        with self.engine().connect() as connection:
            return commit(connection)


@contextmanager
def transaction(connection: "Connection", is_ours: bool = False) -> Iterator[None]:
    """Begin a transaction, even where the driver would not, and on exit roll back whatever is not committed.

    `is_ours` is True if the transaction holds only this package's statements, and none of a tool's.
    """
    driver: Any = connection.connection.dbapi_connection
    is_sqlite, autocommits = connection.dialect.name == "sqlite", getattr(driver, "autocommit", None) is True
    with ExitStack() as stack:
        stack.callback(_restore, connection, driver, autocommits)
        if autocommits:
            driver.autocommit = False
        connection.begin()
        if not is_sqlite:
            if is_ours:  # Each statement must see what others have committed, whatever the engine's level is.
                connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        elif not typing.cast(Any, connection.connection.driver_connection).in_transaction:
            # pysqlite begins only at the first write, or never. IMMEDIATE waits for the write lock, whereas upgrading a
            # read transaction would fail at once.
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        yield


def _restore(connection: "Connection", driver: Any, autocommits: bool) -> None:
    if connection.closed or connection.invalidated:
        return
    try:
        connection.rollback()
        # SQLAlchemy sends no rollback after a commit that failed, and may skip it for an AUTOCOMMIT engine.
        driver.rollback()
        if autocommits:
            driver.autocommit = True
    except BaseException as error:
        connection.invalidate()
        if not isinstance(error, Exception):
            raise


def database_of(source: Any, tool: str, is_async: bool, handles: Mapping[str, str] | None) -> Database | None:
    """Return the `Database` for a tool's `transaction=`, or None.

    Raise `InvalidInputError` if the tool does not fit it.

    `handles` maps the tool's session and connection parameters to their class names. It is None for a tool that gets
    its session from `ctx.db`.
    """
    database, problem = None if source is None else Database(source), None
    if not database:
        if handles:
            problem = f"takes a database as {min(handles)!r}. Add transaction=engine, or pass it in deps."
    elif database.is_async and not is_async:
        problem = "is not async, but its transaction= is. Make it an async def, or give it a sync engine."
    elif handles is not None:
        wanted = [name for name in _HANDLES if name.startswith("Async") == database.is_async]
        if is_async and not database.is_async:
            problem = "is async, but its transaction= would block the event loop. Give it an async engine."
        elif len(handles) != 1 or not set(handles.values()).issubset(wanted):
            problem = f"needs exactly one parameter for its transaction. Annotate one as {' or '.join(wanted)}."
    if problem:
        raise InvalidInputError(f"Tool {tool!r} {problem}")
    return database
