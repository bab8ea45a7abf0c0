"""When two calls are the same work: a canonical form of their arguments, and its hash."""

import dataclasses
import functools
import hashlib
import re
import unicodedata
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from datetime import UTC, date, datetime, time
from decimal import Decimal
from enum import Enum
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, RootModel
from pydantic_core import from_json, to_jsonable_python

from durable_agent.records import Window
from durable_agent.tools.fields import ABSENT, dataclass_defaults, default_of, generated_fields
from durable_agent.tools.shapes import PLAIN, Shape, is_left_open


def work_key(tenant: str | None, window: Window, within: str | None, tool: str, identity: str) -> str:
    """Journals hold these and providers have seen them, so the form can never change."""
    parts = _scope(tenant, window, within, tool) + _sized("s", identity)
    return hashlib.sha256(parts.encode("utf-8", "surrogatepass")).hexdigest()


@functools.lru_cache(maxsize=256)
def _scope(*parts: str | None) -> str:
    return "".join("-" if part is None else _sized("s", part) for part in parts)


def canonical(value: Any, sent: Any = ABSENT, shape: Shape = PLAIN) -> str:
    """Text that is equal for two values exactly when they mean the same. A `ValueError` if there is none.

    `sent` is the JSON that `value` was validated from: a dataclass does not remember which fields were given.
    """
    if form_of := _SCALARS.get(type(value)):
        return form_of(value)
    if isinstance(value, Enum):
        return canonical(value.value)
    for kind, form_of in _SCALARS.items():
        if isinstance(value, kind):
            return form_of(value)
    if isinstance(value, RootModel):
        return _named(value, shape) + canonical(value.root, sent, shape)
    if _is_looked_up(value, sent):
        raise ValueError("It may be another record once the effect has changed it.")
    if isinstance(value, date | time) and sent in (None, ""):
        raise ValueError("A validator has filled it in, perhaps from the clock.")
    if isinstance(sent, str):
        with suppress(ValueError):
            sent = from_json(sent) if sent.lstrip()[:1] in "{[" else sent
    if isinstance(value, Mapping):
        parts = {key: shape.part(sent, key if isinstance(key, str) else str(to_jsonable_python(key))) for key in value}
        if shape.generated_keys and isinstance(sent, dict):
            parts = {key: part for key, part in parts.items() if part is not ABSENT or key not in shape.generated_keys}
        return _object(canonical(key) + canonical(value[key], part, shape) for key, part in parts.items())
    if isinstance(value, list | tuple | deque):
        items = (canonical(item, shape.part(sent, n), shape) for n, item in enumerate(value))
        return _named(value, shape) + _list(items)
    if isinstance(value, Set):
        if sent is not ABSENT and any(map(generated_fields, map(type, value))):
            raise ValueError("Nobody can tell which of its items was made of which JSON.")
        return _list(sorted({canonical(item, ABSENT, shape) for item in value}))
    if isinstance(value, bytes | bytearray):
        return _sized("b", value.hex())
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return canonical(value.astimezone(UTC).isoformat())
    if isinstance(value, BaseModel):
        return _model(value, sent, shape)
    if isinstance(value, Iterator) or type(value) in shape.opaque:
        raise ValueError("Not all of it can be read, or not without leaving it empty for the tool.")
    if dataclasses.is_dataclass(value):
        return _dataclass(value, sent, shape)
    if hasattr(value, "get_secret_value"):
        # Every secret serialises to the same stars, which would make different work look alike.
        return canonical(value.get_secret_value())
    return canonical(to_jsonable_python(value))


def of_arguments(values: Mapping[str, Any], defaults: Mapping[str, Any], sent: Any, shape: Shape = PLAIN) -> str:
    """An argument that was left out plays no part."""
    forms = {}
    for name, value in values.items():
        if (part := shape.part(sent, name)) is not ABSENT:
            forms[name] = _argument(value, part, shape)
    return _fields(forms, defaults, shape)


def of_named(values: Mapping[str, Any], names: Sequence[str], sent: Any, shape: Shape) -> str:
    """One name, a tuple of it, and a function that returns it all name the same work."""
    # A date that is filled in for a blank counts here: the blank would name every day's work.
    parts = {name: ABSENT if is_left_open(part := shape.part(sent, name)) else part for name in names}
    forms = [_argument(values[name], parts[name], shape) for name in names]
    return forms[0] if len(names) == 1 and isinstance(values[names[0]], list | tuple) else _list(forms)


def of_returned(key: Any, values: Mapping[str, Any], sent: Any, shape: Shape) -> str:
    """A key function was given `values`. One of them that it returns counts as it does in `of_named`."""
    sources = {
        id(value): part for name, value in values.items() if type(part := shape.part(sent, name)) in (dict, list)
    }
    if isinstance(key, list | tuple) and id(key) in sources:
        return _argument(key, sources[id(key)], shape)
    parts = key if isinstance(key, list | tuple) else [key]
    return _named(parts, shape) + _list(_argument(part, sources.get(id(part), ABSENT), shape) for part in parts)


def steady(values: Mapping[str, Any], again: Mapping[str, Any], sent: Any, shape: Shape) -> dict[str, Any]:
    """`again` is a second validation. Where its form differs, something was generated, and only the JSON counts."""
    kept = dict(values)
    for name, value in values.items():
        if (part := shape.part(sent, name)) is not ABSENT:
            kept[name] = value if _argument(value, part, shape) == _argument(again[name], part, shape) else part
    return kept


