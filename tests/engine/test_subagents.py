"""An agent as the tool of another."""

import asyncio
import logging
import threading
from datetime import timedelta
from pathlib import Path

import anyio
import pytest
from project.test_examples import run_example
from pydantic import BaseModel
from test_observability import telemetry  # noqa: F401 - a fixture
from world import PATIENCE, QUICK, REFUND, Gate, Gateway, Listener, asked, blocked, categories, crash, die, held_at, run

from durable_agent import (
    Agent,
    DecisionError,
    InvalidInputError,
    Journal,
    LimitExceededError,
    Limits,
    ModelError,
    Reply,
    Retry,
    RunCancelledError,
    RunConflictError,
    ToolContext,
    Usage,
    Worker,
    run_tool_sync,
    tool,
)
from durable_agent.journal.queries import feed
from durable_agent.testing import ScriptedModel, call
from durable_agent.worker import dispatcher, paging

pytestmark = pytest.mark.anyio
on_sqlite = pytest.mark.only_on("sqlite")
ASK = call("clerk", prompt="Refund order A.")
CHILD = "run~clerk.3"
NOW = timedelta(0)


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    for module in (dispatcher, paging, feed):
        monkeypatch.setattr(module, "POLL_SECONDS", 0.02)


def agent(name, tools, *script, **settings):
    return Agent(name=name, model=Listener(script), tools=tools, **settings)


def clerk(gateway, **options):
    return agent(
        "clerk", [gateway.refund_tool(idempotency_key="order_id", idempotency_window="run", **options)], REFUND, "paid"
    )


def boss(child):
    return agent("boss", [child.as_tool()], ASK, "done")


def statuses(journal):
    return {info.run_id: info.status for info in journal.runs()}


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():
            await asyncio.sleep(0.005)


@tool(needs_approval=True)
def sign() -> str:
    return "signed"


def pay_and_die(url, ledger):
    run(url, [clerk(Gateway(ledger), after=[die]).as_tool()], ASK, ASK)


def die_between_children(url, ledger):
    model = ScriptedModel(lambda request: die() if request.step else ASK)
    run(url, [clerk(Gateway(ledger)).as_tool()], model=model)


@on_sqlite
def test_child_killed_after_paying_asks_at_the_root_and_resumes(journal, journal_url, tmp_path):
    crash(pay_and_die, journal_url, tmp_path / "ledger")
    gateway = Gateway(tmp_path / "ledger")
    child = clerk(gateway)

    question = blocked(journal, [child.as_tool()], ASK, ASK)
    assert (question.run_id, journal.pending("run")) == (CHILD, [question])
    journal.resolve(question.id, "done", result="RF-1")
    result = run(journal, [child.as_tool()], ASK, ASK)

    assert [(outcome.result, outcome.attempts) for outcome in result.calls] == [("paid", 1)] * 2
    assert [request.step for request in child.model.requests] == [1, 0, 1]
    assert len(gateway.ledger) == 1


@on_sqlite
def test_second_child_does_not_pay_again_after_a_kill_and_a_prune(journal, journal_url, tmp_path):
    crash(die_between_children, journal_url, tmp_path / "ledger")
    gateway = Gateway(tmp_path / "ledger")

    assert journal.prune(NOW).runs == 0
    run(journal, [clerk(gateway).as_tool()], ASK, ASK)
    assert len(gateway.ledger) == 1

    run(journal, [clerk(gateway).as_tool()], ASK, run_id="next month")
    assert len(gateway.ledger) == 2


@on_sqlite
def test_two_children_in_one_reply_need_one_approval_and_pay_once(journal):
    gateway = Gateway()
    tools = [clerk(gateway, needs_approval=True).as_tool()]

    journal.resolve(asked(journal, tools, [ASK, ASK]).id, "approve")

    assert categories(run(journal, tools, [ASK, ASK])) == ["ok", "ok"]
    assert len(gateway.ledger) == 1


@on_sqlite
def test_question_two_levels_down_names_and_wakes_every_run_above_it(journal):
    gateway = Gateway()
    tools, ask = [boss(clerk(gateway, needs_approval=True)).as_tool()], call("boss", prompt="Delegate.")
    question = asked(journal, tools, ask)
    line = ["run", "run~boss.3", question.run_id]

    assert asked(journal, tools, ask) == question
    assert journal.evidence(question.id).waiting_runs == line
    assert [note.data["questions"] for note in journal.notes("run") if note.kind == "paused"] == [[question.id]] * 2
    journal.resolve(question.id, "approve")
    assert all(journal.run(run_id).is_due for run_id in line)
    assert (categories(run(journal, tools, ask)), len(gateway.ledger)) == (["ok"], 1)


