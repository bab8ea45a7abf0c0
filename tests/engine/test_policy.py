"""The policy, exhaustively: every combination of options and state, and every history that they allow."""

from datetime import UTC, datetime, timedelta
from itertools import product
from typing import NamedTuple, get_args

import pytest

from durable_agent import actions, policy
from durable_agent.actions import (
    Action,
    AskAboutDoubt,
    AskAgain,
    AskPermission,
    AskProvider,
    Attempt,
    BackOff,
    CallState,
    CheckReceipt,
    ClearDoubt,
    Facts,
    Inquiry,
    Park,
    PlanAgain,
    Report,
    Reuse,
    Strand,
    WaitForAnswer,
    WaitForOriginal,
)
from durable_agent.policy import Effect, Failure, Rules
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
    for on_repeat, safe_for, can_recover in product(("reuse", "reuse-in-run", "ask", "run"), (None, SPAN), BOTH)
]
INQUIRIES = [None, Inquiry(1, True, 0), Inquiry(2, False, 0), Inquiry(2, True, 0.001), Inquiry(2, True, 0)]
FAILURES = [(None, True), *product((REFUSED, UNSENT, TIMED_OUT, BUG), BOTH)]
CALLS = [
    CallState(defect, needs_approval, cannot_redo, *failure, attempts_left, backoff, inquiry)
    for defect, needs_approval, cannot_redo, failure, attempts_left, backoff, inquiry in product(
        (None, MALFORMED), BOTH, BOTH, FAILURES, BOTH, (0, 0.5), INQUIRIES
    )
]


def effects_in(state):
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
    return [Effect("key", state, 0, 2, SECOND, done_by, **time) for done_by, time in product(earlier, times)]


def check_effect(rules, call, approved, effect, action):
    kind = type(action)
    if effect.lost:
        worth_waiting = effect.state == "executing" and effect.deadline and (rules.can_recover or rules.safe_for)
        assert kind is WaitForOriginal if worth_waiting else kind is AskAboutDoubt
    elif effect.state in ("executing", "overdue"):
        late = effect.state == "overdue" or effect.deadline == NOW - TICK
        assert kind is AskAboutDoubt if late else kind is WaitForOriginal
    elif effect.state == "doubt":
        check_doubt(rules, call, effect, action)
    elif effect.state == "retry" and not call.cannot_redo:
        assert action == Attempt(redo=True)
    elif effect.state == "abandoned" and rules.on_repeat != "run":
        assert action.category == "unknown"
    elif effect.done_by and rules.on_repeat == "reuse":
        assert action == Reuse(effect.done_by)
    else:
        unapproved_repeat = effect.done_by and rules.on_repeat != "run" and approved != "repeat"
        check_free(call, approved, action, final=call.failure == REFUSED, unapproved_repeat=unapproved_repeat)


def check_doubt(rules, call, effect, action):
    """The model is told nothing, and only the provider's word or its memory of the key lets anything run."""
    kind, can_ask = type(action), rules.can_recover and not call.cannot_redo
    answer = call.inquiry if call.inquiry and call.inquiry.attempt == effect.attempt else None
    remembers = rules.safe_for and effect.safe_until == NOW + TICK and effect.first_at > NOW - SPAN
    if can_ask and answer == Inquiry(2, True, 0):
        assert kind is ClearDoubt
    elif can_ask and (not answer or answer.not_done):
        assert kind is AskProvider
    elif remembers and call.attempts_left and call.failure != REFUSED and not call.cannot_redo:
        assert action == (BackOff(0.5) if call.backoff else Attempt(redo=True))
    else:
        assert kind is AskAboutDoubt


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
    "free": {Attempt, BackOff, AskPermission, Report, Reuse},
    "executing": {WaitForOriginal, AskAboutDoubt},
    "overdue": {AskAboutDoubt},
    "doubt": {Attempt, BackOff, AskProvider, ClearDoubt, AskAboutDoubt},
    "retry": {Attempt, BackOff, AskPermission, Report, Reuse},
    "done": {Attempt, BackOff, AskPermission, Report, Reuse},
    "abandoned": {Attempt, BackOff, AskPermission, Report},
}
WITH_RECEIPT = {
    "executing": {WaitForOriginal, CheckReceipt, ClearDoubt, AskAboutDoubt},
    "overdue": {CheckReceipt, ClearDoubt, AskAboutDoubt},
    "doubt": {CheckReceipt, ClearDoubt, AskAboutDoubt},
}


def test_every_state_and_action_is_enumerated():
    assert {*STATES, "undoing"} == set(get_args(policy.State))  # The last has the two tests below.
    seen = set().union(*STATES.values(), *WITH_RECEIPT.values())
    assert seen == set(get_args(Action)) - {Park, PlanAgain, AskAgain, Strand, WaitForAnswer}  # Those need more facts.


