"""Removing finished runs, down to what the promise still needs of them."""

import time
from collections.abc import Iterator, Sequence
from typing import Literal

from durable_agent.journal.queries import lookups
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.storage.db import TURN_FOR_OTHERS, Db
from durable_agent.journal.storage.store import Store
from durable_agent.journal.storage.writer import journal_errors
from durable_agent.journal.transitions import cancellations, family, rows
from durable_agent.records import Removal

_ENTRIES_PER_BATCH = 1000
_DUE = "status IN ('completed', 'cancelled') AND updated_at <= :cutoff"

Group = list[str]
"""Runs that go together or not at all."""


def prune(store: Store, cutoff: str, tenant: Tenant, dry_run: bool) -> Removal:
    removal = Removal()
    for batch in batches(store.read(_candidates, cutoff, tenant)):
        removal += (store.read if dry_run else store.write)(_prune_batch, batch, cutoff, dry_run)
        if not dry_run:
            time.sleep(TURN_FOR_OTHERS)
    if not dry_run:
        with journal_errors(store.backend):
            store.backend.give_space_back()
    return removal


def batches(sized: Sequence[tuple[Group, int]]) -> Iterator[list[Group]]:
    batch, total = [], 0
    for group, size in sized:
        batch.append(group)
        total += size
        if total >= _ENTRIES_PER_BATCH:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def is_active(db: Db, run_id: str) -> bool:
    """A cancelled run may still be held, and an attempt may outlive its caller."""
    owners = db.all(
        """SELECT owner FROM runs WHERE run_id = :run_id UNION
        SELECT w.owner FROM entries e JOIN work w ON w.key = e.work
        WHERE e.run_id = :run_id AND e.category IS NULL AND w.state IN ('executing', 'overdue')""",
        run_id=run_id,
    )
    return any(owner and db.backend.is_alive(db, owner) for (owner,) in owners)


def _needed_calls(db: Db, run_id: str) -> set[int]:
    """The calls that hold the arguments of a doubt, or that stand for work which another run may ask for."""
    found = db.all(
        """SELECT e.seq FROM entries e JOIN work w ON w.key = e.work WHERE e.run_id = :run_id AND (
            (w.run_id = e.run_id AND w.seq = e.seq AND w.state IN ('executing', 'overdue', 'doubt'))
            OR (w.scope <> 'run' AND w.run_id = e.run_id AND w.seq = e.seq AND w.state <> 'free')
            OR (w.scope <> 'run' AND w.done_run_id = e.run_id AND w.done_seq = e.seq))
        UNION SELECT seq FROM questions WHERE run_id = :run_id AND decision IS NULL""",
        run_id=run_id,
    )
    return {seq for (seq,) in found}


def measure(db: Db, run_id: str) -> Removal:
    """What reducing the run to a tombstone would do."""
    (entries,) = db.one(f"SELECT count(*) FROM entries e WHERE run_id = :run_id AND {rows.IS_MESSAGE}", run_id=run_id)
    return Removal(runs=1, entries=entries, calls_kept=len(_needed_calls(db, run_id)))


def reduce_to_tombstone(db: Db, run_id: str, how: Literal["pruned", "erased"]) -> None:
    needed = ", ".join(f"{seq:d}" for seq in {0, *_needed_calls(db, run_id)})
    closed = "FROM questions WHERE run_id = :run_id AND decision IS NOT NULL"
    for sql in (
        # The tombstone refuses the run's id, so nothing can ask for work of its own window again.
        """DELETE FROM work WHERE key IN (SELECT work FROM entries WHERE run_id = :run_id)
        AND scope = 'run' AND state NOT IN ('executing', 'overdue', 'doubt')""",
        f"DELETE FROM entries WHERE run_id = :run_id AND seq NOT IN ({needed})",
        f"DELETE FROM waiters WHERE question_id IN (SELECT id {closed})",
        *(f"DELETE FROM {table} WHERE run_id = :run_id" for table in ("waiters", "waits", "deliveries")),
        f"DELETE {closed}",
    ):
        db.run(sql, run_id=run_id)
    db.run(
        """UPDATE runs SET removed = :how, removed_seq = last_seq, metadata = '{}', error = NULL, owner = NULL,
            tools = NULL, title = NULL, search = NULL
        WHERE run_id = :run_id""",
        run_id=run_id,
        how=how,
    )


def _candidates(db: Db, cutoff: str, tenant: Tenant) -> list[tuple[Group, int]]:
    """A tombstone comes up again once its doubt is answered or its key released, since both take a `seq`."""
    found = db.all(
        f"""SELECT run_id, CASE WHEN removed IS NULL THEN thread_key END,
            CASE WHEN removed IS NULL THEN root_run_id END, last_seq FROM runs
        WHERE {_DUE} AND last_seq > removed_seq AND {lookups.of_tenant(tenant)} ORDER BY id""",
        cutoff=cutoff,
        **lookups.bind_tenant(tenant),
    )
    groups: dict[tuple[str | None, str | None], Group] = {}
    for run_id, thread, root, _ in found:
        groups.setdefault((thread, None if thread else root or run_id), []).append(run_id)
    sizes = {run_id: size for run_id, *_, size in found}
    return [(group, sum(sizes[run_id] for run_id in group)) for group in groups.values()]


def _prune_batch(db: Db, batch: list[Group], cutoff: str, dry_run: bool) -> Removal:
    removal = Removal()
    for group in batch:
        for run_id, removed in _still_due(db, group[0], cutoff):
            if not dry_run:
                # Its owner may have died after it was cancelled, leaving a doubt that nobody has asked about.
                cancellations.ask_about_doubts(db, run_id)
            if not removed:
                removal += measure(db, run_id)
            if not dry_run:
                reduce_to_tombstone(db, run_id, removed or "pruned")
    return removal


def _still_due(db: Db, run_id: str, cutoff: str) -> list[tuple[str, Literal["pruned", "erased"] | None]]:
    """The run with the rest of its thread and its tree, or nothing.

    A conversation must not lose a part, and a finished sub-agent holds keys of its root's window.
    """
    thread, removed = db.one("SELECT thread_key, removed FROM runs WHERE run_id = :run_id", run_id=run_id)
    if removed:
        where, params = "run_id = :run_id", {"run_id": run_id}
    elif thread:  # Sub-agents are in their root's thread.
        where, params = "thread_key = :key AND removed IS NULL", {"key": thread}
    else:
        where, params = f"run_id IN ({family.TREE})", {"run_id": family.root(db, run_id)}
    found = db.all(f"SELECT run_id, removed, {_DUE} FROM runs WHERE {where}", cutoff=cutoff, **params)
    if all(due for _, _, due in found) and not any(is_active(db, member) for member, _, _ in found):
        return [(member, how) for member, how, _ in found]
    return []
