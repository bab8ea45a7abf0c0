"""Stored values as a person reads them."""

import json
import re
import unicodedata
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from typing import Any

from markupsafe import Markup, escape

from durable_agent import clock
from durable_agent.text import plural, printable, shorten

_NOT_PLAIN = re.compile("[^\n -~]+")
# Unicode counts these as printable, yet they draw nothing: joiners, fillers, selectors and the blank Braille cell.
_BLANK = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")


def harmless(value: object) -> object:
    """Every value on its way into a page. Escaping HTML does not stop a control character from reordering text."""
    return printable(value) if type(value) is str else "" if value is None else value


def exact(text: str) -> Markup:
    """Text that a decision rests on, with each invisible character spelled out and marked."""
    return Markup(_NOT_PLAIN.sub(_word, str(escape(text))))


def _word(found: re.Match[str]) -> str:
    shown = "".join(map(_visible, found[0]))
    # One right-to-left letter is enough to reverse the groups of digits that follow it.
    reorders = any(unicodedata.bidirectional(character) in ("R", "AL", "AN") for character in found[0])
    return f"<bdi>{shown}</bdi>" if reorders else shown


def _visible(character: str) -> str:
    if character.isprintable() and not _BLANK.match(character):
        return character
    return f'<mark title="An invisible character">U+{ord(character):04X}</mark>'


def as_json(value: object, indent: int | None = 2) -> str:
    """Quotes and escapes keep a string from passing for a number, or for several arguments."""
    return json.dumps(value, ensure_ascii=False, indent=indent)


def inline(args: dict[str, Any] | None) -> str:
    return ", ".join(f"{name}={as_json(value, None)}" for name, value in (args or {}).items())


def span(milliseconds: float | None) -> str:
    if milliseconds is None:
        return ""
    for unit, size, least in (("d", 86_400_000, 2), ("h", 3_600_000, 1), ("min", 60_000, 1), ("s", 1000, 1)):
        if milliseconds >= size * least:
            amount = milliseconds / size
            return f"{amount:,.{1 if amount < 10 else 0}f} {unit}"
    return f"{milliseconds:.0f} ms"


def ago(moment: datetime) -> Markup:
    seconds = int((clock.now() - moment).total_seconds())
    units = (("d", 86_400), ("h", 3600), ("min", 60))
    words = next((f"{seconds // size} {unit} ago" for unit, size in units if seconds >= size), "just now")
    return Markup('<time datetime="{}" title="{}">{}</time>').format(clock.stamp(moment), utc(moment), words)


def utc(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def dollars(cost: Decimal) -> str:
    return f"${cost:,.2f}" if cost >= 1 else f"${cost:.4f}"


FILTERS: dict[str, Callable[..., object]] = {
    function.__name__: function for function in (exact, as_json, inline, span, ago, utc, dollars, shorten)
} | {"counted": plural}
