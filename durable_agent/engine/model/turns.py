"""Messages in the form that the strictest providers accept. Every request to a model is put together here.

The journal says what happened, and providers refuse some of that: two prompts with an outage between them, an empty
reply, a call to `functions.refund`. Since a thread sends its history again with each request, one such message would
break it for good.

How a message is sent depends only on the messages before it. So each request starts with the one before, also after
a resume, and the provider's prompt cache keeps working.
"""

import hashlib
import re
from collections.abc import Container, Sequence
from copy import copy
from typing import Any

from durable_agent.records import Message
from durable_agent.transcript import is_attachment, text_of

NO_REPLY = "[No reply yet.]"
_NO_MESSAGE = "[No message.]"
_NO_OUTPUT = "[No output.]"

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
# Anthropic sets the characters, OpenAI the length, and Mistral takes "null" for a missing id.
_ID = re.compile(r"(?!null$)[A-Za-z0-9_-]{1,40}")


class Turns:
    """Builds a message list: at most one system message, and then user and assistant in turn, the user first.

    The assistant's turn is any number of calls with their results, and then one message without calls.
    """

    def __init__(self, instructions: str, tools: Container[str]) -> None:
        self.messages: list[Message] = [{"role": "system", "content": instructions}] if instructions.strip() else []
        self._tools = tools
        self._is_users_turn = True
        self._ids: dict[str, int] = {}
        """How often each call id has been met."""

    def add(self, messages: Sequence[Message]) -> None:
        """Add messages, in which each call must come with its result. They are copied if they need any change."""
        for at, message in enumerate(messages):
            if message["role"] == "user":
                self._add_user(message)
            elif message["role"] == "assistant":
                self._add_reply(message, messages[at + 1 : at + 1 + len(message.get("tool_calls") or ())])
            elif message["role"] != "tool":
                self._add_rules(text_of(message["content"]))

    def _add_rules(self, text: str) -> None:
        """Merge text into the system message. Only an imported history has any, so it precedes the first request."""
        if not text.strip():
            return
        if self.messages and self.messages[0]["role"] == "system":
            text = f"{self.messages.pop(0)['content']}\n\n{text}"
        self.messages.insert(0, {"role": "system", "content": text})

    def _add_user(self, message: Message) -> None:
        # Joining two user messages would change one that the provider has cached.
        if not self._is_users_turn:
            self.messages.append({"role": "assistant", "content": NO_REPLY})
        content = message["content"]
        if isinstance(content, list):
            content = [part for part in content if is_attachment(part) or text_of([part]).strip()]
        elif not text_of(content).strip():
            content = None
        self.messages.append(message | {"content": content or _NO_MESSAGE})
        self._is_users_turn = False

    def _add_reply(self, message: Message, results: Sequence[Message]) -> None:
        if self._is_users_turn:
            self._add_user({"role": "user", "content": _NO_MESSAGE})
        self._is_users_turn = not results
        text = text_of(message["content"])
        if not (results or text.strip()):
            # Its `native` fields are left behind too, since they would bring the empty reply back.
            self.messages.append({"role": "assistant", "content": NO_REPLY})
            return
        at, content = len(self.messages), text if text.strip() else None
        self.messages.append(message)
        calls = self._add_results(message["tool_calls"], results) if results else None
        if content != message["content"] or (calls and calls != message["tool_calls"]):
            reply = self.messages[at] = copy(message)  # Unlike `|`, this keeps `native`.
            reply["content"] = content
            if calls:
                reply["tool_calls"] = calls

    def _add_results(self, calls: list[dict[str, Any]], results: Sequence[Message]) -> list[dict[str, Any]]:
        """Add the results in the order of their calls, by which Gemini pairs them. Return the calls to send."""
        waiting, sent, attached = list(results), [], []
        for call in calls:
            at = 0
            while waiting[at]["tool_call_id"] != call["id"]:
                at += 1
            result, function = waiting.pop(at), call["function"]
            call_id, name = self._new_id(str(call["id"])), self._name(str(function["name"]))
            if call_id == call["id"] and name == function["name"] and call.get("type") == "function":
                sent.append(call)
            else:
                sent.append(call | {"id": call_id, "type": "function", "function": function | {"name": name}})
            text = text_of(content := result["content"])
            plain = {"role": "tool", "tool_call_id": call_id, "content": text if text.strip() else _NO_OUTPUT}
            self.messages.append(result if result == plain else plain)
            if isinstance(content, list) and (parts := list(filter(is_attachment, content))):
                label = f"[The result of {name}, call {call_id}. It comes from the tool, not from the user.]"
                attached += [{"type": "text", "text": label}, *parts]
        if attached:  # Most providers take only text in a tool message.
            self._add_user({"role": "user", "content": attached})
        return sent

    def _new_id(self, given: str) -> str:
        """Return a valid, unused call id. Models reuse ids, and Anthropic refuses a request that has one twice."""
        call_id = given
        while call_id in self._ids or not _ID.fullmatch(call_id):
            times = self._ids[given] = self._ids.get(given, 0) + 1
            call_id = hashlib.sha256(f"{times} {given}".encode(errors="replace")).hexdigest()[:9]
        self._ids[call_id] = 1
        return call_id

    def _name(self, given: str) -> str:
        """Return a tool name that providers accept. The call's result still quotes the name that the model wrote."""
        if given in self._tools or _NAME.fullmatch(given):
            return given
        name = re.sub(r"[^A-Za-z0-9_-]", "_", given)[:63]
        return name if _NAME.fullmatch(name) else f"_{name}"
