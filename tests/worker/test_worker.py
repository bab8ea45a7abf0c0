"""A worker inside one process. Those that die are in test_worker_processes.py."""

import asyncio
import sys
import threading
import time
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import anyio
import pytest
from world import PATIENCE, QUICK, REFUND, Gate, Gateway, Listener, eventually, run

from durable_agent import (
    Agent,
    ApprovalRequiredError,
    ConsolePrinter,
    InvalidInputError,
    Journal,
    Limits,
    ModelError,
    RunBusyError,
    RunCancelledError,
    RunConflictError,
    RunNotFoundError,
    SideEffectRetryBlockedError,
    ToolContext,
    Worker,
    tool,
)
from durable_agent.journal.api import store_of
from durable_agent.journal.queries import announcements, feed, schedule
from durable_agent.testing import ScriptedModel, call
from durable_agent.worker import dispatcher, paging
from durable_agent.worker.reader import Reader

pytestmark = pytest.mark.anyio
on_sqlite = pytest.mark.only_on("sqlite")


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    for module in (dispatcher, paging, feed):
        monkeypatch.setattr(module, "POLL_SECONDS", 0.02)


def shop(*tools, script=(REFUND, "done")):
    return Agent(name="shop", model=ScriptedModel(script), tools=tools)


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():
            await asyncio.sleep(0.005)


async def soon(awaitable):
    """Well before a waiter would look again by itself."""
    return await asyncio.wait_for(awaitable, 8)


async def finish(worker, run_id="run", **keywords):
    return await soon((await worker.start(run_id=run_id, prompt="Help.", **keywords)).result())


async def collect(events):
    return [event async for event in events]


async def test_threads_keep_their_order_and_concurrency_its_limit(journal):
    going = most = 0

    async def reply(request):
        nonlocal going, most
        most = max(most, going := going + 1)
        await asyncio.sleep(0.03)
        going -= 1
        return "".join(message["content"] for message in request.messages if message["role"] == "user")

    async with Worker(journal, [shop(script=reply)], concurrency=2) as worker:
        handles = [await worker.start(run_id=t + n, prompt=n, thread_id=t) for t in "abc" for n in "123"]
        outputs = [(await soon(handle.result())).output for handle in handles]
    assert (outputs, most) == (["1", "12", "123"] * 3, 2)


@pytest.mark.parametrize(("transient", "failures", "tries"), [(True, 2, 3), (True, 9, 3), (False, 9, 1)])
@on_sqlite
async def test_only_a_passing_failure_is_retried_and_only_so_often(journal, transient, failures, tries):
    model = Listener(lambda _: ModelError("down", transient) if len(model.requests) <= failures else "done")
    async with Worker(journal, [Agent(name="shop", model=model)], retry=QUICK) as worker:
        if failures < tries:
            assert (await finish(worker)).output == "done"
        else:
            with pytest.raises(ModelError, match="down") as raised:
                await finish(worker)
            assert raised.value.transient == transient
            assert (await soon(collect(worker.events("run"))))[-1].type == "failed"
    assert len(model.requests) == tries


@on_sqlite
async def test_deps_count_as_forgotten_by_what_the_function_gives(journal):
    gateway = Gateway()
    model = Listener(lambda request: ModelError("down") if len(model.requests) < 3 else [REFUND, "done"][request.step])
    agent = Agent(name="shop", model=model, tools=[gateway.refund_tool()])
    given = iter([None, "the bank", None, "the bank"])
    async with Worker(journal, [agent], deps=lambda run: next(given)) as worker:
        for failure, words in [(ModelError, "down"), (ModelError, "down"), (InvalidInputError, "had deps")]:
            with pytest.raises(failure, match=words):
                await finish(worker)
        assert (await finish(worker)).output == "done"
    assert len(gateway.ledger) == 1


@on_sqlite
async def test_failure_that_no_worker_can_retry_ends_the_events(journal):
    with pytest.raises(ModelError):
        await Agent(model=ScriptedModel([ModelError("down", True)])).run(run_id="run", journal=journal, prompt="Hi.")
    assert journal.run("run").due_at is None
    assert [event.type for event in journal.events("run")] == ["failed"]


@on_sqlite
async def test_tool_that_exits_has_failed_and_the_worker_goes_on(journal):
    calls = []

    @tool(side_effect=False)
    def leave() -> None:
        calls.append(1)
        sys.exit(2)

    async with Worker(journal, [shop(leave, script=[call("leave"), "done"])]) as worker:
        [outcome] = (await finish(worker)).calls
    assert (outcome.category, calls) == ("permanent", [1])


