"""The lock files beside a SQLite journal, which show who is alive and who is writing.

The folder `<journal>-locks` has a file named `write`, which the current writer locks, and a file for each process,
which that process keeps locked. The kernel drops a lock when its process dies, however it dies, and keeps it while the
process is frozen.
"""

import fcntl
import os
import time
from contextlib import suppress

from durable_agent.errors import JournalError
from durable_agent.journal.storage.db import WRITE_PATIENCE
from durable_agent.journal.storage.processes import new_owner_name


class Locks:
    """This process's use of one journal's lock files."""

    def __init__(self, journal_path: str) -> None:
        self.owner = new_owner_name()
        self._journal_path = journal_path
        self._folder = journal_path + "-locks"
        self._own_path = self._path_of(self.owner)
        self._write_fd: int | None = None
        self._own_fd: int | None = None

    def acquire(self) -> float:
        """Become the one process that may write or checkpoint, and show as alive. Return the seconds spent waiting.

        SQLite's own lock is not enough: before 3.51.3, a write that races another connection's checkpoint can corrupt
        the file.
        """
        if self._write_fd is None:
            with suppress(FileExistsError):
                # Whoever may use the journal may use its locks.
                mode = os.stat(self._journal_path).st_mode & 0o666
                os.mkdir(self._folder, mode | (mode & 0o444) >> 2)
            self._write_fd = self._open(os.path.join(self._folder, "write"))
        # A blocking flock has no deadline, and the holder may be frozen.
        began, waited = None, 0.0
        while not _try_lock(self._write_fd, fcntl.LOCK_EX):
            began = began or time.monotonic()
            waited = time.monotonic() - began
            if waited > WRITE_PATIENCE:
                raise JournalError(
                    f"Another process has been writing to {self._journal_path} for {WRITE_PATIENCE:.0f} s; it may be "
                    "frozen. Let it continue or end it, then try again."
                )
            # Sleep for a small part of the wait so far, so that the lock seldom stands idle between two holders.
            time.sleep(min(max(waited / 16, 0.0002), 0.005))
        if self._own_fd is None:
            try:
                self._announce()
            except BaseException:
                self.release()
                raise
        return waited

    def try_acquire(self) -> bool:
        """Take the write lock if it is free, and return whether it was. It fails unless `acquire` was called before."""
        return self._write_fd is not None and _try_lock(self._write_fd, fcntl.LOCK_EX)

    def release(self) -> None:
        if self._write_fd is not None:
            fcntl.flock(self._write_fd, fcntl.LOCK_UN)

    def is_alive(self, owner: str) -> bool:
        return owner == self.owner or _is_held(self._path_of(owner))

    def living(self) -> list[str]:
        """Return the paths of the lock files of the other live processes."""
        paths = (os.path.join(self._folder, name) for name in os.listdir(self._folder) if name != "write")
        return [path for path in paths if path != self._own_path and _is_held(path)]

    def are_gone(self) -> bool:
        """Return whether this process's lock file has been deleted, which makes it look dead to the others."""
        return self._own_fd is not None and not os.access(self._own_path, os.F_OK, effective_ids=True)

    def close(self, *, inherited: bool = False) -> None:
        """Close the lock files and delete this process's own.

        A forked child passes `inherited`. It must not keep its parent's locks alive, nor delete its parent's file.
        """
        if self._own_fd is not None and not inherited:
            with suppress(OSError):
                os.unlink(self._own_path)
        for fd in (self._write_fd, self._own_fd):
            if fd is not None:
                os.close(fd)
        self._write_fd = self._own_fd = None

    def _announce(self) -> None:
        """Create and lock this process's file, and delete those of dead processes."""
        # Files are created and locked under the write lock, which is held here, so an unlocked one is a leftover.
        keep = {"write", *map(os.path.basename, self.living())}
        for name in set(os.listdir(self._folder)) - keep:
            with suppress(OSError):
                os.unlink(os.path.join(self._folder, name))
        self._own_fd = self._open(self._own_path)
        fcntl.flock(self._own_fd, fcntl.LOCK_EX)

    def _open(self, path: str) -> int:
        journal = os.stat(self._journal_path)
        fd = os.open(path, os.O_RDONLY | os.O_CREAT, journal.st_mode & 0o666)
        if os.geteuid() == 0 and journal.st_uid != 0:
            # An operator's sudo must not lock the service out. SQLite does the same for its own files.
            os.chown(self._folder, journal.st_uid, journal.st_gid, follow_symlinks=False)
            os.chown(path, journal.st_uid, journal.st_gid, follow_symlinks=False)
        return fd

    def _path_of(self, owner: str) -> str:
        return os.path.join(self._folder, owner.rpartition("/")[2])


def _try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_held(path: str) -> bool:
    try:
        fd = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    except PermissionError:
        return True  # Taking a live process for dead is the mistake that does harm.
    try:
        return not _try_lock(fd, fcntl.LOCK_SH)
    finally:
        os.close(fd)
