"""Detects that a tool's defaults differ from those that an earlier attempt was given.

The journal holds only what the model sent. A default may come out differently later, because it is a fresh UUID or was
changed by a deploy. `recover` would then ask about something that was never sent, and find it not done. So each attempt
records a *trace*, which is a digest of each default. The values are not stored, since one may be a credential.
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
    """Return a digest of each value that a default or a validator may have filled in, wholly or in part.

    The digests are returned as a JSON object, or None if there are none.
    """
    # Under a strict schema a model cannot leave a field out, so it sends a blank.
    names = [
        name
        for name, value in values.items()
        if sent.get(name) in (None, "") or (type(value) not in SCALARS and isinstance(sent[name], dict | list))
    ]
    return to_json({name: digest(values[name]) for name in names}) if names else None


def as_traced(values: Values, last: Values, earlier: str) -> Values | None:
    """Return `values` as the attempt with the trace `earlier` had them, or None if they cannot be restored.

    A value that has come out differently is replaced by the one in `last`, the values that this process used last,
    provided that that one still matches the trace.
    """
    for name, traced in json.loads(earlier).items():
        if name in values and digest(values[name]) != traced:
            if name not in last or digest(last[name]) != traced:
                return None
            values[name] = last[name]
    return values


def digest(value: Any) -> str:
    """Return a hash of the value that is the same in every process."""
    try:
        return hashlib.blake2s(_form(value).encode(errors="surrogatepass"), digest_size=8).hexdigest()
    except Exception:
        return secrets.token_hex(8)  # A value that cannot be read must match no other digest.


def _form(value: Any, above: frozenset[int] = frozenset()) -> str:
    """Return the whole value as text that is the same in every process.

    Journals hold digests of this text for effects in doubt, so its format cannot change.
    """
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
    # An object's address differs between processes, so it is left out.
    return repr(plain) if type(plain) in SCALARS or isinstance(plain, str) else re.sub(r" at 0x\w+", "", repr(plain))
