"""`transaction=`: a write to the user's own database happens exactly once, and nobody is asked."""

import asyncio
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest
from bank import STYLES, Credit, bank_at, die
from proxy import proxy_to
from sqlalchemy import Connection, MetaData, create_engine, event, insert, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, sessionmaker

from durable_agent import (
    Agent,
    Ask,
    Attachment,
    Flow,
    InvalidInputError,
    Journal,
    PermanentError,
    Retry,
    RunPausedError,
    RunWaitingError,
    SideEffectRetryBlockedError,
    WaitFor,
    receipts_table,
    run_tool_sync,
    tool,
    workflow,
)
from durable_agent.testing import ScriptedModel, call, crash_everywhere

_schemas = itertools.count()
every_style = pytest.mark.parametrize("style", STYLES)
on_postgres = pytest.mark.parametrize("bank", ["postgres"], indirect=True)
KEYED = {"idempotency_key": "account", "idempotency_window": "cross-run"}


@pytest.fixture(params=["sqlite", "postgres"], ids="bank-in-{}".format)
def bank(request, tmp_path):
    url = f"sqlite:///{tmp_path}/bank.db"
    if request.param == "postgres":
        server, schema = request.getfixturevalue("postgres").url.replace(":", "+psycopg:", 1), f"bank_{next(_schemas)}"
        engine = create_engine(server)
        with engine.begin() as connection:
            connection.execute(text(f"CREATE SCHEMA {schema}"))
        engine.dispose()
        url = f"{server}?options=-csearch_path%3D{schema}"
    with bank_at(url) as opened:
        yield opened


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "runs.db")


def credit(function, journal, run_id="run", account="ann", **keywords):
    return run_tool_sync(function, {"account": account}, run_id=run_id, journal=journal, **keywords)


def fork(work):
    with warnings.catch_warnings(action="ignore"):
        pid = os.fork()
    if not pid:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return pid


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def killed(function, journal):
    assert exit_code(fork(lambda: credit(function, journal))) == -signal.SIGKILL


def dying(bank, committed):
    """A tool whose process is killed just before its commit, or just after it."""
    return bank.tool("orm", (lambda db: event.listen(db, "after_commit", die)) if committed else die)


def failing(*errors):
    left = list(errors)

    def then(db):
        if left:
            raise left.pop(0)

    return then


@every_style
def test_write_is_committed_and_its_rows_are_the_result(bank, journal, style):
    function = bank.tool(style)
    assert list(function.schema["parameters"]["properties"]) == ["account"]
    for _ in range(2):
        assert credit(function, journal).result == [{"id": 1, "account": "ann", "currency": "EUR"}]
    assert bank.credited == ["ann"]


@every_style
def test_exception_rolls_back_and_is_classed_as_a_reads(bank, path, style):
    assert credit(bank.tool(style, failing(KeyError())), path, "bug").category == "permanent"
    assert credit(bank.tool(style, failing(*[TimeoutError()] * 3)), path, "down").category == "transient"
    assert bank.credited == []
    assert credit(bank.tool(style, failing(TimeoutError())), path).category == "ok"
    assert bank.credited == ["ann"]


@pytest.mark.parametrize("style", ["core", "async-orm"])
@pytest.mark.parametrize("options", [{}, {"isolation_level": "AUTOCOMMIT"}, {"isolation_level": "SERIALIZABLE"}])
def test_any_isolation_level_gets_a_real_transaction(bank, path, style, options):
    def then(db):
        with db.begin_nested():
            db.execute(insert(Credit).values(account="nested"))
        raise KeyError

    engine = bank.connect(style, **options)
    assert credit(bank.tool(style, then, engine), path, "bug").category == "permanent"
    assert credit(bank.tool(style, engine=engine), path).category == "ok"
    assert bank.credited == ["ann"]


