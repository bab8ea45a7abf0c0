"""The guarantee for the tools of a Pydantic AI agent."""

import json
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, is_dataclass
from typing import Any, Unpack

from pydantic import BaseModel

try:
    from pydantic_ai import RunContext
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
    from pydantic_ai.messages import ToolCallPart, ToolReturn
    from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset
except ImportError as error:
    raise ImportError("This guard needs Pydantic AI: pip install 'durable-agent[pydantic-ai]'") from error

from durable_agent.errors import NotAppliedError, ToolTimeout
from durable_agent.integrations.guard import ForeignCall, Guard, GuardKeywords, guarded_call
from durable_agent.integrations.guard_arguments import Json, ModelFields, Validator
from durable_agent.tools.arguments import read_arguments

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
class _GuardedToolset(WrapperToolset[Any]):
    guard: Guard

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        leaves: list[AbstractToolset[Any]] = []
        self.apply(leaves.append)
        fixed = [leaf for leaf in leaves if isinstance(leaf, FunctionToolset)]
        if len(fixed) == len(leaves):  # Any other kind may have more tools later.
            self.guard.check_names({*tools, *(name for leaf in fixed for name in leaf.tools)})
        return tools

    async def call_tool(self, name: str, tool_args: Json, ctx: RunContext[Any], tool: ToolsetTool[Any]) -> Any:
        if not self.guard.covers(name):
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        schema = tool.tool_def.parameters_json_schema

        def validate(text: str) -> Any:
            return tool.args_validator.validate_json(text, context=ctx.validation_context)

        async def invoke(other: Json | None) -> Any:
            args = tool_args if other is None else validate(json.dumps(other))
            try:
                return await self.wrapped.call_tool(name, args, ctx, tool)
            except ModelRetry as retry:
                if isinstance(retry.__context__, TimeoutError):  # How the framework reports its own deadline.
                    raise ToolTimeout("The attempt timed out.") from retry
                raise

        sent = _unwrapped(_asked.get().args, schema, validate)
        call = ForeignCall(name, schema, sent, ctx, lambda text: _by_name(validate(text), schema, text), invoke)
        call.ready = _by_name(tool_args, schema, read_arguments(sent)[0])
        call.record = lambda value: value.return_value if isinstance(value, ToolReturn) else value
        call.signals = (ApprovalRequired, CallDeferred, ModelRetry, ToolFailed)
        call.defaults = {"errors": {ApprovalRequired: NotAppliedError}}
        reply = await self.guard.run(call)
        if reply.failed:
            raise ToolFailed(reply.value)
        return reply.value


def _unwrapped(args: Any, schema: Json, validate: Validator) -> Any:
    """The fields of a tool's only parameter are also accepted inside an object with that parameter's name."""
    sent = json.loads(read_arguments(args)[0])
    if len(sent) == 1 and sent.keys().isdisjoint(schema.get("properties", ())):
        [inner] = sent.values()
        with suppress(Exception):
            if isinstance(inner, dict) and validate(json.dumps(inner)).keys() == sent.keys():
                return inner
    return args


def _by_name(values: Json, schema: Json, sent: str) -> Json:
    """The model sees the fields of a tool's only parameter as the arguments."""
    if len(values) == 1 and values.keys().isdisjoint({*schema.get("properties", ()), *json.loads(sent)}):
        [only] = values.values()
        if isinstance(only, BaseModel):
            return ModelFields(only)
        if isinstance(only, dict):
            return only
        if is_dataclass(only):
            return {name: getattr(only, name) for name in only.__dataclass_fields__}
    return values
