"""A careful operator, who asks the gateway about a doubt, and goes by what the question says about a repeat."""

import asyncio
import random
import re
from contextlib import suppress

from durable_agent import DecisionError

from . import gateway, trips
from .model import IS_REFUNDED, order_in
from .versions import SETTLE

EDITED_CURRENCY = "GBP"
"""No version has it as its default, so a receipt shows whether an edit was carried out."""
_INVALID_AMOUNT = "lots"
_EDITS = [{"currency": EDITED_CURRENCY}] * 2 + [{"amount": _INVALID_AMOUNT}] + [None] * 4


async def answer(journal, address, question):
    if question.run_id.startswith("trip-"):
        decision, keywords = await trips.decision_on(journal, address, question)
    elif question.reason == "unknown-outcome":
        decision, keywords = await _about_doubt(address, question)
    else:
        decision, keywords = await _about_permission(journal, question)
    if decision:
        with suppress(DecisionError):  # Another operator, or the attempt itself, was first.
            await asyncio.to_thread(journal.resolve, question.id, decision, **keywords)
            if "args" in keywords and keywords["args"]["amount"] != _INVALID_AMOUNT:
                deed = {"edited": [question.run_id, question.seq]}
                await asyncio.to_thread(gateway.ask, address, verb="note", deed=deed)


async def _about_doubt(address, question):
    # That the gateway has no refund is final only once the attempt has ended and its request has expired.
    ended = "still running" not in question.detail
    await asyncio.sleep(SETTLE if ended else 0.05)
    if receipt := await asyncio.to_thread(gateway.ask, address, verb="find", order=order_in(question.args)):
        return "done", {"result": receipt}
    return "retry" if ended else None, {}


async def _about_permission(journal, question):
    """No customer wants two refunds, so a call is approved unless the question shows another for its order."""
    shown = {order_in({"order": order}) for order in re.findall(r"order='(.*?)'", question.detail)}
    if order_in(question.args) not in shown and not re.search("it repeats|more such calls", question.detail):
        edit = random.choice(_EDITS)
        return "approve", {"args": question.args | edit} if edit else {}
    # The operator believes the journal here, so a result that it holds wrongly ends as a lost order.
    named = re.findall(r"call (\d+) of run '(.+?)'", question.detail)
    earlier = [
        call for seq, run in named for call in await asyncio.to_thread(journal.timeline, run) if call.seq == int(seq)
    ]
    if any(call.category == "ok" and order_in(call.args) == order_in(question.args) for call in earlier):
        return "deny", {"message": IS_REFUNDED}
    await asyncio.sleep(0.05)  # The other call is still open, and the model will ask again at once.
    return "deny", {}
