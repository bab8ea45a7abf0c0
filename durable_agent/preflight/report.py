"""The findings of a check, and the `--accept` values with which a pipeline declares some of them intended."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from durable_agent.checks import require

_ACCEPTANCE = re.compile(
    r"(?:run|agent):.+|tool:(?P<tool>[\w-]+)(?:@(?P<day>\d{4}-(?:0\d|1[012])-[0-3]\d))?", re.DOTALL
)


@dataclass(frozen=True)
class Finding:
    """A run, an agent or a tool that the new code would break."""

    kind: Literal["run", "agent", "tool"]
    name: str
    detail: str
    """A description of what would go wrong, and the remedy."""
    accept: str
    """The value to give to `--accept` if the change is intended."""


@dataclass
class Report:
    """The result of a check. `not_judged` has a sentence for each thing that the check could not decide."""

    findings: list[Finding] = field(default_factory=list)
    not_judged: list[str] = field(default_factory=list)
    accepted: list[str] = field(default_factory=list)
    """The values of `--accept` that have left something out."""
    runs_checked: int = 0
    keys_checked: int = 0


class Accepted:
    """The values of `--accept`. The runs, agents and keys that they name are left out of the check."""

    def __init__(self, values: Iterable[str]) -> None:
        self._values = [value.strip() for value in values]
        self._days: dict[str, tuple[str, str]] = {}
        """For each tool, the last day whose keys are accepted, and the value that says so."""
        self.used: set[str] = set()
        for value in self._values:
            match = _ACCEPTANCE.fullmatch(value)
            require(match, "--accept", "run:ID, agent:NAME, tool:NAME or tool:NAME@YYYY-MM-DD", value)
            if match and (name := match["tool"]):
                self._days[name] = max(self._days.get(name, ("", "")), (match["day"] or "9999", value))

    def has(self, kind: Literal["run", "agent"], name: str | None) -> bool:
        """Return whether this run or agent is accepted, and note the value as used if so."""
        if is_accepted := (value := f"{kind}:{name or '-'}") in self._values:
            self.used.add(value)
        return is_accepted

    def has_key(self, tool: str, stored_at: str) -> bool:
        """Return whether a key that this tool stored at that time is accepted, and note the value as used if so."""
        day, value = self._days.get(tool, ("", ""))
        if is_accepted := bool(day) and stored_at[:10] <= day:
            self.used.add(value)
        return is_accepted
