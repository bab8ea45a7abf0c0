import json
import os
import runpy
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner
from servers import PASSWORD

from durable_agent import RunPausedError, run_durable_sync
from durable_agent.cli import main
from durable_agent.testing import ScriptedModel

APP = '''
from durable_agent import Agent, ModelError, ToolContext, tool
from durable_agent.testing import ScriptedModel, call

def pay(amount: int, ctx: ToolContext) -> str:
    """Pay."""
    with open("ledger", "a") as ledger:
        print(amount, ctx.tenant, ctx.deps, file=ledger)
    if amount == 13:
        raise TimeoutError
    return "paid"

def script(request):
    last = request.messages[-1]["content"]
    return f"Heard: {last}" if request.step else call("pay", amount=int(last))

guarded = tool(needs_approval=lambda args, ctx: args["amount"] > 99)(pay)
agent = Agent(name="payer", model=ScriptedModel(script), tools=[guarded])
other = Agent(name="other", model=ScriptedModel(["Hello."]))
down = Agent(name="payer", model=ScriptedModel([ModelError("The model is down.")] * 2), tools=[pay])
bank = "the-bank"
'''
IN_DOUBT, NEEDS_APPROVAL = 13, 500


@pytest.fixture
def cli(journal, journal_url, tmp_path, monkeypatch):
    """Runs a command from a project's directory, and checks its exit code."""
    (tmp_path / "shop.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("DURABLE_AGENT_JOURNAL", journal_url)

    def invoke(*args, code=0):
        result = CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    yield invoke
    sys.modules.pop("shop", None)


@pytest.fixture
def pause(cli, journal):
    def start(amount, run_id="pay-1", **options):
        with pytest.raises(RunPausedError) as paused:
            runpy.run_path("shop.py")["agent"].run_sync(run_id=run_id, journal=journal, prompt=str(amount), **options)
        return paused.value.pending[0].id

    return start


@pytest.fixture
def ledger(tmp_path):
    path = tmp_path / "ledger"
    path.touch()
    return lambda: path.read_text().splitlines()


def finish(journal, run_id, answer="Hello."):
    run_durable_sync(run_id=run_id, journal=journal, model=ScriptedModel([answer]), prompt="Hi.")


def test_operator_takes_a_blocked_run_to_its_end_without_a_second_payment(cli, pause, ledger):
    question = pause(IN_DOUBT)

    assert "may or may not have happened" in cli("resume", "pay-1", "--app", "shop:agent", code=3).stderr
    assert f"durable-agent resolve {question} done" in cli("show", "pay-1").stdout
    cli("resolve", question, "DONE", "--result", '{"id": "RF-1"}')

    assert "RF-1" in cli("resume", "pay-1", "--app", "shop:agent").stdout
    assert len(ledger()) == 1
    assert cli("pending").stdout == "No question is waiting.\n"


@pytest.mark.parametrize("run_id", ["pay-1", "it's $HOME", "-1"])
def test_printed_commands_work_when_pasted(cli, pause, ledger, monkeypatch, run_id):
    def paste(output, word):
        [line] = [line for line in output.splitlines() if line.startswith("  durable-agent") and word in line]
        return cli(*shlex.split(line.replace("MODULE:AGENT", "shop:agent"), comments=True)[1:]).stdout

    pause(NEEDS_APPROVAL, run_id)
    listed = cli("pending").stdout
    monkeypatch.delenv("DURABLE_AGENT_JOURNAL")
    monkeypatch.setenv("PGPASSWORD", PASSWORD)  # A printed command leaves it out.

    assert paste(paste(listed, " approve "), " resume ") == "Heard: paid\n"
    assert len(ledger()) == 1


def test_resume_keeps_the_tenant_and_thread_and_takes_deps(cli, pause, ledger):
    cli("resolve", pause(NEEDS_APPROVAL, tenant="acme", thread_id="chat"), "approve")
    cli("resume", "pay-1", "--app", "shop:agent", "--deps", "shop:bank")
    assert ledger() == ["500 acme the-bank"]


def test_message_reaches_the_model_and_note_does_not(cli, pause, ledger):
    cli("resolve", pause(NEEDS_APPROVAL), "deny", "--message", "Too much.", "--note", "Suspicious.")
    answer = cli("resume", "pay-1", "--app", "shop:agent").stdout
    assert "Too much." in answer
    assert "Suspicious." not in answer
    assert ledger() == []


def test_cancelled_run_cannot_be_resumed(cli, pause, ledger):
    cli("resolve", pause(NEEDS_APPROVAL), "approve")
    assert cli("cancel", "pay-1").stdout == "Run 'pay-1' is cancelled.\n"
    assert "RunCancelledError" in cli("resume", "pay-1", "--app", "shop:agent", code=5).stderr
    assert ledger() == []


def test_cancel_points_to_the_doubt_that_outlives_it(cli, pause):
    pause(IN_DOUBT)
    assert "durable-agent pending" in cli("cancel", "pay-1").stdout


def test_failed_resume_exits_with_1_and_show_says_how_to_continue(cli, pause):
    cli("resolve", pause(NEEDS_APPROVAL), "deny")
    assert "The model is down." in cli("resume", "pay-1", "--app", "shop:down", code=1).stderr
    assert "durable-agent resume pay-1 --app" in cli("show", "pay-1").stdout


def test_json_holds_whole_records(cli, pause, journal):
    question = pause(IN_DOUBT)
    finish(journal, "long", "é" * 5000)

    runs = json.loads(cli("runs", "--json").stdout)
    assert [(run["run_id"], run["status"]) for run in runs] == [("long", "completed"), ("pay-1", "paused")]
    [asked] = json.loads(cli("pending", "--json").stdout)
    assert (asked["id"], asked["args"], asked["reason"]) == (question, {"amount": 13}, "unknown-outcome")
    assert json.loads(cli("show", "long", "--json").stdout)["timeline"][-1]["content"] == "é" * 5000


def test_runs_says_when_it_left_some_out(cli, journal):
    assert cli("runs").stdout == "The journal has no runs.\n"
    ids = ["a" * 150, "b" * 150]
    for run_id in ids:
        finish(journal, run_id)

    whole, cut = cli("runs", "--limit", 2), cli("runs", "--limit", 1)
    assert [line.split()[0] for line in whole.stdout.splitlines()] == ["RUN", ids[1], ids[0]]
    assert whole.stderr == ""
    assert ids[0] not in cut.stdout
    assert "--limit" in cut.stderr


def test_stored_text_is_shown_and_not_obeyed(cli, journal):
    finish(journal, "[red]run[/nope]", "[bold]x[/] :smile: \x1b]0;title\x07\nnext")

    assert "[red]run[/nope]" in cli("runs").stdout
    assert r"[bold]x[/] :smile: \x1b]0;title\x07\nnext" in cli("show", "[red]run[/nope]").stdout
    assert "\x1b" not in cli("show", "[red]run[/nope]", "--json").stdout


@pytest.mark.parametrize(
    ("command", "code", "cause"),
    [
        ("show nope", 4, "nope"),
        ("cancel nope", 4, "nope"),
        ("resume nope --app shop:agent", 4, "nope"),
        ("resolve 999 done", 5, "999"),
        ("resolve 99999999999999999999 done", 2, "range"),
        ("resolve {id} approve", 5, "abandon"),
        ("resolve {id} yes", 2, "abandon"),
        ("resolve {id} done --result RF-1", 2, """'"RF-1"'"""),
        ("resolve {id} done --result NaN", 2, "must be JSON"),
        ("resume pay-1 --app shop", 2, "module:name"),
        ("resume pay-1 --app shop.py:agent", 2, "as shop.support"),
        ("resume pay-1 --app nowhere:agent", 2, "no module 'nowhere'"),
        ("resume pay-1 --app shop:agnet", 2, "Its agents: agent, other, down"),
        ("resume pay-1 --app shop:bank", 2, "is a str"),
        ("resume pay-1 --app broken:agent", 2, "broken.py:1: No module named 'absent'"),
        ("resume pay-1 --app shop:other", 5, "RunConflictError"),
        ("runs --journal shop.py", 7, "shop.py"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(cli, pause, journal, tmp_path, command, code, cause):
    (tmp_path / "broken.py").write_text("import absent")
    question = pause(IN_DOUBT)

    result = cli(*command.format(id=question).split(), code=code)

    assert cause in result.stderr
    assert result.stdout == ""
    assert [asked.id for asked in journal.pending()] == [question]


@pytest.mark.parametrize("command", ["runs", "show r", "pending", "resolve 1 done", "resume r --app a:b", "cancel r"])
def test_mistyped_journal_is_not_created(cli, tmp_path, command):
    assert "typo.db" in cli(*command.split(), "--journal", "typo.db", code=7).stderr
    assert list(tmp_path.glob("typo*")) == []


def test_missing_journal_option_names_both_ways_to_give_it(cli, monkeypatch):
    monkeypatch.delenv("DURABLE_AGENT_JOURNAL")
    message = cli("runs", code=2).stderr
    assert "--journal" in message
    assert "DURABLE_AGENT_JOURNAL" in message


def test_closed_pipe_prints_no_error(cli, journal):
    finish(journal, "one")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        done = subprocess.run([sys.executable, "-m", "durable_agent", "runs"], stdout=pipe, stderr=subprocess.PIPE)
    assert done.stderr == b""
