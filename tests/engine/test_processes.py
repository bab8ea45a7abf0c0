"""Races, freezes, forks, interrupts and exits, with real processes."""

import asyncio
import contextvars
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import anyio
import pytest
from freezegun import freeze_time
from processes import Child, context, in_child, output_of, together
from provider import Provider, says
from world import BY_ORDER, PATIENCE, REFUND, Gate, Gateway, blocked, die, eventually, held_at, run

from durable_agent import (
    Agent,
    DecisionError,
    Done,
    Journal,
    ModelError,
    NotDone,
    OpenAIChat,
    Retry,
    RunBusyError,
    run_durable,
    tool,
)
from durable_agent.testing import ScriptedModel, call


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "ledger"


def posted(ledger):
    return len(Gateway(ledger).ledger)


def refund_slowly(journal, ledger, run_id):
    refund = Gateway(ledger).refund_tool(before=[lambda: time.sleep(0.2)], **BY_ORDER)
    return run(journal, [refund], REFUND, run_id=run_id)


def test_eight_processes_that_start_one_run_share_one_execution(journal_url, ledger):
    results = together(refund_slowly, [(journal_url, ledger, "run")] * 8)
    assert posted(ledger) == 1
    assert results == [results[0]] * 8
    assert results[0].calls[0].result == "RF-1"


def test_eight_processes_that_share_a_cross_run_key_share_one_effect(journal_url, ledger):
    results = together(refund_slowly, [(journal_url, ledger, f"run-{n}") for n in range(8)])
    assert posted(ledger) == 1
    assert [result.calls[0].result for result in results] == ["RF-1"] * 8
    assert sum(result.calls[0].duplicate_of is None for result in results) == 1


def refund_when_told(journal, ledger, reached, go):
    refund = Gateway(ledger).refund_tool(before=[lambda: (reached.set(), eventually(go.exists))], **BY_ORDER)
    return run(journal, [refund], REFUND)


def test_frozen_owner_keeps_its_run_and_its_effect_for_any_time(journal, journal_url, ledger, tmp_path):
    reached, go = context.Event(), tmp_path / "go"
    eager = Gateway(ledger).refund_tool(retry_safe=True, recover=lambda args, ctx: Done("guess"), **BY_ORDER)
    with Child(refund_when_told, journal_url, ledger, reached, go) as owner:
        assert reached.wait(PATIENCE)
        owner.signal(signal.SIGSTOP)
        with freeze_time("2100-01-01", tick=True, real_asyncio=True):
            with pytest.raises(RunBusyError):
                run(journal, [eager], REFUND, busy_timeout=0.05)
            question = blocked(journal, [eager], REFUND, run_id="second")
            with pytest.raises(DecisionError, match="still running"):
                journal.resolve(question.id, "retry")
            assert journal.run("run").status == "running"
        go.touch()
        owner.signal(signal.SIGCONT)
        assert owner.result().calls[0].result == "RF-1"
    assert run(journal, [eager], REFUND, run_id="second").calls[0].result == "RF-1"
    assert posted(ledger) == 1


def test_request_of_an_owner_seen_alive_past_its_deadline_gets_time_to_settle(journal, journal_url, ledger, tmp_path):
    reached, answers = context.Event(), iter([NotDone(), Done("posted late")])
    asking = Gateway(ledger).refund_tool(recover=lambda args, ctx: next(answers), settle=1, **BY_ORDER)
    with Child(refund_when_told, journal_url, ledger, reached, tmp_path / "go") as owner:
        assert reached.wait(PATIENCE)
        owner.signal(signal.SIGSTOP)
        with freeze_time("2100-01-01", tick=True, real_asyncio=True):
            blocked(journal, [asking], REFUND, run_id="second")
            owner.signal(signal.SIGKILL)
            assert run(journal, [asking], REFUND).calls[0].result == "posted late"
    assert posted(ledger) == 0


def fork_workers_while_busy(journal_url, ledger):
    gate = Gate()
    with Journal(journal_url) as journal:

        def serve(name):
            asked = call("refund", order_id=name, amount=1)
            for way, handle in enumerate([journal, journal_url]):
                run(handle, [Gateway(ledger).refund_tool(**BY_ORDER)], asked, run_id=f"{name}-{way}")

        def worker(name):
            serve(name)
            with pytest.raises(RunBusyError):
                run(journal, busy_timeout=0)
            journal.close()

        serve("before")
        with held_at(gate, journal, [Gateway(ledger).refund_tool(before=[gate])], REFUND) as held:
            workers = [multiprocessing.get_context("fork").Process(target=worker, args=(f"w{n}",)) for n in range(3)]
            for process in workers:
                process.start()
            serve("meanwhile")
            for process in workers:
                process.join(PATIENCE)
                process.kill()
        serve("after")
        return held.result().output, [process.exitcode for process in workers]


