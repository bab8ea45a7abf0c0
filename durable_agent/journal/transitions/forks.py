"""Making a fork: a run that starts with a copy of another's history. `lineage.py` guards the effects of both."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

from durable_agent.entries import CallEntry, Entry, PromptEntry
from durable_agent.errors import InvalidInputError, RunConflictError
from durable_agent.journal.queries import lookups
from durable_agent.journal.queries.history import behind
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.schema.codec import Lookup
from durable_agent.journal.schema.rows import (
    CALLS,
    CALLS_OF_RUN,
    HISTORY_NOTES,
    LINEAGE,
    PROMPTS_OF_RUN,
    REPLIES_OF_RUN,
    RUNS,
    THREAD_ROOTS,
    UNSHARED_OF_RUN,
    Run,
    UnsharedCall,
)
from durable_agent.journal.storage.batch import afterwards
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions import entries, family, messages, runs, undos
from durable_agent.journal.transitions.lineage import originals
from durable_agent.records import CallRef, RunInfo

_MOST_NAMED = 10
_HISTORY: tuple[Lookup[Any], ...] = (PROMPTS_OF_RUN, REPLIES_OF_RUN, CALLS_OF_RUN, HISTORY_NOTES)
_Placed = tuple[int, CallEntry]
"""A call in a run's tree, with its position in the root. A sub-agent's call has that of the call that started it."""


def fork(tx: Transaction, run_id: str, seq: int, new_run_id: str, tenant: Tenant) -> RunInfo:
    """Create a queued run with the history of `run_id` up to `seq`, unless that very fork exists, and return it."""
    source = entries.run_of(tx, run_id, tenant)
    _check_is_kept(source)
    if not (taken := tx.get(RUNS, new_run_id)):
        _create(tx, source, seq, new_run_id)
    elif taken.removed or (taken.forked_from, taken.forked_at) != (run_id, seq):
        raise RunConflictError(f"Run id {new_run_id!r} already names other work, so nothing was forked. Use a new id.")
    return afterwards(lambda db: lookups.run(db, new_run_id, ...))


def _check_is_kept(source: Run) -> None:
    said = f"Run {source.run_id!r}"
    if source.removed:
        raise RunConflictError(f"{said} has been {source.removed}, so it has no history left to fork.")
    if source.parent_run_id:
        raise RunConflictError(
            f"{said} is a sub-agent's, which only the runs above it can continue, so nothing was forked. "
            f"Fork {source.root!r} from before the call that started it."
        )
    if source.kind == "tool":
        raise RunConflictError(f"{said} is a single call, with no history to fork. Make the call under a new run id.")


def _create(tx: Transaction, source: Run, seq: int, run_id: str) -> None:
    if source.undoing:
        raise RunConflictError(f"Run {source.run_id!r} is being undone. Fork it once that has finished.")
    lineage = source.lineage or source.run_id
    tx.find(LINEAGE, lineage)  # This locks the lineage, so that the fork cannot miss an intent.
    found = tx.each(_HISTORY, lambda lookup: tx.find(lookup, source.run_id))
    history: list[Entry] = sorted((entry for some in found for entry in some), key=attrgetter("seq"))
    calls = _calls_in_tree(tx, source)
    _check_point(source, history, calls, seq)
    unshown = {row.ref: row.tool for row in tx.find(UNSHARED_OF_RUN, source.run_id)}
    unshown |= _join_thread(tx, source) if source.thread_key else {}
    _mark(tx, source)

    shared = [_copy(entry) for entry in history if entry.seq <= seq]
    prompt = shared[0]
    assert isinstance(prompt, PromptEntry)
    spec = runs.RunSpec(run_id, prompt, source.agent, None, source.tenant, source.metadata, None)
    run, _ = runs.create(tx, spec._replace(is_workflow=source.kind == "workflow"), prompt, None)
    for entry in shared:
        tx.put(entry, run_id=run_id)
    shared_calls = [entry for entry in shared if entry.kind == "tool"]
    tx.update(
        run,
        forked_from=source.run_id,
        forked_at=seq,
        lineage=lineage,
        last_seq=max([seq, *(call.end_seq or 0 for call in shared_calls)]),
        reply_seq=max((entry.seq for entry in shared if entry.kind == "model"), default=0),
        has_unknown=int(any(call.category == "unknown" for call in shared_calls)),
        had_deps=source.had_deps,
        restored=source.restored,
    )

    relied_on = (
        call.duplicate_of or call.ref for at, call in calls if at <= seq and (call.effect or call.duplicate_of)
    )
    for call in filter(None, tx.each(relied_on, lambda ref: tx.get(CALLS, ref))):
        undos.note_reuse(tx, call, run_id)
    for ref, tool in (unshown | {call.ref: call.tool for call in _left_out(tx, source, calls, seq)}).items():
        tx.put(UnsharedCall(run_id, *ref, tool))
    messages.pass_on(tx, source, seq, run_id)


def _mark(tx: Transaction, root: Run) -> None:
    """Put the root's tree into a lineage, so that `lineage.py` checks its calls from here on."""
    tx.each(family.tree(tx, root), lambda member: tx.update(member, lineage=root.lineage or root.run_id))


