"""The journal's rows as Python values, and the lookups that find them. `tables.py` says what each column means."""

import json
from datetime import datetime
from typing import Any, Literal, NamedTuple

from durable_agent import clock, policy
from durable_agent.entries import CallEntry, Entry, NoteEntry, PromptEntry, ReplyEntry
from durable_agent.journal.schema.codec import Lookup, Source, Table, one_of
from durable_agent.records import CallRef, Kind, Reason
from durable_agent.repeats import Identity

UNRELATED_APPROVED, LIKENESS_APPROVED = 1, 2
"""The values of a call's `waived`, which records that a person has let a later call run in spite of this one.

The later call was a different one (1), or one that looks like a rewording of this one (2), which covers both.
"""


class Run(NamedTuple):
    """A row of `runs`."""

    run_id: str
    status: Literal["running", "paused", "failed", "completed", "cancelled"]
    kind: Kind
    agent: str | None
    tenant: str | None
    thread_id: str | None
    thread_key: str | None
    parent_run_id: str | None
    root_run_id: str | None
    metadata: str
    title: str | None
    search: str | None
    created_at: str
    updated_at: str
    owner: str | None = None
    epoch: int = 0
    last_seq: int = 0
    reply_seq: int = 0
    tools: str | None = None
    error: str | None = None
    had_deps: int = 0
    due_at: str | None = None
    due_at_once: int = 0
    crashes: int = 0
    failures: int = 0
    has_unknown: int = 0
    restored: int = 0
    stranded: int = 0
    asleep: int = 0
    undoing: int = 0
    unread: int = 0
    removed: Literal["pruned", "erased"] | None = None
    forked_from: str | None = None
    forked_at: int | None = None
    lineage: str | None = None

    @property
    def root(self) -> str:
        """The id of the top run of this run's tree, which is its own id unless it is a sub-agent's."""
        return self.root_run_id or self.run_id

    def has_news(self, now: str) -> bool:
        """Return whether this run, which had paused, has since been woken, resumed or cancelled."""
        return self.status != "paused" or bool(self.due_at and (self.due_at_once or self.due_at <= now))

    @property
    def is_over(self) -> bool:
        return self.status in ("completed", "cancelled")


class AttemptRow(NamedTuple):
    """A row of `attempts`."""

    run_id: str
    seq: int
    number: int
    started_at: str
    after_backoff: int = 0
    ending: Literal["returned", "failed", "in-doubt"] | None = None
    duration_ms: int | None = None


class EffectRow(NamedTuple):
    """A row of `work`: a `policy.Effect`, and what later calls are compared with to find duplicates."""

    key: str
    state: policy.State
    generation: int = 0
    attempt: int = 0
    run_id: str | None = None
    seq: int | None = None
    done_run_id: str | None = None
    done_seq: int | None = None
    doubted: int = 0
    first_at: str | None = None
    safe_until: str | None = None
    deadline: str | None = None
    ended_at: str | None = None
    owner: str | None = None
    why: str | None = None
    defaults: str | None = None
    scope: str = ""
    mark: int | None = None
    values_mark: int | None = None
    traits: str | None = None
    receipt: str | None = None

    @classmethod
    def of(cls, effect: policy.Effect, old: "EffectRow | None", identity: Identity | None) -> "EffectRow":
        """Return the row for an effect. The fields for finding duplicates come from `identity`, or else from `old`."""
        mark: int | None
        traits: str | None
        if identity:
            scope, mark, traits = old.scope if old else identity.window, identity.mark, identity.traits.encoded()
            values_mark = None if identity.values_marks[0] == mark else identity.values_marks[0]
        else:
            assert old
            scope, mark, values_mark, traits = old.scope, old.mark, old.values_mark, old.traits
        run_id, seq = effect.call or (None, None)
        done_run_id, done_seq = effect.done_by or (None, None)
        return cls(
            key=effect.key,
            state=effect.state,
            generation=effect.generation,
            attempt=effect.attempt,
            run_id=run_id,
            seq=seq,
            done_run_id=done_run_id,
            done_seq=done_seq,
            doubted=int(effect.doubted),
            first_at=_stamp(effect.first_at),
            safe_until=_stamp(effect.safe_until),
            deadline=_stamp(effect.deadline),
            ended_at=_stamp(effect.ended_at),
            owner=effect.owner,
            why=effect.why,
            defaults=effect.defaults,
            scope=scope,
            mark=mark,
            values_mark=values_mark,
            traits=traits,
            receipt=" ".join(effect.receipt) if effect.receipt else None,
        )

    @property
    def effect(self) -> policy.Effect:
        return policy.Effect(
            key=self.key,
            state=self.state,
            generation=self.generation,
            attempt=self.attempt,
            call=CallRef(self.run_id, self.seq or 0) if self.run_id else None,
            done_by=CallRef(self.done_run_id, self.done_seq or 0) if self.done_run_id else None,
            doubted=bool(self.doubted),
            first_at=clock.parse(self.first_at),
            safe_until=clock.parse(self.safe_until),
            deadline=clock.parse(self.deadline),
            ended_at=clock.parse(self.ended_at),
            owner=self.owner,
            why=self.why,
            defaults=self.defaults,
            receipt=policy.Receipt(*self.receipt.split(" ", 1)) if self.receipt else None,
        )


