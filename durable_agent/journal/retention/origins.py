"""Deleting the stored instructions and schemas that no run uses any more.

The commit of a reply stores its origin again if that is missing, and no process remembers an origin as stored. So the
only danger is deleting a row after such a commit has seen it and before the commit ends. On SQLite only one transaction
writes at a time, and on PostgreSQL the commit holds a lock on the row.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from durable_agent.journal.storage.db import TURN_FOR_OTHERS, Connection, Db, among, in_parts
from durable_agent.journal.storage.store import Store

_IS_UNUSED = """NOT EXISTS (SELECT 1 FROM entries e WHERE e.origin = origins.digest)
    AND NOT EXISTS (SELECT 1 FROM origins o WHERE o.instructions = origins.digest)
    AND NOT EXISTS (SELECT 1 FROM origins o WHERE o.schemas = origins.digest)"""


def drop_unused(store: Store, transaction: Callable[[], AbstractContextManager[Connection]]) -> None:
    """Delete every unused row of `origins`, including those that an interrupted removal left behind.

    This takes several rounds, because a text becomes unused only once its origins have gone. A row that was locked
    comes up again in the next round, unless the commit that held it has begun to use it.
    """
    while unused := store.scan(_unused):
        for part in in_parts(unused):
            with transaction() as db:
                _drop(db, part)
            time.sleep(TURN_FOR_OTHERS)


def _unused(db: Db) -> list[int]:
    return [number for (number,) in db.all(f"SELECT id FROM origins WHERE {_IS_UNUSED}")]


def _drop(db: Connection, ids: Sequence[int]) -> None:
    listed, params = among("id", ids)
    locked = db.all(f"SELECT id FROM origins WHERE id IN {listed} {db.LOCK_FREE_ROWS}", **params)
    # The DELETE is a separate statement, so that it sees every commit that held one of the locks before.
    listed, params = among("id", (number for (number,) in locked))
    db.run(f"DELETE FROM origins WHERE id IN {listed} AND {_IS_UNUSED}", **params)
