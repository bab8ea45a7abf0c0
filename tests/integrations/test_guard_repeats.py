"""Which calls a guard replays, which it runs and which it asks about, inside the real frameworks."""

import asyncio
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal
from typing import Literal

import frameworks
import pytest
from frameworks import Chat
from pydantic import BaseModel, Field, PrivateAttr, model_validator
from test_guards import AGENTS, ARGS, charging, every_agent, guard, killed, question_of
from world import BY_ORDER, Gateway, die

from durable_agent import (
    ApprovalRequiredError,
    InvalidInputError,
    Journal,
    PermanentError,
    RunWaitingError,
    SideEffectRetryBlockedError,
    WaitFor,
)
from durable_agent.integrations.guard import guarded_call

pytestmark = pytest.mark.only_on("sqlite")
DAMAGED, REWORDED = ARGS | {"note": "damaged item"}, ARGS | {"note": "Item arrived damaged."}
OTHER = {"order_id": "B", "amount": 5}
ON, OFF = ("switch", {"state": "on"}), ("switch", {"state": "off"})


def asks(agent, *args, **settings):
    return question_of(agent, *args, error=ApprovalRequiredError, **settings)


def crash():
    raise MemoryError


def work(journal, **options):
    return {"journal": journal, "work_id": "ticket-1", "options": options}


def switching(states):
    def switch(state: str) -> str:
        states.append(state)
        return state

    return switch


@every_agent
@pytest.mark.parametrize("had_finished", [False, True])
def test_a_reworded_call_after_a_kill_asks_and_runs_once_if_approved(agent, had_finished, journal_url, tmp_path):
    ledger, keywords = tmp_path / "ledger", guard(journal_url)
    killed(agent, charging(Gateway(ledger), None if had_finished else die), Chat(("charge", DAMAGED), die), keywords)
    gateway = Gateway(ledger)
    question = asks(agent, charging(gateway), REWORDED, keywords)
    assert (question.reason, gateway.total) == ("repeat", 80)
    assert "damaged item" in question.detail and "Item arrived damaged." in question.detail
    with Journal(journal_url) as journal:
        journal.resolve(question.id, "approve")
    assert [agent(charging(gateway), REWORDED, keywords) for _ in range(2)] == ["RF-2", "RF-2"]


@every_agent
@pytest.mark.parametrize("how", ["abandoned", "pruned"])
def test_a_reworded_call_asks_after_the_first_was_abandoned_or_pruned(agent, how, journal):
    gateway = Gateway()
    charge, chat = charging(gateway, ConnectionError()), Chat(("charge", DAMAGED))
    journal.resolve(question_of(agent, charge, DAMAGED, guard(journal)).id, "abandon" if how == "abandoned" else "done")
    agent(charge, chat, guard(journal))
    if how == "pruned":
        journal.prune(timedelta(0))
        chat = Chat()
    assert asks(agent, charge, chat.then(("charge", REWORDED)), guard(journal)).reason == "repeat"
    assert gateway.total == 80


@every_agent
@pytest.mark.parametrize("call_id", [None, "call_0"])
def test_a_model_is_trusted_about_a_call_that_its_history_shows_also_after_a_replay(agent, call_id, journal):
    gateway = Gateway()
    charge, chat = charging(gateway), Chat(("charge", DAMAGED), crash, call_id=call_id)
    with pytest.raises(MemoryError):
        agent(charge, chat, guard(journal))
    assert agent(charge, chat.then(("charge", DAMAGED | {"amount": "80.00"})), guard(journal)) == "RF-1"
    chat._call_id = call_id if agent is not frameworks.openai_agents else None  # That SDK refuses a reused id.
    assert agent(charge, chat.then(("charge", REWORDED)), guard(journal)) == "RF-2"
    assert asks(agent, charge, chat.then(("charge", DAMAGED)), guard(journal)).reason == "repeat"
    assert gateway.total == 160


