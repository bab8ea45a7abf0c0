"""Tracks the runs and effects that the current task is inside, so that a nested run never waits for itself."""

from contextvars import ContextVar

from durable_agent.errors import RunBusyError
from durable_agent.journal.storage.store import Store

_held: ContextVar[tuple[list[object], ...]] = ContextVar("held", default=())


class holding:
    """A context manager that marks the current task as inside `name`, which is a run's id or an effect's key."""

    __slots__ = ("_mark", "_token")

    def __init__(self, store: Store, name: object) -> None:
        self._mark: list[object] = [store, name]

    def __enter__(self) -> None:
        self._token = _held.set((*_held.get(), self._mark))

    def __exit__(self, *exc_info: object) -> None:
        # A task that a tool left running keeps its copy of the context, and may wait like anybody else.
        self._mark.clear()
        _held.reset(self._token)


def refuse_to_wait(store: Store, name: object, what: str) -> None:
    """Raise `RunBusyError` if the current task is inside `name`. `what` describes that for the message."""
    if [store, name] in _held.get():
        raise RunBusyError(
            f"A run inside a tool would wait for ever for {what}, which it is itself part of. "
            "Give the inner run its own run id, thread and effects."
        )
