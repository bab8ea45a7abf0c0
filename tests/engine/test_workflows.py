"""Workflows: named steps that replay, survive changes of code, and pause as one."""

import asyncio
import pickle
import uuid
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
from freezegun import freeze_time
from pydantic import BaseModel, Field, SecretStr
from world import BY_ORDER, PATIENCE, QUICK, Gateway, categories, crash, die

from durable_agent import (
    Agent,
    ApprovalRequiredError,
    CodeChangedError,
    Flow,
    InvalidInputError,
    LimitExceededError,
    Limits,
    NotAppliedError,
    PermanentError,
    RunCancelledError,
    RunConflictError,
    RunNotFoundError,
    RunPausedError,
    RunWaitingError,
    SideEffectRetryBlockedError,
    StepFailedError,
    TransientError,
    tool,
    workflow,
)
from durable_agent.engine.workflow import steps
from durable_agent.testing import ScriptedModel, call

sqlite = pytest.mark.only_on("sqlite")


def go(journal, function, **keywords):
    """Start or resume the run "run", as whichever version of the workflow "job" this function is."""
    return workflow(function, name="job").run_sync(**{"run_id": "run", "journal": journal} | keywords)


def paused(journal, function, error=RunPausedError, **keywords):
    with pytest.raises(error) as raised:
        go(journal, function, **keywords)
    return raised.value.pending


def refunding(refund, *names, then=None, order_id="A"):
    """A workflow that makes the same refund under each name."""

    async def job(flow):
        receipts = [await flow.call(name, refund, order_id=order_id, amount=80) for name in names]
        if then:
            raise then
        return receipts

    return job


class Row(BaseModel):
    id: uuid.UUID
    pay: Decimal = Field(alias="salary")
    since: date


@dataclass
class Summary:
    total: Decimal
    rows: list[Row]


# Steps


def test_step_gives_its_typed_result_and_the_same_one_on_replay(journal):
    loads, seen = [], []

    @tool(side_effect=False)
    def load(month: str) -> list[Row]:
        loads.append(month)
        return [Row(id=uuid.uuid4(), salary=Decimal("0.10000000000000000001"), since=date(2020, 1, 2))]

    async def job(flow: Flow, month: str) -> Summary:
        seen.append(rows := await flow.call("load", load, month))
        await flow.wait_for("go")
        return Summary(sum(row.pay for row in rows), rows)

    paused(journal, job, RunWaitingError, args={"month": "June"})
    journal.deliver("run", "go")
    result = go(journal, job)
    assert (loads, seen[1], result.output) == (["June"], seen[0], Summary(Decimal("0.10000000000000000001"), seen[0]))
    assert (go(journal, job, args={"month": "June"}), len(seen)) == (result, 2)
    assert [outcome.step for outcome in result.calls] == ["load", "go"]
    assert [(run.kind, run.agent) for run in journal.runs()] == [("workflow", "job")]


@sqlite
def test_read_that_finds_nothing_returns_its_empty_value(journal):
    @tool(side_effect=False)
    def find() -> list[str]:
        return []

    async def job(flow):
        return await flow.call("find", find)

    assert go(journal, job).output == []


@sqlite
def test_arguments_are_checked_and_belong_to_the_run(journal):
    async def job(flow, month: str, bonus: int = 0):
        return [month, bonus, flow.run_id, flow.tenant, flow.metadata, flow.deps]

    with pytest.raises(RunNotFoundError, match="Give args"):
        go(journal, job)
    with pytest.raises(InvalidInputError, match="month"):
        go(journal, job, args={"month": 6})
    with pytest.raises(InvalidInputError, match="no keyword 'prompt'"):
        go(journal, job, prompt="June")
    own = {"tenant": "acme", "metadata": {"a": 1}, "deps": "db"}
    assert go(journal, job, args={"month": "June"}, **own).output == ["June", 0, "run", "acme", {"a": 1}, "db"]
    assert go(journal, job, args={"bonus": 0, "month": "June"}, **own).output[0] == "June"
    with pytest.raises(RunConflictError):
        go(journal, job, args={"month": "July"}, **own)


