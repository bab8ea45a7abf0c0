"""Rare meetings of duplicates, deadlines, deploys and cancels, each pinned as one example."""

import asyncio
import threading
from concurrent.futures import Future
from decimal import Decimal

import pytest
from world import (
    BY_ORDER,
    REFUND,
    Gate,
    Gateway,
    Listener,
    asked,
    blocked,
    crash,
    die,
    eventually,
    held_at,
    new_version_of,
    run,
)

from durable_agent import Journal, JournalError, Retry, ToolCall, TransientError, tool
from durable_agent.engine.runtime.session import Session
from durable_agent.journal.transitions import attempts, pauses
from durable_agent.testing import call


def test_attempts_that_end_just_after_their_deadline_use_up_the_budget(journal, monkeypatch):
    gateway, endings = Gateway(honours_keys=True), threading.Semaphore(0)
    add_done_callback = Future.add_done_callback

    def end_at_the_deadline(thread, callback):
        # The second callback is added when the deadline has passed. A client with the same timeout ends just then.
        if vars(thread).setdefault("first", callback) is not callback:
            endings.release()
            thread.exception()
        add_done_callback(thread, callback)

    def time_out():
        endings.acquire()
        raise TimeoutError

    monkeypatch.setattr(Future, "add_done_callback", end_at_the_deadline)
    retry = Retry(attempts=2, initial=0)
    blocked(journal, [gateway.refund_tool(after=[time_out] * 5, retry_safe=True, timeout=0.1, retry=retry)], REFUND)
    assert (len(gateway.keys), gateway.total) == (2, 80)


def test_overdue_attempt_that_fails_just_before_the_pause_leaves_its_run_due(journal, monkeypatch):
    gateway, gate, write = Gateway(honours_keys=True), Gate(), Session.write

    def time_out():
        gate()
        raise TimeoutError

    async def fail_before_the_pause(session, transition, *args, **keywords):
        if transition is pauses.pause:
            gate.open()
            eventually(lambda: journal.notes("run"))
        return await write(session, transition, *args, **keywords)

    monkeypatch.setattr(Session, "write", fail_before_the_pause)
    tools = [gateway.refund_tool(after=[time_out], retry_safe=True, timeout=0.1)]
    blocked(journal, tools, REFUND)
    assert journal.run("run").due_at
    assert (run(journal, tools, REFUND).calls[0].result, journal.pending(), gateway.total) == ("RF-1", [], 80)


def test_valid_call_is_not_called_malformed_because_its_duplicate_no_longer_validates(journal):
    gateway = Gateway()
    old = gateway.refund_tool(before=[TransientError("lost")], **BY_ORDER)
    question = blocked(journal, [old], call("refund", order_id="A", amount=80, note="late"), run_id="first")
    journal.resolve(question.id, "retry")

    @tool(**BY_ORDER)
    @new_version_of(old)
    def refund(order_id: str, amount: Decimal) -> str:
        return gateway.post(order_id, amount, "")

    [outcome] = run(journal, [refund], REFUND, run_id="second").calls
    assert (outcome.category, gateway.total) == ("ok", 80)


def test_call_that_settles_its_duplicates_doubt_leaves_no_approval_to_give(journal):
    gateway = Gateway(honours_keys=True)
    options = {"retry_safe": True, "needs_approval": True, "retry": Retry(attempts=1), **BY_ORDER}
    tools = [gateway.refund_tool(after=[TransientError("lost")], **options)]
    asked(journal, tools, REFUND, run_id="waiting")
    journal.resolve(asked(journal, tools, REFUND, run_id="doubted").id, "approve")
    blocked(journal, tools, REFUND, run_id="doubted")

    run(journal, tools, REFUND, run_id="waiting")
    assert (journal.pending(), gateway.total) == ([], 80)


def be_cancelled_and_die(url):
    with Journal(url) as journal:
        run(journal, [Gateway().refund_tool(before=[lambda: journal.cancel("run")], after=[die])], REFUND)


def test_effect_whose_process_dies_after_a_cancel_reaches_a_person(journal, journal_url):
    crash(be_cancelled_and_die, journal_url)
    [question] = journal.pending()
    journal.resolve(question.id, "done", result="RF-1")
    assert journal.timeline("run")[-1].content == "RF-1"


def refund_of(amount):
    return ToolCall("refund", f'{{"order_id": "A", "amount": {amount}}}')


@pytest.mark.parametrize(("sent", "shown"), [("1.000000000000000001", "1.000000000000000001"), ("49.90", 49.9)])
def test_amount_is_shown_with_every_digit(journal, sent, shown):
    tools = [Gateway().refund_tool(needs_approval=True)]
    question = asked(journal, tools, refund_of(sent))
    journal.resolve(question.id, "approve")
    [outcome] = run(journal, tools, refund_of(sent)).calls
    assert question.args == outcome.args == journal.timeline("run")[2].args == {"order_id": "A", "amount": shown}


def test_duplicate_is_told_of_an_amount_that_differs_in_its_last_digit(journal):
    calls = [refund_of("1.000000000000000001"), refund_of("1.000000000000000002")]
    result = run(journal, [Gateway().refund_tool(**BY_ORDER)], calls)
    assert "1.000000000000000001" in result.calls[1].observation


def test_owner_that_was_wrongly_taken_for_dead_starts_no_effect(journal):
    gateway, gate = Gateway(), Gate()
    tools = [gateway.refund_tool()]

    def reply_late(request):
        gate()
        return "done" if request.step else call("refund", order_id="A", amount=79)

    with held_at(gate, journal, tools, model=Listener(reply_late)) as first:
        # As when a database drops the session of a process that lives on.
        journal._store.maintain(lambda db: db.run("UPDATE runs SET owner = NULL, version = version + 1"))
        result = run(journal, tools, REFUND)
    with pytest.raises(JournalError, match="taken over"):
        first.result()
    assert (gateway.total, run(journal, tools)) == (80, result)


def test_retry_that_is_answered_while_a_new_default_stops_a_resend_asks_about_that_default(journal, monkeypatch):
    write = Session.write

    def paying(default):
        @tool(retry_safe=True, retry=Retry(attempts=1))
        def pay(amount: int, currency: str = default):
            raise TimeoutError

        return [pay]

    async def answer_after_the_withdrawal(session, transition, *args, **keywords):
        result = await write(session, transition, *args, **keywords)
        if transition is attempts.withdraw:
            await asyncio.to_thread(journal.resolve, doubt.id, "retry")
        return result

    doubt = blocked(journal, paying("USD"), call("pay", amount=80))
    monkeypatch.setattr(Session, "write", answer_after_the_withdrawal)
    assert 'currency was "USD" and is "EUR"' in asked(journal, paying("EUR")).detail
