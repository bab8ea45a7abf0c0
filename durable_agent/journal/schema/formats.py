"""What reading needs of the schema. It stands apart so that reading a file does not import SQLAlchemy."""

import re
from functools import cache
from pathlib import Path

REVISIONS = ("0001", "0002")
"""Every migration, oldest first, so that opening a current journal does not have to import Alembic."""
VERSION_TABLE = "journal_version"
NEW_JOURNAL = Path(__file__).with_name("new_journal.sql")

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

IS_UNUSUAL = "category <> 'ok' OR original_run_id IS NOT NULL OR kind = 'attempt-failed'"
"""The few entries that tell of a failure or a duplicate. A query that repeats these words can use their index."""


@cache
def sqlite_names() -> frozenset[str]:
    """Those of the journal's tables, views and indexes."""
    return frozenset(
        re.findall(r"^CREATE (?:TABLE|VIEW|(?:UNIQUE )?INDEX) (\w+)", NEW_JOURNAL.read_text(), re.MULTILINE)
    )
