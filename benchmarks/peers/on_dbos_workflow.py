"""A DBOS workflow, with the settings of on_dbos.py.

A sequence is a sync workflow, which is faster than an async one. Concurrent steps are async steps under
`asyncio.gather`, which is faster than a queue, where each would be a workflow of its own. DBOS numbers steps as they
start, so they are started in batches: behind a semaphore their order could differ on a replay.
"""

import asyncio
import threading

from dbos import DBOS, SetWorkflowID

from benchmarks.peers import on_dbos
from benchmarks.peers.world import CONCURRENCY, World


class System(on_dbos.System):
    def __init__(self, variant: str, world: World) -> None:
        self._is_tuned = variant == "best"
        self._entered = threading.Event()
        self._is_concurrent = world.shape == "map"

        @DBOS.step(name="step")
        def step(order: str, n: int) -> str:
            return world.step(order, n)

        @DBOS.step(name="step_async")
        async def step_async(order: str, n: int) -> str:
            return world.step(order, n)

        @DBOS.workflow(name="in_turn")
        def in_turn(order: str) -> str:
            self._entered.set()
            return world.finish(order, [step(order, n) for n in range(world.steps)])

        @DBOS.workflow(name="together")
        async def together(order: str) -> str:
            results: list[str] = []
            for first in range(0, world.steps, CONCURRENCY):
                batch = range(world.steps)[first : first + CONCURRENCY]
                results += await asyncio.gather(*(step_async(order, n) for n in batch))
            return world.finish(order, results)

        self._in_turn, self._together = in_turn, together

    def _run(self, order: str) -> str:
        with SetWorkflowID(order):
            return asyncio.run(self._together(order)) if self._is_concurrent else self._in_turn(order)

    def recorded(self, order: str) -> list[str]:
        return [step["output"] for step in DBOS.list_workflow_steps(order)]
