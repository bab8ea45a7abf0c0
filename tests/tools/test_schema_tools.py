"""Tools built from a JSON schema."""

import socket

import pytest
from world import BY_ORDER, asked, categories, run

from durable_agent import InvalidInputError, Tool
from durable_agent.testing import call

pytestmark = pytest.mark.only_on("sqlite")  # The database has no bearing on the definition of tools.

LINE = {"type": "object", "properties": {"sku": {"type": "string"}, "count": {"type": "integer", "default": 1}}}
SCHEMA = {
    "type": "object",
    "properties": {
        "order_id": {"type": "string", "pattern": r"^\p{L}+$"},
        "amount": {"type": "number", "multipleOf": 0.01, "default": 500},
        "lines": {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/Line"}}, {"type": "null"}], "default": None},
    },
    "$defs": {"Line": LINE},
}


def refund_tool(ledger, schema=SCHEMA, **options):
    return Tool.from_schema(lambda args, ctx: ledger.append(args), schema, name="refund", **options)


def test_defaults_at_any_depth_make_no_new_effect(journal):
    ledger = []
    first, other = {"lines": [{"sku": "a"}]}, {"lines": [{"sku": "a", "count": 2}]}
    same = {"amount": 500.0, "lines": [{"count": 1, "sku": "a"}]}
    run(journal, [refund_tool(ledger, idempotency="args")], *(call("refund", **args) for args in (first, same, other)))
    assert ledger == [first, other]


def test_key_is_a_property_and_must_be_given(journal):
    ledger = []
    calls = call("refund", order_id="A", amount=19.99), call("refund", order_id="A", amount=5), call("refund")
    assert categories(run(journal, [refund_tool(ledger, **BY_ORDER)], *calls)) == ["ok", "not-run", "malformed"]
    assert ledger == [{"order_id": "A", "amount": 19.99}]
    with pytest.raises(InvalidInputError, match="order_id, amount, lines"):
        refund_tool([], idempotency_key="order", idempotency_window="run")


def test_hooks_see_defaults(journal):
    refund = refund_tool([], needs_approval=lambda args, ctx: args.get("amount", 0) > 100)
    asked(journal, [refund], call("refund", order_id="A"))


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ({"amount": 0.001}, "amount: 0.001 is not a multiple"),
        ({"order_id": 7}, "order_id: 7 is not of type 'string'"),
        ({"dry_run": True}, "'dry_run' was unexpected"),
    ],
)
def test_invalid_arguments_run_nothing(journal, args, complaint):
    ledger = []
    [outcome] = run(journal, [refund_tool(ledger)], call("refund", **args)).calls
    assert (outcome.category, ledger) == ("malformed", [])
    assert complaint in outcome.observation


@pytest.mark.parametrize("number", ["12345678901234567.89", "1e999"])
def test_number_that_a_float_would_change_is_refused(number):
    with pytest.raises(ValueError, match="would be rounded"):
        refund_tool([]).parameters.validate(f'{{"amount": {number}}}')


def test_remote_reference_is_refused_and_not_fetched():
    with socket.create_server(("127.0.0.1", 0)) as host:
        reference = {"$ref": f"http://127.0.0.1:{host.getsockname()[1]}/line.json"}
        with pytest.raises(InvalidInputError, match="never fetched"):
            refund_tool([], {"properties": {"line": reference}})
        host.setblocking(False)
        with pytest.raises(BlockingIOError):
            host.accept()


@pytest.mark.parametrize("schema", [{"type": "array"}, {"properties": 3}, {"default": object()}, None])
def test_unusable_schema_is_refused(schema):
    with pytest.raises(InvalidInputError, match="schema"):
        refund_tool([], schema)
