"""`durable-agent replay`, and the files of `export` that it and `replay(file=...)` read."""

import asyncio
import json
import sys
from datetime import timedelta
from decimal import Decimal
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from replaying import LOOK, MAIL, REFUND, Shop, record, said, told

from durable_agent import (
    Agent,
    InvalidInputError,
    ModelError,
    Reply,
    RunConflictError,
    RunNotFoundError,
    Usage,
    workflow,
)
from durable_agent.cli import main
from durable_agent.testing import ScriptedModel, call

quick = pytest.mark.only_on("sqlite")


@pytest.fixture
def cli(journal_url, monkeypatch):
    def invoke(*words, app=None):
        monkeypatch.setitem(sys.modules, "replayed", SimpleNamespace(app=app))
        monkeypatch.setattr(sys, "path", sys.path.copy())
        env = {"DURABLE_AGENT_JOURNAL": None if "--file" in words else journal_url, "DURABLE_AGENT_APP": "replayed:app"}
        return CliRunner().invoke(main, list(map(str, words)), env=env)

    return invoke


def mailer(**otherwise):
    """It mails whoever the prompt names, or what `otherwise` has for that name."""

    def script(request):
        to = request.messages[0]["content"]
        line = "done" if request.step else otherwise.get(to, call("mail", to=to))
        priced = {"usage": Usage(100, 10, 0, Decimal("0.01"))}
        return (
            Reply(line, **priced)
            if request.step
            else line
            if isinstance(line, Exception)
            else Reply(calls=[line], **priced)
        )

    return Agent(name="mailer", model=ScriptedModel(script), tools=Shop().tools)


def test_it_prints_what_changed_with_totals_and_cost(journal, cli):
    for name in ("ann", "bob", "cy"):
        record(mailer(), journal, name, prompt=name, tenant="acme" if name == "cy" else None)
    record(Shop().agent("done"), journal, "other")
    same = cli("replay", app=mailer())
    assert (same.exit_code, same.stderr) == (0, "Left out: 1 run of other agents.\n")
    now = mailer(bob=call("mail", to="\x1b[2Jeve"))
    changed = cli("replay", "--since", "1h", app=now)
    assert (changed.exit_code, changed.stdout.splitlines()) == (
        3,
        [
            "changed  bob",
            '         altered mail: to was "bob" and is "\\u001b[2Jeve"',
            "3 runs: 2 same, 1 changed, 0 failed.",
            "The replay: cost $0.06, tokens 600 in, 60 out.",
            "The recorded runs: cost $0.06, tokens 600 in, 60 out.",
        ],
    )
    narrowed = (["ann", "cy"], ["--tenant", "acme"], ["--limit", 1], ["--search", "ann"])
    assert [cli("replay", *words, app=now).exit_code for words in narrowed] == [0] * 4


def test_one_failure_stops_no_other_run(journal, cli):
    record(mailer(), journal, "old", prompt="old")
    journal.prune(older_than=timedelta(0))
    for name in ("ann", "bob"):
        record(mailer(), journal, name, prompt=name)
    done = cli("replay", "ann", "old", "typo", "bob", "--json", app=mailer(ann=ModelError("down")))
    found = json.loads(done.stdout)
    assert (done.exit_code > 0, found["totals"]["same"], found["totals"]["failed"]) == (True, 1, 3)
    assert {each["run_id"]: each["error"] for each in found["replays"]} == {"ann": "ModelError: down", "bob": None}
    refused = {each["run"]: each["error"]["message"] for each in found["refused"]}
    assert ("pruned" in refused["old"], "no run" in refused["typo"]) == (True, True)


@quick
def test_replaying_nothing_is_a_failure(journal, cli):
    record(mailer(), journal, prompt="ann")
    misses = (["--status", "failed"], ["--tenant", "nobody"], ["run", "--limit", 1], ["--file"], ["--thread", ""])
    assert [cli("replay", *words, app=mailer()).exit_code for words in misses] == [4, 4, 2, 2, 2]


@quick
def test_as_many_runs_as_asked_are_replayed_at_once(journal, cli):
    together = asyncio.Barrier(3)

    async def meet(request):
        await asyncio.wait_for(together.wait(), 30)
        return "done"

    for n in range(6):
        record(Agent(model=ScriptedModel(["done"])), journal, f"run-{n}")
    assert cli("replay", "--concurrency", 3, app=Agent(model=ScriptedModel(meet))).exit_code == 0


@pytest.fixture
def exported(cli, tmp_path):
    def export(run_id="run"):
        (path := tmp_path / f"{run_id}.json").write_text(cli("export", run_id).stdout)
        return path

    return export


