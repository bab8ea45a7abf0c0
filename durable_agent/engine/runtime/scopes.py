"""Cancel scopes, which would take a tenth of a step's time if each were made the usual way."""

import asyncio
import math
from contextlib import suppress
from functools import cache
from typing import Any

import anyio


def new_scope() -> anyio.CancelScope:
    return _scope_type()()


@cache
def _scope_type() -> type[anyio.CancelScope]:
    """`anyio.CancelScope` looks up its backend each time. Ours is always asyncio."""
    return type(anyio.CancelScope())


class KeptScope:
    """One task's scope for block after block. It stays entered in between, unless it has been cancelled."""

    def __init__(self) -> None:
        self._scope: anyio.CancelScope | None = None
        self._task: asyncio.Task[Any] | None = None

    def __enter__(self) -> anyio.CancelScope:
        # anyio would take a cancellation that a tool has swallowed for a new one.
        if self._task and (self._task.cancelling() or self._holds_another()):
            self.close()
        if not self._scope:
            self._task, self._scope = asyncio.current_task(), new_scope().__enter__()
        return self._scope

    def __exit__(self, *exc_info: Any) -> bool:
        scope = self._scope
        assert scope
        # A block that leaves a scope of its own open must fail now, before that scope cuts off a later effect.
        if scope.cancel_called or self._holds_another():
            self._scope = self._task = None
            return bool(scope.__exit__(*exc_info))
        if scope.deadline != math.inf:
            scope.deadline = math.inf
        return False

    def close(self) -> None:
        scope, self._scope, self._task = self._scope, None, None
        if scope:
            # anyio refuses if a read has left a scope of its own open, or if the task is being collected.
            with suppress(RuntimeError):
                scope.__exit__(None, None, None)

    def _holds_another(self) -> bool:
        """anyio has no public way to ask. Should the name go, every block gets a new scope."""
        return bool(getattr(self._scope, "_child_scopes", True))


class Interruptible:
    """While the block runs, its scope is among `scopes`. Cancelling that raises `CancelledError` from the block."""

    def __init__(self, scope: anyio.CancelScope | KeptScope, scopes: set[anyio.CancelScope]) -> None:
        self._scope, self._scopes = scope, scopes

    def __enter__(self) -> None:
        self._entered = self._scope.__enter__()
        self._scopes.add(self._entered)

    def __exit__(self, *exc_info: Any) -> None:
        self._scopes.discard(self._entered)
        if self._scope.__exit__(*exc_info):
            raise asyncio.CancelledError
