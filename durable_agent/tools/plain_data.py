"""Converts any value to data that JSON can hold.

A part that cannot be converted is replaced by a note that says so. Only what its author has marked as not to be shown
is withheld without a note: a field with `repr=False`, and a secret.
"""

import dataclasses
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence, Set
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from io import IOBase
from types import SimpleNamespace
from typing import Any
from uuid import UUID

from pydantic_core import to_json, to_jsonable_python

from durable_agent.text import shorten
from durable_agent.tools import foreign, unusable
from durable_agent.tools.foreign import HIDDEN, Fields, Missing

FINISHED = frozenset((str, int, float, bool, type(None)))
"""The types that need no conversion."""
StandIn = Callable[[object], str | Missing | None]
"""A function that sees each object in a value, and returns a text to record in its place, or None to leave it."""

_MAX_DEPTH = 200
"""The deepest nesting that is converted. pydantic writes no more than 255 levels."""
_SCALARS = (str, int, float, Decimal, date, time, timedelta, UUID)
_CYCLE = Missing("a value that contains itself", "Return it without the cycle.")


class Converter:
    """The converter for one value. After `data` has run, `missing` lists the parts that could not be converted."""

    def __init__(self, stand_in: StandIn) -> None:
        self.missing: dict[Missing, None] = {}
        self._stand_in = stand_in
        self._above: set[int] = set()
        self._seen: dict[int, Any] = {}
        """The values met so far, by id. Holding each one keeps another object from getting its id."""

    def data(self, value: Any) -> Any:
        """Return the value as plain data. An exception from reading a part of it becomes a note."""
        if type(value) in FINISHED:
            return value
        key = id(value)
        is_again = key in self._seen
        # Values that all contain each other have too many paths to follow, so after one cycle each is written once.
        is_cycle = is_again and (key in self._above or _CYCLE in self.missing)
        if is_cycle and not foreign.orm_state(value):
            return self._say(_CYCLE)
        if len(self._above) >= _MAX_DEPTH:
            return self._say(Missing(f"a value more than {_MAX_DEPTH} levels deep", "Return a flatter one."))
        self._seen[key] = value
        self._above.add(key)
        try:
            data = self._convert(value, is_again)
        except Exception as error:
            data = self._say(unreadable(value, error))
        self._above.discard(key)
        if not (data and isinstance(data, dict | list)):
            self._seen.pop(key, None)  # It has no parts, so it is in no cycle.
        return data

    def _convert(self, value: Any, is_again: bool) -> Any:
        if type(value) is dict:
            return self._record(value.items())
        if type(value) is list:
            return list(map(self.data, value))
        if isinstance(value, Fields):
            return self._record(value.pairs)
        if isinstance(value, Missing):
            return self._say(value)
        if (text := self._stand_in(value)) is not None:
            return self.data(text)
        if "durable_agent.Attachment" in foreign.lineage(value):
            return self._say(Missing("an Attachment", "Only a tool's own result can hold one."))
        if (simpler := foreign.read(value)) is not value:
            return self.data(simpler)
        if isinstance(value, Enum):
            return self.data(value.value)
        if isinstance(value, _SCALARS):
            return to_jsonable_python(value, inf_nan_mode="constants")
        if hasattr(type(value), "get_secret_value"):
            return HIDDEN
        if isinstance(value, bytes | bytearray | memoryview):
            return self.data(_bytes_as_text(bytes(value)))
        if state := foreign.orm_state(value):
            # Related records usually point back to each other, so each has its relationships written once.
            hidden = hidden_fields(value)
            return self._record(pair for pair in foreign.orm_fields(state, not is_again) if pair[0] not in hidden)
        if hasattr(type(value), "__pydantic_serializer__"):
            with suppress(Exception):  # Its fields are then read one by one.
                # Only pydantic knows the aliases and the serializers, so it is told what to leave out.
                data = to_jsonable_python(
                    value, exclude=self._excluded(value), inf_nan_mode="constants", fallback=self.data
                )
                return self.data(data)
        if (fields := _shown_fields(value)) is not None:
            return self._record(fields.items())
        if isinstance(value, Mapping | SimpleNamespace):
            return self._record((value if isinstance(value, Mapping) else vars(value)).items())
        if isinstance(value, Sequence | Set | MappingView | Iterator) and not isinstance(value, range | IOBase):
            return list(map(self.data, value))  # type: ignore[arg-type]
        if (simpler := foreign.exported(value)) is not value:
            return self.data(simpler)
        return self.data(_as_text(value))

    def _record(self, pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
        record: dict[str, Any] = {}
        for key, part in pairs:
            name = first = key if type(key) is str else self._name(key)
            count = 1
            while name in record:  # Two columns of a join may have one name.
                count += 1
                name = f"{first} ({count})"
            record[name] = self.data(part)
        return record

    def _name(self, key: Any) -> str:
        if isinstance(key, tuple):
            return ",".join(self._name(part) for part in key if part != "")
        data = self.data(key)
        return str(data) if data is None or isinstance(data, str) else to_json(data).decode()

    def _excluded(self, value: Any) -> Any:
        """Return the hidden fields at any depth, in the form of pydantic's `exclude` argument.

        Raise `ValueError` if that argument cannot express what has to be left out.
        """
        if type(value) in FINISHED:
            return None
        hidden = hidden_fields(value)
        if hasattr(type(value), "__pydantic_serializer__") and getattr(value, "__pydantic_root_model__", False):
            return self._excluded(value.root)
        if self._stand_in(value) is not None or foreign.orm_state(value):
            raise ValueError("pydantic would write a part of it.")
        parts: Mapping[Any, Any] | None = value if isinstance(value, Mapping) else _shown_fields(value)
        if isinstance(value, list | tuple | deque | Set):
            parts = dict(enumerate(value))
        inner = {name: found for name, part in (parts or {}).items() if (found := self._excluded(part))}
        if inner and (isinstance(value, Set) or not all(isinstance(name, str | int) for name in inner)):
            raise ValueError("pydantic can exclude only by a name or a position.")
        return inner | dict.fromkeys(hidden, True) or None

    def _say(self, missing: Missing) -> str:
        self.missing[missing] = None
        return f"[could not be recorded: {missing.what}]"


def unreadable(value: Any, error: Exception) -> Missing:
    """Return the placeholder for a value that raised `error` when it was read."""
    return Missing(
        f"an object of type {type(value).__name__}, whose reading raised {type(error).__name__}", unusable.REMEDY
    )


def hidden_fields(record: Any) -> set[str]:
    return {name for name, is_shown in (declared_fields(type(record)) or {}).items() if not is_shown}


def _shown_fields(record: Any) -> dict[str, Any] | None:
    """Return the visible fields of a dataclass, a pydantic model or an attrs object, or None for any other value."""
    if (declared := declared_fields(type(record))) is None:
        return None
    # With attrs, a field's `repr` may be a function that masks its value.
    fields = {
        name: shown(getattr(record, name)) if callable(shown) else getattr(record, name, None)
        for name, shown in declared.items()
        if shown
    }
    return fields | (getattr(record, "model_extra", None) or {})


def declared_fields(kind: Any) -> dict[str, Any] | None:
    """Return whether each field of a dataclass, pydantic model or attrs class is shown, or None for any other class."""
    if "pydantic.BaseModel" in foreign.lineage_of(kind):
        if not hasattr(kind, "model_fields"):  # This is a model of pydantic.v1.
            infos = {name: field.field_info for name, field in kind.__fields__.items()}
        else:
            infos = kind.model_fields | kind.model_computed_fields
        return {name: info.repr and getattr(info, "exclude", None) is not True for name, info in infos.items()}
    if dataclasses.is_dataclass(kind):
        # A pydantic dataclass may have the setting in a `Field`, which is then the default or in the annotation.
        infos = getattr(kind, "__pydantic_fields__", {})
        return {
            field.name: field.repr and getattr(infos.get(field.name), "repr", True)
            for field in dataclasses.fields(kind)
        }
    if hasattr(kind, "__attrs_attrs__"):
        return {field.name: field.repr for field in kind.__attrs_attrs__}
    return None


def _bytes_as_text(data: bytes) -> str | Missing:
    with suppress(UnicodeDecodeError):
        return data.decode()
    if len(data) <= 256:  # Short binary data is probably a hash or an id.
        return repr(data)
    return Missing(f"{len(data):,} bytes of binary data", "Return an Attachment, or text.")


def _as_text(value: Any) -> str | Missing:
    """Return an unknown object's text if that text is its value, and otherwise a placeholder.

    The object's attributes are not read, because they may be credentials.
    """
    kind: Any = type(value)
    text, shown = str(value), repr(value)
    if "*****" in shown:  # This is another library's secret, whose `str` would give it away.
        return shown
    # By convention, a repr in angle brackets describes an object without giving its value.
    is_description = (text if kind.__repr__ is object.__repr__ else shown).startswith("<")
    is_abridged = hasattr(kind, "__len__") and re.search(r"\.\.\.|…", text)
    if not (is_description or is_abridged):
        return text
    is_telling = " at 0x" not in text and not is_abridged
    return Missing(
        f"an object of type {kind.__name__}" + (f", shown as {shorten(text, 200)}" if is_telling else ""),
        unusable.REMEDY,
    )