def _stamp(moment: datetime | None) -> str | None:
    return clock.stamp(moment) if moment else None


class QuestionRow(NamedTuple):
    """A row of `questions`."""

    id: int
    run_id: str
    seq: int
    reason: Reason
    detail: str
    asked_at: str
    effect: str | None = None
    idempotency_key: str | None = None
    covers: str | None = None
    decision: str | None = None
    message: str | None = None
    note: str | None = None
    decided_by: str | None = None
    decided_at: str | None = None
    announced: int = 0
    announcer: str | None = None

    @property
    def about(self) -> CallRef:
        return CallRef(self.run_id, self.seq)

    @property
    def covered(self) -> dict[str, Any]:
        """What an approval of this question settles. See `transitions/permissions.py`."""
        return dict(json.loads(self.covers or "{}"))

    @property
    def earlier_calls(self) -> list[CallRef]:
        """The earlier calls that the call in question may be repeating."""
        return [CallRef(run_id, seq) for run_id, seq, _ in self.covered.get("calls", ())]


class Message(NamedTuple):
    """A row of `entries` that holds a user's message. Outside `transitions/messages.py` it is read as a `NoteEntry`."""

    data: str
    id_hash: str | None
    """A hash of the id that the sender gave. The id itself is in `data`, where a query cannot see it if encrypted."""
    is_unread: int = 0
    kind: Literal["message"] = "message"
    run_id: str = ""
    seq: int = 0
    started_at: str | None = None


class Waiter(NamedTuple):
    """A row of `waiters`: a call that waits for the answer to a question."""

    run_id: str
    seq: int
    question_id: int


class WaitRow(NamedTuple):
    """A row of `waits`: a call that has paused its run to wait for a time, a result or a person's answer."""

    run_id: str
    seq: int
    root_run_id: str
    name: str | None
    until: str | None
    since: str
    result: str | None
    format: Literal["text", "json", "asked"] | None
    """The format of `result`, or "asked" if the call waits for a person's answer."""


class Delivery(NamedTuple):
    """A row of `deliveries`: a result from outside for the wait with this name."""

    run_id: str
    name: str
    delivered_at: str
    result: str | None
    format: Literal["text", "json", "passed-on"] | None
    """The format of `result`, or "passed-on" if it has moved to a sub-agent. The row stays to refuse a second one."""


class UnsharedCall(NamedTuple):
    """A row of `unshared_calls`: a side effect of a related fork, which the history of `run_id` does not show."""

    run_id: str
    call_run_id: str
    call_seq: int
    tool: str
    waived: int = 0
    reused: int = 0

    @property
    def ref(self) -> CallRef:
        return CallRef(self.call_run_id, self.call_seq)


class ReleaseRow(NamedTuple):
    """A row of `releases`: the record that an operator released an effect's key."""

    run_id: str
    seq: int
    tenant: str | None
    tool: str
    idempotency_key: str
    released_by: str | None
    note: str | None
    released_at: str


class TextRow(NamedTuple):
    """A row of `origins` that holds a text: an agent's instructions or its tools' schemas."""

    digest: str
    content: str


class OriginRow(NamedTuple):
    """A row of `origins` that says what produced a reply: a model, its host, and the digests of two texts."""

    digest: str
    model: str
    host: str | None
    instructions: str
    schemas: str


