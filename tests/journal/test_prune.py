"""Pruning removes what is finished, and nothing that keeps an effect from being repeated."""

import os
from datetime import UTC, datetime, timedelta

import pytest
from freezegun import freeze_time
from world import BY_ORDER, REFUND, Gate, Gateway, asked, blocked, crash, die, eventually, held_at, run

from durable_agent import InvalidInputError, Journal, ModelError, PermanentError, RunCancelledError, RunConflictError

NOW = timedelta(0)
MONTH = timedelta(days=30)


def long_ago():
    return freeze_time(datetime.now(UTC) - 2 * MONTH, tick=True, real_asyncio=True)


def ids(journal):
    return sorted(info.run_id for info in journal.runs())


def test_pruned_id_is_refused_and_not_run_afresh(journal):
    gateway = Gateway()
    run(journal, [gateway.refund_tool()], REFUND, metadata={"user": 7})
    removal = journal.prune(NOW)
    assert (removal.runs, removal.entries, removal.calls_kept) == (1, 4, 0)
    for prompt in ("Help.", "Something else.", None):
        with pytest.raises(RunConflictError, match="was completed and has been pruned"):
            run(journal, [gateway.refund_tool()], REFUND, prompt=prompt)
    with pytest.raises(RunConflictError, match="names other work"):
        run(journal, [gateway.refund_tool()], REFUND, tenant="other")
    assert gateway.total == 80
    info = journal.run("run")
    assert (info.removed, info.metadata, journal.timeline("run"), ids(journal)) == ("pruned", {}, [], [])
    assert journal.prune(NOW).runs == 0


@pytest.mark.parametrize("window", ["cross-run", "thread"])
def test_keys_outlive_pruning(journal, window):
    gateway = Gateway()
    tools = [gateway.refund_tool(idempotency_key="order_id", idempotency_window=window)]
    run(journal, tools, REFUND, thread_id="chat")
    assert journal.prune(NOW).calls_kept == 1
    assert journal.timeline("run") == journal.messages("chat") == []
    [repeat] = run(journal, tools, REFUND, run_id="later", thread_id="chat").calls
    assert (repeat.result, repeat.duplicate_of.run_id, gateway.total) == ("RF-1", "run", 80)


def test_key_that_the_provider_refused_is_not_used_again(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool(before=[PermanentError("no")], **BY_ORDER)]
    run(journal, tools, REFUND)
    assert journal.prune(NOW).calls_kept == 0
    run(journal, tools, REFUND, run_id="later")
    assert len(set(gateway.keys)) == 2


def test_only_old_runs_go_whatever_their_ids_look_like(journal):
    with long_ago():
        run(journal, run_id="x")
    for run_id in ("x:5", "x%", "X"):
        run(journal, run_id=run_id)
    assert journal.prune(timedelta.max).runs == 0
    assert journal.prune(MONTH).runs == 1
    assert ids(journal) == ["X", "x%", "x:5"]
    assert [len(journal.timeline(run_id)) for run_id in ids(journal)] == [2, 2, 2]


def test_thread_goes_whole_or_not_at_all(journal):
    with long_ago():
        for thread in ("live", "paused", "over"):
            run(journal, run_id=f"{thread}/1", thread_id=thread)
        run(journal, run_id="over/2", thread_id="over")
        run(journal, run_id="namesake", thread_id="live", tenant="acme")
        asked(journal, [Gateway().refund_tool(needs_approval=True)], REFUND, run_id="paused/2", thread_id="paused")
    run(journal, run_id="live/2", thread_id="live")
    assert journal.prune(MONTH).runs == 3
    assert ids(journal) == ["live/1", "live/2", "paused/1", "paused/2"]
    assert len(journal.messages("live")) == 4


def test_dry_run_and_tenant_confine_it(journal):
    for tenant in ("acme", "other", None):
        run(journal, run_id=str(tenant), tenant=tenant)
    with pytest.raises(ModelError):
        run(journal, [], ModelError("down"), run_id="failed", tenant="acme")
    planned = journal.prune(NOW, tenant="acme", dry_run=True)
    assert len(ids(journal)) == 4
    assert journal.prune(NOW, tenant="acme") == planned
    journal.prune(NOW, tenant=None)
    assert ids(journal) == ["failed", "other"]


def test_doubt_outlives_pruning_and_can_be_answered(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool(after=[TimeoutError()], **BY_ORDER)]
    question = blocked(journal, tools, REFUND)
    journal.cancel("run")
    assert journal.prune(NOW).calls_kept == 1
    assert journal.pending() == [question]
    assert blocked(journal, tools, REFUND, run_id="later") == question
    journal.resolve(question.id, "done", result="RF-1")
    journal.prune(NOW)
    assert (run(journal, tools, REFUND, run_id="later").calls[0].result, gateway.total) == ("RF-1", 80)


def cancel_then_die(url):
    run(url, [Gateway().refund_tool(after=[lambda: (Journal(url).cancel("run"), die())])], REFUND)


def test_doubt_that_nobody_asked_about_becomes_a_question(journal, journal_url):
    crash(cancel_then_die, journal_url)
    assert journal.prune(NOW, dry_run=True) == journal.prune(NOW)
    assert [question.args["order_id"] for question in journal.pending()] == ["A"]


def test_cancelled_run_stays_while_it_is_held(journal):
    gate = Gate()
    with held_at(gate, journal, [Gateway().refund_tool(before=[gate])], REFUND) as future:
        journal.cancel("run")
        assert journal.prune(NOW).runs == 0
    assert isinstance(future.exception(), RunCancelledError)
    assert journal.prune(NOW).runs == 1


def test_cancelled_run_stays_while_its_attempt_runs(journal):
    gate = Gate()
    blocked(journal, [Gateway().refund_tool(before=[gate], timeout=0.05)], REFUND)
    journal.cancel("run")
    assert journal.prune(NOW).runs == 0
    gate.open()
    eventually(lambda: not journal.pending())
    assert journal.prune(NOW).runs == 1


def test_space_is_given_back(tmp_path):
    path = tmp_path / "runs.db"
    with Journal(path) as journal:
        for n in range(20):
            run(journal, run_id=str(n), prompt="x" * 300_000)
        journal.prune(NOW)
        assert os.path.getsize(path) + os.path.getsize(f"{path}-wal") < 300_000


@pytest.mark.parametrize("age", [30, "30d", None, -MONTH])
def test_age_without_a_unit_or_in_the_future_is_refused(journal, age):
    with pytest.raises(InvalidInputError, match="older_than must be a timedelta"):
        journal.prune(age)