@every_agent
def test_any_call_asks_while_another_awaits_approval_until_that_one_is_denied(agent, journal):
    gateway = Gateway()
    charge, careful = charging(gateway), guard(journal, needs_approval=lambda args, ctx: args["amount"] > 50)
    first = asks(agent, charge, ARGS, careful)
    second = asks(agent, charge, OTHER, careful)
    assert (second.reason, gateway.total) == ("repeat", 0)
    for question in (first, second):
        journal.resolve(question.id, "deny")
    assert agent(charge, OTHER | {"amount": 6}, careful) == "RF-1"


@every_agent
def test_parallel_calls_raise_no_question_about_each_other(agent, journal):
    gateway, calls = Gateway(), [ARGS | {"note": f"seat {n}"} for n in range(4)]
    charge, careful, reasons = charging(gateway), guard(journal, needs_approval=True), []
    while len(reasons) < len(calls):
        with pytest.raises(ApprovalRequiredError):
            agent(charge, calls, careful)
        reasons += [journal.resolve(question.id, "approve").reason for question in journal.pending()]
    agent(charge, calls, careful)
    assert (reasons, gateway.total) == (["approval"] * 4, 320)


@every_agent
def test_a_reply_that_was_recorded_in_part_is_finished_without_a_question(agent, journal):
    gateway = Gateway()
    agent(charging(gateway), DAMAGED, guard(journal))
    agent(charging(gateway), [REWORDED, DAMAGED], guard(journal))
    assert gateway.total == 160


@pytest.mark.only_on("postgres")
@every_agent
def test_on_off_on_asks_and_ends_on_and_is_then_replayed_in_order(agent, journal):
    states = []
    question = asks(agent, switching(states), Chat(ON, OFF, ON), work(journal))
    assert (question.reason, states) == ("repeat", ["on", "off"])
    journal.resolve(question.id, "approve")
    for _ in range(2):
        assert agent(switching(states), Chat(ON, OFF, ON), work(journal)) == "on"
    assert states == ["on", "off", "on"]


@every_agent
@pytest.mark.parametrize("recorded", [[ON], [ON, OFF]])
@pytest.mark.parametrize("options", [{}, {"idempotency": "call"}])
def test_a_recorded_call_is_not_replayed_after_a_later_effect(agent, recorded, options, journal):
    states = []
    agent(switching(states), Chat(*recorded), work(journal, switch=options))
    question = asks(agent, switching(states), Chat(OFF, ON), work(journal, switch=options))
    journal.resolve(question.id, "approve")
    assert agent(switching(states), Chat(OFF, ON), work(journal, switch=options)) == "on"
    assert states == ["on", "off", "on"]


@every_agent
def test_a_call_that_was_trimmed_from_the_history_is_not_replayed(agent, journal):
    states, chat = [], Chat(ON)
    agent(switching(states), chat, work(journal))
    first_turn = len(chat.messages)
    agent(switching(states), chat.then(OFF), work(journal))
    del chat.messages[:first_turn]
    assert asks(agent, switching(states), chat.then(ON), work(journal)).reason == "repeat"


@every_agent
def test_a_tool_that_says_each_call_counts_runs_each_and_replays_each_once(agent, journal):
    account, keys = [100], []

    def balance() -> str:
        keys.append(guarded_call().idempotency_key)
        return str(account[0])

    def withdraw(amount: int) -> str:
        account[0] -= amount
        return "ok"

    replies = ("balance", {}), ("withdraw", {"amount": 80}), [("balance", {}), ("balance", {})]
    keywords = work(journal, balance={"idempotency": "call"})
    for _ in range(2):
        agent([balance, withdraw], chat := Chat(*replies), keywords)
        assert (chat.heard, len(set(keys))) == (["100", "ok", "20", "20"], 3)
    journal.prune(timedelta(0))
    asks(agent, [balance, withdraw], Chat(*replies), keywords)
    assert len(keys) == 3


