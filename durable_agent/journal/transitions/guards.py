"""The notes that a guard keeps in the metadata of its runs. A guard journals the tool calls of another framework."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from durable_agent.journal.queries.guarded import NOTES, notes_in
from durable_agent.journal.schema.rows import RUNS
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.text import storable, to_json


def note(tx: Transaction, run_ids: Iterable[str], changes: Mapping[str, Any], mark: str | None = None) -> None:
    """Merge `changes` into the notes of these runs. `mark` names one more framework call that they have answered."""
    for run in tx.each(run_ids, lambda run_id: tx.get(RUNS, run_id)):
        if not run or run.removed:
            continue
        notes = {**notes_in(run.metadata), **changes}
        if mark:
            # An unfinished run has answered nobody yet, so it keeps only the latest mark however often it is asked.
            earlier = notes.get("marks", []) if run.status == "completed" else []
            notes["marks"] = list(dict.fromkeys([*earlier, mark]))
        tx.update(run, metadata=storable(to_json(json.loads(run.metadata) | {NOTES: notes})))
