from datetime import date
from decimal import Decimal
from types import MappingProxyType

import pytest
from pydantic import BaseModel, Field, SecretStr
from world import BY_ORDER, REFUND, Gateway, crash, die, run

from durable_agent import (
    ApprovalRequiredError,
    InvalidInputError,
    NotAppliedError,
    Retry,
    RunConflictError,
    SideEffectRetryBlockedError,
    run_tool_sync,
    tool,
)

ARGS = {"order_id": "A", "amount": Decimal(80)}
sqlite = pytest.mark.only_on("sqlite")


class Line(BaseModel):
    unit_price: Decimal = Field(alias="unitPrice")
    discount: int = Field(0, exclude=True)


class Login(BaseModel):
    password: SecretStr = Field(repr=False)


def refund_and_die(url, ledger):
    run_tool_sync(Gateway(ledger).refund_tool(after=[die]), ARGS, run_id="r", journal=url)


@sqlite
def test_a_call_killed_after_its_effect_is_not_repeated(journal, journal_url, tmp_path):
    crash(refund_and_die, journal_url, tmp_path / "ledger")
    gateway = Gateway(tmp_path / "ledger")
    for _ in range(2):
        with pytest.raises(SideEffectRetryBlockedError):
            run_tool_sync(gateway.refund_tool(), ARGS, run_id="r", journal=journal)
    [question] = journal.pending()
    journal.resolve(question.id, "done", result="RF-1")
    assert run_tool_sync(gateway.refund_tool(), ARGS, run_id="r", journal=journal).result == "RF-1"
    assert gateway.total == 80


@sqlite
def test_arguments_arrive_as_passed_and_replay_however_they_are_spelt(journal):
    got = []

    def bill(total: Decimal, due: date, lines: list[Line], tags: set[str], card: str, note: str = ""):
        got.append((total, due, lines, tags, card))
        return {"total": total}

    total, lines = Decimal("12345678901234567890.10"), [Line(unitPrice="0.10")]
    args = {"total": total, "due": date(2030, 1, 2), "lines": lines, "tags": {"a", "b"}, "card": "*" * 10}
    respelt = {"note": "", "tags": ["b", "a"], "lines": [{"unitPrice": 0.1}], "due": "2030-01-02"}
    first = run_tool_sync(bill, args, run_id="r", journal=journal)
    for again in (
        MappingProxyType(dict(reversed(args.items()))),
        args | respelt | {"total": "12345678901234567890.1"},
    ):
        assert run_tool_sync(bill, again, run_id="r", journal=journal) == first
    with pytest.raises(RunConflictError):
        run_tool_sync(bill, args | {"total": "12345678901234567890.11"}, run_id="r", journal=journal)
    assert got == [tuple(args.values())]
    assert first.result == {"total": str(total)}


@sqlite
def test_arguments_that_would_not_arrive_whole_are_refused_before_anything_is_written(journal):
    def bill(line: Line | None = None, login: Login | None = None, total: float = 0):
        raise AssertionError

    for args, why in [
        ({"line": Line(unitPrice=5, discount=2)}, "args.line.discount would reach the tool with another value"),
        ({"login": Login(password="hunter2")}, "args.login.password is a secret"),
        ({"total": object()}, "JSON form"),
        ({"total": float("nan")}, "do not fit"),
        ({"totl": 1}, "totl"),
        ([1], "a dict"),
    ]:
        with pytest.raises(InvalidInputError, match=why):
            run_tool_sync(bill, args, run_id="r", journal=journal)
    assert journal.runs() == []


@sqlite
def test_keys_and_doubts_are_shared_with_agents(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(after=[None, TimeoutError()], **BY_ORDER)
    run(journal, [refund], REFUND)
    duplicate = run_tool_sync(refund, ARGS, run_id="second", journal=journal)
    assert (duplicate.result, duplicate.duplicate_of.run_id) == ("RF-1", "run")
    with pytest.raises(RunConflictError):
        run_tool_sync(refund, ARGS, run_id="run", journal=journal)
    with pytest.raises(SideEffectRetryBlockedError):
        run_tool_sync(refund, ARGS, run_id="theirs", journal=journal, tenant="other")
    with pytest.raises(SideEffectRetryBlockedError):
        run(journal, [refund], REFUND, run_id="agent", tenant="other")
    assert (len(journal.pending()), gateway.total) == (1, 160)


@sqlite
def test_a_transient_failure_is_tried_again_under_the_same_id_and_its_events_tell_both(journal):
    gateway, events = Gateway(), []
    refund = gateway.refund_tool(before=[NotAppliedError()], retry=Retry(attempts=1))
    outcomes = [run_tool_sync(refund, ARGS, run_id="r", journal=journal) for _ in range(2)]
    assert run_tool_sync(refund, ARGS, run_id="r", journal=journal, on_event=events.append) == outcomes[1]
    assert ([outcome.category for outcome in outcomes], gateway.total) == (["transient", "ok"], 80)
    first_try = ["call-started", "attempt-failed", "call-finished", "failed"]
    assert [event.type for event in events] == [*first_try, "call-started", "call-finished", "completed"]
    assert events[-1].output == "RF-1"


@sqlite
@pytest.mark.parametrize(("decision", "category", "total"), [("approve", "ok", 80), ("deny", "not-run", 0)])
def test_a_call_waits_for_its_approval(journal, decision, category, total):
    gateway = Gateway()
    refund = gateway.refund_tool(needs_approval=True)
    with pytest.raises(ApprovalRequiredError) as raised:
        run_tool_sync(refund, ARGS, run_id="r", journal=journal)
    assert gateway.total == 0
    journal.resolve(raised.value.pending[0].id, decision)
    assert (run_tool_sync(refund, ARGS, run_id="r", journal=journal).category, gateway.total) == (category, total)


@sqlite
def test_a_thread_shares_its_window_with_direct_calls_but_not_its_history(journal):
    gateway = Gateway()
    refund = tool(gateway.refund_tool().function, idempotency_key="order_id", idempotency_window="thread")
    with pytest.raises(InvalidInputError, match="thread_id"):
        run_tool_sync(refund, ARGS, run_id="r", journal=journal)
    for thread_id in ("chat", "other"):
        run_tool_sync(refund, ARGS, run_id=thread_id, thread_id=thread_id, journal=journal)
    assert journal.messages("chat") == []
    assert run(journal, [refund], REFUND, thread_id="chat").calls[0].duplicate_of.run_id == "chat"
    assert gateway.total == 160
