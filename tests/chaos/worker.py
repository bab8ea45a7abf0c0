"""What each process does: drive unfinished conversations with the deployed code, and have their questions answered."""

import asyncio
import ctypes
import random
from contextlib import suppress

from durable_agent import (
    CodeChangedError,
    Journal,
    JournalError,
    ModelError,
    RunBusyError,
    RunPausedError,
    TransientError,
)

from . import customer, person, trips
from .versions import VERSIONS

MAX_CHATS = 200_000
EFFECTS_PER_DEPLOY = 30
_TASKS = 6
_LEAST_BACKOFF, _MOST_BACKOFF = 0.02, 5.0


class Board(ctypes.Structure):
    """Shared memory. It has no lock, since a killed process would keep it."""

    _fields_ = (
        ("effects", ctypes.c_int),
        ("chats", ctypes.c_int),
        ("first_open", ctypes.c_int),
        ("finished", ctypes.c_bool * MAX_CHATS),
        ("trip_began", ctypes.c_int * MAX_CHATS),
    )

    def open_chats(self):
        return [chat for chat in range(self.first_open, self.chats) if not self.finished[chat]]

    def version_of_trip(self, chat):
        """It only ever rises, and then stays, so that a trip is not renamed faster than a person can answer."""
        self.trip_began[chat] = self.trip_began[chat] or self.effects + 1
        return min(max(self.effects - self.trip_began[chat], 0) // EFFECTS_PER_DEPLOY, 2)


def runs_of(chat):
    """The id and the prompt of each run. Every other customer writes again, as soon as the first run pauses or ends."""
    return [(f"run-{chat}", str(chat)), (f"again-{chat}", "Any news?")][: 1 + chat % 2]


async def work(agents, trip, location, address, board, *, outages):
    """A journal's error ends the process, and so fails the verdict, unless its server is being crashed."""

    async def persist(function, *args):
        while True:
            with suppress(*[JournalError] * outages):
                return await function(*args)
            await asyncio.sleep(0.05)

    with await persist(asyncio.to_thread, Journal, location) as journal:
        drivers = [persist(_drive, agents, trip, journal, address, board) for _ in range(_TASKS)]
        await asyncio.gather(*drivers, persist(customer.interrupt, journal, address, board))


async def _drive(agents, trip, journal, address, board):
    backoff = _LEAST_BACKOFF
    while True:
        choice = board.open_chats()
        if not choice:
            await asyncio.sleep(0.01)
            continue
        chat = random.choice(choice)
        # A deploy is always rolling, so each turn gets either the newest version or the one before it.
        version = VERSIONS[(board.effects // EFFECTS_PER_DEPLOY - random.randrange(2)) % len(VERSIONS)]
        try:
            pauses = await _take_turns(agents[version], journal, chat)
            pauses += await trips.take_turn(trip, journal, chat) if trips.has_trip(chat) else []
        except RunBusyError:
            # Near the end every task wants the same few chats. On a distant server, tasks that came straight back
            # would always hold a chat's first run between them, and none would get as far as its second.
            await asyncio.sleep(random.uniform(0, 2 * backoff))
            backoff = min(4 * backoff, _MOST_BACKOFF)
        except (ModelError, CodeChangedError):
            if not version.lacks:
                raise
        except TransientError:
            continue  # A step of a trip has used up its attempts, and the next resume tries again.
        else:
            backoff = _LEAST_BACKOFF
            if not pauses:
                board.finished[chat] = True
            for question in {question.id: question for pause in pauses for question in pause.pending}.values():
                await person.answer(journal, address, question)


async def _take_turns(agent, journal, chat):
    pauses = []
    for run_id, prompt in runs_of(chat):
        try:
            await agent.run(journal=journal, run_id=run_id, thread_id=f"chat-{chat}", prompt=prompt, busy_timeout=0.01)
        except RunPausedError as pause:
            pauses.append(pause)
    return pauses
