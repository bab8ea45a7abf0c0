"""Transitions of a whole run: taking it, and letting it go."""

import json
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from durable_agent import clock
from durable_agent.errors import InvalidInputError, RunConflictError
from durable_agent.journal.queries import lookups
from durable_agent.journal.schema import labels
from durable_agent.journal.storage.db import Db
from durable_agent.journal.transitions import calls, cancellations, family, precedents, rows, schedule
from durable_agent.journal.transitions.calls import Turn
from durable_agent.journal.transitions.family import Spent
from durable_agent.journal.transitions.rows import Tenure
from durable_agent.records import CallRef
from durable_agent.text import storable
from durable_agent.tools.retry import Retry
from durable_agent.transcript import Entry, Unseen, arguments_of


class Parent(NamedTuple):
    """The call that a sub-agent's run answers."""

    tenure: Tenure
    seq: int
    root_run_id: str
    call_data: str
    """The call's `data` once this run is its child."""


class RunSpec(NamedTuple):
    """What a caller says about a run. To resume one, the id and the tenant are enough."""

    run_id: str
    prompt: Entry | None
    agent: str | None
    thread_id: str | None
    tenant: str | None
    metadata: str
    thread_tool: str | None
    """A tool whose window is the thread, so that the run must have one."""
    only_if_due: bool = False
    """From a worker, which may find that another has been quicker."""
    parent: Parent | None = None
    direct: bool = False
    """One call, with no model."""
    is_guarded: bool = False
    """The one call comes from the model of another framework."""
    has_deps: bool = False
    unseen: Sequence[Unseen] = ()
    """The calls that the model behind this run has not seen finish, as far as the caller knows of them."""
    beside: Container[str] = ()
    """The runs that were asked for in the same reply as this one, and so are not what it repeats."""
    released_meanings: Sequence[str] = ()
    """What format 1 may have recorded as the meaning of a direct call."""

    @property
    def kind(self) -> str:
        return "sub-agent" if self.parent else "tool" if self.direct else "agent"


class Claim(NamedTuple):
    """A run as it stands. It has no lease if it is completed."""

    tenure: Tenure | None
    entries: list[Entry]
    thread_id: str | None = None
    metadata: dict[str, Any] = {}  # noqa: RUF012 - never changed
    earlier: Sequence[Entry] = ()
    below: Spent = Spent()
    """By its sub-agents."""
    estimated_tokens: int = 0
    """What the providers of the run and its sub-agents did not count."""
    had_deps: bool = False
    unseen: Sequence[Unseen] = ()
    """The calls that the run's model is not shown as finished."""
    restored: int = 0
    has_format_1: bool = False


class Busy(NamedTuple):
    """A live process is executing this run, or another of its thread."""

    run_id: str
    owner: str


class _Row(NamedTuple):
    id: int
    status: str
    agent: str | None
    thread_id: str | None
    tenant: str | None
    metadata: str
    owner: str | None
    epoch: int
    removed: str | None
    due_at: str | None
    kind: str
    parent_run_id: str | None
    had_deps: int
    stranded: int


_ROW = ", ".join(_Row._fields)


def claim(db: Db, spec: RunSpec) -> Claim | Busy:
    if spec.parent:
        rows.fence(db, spec.parent.tenure)
    row = _find(db, spec)
    if not row:
        prompt = _prompt_of(spec)
        if busy := _thread_holder(db, spec, spec.thread_id):
            return busy
        claimed = _claimed(db, spec, 1, _create(db, spec, prompt, db.backend.owner), [prompt], is_new=True)
        return claimed._replace(had_deps=spec.has_deps)
    is_due = (row.due_at and row.due_at <= clock.stamp()) or (row.stranded and row.status == "failed")
    if spec.only_if_due and not is_due:
        return Busy(spec.run_id, row.owner or "nobody")
    if row.status == "completed":
        return completed(db, spec.run_id)
    if row.owner and db.backend.is_alive(db, row.owner):
        return Busy(spec.run_id, row.owner)
    if busy := _thread_holder(db, spec, row.thread_id):
        return busy
    db.run(
        """UPDATE runs SET status = 'running', owner = :owner, epoch = epoch + 1, error = NULL, due_at = NULL
        WHERE run_id = :run_id""",
        run_id=spec.run_id,
        owner=db.backend.owner,
    )
    if row.epoch:
        db.run("DELETE FROM waiters WHERE run_id = :run_id", run_id=spec.run_id)
        after = row.status if row.status != "running" else "queued" if row.due_at else "crashed"
        rows.note(db, spec.run_id, "resumed", owner=db.backend.owner, after=after)
    spec = spec._replace(thread_id=row.thread_id, metadata=row.metadata)
    claimed = _claimed(db, spec, row.epoch + 1, row.id, rows.load_entries(db, spec.run_id))
    return claimed._replace(had_deps=bool(row.had_deps))


