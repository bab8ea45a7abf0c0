"""Reports runs as OpenTelemetry spans and metrics, following the GenAI semantic conventions."""

import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

try:
    from opentelemetry import context, metrics, trace
except ImportError as error:
    raise ImportError("Telemetry needs OpenTelemetry: pip install 'durable-agent[otel]'") from error

from durable_agent import credentials, transcript
from durable_agent.checks import require
from durable_agent.engine import observing
from durable_agent.engine.observing import End
from durable_agent.engine.setting import Setting
from durable_agent.entries import CallEntry, Outcome
from durable_agent.errors import RunCancelledError, RunPausedError
from durable_agent.journal.transitions.calls import Ruling
from durable_agent.journal.transitions.runs import Claim, RunSpec
from durable_agent.models.attempts import ProviderModel
from durable_agent.models.named import NamedModel
from durable_agent.models.protocol import Model, ModelRequest, Reply
from durable_agent.records import CallRef, Message
from durable_agent.text import storable, to_json
from durable_agent.tools.arguments import read_arguments
from durable_agent.tools.context import Done, NotDone

__all__ = ["instrument", "uninstrument"]

# Names are spelled out: the package of conventions has these only in a private module, marked as moved.
_OPERATION, _TOOL = "gen_ai.operation.name", "gen_ai.tool.name"
_AGENT, _WORKFLOW = "gen_ai.agent.name", "gen_ai.workflow.name"
_SECONDS = [0.01 * 2**n for n in range(14)]
_TOKENS = [4**n for n in range(14)]

_Attributes = dict[str, Any]


def instrument(
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
    content: bool = False,
) -> None:
    """Start reporting spans and metrics for every run in this process. A second call replaces the first.

    Args:
        tracer_provider: The provider for spans. The default is OpenTelemetry's global one.
        meter_provider: The provider for metrics. The default is OpenTelemetry's global one.
        content: True to also record prompts, replies, and the arguments and results of tools.
    """
    # The string "false" from an environment variable is truthy, and would export every customer's words.
    require(isinstance(content, bool), "content", "True or False", content)
    scope = "durable_agent", version("durable-agent")
    observing.observer = _Telemetry(
        trace.get_tracer(*scope, tracer_provider), metrics.get_meter(*scope, meter_provider), content
    )


def uninstrument() -> None:
    """Stop reporting. Spans that are open still end."""
    observing.observer = None


