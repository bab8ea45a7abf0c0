"""What can happen to a SQLite journal's file: races to create it, a full disk, deletion, copies and strangers."""

import asyncio
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import tempfile
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest
from processes import Child, context, in_child, output_of, together
from world import BY_ORDER, PATIENCE, REFUND, Gate, Gateway, eventually, held_at, run

from durable_agent import Journal, JournalError, RunBusyError, run_durable
from durable_agent.testing import ScriptedModel, call


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return [value for value, *_ in db.execute(statement)]


def contents(folder):
    return {file.name: file.is_file() and file.read_bytes() for file in folder.iterdir()}


def open_new_files(folder, name, barrier):
    for n in range(5):
        barrier.wait(PATIENCE)
        with Journal(folder / f"{n}.db") as journal:
            run(journal, run_id=name)


def test_six_processes_open_one_new_file_together(tmp_path):
    barrier = context.Barrier(6)
    together(open_new_files, [(tmp_path, f"run-{n}", barrier) for n in range(6)])
    assert [sql(tmp_path / f"{n}.db", "SELECT status FROM runs") for n in range(5)] == [["completed"] * 6] * 5


def find_busy_by_every_name(folder):
    os.chdir(folder)
    for name in (
        "runs.db",
        "./runs.db",
        "link.db",
        "linked/runs.db",
        "sqlite:///runs.db",
        f"sqlite:///{folder}/link.db",
    ):
        with pytest.raises(RunBusyError):
            run(name, busy_timeout=0)


def test_symlink_relative_path_and_url_name_one_journal_with_one_owner(path, tmp_path):
    (tmp_path / "link.db").symlink_to(path)
    (tmp_path / "linked").symlink_to(tmp_path)
    gateway, gate = Gateway(), Gate()
    with held_at(gate, tmp_path / "link.db", [gateway.refund_tool(before=[gate])], REFUND):
        in_child(find_busy_by_every_name, tmp_path)
    assert run(path).calls[0].result == "RF-1"
    assert [found.name for found in tmp_path.glob("*-locks")] == ["runs.db-locks"]


def test_second_hard_link_is_refused_since_it_would_have_its_own_wal_and_locks(path, tmp_path):
    run(path)
    os.link(path, tmp_path / "other.db")
    with pytest.raises(JournalError, match="hard link"):
        run(tmp_path / "other.db", run_id="second")


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def refuse_and_then_complete(path, spoil, mend):
    """Writes start to fail while the model thinks, so the intent is the first to be refused."""
    gateway = Gateway()
    with pytest.raises(JournalError):
        run(path, [gateway.refund_tool()], model=ScriptedModel(lambda request: spoil() or REFUND))
    with pytest.raises(JournalError):
        run(path, [gateway.refund_tool()], REFUND)
    assert not gateway.ledger
    mend()
    assert run(path, [gateway.refund_tool()], REFUND).calls[0].attempts == 1
    return len(gateway.ledger)


def meet_a_size_limit(path):
    return refuse_and_then_complete(path, lambda: limit_files(1), lambda: limit_files(resource.RLIM_INFINITY))


def test_failed_write_before_an_effect_runs_nothing_and_asks_nothing(path):
    assert in_child(meet_a_size_limit, path) == 1


def meet_a_full_disk(folder):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder], check=True)
    filler = Path(folder, "filler")

    def fill():
        with suppress(OSError):
            filler.write_bytes(bytes(2**21))

    fill()
    with pytest.raises(JournalError):
        run(f"{folder}/runs.db")
    filler.unlink()
    print(refuse_and_then_complete(f"{folder}/runs.db", fill, filler.unlink))


def test_full_disk_before_an_effect_runs_nothing_and_asks_nothing(tmp_path):
    launcher = ["unshare", "--map-root-user", "--mount"]
    probe = [*launcher, "mount", "-t", "tmpfs", "tmpfs", tmp_path]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("a private tmpfs is not permitted here")
    assert output_of(meet_a_full_disk, tmp_path, launcher=launcher) == "1"


