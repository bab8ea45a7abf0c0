"""Where a run is rehearsed: a session whose writes are decided as usual, and then forgotten."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from durable_agent.engine.runtime.session import Session
from durable_agent.journal.storage.rehearsal import Rehearsal, Snapshot
from durable_agent.journal.storage.store import Store
from durable_agent.preflight.code import Code
from durable_agent.preflight.report import Accepted, Report

T = TypeVar("T")

REPLAY_PATIENCE = 60.0
"""Seconds for the replay of a workflow, whose function may wait for something that is no step."""


class _Session(Session):
    def __init__(self, store: Store, snapshot: Snapshot) -> None:
        super().__init__(store)
        self._rehearsal = Rehearsal(snapshot)

    async def _commit(self, transition: Callable[..., T], args: tuple[Any, ...], owed: bool) -> T:
        return self._rehearsal.play(transition, *args)


class Stage(NamedTuple):
    """What both halves of a check work with."""

    store: Store
    snapshot: Snapshot
    code: Code
    deps: Any
    accepted: Accepted
    report: Report

    def session(self) -> Session:
        return _Session(self.store, self.snapshot)
