"""What a run reports as it goes: to `on_event`, through `Agent.stream`, and to anyone who follows it."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

from durable_agent.records import Category, ToolOutcome, Usage


@dataclass(frozen=True, kw_only=True)
class Event:
    """The base class of events. Tell them apart by class, or by `type`."""

    type: ClassVar[str]
    """The name of the kind of event, such as "call-started"."""
    run_id: str
    seq: int | None = None
    """The event's position in the run's journal, which only rises. None if the event is not journaled."""
    replayed: bool = False
    """True if the event had happened before this caller came, and was read from the journal."""

    def to_json(self) -> str:
        """Return the event as one line of JSON: an object with `type` and the event's fields."""
        from pydantic_core import to_json

        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return to_json({"type": self.type, **values}, fallback=str, inf_nan_mode="strings").decode()


@dataclass(frozen=True, kw_only=True)
class TextDelta(Event):
    """A piece of a reply that is being streamed."""

    type = "text-delta"
    text: str


@dataclass(frozen=True, kw_only=True)
class TextDiscarded(Event):
    """The `TextDelta` pieces since the last reply came from an attempt that failed. Drop them."""

    type = "text-discarded"


@dataclass(frozen=True, kw_only=True)
class ModelReplied(Event):
    """The model has replied, and the reply is journaled. `text` is None if it only asks for calls."""

    type = "reply"
    text: str | None
    usage: Usage
    final: bool = False
    """True if this reply is the run's answer."""


@dataclass(frozen=True, kw_only=True)
class CallStarted(Event):
    """A call's first attempt begins. A call that never runs, such as a duplicate, has only a `CallFinished`."""

    type = "call-started"
    call: int
    """The call's position in the run: its `seq` in the timeline."""
    tool: str
    args: dict[str, Any]
    step: str | None = None
    """The step's name, if the call is a step of a workflow."""


@dataclass(frozen=True, kw_only=True)
class AttemptFailed(Event):
    """An attempt of the call at position `call` has failed. Another attempt may follow."""

    type = "attempt-failed"
    call: int
    tool: str
    attempt: int
    category: Category
    message: str
    in_doubt: bool
    """True if the attempt may have had its effect all the same."""
    duration_ms: int
    backoff: float | None
    """The seconds until the next attempt, should there be one."""


@dataclass(frozen=True, kw_only=True)
class CallFinished(Event):
    """The call at position `call` has ended with this outcome, which may be a failure."""

    type = "call-finished"
    call: int
    outcome: ToolOutcome


@dataclass(frozen=True, kw_only=True)
class MessageSent(Event):
    """`send` has given the run a user's message, which its model reads before any new effect starts."""

    type = "message"
    text: str
    id: str | None


@dataclass(frozen=True, kw_only=True)
class RunPaused(Event):
    """The run has paused. `questions` has the ids of its open questions, if it waits for a person."""

    type = "paused"
    questions: list[int]


@dataclass(frozen=True, kw_only=True)
class RunCompleted(Event):
    """The run has completed."""

    type = "completed"
    output: Any
    """The answer. The run's caller and a `Worker` with its agent get the `output_type`, and others get text."""


@dataclass(frozen=True, kw_only=True)
class RunFailed(Event):
    """The run has stopped with an error. It can be resumed."""

    type = "failed"
    error: str


@dataclass(frozen=True, kw_only=True)
class RunCancelled(Event):
    """The run was cancelled, and cannot be resumed."""

    type = "cancelled"
