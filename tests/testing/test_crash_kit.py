"""`crash_everywhere` passes a sound agent, catches an unsound one, and refuses a test that proves nothing."""

import os
import pickle
import shutil
import time
from datetime import timedelta

import pytest
from provider import Provider, says
from world import BY_ORDER, REFUND, Gateway, categories, run

from durable_agent import (
    Agent,
    Done,
    InvalidInputError,
    Journal,
    NotDone,
    OpenAIChat,
    Retry,
    ToolContext,
    TransientError,
    WaitFor,
    WaitUntil,
    run_durable,
    run_tool,
    tool,
)
from durable_agent.testing import CrashTestError, ScriptedModel, call, crash_everywhere, skip_backoff, tool_context


class Shop:
    """A gateway that is read from its file each time, since the tools run in other processes."""

    def __init__(self, path):
        self.path = path
        self.honours_keys = False

    @property
    def gateway(self):
        return Gateway(self.path, honours_keys=self.honours_keys)

    def refund_tool(self, **options):
        @tool(**options)
        def refund(order_id: str, amount: int, ctx: ToolContext) -> str:
            return self.gateway.post(order_id, amount, ctx.idempotency_key)

        return refund

    def check(self, point):
        assert self.gateway.total in ([80] if point.completed else [0, 80])

    def crash(self, tools, script=(REFUND,), **settings):
        agent = Agent(model=ScriptedModel([*script, "done"]), tools=tools)
        defaults = {"prompt": "Refund A.", "reset": lambda: self.path.write_text(""), "check": self.check}
        return crash_everywhere(agent, **defaults | settings)


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path / "ledger")


def statuses(report):
    assert all(point.reached for point in report.points)
    return {point.name: point.status for point in report.points}


def test_plain_side_effect_blocks_only_between_its_intent_and_its_record(shop, capsys):
    totals = {}
    report = shop.crash(
        [shop.refund_tool()], check=lambda point: shop.check(point) or totals.update({point.name: shop.gateway.total})
    )
    found = statuses(report)
    assert {name: totals[name] for name in found if found[name] == "blocked"} == {
        "after commit record_reply": 0,
        "before tool refund": 0,
        "after tool refund": 80,
        "before commit record": 80,
    }
    assert found["before model call"] == found["after model call #2"] == found["before commit claim"] == "completed"
    assert report.points[-1].result.output == "done"
    progress = capsys.readouterr().err.splitlines()
    assert progress[-1] == "14 crash points: 10 completed, 4 blocked"
    assert progress[7] == "[ 8/14] blocked       after tool refund  (refund: unknown-outcome)"


@pytest.mark.parametrize("lie", [{"side_effect": False}, {"retry_safe": True}], ids=str)
def test_wrongly_declared_tool_fails_the_test(shop, lie):
    with pytest.raises(AssertionError, match=r"check failed  after \w+ refund\n.*assert self.gateway.total") as raised:
        shop.crash([shop.refund_tool(**lie)])
    report = pickle.loads(pickle.dumps(raised.value)).report
    assert [point.name.split()[-1] for point in report.failures] == ["refund", "record"]
    assert "Decimal('160')" in report.failures[0].problem


def test_provider_that_honours_keys_completes_everywhere_among_concurrent_reads(shop):
    shop.honours_keys = True

    @tool(side_effect=False)
    async def look(n: int) -> int:
        return n

    script = [[call("look", n=1), call("look", n=2), REFUND]]
    found = statuses(shop.crash([look, shop.refund_tool(retry_safe=True)], script))
    assert set(found.values()) == {"completed"}
    assert {"before read look", "after read look #2", "after tool refund"} <= found.keys()


def test_operator_who_asks_the_provider_completes_every_point(shop):
    async def operator(question):
        receipt = shop.gateway.find(question.idempotency_key)
        return {"decision": "done", "result": receipt} if receipt else "retry"

    report = shop.crash([shop.refund_tool()], answer=operator)
    assert {point.result.calls[0].result for point in report.points} == {"RF-1"}
    assert sum(bool(point.answered) for point in report.points) == 4


def test_run_inside_a_tool_is_crashed_too(shop, tmp_path):
    inner, blank = tmp_path / "inner", tmp_path / "blank.db"
    Journal(blank).close()

    @tool(side_effect=False)
    async def delegate() -> str:
        model, tools = ScriptedModel([REFUND, "refunded"]), [shop.refund_tool(retry_safe=True, **BY_ORDER)]
        journal = inner.read_text()
        return (await run_durable(run_id="inner", journal=journal, model=model, tools=tools, prompt="Go.")).output

    def reset():
        shop.path.write_text("")
        inner.write_text(str(shutil.copy(blank, tmp_path / f"{time.monotonic_ns()}.db")))

    report = shop.crash([delegate], [call("delegate")], reset=reset, raise_on_failure=False)
    assert [point.name for point in report.failures] == ["after tool refund", "before commit record"]
    assert "after model call #4" in statuses(report)


