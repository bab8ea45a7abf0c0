"""A worker under load: tenants take turns, a run that only waits holds no place, and a backlog costs others nothing.

These tests count work or check an order. The same situations are timed, at full size, in benchmarks/load.
"""

import asyncio
import itertools
import sqlite3
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

import crowds
import pytest
from crowds import finish, forever, paying, prompt_of, queue, runs, shop, start_all
from delay import delayed
from effort import Effort
from provider import Provider, fails, says
from proxy import proxy_to
from world import PATIENCE, Gate

from durable_agent import Agent, Journal, NotAppliedError, OpenAIChat, Retry, ToolContext, Worker, tool
from durable_agent.journal.queries import announcements, feed, history, schedule
from durable_agent.journal.storage.postgres.link import PostgresLink
from durable_agent.journal.storage.sqlite.link import SQLiteLink
from durable_agent.testing import ScriptedModel, call
from durable_agent.worker import dispatcher, paging

pytestmark = pytest.mark.anyio
on_postgres = pytest.mark.only_on("postgres")


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    for module in (dispatcher, paging, feed):
        monkeypatch.setattr(module, "POLL_SECONDS", 0.02)


@pytest.fixture
def effort(monkeypatch, database):
    return Effort(monkeypatch, database)


async def soon(awaitable):
    return await asyncio.wait_for(awaitable, PATIENCE)


async def until(condition):
    await soon(crowds.until(condition))


async def polls(monkeypatch, count, module=schedule, query="orphans"):
    """Return after the worker has made this query that many more times."""
    real, made = getattr(module, query), []
    with monkeypatch.context() as patched:
        patched.setattr(module, query, lambda *args: made.append(1) or real(*args))
        await until(lambda: len(made) >= count)


def recording(order):
    return shop(lambda request: order.append(prompt_of(request)) or "done")


def backing_off(tries, seconds=60, **options):
    """A tool whose first attempt in each run is told to come back later."""

    @tool(**options)
    async def busy(ctx: ToolContext) -> str:
        """Ask a busy provider."""
        tries.append(ctx.run_id)
        if ctx.attempt == 1:
            raise NotAppliedError("Busy.", retry_after=seconds)
        return "ok"

    return busy


def calling(*calls):
    """A script that makes the calls in one reply, unless its prompt starts with "other"."""
    return lambda request: "done" if request.step or prompt_of(request).startswith("other") else list(calls)


# Turns


@pytest.mark.parametrize(("huge", "small"), [("a", "b"), ("b", "a"), (None, "a"), ("a", None)])
async def test_tenant_does_not_wait_behind_anothers_backlog(journal, huge, small):
    order = []
    await queue(journal, runs("huge", 30, tenant=huge), runs("small", 3, tenant=small))
    async with Worker(journal, [recording(order)], concurrency=1):
        await until(lambda: len(order) == 33)
    assert order[:6] == ["huge-0", "small-0", "huge-1", "small-1", "huge-2", "small-2"]
    assert order[6:] == [f"huge-{n}" for n in range(3, 30)]


async def test_tenant_that_comes_through_another_process_gets_the_next_turn_but_one(journal, monkeypatch):
    order, go = [], asyncio.Event()

    async def reply(request):
        order.append(prompt_of(request))
        await go.wait()
        return "done"

    await queue(journal, runs("huge", 20, tenant="huge"))
    async with Worker(journal, [shop(reply)], concurrency=1):
        await until(lambda: order)
        # This worker's only place is taken by one of the backlog, so it leaves the new run to the first.
        async with Worker(journal, [shop(lambda request: order.append("taken") or forever())], concurrency=1) as other:
            await until(lambda: "taken" in order)
            await other.start(run_id="small", prompt="small", tenant="small")
            await polls(monkeypatch, 6)
            go.set()
            await until(lambda: "small" in order)
    assert order.index("small") <= 3


