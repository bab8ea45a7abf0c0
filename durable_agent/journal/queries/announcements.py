"""The questions that `on_pause` has yet to be told about."""

from collections.abc import Sequence

from durable_agent.journal.queries import lookups
from durable_agent.journal.queries.schedule import among_agents
from durable_agent.journal.storage.db import Db
from durable_agent.records import Question


def unannounced(db: Db, agents: Sequence[str]) -> list[Question]:
    """Open questions that nobody has been told about, and that no live process is telling anybody about."""
    among, names = among_agents(agents)
    found = db.all(
        f"""SELECT q.id, q.announcer, (SELECT owner FROM runs WHERE run_id = q.run_id AND status = 'cancelled')
        FROM questions q WHERE q.decision IS NULL AND q.announced = 0 AND EXISTS (
            SELECT 1 FROM waiters w JOIN runs r ON r.run_id = w.run_id
            JOIN runs root ON root.run_id = coalesce(r.root_run_id, r.run_id)
            WHERE w.question_id = q.id AND root.agent IN {among} AND r.status <> 'running') ORDER BY q.id""",
        **names,
    )
    # While a cancelled run's owner lives, its effect in flight is about to answer the question.
    return [
        lookups.question(db, number, ...)[0]
        for number, announcer, owner in found
        if is_free(db, announcer) and is_free(db, owner)
    ]


def is_free(db: Db, holder: str | None) -> bool:
    return not (holder and db.backend.is_alive(db, holder))
