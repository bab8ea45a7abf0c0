"""A backup is a whole journal as of one moment."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from world import BY_ORDER, REFUND, Gate, Gateway, blocked, eventually, held_at, run

from durable_agent import InvalidInputError, Journal


@pytest.fixture
def journal_url(tmp_path):
    """Only a SQLite journal is a file to copy."""
    return str(tmp_path / "runs.db")


@pytest.fixture
def target(tmp_path):
    (tmp_path / "backups").mkdir()
    return tmp_path / "backups" / "copy.db"


def test_backup_is_one_private_file_that_blocks_repeats(journal, target):
    gateway = Gateway()
    tools = [gateway.refund_tool(**BY_ORDER)]
    first = run(journal, tools, REFUND)
    journal.backup(target)
    assert (list(target.parent.iterdir()), target.stat().st_mode & 0o777) == ([target], 0o600)
    assert run(target) == first
    run(target, tools, REFUND, run_id="later")
    assert gateway.total == 80


def test_effect_in_flight_is_in_doubt_in_the_backup(journal, target):
    gate, gateway = Gate(), Gateway()
    with held_at(gate, journal, [gateway.refund_tool(before=[gate])], REFUND):
        journal.backup(target)
    blocked(target, [gateway.refund_tool()], REFUND)
    assert gateway.total == 80


def test_backups_are_consistent_while_runs_commit(journal, target):
    stop, gateway = threading.Event(), Gateway()

    def keep_running(name):
        n = 0
        while not stop.is_set():
            run(journal, [gateway.refund_tool()], REFUND, run_id=f"{name}-{(n := n + 1)}")

    copies = [target.with_name(f"{n}.db") for n in range(5)]
    with ThreadPoolExecutor(2) as pool:
        workers = [pool.submit(keep_running, name) for name in "ab"]
        try:
            for copy in copies:
                seen = len(gateway.ledger)
                eventually(lambda seen=seen: len(gateway.ledger) > seen + 3)
                journal.backup(copy)
        finally:
            stop.set()
    for worker in workers:
        worker.result()
    for copy in copies:
        with closing(sqlite3.connect(copy)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            done = "SELECT run_id FROM work WHERE state = 'done' ORDER BY 1"
            recorded = "SELECT run_id FROM timeline WHERE category = 'ok' ORDER BY 1"
            assert db.execute(done).fetchall() == db.execute(recorded).fetchall() != []


def test_backup_of_a_tenant_holds_no_byte_of_another(journal, target):
    gateway = Gateway()
    tools = [gateway.refund_tool(**BY_ORDER)]
    for tenant in ("acme", "zq-other"):
        run(journal, tools, REFUND, run_id=tenant, tenant=tenant, prompt=f"for {tenant}")
    journal.backup(target, tenant="acme")
    assert b"zq-other" not in target.read_bytes()
    run(target, tools, REFUND, run_id="later", tenant="acme")
    assert gateway.total == 160
    with Journal(target) as copy:
        assert len(copy.runs()) == 2


@pytest.mark.parametrize("name", ["copy.db", "copy.db-wal"])
def test_nothing_is_overwritten(journal, target, name):
    target.with_name(name).write_text("precious")
    with pytest.raises(InvalidInputError, match="never overwrites"):
        journal.backup(target)
    assert [path.read_text() for path in target.parent.iterdir()] == ["precious"]


def test_missing_folder_is_named(journal, target):
    with pytest.raises(InvalidInputError, match="does not exist"):
        journal.backup(target / "deeper.db")
