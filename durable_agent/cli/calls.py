"""The `calls` command, which finds tool calls across runs."""

from typing import Any

import click

from durable_agent import InvalidInputError, Journal
from durable_agent.cli.advice import command, suggest
from durable_agent.cli.filters import filter_options, filter_words, limit_option, one_of, read_filters, say_period
from durable_agent.cli.options import (
    Tenant,
    journal_option,
    json_option,
    run_option,
    tenant_option,
    tenant_words,
    unknown_tenant,
)
from durable_agent.cli.output import one_line, print_json, print_table, say, state, tell, width
from durable_agent.cli.timeline import Row, step_rows
from durable_agent.records import CallRef, Category, TimelineEntry
from durable_agent.wording import moment


@click.command()
@filter_options(
    tool="Of this tool.",
    search="Any text in the arguments or the result, in any case.",
    began="Made",
    more=(one_of("--category", Category),),
)
@run_option("Of this run.")
@click.option("--newest-runs", "runs", type=click.IntRange(1, 10**9), metavar="N", help="Of the newest N runs only.")
@click.option("--failed-attempt", "has_failed_attempt", is_flag=True, default=None, help="With an attempt that failed.")
@click.option("--duplicate/--no-duplicate", default=None, help="Only, or none of, the repeats that were not run again.")
@click.option("--full", is_flag=True, help="Do not shorten long text.")
@click.option("--before", metavar="RUN:SEQ", help="The page after this call.")
@limit_option("Calls")
@tenant_option
@json_option
@journal_option
def calls(
    journal: Journal, full: bool, before: str | None, limit: int, tenant: Tenant, as_json: bool, **typed: Any
) -> None:
    """Find tool calls in all runs, newest first.

    \b
    Was this order refunded, and how often?
      durable-agent calls --search ORD-7788 --category ok --no-duplicate
    """
    filters = read_filters(typed)
    found = journal.calls(**filters, before=None if before is None else _call(before), limit=limit + 1, tenant=tenant)
    listed, words = found[:limit], filter_words(filters) + tenant_words(tenant)
    if as_json:
        print_json(listed)
    else:
        say_period("Made", filters)
        if listed:
            _print_calls(listed, step_rows(journal, listed, full=full))
        else:
            unsearched = (
                "Of pruned runs only the calls that keep a key or a doubt are searched, and of erased runs none."
            )
            say(unknown_tenant(journal, tenant) or f"No call matches. {unsearched}")
    if len(found) > limit:
        last = f"{listed[-1].run_id}:{listed[-1].seq}"
        page = ["--limit", limit, "--before", last, *["--full"] * full, *["--json"] * as_json]
        suggest("The next page:", command(journal, "calls", *words, *page), err=True)


def _call(typed: str) -> CallRef:
    run_id, _, seq = typed.rpartition(":")
    if not (run_id and seq.isdecimal() and len(seq) < 10):
        raise InvalidInputError(f"--before must be a run and a call's number in it, as in order-7:3; got {typed!r}.")
    return CallRef(run_id, int(seq))


def _print_calls(listed: list[TimelineEntry], rows: list[Row]) -> None:
    """Print one line for each call into a pipe, and several on a terminal, where one has no room for the arguments."""
    if not width():
        print_table(
            {
                "RUN": [call.run_id for call in listed],
                "SEQ": [str(row.seq) for row in rows],
                "STATUS": [row.label for row in rows],
                "STARTED": [moment(row.at) if row.at else None for row in rows],
                "CALL": [" ".join(row.lines) for row in rows],
            }
        )
        return
    for call, row in zip(listed, rows, strict=True):
        when = f"  {moment(row.at)}" if row.at else ""
        click.echo(f"{one_line(call.run_id)}  call {row.seq}  {state(row.label)}{when}")
        for line in row.lines:
            tell(line, indent=2)
        if row.measures:
            tell(row.measures, indent=2, dim=True)