@every_agent
def test_a_refused_call_runs_when_it_is_asked_for_again(agent, journal):
    gateway, funds = Gateway(), []

    def pay() -> str:
        if not funds:
            raise PermanentError("No funds.")
        return gateway.post("A", 80, "")

    def top_up() -> str:
        funds.append(80)
        return "ok"

    for replies in (["pay", "top_up", "pay"], ["pay", "top_up", "pay"], ["top_up", "pay"]):
        assert agent([pay, top_up], Chat(*((name, {}) for name in replies)), work(journal)) == "RF-1"
    assert (gateway.total, funds) == (80, [80])


@every_agent
def test_args_reuses_within_an_execution_asks_in_a_later_one_and_reuses_in_a_named_window(agent, journal):
    gateway, call = Gateway(), ("charge", ARGS)
    charge, chat = charging(gateway), Chat(call, call)
    assert agent(charge, chat, guard(journal, idempotency="args")) == "RF-1"
    assert agent(charge, chat.then(call), guard(journal, idempotency="args", idempotency_window="run")) == "RF-1"
    assert asks(agent, charge, chat.then(call), guard(journal, idempotency="args")).reason == "repeat"
    assert gateway.total == 80


@every_agent
def test_an_identical_parallel_call_asks(agent, journal):
    gateway = Gateway()
    assert asks(agent, charging(gateway), [ARGS, ARGS], guard(journal)).reason == "repeat"
    assert gateway.total == 80


@every_agent
def test_the_same_json_is_replayed_whatever_was_generated_for_it(agent, journal):
    gateway = Gateway()

    def charge(order_id: str, reference: str = Field(default_factory=lambda: uuid.uuid4().hex)) -> str:
        return gateway.post(order_id, 1, "")

    assert [agent(charge, {"order_id": "A"}, guard(journal)) for _ in range(2)] == ["RF-1", "RF-1"]
    asks(agent, charge, Chat(*[("charge", {"order_id": "A"})] * 2), guard(journal))


@every_agent
@pytest.mark.parametrize("work_id", ["ticket-1", "ticket-2"])
def test_two_functions_of_one_name_are_not_taken_for_each_other(agent, work_id, journal):
    gateway = Gateway()

    class Hotels:
        @staticmethod
        def charge(order_id: str) -> str:
            return gateway.post(order_id, 1, "")

    class Flights:
        @staticmethod
        def charge(order_id: str) -> str:
            return gateway.post(order_id, 1, "")

    keywords = guard(journal, **BY_ORDER)
    agent(Hotels.charge, {"order_id": "A"}, keywords)
    assert asks(agent, Flights.charge, {"order_id": "A"}, keywords | {"work_id": work_id}).reason == "repeat"
    assert gateway.total == 1


@every_agent
def test_patches_of_different_fields_both_run(agent, journal):
    patches = []

    class Patch(BaseModel):
        phone: str | None = None
        email: str | None = None

    def update(patch: Patch) -> str:
        patches.append(patch.model_dump(exclude_unset=True))
        return "ok"

    sent = [{"phone": None}, {"email": None}]
    calls = [("update", each if agent is frameworks.pydantic_ai else {"patch": each}) for each in sent]
    chat, keywords = Chat(calls[0]), work(journal)
    agent(update, chat, keywords)
    agent(update, chat.then(calls[1]), keywords)
    assert patches == sent


def test_what_a_model_keeps_privately_tells_calls_apart(journal):
    gateway = Gateway()

    class Order(BaseModel):
        amount: str
        _currency: str = PrivateAttr()

        @model_validator(mode="after")
        def split(self):
            self.amount, self._currency = self.amount.split("/")
            return self

    def charge(order: Order) -> str:
        return gateway.post(order._currency, order.amount, "")

    heard = [frameworks.pydantic_ai(charge, {"amount": each}, guard(journal)) for each in ("5/EUR", "5/USD", "5/EUR")]
    assert heard == ["RF-1", "RF-2", "RF-1"]


@every_agent
def test_a_keyed_duplicate_with_other_arguments_is_not_run_and_the_model_is_told_what_ran(agent, journal):
    gateway, keyed = Gateway(), guard(journal, **BY_ORDER)
    heard = agent(charging(gateway), Chat(("charge", ARGS), ("charge", ARGS | {"amount": 500})), keyed)
    assert heard.startswith("This was already done earlier") and "80" in heard and heard.endswith("RF-1")
    assert (journal.timeline(journal.runs()[0].run_id)[-1].category, gateway.total) == ("not-run", 80)
    assert asks(agent, charging(gateway), ARGS | {"order_id": "a "}, keyed).reason == "repeat"


