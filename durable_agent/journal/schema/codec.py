"""Mapping between rows in Python and their columns in SQL.

A `Table` describes one type of row, a `Lookup` is a way to find such rows, a `Shape` is a way to write them, and a
`Source` is what a query selects. All *content*, which is whatever users, models and tools wrote, passes through here in
both directions. In an encrypted journal, `sealing.py` stands between these columns and the database.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from operator import attrgetter, itemgetter, ne
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar, get_args

from durable_agent.text import storable

R = TypeVar("R", bound=tuple[Any, ...])
_R_co = TypeVar("_R_co", covariant=True)
_Verb = Literal["delete", "update", "insert"]
"""The kinds of write, in the order in which a commit makes them.

A unique index demands that a question is closed before the next one about its call is inserted.
"""


class Source(Protocol[_R_co]):
    """The columns that a query selects, with a function that turns their values into a typed row."""

    @property
    def selected(self) -> Sequence[str]: ...

    def decode(self, values: Sequence[Any]) -> _R_co: ...


class Table(Generic[R]):
    """The description of how one type of row is stored. Queries refer to the table by its `alias`.

    Each row belongs to the *head* row that the first field of its `key` names: a run, or an effect. A head's lock and
    its version cover all the rows that belong to it.
    """

    def __init__(
        self,
        name: str,
        alias: str,
        row: type[R],
        key: tuple[str, ...],
        *,
        head: "Table[Any] | None" = None,
        content: Sequence[str] = (),
        hashes: Sequence[str] = (),
        marks: Sequence[str] = (),
        columns: Mapping[str, str] = {},
        where: str = "",
        is_open: Callable[[R], object] = lambda row: False,
        keeps_order: bool = False,
        is_shared: bool = False,
    ) -> None:
        """Describe the rows of type `row` in the SQL table `name`.

        Args:
            key: The fields that identify a row.
            head: The table of the rows' heads, unless they are heads themselves.
            content: The fields that may hold what a user, a model or a tool wrote.
            hashes: The fields that hold a hash of content as text, by which rows are found or joined.
            marks: The fields that hold such a hash as a number.
            columns: The column of each field that is not named like its column.
            where: The SQL condition for rows of this type, if the table holds several types.
            is_open: A test of whether an executing run is likely to change the row again, so that it stays in memory.
            keeps_order: True if the database numbers these rows, so that they must be inserted in order of creation.
            is_shared: True if the rows have no head and never change. See `Transaction.share`.
        """
        kind: Any = row
        self.name, self.alias, self.row, self.key, self.is_open = name, alias, row, key, is_open
        self.head: Table[Any] = head or self
        self.is_shared = is_shared
        self.fields: tuple[str, ...] = kind._fields
        self.columns = tuple(columns.get(field, field) for field in self.fields)
        self.selected = [f"{alias}.{column}" for column in self.columns]
        self.key_of: Callable[[R], Any] = attrgetter(*key)
        self.head_of: Callable[[R], str] = attrgetter(key[0])
        self.content, self.hashes, self.marks, self._keeps_order = content, hashes, marks, keeps_order
        self._positions = {field: at for at, field in enumerate(self.fields)}
        self._blank = tuple(0 if kind._field_defaults.get(field) == 0 else None for field in self.fields)
        self._shapes: dict[tuple[_Verb, bytes], Shape] = {}
        self.by_key = Lookup(self, *key, where=where)

    def column(self, field: str) -> str:
        return self.columns[self._positions[field]]

    def decode(self, values: Sequence[Any]) -> R:
        return tuple.__new__(self.row, values)

    def changed(self, row: R, changes: Mapping[str, Any]) -> R:
        """Return a changed copy of a row. Unlike `_replace`, this does no work in Python for the other fields."""
        values = list(row)
        for field, value in changes.items():
            values[self._positions[field]] = value
        return tuple.__new__(self.row, values)

    def only(self, *fields: str, **known: Any) -> Source[R]:
        """Return a source that reads only these fields and leaves the others None, for a query over many rows.

        A field that is the same in every row can be given in `known`, and is then filled in without being read.
        """
        selected = [f"{self.alias}.{self.column(field)}" for field in fields]
        return Selection(selected, self.reader(selected, **known))

    def reader(self, selected: Sequence[str], **known: Any) -> Callable[[Sequence[Any]], R]:
        """Return a function that makes a row from the values of these columns. Other fields are `known`, or None."""
        names, rest = [*selected, *(f"{self.alias}.{self.column(field)}" for field in known)], (*known.values(), None)
        pick = itemgetter(*(names.index(name) if name in names else -1 for name in self.selected))
        row, make = self.row, tuple.__new__
        return lambda values: make(row, pick(tuple(values) + rest))

    def without(self, *fields: str) -> Source[R]:
        """Return a source that reads all fields but these, which it leaves None."""
        return self.only(*(field for field in self.fields if field not in fields))

    def shape(self, old: R | None, new: R | None) -> "Shape":
        """Return the `Shape` that turns the row `old` into `new`, where None means no row.

        Only the columns that differ are written, so the indexes on the others are left alone.
        """
        verb: _Verb = "delete" if new is None else "insert" if old is None else "update"
        differs = bytes(map(ne, old or self._blank, new or ()))
        if verb == "insert" and self._keeps_order:
            differs = b"\1" * len(differs)  # With one shape for all the rows, one statement inserts them in order.
        if not (shape := self._shapes.get((verb, differs))):
            shape = self._shapes[verb, differs] = Shape(self, verb, list(compress(self.fields, differs)))
        return shape


class Shape:
    """A kind of write: an insert, update or delete of certain columns. Rows of one shape share a statement."""

    def __init__(self, table: Table[Any], verb: _Verb, fields: list[str]) -> None:
        self.table, self.verb, self.rank = table, verb, get_args(_Verb).index(verb)
        self.written = [table.column(field) for field in fields]
        self.matched = [] if verb == "insert" else [table.column(field) for field in table.key]
        positions = [table.columns.index(column) for column in self.written + self.matched]
        self._pick = itemgetter(*positions) if len(positions) > 1 else lambda row: (row[positions[0]],)
        self._content = [at for at, field in enumerate(fields) if field in table.content]

    def encode(self, row: tuple[Any, ...]) -> list[Any]:
        """Return the row's values for the statement: those of the `written` columns, then the `matched` ones."""
        values = list(self._pick(row))
        for at in self._content:
            values[at] = values[at] and storable(values[at])
        return values


