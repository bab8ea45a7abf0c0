"""Forks: what they share with their original, and that neither repeats the other's effects unasked."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal

import pytest
from plain_sql import select
from world import BY_ORDER, REFUND, Gate, Gateway, Listener, asked, blocked, categories, held_at, run

from durable_agent import (
    Agent,
    ApprovalRequiredError,
    DecisionError,
    InvalidInputError,
    PermanentError,
    Reply,
    RunCancelledError,
    RunConflictError,
    RunNotFoundError,
    RunPausedError,
    Usage,
    Worker,
    run_tool_sync,
    tool,
    workflow,
)
from durable_agent.testing import ScriptedModel, call

LESS, OTHER = call("refund", order_id="A", amount=70), call("refund", order_id="B", amount=5)
LOOK = call("look", order_id="A")
FORK, SECOND = {"run_id": "fork", "prompt": None}, {"run_id": "second", "prompt": None}
DECLARED = [
    {"idempotency": "args"},
    {"idempotency_key": "order_id", "idempotency_window": "run"},
    {"idempotency_key": "order_id", "idempotency_window": "thread"},
    BY_ORDER,
]
UNDECLARED = [{}, {"idempotency": "call"}]


@tool(side_effect=False)
def look(order_id: str) -> str:
    return "paid 80"


def last_call(journal, run_id="run"):
    return max(entry.seq for entry in journal.timeline(run_id) if entry.kind == "tool")


def refunded_and_forked(journal, *forks, **options):
    """The original has refunded order A, in a thread. The forks are from its prompt."""
    gateway = Gateway()
    tools = [gateway.refund_tool(**options)]
    run(journal, tools, REFUND, thread_id="chat")
    for name in forks or ["fork"]:
        journal.fork("run", 1, name)
    return gateway, tools


@pytest.mark.parametrize("options", DECLARED, ids=str)
@pytest.mark.parametrize("is_shared", [False, True])
def test_duplicate_of_the_originals_effect_is_reused(journal, options, is_shared):
    gateway, tools = refunded_and_forked(journal, "unused", **options)
    journal.fork("run", 3 if is_shared else 1, "fork")
    outcome = run(journal, tools, *[REFUND] * (1 + is_shared), **FORK).calls[-1]
    assert (outcome.result, outcome.duplicate_of, gateway.total) == ("RF-1", ("run", 3), 80)


@pytest.mark.parametrize("options", UNDECLARED, ids=str)
def test_equal_call_of_a_tool_that_declares_nothing_asks_once(journal, options):
    gateway, tools = refunded_and_forked(journal, **options)
    question = asked(journal, tools, REFUND, **FORK)
    assert (question.reason, gateway.total) == ("repeat", 80)
    journal.resolve(question.id, "approve")
    run(journal, tools, REFUND, **FORK)
    assert gateway.total == 160
    assert len(set(gateway.keys)) == 2


@pytest.mark.parametrize("options", DECLARED + UNDECLARED, ids=str)
def test_other_call_of_a_tool_used_after_the_point_asks_and_shows_both(journal, options):
    gateway, tools = refunded_and_forked(journal, **options)
    question = asked(journal, tools, OTHER, **FORK)
    assert "call 3 of run 'run'" in question.detail
    assert 'order_id was "A" and is "B"' in question.detail
    assert journal.evidence(question.id).earlier.run_id == "run"
    journal.resolve(question.id, "deny")
    assert (categories(run(journal, tools, OTHER, **FORK)), gateway.total) == (["not-run"], 80)


def test_tool_used_only_before_the_point_or_refused_after_it_does_not_ask(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool(before=[None, PermanentError("No.")])]
    run(journal, tools, REFUND, LESS)
    journal.fork("run", 3, "fork")
    run(journal, tools, REFUND, OTHER, **FORK)
    assert gateway.total == 85


def test_each_approval_lifts_the_most_alike_call_and_only_for_its_own_run(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool()]
    run(journal, tools, REFUND, OTHER)
    journal.fork("run", 1, "fork")
    journal.fork("run", 1, "second")
    script = [LESS, call("refund", order_id="B", amount=4), call("refund", order_id="C", amount=1)]
    journal.resolve(asked(journal, tools, *script, **FORK).id, "approve")
    assert "call 3 of run 'run'" in asked(journal, tools, LESS, **SECOND).detail
    question = asked(journal, tools, *script, **FORK)
    assert ("order_id='B'" in question.detail, gateway.total) == (True, 155)
    journal.resolve(question.id, "approve")
    run(journal, tools, *script, **FORK)
    assert gateway.total == 160


def test_one_approval_lifts_all_the_calls_that_the_fork_has_reused(journal):
    gateway = Gateway()
    tools, script = [gateway.refund_tool(**BY_ORDER)], [call("refund", order_id=to, amount=1) for to in "ABCDEF"]
    run(journal, tools, *script[:3])
    journal.fork("run", 1, "fork")
    journal.resolve(asked(journal, tools, *script, **FORK).id, "approve")
    run(journal, tools, *script, **FORK)
    assert [entry["order_id"] for entry in gateway.ledger] == list("ABCDEF")


def test_retry_of_the_originals_doubt_warns_that_a_fork_may_have_taken_its_place(journal):
    tools = [Gateway().refund_tool(before=[TimeoutError()])]
    doubt = blocked(journal, tools, REFUND)
    journal.fork("run", 1, "fork")
    journal.resolve(asked(journal, tools, LESS, **FORK).id, "approve")
    assert "of run 'fork', which may have taken its place" in journal.evidence(doubt.id).question.detail


def test_fork_has_the_origins_of_its_shared_replies_and_a_backup_has_its_guard(journal, tmp_path):
    gateway = Gateway()
    tools = [look, gateway.refund_tool()]
    run(journal, tools, LOOK, REFUND, instructions="Be kind.", tenant="acme")
    journal.fork("run", 3, "fork")
    assert [origin.instructions for origin in journal.origins("fork")] == ["Be kind."]
    journal.backup(tmp_path / "copy.db", tenant="acme")
    assert "because of a fork" in asked(tmp_path / "copy.db", tools, LOOK, LESS, tenant="acme", **FORK).detail
    assert gateway.total == 80


def test_approval_does_not_cover_what_another_fork_has_done_since(journal):
    gateway, tools = refunded_and_forked(journal, "fork", "second")
    for which, line in ((FORK, LESS), (SECOND, OTHER)):
        journal.resolve(asked(journal, tools, line, **which).id, "approve")
    run(journal, tools, LESS, **FORK)
    assert "run 'fork'" in asked(journal, tools, OTHER, **SECOND).detail
    assert gateway.total == 150


@pytest.mark.parametrize("answer", [None, "abandon", "retry", "done", "skip"])
def test_doubt_of_the_original_counts_until_it_has_certainly_not_happened(journal, answer):
    gateway = Gateway()
    tools = [gateway.refund_tool(before=[TimeoutError()])]
    doubt = blocked(journal, tools, REFUND)
    journal.fork("run", 1, "fork")
    if answer:
        journal.resolve(doubt.id, answer)
    with suppress(ApprovalRequiredError):
        run(journal, tools, LESS, **FORK)
    assert gateway.total == (70 if answer == "skip" else 0)


def test_effect_in_flight_counts(journal):
    gateway, gate = Gateway(), Gate()
    tools = [gateway.refund_tool(before=[gate])]
    with held_at(gate, journal, tools, REFUND):
        journal.fork("run", 1, "fork")
        assert "never confirmed" in asked(journal, tools, LESS, **FORK).detail
    assert gateway.total == 80


@pytest.mark.parametrize("is_delegated", [False, True])
def test_original_that_is_running_asks_once_a_fork_has_acted(journal, is_delegated):
    gateway, gate = Gateway(), Gate()
    refund = gateway.refund_tool()

    @tool(side_effect=False)
    def wait() -> None:
        gate()

    tools, script = [wait, refund], [call("wait"), REFUND]
    if is_delegated:
        clerk = Agent(name="clerk", model=ScriptedModel([*script, "done"]), tools=tools)
        tools, script = [clerk.as_tool()], [call("clerk", prompt="Refund.")]
    with held_at(gate, journal, tools, *script) as original:
        journal.fork("run", 1, "fork")
        run(journal, [refund], LESS, **FORK)
    assert "run 'fork'" in original.exception().pending[0].detail
    assert gateway.total == 70


def test_of_forks_that_race_only_one_acts(journal):
    gateway, names = Gateway(), [f"fork-{n}" for n in range(6)]
    run(journal)
    together = threading.Barrier(len(names))

    def go(name):
        journal.fork("run", 1, name)
        together.wait()
        with suppress(ApprovalRequiredError):
            run(journal, [gateway.refund_tool()], call("refund", order_id=name, amount=1), run_id=name, prompt=None)

    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(go, names))
    assert (gateway.total, len(journal.pending())) == (1, 5)


def test_sub_agents_count_on_both_sides_and_stay_outside_the_thread(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(idempotency_key="order_id", idempotency_window="thread")

    def clerk(*lines):
        return [Agent(name="clerk", model=ScriptedModel([*lines, "done"]), tools=[refund]).as_tool()]

    delegate = call("clerk", prompt="Refund.")
    run(journal, clerk(REFUND), delegate, thread_id="chat")
    journal.fork("run", 1, "fork")
    assert "run 'run~clerk.3'" in asked(journal, clerk(REFUND, OTHER), delegate, **FORK).detail
    assert {info.run_id for info in journal.runs(thread_id="chat")} == {"run", "run~clerk.3"}
    journal.fork("run", 3, "second")
    run(journal, clerk(REFUND, OTHER), delegate, delegate, **SECOND)
    assert gateway.total == 85


@pytest.mark.parametrize(("seq", "total"), [(1, 80), (3, 85)])
def test_fork_of_a_fork_knows_what_its_own_history_lacks(journal, seq, total):
    gateway = Gateway()
    tools = [gateway.refund_tool()]
    run(journal, tools, REFUND)
    journal.fork("run", 3, "fork")
    journal.fork("fork", seq, "second")
    with suppress(ApprovalRequiredError):
        run(journal, tools, OTHER, OTHER if seq == 3 else "done", **SECOND)
    assert gateway.total == total


def test_renamed_tool_asks_and_another_tool_does_not(journal):
    gateway, _ = refunded_and_forked(journal)
    notified = []

    @tool
    def notify(text: str) -> None:
        notified.append(text)

    tools = [notify, gateway.refund_tool(name="pay_back")]
    script = [call("notify", text="hi"), LESS, call("pay_back", order_id="A", amount=70)]  # It tries the old name too.
    question = asked(journal, tools, *script, **FORK)
    assert (question.tool, notified, gateway.total) == ("pay_back", ["hi"], 80)


def test_fork_reads_the_thread_as_its_original_did_and_the_thread_never_reads_the_fork(journal):
    run(journal, run_id="before", prompt="First.", thread_id="chat")
    original, forked, later = Listener([LOOK, "done"]), Listener([LOOK, "forked"]), Listener(["done"])
    run(journal, [look], model=original, thread_id="chat", metadata={"plan": "gold"})
    run(journal, run_id="after", prompt="Third.", thread_id="chat")
    info = journal.fork("run", 3, "fork")
    assert (info.status, info.thread_id, info.metadata) == ("queued", None, {"plan": "gold"})
    assert run(journal, [look], model=forked, **FORK).output == "forked"
    assert [request.messages for request in forked.requests] == [original.requests[1].messages]
    run(journal, model=later, run_id="last", thread_id="chat")
    assert "forked" not in later.heard("assistant")


def turn(run_id):
    return {"run_id": run_id, "thread_id": "chat"}


def run_or_fork(journal, name):
    """The settings that start it. "fork" is of the thread's first run, and "second" of its second."""
    if source := {"fork": "run", "second": "next"}.get(name):
        journal.fork(source, 1, name)
    return {"run_id": name, "prompt": None} if source else turn(name)


