"""A tool's return value as text. It never fails: by now the effect has happened and must be recorded."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic_core import to_json

from durable_agent.checks import MAX_TEXT_CHARS
from durable_agent.text import storable
from durable_agent.transcript import Result


def encode(value: Any, on_object: Callable[[object], object] = id) -> Result:
    """A database refuses a value past some size, and a refused record would leave a finished effect in doubt.

    `on_object` sees each part that has no JSON form of its own.
    """
    result = _encode(value, on_object)
    return result if len(result.text) <= MAX_TEXT_CHARS else Result(excerpt(result.text, MAX_TEXT_CHARS), "text")


def excerpt(text: str, limit: int) -> str:
    """The start and the end of a longer text, with a mark between them."""
    tail = limit // 5
    mark = f"\n[excerpt: {len(text) - limit} of {len(text)} characters are left out here]\n"
    return text[: limit - tail] + mark + text[len(text) - tail :]


def _encode(value: Any, on_object: Callable[[object], object]) -> Result:
    if isinstance(value, str):
        return Result(storable(str.__str__(value)), "text")
    with suppress(Exception):
        text = to_json(value, inf_nan_mode="strings", fallback=partial(_plain, on_object)).decode()
        return Result(text, "json" if _reads_back(text) else "text")
    with suppress(Exception):
        return Result(storable(repr(value)), "text")
    return Result(f"<{type(value).__name__}>", "text")


def is_nothing(result: Result) -> bool:
    return result.text in (("null", "[]", "{}") if result.format == "json" else ("",))


def _reads_back(text: str) -> bool:
    """Python writes integers that it refuses to read, and such a result would fail every replay of its run."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _plain(on_object: Callable[[object], object], value: Any) -> Any:
    """Database rows know their columns. Other objects' attributes may be credentials, so they stay unread."""
    on_object(value)
    return value._asdict() if hasattr(value, "_asdict") else str(value)