async def test_many_tenants_of_one_run_go_oldest_first_and_share_the_worker_with_a_huge_one(journal):
    order, names = [], [f"tenant-{n * 37 % 60}" for n in range(60)]
    await queue(journal, runs("huge", 60, tenant="huge"), [{"run_id": n, "prompt": n, "tenant": n} for n in names])
    async with Worker(journal, [recording(order)], concurrency=1):
        await until(lambda: len(order) == 120)
    assert order[:62] == ["huge-0", *names, "huge-1"]


async def test_stream_of_new_tenants_does_not_starve_a_backlog(journal):
    order = []

    async def reply(request):
        order.append(prompt_of(request))
        name = f"new-{len(order)}"
        await worker.start(run_id=name, prompt=name, tenant=name)
        return "done"

    await queue(journal, runs("old", 3, tenant="old"))
    async with Worker(journal, [shop(reply)], concurrency=1) as worker:
        await until(lambda: "old-2" in order)
    assert order.index("old-2") <= 6


@pytest.mark.parametrize("tenants", ["one", "many"])
async def test_reads_for_working_off_a_queue_grow_no_faster_than_the_queue(journal, effort, monkeypatch, tenants):
    monkeypatch.setattr(dispatcher, "POLL_SECONDS", 0.1)

    async def cost(name, count):
        order = []
        await queue(
            journal, ({**run, "tenant": run["run_id"] if tenants == "many" else name} for run in runs(name, count))
        )
        before = effort.spent
        async with Worker(journal, [recording(order)], concurrency=10) as worker:
            await until(lambda: len(order) == count)
            spent = effort.spent - before
            await soon(asyncio.gather(*(worker.result(run_id) for run_id in order[-10:])))
        return spent

    assert 20 * await cost("small", 100) > await cost("large", 1000)


async def test_long_thread_costs_another_tenants_run_nothing(journal_url, effort, monkeypatch):
    monkeypatch.setattr(dispatcher, "POLL_SECONDS", 3600)
    await crowds.long_thread(journal_url, finished=200, queued=600)
    heads = []
    agent = shop(lambda request: "done" if prompt_of(request) == "other" else heads.append(1) or forever())
    async with Worker(journal_url, [agent]) as worker:
        await until(lambda: heads)
        await soon((await worker.start(run_id="warm", prompt="other", tenant="other")).result())
        before = effort.spent
        await soon((await worker.start(run_id="run", prompt="other", tenant="other")).result())
        assert effort.spent - before < 200
    assert heads == [1]


async def test_idle_look_passes_over_a_threads_queued_runs_once_and_its_finished_runs_never(
    journal_url, effort, monkeypatch
):
    await crowds.long_thread(journal_url, finished=1000, queued=100)
    heads = []
    async with Worker(journal_url, [shop(lambda request: heads.append(1) or forever())]):
        await until(lambda: heads)
        await polls(monkeypatch, 2)
        before = effort.spent
        await polls(monkeypatch, 5)
        assert effort.spent - before < 5 * 100 * 20


# Places


async def test_duplicates_of_a_slow_call_hold_no_place(journal):
    paid, go = [], asyncio.Event()

    async def pay(run_id):
        paid.append(run_id)
        await go.wait()

    agent = paying(pay, idempotency_key="order", idempotency_window="cross-run")
    async with Worker(journal, [agent], concurrency=2) as worker:
        await start_all(worker, runs("same", 20))
        await soon(finish(worker, "other"))
        go.set()
        results = await soon(asyncio.gather(*(worker.result(f"same-{n}") for n in range(20))))
    assert ({result.calls[0].result for result in results}, len(paid)) == ({"paid"}, 1)


async def test_runs_whose_model_says_retry_after_hold_no_place(journal):
    def answer(request):
        is_other = request.body["messages"][-1]["content"] == "other"
        return says("done") if is_other else fails(429, headers={"Retry-After": 60})

    with Provider(answer) as provider:
        agent = Agent(name="shop", model=OpenAIChat("m", base_url=provider.url))
        async with Worker(journal, [agent], concurrency=1) as worker:
            await start_all(worker, runs("limited", 5))
            assert (await soon(finish(worker, "other"))).output == "done"
    assert len(provider.requests) == 6
    assert len(journal.runs(status="queued")) == 5


