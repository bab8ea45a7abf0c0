"""The questions that `on_pause` has yet to be told about."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from durable_agent.journal.queries import lookups
from durable_agent.journal.queries.schedule import among_agents
from durable_agent.journal.storage.db import Db
from durable_agent.records import Question


class Unannounced(NamedTuple):
    """An open question that nobody has been told about."""

    id: int
    run_id: str
    is_free: bool
    """True if no live process is announcing the question, or is about to settle it."""


def unannounced(db: Db, agents: Sequence[str], after: int, limit: int) -> list[Unannounced]:
    """Return the first unannounced questions of these agents whose id is above `after`."""
    return _find(db, agents, f"q.announced = 0 AND q.id > :after ORDER BY q.id LIMIT {limit:d}", after=after)


def newest(db: Db, agents: Sequence[str], limit: int) -> list[Unannounced]:
    """Return the newest unannounced questions of these agents, in the order in which they were asked."""
    return _find(db, agents, f"q.announced = 0 ORDER BY q.id DESC LIMIT {limit:d}")[::-1]


def of_run(db: Db, agents: Sequence[str], run_id: str) -> list[Question]:
    """Return the unannounced questions of one run that no other process is dealing with."""
    # With `announced = 0`, PostgreSQL may look for the run by reading all of `questions_to_announce`.
    found = sorted(_find(db, agents, "q.announced < 1 AND q.run_id = :run_id", run_id=run_id))
    return [lookups.question(db, question.id, ...)[0] for question in found if question.is_free]


def _is_free(db: Db, holder: str | None) -> bool:
    """Return whether there is no holder, or the holder is not alive."""
    return not (holder and db.backend.is_alive(db, holder))


def _find(db: Db, agents: Sequence[str], which: str, **params: Any) -> list[Unannounced]:
    among, names = among_agents(agents)
    db.follow_indexes()
    # The subquery avoids EXISTS, which PostgreSQL may turn into a join that reads every question for a single page.
    found = db.all(
        f"""SELECT q.id, q.run_id, q.announcer,
            (SELECT CASE status WHEN 'cancelled' THEN owner END FROM runs WHERE run_id = q.run_id)
        FROM questions q WHERE q.decision IS NULL AND (
            SELECT 1 FROM waiters w JOIN runs r ON r.run_id = w.run_id
            JOIN runs root ON root.run_id = coalesce(r.root_run_id, r.run_id)
            WHERE w.question_id = q.id AND root.agent IN {among} AND r.status <> 'running' LIMIT 1
        ) IS NOT NULL AND {which}""",
        **names,
        **params,
    )
    free = cache(partial(_is_free, db))
    # While a cancelled run's owner lives, its effect in flight is about to answer the question.
    return [Unannounced(number, run_id, free(announcer) and free(owner)) for number, run_id, announcer, owner in found]
