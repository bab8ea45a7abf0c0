"""An impatient customer, who sends messages to runs that are at work, and the audit of what became of them."""

import asyncio
import random
from collections import Counter
from contextlib import suppress

from durable_agent import RunNotFoundError

from . import gateway
from .model import MESSAGE

_MESSAGES_PER_CHAT = 3


async def interrupt(journal, address, board):
    """Every worker has one, so most messages come from another process than the run's, and many come twice."""
    while True:
        await asyncio.sleep(random.uniform(0, 0.2))
        if chats := board.open_chats():
            text = f"{MESSAGE} ({random.randrange(_MESSAGES_PER_CHAT)})."
            with suppress(RunNotFoundError):  # It has not begun.
                await asyncio.to_thread(_send, journal, address, f"run-{random.choice(chats)}", text)


def _send(journal, address, run_id, text):
    if journal.send(run_id, text, id=text):
        sent_at = _messages(journal, run_id).get(text, 0)
        idle = [call.seq for call in journal.timeline(run_id) if call.tool and call.seq < sent_at and not call.attempts]
        gateway.ask(address, verb="note", deed={"sent": text, "to": run_id, "idle": idle})


def _messages(journal, run_id):
    """The position at which each was sent."""
    return {note.data["text"]: note.seq for note in journal.notes(run_id) if note.kind == "message"}


def audit(journal, run_id, timeline, deeds):
    """For a completed run. A sender may have been killed before it could write down its deed."""
    sent = _messages(journal, run_id)
    read = [entry for entry in timeline[1:] if entry.kind == "prompt"]
    is_read = [entry.content for entry in read] == list(sent) and {deed["sent"] for deed in deeds} <= sent.keys()
    # These calls had not started when a message came, or were asked for by a model that had not read it.
    barred = {seq for deed in deeds for seq in deed["idle"]}
    barred |= {seq for entry in read for seq in range(sent.get(entry.content, entry.seq), entry.seq)}
    started = [call for call in timeline if call.seq in barred and call.attempts]
    faults = {"misread_messages": not is_read, "unheeded_messages": len(started)}
    stopped = [call for call in timeline if call.category == "not-run" and "new message" in call.content]
    return Counter(messages=len(sent), stopped_calls=len(stopped)), Counter(faults)
