"""The crash test: kill a run's process at every boundary, resume the run, and check the outside world.

A *boundary* is the moment before or after a commit to the journal, a model call or the body of a tool.
"""

import importlib
import inspect
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

import anyio

from durable_agent import InvalidInputError, Journal, Question, RunCancelledError, RunResult
from durable_agent.checks import is_number, require
from durable_agent.engine.runtime.threads import block_on
from durable_agent.records import DECISIONS, Decision, Wait
from durable_agent.runnable import Runnable, driver_of, run_with
from durable_agent.testing.report import CrashPoint, CrashReport, CrashTestError
from durable_agent.testing.scripted import ScriptedModel
from durable_agent.testing.victim import Victim, describe

_MOST_ANSWERS_TO_A_CALL = 10
_IN_MEMORY = (
    "Tools run in child processes, so what they change in memory is lost: keep the outside world in a file, "
    "a database or a server."
)


def crash_everywhere(
    agent: Runnable[Any],
    *,
    reset: Callable[[], object],
    check: Callable[[CrashPoint], object],
    answer: Decision | Callable[[Question], object] | None = None,
    deliver: Mapping[str, object] | Callable[[Wait], object] | None = None,
    raises: type[Exception] | None = None,
    undo: bool = False,
    timeout: float = 30.0,
    skip_waits: bool = True,
    progress: bool = True,
    raise_on_failure: bool = True,
    **keywords: Any,
) -> CrashReport:
    """Test that an agent or a workflow survives a crash at any point, and return a report of every point.

    The run is played once with no crash, to find the points: before and after each commit, model call and tool. It is
    then played once for each point, in a new journal, with a SIGKILL there and a resume. Tools run in forked processes,
    so the outside world that they change must be a file, a database or a server, and not memory.

    Args:
        reset: `fn()`, which restores the outside world before each play.
        check: `fn(point)`, which judges the outside world after each play. It fails by raising or returning False.
        answer: How to answer questions. It is one decision, such as "approve", for every question that allows it, or
            `fn(question)` that returns a decision, the keywords of `Journal.resolve`, or None to leave it open.
        deliver: The results that tools wait for: a dict by the wait's name, or `fn(wait)` that returns one or None.
        raises: The error that the run is meant to end with, as a workflow does once it has undone a failed block.
        undo: True to cancel each completed run with `undo=True`, and to kill it at every point of the undoing too.
        timeout: The seconds that one point may take.
        skip_waits: True to skip backoff, and to move the engine's clock past `settle` and waits instead of sleeping.
        progress: True to print a line for each point to stderr.
        raise_on_failure: False to return the report even if points have failed.
        keywords: The keywords for the agent's or workflow's `run`, such as `prompt`, `args` or `deps`, but no
            `journal`.

    Raises:
        CrashTestError: A point failed, or the play with no crash shows that the test would prove nothing.
        InvalidInputError: An argument is not valid.
    """
    require(
        isinstance(agent, Runnable), "agent", "an Agent, such as Agent(model=model, tools=tools), or a workflow", agent
    )
    is_error = raises is None or (isinstance(raises, type) and issubclass(raises, Exception))
    require(is_error, "raises", "a class of exception, such as StepFailedError", raises)
    require(callable(reset), "reset", "a function that restores the outside world", reset)
    require(callable(check), "check", "a function of the crash point", check)
    is_answer = answer is None or callable(answer) or answer in get_args(Decision)
    require(is_answer, "answer", 'a decision such as "approve", or a function of the question', answer)
    is_results = deliver is None or callable(deliver) or isinstance(deliver, Mapping)
    require(is_results, "deliver", "a dict of results by name, or a function of the wait", deliver)
    require(is_number(timeout) and 0 < timeout <= 86_400, "timeout", "more than 0 seconds, up to a day", timeout)
    require(undo is False or (undo is True and not raises), "undo", "True or False, and False with raises", undo)
    if "journal" in keywords:
        raise InvalidInputError("crash_everywhere makes a new journal for each point. Leave out journal.")
    __tracebackhide__ = True  # pytest shows the user's line and the report.

    def show(line: str) -> None:
        if progress:
            print(line, file=sys.stderr, flush=True)

    # Modules that load on first use are loaded here, so that each child process need not load them again.
    block_on(_load_anyio())
    model = driver_of(agent).model
    if not isinstance(model, ScriptedModel) and (model or "openai" in sys.modules):
        importlib.import_module("openai.resources")
    with tempfile.TemporaryDirectory(prefix="crash-everywhere-") as folder:
        keywords = {"run_id": "crash-test", **keywords}
        trial = _Trial(
            agent, keywords, reset, check, answer, deliver or {}, raises, undo, timeout, skip_waits, Path(folder)
        )
        Journal(trial.blank).close()
        boundaries = trial.rehearse()
        points = []
        for number, boundary in enumerate(boundaries, 1):
            points.append(trial.judge(trial.play(boundary)[0]))
            show(f"[{number:>{len(str(len(boundaries)))}}/{len(boundaries)}] {points[-1]}")
    report = CrashReport(points)
    show(report.summary)
    if report.failures and raise_on_failure:
        raise CrashTestError(str(report), report)
    return report


