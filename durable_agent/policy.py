"""The rules for one call: (the tool's options, the call, its work, the time) -> what happens next.

Nothing here does I/O. The journal evaluates these rules inside the transaction that acts on them, so no
other process can come between a decision and its record.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from durable_agent.records import CallRef, Category, Decision, Reason

_ASK_AGAIN_SECONDS = 2.0

# What is known


class Rules(NamedTuple):
    """The options that bear on a call, as its tool is deployed now."""

    on_repeat: Literal["reuse", "ask", "run"] = "ask"
    safe_for: timedelta | None = None
    can_recover: bool = False
    settle: timedelta = timedelta(0)
    timeout: timedelta | None = None


class Failure(NamedTuple):
    category: Category
    message: str
    harmless: bool
    """It is certain that this attempt changed nothing."""
    retry_after: float | None = None

    @property
    def refused(self) -> bool:
        return self.harmless and self.category != "transient"


class Work(NamedTuple):
    """One piece of work in the outside world, shared by every call that asks for it."""

    key: str
    state: Literal["free", "executing", "overdue", "doubt", "retry", "done", "abandoned"] = "free"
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
    lost: bool = False
    """Its owner is out of touch, and may have died or may still be executing it. Never stored."""

    @property
    def provider_key(self) -> str:
        return f"{self.key[:48]}-{self.generation}"

    @property
    def in_flight(self) -> bool:
        return self.state in ("executing", "overdue")

    @property
    def ends_by(self) -> datetime | None:
        """When an attempt in flight can be taken to have ended. For one seen to pass its deadline, never."""
        return self.deadline if self.state == "executing" else None

    @property
    def unsettled(self) -> bool:
        return self.in_flight or self.state == "doubt"


class Inquiry(NamedTuple):
    """An answer from `recover` other than `Done`."""

    attempt: int
    at: datetime
    not_done: bool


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
    """False when the failed attempt carried a twin's arguments."""
    attempts_left: bool = True
    backoff: float = 0.0
    inquiry: Inquiry | None = None


# What can happen next


@dataclass(frozen=True, slots=True)
class Attempt:
    redo: bool = False
    """Send the arguments of the attempt that was in doubt, not the call's own."""


@dataclass(frozen=True, slots=True)
class BackOff:
    seconds: float


@dataclass(frozen=True, slots=True)
class WaitForTwin:
    pass


@dataclass(frozen=True, slots=True)
class AskProvider:
    after: float = 0.0


@dataclass(frozen=True, slots=True)
class ClearDoubt:
    pass


@dataclass(frozen=True, slots=True)
class AskHuman:
    reason: Reason
    detail: str


@dataclass(frozen=True, slots=True)
class Reuse:
    original: CallRef


@dataclass(frozen=True, slots=True)
class Report:
    category: Category
    message: str


@dataclass(frozen=True, slots=True)
class Park:
    pass


Action = Park | Attempt | BackOff | WaitForTwin | AskProvider | ClearDoubt | AskHuman | Reuse | Report

ABANDONED = Report("unknown", "Nobody can tell whether this happened. It will not be tried again.")


def decide(rules: Rules, call: CallState, approved: Reason | None, work: Work | None, now: datetime) -> Action:
    """The next action for a call that has no outcome yet. A read has no `work`."""
    if work:
        if work.in_flight:
            return _while_in_flight(rules, work, now)
        if work.state == "doubt":
            return _after_doubt(rules, call, work, now)
        if work.state == "retry" and not call.cannot_redo:
            return Attempt(redo=True)
        if work.state == "abandoned" and rules.on_repeat != "run":
            return ABANDONED
        if work.done_by and rules.on_repeat == "reuse":
            return Reuse(work.done_by)
    if call.defect:
        return Report(call.defect.category, call.defect.message)
    if call.failure and call.failure_was_own:
        # Work that gets here is not in doubt, so only a refusal stands in the way of another attempt.
        final = call.failure.refused if work else call.failure.category != "transient"
        if final or not call.attempts_left:
            return Report(call.failure.category, call.failure.message)
    if work and work.done_by and rules.on_repeat == "ask" and approved != "repeat":
        return AskHuman("repeat", f"it repeats call {work.done_by.seq} of run {work.done_by.run_id!r}, which is done")
    if call.needs_approval and not approved:
        return AskHuman("approval", "it needs approval")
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


def may_still_execute(work: Work, now: datetime) -> bool:
    """Of an attempt whose owner is out of touch."""
    return not work.ends_by or now <= work.ends_by


