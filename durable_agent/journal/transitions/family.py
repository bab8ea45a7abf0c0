"""A run and the runs of its sub-agents, which form a tree, and how the runs of different trees are related.

The run at the top of a tree is its *root*. The other runs are started, limited, cancelled and removed through it.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from durable_agent.journal.schema.rows import CHILDREN, Run
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions.entries import run_of

AWAKE, DOZING, FAST_ASLEEP = 0, 1, 2
"""The values of `Run.asleep`, which says what happens to a paused child with no news when its parent is resumed.

A child that is awake is resumed too, and the others are skipped. A child is dozing if it is a workflow, awaits an
answer, or has such a run below it. New code or an equal call of another run may have unblocked it without any news, so
`rouse` wakes it. A child that is fast asleep can only be unblocked by news.
"""


class Stranger(NamedTuple):
    """A run of another thread, which may be another customer's."""

    thread_id: str | None
    metadata: dict[str, Any]
    had_deps: bool


def tree(tx: Transaction, run: Run) -> list[Run]:
    """Return the run and all runs below it, parents first. Those that can still start a sub-agent are locked."""

    def children(parent: Run) -> list[Run]:
        if parent.status != "completed":
            run_of(tx, parent.run_id)
        return tx.find(CHILDREN, parent.run_id)

    members, level = [], [run]
    while level:
        members += level
        level = [child for found in tx.each(level, children) for child in found]
    return members


def above(tx: Transaction, run: Run) -> Iterator[Run]:
    """Yield the run's parent, then that one's parent, and so on up to the root."""
    while run.parent_run_id:
        run = run_of(tx, run.parent_run_id)
        yield run


def home(tx: Transaction, run: Run) -> Run:
    """Return the run in whose thread this one's effects count. For a fork, which has no thread, it is the original."""
    return run_of(tx, run.lineage) if run.lineage and not run.thread_key else run


def share_a_run_window(tx: Transaction, one: str, other: str) -> bool:
    """Return whether two runs count as one for the "run" window, as those of one tree and its forks do."""
    return len({run.lineage or run.root for run in (run_of(tx, one), run_of(tx, other))}) == 1


def share_a_thread(tx: Transaction, one: str, other: str) -> bool:
    """Return whether two runs are in the same thread or both in none, and so may be told of each other's calls."""
    return one == other or home(tx, run_of(tx, one)).thread_key == home(tx, run_of(tx, other)).thread_key


def stranger(tx: Transaction, run_id: str, other: str) -> Stranger | None:
    """Describe the `other` run if it is in a different thread from this one, and otherwise return None."""
    if share_a_thread(tx, run_id, other):
        return None
    root = run_of(tx, run_of(tx, other).root)
    return Stranger(home(tx, root).thread_id, json.loads(root.metadata), bool(root.had_deps))


def wake(tx: Transaction, run_id: str) -> None:
    """Make a paused run due because it has news. Workers continue only roots, so do the same for the runs above it."""
    run = run_of(tx, run_id)
    for member in (run, *above(tx, run)):
        if member.status == "paused":
            make_due(tx, member, tx.stamp)


def rouse(tx: Transaction, root: Run) -> None:
    """Wake the dozing runs below a paused root that is being resumed without any news, as after a deploy."""
    if not (root.parent_run_id or root.has_news(tx.stamp)):
        dozing = [run for run in tree(tx, root)[1:] if run.status == "paused" and run.asleep == DOZING]
        tx.each(dozing, lambda run: tx.update(run, asleep=AWAKE))


def make_due(tx: Transaction, run: Run, at: str) -> None:
    """Let a worker continue the run from the time `at`."""
    tx.update(run, due_at=at, due_at_once=int(at <= tx.stamp))
