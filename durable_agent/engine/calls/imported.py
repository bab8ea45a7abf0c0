"""The calls that appear in `history=`. They were made elsewhere, so the journal has no effects for them."""

import json
from collections import defaultdict
from dataclasses import dataclass

from durable_agent.journal.transitions.runs import Claim
from durable_agent.repeats import Earlier

# In a history that this engine wrote, the result of a call that had no effect starts with one of these.
_NO_EFFECT = ("[permanent]", "[transient]", "[malformed]", "[unknown-tool]", "[not-run]")


@dataclass(slots=True)
class ImportedCall:
    args: str
    is_own: bool
    """True if the history was given to this run, and not to an earlier run of its thread."""
    is_read: bool = False
    """True once `args` has been parsed into `effect`."""
    effect: Earlier | None = None
    """The effect that the arguments ask of the tool as it is deployed, or None if it does not take them."""


def calls_of(claim: Claim) -> dict[str, list[ImportedCall]]:
    """Return the imported calls that may have had an effect, by tool name. Only a thread's first run has a history."""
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