_PLACE = ("run_id", "seq")
RUNS = Table("runs", "r", Run, ("run_id",), content=("metadata", "title", "search", "error"), keeps_order=True)
EFFECTS = Table(
    "work",
    "w",
    EffectRow,
    ("key",),
    content=("why", "defaults", "traits"),
    hashes=("key",),
    marks=("mark", "values_mark"),
)
PROMPTS = Table("entries", "e", PromptEntry, _PLACE, head=RUNS, content=("content", "data"))
REPLIES = Table("entries", "e", ReplyEntry, _PLACE, head=RUNS, content=("content", "data"), hashes=("origin",))
NOTES = Table("entries", "e", NoteEntry, _PLACE, head=RUNS, content=("data",))
MESSAGES = Table(
    "entries",
    "e",
    Message,
    _PLACE,
    head=RUNS,
    content=("data",),
    hashes=("id_hash",),
    columns={"id_hash": "origin", "is_unread": "waiting"},
)
CALLS = Table(
    "entries",
    "e",
    CallEntry,
    _PLACE,
    head=RUNS,
    content=("args", "content", "data", "defaults", "unreadable", "step", "blocks", "received", "proposed", "secrets"),
    hashes=("effect",),
    marks=("undo_mark", "undo_near"),
    columns={"effect": "work"},
    where="e.kind = 'tool'",
    is_open=lambda call: not call.category,
)
ATTEMPTS = Table("attempts", "a", AttemptRow, (*_PLACE, "number"), head=RUNS, is_open=lambda row: not row.ending)
QUESTIONS = Table(
    "questions",
    "q",
    QuestionRow,
    ("run_id", "id"),
    head=RUNS,
    content=("detail", "covers", "message", "note", "idempotency_key"),
    hashes=("effect",),
    columns={"effect": "work"},
)
WAITERS = Table("waiters", "waiter", Waiter, (*_PLACE, "question_id"), head=RUNS)
WAITS = Table("waits", "wait", WaitRow, _PLACE, head=RUNS, content=("result",))
DELIVERIES = Table("deliveries", "d", Delivery, ("run_id", "name"), head=RUNS, content=("result",))
UNSHARED = Table("unshared_calls", "u", UnsharedCall, ("run_id", "call_run_id", "call_seq"), head=RUNS)
RELEASES = Table(
    "releases", "x", ReleaseRow, (*_PLACE, "idempotency_key"), head=RUNS, content=("note",), hashes=("idempotency_key",)
)
TEXTS = Table("origins", "t", TextRow, ("digest",), content=("content",), hashes=("digest",), is_shared=True)
ORIGINS = Table("origins", "o", OriginRow, ("digest",), hashes=("digest", "instructions", "schemas"), is_shared=True)

_TABLES: tuple[Table[Any], ...] = (
    *(RUNS, EFFECTS, PROMPTS, REPLIES, NOTES, MESSAGES, CALLS, ATTEMPTS),
    *(QUESTIONS, WAITERS, WAITS, DELIVERIES, UNSHARED, RELEASES),
    *(TEXTS, ORIGINS),
)
TABLE_OF = {table.row: table for table in _TABLES}
SEALED_NAMES = {
    f"{table.alias}.{table.column(field)}" for table in _TABLES for field in (*table.content, *table.hashes)
}
"""The columns that are encrypted in an encrypted journal, by the names under which a query selects them."""
ENTRIES: Source[Entry] = one_of({"prompt": PROMPTS, "model": REPLIES, "tool": CALLS}, NOTES)
IS_HISTORY = "e.kind IN ('prompt', 'model', 'tool', 'compaction', 'omission', 'output')"
"""The condition for the entries from which a model's history, or a run's result, is made."""

