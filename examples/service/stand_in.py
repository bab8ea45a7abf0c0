"""A script that stands in for a model, so that the example needs no API key. A real service has no such file."""

import asyncio
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from durable_agent import ModelRequest, Reply
from durable_agent.testing import call

STOP = re.compile(r"\b(stop|cancel|never ?mind|do not|don['\u2019]?t)\b", re.IGNORECASE)


async def script(request: ModelRequest) -> Reply:
    """Refunds in full the orders that are named after the word "refund", and asks which if none is."""
    await asyncio.sleep(float(os.environ.get("SERVICE_MODEL_SECONDS", "1")))
    *turns, (last, _, listing) = _turns(request.messages)
    if last != "list_orders":
        return Reply(calls=[call("list_orders")])  # Whether an order is refunded is looked up, and never guessed.
    orders = json.loads(listing)

    wanted: set[str] = set()
    named: set[str] = set()
    news: dict[str, str] = {}
    said, is_asking = "", False
    for who, order_id, text in turns:
        if who == "assistant":
            said, news = "", {}
        elif who == "refund" and "A new message" not in text:  # A refund that a message has overtaken is still wanted.
            wanted.discard(order_id)
            news[order_id] = text
        elif who == "user" and STOP.search(text):
            said, is_asking = "I have stopped.", False
            news, wanted = dict.fromkeys(wanted | named, "earlier") | news, set()
        elif who == "user":
            asked_for = text.upper() if is_asking else text.upper().partition("REFUND")[2]
            found = {f"ORD-{number}" for number in re.findall(r"ORD[- ]?(\d+)", asked_for)} & orders.keys()
            wanted, named = wanted | found, found or named
            is_asking = not wanted and "REFUND" in text.upper()
            if found or is_asking:
                said = ""
            elif wanted:
                said = f"I am still working on your refund of {' and '.join(sorted(wanted))}."
            else:
                said = f"I can refund your orders:{_listed(orders)}"

    text = "\n".join([said, *(_state(name, orders[name], news[name]) for name in sorted(news))]).strip()
    if is_asking:
        return Reply(text, [call("ask_user", question=f"Which order shall I refund?{_listed(orders)}")])
    # The cheapest comes first, so that it does not wait behind one that needs approval.
    in_turn = sorted(wanted, key=lambda name: float(orders[name]["paid"]))
    return Reply(text, [call("refund", order_id=name, amount=orders[name]["paid"]) for name in in_turn])


def _turns(messages: list[dict[str, Any]]) -> Iterator[tuple[str, str, str]]:
    """Who or which tool said something, about which order, and what. An answer to a question is the user's."""
    calls = {made["id"]: made["function"] for message in messages for made in message.get("tool_calls", ())}
    for message in messages:
        if made := calls.get(message.get("tool_call_id")):
            is_answer = made["name"] == "ask_user" and not message["content"].startswith("[not-run]")
            order_id = json.loads(made["arguments"]).get("order_id", "")
            yield "user" if is_answer else made["name"], order_id, message["content"]
        elif message["content"] and message["content"] != "[No reply yet.]":
            yield message["role"], "", message["content"]


def _listed(orders: dict[str, Any]) -> str:
    return "".join(f"\n{name}: ${order['paid']}" for name, order in orders.items())


def _state(name: str, order: dict[str, Any], outcome: str) -> str:
    if not order["refunds"]:
        why = "Sorry, a supervisor has declined the refund. " if "denied" in outcome else ""
        return f"{why}{name} has not been refunded."
    paid = " and ".join(f"${amount}, reference {reference}" for reference, amount in order["refunds"].items())
    is_old = "earlier" in outcome or outcome.startswith("[")
    return f"{name} {'was already' if is_old else 'is'} refunded: {paid}."