@on_sqlite
async def test_deps_are_opened_for_each_try_and_closed(journal):
    log = []

    @asynccontextmanager
    async def deps(run):
        log.append("open")
        if len(log) == 1:
            raise ConnectionError
        yield run.tenant
        log.append("close")

    def whose(ctx: ToolContext) -> str:
        return ctx.deps

    async with Worker(journal, [shop(whose, script=[call("whose"), "done"])], deps=deps, retry=QUICK) as worker:
        assert (await finish(worker, tenant="acme")).calls[0].result == "acme"
    assert log == ["open", "open", "close"]


async def test_answers_that_race_the_pause_continue_their_runs(journal):
    gateway = Gateway()
    async with Worker(journal, [shop(gateway.refund_tool(needs_approval=True))]) as worker:

        async def approve(run_id):
            handle = await worker.start(run_id=run_id, prompt="Help.")
            while not (asked := await worker.pending(run_id)):
                pass
            await worker.resolve(asked[0].id, "approve")
            await handle.result()

        await soon(asyncio.gather(*(approve(f"run-{n}") for n in range(10))))
    assert len(gateway.ledger) == 10


async def test_two_workers_page_once_for_each_question_and_again_if_that_fails(journal, monkeypatch):
    monkeypatch.setattr(paging, "_BACKOFF", QUICK)
    pages, mishaps = [], [SystemExit(), OSError()]

    async def on_pause(paused):
        if mishaps:
            raise mishaps.pop()
        await asyncio.sleep(0.05)
        pages.extend(question.args["order_id"] for question in paused.pending)

    script = [[REFUND, call("refund", order_id="B", amount=1)], "done"]
    agent = shop(Gateway().refund_tool(needs_approval=True), script=script)
    async with Worker(journal, [agent], on_pause=on_pause) as worker, Worker(journal, [agent], on_pause=on_pause):
        with pytest.raises(ApprovalRequiredError) as paused:
            await finish(worker)
        await until(lambda: pages)
        await worker.resolve(paused.value.pending[0].id, "approve")
        with pytest.raises(ApprovalRequiredError):
            await soon(worker.result("run"))
        await asyncio.sleep(0.1)
    assert pages == ["A", "B"]


@on_sqlite
async def test_hung_page_delays_no_other(journal):
    pages = []

    async def on_pause(paused):
        pages.append(paused.pending[0].run_id)
        await asyncio.Event().wait()

    agent = shop(Gateway().refund_tool(needs_approval=True))
    async with Worker(journal, [agent], on_pause=on_pause, grace=0) as worker:
        for run_id in "ab":
            await worker.start(run_id=run_id, prompt="Help.")
        await soon(until(lambda: len(pages) == 2))
    async with Worker(journal, [agent], on_pause=on_pause, grace=0):
        await soon(until(lambda: len(pages) == 4))
    assert sorted(pages) == ["a", "a", "b", "b"]


@on_sqlite
async def test_worker_outlives_an_unexpected_error_in_its_polling(journal, monkeypatch, caplog):
    def failing_once(real):
        mishaps = [KeyError("surprise")]

        def query(*args):
            if mishaps:
                raise mishaps.pop()
            return real(*args)

        return query

    for module, name in ((schedule, "due"), (announcements, "unannounced")):
        monkeypatch.setattr(module, name, failing_once(getattr(module, name)))
    pages = []
    async with Worker(journal, [shop(Gateway().refund_tool(needs_approval=True))], on_pause=pages.append) as worker:
        await worker.start(run_id="run", prompt="Help.")
        await until(lambda: pages)
    assert [record.levelname for record in caplog.records if record.exc_info] == ["ERROR"] * 2


async def test_late_outcome_continues_the_run(journal):
    gateway, gate = Gateway(), Gate()
    async with Worker(journal, [shop(gateway.refund_tool(before=[gate], timeout=0.05))]) as worker:
        with pytest.raises(SideEffectRetryBlockedError):
            await finish(worker)
        gate.open()
        await until(lambda: journal.run("run").status == "completed")
    assert len(gateway.ledger) == 1


async def test_shutdown_by_cancellation_finishes_the_effect_and_leaves_the_rest_queued(journal_url, journal):
    gateway, gate, waiters = Gateway(), Gate(), []
    agent = shop(gateway.refund_tool(before=[gate]))

    async def lifespan():
        async with Worker(journal_url, [agent], concurrency=1) as worker:
            first, _ = [await worker.start(run_id=run_id, prompt="Help.") for run_id in "ab"]
            waiters.extend(map(asyncio.create_task, [first.result(), collect(first.events())]))
            await asyncio.Event().wait()

    app = asyncio.create_task(lifespan())
    await until(lambda: gateway.keys and waiters)
    for _ in range(2):
        app.cancel()
        await asyncio.sleep(0.02)
    gate.open()
    with pytest.raises(asyncio.CancelledError):
        await app
    with pytest.raises(RunBusyError, match="shut down"):
        await soon(waiters[0])
    assert (await soon(waiters[1]))[-1].type == "call-finished"
    assert (len(gateway.ledger), [run.status for run in journal.runs()]) == (1, ["queued"] * 2)
    async with Worker(journal, [agent]) as worker:
        assert [(await soon(worker.result(run_id))).output for run_id in "ab"] == ["done"] * 2
    assert len(gateway.ledger) == 2