class _Telemetry:
    """The implementation of the engine's `Observer` that `instrument` installs."""

    def __init__(self, tracer: trace.Tracer, meter: metrics.Meter, content: bool) -> None:
        self._tracer, self._content = tracer, content
        self._duration = meter.create_histogram(
            "gen_ai.client.operation.duration",
            "s",
            "GenAI operation duration.",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            "{token}",
            "Number of input and output tokens used.",
            explicit_bucket_boundaries_advisory=_TOKENS,
        )
        self._runs = meter.create_counter("durable_agent.runs", "{run}", "Executions and replays, by outcome.")
        self._duplicates = meter.create_counter("durable_agent.duplicates", "{call}", "Duplicates not executed.")
        self._doubts = meter.create_counter("durable_agent.doubts", "{attempt}", "Effects met with unknown outcome.")

    def run(self, agent: str | None, model: Model | None, setting: Setting, claim: Claim) -> End:
        is_workflow = bool(agent and not model)  # The only other run with no model is a lone call, which has no name.
        labels = _run_labels(agent, is_workflow) | _model(model)
        details = {
            "durable_agent.resumed": setting.tenure.epoch > 1,
            "durable_agent.forked_from.run_id": claim.forked_from,
            "durable_agent.forked_from.seq": claim.forked_at or None,
            "durable_agent.replayed_steps": sum(
                entry.kind == "model" or bool(entry.kind == "tool" and entry.step and entry.category)
                for entry in claim.entries
            ),
        }
        end = self._begin(agent, labels, _place(setting) | details)

        def finish(result: Any) -> None:
            trace.get_current_span().set_attribute("durable_agent.outcome", _outcome(result))
            end(result)
            self._count_run(labels, _outcome(result))

        return finish

    def replayed(self, spec: RunSpec) -> None:
        details = {"durable_agent.outcome": "replayed", **_ids(spec.run_id, spec.thread_id, spec.tenant)}
        labels = _run_labels(spec.agent, spec.is_workflow)
        self._mark_replay(labels[_OPERATION], spec.agent, labels | details)
        self._count_run(labels, "replayed")

    def chat(self, setting: Setting, model: Model, request: ModelRequest) -> End:
        labels = _given({_OPERATION: "chat", **_model(model), "durable_agent.trial": observing.in_replay.get() or None})
        details = _place(setting) | {"durable_agent.step": request.step}
        content = _Content(setting)
        if self._content:
            details["gen_ai.input.messages"] = content.json([content.message(each) for each in request.messages])

        def describe(reply: Reply) -> _Attributes:
            found = _given({"gen_ai.response.model": reply.model})
            if usage := reply.usage:
                for kind, count in (("input", usage.input_tokens), ("output", usage.output_tokens)):
                    self._tokens.record(count, labels | {"gen_ai.token.type": kind})
                    found[f"gen_ai.usage.{kind}_tokens"] = count
                found["gen_ai.usage.cache_read.input_tokens"] = usage.cached_tokens
            if self._content:
                parts = _text(reply.text) + [content.call(call.id, call.name, call.arguments) for call in reply.calls]
                reason = "tool_call" if reply.calls else "stop"
                found["gen_ai.output.messages"] = content.json(
                    [{"role": "assistant", "parts": parts, "finish_reason": reason}]
                )
            return found

        return self._begin(labels.get("gen_ai.request.model"), labels, details, describe, trace.SpanKind.CLIENT)

    def attempt(self, setting: Setting, ruling: Ruling) -> End:
        details = _place(setting, ruling.call) | {
            "durable_agent.attempt": ruling.call.attempts,
            "durable_agent.side_effect": ruling.effect is not None,
            "durable_agent.edited": ruling.call.proposed is not None or None,
        }
        content = _Content(setting)
        if self._content and ruling.subject:
            subject = ruling.subject
            details["gen_ai.tool.call.arguments"] = content.arguments(subject.tool, subject.args, subject.secrets)

        def describe(outcome: Outcome) -> _Attributes:
            return (
                {"gen_ai.tool.call.result": credentials.remove(outcome.content, content.secrets)}
                if self._content
                else {}
            )

        return self._begin(ruling.call.tool, {_OPERATION: "execute_tool", _TOOL: ruling.call.tool}, details, describe)

    def recover(self, setting: Setting, ruling: Ruling) -> End:
        def describe(answer: Any) -> _Attributes:
            known = "done" if isinstance(answer, Done) else "not-done" if isinstance(answer, NotDone) else "unknown"
            return {"durable_agent.outcome": known}

        labels = {_OPERATION: "recover", _TOOL: ruling.call.tool}
        return self._begin(ruling.call.tool, labels, _place(setting, ruling.call), describe)

    def duplicate(self, setting: Setting, call: CallEntry, original: CallRef) -> None:
        self._duplicates.add(1, {_TOOL: call.tool})
        source = {"durable_agent.duplicate_of.run_id": original.run_id, "durable_agent.duplicate_of.seq": original.seq}
        self._mark_replay("execute_tool", call.tool, {_TOOL: call.tool, **_place(setting, call), **source})

    def doubt(self, setting: Setting, ruling: Ruling) -> None:
        self._doubts.add(1, {_TOOL: ruling.call.tool})
        attributes = {_TOOL: ruling.call.tool, "durable_agent.seq": ruling.call.seq}
        trace.get_current_span().add_event("durable_agent.doubt", _given(attributes))

    def messages(self, count: int) -> None:
        trace.get_current_span().add_event("durable_agent.messages", {"durable_agent.count": count})

    def _count_run(self, labels: _Attributes, outcome: str) -> None:
        names = {name: labels.get(name) for name in (_AGENT, _WORKFLOW)}
        self._runs.add(1, _given(names | {"durable_agent.outcome": outcome}))

    def _mark_replay(self, operation: str, name: str | None, details: _Attributes) -> None:
        """Emit an empty span for a result from the journal. Nothing ran, so no duration or token is counted."""
        attributes = _given({_OPERATION: operation, **details, "durable_agent.replayed": True})
        self._tracer.start_span(_title(operation, name), attributes=attributes).end()

    def _begin(
        self,
        name: str | None,
        labels: _Attributes,
        details: _Attributes,
        describe: Callable[[Any], _Attributes] = lambda result: {},
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
    ) -> End:
        """Start a span, and return the function that ends it with a result or an exception.

        `labels` go on the duration metric too, so they must have few distinct values. `details` go on the span alone.
        `describe` returns the attributes to add for a successful result.
        """
        attributes = _given({**labels, **details, "durable_agent.replayed": False})
        span = self._tracer.start_span(_title(labels[_OPERATION], name), kind=kind, attributes=attributes)
        began, token = time.perf_counter(), context.attach(trace.set_span_in_context(span))

        def end(result: Any) -> None:
            try:
                # Only the type is recorded, since a message or traceback quotes arguments, URLs and credentials.
                fault = {"error.type": type(result).__name__} if _outcome(result) == "failed" else {}
                self._duration.record(time.perf_counter() - began, _given(labels | fault))
                if fault:
                    span.set_attributes(fault)
                    span.set_status(trace.StatusCode.ERROR)
                elif not isinstance(result, BaseException):
                    span.set_attributes(describe(result))
            finally:
                context.detach(token)
                span.end()

        return end


