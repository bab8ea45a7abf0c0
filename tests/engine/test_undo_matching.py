"""Undo: matching direct calls of an undo tool with effects, and finding the tools that a replay does not show."""

import pytest
from world import asked, blocked, run

from durable_agent import ApprovalRequiredError, InvalidInputError, RunCancelledError, tool, workflow
from durable_agent.testing import call

ledger = []


@pytest.fixture(autouse=True)
def empty_ledger():
    ledger.clear()


def repay(order: str, amount: int, note: str = "") -> None:
    ledger.append(f"repay {order}")


@tool(undo=repay)
def bill(order: str, amount: int, note: str = "") -> str:
    ledger.append(f"bill {order}")
    return "b_1"


def cancel(journal, tools):
    journal.cancel("run", undo=True)
    with pytest.raises(RunCancelledError):
        run(journal, tools)


def go(journal, function):
    return workflow(function, name="job").run_sync(run_id="run", journal=journal)


@pytest.mark.parametrize("options", [{}, {"idempotency_key": "order", "idempotency_window": "cross-run"}])
@pytest.mark.parametrize("decision", ["approve", "deny"])
def test_a_direct_call_after_the_undo_asks(journal, options, decision):
    run(journal, [bill], call("bill", order="A", amount=8))
    cancel(journal, [bill])
    direct = ([tool(repay, **options)], call("repay", order="B", amount=8), call("repay", order="A", amount=3))
    question = asked(journal, *direct, run_id="support")
    assert (question.reason, "the undo of bill" in question.detail) == ("repeat", True)
    journal.resolve(question.id, decision)
    run(journal, *direct, run_id="support")
    assert ledger == ["bill A", "repay A", "repay B"] + ["repay A"] * (decision == "approve")


def test_a_direct_call_asks_while_the_undo_is_in_doubt(journal):
    def unsure(order: str) -> None:
        ledger.append("sent")
        raise TimeoutError

    tools = [tool(bill.function, name="owe", undo=unsure), unsure]
    run(journal, tools, call("owe", order="A", amount=8))
    journal.cancel("run", undo=True)
    blocked(journal, tools)
    assert asked(journal, tools, call("unsure", order="A"), run_id="support").reason == "repeat"
    assert ledger == ["bill A", "sent"]


def test_a_direct_call_runs_once_the_effect_has_been_done_again(journal):
    run(journal, [bill], call("bill", order="A", amount=8))
    cancel(journal, [bill])
    run(journal, [bill, repay], call("bill", order="A", amount=8), call("repay", order="A", amount=8), run_id="again")
    assert ledger == ["bill A", "repay A"] * 2


@pytest.mark.parametrize(
    ("order", "then", "now", "thread"),
    [
        ("A", "Trip to Rome", "Refund for Rome", "other"),
        ("A", "", "Refund for Rome", "other"),
        ("A", "Rome", "Refund for Rome", "t"),
        ("New York", "Two nights", "Refund of two nights", "t"),
        ("New York", "Two nights", "Two nights", "other"),
    ],
)
def test_free_text_does_not_hide_a_direct_call(journal, order, then, now, thread):
    run(journal, [bill], call("bill", order=order, amount=8, note=then), thread_id="t")
    run(journal, [repay], call("repay", order=order, amount=8, note=now), run_id="support", thread_id=thread)
    journal.cancel("run", undo=True)
    assert "undo tool directly" in asked(journal, [bill]).detail
    assert ledger == [f"bill {order}", f"repay {order}"]


def test_free_text_does_not_join_two_orders(journal):
    calls = call("bill", order="A", amount=8, note="A trip"), call("repay", order="B", amount=8, note="A trip")
    run(journal, [bill, repay], *calls)
    cancel(journal, [bill, repay])
    assert ledger == ["bill A", "repay B", "repay A"]


async def original(flow):
    await flow.call("a", bill, order="A", amount=8)
    await flow.call("b", bill, order="B", amount=8)


async def reuses_a_name(flow):
    for order in "AB":
        await flow.call("a", bill, order=order, amount=8)


async def adds_a_step(flow):
    await flow.call("new", bill, order="C", amount=8)
    await original(flow)


async def changes_an_argument(flow):
    await flow.call("a", bill, order="A", amount=9)


async def needs_an_argument(flow, plan: str):
    await original(flow)


@pytest.mark.parametrize("deployed", [reuses_a_name, adds_a_step, changes_an_argument, needs_an_argument])
def test_steps_that_the_replay_does_not_reach_are_undone(journal, deployed):
    go(journal, original)
    journal.cancel("run", undo=True)
    with pytest.raises(RunCancelledError):
        go(journal, deployed)
    assert ledger == ["bill A", "bill B", "repay B", "repay A"]


def test_a_result_that_does_not_fit_does_not_stop_the_undoing(journal):
    @tool(undo=repay)
    def count(order: str, amount: int) -> int:
        return "many"

    async def job(flow):
        await flow.call("a", count, order="A", amount=8)

    with pytest.raises(InvalidInputError, match="does not fit"):
        go(journal, job)
    journal.cancel("run", undo=True)
    with pytest.raises(RunCancelledError):
        go(journal, job)
    assert ledger == ["repay A"]


def test_one_of_two_equal_tools_is_not_guessed_at(journal):
    def give_back(order: str, result: str) -> None:
        ledger.append("given back")

    twins = [tool(bill.function, name="twin", undo=give_back) for _ in range(2)]

    async def job(flow):
        await flow.call("a", twins[0], order="A", amount=8)

    go(journal, job)
    journal.cancel("run", undo=True)
    with pytest.raises(ApprovalRequiredError) as raised:
        go(journal, adds_a_step)
    assert (raised.value.pending[0].args, ledger) == ({"order": "A", "result": "b_1"}, ["bill A"])


def test_a_plain_with_is_told_the_remedy(journal):
    async def job(flow):
        with flow.undo_on_failure("all"):
            await original(flow)

    with pytest.raises(InvalidInputError, match=r"Write `async with flow\.undo_on_failure"):
        go(journal, job)
    assert not ledger


def test_a_live_result_is_refused_with_a_remedy_for_an_undo():
    class Row:
        pass

    def delete(order: str, result: Row) -> None: ...

    with pytest.raises(InvalidInputError, match="load the live object in the undo"):
        tool(bill.function, undo=delete)