@every_agent
@pytest.mark.parametrize("options", [BY_ORDER, {"idempotency": "args", "idempotency_window": "cross-run"}])
@pytest.mark.parametrize("is_resent", [False, True])
def test_a_duplicate_in_other_work_hears_neither_the_arguments_nor_the_result(agent, options, is_resent, journal):
    charge, keywords = charging(Gateway(), is_resent and ConnectionError()), guard(journal, **options)
    if is_resent:
        journal.resolve(question_of(agent, charge, DAMAGED, keywords).id, "retry")
        # This work's context may be another customer's, so it is not used to send that call again.
        journal.cancel(asks(agent, charge, DAMAGED, keywords | {"work_id": "ticket-3"}).run_id)
    agent(charge, DAMAGED, keywords)
    heard = agent(charge, ARGS if options is BY_ORDER else DAMAGED, keywords | {"work_id": "ticket-2"})
    assert "already done" in heard and "RF-" not in heard and "damaged" not in heard


@every_agent
def test_an_approval_shows_the_defaults_binds_older_code_and_is_asked_again_if_they_change(agent, journal):
    paid = []

    def deploy(default):
        def charge(amount: int, currency: Literal["JPY", "USD"] = default) -> str:
            paid.append(currency)
            return "paid"

        return charge

    careful, args = guard(journal, needs_approval=True), {"amount": 50000}
    question = asks(agent, deploy("JPY"), args, careful)
    assert "currency='JPY'" in question.detail
    assert asks(agent, deploy("JPY"), args, guard(journal)).id == question.id
    journal.resolve(question.id, "approve")
    again = asks(agent, deploy("USD"), args, careful)
    assert '"JPY" and is "USD"' in again.detail and not paid
    journal.resolve(again.id, "approve")
    assert (agent(deploy("USD"), args, careful), paid) == ("paid", ["USD"])


@every_agent
def test_a_call_for_a_new_default_is_not_taken_for_one_that_had_the_old(agent, journal):
    paid = []

    def deploy(default):
        def charge(amount: int, currency: str = default) -> str:
            paid.append(currency)
            return currency

        return charge

    chat = Chat(("charge", {"amount": 5}))
    agent(deploy("USD"), chat, guard(journal))
    assert agent(deploy("EUR"), {"amount": 5}, guard(journal)) == "USD"
    assert agent(deploy("EUR"), chat.then(("charge", {"amount": 5, "currency": "EUR"})), guard(journal)) == "EUR"
    assert paid == ["USD", "EUR"]


@every_agent
def test_a_wait_parks_the_call_until_its_result_is_delivered(agent, journal):
    gateway = Gateway()

    def charge(order_id: str, amount: Decimal):
        return WaitFor(gateway.post(order_id, amount, ""))

    with pytest.raises(RunWaitingError):
        agent(charge, ARGS, guard(journal))
    [wait] = journal.waits()
    journal.deliver(wait.run_id, wait.name, "settled")
    assert (agent(charge, ARGS, guard(journal)), gateway.total) == ("settled", 80)


def test_a_langchain_tool_gets_its_config_and_a_wait_that_became_text_is_no_result(journal):
    from langchain_core.runnables import RunnableConfig
    from langchain_core.tools import BaseTool, StructuredTool

    from durable_agent.integrations.langchain import GuardMiddleware

    def greet(config: RunnableConfig) -> str:
        return "Hi " + config["configurable"]["name"]

    class Charge(BaseTool):
        def _run(self):
            return WaitFor("settled")

    def heard(tool):
        agent = frameworks.langchain_agent(tool, {}, [GuardMiddleware(**work(journal))])
        return agent.invoke({"messages": ["Help."]}, {"configurable": {"name": "Ann"}})["messages"][-1].content

    assert heard(StructuredTool(name="greet", func=greet, args_schema={})) == "Hi Ann"
    assert "@tool" in question_of(heard, Charge(name="charge", description="A tool.")).detail


