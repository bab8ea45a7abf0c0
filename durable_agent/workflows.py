"""`@workflow`: fixed steps around tools and agents, written as a plain async function."""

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
    """An async function whose steps are journaled. Make one with `@workflow`, and start it with `run`.

    A run is bound only to the workflow's name: its code may change between resumes.
    """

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
        # The parameters after the flow are the ones that a caller, or a model, must give.
        signature = Tool(functools.partial(function, None), Options(side_effect=False, name=name))  # type: ignore[arg-type]
        self.name, self.output_type = signature.name, return_annotation(function, signature.name)
        self._driver = WorkflowDriver(signature, self._call, ResultType.of(function, self.name), limits)

    async def run(self, **keywords: Unpack[WorkflowKeywords]) -> RunResult[Output]:
        """Start the run named `run_id`, resume it, or return its recorded result if it has completed.

        `run_id` and `journal` are required. `args` is a dict of the function's arguments, which a resume does not need.

        Anything but a completed run raises: `RunPausedError` if a step waits for a person or for an event,
        `CodeChangedError` if the function does not match its recorded steps, or whatever the function itself raises.
        Call again with the same `run_id` to continue.
        """
        return await self._run(keywords)

    def run_sync(self, **keywords: Unpack[WorkflowKeywords]) -> RunResult[Output]:
        """Do what `run` does, from blocking code."""
        return block_on(self._run(keywords))

    def stream(self, **keywords: Unpack[WorkflowKeywords]) -> AsyncGenerator[Event, None]:
        """Do what `run` does, and yield the run's events. Whatever `run` would raise is raised after the last one."""
        return self._stream(keywords)

    def as_tool(self, description: str | None = None) -> Tool[..., Any]:
        """Return this workflow as a tool for an agent, with the workflow's name and parameters.

        Each call is a child run. The model is shown `description`, or by default the function's docstring.
        """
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
        """Pickle the workflow by name if it has taken its function's name, as it does under the decorator."""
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
    """Turn an async function into a `Workflow`. Use it as `@workflow` or `@workflow(name=..., limits=...)`.

    The function's first parameter is a `Flow`, with which it makes its steps. Each resume runs the function from the
    top, and a step that has already ended returns its recorded result. So do everything with a side effect in a step.

    `name` is journaled with each run, and defaults to the function's name. `limits` apply to the workflow's steps and
    all of its agents together.
    """
    decorate = functools.partial(Workflow, name=name, limits=limits)
    return decorate if function is None else decorate(function)
