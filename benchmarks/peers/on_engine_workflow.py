"""A workflow of this engine, with default settings. The variant is the kind of tool: async or sync."""

from typing import Any

from benchmarks.peers import on_engine
from benchmarks.peers.world import CONCURRENCY, World
from durable_agent import Flow, tool, workflow


class System(on_engine.System):
    def __init__(self, variant: str, world: World) -> None:
        async def step_async(order: str, n: int) -> str:
            return world.step(order, n)

        def step_sync(order: str, n: int) -> str:
            return world.step(order, n)

        function: Any = step_async if variant == "async" else step_sync
        step = tool(function, name="charge", side_effect=world.shape != "reads")

        async def in_turn(flow: Flow[None], order: str) -> str:
            return world.finish(order, [await flow.call(f"step-{n}", step, order, n) for n in range(world.steps)])

        async def together(flow: Flow[None], order: str) -> str:
            items = {n: {"order": order, "n": n} for n in range(world.steps)}
            outcomes = await flow.map("step", step, items, concurrency=CONCURRENCY)
            return world.finish(order, [outcome.result for outcome in outcomes.values()])

        self._workflow = workflow(together if world.shape == "map" else in_turn)

    async def _run(self, order: str) -> str:
        return (await self._workflow.run(run_id=order, journal=self._journal, args={"order": order})).output
