"""What a tool returns to park its run. Returned, not raised: the tool has finished, and nothing can catch it."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from durable_agent import clock, transcript
from durable_agent.tools.options import check_id, require
from durable_agent.tools.results import encode
from durable_agent.transcript import Outcome, Parking

_CENTURY = timedelta(days=36500)


@dataclass(frozen=True, slots=True)
class WaitUntil:
    """Park the run until a time, or for a span from now. The model then gets `result`."""

    time: datetime | timedelta
    result: Any = None

    def __post_init__(self) -> None:
        _moment("WaitUntil.time", self.time)


@dataclass(frozen=True, slots=True)
class WaitFor:
    """Park the run until `Journal.deliver(ctx.run_id, name, result)`. Within a run, a name stands for one result."""

    name: str
    deadline: datetime | timedelta | None = None

    def __post_init__(self) -> None:
        check_id("WaitFor.name", self.name)
        if self.deadline is not None:
            _moment("WaitFor.deadline", self.deadline)


def outcome_of(value: Any) -> Outcome:
    """Of whatever a tool has returned."""
    if isinstance(value, WaitUntil):
        result = None if value.result is None else encode(value.result)
        return transcript.parked(Parking(None, _moment("time", value.time), result))
    if isinstance(value, WaitFor):
        deadline = None if value.deadline is None else _moment("deadline", value.deadline)
        return transcript.parked(Parking(value.name, deadline, None))
    return transcript.returned(encode(value))


def _moment(field: str, when: datetime | timedelta) -> str:
    is_time = isinstance(when, timedelta) or (isinstance(when, datetime) and when.utcoffset() is not None)
    require(is_time, field, "a timedelta, or a datetime with a time zone", when)
    now = clock.now()
    span = when if isinstance(when, timedelta) else when - now
    return clock.stamp((now + max(min(span, _CENTURY), -_CENTURY)).astimezone(UTC))
