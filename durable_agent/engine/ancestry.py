"""What the current task is inside of, so that a nested run fails instead of waiting for itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from durable_agent.errors import RunBusyError
from durable_agent.journal.store import Store

_held: ContextVar[tuple[list[object], ...]] = ContextVar("held", default=())


@contextmanager
def holding(store: Store, name: object) -> Iterator[None]:
    """`name` is a run's id or a work's key."""
    mark: list[object] = [store, name]
    token = _held.set((*_held.get(), mark))
    try:
        yield
    finally:
        # A task that a tool left running keeps its copy of the context, and may wait like anybody else.
        mark.clear()
        _held.reset(token)


def refuse_to_wait(store: Store, name: object, what: str) -> None:
    if [store, name] in _held.get():
        raise RunBusyError(
            f"A run inside a tool would wait for ever for {what}, which it is itself part of. "
            "Give the inner run its own run id, thread and work."
        )
