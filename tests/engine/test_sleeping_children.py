"""A paused child is passed over while its siblings get news, but must not miss what a run at the top would notice."""

import asyncio

import pytest
from world import BY_ORDER, PATIENCE, REFUND, Gateway, asked, run

from durable_agent import Agent, ApprovalRequiredError, RunPausedError, RunWaitingError, WaitFor, Worker, tool, workflow
from durable_agent.testing import ScriptedModel, call

at_both_depths = pytest.mark.parametrize("depth", [1, 2])
ASK = call("clerk", prompt="See to it.")


def below(depth, tools, *script):
    """The tools of a root whose sub-agent, that many levels down, has these tools and gives these replies."""
    for _ in range(depth):
        tools, script = [Agent(name="clerk", model=ScriptedModel([*script, "done"]), tools=tools).as_tool()], [ASK]
    return tools


def inside(function):
    async def job(flow):
        return await flow.run("child", workflow(function, name="child"), args={})

    return workflow(job)


async def shortened(flow):
    return "done"


@at_both_depths
def test_child_that_awaits_approval_of_what_another_run_has_done_since_reuses_it(journal, depth):
    gateway = Gateway()
    refund = gateway.refund_tool(needs_approval=True, **BY_ORDER)
    asked(journal, below(depth, [refund], REFUND), ASK)
    journal.resolve(asked(journal, [refund], REFUND, run_id="other").id, "approve")
    run(journal, [refund], REFUND, run_id="other")

    assert run(journal, below(depth, [refund], REFUND), ASK).output == "done"
    assert (journal.pending(), len(gateway.ledger)) == ([], 1)


@pytest.mark.parametrize("kind", ["agent", "workflow"])
@pytest.mark.parametrize("options", [BY_ORDER, {}], ids=["keyed", "plain"])
def test_approving_what_a_later_run_has_done_since_does_not_do_it_again(journal, kind, options):
    gateway = Gateway()
    refund = gateway.refund_tool(needs_approval=True, **options)

    async def clerk(flow, prompt: str):
        return await flow.call("pay", refund, "A", 80)

    tools = below(1, [refund], REFUND) if kind == "agent" else [workflow(clerk).as_tool()]
    leftover = asked(journal, tools, ASK, thread_id="chat")
    journal.resolve(asked(journal, [refund], REFUND, run_id="other", thread_id="chat").id, "approve")
    run(journal, [refund], REFUND, run_id="other", thread_id="chat")
    [shown] = journal.pending()
    assert (shown.id, len(gateway.ledger)) == (leftover.id, 1)
    assert options or "may have taken its place" in shown.detail

    journal.resolve(leftover.id, "approve")
    if options:
        assert run(journal, tools, ASK, thread_id="chat").output == "done"
    else:
        assert asked(journal, tools, ASK, thread_id="chat").reason == "repeat"
    assert len(gateway.ledger) == 1


def test_later_run_is_told_that_a_paused_child_has_not_finished(journal):
    asked(journal, below(1, [Gateway().refund_tool(needs_approval=True)], REFUND), ASK, thread_id="chat")
    assert "may be waiting for a person" in journal.messages("chat")[-1]["content"]

    journal.cancel("run")
    assert "was cancelled before it finished" in journal.messages("chat")[-1]["content"]


def test_question_of_a_child_still_binds_after_a_deploy_that_needs_no_approval(journal):
    gateway = Gateway()
    question = asked(journal, below(1, [gateway.refund_tool(needs_approval=True)], REFUND), ASK)

    assert asked(journal, below(1, [gateway.refund_tool()], REFUND), ASK) == question
    assert gateway.ledger == []


def test_child_workflow_drops_its_question_after_a_deploy_that_removes_the_step(journal):
    gateway = Gateway()

    async def paying(flow):
        await flow.call("pay", gateway.refund_tool(needs_approval=True), "A", 80)

    with pytest.raises(ApprovalRequiredError):
        inside(paying).run_sync(journal=journal, run_id="run", args={})

    assert inside(shortened).run_sync(journal=journal, run_id="run").output == "done"
    assert (journal.pending(), gateway.ledger) == ([], [])


@pytest.mark.anyio
@pytest.mark.parametrize("through", ["caller", "worker"])
async def test_child_workflow_goes_on_after_a_deploy_that_removes_its_wait(journal, through):
    async def waiting(flow):
        await flow.wait_for("never sent")

    with pytest.raises(RunWaitingError):
        await inside(waiting).run(journal=journal, run_id="run", args={})

    if through == "caller":
        result = await inside(shortened).run(journal=journal, run_id="run")
    else:
        async with Worker(journal, [inside(shortened)]) as worker:
            result = await asyncio.wait_for((await worker.start(run_id="run", args={})).result(), PATIENCE)
    assert result.output == "done"


@at_both_depths
def test_polling_the_root_leaves_no_notes_in_an_agent_that_only_waits(journal, depth):
    @tool(side_effect=False)
    def hear() -> WaitFor:
        return WaitFor("news")

    for _ in range(3):
        with pytest.raises(RunPausedError):
            run(journal, below(depth, [hear], call("hear")), ASK)

    [wait] = journal.waits("run")
    assert [note.kind for note in journal.notes(wait.run_id)] == ["paused"]
