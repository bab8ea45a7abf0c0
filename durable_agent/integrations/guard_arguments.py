"""The arguments of another framework's tool, read by that framework's own validator."""

import functools
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any

from durable_agent.tools import defaults, identity
from durable_agent.tools.context import MakeContext
from durable_agent.tools.reading import parts_of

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
        self.schema = dict(schema)
        self._validator, self._injected = validator, injected
        fields = schema.get("properties", {})
        self.names = tuple(fields)
        # A tool that passes its arguments on to a server has a validator that fills in nothing.
        self.defaults = {name: f["default"] for name, f in fields.items() if isinstance(f, dict) and "default" in f}
        self._identities: dict[str, str] = {}

    def validate(self, arguments: str) -> Json:
        fields = parts_of(self._validator(arguments)) or {}
        checked = {name: value for name, value in fields.items() if name not in self._injected}
        declared = {name: value for name, value in json.loads(arguments).items() if name in self.names}
        values = _Values({**dict.fromkeys(self.names), **self.defaults, **declared, **checked})
        values.text = arguments
        return values

    def received(self, values: Json) -> Any:
        return dict(values)

    def identity_of(self, sent: Json) -> str:
        """It is remembered, so that a call's run and its key rest on one answer."""
        text = json.dumps(sent)
        if text not in self._identities:
            self._identities[text] = identity.meaning("", identity.read(self, text, self.validate(text)))
        return self._identities[text]

    def is_repeatable(self, arguments: str) -> bool:
        """If not, the framework's validation gives the tool other values than ours gives the hooks."""
        first, second = (defaults.trace(self.validate(arguments), json.loads(arguments)) for _ in range(2))
        return first == second

    def bind(self, function: Callable[..., Any], values: Json, context: MakeContext) -> Callable[[], Any]:
        assert isinstance(values, _Values)
        return functools.partial(function, json.loads(values.text), context())