def completed(db: Db, run_id: str) -> Claim:
    entries = rows.load_entries(db, run_id)
    return Claim(None, entries, below=_below(db, run_id, entries))


def note_deps(db: Db, run_id: str) -> None:
    db.run("UPDATE runs SET had_deps = 1 WHERE run_id = :run_id", run_id=run_id)


def submit(db: Db, spec: RunSpec) -> None:
    """Journal a run for a worker to take."""
    row = _find(db, spec)
    if not row:
        _create(db, spec, _prompt_of(spec), None)
    elif spec.only_if_due:
        return  # A message that is delivered again asks for no other try.
    elif row.status in ("paused", "failed") or (row.status == "running" and not row.owner):
        sql = "UPDATE runs SET agent = :agent, due_at = :now, due_at_once = 1 WHERE run_id = :run_id"
        db.run(sql, run_id=spec.run_id, agent=spec.agent, now=clock.stamp())
    elif row.status == "running" and not row.agent:
        db.run("UPDATE runs SET agent = :agent WHERE run_id = :run_id", run_id=spec.run_id, agent=spec.agent)


def _find(db: Db, spec: RunSpec) -> _Row | None:
    """The run, if it is the one that the caller means and can still give a result."""
    found = db.one(f"SELECT {_ROW} FROM runs WHERE run_id = :run_id", run_id=spec.run_id)
    if not found:
        return None
    row = _Row._make(found)
    if row.removed and spec.tenant == row.tenant:
        raise RunConflictError(
            f"Run {spec.run_id!r} was {row.status} and has been {row.removed}, so it is neither replayed nor run "
            "again. Use a new id for new work."
        )
    prompt = rows.load_call(db, CallRef(spec.run_id, 1)) if spec.prompt and not row.removed else None
    agent = spec.agent if row.agent else None
    said = ((agent, row.agent), (spec.thread_id, row.thread_id), _gists(spec, prompt))
    parent = spec.parent and spec.parent.tenure.run_id
    if spec.tenant == row.tenant and row.parent_run_id and not parent:
        root = family.root(db, spec.run_id)
        raise RunConflictError(f"Run {spec.run_id!r} is a sub-agent's. Resume {root!r}, which runs it.")
    if (spec.tenant, spec.kind, parent) != (row.tenant, row.kind, row.parent_run_id) or any(
        given is not None and given != stored for given, stored in said
    ):
        raise RunConflictError(
            f"Run id {spec.run_id!r} already names other work: its prompt, call, thread, tenant or agent differs. "
            "Use a new id for new work; to resume, pass the same tenant and leave the prompt out."
        )
    if row.status == "cancelled":
        raise rows.cancelled(spec.run_id)
    if row.agent and not spec.agent and row.status != "completed":
        raise RunConflictError(
            f"Run {spec.run_id!r} was started by the agent {row.agent!r}, and other tools might drop its open calls. "
            f"Resume it with Agent(name={row.agent!r}, ...)."
        )
    if row.status != "completed" and not spec.only_if_due:
        check_thread(spec._replace(thread_id=row.thread_id))
    return row


def _prompt_of(spec: RunSpec) -> Entry:
    if spec.prompt is None:
        raise lookups.no_such_run(spec.run_id, "Give a prompt to start it.")
    return spec.prompt


