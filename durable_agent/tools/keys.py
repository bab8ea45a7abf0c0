"""When two calls are the same work: a canonical form of their arguments, and its hash."""

import dataclasses
import functools
import hashlib
import re
import unicodedata
from collections import deque
from collections.abc import Mapping, Set
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import PydanticUndefined, to_jsonable_python

from durable_agent.records import Window


def work_key(tenant: str | None, window: Window, within: str | None, tool: str, identity: str) -> str:
    """Journals hold these and providers have seen them, so the form can never change."""
    parts = _scope(tenant, window, within, tool) + _sized("s", identity)
    return hashlib.sha256(parts.encode(errors="surrogatepass")).hexdigest()


@functools.lru_cache(maxsize=256)
def _scope(*parts: str | None) -> str:
    return "".join("-" if part is None else _sized("s", part) for part in parts)


def canonical(value: Any, sent: Any = None) -> str:
    """Text that is equal for two values exactly when they mean the same.

    `sent` is the JSON that `value` was validated from: a dataclass does not remember which fields were given.
    """
    if isinstance(value, Enum):
        return canonical(value.value)
    if isinstance(value, str):
        return _sized("s", unicodedata.normalize("NFC", value))
    if value is None or isinstance(value, bool):
        return f"{value};"
    if isinstance(value, int | float | Decimal):
        return _sized("n", _number(value))
    if isinstance(value, Mapping):
        return _object({canonical(key): canonical(item, _part(sent, key)) for key, item in value.items()})
    if isinstance(value, list | tuple | deque):
        return _sized("l", "".join(canonical(item, _part(sent, n)) for n, item in enumerate(value)))
    if isinstance(value, Set):
        return _sized("l", "".join(sorted({canonical(item) for item in value})))
    if isinstance(value, bytes | bytearray):
        return _sized("b", value.hex())
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return canonical(value.astimezone(UTC).isoformat())
    if isinstance(value, BaseModel):
        defaults = {name: field.default for name, field in type(value).model_fields.items()}
        defaults |= {name: _empty_default(field.default_factory) for name, field in _factories(value)}
        tags = {name for name, field in type(value).model_fields.items() if _is_tag(field.annotation)}
        given = {name: item for name, item in value if name in value.model_fields_set or name in tags}
        return canonical_fields(given, defaults | dict.fromkeys(tags, PydanticUndefined), sent)
    if dataclasses.is_dataclass(value):
        return _dataclass(value, sent)
    if hasattr(value, "get_secret_value"):
        # Every secret serialises to the same stars, which would make different work look alike.
        return canonical(value.get_secret_value())
    return canonical(to_jsonable_python(value))


def canonical_fields(given: Mapping[str, Any], defaults: Mapping[str, Any], sent: Any) -> str:
    """Fields that equal their default are left out, so spelling one out, or adding one, changes no key."""
    fields = {}
    for name, value in given.items():
        form = canonical(value, _part(sent, name))
        if name not in defaults or not _is_default(form, defaults[name]):
            fields[canonical(name)] = form
    return _object(fields)


def is_blank(key: Any) -> bool:
    """A key with a blank part would be shared by unrelated calls."""
    if isinstance(key, Mapping):
        key = list(key.values())
    if isinstance(key, list | tuple | Set):
        return not key or any(map(is_blank, key))
    return key is None or (isinstance(key, str | bytes) and not key.strip())


def _is_default(form: str, default: Any) -> bool:
    if default is PydanticUndefined:
        return False
    try:
        return form == canonical(default)
    except ValueError:  # A sentinel object, which no JSON can spell out.
        return False


def _is_tag(annotation: Any) -> bool:
    """A field with one possible value says which member of a union this is, so it counts even as a default."""
    if isinstance(annotation, str):  # A dataclass keeps postponed annotations as text.
        return re.fullmatch(r"(\w+\.)?Literal\[[^,]+\]", annotation) is not None
    return get_origin(annotation) is Literal and len(get_args(annotation)) == 1


def _factories(model: BaseModel) -> list[tuple[str, Any]]:
    return [(name, field) for name, field in type(model).model_fields.items() if field.default_factory]


def _empty_default(factory: Any) -> Any:
    """Other factories, such as `uuid4`, give no value to compare with."""
    return factory() if factory in (list, dict, set, tuple, frozenset) else PydanticUndefined


def _dataclass(value: Any, sent: Any) -> str:
    given, defaults = {}, {}
    for field in dataclasses.fields(value):
        has_factory = field.default_factory is not dataclasses.MISSING
        if has_factory and isinstance(sent, dict) and field.name not in sent:
            continue
        given[field.name] = getattr(value, field.name)
        has_default = field.default is not dataclasses.MISSING and not _is_tag(field.type)
        defaults[field.name] = field.default if has_default else _empty_default(field.default_factory)
    return canonical_fields(given, defaults, sent)


def _number(value: int | float | Decimal) -> str:
    number = Decimal(float.__repr__(value)) if isinstance(value, float) else Decimal(value)
    sign, digits, exponent = number.as_tuple()
    if not isinstance(exponent, int):
        return str(number)
    # Decimal.normalize() would round to the context's precision.
    significant = "".join(map(str, digits)).rstrip("0")
    return f"{'-' * sign}{significant}e{exponent + len(digits) - len(significant)}" if significant else "0"


def _part(sent: Any, at: Any) -> Any:
    if isinstance(sent, dict):
        return sent.get(at)
    return sent[at] if isinstance(sent, list) and isinstance(at, int) and 0 <= at < len(sent) else None


def _object(fields: dict[str, str]) -> str:
    return _sized("o", "".join([name + form for name, form in sorted(fields.items())]))


def _sized(tag: str, text: str) -> str:
    return f"{tag}{len(text)}:{text}"