@pytest.mark.parametrize("state", STATES)
def test_only_an_attempt_that_was_made_is_settled_while_a_message_is_unread(state):
    for rules, call, effect, was_attempted in product(RULES, CALLS[::7], effects_in(state), BOTH):
        facts = Facts(was_attempted=was_attempted)
        usual = actions.decide(rules, call, facts, effect, NOW)
        action = actions.decide(rules, call, facts._replace(has_message=True), effect, NOW)
        goes_on = type(usual) in (Report, Reuse) or (was_attempted and state in ("executing", "overdue", "doubt"))
        assert action == (usual if goes_on else actions.OVERTAKEN)


def test_arguments_of_a_person_that_do_not_fit_are_asked_about_again():
    facts = Facts("approval", was_answered=True, is_edited=True)
    assert actions.decide(Rules(), CallState(MALFORMED), facts, None, NOW) == AskAgain("bad arguments")


@pytest.mark.parametrize("state", ["executing", "overdue", "doubt"])
def test_a_call_only_waits_or_asks_while_the_undo_of_its_effect_is_unsettled(state):
    effect = Effect("key", "undoing", call=FIRST, done_by=FIRST)
    for rules, call, undo in product(RULES, CALLS[::7], effects_in(state)):
        action = actions.decide(rules, call, Facts("repeat", undo=undo), effect, NOW)
        is_on_time = state == "executing" and not undo.lost and undo.deadline != NOW - TICK
        assert type(action) is (WaitForOriginal if is_on_time else AskAboutDoubt)


def test_only_an_undo_of_the_call_that_holds_an_effect_frees_it():
    done = Effect("key", "done", attempt=1, call=FIRST, done_by=FIRST)
    assert policy.after(done, policy.UndoStarted(SECOND), NOW) is done
    undoing = policy.after(done, policy.UndoStarted(FIRST), NOW)
    for late in (policy.Undone(SECOND, None), policy.Succeeded(1), policy.Failed(1, "lost")):
        assert policy.after(undoing, late, NOW) is undoing
    assert policy.after(undoing, policy.UndoMissed(FIRST), NOW) == done
    assert policy.after(undoing, policy.UndoLeftUnknown(FIRST), NOW).state == "abandoned"
    free = policy.after(undoing, policy.Undone(FIRST, None), NOW)
    assert (free.state, free.holder, free.generation) == ("free", None, 1)
    with pytest.raises(policy.IllegalTransition):
        policy.after(undoing, policy.Started(Rules(), SECOND, "owner"), NOW)


@pytest.mark.parametrize("state", WITH_RECEIPT)
def test_only_a_void_receipt_frees_an_attempt_that_began_with_a_transaction(state):
    seen, receipt = set(), policy.Receipt("database", "2030-01-01T00:00:00.000Z")
    for call, effect in product(CALLS, effects_in(state)):
        rules, begun = Rules("reuse", database="database"), effect._replace(receipt=receipt)
        action = actions.decide(rules, call, Facts(), begun, NOW)
        seen.add(type(action))
        if state == "executing" and not effect.lost and effect.deadline != NOW - TICK:
            assert action == WaitForOriginal()
        elif not call.inquiry or call.inquiry.attempt != effect.attempt:
            assert action == CheckReceipt()
        elif call.inquiry.not_done:
            assert action == ClearDoubt(is_voided=True)
        else:
            assert type(action) is AskAboutDoubt
        # A deploy has added the option, or removed it.
        for deployed in (
            actions.decide(rules, call, Facts(), effect, NOW),
            actions.decide(Rules(), call, Facts(), begun, NOW),
        ):
            assert type(deployed) in (WaitForOriginal, AskAboutDoubt)
    assert seen == WITH_RECEIPT[state]


@pytest.mark.parametrize("state", STATES)
def test_every_decision_about_a_side_effect(state):
    seen = set()
    for rules, call, approved, effect in product(RULES, CALLS, (None, "approval", "repeat"), effects_in(state)):
        action = actions.decide(rules, call, Facts(approved), effect, NOW)
        check_effect(rules, call, approved, effect, action)
        seen.add(type(action))
    assert seen == STATES[state]


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("fact", ["is_asked", "defaults_changed", "may_repeat", "restored"])
def test_no_approval_lets_a_call_start_its_effect_while_something_is_left_to_ask(state, fact):
    calls = [call for call in CALLS if not call.inquiry]
    for rules, call, effect in product(RULES, calls, effects_in(state)):
        action = actions.decide(rules, call, Facts("repeat", **{fact: True}), effect, NOW)
        if fact == "is_asked":
            assert action == WaitForAnswer()
        elif isinstance(action, Attempt):
            # It is the same request again, under a key that the provider knows or by a person's order.
            assert action.redo
            assert state == "doubt" or fact == "may_repeat"


def test_defect_of_a_call_that_a_person_wanted_is_never_left_to_the_model():
    for rules, effect in product(RULES, [None, Effect("key"), Effect("key", "retry")]):
        call = CallState(MALFORMED, cannot_redo=True)
        assert actions.decide(rules, call, Facts(was_answered=True), effect, NOW) == Strand("bad arguments")


