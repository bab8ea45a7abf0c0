"""Checks code against one snapshot of a journal. Nothing is written, no tool runs, and no model is asked."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from durable_agent.errors import JournalError, RunNotFoundError
from durable_agent.journal.api import Journal, store_of
from durable_agent.journal.arguments import check_ids
from durable_agent.journal.queries import deploys
from durable_agent.journal.queries.deploys import Starter
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.schema import formats
from durable_agent.journal.schema.rows import Run
from durable_agent.journal.storage.db import Db
from durable_agent.journal.storage.rehearsal import Snapshot
from durable_agent.journal.storage.writer import journal_errors
from durable_agent.preflight import runs
from durable_agent.preflight.branches import WatchedLoop
from durable_agent.preflight.code import Code, called_by
from durable_agent.preflight.keys import Keys
from durable_agent.preflight.report import Accepted, Finding, Report
from durable_agent.preflight.stage import Stage
from durable_agent.runnable import Runnable, driver_of
from durable_agent.text import plural

_RUNS_AT_ONCE = 200
"""The number of runs that are checked concurrently.

A workflow that does not reach a recorded step waits a second for it, so checking one run at a time would be slow.
"""


def _require_current(journal: Journal) -> None:
    """Refuse a journal in an older format.

    The error differs from the usual one, whose advice to migrate would stop the version that is still deployed.
    """
    backend = store_of(journal).backend
    with journal_errors(backend):
        if backend.revision() != formats.REVISIONS[-1]:
            raise JournalError(
                f"{backend.location} has an older format, and check never migrates, so nothing was checked. Check a "
                "copy: run `durable-agent backup copy.db` with the release that is deployed, then with this one "
                "`durable-agent migrate --journal copy.db` and `durable-agent check --journal copy.db`."
            )


def check(
    journal: Journal,
    runnables: Sequence[Runnable[Any]],
    *,
    deps: Any = None,
    accept: Iterable[str] = (),
    exclusive: bool = False,
    tenant: Tenant = ...,
) -> Report:
    """Check these agents and workflows against the journal, and return the findings.

    `accept` has the values of `--accept`. `exclusive` says that no other app shares the journal, so an agent that is in
    the journal but not in `runnables` has been removed.
    """
    check_ids(tenant=tenant)
    _require_current(journal)
    store, accepted, report = store_of(journal), Accepted(accept), Report()

    def judge(db: Db) -> None:
        if tenant is not ... and not deploys.has_runs(db, tenant):
            raise RunNotFoundError(f"Tenant {tenant!r} has no runs, so nothing was checked. Check the name.")
        code = Code(runnables, deploys.tools_called(db), accepted, exclusive)
        with asyncio.Runner(loop_factory=WatchedLoop) as runner:
            runner.run(_judge(Stage(store, Snapshot(db), code, deps, accepted, report), tenant))

    store.scan(judge)
    report.accepted = sorted(accepted.used)
    return report


async def _judge(stage: Stage, tenant: Tenant) -> None:
    db, report = stage.snapshot.db, stage.report
    keys = Keys(stage)
    for key in deploys.stored_keys(db, tenant):
        await keys.judge(key)
    keys.report()
    others = await _judge_runs(stage, tenant)
    for starter in sorted({*others, *keys.of_others}, key=str):
        if starter.kind != "tool":
            counts = plural(others[starter], "unfinished run"), plural(keys.of_others[starter], "stored key")
            report.not_judged.append(
                f"{counts[0]} and {counts[1]} of {called_by(starter)}, which is not in this code and is taken for "
                "another app's. If no other app shares the journal, add --exclusive."
            )
    if not any(map(stage.code.owns, stage.code.called)):
        report.not_judged.append("No agent or workflow of this code has ever run in this journal. Is it the right one?")


async def _judge_runs(stage: Stage, tenant: Tenant) -> Counter[Starter]:
    """Add the findings about unfinished runs to the report.

    Return the number of such runs of each other app's agent.
    """
    report, code = stage.report, stage.code
    others: Counter[Starter] = Counter()
    orphans: defaultdict[Starter, list[str]] = defaultdict(list)
    unknown: defaultdict[str, list[str]] = defaultdict(list)

    async def judge(run: Run) -> Finding | None:
        if stage.accepted.has("run", run.run_id):
            return None
        if not code.owns(starter := Starter(run.agent, run.kind)):
            others[starter] += 1
            return None
        report.runs_checked += 1
        runnable = code.successor(starter)
        if not runnable or run.agent not in (None, runnable.name):
            orphans[starter].append(run.run_id)
            return None
        try:
            await runs.rehearse(stage, run, runnable.name, driver_of(runnable))
        except runs.Obstacle as obstacle:
            return Finding("run", run.run_id, str(obstacle), f"run:{run.run_id}")
        except runs.Unknown as why:
            unknown[str(why)].append(run.run_id)
        return None

    ahead, found = deploys.unfinished(stage.snapshot.db, tenant), list[Finding]()
    while some := list(islice(ahead, _RUNS_AT_ONCE)):
        found += filter(None, await asyncio.gather(*map(judge, some)))
    report.findings += [*(_orphaned(code, *orphan) for orphan in orphans.items()), *found]
    report.not_judged += (f"Run {_listed(sorted(run_ids))}: {why}." for why, run_ids in unknown.items())
    return others


def _orphaned(code: Code, starter: Starter, run_ids: list[str]) -> Finding:
    name, successor = starter.name or "-", code.successor(starter)
    guess = f" It seems to have been renamed {successor.name!r}." if successor and successor.name else ""
    detail = (
        f"This code lacks {called_by(starter)}, so nothing would continue run {_listed(run_ids)}.{guess} "
        "Keep it under its old name until those runs have ended, or cancel them."
    )
    return Finding("agent", name, detail, f"agent:{name}")


def _listed(run_ids: list[str]) -> str:
    return repr(run_ids[0]) + (f" and {len(run_ids) - 1:,} more" if run_ids[1:] else "")
