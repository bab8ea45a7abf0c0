"""The code that is to be deployed: its tools at any depth, and which of a journal's runs are its own."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from durable_agent.engine.driver import Driver
from durable_agent.engine.workflow.driver import WorkflowDriver
from durable_agent.errors import InvalidInputError
from durable_agent.journal.queries.deploys import Starter
from durable_agent.preflight.reach import referred_to
from durable_agent.preflight.report import Accepted
from durable_agent.runnable import Runnable, driver_of
from durable_agent.tools.definition import Tool, tool

_Tools = list[Tool[..., Any]]


class _Toolbox:
    """The tools of some agents and workflows, including those of their sub-agents and child workflows."""

    def __init__(self, runnables: Iterable[Runnable[Any]]) -> None:
        self._owners: defaultdict[str, list[tuple[str | None, Tool[..., Any]]]] = defaultdict(list)
        self._functions: dict[str, Callable[..., Any]] = {}
        """The plain functions that a workflow refers to, by name. Any of them may be one of its steps."""
        self._drivers: set[Driver] = set()
        self._agents: set[str | None] = set()
        for runnable in runnables:
            self._add_all(runnable.name, driver_of(runnable))

    def add(self, owner: str | None, made: Tool[..., Any]) -> None:
        if (owner, made) not in self._owners[made.name]:
            self._owners[made.name].append((owner, made))
        if made.delegation:
            self._add_all(made.name, made.delegation.driver)

    def _add_all(self, name: str | None, driver: Driver) -> None:
        if driver in self._drivers:
            return
        self._drivers.add(driver)
        self._agents.add(name)
        listed = driver.tools.values()
        for found in referred_to(driver.signature.function) if isinstance(driver, WorkflowDriver) else listed:
            if isinstance(found, Tool):
                self.add(name, found)
            elif isinstance(found, Runnable):
                self._add_all(found.name, driver_of(found))
            else:
                self._functions.setdefault(found.__name__, found)

    def __contains__(self, name: str) -> bool:
        return bool(self._owners.get(name)) or name in self._functions or name in self._agents

    def named(self, name: str, agent: str | None) -> _Tools:
        """Return the agent's own tools of this name, or else any other agent's: a key does not depend on the agent."""
        if not self._owners.get(name) and name in self._functions:
            with suppress(InvalidInputError):
                self.add(None, tool(self._functions.pop(name), name=name))
        found = self._owners.get(name, [])
        return [made for owner, made in found if owner == agent] or [made for _, made in found]


class Code:
    """The agents and workflows to be deployed, matched with those that have runs in the journal.

    `called` maps each agent and workflow in the journal to the names of the tools that it has called.
    """

    def __init__(
        self,
        runnables: Sequence[Runnable[Any]],
        called: Mapping[Starter, Mapping[str, str]],
        accepted: Accepted,
        is_exclusive: bool,
    ) -> None:
        self.tools, self.called = _Toolbox(runnables), called
        self._by_name = {runnable.name: runnable for runnable in runnables}
        self._accepted, self._is_exclusive = accepted, is_exclusive
        known = {starter.name for starter in called}
        new = [(runnable, _Toolbox([runnable])) for runnable in runnables if runnable.name not in known]
        self._renamed = {
            starter: runnable
            for starter, names in called.items()
            for runnable, tools in new
            if starter.kind == ("agent" if driver_of(runnable).model else "workflow")
            if 2 * sum(name in tools for name in names) >= max(len(names), 1)
        }
        """The guessed renames.

        An agent or workflow that has never run is taken for an older one under a new name, if it has at least half of
        the tools that the older one called.
        """

    def successor(self, starter: Starter) -> Runnable[Any] | None:
        """Return this code's version of an agent or workflow in the journal, under its old name or a new one."""
        return self._by_name.get(starter.name) or self._renamed.get(starter)

    def owns(self, starter: Starter) -> bool:
        """Return whether the starter's runs belong to this code, and not to another app that shares the journal."""
        if starter.kind == "tool":
            return False
        if starter.name in self._by_name:
            return True
        return (self._is_exclusive or starter in self._renamed) and not self._accepted.has("agent", starter.name)


def called_by(starter: Starter) -> str:
    """Name the starter of a run for a message, as in "the agent 'support'"."""
    if starter.kind == "tool":
        return "run_tool or a guard"
    return f"the {starter.kind} {starter.name!r}" if starter.name else "an agent without a name"
