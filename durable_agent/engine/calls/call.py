"""The life of one call: do what the policy says until the call has an outcome or needs a person."""

import asyncio
from typing import Any

from durable_agent import actions, clock, policy, transcript
from durable_agent.engine import observing
from durable_agent.engine.calls.attempt import attempt, outcome_of
from durable_agent.engine.calls.planning import Call, plan, remember_secrets
from durable_agent.engine.calls.receipts import check_receipt, with_database
from durable_agent.engine.runtime import ancestry
from durable_agent.engine.runtime.invoke import call_hook
from durable_agent.engine.setting import Setting
from durable_agent.entries import CallEntry
from durable_agent.errors import RunPausedError
from durable_agent.journal.transitions import attempts, calls
from durable_agent.journal.transitions.calls import Ruling
from durable_agent.journal.transitions.pauses import Stuck
from durable_agent.logs import logger
from durable_agent.tools import retry
from durable_agent.tools.context import Done, NotDone

log = logger(__name__)


async def see_through(setting: Setting, call: Call, seq: int, ruling: Ruling | None) -> CallEntry | Stuck:
    """Carry out the journal's rulings on the call at position `seq`. Return the ended call, or why it is stuck.

    `ruling` is the call's first ruling, if the commit that journaled the call has already made one.
    """
    session, state = setting.session, call.plan.state
    wait = 0.002
    doubted: set[int] = set()
    while True:
        if not ruling:
            if session.interrupted:
                raise asyncio.CancelledError
            if call.tool and call.tool.database:
                call.plan = await with_database(setting, call.tool, call.plan)
            ruling = await session.write(calls.advance, setting.tenure, seq, call.plan)
        observing.decided(setting, ruling, doubted)
        match ruling.action:
            case None:
                return ruling.call
            case actions.Attempt():
                try:
                    if ended := await attempt(setting, call, ruling, session.write):
                        return ended
                except RunPausedError as nested:
                    return Stuck(seq, nested=nested, delegated=bool(call.tool and call.tool.delegation))
            case actions.BackOff(seconds):
                with session.interruptible(), session.backing_off():
                    await retry.back_off(seconds)
                state.backoff, state.has_backed_off = 0, True
            case actions.WaitForOriginal():
                ancestry.refuse_to_wait(
                    session.store, ruling.effect and ruling.effect.key, f"the same call of {ruling.call.tool}"
                )
                await session.sleep_between_polls(wait)
                wait = min(wait * 2, 0.1)
            case actions.AskProvider(after):
                await _ask_provider(setting, call, ruling, after)
            case actions.CheckReceipt():
                assert call.tool
                await check_receipt(setting, call.tool, state, ruling)
            case actions.PlanAgain():
                remember_secrets([ruling.call])
                concern, call = call.plan.concern, await plan(setting, ruling.call)
                call.plan, state = call.plan._replace(concern=concern), call.plan.state
            case actions.Park():
                return Stuck(seq, parked=True, delegated=not ruling.call.waiting)
            case actions.AskPermission() | actions.WaitForAnswer():
                return Stuck(seq)
            case actions.AskAboutDoubt():
                return Stuck(seq, executing=ruling.effect.key if ruling.effect and ruling.effect.in_flight else None)
        ruling = None


async def _ask_provider(setting: Setting, call: Call, ruling: Ruling, after: float) -> None:
    """Wait `after` seconds, ask the tool's `recover` hook whether the effect happened, and keep the answer."""
    tool, effect, subject = call.tool, ruling.effect, ruling.subject
    assert tool and tool.options.recover and effect and subject
    await setting.session.sleep(after)
    values = call.values_of(ruling)
    if values is None:
        call.plan.state.cannot_redo = True
        return
    setting.require_deps(f"recover of {tool.name}")
    asked_at, last = asyncio.get_running_loop().time(), call.plan.state.inquiry
    if last and last.attempt == effect.attempt:
        # The wall clock is read only once for each doubt, so that a jump of it cannot cut the wait short.
        too_early_by = last.too_early_by - max(asked_at - last.at, after)
    else:
        too_early_by = policy.time_to_settle(tool.rules, effect, clock.now())
    context = setting.context(subject.attempts, ruling)
    answer: Any = None
    try:
        with (
            observing.Watch(setting, lambda observer: observer.recover(setting, ruling)) as watch,
            setting.session.interruptible(),
        ):
            answer = watch.result = await call_hook(tool.options.recover, tool.rules.timeout, values, context)
    except Exception:
        log.warning("recover of %r in run %r failed, so the doubt stays", tool.name, context.run_id, exc_info=True)
    else:
        if not isinstance(answer, Done | NotDone):
            words = "recover of %r in run %r returned a %s, not Done(...) or NotDone()"
            log.warning(words, tool.name, context.run_id, type(answer).__name__)
    call.plan.state.inquiry = actions.Inquiry(effect.attempt, isinstance(answer, NotDone), too_early_by, asked_at)
    if isinstance(answer, Done):
        confirmed = transcript.returned(None, "The provider confirmed that this was done.")
        outcome = confirmed if answer.result is None else outcome_of(answer.result, tool.name)
        await setting.session.write(attempts.record_recovery, effect, outcome)
