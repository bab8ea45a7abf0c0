"""What the engine tells the log, and an observer if there is one. Neither can change the course of a run."""

import logging
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, Protocol, Self

from durable_agent import actions
from durable_agent.engine.setting import Setting
from durable_agent.entries import CallEntry
from durable_agent.errors import RunPausedError
from durable_agent.journal.transitions.calls import Ruling
from durable_agent.journal.transitions.runs import Claim, RunSpec
from durable_agent.logs import logger
from durable_agent.models.protocol import Model, ModelRequest, Reply
from durable_agent.records import CallRef
from durable_agent.text import plural
from durable_agent.tools.definition import Tool

# Ids and names are always logged with %r, so that none can forge a line.
log = logger(__name__)

End = Callable[[Any], None]
"""A function that takes an operation's result or exception. It is called in the task and context where that began."""


class Observer(Protocol):
    """What a telemetry integration implements. A method that returns an `End` marks the start of an operation."""

    def run(self, agent: str | None, model: Model | None, setting: Setting, claim: Claim) -> End: ...
    def chat(self, setting: Setting, model: Model, request: ModelRequest) -> End: ...
    def attempt(self, setting: Setting, ruling: Ruling) -> End: ...
    def recover(self, setting: Setting, ruling: Ruling) -> End: ...
    def replayed(self, spec: RunSpec) -> None: ...
    def duplicate(self, setting: Setting, call: CallEntry, original: CallRef) -> None: ...
    def doubt(self, setting: Setting, ruling: Ruling) -> None: ...
    def messages(self, count: int) -> None: ...


class Probe:
    """Gives the engine the function to call for a tool or a model. The crash tests' probe wraps those functions."""

    quick_read = 0.05
    """The seconds after which a workflow's read is journaled although it has not ended."""

    def tool(self, tool: Tool[..., Any]) -> Callable[..., Any]:
        return tool.function

    def model(self, model: Model) -> Callable[[ModelRequest], Awaitable[Reply]]:
        return model.complete


observer: Observer | None = None
probe = Probe()
in_replay = ContextVar("in_replay", default=False)
"""True in the tasks of `Runnable.replay`, where nothing really happens except the requests to a model."""


class Watch:
    """A context manager that reports an operation's start and end to the observer. The body sets `result`."""

    def __init__(self, setting: Setting, begin: Callable[[Observer], End]) -> None:
        self.result: Any = None
        self._run_id = setting.tenure.run_id
        self._end = _safely(self._run_id, begin, observer) if observer else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._end:
            _safely(self._run_id, self._end, self.result if error is None else error)


class RunWatch(Watch):
    """A `Watch` for one execution of a run, which also logs how that starts and ends."""

    def __init__(self, agent: str | None, model: Model | None, setting: Setting, claim: Claim) -> None:
        super().__init__(setting, lambda observer: observer.run(agent, model, setting, claim))
        log.info("Run %r %s", self._run_id, "is resumed" if setting.tenure.epoch > 1 else "starts")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RunPausedError):
            for question in error.pending:
                level = logging.WARNING if question.reason == "unknown-outcome" else logging.INFO
                words = "Run %r waits for question %d about %r: %s"
                log.log(level, words, self._run_id, question.id, question.tool, question.reason)
        elif error is None:
            log.info("Run %r is completed", self._run_id)
        else:
            log.info("Run %r is stopped by %s", self._run_id, type(error).__name__)
        super().__exit__(kind, error, traceback)


def replayed(spec: RunSpec) -> None:
    """Report that a completed run has returned its recorded result."""
    log.debug("Run %r is replayed", spec.run_id)
    _tell(spec.run_id, lambda observer: observer.replayed(spec))


def decided(setting: Setting, ruling: Ruling, doubted: set[int]) -> None:
    """Report a ruling's doubt, once per attempt. `doubted` holds the attempts that this call has already reported."""
    effect = ruling.before or ruling.effect
    asks = isinstance(ruling.action, actions.AskAboutDoubt)
    if effect and (asks or effect.state == "doubt") and effect.attempt not in doubted:
        doubted.add(effect.attempt)
        log.warning("An attempt of %r in run %r may or may not have happened", ruling.call.tool, setting.tenure.run_id)
        _tell(setting.tenure.run_id, lambda observer: observer.doubt(setting, ruling))


def ended(setting: Setting, call: CallEntry) -> None:
    """Report a call that has ended, if it was a duplicate."""
    if original := call.duplicate_of:
        words = "A call of %r in run %r is not executed: it duplicates call %d of run %r"
        log.info(words, call.tool, setting.tenure.run_id, original.seq, original.run_id)
        _tell(setting.tenure.run_id, lambda observer: observer.duplicate(setting, call, original))


def heard(setting: Setting, count: int) -> None:
    """Report that the run's model is about to read `count` messages from its user."""
    if count:
        log.info("Run %r takes up %s from its user", setting.tenure.run_id, plural(count, "message"))
        _tell(setting.tenure.run_id, lambda observer: observer.messages(count))


def _tell(run_id: str, news: Callable[[Observer], None]) -> None:
    if observer and not in_replay.get():
        _safely(run_id, news, observer)


def _safely(run_id: str, function: Callable[[Any], End | None], argument: Any) -> End | None:
    # An exporter's fault just after an effect would otherwise put that effect in doubt.
    try:
        return function(argument)
    except Exception:
        log.warning("Telemetry failed in run %r, which goes on", run_id, exc_info=True)
        return None
