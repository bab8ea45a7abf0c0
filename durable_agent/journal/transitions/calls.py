"""Transitions that move a call forward. Start at `_advance`.

The engine describes a call in a `Plan`. The transition gathers what the journal knows, asks `actions.decide` what to
do, records that decision, and returns it as a `Ruling` for the engine to carry out. If the decision is to attempt a
side effect, the same commit holds its intent.
"""

import json
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

from durable_agent import actions, policy, repeats, transcript
from durable_agent.actions import CallState, Facts
from durable_agent.entries import CallEntry, Outcome, ReplyEntry, Unseen
from durable_agent.errors import CodeChangedError
from durable_agent.journal.schema import labels
from durable_agent.journal.schema.rows import CALLS, LIKENESS_APPROVED, AttemptRow, OriginRow, QuestionRow, TextRow
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions import (
    edits,
    effects,
    entries,
    family,
    lineage,
    permissions,
    precedents,
    questions,
    renames,
    undos,
    waits,
)
from durable_agent.journal.transitions.entries import Tenure
from durable_agent.journal.transitions.family import Stranger
from durable_agent.journal.transitions.permissions import Grounds
from durable_agent.journal.transitions.precedents import Precedent
from durable_agent.policy import Effect, Failure, Rules
from durable_agent.records import CallRef
from durable_agent.repeats import Identity, Json
from durable_agent.text import storable, to_json

T = TypeVar("T")


class Plan(NamedTuple):
    """What the engine knows about a call from the current code and the run's history. A read has no `identity`."""

    rules: Rules
    state: CallState
    identity: Identity | None = None
    constants: Json | None = None
    """The constant defaults that the call gets, or None if its arguments are not valid."""
    defaults: str | None = None
    """A fingerprint of all the defaults that the call gets."""
    unseen: Sequence[Unseen] = ()
    imported: str | None = None
    """The arguments of a call in the imported history that this one resembles."""
    restored: int = 0
    """How many times the call's run has been restored from a backup."""
    tools: Container[str] = ()
    """The names of all the tools that the run lists."""
    concern: str | None = None
    """Why a person must approve the call, whatever its tool says."""
    undo: undos.Undo | None = None
    trail: undos.Trail | None = None
    proposal: Identity | None = None
    """The identity of what the call asked for before a person changed its arguments."""


class Ruling(NamedTuple):
    """The journal's answer to a `Plan`: where the call stands, and what the engine is to do next."""

    call: CallEntry
    action: actions.Action | None = None
    """The next action, or None if the call has ended or was journaled without a plan."""
    effect: Effect | None = None
    before: Effect | None = None
    """The effect as it was before this ruling's intent. Withdrawing the intent restores it."""
    subject: CallEntry | None = None
    """The call whose arguments an attempt or `recover` must use. It may be an earlier call for the same effect."""
    stranger: Stranger | None = None
    """The subject's run, if that is in another thread."""


class Turn(NamedTuple):
    """A model reply and its calls, before they are given positions in the run."""

    reply: ReplyEntry | None
    """None when the program, not a model, asks for the calls."""
    calls: Sequence[CallEntry]
    origin: Sequence[OriginRow | TextRow] = ()
    """The rows that describe the reply's model, instructions and tools, if the reply has an `origin`."""


class _Decided(NamedTuple):
    action: actions.Action
    effect: Effect | None
    grounds: Grounds | None
    question: QuestionRow | None
    """The open question about whether the call may run."""


