"""Commands for the questions that only a person can answer."""

import os
import pwd
from typing import get_args

import click

from durable_agent import Journal
from durable_agent.cli.options import journal_option, json_option, parse_json
from durable_agent.cli.output import RESUMABLE, print_json, resume_command, say
from durable_agent.errors import explain
from durable_agent.records import Decision
from durable_agent.text import to_json


@click.command()
@json_option
@journal_option
def pending(journal: Journal, as_json: bool) -> None:
    """List open questions, with the commands that answer them."""
    questions = journal.pending()
    if as_json:
        print_json(questions)
        return
    for question in questions:
        say(explain(question, journal.flag))
        # The story shortens arguments, and nobody should approve what they cannot read.
        say(f"Arguments: {to_json(question.args)}")
        if question.tenant is not None:
            say(f"Tenant: {question.tenant!r}")
        if question.idempotency_key:
            say(f"Idempotency key: {question.idempotency_key}")
        say("")
    if not questions:
        say("No question is waiting.")


@click.command()
@click.argument("question_id", metavar="ID", type=click.IntRange(0, 2**63 - 1))
@click.argument("decision", metavar="DECISION", type=click.Choice(get_args(Decision), case_sensitive=False))
@click.option("--result", metavar="JSON", help="With done: what the tool would have returned.")
@click.option("--message", help="Words for the model.")
@click.option("--note", help="Words for the journal alone.")
@journal_option
def resolve(
    journal: Journal, question_id: int, decision: Decision, result: str | None, message: str | None, note: str | None
) -> None:
    """Answer a question. Nothing runs until the run is resumed.

    \b
    When nobody can tell whether a side effect happened:
      done     it happened
      retry    it did not; run it once more
      skip     it did not; go on without it
      abandon  nobody will ever know; never try it again
    When a call needs approval, or repeats an earlier one:
      approve  run it
      deny     go on without it
    """
    value = None if result is None else parse_json("--result", result)
    question = journal.resolve(question_id, decision, result=value, message=message, by=_user(), note=note)
    say(f"Question {question.id} about {question.tool} is answered: {decision}.")
    if journal.run(question.run_id).status in RESUMABLE:
        say(f"Continue the run:\n  {resume_command(question.run_id, journal)}")


def _user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # Containers often run under an id that has no account.
        return f"uid {os.getuid()}"
