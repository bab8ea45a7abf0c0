"""The `durable-agent` command."""

import click

from durable_agent.cli import control, questions, runs
from durable_agent.cli.exits import EXIT_CODES, Commands

__all__ = ["main"]


@click.group(
    cls=Commands,
    commands=[runs.runs, runs.show, questions.pending, questions.resolve, control.resume, control.cancel],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=EXIT_CODES,
)
@click.version_option(package_name="durable-agent")
def main() -> None:
    """Read a journal of agent runs, answer its questions, and resume or cancel its runs."""