def test_child_inherits_its_setting_and_stays_out_of_the_threads_history(journal):
    seen = []

    @tool(idempotency="args", idempotency_window="thread")
    def note(ctx: ToolContext) -> None:
        seen.append((ctx.run_id, ctx.tenant, ctx.thread_id, ctx.metadata, ctx.deps))

    child, model = agent("clerk", [note], call("note"), "noted"), Listener([ASK, "done"])
    setting = {"tenant": "acme", "thread_id": "chat", "metadata": {"a": 1}, "deps": 7, "model": model}
    run(journal, [child.as_tool()], **setting)
    run(journal, [child.as_tool()], run_id="second", **setting)

    assert seen == [(CHILD, "acme", "chat", {"a": 1}, 7)]
    assert model.heard("user") == ["Help."] * 2
    assert child.model.heard("user") == ["Refund order A."]
    with pytest.raises(InvalidInputError, match="no thread_id"):
        run(journal, [child.as_tool()], run_id="threadless")
    assert journal.erase(thread_id="chat", tenant="acme").runs == 4


@on_sqlite
def test_typed_answer_reaches_the_parent_as_json_and_a_blank_task_starts_nothing(journal):
    class Slip(BaseModel):
        net: int

    child = agent("clerk", [], "Eighty.", '{"net": 80}', output_type=Slip)
    result = run(journal, [child.as_tool()], ASK, call("clerk", prompt=" "))

    assert (result.calls[0].result, categories(result)) == ({"net": 80}, ["ok", "malformed"])
    assert len(journal.runs()) == 2


@on_sqlite
@pytest.mark.parametrize(
    ("name", "short", "enough"), [("max_steps", 5, 6), ("max_tool_calls", 3, 4), ("max_tokens", 30, 41)]
)
def test_children_count_against_the_roots_limits_across_resumes(journal, name, short, enough):
    gateway, used = Gateway(), Usage(9, 1)
    refund = gateway.refund_tool(idempotency="args")
    child = agent("clerk", [refund], Reply(calls=[REFUND], usage=used), Reply("paid", usage=used))
    for _ in range(2):
        with pytest.raises(LimitExceededError, match=f"'run' reached {name}={short}"):
            run(journal, [child.as_tool()], [ASK, ASK], limits=Limits(**{name: short}))

    for _ in range(2):
        result = run(journal, [child.as_tool()], [ASK, ASK], limits=Limits(**{name: enough}))
        assert result.usage.total_tokens == 40
    assert (len(child.model.requests), len(gateway.ledger)) == (4, 1)


@on_sqlite
def test_children_that_only_read_work_together_and_cannot_each_take_the_last_step(journal):
    pair, replies = asyncio.Barrier(2), []

    async def think(request):
        replies.append(request)
        await asyncio.wait_for(pair.wait(), PATIENCE)
        return "thought"

    child = Agent(name="clerk", model=ScriptedModel(think))
    with pytest.raises(LimitExceededError):
        run(journal, [child.as_tool()], [ASK] * 4, limits=Limits(max_steps=3))

    assert len(replies) == 2


def test_three_levels_share_one_window_and_are_pruned_whole(journal):
    gateway = Gateway()
    child = clerk(gateway, needs_approval=True)
    tools = [boss(child).as_tool(), child.as_tool(), sign]
    script = call("boss", prompt="See to it."), call("sign"), ASK

    question = asked(journal, tools, *script)
    with pytest.raises(RunConflictError, match="Resume 'run'"):
        child.run_sync(journal=journal, run_id=question.run_id)
    journal.resolve(question.id, "approve")
    journal.resolve(asked(journal, tools, *script).id, "approve")
    assert journal.prune(NOW).runs == 0
    run(journal, tools, *script)

    assert (question.run_id, len(gateway.ledger)) == ("run~boss.3~clerk.3", 1)
    foreseen = journal.prune(NOW, dry_run=True)
    assert (journal.prune(NOW), foreseen.runs, journal.runs()) == (foreseen, 4, [])


