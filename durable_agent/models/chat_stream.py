"""Assembling the chunks of a Chat Completions stream into one answer."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from durable_agent.models import faults
from durable_agent.models.streams import Say

_IN_PIECES = ("reasoning_content", "reasoning", "refusal")
_WHOLE = ("extra_content", "thought_signature")
_FINISHED_WELL = (None, "stop", "tool_calls")


@dataclass(slots=True)
class _Call:
    """A tool call whose pieces are still arriving."""

    index: Any
    id: Any = None
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    opaque: dict[str, Any] = field(default_factory=dict)
    announced_again: bool = False

    def has_all_arguments(self) -> bool:
        if not self.arguments or not self.arguments[-1].rstrip().endswith("}"):
            return False
        try:
            json.loads("".join(self.arguments))
        except (ValueError, RecursionError):
            return False
        return True


class ChatAssembly:
    """The `Assembly` for Chat Completions."""

    def __init__(self, say: Say) -> None:
        self._say = say
        self._answer: dict[str, Any] = {}
        self._reason: str | None = None
        self._text: list[str] = []
        self._thinking: list[dict[str, Any]] = []
        self._details: list[dict[str, Any]] = []
        self._pieces: defaultdict[str, list[str]] = defaultdict(list)
        self._whole: dict[str, Any] = {}
        self._calls: list[_Call] = []
        self._open: dict[Any, _Call] = {}

    def add(self, event: dict[str, Any]) -> bool:
        for name in ("model", "service_tier"):
            if event.get(name):
                self._answer[name] = event[name]
        choice = (event.get("choices") or [{}])[0]
        if usage := event.get("usage") or choice.get("usage") or (event.get("x_groq") or {}).get("usage"):
            self._answer["usage"] = usage
        if choice.get("error"):
            raise faults.reported(choice["error"])
        if choice.get("finish_reason") and self._reason in _FINISHED_WELL:
            self._reason = choice["finish_reason"]
        for name, value in (choice.get("delta") or {}).items():
            if value is not None:
                self._add_field(name, value)
        return False  # No chunk is known to be the last, since usage follows the finish reason.

    def answer(self, done: bool) -> dict[str, Any] | None:
        if not done and not self._reason:
            return None
        message: dict[str, Any] = {name: "".join(pieces) for name, pieces in self._pieces.items()} | self._whole
        message["content"] = text = "".join(self._text)
        if self._thinking:
            thoughts = [thought for part in self._thinking for thought in part.get("thinking") or ()]
            message["content"] = [self._thinking[-1] | {"thinking": _joined(thoughts)}]
            message["content"] += [{"type": "text", "text": text}] if text else []
        if self._details:
            message["reasoning_details"] = _joined(self._details)
        calls: dict[Any, dict[str, Any]] = {}
        for n, call in enumerate(self._calls):
            arguments = "".join(call.arguments)
            # The same call at the same index under the same id was sent twice, not asked for twice.
            identity = (call.index, call.id, call.name, arguments) if call.id else n
            whole = {"id": call.id, "function": {"name": call.name, "arguments": arguments}}
            calls[identity] = calls.get(identity, whole) | call.opaque
        message["tool_calls"] = list(calls.values())
        return self._answer | {"choices": [{"finish_reason": self._reason, "message": message}]}

    def _add_field(self, name: str, value: Any) -> None:
        if name == "content":
            for part in [{"type": "text", "text": value}] if isinstance(value, str) else value:
                if part["type"] == "text":
                    self._text.append(part["text"])
                    self._say(part["text"])
                elif part["type"] == "thinking":
                    self._thinking.append(part)
                elif part["type"] == "refusal":
                    self._pieces["refusal"].append(part["refusal"])
        elif name == "tool_calls":
            for piece in value:
                self._add_to_call(piece)
        elif name == "reasoning_details":
            self._details += value
        elif name in _IN_PIECES and isinstance(value, str):
            self._pieces[name].append(value)
        elif name in _WHOLE:
            self._whole[name] = value

    def _add_to_call(self, piece: dict[str, Any]) -> None:
        """Add a piece to the call that it continues, or begin a new call with it."""
        function = piece.get("function") or {}
        index, call_id, name = piece.get("index"), piece.get("id"), function.get("name") or ""
        fragment = function.get("arguments")
        fragment = fragment if isinstance(fragment, str) else "" if fragment is None else json.dumps(fragment)
        if index is not None:
            call = self._open.get(index)
        else:
            call = self._open.get(("id", call_id)) or (self._calls[-1] if self._calls else None)

        # Some servers give every call index 0 or none, and some repeat the id and name in every piece.
        if call is None or (name and call.name and call_id and call.id and call_id != call.id):
            call = self._begin(index, None, "")
        elif name and call.name and name != call.name:
            if call.arguments or call_id or index is None:
                call = self._begin(index, None, "")
            else:
                name = call.name + name
        elif (name or call.announced_again) and call.has_all_arguments():
            call.announced_again = True
            if fragment.strip():
                call = self._begin(index, call.id, call.name)

        call.id, call.name = call.id or call_id, name or call.name
        call.opaque |= {key: piece[key] for key in _WHOLE if piece.get(key) is not None}
        if fragment:
            call.arguments.append(fragment)
        self._open[index] = call
        if call.id:
            self._open["id", call.id] = call

    def _begin(self, index: Any, call_id: Any, name: str) -> _Call:
        self._calls.append(_Call(index, call_id, name))
        return self._calls[-1]


def _joined(pieces: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Join the pieces of reasoning into whole blocks, since a signature holds only for a whole block."""
    blocks = []
    for (kind, _), run in groupby(pieces, lambda piece: (piece.get("type"), piece.get("index"))):
        key = {"reasoning.text": "text", "reasoning.summary": "summary", "text": "text"}.get(str(kind))
        if key is None:
            blocks += list(run)
            continue
        block: dict[str, Any] = {}
        words: list[str] = []
        for piece in run:
            if block.get("signature") and piece.get(key) and piece.get("signature") != block["signature"]:
                blocks.append(block | {key: "".join(words)})
                block, words = {}, []
            words.append(piece.get(key) or "")
            block |= {name: value for name, value in piece.items() if value or name not in block}
        blocks.append(block | {key: "".join(words)})
    return blocks
