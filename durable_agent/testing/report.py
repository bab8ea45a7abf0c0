"""The results of `crash_everywhere`."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from durable_agent import DurableAgentError, Question, RunResult
from durable_agent.records import Wait
from durable_agent.text import named, printable

Status = Literal["completed", "raised", "undone", "blocked", "check failed", "error", "timed out"]


@dataclass(frozen=True, slots=True)
class CrashPoint:
    """One point at which the process was killed, and how the run ended after it was resumed."""

    name: str
    """The place of the kill, such as "after tool refund"."""
    status: Status
    """How the run ended. "check failed", "error" and "timed out" fail the test.

    "raised" means the error given as `raises`, and "blocked" means that the run waits for a person or a result.
    """
    result: RunResult[Any] | None = field(default=None, repr=False)
    """The run's result, if it completed."""
    pending: Sequence[Question] = field(default=(), repr=False)
    """The open questions that a blocked run is left with."""
    answered: Sequence[Question] = field(default=(), repr=False)
    """The questions that `answer` decided on the way."""
    waits: Sequence[Wait] = field(default=(), repr=False)
    """The waits that a blocked run is left with."""
    reached: bool = True
    """False if the run took another path this time, and so was not killed."""
    problem: str | None = field(default=None, repr=False)
    """The description of what went wrong, or None if the point passed."""

    @property
    def completed(self) -> bool:
        """True if the run completed and has a `result`. A check should then require the run's effects."""
        return self.result is not None

    def __str__(self) -> str:
        notes = [f"{named(question.tool, question.step)}: {question.reason}" for question in self.pending]
        notes += [f"{named(question.tool, question.step)}: {question.reason}, answered" for question in self.answered]
        notes += [f"{wait.tool}: waits for {wait.name!r}" for wait in self.waits]
        notes += [] if self.reached else ["not reached"]
        return printable(f"{self.status:<12}  {self.name}" + (f"  ({'; '.join(notes)})" if notes else ""))


@dataclass(frozen=True, slots=True)
class CrashReport:
    """The result of `crash_everywhere`. Printing it gives a table of the points."""

    points: Sequence[CrashPoint]
    """Every point, in the order of the run."""

    @property
    def failures(self) -> list[CrashPoint]:
        """The points that failed the test."""
        return [point for point in self.points if point.problem]

    @property
    def summary(self) -> str:
        """One line that counts the points by their status."""
        counts = Counter(point.status if point.reached or point.problem else "not reached" for point in self.points)
        return f"{len(self.points)} crash points: " + ", ".join(f"{n} {status}" for status, n in counts.items())

    def __str__(self) -> str:
        lines = [self.summary]
        first_seen: dict[str, str] = {}
        for point in self.points:
            lines.append(f"  {point}")
            if point.problem:
                first = first_seen.setdefault(point.problem, point.name)
                problem = point.problem if first == point.name else f"The same as {first}."
                lines.append(textwrap.indent(printable(problem), " " * 6))
        return "\n".join(lines)


class CrashTestError(DurableAgentError, AssertionError):
    """A crash test failed. `report` is None if it failed before any process was killed."""

    def __init__(self, message: str = "", report: CrashReport | None = None) -> None:
        super().__init__(message)
        self.report = report
