"""Clocks that jump, backups that are restored, threads that cannot start, and tools that try to end the process."""

import argparse
import signal
import sys
import threading
import time
from datetime import timedelta

import anyio
import pytest
from world import PATIENCE, REFUND, Gateway, asked, blocked, categories, run

from durable_agent import (
    Agent,
    ApprovalRequiredError,
    Done,
    InvalidInputError,
    Journal,
    ModelError,
    NotDone,
    Tool,
    Worker,
    clock,
    run_tool_sync,
    tool,
)
from durable_agent.engine.runtime import invoke
from durable_agent.testing import ScriptedModel, call

OTHER = call("refund", order_id="B", amount=5)


@pytest.fixture
def set_clock(monkeypatch):
    now = clock.now
    return lambda **span: monkeypatch.setattr(clock, "now", lambda: now() + timedelta(**span))


def test_clock_that_jumps_forward_does_not_cut_the_settling_time_short(journal, set_clock):
    gateway, began = Gateway(), time.monotonic()

    def recover(args, ctx):
        set_clock(seconds=60)
        if time.monotonic() - began < 2.5:
            return NotDone()
        return Done(gateway.post(args["order_id"], args["amount"], ctx.idempotency_key))  # The request has arrived.

    run(journal, [gateway.refund_tool(before=[TimeoutError()], recover=recover, settle=30)], REFUND)
    assert (len(gateway.keys), gateway.total) == (1, 80)


def test_clock_that_jumps_back_does_not_stretch_the_settling_time(journal, set_clock):
    gateway = Gateway()
    blocked(journal, [gateway.refund_tool(before=[TimeoutError()])], REFUND)
    set_clock(hours=-1)
    run(journal, [gateway.refund_tool(recover=lambda args, ctx: NotDone(), settle=0.05)], REFUND)
    assert gateway.total == 80


@pytest.mark.anyio
async def test_queued_and_answered_runs_are_taken_after_the_clock_jumps_back(journal, set_clock):
    gateway, gate = Gateway(), anyio.Event()

    async def hold():
        await gate.wait()

    def reply(request):
        first = {"hold": call("hold"), "pay": REFUND}.get(request.messages[0]["content"], "done")
        return "done" if request.step else first

    agent = Agent(name="shop", model=ScriptedModel(reply), tools=[hold, gateway.refund_tool(needs_approval=True)])
    with pytest.raises(ApprovalRequiredError) as raised:
        await agent.run(journal=journal, run_id="answered", prompt="pay")
    async with Worker(journal, [agent], concurrency=1) as worker:
        for run_id in ("hold", "queued"):
            await worker.start(run_id=run_id, prompt=run_id)
        await worker.resolve(raised.value.pending[0].id, "approve")
        set_clock(hours=-1)
        gate.set()
        with anyio.fail_after(PATIENCE):
            assert [(await worker.result(run_id)).output for run_id in ("queued", "answered")] == ["done", "done"]


@pytest.mark.parametrize("state", ["failed", "approved", "to be retried"])
def test_run_of_a_restored_backup_asks_before_it_repeats_what_it_did_since(journal, tmp_path, state):
    gateway = Gateway()
    tools = [
        gateway.refund_tool(needs_approval=state == "approved", before=[TimeoutError()] * (state == "to be retried"))
    ]
    if state == "failed":
        with pytest.raises(ModelError):
            run(journal, tools, ModelError("down"))
    else:
        go, decision = (asked, "approve") if state == "approved" else (blocked, "retry")
        journal.resolve(go(journal, tools, REFUND).id, decision)
    journal.backup(tmp_path / "backup.db")
    run(journal, tools, REFUND)
    with Journal(tmp_path / "backup.db") as restored:
        question = asked(restored, tools, REFUND)
        assert ("restored from a backup" in question.detail, gateway.total) == (True, 80)
        restored.resolve(question.id, "deny")
        assert categories(run(restored, tools, REFUND)) == ["not-run"]
        run(restored, [gateway.refund_tool()], OTHER, run_id="new")
    assert gateway.total == 85


