"""The calls that guards have made under one `work_id`. Each is a run of its own, in the thread of that name.

A guard journals the tool calls of another agent framework. See `integrations/guard.py`.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from durable_agent.journal.queries import lookups
from durable_agent.journal.schema import codec
from durable_agent.journal.schema.rows import CALLS, LIKENESS_APPROVED, PROMPTS, RUNS
from durable_agent.journal.storage.db import Db
from durable_agent.records import CallRef

_RECORDED = codec.joined(
    codec.values("r.id"),
    RUNS.only("run_id", "status", "removed", "metadata"),
    CALLS.only(
        "run_id", "seq", "tool", "args", "proposed", "category", "waiting", "original_run_id", "original_seq", "waived"
    ),
)
NOTES = "guard"
"""The key of a run's metadata under which a guard keeps its notes."""


class Recorded(NamedTuple):
    """A guard's run, and the latest try of its one call."""

    position: int
    run_id: str
    status: str
    removed: str | None
    metadata: str
    seq: int
    tool: str
    args: str
    category: str | None
    waiting: int
    duplicate_of: CallRef | None
    waived: int

    @property
    def notes(self) -> Mapping[str, Any]:
        return notes_in(self.metadata)

    @property
    def is_delivered(self) -> bool:
        """True if a guard has received the outcome, though the framework may have died before it could keep it."""
        return self.status == "completed"

    @property
    def is_open(self) -> bool:
        """True if asking for the call again continues its run."""
        return self.category in (None, "transient") and self.status != "cancelled"

    @property
    def may_be_repeated(self) -> bool:
        """True if the call has had or may yet have an effect of its own, and nobody has approved a similar call."""
        counts = self.category in (None, "ok", "unknown") and self.waived < LIKENESS_APPROVED
        return counts and not self.duplicate_of


def calls(db: Db, tenant: str | None, work_id: str) -> list[Recorded]:
    """Return the calls under a `work_id`, oldest first. Pruned runs keep only the calls that still hold an effect."""
    found = db.rows(
        _RECORDED,
        """FROM runs r JOIN entries e ON e.run_id = r.run_id AND e.seq = r.reply_seq + 1
        WHERE r.thread_key = :key AND r.kind = 'tool' AND e.kind = 'tool' ORDER BY r.id""",
        key=lookups.thread_key(tenant, work_id),
    )
    return [
        Recorded(
            *(position, run.run_id, run.status, run.removed, run.metadata),
            *(call.seq, call.tool, call.as_proposed, call.category, call.waiting, call.duplicate_of, call.waived),
        )
        for (position,), run, call in found
    ]


def is_removed(db: Db, run_id: str) -> bool | None:
    """Return whether the run was pruned or erased, or None if there is no such run."""
    row = db.one("SELECT removed FROM runs WHERE run_id = :run_id", run_id=run_id)
    return bool(row[0]) if row else None


def is_released(db: Db, call: Recorded) -> bool:
    run_id, seq = call.duplicate_of or (call.run_id, call.seq)
    return bool(db.one("SELECT 1 FROM releases WHERE run_id = :run_id AND seq = :seq", run_id=run_id, seq=seq))


def is_cleared(db: Db, call: Recorded) -> bool:
    """Return whether the latest question about the call was answered with an order to run it."""
    sql = "SELECT decision FROM questions WHERE run_id = :run_id AND seq = :seq ORDER BY id DESC LIMIT 1"
    last = db.one(sql, run_id=call.run_id, seq=call.seq)
    return bool(last) and last[0] in ("approve", "retry")


def meaning(db: Db, call: Recorded) -> str:
    """Return the digest of the call's values that was stored with its run's prompt."""
    [prompt] = db.rows(PROMPTS, "FROM entries e WHERE run_id = :run_id AND seq = 1", run_id=call.run_id)
    return str(json.loads(prompt.data or "{}").get("meaning"))


@lru_cache(maxsize=4096)
def notes_in(metadata: str) -> Mapping[str, Any]:
    """Return a guard's notes from a run's metadata. This is cached, as each call reads those of all earlier calls."""
    notes = json.loads(metadata).get(NOTES)
    return notes if isinstance(notes, dict) else {}
