"""The result of a replay, and how it reads as text."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import Any, Literal

from durable_agent import repeats
from durable_agent.records import Usage
from durable_agent.text import named, plural, printable, shorten, to_json

_CONTEXT = 30
"""The number of characters that are shown before the first change in a long text."""
_UNFINISHED = {"running": "has not finished", "paused": "is paused", "failed": "failed", "cancelled": "was cancelled"}


@dataclass(frozen=True, slots=True)
class Difference:
    """A side effect that only the replay or only the recorded run asked for, or that differs in its arguments."""

    kind: Literal["added", "dropped", "altered"]
    """Whether only the replay asked for it ("added"), only the recorded run ("dropped"), or both ("altered")."""
    tool: str
    """The name of the tool."""
    args: dict[str, Any] | None
    """The arguments that the replay asked for, without secrets. None if the effect was dropped."""
    recorded_args: dict[str, Any] | None
    """The arguments that the recorded run asked for, without secrets. None if the effect was added."""
    changed: list[str]
    """The names of the altered arguments."""
    sub_agent: str | None
    """The sub-agents or child workflows that lead to the call, as in "billing/refunds". None for the run's own call."""
    step: str | None
    """The name of the workflow's step. None for an agent's call and for an undo."""
    edited_args: dict[str, Any] | None = None
    """The arguments that a person put in place of `recorded_args`, without secrets. None if nobody edited the call."""

    def __str__(self) -> str:
        if self.args is not None and self.recorded_args is not None:
            said = {name: "; ".join(_alterations(name, self.recorded_args, self.args)) for name in self.changed}
            what = "; ".join(words or f"a secret in {name} differs" for name, words in said.items())
        else:
            what = shorten(json.dumps(self.args or self.recorded_args or {}, ensure_ascii=False), 500)
        if self.edited_args is not None:
            what += f" (a person had edited the recorded call: {_edits(self.recorded_args or {}, self.edited_args)})"
        where = f" in {self.sub_agent}" if self.sub_agent else ""
        return printable(f"{self.kind} {named(self.tool, self.step)}{where}: {what}").replace("\n", "\\n")


def _edits(proposed: dict[str, Any], edited: dict[str, Any]) -> str:
    words = []
    for name in proposed | edited:
        for part, _, new in _changes(name, proposed, edited):
            words.append(f"{part} to {shorten(to_json(new[part]), 200)}" if new else f"{part} left out")
    return ", ".join(words) or "no argument that can be shown differs"


def _alterations(name: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    return (repeats.differences(was, now) for _, was, now in _changes(name, old, new))


def _changes(name: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[tuple[str, repeats.Json, repeats.Json]]:
    """Yield the name, the old value and the new value of each part of an argument that differs.

    The whole value is not enough: a long one is shortened, and the change could be in the part that is cut.
    """
    was, now = old.get(name), new.get(name)
    are_lists = isinstance(was, list) and isinstance(now, list) and len(was) == len(now)
    if are_lists or (isinstance(was, dict) and isinstance(now, dict)):
        old, new = _inside(name, old[name]), _inside(name, new[name])
        for part in old | new:
            yield from _changes(part, old, new)
    elif isinstance(was, str) and isinstance(now, str) and (shared := _shared_start(was, now)) > 2 * _CONTEXT:
        yield from _changes(name, *({name: "…" + text[shared - _CONTEXT :]} for text in (was, now)))
    else:
        old, new = ({name: args[name]} if name in args else {} for args in (old, new))
        if repeats.differences(old, new):
            yield name, old, new


def _shared_start(first: str, second: str) -> int:
    return sum(1 for _ in takewhile(bool, map(eq, first, second)))


def _inside(name: str, value: dict[str, Any] | list[Any]) -> dict[str, Any]:
    return {f"{name}.{key}": part for key, part in (value.items() if isinstance(value, dict) else enumerate(value))}


@dataclass(frozen=True, slots=True)
class Replay:
    """How the current code compares with a recorded run. `str(replay)` gives a summary of a few lines."""

    run_id: str
    """The id of the recorded run."""
    verdict: Literal["same", "changed"]
    """The verdict is "same" if both runs asked for the same side effects and there is no `error`."""
    differences: list[Difference]
    """The side effects that were added, dropped or altered."""
    unrecorded_reads: int
    """The number of reads for which the record had no result."""
    is_reordered: bool
    """True if side effects that the recorded run made one after the other were asked for in another order."""
    error: str | None
    """The reason why the replay could not finish, such as a model's failure or a limit. Otherwise None."""
    output: Any
    """The output of the replay, or None if it ended without one."""
    recorded_output: Any
    """The output of the recorded run, or None if that did not complete.

    It is text if it does not fit the current output type.
    """
    recorded_status: Literal["running", "paused", "failed", "completed", "cancelled"]
    """The status of the recorded run. Unless it is "completed", the record may end early."""
    usage: Usage
    """The tokens and money that the replay spent, including its sub-agents."""
    recorded_usage: Usage
    """The tokens and money that the recorded run spent, including its sub-agents."""

    def __str__(self) -> str:
        return "\n  ".join([f"Run {self.run_id!r} replays as {self.verdict}.", *findings(self)])


def findings(replay: Replay) -> list[str]:
    """Return one line for each thing that a person should know besides the verdict."""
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
