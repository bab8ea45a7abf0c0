"""Times and spans, as people type and read them. Everything is in UTC unless it names an offset."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from durable_agent import InvalidInputError, clock

_UNITS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86_400),
    **dict.fromkeys(["w", "wk", "wks", "week", "weeks"], 604_800),
}
_PART = r"(\d+(?:\.\d+)?) ?([a-z]+),? ?"
_DAYS_BACK = {"today": 0, "yesterday": 1}
_NAMED_MONTHS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_DAY_AND_TIME = r"(?P<day>.+?)(?:[ t](?P<time>\d\d?:[\d:.]+) ?(?P<half>[ap]m)? ?(?P<zone>[+-][\d:]+)?)? ?(?:z|utc|gmt)?"


def parse_moment(option: str, text: str, *, end_of_day: bool = False) -> datetime:
    """A span counts back from now. A day without a time means its start, or with `end_of_day` its end."""
    typed = " ".join(text.lower().split())
    try:
        if typed == "now":
            return clock.now()
        if re.fullmatch(f"(?:{_PART})+", span := typed.removesuffix(" ago")) and not re.search(r" \d{4}$", span):
            return clock.now() - _span(re.findall(_PART, span))
        return _date(typed, end_of_day)
    except (ValueError, OverflowError) as error:
        why = "it is out of range" if isinstance(error, OverflowError) else error
        raise InvalidInputError(
            f"{option} cannot take {text!r}: {why}. Write a span such as 30d, 12h or 15min, or a time such as "
            "yesterday, 2027-01-02 or '2027-01-02 15:00' (UTC, unless you add an offset such as +01:00)."
        ) from None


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
    found = re.fullmatch(_DAY_AND_TIME, typed)
    day = _day(found["day"] if found else typed)
    if not (found and found["time"]):
        return day + timedelta(days=end_of_day)
    hour, rest = found["time"].split(":", 1)
    if found["half"]:
        hour = datetime.strptime(hour + found["half"], "%I%p").strftime("%H")
    return datetime.fromisoformat(f"{day.date()}T{hour:0>2}:{rest}{found['zone'] or 'Z'}").astimezone(UTC)


def _day(typed: str) -> datetime:
    if typed in _DAYS_BACK:
        return clock.now().replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(days=_DAYS_BACK[typed])
    if found := re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)", typed):
        return datetime(int(found[1]), int(found[2]), int(found[3]), tzinfo=UTC)
    for form in _NAMED_MONTHS:
        with suppress(ValueError):
            return datetime.strptime(typed.replace(",", ""), form).replace(tzinfo=UTC)
    for pattern, why in (
        (r"\d\d?[-/.]\d\d?[-/.]\d+", "countries differ on whether the day or the month comes first"),
        (r"[\d.]+", "it has no unit"),
        (r"\d\d?:[\d:]+", "it does not say on which day"),
        (r".*:\d\d ?[a-z]{3,4}", "the names of time zones are not unique"),
    ):
        if re.fullmatch(pattern, typed):
            raise ValueError(why)
    raise ValueError("it is neither a span nor a time")


def moment(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}Z"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    for unit, size, below in (("s", 1, 120), ("min", 60, 120), ("h", 3600, 48)):
        if seconds / size < below:
            return f"{round(seconds / size, 1 if seconds / size < 10 else 0):g} {unit}"
    return f"{seconds / 86_400:.0f} d"


def ago(time: datetime) -> str:
    return f"{duration(max(round((clock.now() - time).total_seconds()), 1))} ago"
