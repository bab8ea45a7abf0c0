"""Removing what runs said and did, and every copy of it, while their keys go on blocking repeats."""

import json
import time
from typing import NamedTuple

from durable_agent import transcript
from durable_agent.errors import DecisionError, RunBusyError, RunConflictError, RunNotFoundError
from durable_agent.journal.queries import lookups
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.retention import prune
from durable_agent.journal.retention.prune import Group
from durable_agent.journal.storage.db import TURN_FOR_OTHERS, Db
from durable_agent.journal.storage.store import Store
from durable_agent.journal.storage.writer import journal_errors
from durable_agent.journal.transitions import cancellations, family, permissions, questions, rows
from durable_agent.records import CallRef, Removal
from durable_agent.text import storable, to_json

_COPIES_PER_BATCH = 500


class Target(NamedTuple):
    """A run, else a thread, else all of a tenant."""

    run_id: str | None
    thread_id: str | None
    tenant: Tenant


class _Cleaned(NamedTuple):
    """An entry of another run, as it is to be without its copy."""

    run_id: str
    seq: int
    content: str | None
    data: str | None


def erase(store: Store, target: Target, dry_run: bool) -> Removal:
    """Every step can be repeated, so calling again finishes an erasure that was cut short."""
    sized = store.read(_select, target)
    run_ids = {run_id for tree, _ in sized for run_id in tree}
    removal = Removal()
    if dry_run:
        removal = sum((store.read(_measure, run_id) for run_id in run_ids), removal)
        return removal + Removal(copies=len(store.read(_find_copies, run_ids)))
    # First while the calls still lead to their twins, and again for copies that were made meanwhile.
    removal += _erase_copies(store, run_ids)
    for batch in prune.batches(sized):
        for run_id, erased in store.write(_erase_batch, batch).items():
            run_ids.add(run_id)
            removal += erased
        time.sleep(TURN_FOR_OTHERS)
    removal += _erase_copies(store, run_ids)
    with journal_errors(store.backend):
        store.backend.wipe()
    return removal


def _select(db: Db, target: Target) -> list[tuple[Group, int]]:
    """Each group is a root, and then the runs of its sub-agents."""
    run_id, thread_id, tenant = target
    where, params = lookups.of_tenant(tenant), lookups.bind_tenant(tenant)
    if run_id is not None:
        if lookups.run(db, run_id, tenant).parent_run_id:
            raise RunConflictError(
                f"Run {run_id!r} is a sub-agent's, and its task and answer are in the runs above it too, so nothing "
                f"was erased. Erase {family.root(db, run_id)!r}, which takes its sub-agents with it."
            )
        where, params = f"run_id IN ({family.TREE})", {"run_id": run_id}
    elif thread_id is not None:
        where, params = "thread_key = :key", {"key": lookups.thread_key(None if tenant is ... else tenant, thread_id)}
    found = db.all(f"SELECT run_id, root_run_id, last_seq FROM runs WHERE {where} ORDER BY id", **params)
    if not found:
        what = f"Tenant {tenant!r}" if thread_id is None else f"Thread {thread_id!r}"
        hint = ", and give the thread's tenant" if tenant is ... else ""
        raise RunNotFoundError(f"{what} has no runs, so nothing was erased. Check the id{hint}.")
    trees: dict[str, dict[str, int]] = {}
    for run_id, root, size in found:
        _check(db, run_id)
        trees.setdefault(root or run_id, {})[run_id] = size
    return [(list(sizes), sum(sizes.values())) for sizes in trees.values()]


def _check(db: Db, run_id: str) -> None:
    if prune.is_active(db, run_id):
        raise RunBusyError(
            f"Run {run_id!r} cannot be erased while it, or an attempt of it, is executing. "
            "Wait for it to stop, or cancel it, then erase again."
        )
    doubt = db.one(
        """SELECT e.seq, e.tool FROM entries e JOIN work w ON w.key = e.work AND w.run_id = e.run_id AND w.seq = e.seq
        WHERE e.run_id = :run_id AND w.state IN ('executing', 'overdue', 'doubt')""",
        run_id=run_id,
    )
    if doubt:
        raise DecisionError(
            f"Run {run_id!r} cannot be erased yet: call {doubt[0]} ({doubt[1]}) may or may not have happened, and "
            "only its arguments can settle that. Cancel the run, answer its question (abandon, if nobody can "
            "tell), then erase again."
        )


def _measure(db: Db, run_id: str) -> Removal:
    info = lookups.run(db, run_id, ...)
    if info.removed == "erased":
        return Removal()
    return prune.measure(db, run_id) + Removal(cancelled=int(info.status not in ("completed", "cancelled")))