def sub_agent(tools, *script):
    return Agent(name="clerk", model=ScriptedModel([*script, "refunded"]), tools=tools).as_tool()


ASK_CLERK = [call("clerk", prompt="Refund A.")]


def test_sub_agent_is_crashed_in_its_own_calls_and_points_after_its_approval_are_reached(shop):
    report = shop.crash([sub_agent([shop.refund_tool(needs_approval=True)], REFUND)], ASK_CLERK, answer="approve")
    found = statuses(report)
    assert all(
        question.run_id.startswith("crash-test~clerk.") for point in report.points for question in point.answered
    )
    assert {len(point.answered) for point in report.points} == {1}
    assert found["after commit pause"] == found["after model call #4"] == "completed"
    assert found["before tool refund"] == found["after tool refund"] == "blocked"
    assert list(found.values()).count("blocked") == 4


def test_check_that_is_blind_to_an_effect_below_the_run_is_refused(shop, tmp_path):
    @tool(side_effect=False)
    async def guarded() -> None:
        await run_tool(shop.refund_tool(), {"order_id": "A", "amount": 80}, run_id="r", journal=tmp_path / "inner.db")

    for tools, script in ([sub_agent([shop.refund_tool()], REFUND)], ASK_CLERK), ([guarded], [call("guarded")]):
        with pytest.raises(CrashTestError, match="would not notice if the effect of refund were lost"):
            shop.crash(tools, script, check=lambda point: shop.gateway.total <= 80)


def waiting_refund(shop, wait):
    def refund(order_id: str, amount: int, ctx: ToolContext):
        shop.gateway.post(order_id, amount, ctx.idempotency_key)
        return wait

    return refund


def test_settling_time_is_skipped_and_a_delivered_result_beats_its_deadline(shop):
    wait = WaitFor("bank", timedelta(days=3))

    def recover(args, ctx):
        return Done(wait) if shop.gateway.find(ctx.idempotency_key) else NotDone()

    refund = tool(waiting_refund(shop, wait), recover=recover, settle=60)
    report = shop.crash([refund], deliver={"bank": "settled"}, timeout=20)
    assert set(statuses(report).values()) == {"completed"}
    assert "after commit pause" in statuses(report)
    assert {point.result.calls[0].result for point in report.points} == {"settled"}


def rehearsed(shop, tools, script, **settings):
    """How the run ends with no crash."""
    seen = []
    with pytest.raises(CrashTestError, match="check fails even with no crash"):
        shop.crash(tools, script, check=lambda point: seen.append(point) or False, **settings)
    assert shop.gateway.total == 80
    return seen[0].result


def test_days_pass_at_once_and_a_result_that_never_comes_misses_its_deadline(shop):
    def cool_off():
        return WaitUntil(timedelta(days=14), "cooled")

    tools = [cool_off, waiting_refund(shop, WaitFor("bank", timedelta(days=3)))]
    assert categories(rehearsed(shop, tools, [call("cool_off"), REFUND], deliver=lambda wait: None)) == [
        "ok",
        "unknown",
    ]


def test_result_reaches_a_sub_agent(shop):
    waits, clerk = [], sub_agent([waiting_refund(shop, WaitFor("bank"))], REFUND)
    assert rehearsed(shop, [clerk], ASK_CLERK, deliver=lambda wait: waits.append(wait) or "settled").output == "done"
    assert [(wait.tool, wait.name) for wait in waits] == [("refund", "bank")]


def test_wait_that_cannot_end_is_refused(shop):
    with pytest.raises(CrashTestError, match=r"waits for 'bank' without end.*Pass deliver="):
        shop.crash([waiting_refund(shop, WaitFor("bank"))], deliver={"bnak": 1})
    with pytest.raises(CrashTestError, match="Leave skip_waits on"):
        shop.crash([waiting_refund(shop, WaitUntil(timedelta(days=1)))], skip_waits=False)


