"""How a run's history is drawn. Every command that shows a step or a note takes it from here."""

from collections.abc import Iterable, Sequence
from datetime import date, datetime
from typing import Any, NamedTuple

import click

from durable_agent.cli.output import fold, paint, state
from durable_agent.records import Attempt, CallRef, Note, TimelineEntry
from durable_agent.text import named, plural, shorten, to_json
from durable_agent.wording import UNDO_STATES, cost, duration, story, time_of_day

_LONGEST_TEXT = 200
_MARGIN = len("9999  00:00:00  empty-result  ")


class Row(NamedTuple):
    seq: int
    at: datetime | None
    label: str
    lines: list[str]
    measures: str = ""


def rows_of(
    entries: Sequence[TimelineEntry], attempts: Sequence[Attempt], notes: Sequence[Note], *, full: bool = False
) -> list[Row]:
    """Steps and notes, in the journal's order."""
    rows = [_step(entry) for entry in entries]
    calls = {entry.seq: entry for entry in entries}
    backed_off = {(attempt.call, attempt.number - 1) for attempt in attempts if attempt.after_backoff}
    stopped: datetime | None = None
    for note in notes:
        waited = f"after {duration((note.at - stopped).total_seconds())}" if stopped and note.kind == "resumed" else ""
        if note.kind in ("paused", "failed", "interrupted", "resumed"):
            stopped = None if note.kind == "resumed" else note.at
        if note.data.get("backoff") and (note.data["call"], note.data["attempt"]) in backed_off:
            waited = f"then a backoff of {duration(note.data['backoff'])}"
        label = "attempt" if note.kind == "attempt-failed" else note.kind
        rows.append(Row(note.seq, note.at, label, story(note, calls), waited))
    rows.sort(key=lambda row: row.seq)
    return rows if full else [row._replace(lines=[shorten(line, _LONGEST_TEXT) for line in row.lines]) for row in rows]


class Timeline:
    """Draws rows as they are given, so a live run looks like a finished one."""

    def __init__(self) -> None:
        self._day: date | None = None

    def draw(self, rows: Iterable[Row]) -> None:
        if lines := [line for row in rows for line in self._lines(row)]:
            click.echo("\n".join(line.rstrip(" ") for line in lines))

    def _lines(self, row: Row) -> Iterable[str]:
        if row.at and (self._day is None or row.at.date() > self._day):
            self._day = row.at.date()
            yield paint(f" SEQ  {self._day} (UTC)", dim=True)
        margin = _MARGIN + max(len(str(row.seq)) - 4, 0)
        body = [part for line in row.lines for part in fold(line, margin)]
        body += [paint(part, dim=True) for part in fold(row.measures, margin) if part]
        first, *rest = body or [""]
        time = time_of_day(row.at) if row.at else ""
        label = state(row.label) + " " * (12 - len(row.label))
        yield f"{row.seq:>4}  {paint(time.ljust(8), dim=True)}  {label}  {first}"
        yield from (" " * margin + line for line in rest)


def call_text(tool: str | None, args: dict[str, Any] | None, step: str | None = None) -> str:
    return f"{named(tool or '', step)} {to_json(args or {})}"


def _step(entry: TimelineEntry) -> Row:
    measures = [duration(entry.duration_ms / 1000) if entry.duration_ms else None]
    if entry.usage and entry.usage.total_tokens:
        measures += [
            plural(entry.usage.total_tokens, "token"),
            cost(entry.usage) if entry.usage.cost is not None else None,
        ]
    if (entry.attempts or 0) > 1:
        measures.append(f"{entry.attempts} attempts")
    label: str = entry.kind
    lines = [entry.content or ("(calls tools)" if entry.kind == "model" else "(no text)")]
    if entry.kind == "prompt" and entry.args is not None:
        label, lines = "arguments", [to_json(entry.args)]
    if entry.kind == "tool":
        label = (entry.category or entry.status).replace("awaiting-approval", "to-approve")
        lines = [call_text(entry.tool, entry.args, entry.step), *([f"-> {entry.content}"] if entry.content else [])]
    if entry.undo:
        label = "undone" if entry.undo == "undone" else label
        lines.append(UNDO_STATES[entry.undo])
    if undone := entry.undoes:
        measures.append(f"undoes {_call(undone, entry)}")
    if entry.child_run_id:
        measures.append(f"run {entry.child_run_id}")
    if original := entry.duplicate_of:
        label = "duplicate"
        measures.append(f"repeats {_call(original, entry)}")
    return Row(entry.seq, entry.started_at, label, lines, ", ".join(filter(None, measures)))


def _call(other: CallRef, seen_from: TimelineEntry) -> str:
    return f"call {other.seq}" + f" of run {other.run_id!r}" * (other.run_id != seen_from.run_id)
