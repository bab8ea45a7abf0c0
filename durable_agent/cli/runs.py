"""The commands that read runs: `runs`, `show` and `export`."""

import errno
import json
import os
import time
from contextlib import suppress
from typing import Any, get_args

import click

from durable_agent import InvalidInputError, Journal, RunInfo, Usage
from durable_agent.cli import origins
from durable_agent.cli.advice import command, suggest, suggest_next
from durable_agent.cli.filters import filter_options, filter_words, limit_option, one_of, read_filters, say_period
from durable_agent.cli.options import (
    Tenant,
    journal_option,
    json_option,
    run_argument,
    tenant_option,
    tenant_words,
    unknown_tenant,
)
from durable_agent.cli.output import as_json_text, print_facts, print_json, print_table, say, width
from durable_agent.cli.questions import print_question
from durable_agent.cli.timeline import Row, Timeline, draw_history, rows_of
from durable_agent.records import Branch, Kind, Status
from durable_agent.replay import files
from durable_agent.text import to_json
from durable_agent.wording import ago, cost, moment, tokens

_POLL_SECONDS = 0.3
_REMEDIES: dict[int | None, str] = {
    errno.EEXIST: "Name a new file, or remove that one.",
    errno.ENOTDIR: "A part of that path is a file, so name another folder.",
    errno.ENAMETOOLONG: "Choose a shorter name.",
}

run_filters = filter_options(
    tool="Runs that called this tool.",
    search="Part of the id, thread, metadata or start of the prompt.",
    began="Started",
    more=(
        one_of("--status", Status),
        click.option("--kind", type=click.Choice(get_args(Kind)), help="A run of kind tool is one call of run_tool."),
    ),
)


@click.command()
@run_filters
@click.option("--before", metavar="RUN", help="The page after this run.")
@limit_option("Runs")
@tenant_option
@json_option
@journal_option
def runs(journal: Journal, before: str | None, limit: int, tenant: Tenant, as_json: bool, **typed: Any) -> None:
    """List runs, newest first."""
    filters = read_filters(typed)
    found = journal.runs(**filters, before=before, limit=limit + 1, tenant=tenant)
    listed, words = found[:limit], filter_words(filters) + tenant_words(tenant)
    if not as_json:
        say_period("Started", filters)
    if as_json:
        print_json(listed)
    elif listed:
        _print_runs(listed)
    else:
        say(unknown_tenant(journal, tenant) or ("No run matches." if words or before else "The journal has no runs."))
    if len(found) > limit:
        page = ["--limit", limit, "--before", listed[-1].run_id, *["--json"] * as_json]
        suggest("The next page:", command(journal, "runs", *words, *page), err=True)


def _print_runs(listed: list[RunInfo]) -> None:
    when = ago if width() else moment
    print_table(
        {
            "RUN": [run.run_id for run in listed],
            "STATUS": [run.status for run in listed],
            "STARTED": [when(run.created_at) for run in listed],
            "KIND": [None if run.kind == "agent" else run.kind for run in listed],
            "PARENT": [run.parent_run_id for run in listed],
            "FORK OF": [run.forked_from for run in listed],
            "AGENT": [run.agent for run in listed],
            "TENANT": [run.tenant for run in listed],
            "THREAD": [run.thread_id for run in listed],
            "PROMPT": [run.title for run in listed],
        }
    )


@click.command()
@run_argument()
@click.option("--follow", "-f", is_flag=True, help="Go on until the run ends. With --json, one event a line.")
@click.option("--full", is_flag=True, help="Do not shorten long text.")
@tenant_option
@json_option
@journal_option
def show(journal: Journal, run_id: str, follow: bool, full: bool, tenant: Tenant, as_json: bool) -> None:
    """Show a run, its timeline and what to do next."""
    run = journal.run(run_id, tenant=tenant)
    if as_json and follow:
        for event in journal.events(run_id):
            # The JSON is encoded again as ASCII, so that a terminal interprets none of it.
            click.echo(json.dumps(json.loads(event.to_json())))
    elif as_json:
        print_json(_record(journal, run))
    elif follow:
        _print_heading(run, Usage())
        draw_history(journal.history(run_id), full=full)
        _follow(journal, run_id, full)
    else:
        tree = journal.tree(run_id)
        _print_heading(run, _usage(tree, run_id))
        draw_history(journal.history(run_id), full=full)
        Timeline().draw(rows_of(journal, run_id, full=full))
        _print_tree(tree)
        _print_forks(journal.forks(run_id))
        _print_next(journal, run)


@click.command()
@run_argument()
@click.option("--output", "-o", metavar="FILE", help="Write a new file that only you can read, instead of stdout.")
@tenant_option
@json_option
@journal_option
def export(journal: Journal, run_id: str, output: str | None, tenant: Tenant, as_json: bool) -> None:
    """Write everything about a run as JSON, which replay can read."""
    record = _record(journal, journal.run(run_id, tenant=tenant))
    text = as_json_text(record | {"recording": files.exported(journal, run_id)})
    if output in (None, "-"):
        click.echo(text)
        return
    path = _write_new(output, text)
    say(as_json_text({"path": path}) if as_json else f"Wrote {path}.")


