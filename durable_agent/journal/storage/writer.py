"""The thread that commits all queued transitions in one transaction, so that many runs share one sync to disk."""

import asyncio
import queue
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from durable_agent.errors import DurableAgentError, JournalError
from durable_agent.journal.schema.damage import DamagedValueError
from durable_agent.journal.storage.batch import Batches, Job
from durable_agent.journal.storage.db import WRITE_PATIENCE, Backend, UnsettledCommit
from durable_agent.journal.storage.transaction import Locked
from durable_agent.logs import logger

log = logger(__name__)

on_boundary: Callable[[str], None] | None = None
"""A hook that is called before and after each transition is committed. Crash tests kill their process in it."""

_IDLE_SECONDS = 1.0
_RETRY_SECONDS = 0.1
_OWED_PATIENCE = 5.0
"""The seconds for which an owed write may keep failing before its waiter is told."""
_LARGEST_BATCH = 200
"""The most writes in a commit. It bounds the locks held, and the tasks that one turn of an event loop wakes."""


class Commit(asyncio.Future[Any]):
    """The future that a task awaits for a queued write. The write happens whatever becomes of that task."""

    def cancel(self, msg: Any = None) -> bool:
        """Refuse to be cancelled. The task must learn the result, so its cancellation waits until that has come."""
        return False


@dataclass(slots=True)
class Write(Job):
    """A queued transition, with the future that gets its result."""

    waiter: Commit | Future[Any] | None = None
    owed: bool = False
    """True if the write records something that has already happened, such as a tool's result.

    The process *owes* that to the journal, so a failed write is retried for as long as the journal is open.
    """
    failing_since: float | None = None
    retry_at: float = 0.0


@contextmanager
def journal_errors(backend: Backend) -> Iterator[None]:
    """Turn the errors of the backend's driver into `JournalError`."""
    try:
        yield
    except backend.driver_errors as error:
        raise _unusable(backend, error) from error


def _unusable(backend: Backend, error: Exception) -> JournalError:
    cause = getattr(error, "orig", error)  # SQLAlchemy's wrapper adds the statement and its values.
    unusable = JournalError(
        f"The journal {backend.location} cannot be used: {cause}. Fix that and call again; nothing is repeated."
    )
    unusable.__cause__ = error
    return unusable


