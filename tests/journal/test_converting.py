"""`Journal.encrypt` keeps every promise of the journal that it converts, wherever it is killed."""

import json
import signal
import sqlite3
import tracemalloc
from contextlib import closing, contextmanager
from datetime import timedelta

import frameworks
import psycopg
import pytest
from bank import bank_at
from click.testing import CliRunner
from markers import forget_receipts, found_in, plant, stored, url_beside
from plain_sql import select
from released import PLAIN, plain_tools, written_by_the_release
from servers import PASSWORD
from sqlalchemy import event
from world import BY_ORDER, REFUND, Gate, Gateway, asked, blocked, context, crash, die, held_at, run

from durable_agent import (
    ApprovalRequiredError,
    InvalidInputError,
    Journal,
    JournalError,
    RunCancelledError,
    SideEffectRetryBlockedError,
    new_key,
    run_tool_sync,
    tool,
)
from durable_agent.cli import main
from durable_agent.journal.storage import db as storage
from durable_agent.testing import call
from durable_agent.tools.databases import Database

pytestmark = pytest.mark.plain_journal
KEY, OLD_KEY = "dak_" + "1" * 64, "dak_" + "2" * 64
"""The same in each process."""


@pytest.fixture(params=[None, OLD_KEY], ids=["from-plain", "from-another-key"])
def old_key(request):
    return request.param


@pytest.fixture
def before(journal_url, old_key):
    with Journal(journal_url, key=old_key) as journal:
        yield journal


@pytest.fixture
def convert(journal_url, old_key):
    opened = []

    def converted(**options):
        Journal.encrypt(journal_url, key=KEY, old_key=old_key, **options)
        opened.append(Journal(journal_url, key=KEY))
        return opened[-1]

    yield converted
    for journal in opened:
        journal.close()


@pytest.fixture
def beside(journal_url):
    """An application in the journal's own database."""
    with bank_at(url_beside(journal_url)) as bank:
        yield bank
        bank.sql("DROP TABLE credits")
    forget_receipts(journal_url)


def everything(journal):
    runs = journal.runs(limit=None)
    parts = [(journal.timeline(each.run_id), journal.notes(each.run_id)) for each in runs]
    return runs, parts, journal.pending(), journal.releases(), journal.waits(), journal.calls(search="zqmarker")


def test_everything_reads_as_it_did(before, convert, journal_url, beside):
    plant(before, journal_url)
    assert everything(before) == everything(convert())


def test_doubt_and_approval_are_answered_under_the_same_provider_key(before, convert):
    gateway, other = Gateway(), Gateway()
    doubtful, careful = [gateway.refund_tool(before=[TimeoutError()])], [other.refund_tool(needs_approval=True)]
    doubt, approval = blocked(before, doubtful, REFUND), asked(before, careful, REFUND, run_id="careful")
    journal = convert()
    assert blocked(journal, doubtful, REFUND) == doubt
    journal.resolve(doubt.id, "retry", version=doubt.version)
    journal.resolve(approval.id, "approve", version=approval.version)
    run(journal, doubtful, REFUND)
    run(journal, careful, REFUND, run_id="careful")
    assert (gateway.keys, gateway.total, other.total) == ([doubt.idempotency_key] * 2, 80, 80)


@pytest.mark.parametrize("removal", ["kept", "pruned", "erased"])
def test_key_still_stops_its_repeats_in_any_spelling(before, convert, removal):
    gateway = Gateway()
    keyed, plain = [gateway.refund_tool(**BY_ORDER)], [gateway.refund_tool(name="other")]
    run(before, keyed + plain, REFUND, call("other", order_id="B", amount=5), thread_id="chat")
    if removal != "kept":
        before.prune(timedelta(0)) if removal == "pruned" else before.erase("run")
    journal = convert()
    assert run(journal, keyed, REFUND, run_id="again").calls[0].duplicate_of.run_id == "run"
    respelled = call("other", order_id="B", amount="5.00")
    assert asked(journal, plain, respelled, run_id="respelled", thread_id="chat").reason == "repeat"
    assert gateway.total == 85


