"""Connections drop, servers crash and owners are elsewhere. No effect is doubled, and none is lost."""

import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import psycopg
import pytest
import servers
from processes import Child
from proxy import proxy_to
from world import BY_ORDER, PATIENCE, REFUND, Gate, Gateway, blocked, categories, die, eventually, held_at, needs, run

from durable_agent import Agent, DecisionError, Journal, JournalError, NotDone, Retry, RunBusyError, Worker
from durable_agent.testing import ScriptedModel, call


def sql(postgres, statement):
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        return connection.execute(statement).fetchall()


def terminate_sessions(postgres):
    ours = "FROM pg_stat_activity WHERE application_name = 'durable-agent'"
    sql(postgres, f"SELECT pg_terminate_backend(pid) {ours}")
    eventually(lambda: not sql(postgres, f"SELECT 1 {ours} AND pid IN (SELECT pid FROM pg_locks)"))


def model_that_first(does):
    """It does something while it is being asked for its first reply."""
    return ScriptedModel(lambda request: "done" if request.step else (does(), REFUND)[1])


@pytest.mark.parametrize("settled", [True, False], ids=["settled", "unsettled"])
@pytest.mark.parametrize("arrives", [True, False], ids=["committed", "not-committed"])
@pytest.mark.parametrize("commit", ["intent", "outcome"])
def test_commit_without_acknowledgement_needs_no_human(postgres, postgres_url, monkeypatch, commit, arrives, settled):
    if not settled:
        monkeypatch.setattr("durable_agent.journal.storage.postgres.backend._READ_BACK_PATIENCE", 0)
        monkeypatch.setattr("durable_agent.journal.storage.writer._OWED_PATIENCE", 0)
    gateway = Gateway()
    with proxy_to(postgres.port) as proxy, Journal(postgres_url.replace(str(postgres.port), str(proxy.port))) as far:
        cut = partial(proxy.cut_next_commit, arrives=arrives, stays_down=not settled)
        tools = [gateway.refund_tool(after=[cut] * (commit == "outcome"))]
        with pytest.raises(JournalError) as raised:
            run(far, tools, model=model_that_first(cut if commit == "intent" else str))
        assert ("went away during a commit" in str(raised.value)) != settled
        assert (proxy.cuts, len(gateway.ledger)) == (1, commit == "outcome")

        proxy.down = False
        result = run(far, tools, REFUND)
        assert [(call.category, call.result, call.attempts) for call in result.calls] == [("ok", "RF-1", 1)]
        assert (len(gateway.ledger), far.pending()) == (1, [])


def test_decision_that_was_committed_without_acknowledgement_succeeds(postgres, postgres_url):
    with proxy_to(postgres.port) as proxy, Journal(postgres_url.replace(str(postgres.port), str(proxy.port))) as far:
        question = blocked(far, [Gateway().refund_tool(after=[TimeoutError()])], REFUND)
        proxy.cut_next_commit(arrives=True, stays_down=False)
        far.resolve(question.id, "done")
        assert (proxy.cuts, far.pending()) == (1, [])


def test_statement_that_the_server_refuses_fails_only_its_own_run(postgres, postgres_url):
    """Nobody waits for that statement's answer, so the failure shows only at the commit."""
    gateway, gate, schema = Gateway(), Gate(), postgres_url.rpartition("=")[2]
    refused = call("refund", order_id="B", amount=5)
    with Journal(postgres_url) as journal:
        with psycopg.connect(postgres.url, autocommit=True) as admin:
            admin.execute(f"ALTER TABLE {schema}.entries ADD CONSTRAINT picky CHECK (run_id = 'run' OR kind <> 'tool')")
        with held_at(gate, journal, [gateway.refund_tool(before=[gate])], REFUND) as neighbour:
            with pytest.raises(JournalError, match="picky"):
                run(journal, [gateway.refund_tool()], refused, run_id="other")
            gate.open()
        assert (categories(neighbour.result()), len(gateway.ledger), journal.pending()) == (["ok"], 1, [])


