"""The `effects` view lists what really happened, and the runbook's SQL tells whether an order was refunded."""

import json
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from freezegun import freeze_time
from plain_sql import select
from world import BY_ORDER, Gateway, asked, blocked, run

from durable_agent import Done, PermanentError, RunCancelledError, RunWaitingError, WaitFor, tool
from durable_agent.testing import call

ON_SQLITE, ON_POSTGRES = re.findall(
    r"```sql\n(.*?)```", (Path(__file__).parents[2] / "docs/how-to/on-call.md").read_text(), re.DOTALL
)
REFUND = call("refund", order_id="ORD-7788", amount=80)


def effects(url, columns):
    return select(url, f"SELECT {columns} FROM effects ORDER BY finished_at, run_id, seq")


def refunds(url):
    return [row[1:5] for row in select(url, ON_POSTGRES if "://" in url else ON_SQLITE)]


def take_back(order_id: str) -> str:
    return "taken back"


@pytest.mark.plain_journal
def test_runbook_lists_each_refund_and_its_approver_before_and_after_prune(journal, journal_url):
    gateway = Gateway()
    tools = [gateway.refund_tool(needs_approval=True, undo=take_back, **BY_ORDER)]

    def refund(run_id, decision, by, order=REFUND):
        journal.resolve(asked(journal, tools, order, run_id=run_id).id, decision, by=by)
        run(journal, tools, order, run_id=run_id)

    refund("denied", "deny", "audit")
    refund("undone", "approve", "finance")
    journal.cancel("undone", undo=True)
    with pytest.raises(RunCancelledError):
        run(journal, tools, REFUND, run_id="undone")
    refund("released", "approve", "support")
    assert run(journal, tools, REFUND, run_id="duplicate").calls[0].duplicate_of
    journal.release("released", 3)
    refund("standing", "approve", "night-shift")
    refund("other", "approve", "finance", call("refund", order_id="ORD-77889", amount=80))

    expected = [
        ("undone", "RF-1", "finance", True),
        ("released", "RF-2", "support", False),
        ("standing", "RF-3", "night-shift", False),
    ]
    assert refunds(journal_url) == expected
    assert select(journal_url, "SELECT result FROM effects WHERE tool = 'take_back' AND NOT undone") == [
        ("taken back",)
    ]
    of_refunds = "SELECT * FROM effects WHERE tool = 'refund' ORDER BY finished_at"
    before = select(journal_url, of_refunds)
    assert [row[6] for row in before] == [entry["key"] for entry in gateway.ledger]

    assert journal.prune(timedelta(0)).runs == 6
    assert (refunds(journal_url), select(journal_url, of_refunds)) == (expected, before)
    assert run(journal, tools, REFUND, run_id="later").calls[0].duplicate_of == ("standing", 3)

    journal.erase("undone")
    assert effects(journal_url, "run_id, args, result, approved_by, undone")[0] == ("undone", None, None, None, True)


@pytest.mark.plain_journal
def test_approved_repeat_is_a_second_row_with_the_arguments_that_ran(journal, journal_url):
    tools = [Gateway().refund_tool(idempotency="args")]
    settings = {"tenant": "acme", "thread_id": "chat"}
    run(journal, tools, REFUND, run_id="first", **settings)
    question = asked(journal, tools, REFUND, run_id="second", **settings)
    journal.resolve(question.id, "approve", by="finance", message="Half.", args={"order_id": "ORD-7788", "amount": 40})
    run(journal, tools, REFUND, run_id="second", **settings)
    assert refunds(journal_url) == [("first", "RF-1", None, False), ("second", "RF-2", "finance", False)]
    listed = effects(journal_url, "tenant, args")
    assert [(tenant, json.loads(args)["amount"]) for tenant, args in listed] == [("acme", 80), ("acme", 40)]


@pytest.mark.parametrize(
    ("decision", "results"), [("done", ["RF-9"]), ("retry", ["RF-1"]), ("skip", []), ("abandon", [])]
)
@pytest.mark.plain_journal
def test_doubt_is_listed_from_when_it_is_known_to_have_happened(journal, journal_url, decision, results):
    tools = [Gateway().refund_tool(before=[TimeoutError()])]
    with freeze_time(datetime(2027, 1, 2, 3, 4, 5, 999000, tzinfo=UTC), real_asyncio=True):
        question = blocked(journal, tools, REFUND)
    assert refunds(journal_url) == []
    with freeze_time(datetime(2027, 3, 4, 17, 6, 7, 8000, tzinfo=UTC), real_asyncio=True):
        journal.resolve(question.id, decision, by="finance", result="RF-9" if decision == "done" else None)
        run(journal, tools, REFUND)
    listed = effects(journal_url, "result, finished_at, approved_by")
    assert listed == [(result, "2027-03-04T17:06:07.008Z", None) for result in results]


@pytest.mark.plain_journal
def test_effect_that_recover_finds_is_listed_and_reads_and_refusals_are_not(journal, journal_url):
    @tool(side_effect=False)
    def look() -> str:
        return "seen"

    def recover(args, ctx) -> Done:
        return Done("RF-1")

    tools = [look, Gateway().refund_tool(before=[PermanentError("no")], after=[TimeoutError()], recover=recover)]
    run(journal, tools, call("look"), call("refund", order_id="B", amount=1), REFUND, call("refund"))
    assert effects(journal_url, "tool, result") == [("refund", "RF-1")]
    journal.prune(timedelta(0))
    assert effects(journal_url, "tool") == []


@pytest.mark.plain_journal
def test_effect_is_listed_while_its_call_waits_and_if_no_result_ever_comes(journal, journal_url):
    def refund(order_id: str, amount: int) -> WaitFor:
        return WaitFor("settled", deadline=timedelta(days=1))

    for run_id in ("settled", "unheard"):
        with pytest.raises(RunWaitingError):
            run(journal, [refund], REFUND, run_id=run_id)
    assert effects(journal_url, "result") == [(None,), (None,)]
    journal.deliver("settled", "settled", {"état": "payé"})
    run(journal, [refund], REFUND, run_id="settled")
    with freeze_time(datetime.now(UTC) + timedelta(days=2), real_asyncio=True):
        assert run(journal, [refund], REFUND, run_id="unheard").calls[0].category == "unknown"
    assert effects(journal_url, "run_id, result") == [("settled", '{"état":"payé"}'), ("unheard", None)]
