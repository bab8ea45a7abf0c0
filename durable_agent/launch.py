"""From a checked request to an executing run."""

from contextlib import nullcontext
from functools import partial
from typing import Any

from durable_agent.engine.ownership import BUSY_TIMEOUT, Standing, execute
from durable_agent.engine.runtime.listener import Listener
from durable_agent.engine.runtime.session import Session
from durable_agent.engine.setting import Definition
from durable_agent.journal.api import hold
from durable_agent.journal.transitions.runs import RunSpec
from durable_agent.keywords import CallKeywords


async def launch(
    spec: RunSpec, definition: Definition, keywords: CallKeywords, streams: bool = False, may_be_dropped: bool = False
) -> Any:
    on_event = keywords.get("on_event")
    listener = None if on_event is None else Listener(spec.run_id, on_event)
    standing = Standing(partial(nullcontext, keywords.get("deps")), keywords.get("busy_timeout", BUSY_TIMEOUT))
    session = Session(hold(keywords["journal"]), listener, streams, may_be_dropped)
    try:
        return await session.host(execute(session, spec, definition, standing))
    finally:
        session.store.release()