@pytest.mark.parametrize("way", ["tool", "text", "prompted", "union"])
def test_a_pydantic_ai_output_function_runs_only_if_it_is_declared_a_read(way, journal):
    from pydantic_ai import Agent, PromptedOutput, TextOutput
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from durable_agent.integrations.pydantic_ai import GuardCapability

    mails = []

    def send_reply(text: str) -> str:
        mails.append(text)
        return "sent"

    output_type, part = {
        "tool": (send_reply, ToolCallPart("final_result", {"text": "Hi"})),
        "text": (TextOutput(send_reply), TextPart("Hi")),
        "prompted": (PromptedOutput(send_reply), TextPart('{"text": "Hi"}')),
        "union": (PromptedOutput([send_reply, int]), TextPart('{"result":{"kind":"send_reply","data":{"text":"Hi"}}}')),
    }[way]
    name = "output" if way == "union" else "send_reply"

    def answer(**options):
        model, capability = FunctionModel(lambda *_: ModelResponse([part])), GuardCapability(**work(journal, **options))
        return asyncio.run(Agent(model, output_type=output_type, capabilities=[capability]).run("Help.")).output

    with pytest.raises(InvalidInputError, match=f"make it a tool.*'{name}'"):
        answer()
    assert not mails
    assert (answer(**{name: {"side_effect": False}}), mails) == ("sent", ["Hi"])


@pytest.mark.parametrize("options", [{}, {"idempotency": "call"}])
def test_a_pydantic_ai_agent_that_is_delegated_to_twice_is_neither_replayed_nor_trusted(options, journal):
    gateway = Gateway()

    async def delegate() -> str:
        inner = frameworks.pydantic_agent(charging(gateway), Chat(("charge", ARGS)), guard(journal, **options))
        return (await inner.run("Help.")).output

    chat, keywords = Chat(("delegate", {}), ("delegate", {})), work(journal, delegate={"side_effect": False})
    assert (asks(frameworks.pydantic_ai, delegate, chat, keywords).tool, gateway.total) == ("charge", 80)


@every_agent
def test_executions_that_race_with_one_call_share_it(agent, journal):
    gateway, together = Gateway(), threading.Barrier(4, timeout=30)

    def when_all_are_ready():
        together.wait()
        return "charge", ARGS

    with ThreadPoolExecutor(4) as pool:
        heard = list(pool.map(lambda _: agent(charging(gateway), Chat(when_all_are_ready), guard(journal)), range(4)))
    assert (heard, gateway.total) == (["RF-1"] * 4, 80)


def test_a_failure_that_pydantic_ai_fills_in_for_a_lost_result_does_not_count_as_seen(journal):
    gateway, chat = Gateway(), Chat(("charge", DAMAGED))
    frameworks.pydantic_ai(charging(gateway), chat, guard(journal))
    chat.messages[2].parts[0].outcome = "interrupted"
    asks(frameworks.pydantic_ai, charging(gateway), chat.then(("charge", REWORDED)), guard(journal))
    assert frameworks.pydantic_ai(charging(gateway), chat.then(("charge", DAMAGED)), guard(journal)) == "RF-1"


def test_an_agents_sdk_run_that_is_resumed_from_its_state_does_not_replay_its_own_calls(journal):
    from agents import Runner, RunState, function_tool

    states = []

    def confirm() -> str:
        return "ok"

    async def run():
        tools = [function_tool(switching(states)), function_tool(confirm, needs_approval=True)]
        keywords = work(journal, confirm={"side_effect": False})
        agent = frameworks.openai_agent(tools, Chat(ON, OFF, ("confirm", {}), ON), keywords)
        state = await RunState.from_string(agent, (await Runner.run(agent, "Help.")).to_state().to_string())
        state.approve(state.get_interruptions()[0])
        await Runner.run(agent, state)

    assert (asks(lambda: asyncio.run(run())).reason, states) == ("repeat", ["on", "off"])


