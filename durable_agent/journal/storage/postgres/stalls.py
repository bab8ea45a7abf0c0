"""A connection that gives up when the server's answer is never going to arrive.

TCP notices a machine that is gone, but not a proxy that acknowledges every packet and forwards none. A plain timeout
would not do either, because a wait for a lock, a migration or a VACUUM can rightly take minutes. So after a silence, a
second connection asks the server whether it is still working on the statement.
"""

import select
import selectors
import time
from collections.abc import Generator
from contextlib import closing
from typing import Any, Self, TypeVar

import psycopg

from durable_agent.journal.storage.db import WRITE_PATIENCE

T = TypeVar("T")

SILENCE = 10.0
"""The seconds without a byte from the server after which a second connection asks what it is doing."""
_LATE_ANSWER_MS = 1000


class WatchedConnection(psycopg.Connection[Any]):
    """A psycopg connection that closes itself and raises when it has stalled."""

    server_pid = 0
    """The pid of the session as the server reports it. A pooler makes up the one in `info.backend_pid`."""
    _options: dict[str, Any] | None = None
    """The options for opening the second connection, or None while any silence means a stall.

    It is None during `open`, and on the second connection itself, where every statement is quick.
    """

    @classmethod
    def open(cls, options: dict[str, Any]) -> Self:
        connection = cls.connect(**options, autocommit=True)
        try:
            connection.server_pid = connection.current_pid()
        except BaseException:
            connection.close()
            raise
        connection._options = options
        return connection

    def current_pid(self) -> int:
        [(pid,)] = self.execute("SELECT pg_backend_pid()", prepare=False)
        return int(pid)

    def wait(self, gen: Generator[Any, Any, T], *args: Any, **kwargs: Any) -> T:
        """Watch for stalls while psycopg waits. It waits only here, so SQLAlchemy and Alembic are covered too."""
        return super().wait(self._watched(gen), *args, **kwargs)

    def _watched(self, steps: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        """Wrap psycopg's generator, so that each wait for the socket that it asks for is first made here."""
        try:
            wanted = next(steps)
            while True:
                reads, writes = bool(wanted & selectors.EVENT_READ), bool(wanted & selectors.EVENT_WRITE)
                self.wait_for_socket(select.POLLIN * reads | select.POLLOUT * writes)
                wanted = steps.send((yield wanted))
        except StopIteration as finished:
            result: T = finished.value
            return result

    def wait_for_socket(self, events: int) -> None:
        """Block until one of these `select.poll` events occurs. If the connection stalls, close it and raise."""
        heard_at = time.monotonic()
        while not self.poll(events, SILENCE * 1000):
            self._close_if_stalled(heard_at)

    def poll(self, events: int, milliseconds: float) -> bool:
        poll = select.poll()
        poll.register(self.pgconn.socket, events)
        return bool(poll.poll(milliseconds))

    def _close_if_stalled(self, heard_at: float) -> None:
        # The server is also idle if it has just finished, and then its answer is on the way.
        if self._may_be_working(time.monotonic() - heard_at) or self.poll(select.POLLIN, _LATE_ANSWER_MS):
            return
        self.pgconn.finish()
        raise psycopg.errors.ConnectionTimeout(
            f"no answer came for {time.monotonic() - heard_at:.0f} s, so the server, "
            "or a proxy or the network on the way to it, has stalled"
        )

    def _may_be_working(self, silent_for: float) -> bool:
        if self._options is None:
            return False
        waits_for = "SELECT wait_event_type FROM pg_stat_activity WHERE pid = %s"
        try:
            with closing(WatchedConnection.connect(**self._options, autocommit=True)) as second:
                found = second.execute(waits_for, [self.server_pid]).fetchone()
        except psycopg.errors.ConnectionTimeout:
            return False
        except psycopg.Error:
            # A healthy server may have no connection to spare, so it gets as long as a wait for a lock can take.
            return silent_for < WRITE_PATIENCE + SILENCE
        return found is not None and found[0] != "Client"
