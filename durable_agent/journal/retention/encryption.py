"""Encrypting a plain journal, or changing the key of an encrypted one.

All rows change in one transaction, so a kill leaves the journal wholly as it was or wholly under the new key. The steps
after that transaction can be repeated. Every other transaction checks the journal's key, which shuts out a process that
has the old one.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, Literal

from sqlalchemy.exc import SQLAlchemyError

from durable_agent.errors import InvalidInputError, JournalError
from durable_agent.journal.retention import receipts
from durable_agent.journal.schema import formats, sealing, tables
from durable_agent.journal.schema.cipher import Cipher, Unopened
from durable_agent.journal.schema.damage import StandIn
from durable_agent.journal.schema.keys import VARIABLE, Key
from durable_agent.journal.schema.sealing import LAYOUTS, Layout
from durable_agent.journal.storage.db import Backend, Connection, Db
from durable_agent.journal.storage.locations import Name, backend_at
from durable_agent.journal.storage.store import Store
from durable_agent.journal.storage.vault import SECRET
from durable_agent.journal.storage.writer import journal_errors
from durable_agent.records import Encryption
from durable_agent.tools.databases import Database
from durable_agent.tools.receipts import TABLE as RECEIPTS

Progress = Callable[[int, int], object]
"""A callback that gets the number of rows converted so far, and the total."""
_OLD_VARIABLE = "DURABLE_AGENT_OLD_KEY"
_ROWS_PER_BATCH, _CHARS_PER_BATCH = 500, 2_000_000
_LOST = "enc:lost"
"""What replaces a damaged value. No key opens it, whereas the damaged value may be a copy that the old key opens."""
_GUARD_ID = re.compile(r"-[0-9a-f]{32}-\d+$")


def encrypt(name: Name, given: object, given_old: object, database: Database | None, progress: Progress) -> Encryption:
    """Put the journal under the key `given`, hide its receipts, and wipe the old bytes from disk.

    `given_old` is the present key of a journal that is encrypted already. Either key may instead come from the
    environment. Calling again finishes a conversion that was cut short.
    """
    key, old_key = Key.given(given, "The key"), Key.given(given_old, "The old key", _OLD_VARIABLE)
    if not key:
        raise InvalidInputError(f"No key was given. Make one with new_key(), keep it, and set key= or {VARIABLE}.")
    before = _state(name, key, old_key)
    rows = guard_ids = 0
    if before != "same key":
        with _opened(name, old_key if before == "old key" else None) as backend:
            rows = _convert(backend, key, progress)
    store = Store.open(name, key)
    try:
        with _unfinished(store.backend):
            if before == "plain":
                with store.backend.scanning() as db:
                    guard_ids = _count_guard_ids(db)
            hidden = _hide_receipts(store, database)
            store.backend.rebuild()
    finally:
        store.release(close=True)
    return Encryption(before, rows, hidden, guard_ids)


@contextmanager
def _opened(name: Name, key: Key | None) -> Iterator[Backend]:
    """Open a backend with its own owner name, so that runs of this process count as busy like anybody else's."""
    with closing(backend_at(name, key)) as backend, journal_errors(backend):
        yield backend


def _state(name: Name, key: Key, old_key: Key | None) -> Literal["plain", "old key", "same key"]:
    """Return whether the journal is plain, or which key opens it. Raise if neither does."""
    with _opened(name, None) as backend:
        if backend.revision() in formats.REVISIONS[:-1]:
            with backend.writing():
                pass  # The first write migrates.
        with backend.reading():
            secret = backend.vault.secret
    if secret is None:
        return "plain"
    if _opens(key, secret):
        return "same key"
    if old_key and _opens(old_key, secret):
        return "old key"
    problem = "neither the key nor the old key opens it" if old_key else "not with this key"
    raise JournalError(
        f"The journal {backend.location} is encrypted already, and {problem}. Nothing was changed. To change its key, "
        f"give the present one as the old key, in {_OLD_VARIABLE}, --old-key-file or old_key=."
    )


def _opens(key: Key, secret: str) -> bool:
    try:
        Cipher.unwrap(key, secret)
    except Unopened:
        return False
    return True


