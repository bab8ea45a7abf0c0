"""Pruning, erasing and encrypting the receipts that `transaction=` has left in the user's own database."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from durable_agent.checks import require
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.schema import codec
from durable_agent.journal.schema.rows import EFFECTS
from durable_agent.journal.storage.db import Db, among, in_parts
from durable_agent.journal.storage.store import Store
from durable_agent.tools import databases, receipts
from durable_agent.tools.databases import Database


def database_of(source: Any) -> Database | None:
    """Return the `Database` for what a user passed as `receipts=`, or None for None."""
    if source is None:
        return None
    is_valid = databases.is_source(source) and not Database(source).is_async
    require(is_valid, "receipts", "a sync SQLAlchemy Engine or sessionmaker for the tools' database", source)
    return Database(source)


def prune(store: Store, database: Database, cutoff: str, tenant: Tenant) -> None:
    """Delete the receipts from before `cutoff`, but none from after the start of the oldest unsettled attempt.

    Without the receipts of its time, that attempt's doubt could be settled only by a person.
    """
    if not database.transact(receipts.exists):
        return
    unsettled = store.scan(_unsettled, database.transact(receipts.database_id))
    before = min([cutoff, *(claim.started_at for claim in unsettled)])
    whose = {} if tenant is ... else {"tenant": tenant}
    newest = database.transact(partial(receipts.close_period, before=before, tenant=whose))
    while database.transact(partial(receipts.delete_some, newest=newest, tenant=whose)):
        pass


def erase(database: Database, run_ids: Iterable[str]) -> None:
    if database.transact(receipts.exists):
        for part in in_parts(sorted(run_ids)):
            database.transact(partial(receipts.erase, run_ids=part))


def encrypt(store: Store, database: Database) -> int:
    """Hide the receipts that the journal's runs left before it was encrypted. Return how many there were."""
    if not database.transact(receipts.exists):
        return 0
    # Unsettled attempts are decided first. Once other receipts of its time have moved, an attempt without a receipt
    # could be settled only by a person.
    for claim in store.scan(_unsettled, database.transact(receipts.database_id)):
        if not claim.database.startswith(receipts.HIDDEN):
            with suppress(receipts.Undecidable):
                database.transact(partial(receipts.void, claim=claim))
    cipher, after, count = store.backend.vault.cipher, "", 0
    assert cipher
    while found := database.transact(partial(receipts.plain_after, key=after)):
        # Other journals may share the table.
        own = store.read(_with_tenants, [row.run_id for row in found])
        keys = [row.key for row in found if (row.run_id, row.tenant) in own]
        database.transact(partial(receipts.hide, cipher=cipher, keys=keys))
        after, count = found[-1].key, count + len(keys)
    return count


def _with_tenants(db: Db, run_ids: list[str]) -> set[tuple[str, str | None]]:
    runs, ids = among("run", run_ids)
    return set(db.all(f"SELECT run_id, tenant FROM runs WHERE run_id IN {runs}", **ids))


def _unsettled(db: Db, database_id: str) -> list[receipts.Claim]:
    """Return a claim for each unsettled attempt whose receipt belongs in this database."""
    found = db.rows(
        codec.joined(EFFECTS, codec.values("r.tenant")),
        """FROM work w JOIN runs r ON r.run_id = w.run_id
        WHERE w.receipt IS NOT NULL AND w.state IN ('executing', 'overdue', 'doubt')""",
    )
    claims = (receipts.Claim.of(row.effect, tenant, db.backend.vault.cipher) for row, (tenant,) in found)
    return [claim for claim in claims if claim.database.removeprefix(receipts.HIDDEN) == database_id]
