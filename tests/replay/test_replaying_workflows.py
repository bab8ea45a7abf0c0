"""A workflow's function runs again, and the record answers its steps."""

import asyncio
from datetime import timedelta

import pytest
from replaying import REFUND, Shop, record, replay, said

from durable_agent import PermanentError, RunCancelledError, RunConflictError, StepFailedError, run_tool, tool, workflow
from durable_agent.testing import call

quick = pytest.mark.only_on("sqlite")


def paying(shop, amounts, child=(REFUND, "checked"), name="pay"):
    @workflow
    async def payroll(flow) -> list:
        seen = await flow.call("look", shop.look, order="A")
        checked = await flow.run("check", shop.agent(*child), prompt=f"Check {amounts}.")
        paid = await flow.map(name, shop.refund, {to: {"order": to, "amount": n} for to, n in amounts.items()})
        settled = await flow.wait_for("settled", deadline=timedelta(days=3))
        return [seen, checked, settled, sorted(str(each.result) for each in paid.values())]

    return payroll


def test_steps_are_answered_by_name_and_nothing_waits(journal):
    shop, amounts = Shop(), {"x": 1, "y": 2}
    record(payroll := paying(shop, amounts), journal)
    waiting = replay(payroll, journal)
    assert (said(waiting), waiting.output, waiting.recorded_status) == ([], None, "paused")
    journal.deliver("run", "settled", "yes")
    record(payroll, journal)
    result = replay(payroll, journal)
    assert (said(result), result.output, len(shop.done)) == ([], result.recorded_output, 3)
    assert said(replay(paying(shop, amounts, name="renamed"), journal)) == []
    assert said(replay(paying(shop, {"x": 5, "z": 2}, child=["fine"]), journal)) == [
        "altered step 'pay/x': refund: amount was 1 and is 5",
        """added step 'pay/z': refund: {"order": "z", "amount": 2}""",
        """dropped step 'pay/y': refund: {"order": "y", "amount": 2}""",
        'dropped refund in shop: {"order": "A", "amount": 40}',
    ]
    with pytest.raises(RunConflictError, match="made by a workflow"):
        replay(shop.agent("ok"), journal)


@quick
def test_a_new_sleep_is_skipped_and_a_new_read_fails_its_step(journal):
    shop = Shop()

    @workflow
    async def job(flow, is_new: bool = False):
        await flow.call("look", shop.look, order="A")

    @workflow
    async def sleepy(flow):
        await flow.sleep("nap", timedelta(days=1))

    @workflow
    async def curious(flow):
        await flow.call("look", shop.look, order="B")

    record(job, journal)
    assert (said(result := replay(sleepy, journal)), result.unrecorded_reads) == ([], 0)
    result = replay(curious, journal)
    assert (result.verdict, result.unrecorded_reads, "no result is recorded" in result.error) == ("changed", 1, True)


def take_back(order: str): ...


def refuse():
    raise PermanentError("No seats.")


def test_a_block_fails_and_undoes_as_it_did(journal):
    def booking(shop):
        @workflow
        async def book(flow):
            async with flow.undo_on_failure("trip"):
                await flow.call("charge", shop.refund, order="B", amount=1)
                await flow.run("extras", shop.agent(REFUND, "done"), prompt="Go.")
                await flow.call("seat", refuse)

        return book

    with pytest.raises(StepFailedError):
        record(book := booking(Shop(undo=take_back)), journal)
    assert said(replay(book, journal)) == []
    assert said(replay(booking(Shop()), journal)) == [f'dropped take_back: {{"order": "{order}"}}' for order in "AB"]
    with pytest.raises(StepFailedError):
        record(booking(Shop()), journal, "plain")
    assert said(replay(book, journal, "plain")) == [f'added take_back: {{"order": "{order}"}}' for order in "BA"]


@quick
def test_an_undo_that_waits_for_a_person_ends_the_record(journal):
    shop = Shop(undo=tool(take_back, needs_approval=True))

    @workflow
    async def book(flow):
        async with flow.undo_on_failure("trip"):
            for order in "AB":
                await flow.call(order, shop.refund, order=order, amount=1)
            await flow.call("seat", refuse)

    assert record(book, journal)
    assert said(replay(book, journal)) == []


