"""Every exception of the package. Each survives pickling, so it can cross a process pool or a queue."""

from collections.abc import Sequence

from durable_agent import commands, credentials, wording
from durable_agent.records import Question, ToolOutcome, Wait, is_completion
from durable_agent.text import printable, shorten


class DurableAgentError(Exception):
    """The base class of every exception that this package defines."""


class InvalidInputError(DurableAgentError, ValueError, TypeError):
    """An option or an argument is wrong. The message says which, and what it must be."""


class CodeChangedError(InvalidInputError):
    """This version of the agent or workflow cannot continue the run. A version that can may still resume it."""


class PermanentError(DurableAgentError):
    """Raise this in a tool to say that the request was refused and nothing happened. The model reads the message."""


class TransientError(DurableAgentError):
    """Raise this in a tool to say that another attempt may work. A side effect that raises it is in doubt.

    `retry_after` is the number of seconds that the provider asked to wait. If it is certain that nothing happened,
    raise `NotAppliedError` instead.
    """

    def __init__(self, message: str = "", retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class NotAppliedError(TransientError):
    """Raise this in a tool to say that the request never reached the provider, so that another attempt is safe."""


class ToolTimeout(TransientError):
    """An attempt ran past its tool's `timeout`."""


class ModelError(DurableAgentError):
    """The model gave no usable reply. Calling again continues the run, and may help if the error is `transient`."""

    def __init__(self, message: str = "", transient: bool = False, retry_after: float | None = None) -> None:
        super().__init__(credentials.redact(str(message)))  # Providers and proxies quote the requests that they refuse.
        self.transient = transient
        self.retry_after = retry_after
        """The seconds that the model provider asked to wait before the next request, or None."""


class ContextOverflowError(ModelError):
    """The history is too long for the model. When a model raises it, the engine compacts and asks again."""


class ModelRefusedError(ModelError):
    """The model or its provider's content filter declined to reply. The request is not retried automatically."""


class StepFailedError(DurableAgentError):
    """A workflow's step was refused, denied, skipped or abandoned, or its wait has passed its deadline."""

    outcome: ToolOutcome
    """How the step ended. It is always set when the engine raises the error."""

    def __init__(self, message: str = "", outcome: ToolOutcome | None = None) -> None:
        super().__init__(message)
        if outcome:
            self.outcome = outcome


class LimitExceededError(DurableAgentError):
    """The run reached one of its `Limits`. Calling again with a higher one continues it."""


class JournalError(DurableAgentError):
    """The journal cannot be opened, read or written."""


class RunNotFoundError(DurableAgentError, LookupError):
    """The journal has no run with this id."""


class RunConflictError(DurableAgentError):
    """The run id is already used for other work, such as another prompt, agent or call. Use a new id."""


class RunBusyError(DurableAgentError):
    """Another caller is executing the run, or another run of its thread. Call again later."""


class RunCancelledError(DurableAgentError):
    """The run was cancelled, and cannot be resumed."""


class DecisionError(DurableAgentError):
    """The question does not exist, or cannot take this decision now."""


class RunPausedError(DurableAgentError):
    """The run waits for a person to answer the questions in `pending`.

    The message gives the commands that answer them. Afterwards, call again or let a worker continue the run.
    """

    def __init__(self, message: str = "", pending: Sequence[Question] = ()) -> None:
        super().__init__(message)
        self.pending = list(pending)


class SideEffectRetryBlockedError(RunPausedError):
    """Nobody can tell whether a side effect happened, so it was neither repeated nor skipped."""


class ApprovalRequiredError(RunPausedError):
    """A call needs a person's approval before it runs. The question is in `pending`."""


class RunWaitingError(RunPausedError):
    """The run waits for a time or for a result to be delivered, and not for a person. `waits` says for what."""

    def __init__(self, message: str = "", waits: Sequence[Wait] = ()) -> None:
        super().__init__(message)
        self.waits = list(waits)


def paused_by(pending: Sequence[Question], journal_flag: str, waits: Sequence[Wait] = ()) -> RunPausedError:
    """Return the error for a run that waits on these questions. Its message has the commands that answer them."""
    if waits and not pending:
        stories = [
            _with_steps(
                f"{wait.tool} in run {wait.run_id!r} waits {wording.awaited(wait)}.",
                commands.deliveries(wait, journal_flag),
            )
            for wait in waits
        ]
        after = "Nobody has to answer anything. When the wait is over, call again, or let a worker continue the run."
        return RunWaitingError("\n".join([*stories, after]), waits)
    reasons = {question.reason for question in pending}
    kind = RunPausedError if reasons == {"input"} else ApprovalRequiredError
    kind = SideEffectRetryBlockedError if "unknown-outcome" in reasons else kind
    return kind("\n".join(explain(question, journal_flag) for question in pending), pending)


def explain(question: Question, journal_flag: str) -> str:
    """Describe a question: what happened, what was left alone, and what to type."""
    args = shorten(", ".join(f"{name}={value!r}" for name, value in question.args.items()), 300)
    call = f"{question.tool}({args}) in {f'step {question.step!r} of ' if question.step else ''}run {question.run_id!r}"
    if question.reason == "unknown-outcome":
        story = (
            f"{call} may or may not have happened: {question.detail}. It was not run again.\n"
            f"Check with the provider, then answer question {question.id}:"
        )
    elif question.reason == "input":
        story = f"{call} asks: {shorten(question.detail, 1000)!r}\nAnswer question {question.id}:"
    elif is_completion(question):
        story = f"Run {question.run_id!r} has not completed: {question.detail}.\nAnswer question {question.id}:"
    else:
        story = f"{call} has not run: {question.detail}.\nAnswer question {question.id}:"
    return _with_steps(story, commands.answers(question, journal_flag))


def _with_steps(story: str, steps: Sequence[commands.Step]) -> str:
    return printable("\n".join([story, *(f"  {purpose}\n    {line}" for purpose, line in steps)]))
