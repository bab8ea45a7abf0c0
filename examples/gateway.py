"""A small payment gateway for the examples. Its ledger is its own file, which the engine never sees."""

import sqlite3
from contextlib import closing
from decimal import Decimal
from pathlib import Path


class Gateway:
    def __init__(self, ledger: Path) -> None:
        self._ledger = ledger

    def refund(self, order_id: str, amount: Decimal, idempotency_key: str | None = None) -> str:
        """Pay, and return the refund's id. A key that was seen before returns that refund and pays nothing."""
        with closing(self._connect()) as db, db:
            [(number,)] = db.execute(
                "INSERT INTO refunds (order_id, amount, key) VALUES (?, ?, ?)"
                " ON CONFLICT (key) DO UPDATE SET key = key RETURNING id",
                (order_id, str(amount), idempotency_key),
            )
        return f"RF-{number}"

    def refunds(self, order_id: str) -> dict[str, Decimal]:
        """The amount of each refund of an order, by refund id."""
        with closing(self._connect()) as db:
            rows = db.execute("SELECT id, amount FROM refunds WHERE order_id = ?", (order_id,))
            return {f"RF-{number}": Decimal(amount) for number, amount in rows}

    def statement(self, order_id: str) -> str:
        refunds = self.refunds(order_id)
        count = "1 refund" if len(refunds) == 1 else f"{len(refunds)} refunds"
        return f"Ledger for {order_id}: {count} ({', '.join(refunds)}), ${sum(refunds.values()):.2f} in all"

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._ledger)
        db.execute("CREATE TABLE IF NOT EXISTS refunds (id INTEGER PRIMARY KEY, order_id, amount, key UNIQUE)")
        return db
