"""Pausing a run whose calls cannot go on, unless news for one of them has come meanwhile."""

from collections.abc import Sequence
from typing import NamedTuple

from durable_agent import clock
from durable_agent.errors import RunPausedError
from durable_agent.journal.queries import lookups
from durable_agent.journal.storage.db import Db
from durable_agent.journal.transitions import effects, questions, rows, runs, schedule, waits
from durable_agent.journal.transitions.rows import Tenure
from durable_agent.records import CallRef, Question, Wait


class Stuck(NamedTuple):
    """A call that cannot go on: on its own question or wait, or on those of a run inside its tool."""

    seq: int
    parked: bool = False
    nested: RunPausedError | None = None
    delegated: bool = False
    """The run inside is a sub-agent's."""
    executing: str | None = None
    """The key of the work, if an attempt at it was still in flight when its question was asked."""


class Stop(NamedTuple):
    pending: list[Question]
    waits: list[Wait]


def pause(db: Db, tenure: Tenure, stuck: Sequence[Stuck]) -> Stop | None:
    """Returns what the run waits for, or None if there is news for one of the calls and the run goes on."""
    rows.fence(db, tenure)
    run_id, dues = tenure.run_id, [waits.next_due(db, tenure.run_id)]
    for call in stuck:
        ref = CallRef(run_id, call.seq)
        if call.nested and not call.delegated:
            dues.append(_wait_on_nested(db, ref, call.nested))
        elif _has_news(db, ref, call):
            return None
        elif call.executing and not effects.load(db, call.executing).in_flight:
            # It ended before there was a paused run to wake. Now `recover` or another attempt may settle it.
            dues.append(clock.stamp())
    stop = Stop(lookups.pending(db, run_id, ...), waits.open_waits(db, run_id, ...))
    runs.let_go(db, run_id, "paused", None, questions=[question.id for question in stop.pending])
    if due_at := min(filter(None, dues), default=None):
        schedule.make_due(db, run_id, due_at)
    return stop


def _has_news(db: Db, ref: CallRef, call: Stuck) -> bool:
    if call.parked:
        return waits.outcome(db, ref, rows.load_call(db, ref)) is not None
    if not call.delegated:
        return not _is_asked(db, ref)
    child = lookups.run(db, str(rows.load_call(db, ref).child), ...)
    for question in lookups.pending(db, child.run_id, ...):
        questions.wait_on(db, ref, question.id)
    return child.status != "paused" or child.is_due


def _wait_on_nested(db: Db, ref: CallRef, nested: RunPausedError) -> str | None:
    """Returns when the run is due. The one that its tool started may be in another journal."""
    sql = "SELECT 1 FROM questions WHERE id = :id AND run_id = :run_id"
    here = [question.id for question in nested.pending if db.one(sql, id=question.id, run_id=question.run_id)]
    for question_id in here:
        questions.wait_on(db, ref, question_id)
    if here and not _is_asked(db, ref):
        return clock.stamp()
    return min((clock.stamp(wait.until) for wait in getattr(nested, "waits", ()) if wait.until), default=None)


def _is_asked(db: Db, ref: CallRef) -> bool:
    sql = """SELECT 1 FROM waiters w JOIN questions q ON q.id = w.question_id
        WHERE w.run_id = :run_id AND w.seq = :seq AND q.decision IS NULL"""
    return bool(db.one(sql, **ref._asdict()))
