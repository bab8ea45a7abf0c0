"""The tools behind `flow.sleep` and `flow.wait_for`."""

from datetime import datetime

from durable_agent.tools.definition import tool
from durable_agent.tools.waits import WaitFor, WaitUntil


@tool(side_effect=False)
async def sleep(until: datetime | float) -> WaitUntil:
    return WaitUntil(until)


@tool(side_effect=False)
async def wait_for(name: str, deadline: datetime | float | None) -> WaitFor:
    return WaitFor(name, deadline)


TOOLS = (sleep, wait_for)
