"""Workflows: fixed steps around agents, as a plain async function."""

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any, Concatenate, Protocol, TypeVar, Unpack, overload

from durable_agent.checks import require
from durable_agent.engine import delegation
from durable_agent.engine.limits import Limits
from durable_agent.engine.runtime.threads import block_on
from durable_agent.engine.workflow.driver import WorkflowDriver
from durable_agent.engine.workflow.execution import Execution
from durable_agent.errors import InvalidInputError
from durable_agent.events import Event
from durable_agent.flow import Flow
from durable_agent.journal.transitions.runs import RunSpec
from durable_agent.keywords import WorkflowKeywords, workflow_spec
from durable_agent.records import Output, RunResult
from durable_agent.runnable import Runnable
from durable_agent.tools import given
from durable_agent.tools.definition import Options, Tool, is_async
from durable_agent.tools.given import ResultType
from durable_agent.tools.parameters import return_annotation

T = TypeVar("T")
_Function = Callable[Concatenate[Flow[Any], ...], Coroutine[Any, Any, T]]
_NO_LIMITS = Limits(max_steps=None)


class Workflow(Runnable[Output]):
    """What `@workflow` makes of a function. Only its name is journaled: its code may change between resumes."""

    name: str
    _driver: WorkflowDriver
    _keywords = WorkflowKeywords
    _settings = ("function", "limits")

    def __init__(self, function: _Function[Output], name: str | None = None, limits: Limits = _NO_LIMITS) -> None:
        is_function = callable(function) and is_async(function) and inspect.signature(function).parameters
        require(is_function, "A workflow", "an async function whose first parameter is its Flow", function)
        require(isinstance(limits, Limits), "limits", "a Limits, such as Limits(max_steps=100)", limits)
        functools.update_wrapper(self, function, updated=())
        self.function, self.limits = function, limits
        # What is left of the function once it has its flow is what a caller, or a model, must give.
        signature = Tool(functools.partial(function, None), Options(side_effect=False, name=name))  # type: ignore[arg-type]
        self.name, self.output_type = signature.name, return_annotation(function, signature.name)
        self._driver = WorkflowDriver(signature, self._call, ResultType.of(function, self.name), limits)

    async def run(self, **keywords: Unpack[WorkflowKeywords]) -> RunResult[Output]:
        """Start a run, resume it, or return its recorded result. Anything but a completed run raises."""
        return await self._run(keywords)

    def run_sync(self, **keywords: Unpack[WorkflowKeywords]) -> RunResult[Output]:
        """`run` for blocking code."""
        return block_on(self._run(keywords))

    def stream(self, **keywords: Unpack[WorkflowKeywords]) -> AsyncGenerator[Event, None]:
        """`run` as its events. What `run` would raise follows the last one."""
        return self._stream(keywords)

    def as_tool(self, description: str | None = None) -> Tool[..., Any]:
        """This workflow as a tool of an agent, under its name and with its parameters."""
        signature = self._driver.signature
        options = Options(side_effect=False, timeout=None, name=self.name, description=description)
        made = delegation.delegating(Tool(signature.function, options), self._driver, self._driver.prompt_for)
        made.recipe = self.as_tool, (description,)
        return made

    def __call__(self, *args: object, **kwargs: object) -> Any:
        raise InvalidInputError(
            f"{self.name} is a workflow, so calling it would record nothing. Use {self.name}.run(run_id=..., "
            f"journal=..., args=...), or inside another workflow flow.run(name, {self.name}, args=...)."
        )

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function has lost its name to the workflow, so the workflow is pickled by that name."""
        name: str = getattr(self, "__qualname__", "")
        is_named = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_named else (Workflow, (self.function, self.name, self.limits))

    def __repr__(self) -> str:
        return f"<workflow {self.name}>"

    def _spec(self, keywords: WorkflowKeywords) -> RunSpec:
        signature, args = self._driver.signature, keywords.get("args")
        can_start = args is not None or not signature.parameters.schema.get("required")
        prompt = (
            self._driver.prompt_for(given.arguments(signature, {} if args is None else args)[0]) if can_start else None
        )
        return workflow_spec(keywords, prompt, self.name, self._driver)

    async def _call(self, execution: Execution, values: dict[str, Any]) -> Any:
        flow, context = Flow(execution), functools.partial(execution.setting.context, 0)
        function = functools.partial(self.function, flow)
        output = await self._driver.signature.parameters.bind(function, values, context)()
        flow._check_all_awaited()
        return output


class _Decorator(Protocol):
    def __call__(self, function: _Function[T], /) -> Workflow[T]: ...


@overload
def workflow(function: _Function[T], /, *, name: str | None = None, limits: Limits = ...) -> Workflow[T]: ...
@overload
def workflow(*, name: str | None = None, limits: Limits = ...) -> _Decorator: ...
def workflow(function: Any = None, /, *, name: str | None = None, limits: Limits = _NO_LIMITS) -> Any:
    """Make an async function a workflow. It runs from the top at each resume, and its recorded steps are replayed.

    Its first parameter is a `Flow`. `limits` are for its steps and all of its agents together.
    """
    decorate = functools.partial(Workflow, name=name, limits=limits)
    return decorate if function is None else decorate(function)
