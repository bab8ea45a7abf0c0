"""Which process tells `on_pause` about a question, and whether one has."""

from collections.abc import Sequence

from durable_agent.journal.queries.announcements import is_free
from durable_agent.journal.storage.db import Db
from durable_agent.records import Question


def take_announcement(db: Db, asked: Sequence[Question]) -> list[Question]:
    """Those of the questions that this process is now to announce."""
    taken = []
    for question in asked:
        sql = "SELECT announcer FROM questions WHERE id = :id AND decision IS NULL AND announced = 0"
        if (row := db.one(sql, id=question.id)) and is_free(db, row[0]):
            db.run("UPDATE questions SET announcer = :me WHERE id = :id", id=question.id, me=db.backend.owner)
            taken.append(question)
    return taken


def end_announcement(db: Db, asked: Sequence[Question], succeeded: bool) -> None:
    for question in asked:
        sql = "UPDATE questions SET announcer = NULL, announced = :done WHERE id = :id"
        db.run(sql, id=question.id, done=int(succeeded))
