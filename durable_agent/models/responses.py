"""The model for the Responses API. Nothing is stored at the provider, so the journal is the only history."""

from collections.abc import Iterator
from typing import Any

from durable_agent.checks import is_count, require
from durable_agent.errors import InvalidInputError, ModelError
from durable_agent.models import faults
from durable_agent.models.protocol import ModelRequest, Reply
from durable_agent.models.remote import RemoteModel, call_of, short_id
from durable_agent.models.streams import Assembly, Say
from durable_agent.records import Message

_LONGEST_ID = 64
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "response.done")


class OpenAIResponses(RemoteModel):
    """A model behind the Responses API: OpenAI, Azure, or any compatible server.

    It takes the same arguments as `OpenAIChat`. The settings `max_tokens`, `max_completion_tokens` and
    `reasoning_effort` are sent under the names that this API has for them. `store` is False by default.
    """

    _path = "/responses"

    def _named(self, settings: dict[str, Any]) -> dict[str, Any]:
        for name in ("max_completion_tokens", "max_tokens"):
            if name in settings and settings.setdefault("max_output_tokens", settings[name]) != settings.pop(name):
                raise InvalidInputError(f"{name} and max_output_tokens are one setting here: give only one.")
        reasoning = settings.get("reasoning") or {}
        require(isinstance(reasoning, dict), "reasoning", "a dict (for a level, pass only reasoning_effort)", reasoning)
        if (effort := settings.pop("reasoning_effort", None)) is not None:
            if reasoning.get("effort", effort) != effort:
                raise InvalidInputError('reasoning_effort and reasoning["effort"] are one setting: give only one.')
            settings["reasoning"] = {"effort": effort, **reasoning}
        return {"store": False} | settings

    def _wishes(self, streamed: bool) -> dict[str, Any]:
        return {"include": ["reasoning.encrypted_content"]}

    def _body(self, request: ModelRequest, origin: str) -> dict[str, Any]:
        body = {"input": [item for message in request.messages for item in _items(message, origin)]}
        if request.tools:
            # Strict is this API's default, and it would make every optional parameter required.
            body["tools"] = [{"type": "function", "strict": False, **tool} for tool in request.tools]
        return body

    def _assembly(self, say: Say) -> Assembly:
        return _Events(say)

    def _read(self, answer: dict[str, Any], origin: str) -> Reply:
        _check_finished(answer)
        output = answer["output"]
        messages = [item for item in output if item.get("type") == "message"]
        if refusal := "".join(_text(message["content"], "refusal") for message in messages):
            raise faults.refused(refusal)
        if any(item.get("status") == "incomplete" for item in output) or self._used_every_token(answer):
            raise faults.cut_off()
        calls = [call_of(item, item.get("call_id")) for item in output if item.get("type") == "function_call"]
        if not calls and not messages:
            raise faults.unreadable("it has neither text nor calls")
        # Commentary, which a model writes while it works, is not part of its answer.
        final = [] if calls else [message for message in messages if message.get("phase") != "commentary"]
        text = "".join(_text(message["content"]) for message in final or messages)
        return Reply((text or None) if calls else text, calls, native=_native(output, len(messages), origin))

    def _used_every_token(self, answer: dict[str, Any]) -> bool:
        """Return whether the reply reached the token limit. llama.cpp calls a reply completed even if it cut it off."""
        limit, used = self._settings.get("max_output_tokens"), (answer.get("usage") or {}).get("output_tokens")
        return is_count(limit) and used == limit


class _Events:
    """The `Assembly` for the Responses API."""

    def __init__(self, say: Say) -> None:
        self._say = say
        self._items: list[dict[str, Any]] = []
        self._answer: dict[str, Any] | None = None

    def add(self, event: dict[str, Any]) -> bool:
        kind = event.get("type")
        if kind == "response.output_text.delta":
            self._say(event["delta"])
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in _LAST_EVENTS:
            # Some servers do not repeat the items at the end.
            answer = self._answer = event["response"]
            answer["output"] = answer.get("output") or self._items
            if kind in ("response.incomplete", "response.failed"):
                answer["status"] = kind.removeprefix("response.")
        return self._answer is not None

    def answer(self, done: bool) -> dict[str, Any] | None:
        return self._answer


