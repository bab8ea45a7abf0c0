"""The rules for a side effect: its states, what each event does to them, and what a call does next.

A *call* is a model's request to run a tool. Its *effect* is the change in the outside world that it asks for, which
the journal keeps as one `Effect`. Calls that ask for the same effect share it, whichever run they are in, and
`repeats.py` says which calls those are. An *attempt* is one execution of the tool.

No database can commit together with a bank, so the engine writes down its *intent* before each attempt, and the
outcome after it. Whatever comes between the two leaves the effect in *doubt*: it may or may not have happened. The
whole guarantee is that a doubt is never guessed at. Only the attempt itself, the provider or a person can end one.
For a tool with `transaction=`, the provider is the user's database, and is asked through the attempt's *receipt*.

    FREE        It has not happened, as far as the last attempt goes, and may be attempted.
    EXECUTING   The intent is on disk, and a process is making the attempt.
    OVERDUE     The attempt was seen running after its deadline. A thread cannot be stopped, so it may act at any time.
    DOUBT       The attempt is over, and nobody knows whether it had its effect.
    RETRY       A person has said that it did not happen, and that the same call is to be sent once more.
    DONE        It happened.
    ABANDONED   A person has said that nobody will ever know. It is never attempted again by mistake.
    UNDOING     Its undo, which is an effect too, is in flight or in doubt. So nobody knows whether it still stands.

`TRANSITIONS` lists every event that can meet every state, and `after` raises on any other pair. An attempt's news can
come late, as when its process was wrongly taken for dead. Late news still counts while the effect is unsettled. Once
the effect is settled, or a newer attempt has begun, the news is ignored.

Nothing here does I/O. The journal evaluates these rules inside the transaction that acts on them, so no other
process can come between a decision and its record.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Final, Literal, NamedTuple, get_args

from durable_agent import clock, entries
from durable_agent.records import CallRef, Category, Decision, Fate, Reason

_ASK_AGAIN_SECONDS = 2.0

State = Literal["free", "executing", "overdue", "doubt", "retry", "done", "abandoned", "undoing"]
FREE: Final = "free"
EXECUTING: Final = "executing"
OVERDUE: Final = "overdue"
DOUBT: Final = "doubt"
RETRY: Final = "retry"
DONE: Final = "done"
ABANDONED: Final = "abandoned"
UNDOING: Final = "undoing"
UNDO_PREFIX: Final = "undo"
"""The key of an undo starts with this, and no other key can, since the others are hexadecimal."""

# What is known


class Rules(NamedTuple):
    """The options that bear on a call, as its tool is deployed now."""

    on_repeat: Literal["reuse", "reuse-in-run", "ask", "run"] = "ask"
    """What a call does when its effect is done already. With "reuse-in-run", one in another run asks."""
    safe_for: timedelta | None = None
    can_recover: bool = False
    settle: timedelta = timedelta(0)
    timeout: timedelta | None = None
    is_keyed: bool = False
    database: str | None = None
    """For a tool with `transaction=`, the id of its database. Empty until that has been reached."""


class Receipt(NamedTuple):
    """Where and when an attempt with `transaction=` began, which is what is needed to ask for its receipt."""

    database: str
    started_at: str


class Failure(NamedTuple):
    category: Category
    message: str
    harmless: bool
    """It is certain that this attempt changed nothing."""
    retry_after: float | None = None

    @property
    def refused(self) -> bool:
        return self.harmless and self.category != "transient"


class Effect(NamedTuple):
    """One effect in the outside world, shared by every call that asks for it."""

    key: str
    state: State = FREE
    generation: int = 0
    """Moves on when the provider must see a new key."""
    attempt: int = 0
    """Counts every intent, so that news of an old attempt cannot be taken for news of the current one."""
    call: CallRef | None = None
    """The call whose arguments were last sent."""
    done_by: CallRef | None = None
    doubted: bool = False
    """An earlier attempt may have happened."""
    first_at: datetime | None = None
    """When the provider may first have seen the current key."""
    safe_until: datetime | None = None
    deadline: datetime | None = None
    ended_at: datetime | None = None
    """When the last attempt that may have happened ended."""
    owner: str | None = None
    why: str | None = None
    defaults: str | None = None
    """A trace of the defaults that an unsettled attempt was given."""
    receipt: Receipt | None = None
    """Set if the unsettled attempt can commit only together with its receipt."""
    lost: bool = False
    """Its owner is out of touch, and may have died or may still be executing it. Never stored."""

    @property
    def provider_key(self) -> str:
        return f"{self.key[:48]}-{self.generation}"

    @property
    def is_undo(self) -> bool:
        return self.key.startswith(UNDO_PREFIX)

    @property
    def in_flight(self) -> bool:
        return self.state in (EXECUTING, OVERDUE)

    @property
    def ends_by(self) -> datetime | None:
        """The deadline of the attempt in flight, or None if it was seen running after that and so may still act."""
        return self.deadline if self.state == EXECUTING else None

    @property
    def unsettled(self) -> bool:
        return self.in_flight or self.state == DOUBT

    @property
    def may_have_happened(self) -> bool:
        return self.state not in (FREE, RETRY)

    @property
    def holder(self) -> CallRef | None:
        """The call through which the effect has happened or may yet happen, if there is one."""
        return self.done_by if self.state in (FREE, DONE) else self.call


# The events. Those with an `attempt` are news of that one attempt.


class Started(NamedTuple):
    """The intent to send the arguments of `call`."""

    rules: Rules
    call: CallRef
    owner: str
    defaults: str | None = None


class Withdrawn(NamedTuple):
    """The attempt was never begun, so the effect is as it was `before` the intent."""

    attempt: int
    before: Effect


class Succeeded(NamedTuple):
    """The tool has returned, or `recover` has found the effect at the provider."""

    attempt: int


class Unsent(NamedTuple):
    """The request never reached the provider."""

    attempt: int


class Refused(NamedTuple):
    """The provider has refused the request."""

    attempt: int


class ResendFailed(NamedTuple):
    """An attempt to settle a doubt has changed nothing, which says nothing about the attempt in doubt."""

    attempt: int


class Failed(NamedTuple):
    """The attempt has ended in a way that does not tell whether it had its effect."""

    attempt: int
    message: str


class PassedDeadline(NamedTuple):
    """The attempt was seen running after its deadline, or after its caller had left."""

    attempt: int


class CallDropped(NamedTuple):
    """This call will not be sent again as it was: its run is cancelled or erased, or its defaults have changed."""

    call: CallRef


@dataclass(frozen=True, slots=True)
class ProcessDied:
    is_certain: bool = True
    """Otherwise it is only out of touch, and its deadline has passed."""


@dataclass(frozen=True, slots=True)
class NotFound:
    """`recover` has found no trace of the effect, after the time that a request may need to arrive."""


@dataclass(frozen=True, slots=True)
class Voided:
    """A void receipt is in the place of the attempt's own, so the attempt has not committed and never can."""


