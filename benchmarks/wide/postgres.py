"""PostgreSQL on loopback with fsync on, beside DBOS on the same server."""

import asyncio
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from benchmarks.peers.world import ANSWER, World, receipt
from benchmarks.wide import calling, upkeep
from benchmarks.wide.measuring import Case, Trial, expect
from benchmarks.wide.workload import charge, charging, opened
from tests.support import servers

_STEPS = 10


@contextmanager
def serving() -> Iterator[str]:
    if not servers.postgres_programs():
        raise SystemExit("The postgres cases need PostgreSQL. Install it, for example with: apt-get install postgresql")
    with servers.postgres(durable=True) as server:
        yield server.url


def _new_schema() -> str:
    return f"bench_{uuid.uuid4().hex}"


def one_run(trial: Trial) -> None:
    calling.one_run(charge, trial, f"{trial.url}?schema={_new_schema()}")


def many_runs(trial: Trial) -> None:
    with opened(trial, f"{trial.url}?schema={_new_schema()}") as journal:  # noqa: SIM117
        with charging([*range(_STEPS)] * trial.size), trial.timed(_STEPS * trial.size):
            asyncio.run(upkeep.at_once(trial.size, _STEPS, journal))


def _on_dbos(trial: Trial, runs: int, steps: int) -> None:
    from benchmarks.peers import on_dbos

    class OnPostgres(on_dbos.System):
        def database(self, path: str) -> Any:
            return {"system_database_url": path, "dbos_system_schema": _new_schema()}

    world, orders = World(steps), [f"order-{n}" for n in range(runs)]
    with closing(OnPostgres(trial.url, "default", world)) as system:
        system.run(["first"])
        world.charges.clear()
        with trial.timed(runs * steps):
            expect(system.run(orders), [ANSWER] * runs)
        expect(sorted(world.charges), sorted((order, n) for order in orders for n in range(steps)))
        expect(system.recorded(orders[-1]), [receipt(orders[-1], n) for n in range(steps)])


def one_dbos_run(trial: Trial) -> None:
    _on_dbos(trial, 1, trial.size)


def many_dbos_runs(trial: Trial) -> None:
    _on_dbos(trial, trial.size, _STEPS)


_RUN = Case("postgres-run", one_run, (20, 200), "steps", "step", server="postgres")
_LOAD = Case("postgres-load", many_runs, (10, 100), "runs", "step", server="postgres")
CASES = [
    _RUN,
    _RUN._replace(name="postgres-run/dbos", work=one_dbos_run, peer_of=_RUN.name),
    _LOAD,
    _LOAD._replace(name="postgres-load/dbos", work=many_dbos_runs, peer_of=_LOAD.name),
]
