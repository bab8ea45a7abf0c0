"""Claims a run in the journal, executes it, and releases it however that ends. Start at `execute`."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

from durable_agent import credentials
from durable_agent.checks import is_number
from durable_agent.engine import observing
from durable_agent.engine.budget import Budget
from durable_agent.engine.calls import imported
from durable_agent.engine.driver import Driver
from durable_agent.engine.runtime import ancestry
from durable_agent.engine.runtime.session import Session
from durable_agent.engine.setting import Setting
from durable_agent.engine.undoing import undo_run
from durable_agent.errors import (
    CodeChangedError,
    DurableAgentError,
    JournalError,
    ModelError,
    RunBusyError,
    RunCancelledError,
    TransientError,
)
from durable_agent.events import RunFailed
from durable_agent.journal.schema.damage import DamagedValueError
from durable_agent.journal.storage.db import UnsettledCommit
from durable_agent.journal.transitions import attempts, runs
from durable_agent.journal.transitions.calls import Ruling
from durable_agent.journal.transitions.entries import Tenure
from durable_agent.journal.transitions.runs import Busy, Claim, RunSpec
from durable_agent.records import RunResult
from durable_agent.tools.identity import Place
from durable_agent.tools.retry import Retry

BUSY_TIMEOUT = 60.0
RUN_RETRY = Retry(attempts=10, initial=2, max_delay=300)


class Standing(NamedTuple):
    """What a caller brings to a run, besides its driver."""

    open_deps: Callable[[], AbstractAsyncContextManager[Any]]
    busy_timeout: float | None
    retry: Retry | None
    """How a worker is to retry the run after a transient failure, or None if no worker continues it."""
    above: Budget | None = None
    """The parent's budget, if this run is a sub-agent or a child workflow."""


async def execute(session: Session, spec: RunSpec, driver: Driver, standing: Standing) -> RunResult[Any]:
    """Claim the run and have the driver continue it. For a completed run, return the recorded result."""
    while not (result := await _execute(session, spec, driver, standing)):
        pass
    return result


async def _execute(session: Session, spec: RunSpec, driver: Driver, standing: Standing) -> RunResult[Any] | None:
    """Claim and execute the run once. Return None if it was cancelled with `undo=True` meanwhile.

    The caller then claims it again, to undo it.
    """
    claim = await _claim(session, spec, standing.busy_timeout)
    session.claimed = True
    if not claim.tenure:
        result = driver.recorded(spec.run_id, claim)
        session.answered(result.output)
        await session.replay_events()
        observing.replayed(spec)
        return result
    setting = None
    try:
        if claim.damage:
            raise claim.damage
        runs.check_thread(spec._replace(thread_id=claim.thread_id))
        if not (session.listener and session.listener.after):
            await session.replay_events()
        budget = Budget(spec.run_id, driver.limits, claim, standing.above, driver.model)
        async with standing.open_deps() as deps:
            if deps is not None:
                credentials.remember_deps(deps)
            if deps is not None and not claim.had_deps and not spec.parent:
                # Wait for this write: later ones could overtake it at a lock, and it must precede any effect.
                await session.write(runs.note_deps, spec.run_id)
            setting = setting_for(session, spec, driver, claim, budget, deps)
            with (
                ancestry.holding(session.store, spec.run_id),
                observing.RunWatch(spec.agent, driver.model, setting, claim),
            ):
                if claim.tenure.is_undoing:
                    await undo_run(setting, driver, claim)
                return await driver.run(setting, claim)
    except BaseException as error:
        if not session.released:
            # Deps that cannot be had, like a journal that cannot be reached, are likely to be back soon.
            passing = _is_passing(error) or (not setting and not isinstance(error, DurableAgentError))
            # A worker has no caller to hand a tool's SystemExit to, and would meet it again at once.
            left = not isinstance(error, Exception) and (not spec.only_if_due or _is_stopped(session, error))
            again = spec.only_if_due if left else passing
            is_to_be_undone = await _release(session, claim.tenure, error, left, standing.retry if again else None)
            if is_to_be_undone and isinstance(error, RunCancelledError):
                return None
        raise


