import asyncio
import copy
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from freezegun import freeze_time
from pydantic import BaseModel
from world import PATIENCE, Gate, Listener, blocked, categories, crash, die, eventually, run

from durable_agent import (
    Agent,
    ApprovalRequiredError,
    Done,
    InvalidInputError,
    PermanentError,
    Reply,
    RunCancelledError,
    RunWaitingError,
    WaitFor,
    WaitUntil,
    Worker,
    run_tool_sync,
    tool,
)
from durable_agent.engine.runtime.session import Session
from durable_agent.journal.transitions import pauses
from durable_agent.testing import ScriptedModel, call

PAY = call("pay", order="A")
HOUR = timedelta(hours=1)
sqlite = pytest.mark.only_on("sqlite")


def payer(wait=None, then=lambda: None, **options):
    """A tool that pays and then waits, and its ledger."""
    paid = []

    @tool(**{"idempotency_key": "order", "idempotency_window": "run", **options})
    def pay(order: str):
        paid.append(order)
        then()
        return wait() if wait else WaitFor("settled")

    return [pay], paid


def parked(*args, **settings):
    with pytest.raises(RunWaitingError) as raised:
        run(*args, **settings)
    return raised.value.waits


def later(span):
    return freeze_time(datetime.now(UTC) + span, tick=True, real_asyncio=True)


def test_a_result_is_taken_once_and_the_effect_is_not_repeated(journal):
    tools, paid = payer(lambda: WaitFor("settled", HOUR))
    for _ in range(2):
        [wait] = parked(journal, tools, PAY)
    assert (journal.waits(), journal.pending(), journal.run("run").due_at) == ([wait], [], wait.until)
    assert [journal.deliver("run", "settled", {"n": n}) for n in (1, 2)] == [True, False]
    assert run(journal, tools, PAY).calls[0].result == {"n": 1}
    assert (paid, journal.waits(), journal.deliver("run", "other")) == (["A"], [], False)


@sqlite
def test_an_early_result_ends_one_wait_and_does_not_answer_the_next(journal):
    tools, paid = payer(then=lambda: journal.deliver("run", "settled", "yes"))
    first, second = run(journal, tools, PAY, call("pay", order="B")).calls
    assert (first.result, second.result, second.category, paid) == ("yes", None, "unknown", ["A", "B"])


@sqlite
def test_a_result_that_comes_just_before_the_pause_commits_is_not_missed(journal, monkeypatch):
    write = Session.write

    async def deliver_before_the_pause(session, transition, *args, **keywords):
        if transition is pauses.pause:
            assert journal.deliver("run", "settled")
        return await write(session, transition, *args, **keywords)

    monkeypatch.setattr(Session, "write", deliver_before_the_pause)
    assert categories(run(journal, payer()[0], PAY)) == ["ok"]


@sqlite
def test_the_deadline_goes_by_when_the_result_came(journal):
    tools, paid = payer(lambda: WaitFor("settled", 3600))
    for run_id in ("punctual", "late"):
        parked(journal, tools, PAY, run_id=run_id)
    assert journal.deliver("punctual", "settled", "yes")
    with later(2 * HOUR):
        assert not journal.deliver("late", "settled", "yes")
        assert run(journal, tools, PAY, run_id="punctual").calls[0].result == "yes"
        assert categories(run(journal, tools, PAY, PAY, run_id="late")) == ["unknown", "ok"]
    assert paid == ["A", "A"]


def pay_and_die(url, ledger, when):
    def pay(order: str):
        with Path(ledger).open("a") as file:
            file.write(order)
        return die() if when == "before" else WaitFor("settled")

    pauses.pause = lambda *_: die()
    run(url, [tool(pay, idempotency_key="order", idempotency_window="run")], PAY)


@sqlite
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_kill_before_or_after_the_wait_is_recorded_repeats_nothing(journal, journal_url, tmp_path, when):
    crash(pay_and_die, journal_url, tmp_path / "ledger", when)
    tools, paid = payer()
    if when == "before":
        blocked(journal, tools, PAY)
        tools, paid = payer(recover=lambda args, ctx: Done(WaitFor("settled")))
    parked(journal, tools, PAY)
    journal.deliver("run", "settled", "yes")
    assert run(journal, tools, PAY).calls[0].result == "yes"
    assert ((tmp_path / "ledger").read_text(), paid, journal.pending()) == ("A", [], [])


