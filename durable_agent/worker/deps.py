"""The `deps` of a run that its caller is not there to give."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from durable_agent.engine.invoke import call_hook
from durable_agent.journal import queries
from durable_agent.journal.store import Store
from durable_agent.records import RunInfo
from durable_agent.worker.reader import Reader


@asynccontextmanager
async def open_deps(
    store: Store, factory: Callable[[RunInfo], Any] | None, run_id: str, read: Reader | None = None
) -> AsyncIterator[Any]:
    async with AsyncExitStack() as stack:
        deps: Any = None
        if factory:
            deps = await call_hook(factory, None, await (read or Reader(store))(queries.run, run_id, ...))
        # Only a generator's context is entered. A shared client may be a context manager too, and must stay open.
        if inspect.isasyncgen(getattr(deps, "gen", None)):
            deps = await stack.enter_async_context(deps)
        elif inspect.isgenerator(getattr(deps, "gen", None)):
            deps = stack.enter_context(deps)
        yield deps
