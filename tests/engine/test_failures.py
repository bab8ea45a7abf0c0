"""A tool's failure is something that the model reads, not a crash."""

import asyncio
import logging
from contextlib import suppress
from types import MappingProxyType, SimpleNamespace

import anyio
import pytest
from world import BY_ORDER, QUICK, REFUND, Gate, Gateway, Listener, blocked, categories, run

from durable_agent import NotAppliedError, PermanentError, Retry, ToolCall, ToolContext, TransientError, tool
from durable_agent.testing import call

LOOKUP = call("lookup")


class HttpError(Exception):
    def __init__(self, status):
        super().__init__("GET https://user:hunter2@shop.example/orders")
        self.response = SimpleNamespace(status_code=status, headers={})


def lookup_tool(*outcomes, **options):
    """A read that raises or returns each outcome in turn, and the list of the attempts it saw."""
    attempts = []

    @tool(**{"side_effect": False, "retry": QUICK, **options})
    def lookup(ctx: ToolContext):
        outcome = outcomes[min(len(attempts), len(outcomes) - 1)]
        attempts.append(ctx.attempt)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    return lookup, attempts


def test_lookup_that_fails_twice_with_503_answers_on_its_third_attempt(journal, waits):
    lookup, attempts = lookup_tool(HttpError(503), HttpError(503), "found", retry=Retry(jitter=False))
    [outcome] = run(journal, [lookup], LOOKUP).calls
    assert (outcome.category, outcome.result, outcome.attempts, outcome.usable) == ("ok", "found", 3, True)
    assert attempts == [1, 2, 3]
    assert waits == [0.5, 1.0]


def test_waits_are_jittered_and_capped(journal, waits):
    lookup, _ = lookup_tool(HttpError(503), retry=Retry(attempts=6, initial=8, max_delay=8))
    run(journal, [lookup], LOOKUP)
    assert len(set(waits)) == 5
    assert all(0 < wait <= 8 for wait in waits)


def test_retry_after_sets_the_wait(journal, waits):
    lookup, _ = lookup_tool(TransientError("busy", retry_after=7), "found")
    assert categories(run(journal, [lookup], LOOKUP)) == ["ok"]
    assert waits == [7]


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_lookup_that_outlasts_its_deadline_three_times_is_fed_back(journal, kind):
    gate = Gate()

    def stuck():
        gate()

    async def asleep():
        await anyio.sleep_forever()

    lookup = tool(name="lookup", side_effect=False, timeout=0.02, retry=QUICK)(stuck if kind == "sync" else asleep)
    model = Listener([LOOKUP, "sorry"])
    result = run(journal, [lookup], model=model)
    gate.open()
    [outcome] = result.calls
    assert (result.output, outcome.category, outcome.attempts, outcome.usable) == ("sorry", "transient", 3, False)
    assert model.heard() == [outcome.observation]
    assert outcome.observation.startswith("[transient] ")


@pytest.mark.parametrize(
    ("outcome", "category", "tries"),
    [
        (HttpError(404), "permanent", 1),
        (HttpError(401), "permanent", 1),
        (KeyError("x"), "permanent", 1),
        (PermanentError("no"), "permanent", 1),
        (HttpError(408), "transient", 3),
        (HttpError(429), "transient", 3),
        (HttpError(500), "transient", 3),
        (ConnectionResetError(), "transient", 3),
        (TimeoutError(), "transient", 3),
        (TransientError("later"), "transient", 3),
        (NotAppliedError("later"), "transient", 3),
        (None, "empty-result", 1),
        ("", "empty-result", 1),
        ([], "empty-result", 1),
        ({}, "empty-result", 1),
    ],
    ids=repr,
)
def test_only_transient_failures_of_a_read_are_retried(journal, outcome, category, tries):
    lookup, attempts = lookup_tool(outcome)
    model = Listener([LOOKUP, "done"])
    [recorded] = run(journal, [lookup], model=model).calls
    assert (recorded.category, recorded.attempts, len(attempts)) == (category, tries, tries)
    assert model.heard()[0].startswith(f"[{category}] ")


@pytest.mark.parametrize(
    ("value", "text"), [(0, "0"), (False, "false"), ('say "hi"', 'say "hi"'), (["é"], '["é"]')], ids=repr
)
def test_strings_reach_the_model_as_they_are_and_other_results_as_json(journal, value, text):
    [outcome] = run(journal, [lookup_tool(value)[0]], LOOKUP).calls
    assert (outcome.category, outcome.result, outcome.observation) == ("ok", value, text)


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_is_empty_recognises_a_payload_that_means_nothing_found(journal, kind):
    async def no_hits(result):
        return not result["hits"]

    hook = no_hits if kind == "async" else lambda result: not result["hits"]
    lookup, _ = lookup_tool({"hits": []}, {"hits": [1]}, is_empty=hook)
    assert categories(run(journal, [lookup], LOOKUP, LOOKUP)) == ["empty-result", "ok"]