def _write_new(output: str, text: str) -> str:
    """Write a new file that only its owner can read, creating any missing folder. Return its absolute path."""
    path = os.path.abspath(os.path.expanduser(output))
    if os.path.isdir(path) or not os.path.basename(output):
        raise InvalidInputError(f"--output names the folder {path}. Name a new file in it.")
    try:
        with suppress(FileExistsError):  # A file is in the folder's place, which `open` reports more clearly.
            os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            print(text, file=file)
    except OSError as error:
        remedy = _REMEDIES.get(error.errno, "Name a place where you can write.")
        raise InvalidInputError(f"--output cannot write {path}: {error.strerror}. {remedy}") from error
    return path


def _record(journal: Journal, run: RunInfo) -> dict[str, object]:
    """Return everything about a run, for `show --json` and `export`.

    `sub_agents` holds the same for every run below this one, in the order of the tree.
    """
    tree = journal.tree(run.run_id)
    below: dict[str | None, dict[str, object]] = {}
    texts: dict[str, object] = {}
    for branch in tree:
        run_id = branch.run.run_id
        if run_id == run.run_id or branch.run.parent_run_id in below:
            below[run_id] = {
                "run": branch.run,
                "usage": branch.usage,
                "history": journal.history(run_id),
                "timeline": journal.timeline(run_id),
                "origins": origins.exported(journal.origins(run_id), texts),
                "attempts": journal.attempts(run_id),
                "notes": journal.notes(run_id),
                "pending": journal.pending(run_id),
                "waits": journal.waits(run_id),
            }
    own = below.pop(run.run_id)
    return {
        **own,
        "root_run_id": tree[0].run.run_id,
        "forks": journal.forks(run.run_id),
        "sub_agents": list(below.values()),
        "texts": texts,
    }


def _usage(tree: list[Branch], run_id: str) -> Usage:
    return next(branch.usage for branch in tree if branch.run.run_id == run_id)


def _print_tree(tree: list[Branch]) -> None:
    if len(tree) > 1:
        say("\nThe tree of sub-agents. Each sum includes the runs below it.")
        print_table(
            {
                "RUN": ["  " * branch.depth + branch.run.run_id for branch in tree],
                "STATUS": [branch.run.status for branch in tree],
                "COST": [cost(branch.usage) for branch in tree],
                "TOKENS": [tokens(branch.usage) for branch in tree],
                "PROMPT": [branch.run.title for branch in tree],
            }
        )


def _print_forks(forks: list[RunInfo]) -> None:
    if forks:
        say("")
        print_table(
            {
                "FORK": [fork.run_id for fork in forks],
                "STATUS": [fork.status for fork in forks],
                "FROM ENTRY": [str(fork.forked_at) for fork in forks],
            }
        )


def _print_heading(run: RunInfo, used: Usage) -> None:
    print_facts(
        {
            "run": run.run_id,
            "status": run.status,
            "undo": "cancelled; its effects are being undone" if run.is_undoing and run.status != "cancelled" else None,
            "kind": "one call of run_tool" if run.kind == "tool" else None,
            "parent": run.parent_run_id,
            "fork of": run.forked_from and f"{run.forked_from}, whose history it shares up to entry {run.forked_at}",
            "workflow" if run.kind == "workflow" else "agent": run.agent,
            "thread": run.thread_id,
            "tenant": run.tenant,
            "metadata": to_json(run.metadata) if run.metadata else None,
            "owner": run.owner and run.owner + " (no longer holds the run)" * (run.status == "crashed"),
            "started": f"{moment(run.created_at)} ({ago(run.created_at)})",
            "due": moment(run.due_at) if run.due_at else None,
            "tokens": tokens(used),
            "cost": cost(used),
            "error": run.error if run.status == "failed" else None,
            "content": run.removed,
        }
    )
    say("")


def _print_next(journal: Journal, run: RunInfo) -> None:
    questions = journal.pending(run.run_id)
    for question in questions:
        say("")
        print_question(journal, question)
    if not questions and run.status not in ("running", "completed", "cancelled"):
        say("")
        suggest_next(journal, run.run_id)


def _follow(journal: Journal, run_id: str, full: bool) -> None:
    """Draw a run's rows until it ends, and draw a call again whenever it changes.

    A pause or a crash does not count as an end, since somebody may continue the run.
    """
    timeline, drawn, status = Timeline(), dict[int, Row](), None
    while True:
        run = journal.run(run_id)  # The status is read first, so that an ended run's rows are complete.
        rows = rows_of(journal, run_id, full=full)
        fresh = [row for row in rows if drawn.get(row.seq) != row]
        timeline.draw(fresh)
        drawn |= {row.seq: row for row in fresh}
        if run.status != status and run.status != "running":
            tree = journal.tree(run_id)
            used = _usage(tree, run_id)
            say("")
            print_facts({"status": run.status, "tokens": tokens(used), "cost": cost(used)})
            _print_tree(tree)
            _print_next(journal, run)
        status = run.status
        if status in ("completed", "cancelled", "failed") and not run.due_at:
            return
        time.sleep(_POLL_SECONDS)
