"""What a key costs. Each case runs in a plain journal, and its peer, which takes turns with it, in an encrypted one."""

import asyncio
from collections.abc import Callable
from functools import partial

from benchmarks.wide import postgres, upkeep
from benchmarks.wide.measuring import Case, Trial, expect
from benchmarks.wide.workload import job, opened
from durable_agent import Journal, new_key, run_durable

_LONG_RUN, _SHORT_RUN = 100, 5


def _location(trial: Trial) -> str:
    return f"{trial.url}?schema={postgres.new_schema()}" if trial.url else trial.path


def steps(runs: int, length: int, key: str | None, trial: Trial) -> None:
    text = "x" * 1024 * trial.size

    async def export(n: int) -> str:
        return text

    keywords = job(length, export)

    async def at_once(journal: Journal) -> int:
        results = await asyncio.gather(*(run_durable(run_id=f"r{n}", journal=journal, **keywords) for n in range(runs)))
        return sum(outcome.result == text for result in results for outcome in result.calls)

    with opened(trial, _location(trial), key) as journal, trial.timed(runs * length):
        done = asyncio.run(at_once(journal))
    expect(done, runs * length)


def search(find: Callable[..., list[object]], key: str | None, trial: Trial) -> None:
    """For a text that is nowhere, so that every row is read."""
    with opened(trial, _location(trial), key) as journal:
        asyncio.run(upkeep.at_once(trial.size, 1, journal))
        with trial.timed(trial.size):
            found = find(journal, search="absent")
    expect(found, [])


def convert(old_key: str | None, trial: Trial) -> None:
    with opened(trial, location := _location(trial), old_key) as journal:
        asyncio.run(upkeep.at_once(trial.size, 3, journal))
    with trial.timed(trial.size):
        done = Journal.encrypt(location, key=new_key(), old_key=old_key)
    expect(done.rows > 10 * trial.size, True)


def _cases(server: str | None) -> list[Case]:
    prefix, key = "key-postgres" if server else "key-sqlite", new_key()
    compared: dict[str, tuple[Callable[..., None], tuple[int, int], str, str]] = {
        "run": (partial(steps, 1, _LONG_RUN), (1, 100), "KB", "step"),
        "load": (partial(steps, 100, _SHORT_RUN), (1, 100), "KB", "step"),
        "find-runs": (partial(search, Journal.runs), (100, 1000), "runs", "run"),
        "find-calls": (partial(search, Journal.calls), (100, 1000), "runs", "run"),
    }
    cases = []
    for name, (work, sizes, of, per) in compared.items():
        plain = Case(f"{prefix}-{name}", partial(work, None), sizes, of, per, server=server)
        cases += [plain, plain._replace(name=f"{plain.name}/encrypted", work=partial(work, key), peer_of=plain.name)]
    for name, old_key in (("convert", None), ("change", key)):
        cases.append(Case(f"{prefix}-{name}", partial(convert, old_key), (200, 2000), "runs", "run", True, server))
    return cases


CASES = [*_cases(None), *_cases("postgres")]
