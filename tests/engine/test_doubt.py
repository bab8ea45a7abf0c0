"""A side effect whose outcome nobody knows is neither repeated nor skipped."""

import time
from datetime import UTC, datetime, timedelta

import anyio
import pytest
from freezegun import freeze_time
from world import BY_ORDER, REFUND, Gate, Gateway, Listener, blocked, categories, eventually, run

from durable_agent import (
    DecisionError,
    Done,
    NotAppliedError,
    NotDone,
    PermanentError,
    Retry,
    TransientError,
    tool,
)
from durable_agent.testing import call

ONCE = Retry(attempts=1)


def ask(gateway):
    def recover(args, ctx):
        receipt = gateway.find(ctx.idempotency_key)
        return Done(receipt) if receipt else NotDone()

    return recover


def later(**span):
    return freeze_time(datetime.now(UTC) + timedelta(**span), tick=True, real_asyncio=True)


@pytest.mark.parametrize("error", [TimeoutError(), TransientError("502"), KeyError("id")], ids=repr)
def test_refund_that_posts_then_fails_is_not_repeated(journal, error):
    gateway = Gateway()
    refund, model = gateway.refund_tool(after=[error]), Listener([REFUND, REFUND, "done"])
    questions = [blocked(journal, [refund], model=model) for _ in range(3)]
    assert gateway.total == 80
    assert len(model.requests) == 1
    assert {question.id for question in questions} == {question.id for question in journal.pending()}
    assert len(journal.pending()) == 1
    assert journal.run("run").status == "paused"


def test_async_refund_that_passes_its_deadline_is_in_doubt(journal):
    posted = []

    @tool(timeout=0.05)
    async def refund(order_id: str, amount: int):
        posted.append(amount)
        await anyio.sleep_forever()

    assert blocked(journal, [refund], REFUND).id == blocked(journal, [refund], REFUND).id
    assert posted == [80]


def test_retry_safe_refund_completes_through_the_providers_key(journal):
    gateway = Gateway(honours_keys=True)
    [outcome] = run(journal, [gateway.refund_tool(after=[TimeoutError()], retry_safe=True)], REFUND).calls
    assert (outcome.category, outcome.result, outcome.attempts, gateway.total) == ("ok", "RF-1", 2, 80)


def test_retry_safe_blocks_when_its_attempts_are_used_up_and_a_resume_has_new_ones(journal):
    gateway = Gateway(honours_keys=True)
    refund = gateway.refund_tool(after=[TimeoutError()] * 5, retry_safe=True)
    blocked(journal, [refund], REFUND)
    assert len(gateway.keys) == 3
    assert categories(run(journal, [refund], REFUND)) == ["ok"]
    assert (len(gateway.keys), gateway.total, journal.pending()) == (6, 80, [])


@pytest.mark.parametrize("refusals", [[PermanentError("no")], [NotAppliedError("down")] * 2], ids=repr)
def test_refusal_of_a_later_attempt_says_nothing_about_the_earlier_one(journal, refusals):
    gateway = Gateway(honours_keys=True)
    refund = gateway.refund_tool(before=[None, *refusals], after=[TimeoutError()], retry_safe=True)
    question = blocked(journal, [refund], REFUND)
    assert gateway.keys == [question.idempotency_key] * (1 + len(refusals))
    assert gateway.total == 80


@pytest.mark.parametrize(
    ("retry_safe", "hours", "remembered"),
    [(True, 22, True), (True, 48, False), (timedelta(days=7), 48, True), (timedelta(hours=1), 2, False)],
)
def test_retry_safe_holds_only_while_the_provider_remembers_the_key(journal, retry_safe, hours, remembered):
    gateway = Gateway(honours_keys=remembered)
    refund = gateway.refund_tool(after=[TimeoutError()], retry_safe=retry_safe, retry=ONCE)
    blocked(journal, [refund], REFUND)
    with later(hours=hours):
        (run if remembered else blocked)(journal, [refund], REFUND)
    assert gateway.total == 80


def test_span_of_retry_safe_counts_from_the_first_attempt(journal):
    gateway = Gateway(honours_keys=True)
    refund = gateway.refund_tool(after=[TimeoutError()] * 2, retry_safe=True, retry=ONCE)
    blocked(journal, [refund], REFUND)
    with later(hours=20):
        blocked(journal, [refund], REFUND)
    with later(hours=30):
        blocked(journal, [refund], REFUND)
    assert len(gateway.keys) == 2


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_recover_that_finds_the_refund_counts_at_once_and_comes_before_a_retry(journal, kind):
    gateway = Gateway()

    async def recover(args, ctx):
        return ask(gateway)(args, ctx)

    hook = recover if kind == "async" else ask(gateway)
    refund = gateway.refund_tool(after=[TimeoutError()], recover=hook, settle=3600, retry_safe=True)
    [outcome] = run(journal, [refund], REFUND).calls
    assert (outcome.category, outcome.result, gateway.total) == ("ok", "RF-1", 80)


