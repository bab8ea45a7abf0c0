"""Turns validated arguments into a `Reading`: plain data that can be compared, and a record of what was filled in.

It looks only at values, never at a type's schema. To tell a constant default from a generated one, such as a fresh
UUID, it compares two validations of the same JSON.
"""

import dataclasses
import re
from collections import deque
from collections.abc import Iterator, Mapping, Set
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined, to_jsonable_python

from durable_agent import forms
from durable_agent.credentials import is_secret, may_be_ordinary
from durable_agent.repeats import Reading

ABSENT: Any = PydanticUndefined
"""The marker for a value that was not given, as opposed to None."""
SCALARS = frozenset((str, int, float, Decimal, bool, type(None)))


class Sparse(dict[str, Any]):
    """Arguments that reach their tool as they were sent, so that it can tell which were left out."""

    defaults: Mapping[str, Any] = {}


def parts_of(value: Any) -> Mapping[Any, Any] | None:
    """Return the fields or items of a value, by name or position, or None if it is not a container."""
    if type(value) is dict:
        return value
    if isinstance(value, BaseModel):
        return dict(BaseModel.__iter__(value))  # A model may have an __iter__ of its own.
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else None


def is_root_model(value: Any) -> bool:
    """Return True for a pydantic `RootModel`.

    Importing that class for an `isinstance` would build a model, and slow down the start of every process.
    """
    return isinstance(value, BaseModel) and value.__pydantic_root_model__


def is_plain(values: Any, sent: Mapping[str, Any], defaults: Mapping[str, Any]) -> bool:
    """Return True if each value is a scalar that was sent or is a constant default.

    Otherwise `read` needs a second validation.
    """
    return type(values) is dict and all(
        type(value) in SCALARS and (sent.get(name) not in (None, "") or value == sent.get(name, defaults.get(name)))
        for name, value in values.items()
    )


def read(values: Any, again: Any, sent: Mapping[str, Any], defaults: Mapping[str, Any]) -> Reading:
    """Return the `Reading` of a call's arguments.

    `values` and `again` are two validations of `sent`. `defaults` are the constant defaults of the parameters.
    """
    parts, others, reader = parts_of(values) or {}, parts_of(again) or {}, _Reader()
    # An argument that has no parameter's name was sent under a parameter's alias.
    aliased = {name: part for name, part in sent.items() if name not in parts}
    data: dict[str, Any] = {}
    at_default, can_tell = [], type(values) is not dict and isinstance(values, BaseModel | Sparse)
    for name, value in parts.items():
        is_sent = name in sent
        is_unset = can_tell and (_is_unset(values, name) or (isinstance(values, Sparse) and not is_sent))
        if is_unset:
            reader.unset.add(name)
        if value is None and can_tell:
            # The tool can tell a null that was sent from one that was not.
            data |= {} if is_unset else {name: None}
            continue
        fixed = None if is_sent else name in defaults
        if not (is_sent and type(value) in SCALARS):
            value = reader.parameter(name, value, others.get(name), sent.get(name, ABSENT), aliased, fixed)
        data[name] = value
        if not (is_sent or aliased) or (name in defaults and _is_default(data[name], defaults[name])):
            at_default.append(name)
    return Reading(
        data,
        tuple(at_default),
        tuple(sorted(reader.unset)),
        reader.constants,
        tuple(reader.generated),
        tuple(sorted(reader.unread)),
    )


def plain(value: Any) -> Any:
    """Return a value that did not come from JSON as plain data. Raise `ValueError` if a part of it cannot be read."""
    reader = _Reader()
    data = reader.value(value, None, ABSENT, (), None)
    if reader.is_opaque:
        raise ValueError(f"A {type(value).__name__} cannot be compared.")
    return data


def _is_default(data: Any, default: Any) -> bool:
    try:
        return forms.exact(data) == forms.exact(plain(default))
    except Exception:  # The default is a sentinel object, which no JSON can express.
        return False


