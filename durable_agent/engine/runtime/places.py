"""A worker's places, of which a run holds one while it works and none while it only waits.

A run may have several tasks: neighbouring reads go on side by side, and so do the sub-agents among them. It gives up
its place when the last of them starts to wait, and asks for another when the first of them is ready to go on.

A run never waits here between recording an intent and making the attempt, or inside a tool. The time in the queue
would count against the attempt's deadline, and could put an effect in doubt.
"""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

_POLLS_PER_SECOND = 200
"""How often all the runs of a worker together may ask the journal whether what they wait for has ended."""


class Ticket(asyncio.Event):
    """A request for a place. It is set once the place is granted."""

    def __init__(self, party: Hashable) -> None:
        super().__init__()
        self.party = party


class Places:
    """A semaphore at which parties, such as tenants, take turns. Each party's tickets are served in order."""

    def __init__(self, count: int) -> None:
        self.free = count
        self.polling = 0
        """How many tasks are asleep between two polls."""
        self._queues: OrderedDict[Hashable, deque[Ticket]] = OrderedDict()

    def ask(self, party: Hashable) -> Ticket:
        ticket = Ticket(party)
        self._queues.setdefault(party, deque()).append(ticket)
        self._grant()
        return ticket

    def give_back(self, ticket: Ticket) -> None:
        """Free the ticket's place, or withdraw it if it has none yet."""
        if ticket.is_set():
            self.free += 1
            self._grant()
            return
        self._queues[ticket.party].remove(ticket)
        if not self._queues[ticket.party]:
            del self._queues[ticket.party]

    def _grant(self) -> None:
        while self.free and self._queues:
            party, queue = self._queues.popitem(last=False)
            self.free -= 1
            queue.popleft().set()
            if queue:
                self._queues[party] = queue


class Occupant:
    """A run, with its sub-agents, as the holder of a place. It starts with the granted `ticket`."""

    def __init__(self, places: Places, ticket: Ticket, party: Hashable) -> None:
        self._places, self._party = places, party
        self._ticket: Ticket | None = ticket
        self._working = 1
        """The run's tasks that work, or that would if it had a place."""
        self._loop = asyncio.get_running_loop()
        self._has_left = False
        """A task that a model has left behind must not take a place for a run that has ended."""

    async def wait(self, sleep: Callable[[], Awaitable[None]]) -> None:
        """Sleep without needing the place, and return once the run has one again."""
        # A model of the user's may carry our context to another thread's loop, where the places are not safe to use.
        if asyncio.get_running_loop() is not self._loop:
            await sleep()
            return
        self._stop_working()
        try:
            await sleep()
        finally:
            self._working += 1
            if not (self._ticket or self._has_left):
                self._ticket = self._places.ask(self._party)
        if self._ticket:
            await self._ticket.wait()

    async def gather(self, bodies: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        """Run tasks side by side. The last one to end hands the place to the caller, who goes on working."""
        unfinished = len(bodies)
        self._working += unfinished - 1

        async def counted(body: Coroutine[Any, Any, T]) -> T:
            nonlocal unfinished
            try:
                return await body
            finally:
                unfinished -= 1
                if unfinished:
                    self._stop_working()

        return await asyncio.gather(*map(counted, bodies))

    @contextmanager
    def polling(self) -> Iterator[float]:
        """Yields the shortest sleep before the next poll, so that many waiting runs cost no more than a few."""
        self._places.polling += 1
        try:
            yield (self._places.polling - 1) / _POLLS_PER_SECOND
        finally:
            self._places.polling -= 1

    def leave(self) -> None:
        self._has_left = True
        self._give_back()

    def _stop_working(self) -> None:
        self._working -= 1
        if self._working <= 0:
            self._give_back()

    def _give_back(self) -> None:
        if self._ticket:
            self._places.give_back(self._ticket)
        self._ticket = None
