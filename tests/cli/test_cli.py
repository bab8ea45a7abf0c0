import json
import os
import pwd
import re
import runpy
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner
from freezegun import freeze_time
from servers import PASSWORD, free_port
from world import BY_ORDER, PATIENCE, REFUND, Gateway, asked, eventually, run

from durable_agent import Journal, NotAppliedError, RunPausedError, run_durable_sync
from durable_agent.cli import main
from durable_agent.testing import ScriptedModel

APP = '''
import os, time
from durable_agent import Agent, ModelError, ToolContext, tool, workflow
from durable_agent.testing import ScriptedModel, call

def pay(amount: int, ctx: ToolContext) -> str:
    """Pay."""
    with open("ledger", "a") as ledger:
        print(amount, ctx.tenant, ctx.deps, file=ledger)
    if amount == 13:
        raise TimeoutError
    if amount == 9:
        os.kill(os.getpid(), 9)
    while amount == 50 and not os.path.exists("go"):
        time.sleep(0.01)
    return "paid"

def script(request):
    if "DIE" in os.environ:
        os.kill(os.getpid(), 9)
    last = request.messages[-1]["content"]
    return f"Heard: {last}" if request.step else call("pay", amount=int(last))

guarded = tool(needs_approval=lambda args, ctx: args["amount"] > 99)(pay)
agent = Agent(name="payer", model=ScriptedModel(script), tools=[guarded])
other = Agent(name="other", model=ScriptedModel(["Hello."]))
down = Agent(name="payer", model=ScriptedModel([ModelError("The model is down.")] * 2), tools=[pay])
nameless = Agent(model=ScriptedModel(["Hello."] * 2))
bank = "the-bank"
team = [other, agent]

@workflow
async def patient(flow) -> str:
    await flow.wait_for("go")
    return flow.deps
'''
KILLS, IN_DOUBT, WAITS, NEEDS_APPROVAL = 9, 13, 50, 500


