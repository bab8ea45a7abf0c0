"""The calls that `history=` shows. They were made elsewhere, so the journal has no effects for them."""

import json
from collections import defaultdict
from dataclasses import dataclass

from durable_agent.journal.transitions.runs import Claim
from durable_agent.repeats import Earlier

# A history that this engine wrote says so when a call had no effect.
_NO_EFFECT = ("[permanent]", "[transient]", "[malformed]", "[unknown-tool]", "[not-run]")


@dataclass(slots=True)
class ImportedCall:
    args: str
    is_own: bool
    """The history was given to this run, not to an earlier one of its thread."""
    is_read: bool = False
    effect: Earlier | None = None
    """What its arguments mean to today's tool, once they have been read."""


def calls_of(claim: Claim) -> dict[str, list[ImportedCall]]:
    """By the tool's name. Only a thread's first run can have a history."""
    prompt = claim.earlier[0] if claim.earlier else claim.entries[0]
    if not prompt.data:
        return {}
    asked: dict[str, dict[str, str]] = {}
    calls = defaultdict(list)
    for message in json.loads(prompt.data).get("history", ()):
        asked |= {call["id"]: call["function"] for call in message.get("tool_calls") or ()}
        if message["role"] == "tool" and not str(message["content"]).startswith(_NO_EFFECT):
            call = asked[message["tool_call_id"]]
            calls[call["name"]].append(ImportedCall(call["arguments"], is_own=not claim.earlier))
    return calls
