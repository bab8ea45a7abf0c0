"""`run_tool`: the guarantee for one call, with no model."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

from pydantic import ValidationError
from pydantic_core import to_json

from durable_agent.engine import direct
from durable_agent.engine.limits import Limits
from durable_agent.engine.output import output_type_of
from durable_agent.engine.setting import Definition
from durable_agent.engine.threads import block_on
from durable_agent.errors import InvalidInputError
from durable_agent.keywords import CallKeywords, call_spec, tools_by_name
from durable_agent.launch import launch
from durable_agent.records import ToolOutcome
from durable_agent.tools.arguments import read_arguments
from durable_agent.tools.definition import Tool
from durable_agent.tools.options import require
from durable_agent.tools.parameters import complaint

_UNLIMITED = Limits(max_steps=None)


async def run_tool(tool: Callable[..., Any], args: Mapping[str, Any], **keywords: Unpack[CallKeywords]) -> ToolOutcome:
    """Make one guarded call, or return its recorded outcome. It shares keys and questions with every other run.

    A failure that is certain is an outcome, so look at `usable`. After a `transient` one, calling again tries again.
    A doubt raises `SideEffectRetryBlockedError`.
    """
    tools = tools_by_name([tool])
    (made,) = tools.values()
    definition = Definition(None, tools, None, output_type_of(str), _UNLIMITED)
    spec = call_spec(keywords, direct.prompt_for(made.name, _arguments(made, args)), definition)
    outcome: ToolOutcome = await launch(spec, definition, keywords)
    return outcome


def run_tool_sync(tool: Callable[..., Any], args: Mapping[str, Any], **keywords: Unpack[CallKeywords]) -> ToolOutcome:
    """`run_tool` for blocking code."""
    return block_on(run_tool(tool, args, **keywords))


def _arguments(tool: Tool[..., Any], args: Mapping[str, Any]) -> str:
    require(isinstance(args, Mapping), "args", "a dict of the tool's arguments", args)
    try:
        text = to_json(dict(args), by_alias=True, round_trip=True, fallback=_refuse).decode()
    except ValueError as error:
        raise InvalidInputError(f"args must have a JSON form ({error}). Pass live objects as deps.") from None
    if '"**********"' in text:
        raise InvalidInputError("args holds a secret, and arguments are journaled as plain text. Pass it as deps.")
    text, problem = read_arguments(text)
    try:
        if not problem:
            tool.parameters.validate(text)
    except ValidationError as error:
        problem = complaint(error)
    if problem:
        raise InvalidInputError(f"args do not fit {tool.name}: {problem.rstrip('.')}. Nothing was run.")
    return text


def _refuse(value: object) -> None:
    raise ValueError(f"a {type(value).__name__} has none")