@sqlite
def test_run_with_optional_arguments_is_resumed_without_them(journal):
    async def job(flow, bonus: int = 0):
        await flow.wait_for("go")
        return bonus

    paused(journal, job, args={"bonus": 5})
    journal.deliver("run", "go")
    assert go(journal, job).output == 5


def pay_five_and_die(url, ledger):
    refund = Gateway(ledger).refund_tool(after=[None] * 4 + [die])
    go(url, refunding(refund, *"abcdefg"))


def test_kill_repeats_no_step_and_leaves_one_doubt(journal, journal_url, tmp_path):
    crash(pay_five_and_die, journal_url, tmp_path / "ledger")
    gateway = Gateway(tmp_path / "ledger")
    job = refunding(gateway.refund_tool(), *"abcdefg")
    [question] = paused(journal, job, SideEffectRetryBlockedError)
    assert (question.step, len(gateway.ledger)) == ("e", 5)
    journal.resolve(question.id, "done")
    assert go(journal, job).output == ["RF-1", "RF-2", "RF-3", "RF-4", None, "RF-6", "RF-7"]
    assert len({entry["key"] for entry in gateway.ledger}) == 7


def test_agent_step_gives_its_typed_output_and_keeps_its_recorded_prompt(journal):
    gateway = Gateway()
    model = ScriptedModel([call("refund", order_id="A", amount=80), '{"total": "80", "rows": []}'])
    clerk = Agent(model=model, tools=[gateway.refund_tool(needs_approval=True)], output_type=Summary)

    async def job(flow):
        summary = await flow.run("review", clerk, prompt=f"Check {uuid.uuid4()}")
        return str(summary.total + 1)

    [question] = paused(journal, job, ApprovalRequiredError)
    journal.resolve(question.id, "approve")
    assert (go(journal, job).output, len(gateway.ledger)) == ("81", 1)
    assert [branch.run.kind for branch in journal.tree("run")] == ["workflow", "sub-agent"]


def test_workflow_is_a_tool_of_an_agent_and_a_step_of_another(journal):
    gateway = Gateway()
    refund = gateway.refund_tool()

    @workflow
    async def pay_back(flow, order: str) -> list[str]:
        """Refund an order and its postage."""
        return [await flow.call("goods", refund, order, 80), await flow.call("postage", refund, "post", 5)]

    agent = Agent(model=ScriptedModel([call("pay_back", order="A"), "done"]), tools=[pay_back.as_tool()])
    assert agent.run_sync(run_id="chat", journal=journal, prompt="Hi").calls[0].result == ["RF-1", "RF-2"]
    assert (pay_back.as_tool().description, pay_back.as_tool().parameters.names) == (pay_back.__doc__, ("order",))

    async def job(flow):
        first = await flow.run("first", pay_back, args={"order": "B"})
        rest = await flow.map("rest", pay_back, {order: {"order": order} for order in "CD"})
        return [len(first), [outcome.usable for outcome in rest.values()]]

    assert (go(journal, job).output, len(gateway.ledger)) == ([2, [True, True]], 8)


@sqlite
def test_limits_cover_the_agents_of_a_workflow(journal):
    async def job(flow):
        for n in range(3):
            await flow.run(f"ask-{n}", Agent(model=ScriptedModel(["yes"])), prompt="Well?")

    with pytest.raises(LimitExceededError, match="max_steps=2"):
        workflow(job, limits=Limits(max_steps=2)).run_sync(run_id="run", journal=journal)


@workflow
async def importable(flow: Flow, n: int) -> int:
    return n


