"""Parses times and spans as people type them. Everything is in UTC unless it names an offset."""

import re
import time
from datetime import UTC, datetime, timedelta, timezone

from durable_agent import clock
from durable_agent.errors import InvalidInputError
from durable_agent.wording import moment

_UNITS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86_400),
    **dict.fromkeys(["w", "wk", "wks", "week", "weeks"], 604_800),
}
_PART = r"(\d+(?:\.\d+)?) ?([a-z]+),? ?"
_DATE_WORD = r"\d ?(?:[ap]m|z|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
"""Matches dates such as "3pm" and "2 Jan", which have the shape of a span: a number and a word."""
_DAYS_BACK = {"today": 0, "yesterday": 1}
_YEAR_FIRST = r"\b\d{4}(?:[-/. ]\d\d?[-/. ]\d|\d{4})"
# dateutil fills in whatever the text leaves out. With two different fillings, a field that differs was left out.
_FILLINGS = datetime(2000, 1, 1, 0), datetime(2004, 3, 3, 1)
_NOT_A_TIME = "it is neither a span nor a time"


def parse_moment(option: str, text: str, *, end_of_day: bool = False) -> datetime:
    """Return the time that `text` names. An error calls the field `option`.

    A span counts back from now. A day without a time means its start, or with `end_of_day` its end.
    """
    typed = " ".join(text.lower().split())
    try:
        if typed == "now":
            return clock.now()
        span = typed.removesuffix(" ago")
        if re.fullmatch(f"(?:{_PART})+", span) and not re.search(_DATE_WORD, span):
            return clock.now() - _span(re.findall(_PART, span))
        return _date(typed, end_of_day)
    except (ValueError, OverflowError) as error:
        why = "it is out of range" if isinstance(error, OverflowError) else error
        raise InvalidInputError(
            f"{option} cannot take {text!r}: {why}. Write a span such as 30d, 12h or 15min, or a time such as "
            "yesterday, 2027-01-02 or '2027-01-02 15:00' (UTC, unless you add an offset such as +01:00)."
        ) from None


def parse_period(
    since: str | None, until: str | None, names: tuple[str, str] = ("--since", "--until")
) -> tuple[datetime | None, datetime | None]:
    """Return the ends of a range, which includes its last day. An error calls the two fields by their `names`."""
    start = None if since is None else parse_moment(names[0], since)
    end = None if until is None else parse_moment(names[1], until, end_of_day=True)
    if start and end and start > end:
        raise InvalidInputError(f"{names[0]} ({moment(start)}) is later than {names[1]} ({moment(end)}). Swap them.")
    return start, end


def _span(parts: list[tuple[str, str]]) -> timedelta:
    for number, unit in parts:
        if unit == "m" and not any(_UNITS.get(other) in (1, 3600) for _, other in parts):
            raise ValueError(f"{number}m could be minutes or months")
        if re.fullmatch("mos?|months?|y|yrs?|years?", unit):
            raise ValueError("months and years differ in length, so give days")
        if unit not in _UNITS:
            raise ValueError(f"{unit!r} is not a unit of time")
    return timedelta(seconds=sum(float(number) * _UNITS[unit] for number, unit in parts))


def _date(typed: str, end_of_day: bool) -> datetime:
    if re.fullmatch(r"\d+(?:\.\d+)?", typed) and not re.fullmatch(r"\d{8}", typed):
        raise ValueError("it has no unit")
    for word, days in _DAYS_BACK.items():
        typed = typed.replace(word, f"{clock.now() - timedelta(days):%Y-%m-%d}")
    # dateutil reads UTC+1 as POSIX does, as an hour behind UTC, while people and JavaScript mean an hour ahead.
    # It also takes no zone after a day without a time. UTC is the default, so its name can go in both places.
    typed = re.sub(r"(?:utc|gmt) ?(?=[+-]\d)|(?<=\d) ?(?:utc|gmt|z)$", "", typed)
    typed = typed.replace("a.m.", "am").replace("p.m.", "pm")

    found, refilled = (_read(typed, filling) for filling in _FILLINGS)
    if found.day != refilled.day or found.month != refilled.month:
        raise ValueError("it does not say on which day")
    if found.year != refilled.year or f"{found.year:04}" not in typed:
        raise ValueError("it needs a year of four digits")
    if not re.search(_YEAR_FIRST, typed) and (other := _read(typed, _FILLINGS[0], day_first=True)) != found:
        raise ValueError(
            f"countries differ on whether the day or the month comes first, so it is {found.date()} or {other.date()}"
        )
    has_time = found.hour == refilled.hour
    return found.astimezone(UTC) + timedelta(days=end_of_day and not has_time)


def _read(typed: str, filling: datetime, *, day_first: bool = False) -> datetime:
    from dateutil import parser  # Imported here, so that only a command that is given a date waits for it.

    try:
        # dateutil knows a zone's name by its capitals.
        return parser.parse(typed.upper(), default=filling, dayfirst=day_first, tzinfos=_zone)
    except parser.ParserError as error:
        # The error has a cause if the form was understood but a field is impossible, as on the 30th of February.
        raise ValueError(error.__cause__ or _NOT_A_TIME) from None


def _zone(name: str | None, offset: int | None) -> timezone:
    """Return a time zone. Besides UTC, only the local zone is known by name, since `date` prints that name."""
    local = {time.tzname[1]: -time.altzone, time.tzname[0]: -time.timezone}
    if name is not None and offset is None and name in local:
        offset = local[name]
    elif name is not None and offset != 0 and (offset is None or offset != local.get(name)):
        raise ValueError("the names of time zones are not unique")
    if abs(offset or 0) >= 86_400:
        raise ValueError("its offset is out of range")
    return timezone(timedelta(seconds=offset or 0))
