"""Removing the content of a run, a thread or a tenant, from the tables and from the disk.

Erasing cancels the runs that are unfinished, reduces all of them to tombstones as pruning does, and blanks the calls
that must stay for their keys. It also takes the runs' forks, and the places where other runs quote them.
"""

import time
from typing import NamedTuple

from durable_agent.errors import DecisionError, RunBusyError, RunConflictError, RunNotFoundError
from durable_agent.journal.queries import lookups
from durable_agent.journal.queries.lookups import TREE, Tenant
from durable_agent.journal.retention import blanks, origins, prune, quotations, receipts
from durable_agent.journal.retention.prune import Group, each_of
from durable_agent.journal.schema.rows import CALLS, EFFECTS, OPEN_CALLS
from durable_agent.journal.storage.db import TURN_FOR_OTHERS, Connection, Db, among, in_parts
from durable_agent.journal.storage.store import Store
from durable_agent.journal.storage.transaction import Transaction, overlooks_damage
from durable_agent.journal.storage.writer import journal_errors
from durable_agent.journal.transitions import cancellations, effects, entries, family
from durable_agent.records import Removal
from durable_agent.tools.databases import Database

_WITHOUT_CONTENT = """args = '{}', call_id = '', content = NULL, format = NULL, result_at = 0, data = NULL,
    defaults = NULL, secrets = NULL, unreadable = NULL, unseen = NULL, child = NULL, step = NULL,
    blocks = NULL, received = NULL, proposed = NULL, approved_by = NULL, waiting = 0, erased = 1"""


class Target(NamedTuple):
    """What to erase: the run if `run_id` is set, or else the thread if `thread_id` is, or else the whole tenant."""

    run_id: str | None
    thread_id: str | None
    tenant: Tenant


def erase(store: Store, target: Target, dry_run: bool, database: Database | None) -> Removal:
    """Erase the target and return what was removed. Calling again finishes an erasure that was cut short."""
    sized = store.scan(_select, target)
    run_ids = {run_id for tree, _ in sized for run_id in tree}
    if dry_run:
        return store.scan(_measure, sorted(run_ids)) + Removal(copies=len(store.scan(quotations.find, run_ids)))
    # Quotations are erased twice: now, while the calls still lead to their duplicates, and again below for those that
    # were made meanwhile.
    removal = quotations.erase(store, run_ids)
    with journal_errors(store.backend), store.backend.maintaining() as transaction:
        for batch in prune.batches(sized):
            members, cancelled = store.write(_end_trees, [root for root, *_ in batch])
            run_ids.update(members)
            erased = None
            while erased is None:
                with transaction() as db:
                    erased = _erase_batch(db, members)
                time.sleep(TURN_FOR_OTHERS)
            removal += erased + Removal(cancelled=cancelled)
        origins.drop_unused(store, transaction)
    removal += quotations.erase(store, run_ids)
    if database:
        receipts.erase(database, run_ids)
    with journal_errors(store.backend):
        store.backend.wipe()
    # A run may have been forked between being selected and being erased. An erased run cannot be forked.
    late = [fork for fork in store.scan(_forks_of, sorted(run_ids)) if fork not in run_ids]
    return sum((erase(store, Target(fork, None, ...), False, database) for fork in late), removal)


def _select(db: Db, target: Target) -> list[tuple[Group, int]]:
    """Return the trees to erase, each with its number of entries. A tree lists its root, then its sub-agents' runs."""
    run_id, thread_id, tenant = target
    where, params = lookups.of_tenant(tenant), lookups.bind_tenant(tenant)
    if run_id is not None:
        if root := lookups.listed_row(db, run_id, tenant).root_run_id:
            raise RunConflictError(
                f"Run {run_id!r} is a sub-agent's, and its task and answer are in the runs above it too, so nothing "
                f"was erased. Erase {root!r}, which takes its sub-agents with it."
            )
        where, params = f"run_id IN ({TREE})", {"run_id": run_id}
    elif thread_id is not None:
        where, params = "thread_key = :key", {"key": lookups.thread_key(None if tenant is ... else tenant, thread_id)}
    found = db.all(f"SELECT run_id, root_run_id, last_seq FROM runs WHERE {where} ORDER BY id", **params)
    if not found:
        what = f"Tenant {tenant!r}" if thread_id is None else f"Thread {thread_id!r}"
        hint = ", and give the thread's tenant" if tenant is ... else ""
        raise RunNotFoundError(f"{what} has no runs, so nothing was erased. Check the id{hint}.")
    # A fork is a copy, so it is erased too. The youngest go first, so that even after a kill no fork outlives the
    # effects that it shares.
    forks, level = list[str](), [run_id for run_id, root, _ in found if not root]
    while level := _forks_of(db, level):
        forks += level
    sql = f"SELECT run_id, root_run_id, last_seq FROM runs WHERE run_id IN ({TREE}) ORDER BY id"
    found = [*(row for fork in reversed(forks) for row in db.all(sql, run_id=fork)), *found]
    _check(db, [run_id for run_id, _, _ in found])
    trees: dict[str, dict[str, int]] = {}
    for run_id, root, size in found:
        trees.setdefault(root or run_id, {})[run_id] = size
    return [(list(sizes), sum(sizes.values())) for sizes in trees.values()]


