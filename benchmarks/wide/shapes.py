"""Runs that are large in one direction."""

import asyncio
from collections.abc import Callable
from typing import Any, Literal

from benchmarks.wide.calling import in_turn
from benchmarks.wide.measuring import Case, Trial, expect
from benchmarks.wide.workload import charge, charging, job, opened
from durable_agent import ModelRequest, run_durable_sync
from durable_agent.testing import ScriptedModel, call

_REPEATS = 10


def long_thread(trial: Trial) -> None:
    """Each turn is sent all the earlier ones, so its own job grows with the thread."""
    seen = []

    def script(request: ModelRequest) -> Any:
        seen.append(len(request.messages))
        return "done" if request.step else call("charge", n=len(seen) // 2)

    keywords = job(1) | {"model": ScriptedModel(script), "thread_id": "chat"}
    with opened(trial) as journal, charging(range(trial.size)), trial.timed(trial.size):
        asyncio.run(in_turn(trial.size, journal, keywords))
    expect(seen[-1], 4 * trial.size - 1)


def _plain_function(number: int) -> Callable[..., Any]:
    async def look_up(order: str, limit: int = 10, state: Literal["open", "paid"] = "open") -> str:
        """Find an order.

        Args:
            order: Its number.
        """
        return order

    look_up.__name__ = f"look_up_{number}"
    return look_up


def many_tools(trial: Trial, anew: bool = False) -> None:
    """Plain functions, passed on every call. `anew` makes them for each call, as closures over a request are."""
    offered = []

    def script(request: ModelRequest) -> Any:
        offered.append(len(request.tools))
        return "done" if request.step else call("charge", n=0)

    def tools() -> list[Callable[..., Any]]:
        return [charge, *map(_plain_function, range(trial.size - 1))]

    keywords = job(1) | {"model": ScriptedModel(script), "tools": tools()}
    with opened(trial) as journal:
        run_durable_sync(run_id="warm", journal=journal, **keywords)
        with charging([0] * _REPEATS), trial.timed(_REPEATS):
            for n in range(_REPEATS):
                run_durable_sync(run_id=f"run-{n}", journal=journal, **keywords | ({"tools": tools()} if anew else {}))
    expect(set(offered), {trial.size})


def many_closures(trial: Trial) -> None:
    many_tools(trial, anew=True)


def _large_results(trial: Trial, value: object) -> None:
    async def export(n: int) -> object:
        return value

    with opened(trial) as journal, trial.timed(_REPEATS * trial.size // 1000):
        result = run_durable_sync(run_id="run", journal=journal, **job(_REPEATS, export))
    expect([outcome.result for outcome in result.calls], [value] * _REPEATS)


def large_text(trial: Trial) -> None:
    _large_results(trial, "Café paid\n" * (trial.size * 1000 // 11))


def large_json(trial: Trial) -> None:
    _large_results(trial, [{"id": 100_000 + n, "state": "paid", "note": "n" * 61} for n in range(trial.size * 10)])


def many_calls(trial: Trial) -> None:
    keywords = job(0) | {"model": ScriptedModel([[call("charge", n=n) for n in range(trial.size)], "done"])}
    with opened(trial) as journal, charging(range(trial.size)), trial.timed(trial.size):
        run_durable_sync(run_id="run", journal=journal, **keywords)


CASES = [
    Case("thread", long_thread, (50, 500), "turns", "turn"),
    Case("tools-plain", many_tools, (10, 100), "tools", "run"),
    Case("tools-closures", many_closures, (10, 100), "tools", "run"),
    Case("result-text", large_text, (100, 1000), "KB", "MB", memory=True),
    Case("result-json", large_json, (100, 1000), "KB", "MB", memory=True),
    Case("reply", many_calls, (50, 500), "calls", "call", memory=True),
]
