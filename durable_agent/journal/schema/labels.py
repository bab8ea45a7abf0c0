"""The title, search text and tool list that a run's row keeps, so that listing and searching never read entries."""

import functools
import json
from collections.abc import Iterable

from durable_agent.entries import CallEntry, PromptEntry
from durable_agent.text import shorten, storable, to_json

_TITLE_CHARS = 200
_TOOL_CHARS = 100
"""The most characters kept of a tool's name. No real name is this long, but a model may invent one that is."""


def title_of(prompt: PromptEntry) -> str:
    return shorten(_one_line(prompt.content.lstrip()[: 10 * _TITLE_CHARS]), _TITLE_CHARS)


def searched(run_id: str, thread_id: str | None, metadata: str, title: str) -> str:
    """Return the value of a run's `search` column."""
    # Folded text has no line feed, so no match spans two of these.
    return "\n".join(map(fold, (run_id, thread_id or "", metadata, title)))


def fold(text: str) -> str:
    """Return the text on one line and without case, for searching.

    This is done in Python because SQLite knows the case of ASCII letters only, and PostgreSQL goes by its locale.
    """
    return storable(_one_line(text).casefold())


def with_tools(known: str | None, calls: Iterable[CallEntry]) -> str:
    """Return the value `known` of a run's `tools` column, with the tools of these calls added."""
    known = known or ""
    for call in calls:
        if (mark := tool_mark(call.tool)) not in known:
            known += mark
    return known


@functools.lru_cache(maxsize=1024)
def tool_mark(name: str) -> str:
    """Return a tool's item in the `tools` column: a line feed and its name as JSON, so no item contains another."""
    return "\n" + to_json(name[:_TOOL_CHARS])


def tools_in(marks: str | None) -> list[str]:
    """Return the names in a run's `tools` column."""
    return [json.loads(mark) for mark in (marks or "").split("\n")[1:]]


def _one_line(text: str) -> str:
    return " ".join(text.split())