CHILDREN = Lookup(RUNS, "parent_run_id")
THREAD_HOLDERS = Lookup(
    RUNS,
    "thread_key",
    where="r.owner IS NOT NULL AND r.kind IN ('agent', 'workflow')",
    test=lambda run: run.owner and run.kind in ("agent", "workflow"),
    locked="thread",
)
THREAD_HISTORY = Lookup(
    RUNS,
    "thread_key",
    where="r.removed IS NULL AND r.kind = 'agent'",
    test=lambda run: not run.removed and run.kind == "agent",
    limit=1,
    locked="thread",
)
LINEAGE = Lookup(RUNS, "lineage", where="r.root_run_id IS NULL", test=lambda run: not run.root_run_id, locked="lineage")
THREAD_ROOTS = Lookup(
    RUNS,
    "thread_key",
    where="r.root_run_id IS NULL AND r.removed IS NULL",
    test=lambda run: not (run.root_run_id or run.removed),
    locked="thread",
)
THREAD_ORIGINALS = Lookup(
    RUNS,
    "thread_key",
    # `test` cannot see the forks, so it may let through a run that has none. That is harmless, since such a run's list
    # of unshared calls is empty.
    where="""r.lineage = r.run_id AND r.removed IS NULL
        AND EXISTS (SELECT 1 FROM runs f WHERE f.lineage = r.run_id AND f.forked_from IS NOT NULL)""",
    test=lambda run: run.lineage == run.run_id and not run.removed,
    locked="thread",
)
UNSHARED_OF_RUN = Lookup(UNSHARED, "run_id")
UNSHARED_IN_FORCE = Lookup(
    UNSHARED, "run_id", where=f"u.waived < {LIKENESS_APPROVED}", test=lambda row: row.waived < LIKENESS_APPROVED
)
FIRST_REUSED = Lookup(UNSHARED, "run_id", "tool", where="u.reused = 1", test=lambda row: row.reused, limit=1)
PROMPTS_OF_RUN = Lookup(PROMPTS, "run_id", where="e.kind = 'prompt'")
REPLIES_OF_RUN = Lookup(REPLIES, "run_id", where="e.kind = 'model'")
CALLS_OF_RUN = Lookup(CALLS, "run_id", where="e.kind = 'tool'")
HISTORY_NOTES = Lookup(
    NOTES,
    "run_id",
    where="e.kind IN ('compaction', 'omission')",
    test=lambda note: note.kind in ("compaction", "omission"),
)
EFFECTS_BY_MARK = Lookup(EFFECTS, "mark", locked="mark")
SOME_EFFECTS_BY_MARK = Lookup(EFFECTS, "mark", locked="mark", limit=100)
EFFECTS_BY_VALUES = Lookup(EFFECTS, "values_mark", locked="mark")
OPEN_CALLS = Lookup(CALLS, "run_id", where="e.kind = 'tool' AND e.category IS NULL", test=CALLS.is_open)
OPEN_CALLS_FOR_EFFECT = Lookup(
    CALLS,
    "effect",
    # No index leads from an effect to its calls, so the search starts from the runs that can have any.
    where="""e.category IS NULL
        AND e.run_id IN (SELECT run_id FROM runs WHERE status IN ('running', 'paused', 'failed'))""",
    test=CALLS.is_open,
)
CALLS_BY_UNDO_MARK = Lookup(CALLS, "undo_mark", locked="mark")
CALLS_BY_UNDO_NEAR = Lookup(CALLS, "undo_near", locked="mark")
MESSAGES_OF_RUN = Lookup(MESSAGES, "run_id", where="e.kind = 'message'")
MESSAGE_BY_ID = Lookup(MESSAGES, "run_id", "id_hash", where="e.kind = 'message'")
UNREAD_MESSAGES = Lookup(MESSAGES, "run_id", where="e.kind = 'message' AND e.waiting = 1", test=lambda m: m.is_unread)
QUESTION_BY_ID = Lookup(QUESTIONS, "id")
QUESTIONS_OF_CALL = Lookup(QUESTIONS, *_PLACE)
OPEN_QUESTIONS = Lookup(QUESTIONS, "run_id", where="q.decision IS NULL", test=lambda asked: not asked.decision)
APPROVALS = Lookup(QUESTIONS, "run_id", where="q.decision = 'approve'", test=lambda asked: asked.decision == "approve")
DENIALS = Lookup(QUESTIONS, "run_id", where="q.decision = 'deny'", test=lambda asked: asked.decision == "deny")
WAITERS_OF_RUN = Lookup(WAITERS, "run_id")
WAITERS_OF_QUESTION = Lookup(WAITERS, "question_id")
WAITS_IN_TREE = Lookup(WAITS, "root_run_id", "name")
WAITS_NAMED = Lookup(WAITS, "run_id", "name")
