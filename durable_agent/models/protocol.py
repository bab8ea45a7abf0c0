"""The protocol between the engine and a model: a `ModelRequest` goes in, and a `Reply` comes out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from durable_agent.records import Message, Usage


class TextSink(Protocol):
    """A receiver of a reply's text as it is streamed. Neither method blocks or raises."""

    def text(self, delta: str) -> None:
        """Take the next piece of the reply's text."""

    def discard(self) -> None:
        """Drop the text so far, because it came from an attempt that failed."""


@dataclass(frozen=True, slots=True)
class ModelRequest:
    """What the engine passes to `Model.complete`: the history so far, and the tools that the model may call."""

    messages: list[Message]
    """The history as Chat Completions dicts, instructions first. The engine reuses them, so do not change them."""
    tools: Sequence[dict[str, Any]]
    """One dict for each tool, with its `name`, its `description` and the JSON schema of its `parameters`."""
    step: int
    """The number of replies that this run has had so far."""
    sink: TextSink | None = None
    """Where to send the reply's text as it is streamed, or None if nobody listens."""
    stream: bool = False
    """True if the caller wants the text as it comes, whatever the model's own `stream` setting."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request to run a tool, as part of a `Reply`."""

    name: str
    """The name of the tool."""
    arguments: Any = None
    """The arguments as the provider sent them: JSON text, an object or None. The engine parses and validates them."""
    id: str | None = None
    """The provider's id for the call, which is only sent back to it. The engine makes one up if it is missing."""


@dataclass(frozen=True, slots=True)
class Reply:
    """A model's whole reply to one request. A reply without calls is the run's answer."""

    text: str | None = None
    """What the model said, if anything."""
    calls: Sequence[ToolCall] = ()
    """The tool calls that the model asks for."""
    usage: Usage | None = None
    """The tokens and cost of the request, if they are known."""
    native: dict[str, Any] | None = None
    """JSON that the provider wants back, such as reasoning.

    It is journaled, and in later requests it is the `.native` attribute of this reply's message.
    """
    estimated_tokens: int = 0
    """An estimate of the tokens that the provider did not count in `usage`. Only `Limits.max_tokens` reads it."""
    model: str | None = None
    """The name of the model that answered, for the journal. The default is the `Model`'s `name`, or its class's."""
    host: str | None = None
    """The host at which that model was asked, for the journal."""


@runtime_checkable
class Model(Protocol):
    """The protocol of a model. Any object with this one method can be passed as `model=`."""

    async def complete(self, request: ModelRequest) -> Reply:
        """Return a whole reply to the request, or raise `ModelError`. The model makes any retries itself."""
        ...


def name_of(model: Model) -> str:
    """Return a model's `name`, or else the name of its class. Its `repr` is avoided, since that might show a key."""
    name = getattr(model, "name", None)
    return name if name and isinstance(name, str) else type(model).__name__
