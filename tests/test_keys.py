"""What counts as the same work, and the key that the provider sees."""

import dataclasses
import json
from collections.abc import Iterable
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID, uuid4

import freezegun
import pydantic
import pytest
from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, Field, RootModel, model_validator
from pydantic.alias_generators import to_camel
from typing_extensions import TypeAliasType, TypedDict
from world import BY_ORDER, REFUND, Gateway, Listener, categories, run

from durable_agent import JournalError, PermanentError, ToolCall, ToolContext, tool
from durable_agent.testing import call


class Line(BaseModel):
    price: Decimal
    quantity: int = 1


class Batch(RootModel[list[Line]]):
    def __iter__(self):
        return iter(self.root)


class Shipping(BaseModel):
    express: bool = False


class Order(BaseModel):
    shipping: Shipping = Field(default_factory=Shipping)


@pydantic.dataclasses.dataclass(config={"alias_generator": to_camel})
class Cart:
    line_items: list[str] = dataclasses.field(default_factory=list)
    cart_id: UUID = dataclasses.field(default_factory=uuid4)


class Freeze(BaseModel):
    action: Literal["freeze", "suspend"] = "freeze"


@dataclasses.dataclass
class Close:
    action: Literal["close", "delete"] = "close"


class Versioned(BaseModel):
    version: Literal[1] = 1


class Capture(Versioned):
    final: bool = True


class Void(Versioned):
    notify: bool = True


class Buy(NamedTuple):
    buy: str


class Sell(NamedTuple):
    sell: str


@dataclasses.dataclass
class Login:
    pin: dataclasses.InitVar[str]


class Stamped(TypedDict):
    n: int
    id: Annotated[UUID, Field(default_factory=uuid4)]


class ObjectId:
    def __init__(self, text):
        self.text = text


Currency = Annotated[str, AfterValidator(str.upper)]
Reference = Annotated[str | None, AfterValidator(lambda given: given or uuid4().hex)]
Day = Annotated[date | None, AfterValidator(lambda given: given or date.today())]


class Fee(BaseModel, validate_default=True):
    amount: Decimal = "2.50"
    currency: Currency = "usd"


@dataclasses.dataclass
class Tip:
    amount: Decimal = Field("2.50", validate_default=True)  # noqa: RUF009


class Signed(BaseModel):
    amount: Decimal
    reference: str

    @model_validator(mode="before")
    @classmethod
    def sign(cls, data):
        return {"reference": uuid4().hex} | data


class Dated(BaseModel):
    amount: Decimal
    day: date | None = None

    @model_validator(mode="after")
    def stamp(self):
        self.day = self.day or date.today()
        return self


@dataclasses.dataclass
class Booked:
    amount: Decimal
    day: date | None = None

    def __post_init__(self):
        self.day = self.day or date.today()


class Entry(TypedDict):
    n: int
    day: Annotated[date, Field(default_factory=lambda: date.today())]


class Split(BaseModel):
    first: Fee = Field({"amount": "3"}, validate_default=True)
    second: Fee | None = None


def cut(data):
    amount, _, currency = str(data["amount"]).partition(" ")
    return data | {"amount": amount} | ({"currency": currency} if currency else {})


class Money(BaseModel):
    amount: Decimal
    currency: str | None = None


class Price(Money):
    _cut = model_validator(mode="before")(staticmethod(cut))


class Charge(Money):
    @model_validator(mode="after")
    def fill(self):
        self.currency = self.currency or "USD"
        return self


ByCurrency = Annotated[list[Charge], AfterValidator(lambda given: sorted(given, key=lambda each: each.currency))]
EUROS = '{"amount":8,"currency":"EUR"}'


class Parcel(BaseModel):
    value: int
    insured: bool | None = Field(None, validate_default=True)

    @pydantic.field_validator("insured")
    @classmethod
    def by_value(cls, given, info):
        return info.data.get("value", 0) > 100 if given is None else given


class Reminder(BaseModel):
    at: datetime

    @model_validator(mode="before")
    @classmethod
    def later(cls, data):
        return {"at": datetime.now() + timedelta(minutes=data["delay"])}


def action(name, tag):
    return dataclasses.make_dataclass(name, [("kind", tag(Literal[name]), dataclasses.field(default=name))])


