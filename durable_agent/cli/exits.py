"""Turns the error that ends a command into one message, and an exit code that a script can act on."""

import os
import sys
import traceback
from itertools import takewhile
from typing import Any, NoReturn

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
    RunWaitingError,
)
from durable_agent.cli.output import print_json, say
from durable_agent.credentials import redact_traceback


class NotConfirmedError(DurableAgentError):
    """Raised if nobody agreed to `plan`, so that nothing was changed."""

    def __init__(self, message: str, plan: object = None) -> None:
        super().__init__(message)
        self.plan = plan


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, which ends a command as Ctrl-C does but has its own exit code."""


NEEDS_A_PERSON = 3
_CLOSED_PIPE = 141

_EXITS: list[tuple[int, str, tuple[type[BaseException], ...]]] = [
    (2, "the command or an argument is wrong", (InvalidInputError, click.UsageError)),
    (9, "the run is parked until a time or a result", (RunWaitingError,)),
    (NEEDS_A_PERSON, "something needs a person", (RunPausedError,)),
    (4, "no such run", (RunNotFoundError,)),
    (
        5,
        "the decision, message, result, agent or resume was refused",
        (DecisionError, RunConflictError, RunCancelledError),
    ),
    (6, "another process is executing the run", (RunBusyError,)),
    (7, "the journal cannot be opened, read or written", (JournalError,)),
    (8, "not confirmed, so nothing was changed", (NotConfirmedError,)),
    (143, "stopped by SIGTERM", (Terminated,)),
    (130, "interrupted", (KeyboardInterrupt, click.Abort)),
    (1, "the run failed; resume continues it", (Exception,)),
]
"""Each exit code with its meaning and its errors. The first match counts, so a subclass comes before its base."""

EXIT_CODES = "\b\nExit codes:\n" + "\n".join(f"  {code:>3}  {meaning}" for code, meaning, _ in sorted(_EXITS))


def exit_code(error: BaseException) -> int:
    return next(code for code, _, kinds in _EXITS if isinstance(error, kinds))


def describe(error: BaseException) -> dict[str, object]:
    """Return an error in the form that `--json` prints."""
    message = error.format_message() if isinstance(error, click.ClickException) else str(error) or "Interrupted."
    if not isinstance(error, DurableAgentError | click.ClickException):
        message = redact_traceback(message)
    details = {
        name: getattr(error, name)
        for name in ("pending", "waits", "plan")
        if isinstance(error, DurableAgentError) and hasattr(error, name)
    }
    return {"type": type(error).__name__, "message": message, "exit_code": exit_code(error), **details}


class Commands(click.Group):
    """The group of all commands. It reports their errors, and accepts `--json` and `--journal` before their names."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """List the commands as they were registered, which is the order in which a person on call needs them."""
        return list(self.commands)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # A usage error comes before the command has seen its own --json.
        ctx.meta["json"] = "--json" in takewhile("--".__ne__, args)
        at = 0
        while at < len(args) and args[at].partition("=")[0] in ("--json", "--journal"):
            at += 2 if args[at] == "--journal" else 1
        if at < len(args):  # People type these two options before the command's name as often as after it.
            args = [args[at], *args[:at], *args[at + 1 :]]
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            _fail(ctx, error)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _refuse_repeats(click.Context(command, ctx, name, resilient_parsing=True), rest)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
            ctx.exit(_CLOSED_PIPE)
        except click.exceptions.Exit:
            raise
        except (Exception, KeyboardInterrupt) as error:
            _fail(ctx, error)


def _refuse_repeats(ctx: click.Context, args: list[str]) -> None:
    """Refuse an option that is given twice. Click would keep its last value and silently drop the others."""
    _, _, given = ctx.command.make_parser(ctx).parse_args(args.copy())
    for option in given:
        if isinstance(option, click.Option) and not (option.is_flag or option.multiple) and given.count(option) > 1:
            raise click.UsageError(f"{option.opts[0]} was given more than once. It takes one value.", ctx)


def _fail(ctx: click.Context, error: BaseException) -> NoReturn:
    if ctx.meta["json"]:
        print_json({"error": describe(error)})
    elif isinstance(error, DurableAgentError):
        say(f"{type(error).__name__}: {error}", err=True)
    elif isinstance(error, KeyboardInterrupt | click.Abort):
        say("\nInterrupted.", err=True)
    elif isinstance(error, click.ClickException):
        raise error
    else:
        say(redact_traceback("".join(traceback.format_exception(error)).rstrip()), err=True)
    ctx.exit(exit_code(error))
