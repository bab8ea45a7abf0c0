"""A careless model. It respells and rewords its calls, asks again for what is open, and repeats what is done."""

import asyncio
import json
import random
import re

from durable_agent import TransientError
from durable_agent.testing import call

ORDERS_PER_CHAT = 12
_STRIDE = 8
KEYED = ("refund_unguarded", "refund_keyed", "refund_recoverable")
IS_REFUNDED = "This order has been refunded."
MESSAGE = "Please hurry"
_REASONS = ("damaged item", "Item arrived damaged.", "The customer says that it is broken.")


def orders_of(chat):
    """Each conversation shares a third of its orders with the next."""
    orders = list(range(chat * _STRIDE, chat * _STRIDE + ORDERS_PER_CHAT))
    random.Random(chat).shuffle(orders)
    return orders


def order_in(args):
    return int(re.search(r"\d+", args["order"])[0])


def _tool_for(order):
    """Only a cross-run key protects an order that two conversations share."""
    is_shared = order % _STRIDE < ORDERS_PER_CHAT - _STRIDE
    return KEYED[order % len(KEYED)] if is_shared else ("refund_plain", "refund_by_args")[order % 2]


def _respelled(order):
    spelling = random.choice([*["ORD-{}"] * 6, "ord-{} ", "ORD\N{EN DASH}{}"])
    return {"order": spelling.format(order), "amount": random.choice([80, 80.0, "80.00"])}


def _worded(order):
    return call(_tool_for(order), **_respelled(order), reason=random.choice(_REASONS))


def _repeated(args):
    """A finished call once more, changed as much as its tool's options promise to catch."""
    order = order_in(args)
    if (name := _tool_for(order)) in KEYED:
        return _worded(order)
    return call(name, **(args | _respelled(order) if name == "refund_by_args" else dict(reversed(args.items()))))


def _heard(messages):
    """The arguments of each call in the history, with what the model was told of it."""
    asked = (each["function"]["arguments"] for message in messages for each in message.get("tool_calls") or ())
    told = (message["content"] for message in messages if message["role"] == "tool")
    return list(zip(map(json.loads, asked), told, strict=True))


async def reply(request):
    """Ask for the refunds that are not known to be done, so also for those that have failed or may still run."""
    await asyncio.sleep(random.uniform(0, 0.02))  # A message must be able to come while the model replies.
    said = [message["content"] for message in request.messages if message["role"] == "user"]
    prompts = [text for text in said if not text.startswith(MESSAGE)]
    heard = _heard(request.messages)
    done = {order_in(args) for args, told in heard if re.search(f"RF:|already done|{IS_REFUNDED}", told)}
    left = [order for order in orders_of(int(prompts[0])) if order not in done]
    # When the customer writes again, the model makes one try, and leaves the rest to the first run.
    is_follow_up = len(prompts) > 1
    if not left or (is_follow_up and request.step):
        return "Refunded."
    orders = left[: 3 if is_follow_up else 1 + request.step % 4]
    if not all(_tool_for(order) in str(request.tools) for order in orders):
        raise TransientError("This version lacks a tool, so the model waits for another.")
    finished = [args for args, told in heard if re.search("(?m)^RF:", told)]
    repeats = [_repeated(random.choice(finished))] if finished and random.random() < 0.2 else []
    return [*map(_worded, orders), *repeats]
