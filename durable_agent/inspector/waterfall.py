"""A run's entries and notes as rows of bars on one time axis. No I/O."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import pairwise
from typing import Literal, NamedTuple

from durable_agent.records import Note, TimelineEntry

Kind = Literal["model", "tool", "failed", "backoff", "doubt", "wait", "crash", "mark"]
_WORKING = ("model", "tool", "failed", "backoff", "doubt")


class Bar(NamedTuple):
    kind: Kind
    start: float
    end: float


class Row(NamedTuple):
    seq: int
    bars: list[Bar]
    entry: TimelineEntry | None = None
    failures: Sequence[Note] = ()
    note: Note | None = None

    @property
    def milliseconds(self) -> float | None:
        timed = [bar for bar in self.bars if bar.end > bar.start or bar.kind in ("model", "tool")]
        return sum(bar.end - bar.start for bar in timed) * 1000 if timed else None


def rows(entries: Sequence[TimelineEntry], notes: Sequence[Note], running: bool, now: datetime) -> list[Row]:
    """A failed attempt is drawn in its call's row. Every other note has a row of its own."""
    about: dict[int, list[Note]] = defaultdict(list)
    for note in notes:
        about[note.data.get("call", 0)].append(note)
    resumes = [note.at.timestamp() for note in notes if note.kind == "resumed"]
    made = []
    for entry in entries:
        failures = [note for note in about[entry.seq] if note.kind == "attempt-failed"]
        bars = _bars(entry, about[entry.seq], resumes, now.timestamp() if running else None)
        made.append(Row(entry.seq, list(bars), entry, failures))
    made += [Row(note.seq, [], note=note) for note in notes if note.kind != "attempt-failed"]
    made.sort(key=lambda row: row.seq)

    moments = sorted(moment for row in made for bar in row.bars for moment in (bar.start, bar.end))
    for row in made:
        if row.note:
            row.bars.append(_note_bar(row.note, resumes, moments))
    return made


def _bars(entry: TimelineEntry, notes: list[Note], resumes: list[float], now: float | None) -> Iterator[Bar]:
    if not entry.started_at:
        return
    start = entry.started_at.timestamp()
    if entry.kind != "tool":
        yield Bar("model" if entry.kind == "model" else "mark", start, start + (entry.duration_ms or 0) / 1000)
        return
    if entry.child_run_id and not entry.category:  # It is in no doubt: its own run says how far it is.
        yield Bar("tool", start, max(start, now)) if now else Bar("wait", start, start)
        return
    failed, planned = 0, 1
    for failure in (note for note in notes if note.kind == "attempt-failed"):
        start, failed = failure.at.timestamp(), failure.data["attempt"]
        took = (failure.data.get("duration_ms") or 0) / 1000
        yield Bar("doubt" if failure.data.get("in_doubt") else "failed", start - took, start)
        end = start + (failure.data.get("backoff") or 0)
        followed = failed < (entry.attempts or 0) or (now and entry.status != "done")
        if end > start and followed:
            yield Bar("backoff", start, min(end, now or end))
            start, planned = end, failed + 1
    if failed == entry.attempts:
        return
    if entry.attempts != planned:
        if not failed and not entry.child_run_id:
            yield Bar("doubt", start, start)
        # Only the first attempt's start is journaled. One that follows no backoff follows a resume.
        known = max([start, *(note.at.timestamp() for note in notes if note.kind == "decision")])
        start = next(iter(resumes[bisect_left(resumes, known) :]), start)
    if entry.duration_ms is not None:
        yield Bar("tool", start, start + entry.duration_ms / 1000)
    elif now and entry.status in ("in-flight", "started"):
        yield Bar("tool", start, max(start, now))
    else:
        # A call that parked its run has no duration either, but it ends without anybody settling it.
        settled = entry.duplicate_of or any(
            note.kind == "recovered" or note.data.get("decision") in ("done", "skip", "abandon") for note in notes
        )
        parked = entry.status == "waiting" or (entry.category and not settled)
        yield Bar("wait" if parked else "doubt", start, start)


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
        """The x and width of its rectangle, which is wide enough to see."""
        x = self._percent[bar.start]
        return f"{x:.2f}%", f"{max(self._percent[bar.end] - x, 0.8):.2f}%"
