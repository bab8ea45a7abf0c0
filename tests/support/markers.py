"""A journal with a distinct marker in every kind of content, and a search for them in whatever a journal leaves."""

import base64
import subprocess
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import frameworks
import pytest
import servers
from sqlalchemy import Connection, NullPool, create_engine
from world import BY_ORDER, asked, blocked, run

from durable_agent import (
    Agent,
    Ask,
    Attachment,
    Flow,
    ModelError,
    NotAppliedError,
    PermanentError,
    Reply,
    Retry,
    RunCancelledError,
    RunPausedError,
    StepFailedError,
    ToolCall,
    ToolContext,
    TransientError,
    WaitFor,
    run_tool_sync,
    tool,
    workflow,
)
from durable_agent.testing import ScriptedModel, call


class Markers(dict):
    """By the kind of content. The first use of a kind makes its marker."""

    def __missing__(self, kind):
        self[kind] = f"ZqMarker{len(self):03}Q"
        return self[kind]

    def file(self, kind):
        """An attachment is stored as base64, and that of these bytes is the marker."""
        return Attachment(base64.b64decode(self[kind]), "image/png")

    def note_key(self, kind, key):
        """A provider key starts with the hash of its effect, which is looked for too."""
        self[f"provider key of {kind}"] = key[:32]


def url_beside(url):
    """For an application whose tables are in the journal's own database."""
    return url.partition("?")[0].replace(":", "+psycopg:", 1) if "://" in url else f"sqlite:///{url}"


def forget_receipts(url):
    """On PostgreSQL they would outlive the test, whose journal has only a schema to itself."""
    with create_engine(url_beside(url), poolclass=NullPool).begin() as connection:
        connection.exec_driver_sql("DROP TABLE IF EXISTS durable_agent_receipts")


def plant(journal, url):
    marks = Markers()
    for story in (_chat, _failures, _people, _waits, _workflow, _pruned, _guarded):
        story(journal, marks)
    _transaction(journal, marks, create_engine(url_beside(url), poolclass=NullPool))
    return marks


def _guarded(journal, marks):
    def ship(address: str) -> str:
        return marks["guarded result"]

    frameworks.openai_agents(ship, {"address": marks["guarded argument"]}, {"journal": journal, "work_id": "ticket"})


def _paying(marks, kind, *mishaps, **options):
    left = list(mishaps)

    @tool(retry=Retry(initial=0.001), **options)
    def pay(order_id: str, ctx: ToolContext):
        marks.note_key(kind, ctx.idempotency_key)
        if left:
            raise left.pop(0)
        return {"receipt": marks[f"result of {kind}"]}

    return [pay]


def _chat(journal, marks):
    @tool(side_effect=False)
    def photo():
        return marks.file("attached result")

    described = tool(lambda: None, name="described", description=marks["tool's schema"])
    helper = Agent(name="helper", model=ScriptedModel([marks["sub-agent's answer"]]))
    calls = [
        call("pay", order_id=marks["argument"]),
        call("photo"),
        call("helper", prompt=marks["sub-agent's prompt"]),
        ToolCall("pay", '{"order_id": ' + marks["unreadable arguments"]),
    ]
    run(
        journal,
        [*_paying(marks, "a call", **BY_ORDER), photo, described, helper.as_tool()],
        Reply(marks["reply"], calls, native={"reasoning": marks["native field"]}),
        call("pay", order_id=marks["argument"]),
        marks["answer"],
        run_id="chat",
        thread_id="thread",
        instructions=marks["instructions"],
        prompt=[f"{marks['title']} {'and so on ' * 1000} {marks['long prompt']}", marks.file("prompt's part")],
        history=[{"role": "user", "content": marks["imported history"]}, {"role": "assistant", "content": "Yes."}],
        metadata={marks["metadata's name"]: marks["metadata"]},
    )
    journal.fork("chat", 1, "fork")
    run(journal, [], marks["fork's answer"], run_id="fork", prompt=None)
    journal.release("chat", 3, by="operator", note=marks["release's note"])


