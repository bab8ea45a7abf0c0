"""The `send` command, which gives a run a message from its user."""

import click

from durable_agent import InvalidInputError, Journal, RunConflictError
from durable_agent.cli.advice import suggest_next
from durable_agent.cli.options import (
    Tenant,
    as_text,
    journal_option,
    json_option,
    read_stdin,
    run_argument,
    tenant_option,
)
from durable_agent.cli.output import print_json, tell


@click.command()
@run_argument()
@click.argument("text", callback=as_text)
@click.option("--id", "message_id", metavar="ID", help="Names the message, so that it is never sent twice.")
@tenant_option
@json_option
@journal_option
def send(journal: Journal, run_id: str, text: str, message_id: str | None, tenant: Tenant, as_json: bool) -> None:
    """Give an agent's run a message from its user.

    No new effect starts until the model has read it. Calls that have not started are dropped, also those that await
    approval. A TEXT of - is read from stdin, as UTF-8.
    """
    text = read_stdin("message") if text == "-" else text
    if not text.strip():
        raise InvalidInputError("The message is empty, as it is when a shell variable is not set. Nothing was sent.")
    notes = journal.notes(run_id, tenant=tenant) if message_id else []
    is_repeat = any(note.kind == "message" and note.data.get("id") == message_id for note in notes)
    if not journal.send(run_id, text, id=message_id, tenant=tenant):
        run = journal.run(run_id)
        raise RunConflictError(
            f"Run {run_id!r} is {'cancelled' if run.is_undoing else run.status}, so the message was not sent. "
            "Start a new run with it, in the same thread if it has one."
        )
    if as_json:
        print_json({"run": journal.run(run_id), "id": message_id, "repeated": is_repeat})
        return
    if is_repeat:
        tell(f"Run {run_id!r} already has a message with the id {message_id!r}, so this one was not added.")
    else:
        tell(f"Sent to run {run_id!r}. No new effect starts until its model has read it; one in flight still finishes.")
    suggest_next(journal, run_id)
