"""One commit for many transitions: load the rows that they need, decide, and save."""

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


@dataclass(frozen=True, slots=True)
class _Afterwards:
    read: Callable[[Db], Any]
    also: tuple[Any, ...] = ()
    """A second query and its arguments."""


def afterwards(read: Callable[[Db], T]) -> T:
    """For a transition to return. Its caller then gets the result of this query instead.

    The query runs once the whole batch is saved, while the locks are still held. It too may run more than once.
    """
    return cast(T, _Afterwards(read))


def followed_by(transition: Callable[..., T], query: Callable[..., U], *given: Hashable) -> Callable[..., tuple[T, U]]:
    """The same transition, which also gives the result of a query. Equal queries of one commit share a result."""

    @functools.wraps(transition)
    def both(tx: Transaction, *args: Any) -> tuple[T, U]:
        result = transition(tx, *args)
        read = result.read if isinstance(result, _Afterwards) else lambda db: result
        return cast(tuple[T, U], _Afterwards(read, (query, *given)))

    return both


@dataclass(slots=True)
class Job:
    """A transition with its arguments, and what came of it. It may run many times before it is committed."""

    transition: Callable[..., Any]
    args: tuple[Any, ...]
    result: Any = None
    error: BaseException | None = None


class Batches:
    """Commits one batch after another, and carries what it knows from each to the next."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._memory: Memory = {}
        self._wary = 1
        """For this many commits, no search is assumed to find nothing. A new process often starts with a resume."""

    def remembered(self, run_id: str) -> Run | None:
        group = self._memory.get((RUNS.name, run_id))
        run: Run | None = group.rows[group.head] if group else None
        return run

    def commit(self, jobs: Sequence[Job]) -> None:
        """A job that is left with `Locked` has changed nothing, and is to be tried again."""
        for _ in range(2):
            try:
                return self._commit(jobs)
            except Stale:
                # A wrong guess costs the whole batch its work, so the larger it was, the longer until the next.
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
            self._memory.clear()  # It holds the changes that were not committed.
            raise
        tx.remember()


def opened(link: Link) -> Link:
    """The link as a transaction needs it, with plain rows even if the journal is encrypted."""
    if not (cipher := link.backend.vault.cipher):
        return link
    from durable_agent.journal.storage.sealed import SealedLink

    return SealedLink(link, cipher)


def decide_alone(tx: Transaction, link: Link, job: Job) -> Any:
    """The result of one job, with nothing saved. The link must answer each query as it is asked."""
    while not _decide(tx, job):
        tx.load()
    if isinstance(job.result, _Afterwards):
        _read(link, job, {})
    if job.error:
        raise job.error
    return job.result


def _decide(tx: Transaction, job: Job) -> bool:
    try:
        job.result, job.error = tx.run(job.transition, job.args), None
    except Missing:
        return False
    except Exception as error:
        job.result, job.error = None, error
    return True


def _read(link: Link, job: Job, shared: dict[Hashable, Any]) -> bool:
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
