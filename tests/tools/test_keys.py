"""What counts as the same effect, and the key that the provider sees."""

import uuid
from collections.abc import Iterable
from datetime import date
from typing import Annotated, Any

import freezegun
import pydantic
import pytest
from pydantic import AfterValidator, BeforeValidator, Field
from spellings import DIFFERENT, SAME, UNSURE, Booked, Dated, Day, Entry, Invoice, Line, Period, Reference, Term, values
from world import BY_ORDER, QUICK, REFUND, Gateway, Listener, asked, categories, run

from durable_agent import JournalError, PermanentError, ToolCall, ToolContext, tool
from durable_agent.testing import call, tool_context


def keys_used(journal, annotation, spellings, **options):
    """Call one tool with each spelling of its arguments, and return the provider key of each effect."""
    keys = []

    @tool(**options or {"idempotency": "args"})
    def act(a: annotation, ctx: ToolContext, b: Any = 2):
        keys.append(ctx.idempotency_key)

    result = run(journal, [act], *(ToolCall("act", spelling) for spelling in spellings))
    assert categories(result) == ["ok"] * len(spellings)
    return keys


@pytest.mark.parametrize("options", [{}, {"idempotency_key": ("a", "b"), "idempotency_window": "run"}])
@pytest.mark.parametrize(("annotation", "spellings"), SAME.values(), ids=SAME)
def test_spellings_of_one_value_are_one_effect(journal, annotation, spellings, options):
    assert len(keys_used(journal, annotation, spellings, **options)) == 1


@pytest.mark.parametrize(("annotation", "spellings"), DIFFERENT.values(), ids=DIFFERENT)
def test_different_values_are_different_effects(journal, annotation, spellings):
    assert len(set(keys_used(journal, annotation, spellings))) == len(spellings)


@pytest.mark.parametrize("decision", ["approve", "deny"])
@pytest.mark.parametrize(("annotation", "spellings"), UNSURE.values(), ids=UNSURE)
def test_call_that_may_or_may_not_be_the_same_asks_a_person(journal, annotation, spellings, decision):
    keys = []

    @tool(idempotency="args")
    def act(a: annotation, ctx: ToolContext):
        keys.append(ctx.idempotency_key)

    calls = [ToolCall("act", spelling) for spelling in spellings[:2]]
    question = asked(journal, [act], *calls)
    assert (question.reason, len(keys)) == ("repeat", 1)
    journal.resolve(question.id, decision)
    assert categories(run(journal, [act], *calls)) == ["ok", "ok" if decision == "approve" else "not-run"]
    assert len(keys) == len(set(keys)) == 1 + (decision == "approve")


@pytest.mark.parametrize("case", ["model with __iter__", "alias", "members of a union", "custom type", "iterable"])
def test_different_values_of_a_key_parameter_are_different_effects(journal, case):
    annotation, spellings = DIFFERENT[case]
    keys = keys_used(journal, annotation, spellings, idempotency_key="a", idempotency_window="run")
    assert len(set(keys)) == len(spellings)


@pytest.mark.parametrize(("factory", "text"), [(list, "[]"), (lambda: ["ops"], '["ops"]')])
def test_list_that_a_factory_always_makes_can_be_spelled_out(journal, factory, text):
    kind = Annotated[list[str], Field(default_factory=factory)]
    assert len(keys_used(journal, kind, ["{}", *values(text)])) == 1


@pytest.mark.parametrize(
    "factory",
    [lambda: date.today(), lambda on=date.today: on(), (lambda on: lambda: on())(date.today)],
    ids=["global", "parameter", "closure"],
)
def test_date_that_is_sent_on_the_day_when_it_is_the_default_is_the_same_effect_later(journal, factory):
    done = []
    for day in ("2030-01-01", "2030-01-02"):

        @tool(idempotency="args", idempotency_window="cross-run")
        def book(a: Annotated[date, Field(default_factory=factory)]):
            done.append(a)

        with freezegun.freeze_time(day, tick=True, real_asyncio=True):
            run(journal, [book], call("book", a="2030-01-01"), run_id=day)
    assert done == [date(2030, 1, 1)]


