"""The `Backend` for a journal in its own schema of a PostgreSQL database.

One session both writes and holds the advisory lock that shows this process as alive, so every commit proves that the
lock was held. `link.py` has the statements that this session sends.
"""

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
from durable_agent.journal.schema import formats, tables
from durable_agent.journal.schema.keys import Key
from durable_agent.journal.storage import processes, versions
from durable_agent.journal.storage.db import WRITE_PATIENCE, Backend, Connection, Db, Link, Stale, UnsettledCommit
from durable_agent.journal.storage.postgres import sessions, upkeep
from durable_agent.journal.storage.postgres.link import PostgresLink, Queries
from durable_agent.journal.storage.postgres.pipeline import Pipeline, Refused
from durable_agent.journal.storage.postgres.sessions import Session, lock_key
from durable_agent.journal.storage.vault import SECRET, Vault
from durable_agent.records import Fate

# These make the writer find every row through an index, whatever the statistics say about a fast-growing table.
_WRITER_SETTINGS = """SET durable_agent.sound = 'true'; SET plan_cache_mode = force_generic_plan; SET jit = off;
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off"""
_CONFLICTS = ("40001", "40P01", "55P03")
"""The SQLSTATEs of a serialisation failure, a deadlock and a lock timeout. After these the transaction is retried."""
_SNAPSHOT = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
# By default the planner would read every entry to avoid a thousand index look-ups, at 25 times the cost.
_INDEXED_READS = "SET random_page_cost = 1.1; SET jit = off"
_READ_BACK_PATIENCE = 10.0
"""The seconds to keep trying to find out whether a commit went through, after its connection was lost."""
_inherited: list[Session] = []
"""The sessions that a forked child has inherited. It keeps them for ever, since closing one ends it for the parent."""


