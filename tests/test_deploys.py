"""The code changes while runs are open."""

from decimal import Decimal

import pytest
from world import BY_ORDER, REFUND, Gateway, Listener, asked, blocked, categories, run

from durable_agent import ModelError, Retry, RunCancelledError, ToolContext, tool


def with_new_schema(gateway, **options):
    @tool(**options)
    def refund(order_id: str, cents: int):
        return gateway.post(order_id, cents, None)

    return [refund]


DEPLOYS = {
    "removed": lambda gateway: [],
    "new schema": with_new_schema,
    "read-only": lambda gateway: [gateway.refund_tool(side_effect=False)],
    "retry_safe added": lambda gateway: [gateway.refund_tool(retry_safe=True, **BY_ORDER)],
    "key removed": lambda gateway: [gateway.refund_tool(idempotency="call")],
    "key changed": lambda gateway: [gateway.refund_tool(idempotency_key="amount", idempotency_window="run")],
}


@pytest.mark.parametrize("deploy", DEPLOYS.values(), ids=DEPLOYS)
def test_doubt_outlives_a_deploy(journal, deploy):
    gateway = Gateway()
    question = blocked(journal, [gateway.refund_tool(after=[TimeoutError()], **BY_ORDER)], REFUND)
    assert blocked(journal, deploy(gateway), REFUND).id == question.id
    journal.resolve(question.id, "done", result="RF-1")
    assert run(journal, deploy(gateway), REFUND).calls[0].result == "RF-1"
    assert gateway.total == 80


@pytest.mark.parametrize(
    "deploy",
    [lambda gateway: with_new_schema(gateway, retry_safe=True), lambda gateway: [gateway.refund_tool()]],
    ids=["new schema", "retry_safe removed"],
)
def test_retry_safe_attempt_is_not_redone_by_a_tool_that_cannot_vouch_for_it(journal, deploy):
    gateway = Gateway()
    blocked(journal, [gateway.refund_tool(after=[TimeoutError()], retry_safe=True, retry=Retry(attempts=1))], REFUND)
    blocked(journal, deploy(gateway), REFUND)
    assert gateway.total == 80


def test_doubt_outlives_the_cancelling_of_its_run(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(after=[TimeoutError()], **BY_ORDER)
    question = blocked(journal, [refund], REFUND)
    journal.cancel("run")
    assert [still_open.id for still_open in journal.pending()] == [question.id]
    assert blocked(journal, [refund], REFUND, run_id="again").id == question.id
    journal.resolve(question.id, "done", result="RF-1")
    assert run(journal, [refund], REFUND, run_id="again").calls[0].result == "RF-1"
    with pytest.raises(RunCancelledError):
        run(journal, [refund], REFUND)
    assert gateway.total == 80


@pytest.mark.parametrize("options", [{"idempotency": "args"}, BY_ORDER], ids=["args", "key"])
def test_new_wording_and_a_new_parameter_with_a_default_break_no_run_and_no_key(journal, options):
    gateway = Gateway()
    with pytest.raises(ModelError):
        run(journal, [gateway.refund_tool(**options)], REFUND, ModelError("down"), instructions="Be brief.")

    @tool(**options)
    def refund(amount: Decimal, order_id: str, ctx: ToolContext, note: str = "", currency: str = "USD"):
        """Send money back."""
        return gateway.post(order_id, amount, ctx.idempotency_key)

    model = Listener([REFUND, REFUND, "done"])
    result = run(journal, [refund], model=model, instructions="Be kind.")
    assert ([outcome.result for outcome in result.calls], gateway.total) == (["RF-1", "RF-1"], 80)
    assert model.heard("system") == ["Be kind."]


def test_denial_holds_when_the_tool_stops_asking_for_approval(journal):
    gateway = Gateway()
    question = asked(journal, [gateway.refund_tool(needs_approval=True)], REFUND)
    journal.resolve(question.id, "deny")
    assert (categories(run(journal, [gateway.refund_tool()], REFUND)), gateway.total) == (["not-run"], 0)


def test_approved_call_to_a_removed_tool_is_fed_back(journal):
    journal.resolve(asked(journal, [Gateway().refund_tool(needs_approval=True)], REFUND).id, "approve")
    assert categories(run(journal, [], REFUND)) == ["unknown-tool"]