def test_langchain_middleware_that_tries_a_call_again_does_not_repeat_it(journal):
    from langchain.agents.middleware import wrap_tool_call
    from langchain_core.tools import tool

    from durable_agent.integrations.langchain import GuardMiddleware

    gateway, twice = Gateway(), wrap_tool_call(lambda request, handler: handler(request) and handler(request))
    middleware = [twice, GuardMiddleware(**guard(journal, idempotency="call"))]
    agent = frameworks.langchain_agent(tool(charging(gateway), description="A tool."), ARGS, middleware)
    assert (agent.invoke({"messages": ["Help."]})["messages"][-1].content, gateway.total) == ("RF-1", 80)


@pytest.mark.parametrize("agent", AGENTS[2:])
def test_with_no_checkpointer_the_same_words_replay_after_a_kill_and_ask_after_an_answer(agent, journal_url, tmp_path):
    ledger, keywords = tmp_path / "ledger", {"journal": journal_url}
    killed(agent, charging(Gateway(ledger)), Chat(("charge", ARGS), die), keywords)
    gateway = Gateway(ledger)
    assert agent(charging(gateway), ARGS, keywords) == "RF-1"
    question = asks(agent, charging(gateway), ARGS, keywords)
    with Journal(journal_url) as journal:
        journal.resolve(question.id, "approve")
    assert (question.reason, agent(charging(gateway), ARGS, keywords), gateway.total) == ("repeat", "RF-2", 160)


def test_a_bare_graph_with_no_checkpointer_replays_only_a_request_that_is_known_to_be_unfinished(journal):
    from langchain_core.messages import AIMessage
    from langchain_core.tools import tool
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode

    from durable_agent.integrations.langchain import GuardMiddleware

    def asking(args):
        return lambda state: {"messages": [AIMessage("", tool_calls=[{"name": "charge", "args": args, "id": "0"}])]}

    gateway = Gateway()
    charge = tool(charging(gateway, None, ConnectionError()), description="A tool.")
    node = ToolNode([charge], wrap_tool_call=GuardMiddleware(journal=journal).wrap_tool_call)
    steps = [("a", asking(ARGS)), ("b", node), ("c", asking(OTHER)), ("d", node)]
    graph = StateGraph(MessagesState).add_sequence(steps).add_edge(START, "a").compile()
    given = {"messages": ["One coffee."]}, {"configurable": {"thread_id": "t"}}
    journal.resolve(question_of(graph.invoke, *given, error=SideEffectRetryBlockedError).id, "done", result="found")
    assert graph.invoke(*given)["messages"][-1].content == "found"
    assert (asks(graph.invoke, *given).reason, gateway.total) == ("repeat", 85)


@every_agent
@pytest.mark.parametrize("decision", ["approve", "retry"])
def test_a_rewording_continues_the_call_that_a_person_has_cleared(agent, decision, journal):
    gateway, approves = Gateway(), decision == "approve"
    charge, keywords = charging(gateway, not approves and ConnectionError()), guard(journal, needs_approval=approves)
    question = (asks if approves else question_of)(agent, charge, DAMAGED, keywords)
    gateway.ledger.clear()  # The person has found that the first attempt left nothing behind.
    journal.resolve(question.id, decision)
    heard = agent(charge, REWORDED, keywords)
    assert ("damaged item" in heard, heard.endswith("RF-1"), gateway.total, journal.pending()) == (True, True, 80, [])
    assert [run.status for run in journal.runs()] == ["completed"]


@every_agent
def test_a_renamed_tool_asks_about_the_doubt_of_its_old_name(agent, journal):
    gateway, keywords = Gateway(), guard(journal) | {"options": {}}
    question_of(agent, charging(gateway, ConnectionError()), DAMAGED, keywords)
    renamed = charging(gateway)
    renamed.__name__ = "charge_card"
    question = asks(agent, renamed, Chat(("charge_card", REWORDED)), keywords)
    assert ("never confirmed" in question.detail, gateway.total) == (True, 80)