def _outcome(result: Any) -> str:
    if isinstance(result, RunPausedError):
        return "paused"
    if isinstance(result, RunCancelledError):
        return "cancelled"
    if isinstance(result, Exception):
        return "failed"
    return "interrupted" if isinstance(result, BaseException) else "completed"


def _run_labels(name: str | None, is_workflow: bool) -> _Attributes:
    return (
        {_OPERATION: "invoke_workflow", _WORKFLOW: name} if is_workflow else {_OPERATION: "invoke_agent", _AGENT: name}
    )


def _model(model: Model | None) -> _Attributes:
    if model is None:
        return {}
    model = model.chosen() if isinstance(model, NamedModel) else model
    if isinstance(model, ProviderModel):
        return {"gen_ai.provider.name": model.system, "gen_ai.request.model": model.name}
    return {"gen_ai.provider.name": type(model).__name__}


def _ids(run_id: str, thread_id: str | None, tenant: str | None) -> _Attributes:
    return {"durable_agent.run_id": run_id, "gen_ai.conversation.id": thread_id, "durable_agent.tenant": tenant}


def _place(setting: Setting, call: CallEntry | None = None) -> _Attributes:
    found = _ids(setting.tenure.run_id, setting.thread_id, setting.tenant)
    if call:
        found |= {"durable_agent.seq": call.seq, "gen_ai.tool.call.id": call.call_id, "gen_ai.tool.type": "function"}
        found["durable_agent.step_name"] = call.step
    return found


def _title(operation: str, name: str | None) -> str:
    return f"{operation} {name}" if name else operation


def _given(attributes: _Attributes) -> _Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


class _Content:
    """The formatter of the messages and arguments that one span records.

    A secret argument is removed from them, also wherever else its value appears.
    """

    def __init__(self, setting: Setting) -> None:
        self._tools = setting.tools
        self.secrets: list[str] = []

    def json(self, value: Any) -> str:
        return storable(to_json(credentials.remove(value, self.secrets)))

    def message(self, message: Message) -> _Attributes:
        content = message.get("content")
        if message["role"] == "tool":
            parts = [{"type": "tool_call_response", "id": message["tool_call_id"], "response": content}]
        # An image or a file is recorded only by its kind, since its bytes would swamp a trace.
        elif isinstance(content, list):
            parts = [found for part in content for found in _text(part.get("text")) or [{"type": part["type"]}]]
        else:
            parts = _text(content)
        for call in message.get("tool_calls") or ():
            parts.append(self.call(call["id"], call["function"]["name"], call["function"]["arguments"]))
        return {"role": message["role"], "parts": parts}

    def call(self, call_id: str | None, name: str, arguments: Any) -> _Attributes:
        return {"type": "tool_call", "id": call_id, "name": name, "arguments": self.arguments(name, arguments)}

    def arguments(self, name: str, sent: Any, recorded: str | None = None) -> str:
        tool, (text, problem) = self._tools.get(name), read_arguments(sent)
        if problem:
            return credentials.REDACTED if tool and tool.secrecy.has_secrets else credentials.redact(str(sent))
        declared = recorded or (tool.secrecy.declared(text) if tool else None)
        self.secrets += transcript.shown(text, declared)[1]
        return transcript.quoted(text, declared)


def _text(text: str | None) -> list[_Attributes]:
    return [{"type": "text", "content": text}] if text else []