@sqlite
def test_a_late_thread_parks_its_run(journal):
    gate = Gate()
    tools, paid = payer(then=gate, timeout=0.02)
    blocked(journal, tools, PAY)
    gate.open()
    eventually(journal.waits)
    assert (journal.pending(), bool(journal.run("run").due_at)) == ([], True)
    parked(journal, tools, PAY)
    journal.deliver("run", "settled", "yes")
    assert (run(journal, tools, PAY).calls[0].result, paid) == ("yes", ["A"])


@sqlite
def test_a_parked_run_holds_up_neither_its_thread_nor_a_duplicate(journal):
    tools, paid = payer(idempotency_window="thread")
    parked(journal, tools, PAY, thread_id="chat")
    model = Listener([PAY, "done"])
    run(journal, tools, run_id="next", thread_id="chat", model=model)
    assert ["has not arrived yet" in said for said in model.heard()] == [True, True]
    assert paid == ["A"]


class Holder(BaseModel):
    part: object


@sqlite
@pytest.mark.parametrize(
    "wait",
    [
        lambda: WaitFor(7),
        lambda: WaitFor("settled", datetime(2030, 1, 1)),
        lambda: WaitUntil(1_900_000_000),
        lambda: {"id": 1, "then": [WaitFor("settled")]},
        lambda: Holder(part=WaitUntil(HOUR)),
        lambda: WaitUntil(HOUR, WaitFor("settled")),
    ],
)
def test_a_wrong_wait_is_reported_and_its_effect_counts_as_done(journal, wait, caplog):
    tools, paid = payer(wait, errors={Exception: PermanentError})
    first, again = run(journal, tools, PAY, PAY).calls
    assert (first.category, again.duplicate_of.seq, paid) == ("unknown", first.seq, ["A"])
    assert "could not wait" in first.observation
    assert "not valid" in caplog.text


def test_a_wait_can_be_compared_and_copied_in_a_unit_test():
    assert copy.deepcopy(WaitFor("a", HOUR)) == WaitFor("a", deadline=HOUR) != WaitFor("b", HOUR)


@sqlite
def test_reads_wait_together_and_a_result_behind_a_stuck_call_does_not_keep_the_run_due(journal):
    looked = []

    async def look(order: str):
        looked.append(order)
        return WaitFor(order)

    both = Reply(None, [call("look", order="A"), call("look", order="B")])
    assert {wait.name for wait in parked(journal, [tool(look, side_effect=False)], both)} == {"A", "B"}
    journal.deliver("run", "B", "b")
    parked(journal, [look], both)  # A deploy has made it a side effect, so the calls now go one by one.
    assert journal.run("run").due_at is None
    journal.deliver("run", "A", "a")
    assert ([outcome.result for outcome in run(journal, [look], both).calls], looked) == (["a", "b"], ["A", "B"])


@sqlite
def test_a_direct_call_waits(journal):
    [pay], paid = payer(lambda: WaitUntil(HOUR, "rested"))
    for _ in range(2):
        with pytest.raises(RunWaitingError):
            run_tool_sync(pay, {"order": "A"}, run_id="r", journal=journal)
    with later(2 * HOUR):
        assert (run_tool_sync(pay, {"order": "A"}, run_id="r", journal=journal).result, paid) == ("rested", ["A"])


@sqlite
@pytest.mark.parametrize("end", ["cancel", "erase"])
def test_ending_a_waiting_run_ends_its_wait_and_keeps_its_key(journal, journal_url, end):
    tools, paid = payer(lambda: WaitFor("settled", HOUR), idempotency_window="cross-run")
    parked(journal, tools, PAY)
    journal.deliver("run", "unasked", "private words")
    assert journal.prune(timedelta(0)).runs == 0
    getattr(journal, end)("run")
    assert (journal.waits(), journal.pending(), journal.run("run").due_at) == ([], [], None)
    assert not journal.deliver("run", "settled")
    if end == "cancel":
        with pytest.raises(RunCancelledError):
            run(journal, tools, PAY)
        with later(HOUR):
            assert journal.prune(timedelta(0)).runs == 1
    else:
        assert b"private words" not in Path(journal_url).read_bytes()
    assert (categories(run(journal, tools, PAY, run_id="next")), paid) == (["ok"], ["A"])