def test_table_has_every_event_and_refuses_any_other_pair():
    assert {event for _, event in policy.TRANSITIONS} == set(get_args(policy.Event))
    started = policy.Started(Rules(), FIRST, "owner")
    illegal = [
        ("executing", started),
        ("overdue", started),
        ("free", policy.AnsweredDone()),
        ("done", policy.AnsweredRetry()),
        ("doubt", policy.Released()),
        ("executing", policy.NotFound()),
        ("done", policy.ProcessDied()),
    ]
    for state, event in illegal:
        with pytest.raises(policy.IllegalTransition, match=f"{type(event).__name__}.*{state}"):
            policy.after(Effect("key", state), event, NOW)


@pytest.mark.parametrize("state", STATES)
def test_news_of_an_older_attempt_changes_nothing(state):
    effect = Effect("key", state, attempt=2, call=FIRST)
    kinds = (policy.Succeeded, policy.Unsent, policy.Refused, policy.ResendFailed, policy.PassedDeadline)
    news = [*(kind(1) for kind in kinds), policy.Failed(1, "lost"), policy.Withdrawn(1, Effect("key"))]
    assert all(policy.after(effect, event, NOW) is effect for event in [*news, policy.CallDropped(SECOND)])


def test_every_decision_about_a_read():
    for rules, call, approved in product(RULES, CALLS, (None, "approval")):
        action = actions.decide(rules, call, Facts(approved), None, NOW)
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
    effect, decisions = Effect("key", state, deadline=deadline), DECISIONS["unknown-outcome"]
    assert policy.has_vanished(effect, "lost", NOW) != may_execute
    assert not any(policy.can_answer(effect, decision) for decision in decisions)
    if may_execute:
        assert {
            decision for decision in decisions if policy.can_answer(effect._replace(lost=True), decision)
        } == answers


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
    assert actions.after_wait(True, until, delivered_at, NOW) == of_a_result
    if of_a_time:
        assert actions.after_wait(False, until, None, NOW) == of_a_time


# Histories. The checks above trust the state; these compare it with what the provider has really done.


class World(NamedTuple):
    effect: Effect = Effect("key")
    now: datetime = NOW
    effects: int = 0
    remembered: tuple[str, datetime] | None = None
    """The key that the provider will not act on again, and until when."""
    refusals: frozenset[str] = frozenset()
    """Keys for which the provider replays a refusal."""


def attempts(world, rules):
    """Every way in which an attempt can end."""
    effect, now = policy.after(world.effect, policy.Started(rules, FIRST, "owner"), world.now), world.now
    key = effect.provider_key
    assert key not in world.refusals
    posted = world
    if not (rules.safe_for and world.remembered and world.remembered[0] == key and now < world.remembered[1]):
        posted = world._replace(effects=world.effects + 1, remembered=rules.safe_for and (key, now + SPAN))
    yield posted._replace(effect=policy.after(effect, policy.Succeeded(effect.attempt), now))
    yield world._replace(effect=policy.after(effect, policy.failure_of(effect, UNSENT), now))
    refusals = world.refusals if effect.doubted else world.refusals | {key}
    yield world._replace(effect=policy.after(effect, policy.failure_of(effect, REFUSED), now), refusals=refusals)
    for outside in (world, posted):
        yield outside._replace(effect=policy.after(effect, policy.failure_of(effect, TIMED_OUT), now))
        yield outside._replace(effect=policy.after(effect, policy.ProcessDied(), now))


def successors(world):
    """What any deploy, a truthful provider, a truthful operator or the passing of time can do next."""
    effect = world.effect
    yield world._replace(now=world.now + SPAN * 0.6)
    for safe_for, can_recover in product((None, SPAN), BOTH):
        rules = Rules("reuse", safe_for, can_recover)
        call = CallState(inquiry=Inquiry(effect.attempt, not world.effects, 0))
        match actions.decide(rules, call, Facts(), effect, world.now):
            case Attempt():
                yield from attempts(world, rules)
            case ClearDoubt():
                yield world._replace(effect=policy.after(effect, policy.NotFound(), world.now))
            case AskAboutDoubt():
                truthful = {"done", "abandon"} if world.effects else policy.ANSWERS.keys() - {"done"}
                for decision in truthful:
                    yield world._replace(effect=policy.after(effect, policy.ANSWERS[decision], world.now))


def test_no_history_of_eight_events_doubles_an_effect_or_misstates_it():
    seen, frontier = {World()}, {World()}
    for _ in range(8):
        frontier = {after for world in frontier for after in successors(world)} - seen
        seen |= frontier
    for world in seen:
        allowed = {"free": [0], "retry": [0], "done": [1], "doubt": [0, 1], "abandoned": [0, 1]}
        assert world.effects in allowed[world.effect.state], world
    assert len({(world.effect.state, world.effects) for world in seen}) == 7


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
    assert policy.after(Effect("key", state, deadline=deadline), policy.ProcessDied(), NOW).ended_at == ended_at
