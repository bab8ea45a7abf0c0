"""The calls that guards have made under one `work_id`. Each is a run of its own, in the thread of that name."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from durable_agent import transcript
from durable_agent.journal.queries import lookups
from durable_agent.journal.storage.db import Db
from durable_agent.journal.transitions import precedents, releases, rows
from durable_agent.records import CallRef
from durable_agent.text import storable, to_json

NOTES = "guard"
"""The key of a run's metadata under which a guard keeps its notes."""


class Recorded(NamedTuple):
    """A run, and the latest try of its one call."""

    position: int
    run_id: str
    status: str
    removed: str | None
    metadata: str
    seq: int
    tool: str
    args: str
    category: str | None
    data: str | None
    waived: int

    @property
    def notes(self) -> Mapping[str, Any]:
        return _notes(self.metadata)

    @property
    def is_delivered(self) -> bool:
        """A guard has got its outcome, though the framework may have been killed before it could keep it."""
        return self.status == "completed"

    @property
    def is_open(self) -> bool:
        """Asking for it again continues its run."""
        return self.category in (None, "transient") and self.status != "cancelled"

    @property
    def may_be_repeated(self) -> bool:
        """It has had, or may yet have, an effect of its own, and nobody has yet approved a call that is like it."""
        counts = self.category in (None, "ok", "unknown") and self.waived < precedents.LIKENESS_APPROVED
        return counts and not transcript.duplicate_of(self.data)


def calls(db: Db, tenant: str | None, work_id: str) -> list[Recorded]:
    """Oldest first. Of pruned runs, only the calls that still stand for an effect are left."""
    found = db.execute(
        """SELECT r.id, r.run_id, r.status, r.removed, r.metadata, e.seq, e.tool, e.args, e.category, e.data, e.waived
        FROM runs r JOIN entries e ON e.run_id = r.run_id AND e.seq = r.reply_seq + 1
        WHERE r.thread_key = :key AND r.kind = 'tool' AND e.kind = 'tool' ORDER BY r.id""",
        {"key": lookups.thread_key(tenant, work_id)},
    )
    return list(map(Recorded._make, found.fetchall()))


def is_removed(db: Db, run_id: str) -> bool | None:
    """None if there is no such run."""
    row = db.one("SELECT removed FROM runs WHERE run_id = :run_id", run_id=run_id)
    return bool(row[0]) if row else None


def is_released(db: Db, call: Recorded) -> bool:
    return releases.is_released(db, transcript.duplicate_of(call.data) or CallRef(call.run_id, call.seq))


def is_cleared(db: Db, call: Recorded) -> bool:
    """Whether the last word on the call is a person's order to run it."""
    sql = "SELECT decision FROM questions WHERE run_id = :run_id AND seq = :seq ORDER BY id DESC LIMIT 1"
    last = db.one(sql, run_id=call.run_id, seq=call.seq)
    return bool(last) and last[0] in ("approve", "retry")


def meaning(db: Db, call: Recorded) -> str:
    return str(json.loads(rows.load_call(db, CallRef(call.run_id, 1)).data or "{}").get("meaning"))


def note(db: Db, run_ids: Iterable[str], changes: Mapping[str, Any], mark: str | None = None) -> None:
    """`mark` names one more call of a framework that the runs have answered."""
    for run_id in run_ids:
        row = db.one("SELECT metadata, status FROM runs WHERE run_id = :run_id AND removed IS NULL", run_id=run_id)
        if not row:
            continue
        metadata, status = row
        notes = {**_notes(metadata), **changes}
        if mark:
            # An unfinished run has answered nobody yet, so a caller that keeps asking leaves no trail.
            earlier = notes.get("marks", []) if status == "completed" else []
            notes["marks"] = list(dict.fromkeys([*earlier, mark]))
        text = storable(to_json(json.loads(metadata) | {NOTES: notes}))
        db.run("UPDATE runs SET metadata = :text WHERE run_id = :run_id", text=text, run_id=run_id)


@lru_cache(maxsize=4096)
def _notes(metadata: str) -> Mapping[str, Any]:
    """Each call reads the notes of all the earlier ones, which seldom change."""
    notes = json.loads(metadata).get(NOTES)
    return notes if isinstance(notes, dict) else {}
