"""The driver of a run that has no model and makes one call, which the program asks for."""

import json
from typing import Any

from durable_agent import transcript
from durable_agent.engine.calls.batches import Batches
from durable_agent.engine.driver import Driver
from durable_agent.engine.limits import Limits
from durable_agent.engine.setting import Setting
from durable_agent.entries import CallEntry, PromptEntry
from durable_agent.journal.transitions import runs
from durable_agent.journal.transitions.calls import Turn
from durable_agent.journal.transitions.runs import Claim
from durable_agent.records import RunResult, Usage
from durable_agent.text import storable, to_json
from durable_agent.tools.definition import Tool

_UNLIMITED = Limits(max_steps=None)


class OneCall(Driver):
    """The driver of `run_tool` and the guards. Its result has the call's latest outcome as its only call."""

    def __init__(self, tool: Tool[..., Any]) -> None:
        super().__init__({tool.name: tool}, _UNLIMITED)

    async def run(self, setting: Setting, claim: Claim) -> RunResult[Any]:
        entries, tenure = claim.entries, setting.tenure
        batches = Batches(setting, entries)
        # After a transient failure nothing has happened, so calling again asks for the effect again.
        if entries[-1].kind != "tool" or entries[-1].category == "transient":
            asked = json.loads(entries[0].data or "")
            await batches.run(Turn(None, [CallEntry(asked["tool"], asked["args"])]))
        else:
            await batches.resume()
        result = self.recorded(tenure.run_id, claim)
        if (outcome := result.calls[-1]).category == "transient":
            await setting.session.finish(result.output, runs.release, tenure, outcome.observation, None)
        else:
            await setting.session.finish(result.output, runs.complete, tenure, None)
        return result

    def recorded(self, run_id: str, claim: Claim) -> RunResult[Any]:
        call = claim.entries[-1]
        assert call.kind == "tool"
        outcome = transcript.outcome_of(call)
        return RunResult(run_id, outcome.result, [], Usage(), [outcome])


def prompt_for(tool: str, arguments: str, meaning: str) -> PromptEntry:
    """Return the run's first entry. It holds the call, so that the run's id is refused for any other call."""
    return PromptEntry(f"Call {tool}", storable(to_json({"tool": tool, "args": arguments, "meaning": meaning})))
