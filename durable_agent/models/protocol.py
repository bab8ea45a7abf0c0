"""What the engine asks of a model, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from durable_agent.records import Message, Usage


class TextSink(Protocol):
    """Takes a reply's text as it is streamed. Neither method blocks or raises."""

    def text(self, delta: str) -> None: ...

    def discard(self) -> None:
        """The text so far came from an attempt that failed."""


@dataclass(frozen=True, slots=True)
class ModelRequest:
    messages: list[Message]
    """Chat Completions dicts, the instructions first. The engine reuses the dicts: do not change them."""
    tools: Sequence[dict[str, Any]]
    """A `name`, a `description` and a JSON schema of `parameters` for each tool."""
    step: int
    """Replies so far in this run."""
    sink: TextSink | None = None
    """Present when someone listens."""
    stream: bool = False
    """The caller wants the text as it comes, whatever the model's own setting."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: Any = None
    """As the provider sent them: JSON text, an object or nothing. The engine reads and validates them."""
    id: str | None = None
    """Only echoed. The engine makes one up when it is missing."""


@dataclass(frozen=True, slots=True)
class Reply:
    """A whole reply. One without calls is the run's answer."""

    text: str | None = None
    calls: Sequence[ToolCall] = ()
    usage: Usage | None = None
    native: dict[str, Any] | None = None
    """JSON that the provider wants back, such as reasoning. It returns as `.native` of this reply's message."""
    estimated_tokens: int = 0
    """Tokens that `usage` lacks, because the provider did not count them. Only `Limits.max_tokens` reads it."""
    model: str | None = None
    """The name of the model that answered, for the journal. Without it, `name_of` the `Model` is recorded."""
    host: str | None = None
    """Where that model was asked."""


@runtime_checkable
class Model(Protocol):
    async def complete(self, request: ModelRequest) -> Reply:
        """Return a whole reply or raise `ModelError`. Retries are the model's own business."""
        ...


def name_of(model: Model) -> str:
    """Its `name`, or else that of its class. Its `repr` might show a key."""
    name = getattr(model, "name", None)
    return name if name and isinstance(name, str) else type(model).__name__
