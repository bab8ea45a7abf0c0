"""Rewrites a JSON schema so that every `$ref` points straight to one of the schema's own definitions.

What a reference means depends on each `$id` above it. That is worked out once, here, so that other code, and a model
provider, can follow a reference without knowing where it stands.
"""

import copy
import itertools
import json
import re
from typing import Any

from referencing import Registry, Resource, Specification

from durable_agent.tools.schemas import Schema

_SIMPLE_NAME = re.compile(r"[\w.-]+", re.ASCII)


def with_simple_references(schema: Schema, specification: Specification[Any]) -> Schema:
    """Return a copy with direct references. Raise `Unresolvable` if the schema refers to something outside itself."""
    root = copy.deepcopy(schema)
    parts, references = _parts_and_references(root, specification)
    places = {id(root): "#"} | {
        id(part): f"#/{keyword}/{name}"
        for keyword in ("definitions", "$defs")
        for name, part in root.get(keyword, {}).items()
        if _SIMPLE_NAME.fullmatch(name)
    }
    spare_names = (name for n in itertools.count(1) if (name := f"Part{n}") not in root["$defs"])
    for part, target in references:
        if id(target) not in places:
            root.setdefault("$defs", {})
            root["$defs"][name := next(spare_names)] = target
            places[id(target)] = f"#/$defs/{name}"
        part["$ref"] = places[id(target)]
    for part in parts[1:]:
        for keyword in ("$id", "id", "$schema"):
            part.pop(keyword, None)
    simple: Schema = json.loads(json.dumps(root))  # A part that now stands in two places becomes two objects.
    return simple


def resolver_of(resource: Resource[Any]) -> Any:
    """Return a resolver that never uses the network. The library's default registry would fetch any URL."""
    return Registry().resolver_with_root(resource)


def _parts_and_references(
    root: Schema, specification: Specification[Any]
) -> tuple[list[Schema], list[tuple[Schema, Any]]]:
    """Return every subschema, the root first, and a pair of each subschema that has a `$ref` and its target."""
    parts: dict[int, Schema] = {}
    references = []
    resource = specification.create_resource(root)
    waiting = [(resource, resolver_of(resource))]
    while waiting:
        resource, resolver = waiting.pop()
        if not isinstance(part := resource.contents, dict) or id(part) in parts:
            continue
        parts[id(part)] = part
        if "$dynamicRef" in part:
            resolver.lookup(part["$dynamicRef"])
        if "$ref" in part:
            target = resolver.lookup(part["$ref"])
            references.append((part, target.contents))
            # The target may stand under a keyword that JSON Schema does not know, such as OpenAPI's "components".
            waiting.append((specification.create_resource(target.contents), target.resolver))
        # The library finds subschemas in an order that differs between processes, and the result must not.
        inner = sorted(resource.subresources(), key=lambda each: json.dumps(each.contents))
        waiting += [(each, resolver.in_subresource(each)) for each in inner]
    return list(parts.values()), references
