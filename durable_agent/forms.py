"""Turns plain data into text that can be compared, in an exact form and a loose one, and hashes that text.

The exact form says whether two calls ask for the same effect, and the loose form whether they may. Journals hold these
hashes and providers have seen some of them, so nothing here can change without a migration.
"""

import functools
import hashlib
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

CLASS = "\0class"
"""The key under which plain data holds the name of the class that it was read from."""

_NUMBER = re.compile(r"[+-]?((\d{1,3}(,\d{3})+|\d+)(\.\d*)?|\.\d+)(e[+-]?\d{1,4})?")
_DASHES = re.compile("[\u058a\u05be\u2010-\u2015\u2043\u2212\u2e3a\u2e3b]")


def exact(data: Any) -> str:
    """Return text that is equal for two values exactly when they are the same.

    The order of an object's keys, Unicode normalisation, and `80` against `80.00` make no difference.
    """
    if isinstance(data, str):
        return sized("s", unicodedata.normalize("NFC", data))
    if isinstance(data, dict):
        return of_fields([_exact_name(name) + exact(part) for name, part in data.items()])
    if isinstance(data, list):
        return sized("l", "".join(map(exact, data)))
    return f"{data};" if data is None or isinstance(data, bool) else _number(data)


def loose(data: Any) -> str:
    """Return text that is equal for two values that a model may have meant as one. It is empty for a blank value.

    Beyond what `exact` ignores, it ignores letter case, outer white space, kinds of dash, the order of lists, whether a
    number is written as text, and parts that are null, blank or left out.
    """
    if isinstance(data, str):
        text = data if data.isascii() else _DASHES.sub("-", unicodedata.normalize("NFKC", data))
        text = text.strip().casefold()
        return _number(Decimal(text.replace(",", ""))) if _NUMBER.fullmatch(text) else text and sized("s", text)
    if isinstance(data, dict):
        fields = "".join(sorted([loose_field(name, part) for name, part in data.items()]))
        return fields and sized("o", fields)
    if isinstance(data, list):
        items = "".join(sorted(map(loose, data)))
        return items and sized("l", items)
    return "" if data is None else loose(str(data)) if isinstance(data, bool) else _number(data)


def loose_field(name: str, part: Any) -> str:
    form = "" if name == CLASS else loose(part)
    return form and _loose_name(name) + form


_exact_name = functools.lru_cache(maxsize=1024)(exact)


@functools.lru_cache(maxsize=1024)
def _loose_name(name: str) -> str:
    return sized("k", name.casefold())


def of_fields(fields: Iterable[str]) -> str:
    return sized("o", "".join(sorted(fields)))


def sized(tag: str, text: str) -> str:
    """Put a tag and the length before the text, so that no part of a form can pass for another."""
    return f"{tag}{len(text)}:{text}"


@functools.lru_cache(maxsize=256)
def scope(tenant: str | None, window: str, within: str | None, tool: str) -> str:
    """Name a group of calls that are compared with each other. `within` is the run or thread of the window."""
    return "".join("-" if part is None else sized("s", part) for part in (tenant, window, within, tool))


def key(scope: str, form: str) -> str:
    """Return the name of an effect, from which the provider's idempotency key is made."""
    return _sha256(scope + sized("s", form)).hex()


def mark(scope: str, loose_form: str) -> int:
    """Return the number under which the journal finds the effects that resemble a call."""
    return int.from_bytes(_sha256(scope + loose_form)[:8], signed=True)


def digest(form: str) -> str:
    return _sha256(form)[:12].hex()


def _sha256(text: str) -> bytes:
    return hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest()


def _number(value: int | float | Decimal) -> str:
    if type(value) is int:
        digits, exponent = str(value), 0
    else:
        number = Decimal(float.__repr__(value)) if isinstance(value, float) else Decimal(value)
        sign, numerals, power = number.as_tuple()
        if not isinstance(power, int):
            return sized("n", str(number))
        digits, exponent = "-" * sign + "".join(map(str, numerals)), power
    # Decimal.normalize() would round to the context's precision.
    significant = digits.rstrip("0")
    return sized("n", "0" if value == 0 else f"{significant}e{exponent + len(digits) - len(significant)}")