def is_blank(key: Any) -> bool:
    """A key with a blank part would be shared by unrelated calls."""
    if isinstance(key, Mapping):
        key = list(key.values())
    if isinstance(key, list | tuple | Set):
        return not key or any(map(is_blank, key))
    return key is None or (isinstance(key, str | bytes) and not key.strip())


def _argument(value: Any, sent: Any, shape: Shape) -> str:
    try:
        return canonical(value, sent, shape)
    except Exception:
        if sent is ABSENT:
            raise
        return canonical(sent)  # A validator has made an object of it, which only its JSON can stand for.


def _fields(forms: Mapping[str, str], defaults: Mapping[str, Any], shape: Shape) -> str:
    """Fields that equal their default are left out, so spelling one out, or adding one, changes no key."""
    fields = []
    for name, form in forms.items():
        if (default := defaults.get(name, ABSENT)) is ABSENT or not _is_default(form, default, shape):
            fields.append(_name(name) + form)
    return _object(fields)


_name = functools.lru_cache(maxsize=1024)(canonical)


def _is_default(form: str, default: Any, shape: Shape) -> bool:
    try:
        return form == canonical(default, ABSENT, shape)
    except Exception:  # A sentinel object, which no JSON can spell out.
        return False


def _is_looked_up(value: Any, sent: Any) -> bool:
    """A record that a validator has made of an id, and not of the record's JSON in a string."""
    is_id = isinstance(sent, int) or (isinstance(sent, str) and sent.lstrip()[:1] not in "{")
    return is_id and (isinstance(value, Mapping | BaseModel) or dataclasses.is_dataclass(value))


def _is_tag(annotation: Any) -> bool:
    """A field with one possible value says which member of a union this is, so it counts even as a default."""
    if isinstance(annotation, str):  # A dataclass keeps postponed annotations as text.
        return re.fullmatch(r"(\w+\.)?Literal\[[^,]+\]", annotation) is not None
    return get_origin(annotation) is Literal and len(get_args(annotation)) == 1


def _model(value: BaseModel, sent: Any, shape: Shape) -> str:
    fields = type(value).model_fields
    tags = {name for name, field in fields.items() if _is_tag(field.annotation)} | shape.tags(type(value))
    # A model may have an __iter__ of its own.
    given = {name: item for name, item in BaseModel.__iter__(value) if name in value.model_fields_set or name in tags}
    defaults = {name: default_of(field.default, field.default_factory) for name, field in fields.items()}
    return _record(value, given, defaults, tags, sent, shape)


def _dataclass(value: Any, sent: Any, shape: Shape) -> str:
    kind: type = type(value)
    fields = dataclasses.fields(value)
    tags = {field.name for field in fields if _is_tag(field.type)} | shape.tags(kind)
    unsent = [name for name in generated_fields(kind) if type(sent) is dict and shape.part(sent, name) is ABSENT]
    given = {field.name: getattr(value, field.name) for field in fields if field.name not in unsent}
    return _record(value, given, dataclass_defaults(kind), tags, sent, shape)


def _record(
    value: Any, given: dict[str, Any], defaults: dict[str, Any], tags: Set[str], sent: Any, shape: Shape
) -> str:
    defaults = defaults | shape.defaults(type(value)) | dict.fromkeys(tags, ABSENT)
    forms = {}
    for name, item in given.items():
        part = shape.part(sent, name)
        is_filled = part is ABSENT and isinstance(sent, dict) and isinstance(item, date | time)
        forms[name] = canonical(item, None if is_filled and item != defaults.get(name) else part, shape)
    is_picked = sent is not ABSENT and shape.is_made_by_validator(type(value))
    return _named(value, shape, is_picked) + _fields(forms, defaults, shape)


def _named(value: Any, shape: Shape, is_picked: bool = False) -> str:
    """Two classes that a union or a validator picks from may have the same fields left, once defaults are out."""
    return _sized("c", type(value).__qualname__) if is_picked or type(value) in shape.rivals else ""


def _text(value: str) -> str:
    return _sized("s", unicodedata.normalize("NFC", value))


def _number(value: int | float | Decimal) -> str:
    if type(value) is int:
        digits, exponent = str(value), 0
    else:
        number = Decimal(float.__repr__(value)) if isinstance(value, float) else Decimal(value)
        sign, numerals, power = number.as_tuple()
        if not isinstance(power, int):
            return _sized("n", str(number))
        digits, exponent = "-" * sign + "".join(map(str, numerals)), power
    # Decimal.normalize() would round to the context's precision.
    significant = digits.rstrip("0")
    return _sized("n", "0" if value == 0 else f"{significant}e{exponent + len(digits) - len(significant)}")


_SCALARS: dict[type, Callable[[Any], str]] = {
    str: _text,
    **dict.fromkeys((bool, NoneType), lambda value: f"{value};"),
    **dict.fromkeys((int, float, Decimal), _number),
}


def _list(forms: Iterable[str]) -> str:
    return _sized("l", "".join(forms))


def _object(fields: Iterable[str]) -> str:
    return _sized("o", "".join(sorted(fields)))


def _sized(tag: str, text: str) -> str:
    return f"{tag}{len(text)}:{text}"
