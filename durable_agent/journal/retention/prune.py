"""Removing finished runs, except for what is still needed to keep an effect from happening twice.

A pruned run keeps a tombstone in `runs`, and the calls that `_IS_NEEDED` describes. Each batch takes a few statements,
whatever its size, and locks only its own runs and threads.
"""

import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from durable_agent.journal.queries import lookups
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.retention import blanks, origins, receipts
from durable_agent.journal.schema.rows import IS_HISTORY, RUNS
from durable_agent.journal.storage.db import TURN_FOR_OTHERS, Connection, Db, among, in_parts
from durable_agent.journal.storage.store import Store
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.storage.writer import journal_errors
from durable_agent.journal.transitions import cancellations, precedents
from durable_agent.records import CallRef, Removal
from durable_agent.tools.databases import Database

_ENTRIES_PER_BATCH = 1000
_DUE = "status IN ('completed', 'cancelled') AND updated_at <= :cutoff"
_UNSETTLED = "w.state IN ('executing', 'overdue', 'doubt')"
_IS_NEEDED = f"""(EXISTS (SELECT 1 FROM work w WHERE w.key = entries.work AND (
        w.run_id = entries.run_id AND w.seq = entries.seq AND ({_UNSETTLED} OR w.scope <> 'run' AND w.state <> 'free')
        OR w.scope <> 'run' AND entries.confirmed_ms IS NOT NULL))
    OR EXISTS (SELECT 1 FROM questions q
        WHERE q.run_id = entries.run_id AND q.seq = entries.seq AND q.decision IS NULL
            AND q.reason = 'unknown-outcome'))"""
"""The condition for a call that must stay: it holds a doubt's arguments, or its effect's key outlives its run."""

Group = list[str]
"""The ids of runs that are removed together or not at all.

A conversation must not lose a part, a sub-agent holds its root's keys, and a fork needs its original's.
"""


def prune(store: Store, cutoff: str, tenant: Tenant, dry_run: bool, database: Database | None) -> Removal:
    """Prune the runs that finished by `cutoff`, and their receipts in `database`. Return what was removed."""
    removal, ahead = Removal(), batches(store.scan(_candidates, cutoff, tenant))
    if dry_run:
        return sum((store.read(_measure_due, batch, cutoff) for batch in ahead), removal)
    with journal_errors(store.backend):
        with store.backend.maintaining() as transaction:
            for batch in ahead:
                # A run's owner may have died after it was cancelled, leaving a doubt that nobody has asked about.
                if cancelled := store.read(_with_open_calls, batch):
                    store.write(_ask_about_doubts, cancelled)
                with transaction() as db:
                    removal += _prune_batch(db, batch, cutoff)
                time.sleep(TURN_FOR_OTHERS)
            origins.drop_unused(store, transaction)
        store.backend.give_space_back()
    if database:
        receipts.prune(store, database, cutoff, tenant)
    return removal


def batches(sized: Sequence[tuple[Group, int]]) -> Iterator[list[Group]]:
    """Pack groups, each given with its number of entries, into batches that are small enough for one transaction."""
    batch, total = [], 0
    for group, size in sized:
        batch.append(group)
        total += size
        if total >= _ENTRIES_PER_BATCH:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def each_of(db: Db, sql: str, run_ids: Sequence[str], **params: object) -> list[Any]:
    """Return the rows of a query in which `{runs}` stands for a list of these runs. A long list is asked in parts."""
    parts = (among("run", part) for part in in_parts(run_ids))
    return [row for listed, ids in parts for row in db.all(sql.replace("{runs}", listed), **ids, **params)]


def active(db: Db, run_ids: Sequence[str]) -> set[str]:
    """Return those of the runs that a live process still holds, or is making an attempt for.

    A cancelled run may still be held, and an attempt may outlive its caller.
    """
    sql = """SELECT run_id, owner FROM runs WHERE run_id IN {runs} AND owner IS NOT NULL UNION
        SELECT e.run_id, w.owner FROM entries e JOIN work w ON w.key = e.work
        WHERE e.run_id IN {runs} AND e.category IS NULL AND w.state IN ('executing', 'overdue')"""
    found = each_of(db, sql, run_ids)
    live = lookups.alive(db, {owner for _, owner in found})
    return {run_id for run_id, owner in found if owner in live}


