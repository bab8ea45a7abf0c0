"""What an agent and a workflow have in common: a name, a driver, and the ways to run."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Any, Generic

from durable_agent.checks import require
from durable_agent.engine.driver import Driver
from durable_agent.engine.ownership import RUN_RETRY
from durable_agent.engine.runtime.session import outlast
from durable_agent.events import Event
from durable_agent.journal.transitions.runs import RunSpec
from durable_agent.launch import launch
from durable_agent.records import Output, RunResult
from durable_agent.tools.definition import Tool


class Runnable(ABC, Generic[Output]):
    name: str | None
    _driver: Driver

    @abstractmethod
    def _spec(self, keywords: Any) -> RunSpec:
        """Check the keywords of a run."""

    @abstractmethod
    def as_tool(self, description: str | None = None) -> Tool[..., Any]: ...

    async def _run(self, keywords: Any, streams: bool = False) -> RunResult[Output]:
        return await launch(self._spec(keywords), self._driver, keywords, retry=RUN_RETRY, streams=streams)

    async def _stream(self, keywords: Any) -> AsyncGenerator[Event, None]:
        given = keywords.get("on_event")
        require(given is None, "on_event", "left out, since stream yields the events", given)
        queue: asyncio.Queue[Event | None] = asyncio.Queue()
        task = asyncio.create_task(self._run({**keywords, "on_event": queue.put}, streams=True))
        task.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while event := await queue.get():
                yield event
            await task
        finally:
            task.cancel()
            await outlast(task)


def driver_of(runnable: Runnable[Any]) -> Driver:
    """For the workers, which execute runs without `run`."""
    return runnable._driver


def spec_for(runnable: Runnable[Any], keywords: Any) -> RunSpec:
    """For the workers, which start runs without `run`."""
    return runnable._spec(keywords)