@pytest.fixture
def proxied(postgres, postgres_url, monkeypatch):
    """A proxy, and the journal's URL by way of it. Stalls are noticed in seconds."""
    monkeypatch.setattr("durable_agent.journal.storage.postgres.stalls.SILENCE", 0.5)
    with proxy_to(postgres.port) as proxy:
        yield proxy, postgres_url.replace(str(postgres.port), str(proxy.port)) + "&connect_timeout=2"


@pytest.mark.anyio
async def test_start_behind_a_stalled_proxy_raises_and_works_once_the_proxy_does(proxied):
    (proxy, url), gateway = proxied, Gateway()
    agent = Agent(name="shop", model=ScriptedModel([REFUND, "done"]), tools=[gateway.refund_tool()])
    async with Worker(url, [agent]) as worker:
        proxy.stalled = True
        with pytest.raises(JournalError, match="went away during a commit"):
            await worker.start(agent, run_id="run", prompt="Help.")
        proxy.stall_open_connections()
        proxy.stalled = False
        await worker.start(agent, run_id="run", prompt="Help.")
        assert (await worker.result("run")).output == "done"
    assert len(gateway.ledger) == 1


def test_read_behind_a_stalled_proxy_raises(proxied):
    proxy, url = proxied
    with Journal(url) as journal:
        assert journal.runs() == []
        proxy.stalled = True
        with pytest.raises(JournalError, match="cannot be used"):
            journal.runs()


def test_connection_that_stalls_during_an_effect_loses_neither_the_effect_nor_the_run(proxied):
    (proxy, url), gateway = proxied, Gateway()
    tools = [gateway.refund_tool(after=[proxy.stall_open_connections])]
    with Journal(url) as journal:
        with pytest.raises(JournalError, match="was lost"):
            run(journal, tools, REFUND)
        assert run(journal, tools, REFUND).calls[0].result == "RF-1"
        assert (len(gateway.ledger), journal.pending()) == (1, [])


def test_session_that_a_stalled_proxy_keeps_open_holds_no_run_once_its_process_has_reconnected(
    postgres_url, proxied, tmp_path
):
    (proxy, url), gateway, asking = proxied, Gateway(), tmp_path / "asking"
    with Journal(postgres_url) as journal:
        with Child(write_while_asking_the_model, url, asking, 0.5):
            eventually(asking.exists)
            proxy.stall_open_connections()
            asking.unlink()
            eventually(asking.exists)
        assert run(journal, [gateway.refund_tool()], REFUND, busy_timeout=0).output == "done"
    assert len(gateway.ledger) == 1


def test_long_wait_for_a_working_server_is_not_taken_for_a_stall(postgres, postgres_url, proxied):
    gateway, schema = Gateway(), postgres_url.rpartition("=")[2]
    waiting = "SELECT pid FROM pg_locks WHERE NOT granted ORDER BY pid"
    with Journal(proxied[1]) as journal, ThreadPoolExecutor() as pool:
        with psycopg.connect(postgres.url) as admin:
            admin.execute(f"LOCK TABLE {schema}.runs")
            read, written = pool.submit(journal.runs), pool.submit(run, journal, [gateway.refund_tool()], REFUND)
            eventually(lambda: len(sql(postgres, waiting)) == 2)
            time.sleep(3)  # This is long enough for several checks.
        assert (read.exception(), written.result().output, len(gateway.ledger)) == (None, "done", 1)


@pytest.mark.skipif(sys.platform != "linux", reason="It drops packets with a socket filter of Linux.")
def test_run_of_a_machine_that_vanishes_with_a_reply_unacknowledged_is_freed(postgres, postgres_url, tmp_path):
    gateway, asking = Gateway(), tmp_path / "asking"
    with proxy_to(postgres.port) as proxy, Journal(postgres_url) as journal:
        url = postgres_url.replace(str(postgres.port), str(proxy.port))
        with Child(write_while_asking_the_model, url, asking, PATIENCE):
            eventually(asking.exists)
            proxy.vanishes = True
            asking.unlink()
            eventually(lambda: proxy.cuts)
        assert run(journal, [gateway.refund_tool()], REFUND, busy_timeout=20).output == "done"
    assert len(gateway.ledger) == 1


