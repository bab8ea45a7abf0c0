"""The words and formats that the command line and the inspector share, so that both tell the same story.

Everything here returns plain text, which may quote a user or a model. The caller escapes it for a terminal or a page.
"""

import json
from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal

from durable_agent import clock
from durable_agent.records import (
    Fate,
    Note,
    Origin,
    Question,
    Reason,
    Status,
    TimelineEntry,
    Usage,
    Wait,
    is_completion,
)
from durable_agent.text import named, shorten, to_json

_ASKS: dict[Reason, str] = {
    "unknown-outcome": "Did {tool} happen?",
    "approval": "May {tool} run?",
    "repeat": "Run {tool} a second time?",
    "undo": "May {tool} undo an effect?",
    "input": "What is the answer for {tool}?",
}
"""The heading of a question, by its reason."""

MESSAGE_CHANGES_NOTHING = "A message does not change the call. The tool never sees it; only the model does, afterwards."

UNDO_STATES = {
    "undone": "Its effect was undone.",
    "standing": "Its effect was left standing.",
    "unknown": "Nobody can tell whether its effect was undone.",
}
_FOUND: dict[Fate, str] = {
    "alive": "had lost its session, but was alive and could still finish an effect",
    "lost": "was out of touch: dead, or still able to finish an effect",
    "dead": "was found dead",
}
"""What was known of a run's process when the run was taken from it."""
EXECUTOR: dict[Fate, str] = {
    "alive": "is alive and may still act",
    "lost": "is out of touch and may still act",
    "dead": "died",
}
"""What is known of the process of an effect in flight."""

_AFTER = {"crashed": "after a crash", "failed": "after a failure", "paused": "after a pause"}


def asks(question: Question, tool: str | None = None) -> str:
    """Return the heading of a question. `tool` is text to put in place of the tool's name."""
    if is_completion(question):
        return "May the run complete without some of its steps?"
    return _ASKS[question.reason].format(tool=tool or question.tool)


def moment(when: datetime) -> str:
    return f"{when:%Y-%m-%d} {time_of_day(when)} UTC"


def time_of_day(when: datetime) -> str:
    """Format a UTC time without its date, for a row under a heading that gives the day."""
    return f"{when:%H:%M:%S}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    for unit, size, below in (("s", 1, 120), ("min", 60, 120), ("h", 3600, 48)):
        if seconds / size < below:
            return f"{round(seconds / size, 1 if seconds / size < 10 else 0):g} {unit}"
    return f"{seconds / 86_400:,.0f} d"


def ago(when: datetime) -> str:
    """Say how long ago a time was. The text changes once a minute at most, so that a live page stays still."""
    seconds = int((clock.now() - when).total_seconds())
    units = (("d", 86_400, 2), ("h", 3600, 2), ("min", 60, 1))
    return next((f"{seconds // size} {unit} ago" for unit, size, least in units if seconds >= size * least), "just now")


def dollars(amount: Decimal) -> str:
    """Format an amount to the cent, or below a dollar to three digits, so that a cheap reply does not read as free."""
    if amount >= 1:
        return f"${amount:,.2f}"
    whole, _, fraction = f"{round(amount, 2 - amount.adjusted()):f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"


def cost(used: Usage) -> str | None:
    """Format the cost of some usage, or return None if nothing was used."""
    if used.cost is None:
        return "unknown" if used.total_tokens else None
    return dollars(used.cost) if used.cost or used.total_tokens else None


def tokens(used: Usage) -> str | None:
    cached = f" ({used.cached_tokens:,} cached)" if used.cached_tokens else ""
    return f"{used.input_tokens:,} in{cached}, {used.output_tokens:,} out" if used.total_tokens else None


def awaited(wait: Wait) -> str:
    """Return the words that follow "waits" in a sentence about this wait."""
    until = wait.until and f"until {moment(wait.until)}"
    if wait.name is None:
        return str(until)
    return f"for a result named {wait.name!r}, {until or 'with no deadline'}"


