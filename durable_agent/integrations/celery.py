"""Runs an agent or a workflow as a Celery task.

The journal alone decides whether a run continues. A message only makes a worker look at the run, so it does no harm if
one is delivered twice. `celery_sweeper.py` sends messages for the runs that become due later.
"""

import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, cast

from pydantic_core import to_jsonable_python

try:
    from celery import Celery, Task
    from celery.exceptions import SoftTimeLimitExceeded
    from celery.result import AsyncResult
except ImportError as error:
    raise ImportError("Celery tasks need Celery: pip install 'durable-agent[celery]'") from error

from durable_agent.checks import require
from durable_agent.engine.model.prompts import Prompt
from durable_agent.engine.ownership import RUN_RETRY, execute
from durable_agent.engine.runtime.session import Session
from durable_agent.engine.runtime.threads import block_on
from durable_agent.errors import (
    InvalidInputError,
    JournalError,
    RunBusyError,
    RunCancelledError,
    RunPausedError,
)
from durable_agent.integrations.celery_sweeper import sweep_for
from durable_agent.journal.api import Journal, hold
from durable_agent.journal.queries.schedule import due_among
from durable_agent.journal.storage.locations import Location, locate
from durable_agent.journal.storage.store import Store
from durable_agent.journal.transitions import runs, schedule
from durable_agent.journal.transitions.runs import RunSpec
from durable_agent.logs import logger
from durable_agent.records import Message, RunInfo, Status
from durable_agent.runnable import Runnable, driver_of, spec_for
from durable_agent.tools.retry import Retry
from durable_agent.worker.provisions import Provisions
from durable_agent.worker.reader import Reader
from durable_agent.worker.status import status_of

__all__ = ["AgentTask", "Outcome", "agent_task"]

log = logger(__name__)

_MAX_JOURNAL_DELAY = 30
_FIXED = ("acks_late", "reject_on_worker_lost", "max_retries", "autoretry_for", "base", "bind")

if TYPE_CHECKING:
    _Task = Task[..., "Outcome"]
else:
    _Task = Task


class Outcome(TypedDict):
    """The task's result: the state in which one message left the run.

    It is plain JSON, so any result backend can store it.
    """

    run_id: str
    status: Status
    output: Any
    """The run's output as JSON data. It is None unless the run is completed."""


