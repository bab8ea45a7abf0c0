"""What a replay finds."""

from dataclasses import dataclass
from typing import Any, Literal

from durable_agent import repeats
from durable_agent.records import Usage
from durable_agent.text import named, plural, printable, shorten, to_json

_UNFINISHED = {"running": "has not finished", "paused": "is paused", "failed": "failed", "cancelled": "was cancelled"}


@dataclass(frozen=True, slots=True)
class Difference:
    """A side effect that only one of the two runs asked for, or that they asked for with other arguments."""

    kind: Literal["added", "dropped", "altered"]
    tool: str
    args: dict[str, Any] | None
    """What the replay asked for, without secrets. None if it was dropped."""
    recorded_args: dict[str, Any] | None
    """What the recorded run asked for, without secrets. None if it was added."""
    changed: list[str]
    """The names of the altered arguments."""
    sub_agent: str | None
    """The sub-agents or child workflows that lead to the call, as in "billing/refunds"."""
    step: str | None

    def __str__(self) -> str:
        if self.args is not None and self.recorded_args is not None:
            hidden = [name for name in self.changed if self.args.get(name, ...) == self.recorded_args.get(name)]
            parts = [repeats.differences(self.recorded_args, self.args), *(f"the secret {n} differs" for n in hidden)]
            what = "; ".join(filter(None, parts))
        else:
            what = shorten(to_json(self.recorded_args if self.args is None else self.args), 500)
        where = f" in {self.sub_agent}" if self.sub_agent else ""
        return printable(f"{self.kind} {named(self.tool, self.step)}{where}: {what}").replace("\n", "\\n")


@dataclass(frozen=True, slots=True)
class Replay:
    """How today's code compares with a recorded run. As text, it says so in a few lines."""

    run_id: str
    verdict: Literal["same", "changed"]
    """It is "same" if the same side effects were asked for, and never if there is an `error`."""
    differences: list[Difference]
    unrecorded_reads: int
    """The reads that the record had no result for."""
    is_reordered: bool
    """Side effects that the recorded run made one after the other were asked for in another order."""
    error: str | None
    """Why the replay could not finish, as when the model failed or reached a limit."""
    output: Any
    """None if the replay ended without one."""
    recorded_output: Any
    recorded_status: Literal["running", "paused", "failed", "completed", "cancelled"]
    usage: Usage
    """What the replay spent, with its sub-agents."""
    recorded_usage: Usage

    def __str__(self) -> str:
        return "\n  ".join([f"Run {self.run_id!r} replays as {self.verdict}.", *findings(self)])


def findings(replay: Replay) -> list[str]:
    """A line for each thing that a person should know beside the verdict."""
    lines = list(map(str, replay.differences))
    if replay.error:
        lines.append(printable(f"The replay did not finish: {replay.error}").replace("\n", "\\n"))
    if replay.unrecorded_reads:
        lines.append(f"{plural(replay.unrecorded_reads, 'read')} had no recording.")
    if replay.is_reordered:
        lines.append("The side effects came in another order.")
    if fate := _UNFINISHED.get(replay.recorded_status):
        lines.append(f"The recorded run {fate}, so its record may end early.")
    return lines
