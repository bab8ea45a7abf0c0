"""Rewrites arguments that are invalid but whose meaning is clear, such as the text "[1, 2]" where a list is wanted.

The rewritten JSON is called the *plain spelling*. A call is rewritten once, before it is journaled. Its key, its
approval and every comparison with another call therefore see only the plain spelling. A call that is valid as it stands
is never rewritten, so its key stays what it was.
"""

import json
import re
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from durable_agent.text import to_json, without_repeats
from durable_agent.tools.arguments import read_arguments, refuse_constant
from durable_agent.tools.parameters import Parameters
from durable_agent.tools.schemas import Schema, listed, target_of

_MAY_BE_RESPELLED = re.compile(r'null|"(\s|\\[nrt])*([\[{]|(true|false|-?\d[\d.eE+-]*)\s*")')


class _Number(str):
    """A JSON number that is kept as its digits, because a float might round it."""


def plain_spelling(parameters: Parameters, text: str) -> str:
    """Return the arguments in their plain spelling.

    A string that holds JSON is decoded where no string is allowed, and a null that means "left out" is removed. Only
    parts that are not valid are touched. The result may still be invalid, for a fault of another kind.
    """
    if not _MAY_BE_RESPELLED.search(text):
        return text
    plain = text
    # Whatever a validator raises here, it raises again when the call is planned, and is reported there.
    with suppress(Exception):
        while faulty := _faulty(parameters, plain):
            sent = _decode(plain)
            meant = _Speller(parameters, faulty).value(sent, [parameters.schema])
            respelled, problem = read_arguments(_encode(meant))
            if problem or respelled == _encode(sent):
                break
            plain = respelled
    return plain


def _faulty(parameters: Parameters, text: str) -> set[Any]:
    """Return the names on the path to each part that is not valid. None stands for a fault of the whole object."""
    try:
        parameters.validate(text)
    except ValidationError as error:
        return {name for problem in error.errors() for name in problem["loc"] or [None]}
    return set()


class _Speller:
    """One pass of rewriting. Its methods take a value and a list of schemas, one of which the value must fit."""

    def __init__(self, parameters: Parameters, faulty: set[Any]) -> None:
        self._root, self._has_validators, self._faulty = parameters.schema, parameters.has_validators, faulty

    def _fields(self, sent: dict[str, Any], schemas: list[Any]) -> dict[str, Any]:
        parts = self._parts(schemas, "object")
        meant = {}
        for name, value in sent.items():
            declared = [part["properties"][name] for part in parts if name in part.get("properties", ())]
            inner = declared or [part["additionalProperties"] for part in parts if "additionalProperties" in part]
            # A validator may accept what the schema does not, and give it a meaning of its own.
            if inner and (name in self._faulty or not self._has_validators):
                value = self.value(value, inner)
                # In a free mapping, such as a dict[str, int], a null is an entry and cannot mean "left out".
                is_optional = declared and not any(name in part.get("required", ()) for part in parts)
                if value is None and is_optional and not self._admit(inner, "null"):
                    continue
            meant[name] = value
        return meant

    def value(self, value: Any, schemas: list[Any]) -> Any:
        if type(value) is str and not self._admit(schemas, "string"):
            with suppress(ValueError):
                if self._may_stand_for(decoded := _decode(value), schemas):
                    value = decoded
        if isinstance(value, dict):
            return self._fields(value, schemas)
        if isinstance(value, list):
            parts = self._parts(schemas, "array")
            return [self.value(item, _items(parts, at)) for at, item in enumerate(value)]
        return value

    def _may_stand_for(self, decoded: Any, schemas: list[Any]) -> bool:
        kind = _kind(decoded)
        if kind in ("number", "boolean") and self._has_validators:
            # pydantic takes "5" for 5 unless it was told to be strict, but never for one of a list of choices.
            return any("enum" in part or "const" in part for part in self._parts(schemas, kind))
        return self._admit(schemas, kind)

    def _parts(self, schemas: list[Any], kind: str) -> list[Schema]:
        """Return every schema that may apply to a value of this JSON type, through references and unions."""
        parts = [schema for schema in schemas if isinstance(schema, dict) and self._admit([schema], kind)]
        for part in list(parts):
            members = (member for keyword in ("allOf", "anyOf", "oneOf") for member in part.get(keyword, ()))
            parts += self._parts([target_of(part, self._root), *members], kind)
        return parts

    def _admit(self, schemas: list[Any], kind: str) -> bool:
        """Return True if one of the schemas allows some value of this JSON type."""
        return any(self._admits(schema, kind) for schema in schemas)

    def _admits(self, schema: Any, kind: str) -> bool:
        if not isinstance(schema, dict):
            return schema is not False
        types = ["number" if name == "integer" else name for name in listed(schema.get("type", kind))]
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        return (
            kind in types
            and (choices is None or kind in map(_kind, choices))
            and all(self._admits(part, kind) for part in (target_of(schema, self._root), *schema.get("allOf", ())))
            and all(self._admit(schema[keyword], kind) for keyword in ("anyOf", "oneOf") if keyword in schema)
        )


def _items(parts: list[Schema], at: int) -> list[Any]:
    found = [part["prefixItems"][at] if at < len(part.get("prefixItems", ())) else part.get("items") for part in parts]
    return [schema for schema in found if schema is not None] or [True]


def _kind(value: Any) -> str:
    kinds = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    return kinds.get(type(value), "number")


_decode = json.JSONDecoder(
    parse_float=_Number, parse_constant=refuse_constant, object_pairs_hook=without_repeats
).decode


def _encode(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{to_json(name)}:{_encode(part)}" for name, part in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_encode, value)) + "]"
    return str(value) if isinstance(value, _Number) else to_json(value)
