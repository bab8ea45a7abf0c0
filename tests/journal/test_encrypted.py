"""A journal with a key: giving the key, and what happens when it or the journal is not as it should be.

That everything else works as before is tested by the rest of the suite, with `pytest --encrypted`.
"""

import asyncio
import json
import os
import pickle
import sqlite3
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import psycopg
import pytest
from click.testing import CliRunner
from plain_sql import select
from pydantic import SecretStr
from world import BY_ORDER, REFUND, Gate, Gateway, Listener, asked, blocked, eventually, held_at, run

from durable_agent import (
    Agent,
    ApprovalRequiredError,
    InvalidInputError,
    Journal,
    JournalError,
    ModelError,
    Worker,
    run_durable,
    tool,
)
from durable_agent.cli import main
from durable_agent.journal.schema.cipher import Cipher
from durable_agent.journal.schema.keys import Key, new_key
from durable_agent.testing import ScriptedModel, call

pytestmark = pytest.mark.plain_journal
KEY, OTHER = new_key(), new_key()


@pytest.fixture
def journal(journal_url):
    with Journal(journal_url, key=KEY) as opened:
        yield opened


def change(url, sql):
    if "://" not in url:
        with closing(sqlite3.connect(url)) as db, db:
            assert db.execute(sql).rowcount == 1
        return
    server, _, schema = url.partition("?schema=")
    with psycopg.connect(server, options=f"-c search_path={schema}") as db:
        assert db.execute(sql).rowcount == 1


