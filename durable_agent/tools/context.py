"""What a tool is told about its call, and what `recover` answers."""

import hashlib
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

Deps = TypeVar("Deps", default=Any, covariant=True)


@dataclass(frozen=True, slots=True)
class ToolContext(Generic[Deps]):
    """Annotate a parameter with it to receive one. The model never sees that parameter."""

    run_id: str
    """When one run sends again a call that another left in doubt, it is that other run, which gets the outcome."""
    thread_id: str | None
    tenant: str | None
    metadata: dict[str, Any]
    attempt: int
    """1 for the call's first attempt, counted across resumes."""
    idempotency_key: str
    """Pass it to the provider. Empty for reads and in `needs_approval`, where no effect is claimed."""
    deps: Deps = field(repr=False)
    db: Any = field(default=None, repr=False)
    """With `transaction=`, the session or connection. It is for guarded tools, which have no parameter for it."""

    @property
    def idempotency_uuid(self) -> str:
        """The same key as the 36 characters of a UUID, for providers that take no longer one. Empty if the key is."""
        # Providers have seen these, so the formula cannot change. Some of them accept only version 4.
        digest = hashlib.sha256(self.idempotency_key.encode()).digest()
        return str(uuid.UUID(bytes=digest[:16], version=4)) if self.idempotency_key else ""


MakeContext = Callable[[], ToolContext]


@dataclass(frozen=True, slots=True)
class Done:
    """From `recover`: the provider confirms the effect. `result` stands in for the tool's own."""

    result: Any = None


@dataclass(frozen=True, slots=True)
class NotDone:
    """From `recover`: the provider has no trace of the effect."""
