"""The rows of one commit, in memory, which a transition reads and changes instead of the database.

A *transition* is a function that takes a `Transaction` and does no I/O. When it asks for a row that is not loaded yet,
the transaction notes that and raises `Missing`. The transition's changes so far are rolled back, everything that the
batch has asked for is loaded at once, and the transition runs again. So the number of round trips to the database
depends on how deep a decision goes, and not on how many transitions share the commit.

Rows belong to a *head* row, which is a run or an effect. The head has the lock and the version number for all of them.
Rows are locked as they are loaded, and stay locked until the commit. Two things may be *assumed* instead of loaded:

- that the runs and effects which this process owns are as its last commit left them, and
- that a search finds nothing, where the transition passes `likely_none`. This is called a *guess*.

Saving locks the assumed rows too, and checks them first. If an assumption is wrong, nothing is written, and the batch
runs again with nothing assumed. So the usual step of a run needs no load at all, yet is never decided on old rows.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import wraps
from operator import attrgetter
from typing import Any, Concatenate, ParamSpec, TypeVar

from durable_agent import clock
from durable_agent.journal.schema.codec import Lookup, R, Shape, Table
from durable_agent.journal.schema.damage import refuse_damaged
from durable_agent.journal.schema.rows import TABLE_OF
from durable_agent.journal.storage.db import Link, Lock, Missing
from durable_agent.records import Fate

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
_Key = tuple[Table[Any], Any]
_BY_VERB = attrgetter("rank")


class Locked(Exception):
    """Another process holds a lock that the transition needs."""


@dataclass(slots=True, eq=False)
class Group:
    """A head row with the rows that belong to it, as far as they are known. None stands for a row that is not there."""

    head: _Key
    version: int
    """The head's version in the database, or 0 if the database has no such head."""
    rows: dict[_Key, Any] = field(default_factory=dict)


_Change = tuple[Group, _Key, Any]
"""A change to a row: its group, its key, and the row as it was before."""
Memory = dict[Lock, Group]
"""The groups that this process owns, which are kept from one commit to the next."""


