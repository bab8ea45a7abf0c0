"""Transitions that move a call forward: each asks the policy, and records what it decides."""

from collections.abc import Sequence
from typing import NamedTuple

from durable_agent import policy, transcript
from durable_agent.journal import labels, questions, rows, waits
from durable_agent.journal.db import Db
from durable_agent.journal.rows import Lease
from durable_agent.policy import CallState, Rules, Work
from durable_agent.records import CallRef, Window
from durable_agent.transcript import Entry, as_entry


class Plan(NamedTuple):
    """What the engine knows about a call. A read has no `key`."""

    rules: Rules
    state: CallState
    key: str | None = None
    scope: Window = "run"
    defaults: str | None = None


class Step(NamedTuple):
    """Where a call stands, and what the engine is to do. It has no `action` once it has ended."""

    call: Entry
    action: policy.Action | None = None
    work: Work | None = None
    before: Work | None = None
    """The work before this step's intent, to which withdrawing returns it."""
    subject: Entry | None = None
    """The call whose arguments an attempt or `recover` must use."""


class Turn(NamedTuple):
    """A reply and its calls, before they have their places."""

    reply: Entry | None
    """None when the program, not a model, asks for the call."""
    calls: Sequence[Entry]
    asked_at: str
    duration_ms: int


def record_reply(db: Db, lease: Lease, turn: Turn, first: Sequence[Plan]) -> tuple[list[Entry], list[Step]]:
    """Journal a reply and its calls. The `first` calls start right after it, so they share its commit."""
    reply, run_id = turn.reply, lease.run_id
    last_seq, tools = rows.fence(db, lease)
    seq = last_seq + 1
    db.run(
        "UPDATE runs SET reply_seq = :seq, last_seq = :last, tools = :tools, updated_at = :now WHERE run_id = :run_id",
        run_id=run_id,
        seq=seq,
        last=seq + len(turn.calls) + bool(turn.calls),
        tools=labels.with_tools(tools, turn.calls),
        now=db.stamp,
    )
    if reply:
        reply = as_entry((seq, *reply[1:]))
        _insert_reply(db, run_id, reply, turn)
    steps = []
    for n, asked in enumerate(turn.calls):
        call = as_entry((seq + 1 + n, *asked[1:]))
        steps.append(_place(db, run_id, call, first[n] if n < len(first) else None))
    return [reply] if reply else [], steps


def _place(db: Db, run_id: str, call: Entry, plan: Plan | None) -> Step:
    """Insert a call. One that starts at once, as most do, is inserted as started."""
    action, work = _decide(db, call, plan) if plan else (None, None)
    seq = call.seq
    row = {"run_id": run_id, "seq": seq, "kind": "tool", "tool": call.tool, "call_id": call.call_id, "args": call.args}
    if call.data:
        row["data"] = call.data
    if not (plan and isinstance(action, policy.Attempt)):
        db.insert("entries", row)
        return _advance(db, run_id, call, plan) if plan else Step(call)
    step = _intend(db, CallRef(run_id, seq), call, plan, action, work)
    row["attempts"], row["start_seq"], row["started_at"] = step.call.attempts, seq, db.stamp
    if step.work:
        row["work"], row["generation"] = step.work.key, step.work.generation
    db.insert("entries", row)
    return step


def _insert_reply(db: Db, run_id: str, reply: Entry, turn: Turn) -> None:
    row = {"run_id": run_id, "seq": reply.seq, "kind": "model", "started_at": turn.asked_at}
    row["duration_ms"] = turn.duration_ms
    for column in ("content", "data", "cost", "input_tokens", "output_tokens", "cached_tokens"):
        if (value := getattr(reply, column)) not in (None, 0):  # Those are the columns' defaults.
            row[column] = value
    db.insert("entries", row)


def advance(db: Db, lease: Lease, seq: int, plan: Plan) -> Step:
    rows.fence(db, lease)
    return _advance(db, lease.run_id, rows.load_call(db, CallRef(lease.run_id, seq)), plan)


