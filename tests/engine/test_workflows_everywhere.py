"""Workflows in workers, Celery, commands, pages, spans, retention and the crash kit."""

import asyncio
import io
import json
import re
import sqlite3
import sys
from contextlib import closing
from decimal import Decimal

import pytest
from celery import Celery
from click.testing import CliRunner
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import BaseModel, SecretStr
from starlette.testclient import TestClient
from world import PATIENCE, Gateway, crash, die

from durable_agent import (
    Agent,
    ApprovalRequiredError,
    CodeChangedError,
    ConsolePrinter,
    InvalidInputError,
    Journal,
    PermanentError,
    RunCancelledError,
    RunConflictError,
    StepFailedError,
    Worker,
    tool,
    workflow,
)
from durable_agent.cli import main
from durable_agent.inspector import Inspector, User
from durable_agent.integrations import otel
from durable_agent.integrations.celery import agent_task
from durable_agent.testing import CrashTestError, ScriptedModel, call, crash_everywhere

sqlite = pytest.mark.only_on("sqlite")
CARD = "4242-0000-1111-9999"
ODD_STEP = "<script>x</script> [red]pay"


class Receipt(BaseModel):
    id: str
    amount: Decimal


def paying(refund, step="pay"):
    @workflow(name="job")
    async def job(flow, order: str, amount: Decimal = Decimal(80)) -> Receipt:
        return Receipt(id=await flow.call(step, refund, order, amount) or "confirmed", amount=amount)

    return job


def pages(journal):
    return TestClient(Inspector(journal, authorize=lambda request: User("ops")))


