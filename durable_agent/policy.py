"""The rules for a side effect: its states, and what each event does to them. `actions.py` says what a call does next.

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

from durable_agent import clock
from durable_agent.records import CallRef, Category, Decision, Fate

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
"""The start of every undo's key. No other effect's key can start with it, since those are hexadecimal."""

# What is known


class Rules(NamedTuple):
    """The options of a call's tool, as the tool is deployed now."""

    on_repeat: Literal["reuse", "reuse-in-run", "ask", "run"] = "ask"
    """What a call does when its effect is done already. "reuse-in-run" reuses within one run, and asks otherwise."""
    safe_for: timedelta | None = None
    """How long the provider remembers an idempotency key, so that sending it again is safe."""
    can_recover: bool = False
    """True if the tool has a `recover` function, which asks the provider whether an effect happened."""
    settle: timedelta = timedelta(0)
    """How long after an attempt has ended its request may still reach the provider."""
    timeout: timedelta | None = None
    is_keyed: bool = False
    """True if the tool has an `idempotency_key`, which says what makes two calls the same."""
    database: str | None = None
    """For a tool with `transaction=`, the id of its database. It is empty until that database has been reached."""


class Receipt(NamedTuple):
    """Where and when an attempt with `transaction=` began, which is what is needed to ask for its receipt."""

    database: str
    started_at: str


class Failure(NamedTuple):
    """Why an attempt failed, or why a call cannot be attempted."""

    category: Category
    message: str
    harmless: bool
    """True if it is certain that the attempt changed nothing."""
    retry_after: float | None = None

    @property
    def refused(self) -> bool:
        """True if nothing happened and another attempt would fail in the same way."""
        return self.harmless and self.category != "transient"


class Effect(NamedTuple):
    """One effect in the outside world, shared by every call that asks for it."""

    key: str
    state: State = FREE
    generation: int = 0
    """The suffix of the provider's key. It goes up whenever the provider must see a new key."""
    attempt: int = 0
    """The number of intents so far. It keeps news of an old attempt from being taken for news of the current one."""
    call: CallRef | None = None
    """The call whose arguments were last sent."""
    done_by: CallRef | None = None
    """The last call through which the effect happened, unless that has been undone or released."""
    doubted: bool = False
    """True if an earlier attempt may have had the effect."""
    first_at: datetime | None = None
    """When the provider may first have seen the current key."""
    safe_until: datetime | None = None
    """Until when the provider remembers the current key, by the `safe_for` that the attempt was made under."""
    deadline: datetime | None = None
    ended_at: datetime | None = None
    """When the last attempt that may have happened ended."""
    owner: str | None = None
    """The process that is making the attempt."""
    why: str | None = None
    """Why the effect is in doubt, in words for a person."""
    defaults: str | None = None
    """A fingerprint of the default values that an unsettled attempt was given."""
    receipt: Receipt | None = None
    """Set if the unsettled attempt can commit only together with its receipt."""
    lost: bool = False
    """True if the owner is out of touch, and so may have died or may still be executing. This is never stored."""

    @property
    def provider_key(self) -> str:
        """The idempotency key that the tool passes to its provider."""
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


# The events. An event with an `attempt` field is news of that one attempt.


class Started(NamedTuple):
    """An attempt is about to send the arguments of `call`. This event is the intent."""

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
    """This call will not be sent again as it was, for example because its run is cancelled or its defaults changed."""

    call: CallRef


@dataclass(frozen=True, slots=True)
class ProcessDied:
    """The process that was making the attempt is gone."""

    is_certain: bool = True
    """False if the process is only out of touch, and the attempt's deadline has passed."""


class NotFound:
    """`recover` has found no trace of the effect, after the time that a request may need to arrive."""


class Voided:
    """A void receipt has taken the place of the attempt's own, so the attempt has not committed and never can."""


class AnsweredDone:
    """A person says that the effect happened."""


class AnsweredRetry:
    """A person says that the effect did not happen, and that the call is to be sent once more."""


class AnsweredSkip:
    """A person says that the effect did not happen, and that the run is to go on without it."""


class AnsweredAbandon:
    """A person says that nobody will ever know whether the effect happened."""


class Released:
    """An operator lets the effect be done again."""


class UndoStarted(NamedTuple):
    """An attempt is about to undo what `call` has done."""

    call: CallRef


class Undone(NamedTuple):
    """What `call` did has been undone. If an `earlier` call had done the same effect before it, that still stands."""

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
    # These events are what others find out about the attempt.
    (PassedDeadline, (EXECUTING,), OVERDUE),
    (PassedDeadline, (OVERDUE, DOUBT, RETRY, *_SETTLED), IGNORED),
    (ProcessDied, _IN_FLIGHT, DOUBT),
    (NotFound, (DOUBT,), FREE),
    (Voided, _UNSETTLED, FREE),
    # These are people's decisions. `can_answer` says when they may answer for an attempt in flight.
    (AnsweredDone, _UNSETTLED, DONE),
    (AnsweredRetry, _UNSETTLED, RETRY),
    (AnsweredSkip, _UNSETTLED, FREE),
    (AnsweredAbandon, _UNSETTLED, ABANDONED),
    (Released, _SETTLED, FREE),
    # A dropped call's retry must be dropped too. Otherwise the next equal call would send it without approval.
    (CallDropped, (RETRY,), FREE),
    (CallDropped, (*_UNSETTLED, *_SETTLED, UNDOING), IGNORED),
    # News of the effect's undo changes nothing if a later call has repeated the effect, or is repeating it.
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
    """An event met a state that the table does not allow. This is a bug, and rolls the transaction back."""


def after(effect: Effect, event: Event, now: datetime) -> Effect:
    """Return the effect as it is after the event, or the very same object if the event is ignored."""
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
    # It is now certain that nothing happened. The `safe_for` period has begun only if some attempt reached the
    # provider.
    first_at = None if isinstance(event, Unsent) and not effect.ended_at else effect.first_at
    effect = effect._replace(receipt=None)
    return effect._replace(state=state, first_at=first_at, doubted=False, owner=None, why=None, defaults=None)


def failure_of(intent: Effect, failure: Failure) -> News:
    """Return the event that a failed attempt stands for. `intent` is the effect as it was when that attempt began."""
    if not failure.harmless:
        return Failed(intent.attempt, failure.message)
    if intent.doubted:
        return ResendFailed(intent.attempt)
    return Refused(intent.attempt) if failure.refused else Unsent(intent.attempt)


def has_vanished(effect: Effect, fate: Fate, now: datetime) -> bool:
    """Return whether the attempt in flight is over. An owner that is out of touch may go on until the deadline."""
    return fate == "dead" or (fate == "lost" and effect.ends_by is not None and now > effect.ends_by)


def can_answer(effect: Effect, decision: Decision) -> bool:
    """Return whether a person may give this decision yet.

    Nobody can say that an effect did not happen while its attempt may still act.
    """
    if effect.lost:
        # With no deadline to wait for, only a person can know that its process is gone.
        return decision in ("done", "abandon") or not effect.ends_by
    return not effect.in_flight


def time_to_settle(rules: Rules, effect: Effect, now: datetime) -> float:
    """Return the seconds for which the request of the attempt in doubt may still be on its way."""
    passed = max(now - (effect.ended_at or now), timedelta(0))
    return max((rules.settle - passed).total_seconds(), 0.0)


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
