"""Finds the secrets in a tool's schema: defaults to hide from the model, and arguments to hide from everyone."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from pydantic import Secret, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from durable_agent import credentials
from durable_agent.text import storable, to_json
from durable_agent.tools.schemas import Schema
from durable_agent.transcript import arguments_of

_MEMBERS = ("allOf", "anyOf", "oneOf")
_NAMED = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_VALUES = ("default", "examples", "const", "enum")
_MOST_CACHED = 1024


class MarkingSecrets(GenerateJsonSchema):
    """A schema generator that marks every `Secret[...]` as a password.

    pydantic marks a `SecretStr`, but not a `Secret[int]`, which can be recognised only by its serializer.
    """

    def json_or_python_schema(self, schema: core_schema.JsonOrPythonSchema) -> Schema:
        made = super().json_or_python_schema(schema)
        if _serializer(schema) is _serializer_of_secrets():
            return made | {"format": "password", "writeOnly": True}
        return made


@functools.cache
def _serializer_of_secrets() -> object:
    return _serializer(TypeAdapter(Secret[int]).core_schema)


def _serializer(schema: Any) -> object:
    return schema.get("serialization", {}).get("function")


class Secrecy:
    """The secrets of one tool's schema. Making one also registers the secret defaults for redaction."""

    def __init__(self, schema: Schema, defaults: dict[str, Any]) -> None:
        self._original = schema
        self.has_secrets = False
        """True if some argument is declared as a secret, or is named like one."""
        for secret in credentials.held_by(defaults):
            credentials.remember(secret)
        self.schema: Schema = self._public(self._original, "")
        """The schema without its secret defaults, which is the one that the model gets."""

    def declared(self, arguments: str) -> str | None:
        """Return the paths at which these arguments have a declared secret or get one as a default.

        The paths are returned as JSON, or None if there are none. The journal keeps them as the call's `secrets`.
        """
        paths = self.has_secrets and list(self._paths([self._original], arguments_of(arguments), ()))
        return storable(to_json(paths)) if paths else None

    @functools.cached_property
    def _environment(self) -> set[str]:
        return credentials.in_environment()

    def _public(self, schema: Any, name: str) -> Any:
        if isinstance(schema, list):
            return [self._public(member, name) for member in schema]
        if not isinstance(schema, dict):
            return schema
        is_declared = any(map(credentials.is_declared_secret, self._parts([schema])))
        self.has_secrets |= is_declared or credentials.is_secret_name(name)
        public = {}
        for keyword, value in schema.items():
            if keyword in _NAMED and isinstance(value, dict):
                is_field = keyword == "properties"
                public[keyword] = {key: self._public(part, key if is_field else "") for key, part in value.items()}
            elif keyword not in _VALUES:
                public[keyword] = self._public(value, name)
            elif keyword != "default" or not self._is_secret_default(schema, name):
                public[keyword] = value
        return public

    def _is_secret_default(self, schema: Schema, name: str) -> bool:
        """Return True if the schema's default holds a secret.

        Each such secret is registered for redaction, since an error may quote it.
        """
        default = schema["default"]
        declared = list(self._paths([schema], default, ()))
        found = False
        for path, value in _leaves(default, ()):
            names = [part for part in (name, *path) if isinstance(part, str)]
            is_known = isinstance(value, str) and len(value) >= 8 and value in self._environment
            # Pydantic has written stars for a `SecretStr`, which a model would send back as the key.
            if is_known or any(path[: len(each)] == each for each in declared):
                secrets = [] if set(str(value)) == {"*"} else [str(value)]
            elif any(credentials.is_secret(part, value) for part in names) and not self._is_choice(schema):
                secrets = list(credentials.held_by(value, names[-1]))
            else:
                continue
            found = True
            for secret in secrets:
                credentials.remember(secret)
        return found

    def _is_choice(self, schema: Schema) -> bool:
        """Return True if the schema lists the possible values anyway, as in `auth: Literal["oauth2", "none"]`."""
        return any("enum" in part or "const" in part for part in self._parts([schema]))

    def _paths(self, schemas: list[Any], value: Any, path: tuple[str | int, ...]) -> Iterator[tuple[str | int, ...]]:
        """Yield the path of each part of the value that one of the schemas declares as a secret."""
        parts = self._parts(schemas, value)
        if any(map(credentials.is_declared_secret, parts)):
            yield path
        elif isinstance(value, dict):
            yield from self._in_object(parts, value, path)
        elif isinstance(value, list):
            for n, item in enumerate(value):
                yield from self._paths([_item(part, n) for part in parts], item, (*path, n))
        elif isinstance(value, str) and self._leads_to_secret(parts):
            yield path  # A model may send an object as JSON text, or one item in place of a list.

    def _in_object(self, parts: list[Schema], value: Schema, path: tuple[str | int, ...]) -> Iterator[Any]:
        fields: dict[str, list[Any]] = {}
        for part in parts:
            for name, field in _named(part, "properties").items():
                fields.setdefault(name, []).append(field)
        absent = [
            n for n in fields.keys() - value.keys() if any(map(credentials.is_declared_secret, self._parts(fields[n])))
        ]
        yield from ((*path, name) for name in sorted(absent))
        # A name that no field has may be the model's own spelling of the secret that it has left out.
        is_missed = any(name in part.get("required", ()) for name in absent for part in parts)
        others = [
            s for part in parts for s in (part.get("additionalProperties"), *_named(part, "patternProperties").values())
        ]
        for name, item in value.items():
            if name not in fields and (is_missed or _letters(name) in map(_letters, absent)):
                yield (*path, name)
            else:
                yield from self._paths(fields.get(name, others), item, (*path, name))

    def _leads_to_secret(self, parts: list[Schema]) -> bool:
        """Return True if the schemas describe no string, but an object or a list with a secret somewhere inside."""
        if any(part.get("type") == "string" for part in parts):
            return False
        seen: set[int] = set()
        while parts := [part for part in parts if id(part) not in seen]:
            seen.update(map(id, parts))
            fields = [field for part in parts for field in _named(part, "properties").items()]
            items = [part.get(keyword) for part in parts for keyword in ("items", "additionalProperties")]
            parts = self._parts([*items, *(field for _, field in fields)])
            if any(map(credentials.is_declared_secret, parts)) or any(credentials.is_secret_name(n) for n, _ in fields):
                return True
        return False

    def _parts(self, schemas: list[Any], value: Any = None) -> list[Schema]:
        """Return the schemas, and each schema that they apply to the value through references and unions."""
        found: dict[int, Schema] = {}
        ahead = list(schemas)
        while ahead:
            if isinstance(schema := ahead.pop(), dict) and id(schema) not in found:
                found[id(schema)] = schema
                ahead.append(self._target(schema.get("$ref")))
                for keyword in _MEMBERS:
                    ahead += members if isinstance(members := schema.get(keyword), list) else ()
        # If no member has the tag that was sent, any of them may have been meant.
        parts = list(found.values())
        tagged = [part for part in parts if not _has_other_tag(part, value)]
        return tagged if any("properties" in part for part in tagged) else parts

    def _target(self, reference: Any) -> Any:
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        target: Any = self._original
        for step in reference.split("/")[1:]:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return target


