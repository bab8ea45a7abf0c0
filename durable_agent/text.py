"""Text that any database, provider or terminal can take."""

import json
import re
from typing import Any

to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def from_json(text: str) -> Any:
    """Raises a `ValueError` also for NaN and 1e999, which the parser takes and JSON cannot hold."""
    try:
        value = json.loads(text)
        to_json(value)
    except RecursionError as error:
        raise ValueError(error) from None
    return value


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


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"
