"""Upkeep of the file itself. Only SQLite has these statements."""

import os
import sqlite3
import tempfile
import time
from contextlib import closing

from durable_agent.errors import InvalidInputError, JournalError
from durable_agent.journal import queries
from durable_agent.journal.db import Backend, Db
from durable_agent.journal.queries import Tenant
from durable_agent.journal.writer import journal_errors

TURN_FOR_OTHERS = 0.006
"""Longer than a process that waits for the write lock sleeps between its tries."""
_PAGES_PER_BATCH = 500
_READER_PATIENCE = 3.0


def give_space_back(backend: Backend) -> None:
    with journal_errors(backend):
        with backend.alone() as db:
            (free,) = db.one("PRAGMA freelist_count")
        for _ in range(0, free, _PAGES_PER_BATCH):
            with backend.alone() as db:
                # The pragma frees one page a step, and only a script is stepped to its end.
                db.cursor.executescript(f"PRAGMA incremental_vacuum({_PAGES_PER_BATCH})")
            time.sleep(TURN_FOR_OTHERS)
        # Behind a reader, the file shrinks at a later checkpoint instead.
        _empty_wal(backend)


def wipe(backend: Backend) -> None:
    """Leave no deleted bytes. Only a rebuild also clears the stale copies in the unused parts of live pages."""
    with journal_errors(backend):
        with backend.alone() as db:
            db.run("VACUUM")
        give_up_at = time.monotonic() + _READER_PATIENCE
        while not _empty_wal(backend):
            if time.monotonic() > give_up_at:
                raise JournalError(
                    f"Erasing is not finished: the content is gone from the tables, but a reader of {backend.location} "
                    "holds an older snapshot, so its bytes are still on disk. End that reader, then erase again."
                )
            time.sleep(0.05)


def back_up(backend: Backend, path: str, tenant: Tenant) -> None:
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        raise InvalidInputError(f"The folder {folder} does not exist. Create it, or choose another backup path.")
    # SQLite would apply another database's leftover log to the backup.
    for taken in filter(os.path.lexists, (path, f"{path}-wal", f"{path}-journal")):
        raise InvalidInputError(f"{taken} exists, and a backup never overwrites. Choose a new file name.")
    try:
        with tempfile.TemporaryDirectory(prefix=".backup-", dir=folder) as private:
            draft = os.path.join(private, "draft")
            os.close(os.open(draft, os.O_CREAT | os.O_WRONLY, 0o600))
            with closing(sqlite3.connect(draft, isolation_level=None)) as copy:
                with backend.reading() as db:
                    db.cursor.connection.backup(copy)
                copy.executescript("PRAGMA journal_mode = DELETE")
                if tenant is not ...:
                    _keep_only(copy, tenant)
            _sync(draft)
            os.link(draft, path)  # Unlike a rename, it fails if the name has been taken meanwhile.
        _sync(folder)
    except backend.driver_errors as error:
        raise JournalError(f"No backup was made at {path}: {error}. The journal is unchanged.") from error


def _keep_only(copy: sqlite3.Connection, tenant: Tenant) -> None:
    own = f"SELECT run_id FROM runs WHERE {queries.of_tenant(tenant)}"
    for table in ("entries", "work", "questions", "waiters", "releases", "runs"):
        copy.execute(f"DELETE FROM {table} WHERE run_id IS NULL OR run_id NOT IN ({own})", queries.bind_tenant(tenant))
    copy.execute("VACUUM")


def _empty_wal(backend: Backend) -> bool:
    with backend.alone() as db:
        # Waiting for a reader here would keep every run waiting too.
        patience = _set_busy_timeout(db, 0)
        try:
            busy, _, _ = db.one("PRAGMA wal_checkpoint(TRUNCATE)")
        finally:
            _set_busy_timeout(db, patience)
    return not busy


def _set_busy_timeout(db: Db, milliseconds: int) -> int:
    (before,) = db.one("PRAGMA busy_timeout")
    db.one(f"PRAGMA busy_timeout = {milliseconds:d}")
    return int(before)


def _sync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
