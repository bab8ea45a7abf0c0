"""The model and the tool that every system is given, and what a system must offer in return."""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

ANSWER = "done"
PATIENCE = 600
"""Seconds that a peer may wait for its database, so that contention slows it and never fails it."""
CONCURRENCY = 100
_SYNCHRONOUS_FULL = 2


class NotDoneError(Exception):
    """A system did not do the work, so its figure would mean nothing."""


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise NotDoneError(f"{what}: expected {wanted!r:.200}, found {found!r:.200}")


def is_postgres(location: str) -> bool:
    return location.startswith("postgresql://")


def expect_sqlite_syncs(pragma: Callable[[str], object], journal_mode: str = "wal") -> None:
    expect("PRAGMA synchronous", pragma("synchronous"), _SYNCHRONOUS_FULL)
    expect("PRAGMA journal_mode", pragma("journal_mode"), journal_mode)


def expect_postgres_syncs(first_value: Callable[[str], object]) -> None:
    for name in ("fsync", "synchronous_commit"):
        expect(name, first_value(f"SELECT current_setting('{name}')"), "on")
    # A commit to an unlogged table is not synced, whatever the settings say.
    expect("unlogged tables", first_value("SELECT count(*) FROM pg_class WHERE relpersistence = 'u'"), 0)


def receipt(order: str, n: int) -> str:
    return f"{order}/{n}/".ljust(1024, "x")


@dataclass
class World:
    steps: int = 1
    mishap: str | None = None
    """`die-in-model` (after the last step), `die-in-tool`, `repeat`, `timeout`, `fork` or `reword`."""
    ledger: str | None = None
    """A file for charges that must be counted after a kill."""
    shape: str | None = None
    """For a workflow in place of the agent: a sequence of `reads` or of `effects`, or a `map` of effects."""
    charges: list[tuple[str, int]] = field(default_factory=list)
    first_call_at: float | None = None

    def plan(self, order: str, step: int) -> dict[str, Any] | None:
        """The arguments of the next charge, or None when it is time to answer."""
        self.first_call_at = self.first_call_at or time.monotonic()
        if self.mishap == "reword" and self.charges:
            return {"order": f"the same {order}", "n": 0} if len(self.charges) == 1 else None
        if step < self.steps:
            return {"order": order, "n": 0 if self.mishap == "repeat" else step}
        if self.mishap == "die-in-model":
            os.kill(os.getpid(), signal.SIGKILL)
        return None

    def charge(self, order: str, n: int) -> str:
        self.charges.append((order, n))
        if self.ledger:
            with open(self.ledger, "a") as ledger:
                print(order, n, file=ledger)
        if self.mishap == "die-in-tool":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.mishap in ("timeout", "reword") and len(self.charges) == 1:
            raise TimeoutError("The charge was posted, and no response came.")
        return receipt(order, n)

    def step(self, order: str, n: int) -> str:
        """A workflow's step. A read is counted as a charge is, to show that it too ran once."""
        self.first_call_at = self.first_call_at or time.monotonic()
        return self.charge(order, n)

    def finish(self, order: str, results: list[Any]) -> str:
        """The end of a workflow, which must have been given the result of each step, also on a replay."""
        self.plan(order, self.steps)
        return ANSWER if results == [receipt(order, n) for n in range(self.steps)] else "wrong results"

    def reply(self, order: str, step: int) -> dict[str, Any]:
        """`plan` as a message, for the peers."""
        if args := self.plan(order, step):
            call = {"id": f"call_{step}", "name": "charge", "args": args}
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        return {"role": "assistant", "content": ANSWER}

    def observe(self, call: dict[str, Any]) -> dict[str, Any]:
        """`charge` as a message, for the peers."""
        return {"role": "tool", "tool_call_id": call["id"], "content": self.charge(**call["args"])}


class System(Protocol):
    """An agent and its journal. A run's id is also its prompt and its order."""

    def __init__(self, variant: str, world: World) -> None:
        """Define the agent, as an application does when it is imported. This must not touch a journal."""

    def open(self, location: str) -> None:
        """Open the journal at a path or URL, and do whatever else is needed before a run can start."""

    def run(self, orders: list[str]) -> list[str]:
        """Run them all at once, and return their answers."""

    def resume(self, order: str) -> str: ...

    def fork(self, order: str) -> str:
        """Run again from just after the prompt. Only the systems of the safety table have this and the next."""

    def next_turn(self, order: str) -> str:
        """Give the run's conversation another message from its user."""

    def recorded(self, order: str) -> list[str]:
        """The tool's results, read from the journal."""

    def check_syncs(self) -> None:
        """Raise `NotDoneError` unless commits are synced. Settings are read from a connection that writes."""

    def close(self) -> None: ...


def in_threads(run: Callable[[str], str], orders: list[str]) -> list[str]:
    if len(orders) == 1:
        return [run(orders[0])]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(len(orders)) as pool:
        return list(pool.map(run, orders))
