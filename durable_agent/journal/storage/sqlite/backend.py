"""The `Backend` for a journal in a SQLite file."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import Any
from urllib.parse import quote

from durable_agent.errors import JournalError
from durable_agent.journal.schema import formats
from durable_agent.journal.schema.keys import Key
from durable_agent.journal.storage import versions
from durable_agent.journal.storage.db import WRITE_PATIENCE, Backend, Connection, Db
from durable_agent.journal.storage.sqlite import files, upkeep
from durable_agent.journal.storage.sqlite.link import SQLiteLink
from durable_agent.journal.storage.sqlite.locks import Locks
from durable_agent.journal.storage.vault import SECRET, Vault

# The WAL is kept short. Overwriting a used one syncs faster than extending it, and a short one is read sooner after a
# crash.
_SETTINGS = "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA wal_autocheckpoint = 200"
# The cache is small, because a resume reads each page once, and a page of fresh memory costs more than reading it
# again. Changed pages may outgrow the cache, so that a large commit does not write them twice.
# The WAL grows for as long as a reader holds an old snapshot, and without a limit it would keep that size.
_WRITER_SETTINGS = "PRAGMA cache_size = 100; PRAGMA cache_spill = 2000; PRAGMA journal_size_limit = 4194304"


class SQLite(Backend):
    """A journal in a SQLite file in WAL mode, with one connection for writing and one for reading."""

    driver_errors = (sqlite3.Error, OSError)

    def __init__(self, path: str, key: Key | None) -> None:
        if sqlite3.sqlite_version_info < (3, 35):
            raise JournalError(
                f"A journal needs SQLite 3.35, and this Python has {sqlite3.sqlite_version}. Upgrade it."
            )
        self.location, self.vault = path, Vault(path, key)
        self._locks = Locks(path)
        self._file: files.Identity = None
        self._open: files.OpenFiles | None = None
        self._writer: Connection | None = None
        self._reader: Connection | None = None
        self._writer_turn = threading.Lock()
        self._reader_turn = threading.RLock()
        self._scanner_turn = threading.Lock()
        self._has_format_1 = False
        self._as_read: files.Version = None
        """The file's time and size when the reader was opened, if it was opened as immutable and so sees no changes."""

    @property
    def owner(self) -> str:
        return self._locks.owner

    def is_alive(self, db: Db, owner: str) -> bool:
        return self._locks.is_alive(owner)

    @contextmanager
    def writing(self) -> Iterator[SQLiteLink]:
        """Give a link that takes the write lock only when it needs it, so that others can write until then."""
        with self._writer_turn:
            self._check_place()
            db = self._writer or self._connect_writer()
            try:
                yield SQLiteLink(db, self._has_format_1, self._locks.acquire)
            except BaseException:
                db.cursor.connection.rollback()
                raise
            finally:
                self._locks.release()

    def maintaining(self) -> AbstractContextManager[Callable[[], AbstractContextManager[Connection]]]:
        return nullcontext(self._transaction)

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        with self._alone() as db:
            db.run("BEGIN IMMEDIATE")
            self.vault.admit_writer(*db.one(SECRET))
            yield db
            db.run("COMMIT")

    @contextmanager
    def _alone(self) -> Iterator[Connection]:
        """Lend the writer connection outside any transaction, while no other process writes."""
        with self.writing() as link:
            self._locks.acquire()
            yield link.db

    def may_be_one_rows_fault(self, error: Exception) -> bool:
        return self._writer is not None and not isinstance(error, JournalError)

    @contextmanager
    def scanning(self) -> Iterator[Connection]:
        with self._scanner_turn:
            with self.reading():  # Opening a read checks the file and its format.
                db = Connection(self)
            with closing(db), files.unchanged(self.location, self._as_read):
                db.cursor.executescript("PRAGMA query_only = ON; BEGIN")
                self.vault.admit(*db.one(SECRET))
                yield db

    @contextmanager
    def reading(self) -> Iterator[Db]:
        with self._reader_turn:
            self._check_place()
            if self._reader and self._as_read and self._as_read != files.read_only_version(self.location):
                self._reader.close()
                self._reader = None
            db = self._reader or self._open_reader()
            db.cursor.execute("BEGIN")
            try:
                with files.unchanged(self.location, self._as_read):
                    self.vault.admit(*db.one(SECRET))
                    yield db
            finally:
                db.cursor.connection.rollback()

    def revision(self) -> str | None:
        with self._reader_turn:
            return self._revision() if os.path.exists(self.location) else None

    def is_gone(self) -> bool:
        if self._file is None:
            return False
        opened = self._open
        if opened and not opened.are_gone():
            return self._locks.are_gone()
        # Another thread may have disconnected meanwhile, which removes the -wal and -shm.
        lost_files = opened is not None and opened is self._open
        return lost_files or self._file != files.identify(self.location) or self._locks.are_gone()

    def rest(self) -> None:
        # While a connection is open, the latest commits are in the -wal file alone. A copy of the journal would
        # lack them, and a restored one would have them written over it.
        with self._writer_turn, self._reader_turn:
            try:
                if self._writer and not self.is_gone() and self._locks.try_acquire():
                    # Closing does this too, but only if no other process has the journal open.
                    self._writer.all("PRAGMA wal_checkpoint(PASSIVE)")
            finally:
                self._locks.release()
                self._disconnect()

    def give_space_back(self) -> None:
        upkeep.give_space_back(self._alone)

    def wipe(self) -> None:
        if not upkeep.wipe(self._alone):
            raise JournalError(
                f"Erasing is not finished: the content is gone from the tables, but a reader of {self.location} "
                "holds an older snapshot, so its bytes are still on disk. End that reader, then erase again."
            )

    def rebuild(self) -> None:
        if not upkeep.wipe(self._alone):
            raise JournalError("A reader holds an older snapshot. End it first.")

    def engine_for(self, table: str) -> Any:
        from sqlalchemy import NullPool, create_engine

        with self.reading() as db:
            is_there = db.one("SELECT 1 FROM sqlite_master WHERE name = :table", table=table)
        return create_engine("sqlite://", creator=self.connect, poolclass=NullPool) if is_there else None

    def copy_into(self, copy: sqlite3.Connection) -> None:
        with self.scanning() as db:
            db.cursor.connection.backup(copy)

    def pause_for_fork(self) -> None:
        # A child that inherits an open connection believes that it holds locks which it does not.
        self._scanner_turn.acquire()
        self._writer_turn.acquire()
        self._reader_turn.acquire()
        self._disconnect()

    def resume_after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._locks.close(inherited=True)
        else:
            self._reader_turn.release()
            self._writer_turn.release()
            self._scanner_turn.release()

    def close(self) -> None:
        with self._writer_turn, self._reader_turn:
            self._disconnect()
            self._locks.close()

    def connect(self) -> sqlite3.Connection:
        mode = "ro&immutable=1" if files.read_only_version(self.location) else "rw"
        connection = sqlite3.connect(
            f"file:{quote(os.fsencode(self.location))}?mode={mode}",
            uri=True,
            timeout=WRITE_PATIENCE,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            connection.executescript(_SETTINGS)
        except BaseException:
            connection.close()
            raise
        return connection

    def _connect_writer(self) -> Connection:
        files.check_writable(self.location)
        db = self._reopen_writer() or self._open_writer()
        self._open = files.OpenFiles(self.location, self._file)
        db.cursor.executescript(_WRITER_SETTINGS)
        self._has_format_1 = versions.has_format_1(db)
        self.vault.admit_writer(*db.one(SECRET))
        return db

    def _reopen_writer(self) -> Connection | None:
        """Reconnect after `rest` without the full checks.

        Return None if the file is not a current journal in WAL mode.
        """
        if self._file is not None:
            db = Connection(self)
            try:
                if self._revision_in(db) == formats.REVISIONS[-1] and db.one("PRAGMA journal_mode") == ("wal",):
                    self._writer = db
            finally:
                if not self._writer:
                    db.close()
        return self._writer

    def _open_writer(self) -> Connection:
        if self._file is None:
            files.create(self.location)
        self._revision()  # Another program's file is refused before anything appears beside it.
        self._file = files.identify(self.location)
        self._locks.acquire()
        try:
            revision = self._revision()
            db = Connection(self)
            try:
                self._prepare(db, revision)
            except BaseException:
                db.close()
                raise
        finally:
            self._locks.release()
        self._writer = db
        return db

    def _prepare(self, db: Connection, revision: str | None) -> None:
        if revision is None:
            db.run("PRAGMA auto_vacuum = INCREMENTAL")
        _switch_to_wal(db.cursor)
        if revision is None:
            # Importing SQLAlchemy for this would double the time to the end of a first run.
            db.cursor.executescript(f"BEGIN IMMEDIATE; {formats.NEW_JOURNAL.read_text()} {self.vault.setup()} COMMIT")
        elif revision != formats.REVISIONS[-1]:
            self._migrate(revision)
        db.all("SELECT 1 FROM runs LIMIT 1")  # The -wal and -shm files appear at the first read.

    def _migrate(self, revision: str) -> None:
        from sqlalchemy import NullPool, create_engine, exc

        try:
            with create_engine("sqlite://", creator=self.connect, poolclass=NullPool).begin() as connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                # A lock file has only the random part of its owner's name, so only the owner of a run can be named.
                owners = connection.exec_driver_sql("SELECT DISTINCT owner FROM runs WHERE owner IS NOT NULL")
                names = {owner.rpartition("/")[2]: owner for (owner,) in owners}
                users = [names.get(os.path.basename(path)) for path in self._locks.living()]
                versions.bring_up_to_date(connection, revision, self.location, users)
        except exc.DBAPIError as error:
            assert error.orig
            raise error.orig from None

    def _open_reader(self) -> Connection:
        if not os.path.exists(self.location):
            raise JournalError(f"There is no journal at {self.location}. Check the path.")
        versions.require_current(self._revision(), self.location)
        assert self._reader
        return self._reader

    def _revision(self) -> str | None:
        """Return the journal's format. If it is the latest, keep the connection open as the reader.

        Closing the last connection would copy the whole WAL into the file.
        """
        files.check_kind(self.location)
        with self._reader_turn:
            if not self._reader:
                self._as_read = files.read_only_version(self.location)
            db, revision = self._reader or Connection(self), None
            try:
                db.cursor.executescript("PRAGMA query_only = ON; BEGIN")
                revision = self._revision_in(db)
            finally:
                db.cursor.connection.rollback()
                self._reader = db if revision == formats.REVISIONS[-1] else None
                if self._reader:
                    self._file = self._file or files.identify(self.location)
                else:
                    db.close()
        return revision

    def _revision_in(self, db: Db) -> str | None:
        tables = {name.lower() for (name,) in db.all("SELECT name FROM sqlite_master")}
        if formats.VERSION_TABLE not in tables:
            # The file may also hold an application's tables, unless one has a name that the journal needs.
            tables &= formats.sqlite_names()
        return versions.revision_of(db, tables, self.location)

    def _check_place(self) -> None:
        """Raise if the journal is gone. SQLite would go on writing to a deleted file, where no resume could look."""
        if self.is_gone():
            raise JournalError(
                f"The journal {self.location}, or its -wal, -shm or -locks, was deleted or replaced while in use. "
                "Nothing more is run from it. Put it back, then open it again."
            )

    def _disconnect(self) -> None:
        self._open = None
        for db in (self._reader, self._writer):
            if db:
                db.close()
        self._reader = self._writer = None


def _switch_to_wal(cursor: sqlite3.Cursor) -> None:
    """Turn WAL mode on, retrying while the file is busy. SQLite ignores its busy timeout for this one statement."""
    give_up_at = time.monotonic() + WRITE_PATIENCE
    while True:
        try:
            (mode,) = cursor.execute("PRAGMA journal_mode = WAL").fetchone()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > give_up_at:
                raise
            time.sleep(0.005)
        else:
            if mode != "wal":
                raise JournalError("This file system does not support SQLite's WAL mode. Use a local disk.")
            return
