"""Whether a process has died, which only a process on the same machine can know for certain.

A server sees no difference between a client that died and one whose connection dropped.
"""

import hashlib
import os
import secrets
import socket
from pathlib import Path

from durable_agent.records import Fate


def new_owner_name() -> str:
    """The random part tells this process from an earlier one that had its pid."""
    return f"{socket.gethostname()}:{os.getpid()}/{secrets.token_hex(6)}"


def birthmark() -> str:
    """Names this process's machine and its start, so that no other process with its pid is taken for it."""
    try:
        return f"{_machine()}.{_status(os.getpid())[1]}"
    except OSError:
        return "."  # There is no /proc.


def fate_of(pid: int, mark: str) -> Fate:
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
    """A pid means the same only within one boot and one container."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(f"{socket.gethostname()}{boot}{os.readlink('/proc/self/ns/pid')}".encode()).hexdigest()[:12]


def _status(pid: int) -> tuple[str, str]:
    """The state and the start time. The name before them may hold any bytes."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return fields[0], fields[19]
