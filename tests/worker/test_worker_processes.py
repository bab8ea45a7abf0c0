"""Workers in processes of their own, which die by SIGKILL."""

import asyncio
import subprocess
import sys
import time
from collections import Counter
from functools import partial

import pytest
from processes import environment_for
from world import PATIENCE, REFUND, Gateway, crash, die, eventually

from durable_agent import Agent, DurableAgentError, Journal, ToolContext, Worker
from durable_agent.testing import ScriptedModel, call


def shop(*tools, script=(REFUND, "done")):
    return Agent(name="shop", model=ScriptedModel(script), tools=tools)


def serve(journal, agent, start=(), wait=(), **options):
    async def main():
        async with Worker(journal, [agent], **options) as worker, asyncio.timeout(PATIENCE):
            await asyncio.gather(*(worker.start(run_id=run_id, prompt=run_id) for run_id in start))
            return await asyncio.gather(*map(worker.result, wait), return_exceptions=True)

    return asyncio.run(main())


def spawn(function, *args):
    program = f"import sys, {__name__} as module; module.{function.__name__}(*sys.argv[1:])"
    return subprocess.Popen([sys.executable, "-c", program, *map(str, args)], env=environment_for(function))


def paying(ledger, hangs):
    """Its effects are lines in a file that processes share."""

    async def pay(ctx: ToolContext) -> None:
        with open(ledger, "a") as file:
            print(ctx.run_id, file=file)

    async def reply(request):
        await asyncio.sleep(PATIENCE if hangs and request.step else 0.01)
        return "done" if request.step else call("pay")

    return shop(pay, script=reply)


RUNS = [f"run-{n}" for n in range(30)]


def take_ten_and_hang(journal, ledger):
    serve(journal, paying(ledger, hangs=True), RUNS, RUNS, concurrency=10)


def test_second_worker_takes_the_queue_and_after_a_kill_the_rest(journal, journal_url, tmp_path):
    (ledger := tmp_path / "ledger").touch()
    first = spawn(take_ten_and_hang, journal_url, ledger)

    async def second():
        async with Worker(journal, [paying(ledger, hangs=False)]) as worker, asyncio.timeout(PATIENCE):
            await asyncio.to_thread(eventually, lambda: len(journal.runs(status="completed")) == 20)
            assert len(journal.runs(status="running")) == 10
            first.kill()
            return await asyncio.gather(*map(worker.result, RUNS))

    try:
        eventually(lambda: len(ledger.read_text().split()) == 10)
        assert {result.output for result in asyncio.run(second())} == {"done"}
    finally:
        first.kill()
        first.wait()
    assert Counter(ledger.read_text().split()) == Counter(RUNS)


def poisoned():
    async def reply(request):
        if request.messages[-1]["content"] == "poison":
            await asyncio.sleep(0.1)
            die()
        await asyncio.sleep(0.3)
        return "done"

    return shop(script=reply)


SUSPECTS = ["before", "poison", "after"]


def serve_poison(journal):
    with Journal(journal) as opened:
        serve(opened, poisoned(), () if opened.runs() else SUSPECTS, SUSPECTS)


@pytest.mark.only_on("sqlite")
def test_run_that_kills_its_process_is_parked_and_its_neighbours_are_not(journal, journal_url):
    for _ in range(5):
        crash(serve_poison, journal_url)
    before, poison, after = serve(journal, poisoned(), wait=SUSPECTS)
    assert (before.output, after.output) == ("done", "done")
    assert isinstance(poison, DurableAgentError) and "died 5 times" in str(poison)
    assert serve(journal, shop(script=["mended"]), ["poison"], ["poison"])[0].output == "mended"


def die_while_paging(journal):
    async def main():
        agent = shop(Gateway().refund_tool(needs_approval=True))
        async with Worker(journal, [agent], on_pause=lambda paused: die()) as worker:
            await worker.start(run_id="run", prompt="Help.")
            await asyncio.sleep(PATIENCE)

    asyncio.run(main())


def approve(journal):
    with Journal(journal) as opened:
        opened.resolve(opened.pending()[0].id, "approve")
    die()


@pytest.mark.anyio
async def test_page_is_repeated_after_a_crash_and_another_process_can_answer(journal, journal_url):
    crash(die_while_paging, journal_url)
    gateway, pages = Gateway(), []
    async with Worker(journal, [shop(gateway.refund_tool(needs_approval=True))], on_pause=pages.append):
        await asyncio.to_thread(eventually, lambda: pages)
        await asyncio.to_thread(crash, approve, journal_url)
        await asyncio.to_thread(eventually, lambda: journal.run("run").status == "completed")
    assert (len(pages), len(gateway.ledger)) == (1, 1)


def hang_past_the_deadline(journal, ledger):
    hang = partial(time.sleep, PATIENCE)
    refund = Gateway(ledger).refund_tool(after=[hang], timeout=0.1, retry_safe=True)
    serve(journal, shop(refund), ["run"], ["run"])
    die()


@pytest.mark.only_on("sqlite")
def test_run_paused_on_an_overdue_attempt_continues_when_its_process_dies(journal, journal_url, tmp_path):
    crash(hang_past_the_deadline, journal_url, tmp_path / "ledger")
    assert journal.run("run").status == "paused"
    gateway = Gateway(tmp_path / "ledger", honours_keys=True)

    async def main():
        async with Worker(journal, [shop(gateway.refund_tool(retry_safe=True))]):
            await asyncio.to_thread(eventually, lambda: journal.run("run").status == "completed")

    asyncio.run(main())
    assert len(gateway.ledger) == 1
