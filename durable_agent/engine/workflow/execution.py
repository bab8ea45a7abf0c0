"""One execution of a workflow's function, from the top until it returns, fails or can go no further.

The function and each of its steps run in tasks of their own. The function only ever waits for a step's outcome, so
whatever stops the run stops it from outside: a step that needs a person, or that has failed transiently, never returns.
Once the pause or the failure is certain, the function is cancelled, and no step that it asks for from then on is
started. That is why no `except` or `finally` can swallow a pause.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from durable_agent.engine import observing, steering
from durable_agent.engine.calls import quick_reads
from durable_agent.engine.calls.batches import pause
from durable_agent.engine.calls.call import see_through
from durable_agent.engine.calls.planning import plan
from durable_agent.engine.runtime.places import Crew
from durable_agent.engine.runtime.session import caught
from durable_agent.engine.setting import Setting
from durable_agent.engine.workflow.preparing import Preparer
from durable_agent.engine.workflow.steps import Block, Step, Steps
from durable_agent.entries import CallEntry
from durable_agent.errors import InvalidInputError, TransientError
from durable_agent.journal.transitions import calls, pauses
from durable_agent.journal.transitions.pauses import Stuck

T = TypeVar("T")

_IDLE_TURNS = 50
"""How many turns of the event loop an outcome may need to pass through nested tasks and lead to the next step."""
_BRANCH_PATIENCE = 0.25
"""The seconds that a branch gets to reach its next step, if it is waiting for something other than a step."""
_RECALL_PATIENCE = 1.0
"""The seconds that a branch gets to reach a recorded step whose tool an undo needs."""
_LOOK_FOR_NEWS = 1.0
"""The seconds between checks for an answer to a stuck step, while other steps are still running."""
_UNWINDING_SECONDS = 1.0
"""How long a cancelled function may take to clean up before it is cancelled again."""
_STEPS_PER_TURN = 200

_current: ContextVar["Execution | None"] = ContextVar("execution", default=None)
"""The execution whose function this code is part of. It is None inside a step."""


class Execution:
    """Runs a workflow's function once, starts the steps that it asks for, and decides when the run pauses."""

    def __init__(self, setting: Setting, steps: Steps, secrets: Sequence[str] = (), only_recalls: bool = False) -> None:
        """Prepare an execution. `secrets` are the secret values among the workflow's own arguments.

        With `only_recalls`, no step is started, so the function gets only as far as its recorded outcomes take it. That
        is how the engine finds out which tools the recorded steps used.
        """
        self.only_recalls = only_recalls
        self.accepts_undone = only_recalls
        """True if the function may go past steps that have been undone, as it must when it only recalls tools."""
        self.is_held = asyncio.Event()
        """Set once a branch of the function can get no further. An execution that only recalls waits for this."""
        self.setting, self.steps = setting, steps
        self._session, self._loop = setting.session, asyncio.get_running_loop()
        self.preparer = Preparer(setting, steps, secrets)
        self._crew = Crew(setting.session.occupant)
        self._function: asyncio.Task[Any] | None = None
        self._duties: list[asyncio.Task[None]] = []
        self._live: set[asyncio.Task[None]] = set()
        self.stuck: dict[int, Step] = {}
        """The steps that cannot go on until a person answers or a wait ends, by their position in the run."""
        self._maybe_renamed: list[Step] = []
        """New steps that equal a recorded step which has not been reached. They start once all else is at rest."""
        self._unanswered: set[Step] = set()
        """The steps that have stopped without an outcome to give to the function."""
        self._changed, self._may_start = asyncio.Event(), asyncio.Event()
        self._may_start.set()
        self._error: BaseException | None = None
        self._is_stopping = self._has_branches = self._is_overtaken = False
        self._asked = 0
        """The number of steps that the function has asked for."""

    # Called by the workflow's function, through `Flow`

    async def admit(self, name: str) -> None:
        """Raise unless the function may ask for a step here and now."""
        self._asked += 1
        if self._is_stopping or self._asked % _STEPS_PER_TURN == 0:
            await asyncio.sleep(0)  # A long replay, or a loop that swallows its cancellation, must let others run.
        is_inside = _current.get() is self and asyncio.get_running_loop() is self._loop
        if not (is_inside and self._function and not self._function.done()):
            raise InvalidInputError(
                f"Step {name!r} was not run: it was asked for outside the function of its run, "
                f"{self.setting.tenure.run_id!r}, such as in a tool or in a task that has outlived the function. "
                "Await each step in the workflow itself."
            )
        if self._is_stopping:
            raise asyncio.CancelledError
        self._has_branches = self._has_branches or asyncio.current_task() is not self._function

    def start(self, step: Step) -> "asyncio.Future[CallEntry]":
        """Start a step and return a future of its ended call. The future gets no result if the run stops first."""
        if step.call.category:
            self._hand_over(step)
            return step.ended
        self._enlist(step)
        if self.only_recalls:
            self.is_held.set()
        elif step.tool and self.steps.left_behind(step.tool, step.call):
            # Another branch may yet reach the recorded step, which would show that this one is not a rename of it.
            self._maybe_renamed.append(step)
            self._changed.set()
        else:
            self._begin(step)
        return step.ended

    def fail(self, error: Exception) -> Exception:
        """Fail the run even if the function catches `error`, which it could mistake for the step's own failure."""
        self._error = self._error or error
        self._changed.set()
        return error

    # Called while effects are undone, which happens inside the function

    async def run_own(self, step: Step) -> CallEntry:
        """Run a step that the engine makes itself, such as an undo, and return its ended call."""
        await self.admit(str(step.call.step))
        self._enlist(step)
        self._spawn(step)
        return await step.ended

    def insist(self, duty: Coroutine[Any, Any, None]) -> "asyncio.Future[None]":
        """Run `duty` to its end, even if its branch is cancelled or the function ends first.

        It is cancelled only when the run stops.
        """
        self._duties.append(task := asyncio.create_task(duty))
        if self._is_stopping:
            task.cancel()
        return asyncio.shield(task)

    async def aside(self, work: Callable[[], Awaitable[T]], block: Block | None) -> T:
        """Run `work`, which is not a step, as if it were: the run does not pause meanwhile, and an error fails it."""
        done: asyncio.Future[T] = self._loop.create_future()

        async def attend() -> None:
            try:
                await self._may_start.wait()
                if not (self._error or self._is_stopping):
                    result = await work()
                    if not done.done():
                        done.set_result(result)
            except GeneratorExit:
                raise
            except BaseException as error:
                self._error = self._error or error
            finally:
                self._live.discard(asyncio.current_task(self._loop))
                self._changed.set()

        self._live.add(asyncio.create_task(attend()))
        result = await done
        if block and block.outer and block.outer.failed():
            raise asyncio.CancelledError  # The enclosing block has failed meanwhile, and takes over this block's undos.
        return result

    async def abandon(self, steps: list[Step]) -> None:
        """Wait for the steps of a failed block to stop, and forget them. A task that still awaits one is cancelled."""
        if running := [step.task for step in steps if step.task and not step.task.done()]:
            await asyncio.wait(running)
        for step in steps:
            self.stuck.pop(step.call.seq, None)
            step.ended.cancel()

    async def let_branches_run(self, is_enough: Callable[[], bool]) -> None:
        """Let the function's other branches run, until `is_enough()` is true or they stop asking for steps."""
        idle_since, turns, asked = self._loop.time(), 0, self._asked
        while not is_enough() and (turns < _IDLE_TURNS or self._loop.time() - idle_since < _RECALL_PATIENCE):
            await asyncio.sleep(0 if turns < _IDLE_TURNS else 0.01)
            turns += 1
            if asked != self._asked:
                idle_since, turns, asked = self._loop.time(), 0, self._asked

    def _enlist(self, step: Step) -> None:
        """Register a step with every `undo_on_failure` block that contains it."""
        if step.block:
            step.call = step.call if step.call.seq else step.call._replace(blocks=step.block.path())
            for block in step.block.outwards():
                block.started.append(step)

    # Called by the driver

    def has_failed_with(self, error: BaseException) -> bool:
        """Return True if the error came from the function's steps, and not from a stop from outside."""
        return error is self._error

    async def run(self, function: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run the function and return its result, once no step is running. Some steps may still be `stuck`."""

        async def inside() -> T:
            _current.set(self)
            try:
                return await function()
            finally:
                while self._duties and not self._is_stopping:
                    await asyncio.wait([duty := self._duties[0]])
                    self._duties.remove(duty)
                    if not duty.cancelled():
                        duty.result()

        task: asyncio.Task[T | BaseException] = asyncio.create_task(caught(inside()))
        self._function = task
        task.add_done_callback(lambda _: self._changed.set())
        await self._supervise(task.done)
        if isinstance(result := task.result(), BaseException):
            raise result
        await self._supervise(lambda: not (self._live or self._maybe_renamed))
        return result

    async def settle(self) -> None:
        """Wait until every step has ended. If one cannot end, pause the run."""
        await self._supervise(lambda: not (self._live or self.stuck))

    async def close(self) -> None:
        """Start nothing more, cancel the function, and wait for the running steps to reach a safe place to stop."""
        self._is_stopping = True
        self._may_start.set()
        for duty in self._duties:
            duty.cancel()
        try:
            if self._function and self._function.cancel():
                await asyncio.wait([self._function], timeout=_UNWINDING_SECONDS)
                self._function.cancel()
            if self._live:
                await asyncio.wait(self._live)
        except asyncio.CancelledError:
            # A worker's grace period is over, so even an effect is cut off.
            for task in self._live:
                task.cancel()
            if self._live:
                await asyncio.wait(self._live)
            raise
        finally:
            # The function may have started tasks that its cancellation did not reach. They would wait for ever.
            if [step for step in (*self._unanswered, *self._maybe_renamed) if step.ended.cancel()]:
                await asyncio.sleep(0)

    async def _supervise(self, is_done: Callable[[], bool]) -> None:
        """Watch the steps until `is_done()`. Raise the first error, and pause the run if only stuck steps are left."""
        look_at = self._loop.time() + _LOOK_FOR_NEWS
        while not self._error and not is_done():
            self._changed.clear()
            if self._live or not (self.stuck or self._maybe_renamed or self._is_overtaken):
                await self._wait(look_at - self._loop.time() if self.stuck else None)
                if self.stuck and self._loop.time() >= look_at:
                    # An answer or a timer must not wait for the end of an unrelated, long step.
                    look_at = self._loop.time() + _LOOK_FOR_NEWS
                    self._retry(await self._session.write(pauses.with_news, self.setting.tenure, self._blocked()))
            elif await self._has_come_to_rest():
                if self._maybe_renamed or self.stuck:
                    await (self._judge_renames() if self._maybe_renamed else self._pause())
                elif not (is_done() or self.only_recalls):
                    await steering.read_messages(self.setting)
        if self._error:
            raise self._error

    async def _wait(self, seconds: float | None) -> None:
        with self._session.interruptible(), suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()

    async def _has_come_to_rest(self) -> bool:
        """Return True if the function asks for no further step, now that no step is running."""
        assert self._function
        if self._function.done():
            return True
        asked = self._asked
        await let_others_run()
        if self._has_branches and asked == self._asked:
            await self._wait(_BRANCH_PATIENCE)
        return asked == self._asked and not self._changed.is_set()

    async def _judge_renames(self) -> None:
        judged, self._maybe_renamed = self._maybe_renamed, []
        for step in judged:
            self._begin(step)

    async def _pause(self) -> None:
        self._may_start.clear()  # A branch may wake up while the pause is being committed.
        self._retry(await pause(self.setting, self._blocked()))
        self._may_start.set()

    def _blocked(self) -> list[Stuck]:
        return [step.stuck for step in self.stuck.values() if step.stuck]

    def _retry(self, positions: list[int]) -> None:
        for seq in positions:
            if step := self.stuck.pop(seq, None):  # Its block may have failed meanwhile.
                self._spawn(step)

    def _begin(self, step: Step) -> None:
        step.is_deliberate = step.tool is not None and self.steps.is_deliberate(step.tool, step.call)
        self._spawn(step)

    def _spawn(self, step: Step) -> None:
        self._live.add(task := asyncio.create_task(self._live_through(step)))
        if step.block:
            step.task = task
        if self.stuck or self._maybe_renamed:
            self._changed.set()

    async def _live_through(self, step: Step) -> None:
        """Be the task of one step: wait until it may start, carry it out, and pass on its outcome or error."""
        _current.set(None)
        self.preparer.enter(step)
        try:
            async with step.gate:
                await self._may_start.wait()
                if self._error or self._is_stopping or (step.ended.cancelled() and not step.call.seq):
                    return
                if step.block and step.is_barred:
                    return
                async with self._crew:
                    setting = await self.preparer.prepare(step)
                    self._conclude(step, await self._carry_out(setting, step))
        except GeneratorExit:
            raise
        except BaseException as error:
            self._error = self._error or error
        finally:
            self._live.discard(asyncio.current_task(self._loop))
            if not step.ended.done():
                self._unanswered.add(step)
            # Waking the supervisor after each step of a plain sequence would only cost time.
            is_plain = not (self._error or self.stuck or self._maybe_renamed or self._is_overtaken)
            if not is_plain or not self._function or self._function.done():
                self._changed.set()

    async def _carry_out(self, setting: Setting, step: Step) -> CallEntry | Stuck:
        """Plan, journal and run a step. Subclasses that must not run tools or write override this method."""
        call, ruling = await plan(setting, step.call), None
        if step.concern:
            call.plan = call.plan._replace(concern=step.concern)
        if step.amend:
            call.plan = step.amend(call.plan)
        if not step.call.seq:
            nested = None
            # A step in a block is journaled first: if the block fails, its replay must know every step begun in it.
            if not (step.block or step.amend) and quick_reads.may_start_first(setting, call):
                step.call, nested = await quick_reads.start_first(setting, call, step.call)
            else:
                ruling = await self._session.write(calls.add_call, setting.tenure, step.call, call.plan)
                step.call = ruling.call
            self._note_placed(step)
            if nested or step.call.category:
                return Stuck(step.call.seq, nested=nested) if nested else step.call
        return await see_through(setting, call, step.call.seq, ruling)

    def _note_placed(self, step: Step) -> None:
        """Remember the position that the journal has given to a step's call."""
        self.steps.calls[step.call.seq] = step.call
        if step.amend or step.block:
            self.steps.latest[str(step.call.step)] = step.call.seq

    def _conclude(self, step: Step, end: CallEntry | Stuck) -> None:
        if isinstance(end, Stuck):
            step.stuck, self.stuck[end.seq] = end, step
            return
        step.call = self.steps.calls[end.seq] = end
        observing.ended(self.setting, end)
        if end.category == "transient" and not step.is_barred:
            raise TransientError(
                f"Step {end.step!r} of run {end.run_id!r} has failed for a reason that may pass, and has had no "
                f"effect. Call again to try it again. {end.content}"
            )
        self._hand_over(step)

    def _hand_over(self, step: Step) -> None:
        """Give a step's outcome to the function, unless a user's message is what ended the step.

        In that case the function stops, as it does at a pause, and the run is then cancelled. That would leave a block
        half done for good, so inside a block the step fails instead, and the block undoes its effects.
        """
        if step.call.is_overtaken and not step.block:
            self._is_overtaken = True
            self._unanswered.add(step)
            self.is_held.set()
            self._changed.set()
        elif not step.ended.done():
            step.ended.set_result(step.call)


async def let_others_run() -> None:
    for _ in range(_IDLE_TURNS):
        await asyncio.sleep(0)