@sqlite
def test_cancelling_a_waiting_run_asks_nothing_about_its_finished_effect(journal):
    def pay(order: str):
        if journal.waits():
            raise TimeoutError
        return WaitFor("settled")

    parked(journal, [pay], PAY, thread_id="chat")
    with pytest.raises(ApprovalRequiredError) as repeat:
        run(journal, [pay], PAY, run_id="next", thread_id="chat")
    journal.resolve(repeat.value.pending[0].id, "approve")
    doubt = blocked(journal, [pay], PAY, run_id="next", thread_id="chat")
    journal.cancel("run")
    assert journal.pending() == [doubt]


@pytest.mark.anyio
async def test_a_worker_holds_nothing_for_parked_runs_and_wakes_each_once(journal):
    tools, paid = payer()
    naps, pages, resumes = [], [], []

    async def nap():
        naps.append(datetime.now(UTC))
        return WaitUntil(0.2)

    child = Agent(name="child", model=ScriptedModel([PAY, call("nap"), "paid"]), tools=[*tools, nap])
    boss = Agent(name="boss", model=ScriptedModel([call("child", prompt="Pay."), "done"]), tools=[child.as_tool()])
    async with asyncio.timeout(PATIENCE), Worker(journal, [boss], on_pause=pages.append, deps=resumes.append) as worker:
        await asyncio.sleep(0.05)
        idle = len(asyncio.all_tasks())
        await worker.start(run_id="run", prompt="Go.", tenant="acme")
        while journal.run("run").status != "paused" or len(asyncio.all_tasks()) > idle:
            await asyncio.sleep(0.01)
        [wait] = journal.waits("run")
        with pytest.raises(LookupError):
            await worker.deliver(wait.run_id, "settled", tenant="other")
        assert await worker.deliver("run", "settled", tenant="acme")
        assert (await worker.result("run")).output == "done"
    assert datetime.now(UTC) - naps[0] >= timedelta(seconds=0.19)
    assert (paid, len(naps), pages) == (["A"], 1, [])
    assert len(resumes) <= 3


def above(child, *replies, name="boss", tools=()):
    """An agent that hands the payment to `child`, and then gives these replies."""
    script = [call(child.name, prompt="Pay."), *replies, "done"]
    return Agent(name=name, model=ScriptedModel(script), tools=[child.as_tool(), *tools])


def clerk(tools):
    """A sub-agent that pays, and answers with what the call gave it."""
    model = ScriptedModel(lambda request: request.messages[-1]["content"] if request.step else PAY)
    return Agent(name="clerk", model=model, tools=tools)


def look_at_settlement():
    return WaitFor("settled")


LOOK = call("look_at_settlement")
WATCHER = Agent(
    name="watcher", model=ScriptedModel([LOOK, "seen"]), tools=[tool(side_effect=False)(look_at_settlement)]
)


def start(agent, journal):
    return agent.run_sync(journal=journal, run_id="run", prompt="Go.")


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("early", [True, False])
def test_result_delivered_to_the_top_run_reaches_the_sub_agent_whenever_it_comes(journal, early, depth):
    accepted = []

    def deliver():
        accepted.extend(journal.deliver("run", "settled", result) for result in ("ST-1", "ST-2"))

    tools, paid = payer(then=deliver if early else lambda: None)
    boss = above(clerk(tools) if depth == 1 else above(clerk(tools), name="manager"))
    if not early:
        with pytest.raises(RunWaitingError):
            start(boss, journal)
        deliver()
        assert journal.run("run").is_due
    assert start(boss, journal).output == "done"
    [lowest] = journal.runs(agent="clerk", kind="sub-agent")
    assert [entry.content for entry in journal.timeline(lowest.run_id) if entry.kind == "tool"] == ["ST-1"]
    assert (accepted, paid) == ([True, False], ["A"])


def test_result_that_went_to_a_sub_agent_goes_to_no_other_call(journal):
    tools, _ = payer(then=lambda: journal.deliver("run", "settled", "ST-1"))
    boss = above(clerk(tools), LOOK, call("watcher", prompt="Watch."), tools=[*WATCHER.tools, WATCHER.as_tool()])
    with pytest.raises(RunWaitingError) as raised:
        start(boss, journal)
    assert not journal.deliver("run", "settled", "ST-1")
    assert journal.deliver(raised.value.waits[0].run_id, "settled", "ST-2")
    result = start(boss, journal)
    assert (categories(result), result.calls[0].result) == (["ok", "empty-result", "ok"], "ST-1")


