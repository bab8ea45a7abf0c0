"""The values that the engine and the journal return to their callers. Import them from here for type annotations."""

import json
from dataclasses import dataclass, field, fields
from datetime import datetime
from decimal import Decimal
from typing import Any, Generic, Literal, NamedTuple, Protocol

from typing_extensions import TypeVar

from durable_agent import clock, forms

Category = Literal["ok", "transient", "permanent", "empty-result", "malformed", "unknown-tool", "not-run", "unknown"]
"""How a call ended.

    ok             The tool returned a result.
    transient      It failed in a way that may pass, and its attempts are used up.
    permanent      It failed in a way that another attempt would not fix.
    empty-result   It had nothing to return.
    malformed      The arguments were not valid, so the tool did not run.
    unknown-tool   There is no tool of that name.
    not-run        The call was denied, skipped or stopped, and had no effect.
    unknown        The call may have had an effect, but its result is not known.
"""
Reason = Literal["unknown-outcome", "approval", "repeat", "undo", "input"]
"""Why a question is asked.

    unknown-outcome   An effect is in doubt: nobody knows whether it happened.
    approval          A call needs approval before it runs.
    repeat            A call is, or may be, a duplicate of an earlier one.
    undo              There is a reason to hesitate before an effect is undone.
    input             A tool has asked a person something.
"""
Decision = Literal["done", "retry", "skip", "abandon", "approve", "deny", "answer"]
"""A person's answer to a question. `DECISIONS` says which ones each reason takes."""
Status = Literal["queued", "running", "crashed", "paused", "failed", "completed", "cancelled"]
"""The state of a run. An unfinished run that no live process holds is "queued" if a worker is to take it.

It is "crashed" if its process died or its caller left, and nothing has queued it again.
"""
Kind = Literal["agent", "workflow", "sub-agent", "tool"]
"""What a run executes. A run of kind "tool" is a single call with no model."""
RESUMABLE: tuple[Kind, ...] = ("agent", "workflow")
"""The kinds of run that a worker or a command can continue.

A sub-agent is continued by its parent, and a single call by the program that made it.
"""
Fate = Literal["alive", "dead", "lost"]
"""What is known of a process. One that is "lost" is out of touch with the journal, and may still act."""
Window = Literal["run", "thread", "cross-run"]
"""How far back a tool looks for duplicates: in the same run, in the same thread, or across runs."""
Message = dict[str, Any]
"""A message in the form of the Chat Completions API."""

Output = TypeVar("Output", default=str)
"""The type of a run's output."""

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
"""For each reason, the decisions that its questions take, and what each means in words for a person."""

COMPLETION = "complete"
"""The tool of the engine's own step that asks whether a workflow may complete without some recorded steps."""


class _AboutStep(Protocol):
    @property
    def tool(self) -> str: ...
    @property
    def step(self) -> str | None: ...


def is_completion(about: _AboutStep) -> bool:
    """Return True for the engine's own step that asks whether a workflow may complete, and for that question."""
    return about.tool == COMPLETION and str(about.step).startswith(f"({COMPLETION} ")


class CallRef(NamedTuple):
    """The address of a call: its run, and its position in that run.

    The model provider's call id cannot serve as one, because real models repeat it and omit it.
    """

    run_id: str
    seq: int


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts as the model provider reported them, and their price. Two of these can be added with `+`."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    """The part of `input_tokens` that the model provider had cached."""
    cost: Decimal | None = None
    """The price in US dollars, or None if it is not known. A sum is None if any of its parts is."""

    @property
    def total_tokens(self) -> int:
        """The input and output tokens together."""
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
    """How one call ended."""

    seq: int
    """The call's position in its run."""
    tool: str
    args: dict[str, Any]
    category: Category
    result: Any
    """What the tool returned, as a JSON value."""
    observation: str
    """The text that the model reads about the call."""
    attempts: int
    duplicate_of: CallRef | None
    """The earlier call whose effect this one reused instead of running the tool."""
    step: str | None = None
    """The call's name, if it is a step of a workflow."""
    proposed_args: dict[str, Any] | None = None
    """The original arguments, if a person replaced them with `args` when approving the call."""

    @property
    def usable(self) -> bool:
        """True if the call succeeded, which means that its category is "ok"."""
        return self.category == "ok"


@dataclass(frozen=True, slots=True)
class RunResult(Generic[Output]):
    """The result of a completed run."""

    run_id: str
    output: Output
    """The model's final answer, or the workflow's return value."""
    messages: list[Message]
    """The run's own messages, from its prompt to its answer. A workflow has none."""
    usage: Usage
    calls: list[ToolOutcome]


