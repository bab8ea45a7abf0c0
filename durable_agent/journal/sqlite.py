"""A journal in a SQLite file."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import quote

from sqlalchemy import NullPool, create_engine
from sqlalchemy.exc import DBAPIError

from durable_agent.errors import JournalError
from durable_agent.journal import versions
from durable_agent.journal.db import Backend, Db
from durable_agent.journal.locks import WRITE_PATIENCE, Locks


class SQLite(Backend):
    driver_errors = (sqlite3.Error, DBAPIError, OSError)

    def __init__(self, path: str) -> None:
        self.location = path
        self.engine = create_engine("sqlite://", creator=self._connect, poolclass=NullPool)
        self._locks = Locks(path)
        self._file: tuple[int, int] | None = None
        self._writer: Db | None = None
        self._reader: Db | None = None
        self._writer_turn = threading.Lock()
        self._reader_turn = threading.RLock()

    @property
    def owner(self) -> str:
        return self._locks.owner

    def is_alive(self, db: Db, owner: str) -> bool:
        return self._locks.is_alive(owner)

    @contextmanager
    def writing(self) -> Iterator[Db]:
        with self.alone() as db:
            try:
                db.cursor.execute("BEGIN IMMEDIATE")
                yield db
                db.cursor.execute("COMMIT")
            except BaseException:
                db.cursor.connection.rollback()
                raise

    @contextmanager
    def alone(self) -> Iterator[Db]:
        with self._writer_turn:
            self._check_place()
            db = self._writer or self._open_writer()
            self._locks.acquire()
            try:
                yield db
            finally:
                self._locks.release()

    @contextmanager
    def reading(self) -> Iterator[Db]:
        with self._reader_turn:
            self._check_place()
            db = self._reader or self._open_reader()
            db.cursor.execute("BEGIN")
            try:
                yield db
            finally:
                db.cursor.connection.rollback()

    def is_blank(self) -> bool:
        with self._reader_turn:
            return not os.path.exists(self.location) or self._revision() is None

    def is_gone(self) -> bool:
        return self._file is not None and (self._file != self._identify() or self._locks.are_gone())

    def pause_for_fork(self) -> None:
        # A child that inherits an open connection believes that it holds locks which it does not.
        self._writer_turn.acquire()
        self._reader_turn.acquire()
        self._disconnect()

    def resume_after_fork(self, *, in_child: bool) -> None:
        if in_child:
            self._locks.close(inherited=True)
        else:
            self._reader_turn.release()
            self._writer_turn.release()

    def close(self) -> None:
        with self._writer_turn, self._reader_turn:
            self._disconnect()
            self._locks.close()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"file:{quote(os.fsencode(self.location))}?mode=rw",
            uri=True,
            timeout=WRITE_PATIENCE,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            connection.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
        except BaseException:
            connection.close()
            raise
        return connection

    def _open_writer(self) -> Db:
        if self._file is None:
            self._create_file()
        self._revision()  # Another program's file is refused before anything appears beside it.
        self._file = self._identify()
        self._locks.acquire()
        try:
            revision = self._revision()
            with self.engine.connect() as connection:
                if revision is None:
                    connection.exec_driver_sql("PRAGMA auto_vacuum = INCREMENTAL")
                _switch_to_wal(connection.connection.cursor())
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                versions.bring_up_to_date(connection, revision, self.location, bool(self._locks.living()))
                connection.commit()
                # While this connection is open, closing the other one does not checkpoint.
                self._writer = Db(self)
                self._writer.all("SELECT 1 FROM runs LIMIT 1")
        finally:
            self._locks.release()
        return self._writer

    def _open_reader(self) -> Db:
        if not os.path.exists(self.location):
            raise JournalError(f"There is no journal at {self.location}. Check the path.")
        versions.require_current(self._revision(), self.location)
        self._file = self._identify()
        self._reader = Db(self)
        self._reader.run("PRAGMA query_only = ON")
        return self._reader

    def _create_file(self) -> None:
        folder = os.path.dirname(self.location)
        if not os.path.isdir(folder):
            raise JournalError(f"The folder {folder} does not exist. Create it, or choose another journal path.")
        # Exclusively, since closing any descriptor of an open database would drop SQLite's locks on it.
        with suppress(FileExistsError):
            os.close(os.open(self.location, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))

    def _revision(self) -> str | None:
        if os.path.isdir(self.location):
            raise JournalError(f"{self.location} is a folder. Name a file in it, such as runs.db.")
        db = Db(self)
        try:
            db.run("BEGIN")
            tables = {name for (name,) in db.all("SELECT name FROM sqlite_master WHERE type = 'table'")}
            return versions.revision_of(db, tables, self.location)
        finally:
            db.close()

    def _identify(self) -> tuple[int, int] | None:
        try:
            found = os.stat(self.location)
        except FileNotFoundError:
            return None
        return found.st_dev, found.st_ino

    def _check_place(self) -> None:
        """SQLite would go on writing to a deleted file, where no resume could find the record."""
        if self.is_gone():
            raise JournalError(
                f"The journal {self.location}, or its -locks folder, was deleted or replaced while in use. "
                "Nothing more is run from it. Put it back, then open it again."
            )

    def _disconnect(self) -> None:
        for db in (self._reader, self._writer):
            if db:
                db.close()
        self._reader = self._writer = None


def _switch_to_wal(cursor: object) -> None:
    """SQLite ignores its busy timeout for this one statement."""
    assert isinstance(cursor, sqlite3.Cursor)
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
