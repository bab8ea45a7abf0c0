"""`run_tool`: the guarantee for one call, with no model."""

from collections.abc import Callable, Container, Mapping, Sequence, Set
from typing import Any, Unpack

from pydantic import ValidationError
from pydantic_core import to_json

from durable_agent import credentials
from durable_agent.checks import require
from durable_agent.engine import direct
from durable_agent.engine.runtime.threads import block_on
from durable_agent.entries import Unseen
from durable_agent.errors import InvalidInputError
from durable_agent.keywords import CallKeywords, call_spec, tools_by_name
from durable_agent.launch import launch
from durable_agent.records import ToolOutcome
from durable_agent.tools import identity, released_keys, unusable
from durable_agent.tools.arguments import read_arguments
from durable_agent.tools.definition import Tool
from durable_agent.tools.parameters import complaint
from durable_agent.tools.reading import parts_of
from durable_agent.tools.spelling import plain_spelling
from durable_agent.transcript import shown


async def run_tool(tool: Callable[..., Any], args: Mapping[str, Any], **keywords: Unpack[CallKeywords]) -> ToolOutcome:
    """Make one guarded call, or return its recorded outcome. It shares keys and questions with every other run.

    A failure that is certain is an outcome, so look at `usable`. After a `transient` one, calling again tries again.
    A doubt raises `SideEffectRetryBlockedError`.
    """
    (made,) = tools_by_name([tool]).values()
    return await launch_call(made, *_arguments(made, args), keywords)


async def launch_call(
    tool: Tool[..., Any],
    text: str,
    arguments: identity.Arguments,
    keywords: CallKeywords,
    *,
    is_guarded: bool = False,
    unseen: Sequence[Unseen] = (),
    beside: Container[str] = (),
) -> ToolOutcome:
    """A guard says which earlier calls its model has not seen finish, and which runs it asked for in the same reply."""
    driver = direct.OneCall(tool)
    spec = call_spec(keywords, direct.prompt_for(tool.name, text, identity.meaning(tool.name, arguments)), driver)
    released = released_keys.meanings(tool.name, arguments.received, arguments.sent, tool.parameters.defaults)
    spec = spec._replace(is_guarded=is_guarded, unseen=unseen, beside=beside, released_meanings=released)
    # A framework may raise one call's pause without waiting for the others, and the program may then end.
    result = await launch(spec, driver, keywords, retry=None, may_be_dropped=is_guarded)
    return result.calls[-1]


def run_tool_sync(tool: Callable[..., Any], args: Mapping[str, Any], **keywords: Unpack[CallKeywords]) -> ToolOutcome:
    """`run_tool` for blocking code."""
    return block_on(run_tool(tool, args, **keywords))


def _arguments(tool: Tool[..., Any], args: Mapping[str, Any]) -> tuple[str, identity.Arguments]:
    """Their JSON, from which every attempt gets its values, and what they mean."""
    require(isinstance(args, Mapping), "args", "a dict of the tool's arguments", args)
    try:
        text, problem = read_arguments(_json(dict(args)).decode())
    except ValueError as error:
        raise InvalidInputError(f"args must have a JSON form ({error}). {unusable.REMEDY}") from None
    text = plain_spelling(tool.parameters, text)
    try:
        values = {} if problem else tool.parameters.validate(text)
    except ValidationError as error:
        problem = credentials.redact(complaint(error), *shown(text, tool.secrecy.declared(text))[1])
    if problem:
        raise InvalidInputError(f"args do not fit {tool.name}: {problem.rstrip('.')}. Nothing was run.")
    _check_survives("args", args, values, typed=False)
    return text, identity.read(tool.parameters, text, values)


def _check_survives(path: str, given: Any, got: Any, typed: bool) -> None:
    """A loose value is converted to the parameter's type, but one inside a model must come back as it was."""
    if hasattr(given, "get_secret_value"):
        raise InvalidInputError(f"{path} is a secret, and arguments are journaled as plain text. Pass it as deps.")
    if isinstance(given, Set):  # Its items have no places to compare, but may be secrets.
        given, got = list(given), None
    if (parts := parts_of(given)) is not None:
        typed = typed or (not isinstance(given, Mapping | list | tuple) and isinstance(got, type(given)))
        arrived = parts_of(got) or {}
        for name, part in parts.items():
            _check_survives(f"{path}.{name}", part, arrived.get(name), typed and name in arrived)
    elif typed and given != got and _json(given) != _json(got):
        raise InvalidInputError(
            f"{path} would reach the tool with another value, because its model does not read back its own JSON "
            "(look for exclude, a one-way alias or a converting validator). Nothing was run. Pass a dict instead."
        )


def _json(value: Any) -> bytes:
    return to_json(value, by_alias=True, round_trip=True, fallback=_plain)


def _plain(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"a {type(value).__name__} has none")
    return dict(value)
