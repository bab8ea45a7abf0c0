"""A run and the runs of its sub-agents, which are started, limited, cancelled and removed through it."""

import json
from decimal import Decimal
from typing import Any, NamedTuple

from durable_agent import clock, transcript
from durable_agent.journal.storage.db import Db
from durable_agent.journal.transitions import rows
from durable_agent.records import Usage

TREE = """WITH RECURSIVE tree (run_id) AS (
    SELECT CAST(:run_id AS text) UNION ALL SELECT r.run_id FROM runs r JOIN tree ON r.parent_run_id = tree.run_id
) SELECT run_id FROM tree"""
"""The run `:run_id` and every run below it."""


class Spent(NamedTuple):
    steps: int = 0
    calls: int = 0
    usage: Usage = Usage(cost=Decimal(0))


class Stranger(NamedTuple):
    """A run of another thread, which may be another customer's."""

    thread_id: str | None
    metadata: dict[str, Any]
    had_deps: bool


def below(db: Db, run_id: str) -> list[str]:
    return [member for (member,) in db.all(TREE, run_id=run_id) if member != run_id]


def root(db: Db, run_id: str) -> str:
    (found,) = db.one("SELECT coalesce(root_run_id, run_id) FROM runs WHERE run_id = :run_id", run_id=run_id)
    return str(found)


def stranger(db: Db, run_id: str, other: str) -> Stranger | None:
    """The `other` run, if it is in another thread than this one."""
    if rows.share_a_thread(db, run_id, other):
        return None
    sql = "SELECT thread_id, metadata, had_deps FROM runs WHERE run_id = :run_id"
    thread_id, metadata, had_deps = db.one(sql, run_id=root(db, other))
    return Stranger(thread_id, json.loads(metadata), bool(had_deps))


def spent_below(db: Db, run_id: str) -> Spent:
    found = db.all(
        f"""SELECT kind, input_tokens, output_tokens, cached_tokens, cost FROM entries
        WHERE run_id IN ({TREE}) AND run_id <> :run_id AND (kind = 'model' OR category IS NOT NULL OR attempts > 0)""",
        run_id=run_id,
    )
    replies = [transcript.usage(*used) for kind, *used in found if kind == "model"]
    return Spent(len(replies), len(found) - len(replies), sum(replies, Spent().usage))


def wake(db: Db, run_id: str | None) -> None:
    """There is news for a run. Workers continue only roots, so every paused run above it becomes due too."""
    while run_id:
        sql = "UPDATE runs SET due_at = :now, due_at_once = 1 WHERE run_id = :run_id AND status = 'paused'"
        db.run(sql, run_id=run_id, now=clock.stamp())
        (run_id,) = db.one("SELECT parent_run_id FROM runs WHERE run_id = :run_id", run_id=run_id)
