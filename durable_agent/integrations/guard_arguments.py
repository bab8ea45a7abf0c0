"""The arguments of another framework's tool, read by that framework's own validator."""

import functools
import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from durable_agent.tools import defaults, keys
from durable_agent.tools.context import MakeContext
from durable_agent.tools.fields import parts_of
from durable_agent.tools.shapes import Shape

Json = dict[str, Any]
Validator = Callable[[str], Any]
"""From JSON text to the tool's values, as a mapping, a model or a dataclass. A `ValueError` if they do not fit."""


class _Values(dict[str, Any]):
    text: str


class ForeignParameters:
    """A schema alone cannot tell that "80.00" and 80 are one Decimal, and so one piece of work."""

    description = ""
    takes_context = False

    def __init__(
        self, schema: Mapping[str, Any], validator: Validator, core_schema: Any = None, injected: Collection[str] = ()
    ) -> None:
        self.schema, self.shape = dict(schema), Shape(core_schema)
        self._validator, self._injected = validator, injected
        fields = schema.get("properties", {})
        self.names = tuple(fields)
        # A tool that passes its arguments on to a server has a validator that fills in nothing.
        self._defaults = {name: f["default"] for name, f in fields.items() if isinstance(f, dict) and "default" in f}
        self._identities: dict[str, str] = {}

    def validate(self, arguments: str) -> Json:
        fields = parts_of(self._validator(arguments)) or {}
        checked = {name: value for name, value in fields.items() if name not in self._injected}
        declared = {name: value for name, value in json.loads(arguments).items() if name in self.names}
        values = _Values({**dict.fromkeys(self.names), **self._defaults, **declared, **checked})
        values.text = arguments
        return values

    def identity(self, values: Json, arguments: str) -> str:
        return self.identity_of(json.loads(arguments))

    def identity_of(self, sent: Json) -> str:
        """It is remembered, so that a call's run and its key rest on one answer."""
        text = json.dumps(sent)
        if text not in self._identities:
            self._identities[text] = self._identity(self._validator(text), text, sent)
        return self._identities[text]

    def is_repeatable(self, arguments: str) -> bool:
        """If not, the framework's validation gives the tool other values than ours gives the hooks."""
        first, second = (defaults.trace(self.validate(arguments), arguments, self.shape) for _ in range(2))
        return first == second

    def _identity(self, whole: Any, text: str, sent: Json) -> str:
        again = self._validator(text) if self.shape.generates or not self.shape.names else whole
        values = parts_of(whole) or {}
        kept = values if again is whole else keys.steady(values, parts_of(again) or {}, sent, self.shape)
        if isinstance(whole, Mapping) and self.shape.names:
            return keys.of_arguments(kept, self.shape.defaults(), sent, self.shape)
        if isinstance(whole, Mapping):
            # With no types to ask, nothing says where a value that was not sent has come from.
            is_plain = all(name in sent or value == self._defaults.get(name) for name, value in values.items())
            return keys.of_arguments({**sent, **kept} if is_plain else sent, self._defaults, sent)
        for name in values:
            if kept[name] is not values[name]:
                object.__setattr__(whole, name, kept[name])
                object.__setattr__(again, name, kept[name])
        with suppress(Exception):  # A validator has made an object that only the JSON can stand for.
            if (form := keys.canonical(whole, sent, self.shape)) == keys.canonical(again, sent, self.shape):
                return form
        return keys.canonical(sent)

    def bind(self, function: Callable[..., Any], values: Json, context: MakeContext) -> Callable[[], Any]:
        assert isinstance(values, _Values)
        return functools.partial(function, json.loads(values.text), context())