class Postgres(Backend):
    """A journal in PostgreSQL, with one session for writing and one for reading."""

    driver_errors = (psycopg.Error, DBAPIError, sqlite3.Error, OSError)

    def __init__(self, url: URL, location: str, key: Key | None) -> None:
        self.location, self.vault = location, Vault(location, key)
        self._schema = str(url.query.get("schema", "durable_agent"))
        self.engine = sessions.engine_for(url.difference_update_query(["schema"]))
        self._owner = ""
        self._held_lock: int | None = None
        """The key of the lock that the latest writer session took."""
        self._commits = 0
        self._writer: Session | None = None
        self._pipeline: Pipeline | None = None
        self._has_format_1 = False
        self._reader: Session | None = None
        self._writer_turn = threading.Lock()
        self._reader_turn = threading.RLock()

    @property
    def owner(self) -> str:
        return self._owner

    def connect(self) -> Any:
        return self.engine.raw_connection()

    def is_alive(self, db: Db, owner: str) -> bool:
        if owner == self._owner and isinstance(db, Queries):
            return True  # The writer session holds the lock itself, so a try would succeed and make it look dead.
        (free,) = db.one("SELECT pg_try_advisory_xact_lock_shared(:key)", key=lock_key(owner.rpartition("/")[2]))
        # The server takes a moment to notice a death, so a process on this machine is checked directly too.
        return not free and _local_fate(owner) != "dead"

    def fate(self, db: Db, owner: str) -> Fate:
        return "alive" if self.is_alive(db, owner) else _local_fate(owner)

    @contextmanager
    def writing(self) -> Iterator[Link]:
        with self._writer_turn:
            earlier = self._writer
            session, pipeline = self._writer_session()
            self._commits += 1
            owner, number, link = self._owner, self._commits, None
            try:
                link = PostgresLink(session, pipeline, number, self._has_format_1)
                yield link
            except BaseException as error:
                if isinstance(error, psycopg.Error) and not isinstance(error, Refused):
                    self._drop_writer()
                    if link and link.writes and link.has_sent_commit and self._has_committed(owner, number):
                        return
                    if session is earlier:
                        raise Stale from error
                else:
                    self._roll_back(pipeline)
                if isinstance(error, Refused) and error.sqlstate in _CONFLICTS:
                    raise Stale from error
                raise

    def may_be_one_rows_fault(self, error: Exception) -> bool:
        return self._writer is not None and not isinstance(error, JournalError)

    @contextmanager
    def maintaining(self) -> Iterator[Callable[[], AbstractContextManager[Connection]]]:
        """Open a separate session for maintenance, so that this process's runs do not wait for it."""

        @contextmanager
        def transaction() -> Iterator[Connection]:
            with db.connection.transaction():
                self.vault.admit_writer(*db.one(SECRET))
                yield db

        with self._own_session() as db:
            _limit_idling(db)
            db.script(_INDEXED_READS)
            yield transaction

    @contextmanager
    def _own_session(self) -> Iterator[Session]:
        with self._opening() as db, closing(db):
            yield db

    @contextmanager
    def scanning(self) -> Iterator[Connection]:
        with closing(self._open_reader()) as db:
            self.vault.admit(_take_snapshot(db))
            yield db

    @contextmanager
    def reading(self) -> Iterator[Db]:
        with self._reader_turn:
            if self._reader:
                try:
                    secret = _take_snapshot(self._reader)
                except psycopg.Error:
                    self._drop_reader()
            if not self._reader:
                self._reader = self._open_reader()
                secret = _take_snapshot(self._reader)
            try:
                self.vault.admit(secret)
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

    def rebuild(self) -> None:
        with self._own_session() as db:
            upkeep.rebuild(db)

    def engine_for(self, table: str) -> Any:
        with self.engine.connect() as connection:
            may_change = "SELECT has_table_privilege(to_regclass(%s), 'DELETE')"
            return self.engine if connection.exec_driver_sql(may_change, (table,)).scalar() else None

    def copy_into(self, copy: sqlite3.Connection) -> None:
        with create_engine("sqlite://", creator=lambda: copy).begin() as connection:
            tables.create(connection)
        copy.execute("BEGIN")
        with self.scanning() as db:
            for name, table in tables.metadata.tables.items():
                columns, marks = ", ".join(table.columns.keys()), ", ".join("?" * len(table.columns))
                rows = db.stream(f"SELECT {columns} FROM {name}")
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
            if self._pipeline:
                with suppress(psycopg.Error):
                    self._pipeline.send("DELETE FROM writers WHERE owner = $1", [self._owner])
                    self._pipeline.wait()
            self._drop_writer()
            self._drop_reader()

    def _drop_writer(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = self._pipeline = None

    def _drop_reader(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader = None

    def _writer_session(self) -> tuple[Session, Pipeline]:
        try:
            if self._pipeline:
                self._pipeline.check_connection()
        except psycopg.Error:
            self._drop_writer()
        if not (self._writer and self._pipeline):
            self._writer = self._open_writer()
            self._pipeline = Pipeline(self._writer.connection)
        return self._writer, self._pipeline

    def _roll_back(self, pipeline: Pipeline) -> None:
        try:
            pipeline.roll_back()
        except psycopg.Error:
            self._drop_writer()

    def _has_committed(self, owner: str, number: int) -> bool:
        """Find out whether the commit with this number went through, after its acknowledgement was lost.

        The old session's row in `writers` is closed first, so a commit that is still on its way will write nothing.
        `UnsettledCommit` is raised if the server cannot be reached.
        """
        give_up_at = time.monotonic() + _READ_BACK_PATIENCE
        while True:
            try:
                _, pipeline = self._writer_session()
                pipeline.send("UPDATE writers SET commits = -1 WHERE owner = $1 AND commits < $2", [owner, number])
                found = pipeline.send("SELECT 1 FROM writers WHERE owner = $1 AND commits = $2", [owner, number])
                pipeline.wait()
                return bool(found.rows())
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
        """Open a writer session under a new owner name, since what the last one held may have been taken over."""
        self._owner = owner = f"{processes.new_owner_name()}.{processes.birthmark()}"
        with self._opening() as db:
            self._end_abandoned_session(db)
            _limit_idling(db)
            if self._revision(db) != formats.REVISIONS[-1]:
                self._migrate(db)
            self.vault.admit_writer(*db.one(SECRET))
            self._held_lock = lock_key(owner.rpartition("/")[2])
            db.run("SELECT pg_advisory_lock(:key)", key=self._held_lock)
            db.run("INSERT INTO writers (owner, since) VALUES (:owner, now())", owner=owner)
            # Each commit renews `since`, so a row that `_has_committed` still needs is never this old.
            old = "CAST(since AS timestamptz) < now() - interval '1 day'"
            for (other,) in db.all(f"SELECT owner FROM writers WHERE {old}"):
                if not self.is_alive(db, other):
                    db.run(f"DELETE FROM writers WHERE owner = :owner AND {old}", owner=other)
            self._has_format_1 = versions.has_format_1(db)
            db.script(_WRITER_SETTINGS)
        return db

    def _end_abandoned_session(self, db: Session) -> None:
        """End this process's previous writer session, if the server still has it.

        A stalled proxy can keep that session open, and its lock would then hold this process's old runs for ever.
        """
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
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({db.journal_key})")
            revision = self._revision(db)
            # CREATE SCHEMA needs a right on the database, which a role whose schema was made for it may lack.
            if not db.one("SELECT 1 FROM pg_namespace WHERE nspname = :name", name=self._schema):
                connection.exec_driver_sql(f'CREATE SCHEMA "{self._schema}"')
            connection.exec_driver_sql(f'SET LOCAL search_path = "{self._schema}"')
            writers = db.all("SELECT owner FROM writers") if revision else []
            users = [owner for (owner,) in writers if self.is_alive(db, owner)]
            versions.bring_up_to_date(connection, revision, self.location, users)
            if revision is None and (setup := self.vault.setup()):
                connection.exec_driver_sql(setup)
            connection.commit()

    def _open_reader(self) -> Session:
        with self._opening() as db:
            versions.require_current(self._revision(db), self.location)
            db.script(_INDEXED_READS)
        return db

    def _revision(self, db: Db) -> str | None:
        found = db.all("SELECT tablename FROM pg_tables WHERE schemaname = :name", name=self._schema)
        return versions.revision_of(db, {name for (name,) in found}, self.location)


def _take_snapshot(db: Session) -> str | None:
    """Begin a read-only snapshot, and return the result of `SECRET` in it."""
    cursor = db.script(f"{_SNAPSHOT}; {SECRET}")
    cursor.nextset()
    secret: str | None = cursor.fetchone()[0]
    return secret


def _limit_idling(db: Session) -> None:
    """Make the server end a session that freezes inside a transaction, which would otherwise keep its locks."""
    db.script(f"SET idle_in_transaction_session_timeout = '{WRITE_PATIENCE / 2:.0f}s'")


def _local_fate(owner: str) -> Fate:
    """Return the fate of an owner, whose name has the form `host:pid/random.birthmark`, as this machine sees it."""
    where, _, token = owner.rpartition("/")
    return processes.fate_of(int(where.rpartition(":")[2]), token.partition(".")[2])