class Lookup(Generic[R]):
    """A way of finding rows by the value of some fields. `where` and `test` are one filter, in SQL and in Python.

    A lookup whose first field names the rows' head is covered by that head's lock. Any other gives rows that another
    process may be changing. If `locked` names a kind of lock, the value that is looked up gets such a lock, so that no
    matching row can appear before the commit.
    """

    def __init__(
        self,
        table: Table[R],
        *fields: str,
        where: str = "",
        test: Callable[[R], object] = lambda row: True,
        limit: int | None = None,
        locked: str | None = None,
    ) -> None:
        self.table, self.where, self.test, self.limit, self.locked = table, where, test, limit, locked
        self.columns = [table.column(field) for field in fields]
        self.hashed = [at for at, field in enumerate(fields) if field in table.hashes]
        self.value_of: Callable[[R], Any] = attrgetter(*fields)
        self.is_within_head = fields[0] == table.key[0]
        self.finds_head = self.is_within_head and table.head is table


class Selection(NamedTuple):
    """A `Source` that is made from its two parts."""

    selected: Sequence[str]
    decode: Callable[[Sequence[Any]], Any]


class Lenient(Selection):
    """A selection that gives stand-ins for damaged content. See `lenient`."""


def lenient(source: Source[_R_co]) -> Source[_R_co]:
    """Return a source that gives a stand-in for damaged content (see `damage.py`). Apply it after `joined`."""
    return Lenient(source.selected, source.decode)


def one_of(kinds: Mapping[str, Table[Any]], otherwise: Table[Any], without: Sequence[str] = ()) -> Source[Any]:
    """Return a source for a table that holds several types of row, which its `kind` column tells apart."""
    tables = (*kinds.values(), otherwise)
    names = (name for table in tables for name in table.without(*without).selected)
    selected = list(dict.fromkeys([f"{otherwise.alias}.kind", *names]))
    readers, read_other = {kind: table.reader(selected) for kind, table in kinds.items()}, otherwise.reader(selected)
    return Selection(selected, lambda values: readers.get(values[0], read_other)(values))


def values(*expressions: str) -> Source[tuple[Any, ...]]:
    """Return a source of plain tuples, for values that a query computes beside its rows. None may be content."""
    return Selection(expressions, tuple)


def joined(*sources: Source[Any]) -> Source[Any]:
    """Return a source whose rows are tuples with one row from each of these sources."""
    parts, selected = [], list[str]()
    for source in sources:
        parts.append((source.decode, slice(len(selected), len(selected) + len(source.selected))))
        selected += source.selected
    return Selection(selected, lambda values: tuple(decode(values[part]) for decode, part in parts))
