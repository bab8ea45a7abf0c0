"""The Chat Completions API, as OpenAI and the servers that imitate it speak it."""

from typing import Any

from durable_agent.models import faults
from durable_agent.models.protocol import ModelRequest, Reply, ToolCall
from durable_agent.models.remote import RemoteModel
from durable_agent.records import Message, Usage
from durable_agent.tools.options import is_count

# Fields of a message or a call that its provider wants to see again.
_OPAQUE = ("reasoning_content", "reasoning", "reasoning_details", "extra_content", "thought_signature")
_ONLY_WITH_TOOLS = ("tool_choice", "parallel_tool_calls")


class OpenAIChat(RemoteModel):
    """A model behind Chat Completions: OpenAI, Azure, or any compatible server.

    Give `base_url` and `api_key` (by default `OPENAI_BASE_URL` and `OPENAI_API_KEY`), or a `client`.
    `timeout`, `extra_headers`, `extra_query` and `extra_body` mean what they do in the SDK. Any other
    keyword, such as `temperature`, is sent with each request.
    """

    _path = "/chat/completions"

    def _body(self, request: ModelRequest, origin: str) -> dict[str, Any]:
        body = {**self._settings, "messages": [_outgoing(message, origin) for message in request.messages]}
        if not request.tools:
            # OpenAI rejects an empty list of tools, and these settings without one.
            return {name: value for name, value in body.items() if name not in _ONLY_WITH_TOOLS}
        return body | {"tools": [{"type": "function", "function": tool} for tool in request.tools]}

    def _read(self, answer: dict[str, Any], origin: str) -> Reply:
        if not answer.get("choices"):
            raise faults.unreadable(f"it has no choices: {answer}")
        choice = answer["choices"][0]
        _check_finished(choice)
        message = choice["message"]
        text = _text(message.get("content"))
        calls = message.get("tool_calls") or []
        # A model may have nothing to add, but only "stop" says that it meant to be silent.
        if not calls and choice.get("finish_reason") != "stop" and not text:
            raise faults.unreadable("it has neither text nor calls")
        if not calls and choice.get("finish_reason") == "tool_calls":
            raise faults.unreadable("it announces calls and has none")
        return Reply(
            text=(text or None) if calls else text,
            calls=[_call(call) for call in calls],
            usage=_usage(answer.get("usage")),
            native=_native(message, calls, origin),
        )


def _check_finished(choice: dict[str, Any]) -> None:
    reason = choice.get("finish_reason")
    message = choice.get("message") or {}
    if choice.get("error") or reason in ("error", "abort", "insufficient_system_resource"):
        raise faults.reported(choice.get("error") or f"finish_reason is {reason!r}")
    if refusal := message.get("refusal") or _parts(message.get("content"), "refusal"):
        raise faults.refused(str(refusal))
    if reason in ("content_filter", "refusal"):
        raise faults.refused("the provider's content filter stopped the reply")
    if reason in ("length", "model_length", "max_tokens"):
        raise faults.cut_off()


def _text(content: Any) -> str:
    if content is None or isinstance(content, str | list):
        return content if isinstance(content, str) else _parts(content, "text")
    raise faults.unreadable(f"its content is not text: {content}")


def _parts(content: Any, kind: str) -> str:
    return "".join(part[kind] for part in content if part.get("type") == kind) if isinstance(content, list) else ""


def _call(call: dict[str, Any]) -> ToolCall:
    function = call["function"]
    name, call_id = function.get("name"), call.get("id")
    if not name or not isinstance(name, str):
        raise faults.unreadable("one of its calls names no tool")
    return ToolCall(name, function.get("arguments"), None if call_id is None else str(call_id))


def _usage(usage: Any) -> Usage | None:
    if not isinstance(usage, dict):
        return None
    counts = (usage.get("prompt_tokens"), usage.get("completion_tokens"))
    sent, received = (count if count and is_count(count) else 0 for count in counts)
    return Usage(sent, received)


def _native(message: dict[str, Any], calls: list[dict[str, Any]], origin: str) -> dict[str, Any] | None:
    fields, of_calls = _opaque(message), [_opaque(call) for call in calls]
    content = message.get("content")
    if isinstance(content, list) and any(part.get("type") == "thinking" for part in content):
        fields["content"] = content  # Mistral keeps its reasoning among the parts.
    return {"origin": origin, "message": fields, "calls": of_calls} if fields or any(of_calls) else None


def _opaque(source: dict[str, Any]) -> dict[str, Any]:
    # An empty value counts: DeepSeek requires reasoning_content back whatever it holds.
    return {name: source[name] for name in _OPAQUE if source.get(name) is not None}


def _outgoing(message: Message, origin: str) -> Message:
    if message["role"] != "assistant":
        return message
    outgoing = dict(message)
    if outgoing.get("content") is None and not outgoing.get("tool_calls"):
        outgoing["content"] = ""  # Null is accepted only beside calls.
    native = getattr(message, "native", None)
    if native and native.get("origin") == origin:
        outgoing |= native["message"]
        if any(native["calls"]):
            # By position, because ids can be missing or repeated.
            pairs = zip(message["tool_calls"], native["calls"], strict=True)
            outgoing["tool_calls"] = [call | fields for call, fields in pairs]
    return outgoing
