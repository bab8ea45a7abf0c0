"""Wall-clock time, and the form in which the journal stores it."""

from datetime import UTC, datetime


def now() -> datetime:
    return datetime.now(UTC)


def stamp(moment: datetime | None = None) -> str:
    """ISO 8601 in UTC, of fixed width, so that stamps sort as text."""
    return (moment or now()).isoformat(timespec="milliseconds")[:-6] + "Z"
