"""A trace of the defaults that an attempt was given.

The journal holds only what the model sent. If a default comes out differently later, as a fresh UUID or after a
deploy, `recover` would ask about something that was never sent, and find it not done. The values themselves are not
stored, since a default may be a credential.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Mapping, Set
from typing import Any

from pydantic import BaseModel

from durable_agent.text import to_json
from durable_agent.tools.reading import SCALARS, parts_of

Values = dict[str, Any]


def trace(values: Values, sent: Mapping[str, Any]) -> str | None:
    """A hash of each argument that is a default or a validator's filling, or may have one inside it."""
    # Under a strict schema a model cannot leave a field out, so it sends a blank.
    names = [
        name
        for name, value in values.items()
        if sent.get(name) in (None, "") or (type(value) not in SCALARS and isinstance(sent[name], dict | list))
    ]
    return to_json({name: digest(values[name]) for name in names}) if names else None


def as_traced(values: Values, last: Values, earlier: str) -> Values | None:
    """Where a value has come out differently, the `last` one stands in, unless that has been changed too."""
    for name, traced in json.loads(earlier).items():
        if name in values and digest(values[name]) != traced:
            if name not in last or digest(last[name]) != traced:
                return None
            values[name] = last[name]
    return values


def digest(value: Any) -> str:
    try:
        return hashlib.blake2s(_form(value).encode(errors="surrogatepass"), digest_size=8).hexdigest()
    except Exception:
        return secrets.token_hex(8)  # What cannot be read agrees with nothing.


def _form(value: Any, above: frozenset[int] = frozenset()) -> str:
    """All of a value, in the same text in every process. Open doubts hold its digest, so it cannot change."""
    if type(value) in SCALARS or (parts := _parts(value)) is None:
        return _text(value)
    if id(value) in above:
        return "..."
    inside = above | {id(value)}
    forms = [f"{name}={_form(part, inside)}" for name, part in parts]
    return f"{type(value).__qualname__}({','.join(sorted(forms))})"


def _parts(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Set):
        return [(None, item) for item in value]
    parts = parts_of(value)
    private = (value.__pydantic_private__ or {}) if isinstance(value, BaseModel) else {}
    return None if parts is None else [*parts.items(), *private.items()]


def _text(value: Any) -> str:
    plain = value.get_secret_value() if hasattr(value, "get_secret_value") else value
    # An object has another address in each process.
    return repr(plain) if type(plain) in SCALARS or isinstance(plain, str) else re.sub(r" at 0x\w+", "", repr(plain))
