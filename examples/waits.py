"""A payout waits out a cooling-off period, then waits for the bank's webhook across a restart of the service.

python examples/waits.py
"""

import asyncio
import tempfile
from datetime import timedelta
from pathlib import Path

from durable_agent import Agent, ModelRequest, Reply, ToolContext, WaitFor, WaitUntil, Worker, tool
from durable_agent.testing import ScriptedModel, call

transfers: list[dict[str, str]] = []


@tool(side_effect=False)
def cool_off() -> WaitUntil:
    """Give the customer time to object."""
    return WaitUntil(timedelta(seconds=0.2), "Nobody objected.")


@tool(idempotency_key="payout_id", idempotency_window="cross-run")
def transfer(payout_id: str, ctx: ToolContext) -> WaitFor:
    """Send a payout, and wait until the bank has settled it."""
    transfers.append({"run_id": ctx.run_id, "name": f"settled-{payout_id}"})  # The bank echoes both in its webhook.
    return WaitFor(f"settled-{payout_id}", deadline=timedelta(days=3))


def script(request: ModelRequest) -> Reply | str:
    if request.step < 2:
        return Reply(None, [call("transfer", payout_id="P-1") if request.step else call("cool_off")])
    return f"The bank says: {request.messages[-1]['content']}"


agent = Agent(name="payouts", model=ScriptedModel(script), tools=[cool_off, transfer])


async def main(journal: Path) -> None:
    async with Worker(journal, [agent]) as worker:
        run = await worker.start(agent, run_id="payout-P-1", prompt="Pay out P-1.")
        async for event in run.events():
            if event.type == "paused" and transfers:
                break
        [wait] = worker.journal.waits()
        print(f"{wait.tool} waits for {wait.name}. The service stops.")

    async with Worker(journal, [agent]) as worker:
        print("The service is back, and the bank sends its webhook twice.")
        for hook in transfers * 2:
            print("  accepted:", await worker.deliver(hook["run_id"], hook["name"], "settled"))
        print((await worker.result("payout-P-1")).output)
    print("Transfers:", len(transfers))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder) / "runs.db"))
