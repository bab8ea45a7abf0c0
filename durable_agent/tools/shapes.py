"""What a tool's parameter types say that their values do not: aliases, defaults and the members of unions."""

from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

from pydantic_core import PydanticUndefined

ABSENT: Any = PydanticUndefined
_Node = dict[str, Any]


class Shape:
    """Read from pydantic's core schema, in which `Annotated`, `Field` and alias generators are all resolved."""

    def __init__(self, schema: Any = None) -> None:
        nodes = list(_nodes(schema))
        self._definitions = {node["ref"]: node for node in nodes if "ref" in node}
        fields = [field for node in nodes for field in _fields(node)]
        self._aliases: dict[str, list[list[Any]]] = {}
        for name, field in fields:
            self._aliases.setdefault(name, []).extend(_paths(field.get("validation_alias")))

        fillers = [node for node in nodes if node["type"] == "default"]
        self.optional = {name for name, field in fields if field["schema"]["type"] == "default"}
        """The names of the fields, at any depth, that have a default."""
        self.constants = [node["default"] for node in fillers if "default" in node]
        self.generates = any(_default(node) is ABSENT for node in fillers)
        """Some default, such as a fresh UUID, may differ from one validation to the next."""
        parameters = _fields(next((node for node in nodes if node["type"] == "typed-dict"), {}))
        self.defaults = {name: _default(field["schema"]) for name, field in parameters}
        self.rivals = {member for node in nodes if len(members := self._members(node)) > 1 for member in members}
        """Classes that share a union, so that their fields alone do not say which was meant."""

    def part(self, sent: Any, name: Any) -> Any:
        """The JSON that a field or an item was validated from, or `ABSENT`."""
        for path in self._aliases.get(name, ()):
            with suppress(LookupError, TypeError):
                return reduce(getitem, path, sent)
        if isinstance(sent, dict):
            return sent.get(name, ABSENT)
        return sent[name] if isinstance(sent, list) and isinstance(name, int) and 0 <= name < len(sent) else ABSENT

    def _members(self, union: _Node) -> set[type]:
        choices = union.get("choices", ())
        classes = (self._first_class(choice) for choice in (choices.values() if isinstance(choices, dict) else choices))
        return set(filter(None, classes))

    def _first_class(self, schema: Any) -> type | None:
        resolved = (self._definitions.get(node.get("schema_ref"), node) for node in _nodes(schema))
        inner = (node for outer in resolved for node in _nodes(outer))
        return next((node["cls"] for node in inner if node["type"] in ("model", "dataclass")), None)


def default_of(constant: Any, factory: Any) -> Any:
    """`ABSENT` if it may differ from one time to the next. Of a function, such as `date.today`, nobody can tell."""
    if isinstance(factory, type):
        with suppress(Exception):
            if (made := factory()) == factory():
                return made
    return constant


def _default(node: _Node) -> Any:
    return default_of(node.get("default", ABSENT), node.get("default_factory"))


def _nodes(schema: Any) -> Iterator[_Node]:
    """Outermost first."""
    if isinstance(schema, dict):
        is_node = isinstance(schema.get("type"), str)
        if is_node:
            yield schema
        skipped = ("default", "metadata", "serialization", "expected") if is_node else ()
        schema = [part for key, part in schema.items() if key not in skipped]
    if isinstance(schema, list | tuple):
        for part in schema:
            yield from _nodes(part)


def _fields(node: _Node) -> list[tuple[str, _Node]]:
    if node.get("type") == "dataclass-args":
        return [(field["name"], field) for field in node["fields"]]
    return list(node["fields"].items()) if node.get("type") in ("typed-dict", "model-fields") else []


def _paths(alias: str | list[Any] | None) -> list[list[Any]]:
    if not alias:
        return []
    return [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]


PLAIN = Shape()