def call_state(call: TimelineEntry, run: Status, *, may_act: bool = False) -> str:
    """Return one hyphenated word for how a call ended, or for where it stands given the status of its run.

    A call's own status says only what was last recorded. It stays "in-flight" when its process dies, and "waiting" when
    its run is cancelled. `may_act` says that its process is not known to be dead (see `InFlight.alive`).
    """
    if call.duplicate_of:
        return "duplicate"
    if call.category:
        return call.category
    if call.child_run_id and run == "failed":
        return "started"  # Its child has failed, and no process need have died.
    if call.status in ("in-flight", "started") and run in ("crashed", "queued", "failed") and not may_act:
        return "cut-off"
    if run == "cancelled" and call.status == "in-flight":
        return "in-flight" if may_act else "in-doubt"
    if run == "cancelled" and call.status != "in-doubt":
        return "cancelled"
    return "to-approve" if call.status == "awaiting-approval" else call.status


def story(note: Note, calls: Mapping[int, TimelineEntry] | None = None) -> list[str]:
    """Put a note into words: a line that follows the note's kind, and any lines of detail. Some kinds need none.

    `calls` are the run's entries by `seq`. With them, a note names the tool and the arguments that it is about.
    """
    data = note.data
    call, by = f"call {data.get('call')}", f" by {data['by']}" if data.get("by") else ""
    about = (calls or {}).get(data.get("call", -1))
    # A decision about changed arguments has them in its note. Any other was about those that were proposed.
    args = about and data.get("args", (about.proposed_args if note.kind == "decision" else None) or about.args)
    whole = f"{call}, {named(about.tool or '', about.step)} {shorten(to_json(args), 100)}" if about else call
    match note.kind:
        case "attempt-failed":
            after = ["It may have had its effect."] if data.get("in_doubt") else []
            return [f"#{data.get('attempt')} of {call} failed: {data.get('message')}", *after]
        case "decision":
            words = [f"{name.title()}: {data[name]}" for name in ("message", "note") if data.get(name)]
            if about and about.content and data.get("decision") in ("answer", "done"):
                words.insert(0, f"{'Answer' if data['decision'] == 'answer' else 'Result'}: {about.content}")
            return [f"{data.get('decision')}{by} on {whole} (question {data.get('question')})", *words]
        case "message":
            return [data.get("text") or "(no text)"]
        case "paused":
            numbers = list(map(str, data.get("questions", ())))
            questions = f"question{'s' * (len(numbers) > 1)} {', '.join(numbers)}"
            return [f"for a person, on {questions}" if numbers else "on a wait or a nested run"]
        case "recovered":
            return [f"The provider says that it {'happened' if data.get('happened') else 'did not happen'}: {whole}"]
        case "resumed":
            return [f"{_AFTER.get(data.get('after', ''), 'from the queue')}, in {data.get('owner')}"]
        case "crashed":
            return [f"Its process, {data.get('owner')}, {_FOUND[data.get('fate', 'lost')]}."]
        case "released":
            return [f"the key of {call}{by}, so its effect may happen again"]
        case "omission":
            return [f"Left out for the model from here on: {data['omits']}."]
        case "output":
            return [data["output"]]
        case "compaction":
            return ["The history was shortened for the model."]
    return [str(data["error"])] if data.get("error") else []


def json_fault(error: ValueError) -> str:
    """Say why `text.from_json` refused what a person typed. The parser's own words do not name the character."""
    found = error.doc[error.pos : error.pos + 1] if isinstance(error, json.JSONDecodeError) else ""
    if found and found in "\u201c\u201d\u201e\u2018\u2019\u00ab\u00bb":
        return f'{error}. It has the curly quote {found}, as a chat or a word processor writes it, where JSON needs "'
    if found == "'":
        return f"{error}. It has a single quote, where JSON needs a double one"
    if not found.isprintable() and not found.isascii():
        return f"{error}. It has the invisible character U+{ord(found):04X} there"
    return str(error)


def unix_lines(text: str) -> str:
    """Turn CRLF into LF in prose. Any other carriage return stays, to be spelled out like any control character."""
    return text.replace("\r\n", "\n")


def model_at(origin: Origin) -> str:
    return f"{origin.model} at {origin.host}" if origin.host else origin.model


def tool_changes(origin: Origin) -> str:
    named = {"added": origin.tools_added, "removed": origin.tools_removed, "altered": origin.tools_altered}
    return "; ".join(f"{verb} {', '.join(names)}" for verb, names in named.items() if names)
