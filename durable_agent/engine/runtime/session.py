"""Hosts one caller's execution of a run: its writes to the journal, and the places where it may be interrupted.

A run executes in a task of its own, which the caller's cancellation never reaches. The caller interrupts it instead,
and that takes effect only inside `interruptible()`. So no code is cut off unless it says that it may be.
"""

import asyncio
import functools
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import anyio

from durable_agent.engine.runtime.invoke import call_hook
from durable_agent.engine.runtime.listener import Listener
from durable_agent.engine.runtime.places import Crew, Occupant
from durable_agent.events import Event
from durable_agent.journal.queries import feed
from durable_agent.journal.storage.batch import afterwards, followed_by
from durable_agent.journal.storage.store import Store
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.storage.writer import Commit, Write
from durable_agent.tools import retry

T = TypeVar("T")

_CLEANUP_SECONDS = 1.0
"""How long an interrupted block may go on before it is cancelled again, in case it has swallowed the cancellation."""


class Interruptible:
    """A `with` block whose task may be cancelled. It is in `blocks` while it runs, and is never cancelled after."""

    def __init__(self, blocks: set["Interruptible"]) -> None:
        self._blocks = blocks
        self._next_cancel: asyncio.Handle | None = None
        self._cancels = 0

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task
        self._task = task
        self._blocks.add(self)

    def __exit__(self, *exc_info: object) -> None:
        self._blocks.discard(self)
        if self._next_cancel:
            self._next_cancel.cancel()
        for _ in range(self._cancels):
            self._task.uncancel()

    def cut_off(self) -> None:
        # A task that cancelled itself would get the error at its next await, which may come after the block.
        self._next_cancel = self._next_cancel or self._task.get_loop().call_soon(self._cancel)

    def _cancel(self) -> None:
        self._cancels += 1
        self._task.cancel()
        self._next_cancel = self._task.get_loop().call_later(_CLEANUP_SECONDS, self._cancel)


class _Droppable(asyncio.Task[Any]):
    """A task that turns the cancellation at the end of the program into an interruption.

    A program can end while a run is still going, after it breaks out of a stream or when its framework has not waited
    for one of several parallel calls. The loop then cancels every task, even in mid-effect. That cancellation can be
    recognised because it is the only one that comes while the loop is not running.
    """

    interrupt: Callable[[], None]

    def cancel(self, msg: Any = None) -> bool:
        if self.done() or self.get_loop().is_running():
            return super().cancel(msg)
        self.get_loop().call_soon(self.interrupt)
        return True


