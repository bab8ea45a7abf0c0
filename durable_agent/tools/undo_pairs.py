"""Which tool undoes which: the check at definition, and how a direct call of an undo tool finds its effects."""

import json
import re
from collections.abc import Mapping
from itertools import combinations
from typing import Any, NamedTuple, Protocol

from pydantic import ValidationError

from durable_agent import forms, repeats
from durable_agent.errors import InvalidInputError
from durable_agent.tools.parameters import Parameters

RESULT = "result"
_MOST_TEXTS = 4
"""So many parameters may be left out of a mark as free text. A direct call tries each choice of them."""
_ID = re.compile(r"(^|_)id$|[a-z]I[dD]$")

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
    if _shares_key(tool, undo):
        return tool.key_names
    is_number = {
        name: any(kind in json.dumps(schemas.get(name)) for kind in ('"number"', '"integer"')) for name in names
    }
    return tuple(name for name in names if not is_number[name] or _ID.search(name)) or names


def _shares_key(tool: _Tool, undo: _Tool) -> bool:
    return bool(tool.key_names) and set(tool.key_names) <= set(shared(tool, undo))


class Marks(NamedTuple):
    """The hashes by which a direct call of an undo tool finds effects, for one call with the values `data`.

    A model seldom writes free text the same twice, so an effect's first mark leaves it out if another value can
    identify the effect. Its second mark holds no values, and so is only for calls in the thread or run `near`.
    """

    tenant: str | None
    near: str
    data: Mapping[str, Any]

    def left_by(self, tool: _Tool, undo: _Tool) -> tuple[int, int | None]:
        names, schemas = matched_by(tool, undo), tool.parameters.schema.get("properties", {})
        if _shares_key(tool, undo) or not names:
            return self._mark(undo.name, names), None
        texts = self._texts(names)
        plain = tuple(name for name in names if name not in texts[:_MOST_TEXTS])
        # A choice or a default, such as a currency, is common to too many effects to stand for one of them.
        is_identified = any(
            name not in tool.parameters.defaults
            and not isinstance(self.data.get(name), bool)
            and '"enum"' not in json.dumps(schemas.get(name))
            for name in plain
        )
        near = self._near(undo.name, names, needs_text=bool(texts) and not is_identified)
        return self._mark(undo.name, plain if is_identified else names), near

    def sought_by(self, undo: str) -> tuple[list[int], list[tuple[int, tuple[str, ...]]]]:
        marks, near = set(), []
        for names in sorted(MATCHED_BY.get(undo, ())):
            counts = range(max(len(names) - _MOST_TEXTS, 1), len(names))
            choices = [names, *(kept for count in counts for kept in combinations(names, count))]
            marks |= {self._mark(undo, kept) for kept in choices}
            kinds = (True, False) if self._texts(names) else (True,) if names else ()
            near += [(self._near(undo, names, needs_text), names) for needs_text in kinds]
        return sorted(marks), near

    def _texts(self, names: tuple[str, ...]) -> list[str]:
        """A blank value counts too, since the other call may have a text in its place."""
        return [name for name in names if _has_prose(self.data.get(name)) or not forms.loose(self.data.get(name))]

    def _mark(self, undo: str, names: tuple[str, ...]) -> int:
        """With no `names` to match, every call in the same thread or run is a match."""
        scope = forms.scope(self.tenant, "undo", None if names else self.near, undo)
        return forms.mark(scope, forms.exact({name: forms.loose(self.data.get(name)) for name in names}))

    def _near(self, undo: str, names: tuple[str, ...], needs_text: bool) -> int:
        return forms.mark(forms.scope(self.tenant, "undo-near", self.near, undo), forms.exact([needs_text, *names]))


def _has_prose(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_prose, value.values() if isinstance(value, dict) else value))
    return repeats.is_prose(value)


def _unfilled(tool: _Tool, undo: _Tool) -> list[str]:
    filled = {*tool.parameters.names, RESULT}
    try:
        undo.parameters.completed(dict.fromkeys(filled.intersection(undo.parameters.names)))
    except ValidationError as error:
        # A JSON schema also objects to the stand-ins for the filled values, and names no parameter when one is missing.
        missing = [str(problem["loc"][0]) for problem in error.errors() if problem["type"] == "missing"]
        return missing or [name for name in undo.parameters.schema.get("required", ()) if name not in filled]
    return []
