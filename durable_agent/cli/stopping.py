"""Executing a run so that a supervisor's SIGTERM stops it as Ctrl-C does."""

import signal
import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from durable_agent.cli.exits import Terminated

if TYPE_CHECKING:
    from durable_agent import RunResult
    from durable_agent.runnable import Runnable


def run_stoppably(agent: "Runnable[Any]", **keywords: Any) -> "RunResult[Any]":
    """`agent.run_sync`. SIGTERM cancels it, so an effect in flight is journaled before `Terminated` is raised."""
    from durable_agent.engine.runtime.threads import block_on, until
    from durable_agent.runnable import run_with

    if threading.current_thread() is not threading.main_thread():  # No other may handle signals.
        return block_on(run_with(agent, **keywords))
    stop: Future[None] = Future()

    # Not passed on as SIGINT, which a background job ignores, and whose repeat would cut the effect off.
    previous = signal.signal(signal.SIGTERM, lambda *_: stop.cancel())
    try:
        return block_on(until(stop, run_with(agent, **keywords)))
    finally:
        signal.signal(signal.SIGTERM, previous)
        if stop.cancelled():
            raise Terminated from None
