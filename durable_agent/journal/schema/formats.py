"""The parts of the schema that reading needs. They are kept apart so that reading does not import SQLAlchemy."""

import re
from functools import cache
from pathlib import Path

REVISIONS = ("0001", "0002")
"""All formats, oldest first. They are listed here so that opening a current journal need not import Alembic."""
VERSION_TABLE = "journal_version"
NEW_JOURNAL = Path(__file__).with_name("new_journal.sql")
"""The script that creates a SQLite journal. `tables.py` generates it."""

ENTRY_STATUS = """CASE
                WHEN e.kind <> 'tool' OR e.category IS NOT NULL THEN 'done'
                ELSE coalesce(
                    (SELECT 'waiting' FROM waits w WHERE w.run_id = e.run_id AND w.seq = e.seq),
                    (SELECT CASE w.state WHEN 'executing' THEN 'in-flight' ELSE 'in-doubt' END
                     FROM work w WHERE w.key = e.work AND w.state IN ('executing', 'overdue', 'doubt')),
                    (SELECT 'awaiting-approval'
                     FROM questions q WHERE q.run_id = e.run_id AND q.seq = e.seq AND q.decision IS NULL),
                    CASE e.attempts WHEN 0 THEN 'not-started' ELSE 'started' END)
            END"""
"""The SQL expression for the status of the entry `e`, as the `timeline` view shows it."""

IS_UNUSUAL = "category <> 'ok' OR original_run_id IS NOT NULL OR kind = 'attempt-failed'"
"""The condition for the few entries that record a failure or a duplicate.

A query must repeat it word for word to use the partial index `unusual_entries`.
"""


@cache
def sqlite_names() -> frozenset[str]:
    """Return the names of the journal's tables, views and indexes."""
    return frozenset(
        re.findall(r"^CREATE (?:TABLE|VIEW|(?:UNIQUE )?INDEX) (\w+)", NEW_JOURNAL.read_text(), re.MULTILINE)
    )
