"""The interface of a driver: the code that decides which calls a run makes, and when the run is complete.

There are three drivers: an agent's loop (`loop.py`), a single call (`direct.py`) and a workflow (`workflow/driver.py`).
Claiming and releasing a run (`ownership.py`) and carrying out a call (`calls/`) are the same for all of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from durable_agent import transcript
from durable_agent.engine.limits import Limits
from durable_agent.engine.model.answers import InvalidAnswer
from durable_agent.engine.setting import Setting
from durable_agent.entries import Entry
from durable_agent.errors import InvalidInputError
from durable_agent.journal.transitions.runs import Claim
from durable_agent.models.protocol import Model
from durable_agent.records import RunResult
from durable_agent.tools.definition import Tool


class Driver(ABC):
    """The base class of drivers. One driver serves many runs at once, so it keeps no state about any of them."""

    def __init__(self, tools: Mapping[str, Tool[..., Any]], limits: Limits, model: Model | None = None) -> None:
        self.tools, self.limits = tools, limits
        self.model = model
        """The model that asks for the calls, or None if the program does."""
        self.thread_tool = next(filter(None, (tool.thread_tool for tool in tools.values())), None)
        """The name of a tool, here or in a sub-agent, whose window is the thread. Every run then needs a thread."""

    @abstractmethod
    async def run(self, setting: Setting, claim: Claim) -> RunResult[Any]:
        """Continue the run from the claim's entries, and end it with `session.finish`.

        If this raises, the caller releases the run.
        """

    async def recall(self, setting: Setting, entries: list[Entry]) -> Mapping[int, Tool[..., Any]]:
        """Return the tools that this code has for a run's recorded calls, by position. Nothing is started."""
        return {call.seq: self.tools[call.tool] for call in entries if call.kind == "tool" and call.tool in self.tools}

    def read_output(self, text: str) -> Any:
        """Convert a run's recorded answer to its output type. Raise `InvalidAnswer` if it does not fit."""
        return text

    def recorded(self, run_id: str, claim: Claim) -> RunResult[Any]:
        """Return the result of a completed run, which equals what `run` returned. Nothing is executed."""
        entries, usage = claim.entries, claim.below.usage + transcript.total_usage(claim.entries)
        answer = entries[-1]
        assert answer.kind == "model"
        try:
            return transcript.result_of(run_id, entries, self.read_output(answer.content or ""), usage)
        except InvalidAnswer as invalid:
            raise InvalidInputError(
                f"Run {run_id!r} has completed, and its answer does not fit this output_type: {invalid}. "
                "Pass the type that it ran with, or none to get its text."
            ) from None
