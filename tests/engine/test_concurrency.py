"""Calls of one reply, callers of one run, cancelling, and runs inside runs."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Barrier

import pytest
from world import PATIENCE, REFUND, Gate, Gateway, Listener, asked, blocked, categories, eventually, held_at, run

from durable_agent import (
    Agent,
    ApprovalRequiredError,
    JournalError,
    RunBusyError,
    RunCancelledError,
    RunPausedError,
    run_durable,
    tool,
)
from durable_agent.testing import ScriptedModel, call

OTHER = call("refund", order_id="B", amount=5)


def test_neighbouring_reads_overlap_and_effects_keep_the_models_order(journal):
    together, events = Barrier(2, timeout=PATIENCE), []

    @tool(side_effect=False)
    def read(name: str):
        events.append("read")
        together.wait()
        events.append("read")
        return name

    async def write(name: str):
        events.append(name)
        await asyncio.sleep(0.01)
        events.append(name)
        return name

    model = Listener([[call("write" if name.isupper() else "read", name=name) for name in "abCDef"], "done"])
    run(journal, [read, write], model=model)
    assert events == [*["read"] * 4, "C", "C", "D", "D", *["read"] * 4]
    assert model.heard() == list("abCDef")


def test_each_outcome_is_committed_as_it_arrives_and_told_in_the_models_order(journal):
    gate = Gate()

    @tool(side_effect=False)
    def read(name: str):
        if name == "slow":
            gate()
        return name

    model = Listener([[call("read", name="slow"), call("read", name="fast")], "done"])
    with held_at(gate, journal, [read], model=model) as running:
        eventually(lambda: journal.timeline("run")[-1].content == "fast")
    assert [outcome.result for outcome in running.result().calls] == model.heard() == ["slow", "fast"]


def test_effect_after_one_in_doubt_does_not_start(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(after=[TimeoutError()])
    question = blocked(journal, [refund], [REFUND, OTHER])
    assert gateway.total == 80
    journal.resolve(question.id, "done")
    assert (categories(run(journal, [refund], [REFUND, OTHER])), gateway.total) == (["ok", "ok"], 85)


def test_second_caller_of_a_live_run_waits_for_the_same_result_or_gives_up(journal):
    gateway, gate, model = Gateway(), Gate(), Listener([REFUND, "done"])
    refund = gateway.refund_tool(before=[gate])
    with ThreadPoolExecutor(1) as pool, held_at(gate, journal, [refund], model=model) as first:
        second = pool.submit(run, journal, [refund], model=model)
        with pytest.raises(RunBusyError):
            run(journal, [refund], model=model, busy_timeout=0.05)
        assert (journal.run("run").status, journal.pending(), second.done()) == ("running", [], False)
    assert first.result() == second.result()
    assert (gateway.total, len(model.requests)) == (80, 2)


@pytest.mark.anyio
async def test_tasks_that_start_one_run_together_share_one_execution(journal):
    gateway, model = Gateway(), Listener([REFUND, "done"])
    settings = {"run_id": "run", "journal": journal, "model": model, "tools": [gateway.refund_tool()], "prompt": "Hi."}
    results = await asyncio.gather(*(run_durable(**settings) for _ in range(8)))
    assert results == [results[0]] * 8
    assert (gateway.total, len(model.requests)) == (80, 2)


@pytest.mark.anyio
async def test_cancelled_task_finishes_its_effect_and_leaves_the_run_resumable(journal):
    gateway, gate = Gateway(), Gate()
    settings = {"run_id": "run", "journal": journal, "tools": [gateway.refund_tool(before=[gate])], "prompt": "Hi."}
    task = asyncio.create_task(run_durable(model=Listener([[REFUND, OTHER], "done"]), **settings))
    await asyncio.to_thread(gate.wait_until_reached)
    task.cancel()
    await asyncio.wait([task], timeout=0.05)
    assert not task.done()
    gate.open()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert [entry.content for entry in journal.timeline("run") if entry.category] == ["RF-1"]
    result = await run_durable(model=Listener([None, "done"]), busy_timeout=0, **settings)
    assert (categories(result), gateway.total) == (["ok", "ok"], 85)


def test_cancel_records_the_effect_in_flight_and_starts_no_other(journal):
    gateway, gate = Gateway(), Gate()
    refund = gateway.refund_tool(before=[gate])
    with held_at(gate, journal, [refund], [REFUND, OTHER]) as running:
        journal.cancel("run")
    with pytest.raises(RunCancelledError):
        running.result()
    with pytest.raises(RunCancelledError):
        run(journal, [refund], [REFUND, OTHER])
    assert (gateway.total, journal.run("run").status, journal.pending()) == (80, "cancelled", [])
    assert [entry.content for entry in journal.timeline("run") if entry.category == "ok"] == ["RF-1"]


def test_model_is_not_asked_again_after_a_cancel_during_an_effect(journal):
    model = Listener([REFUND, "done"])
    with pytest.raises(RunCancelledError):
        run(journal, [Gateway().refund_tool(after=[lambda: journal.cancel("run")])], model=model)
    assert (len(model.requests), journal.timeline("run")[-1].content) == (1, "RF-1")


def test_cancel_while_the_model_thinks_runs_none_of_its_calls(journal):
    gateway = Gateway()
    with pytest.raises(RunCancelledError):
        run(journal, [gateway.refund_tool()], model=Listener(lambda request: (journal.cancel("run"), REFUND)[1]))
    assert gateway.keys == []


def test_cancel_withdraws_a_request_for_approval(journal):
    asked(journal, [Gateway().refund_tool(needs_approval=True)], REFUND)
    journal.cancel("run")
    journal.cancel("run")
    assert (journal.pending(), journal.run("run").status) == ([], "cancelled")


def delegate_tool(kind, settings, **options):
    """A tool that runs another agent."""

    def blocking():
        return run(**settings).output

    async def awaiting():
        return (await run_durable(**settings)).output

    return tool(name="delegate", **options)(blocking if kind == "sync" else awaiting)


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_pause_of_a_nested_run_stops_its_parent_and_is_not_shown_to_the_model(journal, kind):
    gateway, model = Gateway(), Listener([call("delegate"), "done"])
    child = {"journal": journal, "run_id": "child", "prompt": "Refund.", "model": Listener([REFUND, "refunded"])}
    delegate = delegate_tool(kind, child | {"tools": [gateway.refund_tool(needs_approval=True)]}, side_effect=False)
    with pytest.raises(ApprovalRequiredError) as raised:
        run(journal, [delegate], model=model)
    [question] = raised.value.pending
    assert (question.run_id, len(model.requests), journal.run("run").status) == ("child", 1, "paused")
    journal.resolve(question.id, "approve")
    run(journal, [delegate], model=model)
    assert (model.heard(), gateway.total) == (["refunded"], 80)


def test_pause_inside_a_side_effect_does_not_repeat_what_the_tool_did_before_it(journal):
    emails, model = [], Listener([call("delegate"), "done"])

    def delegate():
        emails.append("sent")
        return run(journal, [Gateway().refund_tool(needs_approval=True)], REFUND, run_id="child").output

    for _ in range(2):
        with pytest.raises(RunPausedError):
            run(journal, [delegate], model=model)
    assert (emails, len(model.requests)) == (["sent"], 1)


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_waiting_on_ones_own_ancestor_is_an_error_not_a_deadlock(journal, kind):
    settings = {"journal": journal, "run_id": "run", "model": Listener([]), "prompt": "Help.", "busy_timeout": 3600}
    delegate = delegate_tool(kind, settings, side_effect=False, timeout=PATIENCE)
    [outcome] = run(journal, [delegate], call("delegate")).calls
    assert (outcome.category, outcome.attempts) == ("permanent", 1)
    assert "RunBusyError" in outcome.observation


def test_journal_failure_in_a_tool_stops_the_run_and_is_not_shown_to_the_model(journal):
    model = Listener([call("delegate"), "done"])

    @tool(side_effect=False)
    def delegate():
        raise JournalError("disk full")

    with pytest.raises(JournalError):
        run(journal, [delegate], model=model)
    assert len(model.requests) == 1


@pytest.mark.anyio
@pytest.mark.parametrize("swallows", [False, True])
async def test_cancelled_task_cuts_off_a_later_model_call_and_leaves_the_run_resumable(journal, swallows):
    gateway, thinking = Gateway(), asyncio.Event()

    async def script(request):
        if request.step and not thinking.is_set():
            thinking.set()
            with suppress(*[asyncio.CancelledError] * swallows):
                await asyncio.Event().wait()
        return [REFUND, OTHER, "done"][request.step]

    agent = Agent(model=ScriptedModel(script), tools=[gateway.refund_tool()])
    task = asyncio.create_task(agent.run(run_id="run", journal=journal, prompt="Help."))
    await thinking.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (journal.run("run").status, len(gateway.ledger)) == ("crashed", 1)
    assert categories(await agent.run(run_id="run", journal=journal)) == ["ok", "ok"]
    assert len(gateway.ledger) == 2


@pytest.mark.anyio
@pytest.mark.parametrize("swallower", ["model", "read"])
async def test_cancelled_caller_is_let_go_although_the_cancellation_was_swallowed_once(journal, swallower):
    started = asyncio.Event()

    async def stubborn():
        started.set()
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    class Stubborn:
        async def complete(self, request):
            await stubborn()

    model = Stubborn() if swallower == "model" else ScriptedModel([call("stubborn"), "done"])
    agent = Agent(model=model, tools=[tool(stubborn, side_effect=False, timeout=None)])
    running = asyncio.create_task(agent.run(run_id="run", prompt="Go", journal=journal))
    await started.wait()
    running.cancel()
    await asyncio.wait([running], timeout=PATIENCE)
    assert running.cancelled()