@pytest.mark.parametrize("is_forked_early", [False, True])
@pytest.mark.parametrize("names", ["fork later", "later fork", "fork second", "second fork", "later second"])
def test_fork_and_the_rest_of_the_thread_ask_because_of_each_other(journal, names, is_forked_early):
    gateway, (first, second) = Gateway(), names.split()
    tools = [gateway.refund_tool()]
    for name in ("run", "next"):
        run(journal, tools, **turn(name))
    if is_forked_early:
        run_or_fork(journal, second)
    run(journal, tools, LESS, **run_or_fork(journal, first))
    question = asked(journal, tools, REFUND, **run_or_fork(journal, second))
    assert (f"call 3 of run {first!r}" in question.detail, gateway.total) == (True, 70)
    journal.resolve(question.id, "approve")
    run(journal, tools, REFUND, **run_or_fork(journal, second))
    assert gateway.total == 150


def test_one_approval_serves_the_thread_and_a_fork_trusts_earlier_turns(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool()]
    run(journal, tools, OTHER, **turn("before"))
    run(journal, tools, **turn("run"))
    run(journal, tools, LESS, **run_or_fork(journal, "fork"))
    journal.resolve(asked(journal, tools, REFUND, **turn("later")).id, "approve")
    run(journal, tools, REFUND, **turn("later"))
    run(journal, tools, call("refund", order_id="C", amount=1), **turn("last"))
    assert gateway.total == 156


