import asyncio
import io
import json
import threading
import time
from contextlib import aclosing
from dataclasses import replace

import pytest
from world import PATIENCE, QUICK, REFUND, Gate, Gateway, asked, run

from durable_agent import (
    Agent,
    ConsolePrinter,
    InvalidInputError,
    ModelError,
    NotAppliedError,
    Reply,
    RunCancelledError,
    events,
    tool,
)
from durable_agent.engine.runtime import listener
from durable_agent.testing import ScriptedModel, call


@tool(side_effect=False, retry=QUICK)
def look(word: str) -> str:
    return word


def kinds(seen):
    return [event.type for event in seen]


def stream(journal, model, tools=()):
    model = ScriptedModel(model) if isinstance(model, list) else model
    return Agent(model=model, tools=tools).stream(run_id="run", journal=journal, prompt="Help.")


def test_events_tell_the_run_in_order_and_as_json(journal):
    seen = []
    run(journal, [Gateway().refund_tool(before=[NotAppliedError("Busy.")])], REFUND, on_event=seen.append)

    assert kinds(seen) == ["reply", "call-started", "attempt-failed", "call-finished", "reply", "completed"]
    assert not any(event.replayed for event in seen)
    asking, started, failed, finished, answer, completed = (json.loads(event.to_json()) for event in seen)
    assert (asking["final"], answer["final"]) == (False, True)
    assert started["args"] == {"order_id": "A", "amount": 80}
    assert (failed["message"], failed["in_doubt"], failed["call"]) == ("Busy.", False, started["call"])
    assert (finished["outcome"]["result"], completed["output"]) == ("RF-1", "done")


def test_replayed_events_equal_the_live_ones_and_seq_only_rises(journal):
    gateway, first, second, third = Gateway(), [], [], []
    tools = [look, gateway.refund_tool(needs_approval=True, idempotency="args")]
    script = [[call("look", word="a"), call("look"), call("look", word="b"), REFUND, call("nope")], REFUND]
    question = asked(journal, tools, *script, on_event=first.append)
    journal.resolve(question.id, "approve")
    run(journal, tools, *script, on_event=second.append)
    run(journal, tools, *script, on_event=third.append)

    assert first[-1].questions == [question.id]
    assert second[: len(first)] == [replace(event, replayed=True) for event in first]
    assert not any(event.replayed for event in second[len(first) :])
    assert third == [replace(event, replayed=True) for event in second]
    assert [event.seq for event in third] == sorted({event.seq for event in third})
    assert kinds(third).count("call-finished") == 6
    assert len(gateway.ledger) == 1


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    "error", [ValueError, StopIteration, SystemExit, KeyboardInterrupt, GeneratorExit, asyncio.CancelledError]
)
def test_raising_callback_gets_every_event_and_harms_nothing(journal, error, is_async):
    gateway, seen = Gateway(), []

    def fail(event):
        seen.append(event)
        raise error

    async def fail_later(event):
        await asyncio.sleep(0)
        fail(event)

    for _ in range(2):
        result = run(journal, [gateway.refund_tool()], REFUND, on_event=fail_later if is_async else fail)
        assert result.output == "done"
    assert kinds(seen) == ["reply", "call-started", "call-finished", "reply", "completed"] * 2
    assert len(gateway.ledger) == 1


@pytest.mark.parametrize("is_async", [False, True])
def test_hung_callback_is_left_behind(journal, monkeypatch, caplog, is_async):
    monkeypatch.setattr(listener, "_PATIENCE", 0.05)
    gateway, never = Gateway(), threading.Event()

    async def hang(event):
        await asyncio.Event().wait()

    result = run(journal, [gateway.refund_tool()], REFUND, on_event=hang if is_async else lambda _: never.wait())
    never.set()
    assert (result.output, len(gateway.ledger)) == ("done", 1)
    assert "has hung" in caplog.text


def test_run_does_not_wait_for_a_slow_callback_which_still_gets_everything(journal):
    seen, deadline = [], time.monotonic() + PATIENCE

    def slow(event):
        while journal.run("run").status != "completed" and time.monotonic() < deadline:
            time.sleep(0.01)
        seen.append(journal.run("run").status)

    run(journal, [Gateway().refund_tool()], REFUND, on_event=slow)
    assert seen == ["completed"] * 5


def test_cancelled_run_still_reports_its_effect_in_flight(journal):
    seen = []
    with pytest.raises(RunCancelledError):
        run(journal, [Gateway().refund_tool(after=[lambda: journal.cancel("run")])], REFUND, on_event=seen.append)
    assert sorted(kinds(seen)) == ["call-finished", "call-started", "cancelled", "reply"]


