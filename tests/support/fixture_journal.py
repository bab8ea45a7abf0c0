"""Writes tests/fixtures/journal-FORMAT.sql, a journal with a run in every state.

Run it as `python tests/support/fixture_journal.py`.
The dump of a released format is never rewritten: every later version has to resume it.
"""

import re
import sqlite3
import tempfile
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
from world import BY_ORDER, Gateway, asked, blocked, crash, die, run

from durable_agent import Journal, ModelError
from durable_agent.journal.schema.formats import REVISIONS
from durable_agent.testing import call

FIXTURES = Path(__file__).parents[1] / "fixtures"


def story(journal, name, *, gateway=None, order=None, then=(), go=run, **options):
    """The run `name`, which refunds the order of the same name."""
    tools = [(gateway or Gateway()).refund_tool(**BY_ORDER, **options)]
    refund = call("refund", order_id=order or name, amount=80)
    return go(journal, tools, refund, *then, run_id=name, thread_id=f"chat/{name}", tenant="acme")


def die_in_effect(path):
    story(path, "crashed-in-effect", after=[die])


def die_before_reply(path):
    run(path, model=Dying(), run_id="crashed-in-model", thread_id="chat/crashed-in-model", tenant="acme")


class Dying:
    async def complete(self, request):
        die()


def build(path):
    import fixture_journal  # A child process finds the functions by this name, not by __main__.

    with Journal(path) as journal:
        story(journal, "pruned")
        journal.prune(timedelta(0))
        for name in ("erased", "released", "completed"):
            story(journal, name)
        journal.erase("erased")
        journal.release("released", 3, by="operator")
        with pytest.raises(ModelError):
            story(journal, "failed", then=[ModelError("The provider is down.")])
        story(journal, "awaiting-approval", go=asked, needs_approval=True)
        journal.resolve(story(journal, "approved", go=asked, needs_approval=True).id, "approve")
        story(journal, "in-doubt", go=blocked, after=[TimeoutError()])
        story(journal, "cancelled", go=blocked, after=[TimeoutError()])
        journal.cancel("cancelled")
    crash(fixture_journal.die_in_effect, path)
    crash(fixture_journal.die_before_reply, path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        build(f"{folder}/runs.db")
        with closing(sqlite3.connect(f"{folder}/runs.db")) as db:
            dump = "\n".join(db.iterdump()) + "\n"
    anonymous = re.sub(r"[\w.-]+:\d+/[0-9a-f]{12}", "host:1/000000000000", dump)
    (FIXTURES / f"journal-{REVISIONS[-1]}.sql").write_text(anonymous)
