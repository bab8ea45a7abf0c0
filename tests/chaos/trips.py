"""A workflow that books a trip: concurrent steps, a child agent, rows in the app's own table, and undo.

Each trip sees up to three versions of its code. The second renames the flight, adds insurance and reorders the steps,
and the third renames the flight again and removes the insurance. Some hotels are full, and some customers cancel.
"""

import asyncio
import re
from collections import Counter
from contextlib import suppress

import sqlalchemy as sa

import durable_agent as da
from durable_agent.testing import ScriptedModel, call

from . import gateway
from .versions import SETTLE

UNDONE = "undone"
_SEATS = ("seat-1", "seat-2")
_ALWAYS_BOOKED = ("flight", *_SEATS, "car", "points")
_TAKEN_BACK = "undo of "


def has_trip(chat):
    return chat % 3 == 0


def is_hotel_full(chat):
    return chat // 3 % 3 == 1


def is_called_off(chat):
    """The customer cancels as soon as the run pauses or ends."""
    return chat // 3 % 4 == 2


def open_table(url):
    database = sa.create_engine(url, pool_size=2, pool_pre_ping=True)
    with database.begin() as db:
        # Nothing here is unique, so that only the engine stands between a crash and a second row.
        db.exec_driver_sql("CREATE TABLE points (item TEXT)")
    database.dispose()  # The workers are forked.
    return database


def workflow_for(address, database, version_of):
    def post(item, ctx):
        return gateway.refund(address, item, "USD", None, ctx.idempotency_key)

    def book(item: str, ctx: da.ToolContext) -> str:
        return post(item, ctx)

    def give_back(result: str, ctx: da.ToolContext) -> str:
        return post(_TAKEN_BACK + result, ctx)

    def recover(args, ctx):
        receipt = gateway.ask(address, verb="trace", reference=ctx.idempotency_key)
        return da.Done(receipt) if receipt else da.NotDone()

    def credit(item: str, db: sa.Connection) -> str:
        db.execute(sa.text("INSERT INTO points VALUES (:item)"), {"item": item})
        return item

    def debit(result: str, db: sa.Connection) -> str:
        return credit(_TAKEN_BACK + result, db)

    async def hotel(chat: int) -> None:
        if is_hotel_full(chat):
            raise da.PermanentError("The hotel is full.")

    def made(function, name, **options):
        return da.tool(function, name=name, retry=da.Retry(initial=0.005), **options)

    def clerk_says(request):
        told = request.messages[-1]["content"]
        return told if re.match(r"RF:|\[unknown", told) else call("book", item=request.messages[0]["content"])

    recovers = {"recover": recover, "settle": SETTLE}
    plain = made(book, "book", undo=made(give_back, "give_back"))
    seat = made(
        book,
        "book_seat",
        idempotency_key="item",
        idempotency_window="run",
        undo=made(give_back, "free_seat", **recovers),
        **recovers,
    )
    points = made(credit, "credit", transaction=database, undo=made(debit, "debit", transaction=database))
    room = made(hotel, "hotel", needs_approval=True)
    clerk = da.Agent(name="clerk", model=ScriptedModel(clerk_says), tools=[plain])

    @da.workflow
    async def trip(flow, chat: int) -> dict[str, str | None] | str:
        version, booked = version_of(chat), {}

        async def flight():
            try:
                booked["flight"] = await flow.call(f"flight-{version}", plain, f"{chat}/flight")
            except da.StepFailedError as error:
                if error.outcome.category != "not-run":  # The operator denies a rename if the flight is booked.
                    raise

        async def seats():
            items = {name: {"item": f"{chat}/{name}"} for name in _SEATS}
            for name, outcome in (await flow.map("seat", seat, items)).items():
                if not outcome.usable:
                    raise da.PermanentError("There is no seat.")
                booked[name] = outcome.result

        async def car():
            booked["car"] = await flow.run("car", clerk, prompt=f"{chat}/car")

        async def bonus():
            booked["points"] = await flow.call("points", points, f"{chat}/points")

        with suppress(da.StepFailedError, da.PermanentError):
            async with flow.undo_on_failure("booking"):
                if version == 1:
                    booked["insurance"] = await flow.call("insurance", plain, f"{chat}/insurance")
                first, *others = (flight, seats, car, bonus)[:: -1 if version else 1]
                await first()
                await asyncio.gather(*(step() for step in others))
                await flow.call("hotel", room, chat)
                return booked
        return UNDONE

    return trip


