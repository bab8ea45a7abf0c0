"""The Celery app of the tests. A run's prompt says what befalls it, and effects are lines of a shared file."""

import asyncio
import json
import os
import time
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

from celery import Celery
from pydantic import BaseModel
from world import die, eventually

from durable_agent import Agent, Done, ModelError, NotDone, Retry, ToolContext, WaitFor, WaitUntil, tool
from durable_agent.integrations.celery import agent_task
from durable_agent.testing import ScriptedModel, call


class Receipt(BaseModel):
    amount: Decimal


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def append(path, line):
    with path.open("a") as file:
        file.write(f"{line}\n")


def build(broker, journal, folder, queue):
    folder = Path(folder)

    def look_up(args, ctx):
        return Done("refunded") if ctx.run_id in lines(folder / "ledger") else NotDone()

    # The ledger ignores keys, so any repeat shows.
    @tool(recover=look_up, settle=0.2)
    def refund(ctx: ToolContext) -> str:
        """Refund the order."""
        time.sleep(0.02)
        append(ctx.deps / "ledger", ctx.run_id)
        time.sleep(0.02)
        return "refunded"

    @tool(needs_approval=lambda args, ctx: args["how"] == "approve")
    def pay(how: str, ctx: ToolContext):
        """Pay."""
        append(folder / "ledger", ctx.run_id)
        if how == "die":
            die()
        if how == "hold":
            eventually((folder / f"{ctx.run_id}.open").exists)
        if how == "slow":
            time.sleep(1.2)
        return {"wait": WaitFor("settled"), "nap": WaitUntil(0.1)}.get(how, "paid")

    @tool(timeout=0.1)
    def overrun(ctx: ToolContext) -> str:
        """Pay, slowly."""
        return pay("hold", ctx)

    def script(request):
        how = next(message["content"] for message in request.messages[::-1] if message["role"] == "user")
        if request.step == 0:
            return call(how) if how in ("refund", "overrun") else call("pay", how=how)
        if how in ("flaky", "broken", "poison"):
            append(folder / how, "asked")
        if how == "poison":
            die()
        if how == "broken" or (how == "flaky" and len(lines(folder / how)) < 2):
            return ModelError("no reply", transient=how == "flaky")
        return '{"amount": "49.99"}'

    class Model(ScriptedModel):
        async def complete(self, request):
            if any(message["content"] == "endless" for message in request.messages):
                await asyncio.sleep(60)
            return await super().complete(request)

    app = Celery(broker=broker, backend=broker, set_as_current=False)
    app.conf.update(worker_lost_wait=0.1, task_routes={"durable_agent.*": {"queue": queue}})
    tools = [refund] if os.environ.get("SHOP_IS_OLD") else [refund, pay, overrun]
    agent = Agent(name="shop", model=Model(script), tools=tools, output_type=Receipt)
    retry = Retry(attempts=2, initial=0.01) if queue == "small" else Retry(attempts=10, initial=0.1)
    agent_task(app, replace(agent, name="hasty"), journal=journal, retry=retry, soft_time_limit=0.7)
    return agent_task(app, agent, journal=journal, deps=lambda run: folder, retry=retry)


if __name__ == "__main__":
    *_, queue = settings = json.loads(os.environ["SHOP"])
    options = ["--pool=prefork", "--concurrency=3", "--without-mingle", "--without-gossip", "--loglevel=info"]
    build(*settings).app.worker_main(["worker", *options, f"--queues={os.environ.get('SHOP_QUEUE', queue)}"])
