"""What an operator sees of sub-agents, calls of run_tool and parked runs."""

import json
import runpy

import pytest
from inspecting import crawl, mounted
from test_cli import cli, crash, ledger, paste  # noqa: F401

from durable_agent import Retry, RunPausedError, run_tool_sync, tool
from durable_agent.console import ConsolePrinter

sqlite = pytest.mark.only_on("sqlite")
TREE = '''
from datetime import timedelta
from decimal import Decimal
from durable_agent import Reply, Usage, WaitFor

def priced(script):
    def reply(request):
        said, usage = script(request), Usage(100, 10, cost=Decimal("0.01"))
        return Reply(said, usage=usage) if request.step else Reply(calls=[said], usage=usage)
    return ScriptedModel(reply)

def sign(amount: int) -> WaitFor:
    """Ask for a signature."""
    return WaitFor("-signed", timedelta(days=1))

def clerk_script(request):
    last = request.messages[-1]["content"]
    return f"Heard: {last}" if request.step else call("sign" if last == "0" else "pay", amount=int(last))

def hand_to(name):
    def script(request):
        last = request.messages[-1]["content"]
        return last if request.step else call(name, prompt=last)
    return priced(script)

clerk = Agent(name="clerk", model=priced(clerk_script), tools=[guarded, sign])
desk = Agent(name="desk", model=hand_to("clerk"), tools=[clerk.as_tool()])
agent = Agent(name="boss", model=hand_to("desk"), tools=[desk.as_tool()])
'''
APP = "--app", "shop:agent"


@pytest.fixture
def do(cli):  # noqa: F811
    with open("shop.py", "a") as shop:
        shop.write(TREE)
    return cli


def status(do, code):
    return json.loads(do("status", "--json", code=code).stdout)


def test_sub_agents_question_shows_at_the_root_and_its_answer_leads_back_there(do, journal):
    do("run", 500, "--id", "top", "--thread", "chat", *APP, code=3)
    _, middle, leaf = (branch.run.run_id for branch in journal.tree("top"))
    assert status(do, 3)["counts"]["paused"] == 1
    shown = do("show", "top").stdout
    assert f"\n  {middle} " in shown and f"\n    {leaf} " in shown
    assert f"parent   {middle}" in do("show", leaf).stdout

    client = mounted(journal)
    page = client.get("run", params={"id": "top"}).text
    assert "May <code>pay</code> run?" in page and f"run?id={leaf}" in page
    assert 'run?id=top"' in client.get("run", params={"id": leaf}).text
    assert client.get("thread?id=chat").text.count('class="turn"') == 1

    answered = paste(do, shown, "approve")
    assert "resume top " in answered
    assert "resume top " in do("resume", leaf, *APP, code=5).stderr
    assert "resume top " in client.get("run", params={"id": leaf}).text
    assert paste(do, answered, "resume") == "Heard: paid\n"

    exported = json.loads(do("export", "top").stdout)
    records = [exported, *exported["sub_agents"]]
    assert [record["run"]["run_id"] for record in records] == ["top", middle, leaf]
    assert [record["usage"]["cost"] for record in records] == ["0.06", "0.04", "0.02"]
    assert "cost     $0.06" in do("show", "top").stdout
    assert "<dd>$0.06</dd>" in client.get("run?id=top").text


@sqlite
def test_crash_in_a_sub_agent_is_one_crash_and_its_doubt_outlives_a_cancel(do, ledger):  # noqa: F811
    crash("top", 9)
    seen = status(do, 3)
    assert seen["counts"]["crashed"] == 1 and seen["counts"]["running"] == 0
    assert {item["run_id"] for concern in seen["concerns"] for item in concern["first"]} == {"top"}
    resumed = json.loads(do("resume", "--all", "--json", *APP, code=3).stdout)
    assert resumed["counts"] == {"paused": 1}
    assert "Did pay happen?" in paste(do, do("cancel", "top").stdout, "pending")
    assert len(ledger()) == 1


@sqlite
def test_parked_run_needs_nobody_and_takes_one_result(do, journal):
    said = do("run", 0, "--id", "top", *APP, code=9).stderr
    (wait,) = journal.waits("top")
    what = f"for a result named '-signed', until {wait.until:%Y-%m-%d %H:%M:%S} UTC"
    assert what in said and what in do("show", "top").stdout and what in do("status").stdout
    assert status(do, 0)["healthy"]["answered"] == 0
    assert json.loads(do("resume", "top", "--json", *APP, code=9).stdout)["error"]["waits"][0]["name"] == "-signed"
    pages = [page.text for page in crawl(mounted(journal)).values()]
    assert sum('id="waits"' in page for page in pages) >= 3
    assert not any('<rect class="bar-doubt"' in page for page in pages)

    assert "waits for 'typo' yet" in do("deliver", "top", "typo").stdout
    delivered = do("deliver", "--result", "Ann", "--", "top", "-signed").stdout
    paste(do, said, "deliver", code=5)
    assert status(do, 0)["parked"] == []
    assert paste(do, delivered, "resume") == "Heard: Ann\n"
    assert not any('<rect class="bar-doubt"' in page.text for page in crawl(mounted(journal)).values())
    do("prune", "--older-than", "now", "--yes")
    assert "pruned" in do("show", wait.run_id).stdout and not any(status(do, 0)["counts"].values())


@sqlite
def test_call_of_run_tool_is_answered_with_a_pasted_command_and_then_called_again(do, journal, ledger):  # noqa: F811
    pay = runpy.run_path("shop.py")["guarded"]
    with pytest.raises(RunPausedError) as paused:
        run_tool_sync(pay, {"amount": 13}, run_id="one", journal=journal)
    assert "Did pay happen?" in do("status", code=3).stdout

    # Like an interactive zsh, `paste` takes a comment for arguments.
    answered = paste(do, str(paused.value), " done ")
    assert [concern["kind"] for concern in status(do, 3)["concerns"]] == ["calls"]
    page = mounted(journal).get("run?id=one").text
    for said in (answered, do("show", "one").stdout, do("resume", "one", *APP, code=5).stderr, page):
        assert "Call it again" in said and "durable-agent resume" not in said
    assert json.loads(do("resume", "--all", "--status", "paused", "--json", *APP).stdout)["runs"] == []
    run_tool_sync(pay, {"amount": 13}, run_id="one", journal=journal)
    do("status")
    assert len(ledger()) == 1


@sqlite
@pytest.mark.parametrize("delay", [0.000001, 30])
def test_backoff_is_not_shown_when_the_run_paused_instead(do, journal, delay, capsys):
    failures = [TimeoutError()]

    @tool(retry=Retry(initial=delay))
    def send() -> str:
        """Send."""
        if failures:
            raise failures.pop()
        return "sent"

    with pytest.raises(RunPausedError) as paused:
        run_tool_sync(send, {}, run_id="one", journal=journal, on_event=ConsolePrinter())
    journal.resolve(paused.value.pending[0].id, "retry")
    assert run_tool_sync(send, {}, run_id="one", journal=journal).attempts == 2
    assert "backoff" not in do("show", "one").stdout + capsys.readouterr().out
    assert '<rect class="bar-backoff"' not in mounted(journal).get("run?id=one").text
