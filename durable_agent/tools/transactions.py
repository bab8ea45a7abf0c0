"""Runs one attempt of a tool with `transaction=`: insert the receipt, run the tool, add its outcome, and commit.

`receipts.py` explains what a receipt proves.
"""

import inspect
import re
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

import anyio

from durable_agent.entries import Outcome
from durable_agent.errors import NotAppliedError, PermanentError
from durable_agent.logs import logger
from durable_agent.policy import Failure
from durable_agent.tools import databases, foreign, receipts
from durable_agent.tools.databases import Database
from durable_agent.tools.receipts import Claim
from durable_agent.tools.results import loaded

log = logger(__name__)

_ENDS_A_TRANSACTION = re.compile(r"\s*(COMMIT|END|ABORT|ROLLBACK(?!(\s+\w+)?\s+TO\b))\b", re.IGNORECASE)
_CLEANUP_SECONDS = 10
_MISUSE = (
    "The tool committed or rolled back its transaction by itself, so nothing was written. "
    "It must return to commit, raise to roll back, and use begin_nested() for a part that may fail."
)


class Committed:
    """An outcome that is stored in its receipt, and so is encoded already."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class ToolTransaction:
    """The database transaction of one attempt. It refuses the tool's own commits, and any work after its own rollback.

    `body` calls the tool with a session or a connection, and `encode` turns what it returns into an outcome.
    """

    def __init__(
        self,
        database: Database,
        claim: Claim,
        wants_session: bool,
        body: Callable[[Any], Any],
        encode: Callable[[Any], Outcome],
    ) -> None:
        self._database, self._claim, self._wants_session = database, claim, wants_session
        self._body, self._encode = body, encode
        self._stack, self._turn = ExitStack(), threading.Lock()
        self._connection: Any = None
        self._session: Any = None
        self._handle: Any = None
        self._is_open = self._tool_has_it = self._has_ended = self._may_have_committed = False

    def judged(self, failure: Failure) -> Failure:
        """Return the failure with `harmless` set by what became of the transaction.

        Whatever the exception was, an attempt that is over and has sent no commit has changed nothing.
        """
        return failure._replace(harmless=not (self._is_open or self._may_have_committed))

    def run(self) -> Committed:
        """Make the attempt in this thread and return its outcome, or that of an earlier attempt that committed."""
        try:
            if earlier := self._begin(None):
                return earlier
            value = self._body(self._handle)
            if inspect.isawaitable(value):
                getattr(value, "close", lambda: None)()
                raise PermanentError("The tool returned an awaitable, which needs an async def and an async engine.")
            return self._commit(value)
        finally:
            self._close()

    async def run_async(self) -> Committed:
        """Do the same as `run` for an async tool."""
        # Only a guard gets here with a sync engine: its framework is async, and runs the tool itself in a thread.
        connection = await self._database.engine().connect() if self._database.is_async else None

        def in_turn(step: Callable[..., Any], *args: Any) -> Any:
            with self._turn:  # A cancelled caller does not wait for its thread before it cleans up.
                return step(*args)

        async def do(step: Callable[..., Any], *args: Any) -> Any:
            if connection:
                return await connection.run_sync(lambda _: step(*args))
            return await anyio.to_thread.run_sync(in_turn, step, *args, limiter=anyio.CapacityLimiter(1))

        self._is_open = True  # Until the clean-up has finished, a thread may still commit.
        try:
            earlier: Committed | None = await do(self._begin, connection)
            if earlier:
                return earlier
            value = self._body(self._handle)
            while inspect.isawaitable(value):
                value = await value
            committed: Committed = await do(self._commit, value)
            return committed
        finally:
            with anyio.move_on_after(_CLEANUP_SECONDS, shield=True):
                await do(self._close)

    def _begin(self, async_connection: Any) -> Committed | None:
        from sqlalchemy import event

        connection = async_connection.sync_connection if async_connection else self._database.engine().connect()
        self._connection = self._stack.enter_context(connection)
        self._stack.enter_context(databases.transaction(connection))
        if earlier := self._take_receipt():
            log.warning("The receipt %s exists already, so its tool is not run again", self._claim.key)
            return Committed(earlier)
        self._handle = async_connection or connection
        if self._wants_session:
            self._handle = self._database.session(self._handle)
            self._session = getattr(self._handle, "sync_session", self._handle)
            self._stack.callback(self._session.close)
            if self._session.get_bind() is not connection:
                raise PermanentError("The tool's session chooses its own connection, which transaction= cannot use.")
            self._session.connection()
        event.listen(connection, "commit", self._on_commit)
        event.listen(connection, "rollback", self._on_rollback)
        event.listen(connection, "before_cursor_execute", self._on_statement)
        self._tool_has_it = True
        return None

    def _take_receipt(self) -> Outcome | None:
        try:
            if not self._claim.database:
                receipts.database_id(self._connection)  # This raises whatever kept the database from being reached.
                raise receipts.Undecidable("the database could not be reached before")
            return receipts.begin(self._connection, self._claim)
        except Exception as error:
            is_gone = re.search(f"no such table: {receipts.TABLE}|{receipts.TABLE}. does not exist", str(error))
            if not (is_gone or isinstance(error, receipts.Undecidable)):
                raise
            self._database.id = ""  # The table may have been dropped or replaced, so the next attempt looks for it.
            why = "its receipts table is gone" if is_gone else error
            raise NotAppliedError(f"The attempt was not made: {why}.") from None

    def _commit(self, value: Any) -> Committed:
        if self._has_ended:
            self._refuse()
        if self._session:
            self._session.flush()
            if self._database.is_async:
                self._load_expired()
        # The result is read now, while its rows can be fetched.
        outcome = self._encode(loaded(value))
        if not receipts.finish(self._connection, self._claim, outcome):
            self._refuse()
        self._tool_has_it = False
        (self._session or self._connection).commit()
        return Committed(outcome)

    def _load_expired(self) -> None:
        """Reload the expired columns of an async session's objects.

        `loaded` skips such objects, because outside this transaction it could not query for them.
        """
        for record in list(self._session):
            state = foreign.orm_state(record)
            columns = state.mapper.column_attrs
            if names := [name for name in state.expired_attributes if name in columns and not columns[name].deferred]:
                self._session.refresh(record, names)

    def _close(self) -> None:
        try:
            if self._tool_has_it:
                self._tool_has_it = False
                self._look_for_leak()
        finally:
            with suppress(Exception):  # A connection that is lost has rolled back, and must not hide the first error.
                self._stack.close()
            self._is_open = False

    def _look_for_leak(self) -> None:
        """Roll back, and check whether the tool committed through the driver, which cannot be prevented.

        If such a commit cannot be ruled out, the attempt is in doubt and the receipt is consulted later.
        """
        self._may_have_committed = True
        with suppress(Exception):
            connection = self._connection
            if not (connection.closed or connection.invalidated):
                connection.rollback()
                connection.connection.dbapi_connection.rollback()
                self._may_have_committed = receipts.has_leaked(connection, self._claim)

    def _on_commit(self, _: Any) -> None:
        if self._tool_has_it:
            self._refuse()
        self._may_have_committed = True

    def _on_rollback(self, _: Any) -> None:
        # This cannot raise, since a session also rolls back when a flush fails, and that error is the one to report.
        self._has_ended = True

    def _on_statement(self, _: Any, cursor: Any, statement: str, *more: Any) -> None:
        if self._tool_has_it and (self._has_ended or _ENDS_A_TRANSACTION.match(statement)):
            self._refuse()

    def _refuse(self) -> NoReturn:
        self._has_ended = True
        log.error("The tool with the receipt %s is at fault. %s", self._claim.key, _MISUSE)
        raise PermanentError(_MISUSE)
