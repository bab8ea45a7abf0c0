"""Pausing a run whose calls cannot go on, unless there is *news* for one of them.

News is anything that lets a call go on, such as an answer, a delivered result or a message. It is checked in the commit
that pauses the run, so none can be missed.
"""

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
"""A stand-in for the time at which a call can go on, which means at once. It sorts before any real time."""


class Stuck(NamedTuple):
    """A call that cannot go on, because of its own question or wait, or one in a run that its tool has started."""

    seq: int
    parked: bool = False
    """True if the call's tool has finished and the call waits for a result, a time or an answer."""
    nested: RunPausedError | None = None
    """The pause of the run that the call's tool has started."""
    delegated: bool = False
    """True if that inner run is a sub-agent's."""
    executing: str | None = None
    """The key of the effect, if an attempt at it was still in flight when its question was asked."""


class Stop(NamedTuple):
    """What a paused run waits for."""

    pending: list[Question]
    waits: list[Wait]


def pause(tx: Transaction, tenure: Tenure, stuck: Sequence[Stuck]) -> Stop | list[int]:
    """Pause the run and return what it waits for. If some calls have news, return their positions instead."""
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
        # A later transition of the same commit may have cancelled the run.
        if lookups.run_row(db, run.run_id).status == "cancelled":
            raise entries.cancelled(run.run_id)
        return Stop(lookups.questions(db, ids), lookups.open_waits(db, run.run_id, ...))

    return afterwards(stop)


def with_news(tx: Transaction, tenure: Tenure, stuck: Sequence[Stuck]) -> list[int]:
    """Return the positions of the stuck calls that can go on, for a run that is still busy with other calls."""
    return [seq for seq, due in _dues(tx, entries.fence(tx, tenure).run_id, stuck).items() if due == _NEWS]


def _awaited(tx: Transaction, run: Run, children: Iterable[Run]) -> list[QuestionRow]:
    """Return the open questions of the run, of these children, and of the paused runs below them."""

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
    """Return when the call can go on without anybody's answer, or None if that is not known.

    `asking` has the positions of the calls that wait on an open question.
    """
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
    # The attempt may have ended before there was a paused run to wake. `recover` or a resend may then settle it.
    return tx.stamp if how.executing and not effects.load(tx, how.executing).in_flight else None


def _wait_on_nested(tx: Transaction, ref: CallRef, nested: RunPausedError) -> str | None:
    """Make the call wait on the questions of the run that its tool started, and return when it can go on.

    That run may be in another journal, in which case its questions are not found here.
    """
    found = tx.each(nested.pending, lambda question: tx.get(QUESTIONS, (question.run_id, question.id)))
    here = list(filter(None, found))
    for question in here:
        questions.wait_on(tx, ref, question.id)
    if here and all(question.decision for question in here):
        return tx.stamp
    return min((clock.stamp(wait.until) for wait in getattr(nested, "waits", ()) if wait.until), default=None)
