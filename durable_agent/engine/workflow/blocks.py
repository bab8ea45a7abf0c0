"""`flow.undo_on_failure`: a block of a workflow whose effects are undone if a failure leaves it.

The failure is recorded first, as a step under the block's name. Python cannot skip the body of a `with`, and only the
body knows its steps' tools. So a replay runs the body on its recorded outcomes, halts it where those end, finishes the
undos, and raises the recorded error.
"""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, NoReturn

from durable_agent import credentials, transcript
from durable_agent.engine.undoing import Undoing
from durable_agent.engine.workflow.execution import Execution
from durable_agent.engine.workflow.steps import Block, Step
from durable_agent.entries import CallEntry
from durable_agent.errors import CodeChangedError, InvalidInputError, PermanentError, StepFailedError
from durable_agent.journal.transitions import undoing
from durable_agent.text import shorten, storable, to_json
from durable_agent.tools.definition import tool

_Failure = dict[str, Any]
"""An error as JSON."""
_innermost: ContextVar[tuple["Blocks", Block] | None] = ContextVar("block", default=None)


@tool(side_effect=False, name="undo_on_failure")
async def _failed(error: _Failure) -> str:
    """Stand in for the failure of a block, so that the failure is journaled as a step."""
    return "The block has failed, and its effects are to be undone."


class _Halted(BaseException):
    """Ends the replay of a failed block's body. It is not an `Exception`, so that the body does not catch it."""


class OnlyAsync:
    """Wraps a block to explain that it needs `async with`. Python's own error for a plain `with` names no remedy."""

    def __init__(self, name: str, block: AbstractAsyncContextManager[None]) -> None:
        self._name, self._block = name, block

    async def __aenter__(self) -> None:
        await self._block.__aenter__()

    async def __aexit__(self, *raised: Any) -> bool | None:
        return await self._block.__aexit__(*raised)

    def __enter__(self) -> NoReturn:
        raise InvalidInputError(
            f"Block {self._name!r} was not run: its undos must be awaited, which a plain `with` cannot do. "
            f"Write `async with flow.undo_on_failure({self._name!r}):`."
        )

    def __exit__(self, *raised: object) -> None:
        """Do nothing. Python checks that this method exists before it calls `__enter__`."""