@pytest.mark.parametrize("through", ["tool", "reads", "sub-agent", "sub-agents"])
async def test_run_whose_every_task_backs_off_holds_no_place(journal, through):
    tries = []
    busy = backing_off(tries, side_effect=through == "tool")
    clerk = Agent(name="clerk", model=ScriptedModel([call("busy"), "done"]), tools=[busy]).as_tool()
    one = call("clerk", prompt="Help.") if through.startswith("sub") else call("busy")
    calls = [one] * (2 if through.endswith("s") else 1)
    async with Worker(journal, [shop(calling(*calls), busy, clerk)], concurrency=1) as worker:
        await start_all(worker, runs("waits", 3))
        await soon(finish(worker, "other"))
    assert len(tries) == 3 * len(calls)


async def test_run_keeps_its_place_until_the_last_of_its_reads_stops_working(journal, monkeypatch):
    tries, log, go = [], [], asyncio.Event()

    @tool(side_effect=False)
    async def slow() -> str:
        """Read slowly."""
        await go.wait()
        log.append("read")
        return "ok"

    def script(request):
        log.append(prompt_of(request))
        return calling(call("busy"), call("slow"))(request)

    async with Worker(journal, [shop(script, backing_off(tries, side_effect=False), slow)], concurrency=1) as worker:
        await worker.start(run_id="reads", prompt="reads")
        other = await worker.start(run_id="other", prompt="other")
        await until(lambda: tries)
        await polls(monkeypatch, 5)
        go.set()
        await soon(other.result())
    assert log == ["reads", "read", "other"]


async def test_backoff_inside_a_tool_keeps_the_place_since_its_deadline_is_running(journal):
    tries, log = [], []
    inner = Agent(model=ScriptedModel([call("busy"), "done"]), tools=[backing_off(tries, 0.2, retry=Retry(initial=0))])

    async def nest() -> None:
        await inner.run(run_id="inner", journal=journal, prompt="Help.")
        log.append("nested")

    def script(request):
        if prompt_of(request) == "other":
            log.append("other")
        return calling(call("nest"))(request)

    async with Worker(journal, [shop(script, nest)], concurrency=1) as worker:
        await worker.start(run_id="outer", prompt="outer")
        await soon(finish(worker, "other"))
    assert (log, len(tries)) == (["nested", "other"], 2)


async def test_runs_that_come_back_from_a_wait_together_keep_to_the_limit(journal):
    working, most, paid = set(), 0, []

    async def work(run_id):
        nonlocal most
        working.add(run_id)
        most = max(most, len(working))
        await asyncio.sleep(0.01)
        working.remove(run_id)

    @tool(retry=Retry(initial=0))
    async def pay(ctx: ToolContext) -> None:
        """Pay."""
        if ctx.attempt == 1:
            raise NotAppliedError("Busy.", retry_after=max(back_at - loop.time(), 0.01))
        await work(ctx.run_id)
        paid.append(ctx.run_id)

    async def script(request):
        await work(prompt_of(request))
        return "done" if request.step else call("pay")

    back_at = (loop := asyncio.get_running_loop()).time() + 0.5
    async with Worker(journal, [shop(script, pay)], concurrency=3) as worker:
        await start_all(worker, runs("run", 20))
        await soon(asyncio.gather(*(worker.result(f"run-{n}") for n in range(20))))
    assert (most, Counter(paid)) == (3, {f"run-{n}": 1 for n in range(20)})


async def test_runs_that_come_back_take_turns_with_other_tenants_and_with_new_runs(journal, monkeypatch):
    tries, ended, go, blocked = [], [], asyncio.Event(), []

    async def script(request):
        if prompt_of(request) == "other-blocker":
            blocked.append(1)
            await go.wait()
        elif request.step or prompt_of(request) == "other-new":
            ended.append(prompt_of(request))
        return calling(call("busy"))(request)

    # Every backoff ends once the only place is taken, so all the runs queue for it.
    monkeypatch.setattr("anyio.sleep", lambda seconds: crowds.until(lambda: blocked))
    async with Worker(journal, [shop(script, backing_off(tries))], concurrency=1) as worker:
        await start_all(worker, runs("huge", 10, tenant="huge"), runs("small", 1, tenant="small"))
        await until(lambda: len(tries) == 11)
        await worker.start(run_id="blocker", prompt="other-blocker")
        await until(lambda: blocked)
        await worker.start(run_id="new", prompt="other-new")
        await polls(monkeypatch, 5)
        assert ended == []
        go.set()
        await until(lambda: len(ended) == 12)
    assert {"small-0", "other-new"} <= set(ended[:4])


