"""Workflows with many steps, and many workflows."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from benchmarks.wide.measuring import Case, Trial, expect
from benchmarks.wide.workload import RECEIPT, charge, charging, opened
from durable_agent import Agent, ApprovalRequiredError, Flow, Journal, ModelRequest, Worker, Workflow, tool, workflow
from durable_agent.events import Event
from durable_agent.testing import ScriptedModel, call

_CONCURRENCY = 100
_approved_charge = tool(charge, needs_approval=True)


@workflow
async def _in_turn(flow: Flow[None], steps: int) -> int:
    return [await flow.call(f"charge-{n}", charge, n) for n in range(steps)].count(RECEIPT)


@workflow
async def _all_equal(flow: Flow[None], steps: int) -> int:
    return [await flow.call(f"charge-{n}", charge, 0) for n in range(steps)].count(RECEIPT)


@workflow
async def _mapped(flow: Flow[None], steps: int, asks: bool = False) -> int:
    items = {n: {"n": n} for n in range(steps)}
    outcomes = await flow.map("charge", _approved_charge if asks else charge, items, concurrency=_CONCURRENCY)
    return [outcome.result for outcome in outcomes.values()].count(RECEIPT)


def _charge_the_prompt(request: ModelRequest) -> Any:
    return "done" if request.step else call("charge", n=int(request.messages[-1]["content"]))


_clerk = Agent(name="clerk", model=ScriptedModel(_charge_the_prompt), tools=[charge])


@workflow
async def _delegated(flow: Flow[None], steps: int) -> int:
    outcomes = await flow.map("clerk", _clerk, {n: str(n) for n in range(steps)}, concurrency=_CONCURRENCY)
    return [outcome.result for outcome in outcomes.values()].count("done")


def _run(trial: Trial, job: Workflow[int], charged: Iterable[int], **keywords: Any) -> None:
    with opened(trial) as journal, charging(charged), trial.timed(trial.size):
        result = job.run_sync(run_id="run", journal=journal, args={"steps": trial.size}, **keywords)
    expect(result.output, trial.size)


def sequence(trial: Trial) -> None:
    _run(trial, _in_turn, range(trial.size))


def mapped(trial: Trial) -> None:
    _run(trial, _mapped, range(trial.size))


def heard(trial: Trial) -> None:
    kinds: Counter[str] = Counter()

    def listen(event: Event) -> None:
        kinds[type(event).__name__] += 1

    _run(trial, _mapped, range(trial.size), on_event=listen)
    expect(kinds["CallFinished"], trial.size)


def equal_calls(trial: Trial) -> None:
    _run(trial, _all_equal, [0] * trial.size)


def agents(trial: Trial) -> None:
    _run(trial, _delegated, range(trial.size))


def in_a_worker(trial: Trial) -> None:
    """Each workflow has three steps, and all are started at once."""

    async def serve(journal: Journal) -> None:
        async with Worker(journal, [_in_turn]) as worker:

            async def request(n: int) -> None:
                handle = await worker.start(_in_turn, run_id=f"run-{n}", args={"steps": 3})
                expect((await handle.result()).output, 3)

            await asyncio.gather(*map(request, range(trial.size)))

    with opened(trial) as journal, charging([0, 1, 2] * trial.size), trial.timed(trial.size):
        asyncio.run(serve(journal))


def approvals(trial: Trial) -> None:
    """The pause, an answer to each question, and the resume."""
    args = {"steps": trial.size, "asks": True}
    with opened(trial) as journal, charging(range(trial.size)), trial.timed(trial.size):
        with charging([]), suppress(ApprovalRequiredError):
            _mapped.run_sync(run_id="run", journal=journal, args=args)
        while questions := journal.pending():
            for question in questions:
                journal.resolve(question.id, "approve")
        result = _mapped.run_sync(run_id="run", journal=journal, args=args)
    expect(result.output, trial.size)


CASES = [
    Case(f"workflow-{name}", work, (1000, 10_000), "steps", "step", memory=True)
    for name, work in [
        ("sequence", sequence),
        ("map", mapped),
        ("events", heard),
        ("equal", equal_calls),
        ("approvals", approvals),
    ]
] + [
    Case("workflow-agents", agents, (100, 1000), "agents", "agent", memory=True),
    Case("workflow-worker", in_a_worker, (100, 1000), "runs", "run", memory=True),
]