def test_a_file_holds_the_thread_and_the_sub_agents_and_no_secret(journal, cli, exported):
    shop = Shop()

    def boss(amount=40):
        child = shop.agent(LOOK, call("refund", order="A", amount=amount, password="hunter2"), "paid", name="billing")
        return shop.agent(call("billing", prompt="Go."), "done", tools=[child.as_tool()])

    first = shop.agent(call("refund", order="B", amount=1, password="swordfish"), "Done.")
    record(first, journal, "first", thread_id="chat", prompt="My password is swordfish.")
    record(then := boss(), journal, thread_id="chat")
    path = exported()
    result = (now := boss()).replay_sync(file=path)
    assert (said(result), result.unrecorded_reads, result.recorded_output) == ([], 0, "done")
    assert told(now) == [text.replace("swordfish", "[redacted]") for text in told(then)]
    assert ("hunter2" in path.read_text(), "swordfish" in path.read_text()) == (False, False)
    assert str(boss(41).replay_sync(file=path)).splitlines() == [
        "Run 'run' replays as changed.",
        "  altered refund in billing: amount was 40 and is 41",
    ]
    assert [cli("replay", "--file", path, app=boss(amount)).exit_code for amount in (40, 41)] == [0, 3]


@quick
def test_the_secret_of_a_workflow_is_in_no_file_and_no_result(journal, exported):
    def log_in(who: str, code: str):
        return f"{who} used {code}"

    @workflow
    async def job(flow, password: str):
        return await flow.call("log-in", log_in, who="ann", code=password)

    record(job, journal, args={"password": "hunter2"})
    results = job.replay_sync(file=(path := exported())), job.replay_sync(run_id="run", journal=journal)
    assert (list(map(said, results)), "hunter2" in f"{results}{path.read_text()}") == ([[], []], False)


@quick
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_is_read_however_it_was_saved(journal, exported, encoding):
    record(agent := Shop().agent(call("mail", to="Zoë"), "done"), journal)
    path = exported()
    text = json.dumps(json.loads(path.read_text()), indent="\t", sort_keys=True, ensure_ascii=False)
    path.write_text(text, encoding, newline="\r\n")
    assert said(agent.replay_sync(file=path)) == []


@quick
def test_a_wrong_file_is_refused_with_the_reason(journal, cli, exported):
    record(agent := Shop().agent(REFUND, MAIL, "done"), journal)
    whole = (path := exported()).read_text()
    wrong = {
        whole[:-99]: "cut short",
        "": "cut short",
        "[]": "not the export of a run",
        cli("show", "run", "--json").stdout: "show --json",
        whole.replace('"entries"', '"entrees"'): "damaged",
        whole.replace('"args": "{', '"args": "'): "damaged",
        whole.replace('"format": 1', '"format": 2'): "format 2",
    }
    for text, reason in wrong.items():
        path.write_text(text)
        with pytest.raises(InvalidInputError, match=reason):
            agent.replay_sync(file=path)
    with pytest.raises(InvalidInputError, match="No such file"):
        agent.replay_sync(file=path.with_name("typo.json"))
    journal.erase(run_id="run")
    with pytest.raises(RunConflictError, match="erased"):
        agent.replay_sync(file=exported())


@quick
def test_an_edit_is_reported_without_its_secret(journal, exported):
    shop = Shop(needs_approval=True)
    then = shop.agent(call("refund", order="A", amount=500), "done")
    journal.resolve(record(then, journal)[0].id, "approve", args={"order": "A", "amount": 250, "password": "hunter2"})
    record(then, journal)
    for now in (shop.agent(call("refund", order="A", amount=250), "ok"), shop.agent("ok")):
        for result in (now.replay_sync(run_id="run", journal=journal), now.replay_sync(file=exported())):
            assert "a person had edited the recorded call: amount to 250" in str(result)
            assert "hunter2" not in f"{result} {result!r}"


@quick
def test_export_makes_the_folder_and_says_why_it_cannot_write(journal, cli, tmp_path):
    record(agent := Shop().agent(REFUND, "done"), journal)
    path = tmp_path / "tests/runs/x.json"
    assert cli("export", "run", "-o", path).exit_code == 0
    wrong = {
        path: "remove that one",
        path / "y.json": "is a file",
        path / "deeper/y.json": "is a file",
        path.parent: "names the folder",
        f"{tmp_path}/new/": "names the folder",
    }
    for output, reason in wrong.items():
        result = cli("export", "run", "-o", output)
        assert (result.exit_code, reason in result.output) == (2, True)
    assert said(agent.replay_sync(file=path)) == []


@quick
def test_a_file_taken_for_a_run_or_a_run_for_a_file_gets_the_remedy(journal, cli, exported, tmp_path, monkeypatch):
    record(agent := Shop().agent(REFUND, "done"), journal)
    monkeypatch.chdir(tmp_path)
    name = exported().name
    for where in ([], ["--journal", "missing.db"]):
        assert "add --file" in cli("replay", name, *where, app=agent).output
    assert "--file" not in cli("replay", "typo", app=agent).output
    assert "leave out --file" in cli("replay", "--file", "run", app=agent).output
    with pytest.raises(RunNotFoundError, match="pass it as file"):
        agent.replay_sync(run_id=name, journal=journal)