async def test_run_that_is_cancelled_while_it_waits_or_queues_for_a_place_leaves_the_places_whole(journal, monkeypatch):
    tries, inside, go = [], [], asyncio.Event()

    async def script(request):
        if prompt_of(request).startswith("other"):
            inside.append(prompt_of(request))
            await (go.wait() if prompt_of(request) == "other-blocker" else forever())
        return calling(call("busy" if prompt_of(request) == "sleeps" else "brief"))(request)

    brief = tool(backing_off(tries, 0.05).function, name="brief", retry=Retry(initial=0))
    async with Worker(journal, [shop(script, backing_off(tries), brief)], concurrency=1) as worker:
        await start_all(worker, [{"run_id": name, "prompt": name} for name in ("sleeps", "queues", "other-blocker")])
        await until(lambda: inside)
        await polls(monkeypatch, 5)
        for run_id in ("sleeps", "queues"):
            await worker.cancel(run_id)
        go.set()
        await start_all(worker, runs("other", 2))
        await until(lambda: len(inside) == 2)
        await polls(monkeypatch, 5)
    assert inside == ["other-blocker", "other-0"]


async def test_waiting_runs_in_memory_are_bounded_and_leave_room_for_other_tenants(journal, monkeypatch):
    tries = []
    async with Worker(journal, [shop(calling(call("busy")), backing_off(tries))], concurrency=1) as worker:
        await start_all(worker, runs("huge", 50, tenant="huge"))
        await until(lambda: len(tries) == 15)
        await soon(finish(worker, "other", tenant="other"))
        await polls(monkeypatch, 5)
        assert len(tries) == 15
        await start_all(worker, ({**run, "tenant": run["run_id"]} for run in runs("many", 50)))
        await until(lambda: len(tries) == 30)
        await polls(monkeypatch, 5)
        assert len(tries) == 30
        await worker.cancel("huge-0")
        await until(lambda: len(tries) == 31)


@on_postgres
async def test_effects_of_a_vanished_machine_hold_no_place(journal_url, journal):
    paid = []
    await queue(journal, runs("lost", 10))
    await asyncio.to_thread(crowds.kill_worker, journal_url, 10, "tool")
    agent = paying(lambda run_id: paid.append(run_id) or forever(), **crowds.RECOVERABLE)
    async with Worker(journal, [agent], concurrency=2) as worker:
        await until(lambda: len(journal.runs(status="running")) == 10)
        await soon(finish(worker, "other"))
        assert (len(journal.runs(status="running")), paid, journal.pending()) == (10, [], [])


# After an outage


@on_postgres
async def test_worker_whose_session_dropped_takes_new_runs_while_the_old_ones_are_in_their_tools(
    journal_url, monkeypatch
):
    paid, go = [], asyncio.Event()

    async def pay(run_id):
        paid.append(run_id)
        await go.wait()

    async with Worker(journal_url, [paying(pay, timeout=3600)]) as worker:
        await start_all(worker, runs("inside", 30))
        await until(lambda: len(paid) == 30)
        crowds.drop_sessions(journal_url)
        await until(lambda: crowds.sql(journal_url, "SELECT count(due_at) FROM runs") == [(30,)])
        await soon(finish(worker, "other"))
        go.set()
        results = await soon(asyncio.gather(*(worker.result(f"inside-{n}") for n in range(30))))
    assert ({result.calls[0].result for result in results}, len(paid)) == ({"paid"}, 30)


