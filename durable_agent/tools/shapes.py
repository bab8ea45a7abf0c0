"""What a tool's parameter types say that their values do not: aliases, defaults and the members of unions."""

from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

from pydantic_core import SchemaValidator, core_schema

from durable_agent.tools.fields import ABSENT, default_of

_Node = dict[str, Any]
_CLASSES = ("model", "dataclass", "named-tuple", "call")
"""A NamedTuple is a "call" to older versions of pydantic."""


class Shape:
    """Read from pydantic's core schema, in which `Annotated`, `Field` and alias generators are all resolved."""

    def __init__(self, schema: Any = None) -> None:
        nodes = list(_nodes(schema))
        self._definitions = {node["ref"]: node for node in nodes if "ref" in node}
        fields = [field for node in nodes for field in _fields(node)]
        self._aliases: dict[str, list[list[Any]]] = {}
        for name, field in fields:
            self._aliases.setdefault(name, []).extend(_paths(field.get("validation_alias")))

        self.generates = any(map(_generates, nodes))
        """Some value, such as a fresh UUID from a default or a validator, may differ between validations."""
        self._shared = schema.get("definitions", []) if schema else []
        records = [node for node in map(self._resolved, nodes) if node["type"] in ("typed-dict", "model", "dataclass")]
        self._records = {node.get("cls"): node for node in records} | {None: records[0] if records else {}}
        self._tags = {record: set(_tags(node)) for record, node in self._records.items() if record}
        self._defaults: dict[type | None, dict[str, Any]] = {}
        parameters = _own_fields(self._records[None])
        self.names = parameters.keys()
        self.optional = {name for name, field in parameters.items() if field["schema"]["type"] == "default"}
        self.nested = {name for name, field in parameters.items() if _has_fields(field)}
        """The parameters that have fields inside, which may have defaults of their own."""
        inner = [field for node in records[1:] if node["type"] == "typed-dict" for field in _fields(node)]
        self.generated_keys = {
            n for n, field in inner if field["schema"]["type"] == "default" and _generates(field["schema"])
        }
        """The keys that a nested TypedDict may generate. Its values are plain dicts, which do not show it."""
        self.rivals = {member for node in nodes if "choices" in node for member in self._rivals(node["choices"])}
        """Classes that share a union, with no tag to tell them apart."""
        self.opaque = {
            node["cls"]
            for node in nodes
            if node["type"] == "dataclass" and any(field.get("init_only") for field in _own_fields(node).values())
        }
        """Dataclasses that take a value which they do not keep."""

    def part(self, sent: Any, name: Any) -> Any:
        """The JSON that a field or an item was validated from, or `ABSENT`."""
        if isinstance(sent, dict) and name in sent:
            return sent[name]
        for path in self._aliases.get(name, ()):
            with suppress(LookupError, TypeError):
                return reduce(getitem, path, sent)
        return sent[name] if isinstance(sent, list) and isinstance(name, int) and 0 <= name < len(sent) else ABSENT

    def defaults(self, record: type | None = None) -> dict[str, Any]:
        """The constant defaults of the parameters, or of a model or a dataclass, as the tool gets them."""
        if not (node := self._records.get(record)):
            return {}
        if record not in self._defaults:  # Not at definition, where a validator may lack what it looks up.
            config = node.get("config", {})
            found = {name: self._constant(name, field["schema"], config) for name, field in _own_fields(node).items()}
            self._defaults[record] = {name: default for name, default in found.items() if default is not ABSENT}
        return self._defaults[record]

    def tags(self, record: type) -> set[str]:
        """The fields of a model or a dataclass that have one possible value, however they are annotated."""
        return self._tags.get(record, set())

    def is_made_by_validator(self, record: type) -> bool:
        return self.generates and record not in self._records

    def _constant(self, name: str, node: Any, config: Any) -> Any:
        default = _default(node)
        if default is ABSENT or not node.get("validate_default", config.get("validate_default")):
            return default
        alone = core_schema.typed_dict_schema({name: core_schema.typed_dict_field(node)}, total=False, config=config)
        with suppress(Exception):  # A validator may need the other fields.
            made = SchemaValidator(core_schema.definitions_schema(alone, self._shared)).validate_python({})[name]
            # A function may make something else of it tomorrow, or beside other fields.
            is_respelled = str(made).casefold() == str(default).casefold()
            return made if is_respelled or not any(map(_generates, _nodes(node))) else default
        return default

    def _resolved(self, node: _Node) -> _Node:
        return self._definitions.get(node.get("schema_ref"), node)

    def _rivals(self, choices: Any) -> list[type]:
        found = map(self._first_class, choices.values() if isinstance(choices, dict) else choices)
        tags = {node.get("cls") or node["function"]: _tags(node) for node in found if node}
        every = list(tags.values())
        return [member for member, own in tags.items() if len(every) > 1 and (not own or every.count(own) > 1)]

    def _first_class(self, schema: Any) -> _Node | None:
        resolved = map(self._resolved, _nodes(schema))
        return next((node for outer in resolved for node in _nodes(outer) if node["type"] in _CLASSES), None)


def is_left_open(sent: Any) -> bool:
    """Under a strict schema a model cannot leave a field out, so it sends a blank."""
    return sent is ABSENT or sent is None or (isinstance(sent, str) and not sent)


def _default(node: _Node) -> Any:
    return default_of(node.get("default", ABSENT), node.get("default_factory"))


def _generates(node: _Node) -> bool:
    if node["type"] == "default":
        return _default(node) is ABSENT
    return bool(node["type"].startswith("function-") or node.get("post_init") or node.get("custom_init"))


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


def _own_fields(cls: _Node) -> dict[str, _Node]:
    return dict(next(filter(None, map(_fields, _nodes(cls))), []))


def _has_fields(schema: Any) -> bool:
    return any(node["type"] in (*_CLASSES, "typed-dict", "definition-ref") for node in _nodes(schema))


def _tags(cls: _Node) -> dict[str, Any]:
    """Its fields that have one possible value."""
    kinds = {name: field["schema"] for name, field in _own_fields(cls).items()}
    kinds = {name: kind["schema"] if kind["type"] == "default" else kind for name, kind in kinds.items()}
    return {name: kind["expected"] for name, kind in kinds.items() if len(kind.get("expected", ())) == 1}


def _paths(alias: str | list[Any] | None) -> list[list[Any]]:
    if not alias:
        return []
    return [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]


PLAIN = Shape()
