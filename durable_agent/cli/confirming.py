"""Gets a person's consent before a command does something that cannot be undone."""

import click

from durable_agent.cli.exits import NotConfirmedError
from durable_agent.cli.options import can_ask

yes_option = click.option("--yes", "-y", is_flag=True, help="Do it without asking.")
dry_run_option = click.option("--dry-run", "-n", is_flag=True, help="Only say what it would do.")


def confirm(plan: object, as_json: bool) -> None:
    """Ask a person, who has been shown the plan, to agree. Raise `NotConfirmedError` if they decline or are absent."""
    if as_json or not can_ask():
        raise NotConfirmedError("Nothing was changed. Add --yes to go ahead, or run this in a terminal.", plan)
    if not click.confirm("It cannot be undone. Go ahead?"):
        raise NotConfirmedError("Nothing was changed.", plan)