@pytest.mark.parametrize(
    ("kind", "blank"),
    [
        (Annotated[Day, Field(default=None, validate_default=True)], {}),
        (Annotated[date, Field(default_factory=lambda: date.today())], {}),
        (Annotated[str, AfterValidator(lambda given: given or str(date.today()))], {"a": ""}),
        (Reference, {"a": None}),
        (Entry, {"a": {"n": 1}}),
        (Invoice, {"a": {}}),
        (dict[int, Period], {"a": {"7": {}}}),
        (set[Period], {"a": [{}]}),
        (pydantic.Json[Period], {"a": "{}"}),
        *((Annotated[kind, Field(default_factory=kind)], {}) for kind in (Period, Term)),
        *((kind, {"a": {"amount": 8} | blank}) for kind in (Dated, Booked) for blank in ({}, {"day": None})),
    ],
)
def test_same_json_asks_when_what_is_filled_in_comes_out_differently(journal, kind, blank):
    done = []
    for day, go in (("2030-01-01", run), ("2030-01-02", asked)):

        @tool(idempotency="args", idempotency_window="cross-run")
        def book(a: kind):
            done.append(a)

        with freezegun.freeze_time(day, tick=True, real_asyncio=True):
            go(journal, [book], call("book", **blank), run_id=day)
        assert len(done) == 1


@pytest.mark.parametrize(
    ("kind", "text", "key"),
    [(Period, "{}", lambda args: args["a"]), (list[Period], "[{}]", lambda args: args["a"]), (Day, "null", "a")],
)
def test_key_with_a_generated_part_asks_the_next_day(journal, kind, text, key):
    done = []

    @tool(idempotency_key=key, idempotency_window="cross-run")
    def book(a: kind):
        done.append(a)

    twice = [ToolCall("book", *values(text))] * 2
    with freezegun.freeze_time("2030-01-01", tick=True, real_asyncio=True):
        assert categories(run(journal, [book], *twice)) == ["ok", "ok"]
    with freezegun.freeze_time("2030-01-02", tick=True, real_asyncio=True):
        journal.resolve(asked(journal, [book], *twice, run_id="next").id, "approve")
        assert len(done) == 1
        assert categories(run(journal, [book], *twice, run_id="next")) == ["ok", "ok"]
    assert len(done) == 2


def test_key_function_that_adds_the_date_names_each_days_effect(journal):
    done = []

    @tool(idempotency_key=lambda args: (args["to"], date.today()), idempotency_window="cross-run")
    def report(to: str):
        done.append(to)

    for day in ("2030-01-01", "2030-01-02"):
        with freezegun.freeze_time(day, tick=True, real_asyncio=True):
            run(journal, [report], call("report", to="ops"), call("report", to="ops"), run_id=day)
    assert len(done) == 2


@pytest.mark.parametrize(
    "options", [{"idempotency": "args"}, {"idempotency_key": "order", "idempotency_window": "run"}]
)
def test_record_that_a_validator_looks_up_is_the_same_effect_after_the_effect_has_changed_it(journal, options):
    orders = {"A": Line(price=80), "B": Line(price=80)}

    @tool(**options)
    def refund(order: Annotated[Line, BeforeValidator(orders.get)]):
        order.quantity -= 1

    run(journal, [refund], *(call("refund", order=each) for each in "ABAB"))
    assert [order.quantity for order in orders.values()] == [0, 0]


def test_naming_the_effect_leaves_an_iterable_argument_whole(journal):
    sent = []

    def notify(recipients: Iterable[str]):
        sent.extend(recipients)

    run(journal, [notify], call("notify", recipients=["ann", "bob"]))
    assert sent == ["ann", "bob"]


def test_journal_failure_in_a_key_function_stops_the_run(journal):
    def key(args):
        raise JournalError("The disk is full.")

    with pytest.raises(JournalError, match="disk is full"):
        run(journal, [Gateway().refund_tool(idempotency_key=key, idempotency_window="run")], REFUND)


async def both(args):
    return args["a"], args["b"]


