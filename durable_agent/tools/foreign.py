"""Reads the data out of objects of other libraries: tables, arrays, database records and HTTP responses.

Classes are recognised by name, since these libraries may not be installed. Only their public attributes are read.
"""

import functools
import sqlite3
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from io import BytesIO, StringIO
from typing import Any, NamedTuple, cast

from durable_agent.credentials import is_secret_column
from durable_agent.text import from_json

HIDDEN = "**********"
"""The text that replaces a secret. It is the one that pydantic writes."""


class Fields(NamedTuple):
    """Pairs of a name and a value. Unlike a dict it can hold a name twice, as the row of a join does."""

    pairs: Iterable[tuple[Any, Any]]


class Missing(NamedTuple):
    """A placeholder for data that cannot be recorded. The model reads `what`, and the log also gets `remedy`."""

    what: str
    remedy: str


def lineage(value: Any) -> frozenset[str]:
    """Return the names of the value's class and its bases, each with its top package, as in "pandas.DataFrame"."""
    return lineage_of(cast(Any, type(value)))


@functools.lru_cache(maxsize=1024)
def lineage_of(kind: type) -> frozenset[str]:
    return frozenset(f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in kind.__mro__)


def is_query(value: Any) -> bool:
    """Return True if iterating over the value fetches rows from a database."""
    is_cursor = hasattr(type(value), "__next__") and hasattr(value, "fetchall")
    return is_cursor or not lineage(value).isdisjoint(("django.QuerySet", "django.RawQuerySet", "sqlalchemy.Query"))


def fetched(value: Any) -> Any:
    """Do the I/O that reading the value needs, such as downloading a response's body, and return the value to record.

    An error here is not a failure of the tool, so it is suppressed. The gap shows when the value is read.
    """
    names = lineage(value)
    with suppress(Exception):
        if "http.HTTPResponse" in names:
            with value:
                return _response(value.status, value.read)
        if "requests.Response" in names or "urllib3.BaseHTTPResponse" in names:
            read(value)  # These responses keep the body once it has been read.
        elif not names.isdisjoint(_HTTPX):
            value.read()
        elif state := orm_state(value):
            # A commit expires every attribute. Reading one loads them all, if the session is still open.
            for name in state.expired_attributes.intersection(state.mapper.column_attrs.keys()):
                if not state.mapper.column_attrs[name].deferred and not state.async_session:
                    getattr(value, name)
    return value


def read(value: Any) -> Any:
    """Return the value in simpler types, or the value itself if its class is not known here."""
    names = lineage(value)
    for name, reader in _READERS.items():
        if name in names:
            return reader(value)
    if isinstance(value, sqlite3.Row):
        return Fields(zip(value.keys(), value, strict=True))
    if isinstance(value, StringIO | BytesIO):
        return value.getvalue()
    return value


def exported(value: Any) -> Any:
    """Return what the object's `to_dict`, `tolist` or similar method gives, or the object itself if it has none."""
    for method in ("to_pylist", "to_dicts", "tolist", "to_list", "to_dict", "as_dict", "_asdict"):
        if callable(getattr(type(value), method, None)):
            data = getattr(value, method)()
            return dict(_without_secrets(data.items())) if isinstance(data, dict) else data
    return value


def orm_state(value: Any) -> Any:
    """Return SQLAlchemy's `InstanceState` of a mapped object, or None for any other value."""
    if "sqlalchemy.orm" not in sys.modules or isinstance(value, type):
        return None
    state = sys.modules["sqlalchemy"].inspect(value, raiseerr=False)
    return state if "sqlalchemy.InstanceState" in lineage(state) else None


