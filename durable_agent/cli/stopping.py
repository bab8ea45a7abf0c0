"""Executes a run so that a supervisor's SIGTERM stops it as Ctrl-C does."""

import signal
import threading
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from durable_agent.cli.exits import Terminated

if TYPE_CHECKING:
    from durable_agent import RunResult
    from durable_agent.runnable import Runnable


def run_stoppably(agent: "Runnable[Any]", **keywords: Any) -> "RunResult[Any]":
    """Execute a run as `agent.run_sync` does, and stop it on SIGTERM.

    An effect in flight is journaled before `Terminated` is raised.
    """
    from durable_agent.engine.runtime.threads import block_on, until
    from durable_agent.runnable import run_with

    if threading.current_thread() is not threading.main_thread():  # Only the main thread may handle signals.
        return block_on(run_with(agent, **keywords))
    stop: Future[None] = Future()

    # SIGTERM is not passed on as SIGINT: a background job ignores SIGINT, and a second one would cut the effect off.
    previous = signal.signal(signal.SIGTERM, lambda *_: stop.cancel())
    try:
        return block_on(until(stop, run_with(agent, **keywords)))
    finally:
        signal.signal(signal.SIGTERM, previous)
        if stop.cancelled():
            raise Terminated from None