class Transaction:
    """The journal as the transitions of one commit see it. `now` is the time of the latest load."""

    def __init__(self, link: Link, memory: Memory, guesses: bool) -> None:
        self._link, self._memory, self._guesses = link, memory, guesses
        self.owner, self.location, self.has_format_1 = link.backend.owner, link.backend.location, link.has_format_1
        self._groups: dict[Lock, Group] = {}
        self._found: dict[tuple[Lookup[Any], Any], list[Any]] = {}
        self._touched: list[_Change] = []
        """The rows that were loaded and, once they are saved, those that were changed."""
        self._assumed: defaultdict[Lookup[Any], dict[Any, int]] = defaultdict(dict)
        self._wanted: defaultdict[Lookup[Any], dict[Any, None]] = defaultdict(dict)
        self._refused: set[Lock] = set()
        """The locks that another process holds."""
        self._log: list[_Change] = []
        """Every change in order, so that those of a failed transition can be rolled back."""
        self._changed: dict[Lookup[Any], _ChangedRows] = {}
        self._shared: list[tuple[Any, ...]] = []
        self._question_ids: list[int] = []
        self._ids_used = self._ids_wanted = 0
        # `_is_short` means that the running transition has gone on past something that is not loaded yet.
        self._is_short = self._has_damage = self._overlooks_damage = False
        self._set_time()

    # The methods that transitions call.

    def get(self, table: Table[R], key: Any, likely_none: bool = False) -> R | None:
        """Return the row with this key, or None, and lock it.

        With `likely_none`, the transaction may guess that the row does not exist, and check that when it saves.
        """
        name = key if table.head is table else key[0]
        if group := self._groups.get((table.head.name, name)) or self._assume(table.head, name, likely_none):
            row: R | None = group.rows.get((table, key))
            if row or not group.version or (table, key) in group.rows:
                if self._has_damage and row and not self._overlooks_damage:
                    refuse_damaged(row)
                return row
        raise self._want(table.by_key, key)

    def find(self, lookup: Lookup[R], value: Any, likely_none: bool = False) -> list[R]:
        """Return the rows that have this value, in the order of their keys. `Lookup` says whether they are locked."""
        table, found = lookup.table, self._found.get((lookup, value))
        if lookup.finds_head:
            return [row] if (row := self.get(table, value, likely_none)) else []
        if lookup.is_within_head:
            name = value[0] if isinstance(value, tuple) else value
            group = self._groups.get((table.head.name, name)) or self._assume(table.head, name)
            found = [] if group and not group.version else found
        elif found is None and likely_none and self._guesses:
            found = self._found[lookup, value] = []
            self._assumed[lookup][value] = 0
        if found is None:
            raise self._want(lookup, value)
        changed = self._changed.get(lookup) or self._changed.setdefault(lookup, _ChangedRows(lookup))
        rows = changed.with_value(value, self._log)
        if not (found or rows):
            return []
        for row in found:
            key, group = table.key_of(row), self._groups.get((table.head.name, table.head_of(row)))
            rows[key] = group.rows.get((table, key), row) if group else row
        current = (rows[key] for key in sorted(rows))
        matching = [row for row in current if row and lookup.value_of(row) == value and lookup.test(row)]
        if self._has_damage and not self._overlooks_damage:
            refuse_damaged(*matching)
        return matching

    def each(self, items: Iterable[T], function: Callable[[T], U]) -> list[U]:
        """Call the function for each item and return the results. Unlike a loop, this loads for all items at once."""
        results, is_whole = [], True
        for item in items:
            try:
                results.append(function(item))
            except Missing:
                is_whole, self._is_short = False, True
        if not is_whole:
            raise Missing
        return results

    def each_free(self, items: Iterable[T], function: Callable[[T], object]) -> None:
        """Call the function like `each`, but skip an item that needs another process's lock.

        This is for periodic work, which will come to the item again.
        """

        def unless_locked(item: T) -> None:
            changes = len(self._log)
            try:
                function(item)
            except Locked:
                self._take_back(changes)

        self.each(items, unless_locked)

    def put(self, row: R, /, **changes: Any) -> R:
        """Add a row, or replace one that has been loaded. The caller must have looked its key up, or made a new key."""
        table = TABLE_OF[type(row)]
        row = table.changed(row, changes) if changes else row
        group, key, _ = self._about_to_change(table, row)
        group.rows[key] = row
        return row

    def update(self, row: R, /, **changes: Any) -> R:
        """Change some fields of a row from `get` or `find`, and return it. Changes made to it since then are kept."""
        table = TABLE_OF[type(row)]
        group, key, old = self._about_to_change(table, row)
        changed: R = table.changed(old, changes)
        group.rows[key] = changed
        return changed

    def delete(self, row: tuple[Any, ...]) -> None:
        group, key, _ = self._about_to_change(TABLE_OF[type(row)], row)
        group.rows[key] = None

    def share(self, rows: Iterable[tuple[Any, ...]]) -> None:
        """Insert those of the rows that the database lacks.

        This is for tables with `is_shared`. A row's key there is the hash of its other fields, so nothing is loaded.
        """
        self._shared += rows

    def new_question_id(self) -> int:
        """Return an id for a new question.

        Until the ids are loaded this returns a placeholder, and the transition will run again. That way one round trip
        fetches all the ids that it needs.
        """
        self._ids_used += 1
        if self._ids_used <= len(self._question_ids):
            return self._question_ids[self._ids_used - 1]
        self._ids_wanted += 1
        self._is_short = True
        return -self._ids_used

    def query(self, read: Callable[..., T], *args: Any) -> T:
        """Run a query that no `Lookup` can express. It takes no lock, and does not see the changes of this commit."""
        return read(self._link.db, *args)

    def is_alive(self, owner: str | None) -> bool:
        return owner is not None and (owner == self.owner or self._link.backend.is_alive(self._link.db, owner))

    def fate(self, owner: str) -> Fate:
        return "alive" if owner == self.owner else self._link.backend.fate(self._link.db, owner)

    # The methods that `batch.py` calls.

    def run(self, transition: Callable[..., T], args: tuple[Any, ...]) -> T:
        """Run a transition and return its result. If it raises, all of its changes are rolled back."""
        changes, ids_used, self._is_short = len(self._log), self._ids_used, False
        shared = len(self._shared)
        try:
            result = transition(self, *args)
            if self._is_short:
                raise Missing
            return result
        except Exception as error:
            self._take_back(changes)
            self._ids_used = ids_used
            del self._shared[shared:]
            if self._is_short and not isinstance(error, Locked):
                raise Missing from None  # The transition lacked some of its rows, so its error means nothing.
            raise

    def load(self) -> None:
        """Lock and fetch everything that transitions have found missing."""
        wanted, ids = {lookup: list(values) for lookup, values in self._wanted.items()}, self._ids_wanted
        self._wanted.clear()
        self._ids_wanted = 0
        found, refused, new_ids, has_damage = self._link.load(_locks_for(wanted), wanted, ids)
        self._has_damage |= has_damage
        self._refused |= refused
        self._question_ids += new_ids
        for lookup in sorted(wanted, key=lambda lookup: not lookup.finds_head):
            by_value: dict[Any, list[tuple[Any, int]]] = {value: [] for value in wanted[lookup]}
            for *values, version in found[lookup]:
                row = lookup.table.decode(values)
                by_value[lookup.value_of(row)].append((row, version))
            for value, rows in by_value.items():
                if (lock := _lock_for(lookup, value)) not in self._refused:
                    self._take(lookup, value, lock, rows)
        self._set_time()

    def save(self) -> None:
        """Send the net change of each row to the database, with the assumptions that must hold for it to be written."""
        first_changes: dict[_Key, _Change] = {}
        for change in self._log:
            first_changes.setdefault(change[1], change)
        self._touched += first_changes.values()
        changes: defaultdict[Shape, list[tuple[Any, ...]]] = defaultdict(list)
        has_new_head: dict[Group, bool] = {}
        for group, key, old in first_changes.values():
            if (new := group.rows[key]) != old:
                shape = key[0].shape(old, new)
                changes[shape].append(new or old)
                has_new_head[group] = has_new_head.get(group) or key == group.head
        for group, is_written in has_new_head.items():
            # Writing a head increments its version, which tells its owner that the rows in its memory are out of date.
            # Only the owner keeps them in memory, so the owner need not write the head just for that.
            head = group.rows[group.head]
            if not is_written and head.owner != self.owner:
                shape, is_written = group.head[0].shape(head, head), True
                changes[shape].append(head)
            group.version += is_written
        for row in dict.fromkeys(self._shared):
            changes[TABLE_OF[type(row)].shape(None, row)].append(row)
        ordered = [(shape, map(shape.encode, changes[shape])) for shape in sorted(changes, key=_BY_VERB)]
        self._link.save(_locks_for(self._assumed), self._assumed, ordered)

    def remember(self) -> None:
        """Keep what this process owns in memory after the commit: the heads, and the rows that are still open.

        Nothing is kept if any row was damaged, since a later commit would not know that it holds a stand-in.
        """
        for group, key, _ in self._touched:
            if key[0].head is not key[0] and not ((row := group.rows.get(key)) and key[0].is_open(row)):
                group.rows.pop(key, None)
        for lock, group in self._groups.items():
            if (head := group.rows[group.head]) and head.owner == self.owner and not self._has_damage:
                self._memory[lock] = group
            else:
                self._memory.pop(lock, None)

    def _take_back(self, position: int) -> None:
        while len(self._log) > position:
            group, key, old = self._log.pop()
            group.rows[key] = old
        for changed in self._changed.values():
            changed.forget_from(position)

    def _set_time(self) -> None:
        self.now = clock.now()
        self.stamp = clock.stamp(self.now)

    def _assume(self, table: Table[Any], name: str, likely_none: bool = False) -> Group | None:
        """Return a group that is in memory or guessed to be absent.

        Otherwise ask for it to be loaded and return None.
        """
        lock = table.name, name
        if not (group := self._memory.get(lock)) and likely_none and self._guesses:
            group = Group((table, name), 0, {(table, name): None})
        if group:
            self._groups[lock], self._assumed[table.by_key][name] = group, group.version
        else:
            self._want(table.by_key, name)
        return group

    def _about_to_change(self, table: Table[R], row: R) -> _Change:
        name = table.head_of(row)
        if not (group := self._groups.get((table.head.name, name)) or self._assume(table.head, name)):
            raise Missing
        key = table, table.key_of(row)
        self._log.append(change := (group, key, group.rows.get(key)))
        return change

    def _want(self, lookup: Lookup[Any], value: Any) -> Missing:
        """Note that these rows must be loaded, and return the exception for the caller to raise."""
        if self._refused and _lock_for(lookup, value) in self._refused:
            raise Locked
        self._wanted[lookup][value] = None
        return Missing()

    def _take(self, lookup: Lookup[Any], value: Any, lock: Lock | None, rows: list[tuple[Any, int]]) -> None:
        """Store the rows that were loaded for one value of a lookup."""
        table = lookup.table
        if lookup.finds_head:
            assert lock
            row, version = rows[0] if rows else (None, 0)
            # Another transition may have assumed the row since this one asked for it. Saving will check that.
            self._groups.setdefault(lock, Group((table, value), version, {(table, value): row}))
            return
        self._found.setdefault((lookup, value), [row for row, _ in rows])
        if lookup.is_within_head:
            assert lock
            group = self._groups[lock]
            known = {table.key_of(row): row for row, _ in rows} or ({value: None} if lookup is table.by_key else {})
            for key, row in known.items():
                group.rows.setdefault((table, key), row)
                self._touched.append((group, (table, key), row))


