"""What counts as the same work, and the key that the provider sees."""

from datetime import date
from decimal import Decimal
from typing import Any

import pytest
from pydantic import BaseModel
from world import BY_ORDER, REFUND, Gateway, Listener, categories, run

from durable_agent import PermanentError, ToolCall, ToolContext, tool
from durable_agent.testing import call


class Line(BaseModel):
    price: Decimal
    quantity: int = 1


def keys_used(journal, annotation, spellings, **options):
    """Call one tool with each spelling of its arguments, and return the provider key of each effect."""
    keys = []

    @tool(**options or {"idempotency": "args"})
    def act(a: annotation, ctx: ToolContext, b: Any = 2):
        keys.append(ctx.idempotency_key)

    result = run(journal, [act], *(ToolCall("act", spelling) for spelling in spellings))
    assert categories(result) == ["ok"] * len(spellings)
    return keys


def values(*spellings):
    return [f'{{"a":{spelling}}}' for spelling in spellings]


SAME = {
    "argument order": (int, ['{"a":1,"b":3}', '{"b":3,"a":1}']),
    "nested order": (dict[str, int], values('{"a":1,"b":2}', '{"b":2,"a":1}')),
    "decimal": (Decimal, values("80", "80.0", '"80.00"', '"8E1"')),
    "float": (float, values("80", "80.0")),
    "default": (int, ['{"a":1}', '{"a":1,"b":2}']),
    "nested default": (Line, values('{"price":80}', '{"quantity":1,"price":"80.00"}')),
    "unicode": (str, values('"caf\\u00e9"', '"cafe\\u0301"')),
    "set": (set[int], values("[0,8,16]", "[16,8,0]")),
}
DIFFERENT = {
    "dates": (date, values('"2026-01-02"', '"2026-02-01"')),
    "types": (Any, values("1", '"1"', "true", "[1]", "null", '"null"')),
    "list order": (list[int], values("[1,2]", "[2,1]")),
    "long decimals": (Decimal, values(f'"1.{"0" * 40}1"', f'"1.{"0" * 40}2"')),
    "large integers": (int, values(2**53, 2**53 + 1)),
    "case": (str, values('"a"', '"A"')),
}


@pytest.mark.parametrize("options", [{}, {"idempotency_key": ("a", "b"), "idempotency_window": "run"}])
@pytest.mark.parametrize(("annotation", "spellings"), SAME.values(), ids=SAME)
def test_spellings_of_one_value_are_one_piece_of_work(journal, annotation, spellings, options):
    assert len(keys_used(journal, annotation, spellings, **options)) == 1


@pytest.mark.parametrize(("annotation", "spellings"), DIFFERENT.values(), ids=DIFFERENT)
def test_different_values_are_different_work(journal, annotation, spellings):
    assert len(set(keys_used(journal, annotation, spellings))) == len(spellings)


async def both(args):
    return args["a"], args["b"]


@pytest.mark.parametrize("key", [("a", "b"), lambda args: (args["a"], args["b"]), both], ids=["names", "sync", "async"])
def test_parts_of_a_key_do_not_run_together(journal, key):
    spellings = ['{"a":"a:b","b":"c"}', '{"a":"a","b":"b:c"}'] * 2
    keys = keys_used(journal, str, spellings, idempotency_key=key, idempotency_window="run")
    assert len(keys) == len(set(keys)) == 2


@pytest.mark.parametrize(
    ("key", "category"),
    [(lambda args: args["nope"], "permanent"), (lambda args: None, "malformed"), (lambda args: "", "malformed")],
    ids=["raises", "None", "empty"],
)
def test_key_function_that_gives_no_key_lets_nothing_run(journal, key, category):
    gateway = Gateway()
    refund = gateway.refund_tool(idempotency_key=key, idempotency_window="cross-run")
    result = run(journal, [refund], REFUND, call("refund", order_id="B", amount=5))
    assert [(outcome.category, outcome.duplicate_of) for outcome in result.calls] == [(category, None)] * 2
    assert gateway.keys == []


def test_empty_key_parameter_lets_nothing_run(journal):
    gateway = Gateway()
    result = run(journal, [gateway.refund_tool(**BY_ORDER)], call("refund", order_id="", amount=5))
    assert (categories(result), gateway.keys) == (["malformed"], [])


def test_two_tenants_with_one_order_id_share_nothing(journal):
    gateway = Gateway(honours_keys=True)
    refund = gateway.refund_tool(**BY_ORDER)
    for number, tenant in enumerate(["acme", "globex", None, "None"], 1):
        model = Listener([REFUND, "done"])
        run(journal, [refund], model=model, run_id=f"run-{number}", prompt=f"{number}", thread_id="chat", tenant=tenant)
        assert (model.heard("user"), model.heard()) == ([f"{number}"], [f"RF-{number}"])
    assert len(gateway.ledger) == len(set(gateway.keys)) == 4


def test_another_card_after_a_decline_runs_under_a_new_provider_key(journal):
    attempts = []

    @tool(retry_safe=True, **BY_ORDER)
    def charge(order_id: str, card: str, ctx: ToolContext):
        attempts.append((card, ctx.idempotency_key))
        if card == "expired":
            raise PermanentError("declined")

    result = run(journal, [charge], *(call("charge", order_id="A", card=card) for card in ("expired", "good", "spare")))
    assert categories(result) == ["permanent", "ok", "ok"]
    assert [card for card, _ in attempts] == ["expired", "good"]
    assert attempts[0][1] != attempts[1][1]


@pytest.mark.parametrize("options", [BY_ORDER, {"idempotency": "args"}, {}], ids=["key", "args", "default"])
def test_provider_key_survives_the_loss_of_the_journal(journal, tmp_path, options):
    gateway = Gateway(honours_keys=True)
    run(journal, [gateway.refund_tool(**options)], REFUND)
    run(tmp_path / "restored.db", [gateway.refund_tool(**options)], call("shifts_the_position"), REFUND)
    assert (len(gateway.keys), gateway.total) == (2, 80)


def test_provider_key_is_short_ascii_and_shows_no_argument(journal):
    gateway = Gateway()
    run(journal, [gateway.refund_tool(**BY_ORDER)], call("refund", order_id="ORD-é" * 50, amount=1), tenant="münchen")
    [key] = gateway.keys
    assert key.isascii()
    assert 32 <= len(key) <= 64
    assert "ORD" not in key