def write_while_asking_the_model(url, asking, silence):
    """On another machine, it makes the file `asking`, writes once that is removed, makes it again and hangs."""
    from durable_agent.journal.storage.postgres import sessions, stalls

    def write_once_more():
        asking.touch()
        eventually(lambda: not asking.exists())
        Journal(url).deliver("run", "anything")
        asking.touch()
        signal.pause()

    socket.gethostname = lambda: "another-machine"
    sessions._VANISHED_AFTER_MS = 2000
    stalls.SILENCE = silence
    run(url, [Gateway().refund_tool()], model=model_that_first(write_once_more))


@pytest.fixture(scope="module")
def crashable():
    needs(servers.postgres_programs(), "PostgreSQL is not installed")
    with servers.postgres() as server:
        yield server


@pytest.mark.parametrize("outage", [terminate_sessions, servers.Postgres.restart])
@pytest.mark.parametrize("during", ["effect", "model"])
def test_owner_that_lost_its_session_records_its_effect_and_starts_nothing(crashable, outage, during, caplog):
    gateway, strike = Gateway(), partial(outage, crashable)
    tools = [gateway.refund_tool(after=[strike] * (during == "effect"))]
    with Journal(f"{crashable.url}?schema={outage.__name__}_{during}") as journal:
        assert journal.runs() == []
        with pytest.raises(JournalError, match="was lost"):
            run(journal, tools, model=model_that_first(strike if during == "model" else str))
        assert len(gateway.ledger) == (during == "effect")
        assert run(journal, tools, REFUND).calls[0].result == "RF-1"
        assert (len(gateway.ledger), journal.pending()) == (1, [])
    assert caplog.text == ""


def test_effect_of_a_live_process_on_this_machine_is_waited_for(postgres, postgres_url):
    gateway, gate = Gateway(), Gate()
    tools = [gateway.refund_tool(before=[gate], recover=lambda args, ctx: NotDone(), settle=0)]
    with Journal(postgres_url) as journal, held_at(gate, journal, tools, REFUND) as first:
        terminate_sessions(postgres)
        with Child(resume_without_effect, postgres_url) as second:
            schema = postgres_url.rpartition("=")[2]
            eventually(lambda: sql(postgres, f"SELECT 1 FROM {schema}.runs WHERE epoch = 2"))
            time.sleep(0.1)
            gate.open()
            assert second.result() == ("RF-1", [])
    assert isinstance(first.exception(), JournalError)
    assert len(gateway.ledger) == 1


def test_process_that_freezes_during_its_turn_does_not_stop_the_others_for_good(postgres, postgres_url, tmp_path):
    frozen, gateway = tmp_path / "frozen", Gateway()
    with Child(freeze_before_committing_an_intent, postgres_url, frozen):
        eventually(frozen.exists)
        assert sql(postgres, "SELECT 1 FROM pg_stat_activity WHERE state = 'idle in transaction'")
        result = run(postgres_url, [gateway.refund_tool()], REFUND)
    assert (categories(result), len(gateway.ledger)) == (["ok"], 1)


def freeze_before_committing_an_intent(url, frozen):
    from durable_agent.journal.storage.postgres import backend as postgres
    from durable_agent.journal.storage.postgres.link import PostgresLink

    def save_and_freeze(link, locks, assumed, changes):
        save(link, locks, assumed, changes)
        if any(shape.table.name == "work" for shape, _ in changes):
            link.answer_queries()
            frozen.touch()
            signal.raise_signal(signal.SIGSTOP)  # Sent to the process, it would let this thread run on for a moment.

    postgres.WRITE_PATIENCE = 2
    save, PostgresLink.save = PostgresLink.save, save_and_freeze
    run(url, [Gateway().refund_tool()], REFUND)