def test_sub_agent_with_a_result_of_its_own_leaves_its_parents_alone(journal):
    def deliver_to_both():
        assert journal.deliver("run", "settled", "for the boss")
        assert journal.deliver(journal.runs(agent="clerk", kind="sub-agent")[0].run_id, "settled", "for the clerk")

    boss = above(clerk(payer(then=deliver_to_both)[0]), LOOK, tools=WATCHER.tools)
    assert [outcome.result for outcome in start(boss, journal).calls] == ["for the clerk", "for the boss"]


def test_result_that_the_parent_has_used_does_not_end_a_sub_agents_wait(journal):
    model = ScriptedModel([LOOK, call("watcher", prompt="Watch."), "done"])
    boss = Agent(model=model, tools=[*WATCHER.tools, WATCHER.as_tool()])
    with pytest.raises(RunWaitingError):
        start(boss, journal)
    assert journal.deliver("run", "settled", "ST-1")
    with pytest.raises(RunWaitingError) as raised:
        start(boss, journal)
    assert [wait.run_id != "run" for wait in raised.value.waits] == [True]


def test_result_for_the_parent_after_the_sub_agents_deadline_is_refused(journal):
    with pytest.raises(RunWaitingError):
        start(above(clerk(payer(lambda: WaitFor("settled", HOUR))[0])), journal)
    with freeze_time(datetime.now(UTC) + 2 * HOUR):
        assert not journal.deliver("run", "settled", "ST-1")


def test_result_for_the_parent_of_two_waiting_sub_agents_is_refused(journal):
    model = ScriptedModel([[call("watcher", prompt="One."), call("watcher", prompt="Two.")], "done"])
    with pytest.raises(RunWaitingError) as raised:
        start(Agent(model=model, tools=[WATCHER.as_tool()]), journal)
    first, second = sorted(wait.run_id for wait in raised.value.waits)
    with pytest.raises(InvalidInputError, match=f"{first}.*{second}"):
        journal.deliver("run", "settled", "ST-1")
    assert journal.deliver(first, "settled", "ST-1")
    assert journal.deliver("run", "settled", "ST-2")


@pytest.mark.parametrize("again", ["early", "at once", "when the root waits"])
def test_result_for_a_sub_agent_is_refused_when_it_comes_again_for_the_root(journal, again):
    accepted = []

    def deliver(moment, first_moment):
        if first_moment:
            accepted.append(journal.deliver(journal.runs(kind="sub-agent")[0].run_id, "settled", "ST-1"))
        if moment == again:
            accepted.append(journal.deliver("run", "settled", "ST-1 again"))

    tools, paid = payer(then=lambda: deliver("early", again == "early"))
    boss = above(clerk(tools), LOOK, tools=WATCHER.tools)
    if again != "early":
        with pytest.raises(RunWaitingError):
            start(boss, journal)
        deliver("at once", True)
    if again == "when the root waits":
        with pytest.raises(RunWaitingError):
            start(boss, journal)
        deliver(again, False)
        assert journal.run("run").is_due
    result = start(boss, journal)
    assert (categories(result), result.calls[0].result) == (["ok", "empty-result"], "ST-1")
    assert (accepted, paid) == ([True, False], ["A"])


@pytest.mark.parametrize("together", [True, False])
def test_two_sub_agents_that_wait_for_one_name_each_take_a_result_under_their_own_id(journal, together):
    calls = [call("watcher", prompt="One."), call("watcher", prompt="Two.")]
    boss = Agent(model=ScriptedModel([*([calls] if together else calls), "done"]), tools=[WATCHER.as_tool()])
    given = []
    while len(given) < 2:
        with pytest.raises(RunWaitingError) as raised:
            start(boss, journal)
        for wait in raised.value.waits:
            assert journal.deliver(wait.run_id, "settled", wait.run_id)
            given.append(wait.run_id)
    assert start(boss, journal).output == "done"
    assert [entry.content for run_id in given for entry in journal.timeline(run_id) if entry.kind == "tool"] == given


def test_call_of_a_resumed_sub_agent_lasts_as_long_in_the_timeline_as_its_attempt(journal):
    boss = above(clerk(payer()[0]))
    with pytest.raises(RunWaitingError):
        start(boss, journal)
    with later(HOUR):
        journal.deliver("run", "settled", "ST-1")
        start(boss, journal)
    [attempt] = journal.attempts("run")
    assert [entry.duration_ms for entry in journal.timeline("run") if entry.kind == "tool"] == [attempt.duration_ms]
    assert attempt.duration_ms >= 3_600_000