@dataclass(frozen=True, slots=True)
class AnsweredDone:
    pass


@dataclass(frozen=True, slots=True)
class AnsweredRetry:
    pass


@dataclass(frozen=True, slots=True)
class AnsweredSkip:
    pass


@dataclass(frozen=True, slots=True)
class AnsweredAbandon:
    pass


@dataclass(frozen=True, slots=True)
class Released:
    """An operator lets the effect be done again."""


class UndoStarted(NamedTuple):
    """The intent to undo what `call` has done."""

    call: CallRef


class Undone(NamedTuple):
    """What `call` did is taken back. If it was a repeat, the `earlier` call's deed still stands."""

    call: CallRef
    earlier: CallRef | None


class UndoMissed(NamedTuple):
    """The undo has certainly not happened, so what `call` did stands."""

    call: CallRef


class UndoLeftUnknown(NamedTuple):
    """Nobody will ever know whether what `call` did stands: either it or its undo was abandoned."""

    call: CallRef


UndoNews = UndoStarted | Undone | UndoMissed | UndoLeftUnknown
News = Withdrawn | Succeeded | Unsent | Refused | ResendFailed | Failed | PassedDeadline
Answered = AnsweredDone | AnsweredRetry | AnsweredSkip | AnsweredAbandon
Event = Started | News | Answered | CallDropped | ProcessDied | NotFound | Voided | Released | UndoNews

ANSWERS: dict[Decision, Answered] = {
    "done": AnsweredDone(),
    "retry": AnsweredRetry(),
    "skip": AnsweredSkip(),
    "abandon": AnsweredAbandon(),
}