def _erase_batch(db: Db, batch: list[Group]) -> dict[str, Removal]:
    # A root may have started another sub-agent since it was selected. Cancelling it would change their measures.
    removals = {run_id: _measure(db, run_id) for root, *_ in batch for run_id in (root, *family.below(db, root))}
    for run_id, measured in removals.items():
        _check(db, run_id)
        if measured.cancelled:
            cancellations.cancel(db, run_id, ...)
        prune.reduce_to_tombstone(db, run_id, "erased")
        db.run(
            """UPDATE entries SET args = '{}', call_id = '', content = NULL, format = NULL, result_at = 0, data = :mark,
                defaults = NULL, secrets = NULL WHERE run_id = :run_id""",
            run_id=run_id,
            mark=transcript.ERASED,
        )
        db.run("UPDATE releases SET note = NULL WHERE run_id = :run_id", run_id=run_id)
    return removals


def _erase_copies(store: Store, run_ids: set[str]) -> Removal:
    copies = store.read(_find_copies, run_ids)
    for at in range(0, len(copies), _COPIES_PER_BATCH):
        store.write(_overwrite, copies[at : at + _COPIES_PER_BATCH])
    if quoting := store.read(_quoting_questions, run_ids):
        store.write(_reword, quoting)
    return Removal(copies=len(copies))


def _quoting_questions(db: Db, run_ids: set[str]) -> list[int]:
    """A question about a repeat quotes the earlier call."""
    sql = "SELECT id, covers FROM questions WHERE reason = 'repeat' AND covers IS NOT NULL AND detail <> :clean"
    found = db.all(sql, clean=permissions.ERASED_DETAIL)
    return [n for n, covers in found if any(ref.run_id in run_ids for ref in permissions.earlier_calls(covers))]


def _reword(db: Db, question_ids: list[int]) -> None:
    for number in question_ids:
        db.run("UPDATE questions SET detail = :clean WHERE id = :id", id=number, clean=permissions.ERASED_DETAIL)


def _find_copies(db: Db, run_ids: set[str]) -> list[_Cleaned]:
    """It scans the journal, which is why it is a read and no part of a write."""
    return [*_duplicates(db, run_ids), *_twins(db, run_ids)]


def _duplicates(db: Db, run_ids: set[str]) -> list[_Cleaned]:
    found = db.all(
        "SELECT run_id, seq, data FROM entries WHERE kind = 'tool' AND data LIKE :start AND content <> :clean "
        "AND content <> :withheld",
        start='{"duplicate_of":%',
        clean=transcript.DONE_AND_ERASED,
        withheld=transcript.DONE_ELSEWHERE,
    )
    return [
        _Cleaned(run_id, seq, transcript.DONE_AND_ERASED, data)
        for run_id, seq, data in found
        if run_id not in run_ids and json.loads(data)["duplicate_of"][0] in run_ids
    ]


def _twins(db: Db, run_ids: set[str]) -> list[_Cleaned]:
    """A call that shared a doubt hears the operator's answer, and the failures of resending the other's arguments."""
    sql = "SELECT work FROM entries WHERE run_id = :run_id AND work IS NOT NULL"
    keys = {key for run_id in run_ids for (key,) in db.all(sql, run_id=run_id)}
    sharing = db.all("SELECT e.run_id, e.seq, e.work FROM entries e JOIN work w ON w.key = e.work AND w.scope <> 'run'")
    cleaned = []
    for ref in (CallRef(run_id, seq) for run_id, seq, key in sharing if key in keys and run_id not in run_ids):
        twin = rows.load_call(db, ref)
        observation, said, _ = (twin.content or "").partition(f" {questions.OPERATOR_SAYS}")
        if said and twin.category in ("not-run", "unknown"):
            cleaned.append(_Cleaned(*ref, observation, twin.data))
        sql = "SELECT seq, data FROM entries WHERE run_id = :run_id AND kind = 'attempt-failed'"
        for seq, data in db.all(sql, run_id=ref.run_id):
            note = json.loads(data)
            if note["call"] == ref.seq and note["message"]:
                cleaned.append(_Cleaned(ref.run_id, seq, None, storable(to_json(note | {"message": ""}))))
    return cleaned


def _overwrite(db: Db, copies: list[_Cleaned]) -> None:
    for copy in copies:
        db.run(
            """UPDATE entries SET content = :content, data = :data, format = NULL, result_at = 0
            WHERE run_id = :run_id AND seq = :seq""",
            **copy._asdict(),
        )
