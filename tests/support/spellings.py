"""Types, with spellings of their values that are certainly the same, certainly different, or neither."""

import dataclasses
import json
from collections.abc import Iterable
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID, uuid4

import pydantic
from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, Field, RootModel, model_validator
from pydantic.alias_generators import to_camel
from typing_extensions import TypeAliasType, TypedDict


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


class Patch(BaseModel):
    phone: str | None = None
    email: str | None = None
    muted: bool = False
    archived: bool = False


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
    "last moment": (datetime, values(*['"9999-12-31T23:59:59-05:00"'] * 2)),
    "custom type": (Annotated[str, AfterValidator(ObjectId)], values('"x"', '"x"')),
    "parsed by a validator": (Price, values('{"amount":"80 EUR"}', '{"amount":"80.00 EUR"}')),
    "unicode": (str, values('"caf\\u00e9"', '"cafe\\u0301"')),
    "set": (set[int], values("[0,8,16]", "[16,8,0]")),
}
DIFFERENT = {
    "dates": (date, values('"2026-01-02"', '"2026-02-01"')),
    "types": (Any, values("1", "true", "[1]", "null", '"null"')),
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
}
UNSURE = {
    "filled by a model": (Signed, values('{"amount":80}', '{"amount":80}', '{"amount":80.00}')),
    "generated in a TypedDict": (list[Stamped], values(*['[{"n":1}]'] * 2)),
    "generated under a converted key": (dict[int, Cart], values(*['{"1":{"lineItems":["tv"]}}'] * 2)),
    "generated default": (Cart, values("{}", "{}", '{"lineItems":[]}')),
    "list order": (list[int], values("[1,2]", "[2,1]")),
    "case": (str, values('"a"', '"A"')),
    "outer white space": (str, values('"ORD-7788"', '"ord-7788 "')),
    "dash": (str, values('"ORD-7788"', '"ORD\\u20137788"')),
    "number as text": (Any, values("1200.5", '"1,200.50"')),
    "blank for nothing": (Annotated[str | None, Field(default=None)], ["{}", '{"a":""}']),
    "blank for a default": (Annotated[str, Field(default="gift")], ["{}", '{"a":" "}']),
    "nulls of a patch": (Patch, values('{"phone":null}', '{"email":null}')),
    "null added to a patch": (Patch, values('{"phone":"1"}', '{"phone":"1","email":null}')),
    "defaults of a patch": (Patch, values('{"muted":false}', '{"archived":false}')),
    "object that a validator makes": (Annotated[str, AfterValidator(ObjectId)], values('"x"', '"X"')),
}
