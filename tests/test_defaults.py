"""`recover` and retries get the defaults that the attempt in doubt had, or a person is asked."""

from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field
from world import QUICK, blocked, run

from durable_agent import Done, NotDone, tool
from durable_agent.testing import call

SEND = call("send", transfers=[{"amount": 80}])
NOT_GIVEN = object()


class Transfer(BaseModel):
    amount: int
    reference: UUID = Field(default_factory=uuid4)


class Bank:
    """Its first confirmation is lost."""

    def __init__(self):
        self.references = []

    def find(self, args, ctx):
        return Done("found") if args["transfers"][0].reference in self.references else NotDone()

    def tool(self, **options):
        @tool(settle=0, retry=QUICK, **options)
        def send(transfers: list[Transfer], memo: str = NOT_GIVEN):
            assert memo is NOT_GIVEN
            self.references.append(transfers.pop().reference)
            if len(self.references) == 1:
                raise TimeoutError
            return "sent"

        return send


def test_recover_is_asked_about_the_generated_value_that_was_sent(journal):
    bank = Bank()
    assert run(journal, [bank.tool(recover=bank.find)], SEND).calls[0].result == "found"
    assert len(bank.references) == 1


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
