"""Event loops that are crowded, cut short or run inside themselves. A fault in the last two would hang its process."""

import asyncio
import sqlite3
import sys
import time
from contextlib import closing

import nest_asyncio
import pytest
from processes import in_child
from world import eventually

from durable_agent import Agent, Journal
from durable_agent.testing import ScriptedModel, call


def exit_as_a_commit_is_reported(path):
    def exit_once_committed():
        eventually(lambda: journal.run("run").status == "completed")
        time.sleep(0.05)
        asyncio.get_running_loop().call_soon(sys.exit)

    def script(request):
        asyncio.get_running_loop().call_soon(exit_once_committed)
        return "done"

    with Journal(path) as journal, pytest.raises(SystemExit):
        asyncio.run(Agent(model=ScriptedModel(script)).run(journal=journal, run_id="run", prompt="Help."))
    return "ended"


def test_program_that_exits_as_a_commit_is_reported_ends(tmp_path):
    assert in_child(exit_as_a_commit_is_reported, tmp_path / "runs.db") == "ended"


def run_inside_a_tool(path):
    async def consult():
        return asyncio.run(Agent(model=ScriptedModel(["inner"])).run(journal=path, run_id="in", prompt="Help.")).output

    nest_asyncio.apply()
    outer = Agent(model=ScriptedModel([call("consult"), "done"]), tools=[consult])
    return asyncio.run(outer.run(journal=path, run_id="out", prompt="Help.")).calls[0].result


def test_tool_may_run_the_loop_again_under_nest_asyncio(tmp_path):
    assert in_child(run_inside_a_tool, tmp_path / "runs.db") == "inner"


@pytest.mark.anyio
@pytest.mark.plain_journal
async def test_crowd_goes_on_from_what_is_committed_while_another_writer_holds_the_journal(tmp_path):
    path, begun, locked = tmp_path / "runs.db", set(), asyncio.Event()

    def script(request):
        begun.add((request.messages[0]["content"], request.step, "model"))
        return call("charge", order=request.messages[0]["content"], step=request.step) if request.step < 6 else "done"

    async def charge(order: str, step: int):
        begun.add((order, step, "tool"))
        # By now a part of the crowd has queued its writes, and another part waits for the news of its commit.
        if sum(done[1:] == (3, "tool") for done in begun) == 60 and not locked.is_set():
            other.execute("BEGIN IMMEDIATE")
            locked.set()

    def has_gone_on():
        calls = other.execute("SELECT run_id, json_extract(args, '$.step'), category FROM timeline WHERE kind = 'tool'")
        return {(order, step + 1, "model") if ended else (order, step, "tool") for order, step, ended in calls} <= begun

    agent = Agent(model=ScriptedModel(script), tools=[charge])
    with Journal(path) as journal, closing(sqlite3.connect(path, check_same_thread=False)) as other:
        runs = asyncio.gather(*(agent.run(journal=journal, run_id=str(n), prompt=str(n)) for n in range(200)))
        await locked.wait()
        try:
            await asyncio.to_thread(eventually, has_gone_on)
        finally:
            other.rollback()
        assert [len(result.calls) for result in await runs] == [6] * 200
