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
    """An answer from `recover`, or from a search for a receipt, that did not confirm the effect."""

    attempt: int
    not_done: bool
    """True if the answer was that the effect has not happened, and False if it could not tell."""
    too_early_by: float
    """The seconds of `settle` that were left when the provider was asked."""
    at: float = 0.0
    """When the provider was asked, on a monotonic clock."""
    why: str | None = None
    """Why the receipt could not settle the doubt."""


@dataclass(slots=True)
class CallState:
    """What the current execution of a run has learnt about a call. None of it needs to outlive the process."""

    defect: Failure | None = None
    """Why the call cannot run as it was asked for: no such tool, or bad arguments."""
    needs_approval: bool = False
    cannot_redo: bool = False
    """True if this run cannot resend the attempt in doubt, as when the tool is gone or rejects its arguments."""
    failure: Failure | None = None
    """How the last attempt failed."""
    failure_was_own: bool = True
    """False when the failed attempt carried the arguments of another call for the same effect."""
    attempts_left: bool = True
    backoff: float = 0.0
    """The seconds that are still to be waited before the next attempt."""
    inquiry: Inquiry | None = None
    has_backed_off: bool = False
    is_unwanted: bool = False
    """True if the call's run or block is about to be undone, so that only its doubt is still to be settled."""
    planned_for: str | None = None
    """The arguments that this state was worked out for. A person may change the call's arguments meanwhile."""
    secrets: str | None = None
    """The paths, as JSON, of the declared secrets in arguments that a person has supplied."""
    has_begun: bool = False
    """True for a read that was started before it was journaled."""


class Facts(NamedTuple):
    """What the journal says about a call, besides the state of its effect."""

    approved: Reason | None = None
    """What a person has approved. It is "repeat" if they knew that the very same effect was done or on its way."""
    is_asked: bool = False
    """True if a question about whether the call may run is open."""
    is_overtaken: bool = False
    """True if another call has started the very same effect since that question was asked."""
    was_answered: bool = False
    """True if a person has said that the call is to run."""
    defaults_changed: bool = False
    """True if the defaults that a person was shown, or that an attempt had, now come out differently."""
    done_in_this_run: bool = False
    may_repeat: bool = False
    """True if the call may be a duplicate of an earlier one, but is not certainly so."""
    restored: bool = False
    """True if the run was restored from a backup, and so may have gone further than the journal knows."""
    undo: Effect | None = None
    """If the call's effect is being undone, the effect of that undo."""
    may_be_undone: bool = False
    """True if the effect's undo tool has been called directly, so that doing the effect again may be intended."""
    has_undo_concern: bool = False
    """True if the call is an undo, and there is a reason to hesitate that no person has approved yet."""
    is_edited: bool = False
    """True if a person has changed the call's arguments."""
    has_message: bool = False
    """True if the user has sent a message that the model has not read."""
    was_attempted: bool = False


@dataclass(frozen=True, slots=True)
class Attempt:
    """Execute the tool."""

    redo: bool = False
    """True to send the arguments of the attempt that was in doubt, rather than the call's own."""


@dataclass(frozen=True, slots=True)
class BackOff:
    """Sleep before the next attempt."""

    seconds: float


@dataclass(frozen=True, slots=True)
class WaitForOriginal:
    """Wait for the attempt that is already in flight for the same effect."""


@dataclass(frozen=True, slots=True)
class AskProvider:
    """Call the tool's `recover` function, after this many seconds."""

    after: float = 0.0


@dataclass(frozen=True, slots=True)
class CheckReceipt:
    """Look for the attempt's receipt in the user's database."""


@dataclass(frozen=True, slots=True)
class ClearDoubt:
    """Record that the attempt in doubt had no effect, as `recover` or a void receipt has shown."""

    is_voided: bool = False


@dataclass(frozen=True, slots=True)
class AskAboutDoubt:
    """Ask a person whether the effect happened."""

    detail: str


@dataclass(frozen=True, slots=True)
class AskPermission:
    """Ask a person whether the call may run."""

    reason: Literal["approval", "repeat", "undo"]
    is_same: bool = False
    """True if the very same effect is done already."""


@dataclass(frozen=True, slots=True)
class WaitForAnswer:
    """Keep waiting for the question that is already open."""


@dataclass(frozen=True, slots=True)
class Reuse:
    """End the call with the result of the `original` call, without running the tool."""

    original: CallRef


@dataclass(frozen=True, slots=True)
class Report:
    """End the call without a result, and tell the model why."""

    category: Category
    message: str


@dataclass(frozen=True, slots=True)
class Strand:
    """Stop the run, because this code cannot make a call that a person has said is to run."""

    problem: str


@dataclass(frozen=True, slots=True)
class AskAgain:
    """Ask for approval again, because the arguments that a person has supplied cannot be used."""

    problem: str


@dataclass(frozen=True, slots=True)
class PlanAgain:
    """Plan the call again, because a person has changed its arguments since it was planned."""


@dataclass(frozen=True, slots=True)
class Park:
    """Keep the call open until its wait is over, or its paused sub-agent can go on."""


Asking = AskAboutDoubt | AskPermission | WaitForAnswer
Starting = Attempt | BackOff | AskPermission
"""The actions that lead to an attempt. Only for these does it matter what else the call may be repeating."""
_Settling = AskProvider | CheckReceipt | ClearDoubt
Action = (
    Park | Attempt | BackOff | WaitForOriginal | _Settling | Asking | Reuse | Report | Strand | AskAgain | PlanAgain
)

GIVEN_UP = Report("unknown", entries.GIVEN_UP)
UNWANTED = Report("not-run", "This call was stopped so that the work before it could be undone. It has had no effect.")
OVERTAKEN = Report("not-run", f"{entries.OVERTAKEN} this call was not run. Ask for it again if it is still wanted.")


def decide(rules: Rules, call: CallState, facts: Facts, effect: Effect | None, now: datetime) -> Action:
    """Return the next action for a call that has no outcome yet. `effect` is None for a read."""
    action = _next(rules, call, facts, effect, now)
    # While a message is unread, a call may still end, or settle an attempt that it has made. Nothing new may begin.
    may_go_on = isinstance(action, Reuse | Report) or (facts.was_attempted and effect and effect.unsettled)
    return OVERTAKEN if facts.has_message and not may_go_on else action


def _next(rules: Rules, call: CallState, facts: Facts, effect: Effect | None, now: datetime) -> Action:
    if call.is_unwanted and not (effect and effect.unsettled):
        return UNWANTED
    # An open question must be answered even if the current code would not ask it. The exception is a call that has
    # become a duplicate of another, since nothing is left to decide.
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
    """Return the state of the wait of a call whose tool has finished. The tool is not attempted again in any case.

    `for_result` is True if the call waits for a delivered result, and False if it only waits until a time.
    """
    if delivered_at and (not until or delivered_at <= until):
        return "over"
    if until and now >= until:
        return "expired" if for_result else "over"
    return "waiting"


def _by_receipt(call: CallState, effect: Effect, now: datetime) -> Action:
    """Settle the effect by its receipt. That works even while the attempt is running, so no `settle` time applies."""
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
    """Return whether the key is safe to send again, by the `safe_for` of both the old deploy and the current one."""
    if not (rules.safe_for and effect.safe_until and effect.first_at):
        return False
    return now < min(effect.safe_until, effect.first_at + rules.safe_for)
