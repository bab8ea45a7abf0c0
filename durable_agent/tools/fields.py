"""The fields of a model or a dataclass, and which of their defaults never change."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, time
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined

ABSENT: Any = PydanticUndefined


def parts_of(value: Any) -> Mapping[Any, Any] | None:
    """The fields or items of a value, or None if it has none."""
    if isinstance(value, BaseModel):
        return dict(BaseModel.__iter__(value))  # A model may have an __iter__ of its own.
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else None


def default_of(constant: Any, factory: Any) -> Any:
    """`ABSENT` if it may differ from one time to the next, as with `date.today`, whose two results would agree."""
    if (isinstance(factory, type) and not generated_fields(factory)) or _is_literal(factory):
        with suppress(Exception):
            if (made := factory()) == factory() and not _may_be_dated(made):
                return made
    return constant


def dataclass_defaults(kind: type) -> dict[str, Any]:
    return {name: default_of(*declared) for name, declared in _declared_defaults(kind).items()}


@lru_cache(maxsize=256)
def generated_fields(kind: type) -> list[str]:
    """Of a dataclass, which does not remember whether they were given. Any other class has none."""
    declared = _declared_defaults(kind) if dataclasses.is_dataclass(kind) else {}
    return [
        name
        for name, (fixed, factory) in declared.items()
        if callable(factory) and default_of(fixed, factory) is ABSENT
    ]


def _declared_defaults(kind: Any) -> dict[str, list[Any]]:
    declared = {}
    for field in dataclasses.fields(kind):
        source: Any = field.default if isinstance(field.default, FieldInfo) else field
        both = source.default, source.default_factory
        declared[field.name] = [ABSENT if part is dataclasses.MISSING else part for part in both]
    return declared


def _may_be_dated(made: Any) -> bool:
    if isinstance(made, BaseModel) and not made.model_fields_set:
        return False  # What it has generated plays no part in a key.
    return any(isinstance(part, date | time) for part in (parts_of(made) or {}).values())


def _is_literal(factory: Any) -> bool:
    """Such as `lambda: ["ops"]`, which reads nothing outside itself."""
    if not isinstance(factory, FunctionType):
        return False
    code = factory.__code__
    has_inner_code = any(isinstance(constant, CodeType) for constant in code.co_consts)
    return not (code.co_names or code.co_freevars or code.co_varnames or has_inner_code)
