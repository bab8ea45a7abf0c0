"""The filters that a person typed above a list, as arguments for the journal."""

from collections.abc import Callable, Iterable
from datetime import datetime
from types import EllipsisType
from typing import NamedTuple

from starlette.exceptions import HTTPException

from durable_agent.inspector.visit import Visit
from durable_agent.typed_times import parse_period

Given = dict[str, str | None]

_COUNTED = 1000
_COUNTED_ON_REQUEST = 100_000


class Count(NamedTuple):
    number: int
    is_exact: bool
    """Otherwise there are more."""


def given_for(visit: Visit, names: Iterable[str]) -> Given:
    return {name: (visit.text(name) or "").strip() or None for name in names}


def period(given: Given) -> tuple[datetime | None, datetime | None]:
    return parse_period(given["since"], given["until"], ("“From”", "“To”"))


def narrowed(visit: Visit, asked: str | EllipsisType | None) -> str | EllipsisType | None:
    """The tenant to show. An address can narrow what a user sees, and never widen it."""
    own = visit.user.tenant
    if own is not ... and isinstance(asked, str) and asked != own:
        raise HTTPException(404, "There is nothing here for your tenant.")
    return asked if own is ... else own


def count(visit: Visit, found: int, page: int, count_up_to: Callable[[int], int]) -> Count:
    """How many rows match, of which `found` were fetched for a page of `page` rows."""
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
