"""Transitions that move a call forward: each asks the policy, and records what it decides."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from durable_agent import policy, transcript
from durable_agent.errors import CodeChangedError
from durable_agent.journal.schema import labels
from durable_agent.journal.storage.db import Db
from durable_agent.journal.transitions import effects, family, permissions, precedents, questions, rows, waits
from durable_agent.journal.transitions.family import Stranger
from durable_agent.journal.transitions.permissions import Grounds
from durable_agent.journal.transitions.precedents import Precedent
from durable_agent.journal.transitions.rows import Tenure
from durable_agent.policy import CallState, Effect, Facts, Failure, Rules
from durable_agent.records import CallRef
from durable_agent.repeats import Identity, Json
from durable_agent.text import storable, to_json
from durable_agent.transcript import Entry, Unseen, as_entry


class Plan(NamedTuple):
    """What the engine knows about a call. A read has no `identity`."""

    rules: Rules
    state: CallState
    identity: Identity | None = None
    constants: Json | None = None
    """The constant defaults that the call gets, unless its arguments are not valid."""
    defaults: str | None = None
    """A trace of all the defaults that it gets."""
    unseen: Sequence[Unseen] = ()
    imported: str | None = None
    """The arguments of a call in the imported history that this one resembles."""
    restored: int = 0
    """How many times its run has been restored from a backup."""


class _Past(NamedTuple):
    """What has been recorded about an open call, besides its entry."""

    defaults: Json
    question: int | None = None
    """The open question about whether it may run."""
    was_answered: bool = False
    unread: Sequence[str] | None = None
    """`Reading.unread` as it was when a person last approved the call."""


class _Decided(NamedTuple):
    action: policy.Action
    effect: Effect | None
    grounds: Grounds | None


class Ruling(NamedTuple):
    """Where a call stands, and what the engine is to do. It has no `action` once it has ended."""

    call: Entry
    action: policy.Action | None = None
    effect: Effect | None = None
    before: Effect | None = None
    """The work before this step's intent, to which withdrawing returns it."""
    subject: Entry | None = None
    """The call whose arguments an attempt or `recover` must use."""
    subject_defaults: Json | None = None
    """The constant defaults that the subject had, if it is another call."""
    stranger: Stranger | None = None
    """The subject's run, if that is in another thread."""


class Turn(NamedTuple):
    """A reply and its calls, before they have their places."""

    reply: Entry | None
    """None when the program, not a model, asks for the call."""
    calls: Sequence[Entry]
    asked_at: str
    duration_ms: int


def record_reply(db: Db, tenure: Tenure, turn: Turn, first: Sequence[Plan]) -> tuple[list[Entry], list[Ruling]]:
    """Journal a reply and its calls. The `first` calls start right after it, so they share its commit."""
    reply, run_id = turn.reply, tenure.run_id
    last_seq, tools = rows.fence(db, tenure)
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
        rows.clear_crashes(db, run_id)
    rulings = []
    for n, asked in enumerate(turn.calls):
        call = as_entry((seq + 1 + n, *asked[1:]))
        rulings.append(_place(db, run_id, call, first[n] if n < len(first) else None))
    return [reply] if reply else [], rulings


def _place(db: Db, run_id: str, call: Entry, plan: Plan | None) -> Ruling:
    """Insert a call. One that starts at once, as most do, is inserted as started."""
    seq, ref = call.seq, CallRef(run_id, call.seq)
    action, effect, _ = _decide(db, ref, call, plan, _Past({})) if plan else (None, None, None)
    row = {"run_id": run_id, "seq": seq, "kind": "tool", "tool": call.tool, "call_id": call.call_id, "args": call.args}
    if call.data:
        row["data"] = call.data
    if call.secrets:
        row["secrets"] = call.secrets
    if not (plan and isinstance(action, policy.Attempt)):
        db.insert("entries", row)
        return _advance(db, run_id, call, plan) if plan else Ruling(call)
    ruling = _intend(db, ref, call, plan, action, effect)
    row["attempts"], row["start_seq"], row["started_at"] = ruling.call.attempts, seq, db.stamp
    if ruling.effect:
        row["work"], row["generation"] = ruling.effect.key, ruling.effect.generation
    if plan.constants:
        row["defaults"] = _encoded(_public(call, plan.constants))
    db.insert("entries", row)
    return ruling


