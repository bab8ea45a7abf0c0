"""`send`: a user's message reaches the model before any new effect starts."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
from world import BY_ORDER, PATIENCE, QUICK, REFUND, Gate, Gateway, Listener, categories, crash, die

from durable_agent import (
    Agent,
    ApprovalRequiredError,
    DecisionError,
    Done,
    InvalidInputError,
    Journal,
    ModelError,
    NotAppliedError,
    PermanentError,
    RunConflictError,
    RunNotFoundError,
    RunPausedError,
    RunWaitingError,
    SideEffectRetryBlockedError,
    StepFailedError,
    WaitFor,
    Worker,
    run_durable_sync,
    tool,
    workflow,
)
from durable_agent.testing import ScriptedModel, call

OTHER = call("refund", order_id="B", amount=5)


def go(journal, model, *tools, run_id="run", **keywords):
    return run_durable_sync(run_id=run_id, journal=journal, model=model, tools=tools, prompt="Refund.", **keywords)


def stopped(error, *args, **keywords):
    with pytest.raises(error) as raised:
        go(*args, **keywords)
    return raised.value


def until_told_to_stop(*replies):
    """A model that follows its script until it reads a message."""

    def reply(request):
        is_told = any(message["content"] == "STOP" for message in request.messages)
        return "stopped" if is_told else [*replies, "done"][min(request.step, len(replies))]

    return Listener(reply)


def test_message_during_an_effect_stops_the_next_call_of_the_same_reply(journal):
    gateway, model = Gateway(), until_told_to_stop([REFUND, OTHER])

    result = go(journal, model, gateway.refund_tool(before=[lambda: journal.send("run", "STOP")]))

    assert (result.output, categories(result), gateway.total) == ("stopped", ["ok", "not-run"], 80)
    assert (len(model.requests), model.heard("user")) == (2, ["Refund.", "STOP"])


def test_message_from_another_process_costs_no_request_without_it(journal, journal_url):
    gateway, model = Gateway(), until_told_to_stop(REFUND, OTHER)

    go(journal, model, gateway.refund_tool(before=[lambda: crash(send_and_die, journal_url)]))

    assert (len(model.requests), gateway.total) == (2, 80)


def send_and_die(url):
    assert Journal(url).send("run", "STOP")
    die()


def test_message_while_the_model_thinks_stops_the_calls_that_it_then_asks_for(journal):
    gateway = Gateway()

    def reply(request):
        return "stopped" if request.step else journal.send("run", "STOP") and [REFUND, OTHER]

    result = go(journal, ScriptedModel(reply), gateway.refund_tool())

    assert (result.output, categories(result), gateway.ledger) == ("stopped", ["not-run"] * 2, [])


def test_run_does_not_complete_with_a_message_unread(journal):
    def reply(request):
        return f"answer {request.step}" if request.step > 4 or journal.send("run", f"more {request.step}") else None

    events = []
    result = go(journal, ScriptedModel(reply), on_event=events.append)

    assert result.output == "answer 5"
    assert [message["content"] for message in result.messages[:4]] == ["Refund.", "answer 0", "more 0", "answer 1"]
    assert [event.text for event in events if event.type == "reply" and event.final] == ["answer 5"]
    assert [event.text for event in events if event.type == "message"] == [f"more {n}" for n in range(5)]
    assert go(journal, ScriptedModel([])) == result


def test_message_ends_an_approval_which_can_then_not_be_given(journal):
    gateway, model = Gateway(), until_told_to_stop([REFUND, OTHER])
    refund = gateway.refund_tool(needs_approval=True)
    first, _ = stopped(ApprovalRequiredError, journal, model, refund).pending

    assert journal.send("run", "STOP")

    assert (journal.pending(), journal.run("run").is_due) == ([], True)
    with pytest.raises(DecisionError, match="no longer needs an answer"):
        journal.resolve(first.id, "approve")
    assert (go(journal, model, refund).output, gateway.ledger) == ("stopped", [])


def test_message_stops_a_call_that_was_approved_and_has_not_started(journal):
    gateway, model = Gateway(), until_told_to_stop(REFUND)
    refund = gateway.refund_tool(needs_approval=True)
    journal.resolve(stopped(ApprovalRequiredError, journal, model, refund).pending[0].id, "approve")

    journal.send("run", "STOP")

    assert (go(journal, model, refund).output, gateway.ledger) == ("stopped", [])


def test_call_that_a_message_stopped_can_be_asked_for_again(journal):
    gateway = Gateway()

    def reply(request):
        return [lambda: journal.send("run", "Go ahead.") and REFUND, lambda: REFUND, lambda: "done"][request.step]()

    result = go(journal, ScriptedModel(reply), gateway.refund_tool())

    assert (categories(result), gateway.total) == (["not-run", "ok"], 80)


@pytest.mark.parametrize(("decision", "category"), [("done", "ok"), ("retry", "not-run"), ("abandon", "unknown")])
def test_doubt_is_settled_before_the_message_is_read_and_is_not_tried_again(journal, decision, category):
    gateway, model = Gateway(), until_told_to_stop(REFUND)
    refund = gateway.refund_tool(after=[TimeoutError()])
    [doubt] = stopped(SideEffectRetryBlockedError, journal, model, refund).pending
    journal.send("run", "STOP")

    assert stopped(SideEffectRetryBlockedError, journal, model, refund).pending == [doubt]
    journal.resolve(doubt.id, decision)
    result = go(journal, model, refund)

    assert (result.output, categories(result), len(gateway.keys)) == ("stopped", [category], 1)


def test_recover_settles_a_doubt_while_a_message_is_unread(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(
        before=[lambda: journal.send("run", "STOP")], after=[TimeoutError()], recover=lambda args, ctx: Done("RF-1")
    )

    result = go(journal, until_told_to_stop(REFUND), refund)

    assert (result.output, categories(result), gateway.total) == ("stopped", ["ok"], 80)


def test_request_that_never_arrived_is_not_sent_again_after_a_message(journal):
    gateway = Gateway()

    def fail():
        journal.send("run", "STOP")
        raise NotAppliedError("no connection")

    result = go(journal, until_told_to_stop(REFUND), gateway.refund_tool(before=[fail], retry=QUICK))

    assert (categories(result), gateway.ledger) == (["not-run"], [])


def test_call_that_only_waits_for_the_doubt_of_another_run_ends_and_leaves_that_doubt_open(journal):
    gateway, model = Gateway(), until_told_to_stop(REFUND)
    refund = gateway.refund_tool(after=[TimeoutError()], **BY_ORDER)
    doubt = stopped(SideEffectRetryBlockedError, journal, model, refund, run_id="first").pending
    stopped(SideEffectRetryBlockedError, journal, model, refund)

    journal.send("run", "STOP")

    assert (go(journal, model, refund).output, journal.pending(), len(gateway.keys)) == ("stopped", doubt, 1)


@pytest.mark.parametrize(("side_effect", "category"), [(True, "ok"), (False, "not-run")])
def test_message_ends_a_wait(journal, side_effect, category):
    @tool(side_effect=side_effect)
    def deploy():
        return WaitFor("deployed")

    model = until_told_to_stop(call("deploy"))
    stopped(RunWaitingError, journal, model, deploy)
    journal.send("run", "STOP")

    result = go(journal, model, deploy)

    assert (result.output, categories(result), journal.waits()) == ("stopped", [category], [])
    assert "the wait was given up" in model.heard()[0]


def test_result_that_was_delivered_before_the_message_is_kept(journal):
    @tool
    def deploy():
        return WaitFor("deployed")

    model = until_told_to_stop(call("deploy"))
    stopped(RunWaitingError, journal, model, deploy)
    journal.deliver("run", "deployed", "v2 is live")
    journal.send("run", "STOP")

    assert go(journal, model, deploy).calls[0].result == "v2 is live"


def test_sub_agent_stops_and_tells_what_it_did(journal):
    gateway, model = Gateway(), until_told_to_stop(call("clerk", prompt="Refund both."))
    refund = gateway.refund_tool(before=[lambda: journal.send("run", "STOP")])
    inner = Listener([REFUND, OTHER, "both"])

    result = go(journal, model, Agent(name="clerk", model=inner, tools=[refund]).as_tool())

    assert (result.output, categories(result), gateway.total, len(inner.requests)) == ("stopped", ["not-run"], 80, 1)
    assert 'refund({"order_id":"A","amount":80}): ok "RF-1"' in model.heard()[0]


def test_doubt_of_a_sub_agent_is_settled_first(journal):
    gateway, model = Gateway(), until_told_to_stop(call("clerk", prompt="Refund both."))
    refund = gateway.refund_tool(after=[TimeoutError()])
    clerk = Agent(name="clerk", model=ScriptedModel([[REFUND, OTHER], "both"]), tools=[refund]).as_tool()
    [doubt] = stopped(SideEffectRetryBlockedError, journal, model, clerk).pending
    journal.send("run", "STOP")

    assert stopped(SideEffectRetryBlockedError, journal, model, clerk).pending == [doubt]
    journal.resolve(doubt.id, "done", result="RF-1")

    assert (go(journal, model, clerk).output, gateway.total) == ("stopped", 80)
    assert "RF-1" in model.heard()[0]


@pytest.mark.parametrize("in_block", [False, True])
@pytest.mark.parametrize("when", ["during a step", "during an approval", "during a sleep"])
def test_child_workflow_stops_and_leaves_no_block_half_done(journal, when, in_block):
    gateway, undone = Gateway(), []

    @tool
    def take_back(order_id: str):
        undone.append(order_id)

    first = gateway.refund_tool(
        undo=take_back, before=[lambda: when == "during a step" and journal.send("run", "STOP")]
    )
    second = gateway.refund_tool(needs_approval=when == "during an approval")

    @workflow
    async def both(flow):
        async with flow.undo_on_failure("refunds") if in_block else nullcontext():
            await flow.call("first", first, order_id="A", amount=80)
            if when == "during a sleep":
                await flow.sleep("cool-off", 3600)
            await flow.call("second", second, order_id="B", amount=5)

    model = until_told_to_stop(call("both"))
    if when != "during a step":
        stopped(RunPausedError, journal, model, both.as_tool())
        journal.send("run", "STOP")

    assert (go(journal, model, both.as_tool()).output, gateway.total, undone) == ("stopped", 80, ["A"] * in_block)
    assert ("RF-1" in model.heard()[0], "[undone]" in model.heard()[0]) == (True, in_block)


@pytest.mark.parametrize("depth", [1, 2])
def test_question_of_a_child_counts_only_the_messages_since_the_child_began(journal, depth):
    refund = Gateway().refund_tool(after=[TimeoutError()])

    @workflow
    async def inner(flow):
        await flow.call("refund", refund, order_id="A", amount=80)

    @workflow
    async def outer(flow):
        await flow.run("inner", inner, args={})

    def look() -> str:
        journal.send("run", "Order A, please.")
        return "seen"

    model = ScriptedModel([call("look"), call("inner" if depth == 1 else "outer")])
    [question] = stopped(RunPausedError, journal, model, look, inner.as_tool(), outer.as_tool()).pending
    assert question.later_messages == 0

    journal.send("run", "STOP")
    assert journal.pending()[0].later_messages == 1
    with pytest.raises(DecisionError, match="has written again"):
        journal.resolve(question.id, "retry", version=question.version)


def test_message_is_read_although_a_child_keeps_failing(journal):
    gateway, model = Gateway(), until_told_to_stop(call("job"))
    refund = gateway.refund_tool(before=[PermanentError("closed")])

    @workflow
    async def job(flow):
        await flow.call("refund", refund, order_id="A", amount=80)

    stopped(StepFailedError, journal, model, job.as_tool())
    journal.send("run", "STOP")

    assert go(journal, model, job.as_tool()).output == "stopped"
    assert "[permanent]" in model.heard()[0]


def test_failed_child_is_not_passed_over_while_it_holds_a_doubt(journal):
    gateway, model = Gateway(), until_told_to_stop(call("job"))
    refund, deployed = gateway.refund_tool(after=[TimeoutError()]), []

    @workflow
    async def job(flow):
        if deployed:
            raise KeyError("a bug")
        await flow.call("refund", refund, order_id="A", amount=80)

    [doubt] = stopped(SideEffectRetryBlockedError, journal, model, job.as_tool()).pending
    deployed.append("v2")
    journal.send("run", "STOP")

    stopped(KeyError, journal, model, job.as_tool())
    assert len(model.requests) == 1
    journal.resolve(doubt.id, "done", result="RF-1")
    assert (go(journal, model, job.as_tool()).output, "RF-1" in model.heard()[0]) == ("stopped", True)


@pytest.mark.parametrize("first", ["retry", "message"])
def test_other_run_does_not_send_a_call_that_a_message_has_stopped(journal, first):
    gateway = Gateway()
    refund = gateway.refund_tool(before=[TimeoutError()], **BY_ORDER)
    [doubt] = stopped(SideEffectRetryBlockedError, journal, ScriptedModel([REFUND]), refund).pending
    steps = [lambda: journal.resolve(doubt.id, "retry"), lambda: journal.send("run", "STOP")]
    for step in steps if first == "retry" else reversed(steps):
        step()

    go(journal, ScriptedModel([call("refund", order_id="A", amount=15), "done"]), refund, run_id="other")

    assert gateway.total == 15


def refund_and_die(url, ledger):
    with Journal(url) as journal:
        refund = Gateway(ledger).refund_tool(before=[lambda: journal.send("run", "STOP")], after=[die])
        go(journal, until_told_to_stop([REFUND, OTHER]), refund)


def test_message_survives_a_kill(journal, journal_url, tmp_path):
    crash(refund_and_die, journal_url, tmp_path / "ledger")
    gateway, model = Gateway(tmp_path / "ledger"), until_told_to_stop([REFUND, OTHER])
    refund = gateway.refund_tool()
    journal.resolve(stopped(SideEffectRetryBlockedError, journal, model, refund).pending[0].id, "done")

    assert (go(journal, model, refund).output, gateway.total) == ("stopped", 80)


def test_messages_are_read_in_order_and_a_repeated_id_gets_its_first_answer(journal):
    gate, gateway, model = Gate(), Gateway(), Listener([REFUND, "done"])
    with ThreadPoolExecutor() as pool:
        running = pool.submit(go, journal, model, gateway.refund_tool(before=[gate]))
        gate.wait_until_reached()
        sent = [journal.send("run", text, id=id) for text, id in [("one", "1"), ("two\0", None), ("one", "1")]]
        gate.open()
        running.result(PATIENCE)

    assert (sent, model.heard("user")) == ([True] * 3, ["Refund.", "one", "two\\u0000"])
    assert [journal.send("run", "one", id="1"), journal.send("run", "three", id="3")] == [True, False]


def test_later_run_of_the_thread_reads_the_message_where_the_model_did(journal):
    refund = Gateway().refund_tool(before=[lambda: journal.send("run", "STOP")])
    go(journal, until_told_to_stop(REFUND), refund, thread_id="chat")

    assert [(message["role"], message["content"]) for message in journal.messages("chat")[2:]] == [
        ("tool", "RF-1"),
        ("user", "STOP"),
        ("assistant", "stopped"),
    ]


def test_run_that_fails_just_after_a_message_is_due_once(journal):
    def reply(request):
        journal.send("run", "STOP", id="1")
        raise ModelError("refused")

    due = []
    for _ in range(2):
        stopped(ModelError, journal, ScriptedModel(reply))
        due.append(journal.run("run").is_due)

    assert due == [True, False]


def test_cancelled_run_takes_no_message(journal):
    stopped(ApprovalRequiredError, journal, ScriptedModel([REFUND]), Gateway().refund_tool(needs_approval=True))
    journal.cancel("run")

    assert journal.send("run", "STOP") is False


def test_message_that_cannot_be_sent_says_why(journal):
    @workflow
    async def job(flow):
        await flow.run("child", Agent(name="clerk", model=ScriptedModel(["hi"])), prompt="Hi.")

    job.run_sync(run_id="job", journal=journal, tenant="acme")

    with pytest.raises(RunConflictError, match="no model that could read"):
        journal.send("job", "STOP")
    with pytest.raises(RunConflictError, match="Send it to 'job'"):
        journal.send(journal.tree("job")[1].run.run_id, "STOP")
    with pytest.raises(RunNotFoundError):
        journal.send("job", "STOP", tenant="other")
    with pytest.raises(InvalidInputError, match="not blank"):
        journal.send("job", " \n")


@pytest.mark.anyio
@pytest.mark.parametrize("stop", [ApprovalRequiredError, ModelError])
async def test_worker_continues_a_paused_or_failed_run_that_gets_a_message(journal, stop):
    gateway = Gateway()

    def reply(request):
        if request.messages[-1]["content"] != "STOP" and stop is ModelError:
            raise ModelError("refused")
        return "stopped" if request.messages[-1]["content"] == "STOP" else REFUND

    agent = Agent(name="clerk", model=ScriptedModel(reply), tools=[gateway.refund_tool(needs_approval=True)])
    async with asyncio.timeout(PATIENCE), Worker(journal, [agent]) as worker:
        await worker.start(run_id="run", prompt="Refund.")
        with pytest.raises(stop):
            await worker.result("run")

        assert await worker.send("run", "STOP")

        assert ((await worker.result("run")).output, gateway.ledger) == ("stopped", [])
