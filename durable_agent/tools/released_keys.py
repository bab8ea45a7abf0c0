"""The names that format 1 gave to effects, which must go on stopping their repeats.

That format hashed the validated values, less those that were left out or equal to their default. Where its rules for
an unusual type are not reproduced here, the call is found by the mark of its JSON instead, and a person is asked.
"""

import dataclasses
import hashlib
from collections.abc import Mapping, Set
from contextlib import suppress
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, RootModel

from durable_agent import forms
from durable_agent.tools.reading import ABSENT, SCALARS, Sparse, parts_of, plain


def of_arguments(values: Any, sent: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[str]:
    parts = parts_of(values) or {}
    is_aliased = not sent.keys() <= parts.keys()
    given = {name: value for name, value in parts.items() if name in sent or is_aliased}
    usual = values.defaults if isinstance(values, Sparse) else defaults
    return _variants(lambda named: _fields(given, usual, sent, named), given)


def meanings(tool: str, values: Any, sent: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[str]:
    """By these, format 1 knew that a `run_tool` call was the one that its run id had been given before."""
    said = (f"{tool} {form}".encode(errors="surrogatepass") for form in of_arguments(values, sent, defaults))
    return [hashlib.sha256(text).hexdigest() for text in said]


def of_key(parts: list[Any], sent: list[Any]) -> list[str]:
    def form(named: bool) -> str:
        each = [_form(part, given, named) for part, given in zip(parts, sent, strict=True)]
        is_one_list = len(parts) == 1 and isinstance(parts[0], list | tuple)
        return "key" + (each[0] if is_one_list else forms.sized("l", "".join(each)))

    return _variants(form, dict(enumerate(parts)))


def _variants(form: Any, values: Mapping[Any, Any]) -> list[str]:
    """A class's name counted only if it shared a union with no tag, which a value does not show."""
    has_classes = not all(type(value) in SCALARS for value in values.values())
    with suppress(Exception):
        return [form(named) for named in (False, True)[: 1 + has_classes]]
    return []


def _form(value: Any, sent: Any, named: bool) -> str:
    if type(value) in SCALARS:
        return forms.exact(value)
    if isinstance(value, RootModel):
        return _form(value.root, sent, named)
    if isinstance(value, bytes | bytearray):
        return forms.sized("b", value.hex())
    if isinstance(value, Set):
        return forms.sized("l", "".join(sorted({_form(item, ABSENT, named) for item in value})))
    if (parts := parts_of(value)) is None:
        with suppress(ValueError):
            return forms.exact(plain(value))
        return forms.exact(sent)
    if isinstance(sent, int | str) and not isinstance(value, list | tuple) and "{" not in str(sent)[:1]:
        return forms.exact(sent)  # A validator has made a record of an id.
    if isinstance(value, Mapping):
        given = {name: part for name, part in value.items() if not isinstance(value, Sparse) or name in sent}
        return _fields(given, getattr(value, "defaults", {}), sent, named)
    if not (isinstance(value, BaseModel) or dataclasses.is_dataclass(value)):
        items = dict(enumerate(sent)) if isinstance(sent, list) else {}
        return forms.sized("l", "".join(_form(item, items.get(n, ABSENT), named) for n, item in parts.items()))
    return forms.sized("c", type(value).__qualname__) * named + _fields(*_stated(value, parts, sent), sent, False)


def _stated(record: Any, parts: Mapping[str, Any], sent: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields that counted, and the defaults at which they did not. A union's tag always counted."""
    given, defaults = {}, {}
    is_model = isinstance(record, BaseModel)
    declared: Any = type(record).model_fields if is_model else record.__dataclass_fields__
    for name, part in parts.items():
        field = declared.get(name)
        kind = field and (field.annotation if is_model else field.type)
        is_tag = get_origin(kind) is Literal and len(get_args(kind)) == 1
        is_set = name in record.model_fields_set if is_model else not isinstance(sent, dict) or name in sent
        if is_tag or is_set:
            given[name] = part
        if field and not is_tag:
            defaults[name] = field.default_factory() if field.default_factory in (list, dict, set) else field.default
    return given, defaults


def _fields(given: Mapping[Any, Any], defaults: Mapping[str, Any], sent: Any, named: bool) -> str:
    fields = []
    for name, value in given.items():
        form = _form(value, sent.get(name, ABSENT) if isinstance(sent, dict) else ABSENT, named)
        with suppress(Exception):  # A sentinel has no form.
            if name in defaults and form == _form(defaults[name], ABSENT, named):
                continue
        fields.append(_form(name, ABSENT, False) + form)
    return forms.of_fields(fields)
