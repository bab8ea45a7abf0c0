"""What a person has decided about a step holds when a deploy renames or moves it, and stops asking for approval."""

import asyncio
from contextlib import suppress

import pytest
from click.testing import CliRunner
from world import BY_ORDER, Gateway

from durable_agent import (
    ApprovalRequiredError,
    DecisionError,
    NotAppliedError,
    Retry,
    RunPausedError,
    RunWaitingError,
    StepFailedError,
    TransientError,
    workflow,
)
from durable_agent.cli import main

OPTIONS = {
    "default": {},
    "call": {"idempotency": "call"},
    "args": {"idempotency": "args"},
    "key": BY_ORDER,
    "key function": BY_ORDER | {"idempotency_key": lambda args: args["order_id"]},
}
LESS = {"order_id": "A", "amount": 100}
DECISIONS = {
    "denied": ("deny", {"by": "ada"}, "was denied by 'ada'"),
    "edited": ("approve", {"args": LESS}, "was approved with other arguments"),
    "approved": ("approve", {}, "was approved"),
    "open": (None, {}, "had no answer yet"),
}
any_options = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
any_decision = pytest.mark.parametrize("decision", DECISIONS)


def go(journal, function, run_id="run"):
    return workflow(function, name="job").run_sync(run_id=run_id, journal=journal)


def paused(journal, function, error=RunPausedError, **keywords):
    with pytest.raises(error) as raised:
        go(journal, function, **keywords)
    return raised.value.pending


def paying(refund, name, amount=900, waits=False):
    async def job(flow):
        with suppress(StepFailedError):
            if name:
                await flow.call(name, refund, "A", amount)
        if waits:
            await flow.wait_for("go")

    return job


def decide(journal, function, decision):
    """Run until the step asks, answer it, and return the words in which a later question should tell of that."""
    [question] = paused(journal, function, ApprovalRequiredError)
    answer, keywords, words = DECISIONS[decision]
    if answer:
        journal.resolve(question.id, answer, **keywords)
    return words


def asked_about(journal, function, step="deposit"):
    [question] = [question for question in paused(journal, function, ApprovalRequiredError) if question.step == step]
    return question


@any_options
@any_decision
@pytest.mark.parametrize(
    ("answer", "args", "total"), [("approve", None, 900), ("approve", LESS, 100), ("deny", None, 0)]
)
def test_renamed_step_asks_once_and_says_what_was_decided(journal, options, decision, answer, args, total):
    gateway = Gateway()
    words = decide(journal, paying(gateway.refund_tool(needs_approval=True, **options), "charge"), decision)
    new = paying(gateway.refund_tool(**options), "deposit")
    question = asked_about(journal, new)
    assert gateway.ledger == []
    assert words in question.detail
    assert "'charge'" in question.detail
    journal.resolve(question.id, answer, args=args)
    go(journal, new)
    assert (gateway.total, journal.pending()) == (total, [])


@any_options
@pytest.mark.parametrize("answer", ["skip", "abandon"])
def test_renamed_step_whose_doubt_was_given_up_is_not_sent_again(journal, options, answer):
    gateway = Gateway()
    refund = gateway.refund_tool(before=[TimeoutError()], **options)
    [doubt] = paused(journal, paying(refund, "charge"))
    journal.resolve(doubt.id, answer)
    pending = paused(journal, paying(refund, "deposit", waits=True))
    # A key that is abandoned stays so, and the step fails without a question.
    is_given_up = answer == "abandon" and options not in ({}, OPTIONS["call"])
    assert (gateway.ledger, len(pending)) == ([], not is_given_up)
    assert all({"skip": "was skipped", "abandon": "was abandoned"}[answer] in each.detail for each in pending)


