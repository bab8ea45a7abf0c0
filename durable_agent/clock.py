"""Wall-clock time, and the form in which the journal stores it."""

import functools
from datetime import UTC, datetime


def now() -> datetime:
    return datetime.now(UTC)


def stamp(moment: datetime | None = None) -> str:
    """ISO 8601 in UTC, of fixed width, so that stamps sort as text."""
    return _format(moment or now())


@functools.lru_cache(maxsize=16)
def _format(moment: datetime) -> str:
    """The transitions of one commit share their time, and mostly their deadlines."""
    return moment.isoformat(timespec="milliseconds")[:-6] + "Z"
