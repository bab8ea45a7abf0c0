"""Syncs, time and bytes for each step, from short runs to long ones.

A step is one scripted reply and one async side effect that returns 1 KB. Syncs are counted with strace.
"""

import asyncio
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from durable_agent import Journal, Limits, run_durable
from durable_agent.testing import ScriptedModel, call

TOTAL_STEPS = 2000


async def charge(n: int) -> str:
    return "x" * 1024


async def measure(steps: int, runs: int) -> tuple[float, int]:
    """The median milliseconds for each step, and the journal's size once it is closed."""
    model = ScriptedModel(lambda request: call("charge", n=request.step) if request.step < steps else "done")
    times = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "runs.db")
        with Journal(path) as journal:
            for n in range(runs):
                began = time.perf_counter()
                result = await run_durable(
                    run_id=f"run-{n}", journal=journal, model=model, tools=[charge], prompt="Go.", limits=Limits(None)
                )
                times.append((time.perf_counter() - began) * 1000 / steps)
                assert [outcome.category for outcome in result.calls] == ["ok"] * steps
        return statistics.median(times or [0]), path.stat().st_size


def syncs(steps: int, runs: int) -> int:
    with tempfile.NamedTemporaryFile("r") as trace:
        command = [sys.executable, __file__, str(steps), str(runs)]
        subprocess.run(["strace", "-f", "-e", "trace=fsync,fdatasync", "-o", trace.name, *command], check=True)
        return sum("sync(" in line for line in trace)


def main() -> None:
    if not shutil.which("strace"):
        sys.exit("Counting syncs needs strace. Install it, for example with: apt-get install strace")
    _, empty_size = asyncio.run(measure(1, 0))
    empty_syncs = syncs(1, 0)
    print("steps a run  syncs/step  ms/step  bytes/step")
    for steps in (20, 100, 1000):
        runs = TOTAL_STEPS // steps
        rounds = [asyncio.run(measure(steps, runs)) for _ in range(3)]
        ms, size = statistics.median(ms for ms, _ in rounds), rounds[0][1] - empty_size
        per_step = (syncs(steps, runs) - empty_syncs) / TOTAL_STEPS
        print(f"{steps:>11}  {per_step:>10.2f}  {ms:>7.2f}  {size / TOTAL_STEPS:>10.0f}")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        asyncio.run(measure(int(sys.argv[1]), int(sys.argv[2])))
    else:
        main()
