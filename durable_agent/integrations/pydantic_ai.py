"""The guard for the tools of a Pydantic AI agent. `guard.py` explains how guards work."""

import copy
import json
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

try:
    from pydantic_ai import RunContext
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
    from pydantic_ai.messages import ModelResponse, ToolCallPart, ToolReturn, ToolReturnPart
    from pydantic_ai.output import OutputContext
    from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset
except ImportError as error:
    raise ImportError("This guard needs Pydantic AI: pip install 'durable-agent[pydantic-ai]'") from error

from durable_agent.errors import InvalidInputError, NotAppliedError, ToolTimeout
from durable_agent.integrations.guard import ForeignCall, Guard, GuardKeywords, guarded_call
from durable_agent.integrations.guard_arguments import ForeignParameters, Json, Validator
from durable_agent.integrations.guard_history import History, form_of
from durable_agent.integrations.guard_replay import Execution
from durable_agent.tools.arguments import read_arguments
from durable_agent.tools.defaults import digest

__all__ = ["GuardCapability", "guarded_call"]

_asked: ContextVar[ToolCallPart] = ContextVar("asked")
_enclosing: ContextVar[Execution | None] = ContextVar("enclosing", default=None)


class GuardCapability(AbstractCapability[Any]):
    """A capability for `Agent(capabilities=[...])` that journals tool calls, so that a side effect runs at most once.

    When a call needs a person, the agent's run raises `RunPausedError`. Answer the question and run the agent again
    under the same `work_id`. The methods are hooks that Pydantic AI calls.

    Args:
        journal: A `Journal`, or the path or URL of one.
        work_id: The id of one request, which must be the same after a crash, or a function of the `RunContext` that
            returns it.
        tenant: The tenant, or a function of the `RunContext` that returns it.
        options: The options of `tool()`, by tool name. Every tool is guarded unless it has `{"side_effect": False}`.
    """

    def __init__(self, **keywords: Unpack[GuardKeywords]) -> None:
        self._guard = Guard(keywords)
        self._execution = Execution()

    @classmethod
    def get_serialization_name(cls) -> None:
        """Return None, which tells Pydantic AI that this capability cannot be built from an agent spec."""
        return None  # noqa: RET501 - the None is the answer

    async def for_run(self, ctx: RunContext[Any]) -> "GuardCapability":
        """Return a copy of the capability for one run of the agent.

        An agent that a tool runs joins the enclosing execution, so that delegating twice is not taken for a restart
        after a crash.
        """
        own = copy.copy(self)
        own._execution = _enclosing.get() or Execution()
        return own

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        """Return the toolset wrapped so that its calls go through the guard."""
        return _GuardedToolset(toolset, self._guard, self._execution)

    async def wrap_tool_execute(self, ctx: RunContext[Any], *, call: ToolCallPart, **rest: Any) -> Any:
        """Make the model's own call and the current execution known to the guard while the tool runs."""
        # Only this hook sees what the model sent. But it encloses the error hooks, which can turn a failure into
        # a result, so the guard itself wraps the toolset.
        asked, enclosing = _asked.set(call), _enclosing.set(self._execution)
        try:
            return await rest["handler"](rest["args"])
        finally:
            _asked.reset(asked)
            _enclosing.reset(enclosing)

    async def before_output_process(self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any) -> Any:
        """Raise `InvalidInputError` before an output function runs, unless `options` declare it a read.

        Such a function returns live objects and runs on partial output too, so it cannot be replayed.
        """
        name = output_context.function_name or "output"
        if output_context.has_function and self._guard.covers(name):
            raise InvalidInputError(
                f"The output function {name!r} cannot be guarded, and would run again after a crash, so it was not "
                f"run. If it has a side effect, make it a tool. If not, say so: options={{{name!r}: "
                "{'side_effect': False}}."
            )
        return output


@dataclass
class _Witness:
    """A wrapper for a tool's validator that keeps a digest of each value that it makes.

    The guard uses them to notice a hook's changes. Validating again would not do, since a generated value differs.
    """

    validator: Any
    made: set[tuple[str, str, str]] = field(default_factory=set)

    def validate_json(self, input: Any, **options: Any) -> Any:
        return self._noted(form_of(input), self.validator.validate_json(input, **options))

    def validate_python(self, input: Any, **options: Any) -> Any:
        return self._noted(form_of(input), self.validator.validate_python(input, **options))

    def _noted(self, meaning: str, values: Json) -> Json:
        self.made.update((meaning, name, digest(value)) for name, value in values.items())
        return values

    def changed(self, ready: Json, fresh: Json, sent: Any) -> set[str]:
        """Return the names in `ready`, the tool's arguments, that differ from what the validator made of `sent`."""
        meaning = form_of(sent)
        self._noted(meaning, fresh)  # An object that a validator looks up may since have been changed by another call.
        return (fresh.keys() ^ ready.keys()) | {n for n in ready if (meaning, n, digest(ready[n])) not in self.made}


