"""Matching a search text against a call or a question.

This is done in Python and not in SQL. The databases disagree about case, and neither knows JSON's escapes or which
parts of a call are hidden from its readers.
"""

import json
import re
import unicodedata
from collections.abc import Iterator

from durable_agent import credentials, transcript
from durable_agent.checks import require
from durable_agent.entries import CallEntry
from durable_agent.journal.schema.rows import CALLS
from durable_agent.text import storable

SEARCHED = CALLS.only("run_id", "seq", "args", "proposed", "secrets", "content")
"""The columns of a call that `Search.finds` reads."""

_MOST_CHARS = 1000
_ESCAPE = r'\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt])'
_ESCAPES = re.compile(f"{_ESCAPE}(?:{_ESCAPE})*")  # With a plain "+", the scan for the first one is far slower.
_PUNCTUATION = re.compile(r'["\\/: ]')
_MOST_NESTING = 4
"""How many layers of JSON escapes are removed. A result may be JSON with a string in it that is JSON again."""


class Search:
    """A search text, which matches regardless of case, the amount of white space, and JSON escapes."""

    def __init__(self, words: list[str]) -> None:
        # The longest part without punctuation is a quick first test, since only a \u escape can hide it. A pattern
        # finds it faster than `in` does.
        self._plain = re.compile(re.escape(max(_PUNCTUATION.split(" ".join(words)), key=len)))
        # A name and its value may have been copied from JSON that is spaced otherwise.
        self._pattern = re.compile(re.sub(r'":(\\s\+)?', r'":\\s*', r"\s+".join(map(re.escape, words))))

    @classmethod
    def of(cls, typed: str | None) -> "Search | None":
        """Return the search for what a user typed, or None if that is blank."""
        is_text = typed is None or (isinstance(typed, str) and len(typed) <= _MOST_CHARS)
        require(is_text, "search", f"a string of at most {_MOST_CHARS:,} characters", typed)
        words = storable(without_case(typed or "")).split()
        return cls(words) if words else None

    def finds(self, call: CallEntry) -> bool:
        """Return whether the text occurs in the call's arguments or result, with their secrets hidden."""
        # Hiding secrets takes long, so it is done only for a call that has the text somewhere.
        if not self.is_in(call.args, call.proposed, call.content):
            return False
        content = credentials.remove(call.content, transcript.shown(call.args, call.secrets)[1])
        return self.is_in(*_shown_arguments(call), _without_marks(content or ""))

    def finds_arguments(self, call: CallEntry) -> bool:
        return self.is_in(call.args, call.proposed) and self.is_in(*_shown_arguments(call))

    def is_in(self, *texts: str | None) -> bool:
        text = "\0".join(filter(None, texts))  # No search has a NUL, so no match spans two texts.
        for _ in range(_MOST_NESTING):
            folded = without_case(text)
            has_plain_part = self._plain.search(folded)
            if has_plain_part and self._pattern.search(folded):
                return True
            if "\\" not in text or not (has_plain_part or "\\u" in text):
                break
            text, count = _ESCAPES.subn(_unescaped, text)
            if not count:
                break
        return False


def without_case(text: str) -> str:
    """Fold the case of a text. Composed and decomposed accents become equal, and Turkish i's become "i"."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", text.casefold()).replace("i\u0307", "i").replace("\u0131", "i")


def _shown_arguments(call: CallEntry) -> Iterator[str]:
    for args in filter(None, (call.args, call.proposed)):
        yield _without_marks(transcript.quoted(args, call.secrets))


def _without_marks(shown: str) -> str:
    """Remove the "[redacted]" placeholders.

    Otherwise a search for "act" would match one, but only where the secret has those letters too.
    """
    return shown.replace(credentials.REDACTED, "\0")


def _unescaped(escapes: re.Match[str]) -> str:
    return storable(json.loads(f'"{escapes[0]}"'))
