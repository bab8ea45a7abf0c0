"""Options and kinds of value that commands share."""

import importlib
import json
import os
import sys
import traceback
from collections.abc import Callable
from functools import wraps
from operator import attrgetter
from typing import Any

import click

from durable_agent import Agent, InvalidInputError, Journal
from durable_agent.text import to_json

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, with nothing shortened.")


def journal_option(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--journal`, and hand the command that journal, open. A mistyped path must not create an empty one."""

    @click.option(
        "--journal",
        "location",
        metavar="PATH_OR_URL",
        envvar="DURABLE_AGENT_JOURNAL",
        show_envvar=True,
        required=True,
        help="The journal's file or SQLAlchemy URL.",
    )
    @wraps(command)
    def with_journal(location: str, **arguments: Any) -> None:
        with Journal(location, create=False) as journal:
            command(journal=journal, **arguments)

    return with_journal


def parse_json(option: str, text: str) -> Any:
    try:
        value = json.loads(text)
        to_json(value)  # The parser takes NaN and 1e999, which JSON cannot hold.
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(
            f"{option} must be JSON, and {text!r} is not: {error}. "
            f"""Text needs double quotes inside the shell's own: {option} '"RF-1"'."""
        ) from error
    return value


def load(option: str, reference: str) -> object:
    """The object that `module:name` names. The current directory is searched first."""
    module_name, _, name = reference.partition(":")
    if not all(part.isidentifier() for part in name.split(".")) or not module_name or "/" in module_name:
        raise InvalidInputError(f"{option} must be module:name, as in shop.support:agent; got {reference!r}.")
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise InvalidInputError(
                f"{option}: there is no module {module_name!r} in {os.getcwd()} or among the installed packages. "
                "Run this from the project's directory, and write shop/support.py as shop.support."
            ) from error
        places = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" at {places[-1].filename}:{places[-1].lineno}" if places else ""
        raise InvalidInputError(
            f"{option}: importing {module_name!r} raised {type(error).__name__}{place}: {error}"
        ) from error
    try:
        return attrgetter(name)(module)
    except AttributeError as error:
        agents = [key for key, value in vars(module).items() if isinstance(value, Agent)]
        hint = f" Its agents: {', '.join(agents)}." if agents else ""
        raise InvalidInputError(f"{option}: module {module_name!r} has no {name!r}.{hint}") from error


def load_agent(reference: str) -> Agent[Any]:
    agent = load("--app", reference)
    if not isinstance(agent, Agent):
        raise InvalidInputError(f"--app must name an Agent; {reference} is a {type(agent).__name__}.")
    return agent
