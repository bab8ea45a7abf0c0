"""What a run's row says about its content, so that listing and searching never read its entries."""

import functools
import json
from collections.abc import Iterable

from durable_agent.entries import CallEntry, PromptEntry
from durable_agent.text import shorten, storable, to_json

_TITLE_CHARS = 200
_TOOL_CHARS = 100
"""Longer than any tool's name. A model may invent a name of any length."""


def title_of(prompt: PromptEntry) -> str:
    return shorten(_one_line(prompt.content.lstrip()[: 10 * _TITLE_CHARS]), _TITLE_CHARS)


def searched(run_id: str, thread_id: str | None, metadata: str, title: str) -> str:
    # Folded text has no line feed, so no match spans two of these.
    return "\n".join(map(fold, (run_id, thread_id or "", metadata, title)))


def fold(text: str) -> str:
    """Done here, because SQLite knows the case of ASCII letters only, and PostgreSQL goes by its locale."""
    return storable(_one_line(text).casefold())


def with_tools(known: str | None, calls: Iterable[CallEntry]) -> str:
    known = known or ""
    for call in calls:
        if (mark := tool_mark(call.tool)) not in known:
            known += mark
    return known


@functools.lru_cache(maxsize=1024)
def tool_mark(name: str) -> str:
    """JSON has no line feed, so one mark is never part of another."""
    return "\n" + to_json(name[:_TOOL_CHARS])


def tools_in(marks: str | None) -> list[str]:
    return [json.loads(mark) for mark in (marks or "").split("\n")[1:]]


def _one_line(text: str) -> str:
    return " ".join(text.split())
