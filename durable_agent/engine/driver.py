"""What drives a run: the code that decides which calls it makes, and when it is complete.

An agent's loop (`loop.py`) is one driver, and the run of one call (`direct.py`) is another. Claiming and releasing a
run (`ownership.py`) and seeing a call through (`calls/`) are the same for every driver.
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
    """One driver serves many runs at once, so it keeps nothing about any of them."""

    def __init__(self, tools: Mapping[str, Tool[..., Any]], limits: Limits, model: Model | None = None) -> None:
        self.tools, self.limits = tools, limits
        self.model = model
        """The model that asks for the calls, or None if the program does."""
        self.thread_tool = next(filter(None, (tool.thread_tool for tool in tools.values())), None)
        """A tool whose window is the thread, also one of a sub-agent. A run then needs a thread."""

    @abstractmethod
    async def run(self, setting: Setting, claim: Claim) -> RunResult[Any]:
        """Continue from the claim's entries, and end with `session.finish`. After an error, the caller lets go."""

    async def recall(self, setting: Setting, entries: list[Entry]) -> Mapping[int, Tool[..., Any]]:
        """The tools that this code has for a run's recorded calls, by their positions. Nothing is started."""
        return {call.seq: self.tools[call.tool] for call in entries if call.kind == "tool" and call.tool in self.tools}

    def read_output(self, text: str) -> Any:
        """The output that a run's recorded answer stands for. It raises `InvalidAnswer` if that does not fit."""
        return text

    def recorded(self, run_id: str, claim: Claim) -> RunResult[Any]:
        """The result of a completed run, which equals what `run` returned. Nothing is executed."""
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