@pytest.mark.parametrize("is_delegated", [False, True])
def test_later_run_that_was_running_before_the_fork_was_made_asks(journal, is_delegated):
    gateway, gate = Gateway(), Gate()
    refund = gateway.refund_tool()

    @tool(side_effect=False)
    def wait() -> None:
        gate()

    tools, script = [wait, refund], [call("wait"), REFUND]
    if is_delegated:
        clerk = Agent(name="clerk", model=ScriptedModel([*script, "done"]), tools=tools)
        tools, script = [clerk.as_tool()], [call("clerk", prompt="Refund.")]
    run(journal, **turn("run"))
    with held_at(gate, journal, tools, *script, **turn("later")) as later:
        run(journal, [refund], LESS, **run_or_fork(journal, "fork"))
    assert "run 'fork'" in later.exception().pending[0].detail
    assert gateway.total == 70


@pytest.mark.parametrize("when", ["unread", "read later", "sent later", "shared"])
def test_forks_read_each_message_of_the_original_once(journal, when):
    gateway = Gateway()
    tools, point = [look, gateway.refund_tool()], 1
    asked(journal, [gateway.refund_tool(needs_approval=True)], REFUND)
    if when != "sent later":
        journal.send("run", "Stop.")
    if when in ("read later", "shared"):
        run(journal, tools, REFUND)
    if when == "shared":
        point = max(entry.seq for entry in journal.timeline("run") if entry.kind == "prompt")
    journal.fork("run", point, "fork")
    journal.fork("fork", 1, "second")
    if when == "sent later":
        journal.send("run", "Stop.")
    for settings in (FORK, SECOND):
        model = Listener(lambda request: "done" if request.step or "Stop." in str(request.messages) else REFUND)
        run(journal, tools, model=model, **settings)
        assert (str(model.requests[-1].messages).count("Stop."), gateway.total) == (1, 0)


