"""Where the time of a step goes, in microseconds: python -m benchmarks.phases

The clock is read at each hand-over. A profiler would slow the Python, and could not see a thread wake up.
"""

import gc
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any

from benchmarks.peers import on_engine, on_engine_workflow
from benchmarks.peers.journals import DistantPostgres, has_postgres, new_file
from benchmarks.peers.world import ANSWER, World, expect
from durable_agent.journal.storage import writer
from durable_agent.journal.storage.postgres.link import PostgresLink
from durable_agent.journal.storage.sqlite.link import SQLiteLink
from durable_agent.journal.storage.writer import Writer

ROUNDS = 5
PARTS = COMMIT, SQL, DECIDE, ENGINE, HAND_OVER, GARBAGE = (
    "commits",
    "statements",
    "transitions",
    "engine",
    "hand-overs",
    "garbage",
)
marks: list[tuple[str, float]] = []
_interrupted: list[str] = []


def mark(owner: Any, name: str, during: str, after: str) -> None:
    function = getattr(owner, name)

    def marked(*args: Any) -> Any:
        marks.append((during, time.perf_counter()))
        result = function(*args)
        marks.append((after, time.perf_counter()))
        return result

    setattr(owner, name, marked)


def mark_collection(phase: str, info: object) -> None:
    if phase == "start":
        _interrupted.append(marks[-1][0] if marks else ENGINE)
    marks.append((GARBAGE if phase == "start" else _interrupted.pop(), time.perf_counter()))


def profile(new_journal: Callable[[], AbstractContextManager[str]], runs: int, world: World) -> Counter[str]:
    spent: Counter[str] = Counter()
    with new_journal() as location:
        system = (on_engine_workflow if world.shape else on_engine).System("async", world)
        system.open(location)
        for number in range(ROUNDS + 1):
            marks.clear()
            expect("answers", system.run([f"order-{number}-{n}" for n in range(runs)]), [ANSWER] * runs)
            if number:  # The first round prepares the statements.
                for (phase, began), (_, ended) in pairwise(marks.copy()):
                    spent[phase] += (ended - began) * 1e6 / (ROUNDS * runs * world.steps)
        system.close()
    return spent


def show(title: str, spent: Counter[str]) -> None:
    print(f"{title:<28}", *(f"{figure:>11.0f}" for figure in (*(spent[part] for part in PARTS), spent.total())))


if __name__ == "__main__":
    mark(Writer, "_commit", DECIDE, HAND_OVER)
    for link in (SQLiteLink, PostgresLink):
        mark(link, "save", SQL, SQL)
        mark(link, "commit", COMMIT, DECIDE)
    mark(writer, "_settle", HAND_OVER, ENGINE)
    gc.callbacks.append(mark_collection)
    print(" " * 28, *(f"{name:>11}" for name in (*PARTS, "all")))
    with DistantPostgres() as postgres:
        journals = {"SQLite": new_file} | ({"PostgreSQL": postgres.new_database} if has_postgres() else {})
        for name, new_journal in journals.items():
            show(f"{name}, 100 runs", profile(new_journal, 100, World(10)))
        # Only a lone run waits from the moment that it queues a write. Among many, the others still work.
        mark(Writer, "submit", HAND_OVER, HAND_OVER)
        for name, new_journal in journals.items():
            show(f"{name}, one run", profile(new_journal, 1, World(200)))
    for shape in ("reads", "effects"):
        show(f"SQLite, a workflow's {shape}", profile(new_file, 1, World(200, shape=shape)))
