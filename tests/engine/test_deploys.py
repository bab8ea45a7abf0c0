"""The code changes while runs are open."""

from decimal import Decimal
from typing import Annotated
from uuid import UUID, uuid4

import anyio
import pytest
from click.testing import CliRunner
from pydantic import BaseModel, Field, SecretStr
from world import BY_ORDER, PATIENCE, REFUND, Gateway, Listener, asked, blocked, categories, new_version_of, run

from durable_agent import (
    Agent,
    ApprovalRequiredError,
    CodeChangedError,
    ModelError,
    PermanentError,
    Retry,
    RunCancelledError,
    RunConflictError,
    Tool,
    ToolContext,
    Worker,
    tool,
)
from durable_agent.cli import main
from durable_agent.testing import ScriptedModel, call

ACROSS_RUNS = {"idempotency": "args", "idempotency_window": "cross-run"}
PAY = call("pay", to="acme", amount=50000)


def with_new_schema(gateway, **options):
    @tool(**options)
    def refund(order_id: str, cents: int):
        return gateway.post(order_id, cents, None)

    return [refund]


DEPLOYS = {
    "removed": lambda gateway: [],
    "new schema": with_new_schema,
    "read-only": lambda gateway: [gateway.refund_tool(side_effect=False)],
    "retry_safe added": lambda gateway: [gateway.refund_tool(retry_safe=True, **BY_ORDER)],
    "key removed": lambda gateway: [gateway.refund_tool(idempotency="call")],
    "key changed": lambda gateway: [gateway.refund_tool(idempotency_key="amount", idempotency_window="run")],
}


@pytest.mark.parametrize("deploy", DEPLOYS.values(), ids=DEPLOYS)
def test_doubt_outlives_a_deploy(journal, deploy):
    gateway = Gateway()
    question = blocked(journal, [gateway.refund_tool(after=[TimeoutError()], **BY_ORDER)], REFUND)
    assert blocked(journal, deploy(gateway), REFUND).id == question.id
    journal.resolve(question.id, "done", result="RF-1")
    assert run(journal, deploy(gateway), REFUND).calls[0].result == "RF-1"
    assert gateway.total == 80


@pytest.mark.parametrize(
    "deploy",
    [lambda gateway: with_new_schema(gateway, retry_safe=True), lambda gateway: [gateway.refund_tool()]],
    ids=["new schema", "retry_safe removed"],
)
def test_retry_safe_attempt_is_not_redone_by_a_tool_that_cannot_vouch_for_it(journal, deploy):
    gateway = Gateway()
    blocked(journal, [gateway.refund_tool(after=[TimeoutError()], retry_safe=True, retry=Retry(attempts=1))], REFUND)
    blocked(journal, deploy(gateway), REFUND)
    assert gateway.total == 80


