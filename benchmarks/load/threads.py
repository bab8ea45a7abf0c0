"""One thread with a long past and a long queue, whose first queued run never ends."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from benchmarks.load.measuring import Case, Trial
from benchmarks.wide.measuring import expect
from durable_agent import ModelRequest, Worker
from tests.support.crowds import finish, forever, long_thread, prompt_of, shop


@asynccontextmanager
async def _beside_a_long_thread(trial: Trial) -> AsyncIterator[Worker]:
    begun = asyncio.Event()

    async def reply(request: ModelRequest) -> str:
        if not prompt_of(request).startswith("other"):
            begun.set()
            await forever()
        return "done"

    await long_thread(trial.url, finished=trial.size // 3, queued=trial.size)
    async with Worker(trial.url, [shop(reply)]) as worker:
        await begun.wait()
        yield worker


async def other_tenant(trial: Trial) -> None:
    async with _beside_a_long_thread(trial) as worker:
        with trial.timed():
            for n in range(10):
                expect((await finish(worker, f"other-{n}", tenant="other")).output, "done")


async def idle(trial: Trial) -> None:
    async with _beside_a_long_thread(trial):
        with trial.timed():
            await asyncio.sleep(5)


CASES = [
    Case("thread-neighbour", other_tenant, 3000, "queued", "10 runs of another tenant"),
    Case("thread-idle", idle, 3000, "queued", "an idle worker"),
]