def _check_finished(answer: dict[str, Any]) -> None:
    status, reason = answer.get("status"), (answer.get("incomplete_details") or {}).get("reason")
    if reason == "content_filter":
        raise faults.filtered()
    if status == "incomplete" and reason in (None, "max_output_tokens", "max_tokens", "length"):
        raise faults.cut_off()
    if status not in (None, "completed"):
        raise faults.reported(f"its status is {status!r}" + (f" ({reason})" if reason else ""))


def _text(content: Any, kind: str = "text") -> str:
    if not content:
        return ""
    if isinstance(content, str):
        return content if kind == "text" else ""
    kinds = ("text", "output_text") if kind == "text" else (kind,)
    return "".join(part[kind] for part in content if part.get("type") in kinds)


def _native(output: list[dict[str, Any]], messages: int, origin: str) -> dict[str, Any] | None:
    """Return the reply's items in order, without the text and arguments that the journal has anyway."""
    # A reasoning item that is only an id points into the provider's store, where nothing was put.
    reasoning = [item for item in output if item.get("type") == "reasoning"]
    kept = [item for item in reasoning if item.get("encrypted_content") or item.get("content")]
    # OpenAI matches reasoning to the item after it by id, and refuses either without the other.
    fields = ("type", "phase", "namespace", "extra_content", *(["id"] if kept and kept == reasoning else []))
    items = []
    for item in output:
        if item in kept:
            items.append({name: value for name, value in item.items() if value is not None})
        elif item.get("type") in ("message", "function_call"):
            items.append({name: item[name] for name in fields if item.get(name)})
            if item["type"] == "message" and messages > 1:
                items[-1]["content"] = _text(item["content"])
    while items and items[-1]["type"] == "reasoning":
        items.pop()
    return {"origin": origin, "items": items} if any(len(item) > 1 for item in items) else None


def _items(message: Message, origin: str) -> Iterator[dict[str, Any]]:
    """Yield the input items that stand for one Chat Completions message."""
    role, content = message["role"], message.get("content")
    if role == "tool":
        call_id = short_id(message["tool_call_id"], _LONGEST_ID)
        yield {"type": "function_call_output", "call_id": call_id, "output": _input(content)}
    elif role != "assistant":
        yield {"type": "message", "role": role, "content": _input(content)}
    else:
        text, calls = _text(content) or _text(content, "refusal"), message.get("tool_calls") or ()
        native = getattr(message, "native", None)
        if native and native.get("origin") == origin:
            yield from _as_received(native["items"], text, iter(calls))
            return
        if text or not calls:
            yield {"type": "message", "role": role, "content": text}
        yield from map(_call_item, calls)


def _as_received(items: list[dict[str, Any]], text: str, calls: Iterator[Any]) -> Iterator[dict[str, Any]]:
    """Yield the items that `_native` kept, with their text and calls put back."""
    for item in items:
        if item["type"] == "reasoning":
            yield item
        elif item["type"] == "function_call":
            yield item | _call_item(next(calls))
        elif "id" in item:
            part = {"type": "output_text", "text": item.get("content", text), "annotations": []}
            yield item | {"role": "assistant", "status": "completed", "content": [part]}
        else:
            yield {"role": "assistant", "content": text} | item


def _call_item(call: dict[str, Any]) -> dict[str, Any]:
    function, call_id = call["function"], short_id(call["id"], _LONGEST_ID)
    return {"type": "function_call", "call_id": call_id, "name": function["name"], "arguments": function["arguments"]}


def _input(content: Any) -> Any:
    return [_input_part(part) for part in content] if isinstance(content, list) else content or ""


def _input_part(part: dict[str, Any]) -> dict[str, Any]:
    match part:
        case {"type": "text", "text": text}:
            return {"type": "input_text", "text": text}
        case {"type": "image_url", "image_url": {"url": url} as image}:
            return {"type": "input_image", "image_url": url, "detail": image.get("detail") or "auto"}
        case {"type": "image_url", "image_url": str(url)}:
            return {"type": "input_image", "image_url": url, "detail": "auto"}
        case {"type": "file", "file": dict(file)}:
            return {"type": "input_file", **file}
        case {"type": str(kind)} if kind.startswith("input_"):  # Audio has one form in both APIs.
            return part
    raise ModelError("The history has a content part that the Responses API has no form for. Resume with OpenAIChat.")
