"""The guard for the function tools of the OpenAI Agents SDK. `guard.py` explains how guards work."""

import copy
import inspect
import json
import weakref
from collections.abc import Sequence
from itertools import accumulate
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, Unpack, cast, get_args, get_origin

from pydantic import BaseModel

try:
    from agents import AgentsException, FunctionTool, Tool
    from agents.function_schema import function_schema
    from agents.tool import maybe_invoke_function_tool_failure_error_function, set_function_tool_failure_error_function
    from agents.tool_context import ToolContext
except ImportError as error:
    raise ImportError("This guard needs the OpenAI Agents SDK: pip install 'durable-agent[openai-agents]'") from error

from durable_agent.errors import InvalidInputError, JournalError, RunPausedError
from durable_agent.integrations.guard import ForeignCall, Guard, GuardKeywords, escaping_as, guarded_call
from durable_agent.integrations.guard_arguments import ForeignParameters, Json
from durable_agent.integrations.guard_history import History
from durable_agent.integrations.guard_replay import Execution

__all__ = ["guard_tools", "guarded_call"]

_JSON_TYPES = (NoneType, bool, int, float, str, list, dict)

_executions: dict[int, Execution] = {}


def guard_tools(tools: Sequence[Tool], **keywords: Unpack[GuardKeywords]) -> list[Tool]:
    """Return copies of the tools, for `Agent(tools=...)`, that journal their calls and run a side effect at most once.

    When a call needs a person, the SDK's run raises `RunPausedError`. Answer the question and run the agent again under
    the same `work_id`.

    Args:
        journal: A `Journal`, or the path or URL of one.
        work_id: The id of one request, which must be the same after a crash, or a function of the SDK's `ToolContext`
            that returns it.
        tenant: The tenant, or a function of the SDK's `ToolContext` that returns it.
        options: The options of `tool()`, by tool name. Every tool is guarded unless it has `{"side_effect": False}`.

    Raises:
        InvalidInputError: A keyword is not valid, `options` names an unknown tool, or a tool to be guarded is not a
            `FunctionTool`.
    """
    guard = Guard(keywords)
    names = [getattr(tool, "qualified_name", None) or getattr(tool, "name", repr(tool)) for tool in tools]
    guard.check_names(names)
    return [
        _guarded(guard, tool, name) if guard.covers(name) else _read(tool)
        for name, tool in zip(names, tools, strict=True)
    ]


def _read(tool: Tool) -> Tool:
    """Return a read tool that lets a pause or a journal error through.

    A read may make guarded calls, as an agent used as a tool does, and the SDK would show their pause to the model as a
    failure.
    """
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
    model = _model_of(tool)
    parameters, function = _parameters(tool, model), getattr(tool, "__wrapped__", None) or tool.on_invoke_tool

    async def on_invoke_tool(context: ToolContext[Any], arguments: str) -> Any:
        async def invoke(other: Json | None) -> Any:
            return await inner.on_invoke_tool(context, arguments if other is None else json.dumps(other))

        execution = _execution(context)
        asked = context.tool_call_id, execution, _history(context, execution)
        call = ForeignCall(name, function, parameters, arguments, *asked, context, invoke)
        if inner.timeout_seconds is not None:
            call.defaults = {"timeout": inner.timeout_seconds}
        with escaping_as(AgentsException):
            return (await guard.run(call)).value

    async def needs_approval(context: Any, args: Json, call_id: str) -> bool:
        # The SDK asks for approval whenever validation would change the arguments that its policy sees. It does so only
        # for its own invoker, which the guard replaces, so the check is repeated here.
        if model and not _arrives_unchanged(model, args):
            return True
        needs = cast(Any, inner.needs_approval)(context, args, call_id)
        return bool(await needs if inspect.isawaitable(needs) else needs)

    guarded = copy.copy(inner)
    if callable(inner.needs_approval):
        guarded.needs_approval = needs_approval
    guarded.on_invoke_tool = on_invoke_tool
    # The SDK would tell the model of a timeout, which is a doubt. The guard keeps the deadline instead.
    guarded.timeout_seconds = None
    return guarded


def _execution(context: ToolContext[Any]) -> Execution:
    """Return the execution that a call belongs to.

    The SDK gives a run no id, but each run has one `Usage` object, which it shares with the agents that are its tools.
    """
    key = id(context.usage)
    if key not in _executions:
        weakref.finalize(context.usage, _executions.pop, key, None)
    return _executions.setdefault(key, Execution())


def _history(context: ToolContext[Any], execution: Execution) -> History:
    # A model that counts no requests leaves only this to go by: the calls of a reply all start before one ends.
    reply = context.usage.requests or sum(len(progress.ended) for progress in execution.works.values())
    history = History(reply, omits_this_execution=True)
    # A run that is resumed from a `RunState` shows none of its earlier calls, but has the usage of their replies.
    if entries := context.usage.request_usage_entries:
        read, written = accumulate(e.input_tokens for e in entries), accumulate(e.output_tokens for e in entries)
        *history.earlier_progress, history.progress = map("{}/{}".format, read, written)
    for item in cast(list[Json], context.turn_input):
        if item.get("type") == "function_call":
            name = ".".join(filter(None, (item.get("namespace"), item["name"])))
            history.asked(item["call_id"], name, item["arguments"])
        elif item.get("type") == "function_call_output":
            history.answered(item["call_id"], failed=item.get("status") == "incomplete")
    return history


def _model_of(tool: FunctionTool) -> type[BaseModel] | None:
    """Return the model with which the SDK validates the arguments, or None if the tool was not made from a function."""
    function = getattr(tool, "__wrapped__", None)
    if function is None:
        return None
    read = function_schema(function, name_override=tool.name, use_docstring_info=False, strict_json_schema=False)
    return read.params_pydantic_model


def _parameters(tool: FunctionTool, model: type[BaseModel] | None) -> ForeignParameters:
    if model is None:
        return ForeignParameters.of_schema(tool.params_json_schema, tool.name)
    return ForeignParameters(tool.params_json_schema, lambda text: model(**json.loads(text)))


def _arrives_unchanged(model: type[BaseModel], args: Json) -> bool:
    """Return True if the tool would certainly get exactly these values. None of the user's validators is run."""
    for field in model.model_fields.values():
        if field.default_factory not in (None, list, dict) or not _is_plain(field.rebuild_annotation()):
            return False
    try:
        return json.dumps(dict(model(**args)), sort_keys=True) == json.dumps(args, sort_keys=True)
    except (TypeError, ValueError):
        return False


def _is_plain(annotation: Any) -> bool:
    """Return True if a type is made of JSON's own types, with no validator and no pattern."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        rules = [rule for note in parts[1:] for rule in getattr(note, "metadata", [note])]
        return _is_plain(parts[0]) and not any(map(_runs_code, rules))
    if origin is Literal:
        return all(type(value) in _JSON_TYPES for value in parts)
    return (origin or annotation) in (*_JSON_TYPES, Any, Union, UnionType) and all(map(_is_plain, parts))


def _runs_code(rule: object) -> bool:
    return any(getattr(rule, name, None) for name in ("func", "pattern", "__get_pydantic_core_schema__"))
