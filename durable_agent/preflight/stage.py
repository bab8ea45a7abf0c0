"""The shared state of a check, and a session whose writes are decided as usual and then forgotten."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from durable_agent.engine.runtime.session import Session
from durable_agent.journal.storage.rehearsal import Rehearsal, Snapshot
from durable_agent.journal.storage.store import Store
from durable_agent.preflight.code import Code
from durable_agent.preflight.report import Accepted, Report

T = TypeVar("T")

REPLAY_PATIENCE = 60.0
"""The seconds that the replay of a workflow may take. Its function may wait for something that is not a step."""


class _Session(Session):
    def __init__(self, store: Store, snapshot: Snapshot) -> None:
        super().__init__(store)
        self._rehearsal = Rehearsal(snapshot)

    async def _commit(self, transition: Callable[..., T], args: tuple[Any, ...], owed: bool) -> T:
        return self._rehearsal.play(transition, *args)


class Stage(NamedTuple):
    """The state that the check of runs and the check of keys share."""

    store: Store
    snapshot: Snapshot
    code: Code
    deps: Any
    accepted: Accepted
    report: Report

    def session(self) -> Session:
        """Return a session for one rehearsal. Its writes never reach the journal."""
        return _Session(self.store, self.snapshot)