def test_autocommit_engine_still_autocommits_for_the_application(bank, path):
    engine = bank.connect(isolation_level="AUTOCOMMIT")
    credit(bank.tool(engine=engine), path)
    with engine.connect() as connection:
        connection.execute(insert(Credit).values(account="bob"))
    assert bank.credited == ["ann", "bob"]


def swallow_commit(db):
    with pytest.raises(PermanentError):
        db.commit()


def write_after_rollback(db):
    db.rollback()
    db.execute(insert(Credit).values(account="late"))


MISUSES = {
    "commit": lambda db: db.commit(),
    "rollback": lambda db: db.rollback(),
    "close": lambda db: db.close(),
    "sql": lambda db: db.execute(text("COMMIT")),
    "swallowed": swallow_commit,
    "goes on": write_after_rollback,
}


@every_style
@pytest.mark.parametrize("misuse", MISUSES)
def test_tool_that_ends_its_own_transaction_writes_nothing_and_runs_once(bank, path, style, misuse):
    runs, engine = [], bank.connect(style)
    outcome = credit(bank.tool(style, lambda db: runs.append(1) or MISUSES[misuse](db), engine), path)
    assert (outcome.category, runs) == ("permanent", [1])
    # The connection goes back to the pool clean, so the next call does not commit what this one wrote.
    assert credit(bank.tool(style, engine=engine), path, "next", "bob").category == "ok"
    assert bank.credited == ["bob"]


def test_commit_through_the_driver_before_a_failure_goes_to_a_person(bank, path):
    def then(db):
        db.connection.dbapi_connection.commit()
        raise TimeoutError

    for _ in range(2):
        with pytest.raises(SideEffectRetryBlockedError, match="committed a part"):
            credit(bank.tool(then=then), path)
    assert bank.credited == ["ann"]


def test_savepoint_lets_a_tool_survive_a_failed_statement(bank, path):
    def then(db):
        with pytest.raises(IntegrityError), db.begin_nested():
            db.add(Credit(account=None))

    assert credit(bank.tool("orm", then), path).usable
    assert bank.credited == ["ann"]


@on_postgres
def test_commit_that_the_database_refuses_is_reported_once(bank, path):
    bank.sql("ALTER TABLE credits ADD UNIQUE (account) DEFERRABLE INITIALLY DEFERRED")
    bank.sql("INSERT INTO credits (account) VALUES ('ann')")
    runs = []
    assert credit(bank.tool(then=runs.append), path).category == "permanent"
    assert (len(runs), bank.credited) == (1, ["ann"])


@pytest.mark.parametrize("committed", [False, True])
def test_kill_around_the_commit_needs_no_question(bank, journal_url, committed):
    killed(dying(bank, committed), journal_url)
    assert bank.credited == ["ann"] * committed
    runs = []
    assert credit(bank.tool("orm", runs.append), journal_url).result[0]["account"] == "ann"
    assert (bank.credited, len(runs)) == (["ann"], not committed)


@every_style
def test_no_crash_point_is_blocked(bank, style):
    model = ScriptedModel([call("credit", account="ann"), "Done."])
    report = crash_everywhere(
        Agent(model=model, tools=[bank.tool(style)]),
        prompt="Credit Ann.",
        reset=lambda: bank.sql("DELETE FROM credits"),
        check=lambda point: bank.credited == ["ann"],
        progress=False,
    )
    assert {(point.status, point.reached) for point in report.points} == {("completed", True)}


@on_postgres
@every_style
@pytest.mark.parametrize("arrives", [False, True])
def test_connection_cut_during_the_commit(bank, postgres, path, style, arrives):
    with proxy_to(postgres.port) as proxy:
        runs = []

        def then(db):
            runs.append(1)
            if len(runs) == 1:
                proxy.cut_next_commit(arrives=arrives, stays_down=False)

        engine = bank.connect(style, bank.url.replace(f":{postgres.port}/", f":{proxy.port}/"))
        assert credit(bank.tool(style, then, engine), path).result[0]["account"] == "ann"
        assert (proxy.cuts, len(runs), bank.credited) == (1, 2 - arrives, ["ann"])


