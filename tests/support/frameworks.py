"""Three agent frameworks behind one call. Each has a fake model that follows a script, under new call ids each time.

An agent takes one tool and the arguments of one reply, or a list of tools and a `Chat`. It returns what its model
heard last. `guard` holds the guard's keywords, or is None for no guard.
"""

import asyncio
import json
import os
import uuid
from itertools import takewhile

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGSMITH_TRACING_V2": "false"}


class Chat:
    """A reply is a `(tool, arguments)` pair, a list of those for parallel calls, or a function that the model runs."""

    def __init__(self, *replies, call_id=None):
        self.messages, self.heard, self._call_id = [], [], call_id
        self.then(*replies)

    def then(self, *replies):
        """The script of the next execution, which is given the history of those that ended."""
        self._replies = iter(replies)
        return self

    def next_calls(self, heard):
        self.heard += heard
        reply = next(self._replies, [])
        if callable(reply):
            reply = reply() or []
        return [(*call, self._call_id or uuid.uuid4().hex) for call in (reply if isinstance(reply, list) else [reply])]


class _OneReply(Chat):
    """It is asked for at each new input. A list of arguments asks for parallel calls."""

    def __init__(self, name, args):
        super().__init__()
        self._reply = [(name, each) for each in (args if isinstance(args, list) else [args])]

    def next_calls(self, heard):
        return super(_OneReply, self.then(*([] if heard else [self._reply]))).next_calls(heard)


def _listed(tools):
    return tools if isinstance(tools, list) else [tools]


def _chat(tools, args):
    return args if isinstance(args, Chat) else _OneReply(getattr(tools, "name", None) or tools.__name__, args)


def pydantic_agent(functions, chat, guard, capabilities=(), **settings):
    from pydantic_ai import Agent, DeferredToolRequests, Tool
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from durable_agent.integrations.pydantic_ai import GuardCapability

    def model(messages, info):
        heard = [str(part.content) for part in messages[-1].parts if hasattr(part, "tool_call_id")]
        calls = [ToolCallPart(name, json.dumps(args), id) for name, args, id in chat.next_calls(heard)]
        return ModelResponse(calls or [TextPart(heard[0] if heard else "Hello.")])

    agent = Agent(
        FunctionModel(model),
        tools=[Tool(function, **settings) for function in _listed(functions)],
        capabilities=[*capabilities, *([GuardCapability(**guard)] if guard else [])],
        output_type=[str, DeferredToolRequests],
    )
    agent.instrument = False
    return agent


def pydantic_ai(functions, args, guard, capabilities=(), **settings):
    chat = _chat(functions, args)
    agent = pydantic_agent(functions, chat, guard, capabilities, **settings)
    result = asyncio.run(agent.run("Help.", message_history=chat.messages))
    chat.messages = result.all_messages()
    return result.output


def openai_agent(tools, args, guard):
    from agents import Agent, Model, ModelResponse, Usage
    from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

    from durable_agent.integrations.openai_agents import guard_tools

    chat = _chat(tools, args)

    class Fake(Model):
        stream_response = None

        async def get_response(self, system_instructions, input, *_, **__):
            heard = [item["output"] for item in takewhile(lambda item: "output" in item, reversed(input))][::-1]
            items = [
                ResponseFunctionToolCall(type="function_call", name=name, arguments=json.dumps(each), call_id=id)
                for name, each, id in chat.next_calls(heard)
            ]
            text = ResponseOutputText(type="output_text", text=heard[-1] if heard else "Hello.", annotations=[])
            said = ResponseOutputMessage(id="m", type="message", role="assistant", status="completed", content=[text])
            usage = Usage(requests=1, input_tokens=len(input), output_tokens=7, total_tokens=len(input) + 7)
            return ModelResponse(items or [said], usage, None)

    return Agent("shop", model=Fake(), tools=guard_tools(_listed(tools), **guard) if guard else _listed(tools))


def openai_agents(functions, args, guard, **settings):
    from agents import FunctionTool, RunConfig, Runner, function_tool

    tools = [each if isinstance(each, FunctionTool) else function_tool(each, **settings) for each in _listed(functions)]
    chat = _chat(functions, args)
    given = [*chat.messages, {"role": "user", "content": "Help."}]
    result = asyncio.run(
        Runner.run(openai_agent(tools, chat, guard), given, run_config=RunConfig(tracing_disabled=True))
    )
    chat.messages = result.to_input_list()
    return result.interruptions or result.final_output


def langchain_agent(tools, args, middleware, **settings):
    from langchain.agents import create_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    chat = _chat(tools, args)

    class Fake(BaseChatModel):
        @property
        def _llm_type(self):
            return "fake"

        def bind_tools(self, *_, **__):
            return self

        def _generate(self, messages, *_, **__):
            if messages[-1].type == "tool":
                asking = [message for message in messages if message.type == "ai"][-1]
                assert messages[-1].tool_call_id == asking.tool_calls[-1]["id"]
            heard = [each.content for each in takewhile(lambda each: each.type == "tool", reversed(messages))][::-1]
            calls = [{"name": name, "args": each, "id": id} for name, each, id in chat.next_calls(heard)]
            message = AIMessage(heard[-1] if heard and not calls else "", tool_calls=calls)
            return ChatResult(generations=[ChatGeneration(message=message)])

    return create_agent(Fake(), _listed(tools), middleware=middleware, **settings)


def _langchain(functions, args, guard, invoke):
    from langchain_core.tools import tool

    from durable_agent.integrations.langchain import GuardMiddleware

    chat, tools = _chat(functions, args), [tool(function, description="A tool.") for function in _listed(functions)]
    agent = langchain_agent(tools, chat, [GuardMiddleware(**guard)] if guard else [])
    chat.messages = invoke(agent, {"messages": [*chat.messages, "Help."]}, {"configurable": {"thread_id": "t"}})[
        "messages"
    ]
    return chat.messages[-1].content


def langchain(functions, args, guard):
    return _langchain(functions, args, guard, lambda agent, *given: agent.invoke(*given))


def langchain_async(functions, args, guard):
    return _langchain(functions, args, guard, lambda agent, *given: asyncio.run(agent.ainvoke(*given)))


def tool_node(function, args, guard):
    """A bare graph whose node shows every exception to the model."""
    from langchain_core.messages import AIMessage
    from langchain_core.tools import tool
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode

    from durable_agent.integrations.langchain import GuardMiddleware

    wrap = guard and GuardMiddleware(**guard).wrap_tool_call
    node = ToolNode([tool(function, description="A tool.")], wrap_tool_call=wrap, handle_tool_errors=True)
    graph = StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools").compile()
    asking = AIMessage("", tool_calls=[{"name": function.__name__, "args": args, "id": uuid.uuid4().hex}])
    return graph.invoke({"messages": [asking]}, {"configurable": {"thread_id": "t"}})["messages"][-1].content
