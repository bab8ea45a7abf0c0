import asyncio
import json
import logging
import subprocess
import sys
from contextlib import suppress

import pytest
import world
from opentelemetry import trace
from opentelemetry.sdk.metrics import ExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.semconv._incubating.metrics import gen_ai_metrics
from world import REFUND, Gateway, blocked

from durable_agent import (
    Agent,
    Done,
    InvalidInputError,
    ModelError,
    PermanentError,
    Reply,
    RunPausedError,
    Usage,
    Worker,
    tool,
)
from durable_agent.integrations.otel import instrument, uninstrument
from durable_agent.testing import ScriptedModel, call

pytestmark = pytest.mark.only_on("sqlite")
SECRET = "4242-4242"


class Telemetry:
    def __init__(self):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.traces = TracerProvider(shutdown_on_exit=False)
        self.traces.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.tracer = self.traces.get_tracer("app")
        self._meters = MeterProvider([self._reader], shutdown_on_exit=False)

    def on(self, **options):
        instrument(tracer_provider=self.traces, meter_provider=self._meters, **options)

    def spans(self, name=""):
        return [span for span in self._exporter.get_finished_spans() if span.name.startswith(name)]

    def points(self, name):
        metrics = self._reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        return [point for metric in metrics if metric.name == name for point in metric.data.data_points]

    def counts(self, name, by):
        return {point.attributes[by]: point.value for point in self.points(name)}

    def everything(self):
        return "".join(span.to_json() for span in self.spans()) + self._reader.get_metrics_data().to_json()


@pytest.fixture
def telemetry():
    telemetry = Telemetry()
    telemetry.on()
    yield telemetry
    uninstrument()


def paying(pay, times=1, **options):
    asks = Reply(calls=[call("pay", card=SECRET)], usage=Usage(100, 7, 40))
    model = ScriptedModel([asks] * times + [f"Paid with {SECRET}."])
    return Agent(name="cashier", model=model, tools=[tool(name="pay", idempotency="args", **options)(pay)])


def run(agent, journal, run_id="r", thread_id="chat"):
    return agent.run_sync(run_id=run_id, journal=journal, prompt=f"Pay with {SECRET}.", thread_id=thread_id)


def works(card: str):
    return f"charged {card}"


def times_out(card: str):
    raise TimeoutError(card)


def refuses(card: str):
    raise PermanentError(card)


@pytest.mark.parametrize("is_async", [False, True])
def test_spans_nest_under_the_callers_and_are_current_inside_tools(journal, telemetry, is_async):
    def pay(card: str):
        telemetry.tracer.start_span("gateway").end()

    async def pay_async(card: str):
        pay(card)

    with telemetry.tracer.start_as_current_span("request") as request:
        run(paying(pay_async if is_async else pay), journal)
        assert trace.get_current_span() is request

    names = {span.context.span_id: span.name for span in telemetry.spans()}
    assert [(span.name, names[span.parent.span_id]) for span in telemetry.spans() if span.parent] == [
        ("chat", "invoke_agent cashier"),
        ("gateway", "execute_tool pay"),
        ("execute_tool pay", "invoke_agent cashier"),
        ("chat", "invoke_agent cashier"),
        ("invoke_agent cashier", "request"),
    ]


def test_replays_and_duplicates_are_marked_and_spend_nothing(journal, telemetry):
    for _ in range(2):
        run(paying(works, times=2), journal)

    for name in ("invoke_agent", "execute_tool"):
        assert [span.attributes["durable_agent.replayed"] for span in telemetry.spans(name)] == [False, True]
    tokens = telemetry.points(gen_ai_metrics.GEN_AI_CLIENT_TOKEN_USAGE)
    assert {point.attributes["gen_ai.token.type"]: point.sum for point in tokens} == {"input": 200, "output": 14}
    durations = telemetry.points(gen_ai_metrics.GEN_AI_CLIENT_OPERATION_DURATION)
    timed = {point.attributes["gen_ai.operation.name"]: point.count for point in durations}
    assert timed == {"invoke_agent": 1, "chat": 3, "execute_tool": 1}
    assert telemetry.counts("durable_agent.duplicates", "gen_ai.tool.name") == {"pay": 1}
    assert telemetry.counts("durable_agent.runs", "durable_agent.outcome") == {"completed": 1, "replayed": 1}


