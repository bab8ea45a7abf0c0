"""Approving a call with other arguments than it was asked with."""

import asyncio
from datetime import timedelta
from decimal import Decimal

import pytest
from pydantic import SecretStr
from world import BY_ORDER, REFUND, Gateway, Listener, asked, blocked, categories, run

from durable_agent import (
    Agent,
    ApprovalRequiredError,
    DecisionError,
    InvalidInputError,
    run_tool_sync,
    tool,
    workflow,
)
from durable_agent.testing import ScriptedModel, call

LESS = {"order_id": "A", "amount": 60}


def test_call_runs_with_the_persons_arguments_and_the_model_is_told(journal):
    gateway, model = Gateway(), Listener([REFUND, "done"])
    tools = [gateway.refund_tool(needs_approval=True)]

    journal.resolve(asked(journal, tools, REFUND).id, "approve", args=LESS, message="Only 60.")
    result = run(journal, tools, model=model)

    [outcome], [entry] = result.calls, [entry for entry in journal.timeline("run") if entry.tool]
    assert (gateway.total, outcome.result) == (60, "RF-1")
    assert (outcome.args, outcome.proposed_args) == (LESS, {"order_id": "A", "amount": 80})
    assert (entry.args, entry.proposed_args) == (outcome.args, outcome.proposed_args)
    assert model.heard() == [
        'An operator replaced this call\'s arguments with {"order_id":"A","amount":60}.\n'
        "The operator says: Only 60.\nRF-1"
    ]
    # A provider signs what its model wrote, so the history keeps that.
    assert result.messages[1]["tool_calls"][0]["function"]["arguments"] == REFUND.arguments
    assert run(journal, tools) == result


def test_resumed_history_is_the_one_that_the_model_was_sent(journal):
    tools, later = [Gateway().refund_tool(needs_approval=True)], call("refund", order_id="B", amount=1)
    first, second = Listener([REFUND, later]), Listener([REFUND, later, "done"])
    journal.resolve(asked(journal, tools, REFUND).id, "approve", args=LESS)
    journal.resolve(asked(journal, tools, model=first).id, "approve")

    run(journal, tools, model=second)

    assert second.requests[0].messages[:3] == first.requests[0].messages


@pytest.mark.parametrize("bad", [{"order_id": "A", "amount": "a lot"}, {"amount": 60}, LESS | {"amout": 5}, {}])
def test_arguments_that_the_tool_does_not_take_ask_again_and_run_nothing(journal, bad):
    gateway = Gateway()
    tools = [gateway.refund_tool(needs_approval=True)]
    first = asked(journal, tools, REFUND)

    for _ in range(2):
        journal.resolve(journal.pending()[0].id, "approve", args=bad)
        again = asked(journal, tools, REFUND)
        assert (again.args, again.reason, again.detail.count("which cannot be used")) == (first.args, "approval", 1)
    assert gateway.ledger == []

    journal.resolve(again.id, "approve", args=LESS)
    assert (run(journal, tools, REFUND).calls[0].proposed_args, gateway.total) == (first.args, 60)


def test_denial_after_arguments_that_did_not_fit_tells_of_no_change(journal):
    tools = [Gateway().refund_tool(needs_approval=True)]
    journal.resolve(asked(journal, tools, REFUND).id, "approve", args={})
    journal.resolve(asked(journal, tools, REFUND).id, "deny")

    [outcome] = run(journal, tools, REFUND).calls

    assert (outcome.proposed_args, "replaced" in outcome.observation) == (None, False)


@pytest.mark.parametrize(
    "options", [{}, {"idempotency": "args"}, BY_ORDER | {"idempotency_key": ("order_id", "amount")}]
)
def test_model_that_asks_again_for_what_it_proposed_meets_a_question(journal, options):
    gateway = Gateway()
    journal.resolve(
        asked(journal, [gateway.refund_tool(needs_approval=True, **options)], REFUND).id, "approve", args=LESS
    )
    tools = [gateway.refund_tool(**options)]

    repeat = asked(journal, tools, REFUND, REFUND)

    assert (repeat.reason, gateway.total) == ("repeat", 60)
    assert "which a person approved with other arguments" in repeat.detail
    assert "amount was 60 and is 80" in repeat.detail
    journal.resolve(repeat.id, "approve")
    assert (categories(run(journal, tools, REFUND, REFUND)), gateway.total) == (["ok", "ok"], 140)


def test_call_with_the_arguments_that_ran_is_their_duplicate(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool(needs_approval=True, idempotency="args")]
    journal.resolve(asked(journal, tools, REFUND).id, "approve", args=LESS)

    result = run(journal, tools, REFUND, call("refund", **LESS))

    assert (result.calls[1].duplicate_of, gateway.total) == (("run", 3), 60)


