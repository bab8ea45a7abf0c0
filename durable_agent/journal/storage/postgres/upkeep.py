"""Removing as much of the old, readable rows from disk as PostgreSQL allows, once a journal has been encrypted."""

import time

from sqlalchemy import Integer, Table

from durable_agent.errors import JournalError
from durable_agent.journal.schema import tables
from durable_agent.journal.storage.postgres.sessions import Session

_READER_PATIENCE = 3.0
_OLDER_READERS = """SELECT pid FROM pg_stat_activity, encryption
    WHERE datname = current_database() AND pid <> pg_backend_pid() AND age(backend_xmin) >= age(encryption.xmin)
        AND backend_type IS DISTINCT FROM 'autovacuum worker'"""


def rebuild(db: Session) -> None:
    """Write each table and its indexes to new files. A plain VACUUM would only mark the old rows' space as free."""
    names = list(tables.metadata.tables)
    # VACUUM and ANALYZE pass over another role's table with no more than a warning.
    (is_owner,) = db.one("SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = to_regclass('entries')")
    if not is_owner:
        raise JournalError("Only the role that owns its tables can rebuild them. Connect as that role.")
    give_up_at = time.monotonic() + _READER_PATIENCE
    while readers := db.all(_OLDER_READERS):
        if time.monotonic() > give_up_at:
            pids = ", ".join(str(pid) for (pid,) in readers)
            raise JournalError(f"An older transaction (server pid {pids}) can still see the old rows. End it first.")
        time.sleep(0.05)
    for table in tables.metadata.tables.values():
        _renew_statistics(db, table)
    db.run(f"VACUUM FULL {', '.join(names)}")


def _renew_statistics(db: Session, table: Table) -> None:
    """Replace the planner's statistics for a table, since they quote its common values.

    ANALYZE leaves the statistics of an empty table as they are, so such a table gets a row for a moment.
    """
    with db.connection.transaction():
        is_empty = not db.one(f"SELECT 1 FROM {table.name} LIMIT 1")
        if is_empty:
            required = [column for column in table.columns if not column.nullable]
            blanks = ("0" if isinstance(column.type, Integer) else "''" for column in required)
            names = ", ".join(column.name for column in required)
            (row,) = db.one(f"INSERT INTO {table.name} ({names}) VALUES ({', '.join(blanks)}) RETURNING ctid::text")
        db.run(f"ANALYZE {table.name}")
        if is_empty:
            db.run(f"DELETE FROM {table.name} WHERE ctid = CAST(:row AS tid)", row=row)
