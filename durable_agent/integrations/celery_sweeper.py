"""The sweeper: a thread in each Celery worker's main process, which sends a message for each run that is due."""

import logging
import os
import threading
import time
from dataclasses import dataclass
from typing import Any

from celery import bootsteps

from durable_agent.errors import InvalidInputError
from durable_agent.journal.api import Journal, hold
from durable_agent.journal.queries import schedule
from durable_agent.journal.storage.locations import Location
from durable_agent.journal.storage.store import Store
from durable_agent.journal.transitions.schedule import adopt, retry_stranded
from durable_agent.logs import logger
from durable_agent.worker.dispatcher import POLL_SECONDS
from durable_agent.worker.turns import Turns

log = logger(__name__)

_WINDOW = 200
"""The most due runs that are watched at once. Tenants take turns to fill the window, so none floods the queue."""
_QUEUE_PATIENCE = 10.0
_MAX_RESEND_SECONDS = 60.0

# The pool forks whenever it replaces a child, which must not inherit a lock that a sweep holds in some library.
_sweeping = threading.Lock()
os.register_at_fork(before=_sweeping.acquire, after_in_parent=_sweeping.release, after_in_child=_sweeping.release)


@dataclass(slots=True)
class _Waiting:
    """A run that the sweeper is watching until a worker takes it."""

    tenant: str | None
    since: float
    """The monotonic time at which the run was first seen to be due, or was last sent."""
    sent: int = 0

    def needs_message(self, now: float, queue_is_empty: bool) -> bool:
        if queue_is_empty:
            # Its message was never sent, is lost, or has been prefetched by a worker that may be dead.
            return now - self.since >= min(POLL_SECONDS * 4.0 ** min(self.sent, 4), _MAX_RESEND_SECONDS)
        # Its message may well be in the queue. One more is sent, in case it is not and the queue never empties.
        return not self.sent and now - self.since >= _QUEUE_PATIENCE


class _Sweeper(bootsteps.StartStopStep):
    requires = ("celery.worker.components:Pool",)
    task_name: str
    agent: str
    journal: Journal | Location

    def __init__(self, parent: Any, **options: Any) -> None:
        super().__init__(parent, **options)
        self._app = parent.app
        self._waiting: dict[str, _Waiting] = {}
        self._stranded: dict[str, _Waiting] = {}
        self._turns = Turns([self.agent])
        self._stopped = threading.Event()
        self._connection: Any = None

    def start(self, parent: Any) -> None:
        threading.Thread(target=self._serve, name="durable-agent sweeper", daemon=True).start()

    def stop(self, parent: Any) -> None:
        self._stopped.set()

    close = terminate = stop

    def _serve(self) -> None:
        store, failing = None, False
        while not self._stopped.wait(POLL_SECONDS):
            with _sweeping:
                try:
                    if not store:
                        store = hold(self.journal)
                    if failing or not self._connection:
                        store.prepare()  # Reading never creates or migrates a journal.
                        self._reconnect()
                    self._sweep(store)
                    failing = False
                except Exception as error:  # Each broker has errors of its own, and nothing else would restart this.
                    level = logging.DEBUG if failing else logging.ERROR
                    log.log(level, "Still trying to find and send the due runs of %r: %s", self.agent, error)
                    failing = True
        if store:
            store.release()

    def _reconnect(self) -> None:
        if self._connection:
            self._connection.collect()
        self._connection = self._app.connection_for_write()
        self._connection.ensure_connection(max_retries=0)

    def _sweep(self, store: Store) -> None:
        if found := store.read(schedule.orphans, [self.agent]):
            store.write(adopt, found)
        self._offer_stranded(store)
        now = time.monotonic()
        self._move_window(store, now)
        if not self._waiting:
            return
        task = self._app.tasks[self.task_name]
        route = self._app.amqp.router.route({"queue": task.queue} if getattr(task, "queue", None) else {}, task.name)
        empty = not route["queue"](self._connection.default_channel).queue_declare().message_count
        for run_id, waiting in self._waiting.items():
            if waiting.needs_message(now, empty):
                keywords = {"run_id": run_id, "tenant": waiting.tenant}
                task.apply_async(kwargs=keywords, connection=self._connection, retry=False, ignore_result=True)
                waiting.since, waiting.sent = now, waiting.sent + 1

    def _move_window(self, store: Store, now: float) -> None:
        """Drop the runs that a worker has taken, and let in as many others."""
        still_due = store.read(schedule.due_among, [self.agent], list(self._waiting))
        self._waiting = {run_id: waiting for run_id, waiting in self._waiting.items() if run_id in still_due}
        self._turns.want_survey()
        if room := _WINDOW - len(self._waiting):
            for run in store.read(self._turns.take, room, lambda run: run.run_id not in still_due):
                self._waiting[run.run_id] = _Waiting(run.tenant, now)

    def _offer_stranded(self, store: Store) -> None:
        """Make the runs that a worker's code could not continue due again, with growing pauses.

        The broker chooses the worker, so it may take several tries to reach one with the right version.
        """
        found, now = store.read(schedule.stranded, [self.agent]), time.monotonic()
        self._stranded = {run.run_id: self._stranded.get(run.run_id) or _Waiting(run.tenant, now) for run in found}
        for run_id, waiting in self._stranded.items():
            if now - waiting.since >= 2.0**waiting.sent:
                store.write(retry_stranded, run_id)
                waiting.since, waiting.sent = now, waiting.sent + 1


def sweep_for(app: Any, task_name: str, agent: str, journal: Journal | Location) -> None:
    """Make every worker of the app run a sweeper for this agent's runs."""
    name = f"durable_agent.sweeper.{task_name}"
    if any(getattr(step, "name", None) == name for step in app.steps["worker"]):
        # Celery would keep the first task, and its agent would get the second's runs.
        raise InvalidInputError(f"The app has a task named {task_name!r} already. Give the agent another name.")
    settings = {"name": name, "task_name": task_name, "agent": agent, "journal": journal, "__module__": __name__}
    app.steps["worker"].add(type("Sweeper", (_Sweeper,), settings))
