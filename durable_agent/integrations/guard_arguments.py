"""Reads the arguments of another framework's tool with that framework's own validator."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from durable_agent import forms
from durable_agent.tools import defaults, identity
from durable_agent.tools.context import MakeContext
from durable_agent.tools.definition import Tool
from durable_agent.tools.given import as_json
from durable_agent.tools.identity import Arguments
from durable_agent.tools.json_schema import SchemaParameters
from durable_agent.tools.reading import ABSENT, Sparse, parts_of
from durable_agent.transcript import arguments_of

Json = dict[str, Any]
Validator = Callable[[str], Any]
"""A function from JSON text to the tool's values, as a mapping, a model or a dataclass.

It raises `ValueError` if the arguments do not fit.
"""
_WHOLE = ""
"""The name under which a record is compared as a whole. No part of the JSON corresponds to it."""


class _Values(dict[str, Any]):
    text: str
    received: Any


class ForeignParameters:
    """The implementation of `Parameters` for another framework's tool.

    It uses the framework's validator, because a schema alone cannot tell that "80.00" and 80 are one `Decimal`, and so
    one effect.
    """

    description = ""
    takes_context = False
    has_validators = True

    def __init__(
        self, schema: Mapping[str, Any], validator: Validator, injected: Collection[str] = (), *, whole: bool = False
    ) -> None:
        """Wrap a validator. `injected` names the parameters that the framework fills in and the model does not send.

        With `whole`, the tool gets the very object that the validator makes, and not its fields as keywords.
        """
        self.schema = dict(schema)
        self._validator, self._injected, self._whole = validator, injected, whole
        fields = schema.get("properties", {})
        self.names = tuple(fields)
        self.handles: dict[str, str] = {}
        self.defaults = {name: f["default"] for name, f in fields.items() if isinstance(f, dict) and "default" in f}

    @classmethod
    def of_schema(cls, schema: Mapping[str, Any], tool: str) -> "ForeignParameters":
        """Return the parameters of a tool that has only a JSON schema, and gets its arguments as they were sent."""
        checked = SchemaParameters(schema, tool, ())
        return cls(schema, lambda text: checked.received(checked.validate(text)), whole=True)

    @classmethod
    def unchecked(cls, schema: Mapping[str, Any]) -> "ForeignParameters":
        """Return parameters that accept any arguments, for a tool that checks its own or leaves that to its server."""

        def read(text: str) -> Sparse:
            values = Sparse({name: part for name, part in parameters.defaults.items() if part is not None})
            values.update(arguments_of(text))
            values.defaults = parameters.defaults
            return copy.deepcopy(values)

        parameters = cls(schema, read, whole=True)
        return parameters

    def validate(self, arguments: str) -> Json:
        made = self._validator(arguments)
        checked = {name: value for name, value in (parts_of(made) or {}).items() if name not in self._injected}
        if isinstance(made, BaseModel):
            # A schema lists a default under the field's alias, and leaves out one that is not JSON.
            fields = type(made).model_fields.items()
            self.defaults |= {name: f.default for name, f in fields if f.default is not ABSENT and name in checked}
        declared = {name: value for name, value in arguments_of(arguments).items() if name in self.names}
        values = _Values({**dict.fromkeys(self.names), **self.defaults, **declared, **checked})
        values.text, values.received = arguments, checked
        if self._whole:
            # Private attributes are compared only for a nested value, so such a record is nested under `_WHOLE`.
            values.received = {**checked, _WHOLE: made} if _has_more_than_fields(made) else made
        return values

    def received(self, values: Json) -> Any:
        assert isinstance(values, _Values)
        return values.received

    def is_repeatable(self, arguments: str) -> bool:
        """Return True if validating these arguments twice gives the same values.

        If it does not, the framework's validation gives the tool other values than the guard's gives the hooks.
        """
        first, second = (defaults.trace(self.validate(arguments), arguments_of(arguments)) for _ in range(2))
        return first == second

    def type_of(self, name: str) -> Any:
        return Any

    def completed(self, values: dict[str, Any]) -> dict[str, Any]:
        return self.validate(as_json(values, "args"))

    def bind(self, function: Callable[..., Any], values: Json, context: MakeContext) -> Callable[[], Any]:
        assert isinstance(values, _Values)
        return functools.partial(function, arguments_of(values.text), context())


def meanings_of(tool: Tool[..., Any], text: str, arguments: Arguments) -> list[str]:
    """Return digests of a call that leave generated values out. Two calls that share one are the same call."""
    meanings = [] if _WHOLE in arguments.reading.data else [identity.meaning(tool.name, arguments)]
    if arguments.reading.generated:
        # `meaning` takes a parameter's JSON for it if any part is generated, and so tells 80 from "80.00" there.
        again = identity.read(tool.parameters, text, tool.parameters.validate(text))
        steady = _in_common(arguments.reading.data, again.reading.data)
        # A value that was sent counts even if a validator makes something new of it each time, as a salted hash is.
        meanings.append(forms.digest(forms.exact([tool.name, steady, sorted(_values_in(arguments.sent))])))
    return meanings


def _in_common(one: Any, other: Any) -> Any:
    if isinstance(one, dict) and isinstance(other, dict):
        return {name: _in_common(part, other.get(name)) for name, part in one.items()}
    if isinstance(one, list) and isinstance(other, list):
        return list(map(_in_common, one, other))
    return one if one == other else None


def _values_in(sent: Any) -> Iterator[str]:
    """Yield a form of each value that was sent, without its name, which may be an alias.

    A number has the same form whether or not it is written as text, and a blank value is skipped.
    """
    if isinstance(sent, dict | list):
        for part in sent.values() if isinstance(sent, dict) else sent:
            yield from _values_in(part)
    elif loose := forms.loose(sent):
        yield forms.exact(sent) if loose.startswith("s") else loose


def _has_more_than_fields(record: Any) -> bool:
    """Return True for a model with private attributes, or a dataclass that may take an `InitVar`."""
    if dataclasses.is_dataclass(record):
        return len(record.__dataclass_fields__) > len(dataclasses.fields(record))
    return isinstance(record, BaseModel) and bool(record.__pydantic_private__)