class AgentTask(_Task):
    """The Celery task that `agent_task` returns. Use `start` to begin a run."""

    acks_late = True
    reject_on_worker_lost = True
    max_retries = None  # Until the journal is back, the message may be the only record of the run.
    resultrepr_maxsize = 0  # Celery would log the answer.

    _agent: Runnable[Any]
    _journal: Journal | Location
    _provisions: Provisions

    def start(
        self,
        *,
        run_id: str,
        prompt: Prompt | None = None,
        history: Sequence[Message] | None = None,
        args: Mapping[str, Any] | None = None,
        thread_id: str | None = None,
        tenant: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> "AsyncResult[Outcome]":
        """Record a run in the journal, then send a message with its id, and return Celery's `AsyncResult`.

        The keywords mean the same as for the agent's or workflow's `run`. The same call again starts nothing new, but
        retries a failed run.

        Raises:
            InvalidInputError: A keyword is not valid for this agent or workflow.
            RunConflictError: The id belongs to a run with another prompt, thread, tenant or agent.
        """
        spec = self._spec(
            run_id, prompt=prompt, history=history, args=args, thread_id=thread_id, tenant=tenant, metadata=metadata
        )
        store = hold(self._journal)
        try:
            store.write(runs.submit, spec)
        finally:
            store.release()
        return self.delay(run_id=run_id, tenant=tenant)

    def _spec(self, run_id: str, **keywords: Any) -> RunSpec:
        given = {name: value for name, value in keywords.items() if value is not None}
        return spec_for(self._agent, {"run_id": run_id, "journal": self._journal, **given})

    def _deliver(self, spec: RunSpec) -> Outcome:
        store = hold(self._journal)
        try:
            return self._continue(store, spec._replace(only_if_due=True))
        except RunCancelledError:
            return Outcome(run_id=spec.run_id, status="cancelled", output=None)
        finally:
            store.release()

    def _continue(self, store: Store, spec: RunSpec) -> Outcome:
        store.write(runs.submit, spec)
        store.write(schedule.requeue, [spec.run_id])
        error = self._attempt(store, spec) if store.read(due_among, [str(spec.agent)], [spec.run_id]) else None
        status = store.read(status_of, spec.run_id, spec.tenant)
        if status.will_be_retried:
            log.warning("Run %r will be tried again: %s", spec.run_id, status.info.error)
            return Outcome(run_id=spec.run_id, status="queued", output=None)
        # The error itself has a traceback, which the one that is rebuilt from the journal lacks.
        if failure := error or status.failure:
            raise failure
        result = status.result(driver_of(self._agent))
        return Outcome(
            run_id=spec.run_id, status=status.info.status, output=result and to_jsonable_python(result.output)
        )

    def _attempt(self, store: Store, spec: RunSpec) -> Exception | None:
        """Execute the run as far as it goes, and return the error that failed it, if one did."""
        try:
            # Celery raises its soft time limit from a signal handler, at any line of this thread.
            block_on(self._execute(store, spec))
        except (RunBusyError, RunPausedError):
            pass
        except SoftTimeLimitExceeded:
            store.write(
                schedule.fail_interrupted, spec.run_id, "It passed its soft time limit.", self._provisions.retry
            )
        except (JournalError, RunCancelledError):
            raise
        except Exception as error:
            return error
        return None

    async def _execute(self, store: Store, spec: RunSpec) -> None:
        session = Session(store)
        standing = self._provisions.standing(Reader(store), spec.run_id)
        await session.host(execute(session, spec, driver_of(self._agent), standing))


def agent_task(
    app: Celery,
    agent: Runnable[Any],
    *,
    journal: Journal | Location,
    deps: Callable[[RunInfo], Any] | None = None,
    retry: Retry = RUN_RETRY,
    **options: Any,
) -> AgentTask:
    """Register a Celery task that executes the runs of an agent or a workflow, and return it.

    The app's workers also continue the runs that become due later, as after an answer, a wait or a crash.

    Args:
        agent: An `Agent` with a name, or a workflow.
        journal: A `Journal`, or the path or URL of one, that every worker can reach.
        deps: `fn(run)`, which returns the `deps` for each run or resume, as for a `Worker`.
        retry: How to retry a run that failed for a transient reason. The count restarts when the run makes progress.
        options: Celery's options for a task, such as `name` or `time_limit`.

    Raises:
        InvalidInputError: An argument is not valid, an option such as `acks_late` is one that this function sets
            itself, or the app has an agent's task of that name already.
    """
    require(isinstance(app, Celery), "app", "a Celery app", app)
    require(isinstance(agent, Runnable) and agent.name, "agent", "an Agent with a name, or a workflow", agent)
    provisions = Provisions(deps, retry)
    for option in options.keys() & _FIXED:
        raise InvalidInputError(f"agent_task sets {option} itself. Leave it out; retry= says how runs are retried.")
    options.setdefault("name", f"durable_agent.{agent.name}")

    def run(
        task: AgentTask,
        run_id: str,
        prompt: Prompt | None = None,
        *,
        history: Sequence[Message] | None = None,
        args: Mapping[str, Any] | None = None,
        thread_id: str | None = None,
        tenant: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Outcome:
        spec = task._spec(
            run_id, prompt=prompt, history=history, args=args, thread_id=thread_id, tenant=tenant, metadata=metadata
        )
        try:
            return task._deliver(spec)
        except JournalError as error:
            raise task.retry(exc=error, countdown=min(2**task.request.retries, _MAX_JOURNAL_DELAY)) from error

    where = journal if isinstance(journal, Journal) else locate(journal)
    settings = {"_agent": agent, "_journal": where, "_provisions": provisions}
    sweep_for(app, options["name"], str(agent.name), where)
    # A pool child that is spawned, as on macOS, starts with a blank app. It gets its tasks by importing the module
    # that each is said to come from. A script is run again before that app exists, so its task must be shared.
    run.__module__ = _registering_module()
    shared = run.__module__ == "__mp_main__"
    return cast(AgentTask, cast(Any, app).task(run, base=AgentTask, bind=True, shared=shared, **settings, **options))


def _registering_module() -> str:
    """Return the name of the module whose import led to `agent_task`. The direct caller may be in another module."""
    callers = [frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_globals is not globals()]
    importing = (frame.f_globals.get("__name__") for frame in callers if frame.f_code.co_name == "<module>")
    caller = callers[0].f_globals.get("__name__", __name__)
    # The main module is usually Celery's own command, and importing that would register nothing.
    return str(next((name for name in importing if name not in (None, "__main__")), caller))