def resume_without_effect(url):
    gateway = Gateway()
    result = run(url, [gateway.refund_tool(recover=lambda args, ctx: NotDone(), settle=0)], REFUND)
    return result.calls[0].result, gateway.ledger


def refund_elsewhere(url, ledger, options, dies):
    """It posts only once a file appears."""
    socket.gethostname = lambda: "another-machine"

    def hold():
        Path(f"{ledger}.reached").touch()
        if dies:
            die()
        eventually(Path(f"{ledger}.go").exists)

    run(url, [Gateway(ledger).refund_tool(before=[hold], **BY_ORDER, **options)], REFUND)


def test_effect_on_another_machine_cannot_be_declared_undone_and_reports_for_itself(postgres, postgres_url, tmp_path):
    ledger, here = tmp_path / "ledger", Gateway()
    tools = [here.refund_tool(**BY_ORDER)]
    with Journal(postgres_url) as journal, Child(refund_elsewhere, postgres_url, ledger, {}, False) as owner:
        eventually(Path(f"{ledger}.reached").exists)
        with pytest.raises(RunBusyError, match="another-machine"):
            run(journal, tools, REFUND, busy_timeout=0)
        terminate_sessions(postgres)
        question = blocked(journal, tools, REFUND)
        for decision in ("retry", "skip"):
            with pytest.raises(DecisionError, match="until its deadline"):
                journal.resolve(question.id, decision)
        Path(f"{ledger}.go").touch()
        with pytest.raises(JournalError):
            owner.result()
        assert journal.pending() == []
        assert run(journal, tools, REFUND).calls[0].result == "RF-1"
    assert (len(Gateway(ledger).ledger), here.ledger) == (1, [])


@pytest.mark.parametrize("remedy", ["recover", "retry_safe", "operator"])
def test_effect_on_another_machine_is_not_tried_again_before_its_deadline(postgres, postgres_url, tmp_path, remedy):
    ledger, here, tried_at = tmp_path / "ledger", Gateway(), []
    options = {"timeout": 1, "retry_safe": remedy == "retry_safe"}
    recover = {"recover": lambda args, ctx: NotDone(), "settle": 0} if remedy == "recover" else {}
    tools = [here.refund_tool(before=[lambda: tried_at.append(datetime.now(UTC))], **BY_ORDER, **options, **recover)]
    with Journal(postgres_url) as journal, Child(refund_elsewhere, postgres_url, ledger, options, True):
        eventually(Path(f"{ledger}.reached").exists)
        [(stamp,)] = sql(postgres, f"SELECT deadline FROM {postgres_url.rpartition('=')[2]}.in_flight")
        deadline = datetime.fromisoformat(stamp)
        if remedy == "operator":
            question = blocked(journal, tools, REFUND)
            eventually(lambda: datetime.now(UTC) > deadline)
            journal.resolve(question.id, "retry")
        assert categories(run(journal, tools, REFUND)) == ["ok"]
    assert len(here.ledger) == 1
    assert tried_at[0] > deadline


@pytest.mark.anyio
async def test_worker_logs_when_a_run_that_lost_the_journal_is_tried_again(postgres, postgres_url, caplog):
    gateway = Gateway()
    tools = [gateway.refund_tool(after=[partial(terminate_sessions, postgres)])]
    agent = Agent(name="shop", model=ScriptedModel([REFUND, "done"]), tools=tools)
    async with Worker(postgres_url, [agent], retry=Retry(initial=0.1)) as worker:
        handle = await worker.start(agent, run_id="run", prompt="Help.")
        assert (await handle.result()).output == "done"
    assert "failed: JournalError. It will be tried again once the journal can be reached, after" in caplog.text
    assert len(gateway.ledger) == 1