def approved(journal, gateway, run_id="run", order="A"):
    """A run whose refund has been approved, and the function that continues it."""
    tools = [gateway.refund_tool(needs_approval=True, **BY_ORDER)]
    refund = call("refund", order_id=order, amount=80)
    journal.resolve(asked(journal, tools, refund, run_id=run_id).id, "approve")
    return lambda where=journal: run(where, tools, refund, run_id=run_id)


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize(
    "given",
    [
        *(form.format(KEY) for form in ("{}\n", " {}\r\n", '"{}"', "'{}' ", "\ufeff{}", "\u201c{}\u201d")),
        f"{KEY[:40]}\n  {KEY[40:]}",
        KEY.upper(),
        *(f"{KEY}\r\n".encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        SecretStr(KEY),
    ],
    ids=lambda given: "",
)
def test_key_works_however_it_was_pasted_or_saved(journal, journal_url, given):
    run(journal)
    with Journal(journal_url, key=given) as again:
        assert again.run("run").title == "Help."


@pytest.mark.parametrize(
    ("given", "said"),
    [("", "is empty"), (" \n", "is empty"), ('""', "is empty"), (KEY[:-1], "not a key"), ("hunter2", "not a key")],
    ids=["empty", "blank", "quotes", "cut", "password"],
)
def test_empty_or_malformed_key_never_means_no_encryption(tmp_path, monkeypatch, given, said):
    with pytest.raises(InvalidInputError, match=f"key .*{said}") as raised:
        Journal(tmp_path / "runs.db", key=given)
    assert KEY[4:20] not in str(raised.value) and "hunter2" not in str(raised.value)
    monkeypatch.setenv("DURABLE_AGENT_KEY", given)
    with pytest.raises(JournalError, match=f"DURABLE_AGENT_KEY .*{said}"):
        run(tmp_path / "runs.db")
    assert not list(tmp_path.iterdir())


def test_environment_gives_the_key_to_a_path_and_an_argument_comes_first(journal_url, monkeypatch):
    monkeypatch.setenv("DURABLE_AGENT_KEY", KEY)
    run(journal_url)
    monkeypatch.setenv("DURABLE_AGENT_KEY", OTHER)
    with Journal(journal_url, key=KEY) as journal:
        assert journal.run("run").title == "Help."


def test_missing_or_wrong_key_runs_nothing_though_the_journal_is_open_with_the_right_one(
    journal, journal_url, monkeypatch
):
    gateway = Gateway()
    resume = approved(journal, gateway)
    with pytest.raises(JournalError, match="is encrypted, and no key was given"):
        resume(journal_url)
    with pytest.raises(JournalError, match="no key was given"):
        run(journal_url, [gateway.refund_tool()], REFUND, run_id="new")
    with pytest.raises(JournalError, match="wrong key"):
        Journal(journal_url, key=OTHER)
    monkeypatch.setenv("DURABLE_AGENT_KEY", OTHER)
    with pytest.raises(JournalError, match="wrong key") as raised:
        resume(journal_url)
    assert OTHER[4:] not in "".join(traceback.format_exception(raised.value))
    assert not gateway.keys and journal.count_runs() == 1
    resume()
    assert gateway.total == 80


@pytest.mark.anyio
async def test_worker_without_the_key_does_not_start(journal, journal_url):
    with pytest.raises(JournalError, match="no key was given"):
        async with Worker(journal_url, [Agent(name="clerk", model=ScriptedModel(["done"]))]):
            pass


def test_key_for_a_plain_journal_names_the_command(journal_url, monkeypatch):
    run(journal_url)
    with pytest.raises(JournalError, match=r"not encrypted.*`durable-agent encrypt`"):
        Journal(journal_url, key=KEY)
    monkeypatch.setenv("DURABLE_AGENT_KEY", KEY)
    with pytest.raises(JournalError, match="`durable-agent encrypt`"):
        run(journal_url, run_id="second")
    assert select(journal_url, "SELECT run_id FROM runs") == [("run",)]


def test_without_the_key_a_journal_can_be_counted_and_copied_and_no_more(journal, journal_url, tmp_path):
    gate, gateway = Gate(), Gateway()
    question = asked(journal, [gateway.refund_tool(needs_approval=True)], REFUND)
    with Journal(journal_url) as keyless:
        with held_at(gate, journal, [gateway.refund_tool(before=[gate])], REFUND, run_id="busy"):
            overview = keyless.overview()
        assert (overview.counts["paused"], overview.counts["running"], overview.questions) == (1, 1, 1)
        assert [(one.tool, one.args, one.idempotency_key) for one in overview.in_flight] == [("refund", {}, "")]
        assert (keyless.count_runs(), keyless.count_calls(), keyless.tool_stats().tools[0].calls) == (2, 2, 2)
        keyless.backup(tmp_path / "copy.db")
        for refused in (
            keyless.runs,
            keyless.pending,
            keyless.calls,
            lambda: keyless.count_runs(search="help"),
            lambda: keyless.count_calls(search="80"),
            lambda: keyless.timeline("run"),
            lambda: keyless.resolve(question.id, "deny", message="No."),
            lambda: keyless.send("run", "Hello."),
            lambda: keyless.prune(timedelta(0)),
            lambda: keyless.erase("busy"),
        ):
            with pytest.raises(JournalError, match="no key was given"):
                refused()
    with Journal(tmp_path / "copy.db", key=KEY) as copy:
        assert copy.pending() == [question]

    status = CliRunner().invoke(main, ["status", "--json", "--journal", journal_url])
    said = json.loads(status.stdout)
    assert status.exit_code == 7 and said["counts"]["paused"] == 1 and "no key was given" in said["error"]["message"]


OF_CALL = "FROM entries WHERE run_id = '{}' AND kind = 'tool'"


def flipped(text, at):
    return text[:at] + ("0" if text[at] != "0" else "1") + text[at + 1 :]


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda own, other, prompt: flipped(own, 0), "has been changed"),
        (lambda own, other, prompt: flipped(own, 6), "has been changed"),
        (lambda own, other, prompt: flipped(own, len(own) - 3), "has been changed"),
        (lambda own, other, prompt: own[:-4], "has been changed"),
        (lambda own, other, prompt: other, "another row.* moved"),
        (lambda own, other, prompt: prompt, "another row.* moved"),
        (lambda own, other, prompt: '{"order_id":"Z","amount":9000}', "is plain text"),
        (lambda own, other, prompt: "{}", "is plain text"),
        (lambda own, other, prompt: "", "is plain text"),
    ],
    ids=["prefix", "checksum", "body", "cut", "other run", "other column", "plain", "blank", "empty"],
)
def test_damaged_value_is_named_and_runs_nothing(journal, journal_url, damage, said):
    gateway = Gateway()
    resume, resume_other = approved(journal, gateway), approved(journal, gateway, "other", "B")
    [(own,)], [(other,)] = (select(journal_url, f"SELECT args {OF_CALL.format(name)}") for name in ("run", "other"))
    [(prompt,)] = select(journal_url, "SELECT content FROM entries WHERE run_id = 'run' AND seq = 1")
    update = "UPDATE entries SET args = '{}' WHERE run_id = 'run' AND kind = 'tool'"
    change(journal_url, update.format(damage(own, other, prompt)))
    for use in (resume, lambda: journal.timeline("run")):
        with pytest.raises(JournalError, match=rf"entries\.args in the row \('run', 3\) .*{said}"):
            use()
    assert not gateway.keys
    resume_other()
    change(journal_url, update.format(own))
    resume()
    assert [entry["order_id"] for entry in gateway.ledger] == ["B", "A"]


