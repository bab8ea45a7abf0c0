"""The application: a payment tool, and the sub-agents and child workflows that a task can be handed down through.

A *task* is a list, so that it can be a prompt or an argument:

    ["pay", order, amount]   ["ask"]   ["clerk", *tasks]   ["job", *tasks]   ["jobs", *tasks]   ["deal", *tasks]

A clerk is a sub-agent, and the other three are child workflows. A job takes its steps in turn, and "jobs" side by side.
A deal undoes its payments if one of its steps fails.
"""

import asyncio
import json
from contextlib import suppress
from functools import cache
from typing import Annotated

from pydantic import Field

import durable_agent as da
from durable_agent.testing import ScriptedModel, call

IDENTITIES = {
    "no option": {},
    "args": {"idempotency": "args"},
    "args, cross-run": {"idempotency": "args", "idempotency_window": "cross-run"},
    "key": {"idempotency_key": "order", "idempotency_window": "cross-run"},
}
NEEDS_APPROVAL_FROM = 2
DEEPEST = 2


def call_for(task):
    kind, *rest = task
    if kind == "pay":
        return call("pay", order=rest[0], amount=rest[1])
    if kind == "ask":
        return call("ask_user", question="Which dates?")
    return call("clerk", prompt=json.dumps(rest)) if kind == "clerk" else call("job", task=json.dumps(task))


def _clerk(request):
    """It asks for two tasks in each reply, and then passes on all that it was told."""
    tasks = json.loads(request.messages[0]["content"])[2 * request.step :][:2]
    told = (message["content"] for message in request.messages if message["role"] == "tool")
    return list(map(call_for, tasks)) or " ".join(["Done.", *told])


def _job(tools):
    async def step(flow, name, task, is_needed=False):
        asked = call_for(task)
        try:
            return await flow.call(name, tools[asked.name], **json.loads(asked.arguments))
        except da.StepFailedError as error:
            flow.deps.step_failed(str(error), is_needed)
            if is_needed:
                raise
            return str(error)

    async def deal(flow, tasks):
        results = []
        with suppress(da.StepFailedError):
            async with flow.undo_on_failure("deal"):
                for n, each in enumerate(tasks):
                    results.append(await step(flow, f"step-{n}", each, is_needed=True))
        return str(results)

    @da.workflow
    async def job(flow, task: str) -> str:
        kind, *tasks = json.loads(task)
        if kind == "deal":
            return await deal(flow, tasks)
        if kind == "jobs":
            return str(await asyncio.gather(*(step(flow, f"step-{n}", each) for n, each in enumerate(tasks))))
        return str([await step(flow, f"step-{n}", each) for n, each in enumerate(tasks)])

    return job.as_tool()


@cache
def tools_for(identity, settled_by):
    """Building a tool costs more than running it, so its body comes in as deps."""

    @da.tool
    async def take_back(order: str, amount: int, ctx: da.ToolContext):
        ctx.deps.take_back({"order": order, "amount": amount})

    @da.tool(
        undo=take_back,
        needs_approval=lambda args, ctx: args["amount"] >= NEEDS_APPROVAL_FROM,
        retry_safe=settled_by == "resend",
        recover=(lambda args, ctx: ctx.deps.recover(ctx)) if settled_by == "recover" else None,
        settle=0,
        retry=da.Retry(attempts=2, initial=0),
        **IDENTITIES[identity],
    )
    async def pay(order: str, amount: Annotated[int, Field(gt=0)], ctx: da.ToolContext):
        return ctx.deps.pay({"order": order, "amount": amount}, ctx)

    tools = own = {"pay": pay, "ask_user": da.ask_user}
    for _ in range(DEEPEST):
        clerk = da.Agent(name="clerk", model=ScriptedModel(_clerk), tools=list(tools.values()))
        tools = own | {"clerk": clerk.as_tool(), "job": _job(tools)}
    return list(tools.values())
