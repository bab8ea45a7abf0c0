"""What a case is, and how it is timed."""

import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

_ALONE, _TO_COMPARE = (3, 0.5), (25, 15.0)
"""The most rounds, and the seconds after which no further one begins."""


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


def measure(cases: list[Case], url: str) -> list[tuple[Figures, Figures]]:
    """A case and its peers, each small and large. Their trials take turns, since the machine's speed drifts."""
    for case in cases:
        _trial(case, case.sizes[0], url)  # Imports and caches are paid for once in a process.
    small, large = (_figures(cases, size, url) for size in cases[0].sizes)
    return list(zip(small, large, strict=True))


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise RuntimeError(f"The work was not done: wanted {wanted!r:.200}, found {found!r:.200}.")


def _figures(cases: list[Case], size: int, url: str) -> list[Figures]:
    rounds: list[list[Trial]] = []
    most_rounds, seconds = _TO_COMPARE if len(cases) > 1 else _ALONE
    stop_at = time.monotonic() + seconds
    while len(rounds) < most_rounds and time.monotonic() < stop_at:
        rounds.append([_trial(case, size, url) for case in cases])
    return [
        Figures(
            statistics.median(trial.wall_ms for trial in trials),
            statistics.median(trial.cpu_ms for trial in trials),
            _peak_mb(case, size, url) if case.memory else None,
        )
        for case, trials in zip(cases, zip(*rounds, strict=True), strict=True)
    ]


def _peak_mb(case: Case, size: int, url: str) -> float:
    """In a trial of its own, because tracing is slow."""
    tracemalloc.start()
    try:
        return _trial(case, size, url).peak_mb
    finally:
        tracemalloc.stop()


def _trial(case: Case, size: int, url: str) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(size, folder, url)
        case.work(trial)
        return trial
