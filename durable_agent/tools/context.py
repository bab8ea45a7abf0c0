"""The context that a tool or hook receives, and the two answers that a `recover` hook can give."""

import hashlib
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

Deps = TypeVar("Deps", default=Any, covariant=True)


@dataclass(frozen=True, slots=True)
class ToolContext(Generic[Deps]):
    """The facts about the current call: its run, its attempt, its idempotency key and the run's `deps`.

    A tool gets one by annotating a parameter with this class, as in `ctx: ToolContext[Bank]`, where `Bank` is the type
    of `deps`. The model never sees that parameter. `durable_agent.testing.tool_context` makes one for a unit test.
    """

    run_id: str
    """The id of the run that the call belongs to.

    If one run resends a call that another run left in doubt, this is the id of that other run, which gets the outcome.
    """
    thread_id: str | None
    """The id of the run's thread, or None if it is in no thread."""
    tenant: str | None
    """The run's tenant, or None if it has none."""
    metadata: dict[str, Any]
    """The `metadata` that the run was started with."""
    attempt: int
    """The number of this attempt of the call. It starts at 1 and is counted across resumes."""
    idempotency_key: str
    """The key to pass to the provider, so that it can recognise a repeated request. It has at most 64 ASCII characters.

    It is empty in a read and in a `needs_approval` hook, where no effect is being attempted.
    """
    deps: Deps = field(repr=False)
    """The object that the run was given as `deps`, such as a client. It is never journaled."""
    db: Any = field(default=None, repr=False)
    """The session or connection of a tool with `transaction=`.

    A guarded tool of another framework gets it here, because it has no parameter for it.
    """

    @property
    def idempotency_uuid(self) -> str:
        """The idempotency key as a UUID of 36 characters, for a provider that takes no longer key.

        It is empty if `idempotency_key` is empty.
        """
        # Providers have seen these UUIDs, so the formula cannot change. Some accept only version 4.
        digest = hashlib.sha256(self.idempotency_key.encode()).digest()
        return str(uuid.UUID(bytes=digest[:16], version=4)) if self.idempotency_key else ""


MakeContext = Callable[[], ToolContext]


@dataclass(frozen=True, slots=True)
class Done:
    """The answer of a `recover` hook when the provider confirms that the effect happened."""

    result: Any = None
    """The value to record in place of what the tool would have returned."""


@dataclass(frozen=True, slots=True)
class NotDone:
    """The answer of a `recover` hook when the provider has no trace of the effect.

    It counts only once the tool's `settle` time has passed since the attempt, because a request may arrive late.
    """