def test_parent_and_children_all_work_after_a_fork(journal, journal_url, ledger):
    assert in_child(fork_workers_while_busy, journal_url, ledger) == ("done", [0, 0, 0])
    orders = sorted(entry["order_id"] for entry in Gateway(ledger).ledger)
    assert orders == ["A", "after", "before", "meanwhile", "w0", "w1", "w2"]
    assert [info.status for info in journal.runs()] == ["completed"] * 13


def die_and_leave_a_child(journal, ledger, how):
    def start_child():
        if how == "exec":
            pid = subprocess.Popen(["sleep", str(PATIENCE)], close_fds=False).pid
        elif not (pid := os.fork()):
            time.sleep(PATIENCE)
            os._exit(0)
        Path(f"{ledger}.pid").write_text(str(pid))

    run(journal, [Gateway(ledger).refund_tool(before=[start_child], after=[die])], REFUND)


@pytest.mark.parametrize("how", ["exec", "fork"])
def test_run_is_crashed_although_its_tools_child_lives_on(journal, journal_url, ledger, how):
    with Child(die_and_leave_a_child, journal_url, ledger, how):
        eventually(lambda: posted(ledger))
        orphan = int(Path(f"{ledger}.pid").read_text())
        try:
            deadline = time.monotonic() + PATIENCE / 3
            eventually(lambda: journal.run("run").status == "crashed" or time.monotonic() > deadline)
            assert journal.run("run").status == "crashed"
            blocked(journal, [Gateway(ledger).refund_tool()], REFUND, busy_timeout=0)
        finally:
            os.kill(orphan, signal.SIGKILL)
    assert posted(ledger) == 1


SCRIPT = [[call("pay", n=1), call("pay", n=2)], "done"]


def payer(kind, started, paid):
    def pay(n: int) -> int:
        started()
        time.sleep(0.2)
        paid(n)
        return n

    async def pay_async(n: int) -> int:
        started()
        await asyncio.sleep(0.2)
        paid(n)
        return n

    return tool(name="pay")(pay if kind == "sync" else pay_async)


def assert_only_the_first_payment_is_journaled(journal):
    assert [entry.category for entry in journal.timeline("run") if entry.kind == "tool"] == ["ok", None]
    paid = []
    result = run(journal, [payer("sync", lambda: None, paid.append)], model=ScriptedModel(SCRIPT), busy_timeout=0)
    assert ([outcome.result for outcome in result.calls], paid) == ([1, 2], [2])


async def by_task_cancel(running, started):
    task = asyncio.create_task(running)
    await started.wait()
    while not task.done():
        task.cancel()
        await asyncio.sleep(0.01)
    assert task.cancelled()


async def by_asyncio_timeout(running, started):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            watcher = asyncio.create_task(started.wait())
            watcher.add_done_callback(lambda _: timeout.reschedule(0))
            await running


async def by_anyio_scope(running, started):
    with anyio.CancelScope() as scope:
        watcher = asyncio.create_task(started.wait())
        watcher.add_done_callback(lambda _: scope.cancel())
        await running
    assert scope.cancelled_caught


@pytest.mark.parametrize("kind", ["sync", "async"])
@pytest.mark.parametrize("cancel", [by_task_cancel, by_asyncio_timeout, by_anyio_scope])
def test_cancelled_caller_finishes_and_journals_its_effect(journal, cancel, kind):
    paid = []

    async def main():
        started, loop = asyncio.Event(), asyncio.get_running_loop()
        tools = [payer(kind, lambda: loop.call_soon_threadsafe(started.set), paid.append)]
        running = run_durable(journal=journal, run_id="run", prompt="Help.", model=ScriptedModel(SCRIPT), tools=tools)
        await cancel(running, started)
        assert paid == [1]

    asyncio.run(main())
    assert_only_the_first_payment_is_journaled(journal)


def press_ctrl_c_in_an_effect(journal, kind, entry):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    paid = []
    tools = [payer(kind, lambda: os.kill(os.getpid(), signal.SIGINT), paid.append)]
    settings = {"run_id": "run", "prompt": "Help.", "model": ScriptedModel(SCRIPT)}

    async def notebook_cell():
        run(journal, tools, **settings)

    with pytest.raises(KeyboardInterrupt):
        if entry == "run_durable":
            asyncio.run(run_durable(journal=journal, tools=tools, **settings))
        elif entry == "run_durable_sync":
            run(journal, tools, **settings)
        else:
            asyncio.new_event_loop().run_until_complete(notebook_cell())
    return paid


@pytest.mark.parametrize("kind", ["sync", "async"])
@pytest.mark.parametrize("entry", ["run_durable", "run_durable_sync", "notebook"])
def test_ctrl_c_finishes_and_journals_the_effect(journal, journal_url, kind, entry):
    assert in_child(press_ctrl_c_in_an_effect, journal_url, kind, entry) == [1]
    assert_only_the_first_payment_is_journaled(journal)


