"""What a model is told about a tool's parameters."""

import functools
import json
from dataclasses import dataclass
from typing import Annotated

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field
from typing_extensions import Doc
from world import Listener, categories, run

from durable_agent import InvalidInputError, Tool, run_tool_sync, tool
from durable_agent.testing import call

pytestmark = pytest.mark.only_on("sqlite")  # The database has no bearing on the definition of tools.

Cents = Annotated[int, "In cents"]


def offered(journal, made):
    """The schema that reaches the model, checked against the rules by which OpenAI refuses a request."""
    model = Listener(["done"])
    run(journal, [made], model=model, run_id="offer")
    schema = model.requests[0].tools[0]["parameters"]
    Draft202012Validator.check_schema(schema)
    assert schema["type"] == "object" and not schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not", "$ref"}

    def check(part):
        assert part.get("type") != "array" or isinstance(part["items"], dict)
        return part

    return json.loads(json.dumps(schema), object_hook=check)


def from_schema(schema, **options):
    return Tool.from_schema(lambda args, ctx: args, schema, name="pay", **options)


def test_text_in_an_annotation_is_a_description(journal):
    class Line(BaseModel):
        price: Cents = Field(alias="unitPrice")

    @dataclass
    class Tax:
        due: Cents

    def pay(a: Cents, b: list[Cents] | None, c: Annotated[int, Doc("In cents")], d: Cents, line: Line, tax: Tax):
        """Pay.

        Args:
            d: The tip.
        """

    schema = offered(journal, pay)
    assert [schema["properties"][name]["description"] for name in "abcd"] == [*["In cents"] * 3, "The tip.\nIn cents"]
    assert schema["$defs"]["Line"]["properties"]["unitPrice"]["description"] == "In cents"
    assert schema["$defs"]["Tax"]["properties"]["due"]["description"] == "In cents"


def refund(shop: str, order_id: Annotated[str, "As printed"], region: str = "us"):
    return [shop, order_id, region]


def named(partial):
    return functools.update_wrapper(partial, refund)


def logged(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.mark.parametrize(
    "bound",
    [
        named(functools.partial(refund, "shop", region="eu")),
        functools.partial(named(functools.partial(refund, region="eu")), "shop"),
        logged(named(functools.partial(refund, "shop", region="eu"))),
        functools.wraps(refund)(lambda order_id: refund("shop", order_id, "eu")),
    ],
    ids=["partial", "nested partials", "decorated partial", "wrapper"],
)
def test_parameter_that_a_wrapper_fills_in_is_not_offered(journal, bound):
    assert offered(journal, bound)["properties"] == {"order_id": {"type": "string", "description": "As printed"}}
    assert run(journal, [bound], call("refund", order_id="A")).calls[0].result == ["shop", "A", "eu"]


def test_tuples_have_items_and_are_still_checked_by_position(journal):
    class Stop(BaseModel):
        at: tuple[str, int]

    def go(to: tuple[float, float] | None, stops: list[Stop], nothing: tuple[()] = ()):
        pass

    good = {"to": [1.5, 2], "stops": [{"at": ["a", 1]}]}
    Draft202012Validator(offered(journal, go)).validate(good)
    calls = call("go", **good), call("go", to=None, stops=[{"at": [1, "a"]}])
    assert categories(run(journal, [go], *calls)) == ["ok", "malformed"]


@pytest.mark.parametrize("more", [{}, {"items": True}, {"items": [{"type": "number"}] * 2, "additionalItems": False}])
def test_array_of_a_json_schema_has_items(journal, more):
    made = from_schema({"properties": {"to": {"type": "array", **more}}})
    Draft202012Validator(offered(journal, made)).validate({"to": [1, 2]})


@pytest.mark.parametrize("union", ["anyOf", "oneOf"])
def test_choice_at_the_top_is_offered_as_one_object_and_still_enforced(journal, union):
    card = {"properties": {"by": {"const": "card"}, "number": {"type": "string"}}, "required": ["by", "number"]}
    bank = {
        "properties": {"by": {"const": "bank"}, "iban": {"$ref": f"#/{union}/0/properties/number"}},
        "required": ["by", "iban"],
    }
    amount = {"properties": {"amount": {"type": "integer"}}, "required": ["amount"]}
    made = from_schema({union: [card, {"$ref": "#/$defs/Bank"}], "allOf": [amount], "$defs": {"Bank": bank}})
    schema, good = offered(journal, made), {"by": "bank", "iban": "NO93", "amount": 5}
    assert (set(schema["properties"]), schema["required"]) == ({"by", "number", "iban", "amount"}, ["amount", "by"])
    assert '(by="card", number) or (by="bank", iban)' in schema["description"]
    Draft202012Validator(schema).validate(good)
    calls = call("pay", **good, number=None), call("pay", **good | {"by": "card"})
    assert categories(run(journal, [made], *calls)) == ["ok", "malformed"]


@pytest.mark.parametrize("name", ["https://shop.example/line", "parts/line.json"])
def test_reference_under_a_nested_id_is_followed_from_there(journal, name):
    box = {"type": "object", "properties": {"count": {"type": "integer", "default": 1}}}
    line = {"$id": name, "properties": {"box": {"anyOf": [{"$ref": "#/$defs/Box"}]}}, "$defs": {"Box": box}}
    made = from_schema({"properties": {"line": line, "again": {"$ref": name}}}, idempotency="args")
    assert not Draft202012Validator(offered(journal, made)).is_valid({"again": {"box": 3}})
    first, second = run(journal, [made], *(call("pay", line={"box": box}) for box in ({}, {"count": 1}))).calls
    assert (first.category, second.duplicate_of) == ("ok", ("run", first.seq))


def test_unusable_type_gets_the_same_advice_everywhere(journal, caplog):
    class Connection:
        pass

    def save(to: Connection):
        pass

    def connect(to=None):
        return Connection()

    advice = "Use JSON types, dataclasses or pydantic models"
    for use in (
        lambda: tool(save),
        lambda: run(journal, output_type=Connection),
        lambda: run_tool_sync(connect, {"to": Connection()}, run_id="job", journal=journal),
    ):
        with pytest.raises(InvalidInputError, match=f"Connection.*{advice}"):
            use()
    run(journal, [connect], call("connect"))
    assert f"type Connection. {advice}" in caplog.text
