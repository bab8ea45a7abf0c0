"""Backups, pruning and long readers beside live runs."""

import asyncio
import itertools
import time
from collections.abc import Callable

from benchmarks.load.measuring import Case, Trial
from benchmarks.wide.measuring import expect
from durable_agent import Journal, Worker
from tests.support import crowds
from tests.support.crowds import complete_runs, finish, shop
from tests.support.delay import delayed


async def _beside_runs(trial: Trial, journal: Journal, upkeep: Callable[[], object]) -> None:
    """Time the upkeep while a worker in this process executes one run after another."""
    async with Worker(journal, [shop(["done"])]) as worker:
        await finish(worker, "warm", tenant="live")
        with trial.timed():
            going, ends = asyncio.create_task(asyncio.to_thread(upkeep)), [time.perf_counter()]
            while not going.done():
                await finish(worker, f"live-{len(ends)}", tenant="live")
                ends.append(time.perf_counter())
            await going
    slowest = max(end - start for start, end in itertools.pairwise(ends))
    trial.remark = f"{len(ends) - 1:,} runs meanwhile, the slowest {slowest:.2f} s"


async def backup(trial: Trial) -> None:
    with Journal(trial.url) as journal:
        await complete_runs(journal, "old", 10 * trial.size, answer_chars=100_000)
        await _beside_runs(trial, journal, lambda: journal.backup(f"{trial.folder}/backup.db"))


async def prune(trial: Trial) -> None:
    with Journal(trial.url) as journal:
        await complete_runs(journal, "old", trial.size)
    with delayed(crowds.port_of(trial.url), one_way=0.001) as port, Journal(crowds.at_port(trial.url, port)) as journal:
        await _beside_runs(trial, journal, lambda: expect(crowds.prune_old(journal), trial.size))


async def long_reader(trial: Trial) -> None:
    with Journal(trial.url) as journal, trial.timed():
        peak, after = await crowds.wal_around_a_long_reader(journal, trial.url, trial.size)
    trial.remark = f"WAL {peak / 1e6:.0f} MB behind the reader, {after / 1e6:.0f} MB after it"


CASES = [
    Case("upkeep-backup", backup, 100, "MB", "a backup"),
    Case("upkeep-prune", prune, 306, "runs", "pruning, 2 ms away", only_on="postgres"),
    Case("upkeep-wal", long_reader, 150, "MB", "the runs", only_on="sqlite"),
]