def record_reply(
    tx: Transaction, tenure: Tenure, turn: Turn, first: Sequence[Plan]
) -> tuple[list[ReplyEntry], list[Ruling]]:
    """Journal a reply and its calls, and return the reply and a ruling for each call.

    `first` has the plans of the leading calls that start right away. Their intents share the reply's commit.
    """
    run = entries.fence(tx, tenure)
    run_id, seq, count = run.run_id, run.last_seq + 1, len(turn.calls)
    tools = labels.with_tools(run.tools, turn.calls)
    tx.update(run, reply_seq=seq, last_seq=seq + count + bool(count), tools=tools, updated_at=tx.stamp)
    placed = [tx.put(turn.reply, run_id=run_id, seq=seq)] if turn.reply else []
    if placed:
        tx.share(turn.origin)
        entries.count_progress(tx, run)
    calls = [tx.put(call, run_id=run_id, seq=at) for at, call in enumerate(turn.calls, seq + 1)]

    def begin(planned: tuple[CallEntry, Plan | None]) -> Ruling:
        call, plan = planned
        return _advance(tx, call, plan, is_new=True) if plan else Ruling(call)

    return placed, tx.each(zip_longest(calls, first), begin)


def add_call(tx: Transaction, tenure: Tenure, call: CallEntry, plan: Plan) -> Ruling:
    """Journal a call that no reply has asked for, such as a workflow's step, and start it."""
    run = entries.fence(tx, tenure)
    seq = run.last_seq + 1
    tx.update(run, last_seq=seq, tools=labels.with_tools(run.tools, [call]), updated_at=tx.stamp)
    return _advance(tx, tx.put(call, run_id=run.run_id, seq=seq), plan, is_new=True)


def add_read(
    tx: Transaction, tenure: Tenure, call: CallEntry, plan: Plan, end: Callable[..., T], args: Sequence[Any]
) -> tuple[Ruling, T]:
    """Journal a read whose first attempt is over already, and record its ending with the transition `end`."""
    ruling = add_call(tx, tenure, call, plan)
    return ruling, end(tx, tenure, ruling, *args)


def advance(tx: Transaction, tenure: Tenure, seq: int, plan: Plan) -> Ruling:
    """Decide and record what the call at `seq` does next."""
    entries.fence(tx, tenure)
    return _advance(tx, entries.call_at(tx, CallRef(tenure.run_id, seq)), plan)


def ask_ahead(tx: Transaction, tenure: Tenure, open_calls: Sequence[tuple[int, Plan]]) -> None:
    """Ask now for the approvals that a reply's later calls will need, so that a person sees them together."""
    entries.fence(tx, tenure)
    earlier = set()

    def ask(open_call: tuple[int, Plan]) -> None:
        seq, plan = open_call
        call = entries.call_at(tx, CallRef(tenure.run_id, seq))
        if call.category or plan.state.planned_for not in (None, call.args):
            return
        # Don't ask about a duplicate yet: if the first call succeeds, it needs no approval, or another question.
        likeness = plan.identity and plan.identity.values_marks[0]
        is_duplicate = likeness and likeness in earlier and plan.rules.on_repeat != "run"
        earlier.add(likeness)
        decided = _decide(tx, call, plan)
        is_due = isinstance(decided.action, actions.AskPermission) and (decided.action.is_same or not is_duplicate)
        if is_due or isinstance(decided.action, actions.WaitForAnswer):
            _ask(tx, call, decided)

    tx.each(open_calls, ask)