def _convert(backend: Backend, key: Key, progress: Progress) -> int:
    """Rewrite every row under the new key in one transaction, and return the number of rows."""
    layouts = [layout for layout in LAYOUTS.values() if layout.content | layout.hashes | layout.marks]
    with backend.maintaining() as transaction, transaction() as db:
        db.lock_all()
        backend.vault.admit_writer(*db.one(SECRET))  # Another conversion may have had the lock first.
        _refuse_if_executing(db)
        old = backend.vault.cipher
        new = old.under(key) if old else Cipher.new(key)
        done, total = 0, sum(db.one(f"SELECT count(*) FROM {layout.name}")[0] for layout in layouts)
        progress(done, total)
        # The rows come from a snapshot, so that a converted row cannot turn up again under its changed primary key.
        with backend.scanning() as snapshot:
            for layout in layouts:
                for count in _convert_table(snapshot, db, layout, old, new):
                    progress(done := done + count, total)
        db.run("DELETE FROM encryption")
        db.run("INSERT INTO encryption (secret) VALUES (:secret)", secret=new.wrapped)
    return done


def _refuse_if_executing(db: Db) -> None:
    """Raise if a live process is executing a run. It could not record its attempt's outcome afterwards."""
    owners = db.all(
        """SELECT owner FROM runs WHERE owner IS NOT NULL
        UNION SELECT owner FROM work WHERE owner IS NOT NULL AND state IN ('executing', 'overdue')"""
    )
    if busy := sorted({owner.rpartition("/")[0] for (owner,) in owners if db.backend.is_alive(db, owner)}):
        raise JournalError(
            f"The journal {db.backend.location} was not encrypted, because runs are executing in it "
            f"(host:pid {', '.join(busy)}). Stop every process that uses it, then try again."
        )


def _convert_table(
    snapshot: Connection, db: Connection, layout: Layout, old: Cipher | None, new: Cipher
) -> Iterator[int]:
    """Convert one table, and yield the size of each batch. A change of key leaves hashes and marks as they are."""
    written = sorted(layout.content if old else layout.content | layout.hashes | layout.marks)
    primary = tables.metadata.tables[layout.name].primary_key.columns.keys()
    columns = list(dict.fromkeys([*written, *layout.key, *primary]))
    marks = [at for at, column in enumerate(written) if column in layout.marks]
    found_by = list(map(columns.index, primary))
    # Damage in a row that belongs to no run is tolerated. Erasing a run cannot remove such a row, so it would otherwise
    # prevent a change of key for good.
    unseal = (
        sealing.opener(old, layout.name, columns, is_lenient="run_id" not in layout.key)
        if old
        else lambda values: values
    )
    seal = sealing.sealer(new, layout.name, columns)

    def converted(stored: Any) -> list[Any]:
        values = unseal(list(stored))
        damaged = [at for at, value in enumerate(values) if isinstance(value, StandIn)]
        seal(values)
        for at in damaged:
            values[at] = _LOST
        for at in marks:
            values[at] = None if values[at] is None else new.mark(values[at])
        return [*values[: len(written)], *(stored[at] for at in found_by)]

    with closing(snapshot.stream(f"SELECT {', '.join(columns)} FROM {layout.name}")) as rows:
        for batch in _batches(map(converted, rows)):
            if written:
                db.update_each(layout.name, written, primary, batch)
            yield len(batch)


def _batches(rows: Iterable[list[Any]]) -> Iterator[list[list[Any]]]:
    batch, chars = [], 0
    for row in rows:
        batch.append(row)
        chars += sum(len(value) for value in row if isinstance(value, str))
        if len(batch) == _ROWS_PER_BATCH or chars > _CHARS_PER_BATCH:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


def _count_guard_ids(db: Connection) -> int:
    """Count the runs of guarded tools whose ids contain a plain hash of their call.

    These ids stay as they are, since questions, receipts and whoever is to deliver a result know a run by its id.
    """
    return sum(bool(_GUARD_ID.search(run_id)) for (run_id,) in db.stream("SELECT run_id FROM runs WHERE kind = 'tool'"))


def _hide_receipts(store: Store, database: Database | None) -> int:
    """Hide the receipts in `database`, and any in the journal's own database. Return how many there were."""
    beside = store.backend.engine_for(RECEIPTS)
    return sum(receipts.encrypt(store, each) for each in (database, beside and Database(beside)) if each)


@contextmanager
def _unfinished(backend: Backend) -> Iterator[None]:
    """Turn a failure after the conversion into an error that says that the journal is encrypted but not wiped."""
    expected: tuple[type[Exception], ...] = (JournalError, SQLAlchemyError, *backend.driver_errors)
    try:
        yield
    except expected as error:
        raise JournalError(
            f"The journal {backend.location} is encrypted with the key that was given, but old bytes are still on disk "
            f"until you encrypt it again. {getattr(error, 'orig', None) or error}"
        ) from error
