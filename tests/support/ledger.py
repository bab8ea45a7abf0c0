"""The reference for the state machine: a provider that knows what really happened, and what was allowed to."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

KEYS_LAST = timedelta(hours=24)


class Wanted(NamedTuple):
    """What the manual calls the same effect, worked out with none of the engine's code."""

    tenant: str | None
    tool: str
    within: str | None
    order: str
    amount: int | None


def wanted_by(options, tool, where, order, amount):
    """`where` is anything with a run's `run_id`, `thread_id` and `tenant`."""
    asks = options.get("idempotency") != "call"
    window = options.get("idempotency_window", "thread" if asks and where.thread_id else "run")
    within = {"run": where.run_id, "thread": where.thread_id, "cross-run": None}[window]
    return Wanted(where.tenant, tool, within, order, None if options.get("idempotency_key") else amount)


class Effect(NamedTuple):
    receipt: str
    wanted: Wanted
    amount: int
    key: str


@dataclass
class Ledger:
    """All that outlives a process besides the journal. A process that is about to die hands it on as a pickle."""

    now: datetime = datetime(2030, 1, 1, tzinfo=UTC)
    effects: list[Effect] = field(default_factory=list)
    remembered: dict[str, datetime] = field(default_factory=dict)
    requests: int = 0
    approved: set[Wanted] = field(default_factory=set)
    repeats: Counter[Wanted] = field(default_factory=Counter)
    abandoned: set[str] = field(default_factory=set)
    cancelled: set[str] = field(default_factory=set)
    faults: list[str] = field(default_factory=list)

    def expect(self, holds, fault):
        """The engine would take an AssertionError in a tool for the tool's own failure."""
        if not holds:
            self.faults.append(fault)

    def post(self, wanted, amount, key, *, honours_key):
        if honours_key and key in self.remembered and self.now < self.remembered[key] + KEYS_LAST:
            return self.find(key)
        if honours_key:
            self.remembered[key] = self.now
        self.effects.append(Effect(f"receipt-{len(self.effects)}", wanted, amount, key))
        return self.effects[-1].receipt

    def find(self, key):
        return next((effect.receipt for effect in self.effects if effect.key == key), None)
