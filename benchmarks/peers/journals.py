"""Where a sample gets its new journal: a SQLite file, a database on a distant PostgreSQL, or a Restate server."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from http.client import HTTPConnection
from pathlib import Path

import click
import psycopg

from benchmarks.peers.world import NotDoneError
from tests.support import delay, servers

_RESTATE_OPTIONS = "--bind-ip 127.0.0.1 --advertised-host 127.0.0.1 --listen-mode tcp --default-num-partitions 2"
_RESTATE_START_SECONDS = 60


@contextmanager
def new_file() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        yield os.path.join(folder, "journal.db")


def has_postgres() -> bool:
    return bool(servers.postgres_programs())


class DistantPostgres(ExitStack):
    """A server behind the delay proxy. Both start on first use, so that they cannot disturb earlier workloads."""

    @cached_property
    def _server(self) -> servers.Postgres:
        return self.enter_context(servers.postgres(durable=True))

    @cached_property
    def _url(self) -> str:
        return self._server.url_through(self.enter_context(delay.delayed(self._server.port)))

    def setting(self) -> dict[str, object]:
        with psycopg.connect(self._server.url) as connection:
            version = connection.info.parameter_status("server_version") or ""
        return {
            "postgres": version.partition(" ")[0],
            "round trip of SELECT 1 through the proxy": f"{_round_trip_ms(self._url):.2f} ms",
            "without the proxy": f"{_round_trip_ms(self._server.url):.2f} ms",
        }

    @contextmanager
    def new_database(self) -> Iterator[str]:
        """It is dropped afterwards, so that no sample pays for vacuuming or writing out another's tables."""
        name = f"bench_{uuid.uuid4().hex}"
        with psycopg.connect(self._server.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
            yield f"{self._url.rpartition('/')[0]}/{name}"
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


def _round_trip_ms(url: str) -> float:
    times = []
    with psycopg.connect(url, autocommit=True) as connection:
        for _ in range(500):
            began = time.monotonic()
            connection.execute("SELECT 1")
            times.append(time.monotonic() - began)
    return statistics.median(times) * 1000


def restate_program() -> str | None:
    named = os.environ.get("RESTATE_SERVER")
    found = shutil.which(named or "restate-server")
    if named and not found:
        raise click.UsageError(f"RESTATE_SERVER is {named}, which is not a program. Give the path of restate-server.")
    return found and os.path.abspath(found)


def _restate_environment() -> dict[str, str]:
    """Nothing is inherited, since a variable could change the server's settings or send its requests to a proxy."""
    return {"DO_NOT_TRACK": "true", "PATH": os.environ.get("PATH", "")}


def restate_version() -> str:
    command = [str(restate_program()), "--version"]
    return subprocess.check_output(command, env=_restate_environment(), text=True).split()[-1]


@contextmanager
def new_restate() -> Iterator[str]:
    """Yield the ports of a new server's ingress, admin API and metrics, with spaces between them."""
    ports: set[int] = set()
    while len(ports) < 3:
        ports.add(servers.free_port())
    ingress, admin, node = ports
    command = [str(restate_program()), *_RESTATE_OPTIONS.split(), "--bind-port", str(node), "--base-dir", "data"]
    environment = _restate_environment() | {
        "RESTATE_INGRESS__BIND_PORT": str(ingress),
        "RESTATE_ADMIN__BIND_PORT": str(admin),
        # By default it logs several lines for each run.
        "RESTATE_LOG_FILTER": "warn",
    }
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as folder,
        Path(folder, "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            give_up_at = time.monotonic() + _RESTATE_START_SECONDS
            while not (_answers(admin, "/health") and _answers(ingress, "/restate/health")):
                if server.poll() is not None or time.monotonic() > give_up_at:
                    raise NotDoneError(f"Restate's server did not start. It said:\n{Path(log.name).read_text()}")
                time.sleep(0.05)
            yield f"{ingress} {admin} {node}"
        finally:
            server.kill()


def _answers(port: int, path: str) -> bool:
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False