def _failures(journal, marks):
    tools = _paying(marks, "a failure", NotAppliedError(marks["failed attempt"]), PermanentError(marks["refusal"]))
    with pytest.raises(ModelError):
        run(journal, tools, call("pay", order_id="B"), ModelError(marks["run's error"]), run_id="failed")
    for name in ("open", "answered"):
        tools = _paying(marks, f"an {name} doubt", TransientError(marks[f"reason of an {name} doubt"]))
        question = blocked(journal, tools, call("pay", order_id=name), run_id=name)
    said = {word: marks[f"operator's {word}"] for word in ("result", "message", "note")}
    journal.resolve(question.id, "done", **said)


def _people(journal, marks):
    @tool(needs_approval=True)
    def wire(to: str, memo: str = marks["default"]):
        return "sent"

    script = call("wire", to=marks["proposed argument"])
    journal.resolve(asked(journal, [wire], script, run_id="edited").id, "approve", args={"to": marks["edit"]})
    run(journal, [wire], script, run_id="edited")
    asked(journal, [wire], call("wire", to=marks["argument that awaits approval"]), run_id="steered")
    journal.send("steered", marks["message"], id=marks["message's id"])

    @tool(side_effect=False)
    def ask():
        return Ask(marks["question"])

    with pytest.raises(RunPausedError) as paused:
        run(journal, [ask], call("ask"), run_id="asking")
    journal.resolve(paused.value.pending[0].id, "answer", result=marks["person's answer"])


def _waits(journal, marks):
    def export():
        return WaitFor("ready")

    with pytest.raises(RunPausedError):
        run(journal, [export], call("export"), run_id="waiting")
    journal.deliver("waiting", "later", marks["early delivery"])
    journal.deliver("waiting", "ready", marks["delivery"])


def _workflow(journal, marks):
    def unbook(room: str, ctx: ToolContext):
        marks.note_key("an undo", ctx.idempotency_key)
        return marks["undo's result"]

    @tool(undo=unbook)
    def book(room: str):
        return "booked"

    def refuse():
        raise PermanentError(marks["step's failure"])

    @workflow
    async def trip(flow: Flow, city: str):
        await flow.map("each", book, {marks["map's key"]: {"room": "1"}})
        with suppress(StepFailedError):
            async with flow.undo_on_failure(marks["block's name"]):
                await flow.call(marks["step's name"], book, room=marks["undo's value"])
                await flow.call("refuse", refuse)
        return marks["workflow's output"]

    trip.run_sync(run_id="trip", journal=journal, args={"city": marks["workflow's argument"]})
    journal.cancel("trip", undo=True)
    with pytest.raises(RunCancelledError):
        trip.run_sync(run_id="trip", journal=journal)


def _pruned(journal, marks):
    [pay] = _paying(marks, "a pruned call", **BY_ORDER)
    run_tool_sync(pay, {"order_id": marks["pruned argument"]}, run_id="pruned", tenant="pruned", journal=journal)
    journal.prune(timedelta(0), tenant="pruned")


def _transaction(journal, marks, engine):
    @tool(transaction=engine)
    def credit(account: str, db: Connection, ctx: ToolContext):
        marks.note_key("a receipt", ctx.idempotency_key)
        return marks["receipt's result"]

    run_tool_sync(credit, {"account": marks["direct argument"]}, run_id="credit", journal=journal)


def stored(url):
    """Every byte of a SQLite journal and its folder of locks, with their names, or all that `pg_dump` gives."""
    if "://" in url:
        server, _, schema = url.partition("?schema=")
        dump = [servers.postgres_programs() / "pg_dump", "--schema", schema, "--schema", "public", server]
        return subprocess.run(dump, capture_output=True, check=True).stdout
    # Closing a database file in this process would drop SQLite's locks on it.
    command = ["tar", "-cf", "-", *map(str, Path(url).parent.glob(f"{Path(url).name}*"))]
    return subprocess.run(command, capture_output=True, check=True).stdout


def found_in(data, marks):
    """The kinds whose marker is in these bytes: in any letter case, and also where `pg_dump` writes bytes as hex."""
    data = data.lower()
    return {
        kind
        for kind, marker in marks.items()
        for each in (marker, marker.lower())
        if each.lower().encode() in data or each.encode().hex().encode() in data
    }