@on_sqlite
def test_erasing_a_root_takes_its_children_and_a_child_alone_is_refused(journal, journal_url):
    child = agent("clerk", [sign], Reply("A secret salary.", calls=[call("sign")]))
    question = asked(journal, [boss(child).as_tool()], call("boss", prompt="See to it."))

    with pytest.raises(RunConflictError, match="Erase 'run'"):
        journal.erase(question.run_id)
    foreseen = journal.erase("run", dry_run=True)

    assert (journal.erase("run"), foreseen.runs, foreseen.cancelled) == (foreseen, 3, 3)
    assert not any(
        b"secret salary" in path.read_bytes() for path in Path(journal_url).parent.glob("runs.db*") if path.is_file()
    )
    assert journal.pending() == []


async def test_doubt_of_a_cancelled_tree_is_shown_and_paged_at_the_root_and_blocks_erasing(journal):
    root, pages = boss(clerk(Gateway(), after=[TimeoutError()])), []
    async with Worker(journal, [root]) as worker:
        await worker.start(root, run_id="run", prompt="Help.")
        await until(lambda: statuses(journal)["run"] == "paused")
    [question] = journal.pending("run")
    journal.cancel("run")

    assert journal.pending("run") == [question]
    async with Worker(journal, [root], on_pause=pages.append):
        await until(lambda: pages)
    assert pages[0].pending == [question]
    with pytest.raises(DecisionError, match="may or may not have happened"):
        journal.erase("run")
    journal.resolve(question.id, "abandon")
    assert journal.erase("run").runs == 2


@on_sqlite
def test_cancelling_the_root_from_elsewhere_records_the_childs_effect_and_stops_it(journal, journal_url):
    gateway, gate = Gateway(), Gate()
    another = call("refund", order_id="B", amount=5)
    child = agent("clerk", [gateway.refund_tool(before=[gate])], REFUND, another, "paid")
    with held_at(gate, journal, [child.as_tool()], ASK) as future, Journal(journal_url) as other:
        other.cancel("run")

    with pytest.raises(RunCancelledError, match="'run'"):
        future.result()
    assert statuses(journal) == {"run": "cancelled", CHILD: "cancelled"}
    assert (gateway.total, journal.pending()) == (80, [])


@on_sqlite
def test_cancelling_only_the_child_lets_the_parent_go_on_and_keeps_the_doubt(journal):
    gateway = Gateway()
    tools = [clerk(gateway, after=[TimeoutError()]).as_tool()]
    question = blocked(journal, tools, ASK, ASK)
    journal.cancel(CHILD)

    assert blocked(journal, tools, ASK, ASK).id == question.id
    journal.resolve(question.id, "done")

    assert categories(run(journal, tools, ASK, ASK)) == ["unknown", "ok"]
    assert len(gateway.ledger) == 1


@on_sqlite
async def test_cancelling_the_callers_task_lets_the_childs_effect_finish(journal):
    gateway, gate = Gateway(), Gate()
    child = clerk(gateway, before=[gate])
    task = asyncio.create_task(boss(child).run(journal=journal, run_id="run", prompt="Help."))
    await asyncio.to_thread(gate.wait_until_reached)
    task.cancel()
    await asyncio.sleep(0.02)
    assert not task.done()
    gate.open()
    with pytest.raises(asyncio.CancelledError):
        await task

    assert len(child.model.requests) == 1
    assert (await boss(child).run(journal=journal, run_id="run")).output == "done"
    assert len(gateway.ledger) == 1


@on_sqlite
def test_program_that_leaves_a_stream_lets_the_childs_effect_finish(journal):
    begun, paid, streams = threading.Event(), [], []

    async def pay() -> None:
        begun.set()
        await asyncio.sleep(0.2)
        paid.append(80)

    root = boss(agent("clerk", [pay], call("pay"), "paid"))

    async def main():
        streams.append(root.stream(journal=journal, run_id="run", prompt="Help."))
        await anext(streams[0])
        await until(begun.is_set)

    asyncio.run(main())

    assert root.run_sync(journal=journal, run_id="run").output == "done"
    assert paid == [80]


