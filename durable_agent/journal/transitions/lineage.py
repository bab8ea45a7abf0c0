"""Keeping a run and its forks from doing the same thing twice. `forks.py` makes a fork.

A *lineage* is a run, called the *original*, together with its forks and their forks. They all compute the keys of their
effects as the original does, so a duplicate is found just as it is within one run. But a model that is asked again may
well word its call differently. So each root run of a lineage has a list of *unshared* calls: the side effects of the
other runs that its own history does not show. A call of a tool that is on this list asks a person first.

A fork and the other runs of the original's thread do not see each other either. So the effects of those runs go on the
fork's list. In turn, those runs all check the lists of the thread's originals, so one approval there serves the whole
thread. Each of them is marked as a lineage of its own, which lets the runs of a thread that was never forked skip these
lookups.

The commit that records an intent also locks the other runs' lists and adds the call to them. So if two runs race, the
second always sees the first.
"""

from collections.abc import Container, Iterator, Sequence
from itertools import compress

from durable_agent import forms, repeats
from durable_agent.entries import CallEntry
from durable_agent.journal.schema import labels
from durable_agent.journal.schema.rows import (
    CALLS,
    DENIALS,
    FIRST_REUSED,
    LIKENESS_APPROVED,
    LINEAGE,
    THREAD_ORIGINALS,
    UNRELATED_APPROVED,
    UNSHARED,
    UNSHARED_IN_FORCE,
    QuestionRow,
    Run,
    UnsharedCall,
)
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions import effects, entries, family
from durable_agent.journal.transitions.precedents import NOT_HAPPENED, Precedent
from durable_agent.records import CallRef
from durable_agent.transcript import arguments_of


def announce(tx: Transaction, run: Run, call: CallEntry) -> None:
    """Add a call that is about to be attempted to the lists of the runs whose history will not show it."""

    def tell(other: Run) -> None:
        if not tx.get(UNSHARED, (other.run_id, *call.ref)):
            tx.put(UnsharedCall(other.run_id, *call.ref, call.tool))

    found = tx.each({run.lineage, *originals(tx, run)}, lambda original: tx.find(LINEAGE, original))
    others = (other for some in found for other in some if other.forked_from or other.run_id == run.lineage)
    tx.each((other for other in others if other.run_id != run.root and not other.removed), tell)


def originals(tx: Transaction, run: Run) -> list[str]:
    """Lock the thread in which this run's effects count, and return the ids of its runs that have been forked."""
    key = family.home(tx, run).thread_key
    return [original.run_id for original in tx.find(THREAD_ORIGINALS, key)] if key else []


def _keepers(tx: Transaction, run: Run) -> list[str]:
    """Return the ids of the runs whose lists of unshared calls apply to this run."""
    return originals(tx, run) if run.thread_key else [run.root]


def _row_for(tx: Transaction, call: CallEntry, earlier: CallRef) -> UnsharedCall | None:
    run = entries.run_of(tx, call.run_id)
    rows = tx.each(_keepers(tx, run) if run.lineage else (), lambda keeper: tx.get(UNSHARED, (keeper, *earlier)))
    return next(filter(None, rows), None)


def unshared(
    tx: Transaction, run: Run, call: CallEntry, tools: Container[str], asked: Sequence[QuestionRow]
) -> list[Precedent]:
    """Return the unshared calls that this call may be repeating, the most similar first.

    `tools` names the tools that the current code has, and `asked` is the questions about this call so far.
    """
    # An approval with other arguments settles nothing about repeats.
    seen = {
        ref for one in asked if one.decision == "approve" and "before" not in one.covered for ref in one.earlier_calls
    }
    now = arguments_of(call.args)

    def may_be_renamed(tool: str) -> bool:
        """Return whether this run lacks the tool. A workflow lists none, so only those that it has called are known."""
        return labels.tool_mark(tool) not in (run.tools or "") if call.step else tool not in tools

    def judge(row: UnsharedCall) -> tuple[tuple[int, int], Precedent] | None:
        earlier = tx.get(CALLS, row.ref)  # Erasing a fork removes only the calls whose intents were withdrawn.
        if not (earlier and _may_have_acted(tx, earlier) and (earlier.tool == call.tool or _looks_like(earlier, call))):
            return None
        then = arguments_of(earlier.args)
        waiver = LIKENESS_APPROVED if repeats.is_reworded(then, now) else UNRELATED_APPROVED
        equal = sum(name in then and forms.loose(then[name]) == forms.loose(value) for name, value in now.items())
        return ((waiver, equal), Precedent(row.ref, "forked", waiver)) if row.waived < waiver else None

    lists = tx.each(_keepers(tx, run), lambda keeper: tx.find(UNSHARED_IN_FORCE, keeper))
    rows = [row for some in lists for row in some]
    rows = [row for row in rows if (row.tool == call.tool or may_be_renamed(row.tool)) and row.ref not in seen]
    judged = sorted(filter(None, tx.each(rows, judge)), key=lambda found: found[0], reverse=True)
    return [precedent for _, precedent in judged]


def note_reuse(tx: Transaction, call: CallEntry, original: CallRef) -> None:
    """Record that the run has got the effect of the unshared call `original` as a duplicate.

    Only the first such call of each tool goes on causing questions, so that one approval clears them all.
    """
    if (row := _row_for(tx, call, original)) and not row.reused:
        if tx.find(FIRST_REUSED, (row.run_id, row.tool)):
            tx.update(row, waived=LIKENESS_APPROVED)
        else:
            tx.update(row, reused=1)


def waive(tx: Transaction, call: CallEntry, earlier: CallRef, waiver: int) -> None:
    """Record that a person approved the call knowing of the `earlier` one. The lineage's other runs still ask."""
    if row := _row_for(tx, call, earlier):
        tx.update(row, waived=max(row.waived, waiver))


def denials(tx: Transaction, call: CallEntry) -> Iterator[QuestionRow]:
    """Yield the questions in which a person denied this call, or a rewording of it, in the runs it was forked from."""

    def is_alike(denial: QuestionRow) -> bool:
        denied = entries.call_at(tx, denial.about)
        return denied.tool == call.tool and repeats.is_reworded(arguments_of(denied.args), arguments_of(call.args))

    run = entries.run_of(tx, call.run_id)
    source = run.lineage and entries.run_of(tx, run.root).forked_from
    while source:
        run = entries.run_of(tx, source)
        found = tx.each(family.tree(tx, run), lambda member: tx.find(DENIALS, member.run_id))
        denied = [denial for some in found for denial in some]
        yield from compress(denied, tx.each(denied, is_alike))
        source = run.forked_from


def _may_have_acted(tx: Transaction, call: CallEntry) -> bool:
    if call.undo == "undone":
        return False
    if call.confirmed_ms is not None:
        return True
    if call.category:
        return call.category not in NOT_HAPPENED
    return call.effect is not None and effects.load(tx, call.effect).holder == call.ref


def _looks_like(earlier: CallEntry, call: CallEntry) -> bool:
    """Return whether an earlier call of a tool that this run lacks may be the same call from before a rename."""
    then, now = arguments_of(earlier.args), arguments_of(call.args)
    if earlier.erased or (call.step and call.step == earlier.step) or then.keys() == now.keys():
        return True
    return set(map(forms.loose, then.values())) == set(map(forms.loose, now.values()))
