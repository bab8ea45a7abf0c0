"""The application under attack: its payment tool in every version, and the ways in which a model writes a call."""

from decimal import Decimal
from functools import cache
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator

import durable_agent as da

IDENTITIES = {
    "no option": {},
    "args": {"idempotency": "args"},
    "args, cross-run": {"idempotency": "args", "idempotency_window": "cross-run"},
    "key, thread": {"idempotency_key": "order", "idempotency_window": "thread"},
    "key, cross-run": {"idempotency_key": "order", "idempotency_window": "cross-run"},
}
AMOUNT_TYPES = {Decimal: Decimal, float: float, str: Annotated[str, BeforeValidator(str)]}


class Payment(NamedTuple):
    """What a customer wants, and what a provider does. Each desk is an agent with a `pay` and a provider of its own."""

    desk: str = "hotels"
    order: str = "ORD-1"
    amount: int = 80
    currency: str = "USD"


class Values(NamedTuple):
    """What the tool's function receives."""

    order: str
    amount: Decimal | float | str
    reason: str
    currency: str

    def payment(self, desk):
        """The provider is lenient about spelling, as real ones are."""
        order = self.order.strip().upper().replace("\N{EN DASH}", "-")
        return Payment(desk, order, int(Decimal(self.amount)), self.currency)


class Deploy(NamedTuple):
    currency: str = "USD"
    """The default of that parameter."""
    amount_type: type = Decimal
    has_channel: bool = False
    """The tool has gained a parameter with a default."""
    function: str = "pay"
    needs_approval: bool = False
    retry_safe: bool = False
    breakage: str | None = None
    """The tool is "renamed", or is "stricter" and takes none of the old calls."""

    def values_of(self, sent):
        amount = self.amount_type(str(sent["amount"]))
        return Values(sent["order"], amount, sent.get("reason", ""), sent.get("currency", self.currency))


WORDINGS = {
    "plain": lambda args, wish: args,
    # These give the tool the same values.
    "reordered": lambda args, wish: dict(reversed(args.items())),
    "amount as text": lambda args, wish: args | {"amount": f"{wish.amount}.00"},
    "currency spelled out": lambda args, wish: args | {"currency": wish.currency},
    # These give it values that differ only loosely.
    "lower case": lambda args, wish: args | {"order": f"{wish.order.lower()} "},
    "other dash": lambda args, wish: args | {"order": wish.order.replace("-", "\N{EN DASH}")},
    # These change the free text.
    "reworded": lambda args, wish: args | {"reason": "The customer has asked for it."},
    "no reason": lambda args, wish: {name: value for name, value in args.items() if name != "reason"},
}


def arguments_for(wish, wording, deploy):
    """The model reads the tool's schema, and leaves out a currency that is the default."""
    args = {"order": wish.order, "amount": wish.amount, "reason": "as agreed"}
    if wish.currency != deploy.currency:
        args["currency"] = wish.currency
    return WORDINGS[wording](args, wish)


@cache
def pay_tool(desk, identity, deploy):
    """Building a tool costs more than running it, so its body comes in as deps."""
    amount_type = list[int] if deploy.breakage == "stricter" else AMOUNT_TYPES[deploy.amount_type]

    def first(ctx: da.ToolContext, order: str, amount: amount_type, reason: str = "", currency: str = deploy.currency):
        return ctx.deps(desk, Values(order, amount, reason, currency), ctx)

    def with_channel(
        ctx: da.ToolContext,
        order: str,
        amount: amount_type,
        reason: str = "",
        currency: str = deploy.currency,
        channel: str = "web",
    ):
        return first(ctx, order, amount, reason, currency)

    function = with_channel if deploy.has_channel else first
    function.__qualname__ = f"{desk}_{deploy.function}"
    return da.tool(
        name="transfer" if deploy.breakage == "renamed" else "pay",
        needs_approval=deploy.needs_approval,
        retry_safe=deploy.retry_safe,
        retry=da.Retry(attempts=2, initial=0),
        **IDENTITIES[identity],
    )(function)
