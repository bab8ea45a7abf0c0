"""The deps and the retry policy that a `Worker` or a Celery task supplies in place of a run's original caller."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from durable_agent.checks import require
from durable_agent.engine.ownership import Standing
from durable_agent.engine.runtime.invoke import call_hook
from durable_agent.journal.queries import lookups
from durable_agent.records import RunInfo
from durable_agent.tools.definition import takes
from durable_agent.tools.retry import Retry
from durable_agent.worker.reader import Reader


@dataclass(frozen=True, slots=True)
class Provisions:
    """The `deps` and `retry` arguments of a `Worker` or a Celery task."""

    deps: Callable[[RunInfo], Any] | None
    retry: Retry

    def __post_init__(self) -> None:
        require(self.deps is None or takes(self.deps, 1), "deps", "fn(run), such as lambda run: clients", self.deps)
        require(isinstance(self.retry, Retry), "retry", "a Retry", self.retry)

    def standing(self, read: Reader, run_id: str) -> Standing:
        """Return the settings for executing one run. They never wait for a busy run, since its owner will finish it."""
        return Standing(partial(self._open_deps, read, run_id), busy_timeout=0, retry=self.retry)

    @asynccontextmanager
    async def _open_deps(self, read: Reader, run_id: str) -> AsyncIterator[Any]:
        given = await call_hook(self.deps, None, await read(lookups.run, run_id, ...)) if self.deps else None
        deps = _decorated(given)
        async with AsyncExitStack() as stack:
            # Only a generator's context is entered. A shared client may be a context manager too, and must stay open.
            if inspect.isasyncgen(getattr(deps, "gen", None)):
                deps = await stack.enter_async_context(deps)
            elif inspect.isgenerator(getattr(deps, "gen", None)):
                deps = stack.enter_context(deps)
            yield deps


def _decorated(deps: Any) -> Any:
    """Turn a bare generator, which is how FastAPI's dependencies are written, into a context manager."""
    if inspect.isasyncgen(deps):
        return asynccontextmanager(lambda: deps)()
    return contextmanager(lambda: deps)() if inspect.isgenerator(deps) else deps
