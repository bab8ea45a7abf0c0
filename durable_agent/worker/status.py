"""Reads the state of a run for a caller that wants its result. `Worker.result` and the Celery task both use it."""

from typing import Any, NamedTuple

from durable_agent import errors, transcript
from durable_agent.engine.driver import Driver
from durable_agent.errors import DurableAgentError, RunConflictError
from durable_agent.journal.queries import details, history, lookups
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.storage.db import Db
from durable_agent.journal.transitions import entries, runs
from durable_agent.records import Question, RunInfo, RunResult


class RunStatus(NamedTuple):
    """The state of a run. If `pending`, `failure` and `completed` are all empty, the run goes on by itself."""

    info: RunInfo
    pending: list[Question]
    """The questions that a person must answer first."""
    failure: DurableAgentError | None
    """The error that failed the run, or None if the run has not failed or a retry is scheduled."""
    completed: runs.Claim | None

    @property
    def will_be_retried(self) -> bool:
        return self.info.status == "failed" and not self.failure

    def result(self, driver: Driver) -> RunResult[Any] | None:
        """Return the run's recorded result, or None if it has not completed."""
        return self.completed and driver.recorded(self.info.run_id, self.completed)


def status_of(db: Db, run_id: str, tenant: Tenant) -> RunStatus:
    """Return the state of a run. Raise if it can never give a result, because it was cancelled or removed."""
    info = lookups.run(db, run_id, tenant)
    if info.removed:
        raise RunConflictError(f"Run {run_id!r} was {info.status} and has been {info.removed}.")
    if info.status == "cancelled":
        raise entries.cancelled(run_id, info.error)
    return RunStatus(
        info,
        # A paused run that is due is about to continue. One that only waits for a time or a result has no questions.
        lookups.pending(db, run_id, tenant) if info.status == "paused" and not info.is_due else [],
        _failure(db, info) if info.status == "failed" and not info.due_at else None,
        runs.completed(db, run_id) if info.status == "completed" else None,
    )


def _failure(db: Db, info: RunInfo) -> DurableAgentError:
    """Rebuild the error that failed the run from its record, since another process may have raised it."""
    name, _, message = (info.error or "").partition(": ")
    kind = getattr(errors, name, None)
    if kind is errors.ModelError:
        failures = [note for note in details.notes(db, info.run_id, ...) if note.kind == "failed"]
        return errors.ModelError(message, any(note.data.get("transient") for note in failures[-1:]))
    if kind is errors.StepFailedError:
        # The step may be a child workflow's. The message names it, unless the user's code has raised one of its own.
        for run_id in (info.run_id, *lookups.below(db, info.run_id)):
            for call in history.entries(db, run_id)[::-1] if f" of run {run_id!r} " in message else ():
                if (
                    call.kind == "tool"
                    and call.category
                    and message.startswith(f"Step {call.step!r} of run {run_id!r}")
                ):
                    return errors.StepFailedError(message, transcript.outcome_of(call))
    elif isinstance(kind, type) and issubclass(kind, DurableAgentError):
        return kind(message)
    return DurableAgentError(f"Run {info.run_id!r} failed: {info.error}")
