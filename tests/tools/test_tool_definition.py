"""From a function to a tool."""

import functools
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field, create_model
from world import Listener, asked, categories, run

from durable_agent import InvalidInputError, PermanentError, Retry, ToolCall, ToolContext, tool
from durable_agent.testing import call

pytestmark = pytest.mark.only_on("sqlite")  # The database has no bearing on the definition of tools.


class Speed(Enum):
    SLOW = "slow"
    FAST = "fast"


class Address(BaseModel):
    city: str


def offered(journal, function):
    model = Listener(["done"])
    run(journal, [function], model=model)
    [spec] = model.requests[0].tools
    return spec


def google(order_id: str, ctx: ToolContext, kind: Literal["full", "part"] = "full"):
    """Refund an order.

    Args:
        order_id: The order to refund.
    """


def sphinx(order_id: "str", ctx: "ToolContext[dict]", kind: "Literal['full', 'part']" = "full"):
    """Refund an order.

    :param order_id: The order to refund.
    """


def numpy(order_id: str, *, context: ToolContext | None = None, kind: Literal["full", "part"] = "full"):
    """Refund an order.

    Parameters
    ----------
    order_id : str
        The order to refund.
    """


def annotated(
    order_id: Annotated[str, Field(description="The order to refund.")], kind: Literal["full", "part"] = "full"
):
    """Refund an order."""


@pytest.mark.parametrize("function", [google, sphinx, numpy, annotated])
def test_schema_comes_from_the_signature_and_docstring_and_hides_the_context(journal, function):
    spec = offered(journal, function)
    assert (spec["name"], spec["description"]) == (function.__name__, "Refund an order.")
    properties = spec["parameters"]["properties"]
    assert (list(properties), spec["parameters"]["required"]) == (["order_id", "kind"], ["order_id"])
    assert (properties["order_id"]["type"], properties["order_id"]["description"]) == ("string", "The order to refund.")
    assert properties["kind"]["enum"] == ["full", "part"]


def test_closures_that_differ_only_slightly_keep_their_own_schemas():
    def schema(kind, default):
        def ship(speed: kind = default):
            pass

        return repr(tool(ship).schema["parameters"]["properties"]["speed"])

    forms = [(Any, 1), (Any, True), (Any, 1.0), (Any, [1]), (int | str, 1), (str | int, 1), (Literal[1], 1)]
    schemas = [schema(*form) for form in forms]
    assert len(set(schemas)) == len(forms)
    assert [schema(*form) for form in forms] == schemas


def test_types_of_one_name_are_not_mistaken_for_each_other():
    def fields(name):
        def ship(to: create_model("Address", **{name: (str, ...)})):
            pass

        return list(tool(ship).schema["parameters"]["$defs"]["Address"]["properties"])

    assert [fields("city"), fields("street")] == [["city"], ["street"]]


def test_name_and_description_can_be_given(journal):
    spec = offered(journal, tool(name="give_back", description="Return money.")(google))
    assert (spec["name"], spec["description"]) == ("give_back", "Return money.")


def test_arguments_arrive_as_their_declared_types(journal):
    seen = []

    def ship(to: Address, /, on: date, *, speed: Speed, boxes: Annotated[int, Field(gt=0)] = 1):
        seen.append((to, on, speed, boxes))

    good = {"to": {"city": "Oslo"}, "on": "2026-01-02", "speed": "fast"}
    assert categories(run(journal, [ship], call("ship", **good, boxes=0), call("ship", **good))) == ["malformed", "ok"]
    assert seen == [(Address(city="Oslo"), date(2026, 1, 2), Speed.FAST, 1)]


@pytest.mark.parametrize(
    "number", ["1.123456789012345678", "-12345678901234567.89", "1.0000000000000000001e3", "49.99"]
)
def test_amount_sent_as_a_json_number_arrives_with_every_digit(journal, number):
    class Line(BaseModel):
        price: Decimal

    seen = []

    def pay(amount: Decimal, lines: list[Line], rate: float, memo: str, extra: Any):
        seen.extend([amount, lines[0].price, rate, memo, extra])

    sent = '{"amount":N,"lines":[{"price":N}],"rate":N,"memo":"N","extra":0.12345678901234567891}'
    run(journal, [pay], ToolCall("pay", sent.replace("N", number)))
    assert seen == [Decimal(number), Decimal(number), float(number), number, 0.12345678901234568]


def test_parameter_may_have_any_name(journal):
    @tool(idempotency_key="model_config", idempotency_window="run")
    def act(model_config: int, model_dump: int, schema: int, json: int, _hidden: int, ctx: int, cls: int, self: int):
        return [model_config, model_dump, schema, json, _hidden, ctx, cls, self]

    names = ["model_config", "model_dump", "schema", "json", "_hidden", "ctx", "cls", "self"]
    args = {name: number for number, name in enumerate(names)}
    model = Listener([call("act", **args), "done"])
    [outcome] = run(journal, [act], model=model).calls
    assert (outcome.result, outcome.args) == (list(range(8)), args)
    assert list(model.requests[0].tools[0]["parameters"]["properties"]) == names


