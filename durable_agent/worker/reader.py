"""Reads the journal without blocking the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

from durable_agent.engine.runtime.threads import in_thread
from durable_agent.journal.storage.store import Store

T = TypeVar("T")
_Read = tuple[asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]]
_BATCH = 25


class Reader:
    """Runs journal queries in batches on one thread. Call it as `await read(query, *args)`.

    The reads share one connection, so more threads would gain nothing, and thousands of waiting callers would each
    occupy one.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._queue: deque[_Read] = deque()
        self._pump: asyncio.Task[None] | None = None

    async def __call__(self, query: Callable[..., T], *args: Any) -> T:
        answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._queue.append((answer, query, args))
        if not self._pump or self._pump.done():
            self._pump = asyncio.create_task(self._serve(self._store.hold()))
        return cast(T, await answer)

    async def _serve(self, held: Store) -> None:
        reading: Future[list[Any]] | None = None
        try:
            while self._queue:
                batch = [self._queue.popleft() for _ in range(min(len(self._queue), _BATCH))]
                try:
                    reading = in_thread(partial(self._read, batch))
                    results = await asyncio.wrap_future(reading)
                except RuntimeError as error:  # No thread could be started.
                    results = [error] * len(batch)
                for (answer, _, _), result in zip(batch, results, strict=True):
                    with suppress(asyncio.InvalidStateError):  # The caller of this read was cancelled.
                        (answer.set_exception if isinstance(result, Exception) else answer.set_result)(result)
        finally:
            # A thread that read on after the journal had closed would open a connection that nobody closes.
            if reading:
                reading.add_done_callback(lambda _: held.release())
            else:
                held.release()

    def _read(self, batch: list[_Read]) -> list[Any]:
        results = []
        for _, query, args in batch:
            try:
                results.append(self._store.read(query, *args))
            except Exception as error:
                results.append(error)
        return results
