"""Rewrites a tool's JSON schema into a form that model providers accept. One refused schema would fail every request.

The rewritten schema may allow more than the original, but never less. Calls are still validated against the original.
"""

import copy
from collections.abc import Iterator
from typing import Any

from durable_agent.text import to_json

Schema = dict[str, Any]

_UNIONS = ("anyOf", "oneOf")
_NOT_AT_THE_TOP = (*_UNIONS, "allOf", "$ref", "enum", "const", "not", "if", "then", "else")
_HOLD_SCHEMAS = (
    *_UNIONS,
    "allOf",
    "items",
    "prefixItems",
    "additionalProperties",
    "contains",
    "not",
    "if",
    "then",
    "else",
)
_NAME_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


def for_providers(schema: Schema) -> Schema:
    """Return a copy of the schema that model providers accept.

    Each `$ref` in it must be "#", or point straight to one of its definitions, as `references.py` arranges.
    """
    schema = copy.deepcopy(schema)
    for part in list(_subschemas(schema)):
        if "array" in listed(part.get("type")) or "prefixItems" in part:
            _give_items(part)
    return _flattened(schema) if schema.keys() & _NOT_AT_THE_TOP else schema


def target_of(schema: Schema, root: Schema) -> Any:
    """Return the part of `root` that the schema's `$ref` points to, or None if it has no `$ref`."""
    if not isinstance(reference := schema.get("$ref"), str):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step, {})
    return target


def listed(value: Any) -> list[Any]:
    """Return the value as a list. Several keywords of JSON Schema take either one value or a list."""
    return value if isinstance(value, list) else [value]


def _subschemas(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, dict):
        yield schema
        held = [part for keyword in _HOLD_SCHEMAS for part in listed(schema.get(keyword))]
        for part in (*held, *(part for keyword in _NAME_SCHEMAS for part in schema.get(keyword, {}).values())):
            yield from _subschemas(part)


def _give_items(array: Schema) -> None:
    """Give an array one schema under `items`. OpenAI requires that, and the schema of a tuple lacks it."""
    if isinstance(array.get("items"), list):  # The drafts before 2020 write a tuple in this way.
        array["prefixItems"], array["items"] = array["items"], array.pop("additionalItems", True)
    if isinstance(rest := array.get("items"), dict):
        return
    places = array.get("prefixItems", [])
    if rest is False:
        array["maxItems"] = min(len(places), array.get("maxItems", len(places)))
    array["items"] = _any_of(places) if places and array.get("maxItems", len(places) + 1) <= len(places) else {}


def _any_of(schemas: list[Any]) -> Schema:
    distinct = list({to_json(schema): schema for schema in schemas if schema is not False}.values())
    if not distinct or True in distinct:
        return {}
    return dict(distinct[0]) if len(distinct) == 1 else {"anyOf": distinct}


def _flattened(root: Schema) -> Schema:
    """Return the schema as one plain object, whose description lists the choices that its unions offered.

    OpenAI and Anthropic accept nothing else at the top.
    """
    choices: list[str] = []
    properties, required = _fields(root, root, choices, ())
    flat = {keyword: value for keyword, value in root.items() if keyword not in _NOT_AT_THE_TOP}
    flat |= {"properties": properties} | ({"required": required} if required else {})
    if choices:
        flat["description"] = " ".join([root.get("description", ""), *choices]).strip()
    return flat


def _fields(schema: Any, root: Schema, choices: list[str], above: tuple[int, ...]) -> tuple[Schema, list[str]]:
    """Return the properties that the object may have, and the names that it must have.

    A sentence that describes each union is appended to `choices`.
    """
    if not isinstance(schema, dict) or id(schema) in above:
        return {}, []

    def fields_of(part: Any) -> tuple[Schema, list[str]]:
        return _fields(part, root, choices, (*above, id(schema)))

    found = [fields_of(part) for part in (target_of(schema, root), *schema.get("allOf", ()))]
    for keyword in _UNIONS:
        if members := list(map(fields_of, schema.get(keyword, ()))):
            found.append(_of_any(members))
            ways = " or ".join(f"({_in_words(*member)})" for member in members)
            choices.append(f"Give the arguments of {'exactly' if keyword == 'oneOf' else 'at least'} one of: {ways}.")
    found.append(_of_any([fields_of(schema.get("then")), fields_of(schema.get("else"))]))
    properties, required = dict(schema.get("properties", {})), list(listed(schema.get("required", [])))
    for more, needed in found:
        for name, field in more.items():
            known = properties.setdefault(name, field)
            if isinstance(known, dict) and isinstance(field, dict):
                properties[name] = field | known
        required += needed
    return properties, list(dict.fromkeys(required))


def _of_any(members: list[tuple[Schema, list[str]]]) -> tuple[Schema, list[str]]:
    names = dict.fromkeys(name for properties, _ in members for name in properties)
    merged = {name: _any_of([properties[name] for properties, _ in members if name in properties]) for name in names}
    return merged, [name for name in members[0][1] if all(name in required for _, required in members)]


def _in_words(properties: Schema, required: list[str]) -> str:
    def word(name: str) -> str:
        field = properties.get(name)
        values = ([field["const"]] if "const" in field else field.get("enum", [])) if isinstance(field, dict) else []
        return (
            ("" if name in required else "optionally ") + name + (f"={to_json(values[0])}" if len(values) == 1 else "")
        )

    return ", ".join(map(word, dict.fromkeys([*required, *properties]))) or "none"