def test_each_effect_is_undone_once(before, convert):
    undone = []

    def unbook(room: str):
        undone.append(room)

    def book(room: str):
        return "booked"

    tools = [tool(book, undo=unbook), unbook]
    for room in "12":
        run(before, tools, call("book", room=room), run_id=room, thread_id=room)
    journal = convert()
    run(journal, tools, call("unbook", room="2"), run_id="by hand", thread_id="2")
    for room in "12":
        journal.cancel(room, undo=True)
    with pytest.raises(RunCancelledError):
        run(journal, tools, run_id="1", thread_id="1")
    with pytest.raises(ApprovalRequiredError):  # Only its mark has tied the direct call to the booking.
        run(journal, tools, run_id="2", thread_id="2")
    assert undone == ["2", "1"]


def test_format_1_is_migrated_and_keeps_its_keys_and_doubts(journal_url, tmp_path):
    keys, done, gateway = written_by_the_release(journal_url, tmp_path / "release"), [], Gateway()
    marks = keys | {"argument": "torn box"}
    assert found_in(stored(journal_url), marks) == set(marks)
    Journal.encrypt(journal_url, key=KEY)
    assert not found_in(stored(journal_url), marks)
    with Journal(journal_url, key=KEY) as journal:
        for removal in ("kept", "pruned", "erased"):
            calls = [call(each.name, **PLAIN) for each in plain_tools(done)[1:]]
            run(journal, plain_tools(done), *calls, run_id=f"{removal}/again", tenant=removal, thread_id="chat")
        run(journal, [gateway.refund_tool(retry_safe=True)], REFUND, run_id="resend", thread_id="resend")
    assert (done, gateway.keys) == ([], [keys["resend"]])


def test_guarded_calls_keep_their_runs(before, convert):
    charged = []

    def charge(order_id: str) -> str:
        charged.append(order_id)
        if order_id == "doubt" and charged.count("doubt") == 1:
            raise TimeoutError
        return f"charged {order_id}"

    def guarded(journal, order_id):
        # With this option, nothing but the id of its run shows that a pruned call was ever made.
        options = {"charge": {"idempotency": "call"}} if order_id == "pruned" else {}
        guard = {"journal": journal, "work_id": order_id, "options": options}
        return frameworks.openai_agents(charge, {"order_id": order_id}, guard)

    guarded(before, "pruned")
    before.prune(timedelta(0))
    guarded(before, "done")
    with pytest.raises(SideEffectRetryBlockedError) as raised:
        guarded(before, "doubt")
    journal = convert()
    journal.resolve(raised.value.pending[0].id, "retry")
    assert [guarded(journal, name) for name in ("done", "doubt", "new", "new")][:2] == ["charged done", "charged doubt"]
    with pytest.raises(ApprovalRequiredError):
        guarded(journal, "pruned")
    assert (charged, len(journal.runs())) == (["pruned", "done", "doubt", "doubt", "new"], 4)


def credit(bank, journal, account, **options):
    return run_tool_sync(bank.tool("orm", **options), {"account": account}, run_id=account, journal=journal)


def die_in_transaction(url, key, bank_url, when):
    with bank_at(bank_url) as bank:
        then = (lambda db: event.listen(db, "after_commit", lambda _: die())) if when == "after" else lambda _: die()
        credit(bank, Journal(url, key=key or None), when, then=then)


@pytest.mark.parametrize("where", ["beside", "named", "left"])
def test_attempt_with_a_transaction_is_settled_by_its_receipt(
    before, convert, old_key, journal_url, beside, tmp_path, where
):
    with bank_at(beside.url if where == "beside" else f"sqlite:///{tmp_path}/bank.db") as bank:
        for when in ("before", "after"):
            crash(die_in_transaction, journal_url, old_key or "", bank.url, when)
        credit(bank, before, "later")
        journal = convert(receipts=bank.engine if where == "named" else None)
        results = [credit(bank, journal, account).result for account in ("before", "after", "new")]
        assert [result[0]["account"] for result in results] == ["before", "after", "new"]
        assert bank.credited == ["after", "before", "later", "new"]
        plain = bank.sql("""SELECT run_id FROM durable_agent_receipts
            WHERE state <> 'table' AND (key NOT LIKE 'hidden:%' OR outcome LIKE '%EUR%"%')""")
        assert {run_id for (run_id,) in plain} == (
            {"before", "after", "later"} if where == "left" and not old_key else set()
        )