IGNORED: Final = "ignored"
AS_BEFORE: Final = "as before"
_IN_FLIGHT: tuple[State, ...] = (EXECUTING, OVERDUE)
_UNSETTLED: tuple[State, ...] = (*_IN_FLIGHT, DOUBT)
_SETTLED: tuple[State, ...] = (FREE, DONE, ABANDONED)
_NOT_UNDOING: tuple[State, ...] = (*_UNSETTLED, *_SETTLED, RETRY)
_Target = State | Literal["ignored", "as before"]

_TABLE: list[tuple[type[Event], tuple[State, ...], _Target]] = [
    # A settled effect is attempted again only on purpose, and one in doubt only under a key that the provider knows.
    (Started, (*_SETTLED, DOUBT, RETRY), EXECUTING),
    (Withdrawn, _UNSETTLED, AS_BEFORE),
    (Withdrawn, (*_SETTLED, RETRY), IGNORED),
    # What the attempt itself reports is the truth, even after a person has ordered a retry.
    (Succeeded, (*_UNSETTLED, RETRY), DONE),
    (Unsent, (*_UNSETTLED, RETRY), FREE),
    (Refused, (*_UNSETTLED, RETRY), FREE),
    (ResendFailed, (*_UNSETTLED, RETRY), DOUBT),
    (Failed, (*_UNSETTLED, RETRY), DOUBT),
    (Succeeded, _SETTLED, IGNORED),
    (Unsent, _SETTLED, IGNORED),
    (Refused, _SETTLED, IGNORED),
    (ResendFailed, _SETTLED, IGNORED),
    (Failed, _SETTLED, IGNORED),
    # What others find out about the attempt.
    (PassedDeadline, (EXECUTING,), OVERDUE),
    (PassedDeadline, (OVERDUE, DOUBT, RETRY, *_SETTLED), IGNORED),
    (ProcessDied, _IN_FLIGHT, DOUBT),
    (NotFound, (DOUBT,), FREE),
    (Voided, _UNSETTLED, FREE),
    # What people decide. `can_answer` says when they may answer for an attempt in flight.
    (AnsweredDone, _UNSETTLED, DONE),
    (AnsweredRetry, _UNSETTLED, RETRY),
    (AnsweredSkip, _UNSETTLED, FREE),
    (AnsweredAbandon, _UNSETTLED, ABANDONED),
    (Released, _SETTLED, FREE),
    # A retry that nobody wants must not be left for the next call to send, which nobody has approved.
    (CallDropped, (RETRY,), FREE),
    (CallDropped, (*_UNSETTLED, *_SETTLED, UNDOING), IGNORED),
    # What becomes of its undo. That changes nothing here if a later call has repeated the effect, or is repeating it.
    (UndoStarted, _SETTLED, UNDOING),
    (UndoStarted, (*_UNSETTLED, RETRY, UNDOING), IGNORED),
    (Undone, (UNDOING,), FREE),
    (UndoMissed, (UNDOING,), DONE),
    (UndoLeftUnknown, (UNDOING,), ABANDONED),
    *((event, _NOT_UNDOING, IGNORED) for event in (Undone, UndoMissed, UndoLeftUnknown)),
    # Only a settled effect is undone, so any news of its attempts is late.
    *((event, (UNDOING,), IGNORED) for event in get_args(News)),
]
TRANSITIONS: dict[tuple[State, type[Event]], _Target] = {
    (state, event): target for event, states, target in _TABLE for state in states
}


class IllegalTransition(AssertionError):
    """A bug in the engine. The transaction that meets it is rolled back."""


