"""Checks on what users pass in, all worded alike: the field, the rule, the value."""

import math
import reprlib

from durable_agent.errors import InvalidInputError
from durable_agent.text import storable

MAX_ID_BYTES = 1_000
"""The longest id. A tenant and a thread id share one index entry, which PostgreSQL limits to about 2,700 bytes."""
MAX_TEXT_CHARS = 10_000_000
"""The longest prompt, instructions, reply or result."""
MAX_JSON_CHARS = 1_000_000
"""The longest arguments of a call, metadata, or message from an operator."""
MAX_DEPTH = 100
MAX_CALLS_PER_REPLY = 1_000
_SHORT_ID = f"at most {MAX_ID_BYTES:,} bytes of UTF-8 (use a hash of a longer one)"


def require(holds: object, field: str, rule: str, value: object) -> None:
    """Raise `InvalidInputError("<field> must be <rule>; got <value>.")` unless `holds` is true."""
    if not holds:
        raise InvalidInputError(f"{field} must be {rule}; got {reprlib.repr(value)}.")


def is_number(value: object, at_least: float = 0) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and at_least <= value < math.inf


def is_count(value: object, at_least: int = 1) -> bool:
    return isinstance(value, int) and is_number(value, at_least)


def check_id(field: str, value: object) -> None:
    is_id = isinstance(value, str) and value.strip() and storable(value) == value
    require(is_id, field, "a string that is not blank and holds no NUL or lone surrogate (use str() for a UUID)", value)
    require(len(str(value).encode()) <= MAX_ID_BYTES, field, _SHORT_ID, value)


def check_size(field: str, text: str | None, limit: int) -> None:
    if text and len(text) > limit:
        raise InvalidInputError(
            f"{field} has {len(text):,} characters, and the limit is {limit:,}. "
            "Keep the bulk elsewhere and pass a reference to it."
        )


def is_too_deep(value: object) -> bool:
    """Return True if parsed JSON nests beyond the limit. It goes level by level, so it cannot overflow the stack."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nests = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not nests:
            return False
        level = [item for nest in nests for item in nest]
    return True
