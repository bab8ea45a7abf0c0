"""The extra steps in a call of a tool with `transaction=`. `tools/receipts.py` explains what a receipt is."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

from durable_agent import actions, policy
from durable_agent.engine import observing
from durable_agent.engine.runtime.invoke import Invocation, to_the_end
from durable_agent.engine.setting import Setting
from durable_agent.entries import Outcome
from durable_agent.journal.transitions import attempts
from durable_agent.journal.transitions.calls import Plan, Ruling
from durable_agent.logs import logger
from durable_agent.tools import receipts, retry
from durable_agent.tools.context import Done, NotDone
from durable_agent.tools.databases import Database
from durable_agent.tools.definition import Tool
from durable_agent.tools.failures import classify
from durable_agent.tools.transactions import ToolTransaction

log = logger(__name__)

_PATIENCE = timedelta(seconds=60)
"""How long to wait for a transaction that holds the receipt, unless the tool's own timeout is longer."""


async def with_database(setting: Setting, tool: Tool[..., Any], plan: Plan) -> Plan:
    """Return the plan with the id of the database that will hold the receipt. The intent records that id."""
    database = tool.database
    if not database:
        return plan
    if not database.id:
        try:
            database.id = await _transact(setting, database, receipts.database_id, tool.rules.timeout)
        except Exception:
            # An attempt whose intent names no database does not run the tool, and reports the error as its own.
            log.info("The database of %r could not be reached", tool.name, exc_info=True)
    is_hidden = database.id and setting.session.store.backend.vault.cipher
    return plan._replace(
        rules=plan.rules._replace(database=receipts.HIDDEN + database.id if is_hidden else database.id)
    )


def transaction_for(
    setting: Setting, tool: Tool[..., Any], ruling: Ruling, values: dict[str, Any], encode: Callable[[Any], Outcome]
) -> ToolTransaction:
    """Return the transaction that runs the tool and writes the attempt's receipt."""
    assert tool.database and ruling.effect
    handles = tool.parameters.handles

    def body(handle: Any) -> Any:
        context = replace(setting.context(ruling.call.attempts, ruling), db=handle)
        # Copy only if needed: a guarded tool's values are not a plain dict.
        given = values | dict.fromkeys(handles, handle) if handles else values
        return to_the_end(tool.parameters.bind(observing.probe.tool(tool), given, lambda: context))

    wants_session = any("Session" in kind for kind in handles.values()) if handles else tool.database.makes_sessions
    return ToolTransaction(tool.database, _claim(setting, ruling.effect), wants_session, body, encode)


async def check_receipt(setting: Setting, tool: Tool[..., Any], state: actions.CallState, ruling: Ruling) -> None:
    """Find out whether the attempt has committed, and make sure that otherwise it never will."""
    effect = ruling.effect
    assert effect
    try:
        with observing.Watch(setting, lambda observer: observer.recover(setting, ruling)) as watch:
            outcome = await _void(setting, tool, _claim(setting, effect))
            watch.result = Done() if outcome else NotDone()
    except Exception as error:
        words = "The receipt of %r in run %r gave no answer, so the doubt stays"
        log.warning(words, tool.name, setting.tenure.run_id, exc_info=True)
        is_final = isinstance(error, receipts.Undecidable)
        why = (
            str(error) if is_final else f"its receipt could not be read ({type(error).__name__}); a resume tries again"
        )
        state.inquiry = actions.Inquiry(effect.attempt, False, 0, why=why)
        return
    state.inquiry = actions.Inquiry(effect.attempt, outcome is None, 0)
    if outcome:
        await setting.session.write(attempts.record_recovery, effect, outcome)


async def _void(setting: Setting, tool: Tool[..., Any], claim: receipts.Claim) -> Outcome | None:
    """Return the outcome in the attempt's receipt. If there is none, bar the attempt from ever committing."""
    assert tool.database
    if not claim.database:
        return None  # Such an attempt never runs the tool.
    patience, now, failures = max(tool.rules.timeout or _PATIENCE, _PATIENCE), asyncio.get_running_loop().time, 0
    give_up_at = now() + patience.total_seconds()
    while True:
        try:
            outcome: Outcome | None = await _transact(setting, tool.database, partial(_ask, claim), patience)
            return outcome
        except Exception as error:
            # SQLite gives up on a lock after its busy timeout, where PostgreSQL would go on waiting.
            is_busy = str(getattr(getattr(error, "orig", None), "sqlite_errorname", "")).startswith("SQLITE_BUSY")
            failures += not is_busy
            delay = 0.05 if is_busy else tool.options.retry.delay(failures)
            if delay is None or now() > give_up_at or classify(error, {}).category != "transient":
                raise
        with setting.session.interruptible(), setting.session.backing_off():
            await retry.back_off(delay)


def _ask(claim: receipts.Claim, connection: Any) -> Outcome | None:
    receipts.database_id(connection)  # A database without the table is then told apart by its new id.
    return receipts.void(connection, claim)


async def _transact(setting: Setting, database: Database, work: Callable[[Any], Any], timeout: timedelta | None) -> Any:
    with setting.session.interruptible():
        return await Invocation(partial(database.transact, work), database.is_async, timeout).run()


def _claim(setting: Setting, effect: policy.Effect) -> receipts.Claim:
    return receipts.Claim.of(effect, setting.tenant, setting.session.store.backend.vault.cipher)