@pytest.mark.only_on("sqlite")
def test_plain_copy_of_the_journal_does_not_take_a_moved_receipt_for_a_rollback(journal_url, tmp_path):
    with bank_at(f"sqlite:///{tmp_path}/bank.db") as bank:
        crash(die_in_transaction, journal_url, "", bank.url, "after")
        credit(bank, tmp_path / "another.db", "another journal's")
        with closing(sqlite3.connect(journal_url)) as db, closing(sqlite3.connect(tmp_path / "copy.db")) as copy:
            db.backup(copy)
        assert Journal.encrypt(journal_url, key=KEY, receipts=bank.engine).receipts == 1
        with pytest.raises(SideEffectRetryBlockedError):
            credit(bank, tmp_path / "copy.db", "after")
        assert bank.credited == ["after", "another journal's"]


@pytest.mark.only_on("sqlite")
def test_receipt_stops_a_repeat_in_a_new_journal_with_the_same_key(tmp_path):
    with bank_at(f"sqlite:///{tmp_path}/bank.db") as bank:
        with Journal(tmp_path / "lost.db", key=KEY) as lost, Journal(tmp_path / "new.db", key=KEY) as new:
            assert credit(bank, lost, "ann").result
            assert "Its result cannot be decrypted" in credit(bank, new, "ann").observation
        assert bank.credited == ["ann"]


def die_at_statement(url, old_key, number):
    """Counts the statements of the conversion itself, and those of the receipts."""
    left = iter(range(number))

    def counted(function):
        def wrapper(*args, **keywords):
            if next(left, None) is None:
                die()
            return function(*args, **keywords)

        return wrapper

    for owner, name in ((storage.Connection, "run"), (storage.Connection, "update_each"), (Database, "transact")):
        setattr(owner, name, counted(getattr(owner, name)))
    Journal.encrypt(url, key=KEY, old_key=old_key)


@pytest.mark.timeout(300)  # It starts a process for each point, which takes minutes on a busy machine.
def test_kill_at_any_point_loses_nothing_and_encrypting_again_finishes(before, convert, old_key, journal_url, beside):
    marks = plant(before, journal_url)
    expected, survivors = everything(before), []
    before.close()
    # Each try starts from what the last has left. After the commit the count starts again, for the steps that remain.
    number = 0
    while True:
        child = context.Process(target=die_at_statement, args=(journal_url, old_key, number))
        child.start()
        child.join()
        if child.exitcode != -signal.SIGKILL:
            break
        try:
            journal = Journal(journal_url, key=KEY)
        except JournalError:
            journal = Journal(journal_url, key=old_key)
            survivors.append("old")
        else:
            survivors.append("new")
        with journal:
            assert everything(journal) == expected
        number = survivors.count(survivors[-1])
    assert child.exitcode == 0
    assert survivors == sorted(survivors, reverse=True) and min(map(survivors.count, ("old", "new"))) > 5
    assert not found_in(stored(journal_url), marks)
    assert everything(convert()) == expected


def test_run_that_is_executing_stops_it_and_an_idle_journal_is_fenced_off(before, convert, journal_url):
    gate, gateway = Gate(), Gateway()
    with held_at(gate, before, [gateway.refund_tool(after=[gate])], REFUND) as future:  # noqa: SIM117
        with pytest.raises(JournalError, match=r"runs are executing in it \(host:pid "):
            convert()
    assert future.result().output == "done"
    journal = convert()
    with pytest.raises(JournalError, match=r"no key was given|key has been changed"):
        run(before, [gateway.refund_tool()], REFUND, run_id="late")
    assert (gateway.total, len(journal.runs())) == (80, 1)


