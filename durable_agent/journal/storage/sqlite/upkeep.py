"""Shrinking a SQLite journal's file, and wiping deleted content from it."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from durable_agent.journal.storage.db import TURN_FOR_OTHERS, Connection, Db

Alone = Callable[[], AbstractContextManager[Connection]]
"""A function that lends the writer connection outside any transaction, while no other process writes."""

_PAGES_PER_BATCH = 500
_READER_PATIENCE = 3.0


def give_space_back(alone: Alone) -> None:
    with alone() as db:
        (free,) = db.one("PRAGMA freelist_count")
    for _ in range(0, free, _PAGES_PER_BATCH):
        with alone() as db:
            # The pragma frees one page each time it is stepped, and only `executescript` steps it to its end.
            db.cursor.executescript(f"PRAGMA incremental_vacuum({_PAGES_PER_BATCH})")
        time.sleep(TURN_FOR_OTHERS)
    # If a reader is in the way, the file shrinks at a later checkpoint instead.
    _empty_wal(alone)


def wipe(alone: Alone) -> bool:
    """Rebuild the file and empty the WAL. Return False if a reader's snapshot keeps the old bytes on disk.

    Only a rebuild also clears the stale copies of rows in the unused parts of live pages.
    """
    with alone() as db:
        db.run("VACUUM")
    give_up_at = time.monotonic() + _READER_PATIENCE
    while not _empty_wal(alone):
        if time.monotonic() > give_up_at:
            return False
        time.sleep(0.05)
    return True


def _empty_wal(alone: Alone) -> bool:
    """Copy the WAL into the file and truncate it. Return False if a reader is in the way."""
    with alone() as db:
        # Waiting for a reader here would keep every run waiting too.
        patience = _set_busy_timeout(db, 0)
        try:
            busy, _, _ = db.one("PRAGMA wal_checkpoint(TRUNCATE)")
        finally:
            _set_busy_timeout(db, patience)
    return not busy


def _set_busy_timeout(db: Db, milliseconds: int) -> int:
    (before,) = db.one("PRAGMA busy_timeout")
    db.one(f"PRAGMA busy_timeout = {milliseconds:d}")
    return int(before)