def setting_for(session: Session, spec: RunSpec, driver: Driver, claim: Claim, budget: Budget, deps: Any) -> Setting:
    assert claim.tenure
    root = spec.parent.root_run_id if spec.parent else spec.run_id
    return Setting(
        session=session,
        tenure=claim.tenure,
        tools=driver.tools,
        thread_id=claim.thread_id,
        tenant=spec.tenant,
        metadata=claim.metadata,
        deps=deps,
        had_deps=claim.had_deps,
        budget=budget,
        place=Place(spec.tenant, claim.thread_id, claim.lineage or root, claim.has_format_1),
        unseen=list(claim.unseen),
        imported=imported.calls_of(claim),
        restored=claim.restored,
        has_model=driver.model is not None or spec.is_guarded,
    )


def _is_passing(error: BaseException) -> bool:
    """Return True if the error is transient, so that running again later may succeed."""
    if isinstance(error, DamagedValueError):
        return False
    return isinstance(error, JournalError | TransientError) or (isinstance(error, ModelError) and error.transient)


def _is_stopped(session: Session, error: BaseException) -> bool:
    """Return True if the run was stopped by a shutdown of the worker or of its event loop."""
    if session.interrupted or isinstance(error, GeneratorExit):
        return True
    return bool((task := asyncio.current_task()) and task.cancelling())


async def _claim(session: Session, spec: RunSpec, busy_timeout: float | None) -> Claim:
    """Claim the run, waiting up to `busy_timeout` seconds while another caller executes it or its thread."""
    began, wait = time.monotonic(), 0.002
    while isinstance(found := await session.write(runs.claim, spec), Busy):
        holder = f"run {found.run_id!r}" + (" of the same thread" if found.run_id != spec.run_id else "")
        ancestry.refuse_to_wait(session.store, found.run_id, holder)
        if found.owner == session.store.backend.owner:
            # The run may look busy only because this process could not record that it let go.
            session.store.check_up_to_date()
        if busy_timeout is not None and time.monotonic() - began >= busy_timeout:
            raise RunBusyError(
                f"Run {spec.run_id!r} waited {busy_timeout:g} s: {holder} is being executed by {found.owner}. "
                "Call again later, or raise busy_timeout."
            )
        await session.sleep(wait)
        wait = min(wait * 2, 0.1)
    return found


def _rulings_in(result: Any) -> Iterator[Ruling]:
    """Yield the rulings in the result of a commit that may have failed. The caller has acted on none of them."""
    if isinstance(result, Ruling):
        yield result
    elif type(result) in (tuple, list):
        for part in result:
            yield from _rulings_in(part)


def described(error: BaseException) -> str:
    """Return a run's error as it is journaled. A foreign exception's message is left out: it may hold credentials."""
    said = f": {credentials.redact(str(error))}" if isinstance(error, DurableAgentError) else ""
    return type(error).__name__ + said


async def _release(session: Session, tenure: Tenure, error: BaseException, left: bool, retry: Retry | None) -> bool:
    """Record why the run stopped, and let go of it. Return True if it was cancelled and is still to be undone.

    `left` means that the run was interrupted and has not failed. If this task cannot wait for the journal, the store
    makes the write in the background.
    """
    failed = None if left else described(error)
    asked = error.retry_after if isinstance(error, ModelError | TransientError) else None
    wait = asked if asked and is_number(asked) else 0
    if isinstance(error, JournalError | GeneratorExit):
        if isinstance(error, UnsettledCommit):
            session.store.owe(attempts.withdraw_if_committed, tenure, list(_rulings_in(error.result)))
        session.store.owe(runs.release, tenure, failed, retry, wait)
        if failed and session.listener:
            session.listener.put(RunFailed(run_id=tenure.run_id, error=failed))
        return False
    stranded = isinstance(error, CodeChangedError)
    return await session.write(runs.release, tenure, failed, retry, wait, stranded, owed=True)
