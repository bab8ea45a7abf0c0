"""Running transitions on a snapshot without saving them, to learn what the engine would do."""

from collections.abc import Callable, Iterable
from itertools import count, islice
from typing import Any, TypeVar

from durable_agent.journal.schema.codec import Lookup
from durable_agent.journal.storage import versions
from durable_agent.journal.storage.batch import Job, decide_alone, opened
from durable_agent.journal.storage.db import Assumed, Changes, Db, Loaded, Lock, Wanted
from durable_agent.journal.storage.transaction import Transaction

T = TypeVar("T")


class Snapshot:
    """A `Link` that takes no lock and has no way to write."""

    def __init__(self, db: Db) -> None:
        self.backend, self.db, self.has_format_1 = db.backend, db, versions.has_format_1(db)
        self._question_ids = count(2**30)

    def load(self, locks: Iterable[Lock], wanted: Wanted, question_ids: int) -> Loaded:
        rows = {
            lookup: [row for value in values for row in self._find(lookup, value)] for lookup, values in wanted.items()
        }
        return Loaded(rows, set(), list(islice(self._question_ids, question_ids)))

    def _find(self, lookup: Lookup[Any], value: Any) -> list[Any]:
        table, parts = lookup.table, value if isinstance(value, tuple) else (value,)
        conditions = [f"{table.alias}.{column} = :{column}" for column in lookup.columns] + [lookup.where or "TRUE"]
        sql = f"""SELECT {", ".join(table.selected)}, {int(lookup.finds_head)} FROM {table.name} {table.alias}
            WHERE {" AND ".join(conditions)} {f"LIMIT {lookup.limit}" if lookup.limit else ""}"""
        return self.db.all(sql, **dict(zip(lookup.columns, parts, strict=True)))

    def save(self, locks: Iterable[Lock], assumed: Assumed, changes: Changes) -> None:
        raise AssertionError("A rehearsal is never saved.")

    def answer_queries(self) -> None:
        """Do nothing, since each query was answered when it was asked."""

    def commit(self) -> None:
        raise AssertionError("A rehearsal is never committed.")


class Rehearsal(Transaction):
    """A transaction that is never saved. Each transition sees the changes of earlier ones, but a query does not."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(opened(snapshot), {}, guesses=False)
        self.owner = "rehearsal"

    def is_alive(self, owner: str | None) -> bool:
        """Treat every other owner as dead, so that the rehearsal can take any run as if its owner had let go."""
        return owner == self.owner

    def play(self, transition: Callable[..., T], *args: Any) -> T:
        """Run a transition and return its result. Its changes stay in memory for the next one."""
        result: T = decide_alone(self, self._link, Job(transition, args))
        return result
