"""Many open questions, and an `on_pause` that is down or works."""

import asyncio

from benchmarks.load.measuring import Case, Trial
from benchmarks.wide.measuring import expect
from durable_agent import RunPausedError, Worker
from tests.support.crowds import ask_questions, until


async def failing(trial: Trial) -> None:
    agent, calls = await ask_questions(trial.url, trial.size), 0

    async def on_pause(paused: RunPausedError) -> None:
        nonlocal calls
        calls += 1
        raise ConnectionError("The pager is down.")

    async with Worker(trial.url, [agent], on_pause=on_pause):
        await until(lambda: calls)
        with trial.timed():
            await asyncio.sleep(5)
    trial.remark = f"{calls:,} calls"


async def working(trial: Trial) -> None:
    agent, paged = await ask_questions(trial.url, trial.size), []

    async def on_pause(paused: RunPausedError) -> None:
        paged.append(paused.pending[0].id)

    with trial.timed():
        async with Worker(trial.url, [agent], on_pause=on_pause):
            await until(lambda: len(paged) >= trial.size)
    expect((len(paged), len(set(paged))), (trial.size, trial.size))


CASES = [
    Case("paging-down", failing, 10_000, "questions", "a worker whose hook fails"),
    Case("paging-up", working, 10_000, "questions", "all pages"),
]
