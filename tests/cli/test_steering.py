"""`send`, `calls`, and `resolve` with other arguments, with input and for many questions."""

import asyncio
import json
import re
import runpy
import shlex
from decimal import Decimal

import pytest
from click.testing import CliRunner
from test_cli import (  # noqa: F401
    IN_DOUBT,
    KILLS,
    NEEDS_APPROVAL,
    at_a_terminal,
    cli,
    crash,
    ledger,
    paste,
    pause,
    sqlite_only,
)
from world import BY_ORDER, REFUND, Gateway, run

from durable_agent import DecisionError, RunPausedError, Worker, ask_user, run_durable_sync, wording
from durable_agent.cli import main
from durable_agent.testing import ScriptedModel, call

# ruff: noqa: F811

APP = "--app", "shop:agent"


def question_in(journal, tools, *replies, **options):
    with pytest.raises(RunPausedError) as paused:
        run(journal, tools, *replies, **options)
    return paused.value.pending[0].id


def outcomes(result):
    return {item["id"]: item["outcome"] for item in json.loads(result.stdout)["questions"]}


def open_ids(journal):
    return [question.id for question in journal.pending()]


def test_message_stops_a_call_that_awaits_approval_and_is_sent_once(cli, pause, journal, ledger):
    pause(NEEDS_APPROVAL)
    cli("send", "pay-1", "-", "--id", "m1", stdin="\ufeffSTOP,\r\nwrong dates".encode())
    assert "was not added" in cli("send", "pay-1", "STOP", "--id", "m1").stdout

    assert cli("resume", "pay-1", *APP).stdout == "Heard: STOP,\nwrong dates\n"
    assert ledger() == []
    shown = cli("show", "pay-1").stdout
    assert re.findall(r"\d  message +(.*)", shown) == [r"STOP,\nwrong dates"]
    assert re.search(r"\d\d:\d\d:\d\d  not-run ", shown)
    assert "is completed, so the message was not sent" in cli("send", "pay-1", "More.", code=5).stderr


@sqlite_only
@pytest.mark.anyio
async def test_doubt_shows_the_prompt_and_what_the_user_has_said_since(cli, pause, journal):
    question = await asyncio.to_thread(pause, IN_DOUBT, thread_id="chat")
    async with Worker(journal, [runpy.run_path("shop.py")["agent"]]) as worker:
        await worker.start("payer", run_id="next", prompt="Wrong dates!", thread_id="chat")
    cli("send", "pay-1", "Never mind.")

    shown = cli("resolve", question, code=3).stdout
    assert re.search(r"prompt +13\n.*later +Wrong dates!.*message +Never mind\.", shown, re.S)
    assert "Wrong dates!" in cli("pending").stdout


def test_only_args_change_what_is_paid(cli, pause, ledger):
    worded = cli("resolve", pause(2000), "approve", "--message", "OK but only 1500")
    assert "Only --args changes what runs" in worded.stderr
    assert 'approved pay {"amount":2000}' in worded.stdout

    question = pause(3000, "edited")
    assert cli("resolve", question, "approve", "--args", '\ufeff{"amount": 1500}\r\n').stderr == ""
    cli("resume", "edited", *APP)

    assert ledger() == ["1500 None None"]
    assert re.search(r'pay {"amount":1500}\n.*changed it from {"amount":3000}', cli("show", "edited").stdout)
    assert re.search(r'was +pay {"amount":3000}', cli("resolve", question).stdout)
    [paid] = [entry for entry in json.loads(cli("export", "edited").stdout)["timeline"] if entry["tool"]]
    assert (paid["args"], paid["proposed_args"]) == ({"amount": 1500}, {"amount": 3000})


@sqlite_only
def test_bad_input_is_refused_with_its_reason_and_answers_nothing(cli, pause, journal):
    asked = [pause(NEEDS_APPROVAL), pause(NEEDS_APPROVAL, "pay-2")]
    for words, code, cause in [
        (["1", "approve", "--args", "{\u201camount\u201d: 15}"], 2, "curly quote"),
        (["1", "approve", "--args", '\u2018{"amount": 15}\u2019'], 2, "curly quote"),
        (["1", "approve", "--args", "{'amount': 15}"], 2, "single quote"),
        (["1", "approve", "--args", '{"amount":\xa015}'], 2, "U+00A0"),
        (["1", "approve", "--args", '{"amount": 1,500}'], 2, '{"amount": 1,500}'),
        (["1", "approve", "--args", '{"amount": 1, "amount": 2}'], 2, "2 times"),
        (["1", "approve", "--args", "15"], 2, "JSON object"),
        (["1", "approve", "--args", ""], 2, "is empty"),
        (["1", "approve", "--args", '{"amuont": 15}'], 8, "leaves out 'amount'"),
        (["1", "deny", "--args", '{"amount": 15}'], 2, "goes with approve"),
        (["1@stale", "approve"], 5, "has changed"),
        (["1", "2", "approve", "--yes", "--args", '{"amount": 15}'], 2, "one question"),
        (["--all", "done", "--yes", "--result", "RF-1"], 2, "one question"),
        (["--all", "approve", "--yes", "--search", " "], 2, "--search is empty"),
        (["1", "approve", "--yes", "--tool", "pay"], 2, "either"),
        (["approve", "--yes"], 2, "either"),
        (["1", "2", "--yes"], 2, "Give a DECISION"),
        (["1,2", "approve", "--yes"], 2, "spaces between"),
        (["1", "approve", "2", "deny", "--yes"], 2, "one decision"),
        (["1", "2", "approve"], 8, "--yes"),
    ]:
        assert cause in cli("resolve", *words, code=code).stderr, words
    assert "is empty" in cli("send", "pay-1", "-", stdin=b"\n", code=2).stderr
    assert "Did you mean 'pay-1'" in cli("send", "pay1", "Stop.", code=4).stderr
    cli("send", "pay-1", "Stop.", "--tenant", "other", code=4)
    assert "order-7:3" in cli("calls", "--before", "pay-1", code=2).stderr
    assert open_ids(journal) == asked