def test_proposal_stops_its_repeat_across_runs_also_after_a_prune(journal):
    gateway, options = Gateway(), {"idempotency": "args", "idempotency_window": "cross-run"}
    journal.resolve(
        asked(journal, [gateway.refund_tool(needs_approval=True, **options)], REFUND).id, "approve", args=LESS
    )
    run(journal, [gateway.refund_tool(**options)], REFUND)
    journal.prune(timedelta(0))

    assert (asked(journal, [gateway.refund_tool(**options)], REFUND, run_id="later").reason, gateway.total) == (
        "repeat",
        60,
    )


@pytest.mark.parametrize("options", [{}, BY_ORDER])
def test_arguments_that_repeat_an_earlier_effect_do_not_run_unasked(journal, options):
    gateway, script = Gateway(), (call("refund", **LESS), call("refund", order_id="B", amount=60))
    tools = [gateway.refund_tool(needs_approval=lambda args, ctx: args["order_id"] == "B", **options)]
    journal.resolve(asked(journal, tools, *script).id, "approve", args=LESS)

    if options:
        assert run(journal, tools, *script).calls[1].duplicate_of == ("run", 3)
    else:
        assert asked(journal, tools, *script).reason == "repeat"
    assert gateway.total == 60


def test_repeat_that_is_approved_with_new_arguments_runs_as_new(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool()]
    journal.resolve(asked(journal, tools, REFUND, REFUND).id, "approve", args={"order_id": "B", "amount": 5})

    run(journal, tools, REFUND, REFUND)

    assert (gateway.total, len(set(gateway.keys))) == (85, 2)


@pytest.mark.parametrize("args", [{"order_id": "a ", "amount": "lots"}, {"order_id": "B", "amount": 80}])
def test_repeat_that_is_approved_with_other_arguments_approves_no_repeat(journal, args):
    gateway, script = Gateway(), [call("refund", order_id=order, amount=80) for order in ("A", "a ", " a")]
    tools = [gateway.refund_tool(idempotency="args")]
    journal.resolve(asked(journal, tools, *script).id, "approve", args=args)
    if args["amount"] == "lots":
        journal.resolve(asked(journal, tools, *script).id, "deny")

    third = asked(journal, tools, *script)

    assert (third.args["order_id"], "it may repeat call 3" in third.detail) == (" a", True)


def test_proposal_counts_when_the_new_arguments_were_a_duplicate(journal):
    gateway, script = Gateway(), (call("refund", **LESS), REFUND, REFUND)
    tools = [gateway.refund_tool(idempotency="args", needs_approval=lambda args, ctx: args["amount"] > 60)]
    journal.resolve(asked(journal, tools, *script).id, "approve", args=LESS)

    assert (asked(journal, tools, *script).reason, gateway.total) == ("repeat", 60)


@pytest.mark.parametrize("other", [None, LESS | {"amount": 50}])
@pytest.mark.parametrize("order", ["12", "21"])
def test_edit_does_not_free_a_call_from_its_twin_in_another_run(journal, other, order):
    gateway = Gateway()
    tools = [gateway.refund_tool(needs_approval=True, idempotency="args", idempotency_window="cross-run")]
    for question, args in zip([asked(journal, tools, REFUND, run_id=n) for n in "12"], (LESS, other), strict=True):
        journal.resolve(question.id, "approve", args=args)

    run(journal, tools, REFUND, run_id=order[0])

    assert (asked(journal, tools, REFUND, run_id=order[1]).reason, len(gateway.ledger)) == ("repeat", 1)


def test_edit_of_a_step_that_is_repeated_on_purpose_is_compared_with_other_steps(journal):
    gateway = Gateway()
    plain, careful = gateway.refund_tool(), gateway.refund_tool(needs_approval=True)

    @workflow
    async def job(flow):
        await flow.call("a", plain, **LESS)
        await flow.call("b", plain, order_id="B", amount=1)
        await flow.call("c", careful, order_id="B", amount=1)

    reasons = []
    for _ in range(2):
        with pytest.raises(ApprovalRequiredError) as raised:
            job.run_sync(run_id="run", journal=journal)
        reasons.append(journal.resolve(raised.value.pending[0].id, "approve", args=LESS).reason)

    assert (reasons, gateway.total) == (["approval", "repeat"], 61)


def test_each_approval_keeps_the_arguments_that_it_was_for(journal):
    tools = [Gateway().refund_tool(needs_approval=True)]
    for args in (LESS | {"amount": "60,00"}, None):
        journal.resolve(asked(journal, tools, REFUND).id, "approve", args=args)

    decisions = [note.data.get("args") for note in journal.notes("run") if note.kind == "decision"]

    assert decisions == [LESS | {"amount": "60,00"}, None]


def test_doubt_shows_and_retries_the_arguments_that_were_sent(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool(needs_approval=True, before=[TimeoutError()])]
    journal.resolve(asked(journal, tools, REFUND).id, "approve", args=LESS)

    doubt = blocked(journal, tools, REFUND)
    journal.resolve(doubt.id, "retry")
    run(journal, tools, REFUND)

    assert (doubt.args, gateway.total) == (LESS, 60)