def measure(db: Db, run_ids: Sequence[str]) -> Removal:
    """Count what reducing these runs to tombstones would remove and keep."""
    sql = f"""SELECT (SELECT count(*) FROM entries e WHERE run_id IN {{runs}} AND {IS_HISTORY}),
        (SELECT count(*) FROM entries WHERE run_id IN {{runs}} AND kind = 'tool' AND {_IS_NEEDED})"""
    counts = (Removal(entries=int(entries), calls_kept=int(kept)) for entries, kept in each_of(db, sql, run_ids))
    return sum(counts, Removal(runs=len(run_ids)))


def reduce_to_tombstones(db: Connection, run_ids: Sequence[str], how: Literal["pruned", "erased"]) -> None:
    """Delete the rows of these runs, except for their tombstones, their open questions and the calls still needed."""
    outlived = _outlived(db, run_ids)
    ended = [run_id for run_id in run_ids if run_id not in outlived]
    edited = each_of(db, "SELECT run_id, seq FROM entries WHERE run_id IN {runs} AND proposed IS NOT NULL", ended)
    proposals = [db.stored(precedents.proposal_key(CallRef(*call))) for call in edited]
    for listed, keys in (among("key", part) for part in in_parts(proposals)):
        db.run(f"DELETE FROM work WHERE scope = 'run' AND key IN {listed}", **keys)
    # The tombstone refuses the run's id, so no call can ask again for an effect whose window is that run.
    sql = f"""DELETE FROM work AS w WHERE key IN (SELECT work FROM entries WHERE run_id IN {{runs}})
        AND scope = 'run' AND NOT {_UNSETTLED}"""
    _for_each(db, sql, ended)
    sql = "DELETE FROM entries WHERE run_id IN {runs} AND NOT (kind = 'tool' AND "
    _for_each(db, f"{sql}{_IS_NEEDED})", ended)
    _for_each(db, f"{sql}({_IS_NEEDED} OR work IS NOT NULL AND attempts > 0))", sorted(outlived))
    for runs, ids in (among("run", part) for part in in_parts(run_ids)):
        for sql in (
            *(
                f"DELETE FROM {table} WHERE run_id IN {runs}"
                for table in ("attempts", "waiters", "waits", "deliveries", "unshared_calls")
            ),
            # Another run's row in `waiters` may point to one of these questions. That run removes the row itself, under
            # its own lock, when it goes on.
            f"DELETE FROM questions WHERE run_id IN {runs} AND decision IS NOT NULL",
            f"""UPDATE runs SET removed = CASE removed WHEN 'erased' THEN removed ELSE :how END, removed_seq = last_seq,
                metadata = '{{}}', error = NULL, owner = NULL, tools = NULL, title = NULL, search = NULL,
                version = version + 1 WHERE run_id IN {runs}""",
        ):
            db.run(sql, how=how, **ids)
        blanks.seal(db, RUNS, "metadata", f"run_id IN {runs}", ids)


def _outlived(db: Db, run_ids: Sequence[str]) -> set[str]:
    """Return the runs whose lineage's original stays. They keep their effects, which the other runs could repeat."""
    sql = """SELECT r.run_id, r.lineage FROM runs r JOIN runs original ON original.run_id = r.lineage
        WHERE r.run_id IN {runs} AND original.removed IS NULL"""
    going = set(run_ids)
    return {run_id for run_id, original in each_of(db, sql, run_ids) if original not in going}


def _for_each(db: Connection, sql: str, run_ids: Sequence[str]) -> None:
    for listed, ids in (among("run", part) for part in in_parts(run_ids)):
        db.run(sql.replace("{runs}", listed), **ids)