def test_workflow_and_its_error_survive_pickling(journal):
    assert pickle.loads(pickle.dumps(importable)) is importable
    assert pickle.loads(pickle.dumps(importable.as_tool())).name == "importable"
    with pytest.raises(StepFailedError) as raised:
        go(journal, refunding(Gateway().refund_tool(before=[PermanentError("no")]), "pay"))
    assert pickle.loads(pickle.dumps(raised.value)).outcome == raised.value.outcome


# Bad input


@sqlite
def test_name_that_is_used_twice_runs_nothing_the_second_time(journal):
    gateway = Gateway()
    with pytest.raises(InvalidInputError, match=r"'pay' twice.*its own name"):
        go(journal, refunding(gateway.refund_tool(), "pay", "pay"))
    assert len(gateway.ledger) == 1


@sqlite
def test_recorded_name_with_other_arguments_or_another_tool_runs_nothing(journal):
    gateway = Gateway()
    with pytest.raises(KeyError):
        go(journal, refunding(gateway.refund_tool(), "pay", then=KeyError()))
    with pytest.raises(CodeChangedError, match=r"""Step 'pay'.*order_id was "A" and is "B".*another name"""):
        go(journal, refunding(gateway.refund_tool(), "pay", order_id="B"))
    with pytest.raises(CodeChangedError, match=r"Step 'pay'.*'refund'.*'credit'"):
        go(journal, refunding(gateway.refund_tool(name="credit"), "pay"))

    async def respelled(flow):
        return await flow.call("pay", gateway.refund_tool(), amount=Decimal("80.00"), note="", order_id="A")

    assert (go(journal, respelled).output, len(gateway.ledger)) == ("RF-1", 1)


class Socket:
    pass


def connect() -> Socket:
    raise AssertionError


@dataclass
class Card:
    token: str = field(default="", repr=False)


class Login(BaseModel):
    password: SecretStr


def cards() -> dict[str, list[Card]]:
    raise AssertionError


def log_in() -> Login | None:
    raise AssertionError


@sqlite
@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda flow, refund: flow.call("pay", refund, order_id=Socket(), amount=1), "Step 'pay'.*JSON form"),
        (lambda flow, refund: flow.call("pay", refund, order_id="A"), "Step 'pay'.*amount"),
        (lambda flow, refund: flow.call("pay", refund, "A", order_id="A"), "step 'pay'.*given once"),
        (lambda flow, refund: flow.call("open", connect), "Step 'open'.*cannot be read back"),
        (lambda flow, refund: flow.call("list", cards), "Step 'list'.*without Card.token"),
        (lambda flow, refund: flow.call("enter", log_in), "Step 'enter'.*without Login.password"),
        (lambda flow, refund: flow.call("", refund, "A", 1), "A step's name"),
        (lambda flow, refund: flow.sleep("nap", datetime(2030, 1, 1)), "step 'nap'.*time zone"),
        (lambda flow, refund: flow.run("ask", Agent(model=ScriptedModel([]))), "Step 'ask'.*prompt="),
        (lambda flow, refund: flow.map("pay", refund, [{"order_id": "A"}]), "step 'pay'.*a dict"),
        (lambda flow, refund: flow.map("pay", refund, {Socket(): {}}), "step 'pay'.*prints the same"),
        (
            lambda flow, refund: flow.map("pay", refund, {1: {"order_id": "A", "amount": 1}, 2: {"order_id": "B"}}),
            "Step 'pay/2'.*amount",
        ),
    ],
)
def test_bad_step_runs_nothing_and_is_named(journal, step, words):
    gateway = Gateway()

    async def job(flow):
        await step(flow, gateway.refund_tool())

    with pytest.raises(InvalidInputError, match=words):
        go(journal, job)
    assert (gateway.ledger, len(journal.timeline("run"))) == ([], 1)


@sqlite
@pytest.mark.parametrize("forget", [lambda step: None, asyncio.create_task], ids=["bare", "task"])
def test_step_that_is_never_awaited_keeps_the_run_from_completing(journal, forget):
    gateway = Gateway()

    async def job(flow):
        forget(flow.call("pay", gateway.refund_tool(), "A", 80))

    with pytest.raises(InvalidInputError, match=r"Step 'pay'.*never awaited"):
        go(journal, job)
    assert (go(journal, refunding(gateway.refund_tool(), "pay")).output, len(gateway.ledger)) == (["RF-1"], 1)


