"""The guard for the tools of a LangChain agent or a LangGraph `ToolNode`. `guard.py` explains how guards work."""

import functools
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Unpack

from pydantic import BaseModel, create_model

try:
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
    from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolMessage, convert_to_messages
    from langchain_core.runnables import RunnableConfig
    from langchain_core.tools import BaseTool, Tool
    from langgraph.errors import GraphBubbleUp
    from langgraph.prebuilt.tool_node import ToolCallRequest
    from langgraph.runtime import RunControl, get_runtime
    from langgraph.types import Command, Send
except ImportError as error:
    raise ImportError("This guard needs LangChain: pip install 'durable-agent[langchain]'") from error

from durable_agent import forms
from durable_agent.engine.runtime.threads import block_on
from durable_agent.errors import InvalidInputError, TransientError
from durable_agent.integrations.guard import ForeignCall, Guard, GuardKeywords, escaping_as, guarded_call
from durable_agent.integrations.guard_arguments import ForeignParameters, Json
from durable_agent.integrations.guard_history import History, Turn
from durable_agent.integrations.guard_replay import Execution
from durable_agent.tools.waits import WAITS

__all__ = ["GuardMiddleware", "ToolErrorMessage", "guarded_call"]

Answer = ToolMessage | Command[Any]
_KIND = "langchain"
"""The key that marks a recorded answer as more than a message's content. Its value says what to rebuild."""


class ToolErrorMessage(Exception):
    """A tool ran, and LangChain turned its failure into an error message.

    This leaves the effect in doubt. If such a failure means that nothing happened, say so in the tool's options, with
    `"errors": {ToolErrorMessage: PermanentError}`.
    """


class _Invoke(Execution):
    has_known_end = False
    """True if the guard is an agent's middleware and sees the model's replies. The wrapper of a `ToolNode` does not."""


class GuardMiddleware(AgentMiddleware[Any, Any]):
    """LangChain middleware that journals an agent's tool calls, so that a side effect runs at most once.

    Put it last in `middleware`. For a LangGraph `ToolNode`, pass its `wrap_tool_call` and `awrap_tool_call` instead.
    When a call needs a person, the agent's `invoke` raises `RunPausedError`. Answer the question and invoke it again.

    Args:
        journal: A `Journal`, or the path or URL of one.
        work_id: The id of one request, which must be the same after a crash, or a function of the `ToolRuntime` that
            returns it. By default the guard uses the config's `thread_id`, and tells requests apart by the user's
            messages.
        tenant: The tenant, or a function of the `ToolRuntime` that returns it.
        options: The options of `tool()`, by tool name. Every tool is guarded unless it has `{"side_effect": False}`.
    """

    def __init__(self, **keywords: Unpack[GuardKeywords]) -> None:
        self._has_turns = "work_id" not in keywords
        keywords.setdefault("work_id", _thread_of)
        self._guard = Guard(keywords)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], ModelResponse[Any]]) -> Any:
        """Call the model, and record the end of the user's request if the reply is the final answer."""
        response = handler(request)
        if self._ends_turn(response):
            block_on(self._guard.end_turn(_execution()))
        return response

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[Any], Awaitable[ModelResponse[Any]]]
    ) -> Any:
        """Do the same as `wrap_model_call` for an async agent."""
        response = await handler(request)
        if self._ends_turn(response):
            await self._guard.end_turn(_execution())
        return response

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Answer]) -> Answer:
        """Execute or replay a tool call through the journal. A read goes straight to `handler`."""

        def invoke(other: Json | None) -> Any:
            waits: list[object] = []
            answer = handler(_prepared(request, other, waits))
            return waits[0] if waits else answer

        answer = block_on(self._run(request, invoke)) if self._covers(request) else handler(request)
        if self._returns_directly(request):
            block_on(self._guard.end_turn(_execution()))
        return answer

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Answer]]
    ) -> Answer:
        """Do the same as `wrap_tool_call` for an async agent."""

        async def invoke(other: Json | None) -> Any:
            waits: list[object] = []
            answer = await handler(_prepared(request, other, waits))
            return waits[0] if waits else answer

        answer = await (self._run(request, invoke) if self._covers(request) else handler(request))
        if self._returns_directly(request):
            await self._guard.end_turn(_execution())
        return answer

    def _ends_turn(self, response: ModelResponse[Any]) -> bool:
        if not self._has_turns:
            return False
        _execution().has_known_end = True
        goes_on = any(isinstance(message, AIMessage) and message.tool_calls for message in response.result)
        return response.structured_response is not None or not goes_on

    def _returns_directly(self, request: ToolCallRequest) -> bool:
        return self._has_turns and bool(request.tool and request.tool.return_direct)

    def _covers(self, request: ToolCallRequest) -> bool:
        if request.tool is None:  # The handler tells the model that there is no such tool.
            return False
        with escaping_as(GraphBubbleUp):
            self._guard.check_names({request.tool.name, *(tool.name for tool in request.runtime.tools)})
        return self._guard.covers(request.tool.name)

    async def _run(self, request: ToolCallRequest, invoke: Callable[[Json | None], Any]) -> Answer:
        assert request.tool
        tool, runtime, execution = request.tool, request.runtime, _execution()
        name, call_id, args = tool.name, request.tool_call["id"], request.tool_call["args"]
        # Any other exception is shown to the model under `handle_tool_errors=True`.
        with escaping_as(GraphBubbleUp):
            messages = _messages(runtime.state)
            history = _history(messages, runtime)
            history.turn = _turn(messages, execution) if self._has_turns else None
            if _takes_one_input(tool):
                history.as_recorded = _as_one_input
            function = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or type(tool)
            asked = args, call_id or "", execution, history
            call = ForeignCall(name, function, _parameters(tool), *asked, runtime, invoke)
            call.record, call.signals = lambda answer: _record(answer, call_id), (GraphBubbleUp,)
            reply = await self._guard.run(call)
        if reply.fresh or (isinstance(reply.value, dict) and _KIND in reply.value):
            answer: Answer = reply.value if reply.fresh else _restore(reply.value, call_id)
            return answer
        content = reply.value if isinstance(reply.value, str) else json.dumps(reply.value, ensure_ascii=False)
        return ToolMessage(content, name=name, tool_call_id=call_id, status="error" if reply.failed else "success")


