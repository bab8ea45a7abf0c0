"""Python as people write it: stacked decorators, lazy results, process pools and frozen clocks."""

import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from freezegun import freeze_time
from world import QUICK, REFUND, Gateway, blocked, categories, run

from durable_agent import Agent, ApprovalRequiredError, InvalidInputError, NotAppliedError, tool
from durable_agent.testing import ScriptedModel, call

pytestmark = pytest.mark.only_on("sqlite")


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@tool(needs_approval=True)
def wire(account: str, bank: str = ""):
    return f"wired to {account}"


def greet(name: str):
    return f"Hello, {name}."


class Till:
    def __init__(self, cash):
        self.cash = cash

    @tool(side_effect=False)
    def count(self):
        return self.cash


@pytest.mark.parametrize(
    "wrapped", [logged(wire), functools.partial(wire, bank="B"), functools.partial(logged(wire), bank="B")]
)
def test_wrapper_around_a_tool_is_refused_rather_than_run_without_its_guards(journal, wrapped):
    with pytest.raises(InvalidInputError, match="guards would be lost"):
        run(journal, [wrapped], call("wire", account="A"))


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("kind", ["generator", "async generator", "map"])
def test_lazy_result_does_its_work_within_the_attempt(journal, kind, is_async):
    sent = []

    def send(to):
        if to == "down":
            raise TimeoutError
        sent.append(to)
        return to

    async def each(people):
        for to in people:
            yield send(to)

    def mail(people: list[str]):
        return {"generator": (send(to) for to in people), "async generator": each(people), "map": map(send, people)}[
            kind
        ]

    async def mail_later(people: list[str]):
        return mail(people)

    tools = [tool(mail_later if is_async else mail, name="mail")]
    assert run(journal, tools, call("mail", people=["a", "b"])).calls[0].result == ["a", "b"]
    blocked(journal, tools, call("mail", people=["c", "down"]), run_id="other")
    assert sent == ["a", "b", "c"]


def test_pickled_agent_keeps_its_tools_and_their_guards(journal):
    clerk = Agent(name="clerk", model=ScriptedModel([call("wire", account="A"), "Sent."]), tools=[wire])
    script = [[call("greet", name="you"), call("count"), call("clerk", prompt="Wire it.")], "Done."]
    agent = Agent(model=ScriptedModel(script), tools=[greet, Till(7).count, clerk.as_tool()])
    agent = pickle.loads(pickle.dumps(agent))
    with pytest.raises(ApprovalRequiredError) as paused:
        agent.run_sync(journal=journal, run_id="run", prompt="Go.")
    journal.resolve(paused.value.pending[0].id, "approve")
    assert [done.result for done in agent.run_sync(journal=journal, run_id="run").calls] == ["Hello, you.", 7, "Sent."]


def test_backoff_ends_under_a_frozen_clock(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(before=[NotAppliedError("down")], retry=QUICK)
    with freeze_time("2030-01-01"):
        assert categories(run(journal, [refund], REFUND)) == ["ok"]
    assert gateway.total == 80


def test_run_that_has_taken_a_sub_agents_id_does_not_stop_its_root(journal):
    run(journal, run_id="run~clerk.3", tenant="other")
    gateway = Gateway()
    clerk = Agent(name="clerk", model=ScriptedModel([REFUND, "Paid."]), tools=[gateway.refund_tool()])
    assert run(journal, [clerk.as_tool()], call("clerk", prompt="Pay."), tenant="ours").calls[0].result == "Paid."
    assert gateway.total == 80


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_returned_future_that_fails_is_a_doubt_and_not_a_success(journal, kind):
    with ThreadPoolExecutor(1) as pool:

        def blocking():
            return pool.submit(lambda: 1 / 0)

        async def awaiting():
            return blocking()

        blocked(journal, [tool(blocking if kind == "sync" else awaiting, name="send")], call("send"))