def test_plain_function_is_taken_to_change_the_world(journal):
    sent = []

    def send():
        sent.append(1)

    assert asked(journal, [send], call("send"), call("send")).reason == "repeat"
    assert sent == [1]


@pytest.mark.anyio
async def test_tool_stays_callable():
    @tool
    def double(number: int) -> int:
        """Double it."""
        return number * 2

    @tool(side_effect=False)
    async def halve(number: int) -> int:
        return number // 2

    assert (double(2), await halve(number=8), double.__name__, double.__doc__) == (4, 4, "double", "Double it.")


class Shop:
    def __init__(self):
        self.orders = []

    @tool(idempotency="args")
    def order(self, item: str):
        self.orders.append(item)

    async def reserve(self, item: str):
        self.orders.append(item)


def test_bound_methods_act_on_their_own_instance(journal):
    ours, theirs = Shop(), Shop()
    theirs.order("direct")
    calls = [
        call("order", item="tea"),
        call("order", item="tea"),
        call("reserve", item="jam"),
        call("hold", item="pie"),
    ]
    model = Listener([calls, "done"])
    run(journal, [ours.order, ours.reserve, tool(name="hold")(theirs.reserve)], model=model)
    assert (ours.orders, theirs.orders) == (["tea", "jam"], ["direct", "pie"])
    assert [list(spec["parameters"]["properties"]) for spec in model.requests[0].tools] == [["item"]] * 3


def test_function_behind_another_decorator_keeps_its_schema_and_is_awaited(journal):
    async def greet(name: str):
        return f"Hello, {name}."

    @functools.wraps(greet)
    def traced(*args, **kwargs):
        return greet(*args, **kwargs)

    assert run(journal, [traced], call("greet", name="Ann")).calls[0].result == "Hello, Ann."


def test_generator_function_is_refused():
    def stream():
        yield

    async def stream_async():
        yield

    for function in (stream, stream_async):
        with pytest.raises(InvalidInputError, match="generator"):
            tool(function)


def test_parameter_that_json_cannot_express_is_refused_by_name():
    def save(item: str, connection: Shop):
        pass

    with pytest.raises(InvalidInputError, match="write 'connection' as JSON"):
        tool(save)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"side_effect": "no"}, "side_effect"),
        ({"idempotency": "always"}, "idempotency"),
        ({"idempotency": True}, "idempotency"),
        ({"idempotency_key": "order_id"}, "idempotency_window"),
        ({"idempotency_key": "order", "idempotency_window": "run"}, "order_id"),
        ({"idempotency_key": "ctx", "idempotency_window": "run"}, "idempotency_key"),
        ({"idempotency_key": (), "idempotency_window": "run"}, "idempotency_key"),
        ({"idempotency_key": "order_id", "idempotency_window": "forever"}, "cross-run"),
        ({"idempotency_key": "order_id", "idempotency_window": "run", "idempotency": "call"}, "idempotency"),
        ({"idempotency_window": "cross-run"}, "idempotency_window"),
        ({"side_effect": False, "idempotency": "args"}, "side_effect"),
        ({"retry_safe": "yes"}, "retry_safe"),
        ({"retry_safe": timedelta(hours=-1)}, "retry_safe"),
        ({"recover": True}, "recover"),
        ({"recover": lambda args: None}, "recover"),
        ({"settle": -1}, "settle"),
        ({"errors": {KeyError: ValueError}}, "errors"),
        ({"errors": {"KeyError": PermanentError}}, "errors"),
        ({"needs_approval": "yes"}, "needs_approval"),
        ({"needs_approval": lambda args: True}, "needs_approval"),
        ({"retry": 3}, "retry"),
        ({"timeout": 0}, "timeout"),
        ({"timeout": "60"}, "timeout"),
        ({"side_effect": False, "is_empty": []}, "is_empty"),
        ({"name": "has spaces"}, "name"),
        ({"description": 7}, "description"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else value,
)
def test_wrong_option_is_refused_at_definition(options, named):
    with pytest.raises(InvalidInputError, match=named):
        tool(**options)(google)


@pytest.mark.parametrize("wrong", [{"attempts": 0}, {"initial": -1}, {"factor": 0.5}, {"max_delay": "1"}], ids=repr)
def test_wrong_retry_is_refused(wrong):
    with pytest.raises(InvalidInputError, match=next(iter(wrong))):
        Retry(**wrong)


def test_deadline_can_be_lifted(journal):
    assert categories(run(journal, [tool(timeout=None)(google)], call("google", order_id="A"))) == ["ok"]
