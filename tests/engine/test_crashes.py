"""A process is really killed, and another takes its run over."""

import pytest
from world import REFUND, Gateway, Listener, blocked, categories, crash, die, run

from durable_agent import Done, NotDone, tool
from durable_agent.testing import call

OTHER = call("refund", order_id="B", amount=5)


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "ledger.jsonl"


def die_refunding(journal_url, ledger, moment, *flags):
    run(journal_url, [Gateway(ledger).refund_tool(**{moment: [die]}, **dict.fromkeys(flags, True))], REFUND)


def die_reading(journal_url, ledger):
    lookup = tool(name="lookup", side_effect=False)(die)
    run(journal_url, [Gateway(ledger).refund_tool(), lookup], [REFUND, call("lookup"), OTHER])


def die_thinking(journal_url, ledger):
    run(journal_url, [Gateway(ledger).refund_tool()], model=Listener(lambda asked: die() if asked.step else REFUND))


def test_kill_after_the_effect_blocks_every_resume_on_one_question(journal, journal_url, ledger):
    crash(die_refunding, journal_url, ledger, "after")
    assert journal.run("run").status == "crashed"
    assert [info.status for info in journal.runs()] == ["crashed"]
    gateway = Gateway(ledger)
    [question_id] = {blocked(journal, [gateway.refund_tool()], REFUND, busy_timeout=0).id for _ in range(4)}
    [question] = journal.pending()
    assert (question.id, question.idempotency_key) == (question_id, gateway.ledger[0]["key"])
    # The dead process made no promise about its key, and a later one cannot make it on its behalf.
    blocked(journal, [gateway.refund_tool(retry_safe=True)], REFUND)
    journal.resolve(question_id, "done", result="RF-1")
    assert run(journal, [gateway.refund_tool()], REFUND).calls[0].result == "RF-1"
    assert (gateway.total, gateway.keys) == (80, [])


def test_kill_after_a_retry_safe_effect_heals_through_the_providers_key(journal, journal_url, ledger):
    crash(die_refunding, journal_url, ledger, "after", "retry_safe")
    gateway = Gateway(ledger, honours_keys=True)
    [outcome] = run(journal, [gateway.refund_tool(retry_safe=True)], REFUND).calls
    assert (outcome.result, outcome.attempts, gateway.total, journal.pending()) == ("RF-1", 2, 80, [])


@pytest.mark.parametrize("moment", ["before", "after"])
def test_recover_settles_a_kill_on_either_side_of_the_effect(journal, journal_url, ledger, moment):
    crash(die_refunding, journal_url, ledger, moment)
    gateway = Gateway(ledger)

    def recover(args, ctx):
        return Done("RF-1") if gateway.find(ctx.idempotency_key) else NotDone()

    [outcome] = run(journal, [gateway.refund_tool(recover=recover, settle=0.01)], REFUND).calls
    assert (outcome.result, gateway.total) == ("RF-1", 80)


def test_read_that_was_killed_runs_again_and_its_neighbours_once(journal, journal_url, ledger):
    crash(die_reading, journal_url, ledger)
    gateway = Gateway(ledger)
    assert gateway.total == 80

    @tool(side_effect=False)
    def lookup():
        return "found"

    result = run(journal, [gateway.refund_tool(), lookup], AssertionError("the reply is on record"))
    assert (categories(result), gateway.total) == (["ok"] * 3, 85)


def test_kill_during_a_model_request_resumes_with_the_recorded_result(journal, journal_url, ledger):
    crash(die_thinking, journal_url, ledger)
    gateway, model = Gateway(ledger), Listener([REFUND, "done"])
    run(journal, [gateway.refund_tool()], model=model, prompt=None)
    assert ([request.step for request in model.requests], model.heard(), gateway.total) == ([1], ["RF-1"], 80)
