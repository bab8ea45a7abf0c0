"""The guarantee for the tools of a LangChain agent or a LangGraph `ToolNode`."""

import json
from collections.abc import Awaitable, Callable
from typing import Any, Unpack

from pydantic import BaseModel, create_model

try:
    from langchain.agents.middleware import AgentMiddleware
    from langchain_core.messages import BaseMessage, ToolMessage, convert_to_messages
    from langchain_core.runnables import RunnableConfig
    from langchain_core.tools import BaseTool, Tool
    from langgraph.errors import GraphBubbleUp
    from langgraph.prebuilt.tool_node import ToolCallRequest
    from langgraph.types import Command, Send
except ImportError as error:
    raise ImportError("This guard needs LangChain: pip install 'durable-agent[langchain]'") from error

from durable_agent.engine.threads import block_on
from durable_agent.integrations.guard import ForeignCall, Guard, GuardKeywords, escaping_as, guarded_call
from durable_agent.integrations.guard_arguments import ForeignParameters, Json
from durable_agent.integrations.langchain_turns import thread_of, turn_of
from durable_agent.tools.json_schema import SchemaParameters

__all__ = ["GuardMiddleware", "ToolErrorMessage", "guarded_call"]

Answer = ToolMessage | Command[Any]
_KIND = "langchain"
"""Marks a recorded answer that is more than a message's content."""


class ToolErrorMessage(Exception):
    """The tool ran, and LangChain turned its failure into an error message. Name it in `errors` if that is harmless."""


class GuardMiddleware(AgentMiddleware[Any, Any]):
    """Put it last in `middleware`. Functions given as `work_id` and `tenant` get the `ToolRuntime`."""

    def __init__(self, **keywords: Unpack[GuardKeywords]) -> None:
        turn = None if "work_id" in keywords else turn_of
        keywords.setdefault("work_id", thread_of)
        self._guard = Guard(keywords, turn)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Answer]) -> Answer:
        if not self._covers(request):
            return handler(request)
        return block_on(self._run(request, lambda other: handler(_with_args(request, other))))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Answer]]
    ) -> Answer:
        async def invoke(other: Json | None) -> Answer:
            return await handler(_with_args(request, other))

        return await (self._run(request, invoke) if self._covers(request) else handler(request))

    def _covers(self, request: ToolCallRequest) -> bool:
        if request.tool is None:  # The handler tells the model that there is no such tool.
            return False
        with escaping_as(GraphBubbleUp):
            self._guard.check_names({request.tool.name, *(tool.name for tool in request.runtime.tools)})
        return self._guard.covers(request.tool.name)

    async def _run(self, request: ToolCallRequest, invoke: Callable[[Json | None], Any]) -> Answer:
        assert request.tool
        name, call_id = request.tool.name, request.tool_call["id"]
        # Any other exception is shown to the model under `handle_tool_errors=True`.
        with escaping_as(GraphBubbleUp):
            args = request.tool_call["args"]
            if _takes_one_input(request.tool) and len(args) == 1:  # Models are shown `__arg1` or `tool_input`.
                args = {"tool_input": next(iter(args.values()))}
            call = ForeignCall(name, _parameters(request.tool), args, request.runtime, invoke)
            call.record, call.signals = lambda answer: _record(answer, call_id), (GraphBubbleUp,)
            reply = await self._guard.run(call)
        if reply.fresh or (isinstance(reply.value, dict) and _KIND in reply.value):
            answer: Answer = reply.value if reply.fresh else _restore(reply.value, call_id)
            return answer
        content = reply.value if isinstance(reply.value, str) else json.dumps(reply.value, ensure_ascii=False)
        return ToolMessage(content, name=name, tool_call_id=call_id, status="error" if reply.failed else "success")


def _with_args(request: ToolCallRequest, args: Json | None) -> ToolCallRequest:
    return request if args is None else request.override(tool_call={**request.tool_call, "args": args})


def _takes_one_input(tool: BaseTool) -> bool:
    return isinstance(tool, Tool) and tool.args_schema is None


def _parameters(tool: BaseTool) -> ForeignParameters:
    """Without the injected arguments, which the model does not send."""
    if _takes_one_input(tool):
        return ForeignParameters({"properties": tool.args}, _single_input)
    visible: Any = tool.tool_call_schema
    if isinstance(visible, dict):
        return ForeignParameters(visible, SchemaParameters(visible, tool.name, ()).validate)
    schema = {"properties": tool.args}
    if not issubclass(visible, BaseModel):
        # The schema of a pydantic 1 model does not show the empty list that a factory makes.
        made = {
            name: {"default": field.default_factory()}
            for name, field in visible.__fields__.items()
            if field.default_factory in (list, dict)
        }
        return ForeignParameters({"properties": tool.args | made}, lambda text: dict(visible.parse_raw(text)))
    # The visible model is a copy that has lost the validators and the config of the full one.
    full: Any = tool.get_input_schema()
    injected: Json = {
        name: (Any, None)
        for name, field in full.model_fields.items()
        if name not in visible.model_fields or field.annotation is RunnableConfig
    }
    # A tool with no schema gets whatever was sent.
    config: Json = {"extra": "allow"} if tool.args_schema is None else {}
    model = (
        create_model(full.__name__, __base__=full, __cls_kwargs__=config, **injected) if injected or config else full
    )

    def validate(text: str) -> Any:
        return model.model_validate({name: value for name, value in json.loads(text).items() if name not in injected})

    return ForeignParameters(schema, validate, model.__pydantic_core_schema__, injected)


def _single_input(text: str) -> Json:
    args: Json = json.loads(text)
    if len(args) != 1:
        raise ValueError("the tool takes exactly one")
    return args


def _record(answer: Any, call_id: str | None) -> Any:
    if isinstance(answer, ToolMessage) and answer.status != "error" and answer.artifact is None:
        return answer.content if isinstance(answer.content, str) else _plain(answer, call_id)
    return {_KIND: "several", "items": _plain(answer, call_id)} if isinstance(answer, list) else _plain(answer, call_id)


def _plain(value: Any, call_id: str | None) -> Any:
    if isinstance(value, ToolMessage) and value.tool_call_id == call_id:
        if value.status == "error":
            raise ToolErrorMessage(value.content)
        return {_KIND: "answer", "content": value.content, "artifact": value.artifact, "name": value.name}
    if isinstance(value, BaseMessage):
        return {_KIND: "message", **dict(value)}
    if isinstance(value, Command):
        fields = {"graph": value.graph, "update": value.update, "resume": value.resume, "goto": value.goto}
        return {_KIND: "command", **_plain(fields, call_id)}
    if isinstance(value, Send):
        return {_KIND: "send", "node": value.node, "arg": _plain(value.arg, call_id)}
    if isinstance(value, dict):
        return {key: _plain(item, call_id) for key, item in value.items()}
    return [_plain(item, call_id) for item in value] if isinstance(value, list | tuple) else value


def _restore(value: Any, call_id: str | None) -> Any:
    """The recorded answer, addressed to the call that asks now."""
    if isinstance(value, list):
        return [_restore(item, call_id) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: _restore(item, call_id) for key, item in value.items() if key != _KIND}
    match value.get(_KIND):
        case "answer":
            return ToolMessage(**fields, tool_call_id=call_id)
        case "message":
            return convert_to_messages([fields])[0]
        case "command":
            return Command(**fields)
        case "send":
            return Send(**fields)
        case "several":
            return fields["items"]
    return value | fields
