"""A run and the runs of its sub-agents, which are started, limited, cancelled and removed through it."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from durable_agent.journal.schema.rows import CHILDREN, Run
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions.entries import run_of

AWAKE, DOZING, FAST_ASLEEP = 0, 1, 2
"""What `asleep` says of a paused child that has no news, when its parent is resumed.

One that is awake is resumed too, and the others are passed over. A dozing one is a workflow, awaits an answer, or has
such a run below it. New code, or an equal call of another run, may have freed it without any news, so `rouse` wakes it.
"""


class Stranger(NamedTuple):
    """A run of another thread, which may be another customer's."""

    thread_id: str | None
    metadata: dict[str, Any]
    had_deps: bool


def tree(tx: Transaction, run: Run) -> list[Run]:
    """The run and all below it, parents first. Those that can still start a sub-agent are locked."""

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
    """The nearest first."""
    while run.parent_run_id:
        run = run_of(tx, run.parent_run_id)
        yield run


def home(tx: Transaction, run: Run) -> Run:
    """The run in whose thread this one's effects count. For a fork, which is in no thread, that is the original."""
    return run_of(tx, run.lineage) if run.lineage and not run.thread_key else run


def share_a_run_window(tx: Transaction, one: str, other: str) -> bool:
    return len({run.lineage or run.root for run in (run_of(tx, one), run_of(tx, other))}) == 1


def share_a_thread(tx: Transaction, one: str, other: str) -> bool:
    """Whether one run may be told about another's call. Two runs that have no thread may."""
    return one == other or home(tx, run_of(tx, one)).thread_key == home(tx, run_of(tx, other)).thread_key


def stranger(tx: Transaction, run_id: str, other: str) -> Stranger | None:
    """The `other` run, if it is in another thread than this one."""
    if share_a_thread(tx, run_id, other):
        return None
    root = run_of(tx, run_of(tx, other).root)
    return Stranger(home(tx, root).thread_id, json.loads(root.metadata), bool(root.had_deps))


def wake(tx: Transaction, run_id: str) -> None:
    """There is news for a run. Workers continue only roots, so every paused run above it becomes due too."""
    run = run_of(tx, run_id)
    for member in (run, *above(tx, run)):
        if member.status == "paused":
            make_due(tx, member, tx.stamp)


def rouse(tx: Transaction, root: Run) -> None:
    """Somebody resumes a paused root that has no news, as after a deploy. Its dozing children are to look again too."""
    if not (root.parent_run_id or root.has_news(tx.stamp)):
        dozing = [run for run in tree(tx, root)[1:] if run.status == "paused" and run.asleep == DOZING]
        tx.each(dozing, lambda run: tx.update(run, asleep=AWAKE))


def make_due(tx: Transaction, run: Run, at: str) -> None:
    tx.update(run, due_at=at, due_at_once=int(at <= tx.stamp))
