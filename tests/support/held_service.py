"""The example service, with gates at which a test can hold it.

It waits at a gate while the file `hold-GATE` is in its folder, and makes the file `at-GATE` to say so.
"""

import asyncio
import runpy
from dataclasses import replace

from service import stand_in

from durable_agent import ModelError
from durable_agent.testing import call

script = stand_in.script


async def gate(name):
    while (DATA / f"hold-{name}").exists():
        (DATA / f"at-{name}").touch()
        await asyncio.sleep(0.01)


async def held_script(request):
    if (DATA / "broken").exists():
        raise ModelError("The key sk-123 was refused.")
    reply = await script(request)
    tool = reply.calls[0].name if reply.calls else "answer"
    await gate(tool)
    if tool == "ask_user" and (DATA / "hasty").exists():
        return replace(reply, calls=[*reply.calls, call("refund", order_id="ORD-1", amount="49.99")])
    return reply


stand_in.script = held_script

from service.app import DATA, worker  # noqa: E402 - it takes the script as it is imported

send = worker.send


async def held_send(*args, **keywords):
    await gate("send")
    return await send(*args, **keywords)


worker.send = held_send
runpy.run_module("service", run_name="__main__")