def test_restored_run_asks_until_a_person_finds_an_effect_that_has_not_happened(journal, tmp_path):
    gateway = Gateway()
    tools, script = [gateway.refund_tool()], [REFUND, OTHER, call("refund", order_id="C", amount=1)]
    with pytest.raises(ModelError):
        run(journal, tools, ModelError("down"))
    journal.backup(tmp_path / "backup.db")
    with pytest.raises(ModelError):
        run(journal, tools, REFUND, ModelError("down"))
    with Journal(tmp_path / "backup.db") as restored:
        for decision in ("deny", "approve"):
            restored.resolve(asked(restored, tools, *script).id, decision)
        assert categories(run(restored, tools, *script)) == ["not-run", "ok", "ok"]
    assert gateway.total == 86


def test_restored_run_asks_about_each_tool_and_after_each_restore(journal, tmp_path):
    gateway, mail = Gateway(), call("mail", order_id="A", amount=1)
    tools = [gateway.refund_tool(), gateway.refund_tool(name="mail")]
    with pytest.raises(ModelError):
        run(journal, tools, ModelError("down"))
    journal.backup(tmp_path / "first.db")
    with Journal(tmp_path / "first.db") as restored:
        restored.resolve(asked(restored, tools, REFUND, mail).id, "approve")
        restored.backup(tmp_path / "second.db")
        assert asked(restored, tools, REFUND, mail).tool == "mail"
    assert (asked(tmp_path / "second.db", tools, REFUND, mail).tool, gateway.total) == ("refund", 80)


@pytest.mark.parametrize(("failures", "category", "total"), [(1, "ok", 80), (3, "transient", 0)])
def test_effect_that_gets_no_thread_has_certainly_not_happened(journal, monkeypatch, failures, category, total):
    gateway, in_thread, left = Gateway(), invoke.in_thread, [RuntimeError("can't start new thread")] * failures

    def short_of_threads(function):
        if left:
            raise left.pop()
        return in_thread(function)

    monkeypatch.setattr(invoke, "in_thread", short_of_threads)
    result = run(journal, [gateway.refund_tool()], REFUND)
    assert (categories(result), gateway.total, journal.pending()) == ([category], total, [])


def usage():
    argparse.ArgumentParser().parse_args(["--help"])


async def usage_on_the_loop():
    usage()


@pytest.mark.parametrize("function", [usage, usage_on_the_loop])
def test_tool_that_calls_exit_has_failed_like_any_other(journal, function):
    result = run(journal, [tool(function, name="usage", side_effect=False)], call("usage"))
    assert (categories(result), result.output) == (["permanent"], "done")
    assert blocked(journal, [tool(function, name="usage")], call("usage"), run_id="effect").reason == "unknown-outcome"


def test_hook_that_calls_exit_has_failed_like_any_other(journal):
    refund = Gateway().refund_tool(needs_approval=lambda args, ctx: sys.exit(0))
    assert asked(journal, [refund], REFUND).reason == "approval"


@pytest.mark.anyio
async def test_exit_from_a_signal_handler_is_not_taken_for_the_tools_own(journal):
    assert threading.current_thread() is threading.main_thread()

    @tool(side_effect=False)
    async def look():
        signal.raise_signal(signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(1))
    try:
        with pytest.raises(SystemExit):
            await Agent(model=ScriptedModel([call("look")]), tools=[look]).run(
                journal=journal, run_id="r", prompt="Go."
            )
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("way", ["agent", "run_tool"])
def test_schema_tool_is_not_run_without_the_deps_that_its_run_had(journal, way):
    seen = []
    send = Tool.from_schema(lambda args, ctx: seen.append(ctx.deps), {}, name="send", needs_approval=True)

    def go(**deps):
        if way == "agent":
            return run(journal, [send], call("send"), **deps)
        return run_tool_sync(send, {}, run_id="run", journal=journal, **deps)

    with pytest.raises(ApprovalRequiredError) as raised:
        go(deps="mailer")
    journal.resolve(raised.value.pending[0].id, "approve")
    with pytest.raises(InvalidInputError, match="had deps and now has none"):
        go()
    go(deps="mailer")
    assert seen == ["mailer"]
