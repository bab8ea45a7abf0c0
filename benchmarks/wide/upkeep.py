"""Large journals, and the operator's side."""

import asyncio
import json
import resource
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import timedelta

from benchmarks.wide.measuring import Case, Trial, expect
from benchmarks.wide.workload import charge, charging, job, opened
from durable_agent import Journal, run_durable, run_durable_sync, tool

_STEPS = 200


def many_keys(trial: Trial) -> None:
    """One run of new keys and one of their repeats, among keys that are copies of a real one."""
    keywords = job(_STEPS, tool(charge, idempotency_key="n", idempotency_window="cross-run"))
    with opened(trial) as journal:
        run_durable_sync(run_id="original", journal=journal, **job(1, keywords["tools"][0]))
    _add_keys(trial.path, trial.size)
    with Journal(trial.path) as journal, charging(range(1, _STEPS)), trial.timed(2 * _STEPS):
        run_durable_sync(run_id="new", journal=journal, **keywords)
        repeats = run_durable_sync(run_id="repeats", journal=journal, **keywords)
    expect(sum(outcome.duplicate_of is not None for outcome in repeats.calls), _STEPS)


def _add_keys(path: str, count: int) -> None:
    with closing(sqlite3.connect(path)) as db, db:
        columns = db.execute("SELECT name FROM pragma_table_info('work') WHERE name NOT IN ('key', 'mark')")
        others = ", ".join(name for (name,) in columns)
        # Spread evenly, as hashes are, so that every new key lands on another page.
        db.execute(
            f"""INSERT INTO work (key, mark, {others})
            WITH RECURSIVE numbers(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < :count)
            SELECT printf('%08x%056x', n * 4294967296 / :count, n), random(), {others}
            FROM (SELECT * FROM work WHERE run_id = 'original' LIMIT 1) CROSS JOIN numbers""",
            {"count": count},
        )
        expect(db.execute("SELECT count(*) FROM work").fetchone()[0] > count, True)


async def at_once(runs: int, steps: int, journal: Journal) -> None:
    keywords = job(steps)
    await asyncio.gather(*(run_durable(run_id=f"run-{n}", journal=journal, **keywords) for n in range(runs)))


def prune(trial: Trial) -> None:
    with opened(trial) as journal:
        asyncio.run(at_once(trial.size, 3, journal))
        with trial.timed(trial.size):
            removal = journal.prune(timedelta(0))
    expect(removal.runs, trial.size + 1)


def fork(trial: Trial) -> None:
    """From the middle, so half of the steps are copied, and the fork must be told about the other half."""
    with opened(trial) as journal:
        run_durable_sync(run_id="original", journal=journal, **job(trial.size))
        middle = [entry.seq for entry in journal.timeline("original") if entry.kind == "tool"][trial.size // 2 - 1]
        with trial.timed(trial.size):
            journal.fork("original", middle, "fork")
        expect(len(journal.timeline("fork")), trial.size + 1)


def fork_and_run(trial: Trial) -> None:
    """From the prompt. The fork asks for the same keyed effects, so each of its calls is a duplicate."""
    keywords = job(trial.size, tool(charge, idempotency_key="n", idempotency_window="run"))
    with opened(trial) as journal:
        run_durable_sync(run_id="original", journal=journal, **keywords)
        with charging([]), trial.timed(trial.size):
            journal.fork("original", 1, "fork")
            result = run_durable_sync(run_id="fork", journal=journal, **keywords | {"prompt": None})
    expect(sum(outcome.duplicate_of is not None for outcome in result.calls), trial.size)


def children_cpu() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def command_line(trial: Trial) -> None:
    with opened(trial) as journal:
        asyncio.run(at_once(trial.size, 1, journal))
    command = [sys.executable, "-m", "durable_agent", "runs", "--journal", trial.path, "--json", "--limit", "20"]
    with trial.timed(1, children_cpu):
        listed = subprocess.run(command, capture_output=True, check=True).stdout
    expect(len(json.loads(listed)), 20)


CASES = [
    Case("keys", many_keys, (100_000, 1_000_000), "keys", "step"),
    Case("prune", prune, (100, 1000), "runs", "run", memory=True),
    Case("fork", fork, (200, 2000), "steps", "step", memory=True),
    Case("fork-run", fork_and_run, (200, 2000), "steps", "step", memory=True),
    Case("cli", command_line, (100, 1000), "runs", "start"),
]
