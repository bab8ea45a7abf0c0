"""The event loop that executes the runs of all blocking callers in a process.

An async client, such as a module-level `httpx.AsyncClient`, keeps connections that work only on the loop that opened
them. With a loop for each call or each thread, a payment would be sent and its reply never read. So there is one
loop, which stays open until the process exits. Its thread ends when it has nothing to do, and starts again on demand.
"""

import asyncio
import atexit
import os
import selectors
import socket
import threading
import time
import weakref
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

_IDLE_SECONDS = 1.0
_EXIT_SECONDS = 5.0

_loops: dict[int, "SharedLoop"] = {}
_inherited: list["SharedLoop"] = []
"""The loops of the process that this one was forked from. Freeing them would run their tasks' cleanup here too."""


class SharedLoop(asyncio.SelectorEventLoop):
    """An event loop with its own thread. Loop 0 serves every caller, and loop n + 1 those that cannot wait for n."""

    # Under a test's frozen clock, no backoff or deadline would ever end.
    time = staticmethod(time.monotonic)

    def __init__(self, number: int) -> None:
        # A forked child shares an epoll object with its parent, and would unregister the parent's sockets.
        super().__init__(getattr(selectors, "PollSelector", selectors.SelectSelector)())
        self.number = number
        self.callers: set[object] = set()
        """One object for each thread that is waiting for this loop."""
        self._calls: set[asyncio.Task[None]] = set()  # A loop refers to its tasks only weakly.
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._state = threading.Condition()
        self._has_thread = self._is_wanted = self._is_exiting = False

    @classmethod
    def numbered(cls, number: int) -> "SharedLoop":
        if number not in _loops:
            made = cls(number)
            if _loops.setdefault(number, made) is not made:
                made.close()
        return _loops[number]

    def submit(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run an async function as a task, with the caller's context variables. Any thread may call this."""
        with self._state:
            self._is_wanted = True
            if not self._has_thread:
                threading.Thread(target=self._serve, name="durable-agent loop", daemon=True).start()
        self.call_soon_threadsafe(self._start, function)

    def _start(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        task = self.create_task(function())
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)

    def _serve(self) -> None:
        with self._state:
            if self._has_thread:  # Two callers have each started a thread.
                return
            self._has_thread = True
        while self._goes_on():
            timer = self.call_later(_IDLE_SECONDS, self._pause)
            # asyncio lets these two out of the loop when a task raises them. Whoever awaits the task gets them too.
            with suppress(SystemExit, KeyboardInterrupt):
                self.run_forever()
            timer.cancel()

    def _goes_on(self) -> bool:
        with self._state:
            # A task may outlive the call that started it, as a client's heartbeat does.
            has_work = self._is_wanted or bool(self.callers or asyncio.all_tasks(self))
            self._has_thread, self._is_wanted = has_work and not self._is_exiting, False
            self._state.notify_all()
            return self._has_thread

    def _pause(self) -> None:
        if self._has_thread:
            self.stop()

    def shut_down(self) -> None:
        """End as `asyncio.run` does: cancel the tasks that are left, and let async generators clean up."""
        with self._state:
            self._is_exiting = True
            self.call_soon_threadsafe(self._pause)
            if not self._state.wait_for(lambda: not self._has_thread, _EXIT_SECONDS):
                return
        if tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            self.run_until_complete(asyncio.wait(tasks, timeout=_EXIT_SECONDS))
        self.run_until_complete(self.shutdown_asyncgens())
        self.close()

    async def sock_connect(self, sock: socket.socket, address: Any) -> None:
        self._sockets.add(sock)
        await super().sock_connect(sock, address)

    def disown_connections(self) -> None:
        """In a forked child, make the parent's connections look closed by their servers, so that clients open new ones.

        Otherwise a client would send a payment over the parent's connection, and wait for a loop that does not run.
        """
        self.set_debug(False)  # In debug mode, only the parent's thread would be allowed to close them.
        hung_up, peer = socket.socketpair()
        peer.close()
        with hung_up:
            for sock in self._sockets:
                if sock.fileno() >= 0:
                    os.dup2(hung_up.fileno(), sock.fileno(), inheritable=False)


@atexit.register
def _shut_down_all() -> None:
    for number, loop in list(_loops.items()):
        # A run that a daemon thread still waits for ends with the process, as that thread does.
        if not loop.callers:
            _loops.pop(number).shut_down()


def _after_fork_in_child() -> None:
    while _loops:
        _, loop = _loops.popitem()
        _inherited.append(loop)
        loop.disown_connections()


os.register_at_fork(after_in_child=_after_fork_in_child)