def _advance(tx: Transaction, call: CallEntry, plan: Plan, is_new: bool = False) -> Ruling:
    if call.category:
        return Ruling(call)
    if call.waiting:
        outcome = waits.outcome(tx, call) or (waits.cut_short(call) if plan.state.is_unwanted else None)
        if outcome:
            return _end(tx, call, outcome)
        if question := questions.open_about(tx, call.ref):
            questions.wait_on(tx, call.ref, question.id)
        return Ruling(call, actions.Park())
    if call.child and not call.effect:
        child = entries.run_of(tx, call.child)
        # Resuming a sub-agent is no further attempt.
        return Ruling(
            call, actions.Park() if child.asleep and not child.has_news(tx.stamp) else actions.Attempt(), subject=call
        )
    if plan.state.planned_for not in (None, call.args):
        return Ruling(call, actions.PlanAgain())
    if plan.state.secrets:
        known = json.loads(call.secrets or "[]")
        added = [path for path in json.loads(plan.state.secrets) if path not in known]
        call = tx.update(call, secrets=storable(to_json(known + added)))
    action, effect, _, _ = decided = _decide(tx, call, plan)

    if plan.proposal and isinstance(action, actions.Attempt | actions.Reuse):
        precedents.keep_proposal(tx, call, plan.proposal)
    if isinstance(action, actions.Attempt):
        return _start(tx, call, plan, action, effect, is_new)
    if isinstance(action, actions.ClearDoubt):
        assert effect and effect.call
        effects.apply(tx, effect, policy.Voided() if action.is_voided else policy.NotFound())
        entries.note(tx, effect.call.run_id, "recovered", call=effect.call.seq, happened=False)
        return _advance(tx, call, plan)
    if isinstance(action, actions.Reuse):
        assert effect
        lineage.note_reuse(tx, call, action.original)
        return _end(tx, call, precedents.duplicate(tx, call, plan.identity, effect))
    if isinstance(action, actions.Report):
        if effect:
            effects.apply(tx, effect, policy.CallDropped(call.ref))
        return _end(tx, call, transcript.reported(action.category, undos.redacted(tx, action.message, call)))
    if isinstance(action, actions.AskAgain):
        return Ruling(edits.take_back(tx, call, action.problem), actions.WaitForAnswer())
    if isinstance(action, actions.Strand):
        raise CodeChangedError(
            f"This code cannot make a call of {call.tool!r} that a person has said is to run: call {call.seq} of run "
            f"{call.run_id!r}. {entries.redacted(action.problem, call)} Resume the run with code that has the tool "
            "as it was, or cancel it."
        )

    # A call that waits for the undo of its effect does not share that undo.
    shares = effect and effect.unsettled and (call.undoes or not effect.is_undo)
    if effect and shares and call.effect != effect.key and not isinstance(action, actions.WaitForAnswer):
        # The call is tied to this effect, so that a deploy cannot change what it is waiting for.
        defaults = call.defaults if call.constants or not plan.constants else _encoded(_public(call, plan.constants))
        call = tx.update(call, effect=effect.key, defaults=defaults)
    if isinstance(action, actions.Asking):
        _ask(tx, call, decided)
    ruling = Ruling(call, action, effect)
    is_inquiry = isinstance(action, actions.AskProvider | actions.CheckReceipt)
    return _on_behalf(tx, ruling, effect.call) if is_inquiry and effect else ruling


