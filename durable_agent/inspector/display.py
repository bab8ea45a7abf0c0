"""The template filters, which format stored values for a person to read."""

import json
import re
import unicodedata
from collections.abc import Callable
from datetime import datetime
from typing import Any

from markupsafe import Markup, escape

from durable_agent import clock, diffs, wording
from durable_agent.records import Message
from durable_agent.text import plural, printable, shorten

_NOT_PLAIN = re.compile("[^\n -~]+")
# Unicode counts these as printable, yet they draw nothing: joiners, fillers, selectors and the blank Braille cell.
_BLANK = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")


def harmless(value: object) -> object:
    """Neutralise the control characters in a value.

    Jinja calls this for everything that it puts into a page. Escaping HTML is not enough, since it does not stop a
    control character from reordering text.
    """
    return printable(wording.unix_lines(value)) if type(value) is str else "" if value is None else value


def exact(text: str) -> Markup:
    """Escape text that a decision depends on, and spell out and mark each invisible character in it."""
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
    """Format a value as JSON, whose quotes and escapes keep a string from passing for a number or several arguments."""
    return json.dumps(value, ensure_ascii=False, indent=indent)


def inline(args: dict[str, Any] | None) -> str:
    """Format arguments on one line, as in `order="A-1", amount=15`."""
    return ", ".join(f"{name}={as_json(value, None)}" for name, value in (args or {}).items())


def said(message: Message) -> str:
    """Return a message's text, with a label for each attachment and a line for each call."""
    content = message.get("content") or []
    lines = [content] if isinstance(content, str) else [part.get("text") or f"[{part['type']}]" for part in content]
    functions = [asked["function"] for asked in message.get("tool_calls") or ()]
    return "\n".join([*lines, *(f"Calls {function['name']} {function['arguments']}" for function in functions)])


def excerpt(text: str, search: str | None, limit: int) -> tuple[str, str, str]:
    """Cut a text down to about `limit` characters around the first match of `search`.

    Return the part before the match, the match, and the part after it.
    """
    text = wording.unix_lines(text)
    if not (hit := search and re.search(re.escape(search), text, re.IGNORECASE)):
        return shorten(text, limit), "", ""
    before = text[: hit.start()] if hit.end() < limit else "…" + text[: hit.start()][-limit // 3 :]
    return before, hit[0], shorten(text[hit.end() :], max(limit - len(before) - len(hit[0]), limit // 3))


def span(milliseconds: float | None) -> str:
    return "" if milliseconds is None else wording.duration(milliseconds / 1000)


def ago(moment: datetime) -> Markup:
    return _time(moment, wording.ago(moment))


def time_of_day(moment: datetime) -> Markup:
    return _time(moment, wording.time_of_day(moment))


def _time(moment: datetime, words: str) -> Markup:
    return Markup('<time datetime="{}" title="{}">{}</time>').format(clock.stamp(moment), wording.moment(moment), words)


_OWN = (exact, as_json, inline, excerpt, span, ago, time_of_day)
_SHARED = (shorten, wording.awaited, wording.call_state, wording.cost, wording.story, wording.tokens)
FILTERS: dict[str, Callable[..., object]] = {function.__name__: function for function in (*_OWN, *_SHARED)} | {
    "counted": plural,
    "passages": diffs.passages,
    "model_at": wording.model_at,
    "tool_changes": wording.tool_changes,
    "utc": wording.moment,
    "undo_state": wording.UNDO_STATES.__getitem__,
    "executor": wording.EXECUTOR.__getitem__,
}
