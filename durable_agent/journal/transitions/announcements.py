"""Which process tells `on_pause` about a question, and whether one has."""

from collections.abc import Sequence

from durable_agent.journal.queries import lookups
from durable_agent.journal.storage.db import Db
from durable_agent.journal.transitions.schedule import among_agents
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
        if _is_free(db, announcer) and _is_free(db, owner)
    ]


def take_announcement(db: Db, asked: Sequence[Question]) -> list[Question]:
    """Those of the questions that this process is now to announce."""
    taken = []
    for question in asked:
        sql = "SELECT announcer FROM questions WHERE id = :id AND decision IS NULL AND announced = 0"
        if (row := db.one(sql, id=question.id)) and _is_free(db, row[0]):
            db.run("UPDATE questions SET announcer = :me WHERE id = :id", id=question.id, me=db.backend.owner)
            taken.append(question)
    return taken


def end_announcement(db: Db, asked: Sequence[Question], succeeded: bool) -> None:
    for question in asked:
        sql = "UPDATE questions SET announcer = NULL, announced = :done WHERE id = :id"
        db.run(sql, id=question.id, done=int(succeeded))


def _is_free(db: Db, holder: str | None) -> bool:
    return not (holder and db.backend.is_alive(db, holder))
