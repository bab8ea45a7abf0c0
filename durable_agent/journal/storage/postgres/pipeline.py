"""Sending statements to PostgreSQL without waiting for the answers to earlier ones.

This is libpq's pipeline mode. The server counts a session as idle only after a Sync message, so a writer that froze
halfway through sending would keep its locks for ever. Here, whatever lies between two Syncs is either small enough to
be sent in one piece, or is a single statement. psycopg's own `pipeline()` gives no such control.
"""

import select
from collections import deque
from contextlib import suppress
from typing import Any

import psycopg
import psycopg.abc
from psycopg.adapt import Transformer
from psycopg.pq import ConnStatus, DiagnosticField, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from durable_agent.journal.storage.db import Values
from durable_agent.journal.storage.postgres.stalls import WatchedConnection

_MOST_PREPARED = 500
_ONE_PIECE = 16_000
"""The most bytes that several statements may take up between two Syncs."""


class Refused(psycopg.DatabaseError):
    """A statement failed, and the server has answered all of them. After any other error, their fate is unknown."""


class Answer:
    """The result of one statement, which arrives during the pipeline's next `wait`."""

    def __init__(self, transformer: psycopg.abc.Transformer) -> None:
        self.result: PGresult | None = None
        self._transformer = transformer
        self._rows: list[Any] | None = None

    @property
    def has_come(self) -> bool:
        return self.result is not None

    def rows(self) -> list[Any]:
        assert self.result
        if self._rows is None:
            self._transformer.set_pgresult(self.result)
            self._rows = self._transformer.load_rows(0, self.result.ntuples, tuple)
        return self._rows


class Pipeline:
    """A connection in pipeline mode. Nothing else may run statements on the connection afterwards."""

    def __init__(self, connection: WatchedConnection) -> None:
        self._connection = connection
        self._wire, self._transformer = connection.pgconn, Transformer(connection)
        self._prepared: dict[str, bytes] = {}
        self._preparing: dict[Answer, str] = {}
        self._unanswered: deque[Answer | None] = deque()
        """The answers that are still to come, in order. None stands for a Sync."""
        self._count = self._unsent = 0
        self._wire.enter_pipeline_mode()

    def send(self, sql: str, values: Values) -> Answer:
        """Queue a statement and return its future answer. The server infers each value's type from the statement."""
        texts = [None if value is None else str(value).encode() for value in values]
        size = len(sql) + sum(len(text or b"") for text in texts)
        if self._unsent and self._unsent + size > _ONE_PIECE:
            self._sync()
        if name := self._prepared.get(sql) or (values and self._prepare(sql)):
            self._wire.send_query_prepared(name, texts)
        else:
            self._wire.send_query_params(sql.encode(), texts)
        self._unanswered.append(answer := Answer(self._transformer))
        self._unsent += size
        if self._unsent > _ONE_PIECE:
            self._sync()
        return answer

    def wait(self) -> None:
        """Wait for all answers. Raise the first failure, after which the later statements have done nothing."""
        failed = None
        try:
            if self._unsent:
                self._sync()
            while self._unanswered:
                while self._wire.is_busy():
                    self._wait(select.POLLIN)
                if result := self._wire.get_result():
                    failed = failed or (result if result.status == ExecStatus.FATAL_ERROR else None)
                    self._take(result)
                elif self._wire.status == ConnStatus.BAD:
                    raise psycopg.OperationalError("the connection is lost")
        finally:
            if failed:  # This is raised even if the connection is lost, since the server may have said why.
                # The rest of the server's message may quote the values.
                message = (failed.error_field(DiagnosticField.MESSAGE_PRIMARY) or failed.error_message).decode()
                error = (psycopg.OperationalError if self._unanswered else Refused)(message.strip())
                error.sqlstate = (failed.error_field(DiagnosticField.SQLSTATE) or b"").decode()
                raise error

    def roll_back(self) -> None:
        with suppress(Refused):
            self.wait()
        if self._wire.transaction_status != TransactionStatus.IDLE:
            self.send("ROLLBACK", ())
            self.wait()

    def check_connection(self) -> None:
        """Raise if the server has closed the connection. Learning that from a commit would leave its fate unknown."""
        while self._connection.poll(select.POLLIN, 0):
            self._wire.consume_input()

    def _take(self, result: PGresult) -> None:
        if not self._unanswered[0] and result.status != ExecStatus.PIPELINE_SYNC:
            return  # This answers no statement: it is the server's message as it ends the session.
        if answer := self._unanswered.popleft():
            answer.result = result
            if (sql := self._preparing.pop(answer, None)) and result.status != ExecStatus.COMMAND_OK:
                del self._prepared[sql]

    def _prepare(self, sql: str) -> bytes | None:
        if len(self._prepared) >= _MOST_PREPARED:
            return None
        self._count += 1
        name = self._prepared[sql] = b"durable_agent_%d" % self._count
        self._wire.send_prepare(name, sql.encode())
        self._unanswered.append(answer := Answer(self._transformer))
        self._preparing[answer] = sql
        return name

    def _sync(self) -> None:
        self._wire.pipeline_sync()
        self._unanswered.append(None)
        self._unsent = 0
        while self._wire.flush():
            self._wait(select.POLLIN | select.POLLOUT)

    def _wait(self, events: int) -> None:
        self._connection.wait_for_socket(events)
        self._wire.consume_input()
