"""DBOS: a sync workflow with the model and the tool as steps.

At its best it has one pooled connection in WAL mode, and after a crash its recovery queue is woken, not left to
poll once a second. At its default it is given a URL and nothing else.
"""

import sqlite3
import threading
from typing import Any

import sqlalchemy
from dbos import DBOS, DBOSConfig, SetWorkflowID
from dbos._utils import INTERNAL_QUEUE_NAME

from benchmarks.peers.world import PATIENCE, World, in_threads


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
    def __init__(self, path: str, variant: str, world: World) -> None:
        self._is_tuned = variant == "best"
        self._entered = threading.Event()
        config: DBOSConfig = {"name": "bench", "application_version": "1", "enable_otlp": False, "log_level": "ERROR"}
        dbos = DBOS(config=config | self.database(path))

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
        DBOS.launch()
        self._engine = dbos._sys_db.engine

    def database(self, path: str) -> DBOSConfig:
        url: DBOSConfig = {"system_database_url": f"sqlite:///{path}"}
        return url | {"system_database_engine": _tuned_engine(path)} if self._is_tuned else url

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

    def recorded(self, order: str) -> list[str]:
        steps = DBOS.list_workflow_steps(order)
        return [step["output"]["content"] for step in steps if step["function_name"] == "tool"]

    def pragma(self, name: str) -> object:
        with self._engine.connect() as connection:
            return connection.exec_driver_sql(f"PRAGMA {name}").scalar()

    def close(self) -> None:
        DBOS.destroy(destroy_registry=True)
        self._engine.dispose()
