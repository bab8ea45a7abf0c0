"""The usual step: one scripted reply, and one side effect that returns 1 KB."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.wide.measuring import Trial, expect
from durable_agent import Journal, Limits, run_tool_sync
from durable_agent.testing import ScriptedModel, call

RECEIPT = "x" * 1024
charges: list[int] = []


async def charge(n: int) -> str:
    """Charge an order."""
    charges.append(n)
    return RECEIPT


def charge_blocking(n: int) -> str:
    """Charge an order."""
    charges.append(n)
    return RECEIPT


def job(steps: int, tool: Any = charge) -> dict[str, Any]:
    """The keywords of a run, but for its id and journal."""
    model = ScriptedModel([*(call(tool.__name__, n=n) for n in range(steps)), "done"])
    return {"model": model, "tools": [tool], "prompt": "Go.", "limits": Limits(None)}


@contextmanager
def charging(numbers: Any) -> Iterator[None]:
    """The block must make exactly these charges."""
    charges.clear()
    yield
    expect(sorted(charges), sorted(numbers))


@contextmanager
def opened(trial: Trial, location: str | None = None, key: str | None = None) -> Iterator[Journal]:
    """A journal whose tables exist, so that creating them is not timed."""
    with Journal(location or trial.path, key=key) as journal:
        run_tool_sync(charge, {"n": -1}, run_id="first", journal=journal)
        yield journal
