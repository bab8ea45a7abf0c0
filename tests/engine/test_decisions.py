"""What a person can say about a side effect in doubt."""

import pickle
from decimal import Decimal

import pytest
from world import BY_ORDER, REFUND, Gateway, Listener, asked, blocked, categories, run

import durable_agent
from durable_agent import Agent, DecisionError, DurableAgentError, SideEffectRetryBlockedError, TransientError
from durable_agent.testing import call

EXPORTS = [getattr(durable_agent, name) for name in durable_agent.__all__]
ERRORS = [export for export in EXPORTS if isinstance(export, type) and issubclass(export, BaseException)]


def test_pause_says_what_happened_and_how_to_answer(journal):
    gateway = Gateway()
    agent = Agent(name="support", model=Listener([REFUND]), tools=[gateway.refund_tool(after=[TimeoutError()])])
    with pytest.raises(SideEffectRetryBlockedError) as raised:
        agent.run_sync(run_id="run-7", journal=journal, prompt="Help.", thread_id="chat", tenant="acme")
    [question] = raised.value.pending
    assert journal.pending() == [question]
    assert (question.run_id, question.agent, question.thread_id, question.tenant) == (
        "run-7",
        "support",
        "chat",
        "acme",
    )
    assert (question.tool, question.args["order_id"], Decimal(question.args["amount"])) == ("refund", "A", 80)
    assert (question.seq, [question.idempotency_key]) == (journal.timeline("run-7")[-1].seq, gateway.keys)
    for decision in ("done", "retry", "skip", "abandon"):
        assert f"durable-agent resolve {question.id} {decision}" in str(raised.value)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), str(copy), copy.pending) == (SideEffectRetryBlockedError, str(raised.value), [question])


@pytest.mark.parametrize("kind", ERRORS)
def test_every_error_shares_one_base_and_survives_pickling(kind):
    copy = pickle.loads(pickle.dumps(kind("what happened")))
    assert isinstance(copy, DurableAgentError)
    assert (type(copy), str(copy)) == (kind, "what happened")


def test_retry_after_survives_pickling():
    assert pickle.loads(pickle.dumps(TransientError("busy", retry_after=3))).retry_after == 3


@pytest.mark.parametrize("given", [{}, {"result": "RF-9"}, {"result": {"id": 9}}], ids=repr)
def test_done_goes_on_without_running_it(journal, given):
    gateway = Gateway()
    refund = gateway.refund_tool(after=[TimeoutError()], **BY_ORDER)
    journal.resolve(blocked(journal, [refund], REFUND).id, "done", **given)
    assert journal.pending() == []
    result = run(journal, [refund], REFUND, REFUND)
    assert [(outcome.category, outcome.result) for outcome in result.calls] == [("ok", given.get("result"))] * 2
    assert gateway.total == 80


def test_retry_makes_one_more_attempt_under_the_same_key(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(before=[TimeoutError()])
    question = blocked(journal, [refund], REFUND)
    journal.resolve(question.id, "retry")
    [outcome] = run(journal, [refund], REFUND).calls
    assert (outcome.result, outcome.attempts, gateway.total) == ("RF-1", 2, 80)
    assert gateway.keys == [question.idempotency_key] * 2


def test_second_click_on_an_old_retry_does_not_answer_the_next_question(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(before=[TimeoutError()], after=[TimeoutError()])
    first = blocked(journal, [refund], REFUND)
    journal.resolve(first.id, "retry")
    second = blocked(journal, [refund], REFUND)
    journal.resolve(first.id, "retry")
    assert blocked(journal, [refund], REFUND).id == second.id != first.id
    assert gateway.total == 80


@pytest.mark.parametrize("options", [BY_ORDER, {}], ids=["key", "default"])
def test_skip_goes_on_and_frees_the_effect_under_a_new_key(journal, options):
    gateway = Gateway()
    refund = gateway.refund_tool(before=[TimeoutError()], **options)
    journal.resolve(blocked(journal, [refund], REFUND).id, "skip")
    assert categories(run(journal, [refund], REFUND, REFUND)) == ["not-run", "ok"]
    assert (gateway.total, len(set(gateway.keys))) == (80, 2)


@pytest.mark.parametrize("options", [BY_ORDER, {}], ids=["key", "default"])
def test_abandon_goes_on_and_the_effect_is_never_tried_again(journal, options):
    gateway = Gateway()
    refund = gateway.refund_tool(after=[TimeoutError()], **options)
    journal.resolve(blocked(journal, [refund], REFUND, thread_id="chat").id, "abandon")
    assert categories(run(journal, [refund], REFUND, REFUND, thread_id="chat")) == ["unknown", "unknown"]
    assert categories(run(journal, [refund], REFUND, run_id="next", thread_id="chat")) == ["unknown"]
    assert len(gateway.keys) == 1


@pytest.mark.parametrize("decision", ["done", "retry", "skip", "abandon"])
def test_message_goes_to_the_model_and_note_does_not(journal, decision):
    refund, model = Gateway().refund_tool(before=[TimeoutError()]), Listener([REFUND, "done"])
    journal.resolve(blocked(journal, [refund], REFUND).id, decision, message="Apologise.", note="ticket 4", by="ops")
    run(journal, [refund], model=model)
    assert "Apologise." in model.heard()[0]
    assert "ticket 4" not in repr(model.requests)


def test_first_decision_wins(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(after=[TimeoutError()])
    question = blocked(journal, [refund], REFUND)
    journal.resolve(question.id, "done", result="RF-1")
    journal.resolve(question.id, "done", result="RF-1")
    with pytest.raises(DecisionError, match="done"):
        journal.resolve(question.id, "retry")
    assert (run(journal, [refund], REFUND).calls[0].result, gateway.total) == ("RF-1", 80)


def test_decision_that_does_not_fit_leaves_the_question_open(journal):
    doubt = blocked(journal, [Gateway().refund_tool(after=[TimeoutError()])], REFUND)
    approval = asked(journal, [Gateway().refund_tool(needs_approval=True)], REFUND, run_id="other")
    for question_id, decision in [(doubt.id, "approve"), (doubt.id, "deny"), (approval.id, "done"), (999, "done")]:
        with pytest.raises(DecisionError):
            journal.resolve(question_id, decision)
    with pytest.raises(DurableAgentError, match="done"):
        journal.resolve(doubt.id, "yes")
    with pytest.raises(DurableAgentError, match="result"):
        journal.resolve(doubt.id, "retry", result="RF-1")
    assert journal.pending() == [doubt, approval]
    assert journal.pending("other") == [approval]


@pytest.mark.parametrize("cancelled", ["before", "after"])
def test_retry_of_a_cancelled_run_is_not_sent_by_the_next_one(journal, cancelled):
    gateway = Gateway()
    question = blocked(journal, [gateway.refund_tool(before=[TimeoutError()], **BY_ORDER)], REFUND)
    steps = [lambda: journal.cancel("run"), lambda: journal.resolve(question.id, "retry")]
    for step in steps if cancelled == "before" else reversed(steps):
        step()
    other = [gateway.refund_tool(needs_approval=True, **BY_ORDER)], call("refund", order_id="A", amount=8)
    journal.resolve(asked(journal, *other, run_id="other").id, "approve")
    assert run(journal, *other, run_id="other").calls[0].duplicate_of is None
    assert gateway.total == 8