def _execution() -> _Invoke:
    return _execution_of(get_runtime().control)


@functools.lru_cache(maxsize=4096)
def _execution_of(control: RunControl | None) -> _Invoke:
    """Return the execution that a `RunControl` belongs to.

    Each `invoke` has one control, which its subgraphs share. A control cannot be weakly referenced, so a bounded cache
    holds the executions.
    """
    return _Invoke()


def _messages(state: Any) -> list[BaseMessage]:
    found = state.get("messages") if isinstance(state, Mapping) else getattr(state, "messages", state)
    return convert_to_messages(found) if isinstance(found, list | tuple) else []


def _history(messages: list[BaseMessage], runtime: Any) -> History:
    """Return the history of the messages.

    The checkpoint's id names the current reply, because the calls of one reply run in one step of the graph.
    """
    history = History(runtime.execution_info and runtime.execution_info.checkpoint_id)
    for message in messages:
        if isinstance(message, AIMessage):
            history.replied()
            for call in message.tool_calls:
                history.asked(call["id"] or "", call["name"], call["args"])
        elif isinstance(message, ToolMessage):
            history.answered(message.tool_call_id, failed=message.status == "error")
    return history


def _thread_of(runtime: Any) -> str:
    thread_id = runtime.config.get("configurable", {}).get("thread_id")
    if thread_id is None:
        raise _cannot_tell('Pass {"configurable": {"thread_id": ...}} as the config')
    return str(thread_id)


def _turn(messages: list[BaseMessage], execution: _Invoke) -> Turn:
    said = [message for message in messages if isinstance(message, HumanMessage)]
    if not said:
        raise _cannot_tell('Keep the user\'s messages in the state, under "messages"')
    # After a crash, a checkpointer appends the same input a second time.
    words = list(dict.fromkeys(str(message.content) for message in said))
    return Turn(forms.digest(forms.exact(words)), said[-1].id, execution.has_known_end)


def _cannot_tell(remedy: str) -> InvalidInputError:
    return InvalidInputError(
        f"The guard cannot tell which work this is, so nothing was run. {remedy}, or give the guard a work_id."
    )


def _prepared(request: ToolCallRequest, args: Json | None, waits: list[object]) -> ToolCallRequest:
    """Return the request with `args`, if given, and with a copy of the tool that appends a returned wait to `waits`.

    LangChain would otherwise turn the wait into text before the guard sees it.
    """
    assert request.tool
    found = {kind: getattr(request.tool, kind, None) for kind in ("func", "coroutine")}
    watched = {kind: _watched(function, kind == "coroutine", waits) for kind, function in found.items() if function}
    call = request.tool_call if args is None else {**request.tool_call, "args": args}
    return request.override(tool=request.tool.model_copy(update=watched) if watched else request.tool, tool_call=call)


def _watched(function: Callable[..., Any], is_awaited: bool, waits: list[object]) -> Callable[..., Any]:
    def noted(value: Any) -> Any:
        if isinstance(value, WAITS):
            waits.append(value)
        return value

    async def awaited(*args: Any, **keywords: Any) -> Any:
        return noted(await function(*args, **keywords))

    def called(*args: Any, **keywords: Any) -> Any:
        return noted(function(*args, **keywords))

    return functools.update_wrapper(awaited if is_awaited else called, function)


def _takes_one_input(tool: BaseTool) -> bool:
    return isinstance(tool, Tool) and tool.args_schema is None


def _as_one_input(args: Json) -> Json:
    """Give the argument of a single-input tool one name. Models are shown either `__arg1` or `tool_input`."""
    return {"tool_input": next(iter(args.values()))} if len(args) == 1 else args


def _parameters(tool: BaseTool) -> ForeignParameters:
    """Return the tool's parameters without the injected ones, which the model does not send."""
    if _takes_one_input(tool):
        return ForeignParameters({"properties": tool.args}, _single_input)
    visible: Any = tool.tool_call_schema
    if isinstance(visible, dict):
        return ForeignParameters.of_schema(visible, tool.name)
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

    return ForeignParameters(schema, validate, injected)


def _single_input(text: str) -> Json:
    args: Json = json.loads(text)
    if len(args) != 1:
        raise ValueError("the tool takes exactly one")
    return args


def _record(answer: Any, call_id: str | None) -> Any:
    """Return a tool's answer as data for the journal, or raise if it stands for a failure."""
    if isinstance(answer, ToolMessage) and str(answer.content).startswith(("WaitFor(", "WaitUntil(", "Ask(")):
        # This kind of error leaves the call in doubt, and its words reach the person who is asked.
        raise TransientError(
            "The tool ran and returned a wait, which LangChain has turned into text. "
            "Make the tool with @tool, and not as a subclass of BaseTool, so that the guard sees the wait."
        )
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
    """Rebuild a recorded answer, addressed to the call that asks for it now."""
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