def described(tag):
    return Annotated[tag, Field(description="What to do.")]


def aliased(tag):
    return TypeAliasType("Kind", tag)


class Action(BaseModel):
    kind: str


def pick(data):
    return pydantic.create_model(data["kind"], __base__=Action, kind=(str, data["kind"]))(**data)


@dataclasses.dataclass(frozen=True)
class Period:
    n: int = 1
    day: date = dataclasses.field(default_factory=lambda: date.today())


@dataclasses.dataclass
class Term:
    day: date | None = None

    def __post_init__(self):
        self.day = self.day or date.today()


@dataclasses.dataclass
class Invoice:
    period: Period = dataclasses.field(default_factory=Period)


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
    "annotated default": (Annotated[int, Field(default=1)], ["{}", '{"a":1}']),
    "validated default": (
        Annotated[Decimal, Field(default="2.50", validate_default=True)],
        ["{}", *values("2.5", '"2.50"')],
    ),
    "converted default": (
        Annotated[Currency, Field(default="usd", validate_default=True)],
        ["{}", *values('"usd"', '"USD"')],
    ),
    "validated defaults of a model": (Fee, values("{}", '{"amount":2.5}', '{"currency":"USD"}', '{"currency":"usd"}')),
    "validated default of a dataclass": (Tip, values("{}", '{"amount":2.5}', '{"amount":"2.50"}')),
    "validated default that is a model": (Split, values("{}", '{"first":{"amount":3.0,"currency":"USD"}}')),
    "filled by a model": (Signed, values('{"amount":80}', '{"amount":80}', '{"amount":80.00}')),
    "filled with a constant": (
        Charge,
        values('{"amount":8}', *(f'{{"amount":"8.0","currency":{each}}}' for each in ("null", '""', '"USD"'))),
    ),
    "sorted by a validator": (ByCurrency, values(f'[{{"amount":8}},{EUROS}]', f'[{EUROS},{{"amount":8}}]')),
    "JSON in a string": (
        Annotated[Line, BeforeValidator(json.loads)],
        values(r'"{\"price\":8}"', r'"{\"price\":8.0}"'),
    ),
    "model as a default": (Order, values("{}", '{"shipping":{"express":false}}')),
    "default of a union": (Annotated[Freeze | Close, Field(default=Freeze())], ["{}", '{"a":{"action":"freeze"}}']),
    "generated in a TypedDict": (list[Stamped], values(*['[{"n":1}]'] * 2)),
    "generated under a converted key": (dict[int, Cart], values(*['{"1":{"lineItems":["tv"]}}'] * 2)),
    "last moment": (datetime, values(*['"9999-12-31T23:59:59-05:00"'] * 2)),
    "generated default": (Cart, values("{}", "{}", '{"lineItems":[]}')),
    "custom type": (Annotated[str, AfterValidator(ObjectId)], values('"x"', '"x"')),
    "unicode": (str, values('"caf\\u00e9"', '"cafe\\u0301"')),
    "set": (set[int], values("[0,8,16]", "[16,8,0]")),
}
DIFFERENT = {
    "dates": (date, values('"2026-01-02"', '"2026-02-01"')),
    "types": (Any, values("1", '"1"', "true", "[1]", "null", '"null"')),
    "list order": (list[int], values("[1,2]", "[2,1]")),
    "keys that normalise alike": (dict[str, int], values(*(f'{{"\u00e9":{n},"e\u0301":0}}' for n in (1, 2)))),
    "long decimals": (Decimal, values(f'"1.{"0" * 40}1"', f'"1.{"0" * 40}2"')),
    "large integers": (int, values(2**53, 2**53 + 1)),
    "model with __iter__": (Batch, values('[{"price":1}]', '[{"price":2}]')),
    "alias": (Cart, values('{"lineItems":["book"]}', '{"lineItems":["tv"]}', "{}")),
    "alias of a generated default": (Cart, values(*(f'{{"cartId":"{UUID(int=n)}"}}' for n in (1, 2)))),
    "second alias": (Annotated[str, Field(validation_alias=AliasChoices("a", "to"))], ['{"to":"x"}', '{"to":"y"}']),
    "members with one tag": (Capture | Void, values('{"final":true}', '{"notify":true}')),
    "named tuples": (Buy | Sell, values('{"buy":"X"}', '{"sell":"X"}')),
    "value that is not kept": (Login, values('{"pin":"1"}', '{"pin":"2"}')),
    "members of a union": (Freeze | Close, values('{"action":"freeze"}', '{"action":"close"}')),
    "custom type": (Annotated[str, AfterValidator(ObjectId)], values('"x"', '"y"')),
    "iterable": (Iterable[str], values('["x"]', '["y"]')),
    "validated default": (Fee, values("{}", '{"amount":3}', '{"currency":"eur"}')),
    "cut from another field": (Price, values('{"amount":"8 EUR"}', '{"amount":"8 USD"}', '{"amount":8}')),
    "cut into a blank": (Price, values(*(f'{{"amount":"8 {each}","currency":null}}' for each in ("EUR", "USD")))),
    "cut outside the model": (
        Annotated[Money, BeforeValidator(cut)],
        values('{"amount":"8 EUR"}', '{"amount":"8 USD"}'),
    ),
    "default that depends on another field": (Parcel, values('{"value":500}', '{"value":500,"insured":false}')),
    "renamed outside the model": (
        Annotated[Charge, BeforeValidator(lambda data: {"amount": data["amount"], "currency": data["ccy"]})],
        values('{"amount":8,"ccy":"EUR"}', '{"amount":8,"ccy":"GBP"}'),
    ),
    "sorted by a validator": (
        ByCurrency,
        values(*(f'[{{"amount":8}},{each}]' for each in (EUROS, EUROS.replace("EUR", "GBP")))),
    ),
    "worked into a time": (Reminder, values('{"delay":30}', '{"delay":600}')),
    "sent instead of filled": (Signed, values(*(f'{{"amount":8,"reference":"{each}"}}' for each in "xy"))),
    **{
        f"{tag.__name__} tag": (action("stop", tag) | action("go", tag), values('{"kind":"stop"}', '{"kind":"go"}'))
        for tag in (described, aliased)
    },
    "class that a validator picks": (
        Annotated[Action, BeforeValidator(pick)],
        values('{"kind":"stop"}', '{"kind":"go"}'),
    ),
    "case": (str, values('"a"', '"A"')),
}


