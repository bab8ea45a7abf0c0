"""Encodes a tool's return value as text for the journal.

Encoding never fails, because by then the effect has happened and must be recorded.
"""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import suppress
from io import IOBase
from typing import Any

from pydantic_core import to_json

from durable_agent.checks import MAX_DEPTH, MAX_TEXT_CHARS
from durable_agent.entries import Result
from durable_agent.logs import logger
from durable_agent.text import storable
from durable_agent.tools import foreign
from durable_agent.tools.plain_data import FINISHED, Converter, StandIn, hidden_fields, unreadable

log = logger(__name__)


def loaded(value: Any) -> Any:
    """Return the value with its lazy parts read, such as generators, cursors and the bodies of responses.

    This must run in the tool's own thread and within its deadline. It raises whatever an iterator raises, since a
    generator or a `map` is the rest of the tool's work.
    """
    return value if type(value) in FINISHED else _loaded(value, MAX_DEPTH, {})


def _loaded(value: Any, depth: int, seen: dict[int, Any]) -> Any:
    if not depth or id(value) in seen:
        return value
    seen[id(value)] = value  # Holding the value keeps another object from getting its id.
    if (parts := _parts(value)) is None:
        return _read(value, depth, seen)
    read = {name: _loaded(part, depth - 1, seen) for name, part in parts.items() if type(part) not in FINISHED}
    if all(part is parts[name] for name, part in read.items()):
        return value
    if isinstance(value, list | tuple):
        return list((parts | read).values())
    hidden = hidden_fields(value)
    return {name: part for name, part in (parts | read).items() if name not in hidden}


def _parts(value: Any) -> dict[Any, Any] | None:
    """Return the items of a dict, list, tuple or dataclass, or None for any other value.

    `reading.parts_of` is not used, because it would make the commands that only read a journal import pydantic.
    """
    if isinstance(value, dict):
        return dict.copy(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(type(value)) and not foreign.orm_state(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _read(value: Any, depth: int, seen: dict[int, Any]) -> Any:
    if foreign.is_query(value):
        try:
            return list(value)
        except Exception as error:  # A cursor may be closed or have no rows to give, and its work is done all the same.
            return unreadable(value, error)
    if isinstance(value, Iterator) and not isinstance(value, IOBase):
        return _loaded(list(value), depth, seen)
    return foreign.fetched(value)


def encode(value: Any, source: str = "A caller", stand_in: StandIn = lambda _: None) -> Result:
    """Return the value as a `Result`: a string as it is, and anything else as JSON where possible.

    A very long result is cut to an excerpt, because a database refuses a value past some size, and a refused record
    would leave a finished effect in doubt. `source` names who gave the value, for warnings in the log.
    """
    result = (
        Result(storable(str.__str__(value)), "text") if isinstance(value, str) else _encode(value, source, stand_in)
    )
    if len(result.text) <= MAX_TEXT_CHARS:
        return result
    log.warning("%s gave a result of %d characters, of which only an excerpt is recorded", source, len(result.text))
    return Result(excerpt(result.text, MAX_TEXT_CHARS), "text")


def excerpt(text: str, limit: int) -> str:
    """Return the start and the end of a text that is longer than `limit`, with a note of what is left out."""
    tail = limit // 5
    mark = f"\n[excerpt: {len(text) - limit} of {len(text)} characters are left out here]\n"
    return text[: limit - tail] + mark + text[len(text) - tail :]


def _encode(value: Any, source: str, stand_in: StandIn) -> Result:
    converter = Converter(stand_in)
    data = converter.data(value)
    for what, remedy in converter.missing:
        log.warning("%s gave a result with a part that could not be recorded: %s. %s", source, what, remedy)
    if isinstance(data, str) and (converter.missing or stand_in(value)):
        return Result(storable(data), "text")
    with suppress(ValueError):
        text = to_json(data, inf_nan_mode="strings").decode()
        return Result(text, "json" if _reads_back(text) else "text")
    with suppress(ValueError, RecursionError):  # pydantic refuses a lone surrogate.
        return Result(storable(repr(data)), "text")
    return _encode(unreadable(value, ValueError()), source, stand_in)


def is_nothing(result: Result) -> bool:
    """Return True if the result is None, "", [] or {}, which is the default for a tool's `is_empty`."""
    return result.text in (("null", "[]", "{}") if result.format == "json" else ("",))


def _reads_back(text: str) -> bool:
    """Return True if Python can parse the JSON.

    Python refuses to read very long integers, and such a result would fail every replay of its run.
    """
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