@on_postgres
def test_database_that_stays_down_blocks_the_run_only_until_it_is_back(bank, postgres, path):
    with proxy_to(postgres.port) as proxy:
        engine = bank.connect(url=bank.url.replace(f":{postgres.port}/", f":{proxy.port}/"))
        proxy.down = True
        function = bank.tool(then=lambda db: proxy.cut_next_commit(arrives=True, stays_down=True), engine=engine)
        assert credit(function, path).category == "transient"
        proxy.down = False
        with pytest.raises(SideEffectRetryBlockedError, match="could not be read"):
            credit(function, path)
        proxy.down = False
        assert credit(function, path).category == "ok"
    with Journal(path) as journal:
        assert (journal.pending(), bank.credited) == ([], ["ann"])


def test_thread_past_its_deadline_is_waited_for_and_its_commit_counts(bank, journal):
    runs = []
    engine = bank.connect(connect_args={"timeout": 0.05} if "sqlite" in bank.url else {})
    function = bank.tool(then=lambda db: runs.append(1) or time.sleep(1), engine=engine, timeout=0.4)
    assert credit(function, journal).category == "ok"
    assert (runs, bank.credited, journal.pending()) == ([1], ["ann"], [])


@pytest.mark.parametrize("then", ["succeeds", "is refused", "is pruned"])
def test_attempt_that_wakes_after_it_was_given_up_cannot_commit(bank, journal, then):
    engine, wake, over = bank.connect(), threading.Event(), threading.Event()
    function = bank.tool(then=failing(*[PermanentError()] * (then == "is refused")), engine=engine, timeout=0.4)
    connections = itertools.count(1)

    @event.listens_for(engine, "engine_connect")
    def freeze(connection):
        if next(connections) == 2:  # The first one makes the table.
            assert wake.wait(30)

    assert credit(function, journal).category == ("permanent" if then == "is refused" else "ok")
    if then == "is pruned":
        journal.prune(timedelta(0), receipts=bank.engine)
    event.listen(engine, "checkin", lambda *_: over.set())
    wake.set()
    assert over.wait(30)
    assert bank.credited == ([] if then == "is refused" else ["ann"])


def test_async_tool_past_its_deadline_is_rolled_back_and_tried_again(bank, path):
    delays = [30, 0]

    @tool(transaction=bank.connect("async"), timeout=0.5, retry=Retry(initial=0))
    async def slow(account: str, db: AsyncSession):
        await db.execute(insert(Credit).values(account=account))
        await asyncio.sleep(delays.pop(0))

    assert credit(slow, path).category == "ok"
    assert (delays, bank.credited) == ([], ["ann"])


@pytest.mark.parametrize("deploy", ["adds it", "removes it", "moves it", "drops the table"])
def test_receipt_speaks_only_for_an_attempt_that_began_in_its_table(bank, path, tmp_path, deploy):
    def plain(account: str):
        bank.sql("INSERT INTO credits (account) VALUES ('ann')")
        die()

    killed(tool(plain, name="credit") if deploy == "adds it" else dying(bank, True), path)
    with bank_at(f"sqlite:///{tmp_path}/other.db") as other:
        if deploy == "drops the table":
            bank.sql("DROP TABLE durable_agent_receipts")
        function = {"removes it": tool(lambda account: 1, name="credit"), "moves it": other.tool("orm")}.get(deploy)
        with pytest.raises(SideEffectRetryBlockedError):
            credit(function or bank.tool("orm"), path)
        assert (bank.credited, other.credited) == (["ann"], [])


