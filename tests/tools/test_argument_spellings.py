"""Arguments as models really send them, for functions and JSON schemas alike."""

from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, BeforeValidator, StrictInt
from world import asked, categories, run

from durable_agent import Tool, ToolContext, run_tool_sync, tool
from durable_agent.testing import call

pytestmark = pytest.mark.only_on("sqlite")  # The database has no bearing on how arguments are read.


class Line(BaseModel):
    sku: str
    count: int = 1


LINE = {
    "type": "object",
    "properties": {"sku": {"type": "string"}, "count": {"type": "integer", "default": 1}},
    "required": ["sku"],
}
SCHEMA = {
    "properties": {
        "lines": {"type": "array", "items": {"$ref": "#/$defs/Line"}},
        "speed": {"enum": [1, 2], "default": 1},
        "fee": {"type": "integer", "default": 500},
        "note": {"type": "string", "default": None},
        "to": {"type": ["string", "array"], "default": ""},
        "stock": {"type": "object", "additionalProperties": {"type": "integer"}},
    },
    "required": ["lines"],
    "$defs": {"Line": LINE},
}
PLAIN = {"lines": [{"sku": "a"}]}


@pytest.fixture(params=["function", "schema"])
def shipping(request):
    """Makes a tool that notes the provider's key of each effect."""

    def make(keys, **options):
        def ship(
            ctx: ToolContext,
            lines: list[Line],
            speed: Literal[1, 2] = 1,
            fee: int = 500,
            note: str = None,  # noqa: RUF013
            to: str | list[str] = "",
            stock: dict[str, int] = {},  # noqa: B006
        ):
            keys.append(ctx.idempotency_key)

        if request.param == "function":
            return tool(ship, **options)
        return Tool.from_schema(lambda args, ctx: keys.append(ctx.idempotency_key), SCHEMA, name="ship", **options)

    return make


@pytest.mark.parametrize(
    ("sent", "plain"),
    [
        ({"lines": ' [{"sku": "a"}]'}, PLAIN),
        ({"lines": ['{"sku": "a"}']}, PLAIN),
        ({"lines": '["{\\"sku\\": \\"a\\", \\"count\\": null}"]'}, PLAIN),
        (PLAIN | {"fee": None, "note": None, "speed": None, "stock": None}, PLAIN),
        (PLAIN | {"speed": "2", "stock": '{"a": 1}'}, PLAIN | {"speed": 2, "stock": {"a": 1}}),
        (PLAIN | {"to": '["ann"]', "fee": None}, PLAIN | {"to": '["ann"]'}),
    ],
)
def test_other_spelling_is_the_same_effect_with_the_same_key(journal, tmp_path, shipping, sent, plain):
    keys = []
    ship = shipping(keys, idempotency="args")
    first, second = run(journal, [ship], call("ship", **sent), call("ship", **plain)).calls
    assert (first.category, first.args, second.duplicate_of) == ("ok", plain, ("run", first.seq))
    run(tmp_path / "other.db", [ship], call("ship", **plain))
    assert keys == [keys[0]] * 2


@pytest.mark.parametrize(
    "sent",
    [
        {"lines": None},
        {"lines": '{"sku": "a"}'},
        {"lines": "[{'sku': 'a'}]"},
        {"lines": '[{"sku": "a"}'},
        {"lines": '[{"sku": "a", "sku": "b"}]'},
        {"lines": '[{"sku": "a", "count": NaN}]'},
        {"lines": "[" * 5000 + "]" * 5000},
        PLAIN | {"stock": {"a": None}},
        PLAIN | {"dry_run": None},
    ],
    ids=lambda sent: str(sent)[-40:],
)
def test_unclear_arguments_are_not_guessed_at(journal, shipping, sent):
    keys = []
    assert (categories(run(journal, [shipping(keys)], call("ship", **sent))), keys) == (["malformed"], [])


def test_approval_shows_the_default_that_a_null_gets(journal, shipping):
    ship = shipping([], needs_approval=lambda args, ctx: args["fee"] == 500)
    question = asked(journal, [ship], call("ship", lines='[{"sku": "a"}]', fee=None))
    assert question.args == PLAIN
    assert "fee=500" in question.detail


def test_run_tool_takes_both_spellings_as_one_call(journal, shipping):
    keys = []
    for args in ({"lines": '[{"sku": "a"}]', "fee": None}, PLAIN):
        assert run_tool_sync(shipping(keys), args, run_id="job", journal=journal).usable
    assert len(keys) == 1


def test_amounts_keep_every_digit_inside_json_text(journal):
    def pay(amounts: list[Decimal]):
        return amounts

    [outcome] = run(journal, [pay], call("pay", amounts="[12345678901234567.89]")).calls
    assert outcome.result == ["12345678901234567.89"]


def test_null_that_a_type_or_a_validator_takes_keeps_its_meaning(journal):
    class Change(BaseModel):
        limit: int | None = 10
        nickname: Annotated[str, BeforeValidator(lambda value: value or "cleared")] = "kept"
        tags: list[str]

    def update(change: Change):
        return change

    [outcome] = run(journal, [update], call("update", change={"limit": None, "nickname": None, "tags": "[]"})).calls
    assert outcome.result == {"limit": None, "nickname": "cleared", "tags": []}


def test_number_as_text_is_taken_unless_the_type_is_strict(journal):
    def strict(count: StrictInt):
        pass

    schema = {"properties": {"count": {"type": "integer"}, "all": {"type": "boolean"}}}
    loose = Tool.from_schema(lambda args, ctx: args, schema, name="loose")
    calls = call("strict", count="5"), call("loose", count="5.5"), call("loose", count="5", all="false")
    result = run(journal, [strict, loose], *calls)
    assert categories(result) == ["malformed", "malformed", "ok"]
    assert result.calls[2].result == {"count": 5, "all": False}