def test_replay_of_a_workflow_matches_what_it_proposed(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(needs_approval=True)

    @workflow
    async def job(flow):
        return [await flow.call(order, refund, order_id=order, amount=80) for order in "AB"]

    for args in (LESS, None):
        with pytest.raises(ApprovalRequiredError) as raised:
            job.run_sync(run_id="run", journal=journal)
        journal.resolve(raised.value.pending[0].id, "approve", args=args)

    assert (job.run_sync(run_id="run", journal=journal).output, gateway.total) == (["RF-1", "RF-2"], 140)


def test_workflow_that_is_still_busy_takes_up_the_new_arguments(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(needs_approval=True)

    @tool(side_effect=False)
    async def approve_meanwhile() -> None:
        while not (pending := journal.pending()):
            await asyncio.sleep(0.01)
        journal.resolve(pending[0].id, "approve", args=LESS)

    @workflow
    async def job(flow):
        await asyncio.gather(flow.call("A", refund, order_id="A", amount=80), flow.call("wait", approve_meanwhile))

    job.run_sync(run_id="run", journal=journal)

    assert gateway.total == 60


def test_lone_call_is_continued_with_the_arguments_that_the_program_has(journal):
    gateway, keywords = Gateway(), {"run_id": "run", "journal": journal}
    refund = gateway.refund_tool(needs_approval=True)
    with pytest.raises(ApprovalRequiredError) as raised:
        run_tool_sync(refund, {"order_id": "A", "amount": 80}, **keywords)
    journal.resolve(raised.value.pending[0].id, "approve", args={"order_id": "A", "amount": Decimal("0.10")})

    run_tool_sync(refund, {"order_id": "A", "amount": 80}, **keywords)

    assert gateway.ledger[0]["amount"] == "0.10"


def test_call_of_a_sub_agent_can_be_changed(journal):
    gateway = Gateway()
    clerk = Agent(name="clerk", model=ScriptedModel([REFUND, "ok"]), tools=[gateway.refund_tool(needs_approval=True)])
    script = [clerk.as_tool()], call("clerk", prompt="Refund.")
    journal.resolve(asked(journal, *script).id, "approve", args=LESS)

    run(journal, *script)

    assert gateway.total == 60


def test_secret_that_is_left_as_shown_keeps_its_value_and_stays_hidden(journal):
    got, model = [], Listener([call("connect", pin="8271-9944", url="db://me:hunter2-x@host", port=1), "done"])

    @tool(needs_approval=True)
    def connect(pin: SecretStr, url: str, port: int):
        got.append((pin.get_secret_value(), url, port))

    question = asked(journal, [connect], model=model)
    with pytest.raises(DecisionError, match="hides a secret"):
        journal.resolve(question.id, "approve", args=question.args | {"url": question.args["url"] + "2"})
    journal.resolve(question.id, "approve", args=question.args | {"port": 2})
    run(journal, [connect], model=model)

    assert got == [("8271-9944", "db://me:hunter2-x@host", 2)]
    shown = repr([journal.timeline("run"), journal.notes("run"), model.heard()])
    assert ("8271" in shown, "hunter2" in shown) == (False, False)


def test_first_answer_stands(journal):
    question = asked(journal, [Gateway().refund_tool(needs_approval=True)], REFUND)
    journal.resolve(question.id, "approve", args=LESS)

    assert journal.resolve(question.id, "approve", args=dict(reversed(LESS.items()))).args == LESS
    for other in (None, LESS | {"amount": 70}):
        with pytest.raises(DecisionError, match="with other arguments"):
            journal.resolve(question.id, "approve", args=other)


@pytest.mark.parametrize(
    ("decision", "args", "words"),
    [
        ("deny", LESS, 'unless the decision is "approve"'),
        ("approve", '{"amount": 60}', "a dict"),
        ("approve", {"amount": float("nan")}, "not valid JSON"),
        ("approve", {"amount": object()}, "JSON form"),
        ("approve", {"order_id": SecretStr("A")}, "is a secret"),
    ],
)
def test_arguments_that_cannot_be_recorded_leave_the_question_open(journal, decision, args, words):
    question = asked(journal, [Gateway().refund_tool(needs_approval=True)], REFUND)

    with pytest.raises(InvalidInputError, match=words):
        journal.resolve(question.id, decision, args=args)

    assert journal.pending() == [question]


def test_answer_to_a_question_that_has_changed_since_it_was_shown_is_refused(journal):
    tools = [Gateway().refund_tool(needs_approval=True)]
    shown = asked(journal, tools, REFUND, thread_id="chat")
    later = asked(journal, tools, call("refund", **LESS), thread_id="chat", run_id="later")
    journal.resolve(later.id, "approve", version=later.version)

    with pytest.raises(DecisionError, match="has changed since it was shown"):
        journal.resolve(shown.id, "approve", version=shown.version)
    journal.resolve(shown.id, "deny", version=journal.pending()[0].version)