def _decide(tx: Transaction, call: CallEntry, plan: Plan) -> _Decided:
    """Gather what the journal knows about the call and the earlier calls that it may repeat, and choose its action."""
    identity, state, constants = plan.identity, plan.state, call.constants
    effect: Effect | None
    found: list[Precedent] = []
    if identity:
        effect, found = precedents.find(tx, call, plan.rules, identity)
        if plan.unseen:
            known = {effect.done_by, *(earlier.ref for earlier in found)}
            found += precedents.among_unseen(tx, call, identity, (one for one in plan.unseen if one.ref not in known))
    else:
        effect = effects.current(tx, call.effect) if call.effect else None
    if call.step and call.unseen:
        known = {earlier.ref for earlier in found}
        found += [earlier for earlier in renames.inherited(tx, call, plan.rules) if earlier.ref not in known]
    if plan.concern or any(earlier.why == "decided" for earlier in found):
        state = replace(state, needs_approval=True)
    if effect and effect.call and effect.state in (policy.DOUBT, policy.RETRY):
        stranger = family.stranger(tx, call.run_id, effect.call.run_id)
        if stranger and stranger.had_deps:
            # This run's deps may belong to another customer. A resend would then pay the wrong one, and `recover` would
            # search the wrong account.
            state = replace(state, cannot_redo=True)
            # This call must ask before it displaces a retry that a person ordered.
            found += precedents.alike(tx, [effect.call])
    asked = questions.about(tx, call)
    if plan.proposal:
        # The person who changed the arguments has seen the calls that their question named.
        seen = {ref for question in asked for ref in question.earlier_calls if "before" in question.covered}
        seen |= {earlier.ref for earlier in found}
        found += [one for one in precedents.of_proposal(tx, call, plan.rules, plan.proposal) if one.ref not in seen]
    if asked and identity and (dropped := permissions.newly_unread(asked, identity.reading.unread)):
        defect = Failure("malformed", f"The tool would ignore {', '.join(dropped)}.", harmless=True)
        state = replace(state, defect=defect, cannot_redo=True)
    question = asked[-1] if asked and not asked[-1].decision and asked[-1].reason != "unknown-outcome" else None
    done_by, imported = effect and effect.done_by, None if call.approved == "repeat" else plan.imported
    undo = None
    if effect and effect.call and effect.state == policy.UNDOING:
        undo = effects.current(tx, undos.key_for(entries.call_at(tx, effect.call)))
    direct = undos.direct_call(tx, done_by) if done_by and plan.rules.on_repeat != "run" else None
    undone = precedents.undone_already(tx, call, plan.trail) if plan.trail and identity else None
    said = "; and ".join(filter(None, (plan.concern or direct, undone)))
    concern = undos.concern(tx, call, plan.undo) if plan.undo else said or None
    repeats_undo = bool(undone and concern and not permissions.has_approved(asked, concern))
    run = entries.run_of(tx, call.run_id)
    facts = Facts(
        undo=undo,
        is_edited=call.proposed is not None,
        has_message=bool(run.unread) and not (call.is_engines or state.has_begun),
        was_attempted=call.attempts > 0,
        may_be_undone=direct is not None,
        has_undo_concern=bool(plan.undo and concern and not permissions.has_approved(asked, concern)),
        approved=call.approved,
        is_asked=question is not None,
        is_overtaken=bool(question and effect and effect.call and _predates(tx, question, effect.call)),
        # An undo that cannot be made is asked about again, so that a person can still leave its effect standing.
        was_answered=bool(asked and not plan.undo) and questions.has_order_to_run(asked),
        defaults_changed=bool(constants and plan.constants is not None and repeats.changed(constants, plan.constants)),
        done_in_this_run=bool(done_by and family.share_a_run_window(tx, done_by.run_id, call.run_id)),
        may_repeat=any(earlier.why != "decided" for earlier in found) or imported is not None or repeats_undo,
        restored=bool(identity and plan.restored and not permissions.has_caught_up(tx, call, plan.restored)),
    )
    action = actions.decide(plan.rules, state, facts, effect, tx.now)
    unshared = []
    if run.lineage and identity and not call.is_engines and isinstance(action, actions.Starting):
        unshared = lineage.unshared(tx, run, call, plan.tools, asked)
        action = (
            actions.decide(plan.rules, state, facts._replace(may_repeat=True), effect, tx.now) if unshared else action
        )
    if not isinstance(action, actions.AskPermission):
        return _Decided(action, undo or effect, None, question)
    if action.is_same and done_by:
        found.insert(0, Precedent(done_by, "same", LIKENESS_APPROVED))
    known = {earlier.ref for earlier in found}
    found += [earlier for earlier in unshared if earlier.ref not in known]
    needs_approval = plan.state.needs_approval and (not call.approved or facts.defaults_changed)
    restored, unread = plan.restored * facts.restored, identity.reading.unread if identity else ()
    defaults, replaced = _public(call, plan.constants or {}), unshared[0] if unshared else None
    grounds = Grounds(found, imported, restored, needs_approval, constants, defaults, unread, concern, replaced)
    return _Decided(action, effect, grounds, question)


def _predates(tx: Transaction, question: QuestionRow, ref: CallRef) -> bool:
    """Return whether the question was asked before this call was first attempted."""
    call = tx.get(CALLS, ref)
    return bool(call and call.started_at and question.asked_at <= call.started_at)


