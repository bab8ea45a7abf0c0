"""A journal of 100,000 runs and a million steps, made by multiplying the rows of a few real runs."""

import hashlib
import multiprocessing
import os
import uuid
from contextlib import suppress
from functools import partial

from durable_agent import DurableAgentError, Journal, Limits, TransientError, run_durable_sync, tool
from durable_agent.journal.api import hold
from durable_agent.journal.schema import tables
from durable_agent.journal.storage.db import Connection
from durable_agent.testing import ScriptedModel, call

RUNS = 100_000
STEPS = 10
PROMPT = "The customer writes that the parcel never came, and wants the money back. " * 4
PER_HUNDRED = {"doubt": 5, "approval": 5, "cancelled": 2, "failed": 1, "crashed": 1, "completed": 86}


async def charge(n: int) -> str:
    return "x" * 1024


async def time_out(n: int) -> str:
    raise TransientError("The gateway timed out.")


async def die(n: int) -> str:
    os._exit(1)


def run_id(n: int) -> str:
    """Out of order, as real ids are, so that no index is read in the order in which it was written."""
    return f"refund-{_tag(n)}"


def build(location: str) -> None:
    # The oldest runs, so that a search from the newest finds them last.
    for n in range(5):
        _run(location, f"small-{n}", call("rare", n=0), tenant="small", steps=1)
    _run(location, "long", "done", steps=1000)
    _run(location, "completed", "done")
    _run(location, "doubt", call("time_out", n=0))
    _run(location, "approval", call("pay_out", n=0))
    _run(location, "cancelled", call("pay_out", n=0))
    _run(location, "failed", RuntimeError("The model is down."))
    victim = multiprocessing.get_context("spawn").Process(target=_run, args=(location, "crashed", call("die", n=0)))
    victim.start()
    victim.join()
    with Journal(location) as journal:
        journal.cancel("cancelled")
        store = hold(journal)
        for first in range(0, RUNS, 10_000):
            store.maintain(partial(_multiply, numbers=range(first, min(first + 10_000, RUNS))))
        if "://" in location:
            store.maintain(lambda db: db.run("ANALYZE"))  # As PostgreSQL would have by itself, had it grown slowly.
        store.release()


def live_run(journal: Journal) -> None:
    _run(journal, str(uuid.uuid4()), "done")


def _run(location: str | Journal, name: str, last: object, tenant: str = "large", steps: int = STEPS) -> None:
    script = [*(call("charge", n=n) for n in range(steps)), last, "done"]
    tools = [charge, time_out, die, tool(charge, name="rare"), tool(charge, name="pay_out", needs_approval=True)]
    with suppress(DurableAgentError, RuntimeError):
        run_durable_sync(
            run_id=name,
            journal=location,
            model=ScriptedModel(script),
            tools=tools,
            prompt=PROMPT,
            tenant=tenant,
            thread_id="chat" if tenant == "small" else None,
            metadata={"customer": "C-20417", "channel": "email"},
            limits=Limits(None),
        )


def _tag(n: int) -> str:
    return hashlib.sha256(str(n).encode()).hexdigest()[:12]


def _multiply(db: Connection, numbers: range) -> None:
    originals = [name for name, share in PER_HUNDRED.items() for _ in range(share)]
    if "://" not in db.backend.location:
        db.run("PRAGMA cache_size = -300000")
    db.run("CREATE TEMPORARY TABLE copies (n INTEGER PRIMARY KEY, original TEXT, copy TEXT, tag TEXT)")
    for n in numbers:
        sql = "INSERT INTO copies VALUES (:n, :original, :copy, :tag)"
        db.run(sql, n=n, original=originals[n % 100], copy=run_id(n), tag=_tag(n))
    db.run(
        "CREATE TEMPORARY TABLE own_work AS SELECT * FROM work WHERE key IN (SELECT work FROM entries "
        "WHERE run_id IN (SELECT original FROM copies))"
    )
    changed = {
        "run_id": "c.copy",
        "done_run_id": "replace(t.done_run_id, c.original, c.copy)",
        "search": "replace(t.search, c.original, c.copy)",
        "key": "c.tag || substr(t.key, 13)",
        "work": "c.tag || substr(t.work, 13)",
        "idempotency_key": "c.tag || substr(t.idempotency_key, 13)",
        "question_id": "(SELECT id FROM questions q WHERE q.run_id = c.copy AND q.seq = t.seq)",
    }
    for table in ("runs", "entries", "attempts", "work", "questions", "waiters"):
        columns = [column.name for column in tables.metadata.tables[table].columns if column.name != "id"]
        db.run(
            f"""INSERT INTO {table} ({", ".join(columns)})
            SELECT {", ".join(changed.get(column, f"t.{column}") for column in columns)}
            FROM copies c CROSS JOIN {"own_work" if table == "work" else table} t WHERE t.run_id = c.original
            ORDER BY c.n"""
        )
    db.run("DROP TABLE copies")
    db.run("DROP TABLE own_work")
