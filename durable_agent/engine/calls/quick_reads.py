"""Starts a workflow's read before it is journaled, so that a quick read takes one commit instead of two.

A read has no intent to record, and a crash loses nothing but its result. A read that is still running after a moment is
journaled then, so that whoever looks at the run sees what it is doing. Either way it takes the same transitions.
"""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from durable_agent import actions, clock
from durable_agent.engine import observing, steering
from durable_agent.engine.calls.attempt import attempt
from durable_agent.engine.calls.planning import Call
from durable_agent.engine.setting import Setting
from durable_agent.entries import CallEntry
from durable_agent.errors import RunPausedError
from durable_agent.journal.transitions import calls
from durable_agent.journal.transitions.calls import Plan, Ruling
from durable_agent.journal.transitions.entries import Tenure

T = TypeVar("T")


def may_start_first(setting: Setting, call: Call) -> bool:
    """Return True if the journal's only possible ruling on this new call is to attempt it."""
    tool, plan = call.tool, call.plan
    if not tool or tool.options.side_effect or tool.delegation or plan.concern or steering.may_have_message(setting):
        return False
    # A tracing span names its call's position, which only the journal can give.
    return not (plan.state.defect or plan.state.needs_approval or observing.observer)


async def start_first(setting: Setting, call: Call, entry: CallEntry) -> tuple[CallEntry, RunPausedError | None]:
    """Make the first attempt. Return the journaled call, and the pause of a run that the tool started, if any."""
    entry = entry._replace(started_at=clock.stamp())
    begun = entry._replace(attempts=1)
    start = _LateStart(setting, entry, call.plan)
    try:
        ended = await attempt(setting, call, Ruling(begun, actions.Attempt(), subject=begun), start.write)
    except RunPausedError as nested:
        return (await start.journal()).call, nested
    finally:
        start.timer.cancel()
    return ended or (await start.journal()).call, None


class _LateStart:
    """Journals a read that has already started: when a timer fires or when the attempt ends, whichever is first."""

    def __init__(self, setting: Setting, entry: CallEntry, plan: Plan) -> None:
        self._session, self._tenure, self._entry = setting.session, setting.tenure, entry
        # The attempt changes the state in the call's own plan, and this one must stay as it was before the attempt.
        self._plan = plan._replace(state=actions.CallState(has_begun=True))
        self._ruling: asyncio.Future[Ruling] | None = None
        self.timer = asyncio.get_running_loop().call_later(observing.probe.quick_read, self.journal)

    def journal(self) -> "asyncio.Future[Ruling]":
        """Journal the call's start by itself, unless it is journaled already."""
        self.timer.cancel()
        if not self._ruling:
            self._ruling = asyncio.create_task(
                self._session.write(calls.add_call, self._tenure, self._entry, self._plan)
            )
            # Nobody awaits it if the read is interrupted, and then the run has an error of its own to give.
            self._ruling.add_done_callback(lambda task: task.cancelled() or task.exception())
        return self._ruling

    async def write(self, transition: Callable[..., T], tenure: Tenure, _: Ruling, *args: Any, owed: bool = False) -> T:
        """Commit the attempt's end like `Session.write`, with the journal's ruling in place of the assumed one."""
        self.timer.cancel()
        if self._ruling:
            return await self._session.write(transition, tenure, await self._ruling, *args, owed=owed)
        result: T
        ruling, result = await self._session.write(calls.add_read, tenure, self._entry, self._plan, transition, args)
        self._ruling = asyncio.Future()
        self._ruling.set_result(ruling)
        return result
