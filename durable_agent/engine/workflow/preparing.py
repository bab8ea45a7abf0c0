"""Gets a step ready for the path that every call takes, by adding what only its workflow knows.

That is the step's tool, the name that tells it apart from equal steps, the recorded steps that it may be a renamed copy
of, and which of its arguments are the workflow's secrets.
"""

import asyncio
import json
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from durable_agent.engine.calls.planning import annotated, remember_secrets
from durable_agent.engine.setting import Setting
from durable_agent.engine.workflow.steps import Step, Steps
from durable_agent.entries import CallEntry, Unseen
from durable_agent.journal.queries import history
from durable_agent.text import storable, to_json
from durable_agent.tools.definition import Tool

_enclosing: ContextVar["tuple[Preparer, str] | None"] = ContextVar("step", default=None)
"""The preparer and the name of the step in whose task this code runs."""


class Preparer:
    """Prepares the steps of one execution. `secrets` are the secret values among the workflow's own arguments."""

    def __init__(self, setting: Setting, steps: Steps, secrets: Sequence[str]) -> None:
        self._setting, self._session, self._steps, self._secrets = setting, setting.session, steps, secrets
        self._above = _enclosing.get() if steps.is_nested else None
        self._path: list[str] = [*self._above[0]._path, self._above[1]] if self._above else []
        """The names of the steps that this workflow is nested in, outermost first."""
        self._settings: dict[Tool[..., Any] | None, Setting] = {}
        self._reading = asyncio.Lock()

    def enter(self, step: Step) -> None:
        """Mark the current task as the step's, so that a child workflow that it starts can find its parent."""
        _enclosing.set((self, str(step.call.step)))

    async def prepare(self, step: Step) -> Setting:
        """Return the setting to run the step in. A new step is also counted against the limits, and annotated."""
        setting = self._setting_for(step)
        if not step.call.seq:
            if step.tool and (equal := await self._left_behind(step.tool, step.call)):
                renamed = [Unseen(call.run_id, call.seq, call.tool, "renamed") for call in equal]
                step.call = step.call._replace(unseen=storable(to_json(renamed)))
            if self._session.interrupted:
                raise asyncio.CancelledError
            if not (step.amend or setting.budget.take_calls(1)):
                setting.budget.check_calls()
            step.call = _hiding(annotated(setting, step.call), self._secrets)
        remember_secrets([step.call])
        return setting

    def _setting_for(self, step: Step) -> Setting:
        """Return the run's setting with only the step's tool. A deliberate step's name becomes part of its effect."""
        tool = step.tool
        if tool not in self._settings:
            self._settings[tool] = replace(self._setting, tools={tool.name: tool} if tool else {})
        setting = self._settings[tool]
        if not step.is_deliberate:
            return setting
        return replace(setting, place=setting.place._replace(step=to_json([*self._path, step.call.step])))

    async def _left_behind(self, tool: Tool[..., Any], call: CallEntry) -> list[CallEntry]:
        """Return the recorded calls that a new step may be a renamed copy of, also in child and parent workflows."""
        if self._steps.unread_children and tool.acts:
            async with self._reading:
                if children := dict(self._steps.unread_children):
                    found = await asyncio.to_thread(self._session.store.read, history.calls_below, [*children.values()])
                    for name, calls_inside in zip(children, found, strict=True):
                        self._steps.add_below(name, calls_inside)
        equal = self._steps.left_behind(tool, call)
        return equal + await self._above[0]._left_behind(tool, call) if self._above else equal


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