def check_thread(spec: RunSpec) -> None:
    if spec.thread_tool and spec.thread_id is None:
        raise InvalidInputError(
            f'Tool {spec.thread_tool!r} has idempotency_window="thread", but the run has no thread_id. '
            "Give it one, or choose another window."
        )


def complete(db: Db, tenure: Tenure, answer: Turn | None) -> list[Entry]:
    if answer:
        placed, _ = calls.record_reply(db, tenure, answer, ())
    else:
        placed = []
        rows.fence(db, tenure)
    let_go(db, tenure.run_id, "completed", None)
    return placed


def reject(db: Db, tenure: Tenure, answer: Turn, feedback: Entry) -> list[Entry]:
    """An answer of the wrong type, and what the model is told about it."""
    placed, _ = calls.record_reply(db, tenure, answer, ())
    return [*placed, append(db, tenure, feedback)]


def append(db: Db, tenure: Tenure, entry: Entry) -> Entry:
    """Add words for the model, or a compaction."""
    rows.fence(db, tenure)
    now = clock.stamp()
    placed = entry._replace(seq=rows.next_seq(db, tenure.run_id))
    rows.insert(db, tenure.run_id, placed, now)
    return placed


def release(
    db: Db, tenure: Tenure, error: str | None, retry: Retry | None, retry_after: float = 0, stranded: bool = False
) -> None:
    """Let go of a run that failed or, with no error, whose caller left. With `retry`, a worker is to continue it.

    A `stranded` run is one that this version of its agent cannot continue.
    """
    row = db.one("SELECT status FROM runs WHERE run_id = :run_id AND epoch = :epoch", **tenure._asdict())
    if row and row[0] == "running":
        passing = {"transient": True} if error and retry else {}
        let_go(db, tenure.run_id, "failed" if error else "running", error and storable(error), **passing)
        if stranded:
            db.run("UPDATE runs SET stranded = 1 WHERE run_id = :run_id", run_id=tenure.run_id)
        elif retry and error:
            schedule.retry_later(db, tenure.run_id, retry, retry_after)
        elif retry:
            schedule.make_due(db, tenure.run_id, clock.stamp())
    elif row and row[0] == "cancelled":
        db.run("UPDATE runs SET owner = NULL WHERE run_id = :run_id", run_id=tenure.run_id)
        cancellations.ask_about_doubts(db, tenure.run_id)


def _create(db: Db, spec: RunSpec, prompt: Entry, owner: str | None) -> int:
    """Without an owner, it is queued."""
    if spec.thread_id and prompt.data and "history" in json.loads(prompt.data):
        sql = "SELECT 1 FROM runs WHERE thread_key = :key AND removed IS NULL AND kind = 'agent' LIMIT 1"
        if db.one(sql, key=lookups.thread_key(spec.tenant, spec.thread_id)):
            raise InvalidInputError(
                f"Thread {spec.thread_id!r} has a history already. Pass history only to a thread's first run."
            )
    now = clock.stamp()
    (position,) = db.one(
        """INSERT INTO runs (run_id, status, agent, thread_id, tenant, metadata, owner, created_at, updated_at,
            thread_key, epoch, last_seq, due_at, title, search, kind, parent_run_id, root_run_id,
            due_at_once, had_deps)
        VALUES (:run_id, 'running', :agent, :thread_id, :tenant, :metadata, :owner, :now, :now, :thread_key,
            :epoch, 1, :due_at, :title, :search, :kind, :parent, :root, 1, :had_deps)
        RETURNING id""",
        run_id=spec.run_id,
        agent=spec.agent,
        thread_id=spec.thread_id,
        tenant=spec.tenant,
        metadata=spec.metadata,
        owner=owner,
        kind=spec.kind,
        parent=spec.parent and spec.parent.tenure.run_id,
        root=spec.parent and spec.parent.root_run_id,
        epoch=1 if owner else 0,
        had_deps=int(spec.has_deps),
        due_at=None if owner else now,
        now=now,
        thread_key=lookups.thread_key(spec.tenant, spec.thread_id),
        **labels.of_new_run(spec.run_id, spec.thread_id, spec.metadata, prompt),
    )
    rows.insert(db, spec.run_id, prompt, now)
    if spec.parent:
        sql = "UPDATE entries SET data = :data WHERE run_id = :run_id AND seq = :seq"
        db.run(sql, data=spec.parent.call_data, run_id=spec.parent.tenure.run_id, seq=spec.parent.seq)
    return int(position)


