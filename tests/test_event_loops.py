"""Event loops that are cut short or run inside themselves. Each is in its own process, since a fault is a hang."""

import asyncio
import sys
import time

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
