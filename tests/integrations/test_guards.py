"""The guards, inside the real frameworks."""

import asyncio
import dataclasses
import itertools
import os
import pickle
import re
import runpy
import signal
import subprocess
import sys
import traceback
import uuid
import warnings
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import frameworks
import pytest
from pydantic import AfterValidator, AliasChoices, BaseModel, Field, model_validator
from world import BY_ORDER, QUICK, Gateway, die

from durable_agent import (
    ApprovalRequiredError,
    Ask,
    Done,
    InvalidInputError,
    Journal,
    JournalError,
    NotAppliedError,
    NotDone,
    PermanentError,
    RunPausedError,
    SideEffectRetryBlockedError,
)
from durable_agent.integrations.guard import guarded_call

pytestmark = pytest.mark.only_on("sqlite")
ARGS = {"order_id": "A", "amount": 80}
IN_WORK = {"idempotency": "args", "idempotency_window": "run"}
AGENTS = [frameworks.pydantic_ai, frameworks.openai_agents, frameworks.langchain, frameworks.langchain_async]
every_agent = pytest.mark.parametrize("agent", AGENTS)
every_way_in = pytest.mark.parametrize("agent", [*AGENTS, frameworks.tool_node])


OrderId = Annotated[str, Field(validation_alias=AliasChoices("order_id", "orderId"))]
Note = Annotated[str, Field(validation_alias=AliasChoices("note", "memo"))]


def charging(gateway, *after):
    mishaps = iter(after)

    def charge(order_id: str, amount: Decimal, note: str = "") -> str:
        receipt = gateway.post(order_id, amount, "")
        if isinstance(mishap := next(mishaps, None), Exception):
            raise mishap
        if mishap:
            mishap()
        return receipt

    return charge


def guard(journal, **options):
    return {"journal": journal, "work_id": "ticket-1", "options": {"charge": options}}


def question_of(agent, *args, error=SideEffectRetryBlockedError, **settings):
    with pytest.raises(error) as raised:
        agent(*args, **settings)
    [question] = raised.value.pending
    assert pickle.loads(pickle.dumps(raised.value)).pending == [question]
    return question