@dataclass
class _GuardedToolset(WrapperToolset[Any]):
    guard: Guard
    execution: Execution

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        leaves: list[AbstractToolset[Any]] = []
        self.apply(leaves.append)
        fixed = [leaf for leaf in leaves if isinstance(leaf, FunctionToolset)]
        if len(fixed) == len(leaves):  # Any other kind of toolset may have more tools later.
            # A read may be an output function, which is not among the tools.
            self.guard.check_names({*tools, *(name for leaf in fixed for name in leaf.tools)}, reads=False)
        return {name: _witnessed(tool) if self.guard.covers(name) else tool for name, tool in tools.items()}

    async def call_tool(self, name: str, tool_args: Json, ctx: RunContext[Any], tool: ToolsetTool[Any]) -> Any:
        if not self.guard.covers(name):
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        witness = tool.args_validator if isinstance(tool.args_validator, _Witness) else _Witness(tool.args_validator)
        tool = replace(tool, args_validator=witness.validator)
        schema, (function, only) = tool.tool_def.parameters_json_schema, _function_of(tool)

        def validate(text: str) -> Any:
            return witness.validator.validate_json(text, context=ctx.validation_context)

        async def invoke(other: Json | None) -> Any:
            args = tool_args if other is None else validate(json.dumps(other))
            try:
                return await self.wrapped.call_tool(name, args, ctx, tool)
            except ModelRetry as retry:
                if isinstance(retry.__context__, TimeoutError):  # This is how the framework reports its own deadline.
                    raise ToolTimeout("The attempt timed out.") from retry
                raise

        if _accepts_anything(witness.validator):
            parameters = ForeignParameters.unchecked(schema)
        elif only:
            parameters = ForeignParameters(schema, lambda text: validate(text)[only], whole=True)
        else:
            parameters = ForeignParameters(schema, validate)
        asked, history = _asked.get(), _history(ctx)
        history.as_recorded = lambda args: _unwrapped(args, schema, validate)
        about = asked.args, asked.tool_call_id, self.execution, history
        call = ForeignCall(name, function, parameters, *about, ctx, invoke)
        call.changed = lambda text: witness.changed(tool_args, validate(text), asked.args)
        call.record = lambda value: value.return_value if isinstance(value, ToolReturn) else value
        call.signals = (ApprovalRequired, CallDeferred, ModelRetry, ToolFailed)
        call.defaults = {"errors": {ApprovalRequired: NotAppliedError}}
        reply = await self.guard.run(call)
        if reply.failed:
            raise ToolFailed(reply.value)
        return reply.value


def _history(ctx: RunContext[Any]) -> History:
    history = History((ctx.run_id, ctx.run_step))
    for message in ctx.messages:
        if isinstance(message, ModelResponse):
            history.replied()
        for part in message.parts:
            if isinstance(part, ToolCallPart):
                history.asked(part.tool_call_id, part.tool_name, part.args)
            elif isinstance(part, ToolReturnPart):
                history.answered(part.tool_call_id, failed=part.outcome != "success")
    return history


def _witnessed(tool: ToolsetTool[Any]) -> ToolsetTool[Any]:
    """Return the tool with its validator wrapped in a `_Witness`.

    A validator that accepts anything is left alone: it generates nothing, and the framework recognises an MCP tool by
    it.
    """
    validator = tool.args_validator
    return tool if _accepts_anything(validator) else replace(tool, args_validator=_Witness(validator))


def _accepts_anything(validator: Any) -> bool:
    """Return True if the validator checks nothing. The framework may have wrapped pydantic's validator in its own."""
    return getattr(getattr(validator, "validator", validator), "title", None) == "any"


def _function_of(tool: Any) -> tuple[Callable[..., Any] | None, str | None]:
    """Return the user's function, and the name of its only parameter if the model sees that one's fields instead."""
    while hasattr(tool, "source_tool"):  # Each combination of toolsets adds a layer.
        tool = tool.source_tool
    described = getattr(getattr(tool, "call_func", None), "__self__", None)
    return getattr(described, "function", None), getattr(described, "single_arg_name", None)


def _unwrapped(args: Any, schema: Json, validate: Validator) -> Any:
    """Return the arguments without an outer object that is named after the tool's only parameter.

    The framework accepts that parameter's fields both with and without such an object.
    """
    sent = json.loads(read_arguments(args)[0])
    if len(sent) == 1 and sent.keys().isdisjoint(schema.get("properties", ())):
        [inner] = sent.values()
        with suppress(Exception):
            if isinstance(inner, dict) and validate(json.dumps(inner)).keys() == sent.keys():
                return inner
    return args
