"""DBOS: a sync workflow with the model and the tool as steps.

At its best on SQLite it has one pooled connection in WAL mode, and after a crash its recovery queue is woken, not
left to poll once a second. At its best on PostgreSQL it has the pool of `_POSTGRES_POOL`. At its default it is given
a URL and nothing else.
"""

import sqlite3
import threading
from typing import Any

import sqlalchemy
from dbos import DBOS, DBOSConfig, SetWorkflowID
from dbos._utils import INTERNAL_QUEUE_NAME

from benchmarks.peers.world import PATIENCE, World, expect_postgres_syncs, expect_sqlite_syncs, in_threads, is_postgres

_POSTGRES_POOL = {
    # A smaller pool leaves runs waiting for a connection, and a larger one has more threads competing for the GIL.
    "pool_size": 20,
    "pool_timeout": PATIENCE,
    # By default each statement is preceded by a ping, which doubles the round trips.
    "pool_pre_ping": False,
}


def _tuned_engine(path: str) -> sqlalchemy.Engine:
    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(path, check_same_thread=False, timeout=PATIENCE, isolation_level="IMMEDIATE")
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA foreign_keys = ON"
        )
        return connection

    return sqlalchemy.create_engine(
        f"sqlite:///{path}", creator=connect, pool_size=1, max_overflow=0, pool_timeout=PATIENCE
    )


class System:
    def __init__(self, variant: str, world: World) -> None:
        self._is_tuned = variant == "best"
        self._entered = threading.Event()

        @DBOS.step(name="model")
        def model(messages: list[Any]) -> dict[str, Any]:
            return world.reply(messages[0]["content"], len(messages) // 2)

        @DBOS.step(name="tool", retries_allowed=world.mishap == "timeout", interval_seconds=0.01)
        def tool(call: dict[str, Any]) -> dict[str, Any]:
            return world.observe(call)

        @DBOS.workflow(name="agent")
        def agent(order: str) -> str:
            self._entered.set()
            messages = [{"role": "user", "content": order}]
            while "tool_calls" in (reply := model(messages)):
                messages += [reply, tool(reply["tool_calls"][0])]
            return reply["content"]

        self._agent = agent

    def open(self, location: str) -> None:
        self._location = location
        config: DBOSConfig = {"name": "bench", "application_version": "1", "enable_otlp": False, "log_level": "ERROR"}
        dbos = DBOS(config=config | self._database(location))
        DBOS.launch()
        self._engine = dbos._sys_db.engine

    def _database(self, location: str) -> DBOSConfig:
        url: DBOSConfig = {"system_database_url": location if is_postgres(location) else f"sqlite:///{location}"}
        if not self._is_tuned:
            return url
        if is_postgres(location):
            return url | {"db_engine_kwargs": _POSTGRES_POOL}
        return url | {"system_database_engine": _tuned_engine(location)}

    def run(self, orders: list[str]) -> list[str]:
        return in_threads(self._run, orders)

    def _run(self, order: str) -> str:
        with SetWorkflowID(order):
            return self._agent(order)

    def resume(self, order: str) -> str:
        # Launching has begun the recovery. Asking for the result before the replay starts would compete with it.
        for _ in range(5000):
            if self._is_tuned:
                DBOS.wake_queue(INTERNAL_QUEUE_NAME)
            if self._entered.wait(0.002):
                break
        return DBOS.retrieve_workflow(order).get_result()

    def fork(self, order: str) -> str:
        return DBOS.fork_workflow(order, start_step=1).get_result()

    def next_turn(self, order: str) -> str:
        return self._agent(order)  # DBOS has no threads, so each turn is a workflow of its own.

    def recorded(self, order: str) -> list[str]:
        steps = DBOS.list_workflow_steps(order)
        return [step["output"]["content"] for step in steps if step["function_name"] == "tool"]

    def check_syncs(self) -> None:
        if is_postgres(self._location):
            expect_postgres_syncs(self._first_value)
        else:
            expect_sqlite_syncs(lambda name: self._first_value(f"PRAGMA {name}"), "wal" if self._is_tuned else "delete")

    def _first_value(self, sql: str) -> object:
        with self._engine.connect() as connection:
            return connection.exec_driver_sql(sql).scalar()

    def close(self) -> None:
        DBOS.destroy(destroy_registry=True)
        self._engine.dispose()
