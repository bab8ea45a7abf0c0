"""Backoff, for tools and models alike."""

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
"""Is handed each backoff to sit out. A worker's run sets one, to give up its place meanwhile."""


@dataclass(frozen=True, slots=True)
class Retry:
    """How often to try, and how many seconds to wait between tries. Each resume has a fresh budget."""

    attempts: int = 3
    initial: float = 0.5
    factor: float = 2.0
    max_delay: float = 30.0
    jitter: bool = True

    def __post_init__(self) -> None:
        require(is_count(self.attempts), "Retry.attempts", "a whole number, 1 (no retries) or more", self.attempts)
        require(is_number(self.initial), "Retry.initial", "0 or more seconds", self.initial)
        require(is_number(self.factor, 1), "Retry.factor", "1 (a constant wait) or more", self.factor)
        require(is_number(self.max_delay), "Retry.max_delay", "0 or more seconds", self.max_delay)
        require(isinstance(self.jitter, bool), "Retry.jitter", "True or False", self.jitter)

    def delay(self, failures: int, retry_after: float | None = None) -> float | None:
        """The wait after this many failed attempts, or None when there is to be no other attempt."""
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
    """Every wait between attempts goes through here."""
    sleep, wait = partial(anyio.sleep, seconds), waiter.get()
    await (wait(sleep) if wait else sleep())
