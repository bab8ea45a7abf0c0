"""Telling `on_pause` about each question: at least once, and from one worker only."""

import asyncio
import logging
from collections.abc import Callable
from datetime import timedelta
from itertools import groupby
from typing import Any

from durable_agent.engine.invoke import call_hook
from durable_agent.engine.session import Session
from durable_agent.errors import JournalError, RunPausedError, paused_by
from durable_agent.journal import schedule
from durable_agent.journal.store import Store
from durable_agent.records import Question
from durable_agent.tools.retry import Retry
from durable_agent.worker.dispatcher import POLL_SECONDS
from durable_agent.worker.signals import read

log = logging.getLogger(__name__)

_DEADLINE = timedelta(seconds=30)
_BACKOFF = Retry(attempts=10**9, initial=1, max_delay=60)


async def page(store: Store, agents: list[str], on_pause: Callable[[RunPausedError], Any]) -> None:
    loop = asyncio.get_running_loop()
    failed: dict[int, tuple[int, float]] = {}
    """For a question: how often the hook has failed, and when to try again."""
    while True:
        try:
            found = await read(store, schedule.unannounced, agents)
            failed = {question.id: failed[question.id] for question in found if question.id in failed}
            ready = [question for question in found if failed.get(question.id, (0, 0))[1] <= loop.time()]
            for _, of_one_run in groupby(ready, lambda question: question.run_id):
                asked = list(of_one_run)
                if not await _announce(store, asked, on_pause):
                    for question in asked:
                        count = failed.get(question.id, (0, 0))[0] + 1
                        failed[question.id] = count, loop.time() + (_BACKOFF.delay(count) or 0)
        except JournalError as error:
            log.debug("Questions cannot be announced now: %s", error)
        await asyncio.sleep(POLL_SECONDS)


async def _announce(store: Store, asked: list[Question], on_pause: Callable[[RunPausedError], Any]) -> bool:
    session, succeeded = Session(store), False
    asked = await session.write(schedule.take_announcement, asked)
    try:
        if session.interrupted:
            raise asyncio.CancelledError
        if asked:
            await call_hook(on_pause, _DEADLINE, paused_by(asked, store.flag))
        succeeded = True
    except Exception:
        log.warning("on_pause failed for run %r, and will be called again", asked[0].run_id, exc_info=True)
    finally:
        store.owe(schedule.end_announcement, asked, succeeded)
    return succeeded
