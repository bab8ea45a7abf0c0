"""The agent and its tools. Each customer has one thread, which is named after them."""

import asyncio
import os
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated

from gateway import Gateway
from pydantic import Field, StringConstraints

from durable_agent import Agent, PermanentError, ToolContext, ask_user, tool
from durable_agent.testing import ScriptedModel
from service.stand_in import script

APPROVAL_ABOVE = Decimal(500)
ORDERS = {
    ("north", "customer-1"): {"ORD-1": "49.99", "ORD-2": "899.00", "ORD-3": "500.00"},
    ("north", "customer-2"): {"ORD-4": "15.00", "ORD-5": "720.00"},
    ("south", "customer-1"): {"ORD-1": "120.00", "ORD-2": "640.00"},
}
# The key is made of the validated argument, so "ord-1" is the same refund as "ORD-1".
OrderId = Annotated[str, StringConstraints(strip_whitespace=True, to_upper=True)]


@dataclass(frozen=True)
class Shop:
    """What the tools of one run may reach: the customer's own orders, and their tenant's gateway."""

    orders: dict[str, str]
    gateway: Gateway


@tool(side_effect=False)
def list_orders(ctx: ToolContext[Shop]) -> dict[str, dict[str, object]]:
    """The customer's orders, with what was paid for each in dollars, and the refunds that it has had."""
    shop = ctx.deps
    return {name: {"paid": paid, "refunds": shop.gateway.refunds(name)} for name, paid in shop.orders.items()}


# The window is the customer's thread. A wider one would show one customer the refund of another as a duplicate.
@tool(
    idempotency_key="order_id",
    idempotency_window="thread",
    retry_safe=True,
    needs_approval=lambda args, ctx: args["amount"] > APPROVAL_ABOVE,
)
async def refund(
    order_id: OrderId, amount: Annotated[Decimal, Field(gt=0, decimal_places=2)], ctx: ToolContext[Shop]
) -> str:
    """Refund an order, in dollars. An order can be refunded once."""
    # A customer can talk a model into anything, so the rules are here.
    paid = ctx.deps.orders.get(order_id)
    if paid is None:
        raise PermanentError("This customer has no such order.")
    if amount > Decimal(paid):
        raise PermanentError(f"Only ${paid} was paid for this order.")
    refund_id = await asyncio.to_thread(ctx.deps.gateway.refund, order_id, amount, ctx.idempotency_key)
    # The money has moved and the answer is slow to come: the worst moment for a process to die.
    await asyncio.sleep(float(os.environ.get("SERVICE_GATEWAY_SECONDS", "3")))
    return f"${amount} is refunded as {refund_id}."


INSTRUCTIONS = """\
You are a shop's support agent. Look up the customer's orders, and refund one when asked to. If you cannot tell which,
use ask_user. A new message stops a refund that has not started: ask for it again if the customer still wants it.
Before you say that an order has not been refunded, look it up. Never mention tools, calls or their error labels."""

agent = Agent(
    name="support",
    model=os.environ.get("SERVICE_MODEL") or ScriptedModel(script),
    instructions=INSTRUCTIONS,
    tools=[list_orders, refund, ask_user],
)
