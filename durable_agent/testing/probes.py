"""Changes to the engine for a process that is about to be thrown away. Nothing here is ever undone.

They see every run in the process: also a sub-agent's, and one that a tool starts.
"""

import copy
import dataclasses
import inspect
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from typing import Any

from durable_agent import Model, Tool, clock
from durable_agent.engine import ownership
from durable_agent.engine.runtime.invoke import to_the_end
from durable_agent.engine.runtime.session import Session
from durable_agent.engine.setting import Setting
from durable_agent.journal.storage.writer import Job, Writer

Cross = Callable[[str], None]

_LONGEST_POLL = 0.1
"""A sleep up to this long waits for another task or process, which moving the clock would not hurry."""


def watch_boundaries(cross: Cross, on_effect: Callable[[str], None]) -> None:
    """Call `cross`, from any thread, before and after each commit, model call and tool body.

    `on_effect` gets the name of each side effect whose body returns.
    """
    commit = Writer._commit

    def watched_commit(self: Writer, jobs: list[Job], *args: Any, **kwargs: Any) -> None:
        # A name for each transition, since which of them share a commit differs from run to run.
        names = [f"commit {getattr(job.transition, '__name__', 'write').strip('<>_')}" for job in jobs]
        for name in names:
            cross(f"before {name}")
        commit(self, jobs, *args, **kwargs)
        for name in names:
            cross(f"after {name}")

    def watched_setting(*args: Any, **kwargs: Any) -> Setting:
        setting = Setting(*args, **kwargs)
        given = setting.definition
        tools = {name: _watched_tool(tool, cross, on_effect) for name, tool in given.tools.items()}
        model: Any = given.model and _WatchedModel(given.model, cross)
        return dataclasses.replace(setting, definition=given._replace(model=model, tools=tools))

    Writer._commit = watched_commit  # type: ignore[method-assign]
    vars(ownership)["Setting"] = watched_setting


def skip_long_sleeps(ahead: float, on_skip: Callable[[float], None]) -> None:
    """Move the engine's clock, which starts `ahead` seconds fast, instead of waiting for a provider to settle."""
    now, sleep = clock.now, Session.sleep

    async def skipping(self: Session, seconds: float) -> None:
        nonlocal ahead
        if seconds > _LONGEST_POLL:
            on_skip(seconds)
            ahead, seconds = ahead + seconds, 0
        await sleep(self, seconds)

    clock.now = lambda: now() + timedelta(seconds=ahead)
    Session.sleep = skipping  # type: ignore[method-assign]


class _WatchedModel:
    def __init__(self, model: Model, cross: Cross) -> None:
        self._model = model
        self.complete = _watched(model.complete, "model call", cross)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _watched_tool(tool: Tool[..., Any], cross: Cross, on_effect: Callable[[str], None]) -> Tool[..., Any]:
    watched = copy.copy(tool)
    if tool.options.side_effect:
        watched.function = _watched(tool.function, f"tool {tool.name}", cross, partial(on_effect, tool.name))
    else:
        watched.function = _watched(tool.function, f"read {tool.name}", cross)
    return watched


def _watched(function: Callable[..., Any], name: str, cross: Cross, returned: Callable[[], None] = lambda: None) -> Any:
    async def finish(pending: Awaitable[Any]) -> Any:
        try:
            value = await pending
            returned()
            return value
        finally:
            cross(f"after {name}")

    def watched(*args: Any, **kwargs: Any) -> Any:
        cross(f"before {name}")
        try:
            value = to_the_end(partial(function, *args, **kwargs))
        except BaseException:
            cross(f"after {name}")
            raise
        if inspect.isawaitable(value):
            return finish(value)
        returned()
        cross(f"after {name}")
        return value

    return watched