@sqlite
def test_result_that_a_person_gives_and_that_does_not_fit_does_not_strand_the_run(journal):
    def charge() -> Summary:
        raise TimeoutError

    async def job(flow):
        return [await flow.call("charge", charge)]

    [doubt] = paused(journal, job)
    journal.resolve(doubt.id, "done", result="ch_1")
    assert go(journal, job).output == [None]


@sqlite
def test_step_outside_its_workflow_runs_nothing(journal):
    gateway, flows = Gateway(), []

    async def job(flow):
        @tool(side_effect=False)
        async def inner() -> str:
            with pytest.raises(InvalidInputError, match=r"Step 'pay'.*outside"):
                await flow.call("pay", gateway.refund_tool(), "A", 80)
            return "refused"

        flows.append(flow)
        return await flow.call("outer", inner)

    assert go(journal, job).output == "refused"
    with pytest.raises(InvalidInputError, match=r"Step 'late'.*outside"):
        asyncio.run(flows[0].call("late", gateway.refund_tool(), "A", 80))
    assert gateway.ledger == []


@sqlite
@pytest.mark.parametrize(("output", "words"), [(Socket(), "must have a JSON form"), ("many", "does not fit")])
def test_output_that_cannot_be_recorded_leaves_the_run_resumable(journal, output, words):
    async def job(flow) -> int:
        return outputs.pop()

    outputs = [1, output]
    with pytest.raises(InvalidInputError, match=words):
        go(journal, job)
    assert go(journal, job).output == 1


@sqlite
def test_step_beyond_the_limit_is_refused(journal, monkeypatch):
    assert steps.MAX_STEPS >= 100_000
    monkeypatch.setattr(steps, "MAX_STEPS", 2)
    gateway = Gateway()
    with pytest.raises(LimitExceededError, match="Step 'c'"):
        go(journal, refunding(gateway.refund_tool(), *"abc"))
    assert len(gateway.ledger) == 2


def test_function_must_be_async_and_take_a_flow():
    async def bare(): ...

    for function in (lambda flow: None, bare):
        with pytest.raises(InvalidInputError, match="async function whose first parameter"):
            workflow(function)


# Failures and pauses


def test_refused_step_raises_with_its_outcome_also_on_replay(journal):
    gateway, caught = Gateway(), []
    refund = gateway.refund_tool(before=[PermanentError("No such order.")])

    async def job(flow):
        try:
            await flow.call("pay", refund, "A", 80)
        except StepFailedError as error:
            caught.append(error.outcome)
        await flow.wait_for("never")

    paused(journal, job), paused(journal, job)
    assert (caught[0], caught[0].category, len(gateway.keys)) == (caught[1], "permanent", 1)


def test_transient_failure_cannot_be_caught_and_a_resume_tries_again(journal):
    gateway = Gateway()
    refund, other = gateway.refund_tool(before=[NotAppliedError("down")] * QUICK.attempts), gateway.refund_tool()

    async def job(flow):
        try:
            return await flow.call("pay", refund, "A", 80)
        except BaseException:
            return await flow.call("fallback", other, "B", 80)

    with pytest.raises(TransientError, match="Step 'pay'"):
        go(journal, job)
    assert (gateway.ledger, journal.run("run").status) == ([], "failed")
    assert (categories(go(journal, job)), gateway.total) == (["transient", "ok"], 80)


def test_pause_cannot_be_swallowed_and_starts_no_step_in_finally(journal):
    gateway = Gateway()

    async def job(flow):
        try:
            await flow.call("pay", gateway.refund_tool(needs_approval=True), "A", 80)
        except BaseException:
            pass
        finally:
            await flow.call("tidy", gateway.refund_tool(), "B", 1)

    [question] = paused(journal, job, ApprovalRequiredError)
    assert (gateway.ledger, journal.run("run").status) == ([], "paused")
    journal.resolve(question.id, "approve")
    assert [outcome.step for outcome in go(journal, job).calls] == ["pay", "tidy"]