def test_answer_to_a_forks_question_is_refused_once_the_user_has_written_in_the_thread(journal):
    tools = [Gateway().refund_tool(needs_approval=True)]
    run(journal, **turn("run"))
    question = asked(journal, tools, REFUND, **run_or_fork(journal, "fork"))
    run(journal, prompt="Stop.", **turn("later"))
    assert (question.later_messages, journal.pending()[0].later_messages) == (0, 1)
    with pytest.raises(DecisionError, match="has written again"):
        journal.resolve(question.id, "approve", version=question.version)


def test_forks_question_says_who_denied_the_call_in_the_original(journal):
    tools = [Gateway().refund_tool(needs_approval=True)]
    journal.resolve(asked(journal, tools, REFUND).id, "deny", message="fraud", by="risk")
    for name in ("fork", "second"):
        journal.fork("run", 1, name)
    assert "denied as call 3 of run 'run' by 'risk', saying 'fraud'" in asked(journal, tools, REFUND, **FORK).detail
    assert "denied" not in asked(journal, tools, OTHER, **SECOND).detail


def test_resuming_a_fork_in_a_thread_says_that_it_is_in_none(journal):
    refunded_and_forked(journal)
    with pytest.raises(RunConflictError, match=r"a fork is in no thread.*leave the thread_id out"):
        run(journal, thread_id="chat", **FORK)


def test_result_of_a_fork_is_not_shown_to_a_run_outside_its_originals_thread(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool(**BY_ORDER)]
    run(journal, tools, thread_id="chat")
    journal.fork("run", 1, "fork")
    run(journal, tools, REFUND, **FORK)
    assert (run(journal, tools, REFUND, run_id="stranger").calls[0].result, gateway.total) == (None, 80)


@pytest.mark.parametrize(
    ("seq", "why"),
    [(2, "together"), (3, "together"), (5, "no prompt, reply or call"), (10**12, "no prompt")],
)
def test_position_that_does_not_work_is_refused_with_those_that_do(journal, seq, why):
    run(journal, [look], [LOOK, LOOK])
    answer = journal.timeline("run")[-1].seq
    for at, reason in ((seq, why), (answer, "an answer")):
        with pytest.raises(InvalidInputError, match=f"{reason}.*positions that work: 1, 4."):
            journal.fork("run", at, "fork")
    assert len(journal.runs()) == 1


