"""How many bytes it takes to journal the model, the instructions and the tools' schemas of each reply."""

import asyncio
import json
import sqlite3
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, Literal
from unittest import mock

from benchmarks.wide.measuring import expect
from durable_agent import Agent, Journal, tool
from durable_agent.engine.model.origins import Origins
from durable_agent.testing import ScriptedModel, call

_RUNS, _TOOLS = 1000, 12
_INSTRUCTIONS = "".join(f"Rule {n}: look the order up first, and never guess a number or a date.\n" for n in range(60))
_RESULT = "x" * 200


async def _act(
    order_id: str, amount: int, reason: Literal["damaged", "late", "other"] = "other", note: str = ""
) -> str:
    """Change an order. Use it only once the customer has confirmed the order's number and the amount.

    Args:
        order_id: The number of the order, as it is printed on the receipt.
        amount: In cents, and never more than was paid.
        reason: Why the customer asks for it.
        note: A few words for the people who keep the books.
    """
    return _RESULT


def lines() -> Iterator[str]:
    tools = [tool(_act, name=f"act_{n}") for n in range(_TOOLS)]
    schemas = len(json.dumps([each.schema for each in tools], separators=(",", ":")))
    yield f"Recording {len(_INSTRUCTIONS):,} bytes of instructions and {schemas:,} of schemas, in {_RUNS:,} runs:"
    for calls in (1, 3, 10):
        script: list[Any] = [call(f"act_{n}", order_id="A-1042", amount=80) for n in range(calls)]
        agent = Agent(name="shop", model=ScriptedModel([*script, "Done."]), tools=tools, instructions=_INSTRUCTIONS)
        size = _bytes(agent, is_recorded=True)
        with mock.patch.object(Origins, "marked", lambda self, turn, *_: turn):
            without = _bytes(agent, is_recorded=False)
        yield f"{calls:>4} calls a run: {size:>10,} bytes, {without:>10,} without it, {size / without - 1:+.1%}"


def _bytes(agent: Agent[str], is_recorded: bool) -> int:
    async def run_all(journal: Journal) -> None:
        ids = [str(uuid.uuid5(uuid.NAMESPACE_OID, str(n))) for n in range(_RUNS)]
        await asyncio.gather(*(agent.run(run_id=each, journal=journal, prompt="Refund A-1042.") for each in ids))
        expect(sum(len(journal.origins(each)) for each in ids), _RUNS * is_recorded)

    with tempfile.TemporaryDirectory() as folder:
        with Journal(path := Path(folder, "runs.db")) as journal:
            asyncio.run(run_all(journal))
        with closing(sqlite3.connect(path)) as db:
            if not is_recorded:  # Even empty, they take pages.
                db.executescript("DROP TABLE origins; DROP INDEX replies_by_origin")
            sql = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, "
            return int(db.execute(sql + "pragma_page_size").fetchone()[0])
