"""Statements that go to PostgreSQL without waiting for the answers to earlier ones.

This is libpq's pipeline mode with a Sync message after every statement. psycopg's own `pipeline()` leaves those out,
and until it gets one the server does not count a session as idle: a frozen writer would keep its turn for ever.
"""

import select
from collections.abc import Iterator
from typing import Any

import psycopg
import psycopg.abc
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ConnStatus, ExecStatus
from psycopg.pq.abc import PGresult

from durable_agent.journal.storage.db import Values
from durable_agent.journal.storage.postgres.stalls import WatchedConnection

_MOST_PREPARED = 200
_MOST_UNREAD = 500
"""Few enough for the socket to hold their answers. A server that waits to send them is not idle either."""


class Refused(psycopg.DatabaseError):
    """The server has answered every statement, and one has failed. After any other error, nothing is known."""


class _Answer:
    """As much of a cursor as `Db` uses."""

    def __init__(self, result: PGresult, transformer: psycopg.abc.Transformer) -> None:
        self.rowcount = result.command_tuples
        self._result, self._transformer = result, transformer

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchall())

    def fetchall(self) -> list[Any]:
        self._transformer.set_pgresult(self._result)
        return self._transformer.load_rows(0, self._result.ntuples, tuple)


class Pipeline:
    """It takes the connection over. Outside BEGIN and COMMIT, a statement runs even if the one before it failed."""

    def __init__(self, connection: WatchedConnection) -> None:
        self._connection = connection
        self._wire, self._transformer = connection.pgconn, Transformer(connection)
        self._prepared: dict[object, bytes] = {}
        self._unread = 0
        self._wire.enter_pipeline_mode()

    def execute(self, sql: str, values: Values) -> _Answer:
        self.send(sql, values)
        return self._read()

    def send(self, sql: str, values: Values) -> None:
        """A failure is raised by whichever call reads the answers."""
        if self._unread >= _MOST_UNREAD:
            self._read()
        dumped = self._transformer.dump_sequence(values, [PyFormat.TEXT] * len(values))
        types = self._transformer.types
        if values and (name := self._prepared.get((sql, types)) or self._prepare(sql, types)):
            self._wire.send_query_prepared(name, dumped)
        else:
            self._wire.send_query_params(sql.encode(), dumped, types)
        self._sync()

    def _read(self) -> _Answer:
        """Wait for all answers. Returns the last one, or raises the first failure."""
        results: list[PGresult] = []
        try:
            while self._unread:
                self._read_one(results)
        finally:
            # Also when the connection is lost, since the server may have said why.
            if failed := next((result for result in results if result.status == ExecStatus.FATAL_ERROR), None):
                kind = psycopg.OperationalError if self._unread else Refused
                raise kind(failed.error_message.decode(errors="replace").strip())
        return _Answer(results[-1], self._transformer)

    def _read_one(self, results: list[PGresult]) -> None:
        while self._wire.is_busy():
            self._wait(select.POLLIN)
        result = self._wire.get_result()
        if result and result.status == ExecStatus.PIPELINE_SYNC:
            self._unread -= 1
        elif result:
            results.append(result)
        elif self._wire.status == ConnStatus.BAD:
            raise psycopg.OperationalError("the connection is lost")

    def _prepare(self, sql: str, types: tuple[int, ...] | None) -> bytes | None:
        if len(self._prepared) >= _MOST_PREPARED:
            return None
        name = b"durable_agent_%d" % len(self._prepared)
        self._wire.send_prepare(name, sql.encode(), types)
        self._sync()
        self._read()
        self._prepared[sql, types] = name
        return name

    def _sync(self) -> None:
        self._wire.pipeline_sync()
        self._unread += 1
        while self._wire.flush():
            self._wait(select.POLLIN | select.POLLOUT)

    def _wait(self, events: int) -> None:
        self._connection.wait_for_socket(events)
        self._wire.consume_input()