@pytest.mark.parametrize("stream", [False, True])
@on_sqlite
async def test_async_effect_that_outlasts_the_grace_is_in_doubt(journal, stream):
    started = []

    async def hang() -> None:
        started.append(1)
        await asyncio.Event().wait()

    agent = shop(hang, script=[call("hang"), "done"])
    async with Worker(journal, [agent], grace=0.02, stream=stream) as worker:
        await worker.start(run_id="run", prompt="Help.")
        await until(lambda: started)
    assert journal.run("run").status == "queued"
    async with Worker(journal, [agent]) as worker:
        with pytest.raises(SideEffectRetryBlockedError):
            await soon(worker.result("run"))
    assert started == [1]


@on_sqlite
async def test_sync_effect_that_outlasts_the_grace_still_reports(journal):
    gateway, gate = Gateway(), Gate()
    agent = shop(gateway.refund_tool(before=[gate]))
    async with Worker(journal, [agent], grace=0.02) as worker:
        await worker.start(run_id="run", prompt="Help.")
        await until(lambda: gateway.keys)
    async with Worker(journal, [agent]):
        await until(journal.pending)
        gate.open()
        await until(lambda: journal.run("run").status == "completed")
    assert len(gateway.keys) == 1


@on_sqlite
async def test_start_whose_client_leaves_still_runs(journal):
    gateway = Gateway()
    async with Worker(journal, [shop(gateway.refund_tool())]) as worker:
        with anyio.CancelScope() as request:
            request.cancel()
            await worker.start(run_id="run", prompt="Help.")
        assert request.cancelled_caught
        await until(lambda: gateway.ledger)
        await finish(worker)
    assert len(gateway.ledger) == 1


async def test_cancel_records_the_effect_in_flight_and_pages_nobody(journal):
    gateway, gate, pages = Gateway(), Gate(), []
    async with Worker(journal, [shop(gateway.refund_tool(before=[gate]))], on_pause=pages.append) as worker:
        handle = await worker.start(run_id="run", prompt="Help.")
        following = asyncio.create_task(collect(handle.events()))
        await until(lambda: gateway.keys)
        await handle.cancel()
        with pytest.raises(RunCancelledError):
            await soon(handle.result())
        await asyncio.sleep(0.1)
        gate.open()
        assert [event.type for event in await soon(following)][-2:] == ["cancelled", "call-finished"]
    assert (len(gateway.ledger), pages) == (1, [])


async def test_waiters_are_confined_to_their_tenant_and_released_by_erasure(journal):
    async with Worker(journal, [shop(script=[ModelError("down", True)])]) as worker:
        handle = await worker.start(run_id="run", prompt="Help.", tenant="acme")
        for other in ("rival", None):
            for attempt in (
                worker.result,
                worker.cancel,
                worker.pending,
                lambda *a, **k: anext(worker.events(*a, **k)),
            ):
                with pytest.raises(RunNotFoundError):
                    await attempt("run", tenant=other)
        result, events = map(asyncio.create_task, [handle.result(), collect(handle.events())])
        await until(lambda: journal.run("run").status == "failed")
        await asyncio.to_thread(journal.erase, "run")
        await soon(events)
        with pytest.raises((RunConflictError, RunCancelledError)):
            await soon(result)
        with pytest.raises(RunConflictError, match="erased"):
            await handle.result()
    with pytest.raises(InvalidInputError, match="not running"):
        await anext(handle.events())


async def test_follower_that_reconnects_after_every_event_misses_and_repeats_none(journal):
    agent = shop(Gateway().refund_tool(needs_approval=True))
    async with Worker(journal, [agent], on_pause=lambda p: journal.resolve(p.pending[0].id, "approve")) as worker:
        handle, seen = await worker.start(run_id="run", prompt="Help."), []
        blocking = asyncio.create_task(asyncio.to_thread(lambda: [event.seq for event in journal.events("run")]))
        while event := await soon(anext(events := handle.events(after=seen[-1].seq if seen else 0), None)):
            seen.append(event)
            await events.aclose()
    assert [event.type for event in seen] == ["reply", "paused", "call-started", "call-finished", "reply", "completed"]
    assert [event.seq for event in seen] == await soon(blocking)