def after(effect: Effect, event: Event, now: datetime) -> Effect:
    """The effect after an event. It is the very same object if the event is ignored."""
    if (state := TRANSITIONS.get((effect.state, type(event)))) is None:
        raise IllegalTransition(f"{type(event).__name__} cannot happen to an effect that is {effect.state}.")
    is_stale = getattr(event, "attempt", effect.attempt) != effect.attempt
    if state == IGNORED or is_stale or (isinstance(event, CallDropped) and event.call != effect.call):
        return effect
    if isinstance(event, UndoNews) and event.call != effect.holder:
        return effect
    if state == AS_BEFORE:
        assert isinstance(event, Withdrawn)
        return event.before._replace(attempt=effect.attempt)
    match event:
        case Started():
            return _intent(effect, event, now)
        case Succeeded() | AnsweredDone():
            return Effect(effect.key, state, effect.generation, effect.attempt, effect.call, done_by=effect.call)
        case AnsweredAbandon():
            return Effect(effect.key, state, effect.generation, effect.attempt, effect.call, effect.done_by)
        case Refused() | AnsweredSkip() | Released():
            # Providers replay a stored answer, so a new try needs a new key.
            done_by = None if isinstance(event, Released) else effect.done_by
            return Effect(effect.key, state, effect.generation + 1, effect.attempt, effect.call, done_by)
        case Undone(earlier=earlier):
            return Effect(effect.key, state, effect.generation + 1, effect.attempt, effect.call, earlier)
        case UndoStarted(call=call) | UndoMissed(call=call) | UndoLeftUnknown(call=call):
            return effect._replace(state=state, call=call)
        case Failed(message=message):
            why = f"its last attempt ended with: {message.rstrip('.')}"
            return effect._replace(state=state, doubted=True, ended_at=now, owner=None, why=why)
        case ProcessDied(is_certain=is_certain):
            how = "died" if is_certain else "lost touch with the journal, and its deadline passed,"
            why, ended_at = f"its process {how} before the result was recorded", min(effect.ends_by or now, now)
            return effect._replace(state=state, doubted=True, ended_at=ended_at, owner=None, why=why)
        case ResendFailed():
            return effect._replace(state=state, doubted=True, owner=None)
        case PassedDeadline():
            return effect._replace(state=state)
    # It is now certain that nothing happened. Unless some attempt reached the provider, the key's span has not begun.
    first_at = None if isinstance(event, Unsent) and not effect.ended_at else effect.first_at
    effect = effect._replace(receipt=None)
    return effect._replace(state=state, first_at=first_at, doubted=False, owner=None, why=None, defaults=None)


def failure_of(intent: Effect, failure: Failure) -> News:
    """The event that a failed attempt stands for. `intent` is the effect as that attempt started it."""
    if not failure.harmless:
        return Failed(intent.attempt, failure.message)
    if intent.doubted:
        return ResendFailed(intent.attempt)
    return Refused(intent.attempt) if failure.refused else Unsent(intent.attempt)


def _intent(effect: Effect, event: Started, now: datetime) -> Effect:
    rules, doubted, first_at = event.rules, effect.state == DOUBT, effect.first_at or now
    safe_until = first_at + rules.safe_for if rules.safe_for else None
    return Effect(
        key=effect.key,
        state=EXECUTING,
        generation=effect.generation + (effect.state in (DONE, ABANDONED)),
        attempt=effect.attempt + 1,
        call=event.call,
        done_by=effect.done_by,
        doubted=doubted,
        first_at=first_at,
        safe_until=effect.safe_until if doubted else safe_until,
        deadline=now + rules.timeout if rules.timeout else None,
        ended_at=effect.ended_at,
        owner=event.owner,
        why=effect.why,
        defaults=effect.defaults if doubted else event.defaults,
        receipt=None if doubted or rules.database is None else Receipt(rules.database, clock.stamp(now)),
    )


# What a call does next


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
class Park:
    pass


Asking = AskAboutDoubt | AskPermission | WaitForAnswer
Settling = AskProvider | CheckReceipt | ClearDoubt
Action = Park | Attempt | BackOff | WaitForOriginal | Settling | Asking | Reuse | Report | Strand

GIVEN_UP = Report("unknown", entries.GIVEN_UP)
UNWANTED = Report("not-run", "This call was stopped so that the work before it could be undone. It has had no effect.")


def decide(rules: Rules, call: CallState, facts: Facts, effect: Effect | None, now: datetime) -> Action:
    """The next action for a call that has no outcome yet. A read has no `effect`."""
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


def has_vanished(effect: Effect, fate: Fate, now: datetime) -> bool:
    """Whether the attempt in flight is certainly over. An owner that is out of touch may go on until the deadline."""
    return fate == "dead" or (fate == "lost" and effect.ends_by is not None and now > effect.ends_by)


def can_answer(effect: Effect, decision: Decision) -> bool:
    """Nobody can say that an attempt did not happen while it still may."""
    if effect.lost:
        # With no deadline to wait for, only a person can know that its process is gone.
        return decision in ("done", "abandon") or not effect.ends_by
    return not effect.in_flight


def time_to_settle(rules: Rules, effect: Effect, now: datetime) -> float:
    """The seconds for which the request of the attempt in doubt may still be on its way."""
    passed = max(now - (effect.ended_at or now), timedelta(0))
    return max((rules.settle - passed).total_seconds(), 0.0)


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
