"""Commands that continue or end a run."""

import click

from durable_agent import Journal
from durable_agent.cli.options import journal_option, load, load_agent
from durable_agent.cli.output import say


@click.command()
@click.argument("run_id", metavar="RUN")
@click.option("--app", metavar="MODULE:AGENT", required=True, help="The Agent, imported from the current directory.")
@click.option("--deps", metavar="MODULE:NAME", help="The object that its tools expect as ctx.deps, if any.")
@journal_option
def resume(journal: Journal, run_id: str, app: str, deps: str | None) -> None:
    """Continue a run, and print its answer."""
    run = journal.run(run_id)
    result = load_agent(app).run_sync(
        run_id=run_id,
        journal=journal,
        thread_id=run.thread_id,
        tenant=run.tenant,
        deps=None if deps is None else load("--deps", deps),
    )
    say(str(result.output))


@click.command()
@click.argument("run_id", metavar="RUN")
@journal_option
def cancel(journal: Journal, run_id: str) -> None:
    """End a run for good. A side effect in flight still finishes."""
    journal.cancel(run_id)
    say(f"Run {run_id!r} is {journal.run(run_id).status}.")
    if journal.pending(run_id):
        say(f"It leaves a question open:\n  durable-agent pending {journal.flag}")
