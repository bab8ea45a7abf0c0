"""Joins the public API to the engine: opens the journal and executes a run whose keywords have been checked."""

from contextlib import nullcontext
from functools import partial
from typing import Any

from durable_agent.engine import observing
from durable_agent.engine.driver import Driver
from durable_agent.engine.ownership import BUSY_TIMEOUT, Standing, execute
from durable_agent.engine.runtime.listener import Listener
from durable_agent.engine.runtime.session import Session
from durable_agent.errors import InvalidInputError
from durable_agent.journal.api import hold
from durable_agent.journal.transitions.runs import RunSpec
from durable_agent.keywords import CallKeywords
from durable_agent.records import RunResult
from durable_agent.tools.retry import Retry


async def launch(
    spec: RunSpec,
    driver: Driver,
    keywords: CallKeywords,
    *,
    retry: Retry | None,
    streams: bool = False,
    may_be_dropped: bool = False,
) -> RunResult[Any]:
    """Execute a run and return its result. See `Standing` for `retry`, and `Session` for the two flags."""
    if observing.in_replay.get():
        raise InvalidInputError(
            f"Run {spec.run_id!r} was not started, because a replay runs no tool and writes no journal. "
            "In a workflow, make it a step with flow.run or flow.call."
        )
    on_event = keywords.get("on_event")
    listener = None if on_event is None else Listener(spec.run_id, on_event)
    standing = Standing(partial(nullcontext, keywords.get("deps")), keywords.get("busy_timeout", BUSY_TIMEOUT), retry)
    session = Session(hold(keywords["journal"]), listener, streams, may_be_dropped)
    try:
        return await session.host(execute(session, spec, driver, standing))
    finally:
        session.store.release()
