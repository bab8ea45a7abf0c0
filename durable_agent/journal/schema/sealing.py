"""Encrypting (*sealing*) and decrypting (*opening*) the values of a row, between the codec and the database.

Content is bound to its table, its column and its row's stored key, so it cannot be moved elsewhere. Hashes are hidden
in a way that keeps equal ones equal. Marks pass unchanged, since a call gets them in their stored form when it is
planned.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from durable_agent.journal.schema.cipher import Cipher, Fault, Unopened
from durable_agent.journal.schema.codec import Lenient, Selection, Source, Table
from durable_agent.journal.schema.damage import DamagedValueError, StandIn
from durable_agent.journal.schema.rows import TABLE_OF

T = TypeVar("T")
Change = Callable[[list[Any]], list[Any]]
"""A function that changes the values of one row in place, and returns them."""

_FAULTS: dict[Fault, str] = {
    "changed": "has been changed since it was encrypted",
    "foreign": "was encrypted for another row, column or journal, and has been moved there",
    "plain": "is plain text, which has been put in place of an encrypted value",
}


class Layout(NamedTuple):
    """The columns of one SQL table that matter for encryption, over all the types of row that it holds."""

    name: str
    key: tuple[str, ...]
    content: frozenset[str]
    hashes: frozenset[str]
    marks: frozenset[str]


def _layout(table: Table[Any]) -> Layout:
    kinds = [kind for kind in TABLE_OF.values() if kind.name == table.name]

    def columns(fields_of: Callable[[Table[Any]], Sequence[str]]) -> frozenset[str]:
        return frozenset(kind.column(field) for kind in kinds for field in fields_of(kind))

    groups = columns(lambda kind: kind.content), columns(lambda kind: kind.hashes), columns(lambda kind: kind.marks)
    return Layout(table.name, tuple(map(table.column, table.key)), *groups)


LAYOUTS = {table.name: _layout(table) for table in TABLE_OF.values()}
_BY_ALIAS = {table.alias: LAYOUTS[table.name] for table in TABLE_OF.values()}


class _Positions(NamedTuple):
    key_of: Callable[[Sequence[Any]], Any]
    content: list[tuple[int, str]]
    hashes: list[tuple[int, str]]


@cache
def _positions(table: str, columns: tuple[str, ...]) -> _Positions:
    layout = LAYOUTS[table]
    content, hashes = (
        [(at, f"{table}.{column}") for at, column in enumerate(columns) if column in group]
        for group in (layout.content, layout.hashes)
    )
    return _Positions(itemgetter(*map(columns.index, layout.key)), content, hashes)


def _row_name(key: Any) -> str:
    """Join the parts of a row's key with NUL. No id contains one, so no two rows get the same name."""
    return "\0".join(map(str, key)) if isinstance(key, tuple) else str(key)


def sealer(cipher: Cipher, table: str, columns: Sequence[str]) -> Change:
    """Return a function that encrypts the values of these columns, which must include the table's key."""
    key_of, content, hashes = _positions(table, tuple(columns))
    seal, hide = cipher.content.seal, cipher.hide

    def change(values: list[Any]) -> list[Any]:
        for at, _ in hashes:
            if values[at] is not None:
                values[at] = hide(values[at])
        row = _row_name(key_of(values)) if content else ""
        for at, column in content:
            if values[at] is not None:
                values[at] = seal(values[at], f"{column}\0{row}")
        return values

    return change


def opener(cipher: Cipher, table: str, columns: Sequence[str], is_lenient: bool = False) -> Change:
    """Return a function that decrypts the values of these columns, and raises `DamagedValueError` if it cannot.

    With `is_lenient`, damaged content gets a stand-in instead. A damaged hash still raises, since the rows that it
    leads to would be missed.
    """
    key_of, content, hashes = _positions(table, tuple(columns))
    unseal, reveal = cipher.content.open, cipher.reveal

    def change(values: list[Any]) -> list[Any]:
        row = _row_name(key := key_of(values))
        for at, column in hashes:
            if values[at] is not None:
                try:
                    values[at] = reveal(values[at])
                except Unopened as error:
                    raise DamagedValueError(f"{_problem(column, key, error)}.") from None
        for at, column in content:
            if values[at] is not None:
                try:
                    values[at] = unseal(values[at], f"{column}\0{row}")
                except Unopened as error:
                    problem = f"{_problem(column, key, error)}, or erase its run."
                    if not is_lenient:
                        raise DamagedValueError(problem) from None
                    values[at] = StandIn.of(column, problem)
        return values

    return change


def _problem(column: str, key: Any, error: Unopened) -> str:
    return (
        f"The journal's {column} in the row {key!r} {_FAULTS[error.fault]}. "
        "Nothing is run from it. Put that value back from a backup"
    )


def opened(cipher: Cipher, source: Source[T]) -> Source[T]:
    """Return a source that decrypts its rows. It also selects their keys, to which their content is bound."""
    selected, tables = _with_keys(tuple(source.selected))
    changes = [opener(cipher, table, columns, isinstance(source, Lenient)) for table, columns in tables]
    decode, count = source.decode, len(source.selected)

    def read(stored: Sequence[Any]) -> T:
        values = list(stored)
        for change in changes:
            change(values)
        return decode(values[:count])

    return Selection(selected, read) if changes else source


@lru_cache(maxsize=256)
def _with_keys(given: tuple[str, ...]) -> tuple[list[str], list[tuple[str, tuple[str, ...]]]]:
    """Return the columns to select, and the tables whose values need decrypting.

    Each table comes with a name for every selected position: that of its own column there, or else "".
    """
    aliases = [
        alias
        for alias, layout in _BY_ALIAS.items()
        if any(f"{alias}.{column}" in given for column in layout.content | layout.hashes)
    ]
    keys = (f"{alias}.{column}" for alias in aliases for column in _BY_ALIAS[alias].key)
    selected = [*given, *(name for name in keys if name not in given)]
    parts = [name.partition(".") for name in selected]
    return selected, [
        (_BY_ALIAS[alias].name, tuple(column if of == alias else "" for of, _, column in parts)) for alias in aliases
    ]
