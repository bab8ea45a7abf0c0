"""Checks on what users pass in, all worded alike: the field, the rule, the value."""

import math
import reprlib

from durable_agent.errors import InvalidInputError
from durable_agent.text import storable


def require(holds: object, field: str, rule: str, value: object) -> None:
    if not holds:
        raise InvalidInputError(f"{field} must be {rule}; got {reprlib.repr(value)}.")


def is_number(value: object, at_least: float = 0) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and at_least <= value < math.inf


def is_count(value: object, at_least: int = 1) -> bool:
    return isinstance(value, int) and is_number(value, at_least)


def check_id(field: str, value: object) -> None:
    is_id = isinstance(value, str) and value.strip() and storable(value) == value
    require(is_id, field, "a string that is not blank and holds no NUL or lone surrogate (use str() for a UUID)", value)
