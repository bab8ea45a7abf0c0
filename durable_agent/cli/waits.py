"""The `deliver` command, which gives a run the result that it waits for."""

import click

from durable_agent import DecisionError, Journal
from durable_agent.cli.advice import suggest_next
from durable_agent.cli.options import (
    Tenant,
    as_text,
    journal_option,
    json_option,
    parse_result,
    run_argument,
    tenant_option,
)
from durable_agent.cli.output import print_json, tell


@click.command()
@run_argument()
@click.argument("name")
@click.option("--result", metavar="TEXT_OR_JSON", callback=as_text, help="What the model gets as the call's result.")
@tenant_option
@json_option
@journal_option
def deliver(journal: Journal, run_id: str, name: str, result: str | None, tenant: Tenant, as_json: bool) -> None:
    """Give a run the result that it waits for, or will.

    NAME is the name that its tool gave to WaitFor. The first result stands.
    """
    value = None if result is None else parse_result(result)
    waiting = sorted({wait.run_id for wait in journal.waits(run_id, tenant=tenant) if wait.name == name})
    if not journal.deliver(run_id, name, value, tenant=tenant):
        status = journal.run(run_id).status
        late = f"has a result named {name!r} already, or its deadline has passed"
        why = f"is {status}" if status in ("completed", "cancelled") else late
        raise DecisionError(f"Run {run_id!r} {why}. Nothing was changed.")
    if waiting and run_id not in waiting:  # The journal passed the result on to the sub-agent that waits.
        (run_id,) = waiting
    if as_json:
        print_json({"run_id": run_id, "name": name, "awaited": bool(waiting), "root": journal.root(run_id)})
        return
    if waiting:
        tell(f"Delivered {name!r} to run {run_id!r}.")
    else:
        tell(f"No call of run {run_id!r} waits for {name!r} yet. The result is kept until one does.")
    suggest_next(journal, run_id)