def test_renamed_step_that_was_skipped_with_the_doubt_of_another_run_asks(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(before=[TimeoutError()], **BY_ORDER)
    [doubt] = paused(journal, paying(refund, "charge"), run_id="other")
    assert paused(journal, paying(refund, "charge")) == [doubt]
    journal.resolve(doubt.id, "skip")
    assert "was skipped" in asked_about(journal, paying(refund, "deposit")).detail


@pytest.mark.parametrize("options", ["args", "key", "key function"])
def test_keyed_step_that_was_approved_and_has_happened_is_reused(journal, options):
    gateway = Gateway()
    refund = gateway.refund_tool(needs_approval=True, **OPTIONS[options])
    decide(journal, paying(refund, "charge"), "approved")
    paused(journal, paying(refund, "charge", waits=True), RunWaitingError)
    go(journal, paying(refund, "deposit"))
    assert gateway.total == 900


@any_options
def test_edited_step_that_has_happened_is_not_followed_by_what_was_proposed(journal, options):
    gateway = Gateway()
    old = paying(gateway.refund_tool(needs_approval=True, **options), "charge", waits=True)
    decide(journal, old, "edited")
    paused(journal, old, RunWaitingError)
    pending = paused(journal, paying(gateway.refund_tool(**options), "deposit", waits=True))
    assert (gateway.total, len(pending)) == (100, "idempotency_key" not in options)
    assert all("was approved with other arguments" in each.detail for each in pending)


@pytest.mark.parametrize(("options", "decision", "amount"), [(BY_ORDER, "denied", 901), ({}, "edited", 100)])
def test_step_is_recognised_by_its_key_and_by_the_arguments_of_a_person(journal, options, decision, amount):
    gateway = Gateway()
    decide(journal, paying(gateway.refund_tool(needs_approval=True, **options), "charge"), decision)
    asked_about(journal, paying(gateway.refund_tool(**options), "deposit", amount))


@any_options
@pytest.mark.parametrize("name", ["charge", "deposit"])
def test_edit_outlives_a_transient_failure(journal, options, name):
    gateway = Gateway()
    failing = {"before": [NotAppliedError("busy")], "retry": Retry(attempts=1)}
    old = paying(gateway.refund_tool(needs_approval=True, **failing, **options), "charge")
    words = decide(journal, old, "edited")
    with pytest.raises(TransientError):
        go(journal, old)
    assert words in asked_about(journal, paying(gateway.refund_tool(**options), name), name).detail


@pytest.mark.parametrize("name", ["charge", "deposit"])
def test_question_that_a_bad_deploy_has_closed_is_asked_again(journal, name):
    gateway = Gateway()

    def version(refund, name):
        async def job(flow):
            await flow.call("first", gateway.refund_tool(), "B", 1)
            await paying(refund, name)(flow)

        return job

    decide(journal, version(gateway.refund_tool(needs_approval=True), "charge"), "open")
    paused(journal, paying(None, None))
    assert "was never answered" in asked_about(journal, version(gateway.refund_tool(), name), name).detail


def nested(refund, name, place):
    """A workflow with the children "a" and "b", which has its step in one of them, or "before" or "after" them."""

    def part(at):
        return paying(refund, name if at == place else None)

    async def job(flow):
        await part("before")(flow)
        for child in "ab":
            await flow.run(child, workflow(part(child), name=child))
        await part("after")(flow)
        await flow.wait_for("go")

    return job


@pytest.mark.parametrize("options", [{}, BY_ORDER], ids=["default", "key"])
@any_decision
@pytest.mark.parametrize(("old", "new"), [("before", "a"), ("a", "before"), ("a", "after"), ("a", "b"), ("b", "b")])
def test_decision_follows_a_step_into_and_out_of_child_workflows(journal, options, decision, old, new):
    gateway = Gateway()
    words = decide(journal, nested(gateway.refund_tool(needs_approval=True, **options), "charge", old), decision)
    moved = nested(gateway.refund_tool(**options), "deposit", new)
    for question in paused(journal, moved):
        if "unreached" in question.args:  # The child cannot know that its approved step comes later, elsewhere.
            journal.resolve(question.id, "approve")
    words = "answer" if decision == "open" else words
    assert words in asked_about(journal, moved).detail
    assert gateway.ledger == []


def test_denial_in_a_child_that_has_completed_holds(journal):
    gateway = Gateway()
    old = nested(gateway.refund_tool(needs_approval=True, **BY_ORDER), "charge", "a")
    words = decide(journal, old, "denied")
    paused(journal, old, RunWaitingError)
    assert words in asked_about(journal, nested(gateway.refund_tool(**BY_ORDER), "deposit", "after")).detail


@any_options
@pytest.mark.parametrize("new", ["before", "b", "after"])
def test_effect_in_a_child_that_has_completed_is_not_repeated_unasked(journal, options, new):
    gateway = Gateway()
    refund = gateway.refund_tool(**options)

    def version(place):
        async def job(flow):
            await paying(refund, place == "before" and "charge")(flow)
            await flow.run("a", workflow(paying(refund, place == "a" and "charge"), name="a"))
            await flow.wait_for("go")
            await flow.run("b", workflow(paying(refund, place == "b" and "charge"), name="b"))
            await paying(refund, place == "after" and "charge")(flow)

        return job

    paused(journal, version("a"), RunWaitingError)
    journal.deliver("run", "go", None)
    if options.get("idempotency") == "args" or "idempotency_key" in options:
        go(journal, version(new))
    else:
        [question] = paused(journal, version(new), ApprovalRequiredError)
        assert (question.reason, question.step) == ("repeat", "charge")
    assert len(gateway.ledger) == 1


def test_equal_steps_in_the_runs_of_one_child_workflow_ask_nobody_after_a_resume(journal):
    gateway = Gateway()
    child = workflow(paying(gateway.refund_tool(), "charge"), name="child")

    async def job(flow):
        await flow.run("a", child)
        await flow.wait_for("go")
        await flow.run("b", child)

    paused(journal, job, RunWaitingError)
    journal.deliver("run", "go", None)
    go(journal, job)
    assert len(gateway.ledger) == 2


def test_skip_in_one_run_of_a_child_workflow_does_not_stop_the_others(journal):
    gateway = Gateway()
    child = workflow(paying(gateway.refund_tool(before=[TimeoutError()]), "charge"), name="child")

    async def job(flow):
        for name in "abc":
            await flow.run(name, child)

    [doubt] = paused(journal, job)
    journal.resolve(doubt.id, "skip")
    go(journal, job)
    assert len(gateway.ledger) == 2


def test_approving_one_renamed_step_does_not_clear_an_equal_one(journal):
    gateway = Gateway()

    def version(refund, *names):
        async def job(flow):
            for name in names:
                await paying(refund, name)(flow)

        return job

    for _ in "ab":
        decide(journal, version(gateway.refund_tool(needs_approval=True), "a", "b"), "denied")
    new = version(gateway.refund_tool(), "c", "d")
    journal.resolve(asked_about(journal, new, "c").id, "approve")
    asked_about(journal, new, "d")
    assert gateway.total == 900


def test_denied_step_that_another_branch_reaches_is_no_rename(journal):
    gateway = Gateway()
    decide(journal, paying(gateway.refund_tool(needs_approval=True, **BY_ORDER), "charge"), "denied")

    async def job(flow):
        await asyncio.gather(*(paying(gateway.refund_tool(**BY_ORDER), name)(flow) for name in ("other", "charge")))

    go(journal, job)
    assert gateway.total == 900


def test_approval_that_came_after_the_question_of_a_denied_successor_is_not_lost_silently(journal):
    gateway = Gateway()
    decide(journal, paying(gateway.refund_tool(needs_approval=True), "charge"), "open")
    old, new = paused(journal, renamed := paying(gateway.refund_tool(), "deposit"))
    journal.resolve(old.id, "approve")
    journal.resolve(new.id, "deny")
    [question] = paused(journal, renamed)
    assert question.args == {"unreached": ["charge"]}


def test_denial_holds_in_a_fork(journal):
    gateway = Gateway()
    decide(journal, paying(gateway.refund_tool(needs_approval=True, **BY_ORDER), "charge"), "denied")
    journal.fork("run", journal.timeline("run")[-1].seq, "fork")
    [question] = paused(journal, paying(gateway.refund_tool(**BY_ORDER), "deposit"), run_id="fork")
    assert "was denied" in question.detail


def test_question_about_completing_does_not_pass_for_a_call(journal, journal_url):
    paused(journal, paying(Gateway().refund_tool(), "charge", waits=True))
    with pytest.raises(ApprovalRequiredError, match="Run 'run' has not completed") as raised:
        go(journal, paying(None, None))
    [question] = raised.value.pending
    shown = [CliRunner().invoke(main, [name, "--journal", journal_url]).output for name in ("pending", "status")]
    assert all("May the run complete" in text for text in shown)
    for text in (str(raised.value), *shown):
        assert not any(word in text for word in ("--args", "unreached", "(complete "))
    assert "'charge'" in question.detail
    with pytest.raises(DecisionError, match="no arguments to change"):
        journal.resolve(question.id, "approve", args={"unreached": []})


@pytest.mark.parametrize("thread_id", ["first", "second"])
def test_keyed_duplicate_fails_with_other_arguments_and_gives_another_thread_no_result(journal, thread_id):
    gateway = Gateway()

    @workflow
    async def job(flow, amount: int):
        return await flow.call("charge", gateway.refund_tool(**BY_ORDER), "A", amount)

    job.run_sync(run_id="one", journal=journal, thread_id="first", args={"amount": 900})
    same = job.run_sync(run_id="two", journal=journal, thread_id=thread_id, args={"amount": 900})
    assert same.output == {"first": "RF-1", "second": None}[thread_id]
    with pytest.raises(StepFailedError) as failed:
        job.run_sync(run_id="three", journal=journal, thread_id=thread_id, args={"amount": 901})
    assert (failed.value.outcome.duplicate_of.run_id, gateway.total) == ("one", 900)


def test_keyed_effect_whose_step_was_renamed_and_then_removed_is_asked_about(journal):
    refund = Gateway().refund_tool(**BY_ORDER)
    for name in ("charge", "deposit"):
        paused(journal, paying(refund, name, waits=True), RunWaitingError)
    [question] = paused(journal, paying(None, None), ApprovalRequiredError)
    assert question.args == {"unreached": ["charge"]}
