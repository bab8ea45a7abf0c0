"""A travel agency for the tests of undo. Its ledger is a file, so it outlives a process that is killed."""

import json
from collections import Counter
from pathlib import Path

from world import QUICK

from durable_agent import Done, NotDone, PermanentError, ToolContext, tool


class Agency:
    """`at` maps a point, such as "before refund" or "after charge", to an exception or a function, met once."""

    def __init__(self, path, at=(), **undo_options):
        self.path, self.at = Path(path), dict(at)
        self.path.touch()

        @tool(retry=QUICK, **undo_options)
        def release(trip: str, result: str, ctx: ToolContext) -> str:
            return self.post("release", trip, ctx, result)

        @tool(retry=QUICK, undo=release)
        def hold(trip: str, ctx: ToolContext) -> str:
            return self.post("hold", trip, ctx)

        @tool(retry=QUICK, **undo_options)
        def refund(trip: str, amount: int, ctx: ToolContext) -> str:
            return self.post("refund", trip, ctx, amount)

        keyed = {"idempotency_key": "trip", "idempotency_window": "cross-run"}

        @tool(retry=QUICK, undo=refund, **keyed, **undo_options)
        def charge(trip: str, amount: int, ctx: ToolContext) -> str:
            return self.post("charge", trip, ctx, amount)

        def email(trip: str, ctx: ToolContext) -> str:
            return self.post("email", trip, ctx)

        def hotel(trip: str) -> str:
            raise PermanentError("No rooms.")

        self.release, self.hold, self.refund, self.charge = release, hold, refund, charge
        self.email, self.hotel = email, hotel
        self.tools = [hold, charge, email, hotel]

    @classmethod
    def that_recovers(cls, path, at=()):
        def recover(args, ctx):
            return Done("found") if any(row["key"] == ctx.idempotency_key for row in agency.rows) else NotDone()

        agency = cls(path, at, recover=recover, settle=0)
        return agency

    @property
    def rows(self):
        return list(map(json.loads, self.path.read_text().splitlines()))

    @property
    def done(self):
        return [row["what"] for row in self.rows]

    @property
    def counts(self):
        return Counter(self.done)

    def post(self, what, trip, ctx, detail=None):
        self._meet(f"before {what}")
        with self.path.open("a") as file:
            print(json.dumps({"what": what, "trip": trip, "key": ctx.idempotency_key, "detail": detail}), file=file)
        self._meet(f"after {what}")
        return f"{what}-{trip}"

    def _meet(self, point):
        mishap = self.at.pop(point, None)
        if isinstance(mishap, BaseException):
            raise mishap
        if mishap:
            mishap()