def test_doubt_outlives_the_cancelling_of_its_run(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(after=[TimeoutError()], **BY_ORDER)
    question = blocked(journal, [refund], REFUND)
    journal.cancel("run")
    assert [still_open.id for still_open in journal.pending()] == [question.id]
    assert blocked(journal, [refund], REFUND, run_id="again").id == question.id
    journal.resolve(question.id, "done", result="RF-1")
    assert run(journal, [refund], REFUND, run_id="again").calls[0].result == "RF-1"
    with pytest.raises(RunCancelledError):
        run(journal, [refund], REFUND)
    assert gateway.total == 80


@pytest.mark.parametrize("options", [{"idempotency": "args"}, BY_ORDER], ids=["args", "key"])
def test_new_wording_and_a_new_parameter_with_a_default_break_no_run_and_no_key(journal, options):
    gateway = Gateway()
    with pytest.raises(ModelError):
        run(journal, [gateway.refund_tool(**options)], REFUND, ModelError("down"), instructions="Be brief.")

    @tool(**options)
    @new_version_of(gateway.refund_tool())
    def refund(amount: Decimal, order_id: str, ctx: ToolContext, note: str = "", currency: str = "USD"):
        """Send money back."""
        return gateway.post(order_id, amount, ctx.idempotency_key)

    model = Listener([REFUND, REFUND, "done"])
    result = run(journal, [refund], model=model, instructions="Be kind.")
    assert ([outcome.result for outcome in result.calls], gateway.total) == (["RF-1", "RF-1"], 80)
    assert model.heard("system") == ["Be kind."]


def test_denial_holds_when_the_tool_stops_asking_for_approval(journal):
    gateway = Gateway()
    question = asked(journal, [gateway.refund_tool(needs_approval=True)], REFUND)
    journal.resolve(question.id, "deny")
    assert (categories(run(journal, [gateway.refund_tool()], REFUND)), gateway.total) == (["not-run"], 0)


def payer(paid, currency=..., mishaps=(), **options):
    """Each call of this is another deploy of one function."""
    mishaps = list(mishaps)

    def pay(to: str, amount: Decimal, currency: str = Field(currency)):
        if mishaps:
            raise mishaps.pop()
        paid.append((amount, currency))

    return [tool(pay, **options)]


@pytest.mark.parametrize("later", [{"currency": "USD"}, {}], ids=["spelled out", "left out"])
def test_parameter_that_gains_a_default_pays_once(journal, later):
    paid = []
    run(journal, payer(paid, **ACROSS_RUNS), call("pay", to="acme", amount=5, currency="USD"))
    again = call("pay", to="acme", amount="5.00", **later)
    [outcome] = run(journal, payer(paid, "USD", **ACROSS_RUNS), again, run_id="next").calls
    assert (outcome.usable, outcome.duplicate_of, paid) == (True, ("run", 3), [(5, "USD")])


def test_new_default_and_a_new_parameter_in_one_deploy_pay_once(journal):
    paid = []
    [old] = payer(paid, **ACROSS_RUNS)
    run(journal, [old], call("pay", to="acme", amount=5, currency="USD"))

    @tool(**ACROSS_RUNS)
    @new_version_of(old)
    def pay(to: str, amount: Decimal, speed: str = "slow", currency: str = "USD", fee: int = 1):
        paid.append((amount, currency))

    assert run(journal, [pay], call("pay", to="acme", amount=5), run_id="next").calls[0].duplicate_of == ("run", 3)
    run(journal, [pay], call("pay", to="acme", amount=5, speed="fast"), run_id="other")
    assert len(paid) == 2


def test_changed_default_neither_swallows_a_new_payment_nor_repeats_an_old_one(journal):
    paid = []
    run(journal, payer(paid, "USD", **ACROSS_RUNS), PAY)
    tools = payer(paid, "EUR", **ACROSS_RUNS)
    question = asked(journal, tools, PAY, run_id="same json")
    assert 'currency was "USD" and is "EUR"' in question.detail
    for run_id, currency in enumerate(["USD", "EUR", "USD", "EUR"]):
        run(journal, tools, call("pay", to="acme", amount=50000, currency=currency), run_id=str(run_id))
    assert paid == [(50000, "USD"), (50000, "EUR")]


def test_both_effects_are_remembered_after_a_changed_default_is_approved(journal):
    paid = []
    run(journal, payer(paid, "USD", **ACROSS_RUNS), PAY)
    tools = payer(paid, "EUR", **ACROSS_RUNS)
    journal.resolve(asked(journal, tools, PAY, run_id="euros").id, "approve")
    run(journal, tools, PAY, run_id="euros")
    later = run(journal, tools, PAY, call("pay", to="acme", amount=50000, currency="USD"), run_id="later")
    assert ([outcome.duplicate_of.run_id for outcome in later.calls], len(paid)) == (["euros", "run"], 2)


@pytest.mark.parametrize("before", [ACROSS_RUNS, {}], ids=["args", "default"])
@pytest.mark.parametrize("go", [run, blocked], ids=["done", "in doubt"])
def test_identical_call_asks_when_its_tool_has_gained_a_key(journal, before, go):
    gateway = Gateway()
    go(journal, [gateway.refund_tool(after=[TimeoutError()] * (go is blocked), **before)], REFUND, thread_id="chat")
    question = asked(journal, [gateway.refund_tool(**BY_ORDER)], REFUND, run_id="next", thread_id="chat")
    assert (question.reason, gateway.total) == ("repeat", 80)


def test_old_version_does_not_drop_a_nested_field_that_was_approved(journal):
    refunded = []

    class Whole(BaseModel):
        order: str

    class Part(Whole):
        amount: int | None = None

    def deploy(kind):
        def refund(request: kind):
            refunded.append(request)

        return [tool(refund, needs_approval=True)]

    some = call("refund", request={"order": "A", "amount": 5, "invented": True})
    journal.resolve(asked(journal, deploy(Part), some).id, "approve")
    with pytest.raises(CodeChangedError, match=r"would ignore request\.amount\."):
        run(journal, deploy(Whole), some)
    run(journal, deploy(Part), some)
    assert refunded == [Part(order="A", amount=5)]


@pytest.mark.parametrize("deploy", [lambda gateway: [], with_new_schema], ids=["removed", "new schema"])
@pytest.mark.parametrize("decision", ["approve", "retry"])
def test_call_that_a_person_wanted_stops_its_run_when_the_code_cannot_make_it(journal, journal_url, deploy, decision):
    gateway, approves = Gateway(), decision == "approve"
    tools = [gateway.refund_tool(needs_approval=approves, before=[] if approves else [TimeoutError()])]
    journal.resolve((asked if approves else blocked)(journal, tools, REFUND).id, decision)
    with pytest.raises(CodeChangedError, match=r"cannot make a call of 'refund'.*Resume the run"):
        run(journal, deploy(gateway), REFUND)
    status = CliRunner().invoke(main, ["status", "--journal", journal_url])
    assert (status.exit_code, "cannot make a call" in status.output, gateway.total) == (3, True, 0)
    assert (categories(run(journal, tools, REFUND)), gateway.total) == (["ok"], 80)


@pytest.mark.parametrize("deploy", DEPLOYS.values(), ids=DEPLOYS)
def test_open_approval_binds_whatever_the_code_says(journal, deploy):
    gateway = Gateway()
    question = asked(journal, [gateway.refund_tool(needs_approval=True)], REFUND)
    assert (asked(journal, deploy(gateway), REFUND), gateway.total) == (question, 0)


def test_old_version_runs_only_the_call_that_was_approved(journal):
    gateway, both = Gateway(), [REFUND, call("refund", order_id="B", amount=5)]
    with pytest.raises(ApprovalRequiredError) as raised:
        run(journal, [gateway.refund_tool(needs_approval=True)], both)
    first, second = raised.value.pending
    journal.resolve(first.id, "approve")
    assert (asked(journal, [gateway.refund_tool()], both), gateway.total) == (second, 80)


def test_open_repeat_binds_when_the_tool_comes_to_allow_repeats(journal):
    gateway = Gateway()
    question = asked(journal, [gateway.refund_tool()], REFUND, REFUND)
    assert asked(journal, [gateway.refund_tool(idempotency="call")], REFUND, REFUND) == question
    assert gateway.total == 80


def test_run_of_a_named_agent_is_resumed_only_under_that_name(journal):
    gateway = Gateway()
    tools = [gateway.refund_tool(needs_approval=True)]
    agent = Agent(name="shop", model=ScriptedModel([REFUND, "done"]), tools=tools)
    with pytest.raises(ApprovalRequiredError) as raised:
        agent.run_sync(journal=journal, run_id="run", prompt="Help.")
    journal.resolve(raised.value.pending[0].id, "approve")
    with pytest.raises(RunConflictError, match="Agent\\(name='shop'"):
        run(journal, tools, REFUND)
    result = agent.run_sync(journal=journal, run_id="run")
    assert (run(journal), gateway.total) == (result, 80)


@pytest.mark.parametrize("when", ["before the answer", "after the answer"])
def test_approval_covers_the_default_that_was_shown(journal, when):
    paid = []
    yen, dollars = (payer(paid, currency, needs_approval=True) for currency in ("JPY", "USD"))
    first = asked(journal, yen, PAY)
    assert "currency='JPY'" in first.detail
    if when == "before the answer":
        assert asked(journal, dollars, PAY) == first
    journal.resolve(first.id, "approve")
    second = asked(journal, payer(paid, "USD"), PAY)
    assert ('currency was "JPY" and is "USD"' in second.detail, paid) == (True, [])
    journal.resolve(second.id, "approve")
    run(journal, dollars, PAY)
    assert paid == [(50000, "USD")]


@pytest.mark.parametrize("kind", ["model", "schema"])
def test_approval_covers_defaults_at_any_depth(journal, kind):
    def deploy(usual):
        class Line(BaseModel):
            amount: int
            currency: str = usual

        def pay(lines: list[Line]):
            paid.append(lines)

        if kind == "model":
            return [tool(pay, needs_approval=True)]
        schema = {"properties": {"lines": {"type": "array", "items": Line.model_json_schema()}}}
        return [Tool.from_schema(lambda args, ctx: pay(**args), schema, name="pay", needs_approval=True)]

    paid, order = [], call("pay", lines=[{"amount": 5, "currency": "GBP"}, {"amount": 50000}])
    question = asked(journal, deploy("JPY"), order)
    assert "currency='JPY'" in question.detail
    journal.resolve(question.id, "approve")
    assert ("USD" in asked(journal, deploy("USD"), order).detail, paid) == (True, [])


def test_generated_and_secret_defaults_are_neither_shown_nor_compared(journal):
    def deploy(secret):
        def pay(
            to: str,
            amount: int,
            reference: Annotated[UUID, Field(default_factory=uuid4)],
            login: SecretStr = SecretStr(secret),  # noqa: B008
            api_key: str = secret,
            database: str = f"postgresql://shop:{secret}@127.0.0.1/shop",
            token: str = "USDC",
        ):
            paid.append(amount)

        return [tool(pay, needs_approval=True)]

    paid = []
    question = asked(journal, deploy("zq-old"), PAY)
    assert question.detail == "it needs approval. It runs with the defaults token='USDC'"
    assert "zq-old" not in repr(journal._store.read(lambda db: db.all("SELECT * FROM entries")))
    journal.resolve(question.id, "approve")
    run(journal, deploy("zq-new"), PAY)
    assert paid == [50000]


def test_retry_asks_before_it_sends_another_default(journal):
    paid = []
    journal.resolve(blocked(journal, payer(paid, "JPY", [TimeoutError()]), PAY).id, "retry")
    question = asked(journal, payer(paid, "USD"), PAY)
    assert ('currency was "JPY" and is "USD"' in question.detail, paid) == (True, [])
    journal.resolve(question.id, "deny")
    assert (categories(run(journal, payer(paid, "USD"), PAY)), paid) == (["not-run"], [])


def test_repeat_is_compared_with_the_values_that_a_retry_sent_after_a_deploy(journal):
    paid = []

    def deploy(kind, mishaps):
        def pay(amount: kind):
            if mishaps:
                raise mishaps.pop()
            paid.append(amount)

        return [pay]

    script = call("pay", amount="80.00"), call("pay", amount=80)
    journal.resolve(blocked(journal, deploy(str, [TimeoutError()]), *script).id, "retry")
    assert (asked(journal, deploy(Decimal, []), *script).reason, paid) == ("repeat", [80])


def test_duplicate_does_not_carry_out_a_retry_with_another_default(journal):
    paid = []
    journal.resolve(blocked(journal, payer(paid, "JPY", [TimeoutError()], **ACROSS_RUNS), PAY).id, "retry")
    duplicate = call("pay", to="acme", amount=50000, currency="JPY")
    run(journal, payer(paid, "USD", **ACROSS_RUNS), duplicate, run_id="second")
    [first] = run(journal, payer(paid, "USD", **ACROSS_RUNS), PAY).calls
    assert (paid, first.duplicate_of.run_id) == ([(50000, "JPY")], "second")


@pytest.mark.anyio
@pytest.mark.parametrize("addition", ["tool", "sub-agent"])
async def test_old_worker_leaves_a_run_to_the_version_that_can_continue_it(journal, addition):
    gateway = Gateway()
    added, first = gateway.refund_tool(needs_approval=True), REFUND
    if addition == "sub-agent":
        added = Agent(name="clerk", model=ScriptedModel([REFUND, "Refunded."]), tools=[added]).as_tool()
        first = call("clerk", prompt="Refund A.")
    old, new = (Agent(name="shop", model=ScriptedModel([first, "done"]), tools=tools) for tools in ([], [added]))
    with pytest.raises(ApprovalRequiredError) as raised:
        await new.run(journal=journal, run_id="run", prompt="Help.")
    journal.resolve(raised.value.pending[0].id, "approve")
    with anyio.fail_after(PATIENCE):
        async with Worker(journal, [old]) as old_worker:
            with pytest.raises(CodeChangedError):
                await old_worker.result("run")
            await anyio.sleep(1.2)  # Two polls, in which it must not try again.
            assert [note.kind for note in journal.notes("run")].count("failed") == 1
            async with Worker(journal, [new]) as new_worker:
                assert (await new_worker.result("run")).output == "done"
    assert gateway.total == 80


def test_same_json_with_a_new_default_asks_also_if_another_spelling_was_refused_first(journal):
    paid, mishaps = [], [PermanentError("declined")]

    def paying(default):
        @tool
        def pay(amount: Decimal, currency: str = default):
            if mishaps:
                raise mishaps.pop()
            paid.append(currency)

        return [pay]

    respelled = call("pay", amount="80.00")
    run(journal, paying("USD"), call("pay", amount=80), respelled, thread_id="chat")
    question = asked(journal, paying("EUR"), respelled, run_id="next", thread_id="chat")
    assert (question.reason, paid) == ("repeat", ["USD"])
