"""Checks that a tool and its undo fit together, and matches a direct call of an undo tool to earlier effects.

A model may call `refund` itself although `refund` is also the undo of `charge`. The engine has to notice that, or it
could later refund the same charge again. So an effect and a direct call each compute hashes of their shared values,
called *marks*, and an equal mark means that the call may be about that effect.
"""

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
"""The name of the undo's parameter that gets the original tool's result."""
_MOST_TEXTS = 4
"""The most parameters that a mark may leave out as free text. A direct call tries each choice of them."""
_ID = re.compile(r"(^|_)id$|[a-z]I[dD]$")

MATCHED_BY: dict[str, frozenset[tuple[str, ...]]] = {}
"""For the name of each undo tool, the groups of parameters that say which effect a call of it is about.

Tools are matched by name, since the one that a model calls may be another object, in another agent. A wrong match does
no more than ask a person.
"""


class _Tool(Protocol):
    name: str
    parameters: Parameters
    key_names: tuple[str, ...]

    @property
    def options(self) -> Any: ...


def declare(tool: _Tool, undo: _Tool) -> None:
    """Register `undo` as the undo of `tool`, or raise `InvalidInputError` if it cannot be that."""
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
    MATCHED_BY[undo.name] = MATCHED_BY.get(undo.name, frozenset()) | {_matched_by(tool, undo)}


def shared(tool: _Tool, undo: _Tool) -> tuple[str, ...]:
    """Return the parameters of the undo that are filled with the tool's own values."""
    return tuple(name for name in undo.parameters.names if name in tool.parameters.names)


def _matched_by(tool: _Tool, undo: _Tool) -> tuple[str, ...]:
    """Return the shared parameters that identify an effect.

    Amounts are left out where possible, because a partial refund also puts the charge in question.
    """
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
    """The marks of one call, whose values are `data`. `near` names the call's thread, or its run if it has none.

    A model seldom writes free text the same way twice, so an effect's first mark leaves such text out if another value
    can identify the effect. Its second mark holds no values, and so matches only calls with the same `near`.
    """

    tenant: str | None
    near: str
    data: Mapping[str, Any]

    def left_by(self, tool: _Tool, undo: _Tool) -> tuple[int, int | None]:
        """Return the two marks to store with an effect of `tool`. The second is None if it needs only one."""
        names, schemas = _matched_by(tool, undo), tool.parameters.schema.get("properties", {})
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
        """Return the marks to look up for a direct call of the tool named `undo`.

        The first list has marks of values. The second has marks without values, each with the parameters to compare.
        """
        marks, near = set(), []
        for names in sorted(MATCHED_BY.get(undo, ())):
            counts = range(max(len(names) - _MOST_TEXTS, 1), len(names))
            choices = [names, *(kept for count in counts for kept in combinations(names, count))]
            marks |= {self._mark(undo, kept) for kept in choices}
            kinds = (True, False) if self._texts(names) else (True,) if names else ()
            near += [(self._near(undo, names, needs_text), names) for needs_text in kinds]
        return sorted(marks), near

    def _texts(self, names: tuple[str, ...]) -> list[str]:
        """Return the names whose values are free text.

        A blank value counts too, since the other call may have text in its place.
        """
        return [name for name in names if _has_prose(self.data.get(name)) or not forms.loose(self.data.get(name))]

    def _mark(self, undo: str, names: tuple[str, ...]) -> int:
        """Return the mark of these parameters. With no `names`, it matches every call in the same thread or run."""
        scope = forms.scope(self.tenant, "undo", None if names else self.near, undo)
        return forms.mark(scope, forms.exact({name: forms.loose(self.data.get(name)) for name in names}))

    def _near(self, undo: str, names: tuple[str, ...], needs_text: bool) -> int:
        return forms.mark(forms.scope(self.tenant, "undo-near", self.near, undo), forms.exact([needs_text, *names]))


def _has_prose(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_prose, value.values() if isinstance(value, dict) else value))
    return repeats.is_prose(value)


def _unfilled(tool: _Tool, undo: _Tool) -> list[str]:
    """Return the required parameters of the undo that neither the tool's arguments nor its result would fill."""
    filled = {*tool.parameters.names, RESULT}
    try:
        undo.parameters.completed(dict.fromkeys(filled.intersection(undo.parameters.names)))
    except ValidationError as error:
        # A JSON schema also objects to the stand-ins for the filled values, and names no parameter when one is missing.
        missing = [str(problem["loc"][0]) for problem in error.errors() if problem["type"] == "missing"]
        return missing or [name for name in undo.parameters.schema.get("required", ()) if name not in filled]
    return []