def close_nothing(journal_url, base_url):
    @tool(side_effect=False, timeout=0.01, retry=Retry(attempts=1))
    def hang() -> str:
        threading.Event().wait()

    global left_open
    left_open = Journal(journal_url)
    run(left_open, [hang], call("hang"))
    model = OpenAIChat("m", base_url=base_url, api_key="k")
    for n in range(2):
        print(asyncio.run(run_durable(journal=journal_url, run_id=f"run-{n}", prompt="Hi.", model=model)).output)


def test_program_that_closes_nothing_and_runs_two_loops_exits_in_silence(journal_url):
    with Provider(says("one"), says("two")) as provider:
        assert output_of(close_nothing, journal_url, provider.url).split() == ["one", "two"]


def usage_after_many_runs(journal_url, warm_up, count):
    def pay(n: int) -> int:
        return n

    agent = Agent(model=ScriptedModel([call("pay", n=1), "done"]), tools=[pay])

    async def many(numbers):
        await asyncio.gather(*(agent.run(journal=journal_url, run_id=f"run-{n}", prompt="Pay.") for n in numbers))

    def usage_after(first, last):
        for n in range(first, last, 100):
            agent.run_sync(journal=journal_url, run_id=f"run-{n}", prompt="Pay.")
            asyncio.run(many(range(n + 1, n + 100)))
        eventually(lambda: threading.active_count() == 1)
        gc.collect()
        # The interpreter keeps a varying number of attribute names alive, some hundreds of them.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        return len(os.listdir("/dev/fd")), sys.getallocatedblocks()

    return usage_after(0, warm_up), usage_after(warm_up, warm_up + count)


def test_many_runs_leak_no_thread_descriptor_or_memory(journal_url, database):
    warm_up, count = {"sqlite": (1000, 9000), "postgres": (600, 600)}[database]
    with Child(usage_after_many_runs, journal_url, warm_up, count) as child:
        (descriptors, blocks), (descriptors_later, blocks_later) = child.result(patience=110)
    assert descriptors_later == descriptors
    assert blocks_later - blocks < count / 3, "one object for each run would be three times as many"


def descriptors_while_errors_are_kept(path):
    gc.disable()
    agent, kept, counts = Agent(model=ScriptedModel([ModelError])), [], []
    with Journal(path) as journal:
        for n in range(20):
            with pytest.raises(ModelError) as raised:
                asyncio.run(agent.run(journal=journal, run_id=f"run-{n}", prompt="Pay."))
            kept.append(raised.value)
            counts.append(len(os.listdir("/dev/fd")))
    return counts


def test_error_that_is_kept_holds_no_descriptor(tmp_path):
    with Child(descriptors_while_errors_are_kept, tmp_path / "runs.db") as child:
        counts = child.result()
    assert min(counts[10:]) <= max(counts[:3])


@pytest.mark.only_on("sqlite")
def test_sync_tool_runs_off_the_loop_with_the_callers_context(journal):
    request_id = contextvars.ContextVar("request_id")

    def look() -> list:
        with pytest.raises(RuntimeError, match="no running event loop"):
            asyncio.get_running_loop()
        seen = request_id.get()
        request_id.set("changed by the tool")
        return [seen, threading.get_ident()]

    for name in ("first", "second"):
        request_id.set(name)
        seen, thread = run(journal, [look], call("look"), run_id=name).calls[0].result
        assert seen == request_id.get() == name
        assert thread != threading.get_ident()


def refund_with_django(journal_url, database):
    import django
    from django.conf import settings
    from django.db import connection, models, transaction

    settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": database}})
    django.setup()

    class Refund(models.Model):
        order_id = models.TextField()

        class Meta:
            app_label = "shop"

    with connection.schema_editor() as editor:
        editor.create_model(Refund)

    @tool(idempotency_key=lambda args: Refund.objects.count() + 1, idempotency_window="run")
    def refund(order_id: str) -> int:
        with transaction.atomic():
            return Refund.objects.create(order_id=order_id).pk

    model = ScriptedModel([call("refund", order_id="A"), "done"])
    first = asyncio.run(run_durable(journal=journal_url, run_id="async", prompt="Go.", model=model, tools=[refund]))
    second = run(journal_url, [refund], model=model)

    def look_up():
        return {"refunds": Refund.objects.values("id")}

    found = run(journal_url, [look_up], call("look_up"), run_id="lazy").calls[0].result
    return first.calls[0].result, second.calls[0].result, found


@pytest.mark.only_on("sqlite")
def test_django_orm_works_in_sync_tools_and_hooks(journal_url, tmp_path):
    assert in_child(refund_with_django, journal_url, tmp_path / "shop.db") == (
        1,
        2,
        {"refunds": [{"id": 1}, {"id": 2}]},
    )