def _insert_reply(db: Db, run_id: str, reply: Entry, turn: Turn) -> None:
    row = {"run_id": run_id, "seq": reply.seq, "kind": "model", "started_at": turn.asked_at}
    row["duration_ms"] = turn.duration_ms
    for column in ("content", "data", "cost", "input_tokens", "output_tokens", "cached_tokens"):
        if (value := getattr(reply, column)) not in (None, 0):  # Those are the columns' defaults.
            row[column] = value
    db.insert("entries", row)


def advance(db: Db, tenure: Tenure, seq: int, plan: Plan) -> Ruling:
    rows.fence(db, tenure)
    return _advance(db, tenure.run_id, rows.load_call(db, CallRef(tenure.run_id, seq)), plan)


def ask_ahead(db: Db, tenure: Tenure, open_calls: Sequence[tuple[int, Plan]]) -> None:
    """Ask now for the approvals that a reply's later calls will need, so that a person sees them together."""
    rows.fence(db, tenure)
    earlier = set()
    for seq, plan in open_calls:
        ref = CallRef(tenure.run_id, seq)
        call = rows.load_call(db, ref)
        if call.category:
            continue
        past = _past(db, ref)
        decided = _decide(db, ref, call, plan, past)
        action, identity = decided.action, plan.identity
        # Don't ask about a duplicate yet: if the first call succeeds, it needs no approval, or another question.
        likeness = identity and identity.values_marks[0]
        follows_twin = likeness and likeness in earlier and plan.rules.on_repeat != "run"
        earlier.add(likeness)
        is_due = isinstance(action, policy.AskPermission) and (action.is_same or not follows_twin)
        if is_due or isinstance(action, policy.WaitForAnswer):
            _ask(db, ref, call, decided, past)


def _past(db: Db, ref: CallRef) -> _Past:
    defaults, question, was_answered, covers = db.one(
        """SELECT defaults,
            (SELECT id FROM questions WHERE run_id = :run_id AND seq = :seq AND decision IS NULL
                AND reason <> 'unknown-outcome'),
            EXISTS (SELECT 1 FROM questions WHERE run_id = :run_id AND seq = :seq AND decision IN ('approve', 'retry')),
            (SELECT covers FROM questions WHERE run_id = :run_id AND seq = :seq AND decision = 'approve'
                ORDER BY id DESC LIMIT 1)
        FROM entries WHERE run_id = :run_id AND seq = :seq""",
        run_id=ref.run_id,
        seq=ref.seq,
    )
    return _Past(json.loads(defaults) if defaults else {}, question, bool(was_answered), permissions.unread(covers))


