"""Imports the user's agents and deps. Only the commands that execute, replay or check runs need them."""

import importlib
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any

import click

from durable_agent import InvalidInputError, RunConflictError, RunInfo
from durable_agent.commands import ANY_APP, APP_VARIABLE, DEPS_VARIABLE
from durable_agent.credentials import redact_traceback

if TYPE_CHECKING:
    from durable_agent.runnable import Runnable

app_option = click.option(
    "--app",
    metavar=ANY_APP,
    envvar=APP_VARIABLE,
    show_envvar=True,
    required=True,
    help="An Agent, a workflow or a list of them, imported from the current directory.",
)
deps_option = click.option(
    "--deps",
    metavar="MODULE:NAME",
    envvar=DEPS_VARIABLE,
    show_envvar=True,
    help="The object that tools expect as ctx.deps, if any.",
)


def load(option: str, reference: str) -> object:
    """Import and return the object that `module:name` names. The current directory is searched first."""
    from durable_agent.runnable import Runnable

    module_name, _, name = reference.partition(":")
    if reference == ANY_APP:
        raise InvalidInputError(
            f"Put your own agent in the place of {ANY_APP}, as in shop.support:agent. With {APP_VARIABLE} set, "
            "printed commands name it."
        )
    if not all(part.isidentifier() for part in name.split(".")) or not module_name or "/" in module_name:
        raise InvalidInputError(f"{option} must be module:name, as in shop.support:agent; got {reference!r}.")
    module = _imported(option, module_name)
    try:
        return attrgetter(name)(module)
    except AttributeError as error:
        agents = [key for key, value in vars(module).items() if isinstance(value, Runnable)]
        hint = f" Its agents: {', '.join(agents)}." if agents else ""
        raise InvalidInputError(f"{option}: module {module_name!r} has no {name!r}.{hint}") from error


def _imported(option: str, module_name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    try:
        with redirect_stdout(sys.stderr):  # What it prints must not end up in the command's JSON.
            return importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise InvalidInputError(
                f"{option}: there is no module {module_name!r} in {os.getcwd()} or among the installed packages. "
                "Run this from the project's directory, and write shop/support.py as shop.support."
            ) from error
        places = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" at {places[-1].filename}:{places[-1].lineno}" if places else ""
        raise InvalidInputError(
            f"{option}: importing {module_name!r} raised {type(error).__name__}{place}: {redact_traceback(str(error))}"
        ) from error


def load_deps(reference: str | None) -> object:
    return None if reference is None else load("--deps", reference)


def load_agents(reference: str) -> "list[Runnable[Any]]":
    return _as_agents(load("--app", reference), reference)


def load_everything(references: Sequence[str]) -> "list[Runnable[Any]]":
    """Return the agents and workflows that several `--app` values name.

    A value may also name a `Worker`, or a module, which stands for all the agents, workflows and workers in it.
    """
    from durable_agent.runnable import Runnable
    from durable_agent.worker.api import Worker, agents_of

    agents: dict[int, Runnable[Any]] = {}
    for reference in references:
        is_module = all(part.isidentifier() for part in reference.split("."))
        found = _imported("--app", reference) if is_module else load("--app", reference)
        parts = [found]
        if isinstance(found, ModuleType):
            parts = [value for value in vars(found).values() if isinstance(value, Runnable | Worker)]
        if not parts:
            raise InvalidInputError(f"--app: module {reference!r} has no Agent, workflow or Worker. Name one that has.")
        for part in parts:
            inside = agents_of(part) if isinstance(part, Worker) else _as_agents(part, reference)
            agents |= {id(agent): agent for agent in inside}
    return _as_agents(list(agents.values()), ", ".join(references))


def _as_agents(found: object, reference: str) -> "list[Runnable[Any]]":
    from durable_agent.runnable import Runnable

    agents: list[Any] = list(found) if isinstance(found, list | tuple) and found else [found]
    for agent in agents:
        if not isinstance(agent, Runnable):
            verb = "is" if agent is found else "holds"
            raise InvalidInputError(
                f"--app must name an Agent, a workflow or a list of them; {reference} {verb} a {type(agent).__name__}."
            )
    if len({agent.name for agent in agents}) < len(agents):
        raise InvalidInputError(f"The agents of {reference} need different names; they are {names_of(agents)}.")
    return agents


def agent_named(agents: "list[Runnable[Any]]", name: str | None) -> "Runnable[Any]":
    for agent in agents:
        if agent.name == name:
            return agent
    wanted = "without a name" if name is None else f"named {name!r}"
    raise RunConflictError(f"--app has no agent or workflow {wanted}; it has {names_of(agents)}.")


def agent_for(agents: "list[Runnable[Any]]", run: RunInfo) -> "Runnable[Any]":
    """Return the agent that a run belongs to, and refuse any other.

    Another agent may lack the run's tools, and would answer even an approved call with `unknown-tool`.
    """
    if run.agent is not None and all(agent.name != run.agent for agent in agents):
        raise RunConflictError(
            f"Run {run.run_id!r} belongs to the {run.kind} {run.agent!r}, so it was left alone. "
            f"Give --app that {run.kind}; it has {names_of(agents)}."
        )
    return agents[0] if len(agents) == 1 else agent_named(agents, run.agent)


def names_of(agents: "list[Runnable[Any]]") -> str:
    return ", ".join(repr(agent.name) if agent.name else "one without a name" for agent in agents)