@dataclass(frozen=True, slots=True)
class Question:
    """A request for a person's decision, which pauses its run. Answer it with `Journal.resolve`."""

    id: int
    run_id: str
    seq: int
    """The position in the run of the call that the question is about."""
    agent: str | None
    thread_id: str | None
    tenant: str | None
    tool: str
    args: dict[str, Any]
    reason: Reason
    idempotency_key: str | None
    """For a doubt, the key that the attempt was given. Use it to look the effect up at the provider."""
    detail: str
    """Why the question is asked or, if the reason is "input", the question itself."""
    asked_at: datetime
    step: str | None = None
    """The name of the call, if it is a step of a workflow."""
    later_messages: int = field(default=0, compare=False)
    """How many messages the user has sent to the run since the call, or in later runs of its thread.

    For a call in a child run, the count starts at the root's call that led to the child.
    """
    damage: str | None = field(default=None, compare=False)
    """The error, if part of the question cannot be decrypted. `args` is then empty, and only "abandon" is accepted."""
    version: str = field(default="", compare=False)
    """A token for the question as it reads now. Pass it to `resolve`, which refuses the answer if it has changed.

    A new message from the user changes it too, since a late "STOP" changes what an answer means.
    """


@dataclass(frozen=True, slots=True)
class Wait:
    """A call that has paused its run until a result is delivered under `name`, or until the time `until`.

    If both are set, whichever comes first ends the wait.
    """

    run_id: str
    seq: int
    tool: str
    name: str | None
    until: datetime | None


@dataclass(frozen=True, slots=True)
class RunInfo:
    """The status and details of a run, as of the moment when it was read."""

    run_id: str
    status: Status
    agent: str | None
    thread_id: str | None
    tenant: str | None
    metadata: dict[str, Any]
    owner: str | None
    """The name of the process that holds the run, or that held it when it crashed."""
    error: str | None
    """Why the run failed or, after a cancellation with `undo=True`, what was undone."""
    created_at: datetime
    updated_at: datetime
    removed: Literal["pruned", "erased"] | None = None
    """Set if the run was pruned or erased, so that only a record of its id is left."""
    due_at: datetime | None = None
    """The time from which a worker will continue the run, if one is to."""
    title: str = ""
    """The start of the run's prompt, on one line."""
    kind: Kind = "agent"
    """A run of kind "tool" was started by `run_tool`."""
    parent_run_id: str | None = None
    """The run that started this one, if this is a sub-agent's run."""
    is_undoing: bool = False
    """True while a run that was cancelled with `undo=True` is being undone. Afterwards its status is "cancelled"."""
    forked_from: str | None = None
    """The run that this one was forked from."""
    forked_at: int | None = None
    """The position up to which a fork shares the history of the run that it was forked from."""
    damage: str | None = None
    """The error, if the run's title, metadata or error cannot be decrypted. Lists set this instead of raising."""

    @property
    def is_due(self) -> bool:
        """True if `due_at` has come, so that the run can go on without anybody's answer."""
        return bool(self.due_at and self.due_at <= clock.now())


@dataclass(frozen=True, slots=True)
class Attempt:
    """One execution of a call's tool."""

    call: int
    """The call's position in its run."""
    number: int
    """Which attempt of the call this is, counting from 1."""
    started_at: datetime
    after_backoff: bool
    """True if the attempt was made after waiting out the backoff from the one before it."""
    ending: Literal["returned", "failed", "in-doubt"] | None
    """How the attempt ended. It is None while the attempt runs, and stays None if its process died."""
    duration_ms: int | None


@dataclass(frozen=True, slots=True)
class Branch:
    """A run in a tree of sub-agents, whose root has depth 0. `usage` includes the runs below it."""

    run: RunInfo
    depth: int
    usage: Usage


@dataclass(frozen=True, slots=True)
class Removal:
    """What `prune` or `erase` removed, or would remove in a dry run."""

    runs: int = 0
    entries: int = 0
    """The number of prompts, replies and calls that leave the timeline."""
    calls_kept: int = 0
    """How many of those calls are kept because they hold a key or a doubt. `erase` keeps them without content."""
    cancelled: int = 0
    """The number of unfinished runs that `erase` cancels."""
    copies: int = 0
    """The number of entries in other runs from which `erase` removes a copy of the erased content."""
    forks: int = 0
    """How many of the runs are forks. `erase` removes a run's forks together with it."""

    def __add__(self, other: "Removal") -> "Removal":
        return Removal(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))


@dataclass(frozen=True, slots=True)
class Encryption:
    """What `Journal.encrypt` did."""

    before: Literal["plain", "old key", "same key"]
    """What the journal was encrypted with before the call."""
    rows: int
    """The number of the journal's rows that were rewritten."""
    receipts: int
    """The number of receipts that were encrypted in the database given as `receipts`."""
    guard_ids: int
    """The number of runs that guards made while the journal was plain. Their ids keep a plain hash of the arguments."""


@dataclass(frozen=True, slots=True)
class Release:
    """The audit record of one `Journal.release`. `run_id` and `seq` name the call whose key was released."""

    run_id: str
    seq: int
    tenant: str | None
    tool: str
    idempotency_key: str
    """The key that the provider saw. The next attempt gets a different one."""
    by: str | None
    note: str | None
    released_at: datetime


