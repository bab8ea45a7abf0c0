"""The configurations, and the processes that each one runs in."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.peers.world import NotDoneError, expect


class Config(NamedTuple):
    label: str
    module: str
    variant: str

    @property
    def is_peer(self) -> bool:
        return self.module != "on_engine"


CONFIGS = {
    "async": Config("durable-agent", "on_engine", "async"),
    "sync": Config("durable-agent, sync tool", "on_engine", "sync"),
    "langgraph": Config("LangGraph, best", "on_langgraph", "best"),
    "dbos": Config("DBOS, best", "on_dbos", "best"),
    "langgraph-default": Config("LangGraph, default", "on_langgraph", "default"),
    "dbos-default": Config("DBOS, default", "on_dbos", "default"),
    "restate": Config("Restate", "on_restate", "best"),
}


def _environment() -> dict[str, str]:
    """Without the variables that turn on a peer's tracing or cloud, or that make each start compile its modules."""
    dropped = ("LANGSMITH", "LANGCHAIN", "LANGGRAPH", "DBOS", "OTEL", "PYTHONDONTWRITEBYTECODE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    return kept | {"LANGSMITH_TRACING": "false", "OTEL_SDK_DISABLED": "true"}


class Process:
    """The other end of child.py."""

    def __init__(self, config: Config) -> None:
        self._label = config.label
        command = [sys.executable, "-m", "benchmarks.peers.child", config.module, config.variant]
        pipe, root = subprocess.PIPE, Path(__file__).parents[2]
        self._popen = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=root, env=_environment())

    def send(self, *call: object) -> None:
        with suppress(BrokenPipeError):  # `receive` reports it.
            print(json.dumps(call), file=self._popen.stdin, flush=True)

    def receive(self) -> Any:
        assert self._popen.stdout
        if line := self._popen.stdout.readline():
            return json.loads(line)
        raise NotDoneError(f"The process of {self._label} ended with status {self._popen.wait()}. See above for why.")

    def ask(self, *call: object) -> Any:
        self.send(*call)
        return self.receive()

    def close(self) -> None:
        self._popen.kill()
        self._popen.wait()

    def run_until_killed(self, order: str) -> None:
        self.send("run", [order])
        self._popen.communicate()
        expect(f"exit status of {self._label}", self._popen.returncode, -signal.SIGKILL)