@sqlite_only
def test_dialogue_edits_a_call_and_asks_again_after_bad_json(cli, pause, ledger):
    seen = at_a_terminal("resolve", pause(2000), typed="edit\n{'amount': 1500}\n{\"amount\": 1500}\n")
    assert "single quote" in " ".join(seen.split())
    cli("resume", "pay-1", *APP)
    assert ledger() == ["1500 None None"]


@sqlite_only
def test_dialogue_warns_before_it_approves_with_a_message(cli, pause, journal):
    question = pause(2000)
    assert "--args" in at_a_terminal("resolve", question, "--message", "only 1500", typed="approve\nn\n", code=8)
    assert open_ids(journal) == [question]


@sqlite_only
@pytest.mark.parametrize("in_dialogue", [False, True])
def test_tools_question_is_shown_and_answered(cli, journal, in_dialogue):
    question = question_in(journal, [ask_user], call("ask_user", question="Which\r\norder?"))
    listed = cli("pending", "--reason", "input").stdout
    assert r"asks     Which\norder?" in listed
    paste(cli, listed, " answer ", code=2)  # Its placeholder is no answer.

    if in_dialogue:
        at_a_terminal("resolve", question, typed="\nThe blue one\n")
    else:
        cli("resolve", question, "answer", "--result", "The blue one")

    assert journal.evidence(question).call.content == "The blue one"
    assert "Answer: The blue one" in cli("resolve", question).stdout
    assert re.search(r"decision +answer by \w+ on call 3, ask_user", cli("show", "run").stdout)


def test_one_refusal_does_not_stop_the_rest(cli, pause, journal):
    doubt, first, second = pause(IN_DOUBT), pause(NEEDS_APPROVAL, "a"), pause(NEEDS_APPROVAL, "b")
    cli("resolve", second, "deny")

    done = cli("resolve", "deny", doubt, 999, first, second, "--yes", "--json", code=5)

    assert outcomes(done) == {doubt: "refused", 999: "refused", first: "answered", second: "unchanged"}
    assert open_ids(journal) == [doubt]


def test_dry_run_prints_a_command_that_answers_only_what_it_listed(cli, pause, journal):
    other, *shown = [pause(200 + n, f"pay-{n}", tenant="acme" if n else "other") for n in range(3)]
    listed = cli("resolve", "--tool", "PAY", "deny", "--tenant", "acme", "--note", "it's late", "--dry-run").stdout
    assert re.findall(r'"amount":(\d+)', listed) == ["201", "202"]
    assert open_ids(journal) == [other, *shown]
    late = pause(NEEDS_APPROVAL, "late", tenant="acme")

    assert "2 answered" in paste(cli, listed, " resolve ")

    assert open_ids(journal) == [other, late]
    assert "Note: it's late" in cli("resolve", shown[0]).stdout
    assert outcomes(cli("resolve", f"{late}@stale", "deny", "-y", "--json", code=5)) == {late: "refused"}
    assert outcomes(cli("resolve", other, "deny", "-y", "--json", "--tenant", "acme", code=5)) == {other: "refused"}


@sqlite_only
def test_what_happens_while_a_person_reads_the_list_is_not_answered(cli, pause, journal, monkeypatch):
    taken, shown = pause(NEEDS_APPROVAL), pause(NEEDS_APPROVAL, "pay-2")
    assert '"amount":500' in at_a_terminal("resolve", "--all", "approve", typed="\n", code=8)
    late = []

    def think_it_over(text):
        journal.resolve(taken, "deny")
        late.append(pause(NEEDS_APPROVAL, "late"))
        return True

    monkeypatch.setattr("durable_agent.cli.confirming.can_ask", lambda: True)
    monkeypatch.setattr("click.confirm", think_it_over)
    assert "1 refused, 1 answered" in cli("resolve", "--all", "approve", code=5).stdout
    assert [journal.evidence(each).decision for each in (taken, shown, *late)] == ["deny", "approve", None]