def test_pause_is_no_error_and_its_resume_is_marked(journal, telemetry):
    with pytest.raises(RunPausedError) as paused:
        run(paying(times_out), journal)
    journal.resolve(paused.value.pending[0].id, "done")
    run(paying(times_out), journal)

    first, second = telemetry.spans("invoke_agent")
    names = [f"durable_agent.{name}" for name in ("outcome", "resumed", "replayed_steps")]
    assert [first.attributes[name] for name in names] == ["paused", False, 0]
    assert [second.attributes[name] for name in names] == ["completed", True, 1]
    assert first.status.is_ok
    [attempt] = telemetry.spans("execute_tool")
    assert (attempt.status.is_ok, attempt.attributes["error.type"]) == (False, "TimeoutError")
    assert telemetry.counts("durable_agent.doubts", "gen_ai.tool.name") == {"pay": 1}


@pytest.mark.parametrize("options", [{"retry_safe": True}, {"recover": lambda args, ctx: Done()}, {"recover": min}])
def test_doubt_is_counted_once_however_it_is_settled(journal, telemetry, options):
    faults = [TimeoutError()]

    def pay(card: str):
        if faults:
            raise faults.pop()

    with suppress(RunPausedError):
        run(paying(pay, **options), journal)
    assert telemetry.counts("durable_agent.doubts", "gen_ai.tool.name") == {"pay": 1}
    assert bool(telemetry.spans("recover pay")) == ("recover" in options)


def test_edit_and_message_show_in_the_spans(journal, telemetry):
    def pay(card: str):
        journal.send("run", SECRET)

    agent = paying(pay, needs_approval=True)
    with pytest.raises(RunPausedError) as raised:
        run(agent, journal, "run")
    journal.resolve(raised.value.pending[0].id, "approve", args={"card": "another"})
    run(agent, journal, "run")

    [attempt] = telemetry.spans("execute_tool pay")
    events = [(event.name, dict(event.attributes)) for span in telemetry.spans() for event in span.events]
    assert attempt.attributes["durable_agent.edited"] is True
    assert events == [("durable_agent.messages", {"durable_agent.count": 1})]


def test_no_content_is_exported_not_even_through_errors(journal, telemetry):
    failing = Agent(model=ScriptedModel([call(SECRET), ModelError(SECRET)]))
    for n, agent in enumerate([paying(works, times=2), paying(refuses), paying(times_out), failing]):
        with suppress(RunPausedError, ModelError):
            run(agent, journal, f"r{n}", f"chat{n}")
    errors = {span.attributes.get("error.type") for span in telemetry.spans()}
    assert errors == {None, "PermanentError", "TimeoutError", "ModelError"}
    assert SECRET not in telemetry.everything()


