"""The values that the engine and the journal hand to their callers. Import them from here to annotate with them."""

import json
from dataclasses import dataclass, field, fields
from datetime import datetime
from decimal import Decimal
from typing import Any, Generic, Literal, NamedTuple

from typing_extensions import TypeVar

from durable_agent import clock, forms

Category = Literal["ok", "transient", "permanent", "empty-result", "malformed", "unknown-tool", "not-run", "unknown"]
Reason = Literal["unknown-outcome", "approval", "repeat", "undo", "input"]
Decision = Literal["done", "retry", "skip", "abandon", "approve", "deny", "answer"]
Status = Literal["queued", "running", "crashed", "paused", "failed", "completed", "cancelled"]
Kind = Literal["agent", "workflow", "sub-agent", "tool"]
RESUMABLE: tuple[Kind, ...] = ("agent", "workflow")
"""The kinds of run that a worker or a command continues. A child is its parent's job, and a lone call its program's."""
Fate = Literal["alive", "dead", "lost"]
"""What is known of a process. One that is "lost" is out of touch with the journal, and may still act."""
Window = Literal["run", "thread", "cross-run"]
Message = dict[str, Any]
"""A message in the form of the Chat Completions API."""

Output = TypeVar("Output", default=str)

_PERMISSION: dict[Decision, str] = {"approve": "run it", "deny": "do not run it; go on without it"}
DECISIONS: dict[Reason, dict[Decision, str]] = {
    "unknown-outcome": {
        "done": "it happened",
        "retry": "it did not; run it once more",
        "skip": "it did not; go on without it",
        "abandon": "nobody can tell; never try it again",
    },
    "approval": _PERMISSION,
    "repeat": _PERMISSION,
    "undo": {"approve": "undo it", "deny": "leave the effect standing; go on without undoing it"},
    "input": {"answer": "give this answer"},
}


class CallRef(NamedTuple):
    """Names a call. The provider's call id cannot: real models repeat it and omit it."""

    run_id: str
    seq: int


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens as the provider counted them, and their price."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """The part of the input that the provider had cached."""
    cost: Decimal | None = None
    """In US dollars. None when it is not known, and so for a sum of which any part is not."""

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
        )


@dataclass(frozen=True, slots=True)
class ToolOutcome:
    """How one call ended. `args` and `result` are JSON values; `observation` is the text for the model."""

    seq: int
    tool: str
    args: dict[str, Any]
    category: Category
    result: Any
    observation: str
    attempts: int
    duplicate_of: CallRef | None
    step: str | None = None
    """Its name, if it is a step of a workflow."""
    proposed_args: dict[str, Any] | None = None
    """What was asked for, if a person approved the call with `args` instead."""

    @property
    def usable(self) -> bool:
        return self.category == "ok"


@dataclass(frozen=True, slots=True)
class RunResult(Generic[Output]):
    """A completed run. `messages` are its own, from its prompt to its answer."""

    run_id: str
    output: Output
    messages: list[Message]
    usage: Usage
    calls: list[ToolOutcome]


@dataclass(frozen=True, slots=True)
class Question:
    """Something that only a person can decide. `detail` says why it is asked, or for "input" what is asked."""

    id: int
    run_id: str
    seq: int
    agent: str | None
    thread_id: str | None
    tenant: str | None
    tool: str
    args: dict[str, Any]
    reason: Reason
    idempotency_key: str | None
    detail: str
    asked_at: datetime
    step: str | None = None
    """The name of the call, if it is a step of a workflow."""
    later_messages: int = field(default=0, compare=False)
    """How often the user has written since the call: to its run, or in later runs of its thread."""
    damage: str | None = None
    """Set if a part of it cannot be decrypted. Its `args` are then left out, and it takes no answer but "abandon"."""

    @property
    def version(self) -> str:
        """Given it, `resolve` answers only what a person has seen. A late "STOP" changes what an answer means too."""
        said = forms.digest(forms.exact([self.id, self.run_id, self.seq, self.reason, self.detail]))[:12]
        return f"{said}_{self.later_messages}" if self.later_messages else said


@dataclass(frozen=True, slots=True)
class Wait:
    """A call that has parked its run: until a result is delivered under `name`, or until a time, or either."""

    run_id: str
    seq: int
    tool: str
    name: str | None
    until: datetime | None


@dataclass(frozen=True, slots=True)
class RunInfo:
    """A row of `runs`, in which a running run that no live process holds is `queued` or `crashed`."""

    run_id: str
    status: Status
    agent: str | None
    thread_id: str | None
    tenant: str | None
    metadata: dict[str, Any]
    owner: str | None
    error: str | None
    created_at: datetime
    updated_at: datetime
    removed: Literal["pruned", "erased"] | None = None
    """Set if only the run's tombstone is left."""
    due_at: datetime | None = None
    """From when a worker will continue it."""
    title: str = ""
    """The start of its prompt, on one line."""
    kind: Kind = "agent"
    """A run of kind "tool" was started by `run_tool`."""
    parent_run_id: str | None = None
    is_undoing: bool = False
    """It was cancelled with `undo=True`. Its status becomes "cancelled" once its effects are undone."""
    forked_from: str | None = None
    forked_at: int | None = None
    """If it is a fork, the position up to which it shares the history of the run that it was `forked_from`."""
    damage: str | None = None
    """Set in a list if its title, metadata or error cannot be decrypted."""

    @property
    def is_due(self) -> bool:
        """It can go on now, without anybody's answer."""
        return bool(self.due_at and self.due_at <= clock.now())


