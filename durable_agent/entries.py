"""The entries that a run is made of, with a type for each kind, and the outcome that ends a call."""

import json
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from durable_agent.records import CallRef, Category, Usage

GIVEN_UP = "Nobody can tell whether this happened. It will not be tried again."
OVERTAKEN = "A new message from the user has come first, so"
"""Starts what the model is told of each call that a message has ended."""


class Result(NamedTuple):
    """A tool's return value: a string as it is, anything else as JSON."""

    text: str
    format: Literal["text", "json"]


class Parking(NamedTuple):
    name: str | None
    until: str | None
    result: Result | None
    question: str | None = None
    """What a person is asked, if the call waits for an answer."""


class Outcome(NamedTuple):
    """The end of a call. The result is the tail of the observation, so that it is stored once."""

    category: Category
    content: str
    format: Literal["text", "json"] | None = None
    result_at: int = 0
    data: str | None = None
    """What the tool has attached, as JSON."""
    duplicate_of: CallRef | None = None
    parking: Parking | None = None
    """The tool has finished, but its call stays open until this wait is over."""

    def with_word(self, word: str) -> "Outcome":
        """Add an operator's message, leaving the category first and the result last."""
        if not self.format:
            return self._replace(content=f"{self.content} {word}")
        head = f"{self.content[: self.result_at]}{word}\n"
        return self._replace(content=head + self.content[self.result_at :], result_at=len(head))


class Unseen(NamedTuple):
    """An earlier call that the model has not seen finish, and so may be asking for again in other words."""

    run_id: str
    seq: int
    tool: str
    why: Literal["open", "abandoned", "hidden", "renamed"]
    """After an "open" call, any call of the tool asks. After the next two, only a reworded one does.

    A "renamed" one is an equal step of a workflow, recorded under a name that this execution has not reached.
    """

    @property
    def ref(self) -> CallRef:
        return CallRef(self.run_id, self.seq)


class PromptEntry(NamedTuple):
    """Words for the model. An entry gets its `run_id`, `seq` and `started_at` when it is journaled."""

    content: str
    data: str | None = None
    """Its parts and the history that came with it, or the call that a run with no model makes, as JSON."""
    run_id: str = ""
    seq: int = 0
    started_at: str | None = None
    kind: Literal["prompt"] = "prompt"


class ReplyEntry(NamedTuple):
    content: str | None
    data: str | None = None
    """The fields that only its provider reads, as JSON."""
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cost: str | None = None
    estimated_tokens: int = 0
    duration_ms: int | None = None
    origin: str | None = None
    """The digest of what produced it. A reply without one has that of the reply before it."""
    run_id: str = ""
    seq: int = 0
    started_at: str | None = None
    kind: Literal["model"] = "model"

    @property
    def usage(self) -> Usage:
        return usage(self.input_tokens, self.output_tokens, self.cached_tokens, self.cost)


class CallEntry(NamedTuple):
    """A call, which is open until it has a `category`. `journal/schema/tables.py` says what the fields mean."""

    tool: str
    args: str
    call_id: str = ""
    step: str | None = None
    secrets: str | None = None
    unreadable: str | None = None
    unseen: str | None = None
    defaults: str | None = None
    approved: Literal["approval", "repeat"] | None = None
    questioned: int = 0
    waived: int = 0
    attempts: int = 0
    effect: str | None = None
    generation: int | None = None
    child: str | None = None
    waiting: int = 0
    category: Category | None = None
    content: str | None = None
    format: Literal["text", "json"] | None = None
    result_at: int = 0
    data: str | None = None
    original_run_id: str | None = None
    original_seq: int | None = None
    erased: int = 0
    blocks: str | None = None
    received: str | None = None
    undo_mark: int | None = None
    undo_near: int | None = None
    undo_facts: str | None = None
    undo: Literal["undone", "standing", "kept", "unknown", "stand-in", "block", "undone-block"] | None = None
    undoes: str | None = None
    proposed: str | None = None
    approved_by: str | None = None
    confirmed_ms: int | None = None
    start_seq: int | None = None
    end_seq: int | None = None
    duration_ms: int | None = None
    run_id: str = ""
    seq: int = 0
    started_at: str | None = None
    kind: Literal["tool"] = "tool"

    @property
    def ref(self) -> CallRef:
        return CallRef(self.run_id, self.seq)

    @property
    def as_proposed(self) -> str:
        """The arguments that the model or the program gave, before any person changed them."""
        return self.proposed or self.args

    @property
    def result(self) -> Result | None:
        return Result((self.content or "")[self.result_at :], self.format) if self.format else None

    @property
    def duplicate_of(self) -> CallRef | None:
        return CallRef(self.original_run_id, self.original_seq or 0) if self.original_run_id else None

    @property
    def undo_of(self) -> CallRef | None:
        return CallRef(*json.loads(self.undoes)) if self.undoes else None

    @property
    def unseen_calls(self) -> list[Unseen]:
        return [Unseen(*earlier) for earlier in json.loads(self.unseen)] if self.unseen else []

    @property
    def constants(self) -> dict[str, Any]:
        """The constant defaults that the call was last shown or attempted with."""
        return json.loads(self.defaults) if self.defaults else {}

    @property
    def is_begun(self) -> bool:
        return bool(self.category or self.attempts)

    @property
    def is_engines(self) -> bool:
        """Whether an undoing has made it, and no model or workflow."""
        return bool(self.undoes) or self.undo in ("stand-in", "block", "undone-block")

    @property
    def has_acted(self) -> bool:
        """Whether it has ended with an effect that happened or may have, other than an undo or a duplicate."""
        is_own = not (self.duplicate_of or self.is_engines)
        return bool(self.effect and self.category in ("ok", "unknown") and is_own)

    @property
    def is_overtaken(self) -> bool:
        """Whether a user's message has ended it. A tool's own words cannot pass for that, since they are a result."""
        return self.category in ("ok", "not-run") and not self.format and OVERTAKEN in (self.content or "")[:80]

    @property
    def is_abandoned(self) -> bool:
        return self.category == "unknown" and (self.content or "").startswith(f"[unknown] {GIVEN_UP}")


NoteKind = Literal[
    "compaction",
    "omission",
    "output",
    "attempt-failed",
    "recovered",
    "decision",
    "message",
    "released",
    "resumed",
    "paused",
    "interrupted",
    "crashed",
    "failed",
    "completed",
    "undoing",
    "cancelled",
]


class NoteEntry(NamedTuple):
    """Anything else that happened in a run. The model reads none of it, though the first two shape its history."""

    kind: NoteKind
    data: str
    run_id: str = ""
    seq: int = 0
    started_at: str | None = None


Entry = PromptEntry | ReplyEntry | CallEntry | NoteEntry


def usage(input_tokens: int, output_tokens: int, cached_tokens: int, cost: str | None) -> Usage:
    return Usage(input_tokens, output_tokens, cached_tokens, None if cost is None else Decimal(cost))
