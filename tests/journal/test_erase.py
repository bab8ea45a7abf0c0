"""Erased content is gone from every byte on disk, and its effect is still not repeated."""

import sqlite3
import subprocess
from contextlib import closing
from datetime import timedelta

import pytest
from world import BY_ORDER, REFUND, Gate, Gateway, asked, blocked, crash, die, eventually, held_at, run

from durable_agent import (
    DecisionError,
    InvalidInputError,
    JournalError,
    ModelError,
    Retry,
    RunBusyError,
    RunConflictError,
    RunNotFoundError,
    TransientError,
    tool,
)
from durable_agent.testing import call

SECRET = "zq-private"
PRIVATE_REFUND = call("refund", order_id="A", amount=80, note=SECRET)


@pytest.fixture
def journal_url(tmp_path):
    """These tests read SQLite's files."""
    return str(tmp_path / "runs.db")


@pytest.fixture
def on_disk(tmp_path, journal):
    # As in builds of SQLite that do not zero what they delete.
    journal._store.maintain(lambda db: db.one("PRAGMA secure_delete = OFF"))
    # Closing a database file in this process would drop SQLite's locks on it.
    grep = ["grep", "-rqaF", SECRET, tmp_path]
    return lambda: {0: True, 1: False}[subprocess.run(grep).returncode]


@pytest.mark.plain_journal
def test_no_byte_of_a_run_is_left(journal, on_disk):
    tools = [Gateway().refund_tool(after=[TransientError(SECRET)], **BY_ORDER)]
    settings = {"prompt": f"{SECRET} " * 5000, "metadata": {"name": SECRET}}
    for n in range(10):
        run(journal, run_id=f"other-{n}")
    question = blocked(journal, tools, PRIVATE_REFUND, **settings)
    journal.resolve(question.id, "done", result=SECRET, message=SECRET, note=SECRET)
    with pytest.raises(ModelError):
        run(journal, tools, PRIVATE_REFUND, ModelError(SECRET), **settings)
    assert run(journal, tools, REFUND, run_id="repeat").calls[0].result == SECRET

    planned = journal.erase("run", dry_run=True)
    assert on_disk()
    assert (planned.runs, planned.cancelled, planned.calls_kept, planned.copies) == (1, 1, 1, 1)
    assert journal.erase("run") == planned
    assert not on_disk()
    [copy] = run(journal, run_id="repeat").calls
    assert (copy.category, copy.result, copy.duplicate_of.run_id) == ("not-run", None, "run")
    assert run(journal, run_id="other-3").output == "done"


@pytest.mark.parametrize("pruned_first", [False, True])
def test_repeats_stay_blocked_and_hear_the_truth(journal, on_disk, pruned_first):
    gateway = Gateway()
    tools = [gateway.refund_tool(**BY_ORDER)]
    run(journal, tools, PRIVATE_REFUND)
    if pruned_first:
        journal.prune(timedelta(0))
    journal.erase("run")
    with pytest.raises(RunConflictError, match="erased"):
        run(journal, tools, REFUND)
    [repeat] = run(journal, tools, REFUND, run_id="later").calls
    assert repeat.observation == (
        "This was already done earlier, so it was not run again. Its arguments and result have been erased."
    )
    assert (gateway.total, on_disk()) == (80, False)


def test_what_a_duplicate_heard_about_the_erased_call_goes_too(journal, on_disk):
    failures = [TransientError(SECRET)] * 2
    tools = [Gateway().refund_tool(after=failures, retry_safe=True, retry=Retry(attempts=1), **BY_ORDER)]
    blocked(journal, tools, PRIVATE_REFUND)
    question = blocked(journal, tools, REFUND, run_id="second")
    journal.resolve(question.id, "abandon", message=SECRET)
    journal.erase("run")
    assert not on_disk()
    assert run(journal, tools, REFUND, run_id="second").calls[0].category == "unknown"
    assert run(journal, tools, REFUND, run_id="later").calls[0].category == "unknown"


@pytest.mark.plain_journal
def test_thread_and_tenant_are_erased_and_their_neighbours_are_not(journal, on_disk):
    run(journal, run_id="a1", tenant="a", thread_id="chat", prompt=SECRET)
    asked(journal, [Gateway().refund_tool(needs_approval=True)], PRIVATE_REFUND, run_id="a2", tenant="a")
    run(journal, run_id="b1", tenant="b", thread_id="chat")
    with pytest.raises(RunNotFoundError, match="give the thread's tenant"):
        journal.erase(thread_id="chat")
    with pytest.raises(RunNotFoundError):
        journal.erase("a1", tenant="b")
    assert journal.erase(thread_id="chat", tenant="a").runs == 1
    assert (journal.messages("chat", tenant="a"), on_disk()) == ([], True)
    assert journal.erase(tenant="a").runs == 1
    assert (journal.pending(), on_disk()) == ([], False)
    assert len(journal.messages("chat", tenant="b")) == 2


@pytest.mark.parametrize(
    "what",
    [
        {},
        {"tenant": None},
        {"run_id": None, "tenant": "a"},
        {"thread_id": None, "tenant": "a"},
        {"run_id": "run", "thread_id": "t"},
    ],
)
def test_missing_id_never_widens_what_is_erased(journal, what):
    run(journal, tenant="a")
    with pytest.raises(InvalidInputError):
        journal.erase(**what)
    assert journal.run("run").removed is None


def test_live_run_is_refused_before_anything_is_erased(journal):
    gate = Gate()
    run(journal, run_id="finished", tenant="a")
    tools = [Gateway().refund_tool(before=[gate])]
    with held_at(gate, journal, tools, REFUND, tenant="a"), pytest.raises(RunBusyError):
        journal.erase(tenant="a")
    assert len(journal.runs()) == 2


def test_late_attempt_cannot_bring_content_back(journal, on_disk):
    gate = Gate()

    @tool(timeout=0.05)
    def send() -> str:
        gate()
        return SECRET

    blocked(journal, [send], call("send"))
    journal.cancel("run")
    with pytest.raises(RunBusyError):
        journal.erase("run")
    gate.open()
    eventually(lambda: not journal.pending())
    journal.erase("run")
    assert not on_disk()


def die_in_refund(url):
    run(url, [Gateway().refund_tool(after=[die], **BY_ORDER)], PRIVATE_REFUND)


def test_doubt_is_answered_first_and_erased_arguments_are_never_sent(journal, journal_url, on_disk):
    crash(die_in_refund, journal_url)
    with pytest.raises(DecisionError, match="Cancel the run, answer its question"):
        journal.erase("run")
    journal.cancel("run")
    journal.resolve(journal.pending()[0].id, "retry")
    assert journal.erase("run", dry_run=True) == journal.erase("run")
    gateway = Gateway()
    run(journal, [gateway.refund_tool(**BY_ORDER)], call("refund", order_id="A", amount=5), run_id="later")
    assert (gateway.total, on_disk()) == (5, False)


@pytest.mark.plain_journal
def test_reader_that_keeps_the_bytes_alive_is_reported(journal, journal_url, on_disk):
    run(journal, prompt=SECRET)
    with closing(sqlite3.connect(journal_url)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM runs").fetchall()
        with pytest.raises(JournalError, match="not finished"):
            journal.erase("run")
        assert on_disk()
    journal.erase("run")
    assert not on_disk()
