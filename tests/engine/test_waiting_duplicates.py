"""A call that waits for another call's doubt must never be given the outcome of a different effect."""

from world import asked, blocked, run

from durable_agent import PermanentError, tool
from durable_agent.testing import call

PAY = call("pay", amount=80)
PAY_DOLLARS = call("pay", amount=80, currency="USD")


class Bank:
    """The first request is lost on its way, and the next ones meet `mishaps`."""

    def __init__(self, *mishaps):
        self.paid, self.mishaps = [], [TimeoutError(), *mishaps]

    def tools(self, default):
        @tool(idempotency="args", idempotency_window="cross-run")
        def pay(amount: int, currency: str = default):
            if self.mishaps:
                raise self.mishaps.pop(0)
            self.paid.append(currency)
            return f"paid in {currency}"

        return [pay]


def retried_while_waiting(journal, bank, **waiting):
    """The run "first" is in doubt about dollars, other runs wait for the same payment, and a person says "retry"."""
    question = blocked(journal, bank.tools("USD"), PAY, run_id="first")
    for run_id, same in waiting.items():
        assert blocked(journal, bank.tools("USD"), same, run_id=run_id) == question
    journal.resolve(question.id, "retry")


def test_waiting_call_is_not_answered_by_other_values_that_ran_after_a_refusal(journal):
    bank = Bank(PermanentError("declined"))
    retried_while_waiting(journal, bank, second=PAY_DOLLARS)
    run(journal, bank.tools("USD"), PAY, run_id="first")
    run(journal, bank.tools("EUR"), PAY, run_id="euros")
    assert run(journal, bank.tools("EUR"), PAY_DOLLARS, run_id="second").calls[0].result == "paid in USD"
    assert bank.paid == ["EUR", "USD"]


def test_waiting_call_is_not_answered_by_a_retry_that_was_approved_with_a_new_default(journal):
    bank = Bank()
    retried_while_waiting(journal, bank, second=PAY_DOLLARS)
    journal.resolve(asked(journal, bank.tools("EUR"), PAY, run_id="first").id, "approve")
    run(journal, bank.tools("EUR"), PAY, run_id="first")
    assert run(journal, bank.tools("EUR"), PAY_DOLLARS, run_id="second").calls[0].result == "paid in USD"
    assert bank.paid == ["EUR", "USD"]


def test_waiting_call_does_not_turn_a_retry_into_a_payment_with_a_new_default(journal):
    bank = Bank()
    retried_while_waiting(journal, bank, second=PAY, third=PAY_DOLLARS)
    question = asked(journal, bank.tools("EUR"), PAY, run_id="second")
    assert ('currency was "USD" and is "EUR"' in question.detail, bank.paid) == (True, [])
    journal.resolve(question.id, "approve")
    run(journal, bank.tools("EUR"), PAY, run_id="second")
    assert run(journal, bank.tools("EUR"), PAY_DOLLARS, run_id="third").calls[0].result == "paid in USD"
    assert bank.paid == ["EUR", "USD"]


def test_call_whose_default_changes_back_takes_the_effect_that_was_refused_with_it(journal):
    # Which of the two effects the journal finds first depends on their hashes, so several amounts are tried.
    for amount in range(8):
        bank, pay, retried = Bank(), call("pay", amount=amount), {"run_id": f"retried-{amount}"}
        bank.mishaps.insert(0, PermanentError("declined"))
        run(journal, bank.tools("EUR"), pay, run_id=f"refused-{amount}")
        journal.resolve(blocked(journal, bank.tools("USD"), pay, **retried).id, "retry")
        journal.resolve(asked(journal, bank.tools("EUR"), pay, **retried).id, "approve")
        run(journal, bank.tools("EUR"), pay, **retried)
        assert bank.paid == ["EUR"]
