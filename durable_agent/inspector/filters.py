"""Turns the filters that a person typed above a list into arguments for the journal, and counts the matches."""

from collections.abc import Callable, Iterable
from datetime import datetime
from types import EllipsisType
from typing import NamedTuple

from starlette.exceptions import HTTPException

from durable_agent.inspector.visit import Visit
from durable_agent.typed_times import parse_period

Given = dict[str, str | None]
"""The filters as they were typed, by name. An empty one is None."""

_COUNTED = 1000
_COUNTED_ON_REQUEST = 100_000


class Count(NamedTuple):
    number: int
    is_exact: bool
    """False if counting stopped at `number`, and there are more."""


def given_for(visit: Visit, names: Iterable[str]) -> Given:
    return {name: (visit.text(name) or "").strip() or None for name in names}


def period(given: Given) -> tuple[datetime | None, datetime | None]:
    return parse_period(given["since"], given["until"], ("“From”", "“To”"))


def narrowed(visit: Visit, asked: str | EllipsisType | None) -> str | EllipsisType | None:
    """Return the tenant to show.

    The tenant that an address asks for can narrow what a user sees, but never widen it.
    """
    own = visit.user.tenant
    if own is not ... and isinstance(asked, str) and asked != own:
        raise HTTPException(404, "There is nothing here for your tenant.")
    return asked if own is ... else own


def count(visit: Visit, found: int, page: int, count_up_to: Callable[[int], int]) -> Count:
    """Count the rows that match, up to a limit that keeps the page fast.

    `found` rows were fetched for a page of `page` rows, and `count_up_to(n)` counts at most n rows in the journal.
    """
    is_first = not visit.text("before")
    if is_first and found <= page:
        return Count(found, True)
    if visit.text("count"):
        bound = _COUNTED_ON_REQUEST
    elif visit.text("search"):
        # Counting the hits of a search may read the whole journal, and its first hits should not wait for that.
        return Count(page, False)
    else:
        bound = _COUNTED
    number = count_up_to(bound + 1)
    return Count(min(number, bound), number <= bound)
