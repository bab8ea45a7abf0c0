"""What a call does next, given its tool's options and the state of its effect. Start at `decide`.

`policy.py` defines the words that are used here. As there, nothing does I/O: the journal calls `decide` inside the
transaction that records the action, and the engine then carries the action out.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

from durable_agent import entries
from durable_agent.policy import ABANDONED, DONE, DOUBT, EXECUTING, OVERDUE, RETRY, Effect, Failure, Rules
from durable_agent.records import CallRef, Category, Reason

_ASK_AGAIN_SECONDS = 2.0


class Inquiry(NamedTuple):
    """An answer from `recover` other than `Done`."""

    attempt: int
    not_done: bool
    too_early_by: float
    """The seconds of `settle` that were left when it was asked."""
    at: float = 0.0
    """When it was asked, on a clock that never jumps."""
    why: str | None = None
    """What kept a receipt from answering."""


@dataclass(slots=True)
class CallState:
    """What this resume has learnt about a call. None of it needs to outlive the process."""

    defect: Failure | None = None
    """Why the call cannot run as it was asked for: no such tool, or bad arguments."""
    needs_approval: bool = False
    cannot_redo: bool = False
    """The tool is gone, or no longer takes the arguments of the attempt in doubt."""
    failure: Failure | None = None
    failure_was_own: bool = True
    """False when the failed attempt carried the arguments of another call for the same effect."""
    attempts_left: bool = True
    backoff: float = 0.0
    """The seconds that are still to be waited before the next attempt."""
    inquiry: Inquiry | None = None
    has_backed_off: bool = False
    is_unwanted: bool = False
    """It is about to be undone, so only its doubt is to be settled."""
    planned_for: str | None = None
    """The arguments that all this is about. A person may change the call's own meanwhile."""
    secrets: str | None = None
    """Where a person's arguments have a declared secret."""
    has_begun: bool = False
    """It is a read that was started before it was journaled."""


class Facts(NamedTuple):
    """What the journal says about a call, besides the state of its effect."""

    approved: Reason | None = None
    """It is "repeat" if the person knew that the very same effect was done or on its way."""
    is_asked: bool = False
    """A question about whether it may run is open."""
    is_overtaken: bool = False
    """Since that question was asked, another call has started the very same effect."""
    was_answered: bool = False
    """A person has said that it is to run."""
    defaults_changed: bool = False
    """The defaults that were shown to a person, or that an attempt had, now come out differently."""
    done_in_this_run: bool = False
    may_repeat: bool = False
    """It may repeat an earlier call without certainly doing so."""
    restored: bool = False
    """Its run has come from a backup, and may have gone further than the journal knows."""
    undo: Effect | None = None
    """The undo of an effect that is being undone."""
    may_be_undone: bool = False
    """The undo tool has been called directly for the effect, so a duplicate may be wanted."""
    has_undo_concern: bool = False
    """The call is an undo, and there is a reason to hesitate that no person has seen yet."""
    is_edited: bool = False
    """A person has changed its arguments."""
    has_message: bool = False
    """A user has sent a message that the model has not read."""
    was_attempted: bool = False


@dataclass(frozen=True, slots=True)
class Attempt:
    redo: bool = False
    """Send the arguments of the attempt that was in doubt, not the call's own."""


@dataclass(frozen=True, slots=True)
class BackOff:
    seconds: float


@dataclass(frozen=True, slots=True)
class WaitForOriginal:
    pass


@dataclass(frozen=True, slots=True)
class AskProvider:
    after: float = 0.0


@dataclass(frozen=True, slots=True)
class CheckReceipt:
    pass


@dataclass(frozen=True, slots=True)
class ClearDoubt:
    is_voided: bool = False


@dataclass(frozen=True, slots=True)
class AskAboutDoubt:
    detail: str


@dataclass(frozen=True, slots=True)
class AskPermission:
    reason: Literal["approval", "repeat", "undo"]
    is_same: bool = False
    """The very same effect is done already."""


@dataclass(frozen=True, slots=True)
class WaitForAnswer:
    pass


@dataclass(frozen=True, slots=True)
class Reuse:
    original: CallRef


@dataclass(frozen=True, slots=True)
class Report:
    category: Category
    message: str


@dataclass(frozen=True, slots=True)
class Strand:
    """Stop the run, because this code cannot make a call that a person has said is to run."""

    problem: str


@dataclass(frozen=True, slots=True)
class AskAgain:
    """The arguments that a person has given cannot be used."""

    problem: str


@dataclass(frozen=True, slots=True)
class PlanAgain:
    """A person has changed the arguments since the call was planned."""


@dataclass(frozen=True, slots=True)
class Park:
    pass


Asking = AskAboutDoubt | AskPermission | WaitForAnswer
Starting = Attempt | BackOff | AskPermission
"""The actions that lead to an attempt. Only for these does it matter what else the call may be repeating."""
Settling = AskProvider | CheckReceipt | ClearDoubt
Action = Park | Attempt | BackOff | WaitForOriginal | Settling | Asking | Reuse | Report | Strand | AskAgain | PlanAgain

GIVEN_UP = Report("unknown", entries.GIVEN_UP)
UNWANTED = Report("not-run", "This call was stopped so that the work before it could be undone. It has had no effect.")
OVERTAKEN = Report("not-run", f"{entries.OVERTAKEN} this call was not run. Ask for it again if it is still wanted.")


