"""How this engine's cost grows on PostgreSQL, with fsync on and 1 ms away. `make bench` compares it with DBOS."""

import asyncio
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.wide import calling, upkeep
from benchmarks.wide.measuring import Case, Trial
from benchmarks.wide.workload import charge, charging, opened
from tests.support import delay, servers

_STEPS = 10


@contextmanager
def serving() -> Iterator[str]:
    if not servers.postgres_programs():
        raise SystemExit("The postgres cases need PostgreSQL. Install it, for example with: apt-get install postgresql")
    with servers.postgres(durable=True) as server, delay.delayed(server.port) as port:
        yield server.url_through(port)


def new_schema() -> str:
    return f"bench_{uuid.uuid4().hex}"


def one_run(trial: Trial) -> None:
    calling.one_run(charge, trial, f"{trial.url}?schema={new_schema()}")


def many_runs(trial: Trial) -> None:
    with opened(trial, f"{trial.url}?schema={new_schema()}") as journal:  # noqa: SIM117
        with charging([*range(_STEPS)] * trial.size), trial.timed(_STEPS * trial.size):
            asyncio.run(upkeep.at_once(trial.size, _STEPS, journal))


CASES = [
    Case("postgres-run", one_run, (20, 200), "steps", "step", server="postgres"),
    Case("postgres-load", many_runs, (10, 100), "runs", "step", server="postgres"),
]
