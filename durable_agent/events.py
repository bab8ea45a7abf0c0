"""What a run reports as it goes: to `on_event`, through `Agent.stream`, and to anyone who follows it."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

from durable_agent.records import Category, ToolOutcome, Usage


@dataclass(frozen=True, kw_only=True)
class Event:
    type: ClassVar[str]
    run_id: str
    seq: int | None = None
    """Its position in the run's journal, which only rises. None if it is not journaled."""
    replayed: bool = False
    """It had happened before this caller came."""

    def to_json(self) -> str:
        """One line: an object with `type` and the event's fields."""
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
    """The pieces since the last reply came from an attempt that failed. Drop them."""

    type = "text-discarded"


@dataclass(frozen=True, kw_only=True)
class ModelReplied(Event):
    type = "reply"
    text: str | None
    usage: Usage
    final: bool = False
    """It is the run's answer."""


@dataclass(frozen=True, kw_only=True)
class CallStarted(Event):
    """The first attempt begins. A call that never runs, such as a duplicate, only finishes."""

    type = "call-started"
    call: int
    """The call's own `seq`, as in the timeline."""
    tool: str
    args: dict[str, Any]
    step: str | None = None
    """Its name, if it is a step of a workflow."""


@dataclass(frozen=True, kw_only=True)
class AttemptFailed(Event):
    type = "attempt-failed"
    call: int
    tool: str
    attempt: int
    category: Category
    message: str
    in_doubt: bool
    """It may have had its effect all the same."""
    duration_ms: int
    backoff: float | None
    """Seconds until the next attempt, should there be one."""


@dataclass(frozen=True, kw_only=True)
class CallFinished(Event):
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
    type = "paused"
    questions: list[int]


@dataclass(frozen=True, kw_only=True)
class RunCompleted(Event):
    type = "completed"
    output: Any
    """Of the agent's `output_type` for the run's caller and for a `Worker` with that agent. Otherwise text."""


@dataclass(frozen=True, kw_only=True)
class RunFailed(Event):
    type = "failed"
    error: str


@dataclass(frozen=True, kw_only=True)
class RunCancelled(Event):
    type = "cancelled"
