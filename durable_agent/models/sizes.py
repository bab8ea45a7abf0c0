"""Estimating the tokens of messages that no provider has counted."""

import math
from dataclasses import replace

from durable_agent.models.protocol import ModelRequest, Reply
from durable_agent.records import Message, Usage

CHARS_PER_TOKEN = 4.0
_ATTACHMENT_CHARS = 4000
_OVERHEAD_CHARS = 16


def with_estimate(request: ModelRequest, reply: Reply) -> Reply:
    """Return the reply with an estimate of any input or output that was not counted. A zero counts as no count."""
    counted, chars = reply.usage or Usage(), 0
    if reply.estimated_tokens or (counted.input_tokens and counted.output_tokens):
        return reply
    if not counted.input_tokens:
        chars += sum(map(chars_of, request.messages)) + len(str(request.tools))
    if not counted.output_tokens:
        chars += sum(len(str(part)) for part in (reply.text, reply.native, *reply.calls) if part)
    return replace(reply, estimated_tokens=math.ceil(chars / CHARS_PER_TOKEN))


def chars_of(message: Message) -> int:
    """Return the rough size of a message in characters. An attachment counts as a fixed size."""
    content = message.get("content") or ""
    if not isinstance(content, str):
        size = sum(len(part["text"]) if "text" in part else _ATTACHMENT_CHARS for part in content)
    else:
        size = len(content)
    calls = (call["function"] for call in message.get("tool_calls") or ())
    return size + _OVERHEAD_CHARS + sum(len(call["name"]) + len(call["arguments"]) + _OVERHEAD_CHARS for call in calls)
