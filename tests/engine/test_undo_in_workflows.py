"""Undo in workflows: `undo_on_failure`, and cancelling a workflow, whose tools only a replay can show."""

import asyncio

import pytest
from travel import Agency
from world import crash, die

from durable_agent import (
    Agent,
    ApprovalRequiredError,
    CodeChangedError,
    Limits,
    PermanentError,
    RunCancelledError,
    RunPausedError,
    RunWaitingError,
    SideEffectRetryBlockedError,
    StepFailedError,
    tool,
    workflow,
)
from durable_agent.testing import ScriptedModel, call

sqlite = pytest.mark.only_on("sqlite")
UNDONE_TRIP = ["hold", "charge", "refund", "release"]


class SoldOut(PermanentError):
    def __init__(self, city, nights):
        super().__init__(f"{city} is sold out for {nights} nights.")


@pytest.fixture
def agency(tmp_path):
    return Agency(tmp_path / "ledger")


def go(journal, function, **options):
    return workflow(function, name="job", **options).run_sync(run_id="run", journal=journal)


def raised_by(journal, function, error, **options):
    with pytest.raises(error) as raised:
        go(journal, function, **options)
    return raised.value


def trip(agency):
    async def job(flow):
        try:
            async with flow.undo_on_failure("booking"):
                await flow.call("hold", agency.hold, trip="T")
                await flow.call("charge", agency.charge, trip="T", amount=80)
                await flow.call("hotel", agency.hotel, trip="T")
        except StepFailedError as error:
            return error.outcome.step

    return job


def booker(agency, *more):
    script = [call("hold", trip="T"), call("charge", trip="T", amount=80), *more, "booked"]
    return Agent(model=ScriptedModel(script), name="booker", tools=agency.tools)


def test_a_failed_block_is_undone_and_its_workflow_completes_unasked(journal, agency):
    assert go(journal, trip(agency), limits=Limits(max_tool_calls=3)).output == "hotel"
    journal.cancel("run", undo=True)
    assert "Undone: charge (call" in str(raised_by(journal, trip(agency), RunCancelledError))
    assert agency.done == UNDONE_TRIP


def _trip_and_die(url, path, point):
    go(url, trip(Agency.that_recovers(path, {point: die})))


@pytest.mark.parametrize("point", ["after charge", "before refund", "after refund", "before release", "after release"])
def test_a_block_survives_a_kill(journal, journal_url, tmp_path, point):
    crash(_trip_and_die, journal_url, tmp_path / "ledger", point)
    agency = Agency.that_recovers(tmp_path / "ledger")
    assert go(journal, trip(agency)).output == "hotel"
    assert agency.done == UNDONE_TRIP


def test_a_replay_starts_nothing_in_a_failed_block_and_raises_the_same_error(journal, agency):
    is_sold_out = [True]

    async def job(flow):
        async with flow.undo_on_failure("booking"):
            await flow.call("charge", agency.charge, trip="T", amount=80)
            if is_sold_out:
                raise SoldOut("Rome", 2)
            try:
                await flow.call("hold", agency.hold, trip="T")
            except Exception:
                await flow.call("email", agency.email, trip="T")

    agency.at["after refund"] = TimeoutError()
    [question] = raised_by(journal, job, SideEffectRetryBlockedError).pending
    journal.resolve(question.id, "done")
    is_sold_out.clear()
    for _ in range(2):
        assert str(raised_by(journal, job, SoldOut)) == "Rome is sold out for 2 nights."
    assert agency.done == ["charge", "refund"]


@sqlite
@pytest.mark.parametrize("error", [ZeroDivisionError, RunWaitingError])
def test_a_bug_or_a_pause_undoes_nothing(journal, agency, error):
    async def job(flow):
        async with flow.undo_on_failure("booking"):
            await flow.call("charge", agency.charge, trip="T", amount=80)
            if error is ZeroDivisionError:
                raise error
            await flow.wait_for("paid")

    raised_by(journal, job, error)
    assert agency.done == ["charge"]


