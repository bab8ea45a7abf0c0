"""Where the time of one run's step goes: python -m benchmarks.phases

The clock is read at each hand-over. A profiler would slow the Python, and could not see a thread wake up.
"""

import time
from collections import Counter
from itertools import pairwise
from typing import Any

from benchmarks.peers.journals import new_file
from benchmarks.peers.on_engine import System
from benchmarks.peers.world import ANSWER, World, expect
from durable_agent.journal.storage import writer
from durable_agent.journal.storage.sqlite.link import SQLiteLink
from durable_agent.journal.storage.writer import Writer

STEPS, RUNS = 1000, 5
ENGINE, HAND_OVER, DECIDE, SQL, COMMIT = "engine", "hand-overs", "transitions", "statements", "commits"
marks: list[tuple[str, float]] = []


def mark(owner: Any, name: str, during: str, after: str) -> None:
    function = getattr(owner, name)

    def marked(*args: Any) -> Any:
        marks.append((during, time.perf_counter()))
        result = function(*args)
        marks.append((after, time.perf_counter()))
        return result

    setattr(owner, name, marked)


def one_run() -> Counter[str]:
    with new_file() as path:
        system = System("async", World(STEPS))
        system.open(path)
        marks.clear()
        expect("answers", system.run(["order"]), [ANSWER])
        spent: Counter[str] = Counter()
        for (phase, began), (_, ended) in pairwise(marks):
            spent[phase] += ended - began
        system.close()
    return spent


if __name__ == "__main__":
    mark(Writer, "submit", HAND_OVER, HAND_OVER)
    mark(Writer, "_commit", DECIDE, HAND_OVER)
    mark(SQLiteLink, "save", SQL, SQL)
    mark(SQLiteLink, "commit", COMMIT, DECIDE)
    mark(writer, "_settle", HAND_OVER, ENGINE)
    one_run()
    for phase, seconds in sum((one_run() for _ in range(RUNS)), Counter()).most_common():
        print(f"{seconds * 1e6 / STEPS / RUNS:5.0f} µs  {phase}")
