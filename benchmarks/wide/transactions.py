"""A step that writes one row to the application's own SQLite file, with `transaction=` and committing by itself."""

from functools import partial

from sqlalchemy import Connection, create_engine, text

from benchmarks.wide.measuring import Case, Trial, expect
from benchmarks.wide.workload import RECEIPT, job, opened
from durable_agent import run_durable_sync, tool


def writes(has_receipts: bool, trial: Trial) -> None:
    engine, insert = create_engine(f"sqlite:///{trial.path}.app"), text("INSERT INTO charges VALUES (:n)")
    with engine.begin() as setup:
        setup.exec_driver_sql("PRAGMA journal_mode = WAL")
        setup.exec_driver_sql("CREATE TABLE charges (n INTEGER)")

    @tool(transaction=engine)
    def with_receipt(n: int, db: Connection) -> str:
        db.execute(insert, {"n": n})
        return RECEIPT

    def plain(n: int) -> str:
        with engine.begin() as db:
            db.execute(insert, {"n": n})
        return RECEIPT

    keywords = job(trial.size, with_receipt if has_receipts else plain)
    with opened(trial) as journal, trial.timed(trial.size):
        run_durable_sync(run_id="run", journal=journal, **keywords)
    with engine.connect() as db:
        expect(list(db.scalars(text("SELECT n FROM charges ORDER BY n"))), list(range(trial.size)))
    engine.dispose()


CASES = [
    Case("write-plain", partial(writes, False), (100, 1000), "steps", "step"),
    Case("write-transaction", partial(writes, True), (100, 1000), "steps", "step"),
]
