"""A tool's return value as text. Encoding never fails: by now the effect has happened and must be recorded."""

import dataclasses
import json
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from io import IOBase
from typing import Any

from pydantic_core import to_json

from durable_agent.checks import MAX_DEPTH, MAX_TEXT_CHARS
from durable_agent.text import storable
from durable_agent.transcript import Result

FINISHED = frozenset((str, int, float, bool, type(None)))


def loaded(value: Any) -> Any:
    """The value with its lazy parts read, which must happen in the tool's own thread and within its deadline.

    It raises what they raise: a generator or a `map` is the rest of the tool's work.
    """
    return value if type(value) in FINISHED else _loaded(value, MAX_DEPTH, {})


def _loaded(value: Any, depth: int, seen: dict[int, Any]) -> Any:
    if not depth or id(value) in seen:
        return value
    seen[id(value)] = value  # Kept, so that no other value gets its id.
    if (parts := _parts(value)) is None:
        return _read(value, depth, seen)
    read = {name: _loaded(part, depth - 1, seen) for name, part in parts.items() if type(part) not in FINISHED}
    if all(part is parts[name] for name, part in read.items()):
        return value
    return list((parts | read).values()) if isinstance(value, list | tuple) else parts | read


def _parts(value: Any) -> dict[Any, Any] | None:
    """Not `fields.parts_of`, which would make the commands that only read a journal import pydantic."""
    if isinstance(value, dict):
        return dict.copy(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _read(value: Any, depth: int, seen: dict[int, Any]) -> Any:
    if (isinstance(value, Iterator) and hasattr(value, "fetchall")) or _is_query_set(type(value)):
        with suppress(Exception):  # A cursor may be closed or have no rows to give, and its work is done all the same.
            return list(value)
    elif isinstance(value, Iterator) and not isinstance(value, IOBase):
        return _loaded(list(value), depth, seen)
    return value


def _is_query_set(kind: type) -> bool:
    """By name, since Django may not be installed."""
    return any(base.__name__ == "QuerySet" for base in kind.__mro__)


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
    if isinstance(value, Mapping | sqlite3.Row):
        return dict(value)
    return value._asdict() if hasattr(value, "_asdict") else str(value)
