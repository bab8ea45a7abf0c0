"""The history that the model is sent, and its compaction.

A compaction entry holds three numbers and no text. The shorter history is derived from them and the entries
before it, so a resume sees the same one and there is no copy to erase.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

from durable_agent import transcript
from durable_agent.engine import digest
from durable_agent.engine.limits import Limits
from durable_agent.records import Message
from durable_agent.text import to_json
from durable_agent.tools.results import excerpt
from durable_agent.transcript import Entry

_ATTACHMENT_CHARS = 4000
_OVERHEAD_CHARS = 16
_LEAST_RESULT_CHARS = 200


class _Cut(NamedTuple):
    keep: int
    """How many of the last messages stay."""
    result_chars: int
    digest_chars: int


class History:
    """`entries` is the run's own list, which the loop goes on adding to."""

    def __init__(self, earlier: Sequence[Entry], entries: list[Entry], limits: Limits) -> None:
        self._earlier, self._entries, self._limits = earlier, entries, limits
        self._messages: list[Message] = []
        self._told: int | None = None
        self._measured = self._chars = 0

    def messages(self) -> list[Message]:
        """Every call must have ended."""
        if self._told is None or self._entries[-1].kind == "compaction":
            self._messages, self._measured, self._chars = self._view([*self._earlier, *self._entries]), 0, 0
        else:
            self._messages += transcript.messages_of(self._entries[self._told :], self._limits.abridge)
        self._told = len(self._entries)
        return self._messages

    def chars(self) -> int:
        messages = self.messages()
        self._chars += sum(map(_size, messages[self._measured :]))
        self._measured = len(messages)
        return self._chars

    def compaction(self, chars: int) -> Entry | None:
        """An entry that brings the history down to about `chars`, or None if it cannot get much shorter."""
        everything = [*self._earlier, *self._entries]
        cut = _choose(transcript.messages_of(everything, self._limits.abridge), chars)
        if sum(map(_size, self._compacted(everything, cut))) > 0.9 * self.chars():
            return None
        return Entry(0, "compaction", data=to_json(cut._asdict()))

    def _view(self, entries: list[Entry]) -> list[Message]:
        at = next((n for n in reversed(range(len(entries))) if entries[n].kind == "compaction"), None)
        if at is None:
            return transcript.messages_of(entries, self._limits.abridge)
        compacted = self._compacted(entries[:at], _Cut(**json.loads(entries[at].data or "")))
        return compacted + transcript.messages_of(entries[at:], self._limits.abridge)

    def _compacted(self, entries: list[Entry], cut: _Cut) -> list[Message]:
        limit = min(cut.result_chars, self._limits.max_result_chars or cut.result_chars)

        def abridge(observation: str) -> str:
            return observation if len(observation) <= limit else excerpt(observation, limit)

        messages = transcript.messages_of(entries, abridge)
        at = max(len(messages) - cut.keep, 0)
        while 0 < at < len(messages) and messages[at]["role"] == "tool":
            at -= 1  # An earlier run has grown since. A result stays with its call.
        if at == 0:
            return messages
        # What the run is for stays word for word, and so do the system messages of an imported history.
        prompt = max(n for n, entry in enumerate(entries) if entry.seq == 1)
        prompt_at = len(transcript.messages_of(entries[: prompt + 1])) - 1
        stays = [m for n, m in enumerate(messages[:at]) if n == prompt_at or m["role"] in ("system", "developer")]
        summary = digest.of(entries, len(messages) - at, cut.digest_chars)
        return [*stays, {"role": "user", "content": summary}, *messages[at:]]


def _choose(messages: list[Message], chars: int) -> _Cut:
    """A third for the digest, and the rest for as many of the last replies as fit, with their results."""
    room = chars * 2 // 3
    last_results = next(n for n, message in enumerate(reversed(messages)) if message["role"] != "tool")
    result_chars = max(room // 2 // max(last_results, 1), _LEAST_RESULT_CHARS)
    keep, used = 0 if last_results else 1, 0
    for count, message in enumerate(reversed(messages), 1):
        is_result = message["role"] == "tool"
        used += min(_size(message), result_chars) if is_result else _size(message)
        if used > room:
            break
        keep = keep if is_result else count
    return _Cut(keep, result_chars, chars - room)


def _size(message: Message) -> int:
    content = message["content"] or ""
    if not isinstance(content, str):
        size = sum(len(part["text"]) if "text" in part else _ATTACHMENT_CHARS for part in content)
    else:
        size = len(content)
    calls = (call["function"] for call in message.get("tool_calls") or ())
    return size + _OVERHEAD_CHARS + sum(len(call["name"]) + len(call["arguments"]) + _OVERHEAD_CHARS for call in calls)
