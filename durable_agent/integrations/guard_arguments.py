"""The arguments of another framework's tool, read by that framework's own validator."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

from durable_agent.tools.context import ToolContext
from durable_agent.tools.keys import of_arguments
from durable_agent.tools.shapes import PLAIN

Json = dict[str, Any]
Validator = Callable[[str], Mapping[str, Any]]
"""From JSON text to the values that the tool would get. It raises a `ValueError` for arguments that do not fit."""


class _Values(dict[str, Any]):
    text: str


class ForeignParameters:
    """A schema alone cannot tell that "80.00" and 80 are one Decimal, and so one piece of work."""

    description = ""
    shape = PLAIN

    def __init__(self, schema: Mapping[str, Any], validator: Validator) -> None:
        self.schema = dict(schema)
        self._validator = validator
        fields = schema.get("properties", {})
        self.names = tuple(fields)
        # A tool that passes its arguments on to a server has a validator that fills in nothing.
        self._defaults = {name: f["default"] for name, f in fields.items() if isinstance(f, dict) and "default" in f}

    def validate(self, arguments: str) -> Json:
        checked = self._validator(arguments)
        declared = {name: value for name, value in json.loads(arguments).items() if name in self.names}
        values = _Values({**dict.fromkeys(self.names), **self._defaults, **declared, **checked})
        values.text = arguments
        return values

    def identity(self, values: Json, arguments: str) -> str:
        """Only what was sent counts: a default may be a fresh UUID, and an unknown argument never reaches the tool."""
        sent = json.loads(arguments)
        given = {name: values[name] for name in sent if name in values}
        defaults = {}
        for name in given.keys() & self.names:
            try:
                defaults[name] = self.validate(json.dumps({key: sent[key] for key in sent if key != name}))[name]
            except ValueError:  # It is required.
                continue
        return of_arguments(given, defaults, sent)

    def bind(self, function: Callable[..., Any], values: Json, context: ToolContext) -> Callable[[], Any]:
        assert isinstance(values, _Values)
        return functools.partial(function, json.loads(values.text), context)
