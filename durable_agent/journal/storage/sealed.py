"""The link to an encrypted journal. The transaction sees only plain rows, and the database only encrypted ones."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from durable_agent.journal.schema import sealing
from durable_agent.journal.schema.cipher import Cipher
from durable_agent.journal.schema.codec import Lookup, Shape, Table
from durable_agent.journal.schema.damage import damage_in
from durable_agent.journal.schema.rows import TABLE_OF
from durable_agent.journal.storage.db import Assumed, Changes, Link, Loaded, Lock, Wanted

_NAMED_BY_HASH = {table.name for table in TABLE_OF.values() if table.key[0] in table.hashes}


class SealedLink:
    """A `Link` that wraps another, encrypting what goes to it and decrypting what comes back."""

    def __init__(self, link: Link, cipher: Cipher) -> None:
        self.backend, self.db, self.has_format_1 = link.backend, link.db, link.has_format_1
        self.answer_queries, self.commit = link.answer_queries, link.commit
        self._link, self._cipher = link, cipher

    def load(self, locks: Iterable[Lock], wanted: Wanted, question_ids: int) -> Loaded:
        plain = {self._lock(lock): lock for lock in locks}
        stored = {lookup: [self._value(lookup, value) for value in values] for lookup, values in wanted.items()}
        found, refused, ids, _ = self._link.load(plain, stored, question_ids)
        rows = {
            lookup: list(map(_opener(self._cipher, lookup.table), map(list, some))) for lookup, some in found.items()
        }
        has_damage = any(damage_in(*some) for some in rows.values())
        return Loaded(rows, {plain[lock] for lock in refused}, ids, has_damage)

    def save(self, locks: Iterable[Lock], assumed: Assumed, changes: Changes) -> None:
        stored = {
            lookup: {self._value(lookup, value): version for value, version in versions.items()}
            if lookup.hashed
            else versions
            for lookup, versions in assumed.items()
        }
        sealed = [(shape, map(_sealer(self._cipher, shape), rows)) for shape, rows in changes]
        self._link.save(map(self._lock, locks), stored, sealed)

    def _lock(self, lock: Lock) -> Lock:
        kind, name = lock
        return (kind, self._cipher.hide(name)) if kind in _NAMED_BY_HASH else lock

    def _value(self, lookup: Lookup[Any], value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(self._cipher.hide(part) if at in lookup.hashed else part for at, part in enumerate(value))
        return self._cipher.hide(value) if lookup.hashed else value


def _opener(cipher: Cipher, table: Table[Any]) -> sealing.Change:
    """Return a function that decrypts a row and puts in stand-ins for damaged values.

    A load serves many transitions, so it must not fail. The transaction raises for the one that asks for the row.
    """
    return sealing.opener(cipher, table.name, table.columns, is_lenient=True)


@lru_cache(maxsize=256)
def _sealer(cipher: Cipher, shape: Shape) -> sealing.Change:
    return sealing.sealer(cipher, shape.table.name, shape.written + shape.matched)