@quick
@pytest.mark.parametrize("is_failure_slow", [True, False])
def test_a_failure_finds_the_other_branches_as_far_as_they_were(journal, is_failure_slow):
    sent = []

    async def mail(n: int):
        await asyncio.sleep(0 if is_failure_slow else 0.5)
        sent.append(n)

    async def fail():
        while is_failure_slow and len(sent) < 3:
            await asyncio.sleep(0.05)
        raise PermanentError("No.")

    @workflow
    async def job(flow):
        async def mail_all():
            await asyncio.sleep(0.05 * is_failure_slow)
            for n in range(3):
                await flow.call(f"mail-{n}", mail, n=n)

        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(mail_all())
                group.create_task(flow.call("fail", fail))
        except* StepFailedError:
            pass

    record(job, journal)
    assert (len(sent), said(replay(job, journal))) == (3 if is_failure_slow else 1, [])


@quick
def test_a_function_that_raises_is_changed_and_one_that_starts_a_run_starts_none(journal):
    shop = Shop()

    @workflow
    async def job(flow):
        await flow.call("mail", shop.mail, to="ann")

    @workflow
    async def bypassing(flow):
        await run_tool(shop.mail, {"to": "bob"}, run_id="other", journal=journal)

    record(job, journal)
    result = replay(bypassing, journal)
    assert (result.verdict, "was not started" in result.error, shop.done) == ("changed", True, ["mail"])


@quick
def test_a_child_workflow_and_an_edited_step(journal):
    shop = Shop(needs_approval=True)

    @workflow
    async def inner(flow, amount: int):
        return (await flow.map("pay", shop.refund, {"a": {"order": "A", "amount": amount}}))["a"].args

    @workflow
    async def outer(flow):
        return await flow.run("inner", inner, args={"amount": 40})

    [question] = record(outer, journal)
    journal.resolve(question.id, "approve", args={"order": "A", "amount": 5})
    record(outer, journal)
    assert (said(result := replay(outer, journal)), result.output) == ([], {"order": "A", "amount": 5})


@quick
def test_a_workflow_that_was_cancelled_and_undone_ends_where_it_was_stopped(journal):
    shop = Shop(undo=take_back)

    @workflow
    async def book(flow):
        async with flow.undo_on_failure("trip"):
            await flow.call("charge", shop.refund, order="A", amount=1)
            await flow.wait_for("confirmed")
        await flow.call("mail", shop.mail, to="ann")

    record(book, journal)
    journal.cancel("run", undo=True)
    with pytest.raises(RunCancelledError):
        record(book, journal)
    assert said(replay(book, journal)) == []


@quick
def test_a_child_workflow_that_a_message_stopped_undoes_its_block_and_stops_again(journal):
    shop = Shop(undo=take_back)

    @workflow
    async def book(flow):
        async with flow.undo_on_failure("trip"):
            await flow.call("charge", shop.refund, order="A", amount=1)
            await flow.wait_for("confirmed")

    record(agent := shop.agent(call("book"), "Stopped.", tools=[book.as_tool()]), journal)
    journal.send("run", "Stop.")
    record(agent, journal)
    assert (said(result := replay(agent, journal)), result.output) == ([], "Stopped.")


@quick
def test_a_run_that_went_through_a_deploy_is_the_same_under_its_last_code(journal):
    shop = Shop(idempotency="args")

    def version(name, also):
        @workflow
        async def job(flow):
            await flow.call(name, shop.refund, order="A", amount=1)
            if also:
                await flow.call("mail", tool(shop.mail.function, needs_approval=True), to="ann")

        return job

    record(version("old", also=True), journal)
    record(new := version("new", also=False), journal)
    assert (said(result := replay(new, journal)), result.recorded_status) == ([], "completed")


@quick
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_replay_ends_at_an_open_step_that_is_altered(journal, is_cancelled):
    shop = Shop(needs_approval=True)

    def refunding(amount):
        @workflow
        async def job(flow):
            await flow.call("pay", shop.refund, order="A", amount=amount)
            await flow.call("tell", shop.mail, to="ann")

        return job

    record(refunding(1), journal)
    if is_cancelled:
        journal.cancel("run")
    assert said(replay(refunding(2), journal)) == ["altered step 'pay': refund: amount was 1 and is 2"]
