"""A provider's Retry-After that is too long to sit out, from the model's error to the worker's schedule."""

import asyncio
import pickle
from datetime import UTC, datetime

import pytest
from provider import Provider, fails
from world import eventually, run

from durable_agent import Agent, FallbackModel, ModelError, OpenAIChat, Retry, TransientError, Worker
from durable_agent.testing import ScriptedModel, call


def limited(seconds):
    return fails(429, headers={"Retry-After": seconds})


def model_at(provider):
    return OpenAIChat("m", base_url=provider.url, retry=Retry(attempts=1))


def seconds_until_retry(journal, agent):
    async def fail_once():
        async with Worker(journal, [agent], retry=Retry(initial=60, max_delay=60, jitter=False)) as worker:
            await worker.start(run_id="run", prompt="Help.")
            await asyncio.to_thread(eventually, lambda: journal.run("run").status == "failed")

    asyncio.run(fail_once())
    return (journal.run("run").due_at - datetime.now(UTC)).total_seconds()


@pytest.mark.parametrize(("asked", "waited"), [(1, 60), (3600, 3600), (1e300, 86_400)])
def test_worker_waits_as_long_as_the_provider_asks_up_to_a_day(journal, asked, waited):
    with Provider(limited(asked)) as provider:
        wait = seconds_until_retry(journal, Agent(name="shop", model=model_at(provider)))
    assert (wait, len(provider.requests)) == (pytest.approx(waited, abs=20), 1)


@pytest.mark.only_on("sqlite")
def test_wait_that_a_sub_agents_own_model_asks_for_holds_for_the_root(journal):
    clerk = Agent(name="clerk", model=ScriptedModel([TransientError("Busy.", retry_after=3600)]))
    boss = Agent(name="boss", model=ScriptedModel([call("clerk", prompt="Help.")]), tools=[clerk.as_tool()])
    assert seconds_until_retry(journal, boss) == pytest.approx(3600, abs=20)


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize(("second", "wait"), [(limited(900), 900), (fails(401), 3600), (fails(503), None)])
def test_fallback_asks_for_a_wait_until_the_first_model_may_be_back(journal, second, wait):
    with Provider(limited(3600), second) as provider, pytest.raises(ModelError) as error:
        run(journal, model=FallbackModel(model_at(provider), model_at(provider)))
    copy = pickle.loads(pickle.dumps(error.value))
    assert (copy.transient, copy.retry_after) == (True, wait)
