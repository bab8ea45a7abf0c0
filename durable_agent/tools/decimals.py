"""Keeps every digit of a long amount.

pydantic reads a JSON number through a float, which would round it on its way to a `Decimal`. It reads a string exactly,
so such a number is put in quotes and validated again.
"""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

_LONG_NUMBER = re.compile(r"[\d.]{17}")
_STRING_OR_NUMBER = re.compile(r'"(?:[^"\\]|\\.)*+"|(-?\d[\d.eE+-]*)')


def may_be_rounded(arguments: str) -> bool:
    """Return True if the JSON may hold a number with more than the 15 digits that a float keeps."""
    return _LONG_NUMBER.search(arguments) is not None


def quote_rounded(arguments: str, values: Any) -> str:
    """Return the JSON with quotes around each number that arrived in the validated `values` as a rounded `Decimal`."""
    arrived = set(_decimals(values))

    def quote(token: re.Match[str]) -> str:
        if not token[1] or not may_be_rounded(token[1]):
            return token[0]
        rounded = Decimal(repr(float(token[1])))
        return f'"{token[1]}"' if rounded in arrived and rounded != Decimal(token[1]) else token[0]

    return _STRING_OR_NUMBER.sub(quote, arguments)


def _decimals(value: Any) -> Iterator[Decimal]:
    if isinstance(value, Decimal):
        yield value
    elif isinstance(value, Mapping | list | tuple | set | frozenset):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _decimals(item)