def test_real_sdk_reaches_a_server_in_the_test_and_only_unrecorded_replies_are_asked_again():
    asked = {}

    def check(point):
        asked[point.name] = len(provider.requests)

    with Provider(says("done")) as provider:
        agent = Agent(model=OpenAIChat("m", base_url=provider.url))
        crash_everywhere(agent, prompt="Hi.", reset=provider.requests.clear, check=check)
    assert [name for name in asked if asked[name] != 1] == ["after model call", "before commit complete"]
    assert max(asked.values()) == 2


@pytest.mark.anyio
async def test_async_check_that_returns_false_fails_inside_a_running_loop(shop, capsys):
    async def check(point):
        return point.name != "after model call"

    report = shop.crash([], [], check=check, raise_on_failure=False, progress=False)
    assert [(point.name, point.problem) for point in report.failures] == [
        ("after model call", "The check returned False.")
    ]
    assert capsys.readouterr().err == ""


def test_point_that_a_changing_run_misses_is_not_counted_as_passed(shop):
    runs = []

    @tool(side_effect=False)
    def flaky(ctx: ToolContext) -> str:
        if len(runs) == 1 and ctx.attempt == 1:
            raise TransientError("busy")
        return "fine"

    report = shop.crash([flaky], [call("flaky")], reset=lambda: runs.append(1), check=lambda point: point.completed)
    missed = [point.name for point in report.points if not point.reached]
    assert "before read flaky #2" in missed
    assert report.summary.endswith(f"{len(missed)} not reached")


def test_resume_that_fails_is_a_failure(shop):
    def script(request):
        if shop.path.read_text():
            raise KeyError("asked twice")
        shop.path.write_text("asked")
        return "done"

    agent = Agent(model=ScriptedModel(script))
    with pytest.raises(CrashTestError, match=r"error +after model call\n.*\n +KeyError: 'asked twice'"):
        crash_everywhere(agent, prompt="Hi.", reset=lambda: shop.path.write_text(""), check=lambda point: True)


def test_world_kept_in_memory_is_refused(shop):
    gateway = Gateway()
    with pytest.raises(CrashTestError, match=r"(?s)fails even with no crash.*in memory is lost"):
        shop.crash([gateway.refund_tool()], check=lambda point: gateway.total == 80)
    with pytest.raises(CrashTestError, match=r"would not notice if the effect of refund were lost"):
        shop.crash([gateway.refund_tool()], check=lambda point: gateway.total <= 80)


def test_unanswered_approval_is_refused(shop):
    with pytest.raises(CrashTestError, match='Pass answer="approve"'):
        shop.crash([shop.refund_tool(needs_approval=True)])


def test_hung_tool_is_killed_and_named(shop):
    def hang():
        shop.path.write_text(str(os.getpid()))
        time.sleep(600)

    with pytest.raises(CrashTestError, match=r"within 2 s. The last boundary it passed: before tool hang"):
        shop.crash([hang], [call("hang")], timeout=2)
    with pytest.raises(ProcessLookupError):
        os.kill(int(shop.path.read_text()), 0)


def test_tool_that_ends_its_process_is_named(shop):
    def leave():
        os._exit(3)

    with pytest.raises(CrashTestError, match=r"status 3. The last boundary it passed: before tool leave"):
        shop.crash([leave], [call("leave")])


def test_endless_retrying_ends(shop):
    def fail():
        raise TimeoutError

    with pytest.raises(CrashTestError, match="fail was answered 10 times"):
        shop.crash([fail], [call("fail")], answer="retry")


@pytest.mark.parametrize(
    "bad", [{"answer": "yes"}, {"deliver": "yes"}, {"check": None}, {"reset": 1}, {"timeout": 0}, {"journal": "a.db"}]
)
def test_bad_option_is_named(shop, bad):
    with pytest.raises(InvalidInputError, match=next(iter(bad))):
        shop.crash([], **bad)


def test_tool_is_called_directly_with_a_context():
    gateway = Gateway(honours_keys=True)
    refund, context = gateway.refund_tool(), tool_context(tenant="acme")
    assert [refund("A", 80, ctx) for ctx in (context, context, tool_context())] == ["RF-1", "RF-1", "RF-2"]
    assert (context.tenant, context.attempt) == ("acme", 1)


def test_backoff_is_skipped_only_inside_the_block(journal):
    def busy(seconds):
        @tool(side_effect=False, retry=Retry(initial=seconds, max_delay=3600, jitter=False))
        def look():
            raise TransientError("busy")

        return [look]

    with skip_backoff() as waits:
        assert categories(run(journal, busy(600), call("look"))) == ["transient"]
    run(journal, busy(0.001), call("look"), run_id="later")
    assert waits == [600, 1200]
