"""Decides who is making a request, and whether a form really came from the inspector's own page."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass
from types import EllipsisType

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request

from durable_agent.checks import check_id, require

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    # Under no-referrer a browser would blank the Origin of our own forms too.
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True, slots=True)
class User:
    """A person who may use the inspector. The `authorize` function of an `Inspector` returns one.

    Args:
        name: The name under which their decisions are journaled.
        tenant: The one tenant whose runs they may see. If it is left out, they see all runs. None confines them to the
            runs that have no tenant, so that a missing value never opens all runs.
        read_only: True to refuse their answers and every other change.
    """

    name: str
    _: KW_ONLY
    tenant: str | EllipsisType | None = ...
    read_only: bool = False

    def __post_init__(self) -> None:
        check_id("name", self.name)
        if self.tenant not in (None, ...):
            check_id("tenant", self.tenant)


Authorize = Callable[[Request], User | Awaitable[User | None] | None]


async def identify(authorize: Authorize, request: Request) -> User:
    """Return the user that `authorize` finds for the request, or refuse the request with 403."""
    # A sync hook may block, so it is called in a thread. An async one only creates its coroutine there.
    answer = await run_in_threadpool(authorize, request)
    user = await answer if inspect.isawaitable(answer) else answer
    if user is None:
        raise HTTPException(403, "You are not signed in, or your account may not use the inspector.")
    require(isinstance(user, User), "What authorize returns", "a User, or None to refuse", type(user))
    return user


def check_origin(request: Request) -> None:
    """Refuse a form from another origin.

    SameSite cookies would not, since they treat all ports of a host as one site.
    """
    if site := request.headers.get("sec-fetch-site"):
        ours = site == "same-origin"
    else:  # Over plain HTTP, browsers send that header to loopback only.
        ours = request.headers.get("origin") in [f"{scheme}://{request.url.netloc}" for scheme in ("http", "https")]
    if not ours:
        raise HTTPException(403, "This form did not come from the inspector's own page, so nothing was recorded.")
