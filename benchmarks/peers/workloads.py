"""How one sample of each workload is taken."""

import os
import shutil
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers.processes import Config, Process, new_journal

_LONG = 1000


class Contestant(ExitStack):
    """One configuration with its warm processes, which are idle and hold no journal between samples."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self._warm: list[Process] = []
        self._sizes: list[float] = []

    def warm(self, count: int) -> list[Process]:
        if new := [self.enter_context(closing(Process(self.config))) for _ in range(count - len(self._warm))]:
            _measure(new, steps=10, batches=1, runs=4)
            self._warm += new
        return self._warm[:count]

    def short(self) -> float:
        return _measure(self.warm(1), steps=20, batches=10, runs=1)[0] * 1000 / 20

    def long(self) -> float:
        seconds, size = _measure(self.warm(1), steps=_LONG, batches=1, runs=1)
        self._sizes.append(size / 1e6)
        return seconds * 1000 / _LONG

    def size(self) -> float:
        if not self._sizes:
            self.long()
        return self._sizes.pop()

    def crowd(self) -> float:
        return 1000 / _measure(self.warm(1), steps=10, batches=1, runs=100)[0]

    def processes(self) -> float:
        return 1000 / _measure(self.warm(4), steps=10, batches=1, runs=25)[0]

    def resume(self) -> float:
        (process,) = self.warm(1)
        with new_journal() as path:
            shutil.copytree(self._crashed, Path(path).parent, dirs_exist_ok=True, copy_function=_copy_synced)
            began = process.ask("open", path, _LONG + 1)
            called_at, answer = process.ask("resume", "order")
            process.ask("check", ["order"], [answer], _LONG)
            process.ask("close")
        return (called_at - began) * 1000

    @cached_property
    def _crashed(self) -> Path:
        path = self.enter_context(new_journal())
        with closing(Process(self.config)) as victim:
            victim.ask("open", path, _LONG, "die-in-model")
            victim.run_until_killed("order")
        return Path(path).parent

    def start(self) -> float:
        self.warm(1)  # It leaves the bytecode cached.
        with new_journal() as path:
            began = time.monotonic()
            with closing(Process(self.config)) as process:
                process.send("open", path, 1)
                process.send("run", ["order"])
                process.receive()
                _, ended, answers = process.receive()
                process.ask("check", ["order"], answers)
        return ended - began


def _copy_synced(source: str, target: str) -> None:
    """Otherwise the first commit of the resume would pay for writing the copy."""
    with open(shutil.copy(source, target), "rb") as copy:
        os.fsync(copy.fileno())


def _measure(processes: list[Process], *, steps: int, batches: int, runs: int) -> tuple[float, int]:
    """The median seconds of a batch, in which each process has `runs` at once, and the closed journal's bytes."""
    times = []
    done: dict[Process, tuple[list[str], list[str]]] = {process: ([], []) for process in processes}
    with new_journal() as path:
        for process in processes:
            process.ask("open", path, steps)
        for batch in range(batches):
            for number, process in enumerate(processes):
                orders = [f"order-{batch}-{number}-{run}" for run in range(runs)]
                done[process][0].extend(orders)
                process.send("run", orders)
            starts, ends, answers = zip(*[process.receive() for process in processes], strict=True)
            times.append(max(ends) - min(starts))
            for process, its_answers in zip(processes, answers, strict=True):
                done[process][1].extend(its_answers)
        for call in (lambda process: ("check", *done[process]), lambda _: ("close",)):
            for process in processes:
                process.send(*call(process))
            for process in processes:
                process.receive()
        size = sum(file.stat().st_size for file in Path(path).parent.rglob("*") if file.is_file())
    return statistics.median(times), size


class Workload(NamedTuple):
    title: str
    unit: str
    target: float
    sample: Callable[[Contestant], float]

    def lead(self, ours: float, theirs: float) -> float:
        return ours / theirs if self.unit == "steps/s" else theirs / ours


WORKLOADS = {
    "short": Workload("One run of 20 steps", "ms/step", 2, Contestant.short),
    "long": Workload("One run of 1,000 steps", "ms/step", 2, Contestant.long),
    "crowd": Workload("100 concurrent runs", "steps/s", 10, Contestant.crowd),
    "processes": Workload("4 processes, one file", "steps/s", 10, Contestant.processes),
    "resume": Workload("Resume after 1,000 steps", "ms", 2, Contestant.resume),
    "size": Workload("Journal size at 1,000 steps", "MB", 1.2, Contestant.size),
    "start": Workload("Process start to first result", "s", 1, Contestant.start),
}
