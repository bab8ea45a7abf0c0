"""A worker after a lost connection, and after several crashes."""

import asyncio

from benchmarks.load.measuring import Case, Trial
from benchmarks.wide.measuring import expect
from durable_agent import Worker
from durable_agent.testing import call
from tests.support import crowds
from tests.support.crowds import finish, forever, paying, queue, runs, shop, sql, start_all, until


async def dropped_session(trial: Trial) -> None:
    inside = []

    async def hang(run_id: str) -> None:
        inside.append(run_id)
        await forever()

    async with Worker(trial.url, [paying(hang, timeout=3600)], concurrency=trial.size + 70, grace=0) as worker:
        await start_all(worker, runs("inside", trial.size))
        await until(lambda: len(inside) == trial.size)
        crowds.drop_sessions(trial.url)
        await until(lambda: sql(trial.url, "SELECT count(due_at) FROM runs") == [(trial.size,)])
        with trial.timed():
            expect((await finish(worker, "other")).output, "done")
    expect(len(inside), trial.size)


async def three_crashes(trial: Trial) -> None:
    going = most = 0

    async def work() -> None:
        nonlocal going, most
        most = max(most, going := going + 1)
        await asyncio.sleep(1)
        going -= 1

    await queue(trial.url, runs("run", trial.size))
    for _ in range(3):
        crowds.kill_worker(trial.url, trial.size, "model")
    with trial.timed():
        async with Worker(trial.url, [shop([call("work"), "done"], work)]) as worker:
            for run in runs("run", trial.size):
                expect((await worker.result(run["run_id"])).output, "done")
    trial.remark = f"{most} at once"


CASES = [
    Case("outage-session", dropped_session, 30, "in tools", "one new run", only_on="postgres"),
    Case("outage-crashes", three_crashes, 30, "runs of 1 s", "all runs"),
]
