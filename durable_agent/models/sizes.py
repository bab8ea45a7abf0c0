"""How large messages are, where no provider has counted their tokens."""

import math

from durable_agent.models.protocol import ModelRequest, Reply
from durable_agent.records import Message, Usage

CHARS_PER_TOKEN = 4.0
_ATTACHMENT_CHARS = 4000
_OVERHEAD_CHARS = 16


def uncounted_tokens(request: ModelRequest, reply: Reply, counted: Usage) -> int:
    """An estimate for the input, the output or both. Some servers put zeros where they have no count."""
    chars = 0
    if not counted.input_tokens:
        chars += sum(map(chars_of, request.messages)) + len(str(request.tools))
    if not counted.output_tokens:
        chars += sum(len(str(part)) for part in (reply.text, reply.native, *reply.calls) if part)
    return math.ceil(chars / CHARS_PER_TOKEN)


def chars_of(message: Message) -> int:
    content = message.get("content") or ""
    if not isinstance(content, str):
        size = sum(len(part["text"]) if "text" in part else _ATTACHMENT_CHARS for part in content)
    else:
        size = len(content)
    calls = (call["function"] for call in message.get("tool_calls") or ())
    return size + _OVERHEAD_CHARS + sum(len(call["name"]) + len(call["arguments"]) + _OVERHEAD_CHARS for call in calls)
