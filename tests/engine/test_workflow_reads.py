"""A workflow's read starts before it is journaled, and is recorded as any other call is."""

import asyncio
import time

import pytest
from world import PATIENCE, QUICK

from durable_agent import (
    Agent,
    ApprovalRequiredError,
    RunCancelledError,
    ToolContext,
    TransientError,
    tool,
    workflow,
)
from durable_agent.testing import ScriptedModel, call

pytestmark = pytest.mark.anyio


def reading(function, **options):
    read = tool(function, side_effect=False, **options)

    @workflow
    async def job(flow):
        return await flow.call("look", read)

    return job


def calls_of(journal):
    return [entry for entry in journal.timeline("run") if entry.kind == "tool"]


async def test_slow_read_shows_in_the_journal_while_it_runs(journal):
    async def look() -> list:
        async with asyncio.timeout(PATIENCE):
            while not (seen := calls_of(journal)):
                await asyncio.sleep(0.01)
        return [[entry.step, entry.category] for entry in seen]

    result = await reading(look).run(run_id="run", journal=journal)

    assert result.output == [["look", None]]
    assert [(entry.category, entry.attempts) for entry in calls_of(journal)] == [("ok", 1)]


@pytest.mark.parametrize("seconds", [0, 0.1])
async def test_failed_read_counts_as_the_first_attempt(journal, seconds):
    async def look(ctx: ToolContext) -> int:
        await asyncio.sleep(seconds)
        if ctx.attempt == 1:
            raise TransientError("busy")
        return ctx.attempt

    events = []
    result = await reading(look, retry=QUICK).run(run_id="run", journal=journal, on_event=events.append)

    assert result.output == 2
    assert [(attempt.number, attempt.ending) for attempt in journal.attempts("run")] == [(1, "failed"), (2, "returned")]
    assert [event.type for event in events][:3] == ["call-started", "attempt-failed", "call-finished"]


async def test_read_that_holds_up_the_loop_keeps_the_time_at_which_it_began(journal):
    async def look() -> float:
        began = time.time()
        time.sleep(0.2)
        return began

    result = await reading(look).run(run_id="run", journal=journal)

    [entry], [attempt] = calls_of(journal), journal.attempts("run")
    assert entry.started_at.timestamp() <= result.output
    assert attempt.started_at == entry.started_at


async def test_read_that_needs_approval_waits_for_it(journal):
    looks = []

    async def look() -> None:
        looks.append("look")

    with pytest.raises(ApprovalRequiredError):
        await reading(look, needs_approval=True).run(run_id="run", journal=journal)

    assert looks == []


async def test_pause_of_a_run_inside_a_quick_read_pauses_the_workflow(journal):
    paid = []

    @tool(needs_approval=True)
    async def pay() -> None:
        paid.append("pay")

    async def look() -> str:
        agent = Agent(model=ScriptedModel([call("pay"), "done"]), tools=[pay])
        return (await agent.run(run_id="inner", journal=journal, prompt="Pay.")).output

    with pytest.raises(ApprovalRequiredError) as raised:
        await reading(look).run(run_id="run", journal=journal)
    journal.resolve(raised.value.pending[0].id, "approve")

    assert (await reading(look).run(run_id="run", journal=journal)).output == "done"
    assert (paid, len(calls_of(journal))) == (["pay"], 1)


@pytest.mark.parametrize("seconds", [0, 0.1])
async def test_run_that_is_cancelled_during_a_read_goes_no_further(journal, seconds):
    async def look() -> str:
        journal.cancel("run")
        await asyncio.sleep(seconds)
        return "seen"

    with pytest.raises(RunCancelledError):
        await reading(look).run(run_id="run", journal=journal)

    assert journal.run("run").status == "cancelled"