@pytest.fixture
def cli(journal, journal_url, tmp_path, monkeypatch):
    """Runs a command from a project's directory, and checks its exit code."""
    (tmp_path / "shop.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("DURABLE_AGENT_JOURNAL", journal_url)

    def invoke(*args, code=0, stdin=None):
        result = CliRunner().invoke(main, [str(arg) for arg in args], stdin, catch_exceptions=False)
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


def paste(cli, output, word, code=0):
    """Run the one printed command that has this word."""
    [line] = [line for line in output.splitlines() if line.lstrip().startswith("durable-agent") and word in line]
    return cli(*shlex.split(line.replace("MODULE:AGENT", "shop:agent"))[1:], code=code).stdout


@contextmanager
def process(*args, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    with subprocess.Popen([sys.executable, "-m", "durable_agent", *map(str, args)], **options) as child:
        try:
            yield child
        finally:
            child.kill()


def crash(run_id, prompt, app="shop:agent", **env):
    with process("run", prompt, "--id", run_id, "--app", app, env=os.environ | env) as child:
        assert child.wait(PATIENCE) == -signal.SIGKILL


def at_a_terminal(*args, typed="", code=0, **env):
    """What a person sees on 80 columns, having typed this."""
    screen, tty = os.openpty()
    env = os.environ | {"COLUMNS": "80", "TERM": "xterm", "NO_COLOR": ""} | env
    with process(*args, stdin=tty, stdout=tty, stderr=tty, env=env) as child, open(screen, "r+b", 0) as terminal:
        os.close(tty)
        terminal.write(typed.encode())
        seen = b""
        with suppress(OSError):  # Linux reports the end of a terminal as an error.
            while chunk := terminal.read(4096):
                seen += chunk
        assert child.wait(PATIENCE) == code, seen
    return seen.decode()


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
    pause(NEEDS_APPROVAL, run_id)
    listed = cli("pending").stdout
    monkeypatch.delenv("DURABLE_AGENT_JOURNAL")
    monkeypatch.setenv("PGPASSWORD", PASSWORD)  # A printed command leaves it out.

    assert paste(cli, paste(cli, listed, " approve "), " resume ") == "Heard: paid\n"
    assert len(ledger()) == 1


@pytest.mark.only_on("postgres")
def test_printed_command_takes_the_password_from_a_url_with_several_hosts(cli, pause, journal_url, monkeypatch):
    pause(NEEDS_APPROVAL)
    monkeypatch.setenv("DURABLE_AGENT_JOURNAL", journal_url.replace("@", f"@127.0.0.1:{free_port()},"))
    listed = cli("pending").stdout
    assert PASSWORD not in listed
    assert "is answered: approve" in paste(cli, listed, " approve ")


def test_resume_keeps_the_tenant_and_thread_and_takes_deps(cli, pause, ledger):
    cli("resolve", pause(NEEDS_APPROVAL, tenant="acme", thread_id="chat"), "approve")
    cli("resume", "pay-1", "--app", "shop:agent", "--deps", "shop:bank")
    assert ledger() == ["500 acme the-bank"]


def test_printed_resume_names_the_deps_of_the_environment(cli, pause, ledger, monkeypatch):
    monkeypatch.setenv("DURABLE_AGENT_DEPS", "shop:bank")
    advice = cli("resolve", pause(NEEDS_APPROVAL, deps="the-bank"), "approve").stdout
    assert "worker --app MODULE:AGENT --deps shop:bank" in cli("status").stdout
    monkeypatch.delenv("DURABLE_AGENT_DEPS")
    paste(cli, advice, " resume ")
    assert ledger() == ["500 None the-bank"]


def test_deps_come_from_the_environment(cli, ledger, monkeypatch):
    monkeypatch.setenv("DURABLE_AGENT_DEPS", "shop:bank")
    cli("run", "5", "--app", "shop:agent")
    assert ledger() == ["5 None the-bank"]


def test_printed_resume_repeats_the_deps_that_were_typed(cli, ledger):
    parked = cli("run", "--app", "shop:patient", "--deps", "shop:bank", "--id", "wait-1", code=9).stderr
    paste(cli, parked, " deliver ")
    assert paste(cli, parked, " resume ") == "the-bank\n"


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
    [listed] = json.loads(cli("pending", "--json").stdout)
    assert (listed["id"], listed["args"], listed["reason"]) == (question, {"amount": 13}, "unknown-outcome")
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
        ("resolve pay-1 done", 2, "durable-agent pending pay-1 --journal"),
        ("runs --status crashed --status failed", 2, "--status was given more than once"),
        ("erase --tenant a --tenant=b --yes", 2, "--tenant was given more than once"),
        ("resolve {id} approve", 5, "abandon"),
        ("resolve {id} yes", 2, "abandon"),
        ("resolve {id} done --result {{id:RF-1}}", 2, "must be JSON"),
        ("resolve {id} done --result=", 2, "--result is empty"),
        ("deliver pay-1 paid --result=", 2, "--result is empty"),
        ('resolve {id} done --result {{"id":1,"id":2}}', 2, "'id' is given 2 times"),
        ("resolve {id} done --result M\udcfcller", 2, "--result is not UTF-8"),
        ("resolve {id} done --message M\udcfcller", 2, "--message is not UTF-8"),
        ("run M\udcfcller --app shop:other", 2, "PROMPT is not UTF-8"),
        ("resolve {id} done --tenant other", 5, "no question"),
        ("show pay1", 4, "Did you mean 'pay-1'"),
        ("resume --app shop:agent", 2, "--all"),
        ("resume pay-1 --app MODULE:AGENT", 2, "your own agent"),
        ("run 5 --app shop:team", 2, "--agent: 'other', 'payer'"),
        ("erase --yes", 2, "what to erase"),
        ("prune --older-than 2999-01-01 --yes", 2, "future"),
        ("export pay-1 -o shop.py", 2, "new file"),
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
@pytest.mark.only_on("sqlite")
def test_bad_input_names_its_cause_and_changes_nothing(cli, pause, journal, tmp_path, command, code, cause):
    (tmp_path / "broken.py").write_text("import absent")
    question = pause(IN_DOUBT)

    result = cli(*command.format(id=question).split(), code=code)

    assert cause in result.stderr
    assert result.stdout == ""
    error = json.loads(cli(*command.format(id=question).split(), "--json", code=code).stdout)["error"]
    assert error["exit_code"] == code
    assert cause in error["message"] or cause == error["type"]
    assert [left.id for left in journal.pending()] == [question]


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("command", ["status", "runs", "show r", "resolve 1 done", "resume r --app a:b", "migrate"])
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
    assert (done.stderr, done.returncode) == (b"", 141)


sqlite_only = pytest.mark.only_on("sqlite")


def test_status_leads_from_a_crash_to_a_quiet_journal(cli, ledger, monkeypatch):
    monkeypatch.setenv("DURABLE_AGENT_APP", "shop:team")
    crash("pay-1", KILLS)

    seen = cli("status", code=3).stdout
    assert "1 effect whose process died" in seen
    paste(cli, seen, " resume ", code=3)
    evidence = paste(cli, cli("status", code=3).stdout, " resolve ", code=3)
    paste(cli, paste(cli, evidence, " done "), " resume ")

    assert cli("status").stdout == "1 completed\n\nNothing needs a person.\n"
    assert len(ledger()) == 1
    assert re.search(
        r"resumed +after a crash.*paused.*decision +done by \w+.*completed", cli("show", "pay-1").stdout, re.S
    )


@sqlite_only
def test_status_stays_short_and_counts_a_failure_that_no_worker_retries(cli, pause):
    for n in range(12):
        pause(NEEDS_APPROVAL, f"pay-{n}", tenant="acme")
    cli("run", "1", "--app", "shop:down", code=1)

    seen = cli("status", code=3).stdout
    assert len(seen.splitlines()) < 20
    assert "And 9 more" in seen
    concerns = json.loads(cli("--json", "status", code=3).stdout)["concerns"]
    assert {concern["kind"]: concern["count"] for concern in concerns} == {"questions": 12, "failed": 1}
    cli("status", "--tenant", "other")


@sqlite_only
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_worker_lets_its_effect_finish_and_status_calls_that_healthy(cli, journal, ledger, tmp_path, stop):
    crash("pay-1", WAITS, DIE="1")
    with process("worker", "--app", "shop:team", "--json") as worker:
        eventually(ledger)
        assert json.loads(cli("status", "--json").stdout)["healthy"]["effects_in_flight"] == 1
        worker.send_signal(stop)
        next(line for line in worker.stdout if "Stopping" in json.loads(line)["message"])
        (tmp_path / "go").touch()
        assert worker.wait(PATIENCE) == 0

    assert [entry.category for entry in journal.timeline("pay-1") if entry.tool] == ["ok"]
    assert len(ledger()) == 1
    cli("status")


@sqlite_only
def test_resume_all_goes_on_past_runs_that_pause_or_fail(cli, ledger):
    for run_id, prompt in [("pauses", NEEDS_APPROVAL), ("fails", "not a number"), ("ends", 5)]:
        crash(run_id, prompt, DIE="1")

    assert "3 skipped" in cli("resume", "--all", "--app", "shop:other", code=5).stdout
    ended = json.loads(cli("resume", "--all", "--app", "shop:team", "--json", code=1).stdout)["runs"]

    assert [run["outcome"] for run in ended] == ["paused", "failed", "completed"]
    assert len(ledger()) == 1
    assert cli("resume", "--all", "--app", "shop:team").stdout == "No run is crashed.\n"


@sqlite_only
def test_run_under_one_id_pays_once(cli, ledger):
    command = "run", "5", "--app", "shop:team", "--agent", "payer", "--id", "one", "--tenant", "acme"
    first = cli(*command)
    assert (first.stdout, "Action" in first.stderr) == ("Heard: paid\n", True)
    assert json.loads(cli(*command, "--json").stdout)["output"] == "Heard: paid"
    assert ledger() == ["5 acme None"]


@sqlite_only
def test_follow_outlasts_a_pause_and_ends_with_the_run(cli, pause):
    question = pause(NEEDS_APPROVAL)
    with process("show", "pay-1", "--follow") as follower:
        next(line for line in follower.stdout if " approve " in line)
        cli("resolve", question, "approve")
        cli("resume", "pay-1", "--app", "shop:agent")
        assert follower.stdout.read().count("Heard: paid") == 1
        assert follower.wait(PATIENCE) == 0
    assert json.loads(cli("show", "pay-1", "-f", "--json").stdout.splitlines()[-1])["type"] == "completed"


@sqlite_only
def test_resolve_shows_the_evidence_and_asks_until_it_is_answered(cli, pause, journal):
    question = pause(IN_DOUBT)
    key = journal.pending()[0].idempotency_key

    assert key in at_a_terminal("resolve", question, typed="\ny\ndone\n{oops\nRF-1\n")

    assert journal.evidence(question).decided_by == pwd.getpwuid(os.getuid()).pw_name
    assert cli("resume", "pay-1", "--app", "shop:agent").stdout == "Heard: RF-1\n"


@sqlite_only
@pytest.mark.parametrize(
    ("typed", "value"),
    [
        *[("RF-1", "RF-1"), ('"RF-1"', "RF-1"), ("42", 42), ("007", "007"), ("12e45", "12e45"), ("49.90", "49.90")],
        ("0.123456789012345678", "0.123456789012345678"),
        ('{"eth": 0.123456789012345678, "fee": 0.10}', {"eth": "0.123456789012345678", "fee": 0.1}),
        ("[9007199254740993.0, 1e-400, 9007199254740993]", ["9007199254740993.0", "1e-400", 9007199254740993]),
        ('\ufeff{"id": 1}', {"id": 1}),
        ('""', ""),
    ],
)
def test_result_is_taken_as_it_was_typed(cli, pause, typed, value):
    cli("resolve", pause(IN_DOUBT), "done", "--result", typed)
    assert json.loads(cli("resume", "pay-1", "--app", "shop:agent", "--json").stdout)["calls"][0]["result"] == value


@sqlite_only
@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_prompt_on_stdin_is_read_as_utf8_whatever_the_locale(cli, journal, encoding, end):
    options = {"stdin": subprocess.PIPE, "text": False, "env": os.environ | {"PYTHONIOENCODING": "latin-1"}}
    with process("run", "-", "--app", "shop:other", "--id", "piped", **options) as child:
        assert child.communicate(f"Send 12 € to Søren.{end}".encode(encoding))[0] == b"Hello.\n"
    assert journal.timeline("piped")[0].content == "Send 12 € to Søren.\n"


@sqlite_only
@pytest.mark.parametrize(
    ("prompt", "encoding", "fault"),
    [("Hi.\nSend 12 €.", "cp1252", "line 2"), ("Send 12 €.", "utf-16", "line 1"), ("Send $12.", "utf-16-le", "NUL")],
)
def test_prompt_in_another_encoding_starts_no_run(cli, journal, prompt, encoding, fault):
    refusal = cli("run", "-", "--app", "shop:other", stdin=prompt.encode(encoding), code=2).stderr
    assert fault in refusal and "iconv" in refusal
    assert journal.runs() == []


@sqlite_only
@pytest.mark.parametrize("zone", ["UTC0", "CET-1CEST,M3.5.0,M10.5.0/3", "<+0545>-5:45", "<-03>3"])
@pytest.mark.parametrize("month", [1, 7])
def test_output_of_date_is_taken_in_the_zone_of_the_machine(cli, zone, month):
    seconds = datetime(2026, month, 2, 15, tzinfo=UTC).timestamp()
    env = os.environ | {"TZ": zone, "LC_ALL": "C"}
    program = f"import time; print(time.strftime('%a %b %e %H:%M:%S %Z %Y', time.localtime({seconds})))"
    printed = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
    with process("runs", "--since", printed, env=env) as child:
        assert f"since 2026-{month:02}-02 15:00:00 UTC" in child.communicate()[1]


@sqlite_only
def test_times_are_taken_as_people_type_them_or_refused_with_the_reason(cli, monkeypatch):
    monkeypatch.setattr("time.tzname", ("UTC", "UTC"))  # On a machine in Chicago, CST would be known.
    taken = {
        "2026-12-05 12:00": ["30d", "30 days", "30 Days ago", "720h", "4w 2d"],
        "2027-01-04 10:30": ["1h30m", "90min", "1.5 hours", "today 10:30"],
        "2027-01-03 00:00": ["yesterday", "2027-01-03 UTC", "2027-01-03", "2027/1/3", "3 Jan 2027", "January 3, 2027"],
        "2027-01-02 15:00": [
            "2027-01-02 15:00",
            "2027-01-02T15:00:00Z",
            "2027-01-02 3:00 pm UTC",
            "2027-01-02 16:00+01:00",
            "2027-01-02 3pm",
            "2027-01-02 3 p.m.",
            "2027-01-02 4:00 pm+01:00",
            "Sat 02 Jan 2027 03:00:00 PM UTC",
            "Sat, 02 Jan 2027 10:00:00 -0500",
            "Jan 2nd, 2027 at 4pm GMT+1",
            "2027-01-02 16:00 UTC +01:00",
            "20270102T150000Z",
        ],
        "2027-01-03 15:00": ["yesterday 3pm", "3pm yesterday"],
        "2026-12-31 00:00": ["31.12.2026", "12/31/2026", "31-Dec-2026"],
        "2027-01-01 00:00": ["01/01/2027"],
    }
    refused = {
        "01/02/2027": "day or the month",
        "1.2.2027 15:00": "2027-01-02 or 2027-02-01",
        "31.12.26": "four digits",
        "2 Jan": "four digits",
        "Jan 2027": "which day",
        "monday": "which day",
        "3pm": "which day",
        "2027-13-01": "month must be",
        "2027-01-02 15:00 XYZ+1": "not unique",
        "1m": "minutes or months",
        "6 months": "differ in length",
        "90": "no unit",
        "15:00": "which day",
        "2027-01-02 15:00 CST": "not unique",
        "2027-02-30": "out of range",
        "9" * 20 + "d": "out of range",
        "": "neither",
    }
    with freeze_time("2027-01-04 12:00"):
        for meant, spellings in taken.items():
            for typed in spellings:
                assert f"since {meant}:00 UTC" in cli("runs", "--since", typed).stderr, typed
        assert "before 2027-01-04 00:00:00 UTC" in cli("runs", "--until", "yesterday").stderr
        assert "before 2027-01-03 00:00:00 UTC" in cli("runs", "--until", "yesterday 12am").stderr
    for typed, why in refused.items():
        assert why in cli("runs", "--since", typed, code=2).stderr


def test_next_page_keeps_the_filters(cli, pause, journal):
    pause(NEEDS_APPROVAL, "first", tenant="acme")
    pause(NEEDS_APPROVAL, "foreign")
    cli("run", "5", "--app", "shop:agent", "--tenant", "acme")
    pause(NEEDS_APPROVAL, "last", tenant="acme")

    page = cli(*shlex.split("runs --status paused --tenant acme --tool pay --since 1h --limit 1 --json"))

    assert [run["run_id"] for run in json.loads(page.stdout)] == ["last"]
    assert [run["run_id"] for run in json.loads(paste(cli, page.stderr, " runs "))] == ["first"]


@sqlite_only
def test_show_draws_attempts_backoff_and_duplicates(cli, journal):
    run(journal, [Gateway().refund_tool(before=[NotAppliedError("no route")], **BY_ORDER)], REFUND, REFUND)
    assert re.search("2 attempts.*no route.*backoff.*duplicate.*repeats call 3", cli("show", "run").stdout, re.S)
    exported = json.loads(cli("export", "run").stdout)["attempts"]
    assert [(each["call"], each["number"], each["ending"]) for each in exported] == [
        (3, 1, "failed"),
        (3, 2, "returned"),
    ]


@pytest.mark.parametrize("command", ["prune --older-than 0s", "erase run", "release run 3"])
def test_destructive_commands_act_only_when_told_to(cli, journal, command):
    run(journal, [Gateway().refund_tool(**BY_ORDER)], REFUND)

    def changed():
        return bool(journal.run("run").removed or journal.releases())

    assert "This would" in cli(*command.split(), code=8).stdout
    assert json.loads(cli(*command.split(), "--json", code=8).stdout)["error"]["plan"]
    cli(*command.split(), "--dry-run", "--yes")
    assert not changed()
    assert json.loads(cli(*command.split(), "--yes", "--json").stdout)["done"]
    assert changed()


@sqlite_only
def test_terminal_is_asked_to_confirm_and_gets_colour_unless_it_declines(cli, journal):
    finish(journal, "one")
    assert "\x1b[" in at_a_terminal("runs")
    assert "\x1b" not in at_a_terminal("runs", NO_COLOR="1")
    at_a_terminal("erase", "one", typed="\n", code=8)
    assert not journal.run("one").removed
    at_a_terminal("erase", "one", typed="y\n")
    assert journal.run("one").removed


def test_backup_export_and_migrate(cli, journal, tmp_path):
    finish(journal, "one")
    cli("export", "one", "-o", "one.json")
    assert (tmp_path / "one.json").stat().st_mode & 0o077 == 0
    assert json.loads((tmp_path / "one.json").read_text())["timeline"][-1]["content"] == "Hello."
    assert "up to date" in cli("migrate").stdout
    with Journal(json.loads(cli("backup", "copy.db", "--json").stdout)["path"], create=False) as copy:
        assert copy.run("one").status == "completed"


@sqlite_only
def test_shell_completes_run_ids(cli, journal):
    finish(journal, "refund-1")
    assert "_DURABLE_AGENT_COMPLETE" in cli("completion", "zsh").stdout
    env = {"_DURABLE_AGENT_COMPLETE": "bash_complete", "COMP_WORDS": "durable-agent show ref", "COMP_CWORD": "2"}
    assert CliRunner().invoke(main, prog_name="durable-agent", env=env).stdout == "plain,refund-1\n"


@sqlite_only
def test_reading_imports_neither_the_engine_nor_the_app(cli, monkeypatch):
    monkeypatch.setenv("DURABLE_AGENT_APP", "shop:agent")
    with process("status", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}) as child:
        imported = {line.split()[-1] for line in child.communicate()[1].splitlines()}
    assert "click" in imported
    assert not imported & {"durable_agent.engine", "rich", "pydantic", "sqlalchemy", "shop", "starlette", "dateutil"}


@sqlite_only
def test_answered_run_needs_a_person_only_if_no_worker_could_take_it(cli, pause, journal):
    cli("resolve", pause(NEEDS_APPROVAL), "approve")
    assert "1 run for a worker to take" in cli("status").stdout
    cli("resolve", asked(journal, [Gateway().refund_tool(needs_approval=True)], REFUND).id, "approve")
    assert "durable-agent resume run " in cli("status", code=3).stdout


@sqlite_only
@pytest.mark.parametrize("command", ["resume pay-1", f"run {NEEDS_APPROVAL} --id pay-1"])
@pytest.mark.parametrize(("app", "named"), [("nameless", "one without a name"), ("other", "'other'")])
def test_named_run_goes_only_to_the_agent_of_its_name(cli, pause, ledger, command, app, named):
    cli("resolve", pause(NEEDS_APPROVAL), "approve")

    refusal = cli(*command.split(), "--app", f"shop:{app}", code=5).stderr

    assert "'payer'" in refusal
    assert named in refusal
    assert cli(*command.split(), "--app", "shop:agent").stdout == "Heard: paid\n"
    assert len(ledger()) == 1


@sqlite_only
@pytest.mark.parametrize("command", ["status", "runs", "pending", "resume --all --app shop:agent"])
def test_mistyped_tenant_gets_no_all_clear(cli, pause, command):
    pause(NEEDS_APPROVAL, tenant="acme")
    assert cli(*command.split(), "--tenant", "acm").stdout == "Tenant 'acm' has no runs. Check the name.\n"


@sqlite_only
@pytest.mark.parametrize("command", [f"run {WAITS} --id pay-1", "resume pay-1", "resume --all"])
def test_sigterm_lets_the_effect_in_flight_finish_even_if_repeated(cli, journal, ledger, tmp_path, command):
    if command.startswith("resume"):
        crash("pay-1", WAITS, DIE="1")
    with process(*command.split(), "--app", "shop:agent") as child:
        eventually(ledger)
        child.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            child.wait(0.2)
        child.terminate()
        (tmp_path / "go").touch()
        assert child.wait(PATIENCE) == 143

    assert [entry.category for entry in journal.timeline("pay-1") if entry.tool] == ["ok"]
    assert journal.run("pay-1").status == "crashed"
    assert cli("resume", "pay-1", "--app", "shop:agent").stdout == "Heard: paid\n"
    assert len(ledger()) == 1
