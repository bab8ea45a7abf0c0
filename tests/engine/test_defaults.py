"""`recover` and retries get the defaults that the attempt in doubt had, or a person is asked."""

from contextlib import nullcontext
from typing import Annotated, NamedTuple
from uuid import UUID, uuid4

import pytest
from pydantic import AfterValidator, BaseModel, Field, PrivateAttr
from world import QUICK, blocked, run

from durable_agent import Done, NotAppliedError, NotDone, SideEffectRetryBlockedError, ToolContext, tool
from durable_agent.testing import call

SEND = call("send", transfers=[{"amount": 80}])
NOT_GIVEN = object()


class Transfer(BaseModel, frozen=True):
    amount: int
    reference: UUID = Field(default_factory=uuid4)


class Bank:
    def __init__(self):
        self.references = []

    def find(self, args, ctx):
        return Done("found") if args["transfers"][0].reference in self.references else NotDone()

    def tool(self, mutates=False, lost=(1,), **options):
        """`lost` says which attempts get no confirmation."""

        @tool(settle=0, retry=QUICK, **options)
        def send(transfers: list[Transfer], memo: str = NOT_GIVEN):
            assert memo is NOT_GIVEN
            self.references.append(transfers[0].reference)
            if mutates:
                transfers.clear()
            if len(self.references) in lost:
                raise TimeoutError
            return "sent"

        return send


def test_recover_is_asked_about_the_generated_value_that_was_sent(journal):
    bank = Bank()
    assert run(journal, [bank.tool(recover=bank.find)], SEND).calls[0].result == "found"
    assert len(bank.references) == 1


def test_recover_is_asked_about_the_value_that_a_validator_put_in_place_of_a_blank(journal):
    sent = []

    @tool(settle=0, retry=QUICK, recover=lambda args, ctx: Done() if args["reference"] in sent else NotDone())
    def send(reference: Annotated[str | None, AfterValidator(lambda given: given or uuid4().hex)]):
        sent.append(reference)
        raise TimeoutError

    assert run(journal, [send], call("send", reference=None)).calls[0].usable
    assert len(sent) == 1


def test_retry_sends_the_same_generated_value(journal):
    bank = Bank()
    assert run(journal, [bank.tool(retry_safe=True)], SEND).calls[0].result == "sent"
    first, second = bank.references
    assert first == second


def test_person_is_asked_once_the_generated_value_is_lost(journal):
    bank = Bank()
    question = blocked(journal, [bank.tool()], SEND)
    assert blocked(journal, [bank.tool(recover=bank.find)], SEND).id == question.id
    assert len(bank.references) == 1
    journal.resolve(question.id, "retry")
    assert run(journal, [bank.tool(recover=bank.find)], SEND).calls[0].result == "sent"


def test_person_is_asked_if_the_attempt_has_changed_the_generated_value(journal):
    bank = Bank()
    blocked(journal, [bank.tool(mutates=True, recover=bank.find)], SEND)
    assert len(bank.references) == 1


def test_recover_is_asked_about_the_last_of_several_generated_values(journal):
    bank = Bank()

    @tool(recover=bank.find, settle=0, retry=QUICK)
    def send(transfers: list[Transfer], ctx: ToolContext):
        if ctx.attempt == 1:
            raise NotAppliedError
        bank.references.append(transfers[0].reference)
        raise TimeoutError

    [outcome] = run(journal, [send], SEND).calls
    assert (outcome.result, outcome.attempts, len(bank.references)) == ("found", 2, 1)


def test_duplicate_that_carries_out_a_retry_leaves_a_trace_too(journal):
    bank, keyed = Bank(), {"lost": (1, 2), "idempotency_key": lambda args: "rent", "idempotency_window": "cross-run"}
    journal.resolve(blocked(journal, [bank.tool(**keyed)], SEND).id, "retry")
    duplicate = call("send", transfers=[{"amount": "80"}])
    blocked(journal, [bank.tool(**keyed)], duplicate, run_id="second")
    blocked(journal, [bank.tool(recover=bank.find, **keyed)], duplicate, run_id="second")
    assert len(bank.references) == 2


class Private(BaseModel):
    amount: int
    _reference: UUID = PrivateAttr(default_factory=uuid4)


class Pair(NamedTuple):
    amount: int
    reference: Annotated[UUID, Field(default_factory=uuid4)]


class Plain(BaseModel, frozen=True):
    amount: int
    tags: frozenset[str] = frozenset("abc")


@pytest.mark.parametrize("kind", [set[Transfer], list[Private], list[Pair], set[Plain]])
def test_generated_value_is_noticed_wherever_it_is(journal, kind):
    def send(transfers: kind):
        raise TimeoutError

    blocked(journal, [send], SEND)
    with nullcontext() if kind == set[Plain] else pytest.raises(SideEffectRetryBlockedError):
        run(journal, [tool(send, recover=lambda args, ctx: Done())], SEND)


def test_tool_gets_the_very_object_that_a_validator_looked_up(journal):
    accounts = {"ann": {"balance": 100}}

    @tool(retry_safe=True)
    def debit(account: Annotated[str, AfterValidator(lambda name: accounts[name])], transfer: Transfer):
        account["balance"] -= transfer.amount

    run(journal, [debit], call("debit", account="ann", transfer={"amount": 10}))
    assert accounts == {"ann": {"balance": 90}}


@pytest.mark.parametrize("now", ["eu", "us"])
def test_deploy_that_changes_a_default_does_not_clear_a_doubt(journal, now):
    paid = []

    def pay(order: str, account: str = "eu", memo: str = NOT_GIVEN):
        paid.append(account)
        raise TimeoutError

    @tool(name="pay", settle=0, recover=lambda args, ctx: Done("found") if args["account"] in paid else NotDone())
    def deployed(order: str, account: str = now, memo: str = NOT_GIVEN, new: int = 1):
        paid.append(account)

    blocked(journal, [pay], call("pay", order="A"))
    if now == "eu":
        assert run(journal, [deployed], call("pay", order="A")).calls[0].result == "found"
    else:
        blocked(journal, [deployed], call("pay", order="A"))
    assert paid == ["eu"]
