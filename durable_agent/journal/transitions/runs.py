"""Transitions of a whole run: creating it, taking ownership of it, and letting it go. Start at `claim`."""

import json
from collections.abc import Container, Sequence
from typing import Any, Literal, NamedTuple

from durable_agent.entries import Entry, PromptEntry, Unseen
from durable_agent.errors import InvalidInputError, RunConflictError
from durable_agent.journal.queries import history, lookups
from durable_agent.journal.queries.history import Spent
from durable_agent.journal.schema import labels
from durable_agent.journal.schema.damage import DamagedValueError
from durable_agent.journal.schema.rows import PROMPTS, RUNS, THREAD_HISTORY, THREAD_HOLDERS, THREAD_ORIGINALS, Run
from durable_agent.journal.storage.batch import afterwards
from durable_agent.journal.storage.db import Db
from durable_agent.journal.storage.transaction import Transaction, overlooks_damage
from durable_agent.journal.transitions import calls, cancellations, entries, family, messages, questions, schedule
from durable_agent.journal.transitions.calls import Turn
from durable_agent.journal.transitions.entries import E, Tenure
from durable_agent.records import RESUMABLE, CallRef, Kind
from durable_agent.tools.retry import Retry
from durable_agent.transcript import arguments_of


class Parent(NamedTuple):
    """The call that a sub-agent's run answers."""

    tenure: Tenure
    seq: int
    root_run_id: str
    """The run whose "run" window the sub-agent shares. Below a fork, that is the original and not the fork."""

    @property
    def call(self) -> CallRef:
        return CallRef(self.tenure.run_id, self.seq)


class RunSpec(NamedTuple):
    """What a caller says about a run. To resume one, the id and the tenant are enough."""

    run_id: str
    prompt: PromptEntry | None
    agent: str | None
    thread_id: str | None
    tenant: str | None
    metadata: str
    thread_tool: str | None
    """The name of a tool whose window is the thread, if there is one. The run must then have a thread."""
    only_if_due: bool = False
    """True to leave an existing run alone unless it is due. A worker sets it, as another may have been quicker."""
    parent: Parent | None = None
    direct: bool = False
    """True if the run is a single call, with no model."""
    is_guarded: bool = False
    """True if that single call comes from the model of another framework."""
    has_deps: bool = False
    unseen: Sequence[Unseen] = ()
    """The calls that the model behind this run has not seen finish, as far as the caller knows of them."""
    beside: Container[str] = ()
    """The runs that were asked for in the same reply as this one, and that it therefore cannot be repeating."""
    released_meanings: Sequence[str] = ()
    """The digests that format 1 may have recorded as the `meaning` of this single call's arguments."""
    is_workflow: bool = False
    is_prompt_implied: bool = False
    """True if the caller gave no prompt. `prompt` then starts a new run, and is not compared with an existing one's."""

    @property
    def has_model(self) -> bool:
        return not (self.direct or self.is_workflow)

    @property
    def kind(self) -> Kind:
        return "sub-agent" if self.parent else "tool" if self.direct else "workflow" if self.is_workflow else "agent"


class Claim(NamedTuple):
    """A run that a process has taken, with all that it needs to continue it. A completed run has no `tenure`."""

    tenure: Tenure | None
    entries: list[Entry]
    thread_id: str | None = None
    metadata: dict[str, Any] = {}  # noqa: RUF012 - never changed
    earlier: Sequence[Entry] = ()
    """The history of the earlier runs in the thread."""
    below: Spent = Spent()
    """What the run's sub-agents have spent."""
    had_deps: bool = False
    unseen: Sequence[Unseen] = ()
    """The calls that the run's model is not shown as finished."""
    restored: int = 0
    has_format_1: bool = False
    is_step: bool = False
    """True if the run is a step of a workflow."""
    lineage: str | None = None
    """If the run is a fork or has one, the id of the original run, whose "run" window they share."""
    forked_from: str | None = None
    forked_at: int = 0
    """The entries up to this position are copies, for which the run has spent nothing."""
    damage: DamagedValueError | None = None
    """Why the run's history cannot be read. The owner fails the run with this error, so that a person hears of it."""


class Busy(NamedTuple):
    """A live process is executing this run, or another of its thread."""

    run_id: str
    owner: str


