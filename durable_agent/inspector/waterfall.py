"""Lays out a run's entries, attempts and notes as rows of bars on one time axis. Nothing here does I/O."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import pairwise
from typing import Literal, NamedTuple

from durable_agent.records import Attempt, Note, TimelineEntry

Kind = Literal["model", "tool", "failed", "backoff", "doubt", "wait", "crash", "mark"]
_WORKING = ("model", "tool", "failed", "backoff", "doubt")
_ENDINGS: dict[str, Kind] = {"returned": "tool", "failed": "failed", "in-doubt": "doubt"}


class Bar(NamedTuple):
    """A stretch of time in a row. `start` and `end` are POSIX timestamps."""

    kind: Kind
    start: float
    end: float


class Row(NamedTuple):
    """One row of the timeline: either an entry with its failed attempts, or a note."""

    seq: int
    bars: list[Bar]
    entry: TimelineEntry | None = None
    failures: Sequence[Note] = ()
    note: Note | None = None
    at: datetime | None = None

    @property
    def milliseconds(self) -> float | None:
        timed = [bar for bar in self.bars if bar.end > bar.start or bar.kind in ("model", "tool")]
        return sum(bar.end - bar.start for bar in timed) * 1000 if timed else None


def rows(
    entries: Sequence[TimelineEntry], attempts: Sequence[Attempt], notes: Sequence[Note], now: datetime | None
) -> list[Row]:
    """Return a run's rows in the journal's order.

    A failed attempt is drawn in its call's row, and any other note in a row of its own. `now` is None unless the run is
    running.
    """
    tried: dict[int, list[Attempt]] = defaultdict(list)
    for attempt in attempts:
        tried[attempt.call].append(attempt)
    failures: dict[int, list[Note]] = defaultdict(list)
    for note in notes:
        if note.kind == "attempt-failed":
            failures[note.data["call"]].append(note)
    made = [
        Row(entry.seq, list(_bars(entry, tried[entry.seq], failures[entry.seq], now)), entry, failures[entry.seq])
        for entry in entries
    ]
    made += [Row(note.seq, [], note=note) for note in notes if note.kind != "attempt-failed"]
    made.sort(key=lambda row: row.seq)
    at = None
    for place, row in enumerate(made):
        # A call that never started has no time of its own, so it takes that of the row before it.
        at = (row.note.at if row.note else row.entry and row.entry.started_at) or at
        made[place] = row._replace(at=at)

    resumes = [note.at.timestamp() for note in notes if note.kind == "resumed"]
    moments = sorted(moment for row in made for bar in row.bars for moment in (bar.start, bar.end))
    for row in made:
        if row.note:
            row.bars.append(_note_bar(row.note, resumes, moments))
    return made


def _bars(entry: TimelineEntry, attempts: list[Attempt], failures: list[Note], now: datetime | None) -> Iterator[Bar]:
    if entry.kind != "tool" and entry.started_at:
        start = entry.started_at.timestamp()
        yield Bar("model" if entry.kind == "model" else "mark", start, start + (entry.duration_ms or 0) / 1000)
    end = 0.0
    for attempt in attempts:
        start = attempt.started_at.timestamp()
        if attempt.after_backoff and 0 < end < start:
            yield Bar("backoff", end, start)
        end = start + (attempt.duration_ms or 0) / 1000
        if attempt.ending:
            yield Bar(_ENDINGS[attempt.ending], start, end)
        elif now and attempt is attempts[-1] and entry.status in ("in-flight", "started"):
            yield Bar("tool", start, max(start, now.timestamp()))
        else:  # A sub-agent that has stopped is in no doubt, since its own run says how far it is.
            yield Bar("wait" if entry.child_run_id else "doubt", start, start)
    last = failures[-1].data if failures else {}
    if now and attempts and last.get("backoff") and last["attempt"] == attempts[-1].number:
        # The attempt that will follow this backoff has no row yet.
        yield Bar("backoff", end, max(end, min(end + last["backoff"], now.timestamp())))
    elif attempts and entry.status == "waiting":
        yield Bar("wait", end, end)


def _note_bar(note: Note, resumes: list[float], moments: list[float]) -> Bar:
    at = note.at.timestamp()
    if note.kind == "paused" and (later := resumes[bisect_right(resumes, at) :]):
        return Bar("wait", at, later[0])
    if note.kind == "crashed" or (note.kind == "resumed" and note.data.get("after") == "crashed"):
        # Nobody records the moment of a crash, so the bar starts at the last sign of life.
        before = bisect_right(moments, at - 0.001)
        return Bar("crash", moments[before - 1] if before else at, at)
    return Bar("mark", at, at)


class Scale:
    """Places moments on the axis. Idle stretches are cut short, or a night's wait would flatten every other bar."""

    def __init__(self, shown: Sequence[Row]) -> None:
        changes: dict[float, int] = defaultdict(int)
        for row in shown:
            for bar in row.bars:
                changes[bar.start] += bar.kind in _WORKING
                changes[bar.end] -= bar.kind in _WORKING
        moments, active, stretches = sorted(changes), 0, []
        for start, end in pairwise(moments):
            active += changes[start]
            stretches.append((end - start, active > 0))
        longest_idle = max(sum(length for length, busy in stretches if busy) / 8, 0.005)
        places = [0.0]
        for length, busy in stretches:
            places.append(places[-1] + (length if busy else min(length, longest_idle)))
        self._percent = {moment: 99 * place / (places[-1] or 1) for moment, place in zip(moments, places, strict=False)}
        self.milliseconds = (moments[-1] - moments[0]) * 1000 if moments else 0

    def place(self, bar: Bar) -> tuple[str, str]:
        """Return the x and the width of a bar's rectangle, as percentages. The width is always enough to see."""
        x = self._percent[bar.start]
        return f"{x:.2f}%", f"{max(self._percent[bar.end] - x, 0.8):.2f}%"
