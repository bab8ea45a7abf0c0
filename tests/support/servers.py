"""Real servers on loopback, started for the tests and stopped after them.

`python tests/support/servers.py COMMAND...` runs a command with a new PostgreSQL's URL as its last argument.
"""

import glob
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

PASSWORD = "s3cret-of-the-tests"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def _program(name, debian_folder):
    """A program's path, or None. Debian keeps servers off the PATH, and .ci/without-programs hides those too."""
    off_path = [] if os.environ.get("PROGRAMS_ON_PATH_ONLY") else glob.glob(f"{debian_folder}/{name}")
    return max(off_path, default=None) or shutil.which(name)


def postgres_programs():
    """The folder with the server's programs, or None."""
    initdb = _program("initdb", "/usr/lib/postgresql/*/bin")
    return initdb and Path(initdb).parent


class Postgres:
    def __init__(self, folder, port, durable):
        self.folder, self.port, self.durable = Path(folder), port, durable
        self.url = f"postgresql://tests:{PASSWORD}@127.0.0.1:{port}/postgres"
        # The server refuses to run as root.
        self.user = {"user": "postgres", "group": "postgres"} if os.geteuid() == 0 else {}

    def url_through(self, port):
        """The URL by way of a proxy that listens on this port."""
        return self.url.replace(f":{self.port}/", f":{port}/")

    def create(self):
        (self.folder / "password").write_text(PASSWORD)
        if self.user:
            shutil.chown(self.folder, **self.user)
        # SCRAM is slow on purpose, and the tests connect thousands of times.
        self._call("initdb", "data", "-U", "tests", "--pwfile=password", "-A", "md5", "-E", "UTF8", "--no-sync")

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories={self.folder}"
        if not self.durable:
            options += " -c fsync=off -c full_page_writes=off -c autovacuum=off -c wal_init_zero=off"
        self._call("pg_ctl", "-D", "data", "-l", "log", "-o", options, "start")

    def stop(self):
        """As a crash would, with no checkpoint."""
        self._call("pg_ctl", "-D", "data", "-m", "immediate", "stop")

    def restart(self):
        self.stop()
        self.start()

    def _call(self, program, *args):
        command = [postgres_programs() / program, *args]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, **self.user)
        assert done.returncode == 0, done.stderr


def _memory():
    """A folder in memory, if there is a roomy one. Making and deleting each test's tables on a disk takes long."""
    return "/dev/shm" if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 4e9 else None


@contextmanager
def postgres(*, durable=True):
    """Only a server that is never crashed may do without being durable."""
    with tempfile.TemporaryDirectory(prefix="postgres-", dir=None if durable else _memory()) as folder:
        server = Postgres(folder, free_port(), durable)
        server.create()
        server.start()
        try:
            yield server
        finally:
            server.stop()


def pgbouncer_program():
    return _program("pgbouncer", "/usr/sbin")


@contextmanager
def pgbouncer(server, mode):
    """Yields the server's URL by way of the pool."""
    port = free_port()
    with tempfile.TemporaryDirectory(prefix="pgbouncer-") as folder:
        Path(folder, "users").write_text(f'"tests" "{PASSWORD}"\n')
        Path(folder, "ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={server.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = md5\nauth_file = users\npool_mode = {mode}\n"
        )
        if server.user:
            shutil.chown(folder, **server.user)
        command = [pgbouncer_program(), "ini"]
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True, **server.user) as pool:
            try:
                assert any("process up" in line for line in pool.stderr)
                yield server.url_through(port)
            finally:
                pool.kill()


if __name__ == "__main__":
    with postgres() as started:
        sys.exit(subprocess.run([*sys.argv[1:], started.url]).returncode)
