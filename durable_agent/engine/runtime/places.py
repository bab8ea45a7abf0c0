"""A worker's concurrency limit, as a number of places. A run holds one while it works, and none while it only waits.

A run may have several tasks: neighbouring reads go on side by side, and so do the sub-agents among them. It gives up
its place when the last of them starts to wait, and asks for another when the first of them is ready to go on.

A run never waits here between recording an intent and making the attempt, or inside a tool. The time in the queue would
count against the attempt's deadline, and could put an effect in doubt.
"""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager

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
        """The number of the run's tasks that are working, or would be if it had a place."""
        self._loop = asyncio.get_running_loop()
        self._has_left = False
        """True once the run has ended. A task that a model has left behind must not take a place for it then."""

    async def wait(self, sleep: Callable[[], Awaitable[None]]) -> None:
        """Sleep without needing the place, and return once the run has one again."""
        # A model of the user's may carry our context to another thread's loop, where the places are not safe to use.
        if asyncio.get_running_loop() is not self._loop:
            await sleep()
            return
        self.stop_working()
        try:
            await sleep()
        finally:
            self.start_working()
        await self.have_place()

    def start_working(self) -> None:
        self._working += 1
        if not (self._ticket or self._has_left):
            self._ticket = self._places.ask(self._party)

    async def have_place(self) -> None:
        if self._ticket:
            await self._ticket.wait()

    @contextmanager
    def polling(self) -> Iterator[float]:
        """Yield the shortest sleep before the next poll, so that many waiting runs cost no more than a few."""
        self._places.polling += 1
        try:
            yield (self._places.polling - 1) / _POLLS_PER_SECOND
        finally:
            self._places.polling -= 1

    def leave(self) -> None:
        self._has_left = True
        self._give_back()

    def stop_working(self) -> None:
        self._working -= 1
        if self._working <= 0:
            self._give_back()

    def _give_back(self) -> None:
        if self._ticket:
            self._places.give_back(self._ticket)
        self._ticket = None


class Crew:
    """A group of tasks that work side by side while their parent task waits. Each works inside `async with`.

    The first to start takes over the waiting task's share of the place, and the last to end hands it back.
    """

    def __init__(self, occupant: Occupant | None) -> None:
        self._occupant, self._count = occupant, 0

    async def __aenter__(self) -> None:
        self._count += 1
        if self._occupant and self._count > 1:
            self._occupant.start_working()
            try:
                await self._occupant.have_place()
            except BaseException:
                await self.__aexit__()
                raise

    async def __aexit__(self, *exc_info: object) -> None:
        self._count -= 1
        if self._occupant and self._count:
            self._occupant.stop_working()
