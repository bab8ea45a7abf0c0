"""Random workflows across kills, deploys and undos. `MACHINE_EXAMPLES=1000` searches longer."""

import pytest
from flows.machine import STEPS, Flows, Luck
from flows.oracle import Fault
from machines import EXAMPLES, new_journals, search
from mutations.rules import WORKFLOW_RULES, without

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

_HALF_DONE = ("start", [["plain"], ["approved"]], False, Luck())
# For each rule, the fault that it prevents and a short history that has the fault without it.
HISTORIES = {
    "rename-asks": ("doubled", _HALF_DONE, ("deploy", "rename", 0, "plain", Luck())),
    "unreached-asks": ("forgotten", _HALF_DONE, ("deploy", "remove", 0, "plain", Luck())),
    "undo-once": ("undone twice", ("start", [["plain"], ["plain"]], True, Luck((None, "refused", "killed")))),
    "receipt-arbitrates": ("doubled", ("start", [["credit"]], False, Luck(("killed",)))),
}


@pytest.fixture
def journals(journal_url):
    return new_journals(journal_url)


def play(journals, steps):
    machine = Flows(journals)
    try:
        for name, *args in steps:
            getattr(machine, name)(*args)
            machine.nothing_is_doubled_or_undone_twice()
    finally:
        machine.teardown()


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("rule", WORKFLOW_RULES)
def test_oracle_finds_the_fault_that_a_rule_prevents_once_the_rule_is_taken_out(journals, rule):
    fault, *steps = HISTORIES[rule]
    play(journals, steps)
    with without(rule), pytest.raises(Fault, match=f"^{fault}"):
        play(journals, steps)


@pytest.mark.timeout(120 + 5 * EXAMPLES)
def test_each_step_happens_once_and_is_undone_at_most_once(journals, database):
    search(lambda: Flows(journals), examples=20 if database == "sqlite" else 4, steps=STEPS)
