"""One attempt: run the tool, and record how it ended, whatever happens to the caller."""

import asyncio
import inspect
import json
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol, TypeVar

from durable_agent import credentials, transcript
from durable_agent.engine import observing
from durable_agent.engine.calls.planning import Call
from durable_agent.engine.calls.receipts import transaction_for
from durable_agent.engine.model.prompts import MAX_ATTACHED_BYTES, Attachment, ImageUrl, prompt_entry
from durable_agent.engine.runtime import ancestry
from durable_agent.engine.runtime.invoke import Invocation, call_hook, to_the_end
from durable_agent.engine.setting import Setting
from durable_agent.entries import CallEntry, Outcome, Result
from durable_agent.errors import InvalidInputError, JournalError, PermanentError, RunPausedError, TransientError
from durable_agent.journal.transitions import attempts
from durable_agent.journal.transitions.attempts import Ending
from durable_agent.journal.transitions.calls import Ruling
from durable_agent.journal.transitions.entries import Tenure
from durable_agent.logs import logger
from durable_agent.policy import Failure
from durable_agent.text import storable, to_json
from durable_agent.tools import waits
from durable_agent.tools.definition import Tool
from durable_agent.tools.failures import classify
from durable_agent.tools.foreign import Missing
from durable_agent.tools.results import is_nothing
from durable_agent.tools.transactions import Committed, ToolTransaction

log = logger(__name__)

T = TypeVar("T")


class _Write(Protocol):
    async def __call__(
        self, transition: Callable[..., T], tenure: Tenure, ruling: Ruling, /, *args: Any, owed: bool = False
    ) -> T: ...


async def attempt(setting: Setting, call: Call, ruling: Ruling, write: _Write) -> CallEntry | None:
    """Attempt a call once. Return the call if that ended it, or None if it needs another ruling.

    For a side effect, the intent is already on disk. `write` commits the transition that says how the attempt ended, or
    that it was never made. Where it is passed `owed=True`, the store keeps a write that fails and tries it again.
    """
    session, tool, state, effect = setting.session, call.tool, call.plan.state, ruling.effect
    assert ruling.subject
    values = call.values_of(ruling)
    if effect and values is not None and not effect.doubted and call.differs_from_intent(ruling):
        call.unused = values  # The next intent will record these values.
        await write(attempts.withdraw, setting.tenure, ruling, owed=True)
        return None
    if values is None or not tool or session.interrupted or (effect and effect.owner != session.store.backend.owner):
        await write(attempts.withdraw, setting.tenure, ruling, owed=True)
        state.cannot_redo = values is None
        # A resend also has no values if a default has changed, and that does not make the call invalid.
        if values is None and _is_own(setting, ruling) and not (effect and effect.doubted):
            state.defect = state.defect or Failure("malformed", "The arguments are no longer valid.", harmless=True)
        return None

    try:
        if tool.delegation or tool.parameters.takes_context:
            setting.require_deps(tool.name)
    except InvalidInputError:
        await write(attempts.withdraw, setting.tenure, ruling, owed=True)
        raise

    if tool.delegation:
        # Whatever stops the sub-agent stops this run too. If the model were told of a failure, it would start another.
        began = time.perf_counter()
        with session.interruptible():
            outcome = await tool.delegation.run(setting, ruling.call)
        return await write(attempts.record, setting.tenure, ruling, Ending(outcome, _since(began)))

    body: Callable[[], Any]
    transaction = None
    if tool.database:
        transaction = transaction_for(setting, tool, ruling, values, partial(outcome_of, tool=tool.name))
        body = transaction.run_async if tool.is_async else transaction.run
    else:
        context = partial(setting.context, ruling.call.attempts, ruling)
        body = partial(to_the_end, tool.parameters.bind(observing.probe.tool(tool), values, context))
    invocation = Invocation(body, tool.is_async, tool.rules.timeout)
    started, stop = time.perf_counter(), None
    verdict: Outcome | Failure
    try:
        with observing.Watch(setting, lambda observer: observer.attempt(setting, ruling)) as watch:
            if effect:
                with ancestry.holding(session.store, effect.key):
                    verdict = outcome_of(await invocation.run(), tool.name)
            else:
                with session.interruptible():
                    verdict = await _read(setting, tool, await invocation.run())
            watch.result = verdict
    except BaseException as error:
        stop = _stops_the_run(error, session.interrupted)
        if effect and invocation.thread:
            _leave_to_finish(setting, tool, ruling, invocation.thread, started, transaction)
        if isinstance(error, GeneratorExit) or (stop and (not effect or invocation.thread)):
            raise stop or error from None
        verdict = _failure(setting, tool, error, stop)
        if transaction and not invocation.thread:
            verdict = transaction.judged(verdict)

    backoff = None
    if isinstance(verdict, Failure):
        call.failures += 1
        backoff = tool.options.retry.delay(call.failures, verdict.retry_after)
        state.failure, state.attempts_left, state.backoff = verdict, backoff is not None, backoff or 0
        state.failure_was_own, state.has_backed_off = _is_own(setting, ruling), False
        if effect and invocation.thread:
            # The thread records its own outcome. It has used up an attempt even if it does so before the run pauses.
            return None
    ending = Ending(verdict, _since(started), backoff)
    ended = await write(attempts.record, setting.tenure, ruling, ending, owed=effect is not None)
    if stop:
        raise stop
    return ended


