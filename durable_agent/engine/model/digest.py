"""The summary that stands in for the messages that a compaction leaves out.

It is built by code, because a model's summary could lose or invent a side effect.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from durable_agent import transcript
from durable_agent.entries import CallEntry, Entry
from durable_agent.text import shorten, to_json

_HEAD = (
    "[Earlier messages were left out to fit the context window. This is a record of them, not a request. "
    "Its calls ended as shown: do not repeat one that took effect or may have.]"
)


class _Said(NamedTuple):
    who: str
    text: str


class _Effect(NamedTuple):
    tool: str
    args: str
    category: str
    result: str

    def line(self, width: int) -> str:
        return f"- {self.tool}({shorten(self.args, width)}): {self.category} {to_json(shorten(self.result, width))}"


def of(entries: Sequence[Entry], kept: int, chars: int) -> str:
    """Summarise all but the last `kept` messages in about `chars` characters. Side effects get their room first."""
    items = list(_items(entries))
    items = items[: len(items) - kept]
    done = _effect_lines([item for item in items if isinstance(item, _Effect)], chars * 3 // 4)
    said = [f"- {item.who}: {to_json(shorten(item.text, 400))}" for item in items if isinstance(item, _Said)]
    # The opening often states what the whole conversation is about.
    talk = said[:1] + _last_that_fit(said[1:], chars - sum(map(len, done + said[:1])))
    sections = [["Said, in part:", *talk] if talk else [], ["Side effects:", *done] if done else []]
    return "\n".join([_HEAD, *sections[0], *sections[1]])


def effects(calls: Sequence[CallEntry], chars: int) -> list[str]:
    """Return a line for each of the calls that has a side effect, in about `chars` characters altogether."""
    return _effect_lines(list(filter(None, map(_effect, calls))), chars)


def _items(entries: Sequence[Entry]) -> Iterator[_Said | _Effect | None]:
    """Yield exactly one item for each message: None if the summary does not need it."""
    for entry in entries:
        if entry.kind == "tool":
            yield _effect(entry)
        elif entry.kind == "model":
            yield _Said("assistant", entry.content) if entry.content else None
        elif entry.kind == "prompt":
            yield from _imported(transcript.messages_of([entry]))


def _effect(call: CallEntry) -> _Effect | None:
    """Return the call as an effect, or None for a plain read.

    A duplicate counts, since it may be this thread's only sign of an effect. So does a call that was not run, which
    must not be asked for again.
    """
    if call.duplicate_of:
        return _Effect(call.tool, transcript.quoted(call.args, call.secrets), "done earlier", call.content or "")
    if call.effect or call.child or call.category in ("not-run", "unknown"):
        return _Effect(call.tool, transcript.quoted(call.args, call.secrets), call.category or "", call.content or "")
    return None


def _imported(messages: list[dict[str, Any]]) -> Iterator[_Said | _Effect | None]:
    calls: dict[str, Any] = {}
    for message in messages:
        content = message["content"] or ""
        text = content if isinstance(content, str) else " ".join(part.get("text", "[attachment]") for part in content)
        calls |= {call["id"]: call["function"] for call in message.get("tool_calls") or ()}
        if message["role"] == "tool":
            # Nothing says that a call from elsewhere was only a read.
            call = calls[message["tool_call_id"]]
            yield _Effect(call["name"], call["arguments"], "returned", text)
        else:
            yield _Said(message["role"], text) if text and message["role"] in ("user", "assistant") else None


def _effect_lines(effects: list[_Effect], chars: int) -> list[str]:
    """Account for every effect: in full, in brief, or, when there are too many even for that, by count."""
    for width in (400, 80):
        lines = [effect.line(width) for effect in effects]
        if sum(map(len, lines)) <= chars:
            return lines
    lines = [f"- {effect.tool}({shorten(effect.args, 80)}): {effect.category}" for effect in effects]
    lines = _last_that_fit(lines, chars)
    older = Counter((effect.tool, effect.category) for effect in effects[: len(effects) - len(lines)])
    return [f"- {tool}: {count} earlier calls, each {category}" for (tool, category), count in older.items()] + lines


def _last_that_fit(lines: list[str], chars: int) -> list[str]:
    at = len(lines)
    while at and (chars := chars - len(lines[at - 1])) >= 0:
        at -= 1
    return lines[at:]