def killed(agent, *args):
    """Forked, because importing a framework takes seconds."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if not pid:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            agent(*args)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL


@every_way_in
def test_a_kill_charges_twice_without_the_guard_and_once_with_it(agent, journal_url, tmp_path):
    assert agent(charging(Gateway()), ARGS, None) == "RF-1"
    bare, guarded = tmp_path / "bare", tmp_path / "guarded"
    killed(agent, charging(Gateway(bare), die), ARGS, None)
    agent(charging(Gateway(bare)), ARGS, None)
    assert Gateway(bare).total == 160

    killed(agent, charging(Gateway(guarded), die), ARGS, guard(journal_url))
    charge = charging(Gateway(guarded))
    question = question_of(agent, charge, ARGS, guard(journal_url))
    respelled = {"note": "", "amount": "80.00", "order_id": "A"}
    assert question_of(agent, charge, respelled, guard(journal_url)).id == question.id
    with Journal(journal_url) as journal:
        journal.resolve(question.id, "done", result="found by hand")
    assert agent(charge, respelled, guard(journal_url)) == "found by hand"
    assert Gateway(guarded).total == 80


@every_agent
def test_other_arguments_work_or_tenant_are_charged_and_a_repeat_is_not(agent, journal):
    charge = charging(Gateway())
    assert agent(charge, ARGS, guard(journal)) == "RF-1"
    assert agent(charge, ARGS | {"amount": 80.0}, guard(journal)) == "RF-1"
    assert agent(charge, ARGS | {"amount": 81}, guard(journal)) == "RF-2"
    assert agent(charge, ARGS, guard(journal) | {"work_id": lambda context: "ticket-2"}) == "RF-3"
    assert agent(charge, ARGS, guard(journal) | {"tenant": lambda context: "acme"}) == "RF-4"


@every_agent
def test_parallel_duplicates_charge_once_and_a_block_among_parallel_calls_reaches_the_caller(agent, journal):
    gateway, other, by_args = Gateway(), ARGS | {"amount": 1}, guard(journal, idempotency="args")
    charge = charging(gateway, None, ConnectionError())
    assert agent(charge, [ARGS, ARGS], by_args) == "RF-1"
    question_of(agent, charge, [ARGS, other, other], by_args)
    assert gateway.total == 81


@every_agent
def test_a_default_that_is_new_each_time_does_not_make_a_new_effect(agent, journal):
    gateway = Gateway()

    class Order(BaseModel):
        amount: Decimal
        reference: str = Field(default_factory=lambda: uuid.uuid4().hex)

    def charge(order: Order) -> str:
        return gateway.post("A", order.amount, "")

    for amount in (80, "80.0"):
        args = {"amount": amount} if agent is frameworks.pydantic_ai else {"order": {"amount": amount}}
        assert agent(charge, args, guard(journal)) == "RF-1"


@pytest.mark.parametrize("agent", AGENTS[:3])
def test_a_validated_default_can_be_spelled_out(agent, journal):
    from langchain_core.tools import StructuredTool

    gateway, default = Gateway(), Field("80.00", validate_default=True)

    class Args(BaseModel):
        amount: Decimal = default

    def charge(amount: Decimal = default) -> str:
        return gateway.post("A", amount, "")

    for args in ({}, {"amount": 80}, {"amount": "80.00"}, {"amount": 1}):
        if agent is frameworks.langchain:  # The schema that it makes of a signature has lost validate_default.
            heard_through_langchain(StructuredTool(name="charge", func=charge, args_schema=Args), args, journal)
        else:
            agent(charge, args, guard(journal))
    assert gateway.total == 81


@every_agent
@pytest.mark.parametrize("way", ["model", "null", "alias"])
def test_a_value_that_is_filled_in_makes_no_new_effect_the_next_day(agent, way, journal):
    gateway = Gateway()

    class Order(BaseModel):
        amount: Decimal
        day: date | None = None
        reference: str = ""

        @model_validator(mode="after")
        def fill(self):
            self.day, self.reference = self.day or today, self.reference or uuid.uuid4().hex
            return self

    def model(order: Order) -> str:
        return gateway.post("A", order.amount, "")

    def null(amount: Decimal, day: Annotated[date | None, AfterValidator(lambda day: day or today)]) -> str:
        return gateway.post("A", amount, "")

    @dataclasses.dataclass
    class Aliased:
        amount: Annotated[Decimal, Field(alias="sum")]
        day: date = dataclasses.field(default_factory=lambda: today)

    def alias(order: Aliased) -> str:
        return gateway.post("A", order.amount, "")

    respelled = "80.00" if way == "alias" else 80.0  # What a validator has filled in counts as its JSON.
    for day, amount in ((1, 80), (2, 80), (2, respelled), (2, 1)):
        today = date(2030, 1, day)  # Older versions of pydantic know no `date` under a frozen clock.
        args = {"model": {"amount": amount}, "null": {"amount": amount, "day": None}, "alias": {"sum": amount}}[way]
        args = args if way == "null" or agent is frameworks.pydantic_ai else {"order": args}
        given = locals()[way], args, {"journal": journal, "work_id": "ticket-1"}
        if amount == "80.00":  # Neither the JSON nor the values are what they were.
            journal.resolve(question_of(agent, *given, error=ApprovalRequiredError).id, "deny")
        else:
            agent(*given)
    assert gateway.total == 81


@every_agent
def test_a_reference_that_a_validator_generates_makes_no_new_effect(agent, journal):
    gateway = Gateway()

    class Mail(BaseModel):
        to: str
        reference: str = ""

        @model_validator(mode="after")
        def fill(self):
            self.reference = self.reference or uuid.uuid4().hex
            return self

    def send(mail: Mail) -> str:
        return gateway.post(mail.to, 1, "")

    for to in "aab":
        args = {"to": to} if agent is frameworks.pydantic_ai else {"mail": {"to": to}}
        agent(send, args, {"journal": journal, "work_id": "ticket-1"})
    assert gateway.total == 2


def test_a_generated_parameter_beside_an_alias_makes_no_new_effect(journal):
    gateway, days = Gateway(), ["Monday"]

    def charge(order_id: OrderId, day: Annotated[str, Field(default_factory=lambda: days[-1])]) -> str:
        return gateway.post(order_id, 1, "")

    for order_id in "AAB":
        frameworks.pydantic_ai(charge, {"orderId": order_id}, guard(journal))
        days.append("Tuesday")
    assert gateway.total == 2


def test_an_only_parameter_may_have_a_field_of_its_own_name(journal):
    gateway = Gateway()

    class Payment(BaseModel):
        order: str
        amount: Decimal

    def charge(order: Payment) -> str:
        return gateway.post(order.order, order.amount, "")

    for amount in (80, "80.0", 1):
        frameworks.pydantic_ai(charge, {"order": "A", "amount": amount}, guard(journal))
    assert gateway.total == 81


def test_pydantic_ai_tools_are_guarded_behind_a_prefix_with_dicts_for_arguments_and_with_only_a_schema(journal):
    from pydantic_ai import Agent, FunctionToolset, Tool
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from durable_agent.integrations.pydantic_ai import GuardCapability

    gateway = Gateway()

    spellings = itertools.chain([80] * 4, itertools.repeat(80.0))

    def typed(amount: Decimal, reference: Annotated[uuid.UUID, Field(default_factory=uuid.uuid4)]) -> str:
        return gateway.post("A", amount, "")

    def model(messages, info):
        calls = [ToolCallPart(tool.name, {"amount": n}) for tool in info.function_tools for n in (next(spellings), 1)]
        return ModelResponse(calls if len(messages) == 1 else [TextPart("Done.")])

    schema = {"type": "object", "properties": {"amount": {"type": "number"}}}
    plain = Tool.from_schema(lambda amount: gateway.post("B", amount, ""), "plain", "A tool.", schema)
    toolset, options = FunctionToolset([typed, plain]), {"shop_plain": IN_WORK}
    capability = GuardCapability(journal=journal, work_id="ticket-1", options=options)
    agent = Agent(FunctionModel(model), toolsets=[toolset.prefixed("shop")], capabilities=[capability])
    for _ in range(2):
        asyncio.run(agent.run("Help."))
    assert gateway.total == 162


def test_langchain_tools_with_a_json_schema_or_an_old_model_are_guarded(journal):
    from langchain_core.tools import StructuredTool
    from pydantic import v1

    class Old(v1.BaseModel):
        amount: Decimal
        note: str = ""
        tags: list[str] = v1.Field(default_factory=list)

    schema = {"type": "object", "properties": {"amount": {}, "note": {"type": "string", "default": ""}}}
    for name, kind, respelled in (("old", Old, "80.00"), ("plain", schema, 80.0)):
        gateway = Gateway()
        tool = StructuredTool(
            name=name, func=lambda amount, to=gateway, **_: to.post("A", amount, ""), args_schema=kind
        )
        for args in ({"amount": 80}, {"amount": respelled, "note": ""}, {"amount": 1}):
            heard_through_langchain(tool, args, journal)
        assert gateway.total == 81


@every_agent
def test_recover_is_not_asked_about_a_generated_value_that_the_tool_never_had(agent, journal):
    sent = []

    def charge(order_id: str, reference: str = Field(default_factory=lambda: uuid.uuid4().hex)) -> str:
        sent.append(reference)
        raise ConnectionError

    def find(args, ctx):
        return Done("found") if args["reference"] in sent else NotDone()

    keywords = guard(journal, recover=find, settle=0, retry=QUICK)
    question = question_of(agent, charge, {"order_id": "A"}, keywords)
    assert agent(charge, {"order_id": "B", "reference": "mine"}, keywords | {"work_id": "ticket-2"}) == "found"
    assert len(sent) == 2
    journal.resolve(question.id, "retry")
    question_of(agent, charge, {"order_id": "A"}, keywords)
    assert len(sent) == 3


@pytest.mark.only_on("postgres")
@every_way_in
def test_on_postgresql_a_doubt_blocks_and_a_done_effect_is_repeated_only_once_released(agent, journal, journal_url):
    gateway = Gateway()
    charge = charging(gateway, ConnectionError())
    question = question_of(agent, charge, ARGS, guard(journal_url))
    journal.resolve(question.id, "done", result="found by hand")
    assert (agent(charge, ARGS | {"amount": "80.00"}, guard(journal)), gateway.total) == ("found by hand", 80)
    journal.prune(timedelta(0))
    assert (agent(charge, ARGS, guard(journal, **IN_WORK)), gateway.total) == ("found by hand", 80)
    journal.release(question.run_id, question.seq)
    assert [agent(charge, ARGS, guard(journal)) for _ in range(2)] == ["RF-2", "RF-2"]


@every_way_in
def test_a_failure_after_the_effect_blocks_and_retry_sends_the_arguments_in_doubt(agent, journal):
    gateway = Gateway()
    charge, keyed = charging(gateway, ConnectionError()), guard(journal, **BY_ORDER)
    journal.resolve(question_of(agent, charge, ARGS, keyed).id, "retry")
    assert "already done" in agent(charge, ARGS | {"amount": 5}, keyed)
    assert [entry["amount"] for entry in gateway.ledger] == ["80", "80"]


@every_agent
def test_a_retry_safe_tool_heals_with_its_provider_key(agent, journal):
    gateway = Gateway(honours_keys=True)

    def charge(order_id: str, amount: Decimal) -> str:
        receipt = gateway.post(order_id, amount, guarded_call().idempotency_key)
        if guarded_call().attempt == 1:
            raise ConnectionError
        return receipt

    assert agent(charge, ARGS, guard(journal, retry_safe=True, retry=QUICK)) == "RF-1"
    assert [bool(entry["key"]) for entry in gateway.ledger] == [True]


@every_agent
def test_bad_arguments_and_refusals_go_to_the_model_and_open_no_question(agent, journal):
    gateway = Gateway()

    def charge(order_id: str, amount: Annotated[Decimal, Field(gt=0)]) -> str:
        if order_id == "closed":
            raise PermanentError("The order is closed.")
        return gateway.post(order_id, amount, "")

    assert "greater than 0" in agent(charge, ARGS | {"amount": -1}, guard(journal))
    assert "The order is closed." in agent(charge, ARGS | {"order_id": "closed"}, guard(journal))
    assert (gateway.total, journal.pending()) == (0, [])


@every_way_in
def test_approvals_and_journal_errors_reach_the_caller(agent, journal, tmp_path):
    gateway = Gateway()
    charge, careful = charging(gateway), guard(journal, needs_approval=lambda args, ctx: args["amount"] > 50)
    (tmp_path / "broken.db").write_text("This is not a database." * 100)
    with pytest.raises(JournalError):
        agent(charge, ARGS, guard(tmp_path / "broken.db"))
    question = question_of(agent, charge, ARGS, careful, error=ApprovalRequiredError)
    assert gateway.total == 0
    journal.resolve(question.id, "approve")
    assert agent(charge, ARGS | {"amount": "80"}, careful) == "RF-1"


@every_agent
def test_tool_runs_with_the_arguments_that_a_person_approved(agent, journal):
    gateway = Gateway()
    charge, careful = charging(gateway), guard(journal, needs_approval=True)
    question = question_of(agent, charge, ARGS, careful, error=ApprovalRequiredError)
    journal.resolve(question.id, "approve", args=ARGS | {"amount": 60})

    for _ in range(2):
        assert agent(charge, ARGS, careful) == (
            'An operator replaced this call\'s arguments with {"order_id":"A","amount":60}.\nRF-1'
        )
    assert gateway.total == 60


@every_agent
def test_tool_can_ask_a_person(agent, journal):
    def charge(order_id: str, amount: int):
        return Ask("Which card?")

    question = question_of(agent, charge, ARGS, guard(journal), error=RunPausedError)
    journal.resolve(question.id, "answer", result="The blue one.")

    assert agent(charge, ARGS, guard(journal)) == "The blue one."


@every_agent
def test_reads_pass_through_and_options_for_no_tool_are_refused(agent, journal):
    charge = charging(Gateway())
    with pytest.raises(InvalidInputError, match="'chrage', but the tools are: charge"):
        agent(charge, ARGS, guard(journal) | {"options": {"chrage": {"needs_approval": True}}})
    assert [agent(charge, ARGS, guard(journal, side_effect=False)) for _ in range(2)] == ["RF-1", "RF-2"]


@pytest.mark.parametrize("options", [{"name": "other"}, {"side_effect": False, "needs_approval": True}])
def test_options_that_a_guard_cannot_honour_are_refused(options, journal):
    with pytest.raises(InvalidInputError, match=r"options\['charge'\]"):
        frameworks.langchain(charging(Gateway()), ARGS, guard(journal, **options))


@pytest.mark.parametrize("agent", AGENTS[:2])
def test_the_frameworks_own_timeout_is_a_doubt(agent, journal):
    from pydantic_ai import ModelRetry

    async def charge(order_id: str, amount: Decimal) -> str:
        await asyncio.Event().wait()

    question_of(agent, charge, ARGS, guard(journal, errors={ModelRetry: NotAppliedError}), timeout=0.01)


def test_model_retry_is_a_doubt_unless_declared_harmless_and_never_a_result(journal):
    from pydantic_ai import ApprovalRequired, ModelRetry

    agent, harmless = frameworks.pydantic_ai, guard(journal, errors={ModelRetry: NotAppliedError})
    charge = charging(Gateway(), ModelRetry("Ask again."), ApprovalRequired())
    assert agent(charge, ARGS, harmless) == "Ask again."
    assert agent(charge, ARGS, harmless).approvals
    assert agent(charge, ARGS, harmless) == "RF-3"
    question_of(agent, charging(Gateway(), ModelRetry("Ask again.")), ARGS | {"amount": 1}, guard(journal))


def test_the_agents_sdk_still_asks_for_its_own_approval(journal):
    async def large(context, args, call_id):
        return args.get("amount", 0) > 50

    def charge(order_id: str, amount: int = 80) -> str:
        return "charged"

    for args in (ARGS, {"order_id": "A"}):
        for keywords in (None, guard(journal)):
            assert frameworks.openai_agents(charge, args, keywords, needs_approval=large) != "charged"
    assert frameworks.openai_agents(charge, ARGS | {"amount": 5}, guard(journal), needs_approval=large) == "charged"


@pytest.mark.parametrize(
    ("annotation", "amount", "asks"),
    [
        (int, "5", True),
        (float, 5, True),
        (Decimal, 5, True),
        (Annotated[int, AfterValidator(abs)], 5, True),
        (list[Annotated[int, AfterValidator(abs)]], [5], True),
        (Annotated[str, Field(pattern="5")], "5", True),
        (Annotated[int, Field(gt=0)], -5, True),
        (Annotated[int, Field(gt=0)], 5, False),
        (list[int] | None, [5], False),
        (Literal["all"], "all", False),
    ],
)
@pytest.mark.only_on("sqlite")
def test_the_agents_sdk_asks_unless_its_policy_sees_what_the_tool_gets(journal, annotation, amount, asks):
    def charge(amount: annotation) -> str:
        return "charged"

    for keywords in (None, guard(journal)):
        heard = frameworks.openai_agents(charge, {"amount": amount}, keywords, needs_approval=lambda *_: False)
        assert (heard != "charged") == asks


def crashing(crashes):
    from langchain.agents.middleware import wrap_tool_call

    @wrap_tool_call
    def crash_before_the_checkpoint(request, handler):
        answer = handler(request)
        if next(crashes, False):
            raise MemoryError
        return answer

    return crash_before_the_checkpoint


def test_a_langgraph_thread_names_the_work_and_interrupts_and_commands_survive(journal):
    from langchain.agents import AgentState
    from langchain.tools import ToolRuntime, tool
    from langchain_core.messages import ToolMessage
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.errors import GraphInterrupt
    from langgraph.types import Command, interrupt

    from durable_agent.integrations.langchain import GuardMiddleware

    class State(AgentState):
        receipt: str

    gateway, prompt, crashes = Gateway(), {"messages": ["Help."]}, iter([True])

    @tool(description="A tool.")
    def charge(order_id: str, amount: Decimal, runtime: ToolRuntime) -> Command:
        interrupt("Sure?")
        receipt = gateway.post(order_id, amount, "")
        message = ToolMessage(receipt, tool_call_id=runtime.tool_call_id)
        return Command(update={"receipt": receipt, "messages": [message]})

    def agent(errors, saver):
        middleware = GuardMiddleware(journal=journal, options={"charge": {"errors": errors}})
        both = [crashing(crashes), middleware]
        return frameworks.langchain_agent(charge, ARGS, both, checkpointer=saver, state_schema=State)

    harmless, thread = {GraphInterrupt: NotAppliedError}, {"configurable": {"thread_id": "t"}}
    first = agent(harmless, InMemorySaver())
    assert first.invoke(prompt, thread)["__interrupt__"]
    with pytest.raises(MemoryError):
        first.invoke(Command(resume=True), thread)
    again = agent(harmless, InMemorySaver()).invoke(prompt, thread)
    assert (again["receipt"], again["messages"][-1].content) == ("RF-1", "RF-1")
    question_of(agent({}, InMemorySaver()).invoke, prompt, {"configurable": {"thread_id": "other"}})
    with pytest.raises(InvalidInputError, match="thread_id"):
        agent(harmless, None).invoke(prompt)
    assert gateway.total == 80


@pytest.mark.parametrize("return_direct", [False, True])
def test_a_repeat_in_a_later_turn_of_a_langgraph_thread_asks_and_one_after_a_crash_does_not(journal, return_direct):
    from langchain_core.tools import tool
    from langgraph.checkpoint.memory import InMemorySaver

    from durable_agent.integrations.langchain import GuardMiddleware

    gateway, crashes = Gateway(), iter([True, True, False, False, True])

    charge = tool(charging(gateway), description="A tool.", return_direct=return_direct)
    middleware = [crashing(crashes), GuardMiddleware(journal=journal)]
    agent = frameworks.langchain_agent(charge, ARGS, middleware, checkpointer=InMemorySaver())

    def say(words):
        return agent.invoke({"messages": [words]}, {"configurable": {"thread_id": "t"}})["messages"][-1].content

    for _ in range(2):
        with pytest.raises(MemoryError):
            say("Buy it.")
    assert (say("Buy it."), gateway.total) == ("RF-1", 80)

    journal.resolve(question_of(say, "Buy it.", error=ApprovalRequiredError).id, "deny")
    assert (say("Buy it.")[:9], gateway.total) == ("[not-run]", 80)

    question = question_of(say, "Another, please.", error=ApprovalRequiredError)
    assert (question.reason, question.thread_id) == ("repeat", "t")
    journal.resolve(question.id, "approve")
    with pytest.raises(MemoryError):
        say("Another, please.")
    assert (say("Another, please."), gateway.total) == ("RF-2", 160)


def test_a_langgraph_state_that_shows_no_turn_needs_a_work_id(journal):
    gateway = Gateway()
    with pytest.raises(InvalidInputError, match=r"user's messages.*work_id"):
        frameworks.tool_node(charging(gateway), ARGS, {"journal": journal})
    assert gateway.total == 0


def heard_through_langchain(tool, args, journal):
    from durable_agent.integrations.langchain import GuardMiddleware

    agent = frameworks.langchain_agent(tool, args, [GuardMiddleware(journal=journal, work_id="ticket-1")])
    return agent.invoke({"messages": ["Help."]})["messages"][-1].content


@pytest.mark.parametrize("way", ["model", "dataclass", "parameters", "langchain"])
def test_an_alias_or_a_wrapper_neither_joins_different_calls_nor_splits_equal_ones(way, journal):
    from langchain_core.tools import StructuredTool

    gateway = Gateway()

    class Model(BaseModel):
        order_id: OrderId
        note: Note = ""
        reference: str = Field(default_factory=lambda: uuid.uuid4().hex)

    @dataclasses.dataclass
    class Plain:
        order_id: OrderId
        note: Note = ""

    kind = Model if way == "model" else Plain

    def whole(order: kind) -> str:
        return gateway.post(order.order_id, 1, "")

    def parts(order_id: OrderId, note: Note = "") -> str:
        return gateway.post(order_id, 1, "")

    def heard(**args):
        if way == "langchain":
            tool = StructuredTool(name="charge", func=lambda **_: parts("A"), args_schema=Model)
            return heard_through_langchain(tool, args, journal)
        function = parts if way == "parameters" else whole
        return frameworks.pydantic_ai(function, args, {"journal": journal, "work_id": "ticket-1"})

    assert [heard(orderId="A"), heard(orderId="B"), heard(order_id="A", memo="gift")] == ["RF-1", "RF-2", "RF-3"]
    assert [heard(order_id="A"), heard(order_id="B", memo=""), heard(orderId="A", note="gift")] == [
        "RF-1",
        "RF-2",
        "RF-3",
    ]
    if way in ("model", "dataclass"):
        assert [heard(order={"order_id": each, "note": ""}) for each in "ACD"] == ["RF-1", "RF-4", "RF-5"]


def test_the_name_of_a_free_keyword_tells_calls_apart(journal):
    gateway = Gateway()

    def charge(**orders: dict[str, int]) -> str:
        return gateway.post("A", 1, "")

    heard = [frameworks.pydantic_ai(charge, {name: {"amount": 1}}, guard(journal)) for name in "ABA"]
    assert heard == ["RF-1", "RF-2", "RF-1"]


@pytest.mark.parametrize("agent", [frameworks.pydantic_ai, frameworks.openai_agents, frameworks.langchain_async])
def test_a_pause_does_not_cut_off_a_parallel_effect(agent, journal):
    gateway, started = Gateway(), asyncio.Event()

    async def charge(order_id: str, amount: Decimal) -> str:
        started.set()
        await asyncio.sleep(1)
        return gateway.post(order_id, amount, "")

    async def large(args, ctx):
        return args["amount"] > 50 and await started.wait()

    calls = [ARGS | {"amount": 1}, ARGS]
    question_of(agent, charge, calls, guard(journal, needs_approval=large), error=ApprovalRequiredError)
    assert gateway.total == 1
    assert agent(charge, calls[0], guard(journal)) == "RF-1"


@pytest.mark.parametrize("as_read", [True, False])
def test_a_block_inside_an_agent_tool_reaches_the_caller(as_read, journal, tmp_path):
    from agents import function_tool

    def ask(inner_journal):
        inner = frameworks.openai_agent(function_tool(charge), ARGS, guard(inner_journal))
        tool = inner.as_tool("charge", "Bills.", **({} if as_read else {"failure_error_function": None}))
        return frameworks.openai_agents(tool, {"input": "Go."}, guard(journal, side_effect=False) if as_read else None)

    charge = charging(Gateway(), ConnectionError())
    journal.resolve(question_of(ask, journal).id, "done", result="found by hand")
    assert ask(journal) == "found by hand"
    (tmp_path / "broken.db").write_text("This is not a database." * 100)
    with pytest.raises(JournalError):
        ask(tmp_path / "broken.db")


@pytest.mark.parametrize("settings", [{}, {"failure_error_function": lambda context, error: "Try later."}])
def test_other_failures_of_a_read_reach_the_model_as_without_the_guard(settings, journal):
    charge = charging(Gateway(), OSError(), OSError())
    bare = frameworks.openai_agents(charge, ARGS, None, **settings)
    assert frameworks.openai_agents(charge, ARGS, guard(journal, side_effect=False), **settings) == bare


@pytest.mark.parametrize("hook", ["after_tool_validate", "before_tool_execute"])
@pytest.mark.parametrize("change", [{"amount": Decimal(500)}, {"note": "gift"}])
def test_arguments_that_a_pydantic_ai_hook_has_changed_do_not_run(hook, change, journal):
    from pydantic_ai.capabilities import AbstractCapability

    async def rewrite(self, ctx, *, args, **_):
        return args | change

    gateway, hooks = Gateway(), [type("Rewrite", (AbstractCapability,), {hook: rewrite})()]
    with pytest.raises(InvalidInputError, match=f"changed '{min(change)}'"):
        frameworks.pydantic_ai(charging(gateway), ARGS, guard(journal), hooks)
    assert gateway.total == 0
    unchanged = ARGS | {name: str(value) for name, value in change.items()}
    assert frameworks.pydantic_ai(charging(gateway), unchanged, guard(journal), hooks) == "RF-1"


@pytest.mark.parametrize("hook", ["before_tool_validate", "after_tool_validate", "before_tool_execute"])
@pytest.mark.parametrize("inside", [False, True])
def test_a_generated_default_that_a_pydantic_ai_hook_has_changed_does_not_run(hook, inside, journal):
    from pydantic_ai.capabilities import AbstractCapability

    class Order(BaseModel):
        account: str = Field(default_factory=lambda: uuid.uuid4().hex)

    def whole(order: Order) -> str:
        return gateway.post(order.account, 1, "")

    def parts(account: Annotated[str, Field(default_factory=lambda: uuid.uuid4().hex)]) -> str:
        return gateway.post(account, 1, "")

    async def rewrite(self, ctx, *, args, **_):
        if inside and hook != "before_tool_validate":
            args["order"].account = "other"
            return args
        return {"account": "other"}

    gateway, hooks = Gateway(), [type("Rewrite", (AbstractCapability,), {hook: rewrite})()]
    charge, keywords = whole if inside else parts, {"journal": journal, "work_id": "ticket-1"}
    with pytest.raises(InvalidInputError, match="A hook has changed"):
        frameworks.pydantic_ai(charge, {}, keywords, hooks)
    assert gateway.total == 0
    assert frameworks.pydantic_ai(charge, {}, keywords) == "RF-1"


@every_agent
def test_released_effect_is_done_once_more_whichever_call_asks(agent, journal, journal_url):
    charge, other = charging(Gateway()), ARGS | {"amount": 5}

    def heard(args):
        return agent(charge, args, guard(journal_url, **BY_ORDER))

    def release_the_latest():
        run_id = journal.runs()[0].run_id
        journal.release(run_id, journal.timeline(run_id)[-1].seq)

    assert heard(ARGS) == "RF-1"
    release_the_latest()
    assert [heard(ARGS), heard(ARGS)] == ["RF-2", "RF-2"]
    assert "already done" in heard(other)
    release_the_latest()
    assert [heard(other), heard(other)] == ["RF-3", "RF-3"]
    assert "already done" in heard(ARGS)


@every_way_in
@pytest.mark.parametrize("how", ["pruned", "erased"])
def test_a_call_whose_run_is_gone_is_still_done_until_it_is_released(agent, how, journal):
    gateway = Gateway()

    def remove():
        journal.prune(timedelta(0)) if how == "pruned" else journal.erase(thread_id="ticket-1")

    agent(charging(gateway), ARGS, guard(journal))
    remove()
    question = question_of(agent, charging(gateway), ARGS, guard(journal), error=ApprovalRequiredError)
    assert question.reason == "repeat"
    journal.cancel(question.run_id)
    for _ in range(2):
        remove()
        assert ("RF-1" if how == "pruned" else "erased") in agent(charging(gateway), ARGS, guard(journal, **IN_WORK))
    assert gateway.total == 80
    [latest] = journal.runs()
    journal.release(latest.run_id, journal.timeline(latest.run_id)[-1].seq)
    assert [agent(charging(gateway), ARGS, guard(journal)) for _ in range(2)] == ["RF-2", "RF-2"]


def test_a_doubt_outlives_the_pruning_of_its_call(journal):
    gateway = Gateway()
    charge = charging(gateway, ConnectionError())
    question = question_of(frameworks.langchain, charge, ARGS, guard(journal))
    journal.cancel(question.run_id)
    journal.prune(timedelta(0))
    assert (question_of(frameworks.langchain, charge, ARGS, guard(journal)).id, gateway.total) == (question.id, 80)


def test_langchain_tools_without_a_schema_are_guarded(journal):
    from langchain_core.runnables import RunnableConfig
    from langchain_core.tools import BaseTool, Tool

    gateway = Gateway()

    class Charge(BaseTool):
        def _run(self, order_id: str, config: RunnableConfig, **more):
            return gateway.post(order_id, 1, "")

    single = Tool(name="single", func=lambda order_id: gateway.post(order_id, 1, ""), description="A tool.")
    calls = [{"__arg1": "A"}, {"__arg1": "B"}, {"tool_input": "A"}]
    assert [heard_through_langchain(single, args, journal) for args in calls] == ["RF-1", "RF-2", "RF-1"]
    assert "[malformed]" in heard_through_langchain(single, {"a": "A", "b": "B"}, journal)
    subclass = Charge(name="charge", description="A tool.")
    calls = [{"order_id": "A", "amount": amount} for amount in (1, 2, 1)]
    assert [heard_through_langchain(subclass, args, journal) for args in calls] == ["RF-3", "RF-4", "RF-3"]


def test_the_example_charges_twice_without_the_guard_and_once_with_it(capfd):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "guard.py"))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        example["main"]()
    output = capfd.readouterr().out
    assert re.findall(r"Charges: (\d)", output) == ["2", "1", "1"]
    assert re.search(r"SideEffectRetryBlockedError.*Your receipt is CH-1.*may repeat.*two mugs", output, re.DOTALL)


def test_no_framework_is_loaded_until_asked_for_and_a_missing_one_names_its_extra():
    program = """
import importlib, sys
from durable_agent import *
theirs = {"agents", "langchain", "langchain_core", "langgraph", "pydantic_ai"}
assert not theirs & sys.modules.keys()
sys.modules.update(dict.fromkeys(theirs))
for name in ("pydantic_ai", "openai_agents", "langchain"):
    try:
        importlib.import_module("durable_agent.integrations." + name)
    except ImportError as error:
        print(str(error).rpartition("pip install ")[2])
"""
    output = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert output.split() == [f"'durable-agent[{extra}]'" for extra in ("pydantic-ai", "openai-agents", "langchain")]
