"""Commands that continue or end a run."""

import sys

import click
from pydantic_core import to_jsonable_python

from durable_agent import ConsolePrinter, Journal, events
from durable_agent.cli.options import journal_option, load, load_agent
from durable_agent.cli.output import print_json, say


@click.command()
@click.argument("run_id", metavar="RUN")
@click.option("--app", metavar="MODULE:AGENT", required=True, help="The Agent, imported from the current directory.")
@click.option("--deps", metavar="MODULE:NAME", help="The object that its tools expect as ctx.deps, if any.")
@click.option("--quiet", "-q", is_flag=True, help="Leave out the trace.")
@journal_option
def resume(journal: Journal, run_id: str, app: str, deps: str | None, quiet: bool) -> None:
    """Continue a run. Its trace goes to stderr, and its answer to stdout: text, or JSON if it is typed."""
    printer = ConsolePrinter(sys.stderr)

    def trace(event: events.Event) -> None:
        # The command itself reports how the run ends.
        if not isinstance(event, events.RunCompleted | events.RunPaused | events.RunFailed | events.RunCancelled):
            printer(event)

    run = journal.run(run_id)
    agent = load_agent(app)
    result = agent.run_sync(
        run_id=run_id,
        journal=journal,
        thread_id=run.thread_id,
        tenant=run.tenant,
        deps=None if deps is None else load("--deps", deps),
        on_event=None if quiet else trace,
    )
    if agent.output_type in (str, None):
        say(result.output)
    else:
        print_json(to_jsonable_python(result.output, inf_nan_mode="strings", fallback=str))


@click.command()
@click.argument("run_id", metavar="RUN")
@journal_option
def cancel(journal: Journal, run_id: str) -> None:
    """End a run for good. A side effect in flight still finishes."""
    journal.cancel(run_id)
    say(f"Run {run_id!r} is {journal.run(run_id).status}.")
    if journal.pending(run_id):
        say(f"It leaves a question open:\n  durable-agent pending {journal.flag}")
