"""Random conversations with a careless model, across deploys. `MACHINE_EXAMPLES=1000` searches longer."""

import pytest
from conversations.machine import OUTAGE, STEPS, Conversations, Turn
from conversations.oracle import Fault
from machines import EXAMPLES, new_journals, search
from mutations.rules import CONVERSATION_RULES, RULES, Edit, StaleRuleError, without

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


APPROVE, ABANDON = ("go on", {}, Turn()), ("does not know", {}, Turn())
write, resume = Conversations.customer_writes, Conversations.resume


def says(wording, *mishaps):
    return Turn([[wording]], mishaps)


def step(rule, *args, **keywords):
    return lambda machine: rule(machine, *args, **keywords)


def shop(identity, turn=None, **keywords):
    return step(Conversations.open_shop, identity, turn or says("plain"), **keywords)


# For each rule, the fault that it prevents and a short history that has the fault without it.
HISTORIES = {
    "same-values": ("doubled", shop("no option"), step(write, says("amount as text"))),
    "added-default": ("doubled", shop("no option"), step(write, says("amount as text"), deploy={"has_channel": True})),
    "same-json-other-values": (
        "lost",
        shop("args, cross-run"),
        step(write, says("plain"), {"currency": "EUR"}, deploy={"currency": "EUR"}),
    ),
    "other-qualname": ("lost", shop("key, cross-run"), step(write, says("plain"), {"desk": "flights"})),
    "loose-likeness": ("doubled", shop("key, cross-run"), step(write, says("lower case"))),
    "open-call": ("doubled", shop("no option", says("plain", "killed")), step(write, says("plain"), {"amount": 500})),
    "abandoned-call": (
        "doubled",
        shop("no option", says("plain", "unconfirmed"), reaction=ABANDON),
        step(write, says("reworded")),
    ),
    "later-run": ("doubled", shop("no option", Turn([OUTAGE])), step(write, says("plain"))),
    "args-asks-in-thread": ("doubled", shop("args"), step(write, says("plain"))),
    "keyed-duplicate-not-usable": ("lost", shop("key, thread"), step(write, says("plain"), {"amount": 500})),
    "other-thread-withheld": ("leaked", shop("key, cross-run"), step(write, says("plain"), thread="chat-2")),
    "question-binds": (
        "unwanted",
        shop("no option", needs_approval=True),
        step(resume, Turn(), deploy={"needs_approval": False}),
    ),
    "approval-covers-defaults": (
        "unwanted",
        shop("no option", needs_approval=True, reaction=("go on", {"currency": "EUR"}, Turn())),
    ),
    "lost-tool-stops": (
        "lost",
        shop("no option", needs_approval=True, reaction=("go on", {"breakage": "renamed"}, Turn())),
    ),
    "agent-name": (
        "unwanted",
        shop("no option", needs_approval=True, reaction=("go on", {}, None)),
        step(resume, Turn(), by_stranger=True),
    ),
    "approval-ends-questions": ("needless", shop("args"), step(write, says("lower case"), reaction=APPROVE)),
}


@pytest.fixture
def journals(journal_url):
    return new_journals(journal_url)


def play(journals, steps):
    machine = Conversations(journals)
    try:
        for each in steps:
            each(machine)
            machine.oracle_has_found_no_fault()
    finally:
        machine.teardown()


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("rule", CONVERSATION_RULES)
def test_oracle_finds_the_fault_that_a_rule_prevents_once_the_rule_is_taken_out(journals, rule):
    fault, *steps = HISTORIES[rule]
    play(journals, steps)
    with without(rule), pytest.raises(Fault, match=f"^{fault}"):
        play(journals, steps)


@pytest.mark.parametrize("edit", [Edit("policy:gone", "", ""), Edit("policy:decide", "no such code", "")])
def test_rule_that_the_engine_no_longer_has_cannot_be_taken_out(monkeypatch, edit):
    monkeypatch.setitem(RULES, "stale", edit)
    with pytest.raises(StaleRuleError), without("stale"):
        pass


@pytest.mark.timeout(120 + 5 * EXAMPLES)
def test_each_wish_is_carried_out_once_or_a_person_is_asked(journals, database):
    search(lambda: Conversations(journals), examples=50 if database == "sqlite" else 12, steps=STEPS)
