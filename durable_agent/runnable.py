"""What an agent and a workflow have in common: a name, a driver, and the ways to run."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Unpack

from durable_agent.checks import require
from durable_agent.engine.driver import Driver
from durable_agent.engine.ownership import RUN_RETRY
from durable_agent.engine.runtime.session import outlast
from durable_agent.engine.runtime.threads import block_on
from durable_agent.events import Event
from durable_agent.journal.transitions.runs import RunSpec
from durable_agent.keywords import CallKeywords, ReplayKeywords
from durable_agent.launch import launch
from durable_agent.records import Output, RunResult
from durable_agent.tools.definition import Tool

if TYPE_CHECKING:
    from durable_agent.replay.results import Replay


class Runnable(ABC, Generic[Output]):
    """The base class of `Agent` and `Workflow`."""

    name: str | None
    output_type: Any
    _driver: Driver
    _keywords: ClassVar[type]
    """The `TypedDict` of the keywords that a run takes."""
    _settings: ClassVar[tuple[str, ...]]
    """The attributes that decide what a run does."""

    @abstractmethod
    def _spec(self, keywords: Any) -> RunSpec:
        """Check the keywords of a run, and return them in the form that the journal takes."""

    @abstractmethod
    def as_tool(self, description: str | None = None) -> Tool[..., Any]:
        """Return a tool that runs this agent or workflow as a child of the calling run."""

    async def replay(self, **keywords: Unpack[ReplayKeywords]) -> "Replay":
        """Try this code on a recorded run, and return a `Replay` that says where the two differ.

        Give `run_id` and `journal`, or the `file` that `durable-agent export` wrote. Each call is answered from the
        record, so no tool runs and nothing is written. An agent's model is really asked.
        """
        from durable_agent.replay.api import replay  # Most programs never replay, and they start sooner without it.

        return await replay(self._driver, keywords)

    def replay_sync(self, **keywords: Unpack[ReplayKeywords]) -> "Replay":
        """Do what `replay` does, from blocking code."""
        return block_on(self.replay(**keywords))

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
    """Return the driver of an agent or a workflow, for code that executes runs without `run`, as a worker does."""
    return runnable._driver


def keywords_of(runnable: Runnable[Any]) -> list[str]:
    """Return the names of a run's keywords: `run_id`, then those that say what the run is to do, then the rest."""
    common = CallKeywords.__annotations__
    own = [name for name in runnable._keywords.__annotations__ if name not in common]
    return ["run_id", *own, *(name for name in common if name != "run_id")]


def differences(first: Runnable[Any], second: Runnable[Any]) -> list[str]:
    """Return the names of the settings in which two agents or workflows differ."""
    if first._keywords is not second._keywords:
        return ["kind"]
    return [name for name in first._settings if getattr(first, name) != getattr(second, name)]


async def run_with(runnable: Runnable[Output], **keywords: Any) -> RunResult[Output]:
    """Call `run` on either an agent or a workflow, whose keywords have different types."""
    return await runnable._run(keywords)


def spec_for(runnable: Runnable[Any], keywords: Any) -> RunSpec:
    """Check the keywords of a run, for code that starts runs without `run`, as a worker does."""
    return runnable._spec(keywords)
