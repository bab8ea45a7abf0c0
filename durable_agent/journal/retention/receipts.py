"""Pruning and erasing the receipts that `transaction=` has left in the user's own database."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from durable_agent.checks import require
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.schema.rows import EFFECTS
from durable_agent.journal.storage.db import Db, in_parts
from durable_agent.journal.storage.store import Store
from durable_agent.tools import databases, receipts
from durable_agent.tools.databases import Database


def database_of(source: Any) -> Database | None:
    if source is None:
        return None
    is_valid = databases.is_source(source) and not Database(source).is_async
    require(is_valid, "receipts", "a sync SQLAlchemy Engine or sessionmaker for the tools' database", source)
    return Database(source)


def prune(store: Store, database: Database, cutoff: str, tenant: Tenant) -> None:
    """It stops short of the oldest attempt that is unsettled, which would otherwise have to go to a person."""
    if not database.transact(receipts.exists):
        return
    before = min([cutoff, *store.scan(_unsettled_since, database.transact(receipts.database_id))])
    whose = {} if tenant is ... else {"tenant": tenant}
    newest = database.transact(partial(receipts.close_period, before=before, tenant=whose))
    while database.transact(partial(receipts.delete_some, newest=newest, tenant=whose)):
        pass


def erase(database: Database, run_ids: Iterable[str]) -> None:
    if database.transact(receipts.exists):
        for part in in_parts(sorted(run_ids)):
            database.transact(partial(receipts.erase, run_ids=part))


def _unsettled_since(db: Db, database_id: str) -> list[str]:
    rows = db.rows(EFFECTS, "FROM work w WHERE receipt IS NOT NULL AND state IN ('executing', 'overdue', 'doubt')")
    awaited = (row.effect.receipt for row in rows)
    return [receipt.started_at for receipt in awaited if receipt and receipt.database == database_id]
