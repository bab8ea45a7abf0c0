"""Finds where two texts of prose differ, in passages that are short enough to read even if the text is one line."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

_SENTENCE_END = re.compile(r"(?<=\n)|(?<=[.!?;] )|(?<=。)")
_WORD = re.compile(r"\w+|\W")
_CONTEXT_CHARS = 60
_MOST_SENTENCES = 5000
"""The most sentences to match, which can take quadratic time. Longer texts give one passage with all their changes."""


class Passage(NamedTuple):
    """Between `before` and `after`, which both texts have, `removed` has become `added`."""

    before: str
    removed: str
    added: str
    after: str


def passages(old: str, new: str) -> list[Passage]:
    from difflib import SequenceMatcher

    olds, news = _SENTENCE_END.split(old), _SENTENCE_END.split(new)
    if max(len(olds), len(news)) > _MOST_SENTENCES:
        olds, news = [old], [new]
    found = []
    for tag, start, end, new_start, new_end in SequenceMatcher(None, olds, news).get_opcodes():
        if tag != "equal":
            # The sentences on either side show where something was added or removed.
            before, after = "".join(olds[max(start - 1, 0) : start]), "".join(olds[end : end + 1])
            found.append(_narrowed(before, "".join(olds[start:end]), "".join(news[new_start:new_end]), after))
    return [passage for passage in found if passage.removed or passage.added]


def _narrowed(before: str, old: str, new: str, after: str) -> Passage:
    olds, news = _WORD.findall(old), _WORD.findall(new)
    start = _shared(olds, news)
    end = _shared(olds[start:][::-1], news[start:][::-1])
    before, after = (before + "".join(olds[:start])).lstrip(), ("".join(olds[len(olds) - end :]) + after).rstrip()
    return Passage(
        before if len(before) <= _CONTEXT_CHARS else "…" + before[-_CONTEXT_CHARS:],
        "".join(olds[start : len(olds) - end]),
        "".join(news[start : len(news) - end]),
        after if len(after) <= _CONTEXT_CHARS else after[:_CONTEXT_CHARS] + "…",
    )


def _shared(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, first, second)))
