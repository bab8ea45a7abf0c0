"""Naming this process, and telling whether another process has died.

Only a process on the same machine can know that for certain. A database server sees no difference between a client that
died and one whose connection dropped.
"""

import hashlib
import os
import secrets
import socket
from pathlib import Path

from durable_agent.records import Fate


def new_owner_name() -> str:
    """Return a new name of the form `host:pid/random`. The random part tells apart processes that had the same pid."""
    return f"{socket.gethostname()}:{os.getpid()}/{secrets.token_hex(6)}"


def birthmark() -> str:
    """Return a text that identifies this process's machine and start time, to guard against a reused pid."""
    try:
        return f"{_machine()}.{_status(os.getpid())[1]}"
    except OSError:
        return "."  # There is no /proc.


def fate_of(pid: int, mark: str) -> Fate:
    """Return the fate of the process with this pid and `birthmark`. It is "lost" if this machine cannot tell."""
    machine, _, started = mark.partition(".")
    try:
        if machine != _machine():
            return "lost"
        os.kill(pid, 0)
    except ProcessLookupError:
        return "dead"
    except PermissionError:
        pass
    except OSError:
        return "lost"
    try:
        state, since = _status(pid)
    except OSError:
        return "lost"  # /proc may hide other users' processes.
    return "dead" if state in "ZX" or since != started else "alive"


def _machine() -> str:
    """Return an id for this boot of this container, outside of which a pid means another process."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(f"{socket.gethostname()}{boot}{os.readlink('/proc/self/ns/pid')}".encode()).hexdigest()[:12]


def _status(pid: int) -> tuple[str, str]:
    """Return a process's state and start time. They follow its name in /proc, and the name may hold any bytes."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return fields[0], fields[19]