@dataclass(frozen=True, slots=True)
class Attempt:
    """One execution of the tool of the call at position `call`. The first has the `number` 1."""

    call: int
    number: int
    started_at: datetime
    after_backoff: bool
    """It was made once the backoff after the attempt before it had passed."""
    ending: Literal["returned", "failed", "in-doubt"] | None
    """None while it runs, and if its process died."""
    duration_ms: int | None


@dataclass(frozen=True, slots=True)
class Branch:
    """A run in a tree of sub-agents, whose root has depth 0. `usage` includes the runs below it."""

    run: RunInfo
    depth: int
    usage: Usage


@dataclass(frozen=True, slots=True)
class Removal:
    """What `prune` or `erase` did, or would do."""

    runs: int = 0
    entries: int = 0
    """Prompts, replies and calls that leave the timeline."""
    calls_kept: int = 0
    """Those of the calls that still stand for a key or a doubt. `erase` keeps them without their content."""
    cancelled: int = 0
    """Unfinished runs that `erase` ends."""
    copies: int = 0
    """Entries of other runs from which `erase` removes a copy."""
    forks: int = 0
    """Those of the runs that are forks. `erase` takes a run's forks with it."""

    def __add__(self, other: "Removal") -> "Removal":
        return Removal(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))


@dataclass(frozen=True, slots=True)
class Encryption:
    """What `Journal.encrypt` did."""

    before: Literal["plain", "old key", "same key"]
    rows: int
    receipts: int
    guard_ids: int
    """The runs of guards in a journal that was plain. Their ids keep a plain hash of their arguments."""


@dataclass(frozen=True, slots=True)
class Release:
    """A key that an operator released. `run_id` and `seq` name the call that had used it."""

    run_id: str
    seq: int
    tenant: str | None
    tool: str
    idempotency_key: str
    """What the provider saw. The next attempt gets another."""
    by: str | None
    note: str | None
    released_at: datetime


