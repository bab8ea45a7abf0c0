"""A trace of the defaults that an attempt was given.

The journal holds only what the model sent. If a default comes out differently later, as a fresh UUID or after a
deploy, `recover` would ask about something that was never sent, and find it not done. The values themselves are not
stored, since a default may be a credential.
"""

import dataclasses
import hashlib
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from durable_agent.tools.keys import canonical
from durable_agent.tools.shapes import Shape


def trace(values: Mapping[str, Any], shape: Shape) -> str | None:
    if not shape.optional:
        return None
    return " ".join(f"{_digest(path)}:{_digest(form)}" for path, form in _optional_fields(values, "", shape))


def agree(earlier: str, later: str | None) -> bool:
    """A field that only one of them has, such as a new parameter, does not count."""
    then, now = (dict(field.split(":") for field in text.split()) for text in (earlier, later or ""))
    return all(then[path] == now[path] for path in then.keys() & now.keys())


def _optional_fields(value: Any, path: str, shape: Shape) -> Iterator[tuple[str, str]]:
    for name, part in _parts(value):
        if name in shape.optional:
            yield f"{path}/{name}", _form(part)
        yield from _optional_fields(part, f"{path}/{name}", shape)


def _form(value: Any) -> str:
    try:
        return canonical(value)
    except ValueError:
        return re.sub(r" at 0x\w+", "", repr(value))  # A sentinel has another address in each process.


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, BaseModel):
        return BaseModel.__iter__(value)
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple | deque) else ()


def _digest(text: str) -> str:
    return hashlib.blake2s(text.encode(errors="surrogatepass"), digest_size=4).hexdigest()
