"""Converting the journal's history to Pydantic AI's messages, and its responses to replies.

A request is always built from the journaled form, never from a response that is still in memory. A resume therefore
sends the same prefix, and the provider's prompt cache keeps working.
"""

import base64
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pydantic_ai import messages as theirs
from pydantic_ai.models import Model

from durable_agent.errors import ModelError
from durable_agent.models.protocol import Reply, ToolCall
from durable_agent.records import Message
from durable_agent.transcript import text_of

_KEPT_OF_RESPONSE = ("model_name", "provider_name", "canonical_system", "provider_response_id", "provider_details")


def reply_of(response: theirs.ModelResponse, origin: str) -> Reply:
    calls = [ToolCall(call.tool_name, call.args, call.tool_call_id) for call in response.tool_calls]
    texts = [part for part in response.parts if isinstance(part, theirs.TextPart)]
    # Commentary, which a model writes while it works, is not part of its answer.
    final = [] if calls else [part for part in texts if (part.provider_details or {}).get("phase") != "commentary"]
    text = "".join(part.content for part in final or texts)
    return Reply((text or None) if calls else text, calls, native=_native(response, origin))


def _native(response: theirs.ModelResponse, origin: str) -> dict[str, Any] | None:
    """Return the response's parts in order, without the text and arguments that the journal has anyway."""
    if all(map(_is_plain, response.parts)):
        return None
    [dumped] = theirs.ModelMessagesTypeAdapter.dump_python([response], mode="json")
    parts = [{k: v for k, v in part.items() if v is not None or k == "content"} for part in dumped["parts"]]
    for part in parts:
        if part["part_kind"] == "text":
            part["chars"] = len(part.pop("content"))
        elif part["part_kind"] == "tool-call":
            for name in ("tool_name", "args", "tool_call_id"):
                part.pop(name, None)
    return {"origin": origin, "response": {name: dumped.get(name) for name in _KEPT_OF_RESPONSE}, "parts": parts}


def _is_plain(part: theirs.ModelResponsePart) -> bool:
    return isinstance(part, theirs.TextPart | theirs.ToolCallPart) and not part.id and not part.provider_details


def messages_of(messages: list[Message], origin: str, model: Model) -> list[theirs.ModelMessage]:
    """Return the history as Pydantic AI's messages, with only the natives of this `origin`."""
    result: list[theirs.ModelMessage] = []
    parts: list[theirs.ModelRequestPart] = []
    names: dict[str, str] = {}
    for message in messages:
        role, content = message["role"], message.get("content") or ""
        if role == "assistant":
            names = {call["id"]: call["function"]["name"] for call in message.get("tool_calls") or ()}
            result += [theirs.ModelRequest(parts)] if parts else []
            result.append(_response(message, origin, model))
            parts = []
        elif role == "tool":
            call_id = message["tool_call_id"]
            parts.append(theirs.ToolReturnPart(names[call_id], text_of(content), call_id))
        elif role == "user":
            parts.append(theirs.UserPromptPart(content if isinstance(content, str) else list(map(_content, content))))
        else:
            parts.append(theirs.SystemPromptPart(text_of(content)))
    return [*result, theirs.ModelRequest(parts)] if parts else result


def _response(message: Message, origin: str, model: Model) -> theirs.ModelResponse:
    text = text_of(message.get("content") or "")
    calls = [
        {"tool_name": call["function"]["name"], "args": call["function"]["arguments"], "tool_call_id": call["id"]}
        for call in message.get("tool_calls") or ()
    ]
    native = getattr(message, "native", None)
    if native and native.get("origin") == origin:
        whole = {"kind": "response", **native["response"], "parts": list(_as_received(native["parts"], text, calls))}
        [response] = theirs.ModelMessagesTypeAdapter.validate_python([whole])
        assert isinstance(response, theirs.ModelResponse)
        return replace(response, provider_url=model.base_url)
    said = [theirs.TextPart(text)] if text else []
    return theirs.ModelResponse([*said, *(theirs.ToolCallPart(**call) for call in calls)])


def _as_received(parts: list[dict[str, Any]], text: str, calls: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield the parts that `_native` kept, with their text and calls put back.

    The engine may have changed the text or the calls since. All that it has now is sent, whether it fits or not.
    """
    lengths = [part["chars"] for part in parts if part["part_kind"] == "text"]
    if sum(lengths) != len(text):
        lengths = [*[0] * (len(lengths) - 1), len(text)] if lengths else []
    waiting = list(calls)
    for part in parts:
        if part["part_kind"] == "text":
            length = lengths.pop(0)
            piece, text = text[:length], text[length:]
            if piece or not part["chars"]:  # Gemini may put its signature on an empty text.
                yield {name: value for name, value in part.items() if name != "chars"} | {"content": piece}
        elif part["part_kind"] != "tool-call":
            yield part
        elif waiting:
            yield part | waiting.pop(0)
    if text:
        yield {"part_kind": "text", "content": text}
    yield from ({"part_kind": "tool-call"} | call for call in waiting)


def _content(part: dict[str, Any]) -> theirs.UserContent:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return theirs.BinaryContent.from_data_uri(url) if url.startswith("data:") else theirs.ImageUrl(url)
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "file", "file": {"file_data": str(data)}} if data.startswith("data:"):
            return theirs.BinaryContent.from_data_uri(data)
        case {"type": "input_audio", "input_audio": {"data": data, "format": kind}}:
            return theirs.BinaryContent(base64.b64decode(data), media_type=f"audio/{'mpeg' if kind == 'mp3' else kind}")
    raise ModelError("The history has an attachment that Pydantic AI has no form for. Resume with OpenAIChat.")
