"""Workflows whose code is refactored, rolled back or too forgiving. None of that may double an effect or lose one."""

import asyncio
from contextlib import suppress

import pytest
from world import Gateway

from durable_agent import (
    Agent,
    ApprovalRequiredError,
    CodeChangedError,
    InvalidInputError,
    RunPausedError,
    RunWaitingError,
    WaitFor,
    tool,
    workflow,
)
from durable_agent.journal.queries import feed
from durable_agent.testing import ScriptedModel, call


def go(journal, function, **keywords):
    return workflow(function, name="job").run_sync(**{"run_id": "run", "journal": journal} | keywords)


def paused(journal, function, error=RunPausedError, **keywords):
    with pytest.raises(error) as raised:
        go(journal, function, **keywords)
    return raised.value.pending


def paying_inside(refund, *wrappers):
    """One refund, under a child workflow for each of the wrappers, which are step names."""

    async def pay(flow, wrappers: list[str]):
        if wrappers:
            return await flow.run(wrappers[0], workflow(pay), args={"wrappers": wrappers[1:]})
        return await flow.call("pay", refund, "A", 80)

    async def job(flow):
        await pay(flow, list(wrappers))
        await flow.wait_for("go")

    return job


@pytest.mark.parametrize("options", [{}, {"idempotency": "call"}], ids=["default", "call"])
@pytest.mark.parametrize(("before", "after"), [("", "a"), ("a", ""), ("a", "bc"), ("ab", "c")])
def test_step_that_is_moved_into_or_out_of_a_child_workflow_asks(journal, options, before, after):
    gateway = Gateway()
    refund = gateway.refund_tool(**options)
    paused(journal, paying_inside(refund, *before), RunWaitingError)
    [question] = paused(journal, paying_inside(refund, *after), ApprovalRequiredError)
    assert (question.reason, len(gateway.ledger)) == ("repeat", 1)


def test_model_that_calls_a_workflow_again_repeats_none_of_its_steps_unasked(journal):
    gateway = Gateway()
    refund = gateway.refund_tool()

    @workflow
    async def part(flow):
        await flow.call("pay", refund, "B", 1)

    @workflow
    async def job(flow):
        equal = flow.map("pay", refund, {n: {"order_id": "A", "amount": 80} for n in range(2)})
        await asyncio.gather(equal, flow.run("part", part))

    agent = Agent(model=ScriptedModel([call("job"), call("job"), "done"]), tools=[job.as_tool()])
    with pytest.raises(ApprovalRequiredError) as raised:
        agent.run_sync(run_id="chat", journal=journal, prompt="Hi")
    assert (len(raised.value.pending), len(gateway.ledger)) == (3, 3)


def test_step_of_a_child_workflow_that_an_earlier_run_of_the_thread_made_asks(journal):
    gateway = Gateway()
    job = paying_inside(gateway.refund_tool(), "child")
    paused(journal, job, RunWaitingError, thread_id="chat")
    [question] = paused(journal, job, ApprovalRequiredError, run_id="other", thread_id="chat")
    assert (question.reason, len(gateway.ledger)) == ("repeat", 1)


def test_steps_that_a_bad_deploy_dropped_go_on_after_the_rollback(journal):
    gateway = Gateway()

    @tool
    def ship() -> WaitFor:
        return WaitFor("shipped")

    async def job(flow):
        await flow.call("first", gateway.refund_tool(), "A", 1)
        second = flow.call("second", gateway.refund_tool(needs_approval=True), "B", 1)
        return await asyncio.gather(second, flow.wait_for("go"), flow.call("ship", ship))

    async def nothing(flow): ...

    paused(journal, job)
    paused(journal, nothing, ApprovalRequiredError)
    journal.deliver("run", "go", 1), journal.deliver("run", "shipped", 2)
    [question] = [question for question in paused(journal, job) if question.step == "second"]
    journal.resolve(question.id, "approve")
    assert (go(journal, job).output, journal.pending()) == (["RF-2", 1, 2], [])


def test_changed_step_cannot_be_taken_for_a_failed_one(journal):
    gateway, amounts = Gateway(), [81, 80]

    async def job(flow):
        try:
            await flow.call("pay", gateway.refund_tool(), "A", amounts.pop())
        except Exception:
            await flow.call("fallback", gateway.refund_tool(name="cheque"), "A", 80)
        await flow.wait_for("go")

    paused(journal, job)
    with pytest.raises(CodeChangedError, match="Step 'pay'"):
        go(journal, job)
    assert len(gateway.ledger) == 1


def test_result_that_does_not_fit_cannot_be_taken_for_a_failure(journal):
    gateway = Gateway()

    @tool
    def pay() -> int:
        return "paid"

    async def job(flow):
        with suppress(Exception):
            return await flow.call("pay", pay)
        return await flow.call("fallback", gateway.refund_tool(), "A", 80)

    with pytest.raises(InvalidInputError, match="Step 'pay'"):
        go(journal, job)
    assert gateway.ledger == []


def test_run_does_not_complete_without_a_step_whose_name_was_taken(journal):
    refund = Gateway().refund_tool()

    async def job(flow):
        await asyncio.gather(*(flow.call("pay", refund, order, 1) for order in "AB"), return_exceptions=True)

    with pytest.raises(InvalidInputError, match="'pay' twice"):
        go(journal, job)


def test_concurrent_steps_read_each_event_about_once(journal, monkeypatch):
    heard, read, since = [], [], feed.since
    monkeypatch.setattr(feed, "since", lambda *args, **more: read.extend(events := since(*args, **more)) or events)

    async def pay(n: int) -> None: ...

    async def job(flow):
        await flow.map("pay", pay, {n: {"n": n} for n in range(200)}, concurrency=200)

    go(journal, job, on_event=heard.append)
    assert len(heard) == 401 <= len(read) < 10 * len(heard)


@pytest.mark.anyio
async def test_branch_that_waits_for_a_step_ends_with_the_pause(journal):
    branches = []

    @workflow
    async def job(flow):
        branches.extend(asyncio.create_task(flow.wait_for(name)) for name in "ab")
        await asyncio.wait(branches)

    with pytest.raises(RunWaitingError):
        await job.run(run_id="run", journal=journal)
    assert [branch.cancelled() for branch in branches] == [True, True]