def test_not_done_clears_the_doubt_only_after_the_settling_time(journal):
    gateway, times = Gateway(), []

    def lose_request():
        times.append(time.monotonic())
        raise TimeoutError

    before = [lose_request, lambda: times.append(time.monotonic())]
    result = run(journal, [gateway.refund_tool(before=before, recover=ask(gateway), settle=0.1)], REFUND)
    assert (categories(result), gateway.total, len(set(gateway.keys))) == (["ok"], 80, 1)
    assert times[1] - times[0] > 0.09


def test_refund_that_posts_after_recover_found_nothing_is_not_repeated(journal):
    gateway = Gateway()

    def recover(args, ctx):
        answer = ask(gateway)(args, ctx)
        if not gateway.ledger:
            gateway.post(args["order_id"], args["amount"], ctx.idempotency_key)
        return answer

    [outcome] = run(journal, [gateway.refund_tool(before=[TimeoutError()], recover=recover, settle=1)], REFUND).calls
    assert (outcome.result, gateway.total, len(gateway.keys)) == ("RF-1", 80, 1)


@pytest.mark.parametrize("answer", [{"id": "RF-1"}, None, False, True, RuntimeError(), PermanentError()], ids=repr)
def test_any_other_answer_from_recover_leaves_the_doubt(journal, answer):
    def recover(args, ctx):
        if isinstance(answer, Exception):
            raise answer
        return answer

    gateway = Gateway()
    blocked(journal, [gateway.refund_tool(after=[TimeoutError()], recover=recover, settle=0)], REFUND)
    assert len(gateway.keys) == 1


def test_recover_that_hangs_leaves_the_doubt_and_is_asked_again_on_resume(journal):
    async def hang(args, ctx):
        await anyio.sleep_forever()

    gateway = Gateway()
    blocked(journal, [gateway.refund_tool(after=[TimeoutError()])], REFUND)
    blocked(journal, [gateway.refund_tool(recover=hang, timeout=0.05)], REFUND)
    assert run(journal, [gateway.refund_tool(recover=ask(gateway))], REFUND).calls[0].result == "RF-1"
    assert (gateway.total, journal.pending()) == (80, [])


def test_thread_that_outlives_its_deadline_blocks_everyone_then_records_its_own_result(journal):
    gateway, gate, inquiries = Gateway(), Gate(), []
    refund = gateway.refund_tool(
        before=[gate], timeout=0.05, retry_safe=True, recover=lambda *_: inquiries.append(1), settle=0, **BY_ORDER
    )
    question = blocked(journal, [refund], REFUND)
    assert blocked(journal, [refund], REFUND).id == question.id
    assert blocked(journal, [refund], REFUND, run_id="second").id == question.id
    for decision in ("done", "retry", "skip", "abandon"):
        with pytest.raises(DecisionError):
            journal.resolve(question.id, decision)
    gate.open()
    eventually(lambda: not journal.pending())
    [outcome] = run(journal, [refund], REFUND).calls
    assert (outcome.category, outcome.result) == ("ok", "RF-1")
    assert run(journal, [refund], REFUND, run_id="second").calls[0].result == "RF-1"
    assert (len(gateway.keys), gateway.total, inquiries) == (1, 80, [])


def test_late_refusal_closes_the_question(journal):
    gateway, gate = Gateway(), Gate()

    def refuse_late():
        gate()
        raise PermanentError("declined")

    refund = gateway.refund_tool(before=[refuse_late], timeout=0.05)
    blocked(journal, [refund], REFUND)
    gate.open()
    eventually(lambda: not journal.pending())
    assert run(journal, [refund], REFUND).calls[0].observation == "[permanent] declined"
    assert gateway.total == 0


def test_equal_call_from_another_run_meets_the_same_question(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(after=[TimeoutError()], **BY_ORDER)
    question = blocked(journal, [refund], REFUND)
    assert blocked(journal, [refund], REFUND, run_id="second").id == question.id
    journal.resolve(question.id, "done", result="RF-1")
    assert [run(journal, [refund], REFUND, run_id=name).calls[0].result for name in ("second", "run")] == ["RF-1"] * 2
    assert gateway.total == 80


def test_duplicate_retries_and_recovers_with_the_doubted_attempts_arguments_and_key(journal):
    gateway, inquiries = Gateway(), []
    first = gateway.refund_tool(before=[TimeoutError()], retry_safe=True, retry=ONCE, **BY_ORDER)
    question = blocked(journal, [first], REFUND)
    second = gateway.refund_tool(
        retry_safe=True, recover=lambda args, ctx: inquiries.append((args["amount"], ctx.idempotency_key)), **BY_ORDER
    )
    [outcome] = run(journal, [second], call("refund", order_id="A", amount=5), run_id="second").calls
    assert inquiries == [(80, question.idempotency_key)]
    assert (gateway.total, gateway.keys) == (80, [question.idempotency_key] * 2)
    assert "80" in outcome.observation
    assert categories(run(journal, [first], REFUND)) == ["ok"]
    assert gateway.total == 80
