"""Small helpers for JSON, and for text that any database, provider or terminal can take."""

import json
import math
import re
from collections import Counter
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def from_json(text: str) -> Any:
    """Read JSON that a person typed, and lose none of it. A number that a float would round becomes a string.

    Raises a `ValueError` also for a name that an object has twice, and for NaN and 1e999, which JSON cannot hold.
    """
    try:
        value = json.loads(text, parse_float=_unrounded, object_pairs_hook=without_repeats)
        to_json(value)
    except RecursionError as error:
        raise ValueError(error) from None
    return value


def _unrounded(digits: str) -> float | str:
    number = float(digits)
    with suppress(InvalidOperation):  # Decimal refuses an exponent of 19 digits.
        if math.isinf(number) or Decimal(repr(number)) == Decimal(digits):
            return number
    return digits


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object from its pairs. Raise `ValueError` if a name occurs twice."""
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{name!r} is given {count} times")
    return dict(pairs)


def storable(text: str) -> str:
    """Spell out lone surrogates, which UTF-8 lacks, and NUL, which PostgreSQL refuses.

    Both become JSON's own escapes, so JSON text keeps its value.
    """
    if not text.isascii():
        text = text.encode(errors="backslashreplace").decode()
    return text.replace("\x00", "\\u0000")


def printable(text: str) -> str:
    """Spell out what a terminal would obey instead of showing. Tabs and line feeds stay."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def plural(number: int, noun: str = "") -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}" if noun else f"{number:,}"


def named(tool: str, step: str | None) -> str:
    """Name a call in a line of text. The quotes keep a step's name from passing for a tool, or for another line."""
    return tool if step is None else f"step {shorten(step, 80)!r}: {tool}"


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"