def decide(rules: Rules, call: CallState, facts: Facts, effect: Effect | None, now: datetime) -> Action:
    """The next action for a call that has no outcome yet. A read has no `effect`."""
    action = _next(rules, call, facts, effect, now)
    # While a message is unread, a call may still end, or settle an attempt that it has made. Nothing new may begin.
    may_go_on = isinstance(action, Reuse | Report) or (facts.was_attempted and effect and effect.unsettled)
    return OVERTAKEN if facts.has_message and not may_go_on else action


def _next(rules: Rules, call: CallState, facts: Facts, effect: Effect | None, now: datetime) -> Action:
    if call.is_unwanted and not (effect and effect.unsettled):
        return UNWANTED
    # An open question binds, whatever the code now says. Only for a duplicate is there nothing left to decide.
    is_duplicate = (
        facts.is_overtaken and rules.on_repeat == "reuse" and effect and (effect.unsettled or effect.state == DONE)
    )
    if facts.is_asked and not is_duplicate:
        return WaitForAnswer()
    if undo := facts.undo:
        why = undo.why or "its outcome was not recorded"
        return _while_in_flight(Rules(), undo, now) if undo.in_flight else AskAboutDoubt(why)
    if facts.has_undo_concern and effect and not effect.may_have_happened:
        return AskPermission("undo")
    if effect:
        if effect.receipt and rules.database is not None and effect.unsettled:
            return _by_receipt(call, effect, now)
        if effect.in_flight:
            return _while_in_flight(rules, effect, now)
        if effect.state == DOUBT:
            return _after_doubt(rules, call, effect, now)
        if effect.state == RETRY and not (call.cannot_redo or facts.defaults_changed or facts.restored):
            return Attempt(redo=True)
        if effect.state == ABANDONED and rules.on_repeat != "run":
            return GIVEN_UP
        reuses = rules.on_repeat == "reuse" or (rules.on_repeat == "reuse-in-run" and facts.done_in_this_run)
        if effect.done_by and reuses and not facts.may_be_undone:
            return Reuse(effect.done_by)
    if call.defect and facts.is_edited and call.defect.category != "unknown-tool":
        return AskAgain(call.defect.message)
    if call.defect:
        return Strand(call.defect.message) if facts.was_answered else Report(call.defect.category, call.defect.message)
    if call.failure and call.failure_was_own:
        # An effect that gets here is not in doubt, so only a refusal stands in the way of another attempt.
        # A transaction that is known not to have committed has failed as a read does.
        final = call.failure.refused if effect and rules.database is None else call.failure.category != "transient"
        if final or not call.attempts_left:
            return Report(call.failure.category, call.failure.message)
    approved = None if facts.defaults_changed else facts.approved
    is_same = bool(effect and effect.done_by) and rules.on_repeat != "run" and approved != "repeat"
    if is_same or facts.may_repeat or facts.restored:
        return AskPermission("repeat", is_same)
    if facts.defaults_changed or (call.needs_approval and not approved):
        return AskPermission("approval")
    return BackOff(call.backoff) if call.backoff else Attempt()


def after_wait(
    for_result: bool, until: datetime | None, delivered_at: datetime | None, now: datetime
) -> Literal["waiting", "over", "expired"]:
    """Of a call whose tool has finished and parked the run. Whatever happens, the tool is not attempted again."""
    if delivered_at and (not until or delivered_at <= until):
        return "over"
    if until and now >= until:
        return "expired" if for_result else "over"
    return "waiting"


def _by_receipt(call: CallState, effect: Effect, now: datetime) -> Action:
    """The receipt decides even against an attempt that is still running, so there is no time to wait out."""
    if effect.state == EXECUTING and not effect.lost and not (effect.deadline and now > effect.deadline):
        return WaitForOriginal()
    if not call.inquiry or call.inquiry.attempt != effect.attempt:
        return CheckReceipt()
    if call.inquiry.not_done:
        return ClearDoubt(is_voided=True)
    return AskAboutDoubt(f"{effect.why or 'its last attempt may still be running'}, and {call.inquiry.why}")


def _while_in_flight(rules: Rules, effect: Effect, now: datetime) -> Action:
    if effect.lost and not (effect.ends_by and (rules.can_recover or rules.safe_for)):
        # Waiting for the deadline would end in the same question.
        return AskAboutDoubt("its process lost touch with the journal, and may have died or may still act")
    if effect.state == OVERDUE or (effect.deadline and now > effect.deadline):
        return AskAboutDoubt("its last attempt passed its deadline and is still running")
    return WaitForOriginal()


def _after_doubt(rules: Rules, call: CallState, effect: Effect, now: datetime) -> Action:
    if rules.can_recover and not call.cannot_redo:
        if not call.inquiry or call.inquiry.attempt != effect.attempt:
            return AskProvider()
        if call.inquiry.not_done:
            # The request may still be on its way, so only an answer sought after that time is final.
            early = call.inquiry.too_early_by
            return AskProvider(after=min(early, _ASK_AGAIN_SECONDS)) if early > 0 else ClearDoubt()
    refused = call.failure and call.failure.refused
    if _provider_remembers(rules, effect, now) and call.attempts_left and not refused and not call.cannot_redo:
        return BackOff(call.backoff) if call.backoff else Attempt(redo=True)
    return AskAboutDoubt(effect.why or "its outcome was not recorded")


def _provider_remembers(rules: Rules, effect: Effect, now: datetime) -> bool:
    """Both the deploy that made the doubted attempt and the current one must vouch for the key."""
    if not (rules.safe_for and effect.safe_until and effect.first_at):
        return False
    return now < min(effect.safe_until, effect.first_at + rules.safe_for)