def test_deliberate_repeats_get_receipts_of_their_own(bank, journal):
    keyed = bank.tool(then=failing(PermanentError("Not yet.")), **KEYED)
    assert credit(keyed, journal, "refused").category == "permanent"
    assert credit(keyed, journal, "first").duplicate_of is None
    original = credit(keyed, journal, "duplicate").duplicate_of
    assert bank.credited == ["ann"]
    journal.release(*original)
    credit(keyed, journal, "released")
    model = ScriptedModel([call("credit", account="bob"), call("credit", account="bob"), "Done."])
    Agent(model=model, tools=[bank.tool(idempotency="call")]).run_sync(run_id="twice", journal=journal, prompt="Go.")
    assert bank.credited == ["ann", "ann", "bob", "bob"]


def returning(bank, value):
    return bank.tool("orm", lambda db: event.listen(db, "after_commit", die) or value)


def test_wait_survives_in_the_receipt(bank, journal_url):
    killed(returning(bank, WaitFor("cleared")), journal_url)
    with Journal(journal_url) as journal:
        with pytest.raises(RunWaitingError):
            credit(bank.tool("orm"), journal)
        journal.deliver("run", "cleared", "yes")
        assert (credit(bank.tool("orm"), journal).result, bank.credited) == ("yes", ["ann"])


def test_question_survives_in_the_receipt(bank, journal_url):
    killed(returning(bank, Ask("Which account?")), journal_url)
    with Journal(journal_url) as journal:
        with pytest.raises(RunPausedError) as raised:
            credit(bank.tool("orm"), journal)
        journal.resolve(raised.value.pending[0].id, "answer", result="Savings.")
        assert (credit(bank.tool("orm"), journal).result, bank.credited) == ("Savings.", ["ann"])


def test_attachment_survives_in_the_receipt(bank, path):
    def run(function):
        model = ScriptedModel([call("credit", account="ann"), "Done."])
        return Agent(model=model, tools=[function]).run_sync(run_id="run", journal=path, prompt="Go.")

    slip = Attachment(b"%PDF-slip", "application/pdf", name="slip.pdf")
    assert exit_code(fork(lambda: run(returning(bank, slip)))) == -signal.SIGKILL
    assert "JVBERi1zbGlw" in str(run(bank.tool("orm")).messages)
    assert bank.credited == ["ann"]


def test_processes_race_to_make_the_table(bank, tmp_path):
    function = bank.tool(retry=Retry(attempts=1))
    children = [fork(lambda n=n: credit(function, str(tmp_path / f"{n}.db"), account=str(n))) for n in range(5)]
    assert [exit_code(pid) for pid in children] == [0] * 5
    assert bank.credited == list("01234")


def test_table_may_come_from_a_migration_and_be_made_again(bank, path):
    table, function = receipts_table(MetaData()), bank.tool()
    for name in ("ann", "bob"):
        table.create(bank.engine)
        credit(function, path, name, name)
        table.drop(bank.engine)
    credit(function, path, "cy", "cy")
    assert bank.credited == ["ann", "bob", "cy"]


def receipts_of(bank):
    return [run_id for (run_id,) in bank.sql("SELECT run_id FROM durable_agent_receipts WHERE state = 'done'")]


def test_pruning_keeps_what_a_doubt_needs(bank, journal_url):
    credit(bank.tool(), journal_url, "old", "old")
    killed(dying(bank, True), journal_url)
    with Journal(journal_url) as journal:
        journal.prune(timedelta(0), receipts=bank.engine, dry_run=True)
        journal.prune(timedelta(0), receipts=bank.engine, tenant="other")
        assert len(receipts_of(bank)) == 2
        journal.prune(timedelta(0), receipts=bank.engine)
        assert receipts_of(bank) == ["run"]
        assert credit(bank.tool("orm"), journal).category == "ok"
    assert bank.credited == ["ann", "old"]


