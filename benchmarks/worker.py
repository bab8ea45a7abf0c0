"""One worker under load, and at rest.

Load: 2,000 runs at once, each awaited with `result`. A run is five side effects and an answer, and every reply takes a
second. A stall is how late a 5 ms timer fires. Rest: the CPU time of a worker whose journal has 100,000 finished runs.
"""

import asyncio
import os
import resource
import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from durable_agent import Agent, Journal, ModelRequest, ToolCall, Worker
from durable_agent.testing import ScriptedModel, call

RUNS, STEPS, FINISHED = 2000, 5, 100_000
TICK, REST_SECONDS = 0.005, 10


async def under_load(path: Path) -> None:
    effects, going, most, stalls = 0, 0, 0, []

    async def charge(n: int) -> str:
        nonlocal effects
        effects += 1
        return "x" * 1024

    async def reply(request: ModelRequest) -> ToolCall | str:
        nonlocal going, most
        going += request.step == 0
        most = max(most, going)
        await asyncio.sleep(1)
        going -= request.step == STEPS
        return call("charge", n=request.step) if request.step < STEPS else "done"

    async def tick() -> None:
        while True:
            began = time.perf_counter()
            await asyncio.sleep(TICK)
            stalls.append((time.perf_counter() - began - TICK) * 1000)

    async def client(n: int) -> None:
        handle = await worker.start(run_id=f"run-{n}", prompt="Go.")
        assert (await handle.result()).output == "done"

    agent = Agent(name="bench", model=ScriptedModel(reply), tools=[charge])
    async with Worker(path, [agent], concurrency=RUNS) as worker:
        ticking, began = asyncio.create_task(tick()), time.perf_counter()
        async with asyncio.TaskGroup() as clients:
            for n in range(RUNS):
                clients.create_task(client(n))
                if n % 50 == 0:
                    await asyncio.sleep(0)  # As a server accepts requests: some in each turn.
        seconds = time.perf_counter() - began
        ticking.cancel()
    assert effects == RUNS * STEPS
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    cuts = statistics.quantiles(stalls, n=100, method="inclusive")
    print(f"{most} runs at once, {seconds:.1f} s in all, peak memory {peak:.0f} MB")
    print(f"stalls: median {cuts[49]:.1f} ms, 99th percentile {cuts[98]:.1f} ms, longest {max(stalls):.0f} ms")


def fill(path: Path) -> None:
    """Copies of one real run, since executing so many would take minutes."""
    with Journal(path) as journal:
        Agent(name="bench", model=ScriptedModel(["done"])).run_sync(run_id="run", journal=journal, prompt="Go.")
    with closing(sqlite3.connect(path)) as db, db:
        for table in ("runs", "entries"):
            columns = ", ".join(
                row[1] for row in db.execute(f"PRAGMA table_info({table})") if row[1] not in ("id", "run_id")
            )
            db.execute(
                f"""WITH RECURSIVE copies(n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM copies WHERE n < {FINISHED})
                INSERT INTO {table} (run_id, {columns}) SELECT 'run-' || n, {columns} FROM copies, {table}"""
            )
        assert db.execute("SELECT count(*) FROM runs WHERE status = 'completed'").fetchone() == (FINISHED,)


async def at_rest(path: Path) -> None:
    async with Worker(path, [Agent(name="bench", model=ScriptedModel(["done"]))], on_pause=lambda paused: None):
        await asyncio.sleep(1)
        began = time.process_time()
        await asyncio.sleep(REST_SECONDS)
        print(f"idle with {FINISHED:,} finished runs: {(time.process_time() - began) / REST_SECONDS:.2%} of a core")


def main() -> None:
    print(f"load average before: {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(under_load(Path(folder, "load.db")))
        fill(Path(folder, "rest.db"))
        asyncio.run(at_rest(Path(folder, "rest.db")))


if __name__ == "__main__":
    main()
