"""Checks on a SQLite journal's files that SQLite does not make itself."""

import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from durable_agent.errors import JournalError

Identity = tuple[int, int] | None
"""A file's device and inode, or None if there is no such file."""
Version = tuple[int, int] | None
"""A file's modification time and size. See `read_only_version`."""

_SECOND_NS = 10**9
_TICK_NS = 20 * 10**6
"""Twice the longest tick of the clock that a kernel stamps files with."""


def _companions(path: str) -> tuple[str, str]:
    return path + "-wal", path + "-shm"


def identify(path: str) -> Identity:
    try:
        found = os.stat(path)
    except FileNotFoundError:
        return None
    return found.st_dev, found.st_ino


class OpenFiles:
    """The identities of the journal and of the -wal and -shm files that a connection has open.

    The files are checked only when their folder has changed, because on Linux a stat of the WAL slows the next write to
    it.
    """

    def __init__(self, path: str, journal: Identity) -> None:
        self._folder = os.path.dirname(path)
        self._files = {path: journal} | {companion: identify(companion) for companion in _companions(path)}
        self._seen: tuple[int, int] | None = None

    def are_gone(self) -> bool:
        """Return whether any of the files has been deleted or replaced."""
        version = _version_of(self._folder)
        if version and version == self._seen:
            return False
        if any(identify(path) != file for path, file in self._files.items()):
            return True
        self._seen = version
        return False


def _version_of(folder: str) -> tuple[int, int] | None:
    """Return a value that changes whenever a name in the folder does.

    Return None if a change right now might get the same timestamp as the last one.
    """
    now = time.time_ns()
    try:
        found = os.stat(folder)
    except FileNotFoundError:
        return None
    has_fine_stamps = found.st_ctime_ns % _SECOND_NS
    return (found.st_ino, found.st_ctime_ns) if has_fine_stamps and now - found.st_ctime_ns > _TICK_NS else None


def create(path: str) -> None:
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        raise JournalError(f"The folder {folder} does not exist. Create it, or choose another journal path.")
    # O_EXCL never opens an existing file. Closing any descriptor of an open database would drop SQLite's locks on it.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def check_kind(path: str) -> None:
    """Raise `JournalError` unless the path is a regular file that is on the same mount as its folder."""
    found = os.stat(path)
    if stat.S_ISDIR(found.st_mode):
        raise JournalError(f"{path} is a folder. Name a file in it, such as runs.db.")
    # SQLite takes a file of one byte for an empty one, and would write over it.
    if not stat.S_ISREG(found.st_mode) or found.st_size == 1:
        raise JournalError(f"{path} is not a database. Give the journal a file of its own.")
    if _mount_of(path) != _mount_of(os.path.dirname(path)):
        raise JournalError(
            f"{path} is mounted as a single file. Its newest records and its locks are kept beside it, where they "
            "would be lost with the container and hidden from other ones, so effects could run twice. Mount its "
            "folder instead, as in `docker run -v ./data:/data` with the journal at /data/runs.db."
        )


def _mount_of(path: str) -> str | None:
    """Return the id of the mount that a path is on, or None if the system does not tell. Only Linux does.

    Device numbers would not do: a bind mount may have its folder's, and a plain file on overlayfs may have another.
    """
    if sys.platform != "linux":
        return None
    # Closing any other kind of descriptor would drop SQLite's locks on the file.
    fd = os.open(path, os.O_PATH)
    try:
        with open(f"/proc/self/fdinfo/{fd}") as facts:
            return next((line for line in facts if line.startswith("mnt_id:")), None)
    except (FileNotFoundError, PermissionError):
        return None
    finally:
        os.close(fd)


def read_only_version(path: str) -> Version:
    """Return the time and size of a journal that nobody has open and that this user can only read, or else None.

    Even a reader needs a -wal and a -shm file. Where it cannot create them, it must tell SQLite that the file is
    immutable, and afterwards check for itself that the file did not change.
    """
    can_write = any(os.access(each, os.W_OK, effective_ids=True) for each in (path, os.path.dirname(path)))
    if can_write or os.path.exists(_companions(path)[0]):
        return None
    found = os.stat(path)
    return found.st_mtime_ns, found.st_size


@contextmanager
def unchanged(path: str, version: Version) -> Iterator[None]:
    """Raise after the block if the journal had a `read_only_version` and has changed since."""
    yield
    if version and version != read_only_version(path):
        raise JournalError(f"Another user began to write to {path} while it was being read. Call again.")


def check_writable(path: str) -> None:
    """Raise `JournalError` if this user cannot safely write to the journal. Repair read-only -wal and -shm files."""
    if not os.path.isfile(path):
        return
    found = os.stat(path)
    if found.st_nlink > 1:
        raise JournalError(
            f"{path} has another hard link. Under each name it would have its own log and locks, and effects could "
            "run twice. Remove the other link; a symlink is safe."
        )
    if not os.access(path, os.W_OK, effective_ids=True):
        raise JournalError(f"The journal {path} is read-only for this user. Make it writable, then call again.")
    for companion in _companions(path):
        # Whoever read the journal while it was read-only left these behind with that mode.
        if not os.access(companion, os.W_OK, effective_ids=True):
            with suppress(OSError):
                os.chmod(companion, stat.S_IMODE(found.st_mode))