@pytest.mark.parametrize("together", ["gather", "task group"])
def test_concurrent_steps_are_stopped_or_settled_and_then_undone(journal, agency, together):
    has_failed = None

    @tool(undo=agency.release)
    async def slow_hold(trip: str) -> str:
        has_charged.set()
        await has_failed.wait()
        await asyncio.sleep(0.05)
        return "slow"

    async def job(flow):
        nonlocal has_failed, has_charged
        has_failed, has_charged = asyncio.Event(), asyncio.Event()

        async def fail():
            await (has_charged.wait() if not agency.done[1:] else asyncio.sleep(0))
            try:
                await flow.call("hotel", agency.hotel, trip="T")
            finally:
                has_failed.set()

        async def book():
            await asyncio.sleep(0.02)  # On a replay, the recorded failure is ready before this branch is.
            await flow.call("charge", agency.charge, trip="T", amount=80)
            await flow.call("hold", slow_hold, trip="T")
            await flow.call("email", agency.email, trip="T")

        async with flow.undo_on_failure("booking"):
            approval = flow.call("ask", tool(agency.email, needs_approval=True), trip="U")
            if together == "gather":
                await asyncio.gather(fail(), book(), approval, flow.wait_for("never"))
            else:
                async with asyncio.TaskGroup() as group:
                    for branch in (fail(), book(), approval, flow.wait_for("never")):
                        group.create_task(branch)

    has_charged = None
    agency.at["after release"] = TimeoutError()
    [question] = raised_by(journal, job, SideEffectRetryBlockedError).pending
    journal.resolve(question.id, "done")
    raised_by(journal, job, StepFailedError if together == "gather" else ExceptionGroup)
    assert (agency.done, journal.pending()) == (["charge", "release", "refund"], [])


def test_a_map_a_child_agent_and_nested_blocks_are_each_undone_once(journal, agency):
    async def job(flow):
        await flow.call("outside", agency.charge, trip="O", amount=1)
        try:
            async with flow.undo_on_failure("outer"):
                await flow.run("book", booker(agency), prompt="Book T.")
                async with flow.undo_on_failure("fine"):
                    await flow.map("seats", agency.hold, {n: {"trip": n} for n in "AB"}, concurrency=1)
                async with flow.undo_on_failure("inner"):
                    await flow.call("extra", agency.charge, trip="X", amount=5)
                    await flow.call("hotel", agency.hotel, trip="T")
        except StepFailedError:
            await flow.call("again", agency.charge, trip="T", amount=80)
        await flow.wait_for("go")

    raised_by(journal, job, RunWaitingError)
    journal.deliver("run", "go")
    go(journal, job)
    undos = ["refundX", "releaseB", "releaseA", "refundT", "releaseT"]
    assert [row["what"] + row["trip"] for row in agency.rows][6:] == [*undos, "chargeT"]


def test_a_child_in_doubt_is_settled_before_its_block_is_undone(journal, agency):
    async def job(flow):
        async def fail():
            await flow.wait_for("verdict")
            raise PermanentError("Declined.")

        async with flow.undo_on_failure("booking"):
            await asyncio.gather(flow.run("book", booker(agency, call("email", trip="T")), prompt="Book."), fail())

    agency.at["after charge"] = TimeoutError()
    [question] = raised_by(journal, job, RunPausedError).pending
    journal.deliver("run", "verdict")
    for _ in range(2):
        assert raised_by(journal, job, RunPausedError).pending[0].id == question.id
    journal.resolve(question.id, "done")
    raised_by(journal, job, PermanentError)
    assert (agency.done, journal.pending()) == (UNDONE_TRIP, [])


@sqlite
def test_an_effect_that_a_step_outside_the_block_has_reused_is_asked_about(journal, agency):
    async def job(flow):
        paid = asyncio.Event()

        async def outside():
            await paid.wait()
            await flow.call("also", agency.charge, trip="T", amount=80)

        other = asyncio.create_task(outside())
        async with flow.undo_on_failure("booking"):
            await flow.call("charge", agency.charge, trip="T", amount=80)
            paid.set()
            await other
            raise PermanentError("Declined.")

    [question] = raised_by(journal, job, ApprovalRequiredError).pending
    journal.resolve(question.id, "deny")
    raised_by(journal, job, PermanentError)
    assert (question.reason, agency.done) == ("undo", ["charge"])


@sqlite
def test_an_undone_step_is_not_replayed_as_done_and_need_not_be_reached(journal, agency):
    async def first(flow):
        await trip(agency)(flow)
        await flow.wait_for("go")

    async def without_the_block(flow):
        await flow.call("hold", agency.hold, trip="T")

    async def without_its_steps(flow):
        return "done"

    raised_by(journal, first, RunWaitingError)
    assert "has been undone" in str(raised_by(journal, without_the_block, CodeChangedError))
    assert (go(journal, without_its_steps).output, agency.done) == ("done", UNDONE_TRIP)