class Blocks:
    """The blocks of one execution. Every step of the function passes through here."""

    def __init__(self, execution: Execution) -> None:
        self._execution, self._steps = execution, execution.steps

    @property
    def innermost(self) -> Block | None:
        """The innermost block that the current task is in, or None."""
        found = _innermost.get()
        return found[1] if found and found[0] is self else None  # A child workflow is not in its parent's blocks.

    def note_reached(self, call: CallEntry, block: Block | None) -> None:
        """Record a step in the blocks that contain it. Raise if it was undone by a block that it is not in any more."""
        if call.undo == "undone" and not (self._execution.accepts_undone or (block and block.failed())):
            raise CodeChangedError(
                f"Step {call.step!r} of run {call.run_id!r} has been undone, but is no longer inside the "
                "undo_on_failure block that undid it, so its result would be taken for true. Put the block back "
                "under its name, or give the step another name to do it again."
            )
        for each in block.outwards() if block else ():
            each.reached.add(str(call.step))

    async def before(self, calls: list[CallEntry], block: Block | None) -> None:
        """Get ready to start or replay these steps. Halt the body if its block has failed and they have no outcome.

        This is needed only for steps in a block, and in an execution that only recalls.
        """
        if (failed := block and block.failed()) and not all(call.category for call in calls):
            await self._catch_up(self._recorded_in(failed))
            raise asyncio.CancelledError if failed.is_left else _Halted
        # A replayed failure is raised at once, and could cancel other branches before they get as far as they did the
        # first time. So let them catch up.
        if until := max((call.end_seq or 0 for call in calls if call.category not in (None, "ok")), default=0):
            outermost = [*block.outwards()][-1] if block and not self._execution.only_recalls else None
            near = self._recorded_in(outermost) if outermost else self._steps.unreached()
            await self._catch_up([call for call in near if call.seq < until])

    @asynccontextmanager
    async def undo_on_failure(self, name: str) -> AsyncIterator[None]:
        """Run a block's body. If it fails, or failed in an earlier execution, undo its effects and raise the error."""
        record = self._steps.reach(name, _failed, {"error": {}}, keeps_args=True)
        block = Block(name, self.innermost, has_failed=bool(record.seq))
        self.note_reached(record, block.outer)
        token, error = _innermost.set((self, block)), None
        try:
            yield
        except BaseException as raised:
            error = raised
        block.is_left = True
        with suppress(ValueError):  # The task is being garbage-collected, outside its own context.
            _innermost.reset(token)
        if error and not _ends(block, error):
            if block.has_failed and isinstance(error, asyncio.CancelledError) and self._undoes(block):
                self._execution.insist(self._undo(block, record))  # Another branch has cut the replay short.
            raise error
        if not (error or block.has_failed):
            return
        if error and not block.has_failed:
            record = record._replace(args=storable(to_json({"error": _described(error)})), undo="block")
        block.has_failed = True
        if self._undoes(block):
            await self._execution.insist(self._undo(block, record))
        else:
            await self._catch_up(self._recorded_in(block))
        # The error may cancel other branches. They must first reach their steps, whose tools their own unfinished undos
        # need.
        await self._catch_up(self._unfinished)
        recorded = json.loads(record.args)["error"]
        raise error if error and _described(error) == recorded else self._rebuilt(recorded)

    def _undoes(self, block: Block) -> bool:
        """Return True if the block undoes its own effects. Otherwise an enclosing block or the cancelled run does."""
        return not (self._execution.only_recalls or (block.outer and block.outer.failed()))

    async def _undo(self, block: Block, record: CallEntry) -> None:
        """Record the block's failure, wait for its steps to stop, and undo their effects."""
        execution, steps, setting = self._execution, self._steps, self._execution.setting

        async def write(transition: Callable[..., None], *args: Any) -> None:
            await execution.aside(partial(setting.session.write, transition, setting.tenure, *args), block)

        if not record.category:
            record = await execution.run_own(Step(_failed, record, block=block.outer, amend=lambda plan: plan))
        if stopping := list(block.started):
            await write(undoing.stop_children, [step.call.seq for step in stopping if step.call.seq])
            await execution.aside(partial(execution.abandon, stopping), block)
        if is_unfinished := record.undo == "block":
            await self._catch_up(self._recorded_in(block))
        # A recorded step that the code has since moved out of the block is not the block's to undo.
        names = block.reached | {str(call.step) for call in self._recorded_in(block) if not steps.is_reached(call)}
        if is_unfinished:
            calls = [steps.calls[steps.latest[name]] for name in names if name in steps.latest]
            tools = {call.seq: made for call in calls if (made := steps.tool_of(call))}
            await Undoing(execution, [call.seq for call in calls], tools, block).run()
            await write(undoing.mark, [call.ref for call in (record, *calls) if call.undo == "block"], "undone-block")
        for name in names:
            steps.own(name)

    async def _catch_up(self, calls: list[CallEntry]) -> None:
        """Let the function's other branches reach those of these steps whose tools may be needed for an undo."""
        wanted = [call for call in calls if (call.effect or call.child) and not call.is_engines]
        if not (is_enough := self._steps.have_been_reached(wanted))():
            await self._execution.aside(partial(self._execution.let_branches_run, is_enough), None)

    def _recorded_in(self, block: Block) -> list[CallEntry]:
        return self._recorded.get(block.name, [])

    @cached_property
    def _recorded(self) -> dict[str, list[CallEntry]]:
        found = defaultdict(list)
        for call in self._steps.calls.values():
            for name in json.loads(call.blocks) if call.blocks else ():
                found[name].append(call)
        return found

    @cached_property
    def _unfinished(self) -> list[CallEntry]:
        """The steps of the blocks that an earlier execution began to undo."""
        records = [call for call in self._steps.calls.values() if call.undo == "block"]
        return [call for record in records for call in self._recorded.get(str(record.step), ())]

    def _rebuilt(self, failure: _Failure) -> Exception:
        """Make an exception again from the JSON that `_described` recorded."""
        message = failure["message"]
        if "errors" in failure:
            return ExceptionGroup(message, list(map(self._rebuilt, failure["errors"])))
        if (call := self._steps.calls.get(failure.get("call", 0))) and call.category:
            return StepFailedError(message, transcript.outcome_of(call))
        kind = next((kind for kind in _kinds(PermanentError) if _name(kind) == failure["type"]), PermanentError)
        error = kind.__new__(kind)  # A subclass may take other arguments than its message.
        error.args = (message,)
        return error


def _ends(block: Block, error: BaseException) -> bool:
    """Return True if this error leads to undoing the block.

    Once a block has failed, nearly any error from its body counts, and is replaced by the recorded one.
    """
    if isinstance(error, BaseExceptionGroup):
        return all(_ends(block, inner) for inner in error.exceptions)
    if block.has_failed:
        is_halted = isinstance(error, _Halted) and block.failed() is block
        return is_halted or (isinstance(error, Exception) and not isinstance(error, InvalidInputError))
    return isinstance(error, StepFailedError | PermanentError)


def _described(error: BaseException) -> _Failure:
    if isinstance(error, BaseExceptionGroup):
        return {"message": error.message, "errors": list(map(_described, error.exceptions))}
    failure = {"type": _name(type(error)), "message": storable(shorten(credentials.redact(str(error)), 10_000))}
    return failure | {"call": error.outcome.seq} if isinstance(error, StepFailedError) else failure


def _kinds(base: type[PermanentError]) -> Iterator[type[PermanentError]]:
    yield base
    for kind in reversed(base.__subclasses__()):
        yield from _kinds(kind)


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
