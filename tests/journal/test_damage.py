"""One damaged value stops its own run, and leaves the other runs and the operator's ways out."""

import asyncio
import json

import pytest
from click.testing import CliRunner
from plain_sql import select
from test_encrypted import KEY, OTHER, change, flipped
from world import BY_ORDER, REFUND, Gateway, asked, blocked, eventually, run

from durable_agent import Agent, ApprovalRequiredError, DecisionError, Journal, JournalError, Worker
from durable_agent.cli import main
from durable_agent.testing import ScriptedModel, call

pytestmark = pytest.mark.plain_journal
CELLS = ["runs.metadata", "runs.title", "entries.args", "questions.detail"]


@pytest.fixture
def journal(journal_url):
    with Journal(journal_url, key=KEY) as opened:
        yield opened


def damage(url, cell):
    table, column = cell.split(".")
    for (stored,) in select(url, f"SELECT {column} FROM {table} WHERE run_id = 'run' AND {column} IS NOT NULL"):
        change(url, f"UPDATE {table} SET {column} = '{flipped(stored, 20)}' WHERE {column} = '{stored}'")


def command(url, *words):
    return CliRunner().invoke(main, [*words, "--journal", url], env={"DURABLE_AGENT_KEY": KEY})


@pytest.mark.parametrize("cell", CELLS)
def test_lists_mark_it_and_nobody_can_approve_it(journal, journal_url, cell):
    tools = [Gateway().refund_tool(needs_approval=True)]
    bad, good = (asked(journal, tools, REFUND, run_id=name) for name in ("run", "sound"))
    damage(journal_url, cell)
    (sound, listed), (question, other) = journal.runs(), journal.pending()
    assert other == good and not sound.damage and cell in (listed.damage or question.damage)
    assert listed.damage or question.args == {}
    with pytest.raises(JournalError, match=cell):
        journal.resolve(bad.id, "approve")
    journal.resolve(good.id, "approve")
    for name, code in (("pending", 0), ("status", 3)):
        shown = command(journal_url, name)
        assert shown.exit_code == code and "damaged" in shown.output
    assert command(journal_url, "runs").exit_code == command(journal_url, "cancel", "run").exit_code == 0


@pytest.mark.parametrize("cell", [*CELLS, "entries.content", "work.traits"])
def test_erasing_keeps_the_keys_and_lets_the_key_change(journal, journal_url, cell):
    gateway = Gateway()
    tools = [gateway.refund_tool(after=[TimeoutError()], **BY_ORDER)]
    question = blocked(journal, tools, REFUND)
    damage(journal_url, cell)
    with pytest.raises(DecisionError, match="may or may not have happened"):
        journal.erase("run")
    assert command(journal_url, "cancel", "run").exit_code == 0
    assert command(journal_url, "resolve", str(question.id), "abandon").exit_code == 0
    assert journal.erase("run").runs == 1
    assert Journal.encrypt(journal_url, key=OTHER, old_key=KEY).before == "old key"
    with Journal(journal_url, key=OTHER) as changed:
        if cell == "work.traits":
            with pytest.raises(JournalError, match=cell):
                run(changed, tools, REFUND, run_id="again")
        else:
            run(changed, tools, REFUND, run_id="again")
    assert len(gateway.keys) == 1


def test_erasing_an_unfinished_run_keeps_the_key_of_what_it_did(journal, journal_url):
    gateway = Gateway()
    tools = [gateway.refund_tool(needs_approval=True, **BY_ORDER)]
    script = REFUND, call("refund", order_id="Z", amount=5)
    journal.resolve(asked(journal, tools, *script).id, "approve")
    asked(journal, tools, *script)
    damage(journal_url, "entries.args")
    with pytest.raises(JournalError, match="or erase its run"):
        Journal.encrypt(journal_url, key=OTHER, old_key=KEY)
    assert journal.erase("run").cancelled == 1
    Journal.encrypt(journal_url, key=OTHER, old_key=KEY)
    with Journal(journal_url, key=OTHER) as changed:
        run(changed, [gateway.refund_tool(**BY_ORDER)], REFUND, run_id="again")
    assert gateway.total == 80


@pytest.mark.anyio
@pytest.mark.parametrize("cell", ["runs.metadata", "entries.args"])
async def test_worker_leaves_it_to_a_person(journal, journal_url, cell):
    gateway = Gateway()
    agent = Agent(name="clerk", model=ScriptedModel([REFUND, "done"]), tools=[gateway.refund_tool(needs_approval=True)])
    with pytest.raises(ApprovalRequiredError) as paused:
        await agent.run(journal=journal, run_id="run", prompt="Help.")
    journal.resolve(paused.value.pending[0].id, "approve")
    damage(journal_url, cell)
    async with Worker(journal, [agent]):
        await asyncio.to_thread(eventually, lambda: journal.runs(status="failed"))
    assert journal.runs()[0].due_at is None and not gateway.keys
    status = command(journal_url, "status", "--json")
    [concern] = json.loads(status.stdout)["concerns"]
    assert status.exit_code == 3 and concern["kind"] == "damaged" and cell in concern["first"][0]["summary"]


def test_encrypt_says_that_receipts_elsewhere_stay_plain(journal_url):
    with Journal(journal_url) as plain:
        run(plain)
    assert "--receipts" in command(journal_url, "encrypt", "--yes").output
