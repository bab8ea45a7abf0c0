"""What each process does: drive unfinished runs, and answer their questions as a careful operator would."""

import asyncio
import ctypes
import random
from contextlib import suppress

from durable_agent import (
    Agent,
    DecisionError,
    Done,
    Journal,
    JournalError,
    Limits,
    NotDone,
    Retry,
    RunBusyError,
    SideEffectRetryBlockedError,
    ToolContext,
    tool,
)
from durable_agent.testing import ScriptedModel, call

from . import gateway

ORDERS_PER_RUN = 12
MAX_RUNS = 200_000
TOOLS = ("refund_unguarded", "refund_keyed", "refund_recoverable")
SETTLE = gateway.EXPIRY + 0.02
_TASKS = 6


class Board(ctypes.Structure):
    """Shared memory. It has no lock, since a killed process would keep it."""

    _fields_ = (
        ("effects", ctypes.c_int),
        ("runs", ctypes.c_int),
        ("first_open", ctypes.c_int),
        ("finished", ctypes.c_bool * MAX_RUNS),
    )


def orders_of(run):
    """Each run shares a third of its orders with the next."""
    first = run * (ORDERS_PER_RUN * 2 // 3)
    orders = list(range(first, first + ORDERS_PER_RUN))
    random.Random(run).shuffle(orders)
    return orders


def _reply(request):
    """Ask for the refunds that have no receipt yet, so also again for any that the model is told have failed."""
    heard = "".join(message["content"] for message in request.messages if message["role"] == "tool")
    left = [order for order in orders_of(int(request.messages[0]["content"])) if f"RF:{order}:" not in heard]
    return [call(TOOLS[order % len(TOOLS)], order=order) for order in left[: 1 + request.step % 4]] or "Refunded."


def agent_for(address, sabotage):
    shared = {"idempotency_key": "order", "idempotency_window": "cross-run", "retry": Retry(initial=0.005)}

    def recover(args, ctx):
        if sabotage == "lose":
            return Done(f"RF:{args['order']}:invented")
        receipt = gateway.ask(address, verb="find", order=args["order"])
        return Done(receipt) if receipt else NotDone()

    # Its deadline comes before the client's, so a slow answer finds a thread that is overdue.
    @tool(**shared, timeout=gateway.CLIENT_TIMEOUT * 0.75, retry_safe=sabotage == "double")
    def refund_unguarded(order: int) -> str:
        return gateway.refund(address, order)

    @tool(**shared, timeout=gateway.CLIENT_TIMEOUT * 0.75, retry_safe=True)
    async def refund_keyed(order: int, ctx: ToolContext) -> str:
        return await asyncio.to_thread(gateway.refund, address, order, ctx.idempotency_key)

    @tool(**shared, recover=recover, settle=SETTLE)
    def refund_recoverable(order: int) -> str:
        return gateway.refund(address, order)

    tools = [refund_unguarded, refund_keyed, refund_recoverable]
    return Agent(model=ScriptedModel(_reply), tools=tools, limits=Limits(max_steps=1000))


async def work(agent, location, address, board, *, outages):
    """A journal's error ends the process, and so fails the verdict, unless its server is being crashed."""

    async def persist(function, *args):
        while True:
            with suppress(*[JournalError] * outages):
                return await function(*args)
            await asyncio.sleep(0.05)

    with await persist(asyncio.to_thread, Journal, location) as journal:
        await asyncio.gather(*(persist(_drive, agent, journal, address, board) for _ in range(_TASKS)))


async def _drive(agent, journal, address, board):
    while True:
        choice = [run for run in range(board.first_open, board.runs) if not board.finished[run]]
        if not choice:
            await asyncio.sleep(0.01)
            continue
        run = random.choice(choice)
        try:
            await agent.run(journal=journal, run_id=f"run-{run}", prompt=str(run), busy_timeout=0.01)
            board.finished[run] = True
        except RunBusyError:
            await asyncio.sleep(0.02)
        except SideEffectRetryBlockedError as blocked:
            for question in blocked.pending:
                await _answer(journal, address, question)


async def _answer(journal, address, question):
    # That the gateway has no refund is final only once the attempt has ended and its request has expired.
    ended = "still running" not in question.detail
    await asyncio.sleep(SETTLE if ended else 0.05)
    receipt = await asyncio.to_thread(gateway.ask, address, verb="find", order=question.args["order"])
    if receipt or ended:
        with suppress(DecisionError):  # Another operator, or the attempt itself, was first.
            await asyncio.to_thread(journal.resolve, question.id, "done" if receipt else "retry", result=receipt)
