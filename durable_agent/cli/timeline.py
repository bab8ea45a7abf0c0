"""Draws a run's history on a terminal. Every command that shows a step or a note uses this module."""

from collections.abc import Iterable, Sequence
from datetime import date, datetime
from itertools import accumulate, chain, repeat
from typing import Any, NamedTuple

import click

from durable_agent import Journal
from durable_agent.cli import origins
from durable_agent.cli.output import fold, paint, say, state, tell
from durable_agent.records import CallRef, Message, TimelineEntry
from durable_agent.text import named, plural, shorten, to_json
from durable_agent.transcript import text_of
from durable_agent.wording import UNDO_STATES, call_state, cost, duration, story, time_of_day

_LONGEST_TEXT = 200
_HISTORY_SHOWN = 20
_MARGIN = len("9999  00:00:00  empty-result  ")


class Row(NamedTuple):
    """One entry or note of a timeline, as text that is ready to draw."""

    seq: int
    at: datetime | None
    label: str
    lines: list[str]
    measures: str = ""
    origin: tuple[str, list[str]] | None = None
    """For a reply, the label and the lines that say what produced it. None if that is the same as before."""


def rows_of(journal: Journal, run_id: str, *, full: bool) -> list[Row]:
    """Return the rows of a run's entries and notes, in the journal's order."""
    entries, attempts, notes = journal.timeline(run_id), journal.attempts(run_id), journal.notes(run_id)
    said = origins.described(journal.origins(run_id), full=full)
    above = {seq: (label, _cut(lines, full)) for seq, (label, lines) in said.items()}
    rows = [row._replace(origin=above.get(row.seq)) for row in step_rows(journal, entries, full=full)]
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
        rows.append(Row(note.seq, note.at, label, _cut(story(note, calls), full), waited))
    rows.sort(key=lambda row: row.seq)
    # A call that never started has no time of its own. It is as old as the row before it, which asked for it.
    return list(accumulate(rows, lambda above, row: row._replace(at=row.at or above.at)))


def step_rows(journal: Journal, entries: Sequence[TimelineEntry], *, full: bool) -> list[Row]:
    """Return a row for each entry.

    The entries may belong to several runs. The journal is needed because the state of an open call depends on its run
    and its process.
    """
    unended = [entry for entry in entries if entry.status != "done"]
    statuses = {run_id: journal.run(run_id).status for run_id in {entry.run_id for entry in unended}}
    is_doubtful = any(entry.status == "in-flight" and statuses[entry.run_id] != "running" for entry in unended)
    in_flight = journal.overview().in_flight if is_doubtful else []
    acting = {(effect.run_id, effect.seq) for effect in in_flight if effect.alive}

    def label(entry: TimelineEntry) -> str:
        if entry.kind != "tool":
            return entry.kind
        return call_state(entry, statuses.get(entry.run_id, "completed"), may_act=(entry.run_id, entry.seq) in acting)

    return [_step(entry, label(entry), full) for entry in entries]


def _cut(lines: list[str], full: bool) -> list[str]:
    return lines if full else [shorten(line, _LONGEST_TEXT) for line in lines]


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
        if row.origin:
            word, lines = row.origin
            heads = chain([" " * (margin - 14) + state(word) + " " * (14 - len(word))], repeat(" " * margin))
            yield from map(str.__add__, heads, (part for line in lines for part in fold(line, margin)))
        body = [part for line in row.lines for part in fold(line, margin)]
        body += [paint(part, dim=True) for part in fold(row.measures, margin) if part]
        first, *rest = body or [""]
        time = time_of_day(row.at) if row.at else ""
        label = state(row.label) + " " * (12 - len(row.label))
        yield f"{row.seq:>4}  {paint(time.ljust(8), dim=True)}  {label}  {first}"
        yield from (" " * margin + line for line in rest)


def draw_history(messages: Sequence[Message], *, full: bool) -> None:
    """Print the conversation that a run was given as `history=`. Its messages have neither times nor numbers."""
    if not messages:
        return
    shown = messages if full else messages[-_HISTORY_SHOWN:]
    which = f", the last {len(shown)} of {len(messages):,} messages (--full shows all)" * (len(shown) < len(messages))
    tell(f"Imported history{which}:", dim=True)
    for message in shown:
        lines = [text] if (text := text_of(message.get("content"))) else []
        functions = [call.get("function", {}) for call in message.get("tool_calls") or ()]
        lines += [f"{function.get('name')} {function.get('arguments')}" for function in functions]
        for line in _cut(lines, full):
            tell(f"{message.get('role')}: {line}", indent=2)
    say("")


def call_text(tool: str | None, args: dict[str, Any] | None, step: str | None = None) -> str:
    return f"{named(tool or '', step)} {to_json(args or {})}"


def _step(entry: TimelineEntry, label: str, full: bool) -> Row:
    measures = [duration(entry.duration_ms / 1000) if entry.duration_ms else None]
    if entry.usage and entry.usage.total_tokens:
        measures += [
            plural(entry.usage.total_tokens, "token"),
            cost(entry.usage) if entry.usage.cost is not None else None,
        ]
    if (entry.attempts or 0) > 1:
        measures.append(f"{entry.attempts} attempts")
    lines = [entry.content or ("(calls tools)" if entry.kind == "model" else "(no text)")]
    if entry.kind == "prompt" and entry.args is not None:
        label, lines = "arguments", [to_json(entry.args)]
    if entry.kind == "tool":
        lines = [call_text(entry.tool, entry.args, entry.step)]
        if entry.proposed_args is not None:
            lines.append(f"(a person changed it from {to_json(entry.proposed_args)})")
        if entry.content:
            lines.append(f"-> {entry.content}")
    if entry.undo:
        label = "undone" if entry.undo == "undone" else label
        lines.append(UNDO_STATES[entry.undo])
    if undone := entry.undoes:
        measures.append(f"undoes {_call(undone, entry)}")
    if entry.child_run_id:
        measures.append(f"run {entry.child_run_id}")
    if original := entry.duplicate_of:
        measures.append(f"repeats {_call(original, entry)}")
    return Row(entry.seq, entry.started_at, label, _cut(lines, full), ", ".join(filter(None, measures)))


def _call(other: CallRef, seen_from: TimelineEntry) -> str:
    return f"call {other.seq}" + f" of run {other.run_id!r}" * (other.run_id != seen_from.run_id)
