"""The same effect, asked for twice, happens once."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from world import BY_ORDER, REFUND, Gate, Gateway, Listener, asked, categories, eventually, held_at, run

from durable_agent import InvalidInputError, PermanentError
from durable_agent.testing import call

EQUAL_CALLS = [replace(REFUND, id=f"call_{number}") for number in range(5)]


@pytest.mark.parametrize("replies", [EQUAL_CALLS, [EQUAL_CALLS]], ids=["later", "in one reply"])
@pytest.mark.parametrize("options", [{"idempotency": "args"}, BY_ORDER], ids=["args", "key"])
def test_charge_repeated_under_new_call_ids_happens_once(journal, replies, options):
    gateway = Gateway()
    first, *duplicates = run(journal, [gateway.refund_tool(**options)], *replies).calls
    assert (gateway.total, first.duplicate_of, first.observation) == (80, None, "RF-1")
    assert [
        (duplicate.category, duplicate.result, duplicate.attempts, duplicate.duplicate_of) for duplicate in duplicates
    ] == [("ok", "RF-1", 0, ("run", first.seq))] * 4
    assert all("RF-1" in duplicate.observation and duplicate.observation != "RF-1" for duplicate in duplicates)


@pytest.mark.parametrize("replies", [EQUAL_CALLS[:2], [EQUAL_CALLS[:2]]], ids=["later", "in one reply"])
@pytest.mark.parametrize(("decision", "category", "total"), [("approve", "ok", 160), ("deny", "not-run", 80)])
def test_repeat_of_a_tool_that_says_nothing_asks_a_human(journal, replies, decision, category, total):
    gateway = Gateway(honours_keys=True)
    question = asked(journal, [gateway.refund_tool()], *replies)
    assert (question.reason, gateway.total) == ("repeat", 80)
    journal.resolve(question.id, decision)
    assert categories(run(journal, [gateway.refund_tool()], *replies)) == ["ok", category]
    assert gateway.total == total


def test_repeat_question_reaches_across_a_thread_but_not_beyond(journal):
    gateway = Gateway(honours_keys=True)
    refund = gateway.refund_tool()
    run(journal, [refund], REFUND, run_id="first", thread_id="chat")
    assert asked(journal, [refund], REFUND, run_id="second", thread_id="chat").reason == "repeat"
    run(journal, [refund], REFUND, run_id="elsewhere", thread_id="other")
    run(journal, [refund], REFUND, run_id="alone")
    assert gateway.total == 240


def test_every_call_is_a_new_effect_when_the_tool_says_so(journal):
    gateway = Gateway(honours_keys=True)
    run(journal, [gateway.refund_tool(idempotency="call")], [REFUND, REFUND], REFUND)
    assert gateway.total == 240


def test_refund_with_an_added_note_is_the_same_effect_and_the_model_learns_what_ran(journal):
    gateway = Gateway()
    first = call("refund", order_id="A", amount=80, note="torn box")
    model = Listener([first, call("refund", order_id="A", amount=95, note="and late"), "done"])
    run(journal, [gateway.refund_tool(**BY_ORDER)], model=model)
    assert gateway.total == 80
    assert all(part in model.heard()[1] for part in ("RF-1", "80", "torn box"))


@pytest.mark.parametrize("call_id", ["call_0", "", None])
@pytest.mark.parametrize("together", [True, False])
def test_different_calls_with_one_provider_id_or_none_both_run(journal, call_id, together):
    gateway = Gateway()
    calls = [replace(call("refund", order_id=order, amount=1), id=call_id) for order in "AB"]
    model = Listener([calls, "done"] if together else [*calls, "done"])
    result = run(journal, [gateway.refund_tool()], model=model)
    assert [(outcome.args["order_id"], outcome.result) for outcome in result.calls] == [("A", "RF-1"), ("B", "RF-2")]
    assert model.heard() == ["RF-1", "RF-2"]


@pytest.mark.parametrize(("window", "effects"), [("run", 3), ("thread", 2), ("cross-run", 1)])
def test_window_says_how_far_an_effect_is_shared(journal, window, effects):
    gateway = Gateway()
    refund = gateway.refund_tool(idempotency="args", idempotency_window=window)
    for run_id, thread_id in [("one", "chat"), ("two", "chat"), ("three", "other")]:
        run(journal, [refund], REFUND, REFUND, run_id=run_id, thread_id=thread_id)
    assert len(gateway.ledger) == len(set(gateway.keys)) == effects


def test_thread_window_without_a_thread_is_refused_before_the_run_starts(journal):
    with pytest.raises(InvalidInputError, match="thread_id"):
        run(journal, [Gateway().refund_tool(idempotency="args", idempotency_window="thread")], REFUND)
    assert journal.runs() == []


def test_two_tools_with_one_key_are_different_effects(journal):
    gateway = Gateway(honours_keys=True)
    tools = [gateway.refund_tool(**BY_ORDER), gateway.refund_tool(name="credit", **BY_ORDER)]
    run(journal, tools, REFUND, replace(REFUND, name="credit"))
    assert gateway.total == 160


@pytest.mark.parametrize("refused", [False, True])
def test_duplicate_waits_for_an_original_that_is_still_executing(journal, refused):
    gateway, gate = Gateway(), Gate()

    def slow():
        gate()
        if refused:
            raise PermanentError("declined")

    refund = gateway.refund_tool(before=[slow], **BY_ORDER)
    with ThreadPoolExecutor(1) as pool, held_at(gate, journal, [refund], REFUND) as original:
        duplicate = pool.submit(run, journal, [refund], REFUND, run_id="second")
        eventually(lambda: len(journal.runs()) == 2 and len(journal.timeline("second")) == 3)
        assert (len(gateway.keys), duplicate.done()) == (1, False)
    assert categories(original.result()) == ["permanent" if refused else "ok"]
    [outcome] = duplicate.result().calls
    assert (outcome.result, outcome.duplicate_of is None, gateway.total) == ("RF-1", refused, 80)


def test_duplicate_needs_no_approval(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(needs_approval=True, **BY_ORDER)
    journal.resolve(asked(journal, [refund], REFUND, REFUND).id, "approve")
    assert categories(run(journal, [refund], REFUND, REFUND)) == ["ok", "ok"]
    assert categories(run(journal, [refund], REFUND, run_id="second")) == ["ok"]
    assert gateway.total == 80