def test_content_is_exported_on_request_under_the_names_of_the_conventions(journal, telemetry):
    with pytest.raises(InvalidInputError, match="True or False"):
        telemetry.on(content="false")
    telemetry.on(content=True)
    run(paying(works), journal)

    [attempt], last = telemetry.spans("execute_tool"), telemetry.spans("chat")[-1].attributes
    assert json.loads(attempt.attributes["gen_ai.tool.call.arguments"]) == {"card": SECRET}
    assert attempt.attributes["gen_ai.tool.call.result"] == f"charged {SECRET}"
    kinds = [part["type"] for message in json.loads(last["gen_ai.input.messages"]) for part in message["parts"]]
    assert kinds == ["text", "tool_call", "tool_call_response"]
    assert json.loads(last["gen_ai.output.messages"])[0]["parts"][0]["content"] == f"Paid with {SECRET}."
    used = {name for span in telemetry.spans() for name in span.attributes if not name.startswith("durable_agent.")}
    assert used <= {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI")}


def test_chat_span_names_a_model_given_as_a_string(journal, telemetry, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "not an address")
    with pytest.raises((ModelError, InvalidInputError)):
        run(Agent(model="gpt-5"), journal)
    [span] = telemetry.spans("chat gpt-5")
    assert (span.kind, span.attributes["gen_ai.provider.name"]) == (trace.SpanKind.CLIENT, "openai")


def test_span_of_a_fork_names_its_source(journal, telemetry):
    paying(works).run_sync(run_id="r", prompt="Pay.", journal=journal)
    journal.fork("r", 3, "fork")
    paying(works).run_sync(run_id="fork", journal=journal)
    spans = [span.attributes for span in telemetry.spans("invoke_agent cashier")]
    sources = [[span.get(f"durable_agent.forked_from.{part}") for part in ("run_id", "seq")] for span in spans]
    assert sources == [[None, None], ["r", 3]]


def test_runs_of_a_worker_are_traced(journal, telemetry):
    async def main():
        async with Worker(journal, [paying(works)]) as worker:
            await (await worker.start(run_id="r", prompt="Pay.")).result()

    asyncio.run(main())
    executed = telemetry.spans("invoke_agent cashier")[0].attributes
    assert (executed["durable_agent.outcome"], executed["durable_agent.resumed"]) == ("completed", False)


class Broken(IdGenerator, ExemplarFilter):
    """Fails as a span starts, or as its duration is recorded. The SDK catches neither."""

    generate_span_id = generate_trace_id = should_sample = lambda *args, **named: 1 / 0


@pytest.mark.parametrize("when", ["start", "end"])
def test_broken_telemetry_puts_no_effect_in_doubt(journal, telemetry, caplog, when):
    if when == "start":
        instrument(tracer_provider=TracerProvider(id_generator=Broken(), shutdown_on_exit=False))
    else:
        meters = MeterProvider([InMemoryMetricReader()], exemplar_filter=Broken(), shutdown_on_exit=False)
        instrument(meter_provider=meters)
    [outcome] = run(paying(works), journal).calls
    assert (outcome.category, outcome.attempts) == ("ok", 1)
    assert "Telemetry failed in run '" in caplog.text


def test_log_names_run_and_tool_without_content_or_forged_lines(journal, caplog):
    caplog.set_level(logging.DEBUG, "durable_agent")
    run(paying(works, times=2), journal, "a\nERROR forged\x1b[2J")
    run(paying(refuses), journal, "b", "other")
    assert SECRET not in caplog.text
    assert all(message.isprintable() for message in caplog.messages)
    assert "An attempt of 'pay' in run 'b' failed: PermanentError" in caplog.messages
    assert sum("it duplicates call" in message for message in caplog.messages) == 1
    assert max(record.levelno for record in caplog.records) == logging.INFO

    with pytest.raises(RunPausedError):
        run(paying(times_out), journal, "c", "third")
    assert [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING] == [
        "An attempt of 'pay' in run 'c' failed: TimeoutError",
        "An attempt of 'pay' in run 'c' may or may not have happened",
        "Run 'c' waits for question 1 about 'pay': unknown-outcome",
    ]


def test_warning_about_a_wrong_answer_of_recover_names_the_run(journal, caplog):
    blocked(journal, [Gateway().refund_tool(after=[TimeoutError()], recover=lambda args, ctx: True)], REFUND)
    assert "recover of 'refund' in run 'run' returned a bool" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"needs_approval": lambda args, ctx: 1 / 0},
        {"idempotency_key": lambda args: 1 / 0, "idempotency_window": "run"},
        {"is_empty": lambda result: 1 / 0, "side_effect": False},
    ],
)
def test_warning_about_a_failed_hook_names_the_run(journal, caplog, options):
    with suppress(RunPausedError):
        world.run(journal, [Gateway().refund_tool(**options)], REFUND)
    [warning] = [record.getMessage() for record in caplog.records if record.exc_info]
    assert "'refund' in run 'run'" in warning


def test_opentelemetry_is_imported_only_on_request_and_its_absence_names_the_extra():
    code = """import sys, durable_agent
assert "opentelemetry" not in sys.modules
sys.modules["opentelemetry"] = None
import durable_agent.integrations.otel"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'durable-agent[otel]'" in done.stderr
