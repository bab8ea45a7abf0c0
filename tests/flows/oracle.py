"""What really happened, and what was allowed to. This imports nothing from the engine."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple


class Fault(AssertionError):
    """Its message starts with the kind of fault."""


class Item(NamedTuple):
    """One thing that a workflow is meant to do. Its `order` stays the same whatever its step is called."""

    order: str
    kind: str
    name: str
    is_wrapped: bool = False
    """Its step is inside a child workflow."""

    @property
    def copies(self):
        return 2 if self.kind == "twice" else 1


class Posting(NamedTuple):
    order: str
    receipt: str
    key: str


@dataclass
class Books:
    """All that outlives a process besides the journal and the app's table."""

    now: datetime = datetime(2030, 1, 1, tzinfo=UTC)
    faults: list[str] = field(default_factory=list)
    effects: list[Posting] = field(default_factory=list)
    reversals: list[Posting] = field(default_factory=list)
    """Each has the receipt of the effect that it takes back."""
    refused: set[str] = field(default_factory=set)
    """The orders that the provider has refused."""
    outputs: dict[str, object] = field(default_factory=dict)


class Oracle:
    def __init__(self):
        self.items = {}
        self.allowed_again = Counter()
        """By order, the repeats that a person has approved while the earlier step could still come back."""
        self.told_of = set()
        """The orders whose steps a person has been told that the workflow no longer reaches."""
        self.kept = set()
        """The keys of the effects that a person has left standing, because the code had lost their undo."""

    def check_always(self, effects, reversals):
        for order, count in Counter(each.order for each in effects).items():
            if count > self.items[order].copies + self.allowed_again[order]:
                raise Fault(f"doubled: {self.items[order]} has happened {count} times")
        receipts = {each.receipt for each in effects}
        for receipt, count in Counter(each.receipt for each in reversals).items():
            if count > 1:
                raise Fault(f"undone twice: {receipt}")
            if receipt not in receipts:
                raise Fault(f"unwanted: {receipt} was undone, but never happened")

    def check_done(self, items, output, effects, reversals, refused):
        """`items` are those of the code that completed the run, and the postings are that run's."""
        if reversals:
            raise Fault(f"unwanted: {reversals[0]} was undone in a run that succeeded")
        for item in items:
            receipts = {each.receipt for each in effects if each.order == item.order}
            if len(receipts) < item.copies and item.order not in refused:
                raise Fault(f"lost: {item} has happened {len(receipts)} times")
            if not set(output[item.order]) <= receipts:
                raise Fault(f"lost: {item} was given {output[item.order]}, and the provider has {receipts}")
        for order in {each.order for each in effects} - {item.order for item in items} - self.told_of:
            raise Fault(f"forgotten: {self.items[order]} has happened, and its run completed without it, unasked")

    def check_undone(self, effects, reversals):
        undone = {each.receipt for each in reversals}
        for each in effects:
            if each.receipt not in undone and self.items[each.order].kind != "email" and each.key not in self.kept:
                raise Fault(f"lost: the undo of {self.items[each.order]}")