def test_open_call_is_refused(journal):
    asked(journal, [look, Gateway().refund_tool(needs_approval=True)], LOOK, REFUND)
    with pytest.raises(InvalidInputError, match=r"is still open.*work: 1, 3\."):
        journal.fork("run", last_call(journal), "fork")


def test_runs_that_cannot_be_forked_say_why(journal):
    clerk = Agent(name="clerk", model=ScriptedModel(["done"]))
    run(journal, [clerk.as_tool()], call("clerk", prompt="Go."), tenant="acme")
    run_tool_sync(look, {"order_id": "A"}, run_id="one", journal=journal)
    with pytest.raises(RunConflictError, match="Fork 'run' from before"):
        journal.fork("run~clerk.3", 1, "fork")
    with pytest.raises(RunConflictError, match="single call"):
        journal.fork("one", 1, "fork")
    with pytest.raises(RunNotFoundError):
        journal.fork("run", 1, "fork", tenant="other")
    assert journal.fork("run", 1, "fork", tenant="acme").tenant == "acme"


def test_forking_again_is_harmless_and_a_taken_id_is_a_conflict(journal):
    gateway, tools = refunded_and_forked(journal, **BY_ORDER)
    run(journal, tools, REFUND, **FORK)
    assert journal.fork("run", 1, "fork").status == "completed"
    for seq, name in ((3, "fork"), (1, "run")):
        with pytest.raises(RunConflictError, match="already names other work"):
            journal.fork("run", seq, name)
    assert [(info.run_id, info.forked_from, info.forked_at) for info in journal.forks("run")] == [("fork", "run", 1)]
    assert gateway.total == 80


@pytest.mark.anyio
async def test_worker_takes_a_fork_and_its_model_reads_a_message_that_was_sent_first(journal):
    model = Listener(lambda request: request.messages[-1]["content"])
    agent = Agent(name="echo", model=model)
    await agent.run(run_id="run", prompt="Help.", journal=journal)
    journal.fork("run", 1, "fork")
    journal.send("fork", "In French.")
    async with Worker(journal, [agent]) as worker:
        assert "In French." in (await worker.result("fork")).output


def test_shared_history_is_counted_once(journal, journal_url):
    tools, paid = [Gateway().refund_tool()], Reply(calls=[REFUND], usage=Usage(10, 5, cost=Decimal(1)))
    run(journal, tools, paid)
    journal.fork("run", 3, "fork")
    result = run(journal, tools, paid, Reply("done", usage=Usage(7, 1, cost=Decimal(2))), **FORK)
    assert result.usage == journal.tree("fork")[0].usage == Usage(7, 1, cost=Decimal(2))
    assert [outcome.result for outcome in result.calls] == ["RF-1"]
    assert [found.run_id for found in journal.calls()] == ["run"]
    assert [stats.calls for stats in journal.tool_stats().tools] == [1]
    assert [run_id for (run_id,) in select(journal_url, "SELECT run_id FROM effects")] == ["run"]


def undoable(gateway, undone):
    @tool
    def take_back(order_id: str) -> None:
        undone.append(order_id)

    return [gateway.refund_tool(undo=take_back)]


def test_undoing_a_fork_spares_the_original_and_undoing_the_original_asks(journal):
    undone = []
    tools = undoable(Gateway(), undone)
    run(journal, tools, REFUND)
    journal.fork("run", 3, "fork")
    run(journal, tools, REFUND, OTHER, **FORK)
    journal.cancel("fork", undo=True)
    with pytest.raises(RunCancelledError):
        run(journal, tools, **FORK)
    journal.cancel("run", undo=True)
    with pytest.raises(RunPausedError) as paused:
        run(journal, tools)
    assert (paused.value.pending[0].reason, undone) == ("undo", ["B"])


def test_undone_effect_is_not_shared_and_does_not_ask(journal):
    gateway, undone = Gateway(), []
    tools = undoable(gateway, undone)
    run(journal, tools, REFUND)
    journal.cancel("run", undo=True)
    with pytest.raises(RunConflictError, match="being undone"):
        journal.fork("run", 1, "fork")
    with pytest.raises(RunCancelledError):
        run(journal, tools)
    with pytest.raises(InvalidInputError, match=r"undone from call 3 on.*work: 1\."):
        journal.fork("run", 3, "fork")
    journal.fork("run", 1, "fork")
    run(journal, tools, LESS, **FORK)
    assert (gateway.total, undone) == (150, ["A"])