def fail_writes_after_the_effect(path, briefly):
    def spoil():
        limit_files(1)
        if briefly:
            threading.Timer(0.3, limit_files, [resource.RLIM_INFINITY]).start()

    gateway = Gateway()
    refund = gateway.refund_tool(after=[spoil])
    if not briefly:
        with pytest.raises(JournalError):
            run(path, [refund], REFUND)
        limit_files(resource.RLIM_INFINITY)
    return run(path, [refund], REFUND).calls[0].result, len(gateway.ledger)


@pytest.mark.parametrize("briefly", [True, False])
def test_result_of_an_effect_is_kept_until_it_can_be_written(path, briefly):
    assert in_child(fail_writes_after_the_effect, path, briefly) == ("RF-1", 1)


def test_result_of_an_effect_is_kept_while_the_journals_folder_cannot_be_looked_at(tmp_path):
    volume, aside = tmp_path / "volume", tmp_path / "aside"
    (volume / "data").mkdir(parents=True)

    def restore():
        volume.unlink()
        aside.rename(volume)

    def spoil():
        volume.rename(aside)
        volume.touch()  # Even for root, a path that leads through a file is an error.
        threading.Timer(0.3, restore).start()

    gateway = Gateway()
    result = run(volume / "data/runs.db", [gateway.refund_tool(after=[spoil])], REFUND)
    assert (result.calls[0].result, len(gateway.ledger)) == ("RF-1", 1)


def meet_a_read_only_file(read_first):
    with tempfile.TemporaryDirectory() as folder:
        run(f"{folder}/imports.db", [Gateway().refund_tool()], REFUND)
    if os.geteuid() == 0:
        os.setuid(65534)  # Permissions do not bind root.
    with tempfile.TemporaryDirectory() as folder:
        path, gateway = Path(folder, "runs.db"), Gateway()
        run(path, run_id="earlier")
        path.chmod(0o400)
        if read_first:
            with Journal(path) as journal:
                assert journal.run("earlier").status == "completed"
        with pytest.raises(JournalError, match=r"read-?only"):
            run(path, [gateway.refund_tool()], REFUND)
        assert not gateway.ledger
        path.chmod(0o600)
        return run(path, [gateway.refund_tool()], REFUND).calls[0].attempts, len(gateway.ledger)


@pytest.mark.parametrize("read_first", [False, True])
def test_read_only_file_runs_nothing_and_works_again_once_it_is_writable(read_first):
    assert in_child(meet_a_read_only_file, read_first) == (1, 1)


def replace(path):
    run(path.with_name("other.db"), run_id="other")
    path.with_name("other.db").replace(path)


MISHAPS = {
    "deleted": Path.unlink,
    "replaced": replace,
    "folder deleted": lambda path: shutil.rmtree(path.parent),
    "locks deleted": lambda path: shutil.rmtree(f"{path}-locks"),
    "wal deleted": lambda path: os.unlink(f"{path}-wal"),
    "wal replaced": lambda path: os.replace(shutil.copy(f"{path}-wal", f"{path}-copy"), f"{path}-wal"),
    "folder moved": lambda path: path.parent.rename(f"{path.parent}-moved"),
    "shm deleted": lambda path: os.unlink(f"{path}-shm"),
}


@pytest.mark.parametrize("mishap", MISHAPS)
@pytest.mark.parametrize("quiet_for", [0, 0.1])
def test_next_effect_is_refused_when_the_journal_is_taken_from_a_running_process(path, mishap, quiet_for):
    gateway = Gateway()

    def script(request):
        if request.step == 0:
            time.sleep(quiet_for)  # The files of a folder that has been quiet are checked in another way.
        if request.step == 1:
            MISHAPS[mishap](path)
        return call("refund", order_id=str(request.step), amount=1)

    with pytest.raises(JournalError, match="deleted or replaced"):
        run(path, [gateway.refund_tool()], model=ScriptedModel(script))
    assert len(gateway.ledger) == 1


