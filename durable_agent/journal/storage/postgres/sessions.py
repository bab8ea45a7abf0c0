"""Opening sessions on a PostgreSQL server, set up so that its defaults cannot weaken the journal."""

import functools
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg
from sqlalchemy import URL, Engine, NullPool, create_engine, event
from sqlalchemy.exc import ArgumentError

from durable_agent.errors import InvalidInputError, JournalError
from durable_agent.journal.storage.db import Backend, Db
from durable_agent.journal.storage.postgres import urls
from durable_agent.journal.storage.postgres.pipeline import Pipeline
from durable_agent.journal.storage.postgres.stalls import WatchedConnection
from durable_agent.journal.storage.sqlite.locks import WRITE_PATIENCE

_OLDEST_SERVER = 14
_VANISHED_AFTER_MS = 30_000
"""Each side takes the other's machine for gone after this long. Keepalives do that for an idle connection, and
`tcp_user_timeout` for one with unacknowledged data, which TCP would otherwise resend for a quarter of an hour."""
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


@functools.lru_cache(maxsize=16)
def engine_for(url: URL) -> Engine:
    """It holds no connection. It is kept because a new one spends several round trips on learning about the server."""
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


class Session(Db):
    _numbered = True

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.connection: WatchedConnection = self.cursor.connection
        raw: Any = psycopg.RawCursor(self.connection)
        self._execute = self._send = raw.execute

    def start_pipeline(self) -> None:
        """From now on `run` and `insert` do not wait for the server, and `script` cannot be used."""
        pipeline = Pipeline(self.connection)
        self._execute, self._send = pipeline.execute, pipeline.send

    def script(self, sql: str) -> Any:
        """Several statements in one round trip. Returns the cursor, at the first one's result."""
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
    """A new session, which outlives the block unless that fails."""
    db = Session(backend)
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
        if db.connection.server_pid != info.backend_pid and _is_shared(db):
            raise shared_sessions(backend)
        db.script(f'{_SETTINGS} SET tcp_user_timeout = {_VANISHED_AFTER_MS}; SET search_path = "{schema}"')
        yield db
    except BaseException:
        db.close()
        raise


def shared_sessions(backend: Backend) -> JournalError:
    return JournalError(
        f"{backend.location} shares sessions between clients, as PgBouncer's transaction mode does, so nobody could "
        "tell who is alive. Connect directly, or through a pool in session mode."
    )


def _is_shared(db: Session) -> bool:
    """Such a pool gives a second client the first one's session, or the first one another."""
    with closing(Session(db.backend)) as other:
        other.script("BEGIN")
        first = db.connection.server_pid
        shared = other.connection.current_pid() == first or db.connection.current_pid() != first
        other.script("ROLLBACK")
        return shared