@dataclass(frozen=True, slots=True)
class TimelineEntry:
    """A row of `timeline`: the prompt, a model reply or a tool call. A workflow's prompt has its `args`."""

    run_id: str
    seq: int
    kind: Literal["prompt", "model", "tool"]
    tool: str | None
    args: dict[str, Any] | None
    status: Literal["done", "not-started", "started", "in-flight", "in-doubt", "awaiting-approval", "waiting"]
    category: Category | None
    content: str | None
    attempts: int | None
    started_at: datetime | None
    duration_ms: int | None
    usage: Usage | None
    """Of a model reply."""
    duplicate_of: CallRef | None = None
    idempotency_key: str | None = None
    """What the provider saw in the last attempt of a side effect."""
    child_run_id: str | None = None
    """Of a call to a sub-agent."""
    step: str | None = None
    """The name of a workflow's step."""
    undo: Literal["undone", "standing", "unknown"] | None = None
    """What an undoing has made of this call's effect. It is "unknown" if nobody can tell whether the undo happened."""
    undoes: CallRef | None = None
    """Of an undo: the call whose effect it takes back, in this run or in one below it."""
    proposed_args: dict[str, Any] | None = None
    """What was asked for, if a person approved the call with `args` instead."""
    model: str | None = None
    """Of a reply: the model that gave it, unless it was journaled before models were."""


@dataclass(frozen=True, slots=True)
class Origin:
    """What produced the reply at `seq`, and those after it up to the run's next origin.

    The fields after `tools` compare it with the origin before it, so they are empty in a run's first.
    """

    seq: int
    model: str
    host: str | None
    instructions: str
    """As they were sent, with those of the output type, but without known credentials. They may be empty."""
    tools: list[dict[str, Any]]
    """A `name`, a `description` and a JSON schema of `parameters` for each tool."""
    has_new_model: bool = False
    has_new_instructions: bool = False
    tools_added: tuple[str, ...] = ()
    tools_removed: tuple[str, ...] = ()
    tools_altered: tuple[str, ...] = ()

    @property
    def instructions_id(self) -> str:
        """A short hash, which is equal in all runs that had these instructions."""
        return forms.digest(self.instructions)[:12]

    @property
    def tools_id(self) -> str:
        return forms.digest(json.dumps(self.tools))[:12]


@dataclass(frozen=True, slots=True)
class Note:
    """Something that happened in a run, beside its messages: a failed attempt, a pause, a decision, a crash."""

    seq: int
    kind: str
    at: datetime
    data: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Evidence:
    """What a person needs to answer a question, and its answer if it has one."""

    question: Question
    decision: str | None
    """A `Decision`, or "closed" if events overtook the question."""
    decided_by: str | None
    decided_at: datetime | None
    call: TimelineEntry
    attempts: list[Note]
    """Those of the call's attempts that failed. One whose process died leaves no note."""
    earlier: TimelineEntry | None
    """The call that a repeat repeats."""
    executing: bool
    """An attempt may still be running, so an answer would be refused."""
    waiting_runs: list[str]


@dataclass(frozen=True, slots=True)
class InFlight:
    """A side effect that has an intent and no outcome."""

    run_id: str
    seq: int
    tool: str
    args: dict[str, Any]
    idempotency_key: str
    owner: str | None
    started_at: datetime
    state: Literal["executing", "overdue", "doubt"]
    alive: bool
    """A process may still be executing it: one that is known to live, or one that is only out of touch."""
    fate: Fate | None = None
    """What is known of that process. An effect in doubt has none."""


@dataclass(frozen=True, slots=True)
class Overview:
    """The number of runs in every status and of open questions, and the effects in flight.

    A sub-agent's run is part of its root, and is not counted.
    A doubt that has become a question is counted in `questions`, and is no longer in `in_flight`.
    """

    counts: dict[Status, int]
    questions: int
    in_flight: list[InFlight]


@dataclass(frozen=True, slots=True)
class ToolStats:
    """`categories` counts the calls that have ended. The times are of their last attempts.

    A call that never reached its tool, as it was malformed or named an unknown one, counts as one failed attempt.
    """

    tool: str
    calls: int
    categories: dict[Category, int]
    failed_attempts: int
    duplicates: int
    median_ms: int | None
    p95_ms: int | None


@dataclass(frozen=True, slots=True)
class Names:
    """Suggestions for a filter by agent or by tool, each in alphabetical order."""

    agents: list[str]
    tools: list[str]


@dataclass(frozen=True, slots=True)
class Stats:
    """The tools of the newest `runs` runs, the most called first."""

    runs: int
    tools: list[ToolStats]
