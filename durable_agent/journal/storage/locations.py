"""Turning what users pass as `journal=` into one canonical name, and that name into a `Backend`."""

import os
import re
from typing import TYPE_CHECKING, TypeAlias, Union

from durable_agent import credentials
from durable_agent.checks import require
from durable_agent.errors import InvalidInputError, JournalError
from durable_agent.journal.schema.keys import Key
from durable_agent.journal.storage.db import Backend
from durable_agent.journal.storage.sqlite.backend import SQLite

if TYPE_CHECKING:
    from sqlalchemy import URL

Location: TypeAlias = Union[str, os.PathLike[str], "URL"]
Name: TypeAlias = Union[str, "URL"]
"""The real path of a SQLite file, or a PostgreSQL URL, which hides its password when it is shown."""

_BAD_URL = (
    "journal is not a valid URL. Write it like sqlite:///runs.db or postgresql://user:password@host/database, "
    "with %40 for an @ in the password."
)


def locate(location: Location) -> Name:
    """Return the canonical name of a journal. A symlink, a relative path and a URL must lead to the same locks."""
    if not isinstance(location, os.PathLike) and (not isinstance(location, str) or "://" in location):
        url = parse_url(location)
        if url.get_backend_name() == "postgresql":
            schema = url.query.get("schema", "durable_agent")
            is_name = isinstance(schema, str) and re.fullmatch("[a-z_][a-z0-9_]{0,62}", schema)
            require(is_name, "The journal's schema", "lower-case letters, digits and _", schema)
            return url
        require(url.get_backend_name() == "sqlite", "journal", "a SQLite or PostgreSQL URL", url.drivername)
        require(not url.query, "journal", "a URL without options, like sqlite:///runs.db", list(url.query))
        location = url.database or ""
    path = os.fspath(location)
    # Few paths contain "=" or ":", so this test spares most processes the cost of compiling the pattern.
    if ("=" in path or ":" in path) and re.search(r"(^|\s)(password|dbname)\s*=|^postgres(ql)?(\+\w+)?:", path):
        # A connection string that was taken for a file name would create a new journal, which knows of no effect.
        raise InvalidInputError(_BAD_URL)
    on_disk = path.strip() and path != ":memory:" and "\0" not in path
    require(on_disk, "journal", "a file, such as runs.db, since it has to outlive the process", path)
    return os.path.realpath(os.path.expanduser(path))


def backend_at(name: Name, key: Key | None) -> Backend:
    """Return the backend for a name that `locate` gave. Nothing is connected yet."""
    if isinstance(name, str):
        return SQLite(name, key)
    try:
        from durable_agent.journal.storage.postgres.backend import Postgres
    except ImportError as error:
        raise JournalError("A PostgreSQL journal needs psycopg: pip install 'durable-agent[postgres]'") from error
    for secret in credentials.held_by({"password": name.password, **name.query}):
        credentials.remember(secret)
    query = {option: value for option, value in name.query.items() if not credentials.is_secret(option, value)}
    shown = name.create("postgresql", name.username, None, name.host, name.port, name.database, query)
    return Postgres(name, shown.render_as_string(), key)


def parse_url(location: "str | URL") -> "URL":
    """Parse a database URL. The errors quote nothing, since any part of a broken URL may be part of its password."""
    from sqlalchemy import URL
    from sqlalchemy.exc import ArgumentError

    from durable_agent.journal.storage.postgres import urls

    require(isinstance(location, str | URL), "journal", "a path, a URL or a Journal", location)
    try:
        url = urls.parse(location.strip()) if isinstance(location, str) else location
    except (ArgumentError, ValueError):
        url = None
    if not url or (url.password and "@" in f"{url.host}{url.database}{url.query}"):
        raise InvalidInputError(_BAD_URL)
    # An application's own URL may be written for another driver.
    return urls.for_psycopg(url) if url.get_backend_name() in ("postgresql", "postgres") else url
