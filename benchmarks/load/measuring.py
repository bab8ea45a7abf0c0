"""What a case is, and how one trial of it is measured."""

import asyncio
import logging
import resource
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import NamedTuple


class Figures(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float
    remark: str


class Trial:
    """One execution of a case on a new journal at `url`. Only what happens inside `timed` is timed."""

    def __init__(self, size: int, url: str, folder: str) -> None:
        self.size, self.url, self.folder = size, url, folder
        self.seconds = self.cpu_seconds = float("nan")
        self.remark = ""

    @contextmanager
    def timed(self) -> Iterator[None]:
        began, used = time.perf_counter(), time.process_time()
        yield
        self.seconds, self.cpu_seconds = time.perf_counter() - began, time.process_time() - used


class Case(NamedTuple):
    name: str
    work: Callable[[Trial], Awaitable[None]]
    size: int
    of: str
    """What the size counts."""
    timed: str
    """What the times are of."""
    only_on: str | None = None


def measure(case: Case, trial: Trial, report: Connection) -> None:
    """Runs in a process of its own, whose peak memory is therefore the trial's."""
    # Records are still made and formatted, as in a service, but would bury the table.
    logging.basicConfig(filename=f"{trial.folder}/log")
    asyncio.run(case.work(trial))
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    report.send(Figures(trial.seconds, trial.cpu_seconds, peak_mb, trial.remark))