@pytest.mark.parametrize("column", ["traits", "key"])
def test_damaged_effect_stops_its_repeat_and_the_model_hears_nothing(journal, journal_url, column):
    gateway, model = Gateway(), Listener([REFUND, "done"])
    tools = [gateway.refund_tool(**BY_ORDER)]
    run(journal, tools, REFUND)
    [(stored,)] = select(journal_url, f"SELECT {column} FROM work")
    change(journal_url, f"UPDATE work SET {column} = '{flipped(stored, 20)}'")
    with pytest.raises(JournalError, match=rf"work\.{column} .* has been changed"):
        run(journal, tools, model=model, run_id="again")
    assert gateway.total == 80 and len(model.requests) == 1


def test_damaged_value_in_any_cell_is_refused_or_changes_nothing(journal, journal_url):
    """Whichever transition or query meets it first, the run lets go, and goes on once the value is back."""
    gateway = Gateway()
    tools = [gateway.refund_tool(after=[TimeoutError()], **BY_ORDER)]
    journal.resolve(blocked(journal, tools, REFUND, thread_id="chat").id, "done", result="RF-1", note="Seen.")
    columns = {
        "runs": "metadata title",
        "entries": "args content data work",
        "work": "key traits",
        "questions": "detail",
    }
    refused = 0
    for table, column in ((table, column) for table, names in columns.items() for column in names.split()):
        for (stored,) in set(select(journal_url, f"SELECT {column} FROM {table} WHERE {column} IS NOT NULL")):
            update = f"UPDATE {table} SET {column} = '{{}}' WHERE {column} = '{{}}'"
            change(journal_url, update.format(flipped(stored, 20), stored))
            try:
                run(
                    journal, tools, model=ScriptedModel([REFUND, ModelError("Down.")]), thread_id="chat", busy_timeout=5
                )
            except JournalError as error:
                refused += "has been changed" in str(error)
            except ModelError:
                pass
            change(journal_url, update.format(stored, flipped(stored, 20)))
    assert refused >= 6
    assert run(journal, tools, REFUND, thread_id="chat").output == "done" and len(gateway.keys) == 1


def test_damage_that_a_tool_meets_is_not_handed_to_the_model(journal, journal_url):
    @tool(side_effect=False)
    def look_back() -> str:
        return journal.run("earlier").title

    run(journal, run_id="earlier")
    change(journal_url, "UPDATE runs SET title = 'Other.' WHERE run_id = 'earlier'")
    model = Listener([call("look_back"), "done"])
    with pytest.raises(JournalError, match="is plain text"):
        run(journal, [look_back], model=model)
    assert len(model.requests) == 1