async def test_runs_that_crashed_three_times_start_one_by_one_and_go_on_together_once_they_progress(
    journal_url, journal
):
    starting, most, together = set(), 0, asyncio.Barrier(5)

    async def look() -> str:
        await together.wait()
        return "seen"

    async def script(request):
        nonlocal most
        if request.step:
            return "done"
        starting.add(prompt_of(request))
        most = max(most, len(starting))
        await asyncio.sleep(0.05)
        starting.remove(prompt_of(request))
        return call("look")

    await queue(journal, runs("run", 5))
    for _ in range(3):
        await asyncio.to_thread(crowds.kill_worker, journal_url, 5, "model")
    async with Worker(journal, [shop(script, look)]) as worker:
        results = await soon(asyncio.gather(*(worker.result(f"run-{n}") for n in range(5))))
    assert ({result.calls[0].category for result in results}, most) == ({"ok"}, 1)


# Paging


async def test_failing_hook_costs_the_same_for_each_poll_however_many_questions_wait(journal, effort, monkeypatch):
    agent, pages = await soon(crowds.ask_questions(journal, 1000)), []

    async def on_pause(paused):
        pages.append(paused.pending[0].run_id)
        raise ConnectionError

    async with Worker(journal, [agent], on_pause=on_pause):
        await until(lambda: pages)
        spent, paged = effort.spent, len(pages)
        await polls(monkeypatch, 10, announcements, "unannounced")
        assert len(pages) - paged <= 11 * 10
        assert effort.spent - spent < 10 * 2500


async def test_new_question_is_announced_before_old_ones_that_fail_and_all_are_once_the_hook_is_back(
    journal, monkeypatch
):
    monkeypatch.setattr(paging, "_BACKOFF", replace(paging._BACKOFF, initial=0.01, max_delay=0.01))
    monkeypatch.setattr(paging, "_PAGE", 10)
    agent, failed, paged, is_down = await soon(crowds.ask_questions(journal, 400)), set(), [], True

    async def on_pause(paused):
        run_id = paused.pending[0].run_id
        if is_down and run_id != "new":
            failed.add(run_id)
            raise ConnectionError
        paged.append(run_id)

    async with Worker(journal, [agent], on_pause=on_pause) as worker:
        await worker.start(run_id="new", prompt="new")
        await until(lambda: paged)
        assert len(failed) < 400
        is_down = False
        await until(lambda: len(paged) >= 401)
    assert Counter(paged) == Counter(["new", *(f"asks-{n}" for n in range(400))])


@on_postgres
async def test_question_that_appears_after_one_with_a_higher_id_is_announced_and_listed(journal, journal_url):
    draw_from, paged = "SELECT setval(pg_get_serial_sequence('questions', 'id'), {})".format, []
    agent = paying(forever, needs_approval=True)
    async with Worker(journal, [agent], on_pause=lambda paused: paged.append(paused.pending[0].id)) as worker:
        for count, last_id in enumerate((100, 1), 1):
            crowds.sql(journal_url, draw_from(last_id))
            await worker.start(run_id=f"asks-{count}", prompt="Pay.")
            await until(lambda count=count: len(paged) == count)
    assert paged[0] > paged[1]
    assert [question.id for question in journal.pending()] == sorted(paged)


# Sub-agents


under_both_drivers = pytest.mark.parametrize("maps", [False, True], ids=["agent", "map"])


@under_both_drivers
async def test_result_for_one_sub_agent_leaves_no_notes_in_those_that_wait_on(journal, journal_url, maps):
    await crowds.wake_sub_agents(journal, 25, maps=maps)
    # For each result: the sub-agent's pause, resume and end, and the root's resume and pause.
    assert crowds.notes_in(journal_url) <= 6 * 25


@under_both_drivers
@pytest.mark.parametrize("asks", [False, True], ids=["results", "approvals"])
async def test_news_for_one_sub_agent_writes_no_row_for_those_that_wait_on(journal, monkeypatch, maps, asks):
    written = []

    def counting(save):
        def count_and_save(self, locks, assumed, changes):
            changes = [(shape, list(rows)) for shape, rows in changes]
            written.extend(len(rows) for _, rows in changes)
            save(self, locks, assumed, changes)

        return count_and_save

    for link in (SQLiteLink, PostgresLink):
        monkeypatch.setattr(link, "save", counting(link.save))
    await crowds.wake_sub_agents(journal, 50, maps=maps, asks=asks)
    assert sum(written) < 50 * 50


