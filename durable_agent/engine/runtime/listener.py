"""Hands events to `on_event`. The run only queues them, so no consumer can slow it down or break it."""

import asyncio
import inspect
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from durable_agent.engine.runtime.invoke import call_hook
from durable_agent.events import Event, ModelReplied, RunCompleted, TextDelta, TextDiscarded
from durable_agent.logs import logger
from durable_agent.tools.definition import is_async

log = logger(__name__)

_PATIENCE = 5.0


class Listener:
    """The queue of one run's events, and the task that delivers them in order."""

    def __init__(self, run_id: str, callback: Callable[[Event], Any]) -> None:
        self.run_id = run_id
        self.after: int | None = None
        """The `seq` of the last journaled event that was queued. None until the run is known to be the caller's."""
        self.output: Any = None
        """The run's typed output. Parsing it again here would let a validator fail a completed run."""
        self._callback = callback
        self._queue: deque[Event] = deque()
        self._pump: asyncio.Task[None] | None = None
        self._delivered = 0
        self._partial = False

    def journaled(self, events: Sequence[Event]) -> None:
        """Queue those of these ordered events that are new. Concurrent steps may each bring the same ones."""
        for event in events[bisect_right(events, self.after or 0, key=lambda event: event.seq or 0) :]:
            self.after = event.seq
            self.put(replace(event, output=self.output) if isinstance(event, RunCompleted) else event)

    def text(self, delta: str) -> None:
        if delta:
            self._partial = True
            self.put(TextDelta(run_id=self.run_id, text=delta))

    def discard(self) -> None:
        """Tell the consumer to drop the text that has been streamed since the last reply, if there is any."""
        if self._partial:
            self.put(TextDiscarded(run_id=self.run_id))

    def put(self, event: Event) -> None:
        if not isinstance(event, TextDelta):
            if not isinstance(event, ModelReplied | TextDiscarded):
                self.discard()  # The run ended before the streamed reply was recorded.
            self._partial = False
        self._queue.append(event)
        if not self._pump or self._pump.done():
            self._pump = asyncio.create_task(self._deliver())

    async def drain(self) -> None:
        """Wait for the consumer to take the remaining events, unless it hangs. The run is already over and on disk."""
        delivered = None
        while self._pump and not self._pump.done():
            if delivered == self._delivered:
                log.warning("on_event has hung, so %d events of run %r are dropped", len(self._queue), self.run_id)
                return
            delivered = self._delivered
            await asyncio.wait([self._pump], timeout=_PATIENCE)

    def close(self) -> None:
        self._queue.clear()
        if self._pump:
            self._pump.cancel()

    async def _deliver(self) -> None:
        while self._queue:
            try:
                if is_async(self._callback):
                    await self._call_while_sync()
                else:
                    await call_hook(self._call_while_sync, None)
            except BaseException as error:  # A SystemExit that left this task would stop the whole loop.
                if isinstance(error, GeneratorExit | asyncio.CancelledError) and not self._queue:
                    return
                log.warning("on_event failed in run %r", self.run_id, exc_info=True)

    def _call_while_sync(self) -> Any:
        """Deliver events until the callback returns an awaitable, so that one trip to a thread serves them all."""
        while self._queue:
            self._delivered += 1
            if inspect.isawaitable(result := self._callback(self._queue.popleft())):
                return result
        return None