def _forks_of(db: Db, run_ids: list[str]) -> list[str]:
    sql = """SELECT f.run_id FROM runs r JOIN runs f ON f.lineage = r.lineage AND f.root_run_id IS NULL
        WHERE r.run_id IN {runs} AND r.root_run_id IS NULL AND f.forked_from = r.run_id ORDER BY f.id"""
    return [fork for (fork,) in each_of(db, sql, run_ids)]


def _check(db: Db, run_ids: list[str]) -> None:
    """Raise if one of these runs is executing or has an unsettled effect."""
    if busy := prune.active(db, run_ids):
        raise _busy(min(busy))
    sql = """SELECT e.run_id, e.seq, e.tool FROM entries e
        JOIN work w ON w.key = e.work AND w.run_id = e.run_id AND w.seq = e.seq
        WHERE e.run_id IN {runs} AND w.state IN ('executing', 'overdue', 'doubt')"""
    for doubt in each_of(db, sql, run_ids):
        raise _in_doubt(*doubt)


def _busy(run_id: str) -> RunBusyError:
    return RunBusyError(
        f"Run {run_id!r} cannot be erased while it, or an attempt of it, is executing. "
        "Wait for it to stop, or cancel it, then erase again."
    )


def _in_doubt(run_id: str, seq: int, tool: str) -> DecisionError:
    return DecisionError(
        f"Run {run_id!r} cannot be erased yet: call {seq} ({tool}) may or may not have happened, and "
        "only its arguments can settle that. Cancel the run, answer its question (abandon, if nobody can "
        "tell), then erase again."
    )


@overlooks_damage
def _end_trees(tx: Transaction, roots: list[str]) -> tuple[list[str], int]:
    """Cancel the unfinished runs of these trees. Return the ids of all their runs, and how many were cancelled.

    The trees are read again, since a run may have been resumed and have started a sub-agent since it was selected.
    """
    members = [run for tree in tx.each(roots, lambda root: family.tree(tx, entries.run_of(tx, root))) for run in tree]
    unfinished = [run.run_id for run in members if not run.is_over]

    def end(run_id: str) -> None:
        if tx.is_alive(entries.run_of(tx, run_id).owner):
            raise _busy(run_id)
        for call in tx.find(OPEN_CALLS, run_id):
            if call.effect and (effect := effects.load(tx, call.effect)).unsettled and effect.call == call.ref:
                raise _in_doubt(run_id, call.seq, call.tool)
        tx.update(entries.run_of(tx, run_id), undoing=0)  # No effect can be undone once its arguments are erased.
        cancellations.cancel(tx, run_id, ...)

    tx.each(reversed(unfinished), end)
    return [run.run_id for run in members], len(unfinished)


def _measure(db: Db, run_ids: list[str]) -> Removal:
    sql = "SELECT run_id, status, forked_from FROM runs WHERE run_id IN {runs} AND coalesce(removed, '') <> 'erased'"
    found = each_of(db, sql, run_ids)
    unfinished = sum(status not in ("completed", "cancelled") for _, status, _ in found)
    forks = sum(source is not None for *_, source in found)
    return prune.measure(db, [run_id for run_id, *_ in found]) + Removal(cancelled=unfinished, forks=forks)


def _erase_batch(db: Connection, run_ids: list[str]) -> Removal | None:
    """Erase these runs. Return None without a change if another process is changing one of them just now."""
    if db.lock(("runs", run_id) for run_id in run_ids):
        return None
    # These effects are deleted with their calls, and another run of the thread may be comparing a call with one.
    sql = """SELECT w.key FROM runs r JOIN entries e ON e.run_id = r.run_id JOIN work w ON w.key = e.work
        WHERE r.run_id IN {runs} AND r.thread_key IS NOT NULL AND w.scope = 'run'"""
    if db.lock((EFFECTS.name, key) for (key,) in each_of(db, sql, run_ids)):
        return None
    _check(db, run_ids)
    removal = _measure(db, run_ids)
    prune.reduce_to_tombstones(db, run_ids, "erased")
    for runs, ids in (among("run", part) for part in in_parts(run_ids)):
        db.run(f"UPDATE entries SET {_WITHOUT_CONTENT} WHERE run_id IN {runs}", **ids)
        blanks.seal(db, CALLS, "args", f"run_id IN {runs}", ids)
        db.run(f"UPDATE releases SET note = NULL WHERE run_id IN {runs}", **ids)
    return removal
