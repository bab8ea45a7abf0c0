"""The guarantee for the function tools of the OpenAI Agents SDK."""

import copy
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Unpack

try:
    from agents import AgentsException, FunctionTool, Tool
    from agents.function_schema import function_schema
    from agents.tool import maybe_invoke_function_tool_failure_error_function, set_function_tool_failure_error_function
    from agents.tool_context import ToolContext
    from agents.util._approvals import evaluate_function_tool_approval
except ImportError as error:
    raise ImportError("This guard needs the OpenAI Agents SDK: pip install 'durable-agent[openai-agents]'") from error

from durable_agent.errors import InvalidInputError, JournalError, RunPausedError
from durable_agent.integrations.guard import ForeignCall, Guard, GuardKeywords, escaping_as, guarded_call
from durable_agent.integrations.guard_arguments import ForeignParameters, Json
from durable_agent.tools.json_schema import SchemaParameters

__all__ = ["guard_tools", "guarded_call"]


def guard_tools(tools: Sequence[Tool], **keywords: Unpack[GuardKeywords]) -> list[Tool]:
    """Guarded copies, for `Agent(tools=...)`. Functions given as `work_id` and `tenant` get the SDK's `ToolContext`."""
    guard = Guard(keywords)
    names = [getattr(tool, "qualified_name", None) or getattr(tool, "name", repr(tool)) for tool in tools]
    guard.check_names(names)
    return [
        _guarded(guard, tool, name) if guard.covers(name) else _read(tool)
        for name, tool in zip(names, tools, strict=True)
    ]


def _read(tool: Tool) -> Tool:
    """A read may hold guarded calls, as an agent does. The SDK would show their pause to the model as a failure."""
    if not isinstance(tool, FunctionTool):
        return tool

    async def on_failure(context: Any, error: Exception) -> str | None:
        if isinstance(error, RunPausedError | JournalError):
            with escaping_as(AgentsException):
                raise error
        return await maybe_invoke_function_tool_failure_error_function(function_tool=tool, context=context, error=error)

    return set_function_tool_failure_error_function(copy.copy(tool), on_failure)


def _guarded(guard: Guard, tool: Tool, name: str) -> FunctionTool:
    if not isinstance(tool, FunctionTool):
        raise InvalidInputError(
            f"{name} is not a FunctionTool, so it cannot be guarded. Use @function_tool, or give it to the agent apart."
        )
    # By default the SDK turns an exception into a string, which would be recorded as the result.
    inner = set_function_tool_failure_error_function(copy.copy(tool), None)
    parameters = _parameters(tool)

    async def on_invoke_tool(context: ToolContext[Any], arguments: str) -> Any:
        async def invoke(other: Json | None) -> Any:
            return await inner.on_invoke_tool(context, arguments if other is None else json.dumps(other))

        call = ForeignCall(name, parameters(), arguments, context, invoke)
        if inner.timeout_seconds is not None:
            call.defaults = {"timeout": inner.timeout_seconds}
        with escaping_as(AgentsException):
            return (await guard.run(call)).value

    async def needs_approval(context: Any, args: Json, call_id: str) -> bool:
        # The SDK also asks when validation would change the arguments, but only for an invoker of its own.
        return (await evaluate_function_tool_approval(inner, context, json.dumps(args), call_id)).outcome != "invoke"

    guarded = copy.copy(inner)
    if callable(inner.needs_approval):
        guarded.needs_approval = needs_approval
    guarded.on_invoke_tool = on_invoke_tool
    # The SDK would tell the model of a timeout, which is a doubt. The guard keeps the deadline instead.
    guarded.timeout_seconds = None
    return guarded


def _parameters(tool: FunctionTool) -> Callable[[], ForeignParameters]:
    """Each call makes its own, since they remember what they have read."""
    schema, function = tool.params_json_schema, getattr(tool, "__wrapped__", None)
    if function is None:
        return partial(ForeignParameters, schema, SchemaParameters(schema, tool.name, ()).validate)
    read = function_schema(function, name_override=tool.name, use_docstring_info=False, strict_json_schema=False)
    model = read.params_pydantic_model
    return partial(ForeignParameters, schema, lambda text: model(**json.loads(text)), model.__pydantic_core_schema__)