@dataclass(frozen=True)
class _Trial:
    """The settings of one `crash_everywhere` call, and the steps that it takes for each point."""

    agent: Runnable[Any]
    keywords: dict[str, Any]
    reset: Callable[[], object]
    check: Callable[[CrashPoint], object]
    answer: Decision | Callable[[Question], object] | None
    deliver: Mapping[str, object] | Callable[[Wait], object]
    raises: type[Exception] | None
    undo: bool
    timeout: float
    skip_waits: bool
    folder: Path

    @property
    def blank(self) -> Path:
        """The path of an empty journal. Copying it is quicker than migrating a new one for each point."""
        return self.folder / "blank.db"

    def rehearse(self) -> list[str]:
        """Play the run with no crash and return its boundaries.

        Raise `CrashTestError` if it fails, or if the test would prove nothing.
        """
        __tracebackhide__ = True
        point, victim = self.play(None)
        if point.problem:
            raise CrashTestError(f"The run fails even with no crash:\n{point.problem}")
        if point.pending and self.answer is None:
            raise CrashTestError(
                f"Even with no crash, the run stops at a question about {point.pending[0].tool} "
                f'({point.pending[0].reason}), so nothing after it would be tested. Pass answer="approve", '
                "or a function that decides each question."
            )
        if self.raises and point.completed:
            raise CrashTestError(
                f"With no crash, the run completes and raises no {self.raises.__name__}. Leave out raises."
            )
        if point.status == "blocked" and not point.pending:
            name = repr(point.waits[0].name) if point.waits else "a run in another journal"
            raise CrashTestError(
                f"Even with no crash, the run waits for {name} without end, so nothing after that would be tested. "
                "Pass deliver={name: result}, or a function that gives each wait its result."
            )
        if problem := self.judge(point).problem:
            raise CrashTestError(f"The check fails even with no crash:\n{problem}\n{_IN_MEMORY}")
        for effect in victim.effects[:1]:
            _call(self.reset)
            if not self.judge(point).problem:
                raise CrashTestError(
                    f"The check still passes after reset(), so it would not notice if the effect of {effect} were "
                    "lost. Make it require the effect when point.completed is true, and make reset() undo it. "
                    + _IN_MEMORY
                )
        return victim.crossed

    def play(self, target: str | None) -> tuple[CrashPoint, Victim]:
        """Play the run from a clean start, with a kill at the boundary `target`, until it ends or can go no further."""
        _call(self.reset)
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            path = shutil.copy(self.blank, Path(folder, "runs.db"))
            raises = RunCancelledError if self.undo else self.raises
            victim = Victim(target, Path(folder, "log"), self.timeout, self.skip_waits, raises)
            answered: list[Question] = []
            point = self._see_through(victim, Path(path), answered, target or "no crash")
        reached = target is None or target in victim.crossed
        return replace(point, answered=answered, reached=reached), victim

    def judge(self, point: CrashPoint) -> CrashPoint:
        """Run the user's check, and return the point, marked as failed if the check fails."""
        if point.problem:
            return point
        try:
            verdict = _call(self.check, point)
            problem = None if verdict is None or verdict else f"The check returned {verdict!r}."
        except Exception as error:
            problem = describe(error)
        except BaseException as error:
            error.add_note(f"Crash point: {point.name}")
            raise
        return replace(point, status="check failed", problem=problem) if problem else point

    def _see_through(self, victim: Victim, path: Path, answered: list[Question], name: str) -> CrashPoint:
        """Resume the run again and again, answering questions and ending waits, until it ends or stays blocked."""

        def run(journal: Journal | Path) -> RunResult[Any]:
            return block_on(run_with(self.agent, journal=journal, **self.keywords))

        ended: set[Wait] = set()
        while True:
            end = victim.call(partial(run, journal=path))
            if end == "killed":
                continue
            if end == "error" or end == "timed out":
                return CrashPoint(name, end, problem=victim.problem)
            if end == "raised":
                return CrashPoint(name, "undone" if self.undo else end)
            with Journal(path) as journal:
                if end == "completed" and self.undo:
                    journal.cancel(self.keywords["run_id"], undo=True)
                    continue
                if end == "completed":
                    # The run is replayed here, since an output of a local class could not be sent from the child.
                    return CrashPoint(name, "completed", result=run(journal=journal))
                pending = journal.pending(self.keywords["run_id"])
                decided = [question for question in pending if self._decide(journal, question)]
                waits = [wait for wait in journal.waits() if wait not in ended]
                delivered = [wait for wait in waits if self._deliver(journal, wait)]
            ended.update(delivered)
            if not decided and not delivered:
                # Time passes last, so that a deadline ends only a wait whose result never comes.
                until = min((wait.until for wait in waits if wait.until), default=None)
                if not until:
                    return CrashPoint(name, "blocked", pending=pending, waits=waits)
                if not victim.pass_time(until):
                    problem = f"The run waits until {until}, which is past the timeout. Leave skip_waits on."
                    return CrashPoint(name, "timed out", problem=problem)
                ended.update(wait for wait in waits if wait.until == until)
            if not decided:
                continue
            answered += decided
            [((_, _, tool), times)] = Counter((q.run_id, q.seq, q.tool) for q in answered).most_common(1)
            if times >= _MOST_ANSWERS_TO_A_CALL:
                problem = f"One call of {tool} was answered {times} times and never ended. Answer it another way."
                return CrashPoint(name, "error", problem=problem)

    def _decide(self, journal: Journal, question: Question) -> bool:
        if callable(self.answer):
            decision = _call(self.answer, question)
        else:
            decision = self.answer if self.answer in DECISIONS[question.reason] else None
        if decision is not None:
            journal.resolve(question.id, **decision if isinstance(decision, Mapping) else {"decision": decision})
        return decision is not None

    def _deliver(self, journal: Journal, wait: Wait) -> bool:
        if wait.name is None:
            return False
        if callable(self.deliver):
            result = _call(self.deliver, wait)
            is_given = result is not None
        else:
            result, is_given = self.deliver.get(wait.name), wait.name in self.deliver
        if is_given:
            journal.deliver(wait.run_id, wait.name, result)
        return is_given


async def _load_anyio() -> None:
    with anyio.CancelScope():
        await anyio.sleep(0)


def _call(function: Callable[..., object], *args: object) -> Any:
    """Call one of the user's functions, and await its result if it is async.

    An async check that nobody awaited would always pass.
    """

    async def wait(value: Awaitable[object]) -> object:
        return await value

    value = function(*args)
    return block_on(wait(value)) if inspect.isawaitable(value) else value