@dataclass(frozen=True, slots=True)
class TimelineEntry:
    """One entry of a run's timeline: a prompt, a model reply or a call. Fields that do not apply are None."""

    run_id: str
    seq: int
    kind: Literal["prompt", "model", "tool"]
    tool: str | None
    args: dict[str, Any] | None
    """A call's arguments with secrets hidden or, in the prompt of a workflow, the workflow's arguments."""
    status: Literal["done", "not-started", "started", "in-flight", "in-doubt", "awaiting-approval", "waiting"]
    """Where a call stands. It is "done" for a call that has ended in any way, and for every prompt and reply."""
    category: Category | None
    """How the call ended, or None while it is open."""
    content: str | None
    """The text of the prompt or the reply, or what the model reads about the call."""
    attempts: int | None
    started_at: datetime | None
    duration_ms: int | None
    usage: Usage | None
    """The tokens and cost of a model reply."""
    duplicate_of: CallRef | None = None
    """The earlier call whose effect this one reused instead of running the tool."""
    idempotency_key: str | None = None
    """The key that the last attempt of a side effect was given for its provider."""
    child_run_id: str | None = None
    """The sub-agent's run, if this is a call to a sub-agent."""
    step: str | None = None
    """The name of a workflow's step."""
    undo: Literal["undone", "standing", "unknown"] | None = None
    """What became of this call's effect when its run or block was undone. "unknown" means that nobody can tell."""
    undoes: CallRef | None = None
    """If this call is an undo, the call whose effect it takes back, in this run or in one below it."""
    proposed_args: dict[str, Any] | None = None
    """The original arguments, if a person replaced them with `args` when approving the call."""
    model: str | None = None
    """The model that gave this reply. It is None for a reply from a release that did not record models."""


@dataclass(frozen=True, slots=True)
class Origin:
    """The model, instructions and tools that produced the reply at `seq`, and later replies up to the next origin.

    The fields after `tools` say what changed since the previous origin, so they are empty in a run's first.
    """

    seq: int
    model: str
    host: str | None
    instructions: str
    """The instructions as sent, including those for the output type but without known credentials. They may be empty.
    """
    tools: list[dict[str, Any]]
    """A `name`, a `description` and a JSON schema of `parameters` for each tool."""
    has_new_model: bool = False
    has_new_instructions: bool = False
    tools_added: tuple[str, ...] = ()
    tools_removed: tuple[str, ...] = ()
    tools_altered: tuple[str, ...] = ()

    @property
    def instructions_id(self) -> str:
        """A short hash of the instructions, which is equal in all runs that had them."""
        return forms.digest(self.instructions)[:12]

    @property
    def tools_id(self) -> str:
        """A short hash of the tools' definitions, which is equal in all runs that had them."""
        return forms.digest(json.dumps(self.tools))[:12]


@dataclass(frozen=True, slots=True)
class Note:
    """Something that happened in a run besides its messages, such as a failed attempt, a pause, a decision or a crash.

    The keys of `data` depend on `kind`.
    """

    seq: int
    kind: str
    at: datetime
    data: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Evidence:
    """What a person needs to answer a question, and its answer if it has one."""

    question: Question
    decision: str | None
    """None while the question is open. Then it is a `Decision`, or "closed" if it stopped needing an answer."""
    decided_by: str | None
    decided_at: datetime | None
    call: TimelineEntry
    """The call that the question is about."""
    attempts: list[Note]
    """The notes of the call's failed attempts. An attempt whose process died leaves no note."""
    earlier: TimelineEntry | None
    """The other call that this one may be a duplicate of. If there are several, it is the likeliest to have acted."""
    executing: bool
    """True if an attempt may still be running, so that an answer such as "retry" would be refused."""
    waiting_runs: list[str]
    """The ids of the runs that wait for the answer."""


@dataclass(frozen=True, slots=True)
class InFlight:
    """A side effect whose intent is journaled and whose outcome is not."""

    run_id: str
    seq: int
    tool: str
    args: dict[str, Any]
    idempotency_key: str
    owner: str | None
    """The name of the process that is making the attempt."""
    started_at: datetime
    state: Literal["executing", "overdue", "doubt"]
    """"overdue" means that the attempt ran past its deadline, and "doubt" that it ended without a known outcome."""
    alive: bool
    """True if a process may still be executing the attempt: one that is known to be alive, or is only out of touch."""
    fate: Fate | None = None
    """What is known of that process. It is None for an effect in doubt."""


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
    """How one tool has fared."""

    tool: str
    calls: int
    categories: dict[Category, int]
    """The number of ended calls in each category."""
    failed_attempts: int
    """The number of failed attempts. A call that was malformed or named an unknown tool counts as one."""
    duplicates: int
    """The number of calls that reused an earlier call's effect."""
    median_ms: int | None
    """The median duration of the calls' last attempts. `p95_ms` is the 95th percentile of the same."""
    p95_ms: int | None


@dataclass(frozen=True, slots=True)
class Names:
    """Suggestions for a filter by agent or by tool, each in alphabetical order."""

    agents: list[str]
    tools: list[str]


@dataclass(frozen=True, slots=True)
class Stats:
    """Statistics for each tool over the newest `runs` runs, with the most called tool first."""

    runs: int
    tools: list[ToolStats]