def _decide(db: Db, ref: CallRef, call: Entry, plan: Plan, past: _Past) -> _Decided:
    rules, identity, constants = plan.rules, plan.identity, plan.constants
    effect: Effect | None
    found: list[Precedent] = []
    if identity:
        effect, found = precedents.find(db, call, rules, identity)
        known = {earlier.ref for earlier in found}
        unseen = (earlier for earlier in plan.unseen if earlier.ref not in known and earlier.ref != effect.done_by)
        found += precedents.among_unseen(db, call, identity, unseen) if plan.unseen else ()
    else:
        effect = effects.current(db, call.effect) if call.effect else None
    done_by, state = effect and effect.done_by, plan.state
    if effect and effect.call and effect.state in (policy.DOUBT, policy.RETRY):
        stranger = family.stranger(db, ref.run_id, effect.call.run_id)
        if stranger and stranger.had_deps:
            # This run's deps may stand for another customer, who would be paid, or in whose account nothing is found.
            state = replace(state, cannot_redo=True)
            found += precedents.alike(
                db, [effect.call]
            )  # A retry that a person has ordered is not pushed aside unasked.
    if identity and past.unread is not None and (dropped := set(identity.reading.unread) - set(past.unread)):
        defect = Failure("malformed", f"The tool would ignore {', '.join(sorted(dropped))}.", harmless=True)
        state = replace(state, defect=defect, cannot_redo=True)
    imported = None if call.approved == "repeat" else plan.imported
    facts = Facts(
        approved=call.approved,
        is_asked=past.question is not None,
        is_overtaken=bool(
            past.question and effect and effect.call and questions.predates(db, past.question, effect.call)
        ),
        was_answered=past.was_answered,
        defaults_changed=bool(past.defaults and constants is not None and precedents.changed(past.defaults, constants)),
        done_in_this_run=bool(done_by and family.root(db, done_by.run_id) == family.root(db, ref.run_id)),
        may_repeat=bool(found) or imported is not None,
        restored=bool(identity and plan.restored and not permissions.has_caught_up(db, ref, call, plan.restored)),
    )
    action = policy.decide(rules, state, facts, effect, db.now)
    if not isinstance(action, policy.AskPermission):
        return _Decided(action, effect, None)
    if action.is_same and done_by:
        found.insert(0, Precedent(done_by, "same", precedents.LIKENESS_APPROVED))
    needs_approval = plan.state.needs_approval and (not call.approved or facts.defaults_changed)
    restored, unread = plan.restored * facts.restored, identity.reading.unread if identity else ()
    grounds = Grounds(found, imported, restored, needs_approval, past.defaults, _public(call, constants or {}), unread)
    return _Decided(action, effect, grounds)


def _advance(db: Db, run_id: str, call: Entry, plan: Plan) -> Ruling:
    if call.category:
        return Ruling(call)
    ref = CallRef(run_id, call.seq)
    if call.data == transcript.WAITING:
        outcome = waits.outcome(db, ref, call)
        return _end(db, ref, call, outcome) if outcome else Ruling(call, policy.Park())
    if call.child and not call.effect:
        return Ruling(call, policy.Attempt(), subject=call)  # Resuming a sub-agent is no further attempt.
    past = _past(db, ref)
    action, effect, _ = decided = _decide(db, ref, call, plan, past)

    if isinstance(action, policy.ClearDoubt):
        assert effect and effect.call
        effects.apply(db, effect, policy.NotFound())
        rows.note(db, effect.call.run_id, "recovered", call=effect.call.seq, happened=False)
        return _advance(db, run_id, call, plan)
    if isinstance(action, policy.Attempt):
        if plan.constants and plan.constants != past.defaults and not action.redo:
            _record_defaults(db, ref, _public(call, plan.constants))
        return _mark_started(db, ref, _intend(db, ref, call, plan, action, effect))
    if isinstance(action, policy.Reuse):
        assert effect
        return _end(db, ref, call, precedents.duplicate(db, ref, call, plan.identity, effect))
    if isinstance(action, policy.Report):
        if effect:
            effects.apply(db, effect, policy.CallDropped(ref))
        return _end(db, ref, call, transcript.reported(action.category, rows.redacted(action.message, call)))
    if isinstance(action, policy.Strand):
        raise CodeChangedError(
            f"This code cannot make a call of {call.tool!r} that a person has said is to run: call {call.seq} of run "
            f"{run_id!r}. {rows.redacted(action.problem, call)} Resume the run with code that has the tool "
            "as it was, or cancel it."
        )

    if effect and effect.unsettled and call.effect != effect.key and not isinstance(action, policy.WaitForAnswer):
        call = call._replace(effect=effect.key)
        db.run("UPDATE entries SET work = :key WHERE run_id = :run_id AND seq = :seq", key=effect.key, **ref._asdict())
        if plan.constants and not past.defaults:
            # A deploy must not change what the call is waiting for.
            _record_defaults(db, ref, _public(call, plan.constants))
    if isinstance(action, policy.Asking):
        _ask(db, ref, call, decided, past)
    ruling = Ruling(call, action, effect)
    return (
        _on_behalf(db, ref, ruling, effect.call)
        if isinstance(action, policy.AskProvider) and effect and effect.call
        else ruling
    )


