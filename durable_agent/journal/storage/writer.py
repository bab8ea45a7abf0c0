"""The thread that commits whatever is queued in one transaction, so that many runs share one sync."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from durable_agent.errors import DurableAgentError, JournalError
from durable_agent.journal.storage.commits import Commit, Mailbox, News
from durable_agent.journal.storage.db import Backend, Db, UnsettledCommit
from durable_agent.logs import logger

log = logger(__name__)

_IDLE_SECONDS = 1.0
_RETRY_SECONDS = 0.1
_OWED_PATIENCE = 5.0
_CROWD = 64
"""Half as many tasks keep a loop busy for longer than a quick disk takes to sync."""


@dataclass(slots=True)
class Job:
    """A transition. It may run more than once before it commits, so it must change nothing but the database."""

    transition: Callable[..., Any]
    args: tuple[Any, ...]
    waiter: Commit | Future[Any] | None
    owed: bool = False
    """It records what has already happened, so it is tried again for as long as the journal is open."""
    failing_since: float | None = None
    result: Any = None
    error: BaseException | None = None


@contextmanager
def journal_errors(backend: Backend) -> Iterator[None]:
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
    """`on_idle` is called when nothing has been queued for a while. The thread ends if it returns True.

    Transitions and tasks both need the GIL, and a sync does not. So a crowd is committed in two halves, and each half
    hears of its commit when the other's sync begins.
    """

    def __init__(self, backend: Backend, on_idle: Callable[[], bool]) -> None:
        self._backend = backend
        self._on_idle = on_idle
        self._jobs: deque[Job] = deque()
        self._bell: queue.SimpleQueue[bool] = queue.SimpleQueue()
        """True asks for a commit, False for a last one."""
        self._ringing: Mailbox | None = None
        self._alone = False
        """The last commit had one job, so there is probably nobody to wait for."""
        self._syncs_quickly = True
        """The last commit spent less time on the lock and the disk than on its transitions."""
        self._held: list[Callable[[], None]] = []
        self._owed: list[Job] = []
        self.trouble: BaseException | None = None
        """Why the owed jobs could not be written, while there are any."""
        self._thread = threading.Thread(target=self._serve, name="durable-agent writer", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._jobs.append(job)
        if (self._alone and len(self._jobs) == 1) or not isinstance(job.waiter, Commit):
            self._bell.put(True)
        elif (mailbox := job.waiter.mailbox) is not self._ringing:
            # Once the loop's other ready tasks have queued theirs. Woken sooner, this thread would commit a
            # smaller batch, and fight the loop for the GIL at every statement.
            self._ringing = mailbox
            mailbox.loop.call_soon(self._ring, mailbox)

    def _ring(self, mailbox: Mailbox) -> None:
        if mailbox.busy:  # Those that shared the last commit are to share the next.
            mailbox.loop.call_soon(self._ring, mailbox)
        else:
            self._ringing = None
            self._bell.put(True)

    def stop(self) -> None:
        """Commit what is queued, then close the journal."""
        self._bell.put(False)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    @property
    def owes(self) -> bool:
        return bool(self._owed) and not self._backend.is_gone()

    def _serve(self) -> None:
        while self._serve_once():
            pass
        if self._owed:
            log.error("%d records could not be written to %s", len(self._owed), self._backend.location)
        self._backend.close()

    def _serve_once(self) -> bool:
        try:
            rings = [self._bell.get(timeout=_RETRY_SECONDS if self._owed else _IDLE_SECONDS)]
        except queue.Empty:
            rings = []
        while not self._bell.empty():
            rings.append(self._bell.get())
        jobs, self._owed = self._owed, []
        count, is_last = len(self._jobs), not all(rings)
        is_whole_crowd = count >= _CROWD and not self._held
        if is_whole_crowd and self._syncs_quickly and not is_last:
            count //= 2
            self._bell.put(True)
        for _ in range(count):
            jobs.append(self._jobs.popleft())
        if jobs:
            self._alone = len(jobs) == 1
            self._commit(jobs)
            self._answer(jobs)
        return not is_last if rings else self.owes or not self._on_idle()

    def _commit(self, jobs: list[Job]) -> None:
        asked, began, applied = time.perf_counter(), 0.0, 0.0

        def apply(db: Db) -> None:
            nonlocal began, applied
            began = time.perf_counter()
            db.set_time()
            for job in jobs:
                job.result, job.error = job.transition(db, *job.args), None
            applied = time.perf_counter()
            self._post_held()

        try:
            self._backend.write(apply)
            self._syncs_quickly = time.perf_counter() - asked < 2 * (applied - began)
        except Exception as error:
            if began and len(jobs) > 1 and not isinstance(error, UnsettledCommit):
                # Halving finds the one that fails, without the cost of a savepoint for every job.
                self._commit(jobs[: len(jobs) // 2])
                self._commit(jobs[len(jobs) // 2 :])
                return
            failure = _unusable(self._backend, error) if isinstance(error, self._backend.driver_errors) else error
            for job in jobs:
                job.error = UnsettledCommit(str(error), job.result) if isinstance(error, UnsettledCommit) else failure

    def _answer(self, jobs: list[Job]) -> None:
        self._post_held()
        mail: dict[Mailbox, list[News]] = {}
        for job in jobs:
            if job.error and self._keeps_waiting(job):
                continue
            waiter, job.waiter = job.waiter, None
            if isinstance(waiter, Commit):
                mail.setdefault(waiter.mailbox, []).append((waiter, job.result, job.error))
            elif waiter and job.error:
                waiter.set_exception(job.error)
            elif waiter:
                waiter.set_result(job.result)
        if not self._owed:
            self.trouble = None
        for mailbox, news in mail.items():
            # The other half may not have queued all of its writes yet.
            if len(news) >= _CROWD // 2 and len(self._jobs) >= _CROWD // 4:
                self._held.append(mailbox.hold(news))
            else:
                mailbox.post(news)

    def _post_held(self) -> None:
        while self._held:
            self._held.pop()()

    def _keeps_waiting(self, job: Job) -> bool:
        """Of a job that has failed. An owed one is kept for another try even once its waiter is told."""
        if job.owed and isinstance(job.error, JournalError):
            self._owed.append(job)
            self.trouble = job.error
            job.failing_since = job.failing_since or time.monotonic()
            return time.monotonic() - job.failing_since < _OWED_PATIENCE and not self._backend.is_gone()
        if not job.waiter and not isinstance(job.error, DurableAgentError):
            log.error("A journal write failed", exc_info=job.error)
        return False
