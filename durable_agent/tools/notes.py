"""Copies descriptions that pydantic ignores, such as the one in `Annotated[int, "In cents"]`, into a schema."""

import typing
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

from pydantic.json_schema import JsonSchemaValue
from pydantic_core import core_schema
from typing_extensions import Doc

from durable_agent.tools.secrecy import MarkingSecrets


class SchemaWithNotes(MarkingSecrets):
    """A schema generator that adds those notes to the descriptions of parameters and of their nested fields."""

    def typed_dict_schema(self, schema: core_schema.TypedDictSchema) -> JsonSchemaValue:
        return _with_notes(super().typed_dict_schema(schema), schema.get("cls"), schema["fields"])

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        return _with_notes(super().model_schema(schema), schema["cls"], _fields_in(schema))

    def dataclass_schema(self, schema: core_schema.DataclassSchema) -> JsonSchemaValue:
        return _with_notes(super().dataclass_schema(schema), schema["cls"], _fields_in(schema))


def _fields_in(schema: Any) -> dict[str, Any]:
    """Return the fields of a model's or dataclass's core schema, looking through the validators that wrap them."""
    while "schema" in schema:
        schema = schema["schema"]
    fields = schema.get("fields", {})
    return fields if isinstance(fields, dict) else {field["name"]: field for field in fields}


def _with_notes(made: JsonSchemaValue, record: Any, fields: dict[str, Any]) -> JsonSchemaValue:
    hints: dict[str, Any] = getattr(record, "__annotations__", {})
    with suppress(NameError, TypeError):  # pydantic also finds names that are local to a function.
        hints = typing.get_type_hints(record, include_extras=True)
    for name, field in fields.items():
        alias = field.get("validation_alias")
        described = made.get("properties", {}).get(alias if isinstance(alias, str) else name)
        if described is not None and (notes := list(_notes(hints.get(name), ()))):
            described["description"] = "\n".join(dict.fromkeys(filter(None, [described.get("description"), *notes])))
    return made


def _notes(annotation: Any, aliases: tuple[Any, ...]) -> Iterator[str]:
    """Yield the notes in an annotation at any depth, as in `list[Annotated[int, "In cents"]] | None`."""
    inner = typing.get_args(annotation)
    if typing.get_origin(annotation) is Annotated:
        inner = inner[:1]
        for note in annotation.__metadata__:
            if isinstance(note, str | Doc):
                yield note if isinstance(note, str) else note.documentation
    elif type(annotation).__name__ == "TypeAliasType" and annotation not in aliases:
        inner, aliases = (annotation.__value__,), (*aliases, annotation)
    for part in inner:
        yield from _notes(part, aliases)
