"""The values that a tool returns to make its run wait: for a time, for a delivered result, or for a person's answer.

They are returned and not raised, because the tool has finished, and so that nothing can catch them. Their constructors
never fail. By then the effect has happened, and an exception might be taken to say that it has not.
"""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from typing import Any, cast

from durable_agent import clock, transcript
from durable_agent.checks import MAX_JSON_CHARS, check_id, check_size, is_number, require
from durable_agent.entries import Outcome, Parking, Result
from durable_agent.errors import InvalidInputError
from durable_agent.logs import logger
from durable_agent.text import storable
from durable_agent.tools.foreign import Missing
from durable_agent.tools.plain_data import StandIn
from durable_agent.tools.results import encode

log = logger(__name__)

_CENTURY = timedelta(days=36500)


# These are not dataclasses, which would pass for plain data when they are left inside another result.
class WaitUntil(SimpleNamespace):
    """A tool's return value that makes the run wait until a given time.

    Args:
        time: A datetime with a time zone, or a `timedelta` or a number of seconds from now.
        result: The call's result, which the model gets when the wait is over.
    """

    def __init__(self, time: datetime | timedelta | float, result: Any = None) -> None:
        self.time, self.result = time, result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.time, self.result)


class WaitFor(SimpleNamespace):
    """A tool's return value that makes the run wait for `Journal.deliver(ctx.run_id, name, result)`.

    The delivered value becomes the call's result.

    Args:
        name: The name to deliver the result under. Within a run, a name stands for one result.
        deadline: When to stop waiting and tell the model that no result came: a datetime with a time zone, or a
            `timedelta` or a number of seconds from now. By default the run waits without end.
    """

    def __init__(self, name: str, deadline: datetime | timedelta | float | None = None) -> None:
        self.name, self.deadline = name, deadline

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.deadline)


class Ask(SimpleNamespace):
    """A tool's return value that pauses the run until a person answers a question.

    The person answers with `Journal.resolve(id, "answer", result=...)`, and that becomes the call's result.

    Args:
        question: The text that the person is shown.
        deadline: When to stop waiting, as for `WaitFor`. By default the run waits without end.
    """

    def __init__(self, question: str, deadline: datetime | timedelta | float | None = None) -> None:
        self.question, self.deadline = question, deadline

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.question, self.deadline)


WAITS = (WaitUntil, WaitFor, Ask)


def outcome_of(value: Any, source: str, stand_in: StandIn) -> Outcome:
    """Return the outcome to record for whatever a tool has returned, be it a result or a wait.

    This never fails. `source` and `stand_in` are passed to `results.encode`.
    """
    try:
        if isinstance(value, WaitUntil):
            result = None if value.result is None else _plain_result(value.result, source, lambda _: None)
            return transcript.parked(Parking(None, _moment("WaitUntil.time", value.time), result))
        if isinstance(value, WaitFor):
            check_id("WaitFor.name", value.name)
            deadline = None if value.deadline is None else _moment("WaitFor.deadline", value.deadline)
            return transcript.parked(Parking(value.name, deadline, None))
        if isinstance(value, Ask):
            text = value.question
            require(isinstance(text, str) and text.strip(), "Ask.question", "text that is not blank", text)
            check_size("Ask.question", text, MAX_JSON_CHARS)
            deadline = None if value.deadline is None else _moment("Ask.deadline", value.deadline)
            return transcript.parked(Parking(None, deadline, None, storable(text)))
        return transcript.returned(_plain_result(value, source, stand_in))
    except InvalidInputError as error:
        log.error("A tool asked for a wait that is not valid, so its run does not wait: %s", error)
        return transcript.reported("unknown", f"The call was carried out, but the run could not wait for it: {error}")


def _plain_result(value: Any, source: str, stand_in: StandIn) -> Result:
    waits: list[object] = []

    def noting_waits(part: object) -> str | Missing | None:
        if isinstance(part, WAITS):
            waits.append(part)
        return stand_in(part)

    result = encode(value, source, noting_waits)
    if waits:
        raise InvalidInputError("A WaitFor, WaitUntil or Ask must be returned by itself, not inside another value.")
    return result


def _moment(field: str, when: datetime | timedelta | float) -> str:
    """Return a time or a span from now as a UTC timestamp, at most a century away. `field` names it in an error."""
    now = clock.now()
    if isinstance(when, timedelta):
        span = when
    elif isinstance(when, datetime) and when.utcoffset() is not None:
        span = when - now
    else:
        # A Unix timestamp is refused, because as a span it would be a wait of decades.
        is_span = isinstance(when, int | float) and is_number(when, at_least=-1e9) and when < 1e9
        require(is_span, field, "a timedelta, seconds from now, or a datetime with a time zone", when)
        span = timedelta(seconds=cast(float, when))
    return clock.stamp((now + max(min(span, _CENTURY), -_CENTURY)).astimezone(UTC))