def test_workflow_reads_its_shared_steps_and_asks_about_the_later_ones(journal):
    gateway, prices = Gateway(), iter([80, 70])
    refund = gateway.refund_tool()

    @tool(side_effect=False)
    def price() -> int:
        return next(prices)

    @workflow
    async def settle(flow, order: str) -> list[str]:
        fee = await flow.call("fee", refund, order_id="fee", amount=1)
        return [fee, await flow.call("pay", refund, order_id=order, amount=await flow.call("price", price))]

    settle.run_sync(run_id="run", journal=journal, args={"order": "A"})
    assert journal.fork("run", 2, "fork").kind == "workflow"
    with pytest.raises(ApprovalRequiredError) as paused:
        settle.run_sync(run_id="fork", journal=journal)
    assert gateway.total == 81
    journal.resolve(paused.value.pending[0].id, "approve")
    assert settle.run_sync(run_id="fork", journal=journal).output == ["RF-1", "RF-3"]


@pytest.mark.parametrize(("step", "name"), [("pay", "pay_back"), ("repay", "pay_back"), ("repay", "refund")])
def test_child_workflow_asks_whatever_its_step_and_tool_are_now_called(journal, step, name):
    gateway = Gateway()

    def deployed(step, name, amount):
        @workflow
        async def pay(flow) -> str:
            return await flow.call(step, gateway.refund_tool(name=name), order_id="A", amount=amount)

        @workflow
        async def settle(flow) -> str:
            return await flow.run("child", pay)

        return settle

    deployed("pay", "refund", 80).run_sync(run_id="run", journal=journal)
    journal.fork("run", 1, "fork")
    with pytest.raises(ApprovalRequiredError):
        deployed(step, name, 70).run_sync(run_id="fork", journal=journal)
    assert gateway.total == 80


def test_prune_keeps_a_lineage_and_its_thread_until_all_of_it_has_ended(journal, journal_url):
    run(journal, run_id="before", thread_id="chat")
    gateway, tools = refunded_and_forked(journal, "fork", "second", idempotency="args")
    run(journal, tools, **SECOND)
    assert journal.prune(timedelta(0)).runs == 0
    assert run(journal, tools, REFUND, **FORK).calls[0].result == "RF-1"
    assert (journal.prune(timedelta(0)).runs, gateway.total) == (4, 80)
    assert not select(journal_url, "SELECT * FROM unshared_calls")
    with pytest.raises(RunConflictError, match="has been pruned"):
        journal.fork("run", 1, "third")


@pytest.mark.parametrize("options", [{}, DECLARED[1]], ids=str)
def test_erasing_a_fork_lets_no_other_repeat_an_effect(journal, options):
    gateway = Gateway()
    tools = [gateway.refund_tool(**options)]
    run(journal, tools, REFUND)
    for name in ("fork", "second", "third"):
        journal.fork("run", 3, name)
    run(journal, tools, REFUND, OTHER, **FORK)
    assert journal.erase("fork").runs == 1
    journal.prune(timedelta(0))
    assert "erased" in asked(journal, tools, REFUND, call("refund", order_id="C", amount=1), **SECOND).detail
    with suppress(ApprovalRequiredError):
        run(journal, tools, REFUND, REFUND, OTHER, run_id="third", prompt=None)
    assert gateway.total == 85


@pytest.mark.plain_journal
@pytest.mark.parametrize("target", [{"run_id": "run"}, {"thread_id": "chat", "tenant": "acme"}, {"tenant": "acme"}])
def test_erasing_the_original_erases_its_forks(journal, journal_url, target):
    tools, secret = [Gateway().refund_tool()], call("refund", order_id="MARKER", amount=1)
    run(journal, tools, secret, prompt="MARKER", thread_id="chat", tenant="acme", metadata={"who": "MARKER"})
    journal.fork("run", 3, "fork")
    journal.fork("fork", 1, "second")
    asked(journal, tools, OTHER, tenant="acme", **SECOND)
    assert journal.erase(**target, dry_run=True).runs == journal.erase(**target).runs == 3
    for table in ("runs", "entries", "questions", "work"):
        assert "marker" not in str(select(journal_url, f"SELECT * FROM {table}")).lower()
    with pytest.raises(RunConflictError, match="has been erased"):
        journal.fork("fork", 1, "third")
