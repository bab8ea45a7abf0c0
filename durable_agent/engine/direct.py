"""A run with no model: one call, asked for by the program."""

import json

from durable_agent import clock, transcript
from durable_agent.engine.calls.batches import Batches
from durable_agent.engine.setting import Setting
from durable_agent.journal.transitions import runs
from durable_agent.journal.transitions.calls import Turn
from durable_agent.records import ToolOutcome
from durable_agent.text import storable, to_json
from durable_agent.transcript import Entry


def prompt_for(tool: str, arguments: str, meaning: str) -> Entry:
    """It stands where a prompt would, so that the run's id is refused for any other call."""
    return Entry(1, "prompt", f"Call {tool}", storable(to_json({"tool": tool, "args": arguments, "meaning": meaning})))


async def call_once(setting: Setting, entries: list[Entry]) -> ToolOutcome:
    batches, session = Batches(setting, entries), setting.session
    # After a transient failure nothing has happened, so calling again asks for the work again.
    if entries[-1].kind == "prompt" or entries[-1].category == "transient":
        asked = json.loads(entries[0].data or "")
        await batches.run(Turn(None, [Entry(0, "tool", tool=asked["tool"], args=asked["args"])], clock.stamp(), 0))
    else:
        await batches.resume()
    outcome = transcript.outcome_of(entries[-1])
    session.answered(outcome.result)
    if outcome.category == "transient":
        await session.write(runs.release, setting.tenure, outcome.observation, None)
    else:
        await session.write(runs.complete, setting.tenure, None)
    session.released = True
    return outcome