@pytest.mark.parametrize("options", [{}, {"idempotency_key": ("a", "b"), "idempotency_window": "run"}])
@pytest.mark.parametrize(("annotation", "spellings"), SAME.values(), ids=SAME)
def test_spellings_of_one_value_are_one_piece_of_work(journal, annotation, spellings, options):
    assert len(keys_used(journal, annotation, spellings, **options)) == 1


@pytest.mark.parametrize(("annotation", "spellings"), DIFFERENT.values(), ids=DIFFERENT)
def test_different_values_are_different_work(journal, annotation, spellings):
    assert len(set(keys_used(journal, annotation, spellings))) == len(spellings)


@pytest.mark.parametrize("case", ["model with __iter__", "alias", "members of a union", "custom type", "iterable"])
def test_different_values_of_a_key_parameter_are_different_work(journal, case):
    annotation, spellings = DIFFERENT[case]
    keys = keys_used(journal, annotation, spellings, idempotency_key="a", idempotency_window="run")
    assert len(set(keys)) == len(spellings)


@pytest.mark.parametrize(("factory", "text"), [(list, "[]"), (lambda: ["ops"], '["ops"]')])
def test_list_that_a_factory_always_makes_can_be_spelled_out(journal, factory, text):
    kind = Annotated[list[str], Field(default_factory=factory)]
    assert len(keys_used(journal, kind, ["{}", *values(text)])) == 1


@pytest.mark.parametrize(
    "factory",
    [lambda: date.today(), lambda on=date.today: on(), (lambda on: lambda: on())(date.today)],
    ids=["global", "parameter", "closure"],
)
def test_date_that_is_sent_on_the_day_when_it_is_the_default_is_the_same_work_later(journal, factory):
    done = []
    for day in ("2030-01-01", "2030-01-02"):

        @tool(idempotency="args", idempotency_window="cross-run")
        def book(a: Annotated[date, Field(default_factory=factory)]):
            done.append(a)

        with freezegun.freeze_time(day, tick=True, real_asyncio=True):
            run(journal, [book], call("book", a="2030-01-01"), run_id=day)
    assert done == [date(2030, 1, 1)]


