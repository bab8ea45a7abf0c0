"""Runs the calls of one model reply: neighbouring reads together, and everything else in order.

A batch is a group of calls that run together. If a call is stuck, the run pauses before the next batch.
"""

from collections.abc import Sequence
from itertools import takewhile

from durable_agent.engine import observing
from durable_agent.engine.calls.call import see_through
from durable_agent.engine.calls.planning import Call, annotated, plan, remember_secrets
from durable_agent.engine.runtime.session import caught
from durable_agent.engine.setting import Setting
from durable_agent.entries import CallEntry, Entry, Unseen
from durable_agent.errors import paused_by
from durable_agent.journal.transitions import calls, pauses
from durable_agent.journal.transitions.calls import Ruling, Turn
from durable_agent.journal.transitions.pauses import Stuck

_Batch = Sequence[tuple[int, Call, Ruling | None]]
"""Calls that run together, each with its index in the reply, and its first ruling if the reply's commit made one."""


class Batches:
    """Runs the calls of a run's replies. `entries` is the run's own list, in which each call is replaced as it ends."""

    def __init__(self, setting: Setting, entries: list[Entry]) -> None:
        self._setting, self._session, self._tenure = setting, setting.session, setting.tenure
        self._entries = entries
        self._calls: list[CallEntry] = []
        """The calls of the last reply, with which `entries` ends. No other call can be open."""
        self._counted: set[int] = set()
        """The indexes of the calls that the budget has counted."""

    async def resume(self) -> None:
        """Finish the calls of the last recorded reply."""
        last = takewhile(lambda entry: entry.kind == "tool", reversed(self._entries))
        self._calls = [entry for entry in last if entry.kind == "tool"][::-1]
        self._counted = {n for n, call in enumerate(self._calls) if call.is_begun}
        remember_secrets(self._calls)
        await self._finish()

    async def run(self, turn: Turn) -> None:
        """Journal a reply, together with the first rulings on the calls that start at once, and finish its calls."""
        setting = self._setting
        turn = turn._replace(calls=[annotated(setting, call) for call in turn.calls])
        remember_secrets(turn.calls)
        count = setting.budget.take_calls(self._together(turn.calls, 0))
        planned = [await plan(setting, entry) for entry in turn.calls[:count]]
        plans = [call.plan for call in planned]
        reply, rulings = await self._session.write(calls.record_reply, self._tenure, turn, plans)
        self._calls, self._counted = [ruling.call for ruling in rulings], set(range(count))
        self._entries += [*reply, *self._calls]
        await self._finish(list(zip(range(count), planned, rulings, strict=False)))

    def _together(self, entries: Sequence[CallEntry], at: int) -> int:
        """Return how many calls, starting at index `at`, run as one batch."""
        end = at + 1
        while end < len(entries) and self._setting.is_read(entries[at]) and self._setting.is_read(entries[end]):
            end += 1
        return end - at

    async def _finish(self, batch: _Batch = ()) -> None:
        """Run the open calls to their ends. `batch` is the first batch, if it already has its rulings."""
        at = 0
        while at < len(self._calls):
            if not batch and self._calls[at].category:
                at += 1
                continue
            blocked = await self._run_batch(batch or await self._planned(self._admit(at)))
            while blocked:
                news = set(await self._pause(at, blocked))
                again = await self._planned([seq - self._calls[0].seq for seq in sorted(news)])
                blocked = [stuck for stuck in blocked if stuck.seq not in news] + await self._run_batch(again)
            batch = ()

    async def _planned(self, places: list[int]) -> _Batch:
        return [(n, await plan(self._setting, self._calls[n]), None) for n in places]

    def _admit(self, at: int) -> list[int]:
        """Return the indexes of the next batch, cut short to what the limits allow."""
        budget, admitted = self._setting.budget, []
        for n in range(at, at + self._together(self._calls, at)):
            if n not in self._counted and not budget.take_calls(1):
                break
            self._counted.add(n)
            admitted.append(n)
        if not admitted:
            budget.check_calls()
        return admitted

    async def _run_batch(self, batch: _Batch) -> list[Stuck]:
        lives = [see_through(self._setting, call, self._calls[n].seq, ruling) for n, call, ruling in batch]
        # One read's failure does not cut off its neighbours: what they have learnt is worth committing.
        ends = [await lives[0]] if len(lives) == 1 else await self._session.gather(list(map(caught, lives)))
        blocked = []
        for (n, _, _), end in zip(batch, ends, strict=True):
            if isinstance(end, CallEntry):
                self._calls[n] = self._entries[n - len(self._calls)] = end
                observing.ended(self._setting, end)
                if end.is_abandoned:
                    self._setting.unseen.append(Unseen(self._tenure.run_id, end.seq, end.tool, "abandoned"))
            elif isinstance(end, Stuck):
                blocked.append(end)
            else:
                raise end
        return blocked

    async def _pause(self, at: int, blocked: list[Stuck]) -> list[int]:
        """Ask for the approvals that the reply's later calls will need too, and then pause the run as `pause` does."""
        waiting = [entry for entry in self._calls[at:] if not entry.category]
        if len(waiting) > 1 and not any(call.nested or call.parked for call in blocked):
            plans = [(entry.seq, (await plan(self._setting, entry)).plan) for entry in waiting]
            await self._session.write(calls.ask_ahead, self._tenure, plans)
        return await pause(self._setting, blocked)


async def pause(setting: Setting, blocked: list[Stuck]) -> list[int]:
    """Pause the run and raise `RunPausedError`.

    If some of the calls can go on after all, as when an answer has just come, return their positions instead.
    """
    session = setting.session
    stop = await session.write(pauses.pause, setting.tenure, blocked)
    if not isinstance(stop, pauses.Stop):
        return stop
    session.released = True
    # A run that a tool started by hand may be in another journal, which only its own error can name.
    unnamed = not (stop.pending or stop.waits)
    foreign = (call.nested for call in blocked if call.nested and (unnamed or not call.delegated))
    raise next(foreign, None) or paused_by(stop.pending, session.store.flag, stop.waits)