def test_pruned_receipt_is_never_taken_for_a_rollback(bank, path, tmp_path):
    killed(dying(bank, True), path)
    with Journal(tmp_path / "unaware.db") as other:
        other.prune(timedelta(0), receipts=bank.engine)
    with pytest.raises(SideEffectRetryBlockedError, match="pruned"):
        credit(bank.tool("orm"), path)
    assert bank.credited == ["ann"]


def test_erased_receipt_loses_its_result_and_still_counts(bank, journal, tmp_path):
    function = bank.tool(then=lambda db: "a private result")
    credit(function, journal)
    journal.erase("run", receipts=bank.engine)
    assert "private" not in str(bank.sql("SELECT * FROM durable_agent_receipts"))
    assert credit(function, str(tmp_path / "restored.db")).category == "ok"
    assert bank.credited == ["ann"]


@pytest.mark.parametrize("style", ["orm", "async-orm"])
def test_journal_shares_the_applications_sqlite_file(path, tmp_path, style):
    with bank_at(f"sqlite:///{path}") as bank:
        killed(dying(bank, True), path)
        function, names = bank.tool(style), [f"n{n}" for n in range(20)]
        with Journal(path) as journal, ThreadPoolExecutor(8) as pool:
            assert credit(bank.tool("orm"), journal).usable
            assert all(pool.map(lambda name: credit(function, journal, name, name, tenant="t").usable, names))
            journal.backup(tmp_path / "tenant.db", tenant="other")
            journal.erase("run", receipts=bank.engine)
        assert bank.credited == sorted(["ann", *names])
        assert b"n19" not in (tmp_path / "tenant.db").read_bytes()


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("style", ["core", "async-core"])
def test_guarded_tool_finds_its_transaction_in_the_context(bank, path, style, fails):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    from pydantic_ai.models.test import TestModel

    from durable_agent.integrations.pydantic_ai import GuardCapability, guarded_call

    then, write = failing(*[TimeoutError()] * fails), insert(Credit).values(account="ann")

    def core() -> str:
        then(guarded_call().db.execute(write))
        return "credited"

    async def async_core() -> str:
        then(await guarded_call().db.execute(write))
        return "credited"

    function = core if style == "core" else async_core
    options = {function.__name__: {"transaction": bank.connect(style), "retry": Retry(initial=0)}}
    guard = GuardCapability(journal=path, work_id="ticket", options=options)
    result = asyncio.run(pydantic_ai.Agent(TestModel(), tools=[function], capabilities=[guard]).run("Go."))
    assert ("credited" in result.output, bank.credited) == (True, ["ann"])


def test_guarded_tool_that_asks_its_model_to_retry_is_rolled_back(bank, path):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    from pydantic_ai.models.test import TestModel

    from durable_agent.integrations.pydantic_ai import GuardCapability, guarded_call

    then = failing(pydantic_ai.ModelRetry("Say it again."))

    def write() -> str:
        then(guarded_call().db.add(Credit(account="ann")) or guarded_call().db.flush())
        return "credited"

    options = {"write": {"transaction": sessionmaker(bank.connect())}}
    guard = GuardCapability(journal=path, work_id="ticket", options=options)
    result = asyncio.run(pydantic_ai.Agent(TestModel(), tools=[write], capabilities=[guard]).run("Go."))
    assert ("Say it again." in str(result.all_messages()), bank.credited) == (True, ["ann"])


def test_workflow_that_is_killed_among_concurrent_steps_writes_each_row_once(bank, journal_url):
    names, calls = [f"n{n:02}" for n in range(20)], itertools.count()

    def run(then):
        step = bank.tool("orm", then)

        @workflow
        async def payroll(flow: Flow) -> int:
            await flow.call("first", step, account="boss")
            paid = await flow.map("pay", step, {name: {"account": name} for name in names}, concurrency=5)
            return sum(outcome.usable for outcome in paid.values())

        return payroll.run_sync(run_id="june", journal=journal_url)

    for then in (die, lambda db: event.listen(db, "after_commit", die)):
        assert exit_code(fork(lambda then=then: run(lambda db: next(calls) == 6 and then(db)))) == -signal.SIGKILL
    assert run(lambda db: None).output == 20
    assert bank.credited == ["boss", *names]


