"""Journals with many runs in them, for the tests and the benchmarks of a worker under load."""

import asyncio
import multiprocessing
import os
import signal
import socket
import sqlite3
from contextlib import closing, suppress
from datetime import timedelta
from functools import partial
from urllib.parse import urlsplit

from durable_agent import Agent, Flow, Limits, NotDone, RunPausedError, ToolContext, WaitFor, Worker, tool, workflow
from durable_agent.testing import ScriptedModel, call


def shop(script, *tools):
    return Agent(name="shop", model=ScriptedModel(script), tools=tools)


def prompt_of(request):
    return next(message["content"] for message in reversed(request.messages) if message["role"] == "user")


def runs(name, count, **keywords):
    """The keywords of `start` for several runs. The prompt of each is its id, so that a script can tell them apart."""
    return ({"run_id": f"{name}-{n}", "prompt": f"{name}-{n}", **keywords} for n in range(count))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def forever(*_):
    await asyncio.Event().wait()


async def start_all(worker, *groups):
    """Start the runs in order, a few hundred to a commit."""
    starting = []
    for group in groups:
        for keywords in group:
            starting.append(worker.start(**keywords))
            if len(starting) == 500:
                await asyncio.gather(*starting)
                starting.clear()
    await asyncio.gather(*starting)


async def finish(worker, run_id, **keywords):
    return await (await worker.start(run_id=run_id, prompt=run_id, **keywords)).result()


async def queue(journal, *groups):
    """Leave runs queued for the next worker, by starting them on one whose only place is taken."""
    taken = asyncio.Event()

    async def hang(request):
        taken.set()
        await forever()

    async with Worker(journal, [shop(hang)], concurrency=1) as worker:
        stopper = await worker.start(run_id=f"stopper-{os.urandom(8).hex()}", prompt="Wait.")
        await taken.wait()
        await start_all(worker, *groups)
    async with Worker(journal, [Agent(name="other", model=ScriptedModel([]))]) as worker:
        await worker.cancel(stopper.run_id)


def sql(url, statement):
    """Run one statement on a journal's tables, on a connection of its own. Returns its rows."""
    if "://" not in url:
        with closing(sqlite3.connect(url, timeout=30)) as db, db:
            return db.execute(statement).fetchall()
    import psycopg

    server, _, schema = url.partition("?schema=")
    with psycopg.connect(server, options=f"-c search_path={schema}", autocommit=True) as db:
        cursor = db.execute(statement)
        return cursor.fetchall() if cursor.description else []


async def long_thread(url, finished, queued, tenant="talker"):
    """A thread with that many runs. The finished ones are only marked so, since each would load all before it."""
    in_thread = {"thread_id": "chat", "tenant": tenant}
    await queue(url, runs(f"old-{tenant}", finished, **in_thread), runs(f"queued-{tenant}", queued, **in_thread))
    sql(url, "UPDATE runs SET status = 'completed', due_at = NULL WHERE run_id LIKE 'old-%'")


def drop_sessions(url):
    """End every session that a journal has on the PostgreSQL server of this URL."""
    sql(url, "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = 'durable-agent'")


def paying(body, **options):
    """An agent that answers at once if its prompt starts with "other", and otherwise first awaits `body(run_id)`."""

    @tool(**options)
    async def pay(ctx: ToolContext, order: str) -> str:
        """Pay for an order."""
        await body(ctx.run_id)
        return "paid"

    def script(request):
        return "done" if request.step or prompt_of(request).startswith("other") else call("pay", order="A")

    return shop(script, pay)


RECOVERABLE = {"recover": lambda args, ctx: NotDone(), "timeout": 3600}
"""The options of a tool whose attempt on a vanished machine is waited for, until its deadline."""


def kill_worker(url, count, inside):
    """A worker on another machine takes `count` runs, and is killed once all are inside their "model" or "tool"."""
    child = multiprocessing.get_context("spawn").Process(target=_serve_and_die, args=(url, count, inside))
    child.start()
    child.join(100)
    ending = child.exitcode
    child.kill()
    assert ending == -signal.SIGKILL


