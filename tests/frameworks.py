"""Three agent frameworks behind one call. Each has a fake model that asks for one tool, under a new call id each time.

An agent returns what its model then heard. `guard` holds the guard's keywords, or is None for no guard.
"""

import asyncio
import json
import os
import uuid

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGSMITH_TRACING_V2": "false"}


def _calls(args):
    """A list of arguments asks for parallel calls."""
    return [(each, uuid.uuid4().hex) for each in (args if isinstance(args, list) else [args])]


def pydantic_ai(function, args, guard, capabilities=(), **settings):
    from pydantic_ai import Agent, DeferredToolRequests, Tool
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from durable_agent.integrations.pydantic_ai import GuardCapability

    def model(messages, info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart(function.__name__, json.dumps(each), id) for each, id in _calls(args)])
        return ModelResponse([TextPart(str(messages[-1].parts[0].content))])

    agent = Agent(
        FunctionModel(model),
        tools=[Tool(function, **settings)],
        capabilities=[*capabilities, *([GuardCapability(**guard)] if guard else [])],
        output_type=[str, DeferredToolRequests],
    )
    agent.instrument = False
    return asyncio.run(agent.run("Help.")).output


def openai_agent(tool, args, guard):
    from agents import Agent, Model, ModelResponse, Usage
    from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

    from durable_agent.integrations.openai_agents import guard_tools

    class Fake(Model):
        stream_response = None

        async def get_response(self, system_instructions, input, *_, **__):
            if "output" in input[-1]:
                text = ResponseOutputText(type="output_text", text=input[-1]["output"], annotations=[])
                item = ResponseOutputMessage(
                    id="m", type="message", role="assistant", status="completed", content=[text]
                )
                return ModelResponse([item], Usage(), None)
            calls = [
                ResponseFunctionToolCall(type="function_call", name=tool.name, arguments=json.dumps(each), call_id=id)
                for each, id in _calls(args)
            ]
            return ModelResponse(calls, Usage(), None)

    return Agent("shop", model=Fake(), tools=guard_tools([tool], **guard) if guard else [tool])


def openai_agents(function, args, guard, **settings):
    from agents import FunctionTool, RunConfig, Runner, function_tool

    tool = function if isinstance(function, FunctionTool) else function_tool(function, **settings)
    agent = openai_agent(tool, args, guard)
    result = asyncio.run(Runner.run(agent, "Help.", run_config=RunConfig(tracing_disabled=True)))
    return result.interruptions or result.final_output


def langchain_agent(tool, args, middleware, **settings):
    from langchain.agents import create_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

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
                message = AIMessage(messages[-1].content)
            else:
                message = AIMessage(
                    "", tool_calls=[{"name": tool.name, "args": each, "id": id} for each, id in _calls(args)]
                )
            return ChatResult(generations=[ChatGeneration(message=message)])

    return create_agent(Fake(), [tool], middleware=middleware, **settings)


def _langchain(function, args, guard):
    from langchain_core.tools import tool

    from durable_agent.integrations.langchain import GuardMiddleware

    return langchain_agent(tool(function, description="A tool."), args, [GuardMiddleware(**guard)] if guard else [])


def langchain(function, args, guard):
    return _langchain(function, args, guard).invoke({"messages": ["Help."]})["messages"][-1].content


def langchain_async(function, args, guard):
    return asyncio.run(_langchain(function, args, guard).ainvoke({"messages": ["Help."]}))["messages"][-1].content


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
