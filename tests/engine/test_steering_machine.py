"""Messages, edits and answers at every moment of a run, with kills. `MACHINE_EXAMPLES=1000` searches longer."""

from itertools import count

import pytest
from machines import EXAMPLES, new_journals, search
from mutations.rules import STEERING_RULES, without
from steered.machine import STEPS, Steering, Turn
from steered.oracle import Fault

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

SMALL, OTHER, LARGE, ASK = ["pay", "A", 1], ["pay", "B", 1], ["pay", "A", 2], ["ask"]
RESPELLED = ["pay", "a ", 1]
# The moments of a new run, as `Turn.events` counts them.
MODEL_REPLIES, INTENT_IS_COMMITTED = 2, 4


def asks(*tasks, mishaps=(), send_at=None):
    return Turn([[task] for task in tasks], mishaps, [] if send_at is None else [(send_at, "send")])


def then(*deeds, turn=None):
    return deeds, turn or Turn()


# For each rule, the fault that it prevents, and a first turn and what follows it that have the fault without the rule.
HISTORIES = {
    "message-stops-calls": ("unheeded", asks(SMALL, send_at=MODEL_REPLIES)),
    "message-stops-retries": ("unheeded", asks(SMALL, mishaps=["unsent"], send_at=INTENT_IS_COMMITTED)),
    "doubt-before-message": ("lost", asks(SMALL, mishaps=["unconfirmed"], send_at=INTENT_IS_COMMITTED)),
    "message-reaches-children": ("unheeded", asks(["clerk", LARGE]), then("go on", "send")),
    "new-child-is-stopped": ("unheeded", asks(["job", SMALL], send_at=INTENT_IS_COMMITTED)),
    "child-tells-effects": ("lost", asks(["clerk", OTHER, LARGE]), then("send")),
    "message-is-no-failure": ("unheeded", asks(["job", LARGE]), then("send")),
    "message-before-completion": ("misread", asks(send_at=MODEL_REPLIES)),
    "message-wakes": ("stuck", asks(SMALL, mishaps=["sleeps"]), then("send")),
    "message-closes-questions": ("unheeded", asks(LARGE), then("send")),
    "every-message-is-read": ("misread", asks(ASK), then("send", "send")),
    "message-id": ("misread", asks(ASK), then("send")),
    "edit-runs": ("unwanted", asks(LARGE), then("less")),
    "edit-is-planned-again": ("doubled", asks(SMALL, LARGE), then(turn=Turn(events=[(2, "less")]))),
    "edit-is-judged": ("doubled", asks(SMALL, LARGE), then("less")),
    "edit-waives-nothing": ("doubled", asks(SMALL, RESPELLED), then("negative"), then("stop", turn=asks(RESPELLED))),
    "proposal-counts": ("doubled", asks(LARGE), then("less", turn=asks(LARGE))),
    "invalid-edit-asks": ("stuck", asks(LARGE), then("negative")),
    "answer-wakes": ("stuck", asks(ASK), then()),
}


@pytest.fixture
def journals(journal_url):
    return new_journals(journal_url)


def play(journals, turn, *reactions, identity="no option", settled_by="person"):
    machine = Steering(journals)
    try:
        machine.open_office(identity, turn, settled_by, reactions)
    finally:
        machine.teardown()
    return machine.ledger


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("rule", STEERING_RULES)
def test_oracle_finds_the_fault_that_a_rule_prevents_once_the_rule_is_taken_out(journals, rule):
    fault, *history = HISTORIES[rule]
    identity = "args" if rule == "edit-waives-nothing" else "no option"  # Only then is a respelling caught.
    play(journals, *history, identity=identity)
    with without(rule), pytest.raises(Fault, match=f"^{fault}"):
        play(journals, *history, identity=identity)


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("is_killed", [False, True], ids=["lives", "killed"])
def test_message_is_heeded_at_every_moment_of_a_tree(journals, is_killed):
    """The first payment is left in doubt and sent again, and the last awaits approval."""
    tree, paid = ["clerk", ["job", SMALL, OTHER], ["pay", "C", 2]], set()
    for moment in count(MODEL_REPLIES):
        turn = Turn([[tree]], ["unconfirmed"], [(moment, "send"), *[(1, "kill")] * is_killed])
        oracle = play(journals, turn, settled_by="resend")
        paid.add(len(oracle.effects))
        if not oracle.sent["run-0"]:
            break
    assert paid == {0, 1, 2, 3}


@pytest.mark.timeout(120 + 5 * EXAMPLES)
def test_no_history_ignores_a_message_or_runs_what_was_not_approved(journals, database):
    search(lambda: Steering(journals), examples=30 if database == "sqlite" else 6, steps=STEPS)


@pytest.mark.parametrize("ways", [("less", "go on"), ("less", "more")])
def test_two_equal_calls_do_not_become_two_payments_through_an_edit(journals, ways):
    machine = Steering(journals)
    try:
        machine.open_office("args, cross-run", asks(["jobs", LARGE, ["clerk", LARGE]]))
        for question, way in zip(machine.journal.pending()[::-1], ways, strict=True):
            machine.answer(question, way)
    finally:
        machine.teardown()


@pytest.mark.parametrize("deeds", [("go on", "send"), ("send", "go on")])
def test_retry_that_a_message_has_stopped_is_not_sent_by_another_run(journals, deeds):
    machine = Steering(journals)
    try:
        machine.open_office("key", asks(SMALL, mishaps=["lost"]))
        for deed in deeds:
            machine.somebody_acts(deed)
        machine.start(asks(SMALL))
    finally:
        machine.teardown()
