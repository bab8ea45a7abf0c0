"""Leaves out of the history what a provider will not take, so that it does not fail every later request too.

An omission entry only names what to leave out of the entries before it. The journal keeps everything, and a resume or a
later run of the thread derives the same history. No message is removed, because compactions count messages.
"""

import json
import re
from collections.abc import Iterator, Sequence

from durable_agent.entries import Entry, NoteEntry
from durable_agent.errors import ContextOverflowError, ModelError, ModelRefusedError
from durable_agent.text import to_json
from durable_agent.transcript import without_attachments

# Providers have no common code for an attachment that they cannot fetch, decode or show to this model.
_ABOUT_ATTACHMENTS = re.compile(
    r"(?<![a-z])(image|picture|audio|file|pdf|document\b|attachment|media|mime|vision|multi-?modal|download|fetch)",
    re.IGNORECASE,
)
_ABOUT_THE_REQUEST = re.compile(r"\b(400|415|422|bad request|invalid|unsupported|not support)", re.IGNORECASE)
_REFUSED = "is left out, because the provider refused to reply to it."


def _omission(what: str) -> NoteEntry:
    return NoteEntry("omission", to_json({"omits": what}))


REFUSAL = _omission("refused messages")
"""The omission that keeps from later runs the prompts and results that a refused request was the first to hold."""


def is_rejection(error: ModelError) -> bool:
    """Return True if the provider may have found the request itself invalid."""
    return not (error.transient or isinstance(error, ContextOverflowError | ModelRefusedError))


def remedies(entries: Sequence[Entry], error: ModelError) -> Iterator[NoteEntry]:
    """Yield the omissions that might get a rejected request accepted, the smallest loss first.

    A tool's attachment that no reply has followed is suspect in any invalid request. The others were accepted once.
    """
    if _ABOUT_ATTACHMENTS.search(str(error)):
        suspects = ["new attachments", "links", "attachments"]
    else:
        suspects = ["new attachments"] if _ABOUT_THE_REQUEST.search(str(error)) else []
    tried = [applied(entries)]
    for what in suspects:
        if (remaining := applied([*entries, _omission(what)])[:-1]) not in tried:
            tried.append(remaining)
            yield _omission(what)


def applied(entries: Sequence[Entry]) -> list[Entry]:
    """Return the entries with their omissions applied. The last run among them is the one that asks the model."""
    shown = list(entries)
    for at in [at for at, entry in enumerate(entries) if entry.kind == "omission"]:
        what = json.loads(entries[at].data or "")["omits"]
        unanswered = next((n + 1 for n in reversed(range(at)) if entries[n].kind == "model"), 0)
        if what == "refused messages":
            if _ended_unanswered(entries, at):
                shown[unanswered:at] = map(_withheld, shown[unanswered:at])
            continue
        prompt = next(n for n in reversed(range(at)) if entries[n].seq == 1)
        for n in range(unanswered if what == "new attachments" else 0, at):
            # A run must not answer without what it was asked about. Only a link that worked and has expired may go.
            if n != prompt:
                shown[n] = without_attachments(shown[n], only_links=what == "links")
            elif prompt < unanswered:
                shown[n] = without_attachments(shown[n], only_links=True)
    return shown


def _ended_unanswered(entries: Sequence[Entry], at: int) -> bool:
    """Return True if the next run starts before this one has another reply. Resuming this run omits nothing."""
    following = (entries[n] for n in range(at, len(entries)))
    return next((entry.seq == 1 for entry in following if entry.seq == 1 or entry.kind == "model"), False)


def _withheld(entry: Entry) -> Entry:
    if entry.kind == "prompt":
        history = json.loads(entry.data or "{}").get("history", [])
        return entry._replace(content=f"[This message {_REFUSED}]", data=to_json({"history": history}))
    # The model must still learn how a call ended. The other outcomes are in the engine's own words.
    if entry.kind == "tool" and entry.category in ("ok", "permanent", "transient"):
        ending = "succeeded" if entry.category == "ok" else "failed"
        words = f"[{entry.category}] The call {ending}. Its result {_REFUSED}"
        return entry._replace(content=words, data=None)
    return entry