def _candidates(db: Db, cutoff: str, tenant: Tenant) -> list[tuple[Group, int]]:
    """Return the groups of runs that are old enough to prune, each with its number of entries.

    A tombstone comes up again once its doubt is answered or its key is released, since both take a `seq`.
    """
    found = db.all(
        f"""SELECT run_id, CASE WHEN removed IS NULL
                THEN coalesce(thread_key, (SELECT thread_key FROM runs o WHERE o.run_id = runs.lineage)) END,
            CASE WHEN removed IS NULL THEN coalesce(lineage, root_run_id) END, last_seq FROM runs
        WHERE {_DUE} AND last_seq > removed_seq AND {lookups.of_tenant(tenant)} ORDER BY id""",
        cutoff=cutoff,
        **lookups.bind_tenant(tenant),
    )
    groups: dict[tuple[str | None, str | None], Group] = {}
    for run_id, thread, root, _ in found:
        groups.setdefault((thread, None if thread else root or run_id), []).append(run_id)
    sizes = {run_id: size for run_id, *_, size in found}
    return [(group, sum(sizes[run_id] for run_id in group)) for group in groups.values()]


def _with_open_calls(db: Db, batch: list[Group]) -> list[str]:
    sql = """SELECT DISTINCT e.run_id FROM runs r JOIN entries e ON e.run_id = r.run_id
        WHERE r.run_id IN {runs} AND r.status = 'cancelled' AND e.category IS NULL AND e.work IS NOT NULL"""
    return [run_id for (run_id,) in each_of(db, sql, [run_id for group in batch for run_id in group])]


def _ask_about_doubts(tx: Transaction, run_ids: list[str]) -> None:
    tx.each(run_ids, lambda run_id: cancellations.ask_about_doubts(tx, run_id))


def _prune_batch(db: Connection, batch: list[Group], cutoff: str) -> Removal:
    sql = "SELECT run_id, thread_key FROM runs WHERE run_id IN {runs}"
    threads = dict(each_of(db, sql, [group[0] for group in batch]))
    locks = [[("thread", threads[group[0]] or group[0]), *(("runs", run_id) for run_id in group)] for group in batch]
    held = db.lock(lock for wanted in locks for lock in wanted)
    # A group that another process is changing just now is left for the next time.
    free = [group for group, wanted in zip(batch, locks, strict=True) if held.isdisjoint(wanted)]
    whole, new = _still_due(db, free, cutoff)
    removal = measure(db, new)
    reduce_to_tombstones(db, whole, "pruned")
    return removal


def _measure_due(db: Db, batch: list[Group], cutoff: str) -> Removal:
    return measure(db, _still_due(db, batch, cutoff)[1])


def _still_due(db: Db, batch: list[Group], cutoff: str) -> tuple[list[str], list[str]]:
    """Return the runs of the groups that can be pruned now, and those of them that are not tombstones yet."""
    run_ids = [run_id for group in batch for run_id in group]
    sql = f"SELECT run_id, removed FROM runs WHERE run_id IN {{runs}} AND {_DUE}"
    due = dict(each_of(db, sql, run_ids, cutoff=cutoff))
    # A group is whole if each run of its thread, and each parent, child, original and fork of its runs, is in it.
    sql = """SELECT r.run_id, o.run_id FROM runs r JOIN runs o ON o.thread_key = r.thread_key
        WHERE r.run_id IN {runs} AND r.removed IS NULL AND o.removed IS NULL"""
    related = each_of(db, sql, [group[0] for group in batch])
    sql = """SELECT parent_run_id, run_id FROM runs WHERE parent_run_id IN {runs} AND removed IS NULL
        UNION ALL SELECT run_id, parent_run_id FROM runs
        WHERE run_id IN {runs} AND parent_run_id IS NOT NULL AND removed IS NULL
        UNION ALL SELECT lineage, run_id FROM runs WHERE lineage IN {runs} AND root_run_id IS NULL AND removed IS NULL
        UNION ALL SELECT run_id, lineage FROM runs WHERE run_id IN {runs} AND lineage IS NOT NULL AND removed IS NULL"""
    related += each_of(db, sql, run_ids)
    staying = active(db, run_ids) | {run_id for run_id, other in related if other not in due}
    whole = [group for group in batch if all(run_id in due and run_id not in staying for run_id in group)]
    going = [run_id for group in whole for run_id in group]
    return going, [run_id for run_id in going if not due[run_id]]