async def take_turn(trip, journal, chat):
    """Returns the pause, if the run has not ended."""
    run_id, pauses = f"trip-{chat}", []
    try:
        try:
            await trip.run(journal=journal, run_id=run_id, args={"chat": chat}, busy_timeout=0.01)
        except da.RunPausedError as pause:
            pauses.append(pause)
        if is_called_off(chat) and not (await asyncio.to_thread(journal.run, run_id)).is_undoing:
            await asyncio.to_thread(journal.cancel, run_id, undo=True)
            return await take_turn(trip, journal, chat)
    except da.RunCancelledError:
        return []
    return pauses


async def decision_on(journal, address, question):
    """What a careful operator says."""

    async def ask(verb, **request):
        return await asyncio.to_thread(gateway.ask, address, verb=verb, **request)

    if question.reason == "unknown-outcome":
        if question.tool in ("credit", "debit"):
            await asyncio.sleep(0.05)
            return None, {}  # The database was down, and the next resume reads the receipt.
        ended = "still running" not in question.detail
        await asyncio.sleep(SETTLE if ended else 0.05)
        if receipt := await ask("trace", reference=question.idempotency_key):
            return "done", {"result": receipt}
        return "retry" if ended else None, {}
    if question.reason == "undo" and "cannot be undone now" in question.detail:
        return await _undo_by_hand(journal, ask, question)
    if question.reason != "repeat":
        return "approve", {}
    # The flight under its earlier names may still be on its way, so the gateway is told to turn it away.
    for entry in await asyncio.to_thread(journal.timeline, question.run_id):
        if entry.args == question.args and entry.idempotency_key and entry.seq != question.seq:
            await ask("block", reference=entry.idempotency_key)
    return "deny" if await ask("find", order=question.args["item"]) else "approve", {}


async def _undo_by_hand(journal, ask, question):
    """The code has lost the step, and so its undo. The operator takes the booking back at the gateway, once."""
    seq, run_id = re.search(r"call (\d+) of run '(.+?)'", question.detail).groups()
    [target] = [entry for entry in await asyncio.to_thread(journal.timeline, run_id) if entry.seq == int(seq)]
    await ask("reverse", order=_TAKEN_BACK + target.content, reference=str(question.id))
    return "deny", {}


def audit(journal, database, chats, ledger):
    """The figures and the faults of the trips. A row of the app's table is its own receipt."""
    with database.connect() as db:
        rows = Counter(db.exec_driver_sql("SELECT item FROM points").scalars())
    books = ledger | {item: [item] * count for item, count in rows.items()}
    figures, faults = Counter(rows=rows.total()), Counter(doubled=0, lost=0, undone_twice=0, wrongly_undone=0)
    for chat in filter(has_trip, range(chats)):
        receipts = {name: books.get(f"{chat}/{name}", []) for name in (*_ALWAYS_BOOKED, "insurance")}
        undos = [len(books.get(_TAKEN_BACK + receipt, ())) for each in receipts.values() for receipt in each]
        faults["doubled"] += sum(len(each) > 1 for each in receipts.values())
        faults["undone_twice"] += sum(count > 1 for count in undos)
        figures.update(runs=1, effects=len(undos), undos=sum(undos))
        try:
            status = journal.run(f"trip-{chat}").status
        except da.RunNotFoundError:
            status = None
        if status != ("cancelled" if is_called_off(chat) else "completed"):
            faults["unfinished_runs"] += 1
            continue
        output = UNDONE if is_called_off(chat) else _output(journal, chat)
        if output == UNDONE:
            faults["lost"] += undos.count(0)
        else:
            faults["lost"] += is_hotel_full(chat) + sum(not receipts[name] for name in _ALWAYS_BOOKED)
            faults["lost"] += sum(receipt not in receipts[name] for name, receipt in output.items())
            faults["wrongly_undone"] += sum(undos)
    return figures, faults


def _output(journal, chat):
    async def trip(flow, chat: int):
        raise AssertionError("A completed run is not executed again.")

    return da.workflow(trip).run_sync(journal=journal, run_id=f"trip-{chat}").output
