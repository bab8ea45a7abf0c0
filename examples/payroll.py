"""A payroll is reviewed by an agent, approved by a person, and paid five at a time. It is killed three times.

Everybody is paid once, and the app's own database gets one row for each payment.

python examples/payroll.py [EMPLOYEES]
"""

import argparse
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from pydantic import BaseModel
from sqlalchemy import Connection, NullPool, create_engine, text

from durable_agent import Agent, ApprovalRequiredError, Flow, Journal, ToolContext, Workflow, tool, workflow
from durable_agent.testing import ScriptedModel


class Salary(BaseModel):
    employee: int
    cents: int


class Review(BaseModel):
    remarks: str


class Summary(BaseModel):
    paid: int
    cents: int
    unpaid: list[int]


def build(folder: Path, employees: int = 500, die_at: str = "") -> Workflow[Summary]:
    """The payroll of a company whose bank and database are files in `folder`."""
    app = create_engine(f"sqlite:///{folder / 'app.db'}", poolclass=NullPool)
    # With OPENAI_API_KEY set, model="gpt-5" takes the script's place.
    reviewer = Agent(name="reviewer", model=ScriptedModel(['{"remarks": "Nothing unusual."}']), output_type=Review)

    def bad_luck(moment: str) -> None:
        if moment == die_at:
            os.kill(os.getpid(), signal.SIGKILL)

    @tool(side_effect=False)
    def load(month: str) -> list[Salary]:
        return [Salary(employee=n, cents=300_000 + n) for n in range(1, employees + 1)]

    @tool(side_effect=False, needs_approval=True)
    def sign_off(month: str, cents: int, remarks: str) -> str:
        return "approved"

    @tool(idempotency_key=("month", "employee"), idempotency_window="cross-run", retry_safe=True)
    def pay(month: str, employee: int, cents: int, ctx: ToolContext) -> str:
        """The bank takes each idempotency key once, so an attempt that was cut off can safely be sent again."""
        with closing(sqlite3.connect(folder / "bank.db", timeout=30)) as bank, bank:
            bank.execute("INSERT OR IGNORE INTO transfers VALUES (?, ?, ?)", (ctx.idempotency_key, employee, cents))
        bad_luck(f"pay {employee}")
        return f"TR-{month}-{employee}"

    @tool(transaction=app)
    def book(employee: int, transfer: str, db: Connection) -> None:
        """The table has no unique key. The engine's receipt alone keeps the row from being written twice."""
        db.execute(text("INSERT INTO payments VALUES (:who, :transfer)"), {"who": employee, "transfer": transfer})
        bad_luck(f"book {employee}")

    @workflow
    async def payroll(flow: Flow, month: str) -> Summary:
        rows = await flow.call("load", load, month=month)
        review = await flow.run("review", reviewer, prompt=f"Check these salaries: {rows}")
        await flow.call("sign-off", sign_off, month=month, cents=sum(row.cents for row in rows), remarks=review.remarks)

        orders = {row.employee: {"month": month, "employee": row.employee, "cents": row.cents} for row in rows}
        outcomes = await flow.map("pay", pay, orders, concurrency=5)
        paid = {who: {"employee": who, "transfer": sent.result} for who, sent in outcomes.items() if sent.usable}
        await flow.map("book", book, paid, concurrency=5)

        cents = sum(row.cents for row in rows if row.employee in paid)
        return Summary(paid=len(paid), cents=cents, unpaid=[who for who in orders if who not in paid])

    return payroll


# The bank, the app's database, and the bad luck

TABLES = {"bank.db": ("transfers", "key UNIQUE, employee, cents"), "app.db": ("payments", "employee, transfer")}


def set_up(folder: Path) -> None:
    for file, (table, columns) in TABLES.items():
        for old in folder.glob(f"{file}*"):
            old.unlink()
        with closing(sqlite3.connect(folder / file)) as db:
            db.execute("PRAGMA journal_mode = WAL")
            db.execute(f"CREATE TABLE {table} ({columns})")


def statement(folder: Path) -> str:
    parts = []
    for file, (table, _) in TABLES.items():
        with closing(sqlite3.connect(folder / file)) as db:
            [(rows, people)] = db.execute(f"SELECT count(*), count(DISTINCT employee) FROM {table}")
        parts.append(f"{rows} {table} for {people} employees")
    return ", ".join(parts)


def job(folder: Path, employees: int, die_at: str) -> None:
    payroll = build(folder, employees, die_at)
    try:
        print(" ", payroll.run_sync(run_id="june", journal=folder / "runs.db", args={"month": "2026-06"}).output)
    except ApprovalRequiredError as paused:
        print(f"  step {paused.pending[0].step} waits for a person: {paused.pending[0].args}")


def main(folder: Path, employees: int) -> None:
    def start(story: str, die_at: str = "") -> None:
        print(story, flush=True)
        code = subprocess.call([sys.executable, __file__, str(employees), "--job", folder, "--die-at", die_at])
        print(f"  {'SIGKILL' if code == -signal.SIGKILL else f'exit code {code}'}; {statement(folder)}", flush=True)

    set_up(folder)
    start("The payroll is loaded and reviewed.")
    with Journal(folder / "runs.db") as journal:
        journal.resolve(journal.pending()[0].id, "approve", by="finance")
        start("It is approved, and killed just after the bank has made a transfer.", f"pay {employees // 3 + 1}")
        start("It is resumed, and killed in the same way.", f"pay {employees}")
        start("It is resumed, and killed inside a transaction of the app.", f"book {employees // 2 + 1}")
        start("It is resumed, and runs to its end.")
        print(f"Open questions: {len(journal.pending())}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("employees", type=int, nargs="?", default=500)
    parser.add_argument("--job", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--die-at", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.job:
        job(given.job, given.employees, given.die_at)
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(Path(temporary), given.employees)
