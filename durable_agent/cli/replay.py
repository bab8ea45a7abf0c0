"""The `replay` command, which replays many runs at once and reports on them. The `replay` package replays each."""

import asyncio
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from durable_agent import DurableAgentError, InvalidInputError, Journal, RunInfo, RunNotFoundError, Usage
from durable_agent.cli.apps import agent_named, app_option, deps_option, load_agents, load_deps, names_of
from durable_agent.cli.exits import NEEDS_A_PERSON, describe, exit_code
from durable_agent.cli.filters import read_filters, refuse_blank, say_period
from durable_agent.cli.options import Tenant, json_option, optional_location_option, tenant_option, unknown_tenant
from durable_agent.cli.output import one_line, paint, print_json, say
from durable_agent.cli.runs import run_filters
from durable_agent.records import RESUMABLE
from durable_agent.replay import files
from durable_agent.replay.results import Replay, findings
from durable_agent.text import plural
from durable_agent.wording import cost, tokens

if TYPE_CHECKING:
    from durable_agent.runnable import Runnable

_PAGE = 1000
_COLOURS = {"same": "green", "changed": "yellow", "failed": "red"}
_NOTHING = Usage(cost=Decimal(0))


class _Job(NamedTuple):
    name: str
    """A run's id, or a file's path."""
    start: Callable[[], Awaitable[Replay]]


@click.command()
@click.argument("names", metavar="[RUN]...", nargs=-1)
@app_option
@deps_option
@click.option("--file", "are_files", is_flag=True, help="Each RUN is a file from export. No journal is needed.")
@run_filters
@click.option("--limit", type=click.IntRange(1, 10**9), metavar="N", help="Only the newest N of the runs that match.")
@click.option(
    "--concurrency", type=click.IntRange(1, 1000), metavar="N", default=8, show_default=True, help="Runs at once."
)
@tenant_option
@json_option
@optional_location_option
def replay(
    names: tuple[str, ...],
    app: str,
    deps: str | None,
    are_files: bool,
    limit: int | None,
    concurrency: int,
    tenant: Tenant,
    as_json: bool,
    location: str | None,
    **typed: Any,
) -> None:
    """Try today's code on recorded runs. No tool runs.

    Without RUN, it takes all runs of the app that the filters match. Each one's model is asked again, at its price.
    It exits with 3 if any run would ask for other side effects.
    """
    refuse_blank(filters := read_filters(typed))
    if (names or are_files) and (filters or limit):
        raise InvalidInputError("Name the runs or files, or give filters and --limit, but not both.")
    if are_files and (not names or tenant is not ...):
        raise InvalidInputError("--file takes one or more files from export, and no --tenant.")
    if not (are_files or location):
        raise InvalidInputError("Name the journal with --journal or DURABLE_AGENT_JOURNAL, or give --file FILE.")
    agents, given, names = load_agents(app), load_deps(deps), tuple(dict.fromkeys(names))
    if are_files:
        _replay_all([_Job(path, partial(_of_file, agents, path, given)) for path in names], concurrency, as_json)
        return
    with files.suggested(names, "add --file"), Journal(str(location), create=False) as journal:
        if not as_json:
            say_period("Started", filters)
        keywords = {"journal": journal, "tenant": tenant, "deps": given}
        jobs = [_Job(run_id, partial(_of_id, agents, run_id, keywords)) for run_id in names] or [
            _Job(run_id, partial(agent.replay, run_id=run_id, **keywords))  # type: ignore[arg-type]
            for run_id, agent in _matching(journal, agents, filters, tenant, limit)
        ]
        if not jobs:
            nothing = unknown_tenant(journal, tenant) or f"No run matches. --app has {names_of(agents)}."
            raise RunNotFoundError(f"Nothing was replayed. {nothing}")
        _replay_all(jobs, concurrency, as_json)


def _chosen(agents: "list[Runnable[Any]]", name: str | None) -> "Runnable[Any]":
    """Return the only agent, or else the one of this name.

    A single agent is used whatever its name, since it may have been renamed.
    """
    return agents[0] if len(agents) == 1 else agent_named(agents, name)


async def _of_file(agents: "list[Runnable[Any]]", path: str, deps: object) -> Replay:
    from durable_agent.replay import api
    from durable_agent.runnable import driver_of

    recording = await asyncio.to_thread(files.read, path)
    return await api.replay_of(recording, driver_of(_chosen(agents, recording.runs[0].agent)), deps)


async def _of_id(agents: "list[Runnable[Any]]", run_id: str, keywords: dict[str, Any]) -> Replay:
    with files.suggested([run_id], "add --file"):
        run = await asyncio.to_thread(keywords["journal"].run, run_id, tenant=keywords["tenant"])
    return await _chosen(agents, run.agent).replay(run_id=run_id, **keywords)


