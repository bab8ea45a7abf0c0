"""The real SDK over loopback, beside two agent libraries that keep nothing durable and trace nothing.

Each system makes a short run first, so that its client and its connection are ready.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from benchmarks.wide.measuring import Case, Trial, expect
from benchmarks.wide.workload import charge, charging, opened
from durable_agent import Agent, Journal, Limits, OpenAIChat, OpenAIResponses, run_durable_sync

Run = Callable[[int], Awaitable[str]]
_KEY = "no-key"


def _pydantic_model(client: Any, api: str, steps: int) -> Any:
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
    return kind(str(steps), provider=OpenAIProvider(openai_client=client))


def _own_model(client: Any, api: str, steps: int) -> Any:
    return (OpenAIChat if api == "chat" else OpenAIResponses)(str(steps), client=client)


def ours(client: Any, api: str, stream: bool, journal: Journal, model_of: Callable[..., Any] = _own_model) -> Run:
    async def run(steps: int) -> str:
        agent = Agent(model=model_of(client, api, steps), tools=[charge], limits=Limits(None))
        keywords: Any = {"run_id": f"run-{steps}", "journal": journal, "prompt": "Go."}
        if not stream:
            return (await agent.run(**keywords)).output
        async for event in agent.stream(**keywords):
            last: Any = event
        return last.output

    return run


def agents_sdk(client: Any, api: str, stream: bool, journal: Journal) -> Run:
    import agents

    agents.set_tracing_disabled(True)
    tools: list[Any] = [agents.function_tool(charge)]
    kind = agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel

    async def run(steps: int) -> str:
        agent = agents.Agent(name="bench", model=kind(str(steps), client), tools=tools)
        if not stream:
            return (await agents.Runner.run(agent, "Go.", max_turns=steps + 1)).final_output
        result = agents.Runner.run_streamed(agent, "Go.", max_turns=steps + 1)
        async for _ in result.stream_events():
            pass
        return result.final_output

    return run


def pydantic_ai(client: Any, api: str, stream: bool, journal: Journal) -> Run:
    import pydantic_ai

    agent = pydantic_ai.Agent(tools=[charge])
    agent.instrument = False

    async def drain(context: Any, events: Any) -> None:
        async for _ in events:
            pass

    async def run(steps: int) -> str:
        result = await agent.run(
            "Go.",
            model=_pydantic_model(client, api, steps),
            usage_limits=pydantic_ai.UsageLimits(request_limit=None),
            event_stream_handler=drain if stream else None,
        )
        return result.output

    return run


def one_run(system: Callable[..., Run], api: str, stream: bool, trial: Trial) -> None:
    from openai import AsyncOpenAI

    async def main(journal: Journal) -> None:
        async with AsyncOpenAI(base_url=trial.url, api_key=_KEY) as client:
            run = system(client, api, stream, journal)
            await run(1)
            with charging(range(trial.size)), trial.timed(trial.size):
                expect(await run(trial.size), "done")

    with opened(trial) as journal:
        asyncio.run(main(journal))


def blocking_runs(trial: Trial) -> None:
    """Runs of one step, each with a new event loop and a model that is only a name."""
    os.environ.update(OPENAI_BASE_URL=trial.url, OPENAI_API_KEY=_KEY)
    with opened(trial) as journal, charging([0] * trial.size), trial.timed(trial.size):
        for n in range(trial.size):
            run_durable_sync(run_id=f"run-{n}", journal=journal, model="1", tools=[charge], prompt="Go.")


def _side_by_side(api: str, stream: bool) -> list[Case]:
    name = f"sdk-{api}{'-stream' * stream}"
    case = Case(name, partial(one_run, ours, api, stream), (10, 200), "steps", "step", server="provider")
    return [
        case,
        case._replace(name=f"{name}/agents", work=partial(one_run, agents_sdk, api, stream), peer_of=name),
        case._replace(name=f"{name}/pydantic", work=partial(one_run, pydantic_ai, api, stream), peer_of=name),
    ]


def _through_the_adapter(api: str, stream: bool) -> list[Case]:
    """One model object of Pydantic AI, in the engine and in that library's own loop."""
    name, work = (
        f"adapter-{api}{'-stream' * stream}",
        partial(one_run, partial(ours, model_of=_pydantic_model), api, stream),
    )
    case = Case(name, work, (10, 200), "steps", "step", server="provider")
    return [case, case._replace(name=f"{name}/pydantic", work=partial(one_run, pydantic_ai, api, stream), peer_of=name)]


CASES = [
    Case("sdk-sync", blocking_runs, (5, 50), "runs", "run", server="provider"),
    *(case for api in ("chat", "responses") for stream in (False, True) for case in _side_by_side(api, stream)),
    *_through_the_adapter("chat", stream=False),
    *_through_the_adapter("responses", stream=True),
]
