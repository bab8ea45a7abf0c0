"""Patches the engine inside a child process of the crash test. The process is thrown away, so no patch is ever undone.

The patches affect every run in the process, including a sub-agent's and one that a tool starts.
"""

import inspect
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from typing import Any

from durable_agent import Model, Tool, clock
from durable_agent.engine import observing
from durable_agent.engine.runtime.invoke import to_the_end
from durable_agent.engine.runtime.session import Session
from durable_agent.journal.storage import writer
from durable_agent.tools import receipts

Cross = Callable[[str], None]

_LONGEST_POLL = 0.1
"""The longest sleep, in seconds, that is not skipped.

So short a sleep waits for another task or process, which moving the clock would not hurry.
"""


def watch_boundaries(cross: Cross, on_effect: Callable[[str], None]) -> None:
    """Call `cross`, from any thread, before and after each commit, model call and tool body.

    `on_effect` gets the name of each side effect whose body returns.
    """
    writer.on_boundary = cross
    observing.probe = _Boundaries(cross, on_effect)


def keep_receipts_apart(point: str) -> None:
    """Give this point's receipts their own keys.

    Every point plays the same run against the user's database, and must not take the receipts of earlier points for its
    own.
    """
    receipts.key_prefix = f"{point}/"


def skip_long_sleeps(ahead: float, on_skip: Callable[[float], None]) -> None:
    """Make long sleeps move the engine's clock instead of waiting, as for a provider to settle.

    The clock starts `ahead` seconds fast, and `on_skip` gets the seconds of each skipped sleep.
    """
    now, sleep = clock.now, Session.sleep

    async def skipping(self: Session, seconds: float) -> None:
        nonlocal ahead
        if seconds > _LONGEST_POLL:
            on_skip(seconds)
            ahead, seconds = ahead + seconds, 0
        await sleep(self, seconds)

    clock.now = lambda: now() + timedelta(seconds=ahead)
    Session.sleep = skipping  # type: ignore[method-assign]


class _Boundaries(observing.Probe):
    quick_read = 86_400.0
    """A limit that no read reaches, so that each play crosses the same boundaries however slow its reads are."""

    def __init__(self, cross: Cross, on_effect: Callable[[str], None]) -> None:
        self._cross, self._on_effect = cross, on_effect

    def tool(self, tool: Tool[..., Any]) -> Any:
        if tool.options.side_effect:
            return _watched(tool.function, f"tool {tool.name}", self._cross, partial(self._on_effect, tool.name))
        return _watched(tool.function, f"read {tool.name}", self._cross)

    def model(self, model: Model) -> Any:
        return _watched(model.complete, "model call", self._cross)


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
