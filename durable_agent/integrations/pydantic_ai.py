"""The guarantee for the tools of a Pydantic AI agent."""

import json
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

from pydantic_core import SchemaValidator

try:
    from pydantic_ai import RunContext
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
    from pydantic_ai.messages import ToolCallPart, ToolReturn
    from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset
except ImportError as error:
    raise ImportError("This guard needs Pydantic AI: pip install 'durable-agent[pydantic-ai]'") from error

from durable_agent import forms
from durable_agent.errors import NotAppliedError, ToolTimeout
from durable_agent.integrations.guard import ForeignCall, Guard, GuardKeywords, guarded_call
from durable_agent.integrations.guard_arguments import ForeignParameters, Json, Validator
from durable_agent.tools.arguments import read_arguments
from durable_agent.tools.defaults import digest

__all__ = ["GuardCapability", "guarded_call"]

_asked: ContextVar[ToolCallPart] = ContextVar("asked")


class GuardCapability(AbstractCapability[Any]):
    """For `Agent(capabilities=[...])`. Functions given as `work_id` and `tenant` get the `RunContext`."""

    def __init__(self, **keywords: Unpack[GuardKeywords]) -> None:
        self._guard = Guard(keywords)

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _GuardedToolset(toolset, self._guard)

    async def wrap_tool_execute(self, ctx: RunContext[Any], *, call: ToolCallPart, **rest: Any) -> Any:
        # Only this hook sees what the model sent. But it encloses the error hooks, which can turn a failure into
        # a result, so the guard itself wraps the toolset.
        token = _asked.set(call)
        try:
            return await rest["handler"](rest["args"])
        finally:
            _asked.reset(token)


@dataclass
class _Witness:
    """A tool's validator, which notes what it makes: a generated value cannot be made again to compare with."""

    validator: Any
    made: set[tuple[str, str, str]] = field(default_factory=set)

    def validate_json(self, input: Any, **options: Any) -> Any:
        return self._noted(_meaning(input), self.validator.validate_json(input, **options))

    def validate_python(self, input: Any, **options: Any) -> Any:
        return self._noted(_meaning(input), self.validator.validate_python(input, **options))

    def _noted(self, meaning: str, values: Json) -> Json:
        self.made.update((meaning, name, digest(value)) for name, value in values.items())
        return values

    def changed(self, ready: Json, fresh: Json, sent: Any) -> set[str]:
        meaning = _meaning(sent)
        self._noted(meaning, fresh)  # An object that a validator looks up may since have been changed by another call.
        return (fresh.keys() ^ ready.keys()) | {n for n in ready if (meaning, n, digest(ready[n])) not in self.made}


def _meaning(sent: Any) -> str:
    return forms.exact(json.loads(read_arguments(sent)[0]))


@dataclass
class _GuardedToolset(WrapperToolset[Any]):
    guard: Guard

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        leaves: list[AbstractToolset[Any]] = []
        self.apply(leaves.append)
        fixed = [leaf for leaf in leaves if isinstance(leaf, FunctionToolset)]
        if len(fixed) == len(leaves):  # Any other kind may have more tools later.
            self.guard.check_names({*tools, *(name for leaf in fixed for name in leaf.tools)})
        return {name: _witnessed(tool) if self.guard.covers(name) else tool for name, tool in tools.items()}

    async def call_tool(self, name: str, tool_args: Json, ctx: RunContext[Any], tool: ToolsetTool[Any]) -> Any:
        if not self.guard.covers(name):
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        witness = tool.args_validator if isinstance(tool.args_validator, _Witness) else _Witness(tool.args_validator)
        tool = replace(tool, args_validator=witness.validator)
        schema, core = tool.tool_def.parameters_json_schema, _core_schema(witness.validator)

        def validate(text: str) -> Any:
            return witness.validator.validate_json(text, context=ctx.validation_context)

        async def invoke(other: Json | None) -> Any:
            args = tool_args if other is None else validate(json.dumps(other))
            try:
                return await self.wrapped.call_tool(name, args, ctx, tool)
            except ModelRetry as retry:
                if isinstance(retry.__context__, TimeoutError):  # How the framework reports its own deadline.
                    raise ToolTimeout("The attempt timed out.") from retry
                raise

        asked = _asked.get().args
        parameters = ForeignParameters(schema, lambda text: _as_shown(validate(text), core), core)
        call = ForeignCall(name, parameters, _unwrapped(asked, schema, validate), ctx, invoke)
        call.changed = lambda text: witness.changed(tool_args, validate(text), asked)
        call.record = lambda value: value.return_value if isinstance(value, ToolReturn) else value
        call.signals = (ApprovalRequired, CallDeferred, ModelRetry, ToolFailed)
        call.defaults = {"errors": {ApprovalRequired: NotAppliedError}}
        reply = await self.guard.run(call)
        if reply.failed:
            raise ToolFailed(reply.value)
        return reply.value


def _witnessed(tool: ToolsetTool[Any]) -> ToolsetTool[Any]:
    """A validator that accepts anything generates nothing, and the framework knows an MCP tool by it."""
    core = _core_schema(tool.args_validator)
    return tool if core and core["type"] == "any" else replace(tool, args_validator=_Witness(tool.args_validator))


def _core_schema(validator: Any) -> Any:
    """None for a validator of the user's own. The framework may wrap pydantic's, and so does a plugin like Logfire."""
    for wrapper in ("validator", "_schema_validator"):
        validator = getattr(validator, wrapper, validator)
    return validator.__reduce__()[1][0] if isinstance(validator, SchemaValidator) else None


def _unwrapped(args: Any, schema: Json, validate: Validator) -> Any:
    """The fields of a tool's only parameter are also accepted inside an object with that parameter's name."""
    sent = json.loads(read_arguments(args)[0])
    if len(sent) == 1 and sent.keys().isdisjoint(schema.get("properties", ())):
        [inner] = sent.values()
        with suppress(Exception):
            if isinstance(inner, dict) and validate(json.dumps(inner)).keys() == sent.keys():
                return inner
    return args


def _as_shown(values: Json, core: Any) -> Any:
    """The model sees the fields of a tool's only parameter as the arguments, and a wrapper puts them under its name."""
    outer = core["schema"] if core and core["type"] == "definitions" else core
    return next(iter(values.values())) if outer and outer["type"] == "function-wrap" and len(values) == 1 else values
