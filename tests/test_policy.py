"""The policy, exhaustively: every combination of options and state, and every history that they allow."""

from datetime import UTC, datetime, timedelta
from itertools import product
from typing import NamedTuple, get_args

import pytest

from durable_agent import policy
from durable_agent.policy import (
    Action,
    AskHuman,
    AskProvider,
    Attempt,
    BackOff,
    CallState,
    ClearDoubt,
    Failure,
    Inquiry,
    Park,
    Report,
    Reuse,
    Rules,
    WaitForTwin,
    Work,
)
from durable_agent.records import DECISIONS, CallRef

NOW, TICK = datetime(2030, 1, 1, tzinfo=UTC), timedelta(milliseconds=1)
SPAN, SETTLE = timedelta(hours=23), timedelta(seconds=30)
FIRST, SECOND = CallRef("first", 3), CallRef("second", 3)
BOTH = (False, True)

REFUSED, UNSENT = Failure("permanent", "refused", harmless=True), Failure("transient", "unsent", harmless=True)
TIMED_OUT, BUG = Failure("transient", "timed out", harmless=False), Failure("permanent", "bug", harmless=False)
MALFORMED = Failure("malformed", "bad arguments", harmless=True)

RULES = [
    Rules(on_repeat, safe_for, can_recover, SETTLE, timedelta(minutes=10))
    for on_repeat, safe_for, can_recover in product(("reuse", "ask", "run"), (None, SPAN), BOTH)
]
INQUIRIES = [None, Inquiry(1, NOW, True), Inquiry(2, NOW, False), Inquiry(2, NOW - TICK, True), Inquiry(2, NOW, True)]
FAILURES = [(None, True), *product((REFUSED, UNSENT, TIMED_OUT, BUG), BOTH)]
CALLS = [
    CallState(defect, needs_approval, cannot_redo, *failure, attempts_left, backoff, inquiry)
    for defect, needs_approval, cannot_redo, failure, attempts_left, backoff, inquiry in product(
        (None, MALFORMED), BOTH, BOTH, FAILURES, BOTH, (0, 0.5), INQUIRIES
    )
]


def works(state):
    """Each time that bears on this state, on both sides of its limit."""
    times = [{}]
    if state in ("executing", "overdue"):
        times = [{"deadline": deadline} for deadline in (None, NOW, NOW - TICK)]
    if state in ("executing", "overdue"):
        times += [{"deadline": deadline, "lost": True} for deadline in (None, NOW)]
    if state == "doubt":
        times = [
            {"first_at": first_at, "safe_until": safe_until, "ended_at": NOW - SETTLE}
            for first_at, safe_until in product((NOW - SPAN, NOW - SPAN + TICK), (None, NOW, NOW + TICK))
        ]
    earlier = [FIRST] if state == "done" else [None, FIRST]
    return [Work("key", state, 0, 2, SECOND, done_by, **time) for done_by, time in product(earlier, times)]


def check_effect(rules, call, approved, work, action):
    kind = type(action)
    if work.lost:
        worth_waiting = work.state == "executing" and work.deadline and (rules.can_recover or rules.safe_for)
        assert kind is WaitForTwin if worth_waiting else action.reason == "unknown-outcome"
    elif work.state in ("executing", "overdue"):
        late = work.state == "overdue" or work.deadline == NOW - TICK
        assert action.reason == "unknown-outcome" if late else kind is WaitForTwin
    elif work.state == "doubt":
        check_doubt(rules, call, work, action)
    elif work.state == "retry" and not call.cannot_redo:
        assert action == Attempt(redo=True)
    elif work.state == "abandoned" and rules.on_repeat != "run":
        assert action.category == "unknown"
    elif work.done_by and rules.on_repeat == "reuse":
        assert action == Reuse(work.done_by)
    else:
        unapproved_repeat = work.done_by and rules.on_repeat == "ask" and approved != "repeat"
        check_free(call, approved, action, final=call.failure == REFUSED, unapproved_repeat=unapproved_repeat)


def check_doubt(rules, call, work, action):
    """The model is told nothing, and only the provider's word or its memory of the key lets anything run."""
    kind, can_ask = type(action), rules.can_recover and not call.cannot_redo
    answer = call.inquiry if call.inquiry and call.inquiry.attempt == work.attempt else None
    remembers = rules.safe_for and work.safe_until == NOW + TICK and work.first_at > NOW - SPAN
    if can_ask and answer == Inquiry(2, NOW, True):
        assert kind is ClearDoubt
    elif can_ask and (not answer or answer.not_done):
        assert kind is AskProvider
    elif remembers and call.attempts_left and call.failure != REFUSED and not call.cannot_redo:
        assert action == (BackOff(0.5) if call.backoff else Attempt(redo=True))
    else:
        assert action.reason == "unknown-outcome"


def check_free(call, approved, action, *, final, unapproved_repeat=False):
    """A failure that is reported is the call's own, and nothing runs without the approval that it needs."""
    if call.defect:
        assert action == Report("malformed", "bad arguments")
    elif call.failure and call.failure_was_own and (final or not call.attempts_left):
        assert action == Report(call.failure.category, call.failure.message)
    elif unapproved_repeat:
        assert action.reason == "repeat"
    elif call.needs_approval and not approved:
        assert action.reason == "approval"
    else:
        assert action == (BackOff(0.5) if call.backoff else Attempt())


STATES = {
    "free": {Attempt, BackOff, AskHuman, Report, Reuse},
    "executing": {WaitForTwin, AskHuman},
    "overdue": {AskHuman},
    "doubt": {Attempt, BackOff, AskProvider, ClearDoubt, AskHuman},
    "retry": {Attempt, BackOff, AskHuman, Report, Reuse},
    "done": {Attempt, BackOff, AskHuman, Report, Reuse},
    "abandoned": {Attempt, BackOff, AskHuman, Report},
}