@pytest.mark.only_on("postgres")
@pytest.mark.parametrize("has_begun", [False, True])
def test_owner_that_is_out_of_touch_is_not_waited_for(bank, journal_url, postgres, has_begun, monkeypatch):
    """On another machine, it has lost the journal but not the application's database, and goes on with its attempt."""
    monkeypatch.setattr("durable_agent.journal.storage.postgres.backend._local_fate", lambda owner: "lost")
    (frozen, tell_frozen), engine, connections = os.pipe(), bank.connect(), itertools.count(1)

    def freeze(_):
        os.write(tell_frozen, b"!")
        time.sleep(2)

    if not has_begun:
        event.listen(engine, "engine_connect", lambda connection: next(connections) == 2 and freeze(connection))
    function = bank.tool(then=freeze if has_begun else lambda db: None, engine=engine, **KEYED)
    with proxy_to(postgres.port) as proxy:
        owner = fork(lambda: credit(function, journal_url.replace(f":{postgres.port}/", f":{proxy.port}/"), "lost"))
        os.read(frozen, 1)
        proxy.down = True
        for link in proxy.links:
            with suppress(OSError):
                link.request.shutdown(socket.SHUT_RDWR)
        outcome = credit(bank.tool(**KEYED), journal_url)
        assert (outcome.category, bool(outcome.duplicate_of)) == ("ok", has_begun)
        proxy.down = False
        exit_code(owner)
    os.close(frozen)
    os.close(tell_frozen)
    assert bank.credited == ["ann"]


def test_command_line_erases_and_prunes_receipts(bank, path, tmp_path):
    def command(*words, receipts=bank.url):
        line = [sys.executable, "-m", "durable_agent", *words, "--yes", "--journal", path, "--receipts", receipts]
        return subprocess.run(line, capture_output=True).returncode

    credit(bank.tool(then=lambda db: "a private result"), path)
    assert command("erase", "run", receipts=f"sqlite:///{tmp_path}/typo.db") == 2
    assert command("erase", "run") == 0
    assert "private" not in str(bank.sql("SELECT * FROM durable_agent_receipts"))
    assert (command("prune", "--older-than", "0s"), receipts_of(bank)) == (0, [])


def test_bad_combinations_fail_at_definition(tmp_path):
    def sync(db: Session): ...
    def two(db: Session, other: Connection): ...
    def none(): ...
    async def awaits(db: AsyncSession): ...

    with bank_at(f"sqlite:///{tmp_path}/bank.db") as bank:
        engine, async_engine = bank.engine, bank.connect("async")
        for function, options, words in [
            (sync, {"transaction": "sqlite://"}, "SQLAlchemy Engine"),
            (sync, {}, "Add transaction=engine"),
            (sync, {"transaction": engine, "side_effect": False}, "guards a side effect"),
            (sync, {"transaction": engine, "retry_safe": True}, "Remove retry_safe"),
            (sync, {"transaction": async_engine}, "is not async"),
            (sync, {"transaction": create_engine("sqlite://")}, "in a file"),
            (sync, {"transaction": sessionmaker(binds={Credit: engine})}, "one engine"),
            (awaits, {"transaction": engine}, "block the event loop"),
            (two, {"transaction": engine}, "exactly one parameter"),
            (none, {"transaction": engine}, "exactly one parameter"),
        ]:
            with pytest.raises(InvalidInputError, match=words):
                tool(function, **options)


def test_other_tools_do_not_import_sqlalchemy(path):
    script = f"""import sys; from durable_agent import *
run_tool_sync(tool(lambda: 1, name="one"), {{}}, run_id="run", journal={path!r})
print("sqlalchemy" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"
