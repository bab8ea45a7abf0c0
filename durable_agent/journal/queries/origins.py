"""The model, instructions and tools that produced a run's replies.

All runs share these rows, so they are only ever reached through a run's own entries.
"""

import json
from typing import Any

from durable_agent.journal.queries import lookups
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.schema import codec
from durable_agent.journal.schema.rows import ORIGINS, TEXTS, OriginRow
from durable_agent.journal.storage.db import Db
from durable_agent.records import Origin

# `coalesce` keeps PostgreSQL from joining through `replies_by_origin`, which has a row for every run in the journal.
_OF_RUN = """FROM entries e JOIN origins o ON o.digest = coalesce(e.origin, '')
    WHERE e.kind = 'model' AND e.run_id = :run_id"""
_PLACED = codec.joined(codec.values("e.seq"), ORIGINS)


def changes(db: Db, run_id: str) -> dict[int, OriginRow]:
    """Return each origin of a run by the position of its first reply.

    A resume records an origin even if nothing has changed, and those are left out.
    """
    found, last = {}, None
    for (seq,), row in db.rows(_PLACED, f"{_OF_RUN} ORDER BY e.seq", run_id=run_id):
        if row != last:
            found[seq] = last = row
    return found


def of_run(db: Db, run_id: str, tenant: Tenant) -> list[Origin]:
    lookups.run_row(db, run_id, tenant)
    rest = f"FROM origins t WHERE t.digest IN (SELECT o.instructions {_OF_RUN} UNION SELECT o.schemas {_OF_RUN})"
    texts, rows = dict(db.rows(TEXTS, rest, run_id=run_id)), changes(db, run_id)
    schemas = {digest: json.loads(texts[digest]) for digest in {row.schemas for row in rows.values()}}
    found: list[Origin] = []
    for seq, row in rows.items():
        parts = row.model, row.host, texts[row.instructions], schemas[row.schemas]
        found.append(_after(found[-1], seq, *parts) if found else Origin(seq, *parts))
    return found


def _after(
    before: Origin, seq: int, model: str, host: str | None, instructions: str, tools: list[dict[str, Any]]
) -> Origin:
    old, new = ({tool["name"]: tool for tool in each} for each in (before.tools, tools))
    return Origin(
        seq,
        model,
        host,
        instructions,
        tools,
        has_new_model=(model, host) != (before.model, before.host),
        has_new_instructions=instructions != before.instructions,
        tools_added=tuple(name for name in new if name not in old),
        tools_removed=tuple(name for name in old if name not in new),
        tools_altered=tuple(name for name in new if name in old and new[name] != old[name]),
    )