def orm_fields(state: Any, with_relationships: bool) -> list[tuple[str, Any]]:
    """Return a mapped object's columns and, if asked, its loaded relationships.

    Following the other relationships could fetch a whole database.
    """
    mapper, loaded = state.mapper, dict(state.dict)
    for column, part in zip(mapper.primary_key, state.identity or (), strict=False):
        loaded.setdefault(mapper.get_property_by_column(column).key, part)
    expired = Missing(
        "a column that its session has expired",
        "Call session.refresh() before returning, or set expire_on_commit=False.",
    )
    columns = [column.key for column in mapper.column_attrs if column.key in loaded or not column.deferred]
    pairs = _without_secrets((name, loaded.get(name)) for name in columns)
    pairs = [
        (name, expired if name not in loaded and name in state.expired_attributes else part) for name, part in pairs
    ]
    related = [each.key for each in mapper.relationships if with_relationships and each.key in loaded]
    return pairs + [(name, loaded[name]) for name in related]


def _without_secrets(pairs: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Mask the columns that look like credentials.

    Whoever returns a whole record has not picked its fields, and may not have thought of its password.
    """
    return [(name, HIDDEN if is_secret_column(str(name), part) else part) for name, part in pairs]


def _django_model(record: Any) -> Fields:
    deferred = record.get_deferred_fields()
    names = [field.attname for field in record._meta.concrete_fields if field.attname not in deferred]
    # The annotations of a query are plain attributes, like the columns.
    names += [name for name in vars(record) if not name.startswith("_") and name not in names]
    return Fields(_without_secrets((name, getattr(record, name)) for name in names))


def _data_frame(frame: Any) -> list[Fields]:
    if not _is_numbered(frame.index):
        frame = frame.reset_index(allow_duplicates=True)
    cells = frame.astype(object).where(frame.notna(), None)
    return [Fields(zip(frame.columns, row, strict=True)) for row in cells.itertuples(index=False, name=None)]


def _series(series: Any) -> Any:
    cells = series.astype(object).where(series.notna(), None).tolist()
    return cells if _is_numbered(series.index) else Fields(zip(series.index, cells, strict=True))


def _is_numbered(index: Any) -> bool:
    """Return True if a pandas index only numbers the rows from 0."""
    return bool(index.names == [None] and index.tolist() == list(range(len(index))))


def _numpy(array: Any) -> Any:
    if array.dtype.names:
        rows = [Fields((name, row[name]) for name in array.dtype.names) for row in array.reshape(-1)]
        return rows if array.ndim else rows[0]
    # Times become text, because `tolist` would turn one in nanoseconds into a bare number.
    return (array.astype(str) if array.dtype.kind in "mM" else array).tolist()


def _response(status: int, read_body: Callable[[], Any]) -> dict[str, Any]:
    """Return a response's status and body. The URL and the headers are left out, since they carry credentials."""
    body: Any = _UNREAD
    with suppress(Exception):
        body = read_body() or ""
        body = body.decode() if isinstance(body, bytes) else body
        # A number that a float would round keeps its digits, as text.
        body = from_json(body)
    return {"status": status, "body": body}


def _text_response(response: Any) -> dict[str, Any]:
    """Read a response, decoding it by the charset that the server named. A body without one may be binary."""
    is_text = "charset" in response.headers.get("content-type", "").lower()
    return _response(response.status_code, lambda: response.text if is_text else response.content)


_UNREAD = Missing("the body of a response that was not read", "Return its JSON or its text.")
_HTTPX = ("httpx.Response", "httpx2.Response")
_READERS: dict[str, Callable[[Any], Any]] = {
    "collections.UserString": str,
    "pandas.DataFrame": _data_frame,
    "pandas.Series": _series,
    "pandas.NAType": lambda _: None,
    "pandas.NaTType": lambda _: None,
    "pandas.Timestamp": lambda time: time.isoformat() if time.nanosecond else time,
    "numpy.ndarray": _numpy,
    "numpy.generic": _numpy,
    "sqlalchemy.Row": lambda row: Fields(zip(row._fields, row, strict=True)),
    "sqlalchemy.URL": str,  # A URL is a tuple that includes the password, which `str` masks.
    "django.Model": _django_model,
    "requests.Response": _text_response,
    **dict.fromkeys(_HTTPX, _text_response),
    "urllib3.BaseHTTPResponse": lambda response: _response(response.status, lambda: response.data),
    "aiohttp.ClientResponse": lambda response: {"status": response.status, "body": _UNREAD},
}