def test_other_branches_go_on_until_all_are_blocked(journal):
    gateway = Gateway()
    free, guarded = gateway.refund_tool(), gateway.refund_tool(needs_approval=True, name="large")

    async def job(flow):
        async def branch(n):
            for k in range(n):
                await asyncio.sleep(0.01)
                await flow.call(f"small-{n}-{k}", free, f"{n}-{k}", 1)
            await flow.call(f"large-{n}", guarded, str(n), 100)

        async with asyncio.TaskGroup() as group:
            for n in range(3):
                group.create_task(branch(n))

    questions = paused(journal, job, ApprovalRequiredError)
    assert ([question.step for question in questions], gateway.total) == (["large-0", "large-1", "large-2"], 3)
    for question in questions:
        journal.resolve(question.id, "approve")
    go(journal, job)
    assert gateway.total == 303


def test_answer_reaches_its_step_while_another_is_still_running(journal):
    gateway, paid = Gateway(), asyncio.Event()

    @tool(side_effect=False, timeout=PATIENCE)
    async def watch() -> None:
        while not journal.pending():
            await asyncio.sleep(0.01)
        await asyncio.to_thread(journal.resolve, journal.pending()[0].id, "approve")
        await paid.wait()

    async def job(flow):
        async def pay():
            await flow.call("pay", gateway.refund_tool(needs_approval=True), "A", 80)
            paid.set()

        await asyncio.gather(pay(), flow.call("watch", watch))

    assert [outcome.attempts for outcome in go(journal, job).calls] == [1, 1]


def test_map_bounds_its_concurrency_and_goes_past_failures_and_questions(journal):
    running, most, paid = set(), [], []

    @tool(needs_approval=lambda args, ctx: args["n"] % 5 == 0)
    async def pay(n: int) -> int:
        running.add(n)
        most.append(len(running))
        await asyncio.sleep(0.02)
        running.remove(n)
        if n == 3:
            raise PermanentError("closed")
        paid.append(n)
        return n

    async def job(flow):
        outcomes = await flow.map("pay", pay, {n: {"n": n} for n in range(20)}, concurrency=3)
        return {n: outcome.result for n, outcome in outcomes.items() if outcome.usable}

    questions = paused(journal, job)
    assert (len(questions), len(paid)) == (4, 15)
    for question in questions:
        journal.resolve(question.id, "approve")
    assert go(journal, job).output == {str(n): n for n in range(20) if n != 3}
    assert (max(most), len(paid)) == (3, 19)


def test_sleep_and_deadline_count_from_the_first_execution(journal):
    async def job(flow):
        await flow.sleep("cool-off", datetime.now(UTC) + timedelta(days=1))
        try:
            return await flow.wait_for("settled", deadline=timedelta(days=3))
        except StepFailedError:
            return "late"

    paused(journal, job, RunWaitingError)
    for days in (2, 4):
        with freeze_time(datetime.now(UTC) + timedelta(days=days), tick=True):
            paused(journal, job, RunWaitingError)
            assert [wait.name for wait in journal.waits()] == ["settled"]
    with freeze_time(datetime.now(UTC) + timedelta(days=6), tick=True):
        assert go(journal, job).output == "late"


def test_cancelled_step_finishes_before_the_run_completes(journal):
    paid = []

    @tool
    async def pay() -> None:
        await asyncio.sleep(0.2)
        paid.append(1)

    async def job(flow):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(flow.call("pay", pay), 0.1)

    assert (categories(go(journal, job)), paid) == (["ok"], [1])


