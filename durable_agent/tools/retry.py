"""The retry settings and the backoff that tools and models share."""

import random
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

import anyio

from durable_agent.checks import is_count, is_number, require

_LONGEST_RETRY_AFTER = 300.0

Waiter = Callable[[Callable[[], Awaitable[None]]], Awaitable[None]]
waiter: ContextVar[Waiter | None] = ContextVar("waiter", default=None)
"""An optional function that is given each backoff's sleep to await.

A worker sets one, so that a run gives up its slot while it sleeps.
"""


@dataclass(frozen=True, slots=True)
class Retry:
    """How often to try after a transient failure, and how long to wait between attempts.

    The defaults make three attempts, with waits of up to 0.5 and 1 second. Each resume of a run starts the count again.
    A value out of range raises `InvalidInputError`.
    """

    attempts: int = 3
    """The number of attempts, including the first. 1 means no retries."""
    initial: float = 0.5
    """The seconds to wait after the first failure."""
    factor: float = 2.0
    """The number by which the wait is multiplied after each further failure."""
    max_delay: float = 30.0
    """The longest wait in seconds, unless the provider asks for a longer one."""
    jitter: bool = True
    """True to shorten each wait at random by up to half, so that many callers do not retry together."""

    def __post_init__(self) -> None:
        require(is_count(self.attempts), "Retry.attempts", "a whole number, 1 (no retries) or more", self.attempts)
        require(is_number(self.initial), "Retry.initial", "0 or more seconds", self.initial)
        require(is_number(self.factor, 1), "Retry.factor", "1 (a constant wait) or more", self.factor)
        require(is_number(self.max_delay), "Retry.max_delay", "0 or more seconds", self.max_delay)
        require(isinstance(self.jitter, bool), "Retry.jitter", "True or False", self.jitter)

    def delay(self, failures: int, retry_after: float | None = None) -> float | None:
        """Return the seconds to wait after `failures` failed attempts, or None if there is to be no other attempt.

        `retry_after` is the wait that the provider asked for, and the result is never shorter. If it exceeds both five
        minutes and `max_delay`, the result is None.
        """
        # Coming back sooner than asked is futile, and sleeping for an hour would look like a hang.
        if failures >= self.attempts or (retry_after or 0) > max(self.max_delay, _LONGEST_RETRY_AFTER):
            return None
        try:
            wait = min(self.initial * float(self.factor) ** (failures - 1), self.max_delay)
        except OverflowError:
            wait = self.max_delay if self.initial else 0.0
        if self.jitter:
            wait *= random.uniform(0.5, 1.0)
        return max(wait, retry_after or 0)


async def back_off(seconds: float) -> None:
    """Sleep between two attempts. Every such wait goes through here, so that tests can skip them."""
    sleep, wait = partial(anyio.sleep, seconds), waiter.get()
    await (wait(sleep) if wait else sleep())
