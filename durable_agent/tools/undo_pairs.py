"""Which tool undoes which: the check at definition, and how a direct call of an undo tool finds its effects."""

import json
from collections.abc import Mapping
from typing import Any, Protocol

from pydantic import ValidationError

from durable_agent import forms
from durable_agent.errors import InvalidInputError
from durable_agent.tools.parameters import Parameters

RESULT = "result"

MATCHED_BY: dict[str, frozenset[tuple[str, ...]]] = {}
"""By the name of each undo tool, the groups of parameters that say which effect a call of it is about.

It goes by names, since a model's undo tool may be another object, in another agent. A wrong match only asks a person.
"""


class _Tool(Protocol):
    name: str
    parameters: Parameters
    key_names: tuple[str, ...]

    @property
    def options(self) -> Any: ...


def declare(tool: _Tool, undo: _Tool) -> None:
    problem = None
    if not undo.options.side_effect:
        problem = "it is a read or a sub-agent. Name a tool that has a side effect"
    elif RESULT in undo.parameters.names and RESULT in tool.parameters.names:
        problem = f"{RESULT!r} could mean the parameter or what {tool.name} returns. Rename that parameter"
    elif missing := _unfilled(tool, undo):
        problem = (
            f"nothing fills its {', '.join(map(repr, missing))}. Each parameter of an undo must have a default, or "
            f"one of these names: {', '.join((*tool.parameters.names, RESULT))}"
        )
    if problem:
        raise InvalidInputError(f"{undo.name!r} cannot be the undo of {tool.name!r}: {problem}.")
    MATCHED_BY[undo.name] = MATCHED_BY.get(undo.name, frozenset()) | {matched_by(tool, undo)}


def shared(tool: _Tool, undo: _Tool) -> tuple[str, ...]:
    """The parameters of the undo that are filled with the tool's own values."""
    return tuple(name for name in undo.parameters.names if name in tool.parameters.names)


def matched_by(tool: _Tool, undo: _Tool) -> tuple[str, ...]:
    """Amounts are left out where possible, because a refund of a part also leaves the charge in question."""
    names, schemas = shared(tool, undo), tool.parameters.schema.get("properties", {})
    if tool.key_names and set(tool.key_names) <= set(names):
        return tool.key_names
    is_number = {
        name: any(kind in json.dumps(schemas.get(name)) for kind in ('"number"', '"integer"')) for name in names
    }
    return tuple(name for name in names if not is_number[name]) or names


def mark(tenant: str | None, near: str, undo: str, names: tuple[str, ...], data: Mapping[str, Any]) -> int:
    """With no `names` to match, every call in the thread or run that `near` names is a match."""
    scope = forms.scope(tenant, "undo", None if names else near, undo)
    return forms.mark(scope, forms.loose({name: data.get(name) for name in names}))


def _unfilled(tool: _Tool, undo: _Tool) -> list[str]:
    filled = {*tool.parameters.names, RESULT}
    try:
        undo.parameters.completed(dict.fromkeys(filled.intersection(undo.parameters.names)))
    except ValidationError as error:
        # A JSON schema also objects to the stand-ins for the filled values, and names no parameter when one is missing.
        missing = [str(problem["loc"][0]) for problem in error.errors() if problem["type"] == "missing"]
        return missing or [name for name in undo.parameters.schema.get("required", ()) if name not in filled]
    return []
