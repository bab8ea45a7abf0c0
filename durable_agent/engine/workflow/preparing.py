"""Gets a step ready for the path that every call takes, by adding what only its workflow knows.

That is the step's tool, the name that tells it apart from equal steps, the recorded steps that it may be a renamed copy
of, and which of its arguments are the workflow's secrets.
"""

import asyncio
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from itertools import islice
from typing import Any

from durable_agent.engine.calls.planning import annotated, remember_secrets
from durable_agent.engine.setting import Setting
from durable_agent.engine.workflow.steps import MOST_COMPARED, Step, Steps, likenesses
from durable_agent.entries import CallEntry, Unseen
from durable_agent.journal.queries import history
from durable_agent.text import storable, to_json
from durable_agent.tools.definition import Tool

_enclosing: ContextVar["tuple[Preparer, CallEntry] | None"] = ContextVar("step", default=None)
"""The preparer and the call of the step in whose task this code runs."""


class _Below:
    """The calls that earlier executions made in a workflow's child runs, as `history.precedents_below` gives them."""

    def __init__(self, calls: list[tuple[str | None, Unseen, CallEntry]]) -> None:
        self._calls: defaultdict[str, dict[str | None, list[tuple[Unseen, CallEntry]]]] = defaultdict(dict)
        """The calls by their tool, and then by their run's agent."""
        self._by_form: dict[tuple[str, str | None], defaultdict[str, list[Unseen]]] = {}
        for agent, marked, call in calls:
            self._calls[call.tool].setdefault(agent, []).append((marked, call))

    def equal_to(self, tool: Tool[..., Any], call: CallEntry, excluded: Sequence[str]) -> Iterator[Unseen]:
        """Yield those that equal a new call, except in the runs of the `excluded` agents."""
        for agent in (agent for agent in self._calls[tool.name] if agent not in excluded):
            if (by_form := self._by_form.get((tool.name, agent))) is None:
                by_form = self._by_form[tool.name, agent] = defaultdict(list)
                for marked, other in self._calls[tool.name][agent]:
                    for form in likenesses(tool, other):
                        by_form[form].append(marked)
            yield from by_form.get(likenesses(tool, call)[0], ())


class Preparer:
    """Prepares the steps of one execution. `secrets` are the secret values among the workflow's own arguments."""

    def __init__(self, setting: Setting, steps: Steps, secrets: Sequence[str]) -> None:
        self._setting, self._session, self._steps, self._secrets = setting, setting.session, steps, secrets
        self._above = _enclosing.get() if steps.is_nested else None
        self._path: list[str] = [*self._above[0]._path, str(self._above[1].step)] if self._above else []
        """The names of the steps that this workflow is nested in, outermost first."""
        self._below: _Below | None = None
        """The effects and decisions in child runs, which are read when a new step first needs them."""
        self._settings: dict[Tool[..., Any] | None, Setting] = {}
        self._reading = asyncio.Lock()

    def enter(self, step: Step) -> None:
        """Mark the current task as the step's, so that a child workflow that it starts can find its parent."""
        _enclosing.set((self, step.call))

    async def prepare(self, step: Step) -> Setting:
        """Return the setting to run the step in. A new step is also counted against the limits, and annotated."""
        setting = self._setting_for(step)
        if not step.call.seq:
            await self.note_forerunners(step)
            if self._session.interrupted:
                raise asyncio.CancelledError
            if not (step.amend or setting.budget.take_calls(1)):
                setting.budget.check_calls()
            step.call = _hiding(annotated(setting, step.call), self._secrets)
        remember_secrets([step.call])
        return setting

    async def note_forerunners(self, step: Step) -> None:
        """List in a new step's call the recorded calls whose place it may be taking. `renames.py` judges them."""
        if not (step.tool and step.tool.acts):
            return
        found = await self._forerunners(step.tool, step.call, ())
        if last := self._steps.forerunner(step.call):
            found.append(Unseen(*last.ref, last.tool, "decided"))
        if found:
            # A call may be found twice, and then counts as "renamed", which says more.
            unique = {marked.ref: marked for marked in sorted(found, key=lambda marked: marked.why == "renamed")}
            step.call = step.call._replace(unseen=storable(to_json(list(unique.values()))))

    def _setting_for(self, step: Step) -> Setting:
        """Return the run's setting with only the step's tool. A deliberate step's name becomes part of its effect."""
        tool = step.tool
        if tool not in self._settings:
            self._settings[tool] = replace(self._setting, tools={tool.name: tool} if tool else {})
        setting = self._settings[tool]
        if not step.is_deliberate:
            return setting
        return replace(setting, place=setting.place._replace(step=to_json([*self._path, step.call.step])))

    async def _forerunners(self, tool: Tool[..., Any], call: CallEntry, inside: tuple[str, ...]) -> list[Unseen]:
        """Search this workflow, its children and its parents. `inside` names the children that the new call is in."""
        steps = self._steps
        if steps.unread_children or (steps.has_children and self._below is None):
            await self._read_children()
        found = [Unseen(*equal.ref, equal.tool, "renamed") for equal in steps.left_behind(tool, call)]
        # A child that is still reached may have lost a step too, but a completed child never shows which. So its
        # effects and decisions all count, unless it runs the same workflow as the new call, whose own steps are known.
        if self._below:
            found += islice(self._below.equal_to(tool, call, inside), MOST_COMPARED)
        if self._above:
            found += await self._above[0]._forerunners(tool, call, (*inside, self._above[1].tool))
        return found

    async def _read_children(self) -> None:
        read = self._session.store.read
        async with self._reading:
            if children := dict(self._steps.unread_children):
                found = await asyncio.to_thread(read, history.calls_below, [*children.values()])
                for name, calls_inside in zip(children, found, strict=True):
                    self._steps.add_below(name, calls_inside)
            if self._below is None:
                self._below = _Below(
                    await asyncio.to_thread(read, history.precedents_below, self._setting.tenure.run_id)
                )


def _hiding(call: CallEntry, secrets: Sequence[str]) -> CallEntry:
    """Mark the workflow's secrets as secret in a step's arguments too, whatever the tool's parameters are called."""

    def places(value: Any, *path: str | int) -> Iterator[list[str | int]]:
        if isinstance(value, dict | list):
            for name, part in value.items() if isinstance(value, dict) else enumerate(value):
                yield from places(part, *path, name)
        elif str(value) in secrets:
            yield list(path)

    found = list(places(json.loads(call.args))) if secrets else []
    return call._replace(secrets=storable(to_json(json.loads(call.secrets or "[]") + found))) if found else call