def _join_thread(tx: Transaction, source: Run) -> dict[CallRef, str]:
    """Mark the other runs of the thread that can still act, and return the effects that the new fork won't see.

    The result maps each such call, made by the thread's other runs or by their forks, to its tool.
    """
    others = [run for run in tx.find(THREAD_ROOTS, source.thread_key) if run.run_id != source.run_id]
    unmarked = (run for run in others if not (run.is_over or run.lineage))
    tx.each(unmarked, lambda run: _mark(tx, entries.run_of(tx, run.run_id)))
    shown = tx.query(behind, source)
    trees = tx.each((run for run in others if run.run_id not in shown), lambda run: _calls_in_tree(tx, run))
    lists = tx.each(originals(tx, source), lambda original: tx.find(UNSHARED_OF_RUN, original))
    made = {call.ref: call.tool for tree in trees for _, call in tree if _has_tried(call)}
    return made | {row.ref: row.tool for some in lists for row in some}


def _has_tried(call: CallEntry) -> bool:
    return bool(call.effect and call.attempts and not call.is_engines)


def _copy(entry: Entry) -> Entry:
    """Return an entry without its cost, attempts and undo data. Only the original run counts or undoes those."""
    if entry.kind == "model":
        return entry._replace(input_tokens=0, output_tokens=0, cached_tokens=0, estimated_tokens=0, cost="0")
    if entry.kind == "tool":
        unattempted = entry._replace(attempts=0, generation=None, confirmed_ms=None, child=None, questioned=0)
        return unattempted._replace(received=None, undo_mark=None, undo_near=None, undo_facts=None, undo=None)
    return entry


def _calls_in_tree(tx: Transaction, root: Run) -> list[_Placed]:
    positions: dict[str | None, int] = {}
    placed = []
    for found in tx.each(family.tree(tx, root), lambda member: tx.find(CALLS_OF_RUN, member.run_id)):
        for call in found:
            placed.append((at := positions.get(call.run_id, call.seq), call))
            positions[call.child] = at
    return placed


def _left_out(tx: Transaction, source: Run, calls: Sequence[_Placed], seq: int) -> Iterator[CallEntry]:
    """Yield the source's calls with side effects that its history up to `seq` does not show."""

    def is_shown(at: int, call: CallEntry) -> bool:
        """Return whether the history shows the call. It never shows those of a sub-agent that did not complete."""
        line = (run := entries.run_of(tx, call.run_id), *family.above(tx, run))
        return at <= seq and all(member.status == "completed" for member in line[:-1])

    yield from (call for at, call in calls if _has_tried(call) and not is_shown(at, call))
    if source.forked_from and seq < (source.forked_at or 0):
        # The source has only copies of the calls in between.
        above = entries.run_of(tx, source.forked_from)
        yield from _left_out(tx, above, _calls_in_tree(tx, above), seq)


def _check_point(source: Run, history: Sequence[Entry], calls: Sequence[_Placed], seq: int) -> None:
    """Raise if the run cannot be forked at `seq`, and name the nearest positions at which it can."""
    said = [entry for entry in history if entry.kind in ("prompt", "model", "tool")]
    refusals = dict(_refusals(said, calls))
    if not (why := refusals.get(seq, "it has no prompt, reply or call there")):
        return
    nearest = sorted((at for at, refusal in refusals.items() if not refusal), key=lambda at: abs(at - seq))
    listed = ", ".join(map(str, sorted(nearest[:_MOST_NAMED])))
    which = "The nearest positions" if len(nearest) > _MOST_NAMED else "The positions"
    raise InvalidInputError(f"Run {source.run_id!r} cannot be forked at {seq}: {why}. {which} that work: {listed}.")


def _refusals(said: Sequence[Entry], calls: Sequence[_Placed]) -> Iterator[tuple[int, str | None]]:
    """Yield each position with the reason why a fork cannot go on from there, or with None if it can."""
    # Only the root's undos count. A child that has undone its own effects has said so in its outcome.
    undone = {call.undo_of for call in said if call.kind == "tool" and call.undoes and call.category != "not-run"}
    stale = {at for at, call in calls if (call.duplicate_of or call.ref) in undone}
    barrier = None
    for entry, following in zip(said, [*said[1:], None], strict=True):
        if entry.kind == "tool" and not barrier:
            if entry.seq in stale or entry.is_engines:
                barrier = f"its effects have been undone from call {entry.seq} on, so that history no longer holds"
            elif not entry.category:
                barrier = f"call {entry.seq} is still open, so nobody knows how it ends"
        has_calls_next = following and following.kind == "tool" and not following.step
        if barrier:
            yield entry.seq, barrier
        elif has_calls_next:
            yield entry.seq, "a reply and all its calls are shared together or not at all"
        else:
            yield entry.seq, "that is an answer, which leaves a fork nothing to do" if entry.kind == "model" else None