def ask_ahead(db: Db, lease: Lease, open_calls: Sequence[tuple[int, Plan]]) -> None:
    """Ask now for the approvals that a reply's later calls will need, so that a person sees them together."""
    rows.fence(db, lease)
    earlier = set()
    for seq, plan in open_calls:
        ref = CallRef(lease.run_id, seq)
        call = rows.load_call(db, ref)
        action, work = _decide(db, call, plan)
        key = work and work.key
        # What a twin will be asked depends on what becomes of the call before it.
        waits_for_twin = key and key in earlier and plan.rules.on_repeat != "run"
        earlier.add(key)
        if call.category or not isinstance(action, policy.AskHuman):
            continue
        if action.reason == "repeat" or (action.reason == "approval" and not waits_for_twin):
            questions.ask(db, ref, action, work)


def _decide(db: Db, call: Entry, plan: Plan) -> tuple[policy.Action, Work | None]:
    # A call stays with the work that it first met, whatever a deploy has since made of its tool.
    work = rows.current_work(db, key) if (key := call.work or plan.key) else None
    return policy.decide(plan.rules, plan.state, call.approved, work, db.now), work


def _advance(db: Db, run_id: str, call: Entry, plan: Plan) -> Step:
    if call.category:
        return Step(call)
    ref = CallRef(run_id, call.seq)
    if call.data == transcript.WAITING:
        outcome = waits.outcome(db, ref, call)
        return _end(db, ref, call, outcome) if outcome else Step(call, policy.Park())
    if call.child and not call.work:
        return Step(call, policy.Attempt(), subject=call)  # Resuming a sub-agent is no further attempt.
    action, work = _decide(db, call, plan)

    if isinstance(action, policy.ClearDoubt):
        assert work and work.call
        rows.save_work(db, policy.cleared(work))
        rows.note(db, work.call.run_id, "recovered", call=work.call.seq, happened=False)
        questions.close(db, work.call, "closed")
        return _advance(db, run_id, call, plan)
    if isinstance(action, policy.Attempt):
        if not (work and work.state == "doubt"):
            questions.close(db, ref, "closed")
        return _mark_started(db, ref, _intend(db, ref, call, plan, action, work))
    if isinstance(action, policy.Reuse):
        return _end(db, ref, call, transcript.duplicate(call, rows.load_call(db, action.original), action.original))
    if isinstance(action, policy.Report):
        if work and work.state == "retry" and work.call == ref:
            rows.save_work(db, policy.cleared(work))
        return _end(db, ref, call, transcript.reported(action.category, action.message))

    if work and work.unsettled and not call.work:
        call = call._replace(work=work.key)
        db.run("UPDATE entries SET work = :key WHERE run_id = :run_id AND seq = :seq", key=work.key, **ref._asdict())
    if isinstance(action, policy.AskHuman):
        if work and work.state == "executing" and not work.lost:
            # Seen alive past its deadline, as a frozen process is, it may send its request at any time yet.
            rows.save_work(db, work._replace(state="overdue"))
        questions.ask(db, ref, action, work)
    asks_provider = isinstance(action, policy.AskProvider)
    return Step(
        call, action, work, subject=rows.load_call(db, work.call) if asks_provider and work and work.call else None
    )


def _intend(db: Db, ref: CallRef, call: Entry, plan: Plan, action: policy.Attempt, work: Work | None) -> Step:
    subject, intent = call, None
    if work:
        sender = work.call if action.redo and work.call else ref
        subject = call if sender == ref else rows.load_call(db, sender)
        intent = policy.started(work, plan.rules, sender, db.backend.owner, db.now, plan.defaults)
        rows.save_work(db, intent, None if work.attempt else plan.scope)
    return Step(call.attempted(work.key if work else None), action, intent, work, subject)


def _mark_started(db: Db, ref: CallRef, step: Step) -> Step:
    db.run(
        """UPDATE entries SET attempts = :attempts, work = :work, start_seq = coalesce(start_seq, :start_seq),
            generation = :generation, started_at = coalesce(started_at, :now) WHERE run_id = :run_id AND seq = :seq""",
        run_id=ref.run_id,
        seq=ref.seq,
        attempts=step.call.attempts,
        work=step.call.work,
        generation=step.work and step.work.generation,
        start_seq=ref.seq if step.call.attempts > 1 else rows.next_seq(db, ref.run_id),
        now=db.stamp,
    )
    return step


def _end(db: Db, ref: CallRef, call: Entry, outcome: transcript.Outcome) -> Step:
    questions.close(db, ref, "closed")
    return Step(call.ended(rows.end_call(db, ref, outcome) or outcome))
