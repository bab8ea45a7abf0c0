"""How waiters in this process hear of a run sooner than by polling the journal."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from durable_agent.engine.invoke import call_hook
from durable_agent.events import Event
from durable_agent.journal.store import Store

T = TypeVar("T")
Inbox = asyncio.Queue[Event | None]
"""None says only that something has changed."""


class Signals:
    def __init__(self) -> None:
        self._inboxes: dict[str, set[Inbox]] = {}

    @contextmanager
    def subscribed(self, run_id: str) -> Iterator[Inbox]:
        inbox: Inbox = asyncio.Queue()
        self._inboxes.setdefault(run_id, set()).add(inbox)
        try:
            yield inbox
        finally:
            self._inboxes[run_id].discard(inbox)
            if not self._inboxes[run_id]:
                del self._inboxes[run_id]

    def publish(self, run_id: str, event: Event | None) -> None:
        for inbox in self._inboxes.get(run_id, ()):
            inbox.put_nowait(event)


async def receive(inbox: Inbox, seconds: float) -> Event | None:
    try:
        async with asyncio.timeout(seconds):
            return await inbox.get()
    except TimeoutError:
        return None


async def read(store: Store, query: Callable[..., T], *args: Any) -> T:
    return cast(T, await call_hook(store.read, None, query, *args))
