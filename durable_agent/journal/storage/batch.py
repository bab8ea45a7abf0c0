"""Committing many transitions at once: load the rows that they need, run them, and save their changes."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from durable_agent.errors import DurableAgentError
from durable_agent.journal.schema.damage import DamagedValueError
from durable_agent.journal.schema.rows import RUNS, Run
from durable_agent.journal.storage.db import Backend, Db, Link, Missing, Stale
from durable_agent.journal.storage.transaction import Locked, Memory, Transaction

T = TypeVar("T")
U = TypeVar("U")

_MOST_WARY = 16
"""The most commits that go without guessing after a wrong guess. See `Batches._wary`."""


@dataclass(frozen=True, slots=True)
class _Afterwards:
    read: Callable[[Db], Any]
    """The query whose result the transition's caller gets."""
    also: tuple[Any, ...] = ()
    """A second query and its arguments, if `followed_by` has added one."""


def afterwards(read: Callable[[Db], T]) -> T:
    """Return a marker that a transition can return, so that its caller gets the result of the query `read`.

    The query runs once the whole batch is saved, while the locks are still held. Like a transition, it may run more
    than once.
    """
    return cast(T, _Afterwards(read))


def followed_by(transition: Callable[..., T], query: Callable[..., U], *given: Hashable) -> Callable[..., tuple[T, U]]:
    """Wrap a transition so that it returns a pair: its own result, and that of `query(db, *given)` after the save.

    Transitions of one commit that ask for the same query with the same arguments share one execution of it.
    """

    @functools.wraps(transition)
    def both(tx: Transaction, *args: Any) -> tuple[T, U]:
        result = transition(tx, *args)
        read = result.read if isinstance(result, _Afterwards) else lambda db: result
        return cast(tuple[T, U], _Afterwards(read, (query, *given)))

    return both


@dataclass(slots=True)
class Job:
    """A transition with its arguments, and its result or error. It may run many times before it is committed."""

    transition: Callable[..., Any]
    args: tuple[Any, ...]
    result: Any = None
    error: BaseException | None = None


class Batches:
    """Commits one batch after another, and keeps the rows that this process owns in memory between them."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._memory: Memory = {}
        self._wary = 1
        """The number of coming commits that must not guess that a search finds nothing.

        It starts at 1 because a new process often begins with a resume, whose rows do exist.
        """

    def remembered(self, run_id: str) -> Run | None:
        """Return the run's row if it is in memory from an earlier commit."""
        group = self._memory.get((RUNS.name, run_id))
        run: Run | None = group.rows[group.head] if group else None
        return run

    def commit(self, jobs: Sequence[Job]) -> None:
        """Run the jobs in one transaction, and leave a result or an error in each.

        A job whose error is `Locked` has changed nothing, and the caller should try it again.
        """
        for _ in range(2):
            try:
                return self._commit(jobs)
            except Stale:
                # A wrong guess wastes the work of the whole batch, so a larger batch waits longer for the next guess.
                self._wary = min(len(jobs), _MOST_WARY)
        for job in jobs:
            job.error = Locked()
        return None

    def _commit(self, jobs: Sequence[Job]) -> None:
        guesses = not self._wary and not any(isinstance(job.error, Locked) for job in jobs)
        self._wary = max(self._wary - 1, 0)
        try:
            with self._backend.writing() as link:
                link = opened(link)
                tx, undecided = Transaction(link, self._memory, guesses), jobs
                while undecided := [job for job in undecided if not _decide(tx, job)]:
                    tx.load()
                tx.save()
                unread = [job for job in jobs if isinstance(job.result, _Afterwards)]
                shared: dict[Hashable, Any] = {}
                while unread := [job for job in unread if not _read(link, job, shared)]:
                    link.answer_queries()
                link.commit()
        except BaseException:
            self._memory.clear()  # The memory holds changes that were not committed.
            raise
        tx.remember()


def opened(link: Link) -> Link:
    """Return a link that gives and takes plain rows, by wrapping this one if the journal is encrypted."""
    if not (cipher := link.backend.vault.cipher):
        return link
    from durable_agent.journal.storage.sealed import SealedLink

    return SealedLink(link, cipher)


def decide_alone(tx: Transaction, link: Link, job: Job) -> Any:
    """Run one job and return its result, without saving anything. The link must answer each query at once."""
    while not _decide(tx, job):
        tx.load()
    if isinstance(job.result, _Afterwards):
        _read(link, job, {})
    if job.error:
        raise job.error
    return job.result


def _decide(tx: Transaction, job: Job) -> bool:
    """Run the job's transition. Return False if it needs rows that are not loaded yet."""
    try:
        job.result, job.error = tx.run(job.transition, job.args), None
    except Missing:
        return False
    except Exception as error:
        job.result, job.error = None, error
    return True


def _read(link: Link, job: Job, shared: dict[Hashable, Any]) -> bool:
    """Run the queries that the job left for after the save. Return False if their answers have not come yet."""
    try:
        result, also = job.result.read(link.db), job.result.also
        if also and also not in shared:
            shared[also] = also[0](link.db, *also[1:])
        job.result = (result, shared[also]) if also else result
    except Missing:
        return False
    except DamagedValueError:
        raise  # The caller will hear only of a failure, so its transition must not be committed.
    except DurableAgentError as error:
        job.result, job.error = None, error
    return True