@on_sqlite
async def test_streamed_text_comes_before_its_reply_even_for_a_slow_follower(journal):
    go = asyncio.Event()

    async def reply(request):
        await go.wait()
        return "All done now." if request.step else REFUND

    async with Worker(journal, [shop(Gateway().refund_tool(), script=reply)], stream=True) as worker:
        handle = await worker.start(run_id="run", prompt="Help.")
        events = handle.events()
        first = asyncio.ensure_future(anext(events))
        await asyncio.sleep(0)
        go.set()
        await soon(asyncio.gather(first, handle.result()))
        rest = [event.text if event.type == "text-delta" else event.type for event in await collect(events)]
    assert rest == ["call-started", "call-finished", "All ", "done ", "now.", "reply", "completed"]


@on_sqlite
async def test_many_waiters_take_few_threads(journal, monkeypatch):
    real, threads = feed.follow, []

    def slow(*args):
        time.sleep(0.001)
        threads.append(threading.active_count())
        return real(*args)

    monkeypatch.setattr(feed, "follow", slow)
    async with Worker(journal, [shop(script=["done"])]) as worker:
        await finish(worker)
        before = threading.active_count()
        await soon(asyncio.gather(*(collect(worker.events("run")) for _ in range(100))))
    assert max(threads) < before + 10


@pytest.mark.only_on("sqlite")
def test_read_that_outlives_its_loop_keeps_the_journal_open_and_then_lets_it_close(journal_url):
    gate, answers = Gate(), []

    def slow(db):
        gate()
        answers.append(db.one("SELECT count(*) FROM runs"))

    async def leave_early(read):
        reads = asyncio.gather(read(slow), read(slow), return_exceptions=True)
        await asyncio.to_thread(gate.wait_until_reached)
        reads.cancel()

    with Journal(journal_url) as journal:
        run(journal)
        store = store_of(journal)
        asyncio.run(leave_early(Reader(store)))
        assert store._holders == 2
        gate.open()
    eventually(lambda: len(answers) == 2 and not Path(f"{journal_url}-wal").exists())


@pytest.mark.parametrize(
    ("name", "output_type", "output"), [("shop", list[int], [1]), ("shop", int, "[1]"), ("other", list[int], "[1]")]
)
@on_sqlite
async def test_followed_answer_is_typed_if_the_worker_has_its_agent_and_it_fits(journal, name, output_type, output):
    model = ScriptedModel(["[1]"])
    await Agent(name="shop", model=model, output_type=list[int]).run(run_id="run", journal=journal, prompt="Help.")
    async with Worker(journal, [Agent(name=name, model=model, output_type=output_type)]) as worker:
        assert (await soon(collect(worker.events("run"))))[-1].output == output
    assert list(journal.events("run"))[-1].output == "[1]"


@on_sqlite
async def test_start_refuses_settings_that_the_run_would_not_get(journal):
    agent = shop(script=["done"])
    async with Worker(journal, [agent]) as worker:
        with pytest.raises(InvalidInputError, match=r"'shop' differs .* in: instructions, limits\."):
            await finish(worker, agent=replace(agent, instructions="Be brief.", limits=Limits(max_steps=1)))
        with pytest.raises(InvalidInputError, match=r"are: run_id, prompt, history, thread_id, tenant, metadata\."):
            await finish(worker, limits=Limits(max_steps=1))
        assert journal.runs() == []
        assert (await finish(worker, agent=replace(agent))).output == "done"


@on_sqlite
async def test_agent_without_a_name_is_told_how_to_get_one(journal):
    nameless, advice = replace(shop(), name=None), r"Give the agent a name: Agent\(name=\.\.\.\)"
    with pytest.raises(InvalidInputError, match=advice):
        Worker(journal, [nameless])
    async with Worker(journal, [shop()]) as worker:
        with pytest.raises(InvalidInputError, match=advice):
            await finish(worker, agent=nameless)


@pytest.mark.parametrize("kind", ["sync", "async"])
@on_sqlite
async def test_generator_of_deps_is_entered_and_closed(journal, kind):
    log = []

    def sync_deps(run):
        yield run.tenant
        log.append("close")

    async def async_deps(run):
        yield run.tenant
        log.append("close")

    def whose(ctx: ToolContext) -> None:
        log.append(ctx.deps)

    deps = sync_deps if kind == "sync" else async_deps
    async with Worker(journal, [shop(whose, script=[call("whose"), "done"])], deps=deps) as worker:
        await finish(worker, tenant="acme")
    assert log == ["acme", "close"]


@on_sqlite
def test_class_given_as_on_pause_is_refused(journal):
    with pytest.raises(InvalidInputError, match=r"on_pause .* ConsolePrinter\(\)"):
        Worker(journal, [shop()], on_pause=ConsolePrinter)
