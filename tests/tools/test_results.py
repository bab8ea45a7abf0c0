"""Whatever a side effect returns, it happened."""

import json
import sqlite3
from collections import OrderedDict
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from world import QUICK, blocked, categories, run

from durable_agent import tool
from durable_agent.testing import call


class Base(DeclarativeBase):
    pass


class Row(Base):
    __tablename__ = "refunds"
    id: Mapped[int] = mapped_column(primary_key=True)


class Unprintable:
    def __repr__(self):
        raise RuntimeError("detached from its session")


@dataclass
class Receipt:
    amount: Decimal
    at: datetime


class Sends:
    def __init__(self, sends):
        self.sends = sends

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.sends)


PEERS = [[] for _ in range(8)]
for peer in PEERS:
    peer += PEERS
CYCLE = {}
CYCLE["self"] = CYCLE
AWKWARD = {
    "bytes": b"\xff\x00",
    "nan": float("nan"),
    "nested infinity": {"rate": float("inf")},
    "datetime": datetime(2026, 1, 2, tzinfo=UTC),
    "orm row": Row(id=1),
    "cycle": CYCLE,
    "many cycles": PEERS,
    "nul": "a\x00b",
    "nested nul": {"a\x00": ["\x00"]},
    "lone surrogate": "a\ud800b",
    "nested surrogate": {"\udfff": ["\ud800"]},
    "tuple keys": {(1, 2): 3},
    "huge integer": 10**5000,
    "unprintable": Unprintable(),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_side_effect_with_an_awkward_result_is_done_and_never_runs_again(journal, name):
    effects = []

    @tool(idempotency="args")
    def send():
        effects.append(1)
        return AWKWARD[name]

    result = run(journal, [send], call("send"), call("send"))
    assert categories(result) == ["ok", "ok"]
    assert run(journal, [send]) == result
    assert effects == [1]
    sendable = json.dumps([result.messages, result.calls[0].result], allow_nan=False, ensure_ascii=False).encode()
    assert json.loads(sendable)[0] == result.messages


def test_structured_result_becomes_json(journal):
    def send():
        return Receipt(Decimal("49.90"), datetime(2026, 1, 2, tzinfo=UTC))

    [outcome] = run(journal, [send], call("send")).calls
    assert outcome.result == json.loads(outcome.observation) == {"amount": "49.90", "at": "2026-01-02T00:00:00Z"}


def test_tool_that_mutates_its_arguments_changes_neither_its_record_nor_its_key(journal):
    sent = []

    @tool(idempotency="args")
    def send(to: list[str]):
        sent.append(to.pop())

    result = run(journal, [send], *[call("send", to=["ann"])] * 2)
    assert [outcome.args for outcome in result.calls] == [{"to": ["ann"]}] * 2
    assert sent == ["ann"]


def test_each_attempt_gets_arguments_that_nothing_has_mutated(journal):
    seen = []

    @tool(retry_safe=True, retry=QUICK, needs_approval=lambda args, ctx: bool(args["to"].clear()))
    def send(to: list[str]):
        seen.append(list(to))
        to.clear()
        if len(seen) == 1:
            raise TimeoutError

    run(journal, [send], call("send", to=["ann"]))
    assert seen == [["ann"], ["ann"]]


def test_returned_awaitable_is_awaited(journal):
    effects = []

    async def deliver():
        effects.append(1)
        return "sent"

    def send():
        return deliver()

    async def send_async():
        return deliver()

    result = run(journal, [send, send_async], call("send"), call("send_async"))
    assert ([outcome.result for outcome in result.calls], effects) == (["sent", "sent"], [1, 1])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda sends: zip("abc", sends, strict=True),
        lambda sends: {"results": [sends]},
        lambda sends: OrderedDict(results=Receipt(sends, None)),
        Sends,
    ],
    ids=["zip", "nested", "in other containers", "iterator class"],
)
def test_lazy_result_that_fails_half_way_is_in_doubt(journal, wrap):
    sent = []

    def send_one(n):
        if sent:
            raise ConnectionError
        sent.append(n)

    def send():
        return wrap(map(send_one, range(3)))

    blocked(journal, [send], call("send"))
    assert sent == [0]


@pytest.mark.parametrize("closes", [False, True])
def test_returned_cursor_gives_its_rows_and_is_no_failure_if_it_cannot(journal, closes):
    connections = []

    def query():
        connections.append(db := sqlite3.connect(":memory:", check_same_thread=False))
        db.row_factory = sqlite3.Row
        cursor = db.execute("SELECT 1 AS id")
        if closes:
            db.close()
        return cursor

    [outcome] = run(journal, [query], call("query")).calls
    connections[0].close()
    assert (outcome.category, outcome.result == [{"id": 1}]) == ("ok", not closes)
