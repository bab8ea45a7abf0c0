"""Commands that read runs."""

from decimal import Decimal

import click

from durable_agent import Journal, TimelineEntry, Usage
from durable_agent.cli.options import journal_option, json_option
from durable_agent.cli.output import RESUMABLE, moment, one_line, print_json, print_table, resume_command, say
from durable_agent.errors import explain
from durable_agent.text import shorten, to_json

_LONGEST_TEXT = 200


@click.command()
@click.option("--limit", type=click.IntRange(1, 10**9), default=100, show_default=True, help="How many to list.")
@json_option
@journal_option
def runs(journal: Journal, limit: int, as_json: bool) -> None:
    """List runs, newest first."""
    found = journal.runs(limit=limit + 1)
    listed = found[:limit]
    if as_json:
        print_json(listed)
    elif listed:
        print_table(
            ["RUN", "STATUS", "AGENT", "THREAD", "TENANT", "UPDATED"],
            ([run.run_id, run.status, run.agent, run.thread_id, run.tenant, moment(run.updated_at)] for run in listed),
        )
    else:
        say("The journal has no runs.")
    if len(found) > limit:
        say(f"These are the newest {limit}. A higher --limit lists more.", err=True)


@click.command()
@click.argument("run_id", metavar="RUN")
@json_option
@journal_option
def show(journal: Journal, run_id: str, as_json: bool) -> None:
    """Show a run, its usage, its timeline and its open questions."""
    run, timeline, questions = journal.run(run_id), journal.timeline(run_id), journal.pending(run_id)
    used = sum((entry.usage for entry in timeline if entry.usage), Usage(cost=Decimal(0)))
    if as_json:
        print_json({"run": run, "usage": used, "timeline": timeline, "pending": questions})
        return
    facts = {
        "run": run.run_id,
        "status": run.status,
        "agent": run.agent,
        "thread": run.thread_id,
        "tenant": run.tenant,
        "metadata": to_json(run.metadata) if run.metadata else None,
        "owner": run.owner,
        "started": moment(run.created_at),
        "tokens": _tokens(used) if used.total_tokens else None,
        "cost": _cost(used),
        "error": None if questions else run.error,
    }
    say("".join(f"{name:<9}{one_line(value)}\n" for name, value in facts.items() if value))
    print_table(
        ["SEQ", "KIND", "STATUS", "TRIES", "MS", "TOKENS", "COST", "WHAT"],
        (
            [e.seq, e.kind, e.category or e.status, e.attempts, e.duration_ms, *_spent(e.usage), _summary(e)]
            for e in timeline
        ),
    )
    for question in questions:
        say("\n" + explain(question, journal.flag))
    if not questions and run.status in RESUMABLE:
        say(f"\nContinue the run:\n  {resume_command(run_id, journal)}")


def _tokens(used: Usage) -> str:
    cached = f" ({used.cached_tokens:,} cached)" if used.cached_tokens else ""
    return f"{used.input_tokens:,} in{cached}, {used.output_tokens:,} out"


def _cost(used: Usage) -> str | None:
    if used.cost is None:
        return "unknown" if used.total_tokens else None
    return f"${used.cost.normalize():f}" if used.cost or used.total_tokens else None


def _spent(used: Usage | None) -> tuple[int | None, str | None]:
    return (used.total_tokens or None, _cost(used)) if used else (None, None)


def _summary(entry: TimelineEntry) -> str:
    content = shorten(entry.content or "", _LONGEST_TEXT)
    if entry.kind != "tool":
        return content or "(no text)"
    call = shorten(f"{entry.tool} {to_json(entry.args or {})}", _LONGEST_TEXT)
    return f"{call} -> {content}" if content else call