def test_step_that_still_awaits_approval_when_the_function_returns_is_not_run(journal):
    gateway = Gateway()

    async def job(flow):
        asking = asyncio.create_task(flow.call("pay", gateway.refund_tool(needs_approval=True), "A", 80))
        while not journal.pending():
            await asyncio.sleep(0.01)
        asking.cancel()

    assert (categories(go(journal, job)), gateway.ledger, journal.pending()) == (["not-run"], [], [])


def test_cancel_of_the_run_cannot_be_caught(journal):
    gateway = Gateway()

    async def job(flow):
        try:
            await flow.call("pay", gateway.refund_tool(after=[lambda: journal.cancel("run")]), "A", 80)
        except Exception:
            await flow.call("more", gateway.refund_tool(), "B", 80)

    with pytest.raises(RunCancelledError):
        go(journal, job)
    assert (len(gateway.ledger), journal.timeline("run")[1].category) == (1, "ok")


@pytest.mark.anyio
async def test_cancelled_caller_lets_the_effect_finish_and_starts_no_other(journal):
    started, paid = asyncio.Event(), []

    @tool
    async def pay(n: int) -> None:
        started.set()
        await asyncio.sleep(0.05)
        paid.append(n)

    @workflow
    async def job(flow):
        await flow.map("pay", pay, {n: {"n": n} for n in range(4)}, concurrency=1)

    task = asyncio.create_task(job.run(run_id="run", journal=journal))
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), paid) == (True, [0])
    await job.run(run_id="run", journal=journal)
    assert paid == [0, 1, 2, 3]


def test_events_name_each_step_and_are_the_same_live_and_replayed(journal):
    gateway, live = Gateway(), []

    async def job(flow) -> int:
        slow = flow.call("slow", gateway.refund_tool(needs_approval=True), "A", 1)
        return len(await asyncio.gather(slow, flow.call("quick", gateway.refund_tool(), "B", 1)))

    [question] = paused(journal, job)
    journal.resolve(question.id, "approve")
    go(journal, job, on_event=live.append)
    assert [(event.type, event.seq) for event in live] == [(event.type, event.seq) for event in journal.events("run")]
    assert [event.step for event in live if event.type == "call-started"] == ["quick", "slow"]
    assert live[-1].output == 2


# Changes of code


def test_steps_may_be_added_and_reordered(journal):
    gateway = Gateway()

    def version(*orders, then=None):
        async def job(flow):
            for order in orders:
                await flow.call(order, gateway.refund_tool(), order, 1)
            if then:
                raise then

        return job

    with pytest.raises(KeyError):
        go(journal, version("A", "B", then=KeyError()))
    go(journal, version("B", "new", "A"))
    assert [entry["order_id"] for entry in gateway.ledger] == ["A", "B", "new"]


@pytest.mark.parametrize("options", [{}, {"idempotency": "call"}], ids=["default", "call"])
def test_equal_calls_under_two_names_are_deliberate_and_a_rename_asks(journal, options):
    gateway = Gateway()
    refund = gateway.refund_tool(**options)
    with pytest.raises(KeyError):
        go(journal, refunding(refund, "first", "second", then=KeyError()))
    [question] = paused(journal, refunding(refund, "first", "renamed"), ApprovalRequiredError)
    assert (question.reason, question.step, len(gateway.ledger)) == ("repeat", "renamed", 2)
    assert "under a new name" in question.detail


def test_equal_step_that_another_branch_reaches_later_is_no_rename(journal):
    gateway = Gateway()
    refund = gateway.refund_tool()
    with pytest.raises(KeyError):
        go(journal, refunding(refund, "second", then=KeyError()))

    async def job(flow):
        await asyncio.gather(*(flow.call(name, refund, order_id="A", amount=80) for name in ("first", "second")))

    assert (categories(go(journal, job)), len({entry["key"] for entry in gateway.ledger})) == (["ok", "ok"], 2)


