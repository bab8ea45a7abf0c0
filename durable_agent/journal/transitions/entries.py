"""The building blocks of most transitions: checking a run's owner, adding an entry, and ending a call."""

from typing import Any, NamedTuple, TypeVar

from durable_agent import credentials
from durable_agent.entries import CallEntry, NoteEntry, NoteKind, Outcome, Parking, PromptEntry
from durable_agent.errors import JournalError, RunCancelledError
from durable_agent.journal.queries.lookups import Tenant, no_such_run
from durable_agent.journal.schema.rows import CALLS, RUNS, WAITS, Message, Run, WaitRow
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.records import CallRef
from durable_agent.text import to_json
from durable_agent.transcript import edited, shown

E = TypeVar("E", PromptEntry, NoteEntry, Message)
UNDO_SUMMARY = "Undone: "


class Tenure(NamedTuple):
    """A process's right to write to a run. It never expires, but ends when the next owner raises the run's epoch."""

    run_id: str
    epoch: int
    is_undoing: bool = False
    """True if the run was taken in order to undo it, which is all that a run cancelled with `undo=True` may still do.
    """
    since: int = 0
    """The run's last position at the moment when it was taken."""


def run_of(tx: Transaction, run_id: str, tenant: Tenant = ...) -> Run:
    """Lock and return a run. Raise `RunNotFoundError` if it is missing or belongs to another tenant."""
    run = tx.get(RUNS, run_id)
    if not run or tenant not in (..., run.tenant):
        raise no_such_run(run_id)
    return run


def call_at(tx: Transaction, ref: CallRef) -> CallEntry:
    call = tx.get(CALLS, ref)
    assert call, ref
    return call


def fence(tx: Transaction, tenure: Tenure) -> Run:
    """Return the run, or raise if it has been cancelled or this process has stopped being its owner."""
    run = run_of(tx, tenure.run_id)
    if run.status == "cancelled" or (run.undoing and not tenure.is_undoing):
        raise cancelled(run.run_id, run.error)
    if run.epoch != tenure.epoch:
        raise JournalError(f"Another process has taken over run {run.run_id!r}. Call again to get its result.")
    if run.owner != tx.owner:
        raise JournalError(
            f"The connection to {tx.location} was lost, and with it the hold on run {run.run_id!r}. "
            "Call again to continue it; nothing is repeated."
        )
    return run


def cancelled(run_id: str, error: str | None = None) -> RunCancelledError:
    """Return the error for a cancelled run.

    The run's stored `error` is quoted only if it is the summary of an undoing, since it may also be an older failure.
    """
    undone = f" {error}" if error and error.startswith(UNDO_SUMMARY) else ""
    return RunCancelledError(f"Run {run_id!r} was cancelled for good.{undone} Use a new run id to start afresh.")


def next_seq(tx: Transaction, run_id: str) -> int:
    """Allocate and return the next position in a run."""
    run = run_of(tx, run_id)
    return tx.update(run, last_seq=run.last_seq + 1, updated_at=tx.stamp).last_seq


def append(tx: Transaction, run_id: str, entry: E) -> E:
    return tx.put(entry, run_id=run_id, seq=next_seq(tx, run_id), started_at=tx.stamp)


def note(tx: Transaction, run_id: str, kind: NoteKind, **data: Any) -> None:
    # The late news of an attempt must not put content back into an erased run.
    if run_of(tx, run_id).removed != "erased":
        append(tx, run_id, NoteEntry(kind, to_json(data)))


def count_progress(tx: Transaction, run: Run) -> None:
    """Reset the root run's counts of crashes and failures.

    A new reply or outcome shows that the run is not what kills its process, so it gets all its retries back.
    """
    root = run_of(tx, run.root_run_id) if run.root_run_id else run
    if root.crashes or root.failures:
        tx.update(root, crashes=0, failures=0)


def end_call(tx: Transaction, ref: CallRef, outcome: Outcome, duration_ms: int | None = None) -> CallEntry | None:
    """Give a call its outcome, and return the call. Return None if it had ended already, or if it now waits.

    This needs no tenure, since whoever learns the truth records it.
    """
    call = tx.get(CALLS, ref)
    if not call or call.category:
        return None
    if outcome.parking:
        _park(tx, call, outcome.parking)
        return None
    if call.proposed:
        outcome = outcome.with_word(edited(call))
    if call.content:
        outcome = outcome.with_word(call.content)
    run = run_of(tx, ref.run_id)
    count_progress(tx, run)
    if outcome.category == "unknown":
        for run_id in (run.run_id, run.root):
            tx.update(run_of(tx, run_id), has_unknown=1)
    # A reply keeps one position free after its calls. If it has a single call and nothing else has happened since, that
    # call's end takes the free position.
    is_free = (run.reply_seq, run.last_seq) == (ref.seq - 1, ref.seq + 1)
    original_run_id, original_seq = outcome.duplicate_of or (None, None)
    return tx.update(
        call,
        category=outcome.category,
        content=outcome.content,
        format=outcome.format,
        result_at=outcome.result_at,
        data=outcome.data,
        original_run_id=original_run_id,
        original_seq=original_seq,
        duration_ms=duration_ms,
        end_seq=run.last_seq if is_free else next_seq(tx, ref.run_id),
        waiting=0,
        unseen=None,
        unreadable=None,
    )


def _park(tx: Transaction, call: CallEntry, parking: Parking) -> None:
    tx.update(call, waiting=1)
    if not tx.get(WAITS, call.ref):
        text, format = parking.result or (None, "asked" if parking.question else None)
        root = run_of(tx, call.run_id).root
        tx.put(WaitRow(call.run_id, call.seq, root, parking.name, parking.until, tx.stamp, text, format))


def leave_word(tx: Transaction, ref: CallRef, word: str) -> None:
    """Keep an operator's message with an open call, for the model to read with its outcome."""
    if (call := tx.get(CALLS, ref)) and not call.category:
        tx.update(call, content=f"{call.content} {word}" if call.content else word)


def redacted(message: str, call: CallEntry) -> str:
    """Return an error message without credentials or this call's secrets, so that it can be stored and shown."""
    return credentials.redact(message, *shown(call.args, call.secrets)[1])
