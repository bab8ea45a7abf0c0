"""Computes the keys that the journal's first format gave to effects, so that those effects still stop their duplicates.

Format 1 hashed the validated values, less those that were left out or equal to their default. Some of its rules
depended on a type's schema, which a value does not show, so a call gets one candidate for each way that those rules may
have applied. If no candidate fits, the effect is still found by the mark of its JSON, and a person is asked.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from durable_agent import forms
from durable_agent.tools.reading import ABSENT, SCALARS, Sparse, is_root_model, parts_of, plain


def of_arguments(values: Any, sent: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[str]:
    """Return the texts that format 1 may have hashed for a call of a tool without an `idempotency_key`."""
    parts = parts_of(values) or {}
    is_aliased = not sent.keys() <= parts.keys()
    given = {name: value for name, value in parts.items() if name in sent or is_aliased}
    usual = values.defaults if isinstance(values, Sparse) else defaults
    is_simple = usual.keys().isdisjoint(given) and SCALARS.issuperset(map(type, given.values()))
    return _candidates(lambda guess: guess.fields(given, usual, sent), is_simple)


def of_key(parts: list[Any], sent: list[Any]) -> list[str]:
    """Return the texts that format 1 may have hashed for a key, given its parts as values and as they were sent."""

    def form(guess: _Guess, values: list[Any] = parts) -> str:
        each = list(map(guess.form, values, sent))
        is_one_list = len(parts) == 1 and isinstance(parts[0], list | tuple)
        return "key" + (each[0] if is_one_list else forms.sized("l", "".join(each)))

    # Where a part was generated or could not be read, its JSON stood for it.
    return [*_candidates(form, SCALARS.issuperset(map(type, parts))), form(_GUESSES[0], sent)]


def meanings(tool: str, values: Any, sent: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[str]:
    """Return the digests by which format 1 may have recognised a `run_tool` call when its run id was used again."""
    said = (f"{tool} {form}".encode(errors="surrogatepass") for form in of_arguments(values, sent, defaults))
    return [hashlib.sha256(text).hexdigest() for text in said]


class _Guess(NamedTuple):
    """One way in which format 1's rules may have applied to a value."""

    is_named: bool
    """True if the outermost class's name counted, as it did in a union with no tag."""
    validates_defaults: bool
    """True if defaults were validated, so that a default of "usd" may have stood for "USD"."""

    def form(self, value: Any, sent: Any) -> str:
        if type(value) in SCALARS:
            return forms.exact(value)
        if is_root_model(value):
            return self.form(value.root, sent)
        if isinstance(value, bytes | bytearray):
            return forms.sized("b", value.hex())
        if isinstance(value, Set):
            return forms.sized("l", "".join(sorted({self.form(item, ABSENT) for item in value})))
        if (parts := parts_of(value)) is None:
            return forms.exact(plain(value))
        if isinstance(value, Sparse):
            return self.fields({name: value[name] for name in sent}, value.defaults, sent)
        if isinstance(value, Mapping):
            return self.fields(value, {}, sent)
        is_record = isinstance(value, BaseModel) or dataclasses.is_dataclass(value)
        name = forms.sized("c", type(value).__qualname__) * (self.is_named and (is_record or hasattr(value, "_fields")))
        if is_record:
            return name + self._replace(is_named=False).fields(*_stated(value, parts, sent), sent)
        items = dict(enumerate(sent)) if isinstance(sent, list) else {}
        return name + forms.sized("l", "".join(self.form(item, items.get(n, ABSENT)) for n, item in parts.items()))

    def fields(self, given: Mapping[Any, Any], defaults: Mapping[str, Any], sent: Any) -> str:
        fields = []
        for name, value in given.items():
            part = sent.get(str(name), ABSENT) if isinstance(sent, dict) else ABSENT
            try:
                form = self.form(value, part)
            except ValueError:  # A validator has made an object, for which only the JSON could stand.
                form = forms.exact(part)
            if name not in defaults or not self._is_default(value, form, defaults[name]):
                fields.append(self.form(name, ABSENT) + form)
        return forms.of_fields(fields)

    def _is_default(self, value: Any, form: str, default: Any) -> bool:
        with suppress(ValueError):  # A sentinel has no form.
            if form == self.form(default, ABSENT):
                return True
            if self.validates_defaults and isinstance(default, dict):
                return form == self.form(type(value)(**default), default)
            return self.validates_defaults and forms.loose(plain(value)) == forms.loose(plain(default))
        return False


_GUESSES = [_Guess(is_named, validates) for is_named in (False, True) for validates in (False, True)]


def _candidates(form: Callable[[_Guess], str], is_simple: bool) -> list[str]:
    found = []
    for guess in _GUESSES[:1] if is_simple else _GUESSES:
        with suppress(Exception):
            found.append(form(guess))
    return list(dict.fromkeys(found))


def _stated(record: Any, parts: Mapping[str, Any], sent: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the fields of a record that format 1 counted, and the defaults at which it left them out.

    A union's tag always counted.
    """
    given, defaults = {}, {}
    declared: Any = getattr(type(record), "__pydantic_fields__", None) or getattr(record, "__dataclass_fields__", {})
    for name, part in parts.items():
        field = declared.get(name)
        kind = getattr(field, "annotation", None) or getattr(field, "type", None)
        is_tag = get_origin(kind) is Literal and len(get_args(kind)) == 1
        field = field.default if field and isinstance(field.default, FieldInfo) else field
        factory = getattr(field, "default_factory", None)
        if isinstance(record, BaseModel):
            is_set = name in record.model_fields_set
        else:
            names = {name, getattr(field, "alias", None)}
            is_set = not (callable(factory) and isinstance(sent, dict) and names.isdisjoint(sent))
        if is_tag or is_set:
            given[name] = part
        if field and is_set and not is_tag:
            defaults[name] = factory() if isinstance(factory, type) else field.default
    return given, defaults