def _start(
    tx: Transaction, call: CallEntry, plan: Plan, action: actions.Attempt, effect: Effect | None, is_new: bool
) -> Ruling:
    """Record the intent of an attempt."""
    intent, sender = None, effect.call if effect and effect.call and action.redo else call.ref
    if effect:
        # After a person's "retry" nothing has happened yet, so later calls are compared with the values sent now.
        is_own = sender == call.ref and plan.identity and plan.identity.key == effect.key
        identity = plan.identity if not action.redo or (effect.state == policy.RETRY and is_own) else None
        intent = effects.apply(tx, effect, policy.Started(plan.rules, sender, tx.owner, plan.defaults), identity)
        if plan.trail:
            undos.leave_trail(tx, call, sender, plan.trail, intent)
        if (run := entries.run_of(tx, call.run_id)).lineage and sender == call.ref and not call.is_engines:
            lineage.announce(tx, run, call)
    began = (call.started_at if is_new else None) or tx.stamp  # A read may have begun before it was journaled.
    call = tx.update(
        call,
        attempts=call.attempts + 1,
        effect=intent and intent.key,
        generation=intent and intent.generation,
        defaults=_encoded(_public(call, plan.constants)) if plan.constants and not action.redo else call.defaults,
        # A call that starts in its reply's commit needs no position of its own for that.
        start_seq=call.start_seq or (call.seq if is_new else entries.next_seq(tx, call.run_id)),
        started_at=call.started_at or tx.stamp,
    )
    tx.put(AttemptRow(call.run_id, call.seq, call.attempts, began, int(plan.state.has_backed_off)))
    ruling = Ruling(call, action, intent, effect, call)
    return ruling if sender == call.ref else _on_behalf(tx, ruling, sender)


def _on_behalf(tx: Transaction, ruling: Ruling, sender: CallRef | None) -> Ruling:
    """Return the ruling with `sender` as the call whose arguments are to be used."""
    assert sender
    stranger = family.stranger(tx, ruling.call.run_id, sender.run_id)
    return ruling._replace(subject=entries.call_at(tx, sender), stranger=stranger)


def _ask(tx: Transaction, call: CallEntry, decided: _Decided) -> None:
    """Open the question that the decided action calls for, or wait on the one that is open."""
    action, effect, grounds, question = decided
    if isinstance(action, actions.AskAboutDoubt):
        assert effect
        if not effect.lost:
            # A process that is seen alive past its deadline, as a frozen one is, may send its request at any time.
            effects.apply(tx, effect, policy.PassedDeadline(effect.attempt))
        questions.ask_about_doubt(tx, call.ref, effect, action.detail)
    elif isinstance(action, actions.AskPermission):
        assert grounds
        # With other defaults, what was approved or was to be retried is not what would now run.
        has_changed = repeats.changed(grounds.defaults_then, grounds.defaults)
        tx.update(call, approved=None if has_changed else call.approved, defaults=_encoded(grounds.defaults))
        if effect:
            # The new defaults also rule out the retry of another call that this one was waiting for.
            effects.apply(tx, effect, policy.CallDropped(effect.call if has_changed and effect.call else call.ref))
        said = permissions.detail(tx, call, grounds), permissions.covered(tx, call, grounds)
        questions.ask(tx, call.ref, action.reason, *said)
    elif question:
        questions.wait_on(tx, call.ref, question.id)


def _public(call: CallEntry, constants: Json) -> Json:
    """Leave out the defaults of declared secrets. Pydantic keeps a string default plain, even for a `SecretStr`."""
    if not call.secrets:
        return constants
    paths = json.loads(call.secrets)
    starts = tuple("".join("*." if isinstance(part, int) else f"{part}." for part in path) for path in paths)
    return {name: value for name, value in constants.items() if not f"{name}.".startswith(starts)}


def _encoded(constants: Json) -> str:
    return storable(to_json(constants))


def _end(tx: Transaction, call: CallEntry, outcome: Outcome) -> Ruling:
    return Ruling(questions.close_and_end(tx, call, outcome))
