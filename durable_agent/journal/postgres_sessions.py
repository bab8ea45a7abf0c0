"""Opening sessions on a PostgreSQL server, set up so that its defaults cannot weaken the journal."""

import functools
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import psycopg
from sqlalchemy import URL, Engine, NullPool, create_engine

from durable_agent.errors import JournalError
from durable_agent.journal.db import Backend, Db
from durable_agent.journal.locks import WRITE_PATIENCE
from durable_agent.journal.postgres_pipeline import Pipeline

_OLDEST_SERVER = 14
# Each side notices within about half a minute that the other's machine is gone.
_CLIENT = {
    "application_name": "durable-agent",
    "client_encoding": "utf8",
    "connect_timeout": "10",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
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
    return create_engine(
        url.update_query_dict(_CLIENT | dict(url.query)),
        poolclass=NullPool,
        # The rollback would log a traceback for every session that the server has ended.
        pool_reset_on_return=None,
        isolation_level="AUTOCOMMIT",
        use_native_hstore=False,
    )


class Session(Db):
    server_pid = 0
    _numbered = True

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        raw: Any = psycopg.RawCursor(self.cursor.connection)
        self._execute = self._send = raw.execute

    def start_pipeline(self) -> None:
        """From now on `run` and `insert` do not wait for the server, and `script` cannot be used."""
        pipeline = Pipeline(self.cursor.connection)
        self._execute, self._send = pipeline.execute, pipeline.send

    def script(self, sql: str) -> Any:
        """Several statements in one round trip. Returns the cursor, at the first one's result."""
        return self.cursor.execute(sql, prepare=False)

    def close(self) -> None:
        with suppress(psycopg.Error):
            super().close()


@contextmanager
def opening(backend: Backend, schema: str) -> Iterator[Session]:
    """A new session, which outlives the block unless that fails."""
    db = Session(backend)
    try:
        info = db.cursor.connection.info
        if (version := info.server_version // 10000) < _OLDEST_SERVER:
            raise JournalError(f"{backend.location} is PostgreSQL {version}. Upgrade it to {_OLDEST_SERVER} or newer.")
        db.server_pid = _server_pid(db)
        # A pooler makes up the pid that it tells its clients. The check comes before any setting, since the
        # journal's search_path would stay on a shared session and hide the application's own tables.
        if db.server_pid != info.backend_pid and _is_shared(db):
            raise shared_sessions(backend)
        db.script(f'{_SETTINGS} SET search_path = "{schema}"')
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
        shared = _server_pid(other) == db.server_pid or _server_pid(db) != db.server_pid
        other.script("ROLLBACK")
        return shared


def _server_pid(db: Session) -> int:
    return int(db.script("SELECT pg_backend_pid()").fetchone()[0])