def _matching(
    journal: Journal, agents: "list[Runnable[Any]]", filters: dict[str, Any], tenant: Tenant, limit: int | None
) -> "list[tuple[str, Runnable[Any]]]":
    """Return the id and the agent of each run that matches, newest first.

    A sub-agent is replayed with its root, and by itself only if `--kind` asks for it.
    """
    by_name = {agent.name: agent for agent in agents}
    if "agent" in filters and len(agents) == 1:
        by_name = {filters["agent"]: agents[0]}
    kinds = (filters["kind"],) if "kind" in filters else RESUMABLE
    found: list[tuple[str, Runnable[Any]]] = []
    left_out: Counter[str] = Counter()
    for run in _pages(journal, filters, tenant):
        if run.kind not in kinds:
            continue
        if run.agent not in by_name:
            left_out["of other agents"] += 1
        elif run.removed or run.status == "queued":
            left_out[run.removed or "still queued"] += 1
        else:
            found.append((run.run_id, by_name[run.agent]))
        if len(found) == limit:
            break
    if left_out:
        say(
            "Left out: " + ", ".join(f"{plural(count, 'run')} {why}" for why, count in left_out.items()) + ".", err=True
        )
    return found


def _pages(journal: Journal, filters: dict[str, Any], tenant: Tenant) -> Iterator[RunInfo]:
    before = None
    while page := journal.runs(**filters, before=before, limit=_PAGE, tenant=tenant):
        yield from page
        before = page[-1].run_id


@dataclass
class _Report:
    """The totals of the replays so far. It keeps the results themselves only for `--json`."""

    as_json: bool
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_COLOURS, 0))
    unrecorded_reads: int = 0
    usage: Usage = _NOTHING
    recorded_usage: Usage = _NOTHING
    failure: int = 0
    """The exit code of the first run that could not be replayed."""
    replays: list[Replay] = field(default_factory=list)
    refused: list[dict[str, object]] = field(default_factory=list)

    def add(self, name: str, result: Replay | Exception) -> list[str]:
        """Count a result, and return the lines to print for it. A run with nothing to report gets none."""
        if isinstance(result, Exception):
            word, lines, error = "failed", [str(describe(result)["message"])], result
            self.refused.append({"run": name, "error": describe(result)})
        else:
            word, lines = "failed" if result.error else result.verdict, findings(result)
            error = DurableAgentError()
            self.unrecorded_reads += result.unrecorded_reads
            self.usage += result.usage
            self.recorded_usage += result.recorded_usage
            self.replays += [_as_json(result)] if self.as_json else []
        self.counts[word] += 1
        self.failure = self.failure or (exit_code(error) if word == "failed" else 0)
        heading = paint(word.ljust(9), fg=_COLOURS[word]) + one_line(name)
        is_quiet = self.as_json or (word == "same" and not lines)
        return [] if is_quiet else [heading, *(" " * 9 + one_line(line) for line in lines)]

    def finish(self) -> None:
        """Print the totals, and exit with the code that they call for."""
        if self.as_json:
            totals = {"runs": sum(self.counts.values()), **self.counts, "unrecorded_reads": self.unrecorded_reads}
            spent = {"usage": self.usage, "recorded_usage": self.recorded_usage}
            print_json({"totals": totals | spent, "replays": self.replays, "refused": self.refused})
        else:
            verdicts = ", ".join(f"{count:,} {word}" for word, count in self.counts.items())
            unrecorded = f" {plural(self.unrecorded_reads, 'read')} had no recording." * bool(self.unrecorded_reads)
            say(f"{plural(sum(self.counts.values()), 'run')}: {verdicts}.{unrecorded}")
            for who, used in (("The replay", self.usage), ("The recorded runs", self.recorded_usage)):
                if cost(used):
                    say(f"{who}: cost {cost(used)}, tokens {tokens(used) or 'not counted'}.")
        click.get_current_context().exit(self.failure or (NEEDS_A_PERSON if self.counts["changed"] else 0))


def _as_json(result: Replay) -> Replay:
    from pydantic_core import to_jsonable_python

    output, recorded = to_jsonable_python([result.output, result.recorded_output], fallback=str, inf_nan_mode="strings")
    return replace(result, output=output, recorded_output=recorded)


def _replay_all(jobs: Sequence[_Job], concurrency: int, as_json: bool) -> None:
    from durable_agent.engine.runtime.threads import block_on

    report, ahead = _Report(as_json), iter(jobs)

    async def work(show: Callable[[list[str]], None]) -> None:
        for job in ahead:
            result: Replay | Exception
            try:
                result = await job.start()
            except Exception as error:
                result = error
            show(report.add(job.name, result))

    async def work_together(show: Callable[[list[str]], None]) -> None:
        await asyncio.gather(*(work(show) for _ in range(min(concurrency, len(jobs)))))

    with _progress(len(jobs)) as show:
        block_on(work_together(show))
    report.finish()


@contextmanager
def _progress(total: int) -> Iterator[Callable[[list[str]], None]]:
    """Yield a function that prints a run's lines and advances the progress bar, which shows if stderr is a terminal."""
    out, hidden = sys.stdout, not sys.stderr.isatty()
    bar: Any = click.progressbar(length=total, label="Replaying", show_pos=True, file=sys.stderr, hidden=hidden)
    wipe = "" if hidden else "\r\033[K"

    def show(lines: list[str]) -> None:
        if lines:
            click.echo(wipe, nl=False, err=True)
            click.echo("\n".join(lines), file=out)
        bar.update(1)

    # What a workflow's function prints must not end up in the report.
    with redirect_stdout(sys.stderr), bar:
        yield show