_cached: dict[int, Secrecy] = {}


def secrecy_of(function: object, schema: Schema, defaults: dict[str, Any]) -> Secrecy:
    """Return the `Secrecy` of a schema, and register the secrets among a partial's keywords for redaction.

    The result is cached, because plain functions become tools anew with every run but keep their schema.
    """
    if isinstance(function, functools.partial):
        for secret in credentials.held_by(function.keywords):
            credentials.remember(secret)
    # A cache entry holds its schema, so no other object can get that id.
    if not (found := _cached.get(id(schema))):
        if len(_cached) >= _MOST_CACHED:
            _cached.clear()
        found = _cached[id(schema)] = Secrecy(schema, defaults)
    return found


def _leaves(value: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(part, (*path, key))
    elif value is not None and value != "":
        yield path, value


def _named(schema: Schema, keyword: str) -> Schema:
    """Return the dict under a keyword, or an empty one. The schema of another framework's tool may be malformed."""
    return found if isinstance(found := schema.get(keyword), dict) else {}


def _item(schema: Schema, index: int) -> Any:
    items = schema.get("items")
    first = schema.get("prefixItems", items if isinstance(items, list) else ())
    return first[index] if index < len(first) else items


def _has_other_tag(schema: Schema, value: Any) -> bool:
    """Return True if the value's tag shows that it is another member of a union than this schema.

    Two members may share a field's name, which is a secret in one and an amount in the other.
    """
    fields = _named(schema, "properties") if isinstance(value, dict) else {}
    return any(
        isinstance(field, dict) and "const" in field and value.get(name, field["const"]) != field["const"]
        for name, field in fields.items()
    )


def _letters(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())