class _Reader:
    """A walk over validated values, which collects the fields of a `Reading` on its way."""

    def __init__(self) -> None:
        self.unset: set[str] = set()
        self.unread: set[str] = set()
        self.constants: dict[str, Any] = {}
        self.generated: dict[str, None] = {}
        self.is_opaque = False
        """True if the current parameter has a part that cannot be read, so that its JSON has to stand for it."""

    def parameter(self, name: str, value: Any, again: Any, sent: Any, aliased: Any, fixed: bool | None) -> Any:
        self.is_opaque = False
        try:
            data = self.value(value, again, sent, (name,), fixed)
        except Exception:
            data = self._opaque(type(value).__qualname__)
        return {"value": data, "sent": aliased if sent is ABSENT else sent} if self.is_opaque else data

    def value(self, value: Any, again: Any, sent: Any, path: tuple[str, ...], fixed: bool | None) -> Any:
        """Return one value as plain data.

        `again` is the same value from the second validation, and `sent` is its JSON. `fixed` is None for a value that
        was sent, True for a constant default and False for a generated one.
        """
        if fixed is None and type(value) in SCALARS:
            return value
        if is_root_model(value):
            return self.value(value.root, getattr(again, "root", None), sent, path, fixed)
        if (parts := None if type(value) in SCALARS else parts_of(value)) is None:
            data = self._leaf(value)
            if fixed is not None:
                self._filled(path, value, data, fixed and forms.exact(data) == forms.exact(self._leaf(again)))
            return data
        if value is again and parts and isinstance(sent, str | int):
            # A validator has looked up a live record. The effect may change it, and another may have equal fields.
            return self._opaque(type(value).__qualname__)
        others = parts_of(again) or {}
        if isinstance(value, list | tuple | deque) and not hasattr(value, "_fields"):
            items = dict(enumerate(sent)) if isinstance(sent, list) else {}
            if not parts and fixed:
                self._filled(path, value, [], True)
            places = ((n, (*path, "*" if fixed is None else str(n))) for n in parts)
            return [self.value(parts[n], others.get(n), items.get(n, ABSENT), at, fixed) for n, at in places]
        return self._record(value, parts, others, sent, path, fixed)

    def _record(
        self, value: Any, parts: Mapping[Any, Any], others: Any, sent: Any, path: tuple[str, ...], fixed: bool | None
    ) -> dict[str, Any]:
        if hasattr(value, "_fields"):
            parts, others = value._asdict(), dict(zip(value._fields, others.values(), strict=False))
            sent = dict(zip(value._fields, sent, strict=False)) if isinstance(sent, list) else sent
        data: dict[str, Any] = {} if isinstance(value, Mapping) else {forms.CLASS: type(value).__qualname__}
        if isinstance(sent, dict) and all(isinstance(key, str) for key in parts):
            self.unread.update(".".join((*path, name)) for name in sent.keys() - parts.keys())
        for key, part in parts.items():
            name = key if isinstance(key, str) else to_jsonable_python(key)
            given = sent.get(str(name), ABSENT) if isinstance(sent, dict) else ABSENT
            if isinstance(value, BaseModel):
                is_left_out = _is_unset(value, key)
            else:
                is_left_out = given is ABSENT and isinstance(sent, dict) and isinstance(key, str)
            if is_left_out and isinstance(value, BaseModel | Sparse):
                self.unset.add(key)
            inner = not _has_factory(value, key) if is_left_out else fixed
            read = self.value(part, others.get(key), given, (*path, str(name)), inner)
            # A null that was sent is often an order to clear the field, so it differs from one that was filled in.
            if not (part is None and is_left_out and isinstance(value, BaseModel)):
                data[key if isinstance(key, str) else forms.exact(plain(key))] = read
        if isinstance(value, BaseModel) and value.__pydantic_private__:
            data["\0private"] = self.value(value.__pydantic_private__, None, ABSENT, path, None)
        if dataclasses.is_dataclass(value) and len(value.__dataclass_fields__) > len(parts):
            self.is_opaque = True  # The dataclass may take an InitVar, which it does not keep.
        return data

    def _leaf(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return self.value(value.value, None, ABSENT, (), None)
        if value is None or isinstance(value, str | int | float | Decimal):
            return value
        if isinstance(value, Set):
            return sorted((self.value(item, None, ABSENT, ("*",), None) for item in value), key=forms.exact)
        if hasattr(value, "get_secret_value"):
            # Every secret serialises to the same stars, which would make different effects look alike.
            return self.value(value.get_secret_value(), None, ABSENT, (), None)
        if isinstance(value, bytes | bytearray):
            return value.decode("latin-1")
        if isinstance(value, datetime) and value.utcoffset() is not None:
            return value.astimezone(UTC).isoformat()
        if isinstance(value, Iterator):  # Reading an iterator would leave it empty for the tool.
            return self._opaque("iterator")
        try:
            return to_jsonable_python(value)
        except ValueError:
            # An object's address differs between processes, so it is left out.
            return self._opaque(re.sub(r" at 0x\w+", "", repr(value)))

    def _opaque(self, description: str) -> str:
        self.is_opaque = True
        return description

    def _filled(self, path: tuple[str, ...], value: Any, data: Any, is_constant: bool) -> None:
        """Record a value that was filled in and not sent, either as generated or as a constant default."""
        if not is_constant:
            self.generated[path[0]] = None
            return
        shown, name = to_jsonable_python(data, inf_nan_mode="strings"), ".".join(path)
        if self.is_opaque or self.constants.get(name, ABSENT) == shown:
            return
        if secret_names := [part for part in path if is_secret(part, value)]:
            if not all(may_be_ordinary(part, value) for part in secret_names):
                return
            # The value is not shown, but it may say what the call acts on, so a change of it must be noticed.
            shown = f"[redacted {forms.digest(forms.exact(data))[:6]}]"
        while self.constants.setdefault(name, shown) != shown:  # The members of a union may share a field's name.
            name += "'"


def _is_unset(value: Any, name: str) -> bool:
    return isinstance(value, BaseModel) and name not in value.model_fields_set


def _has_factory(record: Any, name: str) -> bool:
    field: Any = None
    if isinstance(record, BaseModel):
        field = type(record).model_fields.get(name)
    elif dataclasses.is_dataclass(record):
        field = record.__dataclass_fields__[name]
        field = field.default if isinstance(field.default, FieldInfo) else field
    return callable(getattr(field, "default_factory", None))
