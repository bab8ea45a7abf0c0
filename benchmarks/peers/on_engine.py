"""This engine, with default settings apart from `max_steps`. The variant is the kind of tool: async or sync."""

import asyncio

from benchmarks.peers.world import ANSWER, World, expect_postgres_syncs, expect_sqlite_syncs, is_postgres
from durable_agent import (
    Agent,
    ApprovalRequiredError,
    Journal,
    Limits,
    ModelRequest,
    Reply,
    SideEffectRetryBlockedError,
    ToolCall,
    tool,
)
from durable_agent.journal.storage.batch import afterwards


class Script:
    def __init__(self, world: World) -> None:
        self._world = world

    async def complete(self, request: ModelRequest) -> Reply:
        if args := self._world.plan(request.messages[0]["content"], request.step):
            return Reply(calls=[ToolCall("charge", args, f"call_{request.step}")])
        return Reply(ANSWER)


class System:
    def __init__(self, variant: str, world: World) -> None:
        async def charge_async(order: str, n: int) -> str:
            return world.charge(order, n)

        def charge_sync(order: str, n: int) -> str:
            return world.charge(order, n)

        charge = tool(charge_async if variant == "async" else charge_sync, name="charge")
        self._thread_id = "chat" if world.mishap == "reword" else None
        self._agent = Agent(model=Script(world), tools=[charge], limits=Limits(max_steps=None))

    def open(self, location: str) -> None:
        self._location = location
        self._journal = Journal(location)
        self._loop = asyncio.Runner()

    def run(self, orders: list[str]) -> list[str]:
        async def together() -> list[str]:
            return await asyncio.gather(*map(self._run, orders))

        return self._loop.run(together())

    def resume(self, order: str) -> str:
        return self._loop.run(self._run(order))

    def fork(self, order: str) -> str:
        return self._loop.run(self._run(order, self._journal.fork(order, 1, "fork").run_id))

    def next_turn(self, order: str) -> str:
        return self._loop.run(self._run(order, "next"))

    async def _run(self, order: str, run_id: str | None = None) -> str:
        try:
            running = self._agent.run(
                run_id=run_id or order, journal=self._journal, prompt=order, thread_id=self._thread_id
            )
            return (await running).output
        except (ApprovalRequiredError, SideEffectRetryBlockedError):
            return "asks a person"

    def recorded(self, order: str) -> list[str]:
        return [entry.content or "" for entry in self._journal.timeline(order) if entry.kind == "tool"]

    def check_syncs(self) -> None:
        if is_postgres(self._location):
            expect_postgres_syncs(self._first_value)
        else:
            expect_sqlite_syncs(self.pragma)

    def _first_value(self, sql: str) -> object:
        return self._journal._store.write(lambda tx: afterwards(lambda db: db.one(sql)))[0]

    def pragma(self, name: str) -> object:
        # No public method runs SQL on the connection that writes.
        return self._journal._store.maintain(lambda db: db.one(f"PRAGMA {name}"))[0]

    def close(self) -> None:
        self._loop.close()
        self._journal.close()
