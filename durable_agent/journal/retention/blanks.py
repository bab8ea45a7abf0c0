"""Encrypting the empty JSON objects that pruning and erasing leave in place of content."""

from typing import Any

from durable_agent.journal.schema.codec import Table
from durable_agent.journal.storage.db import Connection, in_parts


def seal(db: Connection, table: Table[Any], column: str, where: str, params: dict[str, Any]) -> None:
    """Encrypt the '{}' in this column of these rows. An encrypted journal accepts no plain value, however empty."""
    if not (cipher := db.backend.vault.cipher):
        return
    from durable_agent.journal.schema import sealing

    key = sealing.LAYOUTS[table.name].key
    sealed = sealing.sealer(cipher, table.name, [column, *key])
    matches = " AND ".join(f"{name} = given.column{at}" for at, name in enumerate(key, 2))
    for part in in_parts(db.all(f"SELECT {', '.join(key)} FROM {table.name} WHERE {where}", **params)):
        rows = [{f"v{n}_{at}": value for at, value in enumerate(sealed(["{}", *row]))} for n, row in enumerate(part)]
        listed = ", ".join(f"({', '.join(f':{name}' for name in row)})" for row in rows)
        sql = f"UPDATE {table.name} SET {column} = given.column1 FROM (VALUES {listed}) given WHERE {matches}"
        db.run(sql, **{name: value for row in rows for name, value in row.items()})
