"""Opening sessions on a PostgreSQL server, set up so that its defaults cannot weaken the journal."""

import functools
import hashlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg
from sqlalchemy import URL, Engine, NullPool, create_engine, event
from sqlalchemy.exc import ArgumentError

from durable_agent.errors import InvalidInputError, JournalError
from durable_agent.journal.storage.db import WRITE_PATIENCE, Backend, Connection, Lock
from durable_agent.journal.storage.postgres import urls
from durable_agent.journal.storage.postgres.stalls import WatchedConnection
from durable_agent.journal.storage.vault import SECRET
from durable_agent.text import to_json

_OLDEST_SERVER = 14
_VANISHED_AFTER_MS = 30_000
"""The time after which client and server each take the other's machine for gone.

Keepalives do that for an idle connection. `tcp_user_timeout` does it for one with unacknowledged data, which TCP would
otherwise resend for a quarter of an hour.
"""
_CLIENT_DEFAULTS = {
    "application_name": "durable-agent",
    "connect_timeout": "10",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": str(_VANISHED_AFTER_MS),
}
_SETTINGS = f"""
    SET tcp_keepalives_idle = 15; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
    SET idle_session_timeout = 0; SET statement_timeout = 0; SET lock_timeout = '{WRITE_PATIENCE:.0f}s';
    SET default_transaction_isolation = 'read committed'; SET DateStyle = 'ISO';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
"""

TRY_LOCKS = """SELECT at - 1 FROM json_array_elements_text($2) WITH ORDINALITY AS given (name, at)
    WHERE NOT (pg_try_advisory_xact_lock_shared($1) AND pg_try_advisory_xact_lock(hashtextextended(name, $1)))"""
"""The statement that tries locks and lists the positions of those that another transaction holds.

Its parameters are the journal's lock key and the result of `lock_names`.
"""
MOST_LOCKS = 2000
"""The most locks that a transaction takes one by one, since the server's lock table has a fixed size.

A transaction that needs more locks the whole journal with `LOCK_ALL`.
"""
LOCK_ALL = "SELECT set_config('lock_timeout', '500ms', true), pg_advisory_xact_lock($1)"


def lock_names(locks: Sequence[Lock]) -> str:
    return to_json([f"{kind} {name}" for kind, name in locks])


def lock_key(hex_digits: str) -> int:
    """Return an advisory lock's key for these digits, far above the small numbers that applications tend to lock."""
    return 0x0DA << 48 | int(hex_digits[:12], 16)


def _journal_key(schema: str) -> int:
    """Return the key of the lock on the whole journal. Writers share it, and a migration holds it exclusively."""
    return lock_key(hashlib.sha256(schema.encode()).hexdigest())


@functools.lru_cache(maxsize=16)
def engine_for(url: URL) -> Engine:
    """Return an engine without a pool. It is cached because a new one spends round trips on inspecting the server."""
    required = {"client_encoding": "utf8"}
    if urls.has_several_hosts(url):
        # A standby takes no writes, and it does not see the locks that show who is alive.
        required["target_session_attrs"] = "read-write"
    try:
        engine = create_engine(
            url.set(query={**_CLIENT_DEFAULTS, **url.query, **required}),
            poolclass=NullPool,
            # The rollback would log a traceback for every session that the server has ended.
            pool_reset_on_return=None,
            isolation_level="AUTOCOMMIT",
            use_native_hstore=False,
        )
    except (ArgumentError, ValueError):
        raise InvalidInputError(
            "The hosts and ports in the journal's URL do not fit together. "
            "Write them like postgresql://user@host1:5432,host2:5433/database."
        ) from None
    event.listen(engine, "do_connect", lambda dialect, record, args, options: WatchedConnection.open(options))
    return engine


class Session(Connection):
    """One connection to the server. Open it with `opening`."""

    _numbered, _placeholder = True, "%s"
    LOCK_FREE_ROWS = "FOR UPDATE SKIP LOCKED"

    def __init__(self, backend: Backend, schema: str) -> None:
        super().__init__(backend)
        self.connection: WatchedConnection = self.cursor.connection
        raw: Any = psycopg.RawCursor(self.connection)
        self._execute, self.journal_key = raw.execute, _journal_key(schema)

    def lock(self, locks: Iterable[Lock]) -> set[Lock]:
        tried, key = list(set(locks)), self.journal_key
        if len(tried) > MOST_LOCKS:
            self.lock_all()
            refused = set()
        else:
            refused = {tried[at] for (at,) in self._execute(TRY_LOCKS, [key, lock_names(tried)])}
        # While this transaction has its locks, nobody can change the key.
        self.backend.vault.admit_writer(*self.one(SECRET))
        return refused

    def lock_all(self) -> None:
        self._execute("SELECT pg_advisory_xact_lock($1)", [self.journal_key])

    def stream(self, sql: str) -> Generator[Any, None, None]:
        yield from self.cursor.stream(sql)

    def script(self, sql: str) -> Any:
        """Run several statements in one round trip. Return the cursor, positioned at the first one's result."""
        return self.cursor.execute(sql, prepare=False)

    def follow_indexes(self) -> None:
        # The statistics of a queue are from when it was empty, so the planner expects one row where a burst has put
        # thousands, and would read and sort them all to find the first.
        self.script("SET LOCAL enable_sort = off; SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off")

    def close(self) -> None:
        with suppress(psycopg.Error):
            super().close()


@contextmanager
def opening(backend: Backend, schema: str) -> Iterator[Session]:
    """Open, check and configure a session. It stays open after the block, unless the block raises."""
    db = Session(backend, schema)
    try:
        info = db.connection.info
        if (version := info.server_version // 10000) < _OLDEST_SERVER:
            raise JournalError(f"{backend.location} is PostgreSQL {version}. Upgrade it to {_OLDEST_SERVER} or newer.")
        # SQL_ASCII stores the client's bytes as they come, so it too can hold any text.
        if (encoding := info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            raise JournalError(
                f"{backend.location} has the encoding {encoding}, so a tool could act and its result then be refused. "
                "Use a database made with `createdb --encoding UTF8 --locale C --template template0 NAME`. If a "
                f"journal is here already, move it there with `pg_dump --schema {schema}`, or its effects can repeat."
            )
        # A pooler makes up the pid that it tells its clients. The check comes before any setting, since the
        # journal's search_path would stay on a shared session and hide the application's own tables.
        if db.connection.server_pid != info.backend_pid and _is_shared(db, schema):
            raise shared_sessions(backend)
        db.script(f'{_SETTINGS} SET tcp_user_timeout = {_VANISHED_AFTER_MS}; SET search_path = "{schema}"')
        yield db
    except BaseException:
        db.close()
        raise


def shared_sessions(backend: Backend) -> JournalError:
    """Return the error for a connection pooler that shares sessions between clients."""
    return JournalError(
        f"{backend.location} shares sessions between clients, as PgBouncer's transaction mode does, so nobody could "
        "tell who is alive. Connect directly, or through a pool in session mode."
    )


def _is_shared(db: Session, schema: str) -> bool:
    """Return whether a pooler shares sessions: it gives a second client this one's session, or this one another."""
    with closing(Session(db.backend, schema)) as other:
        other.script("BEGIN")
        first = db.connection.server_pid
        shared = other.connection.current_pid() == first or db.connection.current_pid() != first
        other.script("ROLLBACK")
        return shared
