"""Changes to the engine for a process that is about to be thrown away. Nothing here is ever undone.

They are made on classes, so they see every run in the process, also one that a tool starts.
"""

import copy
import dataclasses
import inspect
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, cast

from durable_agent import Model, Tool, clock
from durable_agent.engine.loop import Loop
from durable_agent.engine.session import Session
from durable_agent.engine.setting import Setting
from durable_agent.journal.runs import Claim
from durable_agent.journal.writer import Job, Writer

Cross = Callable[[str], None]

_LONGEST_POLL = 0.1
"""A sleep up to this long waits for another task or process, which moving the clock would not hurry."""


def watch_boundaries(cross: Cross) -> None:
    """Call `cross`, from any thread, before and after each commit, model call and tool body."""
    commit, start = Writer._commit, Loop.__init__

    def watched_commit(self: Writer, jobs: list[Job], *args: Any, **kwargs: Any) -> None:
        # A name for each transition, since which of them share a commit differs from run to run.
        names = [f"commit {getattr(job.transition, '__name__', 'write').strip('<>_')}" for job in jobs]
        for name in names:
            cross(f"before {name}")
        commit(self, jobs, *args, **kwargs)
        for name in names:
            cross(f"after {name}")

    def watched_start(self: Loop, setting: Setting, claim: Claim) -> None:
        given = setting.definition
        tools = {name: _watched_tool(tool, cross) for name, tool in given.tools.items()}
        watched = given._replace(model=_WatchedModel(cast(Any, given.model), cross), tools=tools)
        start(self, dataclasses.replace(setting, definition=watched), claim)

    Writer._commit = watched_commit  # type: ignore[method-assign]
    Loop.__init__ = watched_start  # type: ignore[method-assign]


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


def _watched_tool(tool: Tool[..., Any], cross: Cross) -> Tool[..., Any]:
    watched = copy.copy(tool)
    watched.function = _watched(tool.function, f"{'tool' if tool.options.side_effect else 'read'} {tool.name}", cross)
    return watched


def _watched(function: Callable[..., Any], name: str, cross: Cross) -> Any:
    async def finish(value: Awaitable[Any]) -> Any:
        try:
            return await value
        finally:
            cross(f"after {name}")

    def watched(*args: Any, **kwargs: Any) -> Any:
        cross(f"before {name}")
        value = None
        try:
            value = function(*args, **kwargs)
        finally:
            if not inspect.isawaitable(value):
                cross(f"after {name}")
        return finish(value) if inspect.isawaitable(value) else value

    return watched
