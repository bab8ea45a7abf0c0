"""The open journal, through which all of a process's reads and writes go.

A process has one `Store` for each location, however that was spelt and however often it was opened. Each encryption key
gets its own store, so that a caller with a wrong key or none never uses what another has unlocked.
"""

import atexit
import os
import shlex
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from durable_agent import imports
from durable_agent.errors import JournalError
from durable_agent.journal.schema.keys import Key
from durable_agent.journal.storage.db import Connection, Db
from durable_agent.journal.storage.locations import Name, backend_at
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.storage.writer import Write, Writer, journal_errors

P = ParamSpec("P")
T = TypeVar("T")

_stores: dict[tuple[Name, Key | None], "Store"] = {}
_everything: weakref.WeakSet["Store"] = weakref.WeakSet()
"""Every store, including those that have left `_stores` but are still held or still closing."""
_paused: list["Store"] = []
_lock = threading.RLock()


class Store:
    """An open journal: its backend, and the thread that writes to it.

    Each `Journal`, run and overdue attempt *holds* the store while it needs it. Once nobody does, the writer thread
    lingers for a moment in case another run comes.
    """

    def __init__(self, name: Name, key: Key | None) -> None:
        self._place = name, key
        self.backend = backend = backend_at(name, key)
        self.pid = os.getpid()
        self.flag = f"--journal {shlex.quote(backend.location)}"
        """The option that names this journal in the commands that messages suggest."""
        self._holders = 0
        self._leaving: set[object] = set()
        self._writer = Writer(backend, self._retire)
        self.submit: Callable[[Write], None] = self._writer.submit
        self.remembered = self._writer.remembered
        """A function that returns the row of a run that this process owns, if the row is in memory.

        The row may be out of date or not committed, so it is only a hint.
        """

    @classmethod
    def open(cls, name: Name, key: Key | None) -> "Store":
        """Return the store for this journal and key, which the caller must `release`. This creates no file."""
        place = name, key
        with _lock:
            stale = _stores.get(place)
            if stale and not stale.backend.is_gone():
                return stale.hold()
            _stores.pop(place, None)
            retired = stale and stale._retire()
        if stale and retired:
            stale._writer.stop()
        with _lock:
            if place not in _stores:
                _stores[place] = cls(name, key)
                _everything.add(_stores[place])
            return _stores[place].hold()

    def hold(self) -> Self:
        """Keep the store open until a matching `release`."""
        with _lock:
            self._holders += 1
        return self

    def leave(self, holder: object) -> bool:
        """Note that a holder has finished and will soon release.

        Return True if all have, so that it is time to `rest`.
        """
        with _lock:
            self._leaving.add(holder)
            return len(self._leaving) >= self._holders

    def left(self, holder: object) -> None:
        """Forget a holder that has called `leave`."""
        self._leaving.discard(holder)

    def rest(self) -> None:
        """Call `Backend.rest`, which blocks. A failure is ignored, since every commit is on disk already."""
        with suppress(*self.backend.driver_errors):
            self.backend.rest()

    def release(self, *, close: bool = False) -> None:
        """Give up one hold. With `close`, close the store now if it has no other holder and no write left to retry."""
        with _lock:
            self._holders -= 1
            retired = close and not self._writer.owes and self._retire()
        if retired:
            self._writer.stop()

    def write(self, transition: Callable[Concatenate[Transaction, P], T], /, *args: P.args, **_: P.kwargs) -> T:
        """Run a transition and return its result, blocking until it is on disk."""
        waiter: Future[T] = Future()
        self.submit(Write(transition, args, waiter=waiter))
        return waiter.result()

    def read(self, query: Callable[Concatenate[Db, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a query on a snapshot of the journal and return its result."""
        with journal_errors(self.backend), self.backend.reading() as db:
            return query(db, *args, **kwargs)

    def scan(self, query: Callable[Concatenate[Db, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a query like `read`, but on a connection of its own, because it may take long."""
        with journal_errors(self.backend), self.backend.scanning() as db:
            return query(db, *args, **kwargs)

    def maintain(self, change: Callable[[Connection], T]) -> T:
        """Run `change` in one transaction of plain SQL. See `Backend.maintaining`."""
        with journal_errors(self.backend), self.backend.maintaining() as transaction, transaction() as db:
            return change(db)

    def prepare(self) -> None:
        """Create or migrate the journal now instead of at the first write. This blocks."""
        self.write(lambda tx: None)

    def owe(self, transition: Callable[..., Any], *args: Any) -> None:
        """Queue a transition that records something that has already happened, without waiting. See `Write.owed`."""
        self.submit(Write(transition, args, owed=True))

    def check_up_to_date(self) -> None:
        """Raise `JournalError` while a write that records something that has happened keeps failing."""
        if trouble := self._writer.trouble:
            raise JournalError(str(trouble)) from trouble

    def _retire(self) -> bool:
        """Take the store out of `_stores` and return True, unless somebody holds it."""
        with _lock:
            if self._holders:
                return False
            if _stores.get(self._place) is self:
                del _stores[self._place]
            return True


def _before_fork() -> None:
    # The first wait is outside the lock, since a module may open a journal while it is being imported.
    imports.wait_for_other_threads()
    _lock.acquire()
    _paused[:] = _everything
    for store in _paused:
        store.backend.pause_for_fork()
    imports.wait_for_other_threads()


def _after_fork(*, in_child: bool) -> None:
    global _lock
    while _paused:
        _paused.pop().backend.resume_after_fork(in_child=in_child)
    if in_child:
        _stores.clear()
        _everything.clear()
        _lock = threading.RLock()
    else:
        _lock.release()


@atexit.register
def _close_all() -> None:
    for store in list(_everything):
        store._writer.stop()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(in_child=False),
    after_in_child=lambda: _after_fork(in_child=True),
)
