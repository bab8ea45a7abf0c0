"""Backlogs of one huge tenant, and of many tenants with one run each."""

from collections.abc import Iterable
from typing import Any

from benchmarks.load.measuring import Case, Trial
from benchmarks.wide.measuring import expect
from durable_agent import ModelRequest, Worker
from tests.support.crowds import finish, queue, runs, shop, sql, until


class _Counting:
    def __init__(self) -> None:
        self.replies = 0
        self.agent = shop(self._reply)

    def _reply(self, request: ModelRequest) -> str:
        self.replies += 1
        return "done"


async def newcomer(trial: Trial) -> None:
    counting = _Counting()
    await queue(trial.url, runs("huge", trial.size, tenant="huge"))
    async with Worker(trial.url, [counting.agent]) as worker:
        await until(lambda: counting.replies)
        before = counting.replies
        with trial.timed():
            expect((await finish(worker, "small", tenant="small")).output, "done")
        trial.remark = f"{counting.replies - before - 1:,} others ran meanwhile"


async def _work_off(trial: Trial, backlog: Iterable[dict[str, Any]]) -> None:
    counting = _Counting()
    await queue(trial.url, backlog)
    with trial.timed():
        async with Worker(trial.url, [counting.agent]):
            await until(lambda: counting.replies == trial.size)
    expect(sql(trial.url, "SELECT count(*) FROM runs WHERE status = 'completed'"), [(trial.size,)])


async def one_huge(trial: Trial) -> None:
    await _work_off(trial, runs("huge", trial.size, tenant="huge"))


async def many_small(trial: Trial) -> None:
    await _work_off(trial, ({**run, "tenant": run["run_id"]} for run in runs("small", trial.size)))


CASES = [
    Case("tenant-newcomer", newcomer, 20_000, "queued", "one run of another tenant"),
    Case("tenant-huge", one_huge, 20_000, "queued", "all runs"),
    Case("tenant-many", many_small, 10_000, "tenants", "all runs"),
]
