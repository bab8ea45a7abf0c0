"""Reads the arguments of a call, in whatever form a model provider sends them, as the text of a JSON object."""

import json
from typing import Any, NoReturn

from durable_agent.checks import MAX_DEPTH, MAX_JSON_CHARS, is_too_deep
from durable_agent.text import shorten, storable, to_json

_TOO_DEEP = f"The arguments are nested more than {MAX_DEPTH} levels deep. Send a flatter value."


def refuse_constant(constant: str) -> NoReturn:
    """Reject `NaN` and `Infinity`, which Python's JSON decoder accepts by default."""
    raise ValueError(f"{constant} is not JSON")


_decode = json.JSONDecoder(parse_constant=refuse_constant).decode


def read_arguments(sent: Any) -> tuple[str, str | None]:
    """Return the arguments as the text of a JSON object and None, or "{}" and a message that says what is wrong.

    Broken JSON is never repaired, since a guess could move the wrong amount. It is not kept as the arguments either,
    because model providers refuse a history that holds it.
    """
    try:
        text = sent if isinstance(sent, str) else to_json(sent)
        if len(text) > MAX_JSON_CHARS:
            return "{}", f"The arguments have {len(text):,} characters, and the limit is {MAX_JSON_CHARS:,}. Send less."
        may_be_deep = len(text) > 2 * MAX_DEPTH
        value = sent if isinstance(sent, dict) and not may_be_deep else _decode(text.strip() or "null")
        if isinstance(value, str):  # Some model providers encode the JSON twice.
            text = value
            value = _decode(text.strip() or "null")
    except RecursionError:
        return "{}", _TOO_DEEP
    except (ValueError, TypeError) as error:
        return "{}", _quote(f"The arguments are not valid JSON ({error})", sent)
    if value is None:
        return "{}", None
    if not isinstance(value, dict):
        return "{}", _quote("The arguments must be a JSON object", sent)
    if may_be_deep and is_too_deep(value):
        return "{}", _TOO_DEEP
    return storable(text), None


def _quote(problem: str, sent: Any) -> str:
    return f"{problem}: {shorten(sent, 200)!r}." if isinstance(sent, str) else f"{problem}."