def _gists(spec: RunSpec, stored: Entry | None) -> tuple[object, object]:
    """A direct call's arguments may be spelt in another way, or may mean something else to a new deploy."""
    given = spec.prompt
    first, second = (json.loads(prompt.data or "{}").get("meaning") if prompt else None for prompt in (given, stored))
    return (None, None) if first and second in (first, *spec.released_meanings) else (_gist(given), _gist(stored))


def _gist(prompt: Entry | None) -> tuple[object, ...] | None:
    """A history need not be passed again with its prompt."""
    data = json.loads(prompt.data) if prompt and prompt.data else {}
    return prompt and (prompt.content, data.get("parts"), arguments_of(data.get("args", "{}")))


def _claimed(db: Db, spec: RunSpec, epoch: int, position: int, entries: list[Entry], is_new: bool = False) -> Claim:
    in_chat = spec.thread_id and spec.kind == "agent"
    earlier = lookups.thread_entries(db, spec.tenant, str(spec.thread_id), before=position) if in_chat else ()
    marked = [entry for entry in entries[1:] if entry.data]
    below, estimated = _below(db, spec.run_id, marked), lookups.estimated_tokens(db, spec.run_id) if marked else 0
    tenure = Tenure(spec.run_id, epoch)
    claimed = Claim(tenure, entries, spec.thread_id, json.loads(spec.metadata), earlier, below, estimated)
    return _in_context(db, spec, claimed._replace(has_format_1=precedents.has_format_1(db)), is_new)


def _in_context(db: Db, spec: RunSpec, claimed: Claim, is_new: bool) -> Claim:
    """Add what the run's calls must be judged against: the rest of its thread and tree, and a restored backup."""
    root = spec.parent.root_run_id if spec.parent else spec.run_id
    thread, unseen = lookups.thread_key(spec.tenant, spec.thread_id), list(spec.unseen)
    if is_new and not (spec.parent or thread):
        return claimed._replace(unseen=unseen)
    sql = "SELECT id, has_unknown, restored FROM runs WHERE run_id = :run_id"
    position, has_unknown, restored = db.one(sql, run_id=root)
    if thread or has_unknown or claimed.below.steps:
        found = precedents.unseen_by(db, root, position, thread, has_model=not spec.direct)
        unseen += [call for call in found if call.why == "abandoned" or call.run_id not in spec.beside]
    if thread and not spec.direct and (spec.parent or not is_new):
        unseen += precedents.later_in_thread(db, position, thread)
    return claimed._replace(unseen=unseen, restored=restored)


def _below(db: Db, run_id: str, entries: list[Entry]) -> Spent:
    return family.spent_below(db, run_id) if any(entry.data and entry.child for entry in entries) else Spent()


def _thread_holder(db: Db, spec: RunSpec, thread_id: str | None) -> Busy | None:
    if thread_id is None or spec.kind != "agent":
        return None
    sql = "SELECT run_id, owner FROM runs WHERE thread_key = :key AND owner IS NOT NULL AND kind = 'agent'"
    holders = db.all(sql, key=lookups.thread_key(spec.tenant, thread_id))
    return next((Busy(run_id, owner) for run_id, owner in holders if db.backend.is_alive(db, owner)), None)


def let_go(db: Db, run_id: str, status: str, error: str | None, **data: Any) -> None:
    # Unless its caller left, the run came to a stop of its own, with code that could continue it.
    cleared = "" if status == "running" else ", crashes = 0, stranded = 0"
    sql = f"UPDATE runs SET status = :status, error = :error, owner = NULL{cleared} WHERE run_id = :run_id"
    db.run(sql, run_id=run_id, status=status, error=error)
    rows.note(
        db, run_id, "interrupted" if status == "running" else status, **data, **({"error": error} if error else {})
    )