@pytest.mark.only_on("sqlite")
@under_both_drivers
async def test_sub_agent_in_a_thread_starts_without_reading_through_its_siblings(tmp_path, effort, monkeypatch, maps):
    for query in ("unseen_by", "later_in_thread"):
        monkeypatch.setattr(history, query, effort.counting(getattr(history, query)))
    spent = []
    for count in (20, 200):
        before = effort.spent
        with Journal(tmp_path / f"{count}.db") as journal:
            await crowds.wake_sub_agents(journal, count, maps=maps, at_once=count, thread_id="chat")
        spent.append(effort.spent - before)
    assert spent[1] < 12 * spent[0]


async def test_metadata_is_stored_once_for_a_tree_and_seen_in_all_of_it(journal, journal_url):
    metadata = {"order": "x" * 2000}
    await crowds.wake_sub_agents(journal, 5, metadata=metadata)
    assert [branch.run.metadata for branch in journal.tree("boss")] == [metadata] * 6
    assert crowds.sql(journal_url, "SELECT sum(length(metadata)) FROM runs")[0][0] < 2 * 2000


# Upkeep


async def test_worker_goes_on_while_its_process_makes_a_backup(journal, database, tmp_path, monkeypatch):
    connect, gate = sqlite3.connect, Gate()

    def connect_to_a_slow_disk(path, *args, **options):
        """Hold up the writing of the copy, when the backup has begun to read the journal."""
        copy = connect(path, *args, **options)
        if str(path).startswith(str(tmp_path / "backups")):
            if database == "postgres":
                copy.set_trace_callback(lambda statement: statement.startswith("INSERT INTO entries") and gate())
            else:
                locks.callback((lock := connect(path, isolation_level=None, check_same_thread=False)).close)
                lock.execute("BEGIN EXCLUSIVE")
                gate.open()
                gate()
        return copy

    (tmp_path / "backups").mkdir()
    async with Worker(journal, [shop(["done"])]) as worker:
        await soon(finish(worker, "before"))
        monkeypatch.setattr(sqlite3, "connect", connect_to_a_slow_disk)
        with ExitStack() as locks:
            locks.callback(gate.open)
            backup = asyncio.create_task(asyncio.to_thread(journal.backup, tmp_path / "backups" / "runs.db"))
            await asyncio.to_thread(gate.wait_until_reached)
            for n in range(3):
                await asyncio.wait_for(finish(worker, f"during-{n}"), PATIENCE / 3)
            assert not backup.done()
        await soon(backup)
    monkeypatch.setattr(sqlite3, "connect", connect)
    with Journal(tmp_path / "backups" / "runs.db") as copy:
        assert copy.run("before").status == "completed"


@on_postgres
async def test_pruning_a_distant_journal_keeps_a_live_run_waiting_for_few_round_trips(journal, journal_url):
    await crowds.complete_runs(journal, "old", 306)
    with (
        proxy_to(crowds.port_of(journal_url)) as proxy,
        delayed(proxy.port, one_way=0.001) as port,
        Journal(crowds.at_port(journal_url, port)) as distant,
    ):
        agent = shop(["done"])
        await agent.run(run_id="warm", journal=distant, prompt="Help.")
        pruning, trips = asyncio.create_task(asyncio.to_thread(crowds.prune_old, distant)), [proxy.round_trips]
        while not pruning.done():
            await agent.run(run_id=f"live-{len(trips)}", journal=distant, prompt="Help.")
            trips.append(proxy.round_trips)
        assert await pruning == 306
    assert max(after - before for before, after in itertools.pairwise(trips)) < 200


@pytest.mark.only_on("sqlite")
async def test_wal_shrinks_once_a_long_reader_has_left(journal, journal_url):
    peak, after = await crowds.wal_around_a_long_reader(journal, journal_url, megabytes=40)
    assert after < 20e6 < 40e6 < peak
