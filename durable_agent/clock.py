"""Wall-clock time, and the form in which the journal stores it."""

import functools
from datetime import UTC, date, datetime


def now() -> datetime:
    return datetime.now(UTC)


def stamp(moment: datetime | None = None) -> str:
    """Return a UTC time, by default the present, in ISO 8601. The width is fixed, so that stamps sort as text."""
    return _remembered(moment) if moment else _format(now())


def parse(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def _format(moment: datetime) -> str:
    """Format a time by hand, because `isoformat` would take a twenty-fifth of a step's time."""
    return f"{_second(moment.toordinal(), moment.hour, moment.minute, moment.second)}.{moment.microsecond // 1000:03}Z"


_remembered = functools.lru_cache(maxsize=16)(_format)
"""`_format` with a cache, since the transitions of one commit share their time, and mostly their deadlines."""


@functools.lru_cache(maxsize=16)
def _second(day: int, hour: int, minute: int, second: int) -> str:
    return f"{date.fromordinal(day)}T{hour:02}:{minute:02}:{second:02}"