@contextmanager
def snapshot(url):
    if "://" in url:
        with psycopg.connect(url.partition("?")[0]) as db:
            db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            yield
    else:
        with closing(sqlite3.connect(url, isolation_level=None)) as db:
            db.executescript("BEGIN; SELECT 1 FROM runs")
            yield


def test_reader_that_keeps_the_old_bytes_is_reported(journal, journal_url):
    run(journal, prompt="zq-private")
    with snapshot(journal_url), pytest.raises(JournalError, match=r"old bytes are still on disk .* End it first"):
        Journal.encrypt(journal_url, key=KEY)
    assert Journal.encrypt(journal_url, key=KEY).before == "same key"
    assert b"zq-private" not in stored(journal_url)


@pytest.mark.only_on("postgres")
def test_role_that_cannot_rebuild_the_tables_is_told_so(journal, journal_url, beside):
    run(journal)
    schema = journal_url.partition("?schema=")[2]
    beside.sql(f"""CREATE ROLE {schema} LOGIN PASSWORD '{PASSWORD}'; GRANT USAGE ON SCHEMA {schema} TO {schema};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {schema}""")
    with pytest.raises(JournalError, match=r"old bytes are still on disk .* Connect as that role"):
        Journal.encrypt(journal_url.replace("//tests:", f"//{schema}:"), key=KEY)
    assert Journal.encrypt(journal_url, key=KEY).before == "same key"


def test_memory_does_not_follow_the_journals_size_and_progress_is_told(journal, journal_url):
    Journal.encrypt(journal_url, key=OLD_KEY)  # The imports are not to be measured.
    with Journal(journal_url, key=OLD_KEY) as journal:
        for n in range(60):
            run(journal, run_id=f"run-{n}", prompt="x" * 500_000)
    told = []
    tracemalloc.start()
    try:
        done = Journal.encrypt(journal_url, key=KEY, old_key=OLD_KEY, progress=lambda *counts: told.append(counts))
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert told == sorted(told) and (told[0], told[-1]) == ((0, done.rows), (done.rows, done.rows)) and len(told) > 10


@pytest.mark.parametrize("given", [None, new_key()], ids=["missing", "wrong"])
def test_wrong_or_missing_old_key_changes_nothing(journal_url, given):
    with Journal(journal_url, key=OLD_KEY) as journal:
        run(journal)
        with pytest.raises(JournalError, match=r"encrypted already.*DURABLE_AGENT_OLD_KEY"):
            Journal.encrypt(journal_url, key=KEY, old_key=given)
        with pytest.raises(InvalidInputError, match="No key was given"):
            Journal.encrypt(journal_url, old_key=OLD_KEY)
        assert run(journal).output == "done"


@pytest.mark.only_on("sqlite")
def test_commands_take_keys_from_the_environment_or_a_file_and_make_none_up(journal_url, tmp_path):
    def cli(*words, code=0, **env):
        result = CliRunner().invoke(main, list(map(str, words)), env={"DURABLE_AGENT_JOURNAL": journal_url, **env})
        assert result.exit_code == code, result.output
        return result.output

    first, second = cli("new-key"), cli("new-key")
    assert "There is no journal" in cli("encrypt", "--yes", code=7, DURABLE_AGENT_KEY=first)
    run(journal_url, prompt="zq-private")
    assert "new-key" in cli("encrypt", "--yes", code=2)
    assert first.strip() not in cli("encrypt", "--yes", "--key-file", first.strip(), code=2)
    assert "--yes" in cli("encrypt", code=8, DURABLE_AGENT_KEY=first)
    assert select(journal_url, "SELECT title FROM runs") == [("zq-private",)]
    assert cli("encrypt", "--yes", DURABLE_AGENT_KEY=first).startswith("Encrypted ")

    (saved := tmp_path / "key").write_text(second.replace("\n", "\r\n"), encoding="utf-16")
    changed = cli("encrypt", "--yes", "--json", "--key-file", saved, DURABLE_AGENT_OLD_KEY=first)
    assert json.loads(changed)["before"] == "old key"
    assert "zq-private" in cli("show", "run", DURABLE_AGENT_KEY=second)