def claim(tx: Transaction, spec: RunSpec) -> Claim | Busy:
    """Create the run or take ownership of it, and return its history. Return `Busy` if it cannot be taken now."""
    if spec.parent:
        # The engine knows the thread in which the parent's effects count, but a fork and its children are outside it.
        spec = spec._replace(thread_id=entries.fence(tx, spec.parent.tenure).thread_id)
    run = _find(tx, spec)
    if not run:
        prompt = _prompt_of(spec)
        return _thread_holder(tx, spec, spec.thread_id) or _claimed(tx, spec, *create(tx, spec, prompt, tx.owner))
    is_due = (run.due_at and run.due_at <= tx.stamp) or (run.stranded and run.status == "failed")
    if spec.only_if_due and not is_due:
        return Busy(run.run_id, run.owner or "nobody")
    if run.status == "completed":
        return afterwards(lambda db: completed(db, spec.run_id))
    if run.owner and tx.is_alive(run.owner):
        return Busy(run.run_id, run.owner)
    if busy := _thread_holder(tx, spec, run.thread_id):
        return busy
    if run.epoch:
        family.rouse(tx, run)
        questions.stop_waiting(tx, run.run_id)
        after = run.status if run.status != "running" else "queued" if run.due_at else "crashed"
        entries.note(tx, run.run_id, "resumed", owner=tx.owner, after=after)
    run = tx.update(run, status="running", owner=tx.owner, epoch=run.epoch + 1, error=None, due_at=None)
    return _claimed(tx, spec, run, None)


def completed(db: Db, run_id: str) -> Claim:
    found = history.entries(db, run_id)
    return Claim(None, found, below=history.spent_below(db, run_id, found))


def _claimed(tx: Transaction, spec: RunSpec, run: Run, prompt: PromptEntry | None) -> Claim:
    """Build the claim, with the earlier calls that the run's calls must be compared with.

    `prompt` is given for a run that was just created, which has no other entry to load.
    """
    root = entries.run_of(tx, run.root)
    home = family.home(tx, root)
    claimed = Claim(
        Tenure(run.run_id, run.epoch, bool(run.undoing), run.last_seq),
        [prompt] if prompt else [],
        home.thread_id,
        json.loads(root.metadata),
        had_deps=bool(run.had_deps),
        unseen=spec.unseen,
        restored=root.restored,
        has_format_1=tx.has_format_1,
        is_step=bool(spec.parent and entries.call_at(tx, spec.parent.call).step),
        lineage=run.lineage,
        forked_from=run.forked_from,
        forked_at=run.forked_at or 0,
    )

    def with_past(db: Db) -> Claim:
        is_loop = spec.has_model and not run.undoing
        found = claimed.entries or (history.for_model(db, run) if is_loop else history.entries(db, run.run_id))
        below, unseen = history.spent_below(db, run.run_id, found), list(spec.unseen)
        if home.thread_key or root.has_unknown or below.steps:
            viewers = (root, home) if home.thread_key and root.forked_from else (root,)
            others = (call for viewer in viewers for call in history.unseen_by(db, viewer, has_model=spec.has_model))
            unseen += [call for call in others if call.why == "abandoned" or call.run_id not in spec.beside]
        if home.thread_key and spec.has_model and (spec.parent or not prompt):
            unseen += history.later_in_thread(db, home)
        earlier = history.of_thread(db, home.thread_key, home.run_id) if home.thread_key and run.kind == "agent" else ()
        return claimed._replace(entries=found, earlier=earlier, below=below, unseen=unseen)

    def with_past_or_damage(db: Db) -> Claim:
        try:
            return with_past(db)
        except DamagedValueError as error:
            return claimed._replace(damage=error)

    return claimed if prompt and not (home.thread_key or root.has_unknown) else afterwards(with_past_or_damage)


def note_deps(tx: Transaction, run_id: str) -> None:
    """Record that a caller has given the run deps."""
    tx.update(entries.run_of(tx, run_id), had_deps=1)


def submit(tx: Transaction, spec: RunSpec) -> None:
    """Queue a run for a worker: create it, or make it due if it has stopped unfinished."""
    run = _find(tx, spec)
    if not run:
        create(tx, spec, _prompt_of(spec), None)
    elif spec.only_if_due:
        return  # A queue's redelivery of the same task is not a request for another try.
    elif run.status in ("paused", "failed") or (run.status == "running" and not run.owner):
        family.rouse(tx, run)
        family.make_due(tx, tx.update(run, agent=spec.agent), tx.stamp)
    elif run.status == "running" and not run.agent:
        tx.update(run, agent=spec.agent)


