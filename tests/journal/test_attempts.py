"""`Journal.attempts`: one record for each execution of a tool."""

from datetime import timedelta

import pytest
from world import BY_ORDER, REFUND, Gate, Gateway, asked, blocked, crash, die, held_at, run

from durable_agent import (
    Agent,
    ApprovalRequiredError,
    NotAppliedError,
    Retry,
    RunNotFoundError,
    RunWaitingError,
    TransientError,
    WaitFor,
    tool,
)
from durable_agent.testing import ScriptedModel, call


def history(journal, run_id="run", **scope):
    return [(attempt.number, attempt.after_backoff, attempt.ending) for attempt in journal.attempts(run_id, **scope)]


def die_in_refund(url):
    run(url, [Gateway().refund_tool(after=[die])], REFUND)


def test_retries_follow_their_backoff_and_a_duplicate_has_no_attempt(journal):
    retry = Retry(initial=0.02, jitter=False)
    refund = Gateway().refund_tool(before=[NotAppliedError(), NotAppliedError()], retry=retry, **BY_ORDER)
    original, duplicate = run(journal, [refund], REFUND, REFUND).calls
    assert duplicate.duplicate_of
    assert history(journal) == [(1, False, "failed"), (2, True, "failed"), (3, True, "returned")]
    first, second, third = attempts = journal.attempts("run")
    assert all(attempt.call == original.seq and attempt.duration_ms >= 0 for attempt in attempts)
    assert min(second.started_at - first.started_at, third.started_at - second.started_at) >= timedelta(seconds=0.019)


def test_attempt_in_flight_is_listed_with_no_ending(journal):
    gate = Gate()
    with held_at(gate, journal, [Gateway().refund_tool(before=[gate])], REFUND):
        assert history(journal) == [(1, False, None)]
    assert history(journal) == [(1, False, "returned")]


def test_attempt_of_a_dead_process_never_gets_an_ending(journal, journal_url):
    crash(die_in_refund, journal_url)
    tools = [Gateway().refund_tool()]
    journal.resolve(blocked(journal, tools, REFUND).id, "retry")
    run(journal, tools, REFUND)
    assert history(journal) == [(1, False, None), (2, False, "returned")]
    assert journal.attempts("run")[0].duration_ms is None


def test_answer_leaves_the_ending_of_a_doubted_attempt(journal):
    tools = [Gateway().refund_tool(after=[TransientError()])]
    journal.resolve(blocked(journal, tools, REFUND).id, "done")
    run(journal, tools, REFUND)
    assert history(journal) == [(1, False, "in-doubt")]


def test_withdrawn_intent_is_no_attempt(journal):
    sent = []

    def paying(default):
        @tool(retry_safe=True, retry=Retry(attempts=1))
        def pay(amount: int, currency: str = default):
            sent.append(currency)
            raise TimeoutError

        return [pay]

    # The resend gets its intent, and is then given up because the default has changed.
    for default in ("USD", "EUR"):
        blocked(journal, paying(default), call("pay", amount=80))
    assert (sent, history(journal)) == (["USD"], [(1, False, "in-doubt")])


def test_wait_is_no_part_of_the_attempt_that_began_it(journal):
    @tool
    def order() -> WaitFor:
        return WaitFor("parcel")

    with pytest.raises(RunWaitingError):
        run(journal, [order], call("order"))
    parked = journal.attempts("run")
    assert history(journal) == [(1, False, "returned")]
    journal.deliver("run", "parcel", "here")
    run(journal, [order], call("order"))
    assert journal.attempts("run") == parked


def test_resumed_sub_agent_is_one_attempt_and_keeps_those_of_its_tools(journal):
    refund = Gateway().refund_tool(before=[NotAppliedError()], needs_approval=True)
    tools = [Agent(name="clerk", model=ScriptedModel([REFUND, "Paid."]), tools=[refund]).as_tool()]
    ask = call("clerk", prompt="Refund A.")
    with pytest.raises(ApprovalRequiredError) as raised:
        run(journal, tools, ask)
    [question] = raised.value.pending
    assert (history(journal), history(journal, question.run_id)) == ([(1, False, None)], [])
    journal.resolve(question.id, "approve")
    run(journal, tools, ask)
    assert history(journal) == [(1, False, "returned")]
    assert history(journal, question.run_id) == [(1, False, "failed"), (2, True, "returned")]


def test_denied_call_has_no_attempt(journal):
    tools = [Gateway().refund_tool(needs_approval=True)]
    journal.resolve(asked(journal, tools, REFUND).id, "deny")
    run(journal, tools, REFUND)
    assert history(journal) == []


def test_another_tenant_does_not_see_the_attempts(journal):
    run(journal, [Gateway().refund_tool()], REFUND, tenant="acme")
    assert history(journal) == history(journal, tenant="acme") == [(1, False, "returned")]
    for other in ("globex", None):
        with pytest.raises(RunNotFoundError):
            journal.attempts("run", tenant=other)


def test_pruning_removes_the_attempts_even_of_a_call_that_it_keeps(journal):
    run(journal, [Gateway().refund_tool(**BY_ORDER)], REFUND)
    assert journal.prune(timedelta(0)).calls_kept == 1
    assert history(journal) == []
    assert journal._store.read(lambda db: db.all("SELECT 1 FROM attempts")) == []