def can_answer(work: Work, decision: Decision) -> bool:
    """Nobody can say that an attempt did not happen while it still may."""
    if work.lost:
        # With no deadline to wait for, only a person can know that its process is gone.
        return decision in ("done", "abandon") or not work.ends_by
    return not work.in_flight


def _while_in_flight(rules: Rules, work: Work, now: datetime) -> Action:
    if work.lost and not (work.ends_by and (rules.can_recover or rules.safe_for)):
        # Waiting for the deadline would end in the same question.
        return AskHuman("unknown-outcome", "its process lost touch with the journal, and may have died")
    if work.state == "overdue" or (work.deadline and now > work.deadline):
        return AskHuman("unknown-outcome", "its last attempt passed its deadline and is still running")
    return WaitForTwin()


def _after_doubt(rules: Rules, call: CallState, work: Work, now: datetime) -> Action:
    if rules.can_recover and not call.cannot_redo:
        if not call.inquiry or call.inquiry.attempt != work.attempt:
            return AskProvider()
        if call.inquiry.not_done:
            # The request may still be on its way, so only an answer sought after that time is final.
            settled_at = (work.ended_at or now) + rules.settle
            if call.inquiry.at >= settled_at:
                return ClearDoubt()
            return AskProvider(after=min(max((settled_at - now).total_seconds(), 0.0), _ASK_AGAIN_SECONDS))
    refused = call.failure and call.failure.refused
    if _provider_remembers(rules, work, now) and call.attempts_left and not refused and not call.cannot_redo:
        return BackOff(call.backoff) if call.backoff else Attempt(redo=True)
    return AskHuman("unknown-outcome", work.why or "its outcome was not recorded")


def _provider_remembers(rules: Rules, work: Work, now: datetime) -> bool:
    """Both the deploy that made the doubted attempt and the current one must vouch for the key."""
    if not (rules.safe_for and work.safe_until and work.first_at):
        return False
    return now < min(work.safe_until, work.first_at + rules.safe_for)


# What each event does to the work


def started(work: Work, rules: Rules, call: CallRef, owner: str, now: datetime, defaults: str | None = None) -> Work:
    """The intent to send the arguments of `call`."""
    doubted = work.state == "doubt"
    first_at = work.first_at or now
    safe_until = first_at + rules.safe_for if rules.safe_for else None
    return Work(
        key=work.key,
        state="executing",
        generation=work.generation + (work.state in ("done", "abandoned")),
        attempt=work.attempt + 1,
        call=call,
        done_by=work.done_by,
        doubted=doubted,
        first_at=first_at,
        safe_until=work.safe_until if doubted else safe_until,
        deadline=now + rules.timeout if rules.timeout else None,
        ended_at=work.ended_at,
        owner=owner,
        why=work.why,
        defaults=work.defaults if doubted else defaults,
    )


def succeeded(work: Work) -> Work:
    return Work(work.key, "done", work.generation, work.attempt, work.call, done_by=work.call)


def failed(work: Work, failure: Failure, now: datetime) -> Work:
    if not failure.harmless:
        return _in_doubt(work, now, f"its last attempt ended with: {failure.message.rstrip('.')}")
    if work.doubted:
        # What became of this attempt says nothing about the earlier one.
        return work._replace(state="doubt", owner=None)
    if failure.refused:
        # Providers replay a stored refusal, so a new try needs a new key.
        return _with_new_key(work)
    # Unless an earlier attempt reached the provider, the key's span has not begun.
    return cleared(work if work.ended_at else work._replace(first_at=None))


def vanished(work: Work, now: datetime) -> Work:
    """The process that held the intent was found dead."""
    return _in_doubt(work, min(work.ends_by or now, now), "its process died before the result was recorded")


def cleared(work: Work) -> Work:
    """It is now certain that nothing happened."""
    return work._replace(state="free", doubted=False, owner=None, why=None, defaults=None)


def decided(work: Work, decision: Decision) -> Work:
    if decision == "done":
        return succeeded(work)
    if decision == "retry":
        return cleared(work)._replace(state="retry")
    if decision == "skip":
        return _with_new_key(work)
    return Work(work.key, "abandoned", work.generation, work.attempt, work.call, work.done_by)


def _in_doubt(work: Work, ended_at: datetime, why: str) -> Work:
    return work._replace(state="doubt", doubted=True, ended_at=ended_at, owner=None, why=why)


def _with_new_key(work: Work) -> Work:
    return Work(work.key, "free", work.generation + 1, work.attempt, work.call, work.done_by)