def overlooks_damage(transition: Callable[Concatenate[Transaction, P], T]) -> Callable[Concatenate[Transaction, P], T]:
    """Decorate a transition so that it gets stand-ins for damaged values instead of an error.

    Such a transition must not let any effect start. A transition that calls it still gets the error for its own reads.
    """

    @wraps(transition)
    def overlooking(tx: Transaction, /, *args: P.args, **kwargs: P.kwargs) -> T:
        before, tx._overlooks_damage = tx._overlooks_damage, True
        try:
            return transition(tx, *args, **kwargs)
        finally:
            tx._overlooks_damage = before

    return overlooking


class _ChangedRows:
    """An index by which a lookup finds the rows that this commit has changed. It reads the log only when asked."""

    def __init__(self, lookup: Lookup[Any]) -> None:
        self._lookup, self._read = lookup, 0
        self._by_value: defaultdict[Any, list[tuple[Group, _Key]]] = defaultdict(list)

    def with_value(self, value: Any, log: list[_Change]) -> dict[Any, Any]:
        """Return the changed rows that have had this value at some time, by their keys."""
        table, value_of = self._lookup.table, self._lookup.value_of
        for group, key, old in log[self._read :]:
            if key[0] is table:
                for row in filter(None, (old, group.rows[key])):  # A rollback may bring the old row back.
                    self._by_value[value_of(row)].append((group, key))
        self._read = len(log)
        found = self._by_value.get(value)
        return {key[1]: group.rows[key] for group, key in found} if found else {}

    def forget_from(self, position: int) -> None:
        self._read = min(self._read, position)


def _lock_for(lookup: Lookup[Any], value: Any) -> Lock | None:
    if lookup.is_within_head:
        return lookup.table.head.name, value[0] if isinstance(value, tuple) else value
    return (lookup.locked, value) if lookup.locked else None


def _locks_for(wanted: dict[Lookup[Any], Any]) -> Iterable[Lock]:
    return filter(None, (_lock_for(lookup, value) for lookup, values in wanted.items() for value in values))