@on_sqlite
@pytest.mark.parametrize(("takes", "grace", "ending"), [(0.1, PATIENCE, "paid"), (PATIENCE, 0.02, "cut off")])
async def test_worker_gives_a_childs_effect_its_grace_and_no_more(journal, takes, grace, ending):
    news = []

    async def pay() -> None:
        news.append("begun")
        try:
            await asyncio.sleep(takes)
        except asyncio.CancelledError:
            news.append("cut off")
            raise
        news.append("paid")

    root = boss(agent("clerk", [pay], call("pay"), "paid"))
    async with Worker(journal, [root], grace=grace) as worker:
        await worker.start(root, run_id="run", prompt="Help.")
        await until(lambda: news)
    assert (news, statuses(journal)["run"]) == (["begun", ending], "queued")

    async with Worker(journal, [root]):
        await until(lambda: statuses(journal)["run"] == ("completed" if ending == "paid" else "paused"))
    assert news == ["begun", ending]


@on_sqlite
async def test_worker_continues_a_child_only_through_its_root(journal):
    gateway, outages = Gateway(), [ModelError("Overloaded.", transient=True)]
    model = ScriptedModel(lambda request: REFUND if not request.step else outages.pop() if outages else "paid")
    child = Agent(name="clerk", model=model, tools=[gateway.refund_tool(needs_approval=True)])
    root = boss(child)
    journal.resolve((await asyncio.to_thread(asked, journal, root.tools, ASK)).id, "approve")

    async with Worker(journal, [child]) as worker:
        await (await worker.start(child, run_id="own", prompt="Help.")).cancel()
        await asyncio.sleep(0.1)
    assert (gateway.ledger, statuses(journal)[CHILD]) == ([], "paused")

    async with Worker(journal, [root, child], retry=QUICK) as worker:
        result = await (await worker.start(root, run_id="run")).result()
    assert (categories(result), outages, len(gateway.ledger)) == (["ok"], [], 1)


@on_sqlite
def test_deploy_that_renames_a_working_child_stops_the_run_until_it_is_back(journal):
    gateway = Gateway()
    child = clerk(gateway, needs_approval=True)
    journal.resolve(asked(journal, [child.as_tool()], ASK).id, "approve")

    with pytest.raises(InvalidInputError, match=r"sub-agent 'clerk'.*Put it back"):
        run(journal, [agent("cashier", child.tools, REFUND, "paid").as_tool()], ASK)

    assert categories(run(journal, [child.as_tool()], ASK)) == ["ok"]
    assert len(gateway.ledger) == 1


@on_sqlite
def test_child_is_in_its_parents_trace_and_in_the_log(journal, telemetry, caplog):  # noqa: F811
    with caplog.at_level(logging.INFO, "durable_agent"):
        boss(clerk(Gateway())).run_sync(journal=journal, run_id="run", prompt="Help.")

    spans = {span.name: span for span in telemetry.spans()}
    assert spans["invoke_agent clerk"].parent == spans["invoke_agent boss"].context
    assert spans["execute_tool refund"].parent == spans["invoke_agent clerk"].context
    assert f"Run {CHILD!r} is completed" in caplog.messages


def test_example_pays_each_employee_once_across_a_kill(tmp_path):
    output = run_example(tmp_path, "subagents.py")

    assert "killed by SIGKILL" in output
    assert output.count("parent: payroll-june") == 2
    assert output.endswith("Bank: E-1 $3000, E-2 $3200, E-3 $2800\n")


def test_call_that_is_always_a_new_effect_runs_after_resending_a_cancelled_childs(journal):
    gateway = Gateway(honours_keys=True)
    refund = gateway.refund_tool(after=[TimeoutError()], idempotency="call", retry_safe=True, retry=Retry(attempts=1))
    clerk = Agent(name="clerk", model=Listener([REFUND, "Paid."]), tools=[refund])
    settings = [clerk.as_tool()], call("clerk", prompt="First."), call("clerk", prompt="Second.")
    journal.cancel(blocked(journal, *settings).run_id)
    run(journal, *settings)
    assert gateway.total == 160


def test_doubt_of_a_run_that_a_childs_tool_started_in_another_journal_reaches_the_caller(journal, tmp_path):
    refund = Gateway().refund_tool(after=[TimeoutError()])

    @tool(side_effect=False)
    def settle():
        run_tool_sync(refund, {"order_id": "A", "amount": 80}, run_id="inner", journal=tmp_path / "other.db")

    clerk = Agent(name="clerk", model=Listener([call("settle"), "Paid."]), tools=[settle])
    assert blocked(journal, [clerk.as_tool()], call("clerk", prompt="Pay.")).run_id == "inner"
