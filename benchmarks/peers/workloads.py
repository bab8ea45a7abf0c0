"""How one sample of each workload is taken."""

import os
import shutil
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.peers.journals import DistantPostgres, new_file, new_restate
from benchmarks.peers.processes import CONFIGS, Config, Process

_LONG = 1000
_LONG_WORKFLOW = 10_000


class Contestant(ExitStack):
    """One configuration with its warm processes, which are idle and hold no journal between samples."""

    def __init__(self, config: Config, postgres: DistantPostgres) -> None:
        super().__init__()
        self.config = config
        self._postgres = postgres
        self._new_local_journal = new_restate if config == CONFIGS["restate"] else new_file
        self._warm: list[Process] = []
        self._sizes: list[float] = []
        self._crashed: dict[str | None, Path] = {}

    def warm(self, count: int) -> list[Process]:
        if new := [self.enter_context(closing(Process(self.config))) for _ in range(count - len(self._warm))]:
            with self._new_local_journal() as location:
                _measure(new, location, steps=10, batches=1, runs=4)
            self._warm += new
        return self._warm[:count]

    def short(self, on_postgres: bool = False) -> float:
        return self._seconds(on_postgres, processes=1, steps=20, batches=10, runs=1) * 1000 / 20

    def crowd(self, on_postgres: bool = False) -> float:
        return 1000 / self._seconds(on_postgres, processes=1, steps=10, batches=1, runs=100)

    def processes(self, on_postgres: bool = False) -> float:
        return 1000 / self._seconds(on_postgres, processes=4, steps=10, batches=1, runs=25)

    def _seconds(self, on_postgres: bool, *, processes: int, steps: int, batches: int, runs: int) -> float:
        """The median time of a batch."""
        warm = self.warm(processes)
        new_journal = self._postgres.new_database if on_postgres else self._new_local_journal
        # On a server the first batch opens connections and prepares statements, which a service does only once.
        untimed = 0 if new_journal is new_file else 1
        with new_journal() as location:
            times = _measure(warm, location, steps=steps, batches=untimed + batches, runs=runs)
        return statistics.median(times[untimed:])

    def long(self) -> float:
        with new_file() as path:
            (seconds,) = _measure(self.warm(1), path, steps=_LONG, batches=1, runs=1)
            self._sizes.append(
                sum(file.stat().st_size for file in Path(path).parent.rglob("*") if file.is_file()) / 1e6
            )
        return seconds * 1000 / _LONG

    def size(self) -> float:
        if not self._sizes:
            self.long()
        return self._sizes.pop()

    def workflow(self, shape: str) -> float:
        with new_file() as path:
            # The first, short run pays for what a library imports or prepares on first use.
            _measure(self.warm(1), path, steps=20, batches=1, runs=1, shape=shape)
        with new_file() as path:
            (seconds,) = _measure(self.warm(1), path, steps=_LONG, batches=1, runs=1, shape=shape)
        return seconds * 1000 / _LONG

    def resume(self, steps: int = _LONG, shape: str | None = None) -> float:
        self.warm(1)  # It leaves the bytecode cached.
        crashed = self._crashed[shape] = self._crashed.get(shape) or self._crash(steps, shape)
        with new_file() as path:
            shutil.copytree(crashed, Path(path).parent, dirs_exist_ok=True, copy_function=_copy_synced)
            with closing(Process(self.config)) as process:
                # Both are sent at once, so that the process does not wait for this one while the clock runs.
                process.send("open", path, steps + 1, None, None, shape)
                process.send("resume", "order")
                began = process.receive()
                called_at, answer = process.receive()
                process.ask("check", ["order"], [answer], steps)
        return (called_at - began) * 1000

    def _crash(self, steps: int, shape: str | None) -> Path:
        path = self.enter_context(new_file())
        with closing(Process(self.config)) as victim:
            victim.ask("open", path, steps, "die-in-model", None, shape)
            victim.run_until_killed("order")
        return Path(path).parent

    def start(self) -> float:
        self.warm(1)  # It leaves the bytecode cached.
        with new_file() as path:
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


def _measure(
    processes: list[Process], location: str, *, steps: int, batches: int, runs: int, shape: str | None = None
) -> list[float]:
    """The seconds of each batch, in which each process has `runs` at once. The journal is then checked and closed."""
    times = []
    done: dict[Process, tuple[list[str], list[str]]] = {process: ([], []) for process in processes}
    for process in processes:
        process.ask("open", location, steps, None, None, shape)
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
    return times


class Target(NamedTuple):
    """The lead that this engine must reach with one kind of tool, and the lead that it aims for."""

    must_reach: float
    aim: float
    tool: str = "async"
    over_restate: bool = False


ON_SQLITE = ("async", "sync", "langgraph", "dbos", "langgraph-default", "dbos-default")
_WITH_RESTATE = (*ON_SQLITE, "restate")
_WITH_DBOS = ("async", "sync", "dbos", "dbos-default")


class Workload(NamedTuple):
    title: str
    unit: str
    sample: Callable[[Contestant], float]
    targets: list[Target]
    systems: tuple[str, ...] = ON_SQLITE
    database: str = "sqlite"
    is_workflow: bool = False

    def lead(self, ours: float, theirs: float) -> float:
        return ours / theirs if self.unit == "steps/s" else theirs / ours


def _on_postgres(title: str, unit: str, sample: Callable[..., float], target: Target) -> Workload:
    return Workload(f"PostgreSQL: {title}", unit, partial(sample, on_postgres=True), [target], _WITH_DBOS, "postgres")


def _workflow(title: str, unit: str, sample: Callable[[Contestant], float], lead: float) -> Workload:
    return Workload(
        f"Workflow: {title}", unit, sample, [Target(lead, lead)], ("async", "sync", "dbos"), is_workflow=True
    )


_CROWD_TARGETS = [Target(12, 25), Target(10, 20, tool="sync"), Target(6, 12, over_restate=True)]
WORKLOADS = {
    "short": Workload("One run of 20 steps", "ms/step", Contestant.short, [Target(2, 3)], _WITH_RESTATE),
    "long": Workload("One run of 1,000 steps", "ms/step", Contestant.long, [Target(2, 3)]),
    "crowd": Workload("100 concurrent runs", "steps/s", Contestant.crowd, _CROWD_TARGETS, _WITH_RESTATE),
    "processes": Workload("4 processes, one file", "steps/s", Contestant.processes, [Target(12, 18)]),
    "resume": Workload("Resume after 1,000 steps", "ms", Contestant.resume, [Target(1.5, 2)]),
    "size": Workload("Journal size at 1,000 steps", "MB", Contestant.size, [Target(1.2, 1.5)]),
    "start": Workload("Process start to first result", "s", Contestant.start, [Target(1.5, 2)]),
    "flow-reads": _workflow("1,000 reads", "ms/step", partial(Contestant.workflow, shape="reads"), 2),
    "flow-effects": _workflow("1,000 side effects", "ms/step", partial(Contestant.workflow, shape="effects"), 1),
    "flow-map": _workflow("100 steps at a time", "ms/step", partial(Contestant.workflow, shape="map"), 5),
    "flow-resume": _workflow(
        "resume after 10,000", "ms", partial(Contestant.resume, steps=_LONG_WORKFLOW, shape="effects"), 5
    ),
    "pg-short": _on_postgres("one run of 20 steps", "ms/step", Contestant.short, Target(2, 3.5)),
    "pg-crowd": _on_postgres("100 concurrent runs", "steps/s", Contestant.crowd, Target(6, 15)),
    "pg-processes": _on_postgres("4 processes", "steps/s", Contestant.processes, Target(6, 15)),
}
