"""Copying the journal as of one moment. The copy is a SQLite journal, whichever database the original is in."""

import os
import sqlite3
import tempfile
from contextlib import closing

from durable_agent.errors import InvalidInputError, JournalError
from durable_agent.journal.queries import lookups
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.schema import formats
from durable_agent.journal.storage.db import Backend


def back_up(backend: Backend, path: str, tenant: Tenant) -> None:
    """Write a backup to the new file `path`, with only one tenant's runs unless `tenant` is `...`."""
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        raise InvalidInputError(f"The folder {folder} does not exist. Create it, or choose another backup path.")
    # SQLite would apply another database's leftover log to the backup.
    for taken in filter(os.path.lexists, (path, f"{path}-wal", f"{path}-journal")):
        raise InvalidInputError(f"{taken} exists, and a backup never overwrites. Choose a new file name.")
    try:
        if backend.revision() in formats.REVISIONS[:-1]:
            raise JournalError(
                f"No backup was made: {backend.location} has an older format. Before you migrate it, back it up with "
                "`durable-agent backup` of the release that wrote it, or on PostgreSQL with `pg_dump`."
            )
        with tempfile.TemporaryDirectory(prefix=".backup-", dir=folder) as private:
            draft = os.path.join(private, "draft")
            os.close(os.open(draft, os.O_CREAT | os.O_WRONLY, 0o600))
            with closing(sqlite3.connect(draft, isolation_level=None)) as copy:
                backend.copy_into(copy)
                copy.executescript("PRAGMA journal_mode = DELETE")
                # The copy will not know what these runs do from now on, so they are marked as restored.
                copy.execute("UPDATE runs SET restored = restored + 1 WHERE status IN ('running', 'paused', 'failed')")
                if tenant is not ...:
                    _keep_only(copy, tenant)
            _sync(draft)
            os.link(draft, path)  # Unlike a rename, it fails if the name has been taken meanwhile.
        _sync(folder)
    except backend.driver_errors as error:
        raise JournalError(f"No backup was made at {path}: {error}. The journal is unchanged.") from error


def _keep_only(copy: sqlite3.Connection, tenant: Tenant) -> None:
    """Delete from the copy everything that does not belong to this tenant."""
    own = f"SELECT run_id FROM runs WHERE {lookups.of_tenant(tenant)}"
    for table in (
        "entries",
        "attempts",
        "work",
        "questions",
        "waiters",
        "waits",
        "deliveries",
        "unshared_calls",
        "releases",
        "runs",
    ):
        copy.execute(f"DELETE FROM {table} WHERE run_id IS NULL OR run_id NOT IN ({own})", lookups.bind_tenant(tenant))
    copy.execute(
        """DELETE FROM origins WHERE digest NOT IN (
            WITH used AS (SELECT * FROM origins WHERE digest IN (SELECT origin FROM entries))
            SELECT digest FROM used UNION SELECT instructions FROM used UNION SELECT schemas FROM used)"""
    )
    # The tables of an application that shares the file would hold the data of every tenant.
    for kind, name in copy.execute("SELECT type, name FROM sqlite_master WHERE type IN ('table', 'view')").fetchall():
        if name not in formats.sqlite_names() and not name.startswith("sqlite_"):
            quoted = name.replace('"', '""')
            copy.execute(f'DROP {kind} IF EXISTS "{quoted}"')
    copy.execute("VACUUM")


def _sync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
