"""What `crash_everywhere` found."""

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
    """Where the process was killed, such as "after tool refund", and how the run ended after that."""

    name: str
    status: Status
    result: RunResult[Any] | None = field(default=None, repr=False)
    pending: Sequence[Question] = field(default=(), repr=False)
    answered: Sequence[Question] = field(default=(), repr=False)
    waits: Sequence[Wait] = field(default=(), repr=False)
    """Those that a blocked run is left with."""
    reached: bool = True
    """False if the run took another path this time, and so was not killed."""
    problem: str | None = field(default=None, repr=False)

    @property
    def completed(self) -> bool:
        return self.result is not None

    def __str__(self) -> str:
        notes = [f"{named(question.tool, question.step)}: {question.reason}" for question in self.pending]
        notes += [f"{named(question.tool, question.step)}: {question.reason}, answered" for question in self.answered]
        notes += [f"{wait.tool}: waits for {wait.name!r}" for wait in self.waits]
        notes += [] if self.reached else ["not reached"]
        return printable(f"{self.status:<12}  {self.name}" + (f"  ({'; '.join(notes)})" if notes else ""))


@dataclass(frozen=True, slots=True)
class CrashReport:
    """Every point, in the order of the run. Printed, it is a table."""

    points: Sequence[CrashPoint]

    @property
    def failures(self) -> list[CrashPoint]:
        return [point for point in self.points if point.problem]

    @property
    def summary(self) -> str:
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
