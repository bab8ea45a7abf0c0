"""A journal in its own schema of a PostgreSQL database.

One session both writes and holds the advisory lock that shows this process as alive, so every commit proves that
the lock was held. Writers take turns, as on SQLite, which is what lets the transitions be the same.
"""

import hashlib
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any

import psycopg
from sqlalchemy import URL, create_engine
from sqlalchemy.exc import DBAPIError

from durable_agent.errors import JournalError
from durable_agent.journal.schema import formats, tables, versions
from durable_agent.journal.storage import processes
from durable_agent.journal.storage.db import Backend, Db, UnsettledCommit
from durable_agent.journal.storage.postgres import sessions
from durable_agent.journal.storage.postgres.pipeline import Refused
from durable_agent.journal.storage.postgres.sessions import Session
from durable_agent.journal.storage.processes import Fate
from durable_agent.journal.storage.sqlite.locks import WRITE_PATIENCE, new_owner_name

_READ_BACK_PATIENCE = 10.0
_inherited: list[Db] = []
"""Kept for ever in a forked child: closing one would end its parent's session."""


class Postgres(Backend):
    driver_errors = (psycopg.Error, DBAPIError, sqlite3.Error, OSError)

    def __init__(self, url: URL, location: str) -> None:
        self.location = location
        self._schema = str(url.query.get("schema", "durable_agent"))
        self.engine = sessions.engine_for(url.difference_update_query(["schema"]))
        self._turn_key = _lock_key(hashlib.sha256(self._schema.encode()).hexdigest())
        self._owner = ""
        self._held_lock: int | None = None
        """The key of the lock that the latest writer session took."""
        self._commits = 0
        self._writer: Session | None = None
        self._reader: Session | None = None
        self._writer_turn = threading.Lock()
        self._reader_turn = threading.RLock()

    @property
    def owner(self) -> str:
        return self._owner

    def connect(self) -> Any:
        return self.engine.raw_connection()

    def is_alive(self, db: Db, owner: str) -> bool:
        if owner == self._owner and db is self._writer:
            return True
        (free,) = db.one("SELECT pg_try_advisory_xact_lock_shared(:key)", key=_lock_key(owner.rpartition("/")[2]))
        # The server takes a moment to notice a death.
        return not free and _local_fate(owner) != "dead"

    def fate(self, db: Db, owner: str) -> Fate:
        return "alive" if self.is_alive(db, owner) else _local_fate(owner)

    def write(self, changes: Callable[[Db], None]) -> None:
        with self._writer_turn:
            db = self._begin()
            try:
                changes(db)
                self._commit(db)
            except BaseException:
                with suppress(psycopg.Error):
                    _roll_back(db)
                raise

    @contextmanager
    def _own_session(self) -> Iterator[Db]:
        with self._opening() as db, closing(db):
            yield db

    @contextmanager
    def reading(self) -> Iterator[Db]:
        begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
        with self._reader_turn:
            if self._reader:
                try:
                    self._reader.script(begin)
                except psycopg.Error:
                    self._drop_reader()
            if not self._reader:
                self._reader = self._open_reader()
                self._reader.script(begin)
            try:
                yield self._reader
            finally:
                with suppress(psycopg.Error):
                    self._reader.script("ROLLBACK")

    def revision(self) -> str | None:
        with self._own_session() as db:
            return self._revision(db)

    def is_gone(self) -> bool:
        return False

    def give_space_back(self) -> None:
        with self._own_session() as db:
            db.run(f"VACUUM {', '.join(tables.metadata.tables)}")

    def wipe(self) -> None:
        self.give_space_back()

    def copy_into(self, copy: sqlite3.Connection) -> None:
        with create_engine("sqlite://", creator=lambda: copy).begin() as connection:
            tables.create(connection)
        copy.execute("BEGIN")
        with self.reading() as db:
            for name, table in tables.metadata.tables.items():
                columns, marks = ", ".join(table.columns.keys()), ", ".join("?" * len(table.columns))
                rows = db.cursor.stream(f"SELECT {columns} FROM {name}")
                copy.executemany(f"INSERT INTO {name} ({columns}) VALUES ({marks})", rows)
        copy.execute("COMMIT")

    def pause_for_fork(self) -> None:
        self._writer_turn.acquire()
        self._reader_turn.acquire()

    def resume_after_fork(self, *, in_child: bool) -> None:
        if not in_child:
            self._reader_turn.release()
            self._writer_turn.release()
            return
        # While a child holds the socket open, its parent's death would not end the session.
        with open(os.devnull) as nothing:
            for db in filter(None, (self._writer, self._reader)):
                _inherited.append(db)
                with suppress(psycopg.Error):
                    os.dup2(nothing.fileno(), db.cursor.connection.fileno(), inheritable=False)

    def close(self) -> None:
        with self._writer_turn, self._reader_turn:
            if self._writer:
                with suppress(psycopg.Error):
                    self._writer.changes("DELETE FROM writers WHERE owner = :owner", owner=self._owner)
            self._drop_writer()
            self._drop_reader()

    def _drop_writer(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None

    def _drop_reader(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader = None

    def _begin(self) -> Session:
        if self._writer:
            try:
                return self._take_turn(self._writer)
            except Refused:
                _roll_back(self._writer)
                raise
            except psycopg.Error:
                self._drop_writer()
        self._writer = self._open_writer()
        return self._take_turn(self._writer)

    def _take_turn(self, db: Session) -> Session:
        db.run("BEGIN")
        if db.one(f"SELECT pg_backend_pid(), pg_advisory_xact_lock({self._turn_key})")[0] != db.connection.server_pid:
            self._drop_writer()
            raise sessions.shared_sessions(self)
        return db

    def _commit(self, db: Session) -> None:
        self._commits += 1
        number = self._commits
        db.run(
            """UPDATE writers SET commits = :number, since = now()
            WHERE owner = :owner AND pg_current_xact_id_if_assigned() IS NOT NULL""",
            owner=self._owner,
            number=number,
        )
        try:
            db.execute("COMMIT", {})
        except Refused:
            raise  # It was rolled back. The session holds other runs, and is sound.
        except psycopg.Error:
            self._drop_writer()
            if not self._has_committed(self._owner, number):
                raise

    def _has_committed(self, owner: str, number: int) -> bool:
        """The acknowledgement was lost. Once the turn is free, that transaction has ended one way or the other."""
        give_up_at = time.monotonic() + _READ_BACK_PATIENCE
        while True:
            try:
                db = self._begin()
                found = db.one("SELECT commits FROM writers WHERE owner = :owner", owner=owner)
                _roll_back(db)
                return bool(found and found[0] == number)
            except (psycopg.Error, DBAPIError, JournalError) as error:
                self._drop_writer()
                if time.monotonic() > give_up_at:
                    raise UnsettledCommit(
                        f"The journal {self.location} went away during a commit. Call again once it is back; "
                        "nothing is repeated."
                    ) from error
                time.sleep(0.1)

    def _opening(self) -> AbstractContextManager[Session]:
        return sessions.opening(self, self._schema)

    def _open_writer(self) -> Session:
        """Under a new name: what the last session held may have been taken over since."""
        self._owner = owner = f"{new_owner_name()}.{processes.birthmark()}"
        with self._opening() as db:
            self._end_abandoned_session(db)
            # A process that freezes in the middle of its turn would otherwise stop every other for good.
            db.script(f"SET idle_in_transaction_session_timeout = '{WRITE_PATIENCE / 2:.0f}s'")
            if self._revision(db) != formats.REVISIONS[-1]:
                self._migrate(db)
            self._held_lock = _lock_key(owner.rpartition("/")[2])
            db.run("SELECT pg_advisory_lock(:key)", key=self._held_lock)
            db.run("INSERT INTO writers (owner, since) VALUES (:owner, now())", owner=owner)
            # Each commit renews `since`, so a row that is still needed for a read-back is never this old.
            old = "CAST(since AS timestamptz) < now() - interval '1 day'"
            for (other,) in db.all(f"SELECT owner FROM writers WHERE {old}"):
                if not self.is_alive(db, other):
                    db.run(f"DELETE FROM writers WHERE owner = :owner AND {old}", owner=other)
            db.start_pipeline()
        return db

    def _end_abandoned_session(self, db: Session) -> None:
        """A stalled proxy keeps open a session that this process gave up, whose lock would hold runs for ever."""
        if self._held_lock is None:
            return
        # A role that the URL switches to may lack the right. The runs are then held until the proxy lets go.
        with suppress(psycopg.errors.InsufficientPrivilege):
            db.run(
                """SELECT pg_terminate_backend(pid, 5000) FROM pg_locks
                WHERE locktype = 'advisory' AND mode = 'ExclusiveLock' AND granted AND objsubid = 1
                AND (CAST(classid AS bigint) << 32 | CAST(objid AS bigint)) = :key""",
                key=self._held_lock,
            )

    def _migrate(self, db: Session) -> None:
        with self.engine.connect().execution_options(isolation_level="READ COMMITTED") as connection:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({self._turn_key})")
            revision = self._revision(db)
            # Creating needs a right on the database that a role with a ready schema may lack.
            if not db.one("SELECT 1 FROM pg_namespace WHERE nspname = :name", name=self._schema):
                connection.exec_driver_sql(f'CREATE SCHEMA "{self._schema}"')
            connection.exec_driver_sql(f'SET LOCAL search_path = "{self._schema}"')
            in_use = revision is not None and any(self.is_alive(db, o) for (o,) in db.all("SELECT owner FROM writers"))
            versions.bring_up_to_date(connection, revision, self.location, in_use)
            connection.commit()

    def _open_reader(self) -> Session:
        with self._opening() as db:
            versions.require_current(self._revision(db), self.location)
            # By default the planner reads every entry to spare itself a thousand look-ups, at 25 times the cost.
            db.script("SET random_page_cost = 1.1; SET jit = off")
        return db

    def _revision(self, db: Db) -> str | None:
        found = db.all("SELECT tablename FROM pg_tables WHERE schemaname = :name", name=self._schema)
        return versions.revision_of(db, {name for (name,) in found}, self.location)


def _roll_back(db: Session) -> None:
    db.execute("ROLLBACK", {})


def _lock_key(hex_digits: str) -> int:
    """Far above the small numbers that applications tend to lock."""
    return 0x0DA << 48 | int(hex_digits[:12], 16)


def _local_fate(owner: str) -> Fate:
    where, _, token = owner.rpartition("/")
    return processes.fate_of(int(where.rpartition(":")[2]), token.partition(".")[2])
