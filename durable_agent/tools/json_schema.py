"""Validates a tool's arguments against a JSON schema, for tools that have no signature."""

import copy
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any

from jsonschema import Draft7Validator, Draft202012Validator, SchemaError, validators
from jsonschema import ValidationError as Violation
from pydantic import ValidationError
from pydantic_core import InitErrorDetails, PydanticCustomError, to_jsonable_python
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from durable_agent.errors import InvalidInputError
from durable_agent.text import shorten, storable, to_json
from durable_agent.tools.context import MakeContext
from durable_agent.tools.reading import Sparse
from durable_agent.tools.references import resolver_of, with_simple_references
from durable_agent.tools.schemas import Schema, for_providers, target_of

_OPENERS = {"additionalProperties", "unevaluatedProperties", "patternProperties", "dependentSchemas", "dependencies"}
_COMBINERS = {"$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "if"}


class _Values(dict[str, Any]):
    """Validated arguments with their defaults filled in, as hooks see them.

    The tool's function gets `sent` instead, since a schema's default need not be a valid value.
    """

    sent: dict[str, Any]


class SchemaParameters:
    """The implementation of `Parameters` for a tool that is described by a JSON schema."""

    takes_context = True
    has_validators = False

    def __init__(self, schema: Mapping[str, Any], name: str, key_names: tuple[str, ...]) -> None:
        self.handles: dict[str, str] = {}
        try:
            # Model providers refuse a schema that lacks either keyword.
            whole: Schema = {"type": "object", "properties": {}} | json.loads(to_json(dict(schema)))
            dialect = _dialect_of(whole)
            specification = specification_with(dialect.META_SCHEMA["$schema"])
            self._root = with_simple_references(whole, specification)
            self._resolver = resolver_of(specification.create_resource(self._root))
        except Unresolvable as error:
            raise InvalidInputError(
                f"Tool {name!r}: its schema refers to {error.ref!r}, which is not in it and is never fetched. "
                "Put that definition under $defs."
            ) from None
        except (SchemaError, TypeError, ValueError) as error:
            problem = shorten(str(error).partition("\n")[0], 200)
            raise InvalidInputError(f"Tool {name!r}: its schema is not a valid JSON schema ({problem}).") from None
        if whole["type"] != "object":
            raise InvalidInputError(f'Tool {name!r}: its schema must have "type": "object". Name each argument.')

        checked = {keyword: value for keyword, value in whole.items() if keyword != "$schema"}
        if "properties" in schema and not schema.keys() & (_OPENERS | _COMBINERS):
            # An argument that the tool ignores would mislead the model, and make a duplicate look like a new effect.
            checked["additionalProperties"] = False
        extend: Any = validators.extend
        keywords = {"multipleOf": _multiple_of, "pattern": _pattern}
        self._validator = extend(dialect, keywords)(checked, registry=Registry())
        self._key_names = key_names
        self.schema = for_providers(self._root)
        self.description = str(whole.get("description", ""))
        parts = list(self._parts(self._root, {}))
        self.defaults = _defaults(parts)
        self.names = tuple(dict.fromkeys(name for part in parts for name in part.get("properties", ())))

    def validate(self, arguments: str) -> dict[str, Any]:
        sent = json.loads(arguments, parse_float=_exact_float)
        if violations := list(itertools.islice(self._validator.iter_errors(sent), 10)):
            raise _invalid([(tuple(violation.absolute_path), violation.message) for violation in violations])
        defaults = _defaults(list(self._parts(self._root, sent)))
        values = _Values(dict.fromkeys(self._key_names) | copy.deepcopy(defaults) | sent)
        values.sent = sent
        return values

    def received(self, values: dict[str, Any]) -> Any:
        assert isinstance(values, _Values)
        return self._with_defaults(values.sent, [self._root])

    def type_of(self, name: str) -> Any:
        return Any

    def completed(self, values: dict[str, Any]) -> dict[str, Any]:
        plain = to_jsonable_python(values, fallback=str)
        return self.validate(json.dumps(plain))

    def bind(self, function: Callable[..., Any], values: dict[str, Any], context: MakeContext) -> Callable[[], Any]:
        assert isinstance(values, _Values)
        return functools.partial(function, values.sent, context())

    def _parts(self, schema: Any, value: Any) -> Iterator[Schema]:
        """Yield the schema, and each schema that it applies to this value through references and unions."""
        if not isinstance(schema, dict):
            return
        yield schema
        yield from self._parts(target_of(schema, self._root), value)
        members = (*schema.get("anyOf", ()), *schema.get("oneOf", ()))
        fitting = [m for m in members if not any(self._validator.descend(value, m, resolver=self._resolver))]
        # If several members fit, nobody knows whose defaults hold.
        for member in (*schema.get("allOf", ()), *(fitting if len(fitting) == 1 else ())):
            yield from self._parts(member, value)

    def _with_defaults(self, value: Any, schemas: list[Any]) -> Any:
        """Return the value with the schemas' defaults filled in at every depth, as the tool is expected to read it.

        A null that was sent stays different from a field that was left out.
        """
        if not isinstance(value, dict | list):
            return value
        parts = [part for schema in schemas for part in self._parts(schema, value)]
        if isinstance(value, list):
            items = [part.get("items") for part in parts if "prefixItems" not in part]
            return [self._with_defaults(item, items) for item in value]
        filled = Sparse({name: default for name, default in _defaults(parts).items() if default is not None})
        filled.defaults = _defaults(parts, tags=False)
        for name, item in value.items():
            inner = [part.get("properties", {}).get(name, part.get("additionalProperties")) for part in parts]
            filled[name] = self._with_defaults(item, inner)
        return filled


def _defaults(parts: list[Schema], tags: bool = True) -> dict[str, Any]:
    """Return the defaults of the schemas' properties, without those of tags if `tags` is False.

    A tag is a property with one possible value, which says which member of a union an object is.
    """
    return {
        name: field["default"]
        for part in parts
        for name, field in part.get("properties", {}).items()
        if isinstance(field, dict) and "default" in field
        if tags or not ("const" in field or len(field.get("enum", ())) == 1)
    }


def _dialect_of(schema: Schema) -> Any:
    """Return the validator class for the schema's draft, or raise `SchemaError` if the schema is not valid.

    Many schemas that name no draft are of draft 7, where a tuple and an `$id` are written differently.
    """
    dialect: Any = validators.validator_for(schema, default=Draft202012Validator)
    try:
        dialect.check_schema(schema, format_checker=None)
    except SchemaError:
        # Draft 7 would ignore these keywords, and so let through what the schema forbids.
        if "$schema" in schema or re.search('"(prefixItems|unevaluated|dependent[RS]|[a-z]+Contains)', to_json(schema)):
            raise
        dialect = Draft7Validator
        dialect.check_schema(schema, format_checker=None)
    return dialect


def _exact_float(text: str) -> float:
    if Decimal(repr(float(text))) != Decimal(text):
        raise _invalid([((), f"{shorten(text, 50)} would be rounded on its way. Send at most 15 digits")])
    return float(text)


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[Violation]:
    """Check `multipleOf` exactly. jsonschema divides floats, and so finds that 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield Violation(f"{value} is not a multiple of {step}")


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Violation]:
    """Check `pattern`, which is in ECMAScript's syntax. One that Python cannot read is left for the tool to enforce."""
    with suppress(re.error):
        if isinstance(value, str) and not re.search(pattern, value):
            yield Violation(f"{value!r} does not match {pattern!r}")


def _invalid(problems: list[tuple[tuple[str | int, ...], str]]) -> ValidationError:
    details = [
        InitErrorDetails(type=PydanticCustomError("schema", "{text}", {"text": storable(text)}), loc=at, input=None)
        for at, text in problems
    ]
    return ValidationError.from_exception_data("Arguments", details)
