"""How an error ends a command: one message, and an exit code that a script can act on."""

from typing import Any

import click

from durable_agent import (
    DecisionError,
    DurableAgentError,
    InvalidInputError,
    JournalError,
    RunBusyError,
    RunCancelledError,
    RunConflictError,
    RunNotFoundError,
    RunPausedError,
)
from durable_agent.text import printable

_EXITS: list[tuple[int, str, tuple[type[BaseException], ...]]] = [
    (2, "the command or an argument is wrong", (InvalidInputError,)),
    (3, "the run waits for a person", (RunPausedError,)),
    (4, "no such run", (RunNotFoundError,)),
    (5, "the decision, agent or resume was refused", (DecisionError, RunConflictError, RunCancelledError)),
    (6, "another process is executing the run", (RunBusyError,)),
    (7, "the journal cannot be opened, read or written", (JournalError,)),
    (1, "the run failed; resume continues it", (DurableAgentError,)),
]

EXIT_CODES = "\b\nExit codes:\n" + "\n".join(f"  {code}  {meaning}" for code, meaning, _ in sorted(_EXITS))


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DurableAgentError as error:
            click.echo(f"{type(error).__name__}: {printable(str(error))}", err=True)
            ctx.exit(next(code for code, _, kinds in _EXITS if isinstance(error, kinds)))
