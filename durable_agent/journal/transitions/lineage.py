"""What keeps a run and its forks from doing the same thing twice. `forks.py` makes a fork.

A *lineage* is a run, the *original*, with its forks and theirs. All of them name their effects as the original does, so
a duplicate is found as it is within one run. But a model that is asked again may well word its call differently. So
each root of a lineage has a list of *unshared* calls: the side effects of the others that its own history does not
show. A call of a tool that is on the list asks a person.

The commit that records an intent also adds the call to the other lists, which it locks. Of two runs that race, the
second therefore always sees the first.
"""

from collections.abc import Container, Sequence

from durable_agent import forms, repeats
from durable_agent.entries import CallEntry
from durable_agent.journal.schema import labels
from durable_agent.journal.schema.rows import (
    CALLS,
    FIRST_REUSED,
    LIKENESS_APPROVED,
    LINEAGE,
    UNRELATED_APPROVED,
    UNSHARED,
    UNSHARED_IN_FORCE,
    QuestionRow,
    Run,
    UnsharedCall,
)
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions import effects, entries
from durable_agent.journal.transitions.precedents import NOT_HAPPENED, Precedent
from durable_agent.records import CallRef
from durable_agent.transcript import arguments_of


def announce(tx: Transaction, run: Run, call: CallEntry) -> None:
    """Tell the other runs of the lineage that this call is about to be attempted."""

    def tell(other: Run) -> None:
        if not tx.get(UNSHARED, (other.run_id, *call.ref)):
            tx.put(UnsharedCall(other.run_id, *call.ref, call.tool))

    tx.each((other for other in tx.find(LINEAGE, run.lineage) if other.run_id != run.root and not other.removed), tell)


def unshared(
    tx: Transaction, run: Run, call: CallEntry, tools: Container[str], asked: Sequence[QuestionRow]
) -> list[Precedent]:
    """The unshared calls that this one may be repeating, the most alike first. `tools` are those of today's code."""
    # An approval with other arguments settles nothing about repeats.
    seen = {
        ref for one in asked if one.decision == "approve" and "before" not in one.covered for ref in one.earlier_calls
    }
    now = arguments_of(call.args)

    def may_be_renamed(tool: str) -> bool:
        """A workflow lists no tools, so it is known to have only those that it has called."""
        return labels.tool_mark(tool) not in (run.tools or "") if call.step else tool not in tools

    def judge(row: UnsharedCall) -> tuple[tuple[int, int], Precedent] | None:
        earlier = tx.get(CALLS, row.ref)  # Erasing a fork removes only the calls whose intents were withdrawn.
        if not (earlier and _may_have_acted(tx, earlier) and (earlier.tool == call.tool or _looks_like(earlier, call))):
            return None
        then = arguments_of(earlier.args)
        waiver = LIKENESS_APPROVED if repeats.is_reworded(then, now) else UNRELATED_APPROVED
        equal = sum(name in then and forms.loose(then[name]) == forms.loose(value) for name, value in now.items())
        return ((waiver, equal), Precedent(row.ref, "forked", waiver)) if row.waived < waiver else None

    rows = tx.find(UNSHARED_IN_FORCE, run.root)
    rows = [row for row in rows if (row.tool == call.tool or may_be_renamed(row.tool)) and row.ref not in seen]
    judged = sorted(filter(None, tx.each(rows, judge)), key=lambda found: found[0], reverse=True)
    return [precedent for _, precedent in judged]


def note_reuse(tx: Transaction, call: CallEntry, original: CallRef) -> None:
    """The run has now seen the `original`. The first such call of a tool stands for all, so one approval lifts them."""
    run = entries.run_of(tx, call.run_id)
    if run.lineage and (row := tx.get(UNSHARED, (run.root, *original))) and not row.reused:
        if tx.find(FIRST_REUSED, (run.root, row.tool)):
            tx.update(row, waived=LIKENESS_APPROVED)
        else:
            tx.update(row, reused=1)


def waive(tx: Transaction, call: CallEntry, earlier: CallRef, waiver: int) -> None:
    """A person has approved the call in view of the `earlier` one. The other runs of the lineage still ask about it."""
    if row := tx.get(UNSHARED, (entries.run_of(tx, call.run_id).root, *earlier)):
        tx.update(row, waived=max(row.waived, waiver))


def _may_have_acted(tx: Transaction, call: CallEntry) -> bool:
    if call.undo == "undone":
        return False
    if call.confirmed_ms is not None:
        return True
    if call.category:
        return call.category not in NOT_HAPPENED
    return call.effect is not None and effects.load(tx, call.effect).holder == call.ref


def _looks_like(earlier: CallEntry, call: CallEntry) -> bool:
    """Whether a call of a tool that this run does not have may be the same one from before a rename."""
    then, now = arguments_of(earlier.args), arguments_of(call.args)
    if earlier.erased or (call.step and call.step == earlier.step) or then.keys() == now.keys():
        return True
    return set(map(forms.loose, then.values())) == set(map(forms.loose, now.values()))
