"""A Pydantic AI agent is killed just after it charges a card, first without the guard and then with it.

Asked again after the crash, a model may send the same call, or put it in other words. The guard stops both.

Needs `pip install '.[pydantic-ai]'` in a clone. The model is scripted, so no key is needed.
"""

import asyncio
import multiprocessing
import os
import signal
import tempfile
from decimal import Decimal
from functools import partial
from pathlib import Path

from pydantic_ai import Agent
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

from durable_agent import ApprovalRequiredError, Journal, SideEffectRetryBlockedError
from durable_agent.integrations.pydantic_ai import GuardCapability


def model(note: str, messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    last = messages[-1].parts[-1]
    if isinstance(last, ToolReturnPart):
        return ModelResponse([TextPart(f"Your receipt is {last.content}.")])
    return ModelResponse([ToolCallPart("charge", {"order_id": "ORD-1", "amount": "49.99", "note": note})])


def check_out(ledger: Path, journal: Path | None, dies: bool = False, note: str = "two mugs") -> str:
    def charge(order_id: str, amount: Decimal, note: str) -> str:
        """Charge the customer's card."""
        with ledger.open("a") as file:
            print(order_id, amount, file=file)
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)
        return f"CH-{charges(ledger)}"

    guards = [GuardCapability(journal=journal, work_id="checkout-ORD-1")] if journal else []
    agent = Agent(FunctionModel(partial(model, note), model_name="script"), tools=[charge], capabilities=guards)
    return asyncio.run(agent.run("Check out order ORD-1.")).output


def charges(ledger: Path) -> int:
    return len(ledger.read_text().splitlines())


def crash(ledger: Path, journal: Path | None) -> None:
    process = multiprocessing.get_context("fork").Process(target=check_out, args=(ledger, journal, True))
    process.start()
    process.join()
    print(f"The first process ended with {signal.Signals(-(process.exitcode or 0)).name}. Starting again.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        bare, guarded, location = (Path(folder, name) for name in ("bare.txt", "guarded.txt", "runs.db"))
        print("== Without the guard")
        crash(bare, None)
        print(check_out(bare, None), f"Charges: {charges(bare)}")

        print("\n== With the guard")
        crash(guarded, location)
        try:
            check_out(guarded, location)
        except SideEffectRetryBlockedError as error:
            print(f"SideEffectRetryBlockedError: {error}\nThe ledger shows the charge, so the answer is: done.")
            with Journal(location) as journal:
                journal.resolve(error.pending[0].id, "done", result="CH-1")
        print(check_out(guarded, location), f"Charges: {charges(guarded)}")

        print("\n== With the guard, and a model that rewords the call")
        try:
            check_out(guarded, location, note="A pair of mugs.")
        except ApprovalRequiredError as error:
            print(f"ApprovalRequiredError: {error.pending[0].detail}")
        print(f"Charges: {charges(guarded)}")


if __name__ == "__main__":
    main()