@pytest.fixture
def cli(journal, journal_url, monkeypatch):
    """Runs a command, with `app` as what `--app` names."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("DURABLE_AGENT_JOURNAL", journal_url)
    monkeypatch.setenv("DURABLE_AGENT_APP", f"{__name__}:APP")

    def invoke(*args, app=None, code=0):
        monkeypatch.setitem(globals(), "APP", app)
        result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return invoke


# Workers


@pytest.mark.anyio
async def test_worker_starts_pages_for_and_finishes_a_workflow(journal):
    gateway, paged = Gateway(), asyncio.Queue()
    job = paying(gateway.refund_tool(needs_approval=True))
    async with asyncio.timeout(PATIENCE), Worker(journal, [job], on_pause=paged.put, concurrency=1) as worker:
        run = await worker.start(job, run_id="run", args={"order": "A"})
        [question] = (await paged.get()).pending
        with pytest.raises(ApprovalRequiredError, match="step 'pay'"):
            await run.result()
        await worker.resolve(question.id, "approve")
        assert (await run.result()).output == Receipt(id="RF-1", amount=80)
        assert [event async for event in run.events()][-1].output == Receipt(id="RF-1", amount=80)
        await worker.start("job", run_id="run", args={"order": "A"})
        with pytest.raises(RunConflictError, match="leave the args out"):
            await worker.start(job, run_id="run", args={"order": "B"})
    assert len(gateway.ledger) == 1


@sqlite
@pytest.mark.anyio
async def test_worker_refuses_what_does_not_fit_its_workflow(journal):
    job = paying(Gateway().refund_tool())
    async with Worker(journal, [job]) as worker:
        for given, keywords, words in [
            (job, {"prompt": "Hi"}, "no keyword 'prompt'.*args"),
            (job, {"args": {"order": 1}}, "order"),
            (paying(None), {"args": {"order": "A"}}, "differs.*function"),
            (Agent(name="job", model=ScriptedModel([])), {"prompt": "Hi"}, "differs.*kind"),
        ]:
            with pytest.raises(InvalidInputError, match=words):
                await worker.start(given, run_id="run", **keywords)
    assert journal.runs() == []


def pay_and_die(url, ledger):
    paying(Gateway(ledger).refund_tool(after=[die])).run_sync(run_id="run", journal=url, args={"order": "A"})


@pytest.mark.anyio
async def test_worker_recovers_a_killed_workflow(journal, journal_url, tmp_path):
    await asyncio.to_thread(crash, pay_and_die, journal_url, tmp_path / "ledger")
    gateway, paged = Gateway(tmp_path / "ledger"), asyncio.Queue()
    job = paying(gateway.refund_tool())
    async with asyncio.timeout(PATIENCE), Worker(journal, [job], on_pause=paged.put) as worker:
        await worker.resolve((await paged.get()).pending[0].id, "done", result="RF-1")
        assert ((await worker.result("run")).output.id, len(gateway.ledger)) == ("RF-1", 1)


@sqlite
@pytest.mark.anyio
async def test_stranded_workflow_is_left_to_a_worker_whose_code_fits(journal):
    gateway = Gateway()
    job = paying(gateway.refund_tool(needs_approval=True))
    with pytest.raises(ApprovalRequiredError) as paused:
        await job.run(run_id="run", journal=journal, args={"order": "A"})
    journal.resolve(paused.value.pending[0].id, "approve")
    async with asyncio.timeout(PATIENCE):
        async with Worker(journal, [paying(gateway.refund_tool(name="credit"))]) as worker:
            with pytest.raises(CodeChangedError, match="Step 'pay'"):
                await worker.result("run")
        async with Worker(journal, [job]) as worker:
            assert (await worker.result("run")).output.id == "RF-1"


@sqlite
@pytest.mark.anyio
async def test_worker_gives_the_failed_step_also_from_a_child_workflow(journal):
    inner = paying(Gateway().refund_tool(before=[PermanentError("No such order.")]))

    @workflow
    async def outer(flow):
        await flow.run("inner", inner, args={"order": "A"})

    async with asyncio.timeout(PATIENCE), Worker(journal, [outer], concurrency=1) as worker:
        with pytest.raises(StepFailedError) as failed:
            await (await worker.start(outer, run_id="run")).result()
    assert (failed.value.outcome.step, failed.value.outcome.category) == ("pay", "permanent")


@sqlite
def test_celery_task_takes_args(journal):
    gateway = Gateway()
    with Celery(broker="memory://", set_as_current=False) as app:
        app.conf.update(task_always_eager=True, task_eager_propagates=True)
        task = agent_task(app, paying(gateway.refund_tool()), journal=journal)
        first = task.start(run_id="one", args={"order": "A", "amount": Decimal("1.50")}).get()
        assert first == {"run_id": "one", "status": "completed", "output": {"id": "RF-1", "amount": "1.50"}}
        assert [task.delay("two", args={"order": "B"}).get()["output"]["id"] for _ in range(2)] == ["RF-2"] * 2
        with pytest.raises(InvalidInputError, match="no keyword 'prompt'"):
            task.start(run_id="three", prompt="Hi")
    assert len(gateway.ledger) == 2


# Commands and pages


def test_commands_run_show_and_resume_a_workflow(cli, journal):
    gateway = Gateway()
    job = paying(gateway.refund_tool(needs_approval=True), ODD_STEP)
    cli("run", "--id", "run", "--args", '{"order": "A", "amount": 0.10000000000000000001}', app=job, code=3)
    assert f"step     {ODD_STEP}" in cli("pending").stdout
    assert ODD_STEP in cli("status", code=3).stdout
    for path in ("/", "/run?id=run"):
        assert "<b>&lt;script&gt;x&lt;/script&gt; [red]pay</b>" in pages(journal).get(path).text
    cli("resolve", journal.pending()[0].id, "approve")
    assert "1 answered" in cli("status").stdout
    resumed = cli("resume", "run", app=job)
    assert json.loads(resumed.stdout) == {"id": "RF-1", "amount": "0.10000000000000000001"}
    assert f"step {ODD_STEP!r}: refund" in resumed.stderr
    shown = cli("show", "run").stdout
    for words in (
        "workflow job",
        'arguments     {"order":"A"',
        f"step {ODD_STEP!r}: refund",
        'output        {"id":"RF-1"',
    ):
        assert words in shown
    page = pages(journal).get("/run?id=run").text
    assert ("<h3>Output</h3>" in page, "<dt>Workflow</dt>" in page, "<script>x" in page) == (True, True, False)
    output = next(note for note in journal.notes("run") if note.kind == "output")
    assert "RF-1" in pages(journal).get(f"/entry?id=run&seq={output.seq}").text


@sqlite
def test_crashed_workflow_is_in_the_status_and_resumed_with_the_others(cli, journal_url, tmp_path):
    crash(pay_and_die, journal_url, tmp_path / "ledger")
    assert "run: workflow job, last active" in cli("status", code=3).stdout
    other = Agent(name="other", model=ScriptedModel([]))
    assert "belongs to the workflow 'job'" in cli("resume", "run", app=other, code=5).stderr
    assert "1 paused" in cli("resume", "--all", app=[other, paying(Gateway().refund_tool())], code=3).stdout


@sqlite
@pytest.mark.parametrize(
    ("words", "error"),
    [
        ([], "order"),
        (["Hi"], "takes no PROMPT"),
        (["--args", " "], "--args is empty"),
        (["--args", "null"], "JSON object"),
        (["--args", "{order: A}"], "must be JSON"),
        (["--args", '{"order": "A", "order": "B"}'], "given 2 times"),
        (["--args", '{"order": "caf\udce9"}'], "not UTF-8"),
    ],
)
def test_bad_args_start_nothing(cli, journal, words, error):
    assert error in cli("run", *words, app=paying(Gateway().refund_tool()), code=2).stderr
    assert journal.runs() == []


@sqlite
@pytest.mark.parametrize("words", [[], ["Hi", "--args", "{}"]])
def test_agent_needs_a_prompt_and_takes_no_args(cli, words):
    assert "needs a PROMPT" in cli("run", *words, app=Agent(model=ScriptedModel([])), code=2).stderr


@sqlite
@pytest.mark.plain_journal
def test_timeline_view_ends_with_the_step(journal, journal_url):
    paying(Gateway().refund_tool()).run_sync(run_id="run", journal=journal, args={"order": "A"})
    with closing(sqlite3.connect(journal_url)) as db:
        assert [row[-1] for row in db.execute("SELECT * FROM timeline ORDER BY seq")] == [None, "pay"]


@sqlite
def test_undone_and_standing_steps_are_drawn_and_the_undo_hides_a_secret(cli, journal):
    @tool(needs_approval=True)
    def refund(number: str) -> str:
        return "refunded"

    @tool(undo=refund)
    def charge(number: str) -> str:
        return "charged"

    @workflow
    async def job(flow, card: SecretStr):
        await flow.call("pay", charge, card.get_secret_value())
        await flow.call("mail", Gateway().refund_tool(name="mail"), "A", 1)

    job.run_sync(run_id="run", journal=journal, args={"card": CARD})
    cli("cancel", "run", "--undo")
    cli("resume", "run", app=job, code=3)
    assert "its effects are being undone" in cli("show", "run").stdout
    assert "<dt>Undoes</dt>" in pages(journal).get("/").text
    journal.resolve(journal.pending()[0].id, "approve")
    with pytest.raises(RunCancelledError):
        job.run_sync(run_id="run", journal=journal)
    shown, page = cli("show", "run").stdout, pages(journal).get("/run?id=run").text
    assert re.search(r"(?s)undone +step 'pay'.*step 'mail'.*was left standing.*refund.*undoes call 2", shown)
    assert re.search(r"(?s)1 effect undone, and 1 not.*>mail</a> <span[^>]*>left standing", page)
    assert CARD not in shown + page


# Secrets, spans and retention


@sqlite
def test_secret_argument_is_hidden_also_where_a_step_or_the_output_passes_it_on(cli, journal):
    got, exporter, provider, trace = [], InMemorySpanExporter(), TracerProvider(), io.StringIO()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    @tool(needs_approval=True)
    def charge(number: str) -> str:
        got.append(number)
        return f"charged {number}"

    @workflow
    async def job(flow, card: SecretStr) -> str:
        return await flow.call("pay", charge, card.get_secret_value())

    otel.instrument(tracer_provider=provider, content=True)
    try:
        with pytest.raises(ApprovalRequiredError) as paused:
            job.run_sync(run_id="run", journal=journal, args={"card": CARD})
        seen = [str(paused.value), cli("pending").stdout, pages(journal).get("/").text]
        journal.resolve(paused.value.pending[0].id, "approve")
        outputs = [job.run_sync(run_id="run", journal=journal).output for _ in range(2)]
    finally:
        otel.uninstrument()
    for event in journal.events("run"):
        ConsolePrinter(trace)(event)
    spans = exporter.get_finished_spans()
    seen += [trace.getvalue(), *(span.to_json() for span in spans), pages(journal).get("/run?id=run").text]
    seen += [cli(*words).stdout for words in (["show", "run", "--full"], ["export", "run"], ["runs", "--json"])]
    assert ([text for text in seen if CARD in text], got, outputs) == ([], [CARD], [f"charged {CARD}"] * 2)
    assert [(span.name, span.attributes.get("durable_agent.step_name")) for span in spans] == [
        ("invoke_workflow job", None),
        ("execute_tool charge", "pay"),
        ("invoke_workflow job", None),
        ("invoke_workflow job", None),
    ]


@sqlite
@pytest.mark.parametrize("how", ["erase", "prune"])
def test_removed_workflow_leaves_no_words_and_keeps_its_key(cli, journal, tmp_path, how):
    gateway = Gateway()
    refund = gateway.refund_tool(idempotency_key="order_id", idempotency_window="cross-run")

    @workflow
    async def job(flow, customer: str) -> str:
        await flow.call("pay" if how == "prune" else f"pay-{customer}", refund, "A", 80)
        await flow.call(f"mail-{customer}", gateway.refund_tool(name="mail"), "B", 1)
        return f"Thank you, {customer}"

    job.run_sync(run_id="run", journal=journal, args={"customer": "Lovelace"})
    cli(*(["erase", "run"] if how == "erase" else ["prune", "--older-than", "0s"]), "--yes")
    with closing(sqlite3.connect(tmp_path / "runs.db")) as db:
        assert "Lovelace" not in "".join(db.iterdump())
    assert f"This run was {how}d" in pages(journal).get("/run?id=run").text
    assert job.run_sync(run_id="next", journal=journal, args={"customer": "Hopper"}).calls[0].duplicate_of
    assert [entry["order_id"] for entry in gateway.ledger].count("A") == 1


@sqlite
def test_workflow_from_a_backup_asks_before_its_next_effect(journal, tmp_path):
    gateway = Gateway()

    @workflow
    async def job(flow):
        await flow.call("first", gateway.refund_tool(needs_approval=True), "A", 1)
        await flow.call("second", gateway.refund_tool(), "B", 1)

    with pytest.raises(ApprovalRequiredError) as paused:
        job.run_sync(run_id="run", journal=journal)
    journal.resolve(paused.value.pending[0].id, "approve")
    journal.backup(tmp_path / "copy.db")
    job.run_sync(run_id="run", journal=journal)
    with Journal(tmp_path / "copy.db") as copy, pytest.raises(ApprovalRequiredError):
        job.run_sync(run_id="run", journal=copy)
    assert len(gateway.ledger) == 2


# The crash kit


@pytest.mark.parametrize("is_honest", [True, False])
def test_crash_kit_kills_between_concurrent_steps_and_finds_a_false_promise(tmp_path, is_honest):
    ledger = tmp_path / "ledger"

    @tool(retry_safe=True)
    def pay(n: int) -> None:
        with ledger.open("a") as file:
            if not (is_honest and str(n) in ledger.read_text()):
                print(n, file=file)

    @workflow
    async def job(flow, count: int):
        await flow.map("pay", pay, {n: {"n": n} for n in range(count)})

    def check(point):
        assert sorted(ledger.read_text().split()) == ["0", "1"]

    options = {"reset": lambda: ledger.write_text(""), "check": check, "progress": False, "raise_on_failure": False}
    report = crash_everywhere(job, args={"count": 2}, **options)
    assert "after tool pay #2" in [point.name for point in report.points if point.reached]
    assert bool(report.failures) != is_honest, report


def test_crash_kit_takes_an_error_that_the_run_is_meant_to_end_with():
    @tool(side_effect=False)
    def look(order_id: str, amount: Decimal) -> str:
        if order_id == "gone":
            raise PermanentError("No such order.")
        return "found"

    options = {"reset": lambda: None, "check": lambda point: None, "progress": False}
    with pytest.raises(CrashTestError, match="fails even with no crash"):
        crash_everywhere(paying(look), args={"order": "gone"}, **options)
    with pytest.raises(CrashTestError, match="raises no StepFailedError"):
        crash_everywhere(paying(look), args={"order": "A"}, raises=StepFailedError, **options)
    report = crash_everywhere(paying(look), args={"order": "gone"}, raises=StepFailedError, **options)
    assert {point.status for point in report.points} == {"raised"}


def test_crash_kit_kills_an_agent_while_it_is_undone_and_finds_a_doubled_undo(tmp_path):
    ledger = tmp_path / "ledger"

    def write(word):
        with ledger.open("a") as file:
            print(word, file=file)

    @tool(retry_safe=True)  # This is false, since nothing stops a second refund.
    def refund() -> None:
        write("refund")

    @tool(undo=refund)
    def charge() -> None:
        write("charge")

    report = crash_everywhere(
        Agent(model=ScriptedModel([call("charge"), "Done."]), tools=[charge]),
        prompt="Charge it.",
        undo=True,
        reset=lambda: ledger.write_text(""),
        check=lambda point: point.status == "blocked" or ledger.read_text().split() == ["charge", "refund"],
        progress=False,
        raise_on_failure=False,
    )
    statuses = {point.name: point.status for point in report.points}
    assert (statuses["before tool refund"], statuses["after tool refund"]) == ("undone", "check failed")
