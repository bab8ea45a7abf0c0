"""The arguments of another framework's tool, read by that framework's own validator."""

import functools
import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from durable_agent.tools.context import ToolContext
from durable_agent.tools.keys import of_arguments
from durable_agent.tools.shapes import PLAIN

Json = dict[str, Any]
Validator = Callable[[str], Mapping[str, Any]]
"""From JSON text to the values that the tool would get. It raises a `ValueError` for arguments that do not fit."""


class ModelFields(dict[str, Any]):
    """The values of a pydantic model, which remembers the fields that were given, under whatever name."""

    def __init__(self, model: Any, hidden: Collection[str] = ()) -> None:
        is_v2 = isinstance(model, BaseModel)
        # A model may have an __iter__ of its own.
        super().__init__(pair for pair in (BaseModel.__iter__(model) if is_v2 else model) if pair[0] not in hidden)
        self.given: set[str] = self.keys() & (model.model_fields_set if is_v2 else model.__fields_set__)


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
        """The validated fields that were given, by field name. A default may be a fresh UUID, so none counts."""
        sent = json.loads(arguments)
        given, forms = self._read(sent)
        for name, value in list(sent.items()):
            if name in self.names and name not in self._defaults and value:
                continue  # It is required, or its default is generated and may match only today.
            rest = {key: sent[key] for key in sent if key != name}
            with suppress(Exception):  # It is required, and a validator may say so with any error.
                fewer, same = self._read(rest)
                if same == forms:  # A default that is spelled out, or an argument that never reaches the tool.
                    given, sent = fewer, rest
        return of_arguments(given, {}, sent)

    def changed(self, ready: Mapping[str, Any], arguments: str) -> set[str]:
        """The fields in which `ready` is not what the arguments validate to."""
        sent = json.loads(arguments)
        fields, again = self._validator(arguments), self._validator(arguments)
        given = self._given(fields, sent)
        # A generated default may be a clock's, which can tick between the framework's validation and ours.
        known = (name for name in fields if name in given or name in self._defaults or not fields[name])
        return (fields.keys() ^ ready.keys()) | {
            name for name in known if _form(name, again, sent) == _form(name, fields, sent) != _form(name, ready, sent)
        }

    def _read(self, sent: Json) -> tuple[Json, dict[str, str | None]]:
        """The fields that were given, and the forms of all."""
        fields, again = (self._validator(json.dumps(sent)) for _ in range(2))
        given = self._given(fields, sent)
        values = {**self._defaults, **fields}
        for name in fields:
            if (form := _form(name, fields, sent)) is None or form != _form(name, again, sent):
                # Something in it is generated or opaque, so the JSON that it may have come from stands for it.
                source = sent.get(name, {key: sent[key] for key in sent if key not in fields})
                values[name] = source if name in given else None
        return {name: values[name] for name in given}, {name: _form(name, values, sent) for name in values}

    def _given(self, fields: Mapping[str, Any], sent: Json) -> set[str]:
        if isinstance(fields, ModelFields):
            return fields.given
        # Nothing says which field an alias has filled, so each one counts that it may have.
        has_alias = not sent.keys() <= fields.keys()
        return {
            name
            for name, value in fields.items()
            if name in sent or name not in self.names or (has_alias and not self._is_default(name, value))
        }

    def _is_default(self, name: str, value: Any) -> bool:
        return name in self._defaults and self._defaults[name] == to_jsonable_python(value, fallback=repr)

    def bind(self, function: Callable[..., Any], values: Json, context: ToolContext) -> Callable[[], Any]:
        assert isinstance(values, _Values)
        return functools.partial(function, json.loads(values.text), context)


def _form(name: str, values: Mapping[str, Any], sent: Json) -> str | None:
    try:
        return of_arguments({name: values[name]}, {}, sent)
    except Exception:  # An object that a validator has made.
        return None