def test_every_state_and_action_is_enumerated():
    assert set(STATES) == set(get_args(Work.__annotations__["state"]))
    assert set().union(*STATES.values()) == set(get_args(Action)) - {Park}  # `after_wait` decides that one.


@pytest.mark.parametrize("state", STATES)
def test_every_decision_about_a_side_effect(state):
    seen = set()
    for rules, call, approved, work in product(RULES, CALLS, (None, "approval", "repeat"), works(state)):
        action = policy.decide(rules, call, approved, work, NOW)
        check_effect(rules, call, approved, work, action)
        seen.add(type(action))
    assert seen == STATES[state]


def test_every_decision_about_a_read():
    for rules, call, approved in product(RULES, CALLS, (None, "approval")):
        action = policy.decide(rules, call, approved, None, NOW)
        check_free(call, approved, action, final=call.failure in (REFUSED, BUG))


@pytest.mark.parametrize(
    ("state", "deadline", "may_execute", "answers"),
    [
        ("executing", NOW, True, {"done", "abandon"}),
        ("executing", None, True, {"done", "abandon", "retry", "skip"}),
        ("executing", NOW - TICK, False, None),
        ("overdue", NOW - TICK, True, {"done", "abandon", "retry", "skip"}),
    ],
)
def test_attempt_of_a_lost_owner_may_execute_until_its_deadline(state, deadline, may_execute, answers):
    work, decisions = Work("key", state, deadline=deadline), DECISIONS["unknown-outcome"]
    assert policy.may_still_execute(work, NOW) == may_execute
    assert not any(policy.can_answer(work, decision) for decision in decisions)
    if may_execute:
        assert {decision for decision in decisions if policy.can_answer(work._replace(lost=True), decision)} == answers


@pytest.mark.parametrize(
    ("until", "delivered_at", "of_a_time", "of_a_result"),
    [
        (NOW + TICK, None, "waiting", "waiting"),
        (NOW, None, "over", "expired"),
        (NOW - TICK, None, "over", "expired"),
        (None, None, None, "waiting"),
        (None, NOW - SPAN, None, "over"),
        (NOW + TICK, NOW, None, "over"),
        (NOW - SPAN, NOW - SPAN, None, "over"),
        (NOW - SPAN, NOW - SPAN + TICK, None, "expired"),
    ],
)
def test_wait_ends_by_what_came_first_however_late_it_is_looked_at(until, delivered_at, of_a_time, of_a_result):
    assert policy.after_wait(True, until, delivered_at, NOW) == of_a_result
    if of_a_time:
        assert policy.after_wait(False, until, None, NOW) == of_a_time


# Histories. The checks above trust the state; these compare it with what the provider has really done.


class World(NamedTuple):
    work: Work = Work("key")
    now: datetime = NOW
    effects: int = 0
    remembered: tuple[str, datetime] | None = None
    """The key that the provider will not act on again, and until when."""
    refusals: frozenset[str] = frozenset()
    """Keys for which the provider replays a refusal."""


def attempts(world, rules):
    """Every way in which an attempt can end."""
    work, now = policy.started(world.work, rules, FIRST, "owner", world.now), world.now
    key = work.provider_key
    assert key not in world.refusals
    posted = world
    if not (rules.safe_for and world.remembered and world.remembered[0] == key and now < world.remembered[1]):
        posted = world._replace(effects=world.effects + 1, remembered=rules.safe_for and (key, now + SPAN))
    yield posted._replace(work=policy.succeeded(work))
    yield world._replace(work=policy.failed(work, UNSENT, now))
    refusals = world.refusals if work.doubted else world.refusals | {key}
    yield world._replace(work=policy.failed(work, REFUSED, now), refusals=refusals)
    for outside in (world, posted):
        yield outside._replace(work=policy.failed(work, TIMED_OUT, now))
        yield outside._replace(work=policy.vanished(work, now))


def successors(world):
    """What any deploy, a truthful provider, a truthful operator or the passing of time can do next."""
    work = world.work
    yield world._replace(now=world.now + SPAN * 0.6)
    for safe_for, can_recover in product((None, SPAN), BOTH):
        rules = Rules("reuse", safe_for, can_recover)
        call = CallState(inquiry=Inquiry(work.attempt, world.now, not_done=not world.effects))
        match policy.decide(rules, call, None, work, world.now):
            case Attempt():
                yield from attempts(world, rules)
            case ClearDoubt():
                yield world._replace(work=policy.cleared(work))
            case AskHuman(reason):
                truthful = {"done", "abandon"} if world.effects else DECISIONS[reason].keys() - {"done"}
                yield from (world._replace(work=policy.decided(work, decision)) for decision in truthful)


def test_no_history_of_eight_events_doubles_an_effect_or_misstates_it():
    seen, frontier = {World()}, {World()}
    for _ in range(8):
        frontier = {after for world in frontier for after in successors(world)} - seen
        seen |= frontier
    for world in seen:
        allowed = {"free": [0], "retry": [0], "done": [1], "doubt": [0, 1], "abandoned": [0, 1]}
        assert world.effects in allowed[world.work.state], world
    assert len({(world.work.state, world.effects) for world in seen}) == 7


@pytest.mark.parametrize(
    ("state", "deadline", "ended_at"),
    [
        ("executing", NOW - TICK, NOW - TICK),
        ("executing", NOW + TICK, NOW),
        ("executing", None, NOW),
        ("overdue", NOW - TICK, NOW),
    ],
)
def test_vanished_attempt_settles_from_the_last_moment_it_could_have_been_alive(state, deadline, ended_at):
    assert policy.vanished(Work("key", state, deadline=deadline), NOW).ended_at == ended_at