def test_copy_made_right_after_a_run_holds_that_run(path, tmp_path):
    gateway = Gateway()
    for n in range(3):
        run(path, [gateway.refund_tool()], REFUND, run_id=f"run-{n}")
        copy = shutil.copy(path, tmp_path / f"copy-{n}.db")
        assert run(copy, [gateway.refund_tool()], REFUND, run_id=f"run-{n}").calls[0].result == f"RF-{n + 1}"
    assert len(gateway.ledger) == 3


def test_copy_made_right_after_concurrent_runs_holds_them_all(path, tmp_path):
    async def main():
        model = ScriptedModel(["done"])
        await asyncio.gather(*(run_durable(journal=path, run_id=str(n), prompt="Hi.", model=model) for n in range(20)))
        return shutil.copy(path, tmp_path / "copy.db")

    assert sql(asyncio.run(main()), "SELECT status FROM runs") == ["completed"] * 20


def test_journal_deleted_right_after_a_run_starts_afresh(path):
    gateway = Gateway()
    for _ in range(2):
        run(path, [gateway.refund_tool(**BY_ORDER)], REFUND)
        path.unlink()
    assert len(gateway.ledger) == 2


@pytest.mark.parametrize("restore", [shutil.copy, os.replace])
def test_backup_restored_right_after_a_run_is_whole(path, tmp_path, restore):
    run(path, run_id="kept")
    backup = shutil.copy(path, tmp_path / "backup.db")
    run(path, run_id="undone", prompt="Long. " * 10_000)
    restore(backup, path)
    run(path, run_id="later")
    assert sql(path, "SELECT run_id FROM runs ORDER BY run_id") == ["kept", "later"]
    assert sql(path, "PRAGMA integrity_check") == ["ok"]


def newer_format(path):
    with Journal(path):
        pass
    [table] = sql(path, "SELECT name FROM sqlite_master WHERE sql LIKE '%version_num%'")
    sql(path, f"UPDATE {table} SET version_num = '9999'")


STRANGERS = {
    "not a database": lambda path: path.write_text("order,amount\n" * 100),
    "another program's database": lambda path: sql(path, "CREATE TABLE runs (id)"),
    "newer durable-agent": newer_format,
    "is a folder": Path.mkdir,
}


@pytest.mark.parametrize("use", [run, lambda path: Journal(path, create=False).runs()], ids=["run", "read"])
@pytest.mark.parametrize("cause", STRANGERS)
def test_file_that_is_no_journal_is_named_and_left_unchanged(path, cause, use):
    STRANGERS[cause](path)
    before = contents(path.parent)
    with pytest.raises(JournalError, match=cause):
        use(path)
    assert contents(path.parent) == before


def test_file_of_one_byte_is_not_taken_for_an_empty_journal(path):
    path.write_text("x")
    with pytest.raises(JournalError, match="not a database"):
        run(path)
    assert contents(path.parent) == {"runs.db": b"x"}


def test_missing_folder_is_named_and_reading_creates_nothing(path, tmp_path):
    with pytest.raises(JournalError, match=r"folder .*nowhere does not exist"):
        run(tmp_path / "nowhere" / "runs.db")
    with pytest.raises(JournalError, match="no journal at"):
        Journal(path, create=False)
    assert not contents(tmp_path)


def freeze_inside_a_write(path, frozen):
    def trace(statement):
        if statement == "COMMIT" and armed:
            frozen.touch()
            signal.raise_signal(signal.SIGSTOP)

    def connect(*args, real=sqlite3.connect, **options):
        connection = real(*args, **options)
        connection.set_trace_callback(trace)
        return connection

    armed, sqlite3.connect = [], connect
    run(path, model=ScriptedModel(lambda request: armed.append(True) or "done"))


def test_reading_works_behind_a_writer_that_is_frozen_in_a_transaction(path, tmp_path):
    with Child(freeze_inside_a_write, path, tmp_path / "frozen"):
        eventually((tmp_path / "frozen").exists)
        with Journal(path) as journal:
            assert [info.status for info in journal.runs()] == ["running"]
            assert [entry.kind for entry in journal.timeline("run")] == ["prompt"]
            assert journal.pending() == []