@pytest.mark.anyio
async def test_damaged_run_does_not_stop_those_that_share_its_commits(journal, journal_url):
    def start(run_id):
        return run_durable(journal=journal, run_id=run_id, prompt="Help.", model=ScriptedModel(["done"]), tools=[])

    await start("damaged")
    change(journal_url, "UPDATE runs SET metadata = '{}'")
    first, *others = await asyncio.gather(*map(start, ["damaged", *"abcdefg"]), return_exceptions=True)
    assert isinstance(first, JournalError) and [result.output for result in others] == ["done"] * 7


@pytest.mark.anyio
async def test_worker_goes_on_beside_a_damaged_run(journal, journal_url):
    gateway = Gateway()
    tools = [gateway.refund_tool(needs_approval=True)]
    agent = Agent(name="clerk", model=ScriptedModel([REFUND, "done"]), tools=tools)
    for run_id in ("damaged", "sound"):
        with pytest.raises(ApprovalRequiredError) as paused:
            await agent.run(journal=journal, run_id=run_id, prompt="Help.")
        journal.resolve(paused.value.pending[0].id, "approve")
    change(journal_url, "UPDATE entries SET args = '{}' WHERE run_id = 'damaged' AND kind = 'tool'")
    async with Worker(journal, [agent], concurrency=1) as worker:
        assert (await worker.result("sound")).output == "done"
        await asyncio.to_thread(eventually, lambda: journal.run("damaged").status == "failed")
    assert gateway.total == 80 and "entries.args in the row ('damaged', 3)" in journal.run("damaged").error


def test_damaged_secret_is_not_taken_for_a_wrong_key(journal, journal_url):
    [(secret,)] = select(journal_url, "SELECT secret FROM encryption")
    change(journal_url, f"UPDATE encryption SET secret = '{flipped(secret, 30)}'")
    with pytest.raises(JournalError, match=r"encryption\.secret has been changed"):
        Journal(journal_url, key=KEY)


@pytest.mark.parametrize(
    ("old", "said"), [(None, "no key was given"), (KEY, "key has been changed")], ids=["plain", "key"]
)
def test_process_writes_and_reads_nothing_once_the_key_has_changed_under_it(journal_url, old, said):
    gateway, wrapped = Gateway(), Cipher.new(Key.parse(OTHER)).wrapped

    def script(request):
        """The run is in this process's memory by now, so its next commit loads nothing."""
        change(
            journal_url,
            f"UPDATE encryption SET secret = '{wrapped}'" if old else f"INSERT INTO encryption VALUES ('{wrapped}')",
        )
        return REFUND

    with Journal(journal_url, key=old) as journal:
        run(journal, run_id="earlier")
        journal.runs()
        before = select(journal_url, "SELECT count(*) + 1 FROM entries")
        for use in (
            lambda: run(journal, [gateway.refund_tool()], model=ScriptedModel(script)),
            lambda: run(journal, run_id="later"),
            lambda: journal.prune(timedelta(0)),
            journal.runs,
        ):
            with pytest.raises(JournalError, match=said):
                use()
        assert select(journal_url, "SELECT count(*) FROM entries") == before and not gateway.keys


CREATOR = """
import sys
from durable_agent import Journal, JournalError, run_durable_sync
from durable_agent.testing import ScriptedModel
url, run_id, key = sys.argv[1:]
print(flush=True), input()
try:
    journal = Journal(url, key=key or None)
    run_durable_sync(journal=journal, run_id=run_id, prompt="Help.", model=ScriptedModel(["done"]), tools=[])
except JournalError as error:
    print(error)
"""


def test_processes_that_create_a_journal_at_once_do_not_mix(journal_url):
    keys, pipes = {"plain": "", "one": KEY, "other": OTHER}, {"stdin": -1, "stdout": -1, "text": True}
    children = [
        subprocess.Popen([sys.executable, "-c", CREATOR, journal_url, *given], **pipes) for given in keys.items()
    ]
    for child in children:
        child.stdout.readline()
    with ThreadPoolExecutor(3) as pool:
        said = dict(zip(keys, pool.map(lambda child: child.communicate("\n")[0], children), strict=True))
    [(winner,)] = select(journal_url, "SELECT run_id FROM runs")
    assert not said.pop(winner) and all("key" in error for error in said.values())
    with Journal(journal_url, key=keys[winner] or None) as journal:
        assert journal.run(winner).title == "Help."


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_keeps_the_key(journal):
    if not (pid := os.fork()):
        try:
            run(journal)
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    assert journal.run("run").status == "completed"


