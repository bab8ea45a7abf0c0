"""Calls that wait for a person's permission."""

from dataclasses import asdict

import pytest
from pydantic import TypeAdapter
from world import BY_ORDER, REFUND, Gateway, Listener, asked, blocked, categories, run

from durable_agent import ApprovalRequiredError, NotAppliedError, Question, tool
from durable_agent.testing import call

SMALL = call("refund", order_id="B", amount=5)


def test_email_before_a_refund_that_needs_approval_is_not_sent_again(journal):
    gateway, emails = Gateway(), []

    def send_email(to: str):
        emails.append(to)

    tools, reply = [send_email, gateway.refund_tool(needs_approval=True)], [call("send_email", to="ann"), REFUND]
    question = asked(journal, tools, reply)
    assert asked(journal, tools, reply).id == question.id
    assert (question.reason, emails, gateway.total) == ("approval", ["ann"], 0)
    journal.resolve(question.id, "approve")
    assert gateway.total == 0
    assert categories(run(journal, tools, reply)) == ["ok", "ok"]
    assert (emails, gateway.total) == (["ann"], 80)


def test_effect_after_a_call_that_awaits_approval_waits_its_turn(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(needs_approval=lambda args, ctx: args["amount"] > 50)
    question = asked(journal, [refund], [REFUND, SMALL])
    assert gateway.ledger == []
    journal.resolve(question.id, "approve")
    run(journal, [refund], [REFUND, SMALL])
    assert [entry["order_id"] for entry in gateway.ledger] == ["A", "B"]


@pytest.mark.parametrize("approved", [0, 1])
def test_two_approvals_in_one_reply_are_listed_together_and_answered_separately(journal, approved):
    gateway = Gateway()
    refund = gateway.refund_tool(needs_approval=True)
    with pytest.raises(ApprovalRequiredError) as raised:
        run(journal, [refund], [REFUND, SMALL])
    questions = raised.value.pending
    assert [question.args["order_id"] for question in questions] == ["A", "B"]
    assert journal.pending("run") == questions
    journal.resolve(questions[approved].id, "approve")
    assert asked(journal, [refund], [REFUND, SMALL]).id == questions[1 - approved].id
    journal.resolve(questions[1 - approved].id, "deny")
    result = run(journal, [refund], [REFUND, SMALL])
    assert (categories(result)[approved], categories(result)[1 - approved]) == ("ok", "not-run")
    assert gateway.total == [80, 5][approved]


def test_denial_tells_the_model_its_message_but_not_its_note(journal):
    gateway, model = Gateway(), Listener([REFUND, "done"])
    refund = gateway.refund_tool(needs_approval=True)
    journal.resolve(asked(journal, [refund], REFUND).id, "deny", message="Offer a voucher.", note="fraud?", by="ops")
    run(journal, [refund], model=model)
    assert model.heard()[0].startswith("[not-run] ")
    assert "Offer a voucher." in model.heard()[0]
    assert "fraud?" not in repr(model.requests)
    assert gateway.total == 0


def test_approval_covers_the_automatic_attempts_of_one_call_only(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(before=[NotAppliedError()] * 2, needs_approval=True, idempotency="call")
    first = asked(journal, [refund], REFUND, REFUND)
    journal.resolve(first.id, "approve")
    assert asked(journal, [refund], REFUND, REFUND).id != first.id
    assert (len(gateway.keys), gateway.total) == (3, 80)


def test_old_approval_does_not_rerun_a_refund_in_doubt(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(after=[TimeoutError()], needs_approval=True)
    approval = asked(journal, [refund], REFUND)
    journal.resolve(approval.id, "approve")
    doubt = blocked(journal, [refund], REFUND)
    journal.resolve(approval.id, "approve")
    assert blocked(journal, [refund], REFUND).id == doubt.id != approval.id
    assert gateway.total == 80


def test_async_hook_decides_from_validated_arguments_and_context(journal):
    async def over_limit(args, ctx):
        return args["amount"] > ctx.deps["limit"]

    gateway = Gateway()
    question = asked(journal, [gateway.refund_tool(needs_approval=over_limit)], SMALL, REFUND, deps={"limit": 50})
    assert (question.args["order_id"], gateway.total) == ("A", 5)


def test_hook_that_raises_asks_a_human(journal):
    gateway = Gateway()
    question = asked(journal, [gateway.refund_tool(needs_approval=lambda args, ctx: 1 / 0)], REFUND)
    assert (question.reason, gateway.total) == ("approval", 0)


def test_call_that_awaits_approval_holds_no_key(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(needs_approval=lambda args, ctx: ctx.run_id == "run", **BY_ORDER)
    question = asked(journal, [refund], REFUND)
    run(journal, [refund], REFUND, run_id="trusted")
    journal.resolve(question.id, "approve")
    assert run(journal, [refund], REFUND).calls[0].duplicate_of.run_id == "trusted"
    assert gateway.total == 80


def test_read_can_need_approval(journal):
    reads = []

    @tool(side_effect=False, needs_approval=True)
    def salary():
        reads.append(1)
        return 100

    question = asked(journal, [salary], call("salary"))
    assert reads == []
    journal.resolve(question.id, "approve")
    assert run(journal, [salary], call("salary")).calls[0].result == 100


def test_question_keeps_its_version_as_plain_data(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool(needs_approval=True)]
    question = asked(journal, tools, REFUND)

    sent = TypeAdapter(Question).dump_python(question, mode="json")
    assert sent["version"] == asdict(question)["version"] == question.version
    journal.resolve(sent["id"], "approve", version=TypeAdapter(Question).validate_python(sent).version)
    run(journal, tools, REFUND)
    assert gateway.total == 80
