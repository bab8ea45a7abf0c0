"""A trip holds a flight, charges the card, fails at the hotel, and undoes the rest. It is killed twice on the way.

python examples/trip.py
"""

import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from durable_agent import Flow, NotDone, PermanentError, StepFailedError, ToolContext, tool, workflow


@dataclass
class Provider:
    """The airline and the bank. Their ledger is their own file, and they take each idempotency key once."""

    ledger: Path
    die_after: str = ""

    def post(self, what: str, key: str, seats: int = 0, cents: int = 0) -> str:
        with closing(self._connect()) as db, db:
            db.execute("INSERT OR IGNORE INTO ledger VALUES (?, ?, ?, ?)", (key, what, seats, cents))
        if what == self.die_after:
            os.kill(os.getpid(), signal.SIGKILL)  # It has happened, and the workflow will never hear so.
        return f"{what}-{key[:6]}"

    def statement(self) -> str:
        with closing(self._connect()) as db:
            rows = db.execute("SELECT what, seats, cents FROM ledger ORDER BY rowid").fetchall()
        seats, cents = sum(row[1] for row in rows), sum(row[2] for row in rows)
        return f"{', '.join(row[0] for row in rows)}; seats held: {seats}; charged: ${cents / 100:.2f}"

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self.ledger)
        db.execute("CREATE TABLE IF NOT EXISTS ledger (key UNIQUE, what, seats, cents)")
        return db


# The workflow. A tool that passes on its idempotency key can safely be sent again after it was cut off.


@tool(retry_safe=True)
def release_flight(trip: str, ctx: ToolContext[Provider]) -> str:
    return ctx.deps.post("release", ctx.idempotency_key, seats=-1)


@tool(retry_safe=True, undo=release_flight)
def hold_flight(trip: str, ctx: ToolContext[Provider]) -> str:
    return ctx.deps.post("hold", ctx.idempotency_key, seats=1)


@tool(retry_safe=True)
def refund(trip: str, cents: int, ctx: ToolContext[Provider]) -> str:
    return ctx.deps.post("refund", ctx.idempotency_key, cents=-cents)


@tool(retry_safe=True, undo=refund)
def charge(trip: str, cents: int, ctx: ToolContext[Provider]) -> str:
    return ctx.deps.post("charge", ctx.idempotency_key, cents=cents)


# If a second attempt is refused, the first may still have booked. So after a crash, `recover` asks the hotel.
@tool(recover=lambda args, ctx: NotDone())
def book_hotel(trip: str) -> str:
    raise PermanentError("The hotel is full.")


@workflow
async def book_trip(flow: Flow[Provider], trip: str, cents: int) -> str:
    try:
        async with flow.undo_on_failure("booking"):
            await flow.call("flight", hold_flight, trip=trip)
            await flow.call("payment", charge, trip=trip, cents=cents)
            await flow.call("hotel", book_hotel, trip=trip)
    except StepFailedError as failed:
        return f"Not booked: the {failed.outcome.step} step failed."
    return "Booked."


# The bad luck


def main(folder: Path) -> None:
    for story, die_after in [
        ("The booking is killed just after the card is charged.", "charge"),
        ("It is resumed, fails at the hotel, and is killed just after the refund.", "refund"),
        ("It is resumed again.", ""),
    ]:
        print(story, flush=True)
        code = subprocess.call([sys.executable, __file__, folder, die_after])
        ending = "SIGKILL" if code == -signal.SIGKILL else f"exit code {code}"
        print(f"  {ending}; ledger: {Provider(folder / 'ledger.db').statement()}", flush=True)


def book(folder: Path, die_after: str) -> None:
    provider, args = Provider(folder / "ledger.db", die_after), {"trip": "lisbon", "cents": 48_000}
    print(" ", book_trip.run_sync(run_id="trip-lisbon", journal=folder / "runs.db", args=args, deps=provider).output)


if __name__ == "__main__":
    if sys.argv[1:]:
        book(Path(sys.argv[1]), sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(Path(temporary))
