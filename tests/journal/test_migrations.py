"""Journals of every format are resumed, and the migrations lead to the declared schema."""

import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from importlib import resources

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from fixture_journal import FIXTURES, story
from processes import Child
from sqlalchemy import NullPool, create_engine
from world import REFUND, Gateway, asked, blocked, eventually, run

from durable_agent import Journal, JournalError, RunCancelledError, RunConflictError
from durable_agent.journal.schema import formats, tables
from durable_agent.journal.storage import versions

MIGRATIONS = resources.files("durable_agent.migrations")
LATER = """
from alembic import op
revision, down_revision = "later", {last!r}
def upgrade():
    op.execute("ALTER TABLE runs ADD COLUMN colour TEXT")
    {then}
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


def query(path, sql):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(sql).fetchall()


def layout(path):
    """Columns come from the pragma, since a migration may word a table differently."""
    found = query(path, f"SELECT type, name, sql FROM sqlite_master WHERE tbl_name <> '{formats.VERSION_TABLE}'")
    return {
        name: (query(path, f"PRAGMA table_info({name})"), "AUTOINCREMENT" in sql)
        if kind == "table"
        else (sql or "").split()
        for kind, name, sql in found
    }


def load(path, revision):
    with closing(sqlite3.connect(path)) as db:
        db.executescript((FIXTURES / f"journal-{revision}.sql").read_text())


def test_migrations_produce_the_declared_schema(path, tmp_path):
    with create_engine(f"sqlite:///{path}", poolclass=NullPool).begin() as connection:
        versions.migrate(connection)
        context = MigrationContext.configure(connection, opts={"version_table": formats.VERSION_TABLE})
        assert compare_metadata(context, tables.metadata) == []
    Journal(tmp_path / "new.db").close()
    assert layout(path) == layout(tmp_path / "new.db")
    scripts = ScriptDirectory(str(MIGRATIONS)).walk_revisions()
    assert tuple(script.revision for script in scripts)[::-1] == formats.REVISIONS


def test_script_for_new_journals_is_up_to_date():
    assert formats.NEW_JOURNAL.read_text() == tables.sqlite_script()


@pytest.mark.parametrize("revision", formats.REVISIONS)
@pytest.mark.plain_journal
def test_every_run_of_a_stored_journal_resumes(path, tmp_path, revision):
    load(path, revision)
    gateway = Gateway()
    for name in ("completed", "failed", "crashed-in-model"):
        assert story(path, name, gateway=gateway).output == "done"
    with Journal(path) as journal:
        journal.resolve(story(path, "awaiting-approval", gateway=gateway, go=asked, needs_approval=True).id, "approve")
        for name in ("awaiting-approval", "approved"):
            story(path, name, gateway=gateway, needs_approval=True)
        for name in ("in-doubt", "crashed-in-effect"):
            journal.resolve(story(path, name, gateway=gateway, go=blocked).id, "done", result="RF-9")
            assert story(path, name, gateway=gateway).calls[0].result == "RF-9"
    for name, error in (("cancelled", RunCancelledError), ("pruned", RunConflictError), ("erased", RunConflictError)):
        with pytest.raises(error, match=name):
            story(path, name, gateway=gateway)
    assert story(path, "again/cancelled", order="cancelled", gateway=gateway, go=blocked).run_id == "cancelled"
    for order in ("completed", "pruned", "erased", "released"):
        story(path, f"again/{order}", order=order, gateway=gateway)
    refunded = [entry["order_id"] for entry in gateway.ledger]
    assert refunded == ["crashed-in-model", "awaiting-approval", "approved", "released"]
    Journal(tmp_path / "new.db").close()
    assert layout(path) == layout(tmp_path / "new.db")


@pytest.fixture
def upgrade_package(tmp_path, monkeypatch):
    def install(then="pass"):
        folder, files = shutil.copytree(str(MIGRATIONS), tmp_path / "migrations"), resources.files
        (folder / "versions" / "later.py").write_text(LATER.format(last=formats.REVISIONS[-1], then=then))
        monkeypatch.setattr(resources, "files", lambda name: folder if "migrations" in str(name) else files(name))
        monkeypatch.setattr(formats, "REVISIONS", (*formats.REVISIONS, "later"))

    return install


def test_running_migrates_and_reading_does_not(path, upgrade_package):
    gateway = Gateway()
    with Journal(path) as journal:
        first = run(journal, [gateway.refund_tool()], REFUND)
    upgrade_package()
    before = path.read_bytes()
    with Journal(path) as journal:
        with pytest.raises(JournalError, match="reading never migrates"):
            journal.runs()
        assert path.read_bytes() == before
        assert run(journal, [gateway.refund_tool()], REFUND) == first
    assert (query(path, "SELECT colour FROM runs"), gateway.total) == ([(None,)], 80)


def test_migrate_names_the_format_before_and_after(path, upgrade_package):
    with Journal(path) as journal:
        run(journal)
    old = formats.REVISIONS[-1]
    upgrade_package()
    with Journal(path, create=False) as journal:
        assert [journal.migrate(), journal.migrate()] == [(old, "later"), ("later", "later")]
        assert journal.run("run").status == "completed"


def test_migration_that_fails_changes_nothing(path, upgrade_package):
    Journal(path).close()
    before = layout(path)
    upgrade_package(then='op.execute("SELECT * FROM nowhere")')
    with Journal(path) as journal, pytest.raises(JournalError, match="nowhere"):
        run(journal)
    assert layout(path) == before


def test_migration_is_refused_while_another_process_is_live(path, upgrade_package):
    program = "import sys, durable_agent; j = durable_agent.Journal(sys.argv[1]); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", program, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as old:
        assert old.stdout.readline()
        upgrade_package()
        with pytest.raises(JournalError, match="an older version is using it"):
            run(path)
    assert run(path).output == "done"


def test_backup_of_an_older_format_says_how_to_back_up_before_migrating(journal_url, tmp_path, upgrade_package):
    run(journal_url)
    upgrade_package()
    advice = r"Before you migrate.*release that wrote it.*pg_dump"
    with Journal(journal_url, create=False) as journal, pytest.raises(JournalError, match=advice):
        journal.backup(tmp_path / "backup.db")
    assert not (tmp_path / "backup.db").exists()


def stay_in_a_run(url, reached):
    run(url, [Gateway().refund_tool(before=[lambda: (reached.write_text(str(os.getpid())), signal.pause())])], REFUND)


def test_refusal_to_migrate_names_the_process_that_is_in_the_way(journal_url, tmp_path, upgrade_package):
    reached = tmp_path / "reached"
    with Child(stay_in_a_run, journal_url, reached):
        eventually(lambda: reached.exists() and reached.read_text())
        upgrade_package()
        with Journal(journal_url, create=False) as journal, pytest.raises(JournalError) as raised:
            journal.migrate()
    assert f"{socket.gethostname()}:{reached.read_text()})" in str(raised.value)