def test_key_is_not_shown_or_sent(journal, caplog):
    assert KEY[4:] not in f"{journal!r} {vars(journal)} {journal.flag}"
    with pytest.raises(TypeError, match="pickle"):
        pickle.dumps(journal)
    blocked(journal, [Gateway().refund_tool(after=[RuntimeError(f"bad setting {KEY}")])], REFUND)
    assert "bad setting" in caplog.text and KEY[4:] not in caplog.text


def test_equal_calls_leave_no_equal_hash_in_two_journals(journal, journal_url, tmp_path):
    """So nobody can check a guess by making the same call in a journal of their own."""
    stored, keys = [], set()
    for url, key in ((journal_url, KEY), (str(tmp_path / "same key.db"), KEY), (str(tmp_path / "plain.db"), None)):
        gateway = Gateway()

        @tool
        def take_back(order_id: str) -> str:
            return "taken back"

        with Journal(url, key=key) as opened:
            tools = [gateway.refund_tool(**BY_ORDER, undo=take_back)]
            run(opened, tools, REFUND)
            opened.cancel("run", undo=True)
            with pytest.raises(Exception, match="cancelled"):
                run(opened, tools, REFUND)
        queries = ("key, mark, values_mark, traits FROM work", "work, undo_mark, undo_near, origin FROM entries")
        stored.append({value for sql in queries for row in select(url, f"SELECT {sql}") for value in row if value})
        keys.update(gateway.keys)
    assert min(map(len, stored)) >= 7 and len(set.union(*stored)) == sum(map(len, stored))
    assert len(keys) == 1


def test_views_keep_names_and_states_and_have_no_content(journal, journal_url):
    gateway = Gateway()
    run(journal, [gateway.refund_tool()], REFUND, run_id="done")
    blocked(journal, [gateway.refund_tool(after=[TimeoutError()])], REFUND)
    for view, shown, hidden, expected in (
        ("effects", "run_id, tool", "args, result, idempotency_key", ("done", "refund")),
        ("pending", "run_id, reason", "args, idempotency_key, detail, step", ("run", "unknown-outcome")),
        ("in_flight", "tool, state", "args, idempotency_key", ("refund", "doubt")),
        ("timeline WHERE run_id = 'done' AND seq = 3", "tool, category", "args, content, step", ("refund", "ok")),
    ):
        [row] = select(journal_url, f"SELECT {shown}, {hidden} FROM {view}")
        assert row[:2] == expected and set(row[2:]) == {None}


def test_search_of_runs_goes_through_all_pages(journal, monkeypatch):
    monkeypatch.setattr("durable_agent.journal.queries.lists._SEARCHED_AT_ONCE", 2)
    for n in range(9):
        run(journal, run_id=f"run-{n}", prompt="Meine Straße" if n % 4 == 0 else "Help.")
    assert [found.run_id for found in journal.runs(search="STRASSE")] == ["run-8", "run-4", "run-0"]
    assert [found.run_id for found in journal.runs(search="straße", before="run-8", limit=1)] == ["run-4"]
    assert (journal.count_runs(search="help"), journal.count_runs(search="help", at_most=4)) == (6, 4)


def test_cryptography_is_needed_only_with_a_key(tmp_path):
    program = f"""
import sys
sys.modules["cryptography"] = None
from durable_agent import Journal
Journal("plain.db").runs()
Journal("runs.db", key={KEY!r})
"""
    done = subprocess.run([sys.executable, "-"], input=program, cwd=tmp_path, capture_output=True, text=True)
    assert "pip install 'durable-agent[encryption]'" in done.stderr
    assert (tmp_path / "plain.db").exists() and not (tmp_path / "runs.db").exists()
