"""The agent in each version that is deployed. Defaults, types, names and approvals change from one to the next."""

import asyncio
from decimal import Decimal
from typing import NamedTuple

from durable_agent import Agent, Done, Limits, NotDone, Retry, ToolContext, tool
from durable_agent.testing import ScriptedModel

from . import gateway, model

SETTLE = gateway.EXPIRY + 0.02


class Version(NamedTuple):
    currency: str = "USD"
    """The default of that parameter."""
    amount_type: type = Decimal
    has_channel: bool = False
    """The tools have one more parameter, with a default."""
    module: str = "billing"
    """The start of each function's qualified name."""
    asks_approval: bool = False
    lacks: str | None = None


# Neighbours run side by side, as in a rolling deploy. No two neighbours may lack a tool, or its runs could not end.
VERSIONS = (
    Version(),
    Version(asks_approval=True),
    Version(asks_approval=True, currency="EUR"),
    Version(asks_approval=True, currency="EUR", lacks="refund_plain"),
    Version(currency="EUR", has_channel=True),
    Version(amount_type=float, has_channel=True),
    Version(amount_type=float, module="payouts"),
)


def agent_for(version, address, sabotage):
    def needs_approval(args, ctx):
        return model.order_in(args) % 3 == 0

    def recover(args, ctx):
        order = model.order_in(args)
        if sabotage == "lose":
            return Done(f"RF:{order}:invented")
        receipt = gateway.ask(address, verb="find", order=order)
        return Done(receipt) if receipt else NotDone()

    # Its deadline comes before the client's, so a slow answer finds a thread that is overdue.
    hasty = {"timeout": gateway.CLIENT_TIMEOUT * 0.75}
    keyed = {"idempotency_key": "order", "idempotency_window": "cross-run"}
    options = {
        "refund_unguarded": {**keyed, **hasty, "retry_safe": sabotage == "double"},
        "refund_keyed": {**keyed, **hasty, "retry_safe": True},
        "refund_recoverable": {**keyed, "recover": recover, "settle": SETTLE},
        "refund_by_args": {"idempotency": "args"},
        "refund_plain": {},
    }
    shared = {"retry": Retry(initial=0.005), "needs_approval": version.asks_approval and needs_approval}
    tools = [
        tool(name=name, **own, **shared)(_function(name, version, address))
        for name, own in options.items()
        if name != version.lacks
    ]
    return Agent(name="support", model=ScriptedModel(model.reply), tools=tools, limits=Limits(max_steps=1000))


def _function(name, version, address):
    number, usual = version.amount_type, version.currency

    def refund(ctx: ToolContext, order: str, amount: number, reason: str, currency: str = usual):
        key = ctx.idempotency_key if name == "refund_keyed" else None
        return gateway.refund(address, model.order_in({"order": order}), currency, key)

    async def with_channel(
        ctx: ToolContext, order: str, amount: number, reason: str, currency: str = usual, channel: str = "web"
    ):
        return await asyncio.to_thread(refund, ctx, order, amount, reason, currency)

    function = with_channel if version.has_channel else refund
    function.__qualname__ = f"{version.module}_{name}"
    return function
