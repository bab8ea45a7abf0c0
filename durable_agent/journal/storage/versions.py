"""Recognising a journal's format, and migrating it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from durable_agent.errors import JournalError
from durable_agent.journal.schema import formats
from durable_agent.journal.storage.db import Db

if TYPE_CHECKING:
    from sqlalchemy import Connection


def revision_of(db: Db, tables: set[str], location: str) -> str | None:
    """Return the format of the journal that has these tables, or None if there are no tables yet."""
    if not tables:
        return None
    row = formats.VERSION_TABLE in tables and db.one(f"SELECT version_num FROM {formats.VERSION_TABLE}")
    if not row:
        raise JournalError(f"{location} is another program's database, not a journal. Give the journal its own.")
    if row[0] not in formats.REVISIONS:
        raise JournalError(
            f"{location} has format {row[0]!r}, from a newer durable-agent; this one knows up to "
            f"{formats.REVISIONS[-1]!r}. Upgrade the package."
        )
    return str(row[0])


def has_format_1(db: Db) -> bool:
    """Return whether any effect was recorded in format 1. No writer adds one, so it is enough to ask on connecting."""
    return bool(db.one("SELECT 1 FROM work WHERE traits IS NULL LIMIT 1"))


def require_current(revision: str | None, location: str) -> None:
    """Raise `JournalError` unless the journal exists and has the latest format."""
    if revision is None:
        raise JournalError(f"{location} is empty: no run has used it as a journal. Check the path.")
    if revision != formats.REVISIONS[-1]:
        raise JournalError(f"{location} has an older format, and reading never migrates. Run `durable-agent migrate`.")


def bring_up_to_date(
    connection: "Connection", revision: str | None, location: str, users: Sequence[str | None]
) -> None:
    """Create the journal's tables, or migrate them unless another process is using them.

    `users` has the owner name of each other live process, or None where the name is not known.
    """
    if revision is None:
        from durable_agent.journal.schema import tables

        tables.create(connection)
    elif revision != formats.REVISIONS[-1]:
        if users:
            known = ", ".join(sorted({owner.rpartition("/")[0] for owner in users if owner}))
            which = f" (host:pid {known}{', and others' * (None in users)})" if known else ""
            raise JournalError(
                f"{location} must be migrated, but an older version is using it{which}. Stop that first."
            )
        migrate(connection)


def migrate(connection: "Connection") -> None:
    from importlib import resources

    from alembic import command, config

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(resources.files("durable_agent.migrations")).replace("%", "%%"))
    command.upgrade(settings, "head")