def _find(tx: Transaction, spec: RunSpec) -> Run | None:
    """Return the stored run, or None if there is none. Raise if it is other work, or cannot give a result any more."""
    is_known = spec.only_if_due or (spec.parent and entries.call_at(tx, spec.parent.call).child)
    run = tx.get(RUNS, spec.run_id, likely_none=spec.prompt is not None and not is_known)
    if not run:
        return None
    if run.removed and spec.tenant == run.tenant:
        raise RunConflictError(
            f"Run {spec.run_id!r} was {run.status} and has been {run.removed}, so it is neither replayed nor run "
            "again. Use a new id for new work."
        )
    prompt = tx.get(PROMPTS, (spec.run_id, 1)) if spec.prompt and not (run.removed or spec.is_prompt_implied) else None
    agent = spec.agent if run.agent else None
    said = ((agent, run.agent), (spec.thread_id, run.thread_id), _gists(spec, prompt))
    parent = spec.parent and spec.parent.tenure.run_id
    if spec.tenant == run.tenant and run.parent_run_id and not parent:
        raise RunConflictError(f"Run {spec.run_id!r} is a sub-agent's. Resume {run.root!r}, which runs it.")
    if spec.tenant == run.tenant and run.forked_from and spec.thread_id is not None:
        raise RunConflictError(
            f"Run {spec.run_id!r} is a fork of {run.forked_from!r}, and a fork is in no thread. "
            "To resume it, leave the thread_id out. Use a new id for new work."
        )
    if (spec.tenant, spec.kind, parent) != (run.tenant, run.kind, run.parent_run_id) or any(
        given is not None and given != stored for given, stored in said
    ):
        parts = "args, thread, tenant or workflow" if spec.is_workflow else "prompt, call, thread, tenant or agent"
        raise RunConflictError(
            f"Run id {spec.run_id!r} already names other work: its {parts} differs. Use a new id for new work; "
            f"to resume, pass the same tenant and leave the {'args' if spec.is_workflow else 'prompt'} out."
        )
    if run.status == "cancelled":
        raise entries.cancelled(spec.run_id, run.error)
    if run.agent and not spec.agent and run.status != "completed":
        raise RunConflictError(
            f"Run {spec.run_id!r} was started by the agent {run.agent!r}, and other tools might drop its open calls. "
            f"Resume it with Agent(name={run.agent!r}, ...)."
        )
    if run.status != "completed" and not spec.only_if_due:
        check_thread(spec._replace(thread_id=family.home(tx, run).thread_id))
    return run


def _prompt_of(spec: RunSpec) -> PromptEntry:
    if spec.prompt is None:
        raise lookups.no_such_run(spec.run_id, f"Give {'args' if spec.is_workflow else 'a prompt'} to start it.")
    return spec.prompt


def check_thread(spec: RunSpec) -> None:
    """Raise if a tool's window is the thread and the run has none."""
    if spec.thread_tool and spec.thread_id is None:
        raise InvalidInputError(
            f'Tool {spec.thread_tool!r} has idempotency_window="thread", but the run has no thread_id. '
            "Give it one, or choose another window."
        )


def _gists(spec: RunSpec, stored: PromptEntry | None) -> tuple[object, object]:
    """Return two values that are equal if the given prompt and the stored one ask for the same work.

    A single call matches by its meaning or by its JSON. Its arguments may be spelt in another way, or the same JSON may
    mean something else to a new deploy.
    """
    given = spec.prompt if stored else None
    first, second = (json.loads(prompt.data or "{}").get("meaning") if prompt else None for prompt in (given, stored))
    return (None, None) if first and second in (first, *spec.released_meanings) else (_gist(given), _gist(stored))


def _gist(prompt: PromptEntry | None) -> tuple[object, ...] | None:
    """Return the parts of a prompt that must match on a resume. Its imported history need not be passed again."""
    data = json.loads(prompt.data) if prompt and prompt.data else {}
    return prompt and (prompt.content, data.get("parts"), arguments_of(data.get("args", "{}")))


def _thread_holder(tx: Transaction, spec: RunSpec, thread_id: str | None) -> Busy | None:
    """Return `Busy` if a live process is executing a run of the thread."""
    if thread_id is None or spec.kind not in RESUMABLE:
        return None
    holders = tx.find(THREAD_HOLDERS, lookups.thread_key(spec.tenant, thread_id))
    return next((Busy(run.run_id, str(run.owner)) for run in holders if tx.is_alive(run.owner)), None)


