"""Runs that only wait, on a worker with the default 100 places. Each case is timed until a run behind them is done."""

import asyncio

from benchmarks.load.measuring import Case, Trial
from benchmarks.wide.measuring import expect
from durable_agent import Agent, OpenAIChat, Worker
from tests.support import crowds
from tests.support.crowds import finish, forever, paying, queue, runs, sql
from tests.support.provider import Provider, Request, Response, fails, says


async def _get_past(trial: Trial, worker: Worker) -> None:
    with trial.timed():
        # Crashed runs join the queue only once a worker has found them.
        while worker.journal.runs(status="crashed", limit=1):
            await asyncio.sleep(0.05)
        expect((await finish(worker, "other")).output, "done")
    expect(sql(trial.url, "SELECT count(*) FROM runs WHERE status = 'running'"), [(trial.size,)])
    with (resting := Trial(trial.size, trial.url, trial.folder)).timed():
        await asyncio.sleep(2)
    trial.remark = f"then {resting.cpu_seconds / resting.seconds:.0%} of a core"


async def duplicates(trial: Trial) -> None:
    agent = paying(forever, idempotency_key="order", idempotency_window="cross-run", timeout=3600)
    await queue(trial.url, runs("same", trial.size))
    async with Worker(trial.url, [agent], grace=0) as worker:
        await _get_past(trial, worker)


async def retry_after(trial: Trial) -> None:
    def answer(request: Request) -> Response:
        is_other = request.body["messages"][-1]["content"] == "other"
        return says("done") if is_other else fails(429, headers={"Retry-After": 60})

    await queue(trial.url, runs("limited", trial.size))
    with Provider(answer) as provider:
        agent = Agent(name="shop", model=OpenAIChat("m", base_url=provider.url))
        async with Worker(trial.url, [agent]) as worker:
            await _get_past(trial, worker)


async def vanished(trial: Trial) -> None:
    await queue(trial.url, runs("lost", trial.size))
    crowds.kill_worker(trial.url, trial.size, "tool")
    async with Worker(trial.url, [paying(forever, **crowds.RECOVERABLE)]) as worker:
        await _get_past(trial, worker)


CASES = [
    Case("wait-duplicates", duplicates, 100, "waiting", "a run behind them"),
    Case("wait-retry-after", retry_after, 100, "waiting", "a run behind them"),
    Case("wait-vanished", vanished, 100, "waiting", "a run behind them", only_on="postgres"),
]
