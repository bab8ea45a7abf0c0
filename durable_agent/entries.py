"""The entries that a run is made of, with a type for each kind, and the outcome that ends a call.

An entry is a row of the `entries` table. These types are internal: callers get the ones in `records.py`.
"""

import json
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from durable_agent.records import CallRef, Category, Usage

GIVEN_UP = "Nobody can tell whether this happened. It will not be tried again."
"""What the model is told about a call whose effect a person has abandoned."""
DENIED = "An operator denied this call, so it was not run."
"""What the model is told about a call that a person has denied."""
SKIPPED = "An operator confirmed that this did not happen, and skipped it."
"""What the model is told about a call in doubt that a person has skipped."""
OVERTAKEN = "A new message from the user has come first, so"
"""The start of what the model is told about a call that was ended by a new message from the user."""


class Result(NamedTuple):
    """A tool's return value: a string as it is, anything else as JSON."""

    text: str
    format: Literal["text", "json"]


class Parking(NamedTuple):
    """A tool's request to pause its run until a result is delivered under `name`, a time comes, or a person answers."""

    name: str | None
    until: str | None
    result: Result | None
    """The call's result once the wait is over, if the tool has supplied one already."""
    question: str | None = None
    """What a person is asked, if the call waits for an answer."""


class Outcome(NamedTuple):
    """How a call ended."""

    category: Category
    content: str
    """The text that the model reads."""
    format: Literal["text", "json"] | None = None
    """The format of the result, or None if there is no result."""
    result_at: int = 0
    """Where the result starts in `content`. It is the tail of that text, so that it is stored only once."""
    data: str | None = None
    """The tool's attachments, as JSON."""
    duplicate_of: CallRef | None = None
    parking: Parking | None = None
    """Set if the tool has finished but its call stays open until this wait is over."""

    def with_word(self, word: str) -> "Outcome":
        """Return the outcome with an operator's message added. The category stays first and the result last."""
        if not self.format:
            return self._replace(content=f"{self.content} {word}")
        head = f"{self.content[: self.result_at]}{word}\n"
        return self._replace(content=head + self.content[self.result_at :], result_at=len(head))


class Unseen(NamedTuple):
    """An earlier call that the model has not seen finish, and so may be asking for again in other words."""

    run_id: str
    seq: int
    tool: str
    why: Literal["open", "abandoned", "hidden", "renamed", "decided"]
    """Why the model has not seen the call finish, which decides the later calls that must ask a person.

        open        It had not finished. Any later call of its tool asks.
        abandoned   Nobody can tell whether it happened. Only a later call with reworded arguments asks.
        hidden      Its outcome was not shown to the caller. Only a later call with reworded arguments asks.
        renamed     It is an equal step that this execution has not reached, or that a child workflow did earlier.
        decided     It is an equal step elsewhere in a workflow, which counts only if a person has had a say about it.
    """

    @property
    def is_step(self) -> bool:
        """True if a workflow has noted the call, and no model is concerned. `transitions/renames.py` judges these."""
        return self.why in ("renamed", "decided")

    @property
    def ref(self) -> CallRef:
        return CallRef(self.run_id, self.seq)


class PromptEntry(NamedTuple):
    """Text for the model to read. Like any entry, it gets its `run_id`, `seq` and `started_at` when it is journaled."""

    content: str
    data: str | None = None
    """JSON with the prompt's parts and imported history or, in a run with no model, the call that the run makes."""
    run_id: str = ""
    seq: int = 0
    started_at: str | None = None
    kind: Literal["prompt"] = "prompt"


class ReplyEntry(NamedTuple):
    """A reply from the model. The calls that it asks for are the entries that follow it."""

    content: str | None
    data: str | None = None
    """The fields that only the model provider reads, as JSON."""
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cost: str | None = None
    estimated_tokens: int = 0
    duration_ms: int | None = None
    origin: str | None = None
    """The digest of the model, instructions and tools behind the reply. None means the same as for the reply before."""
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
        """The call whose effect this one undoes, if it is an undo."""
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
        """True if the engine made this call in order to undo effects, and no model or workflow asked for it."""
        return bool(self.undoes) or self.undo in ("stand-in", "block", "undone-block")

    @property
    def has_acted(self) -> bool:
        """True if the call has ended with an effect that happened or may have. Undos and duplicates do not count."""
        is_own = not (self.duplicate_of or self.is_engines)
        return bool(self.effect and self.category in ("ok", "unknown") and is_own)

    @property
    def is_overtaken(self) -> bool:
        """True if a message from the user ended the call. A tool cannot fake this, since its text has a `format`."""
        return self.category in ("ok", "not-run") and not self.format and OVERTAKEN in (self.content or "")[:80]

    @property
    def decision(self) -> Literal["approve", "deny", "skip", "abandon"] | None:
        """What a person has decided, as far as the call shows that without its questions."""
        if self.category == "not-run" and (self.content or "").startswith(f"[not-run] {DENIED}"):
            return "deny"
        if self.category == "not-run" and (self.content or "").startswith(f"[not-run] {SKIPPED}"):
            return "skip"
        return "abandon" if self.is_abandoned else "approve" if self.approved else None

    @property
    def is_abandoned(self) -> bool:
        """True if the call ended because a person said that nobody will ever know whether its effect happened."""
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
    """Anything else that happened in a run. The model reads none, but "compaction" and "omission" shape its history."""

    kind: NoteKind
    data: str
    run_id: str = ""
    seq: int = 0
    started_at: str | None = None


Entry = PromptEntry | ReplyEntry | CallEntry | NoteEntry


def usage(input_tokens: int, output_tokens: int, cached_tokens: int, cost: str | None) -> Usage:
    return Usage(input_tokens, output_tokens, cached_tokens, None if cost is None else Decimal(cost))
