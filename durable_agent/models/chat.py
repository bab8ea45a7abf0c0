"""The model for the Chat Completions API, as OpenAI and compatible servers implement it."""

import re
from typing import Any

from durable_agent.models import faults
from durable_agent.models.chat_stream import ChatAssembly
from durable_agent.models.protocol import ModelRequest, Reply
from durable_agent.models.remote import RemoteModel, call_of, short_id
from durable_agent.models.streams import Assembly, Say
from durable_agent.records import Message

# These are the fields of a message or a call that its provider wants to get back unchanged.
_OPAQUE = ("reasoning_content", "reasoning", "reasoning_details", "extra_content", "thought_signature")
# Mistral and OpenAI have rules for call ids, which ids from another provider may break.
_MISTRAL = re.compile(r"[a-z][sx]tral\b", re.IGNORECASE)
_OPENAI = re.compile(r"[^/]*\.(openai|azure)\.com/")
_LONGEST_OPENAI_ID = 40
# Gemini, from version 3, and DeepSeek each demand a field on earlier replies, even on those of another model.
_DEMANDS = {
    "thought_signature": re.compile(r"gemini-(?![12]\b)", re.IGNORECASE),
    "reasoning_content": re.compile("deepseek", re.IGNORECASE),
}
_NO_SIGNATURE = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}


class OpenAIChat(RemoteModel):
    """A model behind the Chat Completions API: OpenAI, Azure, or any compatible server.

    Args:
        name: The model's name at the server, such as "gpt-5".
        base_url: The server's address. The default is `OPENAI_BASE_URL`, or else OpenAI's.
        api_key: The key. The default is `OPENAI_API_KEY`, which is sent only to OpenAI or to `OPENAI_BASE_URL`.
        client: An `AsyncOpenAI` or `AsyncAzureOpenAI`, instead of those two. Its own retries are turned off.
        stream: True to stream replies, so that `on_event` gets text as it comes.
        retry: How often to try a request that fails in a way that may be temporary, and how long to wait.
        **settings: `timeout`, `extra_headers`, `extra_query` and `extra_body` mean what they do in the OpenAI SDK. Any
            other keyword, such as `temperature`, is sent with each request.
    """

    _path = "/chat/completions"

    def _wishes(self, streamed: bool) -> dict[str, Any]:
        return {"stream_options": {"include_usage": True}} if streamed else {}

    def _body(self, request: ModelRequest, origin: str) -> dict[str, Any]:
        messages = [_outgoing(message, origin) for message in request.messages]
        for field, providers in _DEMANDS.items():
            # The name only suggests whether the field is needed. A complaint about the field reverses the guess.
            if bool(providers.search(f"{origin} {self.name}")) != (field in self._objected):
                messages = [_with_placeholder(message, field) for message in messages]
        if _MISTRAL.search(self.name):
            messages = [_with_ids(message, None) for message in messages]
        elif _OPENAI.match(origin):
            messages = [_with_ids(message, _LONGEST_OPENAI_ID) for message in messages]
        tools = [{"type": "function", "function": tool} for tool in request.tools]
        return {"messages": messages, "tools": tools} if tools else {"messages": messages}

    def _objections(self, fault: faults.Fault) -> set[str]:
        return super()._objections(fault) | {field for field in _DEMANDS if field in fault.objection}

    def _assembly(self, say: Say) -> Assembly:
        return ChatAssembly(say)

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
            calls=[call_of(call["function"], call.get("id")) for call in calls],
            native=_native(message, calls, origin),
        )


def _check_finished(choice: dict[str, Any]) -> None:
    message = choice.get("message") or {}
    if choice.get("error"):
        raise faults.reported(choice["error"])
    if refusal := message.get("refusal") or _parts(message.get("content"), "refusal"):
        raise faults.refused(str(refusal))
    faults.check_finish(choice.get("finish_reason"))


def _text(content: Any) -> str:
    if content is None or isinstance(content, str | list):
        return content if isinstance(content, str) else _parts(content, "text")
    raise faults.unreadable(f"its content is not text: {content}")


def _parts(content: Any, kind: str) -> str:
    return "".join(part[kind] for part in content if part.get("type") == kind) if isinstance(content, list) else ""


def _native(message: dict[str, Any], calls: list[dict[str, Any]], origin: str) -> dict[str, Any] | None:
    """Return the fields of a message and of its calls that must go back to the provider, or None if there are none."""
    fields, of_calls = _opaque(message), [_opaque(call) for call in calls]
    content = message.get("content")
    if isinstance(content, list) and any(part.get("type") == "thinking" for part in content):
        fields["content"] = content  # Mistral keeps its reasoning among the parts.
    return {"origin": origin, "message": fields, "calls": of_calls} if fields or any(of_calls) else None


def _opaque(source: dict[str, Any]) -> dict[str, Any]:
    # An empty value counts: DeepSeek requires reasoning_content back whatever it holds.
    return {name: source[name] for name in _OPAQUE if source.get(name) is not None}


def _with_ids(message: Message, longest: int | None) -> Message:
    if message["role"] == "tool":
        return message | {"tool_call_id": short_id(message["tool_call_id"], longest)}
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [call | {"id": short_id(call["id"], longest)} for call in calls]}
    return message


def _with_placeholder(message: Message, field: str) -> Message:
    """Return the message with a placeholder for a field that the provider demands, if the message lacks it."""
    if field == "reasoning_content":
        return {field: ""} | message if message["role"] == "assistant" else message
    calls = message.get("tool_calls")
    if not calls or _opaque(calls[0]) or "reasoning_details" in message:
        return message
    return message | {"tool_calls": [calls[0] | _NO_SIGNATURE, *calls[1:]]}  # Gemini signs only the first call.


def _outgoing(message: Message, origin: str) -> Message:
    """Return a message as it is sent, with its native fields if they came from this origin."""
    if message["role"] != "assistant":
        return message
    outgoing = dict(message)
    if outgoing.get("content") is None and not outgoing.get("tool_calls"):
        outgoing["content"] = ""  # Null is accepted only beside calls.
    native = getattr(message, "native", None)
    if native and native.get("origin") == origin:
        outgoing |= native["message"]
        if any(native["calls"]):
            # Calls are matched by position, because ids can be missing or repeated.
            pairs = zip(message["tool_calls"], native["calls"], strict=True)
            outgoing["tool_calls"] = [call | fields for call, fields in pairs]
    return outgoing