@sqlite_only
def test_filter_approves_a_repeat_only_if_told_to(cli, pause, journal):
    refund = Gateway().refund_tool()
    repeat = question_in(journal, [refund], REFUND, REFUND)
    doubt, plain = pause(IN_DOUBT), pause(NEEDS_APPROVAL, "plain")

    done = cli("resolve", "--all", "approve", "--yes", "--json")
    assert outcomes(done) == {repeat: "left", doubt: "left", plain: "answered"}
    assert outcomes(cli("resolve", "--reason", "repeat", "approve", "--yes", "--json")) == {repeat: "answered"}


def test_pages_of_calls_and_questions_keep_their_filters(cli, pause, journal):
    for run_id, amount in [("-a:1", 501), ("b", 700), ("c", 502)]:
        pause(amount, run_id)
    for name in ("calls", "pending"):
        first = cli(name, "--search", "50", "--tool", "pay", "--since", "1h", "--limit", 1, "--json")
        second = cli(*shlex.split(first.stderr.splitlines()[-1])[1:])
        assert {each["run_id"] for page in (first, second) for each in json.loads(page.stdout)} == {"-a:1", "c"}
        assert second.stderr == ""


@sqlite_only
def test_calls_tells_a_duplicate_from_a_second_refund(cli, journal):
    run(journal, [Gateway().refund_tool(**BY_ORDER)], REFUND, REFUND, "done")

    def statuses(*filters):
        return [line.split()[2] for line in cli("calls", *filters).stdout.splitlines()[1:]]

    assert statuses() == ["duplicate", "ok"]
    assert statuses("--no-duplicate", "--category", "ok") == ["ok"]
    assert statuses("--duplicate", "--run", "run", "--newest-runs", 1) == ["duplicate"]
    assert "No call matches" in cli("calls", "--failed-attempt").stdout
    assert "repeats call 3" in at_a_terminal("calls")


@sqlite_only
def test_call_reads_as_what_has_become_of_it(cli, journal):
    crash("killed", KILLS)
    question_in(journal, [ask_user], call("ask_user", question="Which?"))
    cli("cancel", "run")

    assert re.findall(r" 3 +(\S+)", cli("calls").stdout) == ["cancelled", "cut-off"]
    assert re.search(r"cut-off +pay", cli("show", "killed").stdout)


@sqlite_only
def test_imported_history_is_shown_and_exported(cli, journal):
    history = [{"role": "user", "content": "My order\r\nis late."}, {"role": "assistant", "content": "Sorry."}]
    run_durable_sync(run_id="run", journal=journal, model=ScriptedModel(["Hi."]), prompt="Well?", history=history)

    assert "user: My order\\nis late.\n  assistant: Sorry.\n" in cli("show", "run").stdout
    assert json.loads(cli("export", "run").stdout)["history"] == history


@sqlite_only
def test_tab_completes_decisions_questions_and_names(cli, pause, monkeypatch):
    pause(NEEDS_APPROVAL)
    monkeypatch.setenv("_DURABLE_AGENT_COMPLETE", "bash_complete")
    lines = {"resolve 1 app": "approve", "resolve 1": "1", "calls --tool p": "pay", "send p": "pay-1"}
    for line, word in lines.items():
        monkeypatch.setenv("COMP_WORDS", f"durable-agent {line}")
        monkeypatch.setenv("COMP_CWORD", str(len(line.split())))
        assert CliRunner().invoke(main, prog_name="durable-agent").stdout == f"plain,{word}\n"


def test_small_cost_does_not_read_as_free():
    amounts = {"0": "$0.00", "0.060": "$0.06", "0.00001234": "$0.0000123", "0.9999": "$1.00", "1234.5": "$1,234.50"}
    assert {amount: wording.dollars(Decimal(amount)) for amount in amounts} == amounts


@pytest.mark.parametrize("how", ["a later run", "a message", "a message to a later run"])
def test_what_the_user_writes_after_a_question_was_shown_voids_the_answer(cli, journal, how):
    gateway = Gateway()
    question_in(journal, [gateway.refund_tool(after=[TimeoutError()])], REFUND, thread_id="chat")
    if how == "a message to a later run":
        question_in(journal, [ask_user], call("ask_user", question="Sure?"), run_id="later", thread_id="chat")
    [shown] = journal.pending("run")
    run(journal, run_id="elsewhere", thread_id="chat", tenant="south")
    assert journal.pending("run")[0].version == shown.version
    if how == "a later run":
        run(journal, run_id="later", thread_id="chat", prompt="STOP, do not refund")
    else:
        journal.send("run" if how == "a message" else "later", "STOP, do not refund")

    with pytest.raises(DecisionError, match="has written again"):
        journal.resolve(shown.id, "retry", version=shown.version)
    assert "has written again" in cli("resolve", f"{shown.id}@{shown.version}", "retry", code=5).stderr
    assert re.search(r"later +(STOP|1 other message)", cli("pending", "run").stdout)
    [now] = journal.pending("run")
    assert now.later_messages == shown.later_messages + 1
    cli("resolve", f"{now.id}@{now.version}", "done")