def _serve_and_die(url, count, inside):
    socket.gethostname = lambda: "another-machine"
    arrived = []

    async def arrive(_):
        arrived.append(1)
        if len(arrived) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        await forever()

    async def serve():
        # With so many places, it takes all the runs at once even if they have crashed twice.
        agent = shop(arrive) if inside == "model" else paying(arrive, **RECOVERABLE)
        async with Worker(url, [agent], concurrency=10 * count):
            await forever()

    asyncio.run(serve())


async def ask_questions(journal, count):
    """Leave that many runs paused on a question that nobody has been told about. Returns their agent."""
    agent = paying(forever, needs_approval=True)
    async with Worker(journal, [agent]) as worker:
        await start_all(worker, runs("asks", count))
        while worker.journal.runs(due=True, limit=1) or worker.journal.runs(status="running", limit=1):
            await asyncio.sleep(0.1)
    return agent


def boss_of(count, *, asks=False, maps=False):
    """Returns a run that starts that many sub-agents at once, and the keywords that start it.

    Each sub-agent waits for a result, or `asks` for an approval. The run is an agent's, or a workflow's that `maps`.
    """

    @tool(side_effect=False, needs_approval=asks)
    async def hear() -> str | WaitFor:
        """Wait for news."""
        return "Here it is." if asks else WaitFor("news")

    clerk = Agent(name="clerk", model=ScriptedModel([call("hear"), "done"]), tools=[hear])
    tasks, limits = {n: f"Task {n}." for n in range(count)}, Limits(max_steps=None)

    @workflow(limits=limits)
    async def boss(flow: Flow) -> None:
        await flow.map("ask", clerk, tasks)

    if maps:
        return boss, {"args": {}}
    script = [[call("clerk", prompt=task) for task in tasks.values()], "done"]
    return Agent(name="boss", model=ScriptedModel(script), tools=[clerk.as_tool()], limits=limits), {"prompt": "Help."}


async def wake_sub_agents(journal, count, *, asks=False, maps=False, at_once=1, **keywords):
    """Give the sub-agents of `boss_of` what they wait for, and resume the run after each `at_once` of them."""
    boss, task = boss_of(count, asks=asks, maps=maps)
    resume = partial(boss.run, run_id="boss", journal=journal)
    with suppress(RunPausedError):
        await resume(**task, **keywords)
    awaited = journal.pending("boss") if asks else journal.waits("boss")
    assert len(awaited) == count
    for number, each in enumerate(awaited, 1):
        assert journal.resolve(each.id, "approve") if asks else journal.deliver(each.run_id, "news", "Here it is.")
        if number % at_once == 0:
            with suppress(RunPausedError):
                await resume()
    assert journal.run("boss").status == "completed"


def notes_in(url):
    return sql(url, "SELECT count(*) FROM entries WHERE kind NOT IN ('prompt', 'model', 'tool')")[0][0]


async def complete_runs(journal, tenant, count, answer_chars=10):
    """Runs of one effect and an answer. It is random, so that no database can compress it much."""

    async def pay() -> str:
        return "paid"

    agent = shop(lambda request: os.urandom(answer_chars // 2).hex() if request.step else call("pay"), pay)
    for first in range(0, count, 20):
        batch = runs(f"{tenant}-{first}", min(count - first, 20), tenant=tenant)
        await asyncio.gather(*(agent.run(journal=journal, **keywords) for keywords in batch))


def prune_old(journal):
    return journal.prune(timedelta(0), tenant="old").runs


def port_of(url):
    return urlsplit(url).port


def at_port(url, port):
    return url.replace(f":{port_of(url)}/", f":{port}/")


async def wal_around_a_long_reader(journal, path, megabytes):
    """The bytes of the WAL once that much was written behind a reader, and after some more runs without it."""
    await complete_runs(journal, "before", 1)
    with closing(sqlite3.connect(path, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM runs").fetchall()
        await complete_runs(journal, "behind", 10 * megabytes, answer_chars=100_000)
        peak = os.path.getsize(f"{path}-wal")
    await complete_runs(journal, "after", 100)
    return peak, os.path.getsize(f"{path}-wal")
