"""The `durable-agent` command, with which an operator inspects runs, answers questions and looks after a journal.

The list in `main` below shows the module of each command. `cancel` in `control.py` is a short one to read first. The
docstring of a command is its `--help` text. Commands import the engine inside their functions, so that those which only
read the journal start quickly.

The modules that commands share:
    options, filters  common options, and the parsing of their values
    output, timeline  printing text, tables, JSON and a run's history
    advice            the suggested next commands
    exits             error messages and exit codes
    apps              importing the user's agents
"""

import click

from durable_agent.cli import (
    calls,
    check,
    completion,
    control,
    encryption,
    inspect,
    messages,
    questions,
    replay,
    resolve,
    runs,
    status,
    upkeep,
    waits,
    worker,
)
from durable_agent.cli.exits import EXIT_CODES, Commands

__all__ = ["main"]


@click.group(
    cls=Commands,
    commands=[
        status.status,
        runs.runs,
        runs.show,
        calls.calls,
        questions.pending,
        resolve.resolve,
        messages.send,
        waits.deliver,
        control.resume,
        control.cancel,
        control.fork,
        control.run,
        worker.worker,
        check.check,
        inspect.inspect,
        runs.export,
        replay.replay,
        upkeep.backup,
        upkeep.prune,
        upkeep.erase,
        upkeep.release,
        upkeep.migrate,
        encryption.new_key,
        encryption.encrypt,
        completion.completion,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=EXIT_CODES,
)
@click.version_option(package_name="durable-agent")
def main() -> None:
    """See what agent runs are stuck, and put them right. Start with `status`."""
