"""Erasing the places where other runs quote an erased one, such as a reused result or the text of a question."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from durable_agent import transcript
from durable_agent.entries import CallEntry, NoteEntry
from durable_agent.journal.retention.prune import each_of
from durable_agent.journal.schema.codec import lenient
from durable_agent.journal.schema.rows import CALLS, NOTES, QUESTIONS, TABLE_OF, QuestionRow
from durable_agent.journal.storage.db import Db, in_parts
from durable_agent.journal.storage.store import Store
from durable_agent.journal.storage.transaction import Transaction, overlooks_damage
from durable_agent.journal.transitions import answers, permissions
from durable_agent.records import Removal
from durable_agent.text import to_json


class _Copy(NamedTuple):
    """A row of another run that quotes an erased one, and the changes that take the quotation out."""

    row: CallEntry | NoteEntry | QuestionRow
    cleaned: dict[str, object]


def erase(store: Store, run_ids: set[str]) -> Removal:
    """Take every quotation of these runs out of the other runs, and return the count of those that `find` gives."""
    copies = store.scan(find, run_ids)
    for part in in_parts([*copies, *store.scan(_quoting_questions, run_ids)]):
        store.write(_overwrite, part)
    return Removal(copies=len(copies))


@overlooks_damage
def _overwrite(tx: Transaction, copies: Sequence[_Copy]) -> None:
    def overwrite(copy: _Copy) -> None:
        table = TABLE_OF[type(copy.row)]
        if row := tx.get(table, table.key_of(copy.row)):
            tx.update(row, **copy.cleaned)

    tx.each(copies, overwrite)


def _quoting_questions(db: Db, run_ids: set[str]) -> list[_Copy]:
    """Find the questions about a duplicate whose text quotes a call of these runs."""
    return [
        _Copy(question, {"detail": permissions.ERASED_DETAIL})
        for question in db.rows(lenient(QUESTIONS), "FROM questions q WHERE reason = 'repeat' AND covers IS NOT NULL")
        if question.detail != permissions.ERASED_DETAIL and any(ref.run_id in run_ids for ref in question.earlier_calls)
    ]


def find(db: Db, run_ids: set[str]) -> list[_Copy]:
    """Find the rows of other runs that quote these runs. This scans the journal, so it is kept out of any write."""
    return [*_duplicates(db, run_ids), *_sharers_of_doubts(db, run_ids)]


def _duplicates(db: Db, run_ids: set[str]) -> list[_Copy]:
    """Find the calls of other runs that reused a result of these runs."""
    found = db.all("SELECT run_id, seq, original_run_id FROM entries WHERE original_run_id IS NOT NULL AND erased = 0")
    return [
        _told(call, transcript.DONE_AND_ERASED)
        for run_id, seq, original in found
        if run_id not in run_ids and original in run_ids
        if (call := _call(db, run_id, seq)).content not in (transcript.DONE_AND_ERASED, transcript.DONE_ELSEWHERE)
    ]


def _sharers_of_doubts(db: Db, run_ids: set[str]) -> list[_Copy]:
    """Find what other runs were told because they shared a doubt with a call of these runs.

    That is the operator's answer, and the errors from resending the erased call's arguments.
    """
    keys = {key for (key,) in each_of(db, "SELECT work FROM entries WHERE run_id IN {runs}", sorted(run_ids))}
    sharing = db.all("SELECT e.run_id, e.seq, e.work FROM entries e JOIN work w ON w.key = e.work AND w.scope <> 'run'")
    copies = []
    for call in (_call(db, run_id, seq) for run_id, seq, key in sharing if key in keys and run_id not in run_ids):
        observation, said, _ = (call.content or "").partition(f" {answers.OPERATOR_SAYS}")
        if said and call.category in ("not-run", "unknown"):
            copies.append(_told(call, observation))
        rest = "FROM entries e WHERE run_id = :run_id AND kind = 'attempt-failed'"
        for note in db.rows(lenient(NOTES), rest, run_id=call.run_id):
            failure = json.loads(note.data)
            if failure.get("call") == call.seq and failure["message"]:
                copies.append(_Copy(note, {"data": to_json(failure | {"message": ""})}))
    return copies


def _call(db: Db, run_id: str, seq: int) -> CallEntry:
    rest = "FROM entries e WHERE run_id = :run_id AND seq = :seq"
    return db.rows(lenient(CALLS), rest, run_id=run_id, seq=seq)[0]


def _told(call: CallEntry, observation: str) -> _Copy:
    return _Copy(call, {"content": observation, "format": None, "result_at": 0})