class Writer:
    """The queue of a journal's writes, and the thread that commits them.

    `on_idle` is called when nothing has been queued for a while. The thread ends if it returns True.
    """

    def __init__(self, backend: Backend, on_idle: Callable[[], bool]) -> None:
        self._backend, self._batches, self._on_idle = backend, Batches(backend), on_idle
        self.remembered = self._batches.remembered
        self._queue: deque[Write] = deque()
        self._bell: queue.SimpleQueue[bool] = queue.SimpleQueue()
        """The signals that wake the thread. True asks for a commit, and False for a last one before it stops."""
        self._ringing: asyncio.AbstractEventLoop | None = None
        """The event loop that has already been asked to ring the bell."""
        self._alone = False
        """True if the last commit had one write, so that a new write probably has no others to wait for."""
        self._owed: list[Write] = []
        """The owed writes that have failed and will be tried again."""
        self._locked: list[Write] = []
        """The writes that wait for another process's lock while the rest go on."""
        self.trouble: BaseException | None = None
        """The error that keeps the owed writes from being committed, or None if there are none."""
        self._thread = threading.Thread(target=self._serve, name="durable-agent writer", daemon=True)
        self._thread.start()

    def submit(self, write: Write) -> None:
        self._queue.append(write)
        if (self._alone and len(self._queue) == 1) or not isinstance(write.waiter, Commit):
            self._bell.put(True)
        elif (loop := write.waiter.get_loop()) is not self._ringing:
            # Ring once the loop's other ready tasks have queued their writes. Woken sooner, the writer would commit a
            # smaller batch, and fight the loop for the GIL at every statement.
            self._ringing = loop
            loop.call_soon(self._ring)

    def _ring(self) -> None:
        self._ringing = None
        self._bell.put(True)

    def stop(self) -> None:
        """Commit what is queued, then close the journal."""
        self._bell.put(False)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    @property
    def owes(self) -> bool:
        """True while an owed write is waiting for another try, unless the journal is gone."""
        return bool(self._owed) and not self._is_gone()

    def _is_gone(self) -> bool:
        """Return whether the journal is known to be gone. One that is only unreadable for now may yet come back."""
        try:
            return self._backend.is_gone()
        except self._backend.driver_errors:
            return False

    def _serve(self) -> None:
        is_stopping = False
        while not is_stopping or self._queue or self._locked:
            rings = self._wait()
            self._serve_once()
            is_idle = not (rings or self._queue or self._locked or self.owes)
            is_stopping = is_stopping or not all(rings) or (is_idle and self._on_idle())
        if self._owed:
            log.error("%d records could not be written to %s", len(self._owed), self._backend.location)
        self._backend.close()

    def _wait(self) -> list[bool]:
        seconds = _RETRY_SECONDS if self._owed else _IDLE_SECONDS
        if self._locked:
            seconds = max(min(write.retry_at for write in self._locked) - time.monotonic(), 0)
        rings = []
        with suppress(queue.Empty):
            rings.append(self._bell.get(timeout=min(seconds, _IDLE_SECONDS)))
        while not self._bell.empty():
            rings.append(self._bell.get())
        return rings

    def _serve_once(self) -> None:
        writes, self._owed = self._owed, []
        if self._locked:
            now = time.monotonic()
            writes += [write for write in self._locked if write.retry_at <= now]
            self._locked = [write for write in self._locked if write.retry_at > now]
        writes += [self._queue.popleft() for _ in range(len(self._queue))]
        for at in range(0, len(writes), _LARGEST_BATCH):
            batch, self._alone = writes[at : at + _LARGEST_BATCH], len(writes) == 1
            _cross("before", batch)
            self._commit(batch)
            _cross("after", batch)
            self._answer(batch)

    def _commit(self, writes: Sequence[Write]) -> None:
        try:
            self._batches.commit(writes)
        except UnsettledCommit as error:
            for write in writes:
                write.error = UnsettledCommit(str(error), write.result)
        except Exception as error:
            if len(writes) > 1 and (isinstance(error, DamagedValueError) or self._backend.may_be_one_rows_fault(error)):
                # Halving finds the write that fails, without the cost of a savepoint for each.
                self._commit(writes[: len(writes) // 2])
                self._commit(writes[len(writes) // 2 :])
                return
            failure = _unusable(self._backend, error) if isinstance(error, self._backend.driver_errors) else error
            for write in writes:
                write.error = failure

    def _answer(self, writes: Sequence[Write]) -> None:
        """Give each write's result or error to its waiter, unless the write will be tried again first."""
        news: dict[asyncio.AbstractEventLoop, list[tuple[Commit, Any, BaseException | None]]] = {}
        for write in writes:
            if write.error and self._keeps_waiting(write):
                continue
            waiter, write.waiter = write.waiter, None
            if isinstance(waiter, Commit):
                news.setdefault(waiter.get_loop(), []).append((waiter, write.result, write.error))
            elif waiter:
                _settle([(waiter, write.result, write.error)])
        if not self._owed:
            self.trouble = None
        for loop, settled in news.items():
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_settle, settled)

    def _keeps_waiting(self, write: Write) -> bool:
        """Queue a failed write for another try if it should get one. Return True if its waiter is to go on waiting.

        An owed write is tried again even after its waiter has been given the error.
        """
        now = time.monotonic()
        write.failing_since = write.failing_since or now
        waited = now - write.failing_since
        if isinstance(write.error, Locked):
            if waited < WRITE_PATIENCE:
                # The delay is random, so that two processes that each hold a lock the other needs do not collide again.
                write.retry_at = now + min(0.002 + waited / 4, _RETRY_SECONDS) * random.random()
                self._locked.append(write)
                return True
            write.error = JournalError(
                f"Another process has held a run or an effect in {self._backend.location} for {WRITE_PATIENCE:.0f} s; "
                "it may be frozen. Let it continue or end it, then call again. Nothing is repeated."
            )
        if write.owed and isinstance(write.error, JournalError):
            self._owed.append(write)
            self.trouble = write.error
            return waited < _OWED_PATIENCE and not self._is_gone()
        if not write.waiter and not isinstance(write.error, DurableAgentError):
            log.error("A journal write failed", exc_info=write.error)
        return False


def _settle(news: Sequence[tuple[Commit | Future[Any], Any, BaseException | None]]) -> None:
    for waiter, result, error in news:
        if error:
            waiter.set_exception(error)
        else:
            waiter.set_result(result)


def _cross(side: str, writes: Sequence[Write]) -> None:
    """Tell `on_boundary` that these writes are "before" or "after" their commit."""
    if on_boundary:
        # Each transition is named, since which of them share a commit differs from run to run.
        for write in writes:
            on_boundary(f"{side} commit {getattr(write.transition, '__name__', 'write').strip('<>_')}")
