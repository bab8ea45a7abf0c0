"""Replaying recorded runs with the script that made them. 1,000 runs are to take under 10 s, so under 10 ms each."""

import asyncio
import json
import subprocess
import sys
from functools import partial
from typing import Any

from benchmarks.wide import postgres, upkeep
from benchmarks.wide.measuring import Case, Trial, expect
from benchmarks.wide.workload import charge, charging, job, opened
from durable_agent import Agent, Journal, ModelRequest
from durable_agent.testing import ScriptedModel, call

_STEPS = 3


def _agent(steps: int) -> Agent:
    return Agent(**{name: value for name, value in job(steps).items() if name != "prompt"})


AGENT = _agent(_STEPS)


def _location(trial: Trial) -> str:
    return f"{trial.url}?schema={postgres.new_schema()}" if trial.url else trial.path


async def _in_turn(agent: Agent, run_ids: list[str], journal: Journal) -> None:
    for run_id in run_ids:
        expect((await agent.replay(run_id=run_id, journal=journal)).verdict, "same")


def many_runs(trial: Trial) -> None:
    with opened(trial, _location(trial)) as journal:
        asyncio.run(upkeep.at_once(trial.size, _STEPS, journal))
        with charging([]), trial.timed(trial.size):
            asyncio.run(_in_turn(AGENT, [f"run-{n}" for n in range(trial.size)], journal))


def command_line(trial: Trial) -> None:
    """As a whole process, with its start."""
    with opened(trial, location := _location(trial)) as journal:
        asyncio.run(upkeep.at_once(trial.size, _STEPS, journal))
    command = [sys.executable, "-m", "durable_agent", "replay", "--app", f"{__name__}:AGENT", "--journal", location]
    with trial.timed(trial.size, upkeep.children_cpu):
        report = subprocess.run([*command, "--json"], capture_output=True, check=True).stdout
    expect(json.loads(report)["totals"]["same"], trial.size)


def long_run(trial: Trial) -> None:
    agent = _agent(trial.size)
    with opened(trial) as journal:
        agent.run_sync(run_id="run", journal=journal, prompt="Go.")
        with charging([]), trial.timed(trial.size):
            asyncio.run(_in_turn(agent, ["run"], journal))


def long_thread(trial: Trial) -> None:
    """Its last turn, which is sent all the earlier ones."""

    def script(request: ModelRequest) -> Any:
        return "done" if request.step else call("charge", n=len(request.messages))

    agent = Agent(model=ScriptedModel(script), tools=[charge])
    with opened(trial) as journal:
        for n in range(trial.size):
            agent.run_sync(run_id=f"run-{n}", journal=journal, thread_id="chat", prompt="Go.")
        with charging([]), trial.timed(trial.size):
            asyncio.run(_in_turn(agent, [f"run-{trial.size - 1}"], journal))


_of_runs = partial(Case, sizes=(100, 1000), of="runs", per="run")
CASES = [
    _of_runs("replay-runs", many_runs, memory=True),
    _of_runs("replay-cli", command_line),
    _of_runs("replay-postgres-runs", many_runs, server="postgres"),
    _of_runs("replay-postgres-cli", command_line, server="postgres"),
    Case("replay-run", long_run, (200, 2000), "steps", "step", memory=True),
    Case("replay-thread", long_thread, (50, 500), "turns", "turn", memory=True),
]
