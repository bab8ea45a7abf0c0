"""The history that the model is sent, and its compaction: shortening it to fit the context window.

A compaction entry holds three numbers and no text. The shorter history is derived from them and the entries before it,
so a resume sees the same one and there is no copy to erase. *Pinned* messages are never compacted.
"""

import json
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from durable_agent import transcript
from durable_agent.engine.limits import Limits
from durable_agent.engine.model import digest, omissions
from durable_agent.engine.model.turns import Turns
from durable_agent.entries import Entry, NoteEntry
from durable_agent.errors import ModelError
from durable_agent.models.sizes import chars_of
from durable_agent.records import Message
from durable_agent.text import to_json
from durable_agent.tools.results import excerpt

_LEAST_RESULT_CHARS = 200


class _Cut(NamedTuple):
    """The three numbers of a compaction entry."""

    keep: int
    """How many of the last messages stay."""
    result_chars: int
    """The length to which each remaining tool result is cut."""
    digest_chars: int
    """The length of the summary that replaces the other messages."""


class History:
    """Builds messages from the thread's `earlier` runs and from `entries`, a list that the loop keeps adding to."""

    def __init__(self, earlier: Sequence[Entry], entries: list[Entry], limits: Limits, tools: Container[str]) -> None:
        self._earlier, self._entries, self._limits, self._tools = earlier, entries, limits, tools
        self._messages: list[Message] = []
        self._turns: Turns | None = None
        self._pinned_chars: int | None = None
        self._told = self._sent = self._measured = self._chars = 0

    def request(self, instructions: str) -> list[Message]:
        """Return the messages to send. Only those that are new since the last request cost any work."""
        messages = self._current()
        if not self._turns:
            self._turns, self._sent = Turns(instructions, self._tools), 0
        self._turns.add(messages[self._sent :])
        self._sent = len(messages)
        return self._turns.messages.copy()

    def remedies(self, error: ModelError) -> Iterator[tuple[NoteEntry, "History"]]:
        """Yield omissions to try after the provider has rejected a request, each with the history that it leaves."""
        for omission in omissions.remedies([*self._earlier, *self._entries], error):
            yield omission, History(self._earlier, [*self._entries, omission], self._limits, self._tools)

    def _current(self) -> list[Message]:
        """Return the messages, brought up to date with the entries. Every call must have ended."""
        new = self._entries[self._told :]
        if not self._told or any(entry.kind in ("compaction", "omission") for entry in new):
            self._messages, self._measured, self._chars = self._view(self._everything()), 0, 0
            self._turns = self._pinned_chars = None
        else:
            self._messages += transcript.messages_of(new, self._limits.abridge)
        self._told = len(self._entries)
        return self._messages

    def _everything(self) -> list[Entry]:
        return omissions.applied([*self._earlier, *self._entries])

    def chars(self) -> int:
        messages = self._current()
        self._chars += sum(map(chars_of, messages[self._measured :]))
        self._measured = len(messages)
        return self._chars

    @property
    def pinned_chars(self) -> int:
        """The part of `chars` that no compaction can take away."""
        self._current()
        if self._pinned_chars is None:
            entries = self._everything()[: len(self._earlier) + 1]
            messages = transcript.messages_of(entries)
            self._pinned_chars = sum(chars_of(messages[n]) for n in _pinned(entries, messages))
        return self._pinned_chars

    def last_request(self) -> tuple[int, int] | None:
        """Return the size of the last recorded request: its characters of history, and its reported input tokens."""
        everything = self._everything()
        for at, entry in reversed(list(enumerate(everything))):
            if entry.kind == "model" and entry.input_tokens:
                return sum(map(chars_of, self._view(everything[:at]))), entry.input_tokens
        return None

    def compaction(self, chars: int) -> NoteEntry | None:
        """Return an entry that cuts the unpinned history to about `chars`, or None if it cannot get much shorter."""
        everything = self._everything()
        messages = transcript.messages_of(everything, self._limits.abridge)
        loose = self.chars() - self.pinned_chars
        pinned = _pinned(everything, messages)
        cut = _choose([0 if n in pinned else chars_of(message) for n, message in enumerate(messages)], messages, chars)
        if sum(map(chars_of, self._compacted(everything, cut))) - self.pinned_chars >= 0.9 * loose:
            return None
        return NoteEntry("compaction", to_json(cut._asdict()))

    def _view(self, entries: list[Entry]) -> list[Message]:
        at = _compaction_in_force(entries)
        if at is None:
            return transcript.messages_of(entries, self._limits.abridge)
        compacted = self._compacted(entries[:at], _Cut(**json.loads(entries[at].data or "")))
        return compacted + transcript.messages_of(entries[at:], self._limits.abridge)

    def _compacted(self, entries: list[Entry], cut: _Cut) -> list[Message]:
        limit = min(cut.result_chars, self._limits.max_result_chars or cut.result_chars)

        def abridge(observation: str) -> str:
            return observation if len(observation) <= limit else excerpt(observation, limit)

        def fitted(entry: Entry) -> Entry:
            """Leave out a result's attachments if they are over its share, since they cannot be cut."""
            is_over = entry.kind == "tool" and entry.data and _result_chars(entry) > cut.result_chars
            return transcript.without_attachments(entry) if is_over else entry

        messages = transcript.messages_of(map(fitted, entries), abridge)
        at = max(len(messages) - cut.keep, 0)
        while 0 < at < len(messages) and messages[at]["role"] == "tool":
            at -= 1  # An earlier run has grown since. A result stays with its call.
        if at == 0:
            return messages
        stays = [messages[n] for n in sorted(_pinned(entries, messages)) if n < at]
        summary = digest.of(entries, len(messages) - at, cut.digest_chars)
        return [*stays, {"role": "user", "content": summary}, *messages[at:]]


def _result_chars(call: Entry) -> int:
    return chars_of(transcript.messages_of([call])[0])


def undoing(compactions: int) -> NoteEntry:
    """Return an entry that takes back the last so many compactions."""
    return NoteEntry("compaction", to_json({"undoes": compactions}))


def _compaction_in_force(entries: list[Entry]) -> int | None:
    undone = 0
    for at in reversed(range(len(entries))):
        if entries[at].kind == "compaction":
            undone += json.loads(entries[at].data or "").get("undoes", -1)
            if undone < 0:
                return at
    return None


def _pinned(entries: list[Entry], messages: list[Message]) -> set[int]:
    """Return the indexes of the messages that stay word for word: the run's prompt, and imported system messages."""
    prompt = max(n for n, entry in enumerate(entries) if entry.seq == 1)
    rules = (n for n, message in enumerate(messages) if message["role"] in ("system", "developer"))
    return {len(transcript.messages_of(entries[: prompt + 1])) - 1, *rules}


def _choose(sizes: list[int], messages: list[Message], chars: int) -> _Cut:
    """Give a third of `chars` to the digest, and the rest to as many of the last replies and their results as fit."""
    room = chars * 2 // 3
    last_results = next(n for n, message in enumerate(reversed(messages)) if message["role"] != "tool")
    result_chars = max(room // 2 // max(last_results, 1), _LEAST_RESULT_CHARS)
    keep, used = 0 if last_results else 1, 0
    for count, message in enumerate(reversed(messages), 1):
        is_result = message["role"] == "tool"
        used += min(sizes[-count], result_chars) if is_result else sizes[-count]
        if used > room:
            break
        keep = keep if is_result else count
    return _Cut(keep, result_chars, chars - room)
