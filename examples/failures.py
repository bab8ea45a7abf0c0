"""Each way a tool call can fail, and what the model is told. The model is scripted: no API key is needed."""

import tempfile
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import anyio
from gateway import Gateway

from durable_agent import (
    ConsolePrinter,
    Done,
    Journal,
    NotDone,
    PermanentError,
    Retry,
    RunResult,
    SideEffectRetryBlockedError,
    Tool,
    ToolContext,
    TransientError,
    run_durable_sync,
    tool,
)
from durable_agent.testing import ScriptedModel, call

QUICK = Retry(attempts=3, initial=0.01)


@tool(side_effect=False, retry=QUICK)
def flaky_stock(sku: str, ctx: ToolContext) -> int:
    """Count the items in stock."""
    if ctx.attempt < 3:
        raise TransientError("The warehouse is busy.")
    return 12


@tool(side_effect=False, retry=QUICK, timeout=0.05)
async def slow_tracking(order_id: str) -> str:
    """Find a parcel."""
    await anyio.sleep(60)
    return "In transit."


@tool
def change_address(order_id: str, address: str) -> str:
    """Send an order somewhere else."""
    raise PermanentError(f"{order_id} has already shipped.")


@tool(side_effect=False)
def search_orders(email: str) -> list[str]:
    """Find a customer's orders."""
    return []


def failures_are_observations(journal: Journal) -> None:
    calls = [
        call("flaky_stock", sku="MUG-1"),
        call("slow_tracking", order_id="ORD-1"),
        call("change_address", order_id="ORD-1", address="1 Example Street"),
        call("search_orders", email="nobody@example.com"),
        call("search_orders", phone="555-0100"),
        call("teleport_parcel", order_id="ORD-1"),
    ]
    print("== A failure is something that the model reads, not a crash ==\n")
    result = run_durable_sync(
        run_id="failures",
        journal=journal,
        model=ScriptedModel([*calls, "I could only check the stock."]),
        tools=[flaky_stock, slow_tracking, change_address, search_orders],
        prompt="Where is my order?",
        on_event=ConsolePrinter(),
    )
    print()
    for outcome in result.calls:
        print(f"{outcome.tool:<16} {outcome.category:<13} attempts: {outcome.attempts}")


def a_refund_posts_then_times_out(journal: Journal, gateway: Gateway) -> None:
    def refund(order_id: str, amount: Decimal) -> str:
        """Refund an order."""
        refund_id = gateway.refund(order_id, amount)
        if len(gateway.refunds(order_id)) == 1:
            raise TimeoutError("The gateway paid, but its first reply was lost.")
        return refund_id

    def look_up(args: Mapping[str, Any], ctx: ToolContext) -> Done | NotDone:
        found = list(gateway.refunds(args["order_id"]))
        return Done(found[0]) if found else NotDone()

    def run(order_id: str, refund_tool: Tool[..., Any]) -> RunResult:
        model = ScriptedModel([call("refund", order_id=order_id, amount="80.00"), "Refunded."])
        return run_durable_sync(
            run_id=order_id, journal=journal, model=model, tools=[refund_tool], prompt="Refund $80."
        )

    print("\n== An $80 refund posts, then times out ==\n")
    for _ in range(3):
        with suppress(TimeoutError):
            refund("ORD-2", Decimal("80.00"))
            break
    print(f"A blind retry pays again.\n    {gateway.statement('ORD-2')}")

    try:
        run("ORD-3", tool(refund))
    except SideEffectRetryBlockedError as error:
        print(f"The engine stops and asks a person ({type(error).__name__}).\n    {gateway.statement('ORD-3')}")

    [outcome] = run("ORD-4", tool(recover=look_up)(refund)).calls
    print(f"With recover= it asks the gateway, finds {outcome.result} and goes on.\n    {gateway.statement('ORD-4')}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Journal(Path(folder, "runs.db")) as journal:
        failures_are_observations(journal)
        a_refund_posts_then_times_out(journal, Gateway(Path(folder, "ledger.db")))