def nested(agency):
    @workflow
    async def part(flow, name: str):
        await flow.call("seat", agency.hold, trip=name)
        await flow.run("book", booker(agency), prompt="Book T.")
        await flow.wait_for("confirmed")

    async def job(flow):
        await flow.call("email", agency.email, trip="T")
        try:
            await flow.run("part", part, args={"name": "S"})
        finally:
            await flow.call("late", agency.charge, trip="L", amount=1)

    return job


def _undo_and_die(url, path, point):
    go(url, nested(Agency.that_recovers(path, {point: die})))


@pytest.mark.parametrize("point", ["before refund", "after refund", "before release", "after release"])
def test_a_cancelled_workflow_is_undone_with_its_children_and_starts_nothing(journal, journal_url, tmp_path, point):
    agency = Agency.that_recovers(tmp_path / "ledger")
    raised_by(journal, nested(agency), RunWaitingError)
    journal.cancel("run", undo=True)
    crash(_undo_and_die, journal_url, agency.path, point)
    assert "Left standing: email" in str(raised_by(journal, nested(agency), RunCancelledError))
    assert [row["what"] + row["trip"] for row in agency.rows][4:] == ["refundT", "releaseT", "releaseS"]


@sqlite
def test_a_step_that_the_code_no_longer_reaches_is_not_guessed_at(journal, agency):
    def charging(name):
        async def job(flow):
            await flow.call(name, agency.charge, trip="T", amount=80)

        return job

    go(journal, charging("charge"))
    journal.cancel("run", undo=True)
    [question] = raised_by(journal, charging("renamed"), ApprovalRequiredError).pending
    assert "did not reach step 'charge', and no tool in this code is certainly the charge" in question.detail
    assert (question.tool, question.args) == ("refund", {"trip": "T", "amount": 80})
    journal.resolve(question.id, "deny")
    assert "Left standing: charge" in str(raised_by(journal, charging("renamed"), RunCancelledError))
    assert agency.done == ["charge"]


def test_cancelling_takes_over_the_unfinished_undos_of_a_child(journal, agency):
    child = workflow(trip(agency), name="child")

    async def job(flow):
        await flow.run("child", child)

    agency.at["after refund"] = TimeoutError()
    [question] = raised_by(journal, job, SideEffectRetryBlockedError).pending
    journal.cancel("run", undo=True)
    assert raised_by(journal, job, SideEffectRetryBlockedError).pending[0].id == question.id
    journal.resolve(question.id, "done")
    raised_by(journal, job, RunCancelledError)
    assert agency.done == UNDONE_TRIP


@pytest.mark.parametrize("mishap", [None, TimeoutError()])
def test_a_block_is_undone_to_the_end_although_its_branch_is_cancelled(journal, agency, mishap):
    async def job(flow):
        is_undoing = asyncio.Event()

        async def slow():
            await asyncio.sleep(0.02)
            async with flow.undo_on_failure("slow"):
                await flow.call("hold", agency.hold, trip="T")
                await flow.call("charge", agency.charge, trip="T", amount=80)
                is_undoing.set()
                raise PermanentError("Declined.")

        async def quick():
            async with flow.undo_on_failure("quick"):
                if not agency.done:
                    await is_undoing.wait()
                raise PermanentError("No.")

        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(slow())
                group.create_task(quick())
        except* PermanentError:
            pass

    if mishap:
        agency.at["after refund"] = mishap
        journal.resolve(raised_by(journal, job, SideEffectRetryBlockedError).pending[0].id, "done")
    go(journal, job)
    assert agency.done == UNDONE_TRIP


def test_a_running_workflow_that_is_cancelled_settles_its_steps_and_undoes_them(journal, agency):
    async def job(flow):
        await flow.map("seats", agency.hold, {n: {"trip": n} for n in "ABC"})
        await flow.run("book", booker(agency, call("email", trip="T")), prompt="Book T.")

    agency.at["after charge"] = lambda: journal.cancel("run", undo=True)
    assert "Undone: charge" in str(raised_by(journal, job, RunCancelledError))
    assert agency.counts == {"hold": 4, "charge": 1, "refund": 1, "release": 4}
