"""A real Redis on loopback, started for the tests and stopped after them."""

import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager

from servers import free_port
from world import eventually, needs


@contextmanager
def redis():
    """Yields its URL."""
    needs(shutil.which("redis-server"), "Redis is not installed")
    port = free_port()

    def listens():
        assert server.poll() is None, "redis-server ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with tempfile.TemporaryDirectory() as cwd, subprocess.Popen(command, cwd=cwd, stdout=subprocess.DEVNULL) as server:
        try:
            eventually(listens)
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.kill()
