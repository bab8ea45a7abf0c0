"""What a case is, and how it is timed."""

import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

_MOST_ROUNDS = 3
_ENOUGH_SECONDS = 0.5


class Trial:
    """One execution of a case. Only what happens inside `timed` counts."""

    def __init__(self, size: int, folder: str, url: str) -> None:
        self.size, self.url, self.path = size, url, str(Path(folder, "runs.db"))
        self.wall_ms = self.cpu_ms = self.peak_mb = float("nan")

    @contextmanager
    def timed(self, units: int, cpu: Callable[[], float] = time.process_time) -> Iterator[None]:
        tracemalloc.reset_peak()
        held, _ = tracemalloc.get_traced_memory()
        began, used = time.perf_counter(), cpu()
        yield
        self.wall_ms, self.cpu_ms = (time.perf_counter() - began) * 1000 / units, (cpu() - used) * 1000 / units
        self.peak_mb = (tracemalloc.get_traced_memory()[1] - held) / 1e6


class Case(NamedTuple):
    name: str
    work: Callable[[Trial], None]
    sizes: tuple[int, int]
    of: str
    """What the sizes count."""
    per: str
    """What the times are divided by."""
    memory: bool = False
    server: str | None = None
    peer_of: str | None = None


class Figures(NamedTuple):
    wall_ms: float
    cpu_ms: float
    peak_mb: float | None


def measure(case: Case, url: str) -> list[Figures]:
    _trial(case, case.sizes[0], url)  # Imports and caches are paid for once in a process.
    return [_figures(case, size, url) for size in case.sizes]


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise RuntimeError(f"The work was not done: wanted {wanted!r:.200}, found {found!r:.200}.")


def _figures(case: Case, size: int, url: str) -> Figures:
    trials: list[Trial] = []
    stop_at = time.monotonic() + _ENOUGH_SECONDS
    while len(trials) < _MOST_ROUNDS and time.monotonic() < stop_at:
        trials.append(_trial(case, size, url))
    peak_mb = None
    if case.memory:  # In a trial of its own, because tracing is slow.
        tracemalloc.start()
        peak_mb = _trial(case, size, url).peak_mb
        tracemalloc.stop()
    return Figures(statistics.median(t.wall_ms for t in trials), statistics.median(t.cpu_ms for t in trials), peak_mb)


def _trial(case: Case, size: int, url: str) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(size, folder, url)
        case.work(trial)
        return trial