class Session:
    """One caller's execution of one run.

    With `streams`, the model's text goes to the listener as it comes. `may_be_dropped` says that the program may end
    without waiting for the run.
    """

    def __init__(
        self, store: Store, listener: Listener | None = None, streams: bool = False, may_be_dropped: bool = False
    ) -> None:
        self.store = store
        self.listener, self.streams = listener, streams
        self.claimed = self.released = self.interrupted = False
        self._task: asyncio.Task[Any] | None = None
        self._blocks: set[Interruptible] = set()
        self._may_be_dropped = streams or may_be_dropped
        self._children: set[Session] = set()
        self.occupant: Occupant | None = None
        """The run's share of a worker's concurrency (see `places.py`), or None outside a worker."""

    @contextmanager
    def child(self) -> Iterator["Session"]:
        """Yield a session for a sub-agent, which is cut off when this run is, and not otherwise."""
        child = Session(self.store.hold(), may_be_dropped=self._may_be_dropped)
        child.occupant = self.occupant
        self._children.add(child)
        try:
            yield child
        finally:
            self._children.discard(child)
            child.store.release()

    async def host(self, body: Coroutine[Any, Any, T]) -> T:
        """Run `body` in its own task. If the caller is cancelled, let `body` reach a safe place to stop first."""
        task: asyncio.Task[T | BaseException]
        if self._may_be_dropped:
            task = self._task = _Droppable(self._see_out(body))
            task.interrupt = self.interrupt
        else:
            task = self._task = asyncio.create_task(self._see_out(body))
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            self.interrupt()
            await outlast(task)
            raise
        finally:
            self.store.left(self)
            if task.done():
                body.close()  # It never started if the loop cancelled every task at once.
        result = task.result()
        if isinstance(result, BaseException):
            raise result
        return result

    async def _see_out(self, body: Coroutine[Any, Any, T]) -> T | BaseException:
        """Run `body` and deliver its last events. If no other run uses the journal, put that to rest.

        A caller that has no `Journal` to close expects the file to be whole when the call returns.
        """
        result = await caught(body)
        if self.listener:
            with suppress(asyncio.CancelledError), self.interruptible():
                await self.listener.drain()
            self.listener.close()
        if self.store.leave(self):
            await caught(call_hook(self.store.rest, None))
        return result

    def interrupt(self) -> None:
        """Ask the run to stop. Interruptible blocks are cancelled, and a side effect in flight may finish."""
        self.interrupted = True
        for block in self._blocks:
            block.cut_off()

    def abort(self) -> None:
        """Cut off even a side effect, which is then in doubt."""
        self.interrupt()
        for child in self._children:
            child.abort()
        if self._task:
            self._task.cancel()

    def interruptible(self) -> Interruptible:
        """Return a context manager inside which an interruption cancels the task. Raise if one has already come."""
        if self.interrupted:
            raise asyncio.CancelledError
        return Interruptible(self._blocks)

    async def sleep(self, seconds: float) -> None:
        sleep = functools.partial(anyio.sleep, seconds)
        with self.interruptible():
            await (self.occupant.wait(sleep) if self.occupant and seconds else sleep())

    async def sleep_between_polls(self, seconds: float) -> None:
        with self.occupant.polling() if self.occupant else nullcontext(0.0) as shortest:
            await self.sleep(max(seconds, shortest))

    @contextmanager
    def backing_off(self) -> Iterator[None]:
        """Let a backoff inside the block give up the worker's place. A tool's own cannot: its deadline is running."""
        token = retry.waiter.set(self.occupant.wait if self.occupant else None)
        try:
            yield
        finally:
            with suppress(ValueError):  # The task is being garbage-collected, outside its own context.
                retry.waiter.reset(token)

    async def gather(self, bodies: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        """Run tasks side by side."""
        crew = Crew(self.occupant)

        async def member(body: Coroutine[Any, Any, T]) -> T:
            with closing(body):
                async with crew:
                    return await body

        return await asyncio.gather(*map(member, bodies))

    async def write(self, transition: Callable[..., T], *args: Any, owed: bool = False) -> T:
        """Run `transition(tx, *args)` in a journal transaction, and return its result once that is on disk.

        If the commit fails, an `owed` write is kept and tried again later: see `Write`.
        """
        if not self.listener or self.listener.after is None:
            return await self._commit(transition, args, owed)
        with_news = followed_by(transition, feed.since, self.listener.run_id, self.listener.after)
        result, events = await self._commit(with_news, args, owed)
        self.listener.journaled(events)
        return result

    async def finish(self, output: Any, transition: Callable[..., T], *args: Any) -> T:
        """Commit the transition that ends the run with this output and releases it."""
        self.answered(output)
        result = await self.write(transition, *args)
        self.released = True
        return result

    def answered(self, output: Any) -> None:
        if self.listener:
            self.listener.output = output

    async def replay_events(self) -> None:
        """Tell the listener what happened before, and from now on what each commit adds."""
        if self.listener:
            self.listener.after = 0
            self.listener.journaled(await self._commit(_past_events, (self.listener.run_id,), False))

    async def _commit(self, transition: Callable[..., T], args: tuple[Any, ...], owed: bool) -> T:
        commit = Commit()
        self.store.submit(Write(transition, args, waiter=commit, owed=owed))
        try:
            await commit
        except asyncio.CancelledError:
            # The loop is shutting down. The cancellation arrives only now that the commit is done.
            self.interrupt()
        result: T = commit.result()
        return result


def _past_events(tx: Transaction, run_id: str) -> list[Event]:
    return afterwards(lambda db: feed.since(db, run_id, 0, replayed=True))


async def outlast(task: asyncio.Task[Any]) -> None:
    """Wait for a task whose result is not wanted, however often the caller is cancelled."""
    # The shield keeps off anyio's cancellation, and the `while` loop keeps off repeated asyncio ones.
    with anyio.CancelScope(shield=True):
        while not task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task])
    if not task.cancelled():
        task.exception()


async def caught(body: Coroutine[Any, Any, T]) -> T | BaseException:
    """Await `body`, and return its exception instead of raising it.

    A task that ended in SystemExit or KeyboardInterrupt would stop the loop before anything is recorded.
    """
    try:
        return await body
    except GeneratorExit:
        raise
    except BaseException as error:
        return error