def _is_own(setting: Setting, ruling: Ruling) -> bool:
    """Return False if the attempt carries the arguments of another call for the same effect."""
    return not ruling.effect or ruling.effect.call == (setting.tenure.run_id, ruling.call.seq)


def outcome_of(value: Any, tool: str) -> Outcome:
    """Turn a tool's return value into the outcome of its call. This never raises.

    The result has a label in the place of each picture or file, and the outcome's `data` has their content.
    """
    if type(value) is Committed:
        return value.outcome
    attached: dict[int, str | Missing] = {}
    parts: list[Any] = []

    def label(part: object) -> str | Missing | None:
        if not isinstance(part, Attachment | ImageUrl):
            return None
        if id(part) not in attached:
            attached[id(part)] = _attach(part, parts)
        return attached[id(part)]

    outcome = waits.outcome_of(value, f"Tool {tool!r}", label)
    return outcome._replace(data=storable(to_json({"parts": parts}))) if parts and outcome.format else outcome


def _attach(attachment: Attachment | ImageUrl, parts: list[Any]) -> str | Missing:
    try:
        prompt = prompt_entry([attachment], None)
    except InvalidInputError as error:
        return Missing("an attachment that a model cannot be sent", str(error))
    assert prompt and prompt.data
    if len(prompt.data) + len(to_json(parts)) > 2 * MAX_ATTACHED_BYTES:
        return Missing("an attachment beyond the size limit of one result", "Return fewer or smaller ones.")
    parts += json.loads(prompt.data)["parts"]
    name = "image" if isinstance(attachment, ImageUrl) else attachment.name or attachment.media_type
    return f"[attachment {len(parts)}: {name}]"


async def _read(setting: Setting, tool: Tool[..., Any], value: Any) -> Outcome:
    """Turn a read's return value into an outcome, which says so if the read found nothing."""
    outcome = outcome_of(value, tool.name)
    if not outcome.format:
        return outcome
    result = Result(outcome.content, outcome.format)
    try:
        hook = tool.options.is_empty
        empty = bool(await call_hook(hook, tool.rules.timeout, value)) if hook else is_nothing(result)
    except Exception:
        words = "is_empty of %r in run %r failed, so the result is passed on"
        log.warning(words, tool.name, setting.tenure.run_id, exc_info=True)
        empty = is_nothing(result)
    return transcript.found_nothing(result) if empty else outcome


def _stops_the_run(error: BaseException, interrupted: bool) -> BaseException | None:
    """Return the error if it must reach the caller and never the model. Look inside exception groups too."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, (_stops_the_run(inner, interrupted) for inner in error.exceptions)), None)
    if isinstance(error, asyncio.CancelledError):
        # A tool that awaits something cancelled has merely failed.
        task = asyncio.current_task()
        return error if interrupted or (task and task.cancelling()) else None
    return error if isinstance(error, JournalError | RunPausedError) or not isinstance(error, Exception) else None


def _failure(
    setting: Setting, tool: Tool[..., Any], error: BaseException, stop: BaseException | None = None
) -> Failure:
    if stop:
        return Failure("transient", type(stop).__name__, harmless=False)
    credentials.remember_deps(getattr(tool.function, "__self__", None))  # A method keeps its settings in its object.
    # The journal has the message of an expected failure. For any other, only the log can tell the cause.
    level, cause = (
        (logging.INFO, None) if isinstance(error, PermanentError | TransientError) else (logging.WARNING, error)
    )
    words = "An attempt of %r in run %r failed: %s"
    log.log(level, words, tool.name, setting.tenure.run_id, type(error).__name__, exc_info=cause)
    return classify(error, tool.options.errors)


def _leave_to_finish(
    setting: Setting,
    tool: Tool[..., Any],
    ruling: Ruling,
    thread: Future[Any],
    started: float,
    transaction: ToolTransaction | None,
) -> None:
    """Mark the attempt overdue, and have its thread, which cannot be stopped, record the outcome when it ends.

    Until then the journal is held open, so other processes see that this one is alive.
    """
    store = setting.session.store.hold()

    def report(_: object) -> None:
        verdict: Outcome | Failure
        if error := thread.exception():
            verdict = _failure(setting, tool, error)
            verdict = transaction.judged(verdict) if transaction else verdict
        elif inspect.isawaitable(value := thread.result()):
            getattr(value, "close", lambda: None)()
            verdict = Failure("transient", "It passed its deadline half done.", harmless=False)
        else:
            verdict = outcome_of(value, tool.name)
        store.owe(attempts.record, setting.tenure, ruling, Ending(verdict, _since(started)))
        store.release()

    store.owe(attempts.mark_overdue, ruling.effect)
    thread.add_done_callback(report)


def _since(started: float) -> int:
    return round((time.perf_counter() - started) * 1000)
