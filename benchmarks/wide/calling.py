"""The ways to call the engine."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from benchmarks.wide.measuring import Case, Trial, expect
from benchmarks.wide.workload import charge, charge_blocking, charging, job, opened
from durable_agent import Journal, run_durable, run_durable_sync, run_tool


def one_run(tool: Any, trial: Trial, location: str | None = None) -> None:
    keywords = job(trial.size, tool)
    with opened(trial, location) as journal, charging(range(trial.size)), trial.timed(trial.size):
        run_durable_sync(run_id="run", journal=journal, **keywords)


async def in_turn(runs: int, journal: Journal | str, keywords: dict[str, Any]) -> None:
    for n in range(runs):
        await run_durable(run_id=f"run-{n}", journal=journal, **keywords)


def short_runs(trial: Trial) -> None:
    with opened(trial) as journal, charging([0] * trial.size), trial.timed(trial.size):
        asyncio.run(in_turn(trial.size, journal, job(1)))


def blocking_runs(trial: Trial) -> None:
    keywords = job(1)
    with opened(trial) as journal, charging([0] * trial.size), trial.timed(trial.size):
        for n in range(trial.size):
            run_durable_sync(run_id=f"run-{n}", journal=journal, **keywords)


def path_each_time(trial: Trial) -> None:
    with opened(trial):
        pass  # An open Journal would keep the file ready between the calls.
    with charging([0] * trial.size), trial.timed(trial.size):
        asyncio.run(in_turn(trial.size, trial.path, job(1)))


def many_threads(trial: Trial) -> None:
    keywords, runs = job(10, charge_blocking), 2 * trial.size
    with opened(trial) as journal, charging([*range(10)] * runs), trial.timed(10 * runs):  # noqa: SIM117
        with ThreadPoolExecutor(trial.size) as pool:
            list(pool.map(lambda n: run_durable_sync(run_id=f"run-{n}", journal=journal, **keywords), range(runs)))


def direct_calls(trial: Trial) -> None:
    async def calls(journal: Journal) -> None:
        for n in range(trial.size):
            await run_tool(charge, {"n": n}, run_id=f"call-{n}", journal=journal)

    with opened(trial) as journal, charging(range(trial.size)), trial.timed(trial.size):
        asyncio.run(calls(journal))


def replay(trial: Trial) -> None:
    keywords = job(trial.size)
    with opened(trial) as journal:
        first = run_durable_sync(run_id="run", journal=journal, **keywords)
        with charging([]), trial.timed(trial.size):
            again = run_durable_sync(run_id="run", journal=journal, **keywords)
    expect((len(again.calls), again), (trial.size, first))


CASES = [
    Case("tool-async", partial(one_run, charge), (100, 1000), "steps", "step"),
    Case("tool-sync", partial(one_run, charge_blocking), (100, 1000), "steps", "step"),
    Case("call-async", short_runs, (10, 100), "runs", "run"),
    Case("call-sync", blocking_runs, (10, 100), "runs", "run"),
    Case("call-path", path_each_time, (10, 100), "runs", "run"),
    Case("call-threads", many_threads, (5, 50), "threads", "step"),
    Case("run-tool", direct_calls, (10, 100), "calls", "call"),
    Case("replay", replay, (100, 1000), "steps", "step", memory=True),
]