@pytest.mark.parametrize(
    ("request_", "category", "hint"),
    [
        (call("refund_everything"), "unknown-tool", "refund_everything"),
        (call("refund", order_id="A"), "malformed", "amount"),
        (call("refund", order_id="A", amount="lots"), "malformed", "amount"),
        (call("refund", order_id="A", amount=80, currency="EUR"), "malformed", "currency"),
        (call("refund", order_id="A", amount=80, ctx={}), "malformed", "ctx"),
        (ToolCall("refund", '{"order_id": "A", "amount": 8'), "malformed", "JSON"),
    ],
)
def test_bad_call_runs_nothing_and_the_model_can_correct_it(journal, request_, category, hint):
    gateway = Gateway()
    bad, good = run(journal, [gateway.refund_tool()], request_, REFUND).calls
    assert (bad.category, bad.attempts, good.category) == (category, 0, "ok")
    assert bad.observation.startswith(f"[{category}] ")
    assert hint in bad.observation
    assert len(gateway.keys) == 1


def test_model_reads_the_message_of_a_tools_own_error(journal):
    [outcome] = run(journal, [lookup_tool(PermanentError("No such order."))[0]], LOOKUP).calls
    assert outcome.observation == "[permanent] No such order."


def test_message_of_a_foreign_exception_goes_only_to_the_log(journal, caplog):
    caplog.set_level(logging.DEBUG, "durable_agent")
    result = run(journal, [lookup_tool(HttpError(404))[0]], LOOKUP)
    assert "HttpError" in result.calls[0].observation
    assert "404" in result.calls[0].observation
    assert "hunter2" not in repr(result) + repr(journal.timeline("run")) + caplog.text
    assert "HttpError: GET https://user:[redacted]@shop.example/orders" in caplog.text


@pytest.mark.parametrize("value", [None, "", [], {}], ids=repr)
def test_side_effect_that_returns_nothing_is_ok(journal, value):
    def send():
        return value

    assert categories(run(journal, [send], call("send"))) == ["ok"]


def test_request_that_never_reached_the_provider_is_retried_under_the_same_key(journal):
    gateway = Gateway()
    [outcome] = run(journal, [gateway.refund_tool(before=[NotAppliedError("down")] * 2)], REFUND).calls
    assert (outcome.category, outcome.attempts, gateway.total) == ("ok", 3, 80)
    assert len(set(gateway.keys)) == 1


def test_effect_that_never_reached_the_provider_is_fed_back_and_free_again(journal):
    gateway = Gateway()
    result = run(journal, [gateway.refund_tool(before=[NotAppliedError("down")] * 3, **BY_ORDER)], REFUND, REFUND)
    assert categories(result) == ["transient", "ok"]
    assert (gateway.total, len(gateway.keys), len(set(gateway.keys))) == (80, 4, 1)


def test_errors_option_says_what_a_librarys_exceptions_mean(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(
        before=[ConnectionRefusedError(), HttpError(402), ConnectionResetError()],
        errors={HttpError: PermanentError, ConnectionRefusedError: NotAppliedError},
    )
    blocked(journal, [refund], REFUND, REFUND)
    refused, unmapped = (entry for entry in journal.timeline("run") if entry.kind == "tool")
    assert (refused.category, refused.attempts, unmapped.status) == ("permanent", 2, "in-doubt")
    assert "hunter2" not in refused.content


class OddHeaders(Exception):
    headers = MappingProxyType({"Retry-After": ["5"]})


class Unprintable(TransientError):
    def __str__(self):
        return 402


@pytest.mark.parametrize("error", [OddHeaders(), Unprintable("")], ids=["headers", "text"])
def test_exception_that_cannot_be_read_is_still_recorded(journal, error):
    gateway = Gateway()
    journal.resolve(blocked(journal, [gateway.refund_tool(after=[error])], REFUND).id, "done")
    assert (categories(run(journal, [gateway.refund_tool()], REFUND)), gateway.total) == (["ok"], 80)


@pytest.mark.parametrize(("other", "category"), [(TimeoutError(), "transient"), (KeyError(), "permanent")])
def test_task_group_fails_for_a_passing_reason_if_all_its_tasks_did(journal, other, category):
    @tool(side_effect=False, retry=QUICK)
    def lookup():
        raise ExceptionGroup("tasks", [ConnectionError(), other])

    assert categories(run(journal, [lookup], LOOKUP)) == [category]


def test_read_that_leaves_a_task_group_open_does_not_crash_the_run(journal):
    @tool(side_effect=False)
    async def lookup():
        await anyio.create_task_group().__aenter__()

    assert categories(run(journal, [lookup], LOOKUP)) == ["permanent"]


def test_effect_that_leaves_a_cancel_scope_open_stops_the_run_before_it_can_cut_off_another(journal):
    gateway = Gateway()

    async def leave_open():
        anyio.CancelScope(deadline=anyio.current_time() + 30).__enter__()

    assert blocked(journal, [leave_open, gateway.refund_tool()], call("leave_open"), REFUND).tool == "leave_open"
    assert not gateway.ledger


def test_deadline_holds_after_an_earlier_tool_has_swallowed_a_cancellation(journal):
    async def own_timeout():
        asyncio.current_task().cancel()
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(0)

    @tool(timeout=0.05)
    async def hang():
        await asyncio.Event().wait()

    question = blocked(journal, [own_timeout, hang], call("own_timeout"), call("hang"))
    assert question.tool == "hang"


def test_deadline_of_a_finished_effect_does_not_cut_off_what_follows(journal):
    @tool(timeout=0.2)
    async def quick():
        return "sent"

    @tool(timeout=None)
    async def slow():
        await asyncio.sleep(0.3)

    assert categories(run(journal, [quick, slow], call("quick"), call("slow"))) == ["ok", "ok"]
