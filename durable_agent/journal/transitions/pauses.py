"""Pausing a run whose calls cannot go on, unless news for one of them has come meanwhile."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from durable_agent import clock
from durable_agent.entries import CallEntry
from durable_agent.errors import RunPausedError
from durable_agent.journal.queries import lookups
from durable_agent.journal.schema.rows import CHILDREN, QUESTIONS, WAITERS_OF_RUN, WAITS, QuestionRow, Run
from durable_agent.journal.storage.batch import afterwards
from durable_agent.journal.storage.db import Db
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions import effects, entries, family, questions, runs, waits
from durable_agent.journal.transitions.entries import Tenure
from durable_agent.records import CallRef, Question, Wait

_NEWS = ""
"""In place of the time at which a call can go on. It sorts before any."""


class Stuck(NamedTuple):
    """A call that cannot go on: on its own question or wait, or on those of a run inside its tool."""

    seq: int
    parked: bool = False
    nested: RunPausedError | None = None
    delegated: bool = False
    """The run inside is a sub-agent's."""
    executing: str | None = None
    """The key of the effect, if an attempt at it was still in flight when its question was asked."""


class Stop(NamedTuple):
    pending: list[Question]
    waits: list[Wait]


def pause(tx: Transaction, tenure: Tenure, stuck: Sequence[Stuck]) -> Stop | list[int]:
    """Returns what the run waits for. If some calls have news, it returns their positions and does not pause."""
    run, dues = entries.fence(tx, tenure), _dues(tx, tenure.run_id, stuck)
    if news := [seq for seq, due in dues.items() if due == _NEWS]:
        return news
    calls = [entries.call_at(tx, CallRef(run.run_id, how.seq)) for how in stuck]
    children = [entries.run_of(tx, str(call.child)) for call, how in zip(calls, stuck, strict=True) if how.delegated]
    awaited = _awaited(tx, run, children)
    ids = sorted({question.id for question in awaited})
    # New code may be able to settle a doubt, and no news comes from a run that a tool has started in another journal.
    is_in_doubt = any(question.reason == "unknown-outcome" for question in awaited)
    if is_in_doubt or any(how.nested and not how.delegated for how in stuck):
        asleep = family.AWAKE
    else:
        asleep = family.DOZING if awaited or any(call.step for call in calls) else family.FAST_ASLEEP
    tx.update(run, asleep=min([asleep, *(child.asleep for child in children)]))
    runs.let_go(tx, run, "paused", None, questions=ids)
    if due_at := min(filter(None, dues.values()), default=None):
        family.make_due(tx, run, due_at)

    def stop(db: Db) -> Stop:
        if lookups.run_row(db, run.run_id).status == "cancelled":  # By a later transition of the same commit.
            raise entries.cancelled(run.run_id)
        return Stop(lookups.questions(db, ids), lookups.open_waits(db, run.run_id, ...))

    return afterwards(stop)


def with_news(tx: Transaction, tenure: Tenure, stuck: Sequence[Stuck]) -> list[int]:
    """The positions of the calls that can go on, for a run that is still busy with others."""
    return [seq for seq, due in _dues(tx, entries.fence(tx, tenure).run_id, stuck).items() if due == _NEWS]


def _awaited(tx: Transaction, run: Run, children: Iterable[Run]) -> list[QuestionRow]:
    """The open questions of the run, and those of these children and of the paused runs below them."""

    def below(child: Run) -> list[QuestionRow]:
        paused = (member for member in tx.find(CHILDREN, child.run_id) if member.status == "paused")
        return _awaited(tx, child, paused)

    asking = (child for child in children if child.asleep != family.FAST_ASLEEP)
    return [*chain.from_iterable(tx.each(asking, below)), *questions.awaited_by(tx, run.run_id)]


def _dues(tx: Transaction, run_id: str, stuck: Sequence[Stuck]) -> dict[int, str | None]:
    still_open = {question.id for question in questions.awaited_by(tx, run_id)}
    asking = {waiter.seq for waiter in tx.find(WAITERS_OF_RUN, run_id) if waiter.question_id in still_open}
    return dict(
        tx.each(stuck, lambda how: (how.seq, _due(tx, entries.call_at(tx, CallRef(run_id, how.seq)), how, asking)))
    )


def _due(tx: Transaction, call: CallEntry, how: Stuck, asking: set[int]) -> str | None:
    """When the call can go on without anybody's answer, if that is known. `asking` calls wait on an open question."""
    # A message may have ended the call, and ends a read that waits for a run inside its tool.
    if call.category or (how.nested and not (how.delegated or call.effect) and entries.run_of(tx, call.run_id).unread):
        return _NEWS
    if how.delegated:
        child = entries.run_of(tx, str(call.child))
        return _NEWS if child.has_news(tx.stamp) else child.due_at
    if how.parked:
        wait = tx.get(WAITS, call.ref)
        return _NEWS if not wait or waits.outcome(tx, call) else wait.until
    if how.nested:
        return _wait_on_nested(tx, call.ref, how.nested)
    if call.seq not in asking:
        return _NEWS
    # If it ended before there was a paused run to wake, `recover` or another attempt may now settle it.
    return tx.stamp if how.executing and not effects.load(tx, how.executing).in_flight else None


def _wait_on_nested(tx: Transaction, ref: CallRef, nested: RunPausedError) -> str | None:
    """The run that the tool started may be in another journal."""
    found = tx.each(nested.pending, lambda question: tx.get(QUESTIONS, (question.run_id, question.id)))
    here = list(filter(None, found))
    for question in here:
        questions.wait_on(tx, ref, question.id)
    if here and all(question.decision for question in here):
        return tx.stamp
    return min((clock.stamp(wait.until) for wait in getattr(nested, "waits", ()) if wait.until), default=None)