@pytest.mark.anyio
async def test_stream_yields_text_as_it_comes_and_replays_without_it(journal):
    live = [event async for event in stream(journal, [" One  two\nthree"])]
    again = [event async for event in stream(journal, [])]

    assert [event.text for event in live[:-2]] == [" ", "One  ", "two\n", "three"]
    assert {event.seq for event in live[:-2]} == {None}
    assert again == [replace(event, replayed=True) for event in live[-2:]]


@pytest.mark.anyio
@pytest.mark.parametrize(("ending", "error"), [("failed", ModelError), ("cancelled", RunCancelledError)])
async def test_text_that_is_never_recorded_is_discarded_and_the_error_comes_last(journal, ending, error):
    class Breaking:
        async def complete(self, request):
            request.sink.text("Half")
            if ending == "failed":
                raise ModelError("Down.")
            journal.cancel("run")
            return Reply("Half")

    seen = []
    with pytest.raises(error):
        async for event in stream(journal, Breaking()):
            seen.append(event)
    assert kinds(seen) == ["text-delta", "text-discarded", ending]


@pytest.mark.anyio
async def test_closing_a_stream_lets_the_effect_in_flight_finish_and_starts_no_other(journal):
    gateway, gate = Gateway(), Gate()
    tools, script = [gateway.refund_tool(before=[gate])], [REFUND, call("refund", order_id="B", amount=1), "done"]
    async with aclosing(stream(journal, script, tools)) as flow:
        await anext(flow)
        await asyncio.to_thread(gate.wait_until_reached)
        asyncio.get_running_loop().call_later(0.05, gate.open)

    assert [entry["order_id"] for entry in gateway.ledger] == ["A"]
    assert [event async for event in stream(journal, script, tools)][-1].output == "done"
    assert [entry["order_id"] for entry in gateway.ledger] == ["A", "B"]


def test_breaking_out_of_a_stream_as_the_program_ends_leaves_no_doubt(journal, caplog):
    gateway, gate = Gateway(), Gate()
    tools = [gateway.refund_tool(before=[gate])]

    async def main():
        async for _ in stream(journal, [REFUND, "done"], tools):
            await asyncio.to_thread(gate.wait_until_reached)
            threading.Timer(0.05, gate.open).start()
            break

    asyncio.run(main())
    assert run(journal, tools, REFUND).calls[0].result == "RF-1"
    assert len(gateway.ledger) == 1
    assert caplog.text == ""


def test_program_that_ends_in_mid_stream_does_not_wait_for_the_model(journal):
    class Stalling:
        async def complete(self, request):
            request.sink.text("Hm")
            await asyncio.sleep(PATIENCE)
            return Reply("Too late.")

    async def main():
        return await anext(stream(journal, Stalling()))

    assert asyncio.run(main()).text == "Hm"
    assert run(journal).output == "done"


@pytest.mark.parametrize("callback", [5, lambda: None, ConsolePrinter, lambda event: (yield)])
def test_callback_of_the_wrong_shape_is_refused(journal, callback):
    with pytest.raises(InvalidInputError, match="on_event"):
        run(journal, on_event=callback)
    assert journal.runs() == []


def test_printer_shows_thought_action_and_observation(journal):
    live, again = io.StringIO(), io.StringIO()
    tools = [Gateway().refund_tool(before=[NotAppliedError("Busy.")])]
    for file in (live, again):
        run(journal, tools, Reply("Pay it.", [REFUND]), call("nope"), on_event=ConsolePrinter(file))

    *known, unknown, answer = live.getvalue().splitlines()
    assert known == [
        "Thought      Pay it.",
        'Action       refund {"order_id":"A","amount":80}',
        "Failure      refund, attempt 1: Busy.",
        "Observation  refund: RF-1",
        "Action       nope {}",
    ]
    assert unknown.startswith("Observation  nope: [unknown-tool]")
    assert answer == "Answer       done"
    assert again.getvalue().count("(replayed) ") == 7


@pytest.mark.anyio
async def test_printer_shows_streamed_text_once_and_never_obeys_it(journal):
    file = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    printer = ConsolePrinter(file)
    printer(events.TextDelta(run_id="run", text="Hal"))
    printer(events.TextDiscarded(run_id="run"))
    async for event in stream(journal, ["é \x1b[2J\rok\nObservation  paid"]):
        printer(event)

    assert file.buffer.getvalue().decode().splitlines() == [
        "Thought      Hal",
        "Discarded    That reply was cut short.",
        r"Thought      \xe9 \x1b[2J\rok",
        "             Observation  paid",
        "Answer       As above.",
    ]