@pytest.mark.parametrize("key", [("a", "b"), lambda args: (args["a"], args["b"]), both], ids=["names", "sync", "async"])
def test_parts_of_a_key_do_not_run_together(journal, key):
    spellings = ['{"a":"a:b","b":"c"}', '{"a":"a","b":"b:c"}'] * 2
    keys = keys_used(journal, str, spellings, idempotency_key=key, idempotency_window="run")
    assert len(keys) == len(set(keys)) == 2


@pytest.mark.parametrize(
    ("key", "category"),
    [(lambda args: args["nope"], "permanent"), (lambda args: None, "malformed"), (lambda args: "", "malformed")],
    ids=["raises", "None", "empty"],
)
def test_key_function_that_gives_no_key_lets_nothing_run(journal, key, category):
    gateway = Gateway()
    refund = gateway.refund_tool(idempotency_key=key, idempotency_window="cross-run")
    result = run(journal, [refund], REFUND, call("refund", order_id="B", amount=5))
    assert [(outcome.category, outcome.duplicate_of) for outcome in result.calls] == [(category, None)] * 2
    assert gateway.keys == []


def test_empty_key_parameter_lets_nothing_run(journal):
    gateway = Gateway()
    result = run(journal, [gateway.refund_tool(**BY_ORDER)], call("refund", order_id="", amount=5))
    assert (categories(result), gateway.keys) == (["malformed"], [])


def test_two_tenants_with_one_order_id_share_nothing(journal):
    gateway = Gateway(honours_keys=True)
    refund = gateway.refund_tool(**BY_ORDER)
    for number, tenant in enumerate(["acme", "globex", None, "None"], 1):
        model = Listener([REFUND, "done"])
        run(journal, [refund], model=model, run_id=f"run-{number}", prompt=f"{number}", thread_id="chat", tenant=tenant)
        assert (model.heard("user"), model.heard()) == ([f"{number}"], [f"RF-{number}"])
    assert len(gateway.ledger) == len(set(gateway.keys)) == 4


def test_another_card_after_a_decline_runs_under_a_new_provider_key(journal):
    attempts = []

    @tool(retry_safe=True, **BY_ORDER)
    def charge(order_id: str, card: str, ctx: ToolContext):
        attempts.append((card, ctx.idempotency_key))
        if card == "expired":
            raise PermanentError("declined")

    result = run(journal, [charge], *(call("charge", order_id="A", card=card) for card in ("expired", "good", "spare")))
    assert categories(result) == ["permanent", "ok", "not-run"]
    assert [card for card, _ in attempts] == ["expired", "good"]
    assert attempts[0][1] != attempts[1][1]


@pytest.mark.parametrize("options", [BY_ORDER, {"idempotency": "args"}, {}], ids=["key", "args", "default"])
def test_provider_key_survives_the_loss_of_the_journal(journal, tmp_path, options):
    gateway = Gateway(honours_keys=True)
    run(journal, [gateway.refund_tool(**options)], REFUND)
    run(tmp_path / "restored.db", [gateway.refund_tool(**options)], call("shifts_the_position"), REFUND)
    assert (len(gateway.keys), gateway.total) == (2, 80)


def test_provider_key_is_short_ascii_and_shows_no_argument(journal):
    gateway = Gateway()
    run(journal, [gateway.refund_tool(**BY_ORDER)], call("refund", order_id="ORD-é" * 50, amount=1), tenant="münchen")
    [key] = gateway.keys
    assert key.isascii()
    assert 32 <= len(key) <= 64
    assert "ORD" not in key


def test_uuid_of_the_key_is_kept_by_a_retry_and_differs_between_effects(journal):
    seen = []

    @tool(retry_safe=True, retry=QUICK)
    def charge(order_id: str, ctx: ToolContext):
        seen.append(ctx.idempotency_uuid)
        if len(seen) == 1:
            raise TimeoutError

    run(journal, [charge], call("charge", order_id="A"), call("charge", order_id="B"))
    assert seen[0] == seen[1] == str(uuid.UUID(seen[0], version=4)) != seen[2]
    assert tool_context(idempotency_key="").idempotency_uuid == ""
    # Providers have seen these, so the formula must stay. SHA-256 of "abc" starts with ba7816bf8f01cfea4141.
    assert tool_context(idempotency_key="abc").idempotency_uuid == "ba7816bf-8f01-4fea-8141-40de5dae2223"