def create(tx: Transaction, spec: RunSpec, prompt: PromptEntry, owner: str | None) -> tuple[Run, PromptEntry]:
    """Add a new run and its prompt. A run without an `owner` is queued for a worker."""
    thread_key, parent = lookups.thread_key(spec.tenant, spec.thread_id), spec.parent
    # The search locks the thread, so that its runs are numbered in the order in which they are committed.
    has_history, has_forks = tx.each(
        (THREAD_HISTORY, THREAD_ORIGINALS), lambda lookup: thread_key and not parent and tx.find(lookup, thread_key)
    )
    if has_history and prompt.data and "history" in json.loads(prompt.data):
        raise InvalidInputError(
            f"Thread {spec.thread_id!r} has a history already. Pass history only to a thread's first run."
        )
    above = parent and entries.run_of(tx, parent.tenure.run_id)
    metadata = "{}" if parent else spec.metadata  # A sub-agent has its root's.
    run = Run(
        run_id=spec.run_id,
        status="running",
        kind=spec.kind,
        agent=spec.agent,
        tenant=spec.tenant,
        thread_id=spec.thread_id,
        thread_key=thread_key,
        parent_run_id=parent and parent.tenure.run_id,
        root_run_id=above and above.root,
        metadata=metadata,
        title=(title := labels.title_of(prompt)),
        search=labels.searched(spec.run_id, spec.thread_id, metadata, title),
        created_at=tx.stamp,
        updated_at=tx.stamp,
        owner=owner,
        epoch=1 if owner else 0,
        last_seq=1,
        had_deps=int(spec.has_deps),
        due_at=None if owner else tx.stamp,
        due_at_once=1,
        unread=above.unread if above else 0,
        lineage=above.lineage if above else spec.run_id if has_forks else None,
    )
    if parent:
        tx.update(entries.call_at(tx, parent.call), child=run.run_id)
    return tx.put(run), tx.put(prompt, run_id=run.run_id, seq=1, started_at=tx.stamp)


def complete(tx: Transaction, tenure: Tenure, answer: Turn | None) -> list[Entry]:
    """Journal the model's answer, complete the run, and return the new entries.

    If a message has come that the model had not read, the run goes on instead, and the last entry is that message.
    """
    run = entries.fence(tx, tenure)
    placed = calls.record_reply(tx, tenure, answer, ())[0] if answer else []
    if run.unread and not run.parent_run_id:
        return [*placed, *(messages.read(tx, tenure) or ())]
    let_go(tx, run, "completed", None)
    return [*placed]


def reject(tx: Transaction, tenure: Tenure, answer: Turn, feedback: PromptEntry) -> list[Entry]:
    """Journal an answer of the wrong type, and the feedback that the model gets about it."""
    placed, _ = calls.record_reply(tx, tenure, answer, ())
    return [*placed, append(tx, tenure, feedback)]


def append(tx: Transaction, tenure: Tenure, entry: E) -> E:
    """Add a prompt for the model, or a note that shapes its history."""
    return entries.append(tx, entries.fence(tx, tenure).run_id, entry)


@overlooks_damage
def release(
    tx: Transaction,
    tenure: Tenure,
    error: str | None,
    retry: Retry | None,
    retry_after: float = 0,
    stranded: bool = False,
) -> bool:
    """Give up ownership of a run that failed with `error` or, if there is no error, whose caller left.

    With `retry`, a worker is to continue the run. A `stranded` run is one that this version of its agent cannot
    continue. Returns True if the run was cancelled with `undo=True` under this owner, who must then take it again to
    undo it.
    """
    run = tx.get(RUNS, tenure.run_id)
    if not run or run.epoch != tenure.epoch:
        return False
    if run.undoing and not tenure.is_undoing:
        tx.update(run, owner=None)
        return True
    if run.status == "running":
        let_go(tx, run, "failed" if error else "running", error, **({"transient": True} if error and retry else {}))
        if stranded:
            tx.update(run, stranded=1)
        elif error and messages.has_come_during(tx, tenure):
            # A message that came just after the failure would have made the run due too.
            family.make_due(tx, run, tx.stamp)
        elif retry and error:
            schedule.retry_later(tx, run, retry, retry_after)
        elif retry:
            family.make_due(tx, run, tx.stamp)
    elif run.status == "cancelled":
        tx.update(run, owner=None)
        cancellations.ask_about_doubts(tx, run.run_id)
    return False


def let_go(
    tx: Transaction,
    run: Run,
    status: Literal["running", "paused", "failed", "completed"],
    error: str | None,
    **data: Any,
) -> None:
    """Give the run its new status, clear its owner, and add a note with `data`."""
    # Unless its caller left, the run came to a stop of its own, with code that could continue it.
    cleared = {} if status == "running" else {"crashes": 0, "stranded": 0}
    tx.update(run, status=status, error=error, owner=None, **cleared)
    told = data | ({"error": error} if error else {})
    entries.note(tx, run.run_id, "interrupted" if status == "running" else status, **told)