def _on_behalf(db: Db, ref: CallRef, ruling: Ruling, sender: CallRef) -> Ruling:
    """Name the call whose arguments the step is to use."""
    if sender == ref:
        return ruling._replace(subject=ruling.call)
    return ruling._replace(
        subject=rows.load_call(db, sender),
        subject_defaults=rows.load_defaults(db, sender),
        stranger=family.stranger(db, ref.run_id, sender.run_id),
    )


def _ask(db: Db, ref: CallRef, call: Entry, decided: _Decided, past: _Past) -> None:
    action, effect, grounds = decided
    if isinstance(action, policy.AskAboutDoubt):
        assert effect
        if not effect.lost:
            # A process that is seen alive past its deadline, as a frozen one is, may send its request at any time.
            effects.apply(db, effect, policy.PassedDeadline(effect.attempt))
        questions.ask_about_doubt(db, ref, effect, action.detail)
    elif isinstance(action, policy.AskPermission):
        assert grounds
        if has_changed := precedents.changed(past.defaults, grounds.defaults):
            # What was approved, or was to be retried, is not what would now run.
            db.run("UPDATE entries SET approved = NULL WHERE run_id = :run_id AND seq = :seq", **ref._asdict())
        if effect:
            # The new defaults also rule out the retry of another call that this one was waiting for.
            effects.apply(db, effect, policy.CallDropped(effect.call if has_changed and effect.call else ref))
        _record_defaults(db, ref, grounds.defaults)
        said = permissions.detail(db, ref, call, grounds), permissions.covered(db, call, grounds)
        questions.ask(db, ref, action.reason, *said)
    elif past.question is not None:
        questions.wait_on(db, ref, past.question)


def _record_defaults(db: Db, ref: CallRef, constants: Json) -> None:
    sql = "UPDATE entries SET defaults = :defaults WHERE run_id = :run_id AND seq = :seq"
    db.run(sql, defaults=_encoded(constants), **ref._asdict())


def _public(call: Entry, constants: Json) -> Json:
    """Without the defaults of declared secrets. Pydantic leaves a plain string as it is, also for a `SecretStr`."""
    if not call.secrets:
        return constants
    paths = json.loads(call.secrets)
    starts = tuple("".join("*." if isinstance(part, int) else f"{part}." for part in path) for path in paths)
    return {name: value for name, value in constants.items() if not f"{name}.".startswith(starts)}


def _encoded(constants: Json) -> str:
    return storable(to_json(constants))


def _intend(db: Db, ref: CallRef, call: Entry, plan: Plan, action: policy.Attempt, effect: Effect | None) -> Ruling:
    if not effect:
        return Ruling(call.attempted(None), action, subject=call)
    sender = effect.call if action.redo and effect.call else ref
    started = policy.Started(plan.rules, sender, db.backend.owner, plan.defaults)
    # After a person's "retry" nothing has happened yet, so later calls are compared with the values that are sent now.
    is_afresh = effect.state == policy.RETRY and sender == ref and plan.identity and plan.identity.key == effect.key
    intent = effects.apply(db, effect, started, plan.identity if is_afresh or not action.redo else None)
    ruling = Ruling(call.attempted(effect.key), action, intent, effect, call)
    return ruling if sender == ref else _on_behalf(db, ref, ruling, sender)


def _mark_started(db: Db, ref: CallRef, ruling: Ruling) -> Ruling:
    db.run(
        """UPDATE entries SET attempts = :attempts, work = :work, start_seq = coalesce(start_seq, :start_seq),
            generation = :generation, started_at = coalesce(started_at, :now) WHERE run_id = :run_id AND seq = :seq""",
        run_id=ref.run_id,
        seq=ref.seq,
        attempts=ruling.call.attempts,
        work=ruling.call.effect,
        generation=ruling.effect and ruling.effect.generation,
        start_seq=ref.seq if ruling.call.attempts > 1 else rows.next_seq(db, ref.run_id),
        now=db.stamp,
    )
    return ruling


def _end(db: Db, ref: CallRef, call: Entry, outcome: transcript.Outcome) -> Ruling:
    rows.close_question(db, ref)
    return Ruling(call.ended(rows.end_call(db, ref, outcome) or outcome))