def test_renamed_agent_step_asks_before_the_agent_runs_again(journal):
    gateway = Gateway()
    clerk = Agent(model=ScriptedModel([call("refund", order_id="A", amount=80), "ok"]), tools=[gateway.refund_tool()])

    def version(name):
        async def job(flow):
            await flow.run(name, clerk, prompt="Refund A.")
            await flow.wait_for("go")

        return job

    paused(journal, version("old"), RunWaitingError)
    [question] = paused(journal, version("new"), ApprovalRequiredError)
    assert (question.run_id, question.step, len(journal.tree("run"))) == ("run", "new", 2)


@pytest.mark.parametrize("options", [BY_ORDER, {"idempotency": "args"}], ids=["key", "args"])
def test_declared_key_deduplicates_across_names_and_a_rename_needs_nobody(journal, options):
    gateway = Gateway()
    refund = gateway.refund_tool(**options)
    with pytest.raises(KeyError):
        go(journal, refunding(refund, "first", "second", then=KeyError()))
    assert (go(journal, refunding(refund, "renamed")).output, len(gateway.ledger)) == (["RF-1"], 1)


@pytest.mark.parametrize("decision", ["approve", "deny"])
def test_effect_that_is_no_longer_reached_is_asked_about_once(journal, decision):
    gateway = Gateway()
    with pytest.raises(KeyError):
        go(journal, refunding(gateway.refund_tool(), "pay", then=KeyError()))
    [question] = paused(journal, refunding(None), ApprovalRequiredError)
    assert (paused(journal, refunding(None)), question.args) == ([question], {"unreached": ["pay"]})
    journal.resolve(question.id, decision)
    if decision == "deny":
        with pytest.raises(CodeChangedError, match="'pay'"):
            go(journal, refunding(None))
    go(journal, refunding(gateway.refund_tool(), *["pay"] * (decision == "deny")))
    assert (journal.run("run").status, journal.pending(), len(gateway.ledger)) == ("completed", [], 1)


def test_question_about_completing_is_closed_once_the_step_is_reached_again(journal):
    refund = Gateway().refund_tool()
    with pytest.raises(KeyError):
        go(journal, refunding(refund, "pay", then=KeyError()))
    paused(journal, refunding(None))
    assert (categories(go(journal, refunding(refund, "pay"))), journal.pending()) == (["ok", "not-run"], [])


def test_removed_reads_waits_and_unanswered_approvals_need_nobody(journal):
    gateway = Gateway()

    async def job(flow):
        await flow.run("ask", Agent(model=ScriptedModel(["yes"])), prompt="Well?")
        await asyncio.gather(flow.sleep("nap", 60), flow.call("pay", gateway.refund_tool(needs_approval=True), "A", 1))

    paused(journal, job)
    assert categories(go(journal, refunding(None))) == ["ok", "not-run", "not-run"]
    assert (journal.pending(), journal.waits(), gateway.ledger) == ([], [], [])


def test_approved_step_does_not_vanish_with_a_deploy(journal):
    [question] = paused(journal, refunding(Gateway().refund_tool(needs_approval=True), "pay"))
    journal.resolve(question.id, "approve")
    [question] = paused(journal, refunding(None), ApprovalRequiredError)
    journal.resolve(question.id, "approve")
    assert categories(go(journal, refunding(None))) == ["not-run", "ok"]


@pytest.mark.parametrize(("answer", "ends_as"), [("done", "ok"), ("retry", "not-run")])
def test_doubt_of_a_removed_step_is_settled_before_the_run_completes(journal, answer, ends_as):
    gateway = Gateway()
    [doubt] = paused(journal, refunding(gateway.refund_tool(after=[TimeoutError()]), "pay"))
    assert paused(journal, refunding(None), SideEffectRetryBlockedError) == [doubt]
    journal.resolve(doubt.id, answer)
    [question] = paused(journal, refunding(None), ApprovalRequiredError)
    journal.resolve(question.id, "approve")
    assert (categories(go(journal, refunding(None)))[0], len(gateway.ledger)) == (ends_as, 1)
