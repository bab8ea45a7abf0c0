"""A replay calls no tool and no hook, and needs no right to write."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from processes import in_child
from replaying import LOOK, MAIL, REFUND, Shop, record, replay, said
from sqlalchemy import Connection, create_engine, event, make_url

from durable_agent import Journal, JournalError, PermanentError, StepFailedError, tool, workflow
from durable_agent.integrations.otel import instrument, uninstrument
from durable_agent.testing import call

_NOBODY = 65534


@pytest.mark.parametrize("amount", [40, 41])
def test_no_tool_and_no_hook_is_called(journal, tmp_path, amount):
    calls, is_armed = [], False

    def trap(name, value=None):
        if is_armed:
            calls.append(name)  # The engine survives a hook that raises, so raising alone would prove nothing.
            raise AssertionError(name)
        return value

    def take_back(order: str):
        trap("undo")

    @tool(side_effect=False, is_empty=lambda result: trap("is_empty", False))
    def look(order: str):
        return trap("look", "found")

    @tool(
        idempotency_key=lambda args: trap("key", args["order"]),
        idempotency_window="run",
        needs_approval=lambda args, ctx: trap("needs_approval", False),
        recover=lambda args, ctx: trap("recover"),
        undo=take_back,
    )
    def refund(order: str, amount: int):
        return trap("refund", "RF-1")

    database = create_engine(f"sqlite:///{tmp_path}/shop.db")
    event.listen(database, "checkout", lambda *_: trap("database"))

    @tool(transaction=database)
    def mail(to: str, db: Connection):
        return trap("mail", "sent")

    def refuse():
        raise PermanentError(trap("refuse", "No."))

    def job_paying(amount):
        agent = Shop().agent(LOOK, call("refund", order="A", amount=amount), MAIL, "done", tools=[look, refund, mail])

        @workflow
        async def job(flow):
            async with flow.undo_on_failure("all"):
                await flow.run("agent", agent, prompt="Go.")
                await flow.call("pay", refund, order="B", amount=amount)
                await flow.call("refuse", refuse)

        return job

    with pytest.raises(StepFailedError):
        record(job_paying(40), journal)
    is_armed = True
    result = replay(job_paying(amount), journal)
    database.dispose()
    assert (calls, result.error, result.verdict) == ([], None, "same" if amount == 40 else "changed")


@contextmanager
def unable_to_write(path):
    """Root may write anything, so it becomes nobody. That affects every thread, so call this in a child process."""
    user = os.geteuid()
    path.chmod(0o444)
    path.parent.chmod(0o555)
    os.seteuid(user or _NOBODY)
    try:
        assert not any(os.access(each, os.W_OK, effective_ids=True) for each in (path, path.parent))
        yield
    finally:
        os.seteuid(user)
        path.parent.chmod(0o700)
        path.chmod(0o600)


@pytest.fixture
def path():
    """Pytest's own folders are closed to other users."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "runs.db")


def recorded_at(path, run_id):
    with Journal(path) as journal:
        record(agent := Shop().agent(LOOK, REFUND, "done"), journal, run_id)
        replay(agent, journal, run_id)  # It imports what it needs, which another user may be unable to read.
    return agent


def test_a_read_only_file_in_a_read_only_folder_is_enough(path):
    in_child(replay_read_only, path)


def replay_read_only(path):
    def contents():
        return {each: each.is_file() and each.read_bytes() for each in path.parent.rglob("*")}

    agent, before = recorded_at(path, "run"), contents()
    assert (said(replay(agent, path)), contents()) == ([], before)
    with unable_to_write(path):
        result = replay(agent, path)
    assert (said(result), contents()) == ([], before)


def test_a_reader_that_cannot_write_sees_what_another_process_has_written_since(path):
    in_child(replay_before_and_after_a_write, path)


def replay_before_and_after_a_write(path):
    agent = recorded_at(path, "run")
    with unable_to_write(path):
        journal = Journal(path, create=False)
        replay(agent, journal)
    in_child(record_another, path)
    with unable_to_write(path), journal:
        assert said(replay(agent, journal, "another")) == []


def record_another(path):
    recorded_at(path, "another")


def test_a_postgresql_role_that_may_only_select_is_enough(postgres, postgres_url):
    shop, url = Shop(), make_url(postgres_url)
    agent, schema, held = shop.agent(LOOK, REFUND, "done"), url.query["schema"], []
    with Journal(postgres_url) as journal:
        record(shop.agent("Hello."), journal, "first", thread_id="chat")
        record(agent, journal, thread_id="chat")
    role = f"reader_of_{schema}"
    with psycopg.connect(postgres.url, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'reader'; GRANT USAGE ON SCHEMA {schema} TO {role}")
        admin.execute(f"GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {role}")

        def look_at_locks(ctx):
            sql = "SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE usename = %s"
            held.extend(admin.execute(sql, [role]).fetchone())

        agent = shop.agent(LOOK, REFUND, "done", instructions=look_at_locks)
        assert (said(replay(agent, url.set(username=role, password="reader"))), held) == ([], [0])


@pytest.mark.only_on("sqlite")
def test_only_the_requests_to_the_model_are_traced_and_they_are_marked(journal):
    record(agent := Shop(idempotency="args").agent(REFUND, REFUND, "done"), journal)
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrument(tracer_provider=provider)
    try:
        replay(agent, journal)
    finally:
        uninstrument()
    spans = [(span.name.split()[0], span.attributes["durable_agent.trial"]) for span in exporter.get_finished_spans()]
    assert spans == [("chat", True)] * 3


def test_a_missing_journal_is_not_created(tmp_path):
    with pytest.raises(JournalError, match="no journal"):
        replay(Shop().agent("done"), tmp_path / "runs.db")
    assert not list(tmp_path.iterdir())
