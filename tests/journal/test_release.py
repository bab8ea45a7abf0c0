"""An operator lets one effect happen again."""

from datetime import timedelta

import pytest
from world import BY_ORDER, REFUND, Gate, Gateway, blocked, held_at, run

from durable_agent import DecisionError, RunNotFoundError
from durable_agent.testing import call

SEQ = 3
"""The first call of a run follows its prompt and a reply."""


def test_released_effect_is_done_once_more_under_a_new_key(journal):
    gateway = Gateway(honours_keys=True)
    tools, both = [gateway.refund_tool(**BY_ORDER)], [REFUND, call("refund", order_id="B", amount=1)]
    run(journal, tools, both)
    journal.release("run", SEQ)
    run(journal, tools, both, run_id="second")
    with pytest.raises(DecisionError, match="holds no key"):
        journal.release("run", SEQ)
    run(journal, tools, both, run_id="third")
    assert [entry["order_id"] for entry in gateway.ledger] == ["A", "B", "A"]


def test_duplicate_names_the_key_of_a_pruned_run_and_the_record_outlives_pruning(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool(**BY_ORDER)]
    run(journal, tools, REFUND, tenant="acme")
    journal.prune(timedelta(0))
    run(journal, tools, REFUND, run_id="repeat", tenant="acme")
    record = journal.release("repeat", SEQ, by="night-shift", note="it bounced")
    assert (record.run_id, record.tool, [record.idempotency_key]) == ("run", "refund", gateway.keys)
    journal.prune(timedelta(0))
    assert (journal.releases(tenant="acme"), journal.releases(tenant="other")) == ([record], [])
    journal.erase("run")
    assert [(kept.by, kept.note) for kept in journal.releases()] == [("night-shift", None)]


def test_dry_run_other_tenant_and_wrong_seq_release_nothing(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool(**BY_ORDER)]
    run(journal, tools, REFUND)
    assert journal.release("run", SEQ, dry_run=True).tool == "refund"
    with pytest.raises(RunNotFoundError):
        journal.release("run", SEQ, tenant="other")
    with pytest.raises(DecisionError, match="does not exist"):
        journal.release("run", 1)
    run(journal, tools, REFUND, run_id="later")
    assert (gateway.total, journal.releases()) == (80, [])


def test_effect_in_flight_is_refused(journal):
    gate = Gate()
    tools = [Gateway().refund_tool(before=[gate], **BY_ORDER)]
    with held_at(gate, journal, tools, REFUND), pytest.raises(DecisionError, match="in flight"):
        journal.release("run", SEQ)


def test_doubt_is_refused_until_it_is_abandoned(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool(before=[TimeoutError()], **BY_ORDER)]
    question = blocked(journal, tools, REFUND)
    with pytest.raises(DecisionError, match="in doubt"):
        journal.release("run", SEQ)
    journal.resolve(question.id, "abandon")
    journal.release("run", SEQ)
    run(journal, tools, REFUND, run_id="later")
    assert (gateway.total, len(set(gateway.keys))) == (80, 2)


def test_duplicate_that_waited_for_the_first_outcome_does_not_get_the_release(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool(after=[TimeoutError()], **BY_ORDER)]
    blocked(journal, tools, REFUND)
    journal.resolve(blocked(journal, tools, REFUND, run_id="second").id, "done")
    with pytest.raises(DecisionError, match="'second' has waited"):
        journal.release("run", SEQ)
    run(journal, tools, REFUND, run_id="second")
    journal.release("run", SEQ)
    assert gateway.total == 80
