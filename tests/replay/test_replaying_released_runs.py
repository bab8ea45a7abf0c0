"""Runs that the released commit recorded can be replayed once their journal has been migrated."""

import sqlite3
from contextlib import closing

import pytest
from fixture_journal import FIXTURES
from released import PLAIN, plain_tools, written_by_the_release
from replaying import replay, said
from world import BY_ORDER, REFUND, Gateway

from durable_agent import Agent, Journal, JournalError, RunConflictError
from durable_agent.testing import ScriptedModel, call

pytestmark = pytest.mark.plain_journal


def agent(tools, *calls):
    return Agent(model=ScriptedModel([*calls, "done"]), tools=tools)


def test_a_stored_run_in_each_state(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "runs.db")) as db:
        db.executescript((FIXTURES / "journal-0001.sql").read_text())
    tools = [(gateway := Gateway()).refund_tool(**BY_ORDER)]
    with Journal(path) as journal:
        with pytest.raises(JournalError, match="migrate"):
            replay(agent(tools), journal, "completed")
        journal.migrate()
        unfinished = ("awaiting-approval", "approved", "in-doubt", "cancelled", "crashed-in-effect")
        for name in ("completed", "released", "failed", *unfinished):
            same, more = (replay(agent(tools, call("refund", order_id=name, amount=n)), journal, name) for n in (80, 9))
            assert (said(same), said(more)) == ([], ["altered refund: amount was 80 and is 9"]), name
            assert same.output == more.output == (None if name in unfinished else "done"), name
            assert [each.kind for each in replay(agent(tools), journal, name).differences] == ["dropped"], name
        for name, reason in {"pruned": "been pruned", "erased": "been erased", "crashed-in-model": "prompt"}.items():
            with pytest.raises(RunConflictError, match=reason):
                replay(agent(tools), journal, name)
    assert gateway.keys == []


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_runs_that_the_release_has_just_written(request, tmp_path, backend):
    on_sqlite = backend == "sqlite"
    url = str(tmp_path / "runs.db") if on_sqlite else f"{request.getfixturevalue('postgres').url}?schema=replayed"
    written_by_the_release(url, tmp_path)
    tools, refund = plain_tools(done := []), [(gateway := Gateway()).refund_tool()]
    calls = [call(each.name, **PLAIN) for each in tools]
    with Journal(url) as journal:
        journal.migrate()
        kept = replay(agent(tools, *calls), journal, "kept")
        assert (said(kept), kept.recorded_output) == ([], "done")
        faster = replay(agent(tools, call("default", **PLAIN, speed="fast"), *calls[1:]), journal, "kept")
        assert said(faster) == ['altered default: speed was left out and is "fast"']
        abandoned = call("refund", order_id="A", amount=80, note="torn box")
        for name, script in {"retry": [REFUND], "repeat": [REFUND] * 2, "abandoned": [abandoned]}.items():
            assert said(replay(agent(refund, *script), journal, name)) == [], name
    assert (done, gateway.keys) == ([], [])
