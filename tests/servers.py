"""Real servers on loopback, started for the tests and stopped after them."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

PASSWORD = "s3cret-of-the-tests"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def postgres_programs():
    """The folder with the server's programs, or None. Debian keeps it off the PATH."""
    found = [*sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"), reverse=True), shutil.which("initdb")]
    return found[0] and Path(found[0]).parent


class Postgres:
    def __init__(self, folder, port):
        self.folder, self.port = Path(folder), port
        self.url = f"postgresql://tests:{PASSWORD}@127.0.0.1:{port}/postgres"
        # The server refuses to run as root.
        self._user = {"user": "postgres", "group": "postgres"} if os.geteuid() == 0 else {}

    def create(self):
        (self.folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self.folder, **self._user)
        self._call("initdb", "data", "-U", "tests", "--pwfile=password", "-A", "password", "-E", "UTF8", "--no-sync")

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        self._call("pg_ctl", "-D", "data", "-l", "log", "-o", options, "start")

    def stop(self):
        """As a crash would, with no checkpoint."""
        self._call("pg_ctl", "-D", "data", "-m", "immediate", "stop")

    def restart(self):
        self.stop()
        self.start()

    def _call(self, program, *args):
        command = [postgres_programs() / program, *args]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, **self._user)
        assert done.returncode == 0, done.stderr


@contextmanager
def postgres():
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        server = Postgres(folder, free_port())
        server.create()
        server.start()
        try:
            yield server
        finally:
            server.stop()