@pytest.mark.parametrize(
    ("kind", "blanks", "chosen"),
    [
        (Annotated[Day, Field(default=None, validate_default=True)], [{}, {"a": None}], {"a": "2030-01-01"}),
        (Annotated[Reference, Field(default=None)], [{}, {"a": None}], {"a": "mine"}),
        (Entry, [{"a": {"n": 1}}], {"a": {"n": 1, "day": "2030-01-01"}}),
        (Invoice, [{"a": {}}], {"a": {"period": {"day": "2030-01-01"}}}),
        (dict[int, Period], [{"a": {"7": {}}}], {"a": {"7": {"day": "2030-01-01"}}}),
        (set[Period], [{"a": [{}]}], {"a": [{"day": "2030-01-01"}]}),
        (pydantic.Json[Period], [{"a": "{}"}], {"a": '{"day":"2030-01-01"}'}),
        *(
            (Annotated[kind, Field(default_factory=kind)], [{}], {"a": {"day": "2030-01-01"}})
            for kind in (Period, Term)
        ),
        *(
            (kind, [{"a": {"amount": 8} | blank}], {"a": {"amount": 8, "day": "2030-01-01"}})
            for kind in (Dated, Booked)
            for blank in ({}, {"day": None})
        ),
    ],
)
def test_value_that_a_validator_fills_in_makes_no_new_work_the_next_day(journal, kind, blanks, chosen):
    done = []
    for day in ("2030-01-01", "2030-01-02"):

        @tool(idempotency="args", idempotency_window="cross-run")
        def book(a: kind):
            done.append(a)

        with freezegun.freeze_time(day, tick=True, real_asyncio=True):
            run(journal, [book], *(call("book", **args) for args in [*blanks, chosen]), run_id=day)
        assert len(done) == 2


@pytest.mark.parametrize(("kind", "text"), [(Period, "{}"), (list[Period], "[{}]")])
def test_argument_that_a_key_function_returns_counts_without_what_was_generated(journal, kind, text):
    done = []

    @tool(idempotency_key=lambda args: args["a"], idempotency_window="cross-run")
    def book(a: kind):
        done.append(a)

    for day in ("2030-01-01", "2030-01-02"):
        with freezegun.freeze_time(day, tick=True, real_asyncio=True):
            run(journal, [book], ToolCall("book", *values(text)), run_id=day)
    assert len(done) == 1


def test_date_that_is_filled_in_names_each_days_work_if_it_is_the_key(journal):
    done = []

    @tool(idempotency_key="day", idempotency_window="cross-run")
    def report(day: Day):
        done.append(day.day)

    for day in ("2030-01-01", "2030-01-02"):
        with freezegun.freeze_time(day, tick=True, real_asyncio=True):
            run(journal, [report], call("report", day=None), call("report", day=day), run_id=day)
    assert done == [1, 2]


@pytest.mark.parametrize(
    "options", [{"idempotency": "args"}, {"idempotency_key": "order", "idempotency_window": "run"}]
)
def test_record_that_a_validator_looks_up_is_the_same_work_after_the_effect_has_changed_it(journal, options):
    orders = {"A": Line(price=80), "B": Line(price=80)}

    @tool(**options)
    def refund(order: Annotated[Line, BeforeValidator(orders.get)]):
        order.quantity -= 1

    run(journal, [refund], *(call("refund", order=each) for each in "ABAB"))
    assert [order.quantity for order in orders.values()] == [0, 0]


def test_naming_the_work_leaves_an_iterable_argument_whole(journal):
    sent = []

    def notify(recipients: Iterable[str]):
        sent.extend(recipients)

    run(journal, [notify], call("notify", recipients=["ann", "bob"]))
    assert sent == ["ann", "bob"]


def test_journal_failure_in_a_key_function_stops_the_run(journal):
    def key(args):
        raise JournalError("The disk is full.")

    with pytest.raises(JournalError, match="disk is full"):
        run(journal, [Gateway().refund_tool(idempotency_key=key, idempotency_window="run")], REFUND)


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
