"""A replay calls no tool and no hook, and needs no right to write."""

import os
import shutil
import tempfile
from pathlib import Path

import psycopg
import pytest
from processes import in_child
from replaying import LOOK, MAIL, REFUND, Shop, record, replay, said
from sqlalchemy import Connection, create_engine, event, make_url

from durable_agent import Journal, JournalError, PermanentError, StepFailedError, tool, workflow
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


def replay_as_nobody(agent, path):
    if os.geteuid() == 0:
        os.setegid(_NOBODY)
        os.seteuid(_NOBODY)
    assert not os.access(path, os.W_OK, effective_ids=True)
    return said(replay(agent, path))


def test_a_read_only_file_in_a_read_only_folder_is_enough():
    agent, folder = Shop().agent(LOOK, REFUND, "done"), Path(tempfile.mkdtemp())
    with Journal(path := folder / "runs.db") as journal:
        record(agent, journal)
        replay(agent, journal)  # It imports what it needs, which nobody may be unable to read.

    def contents():
        return {each: each.is_file() and each.read_bytes() for each in folder.rglob("*")}

    before = contents()
    try:
        assert (said(replay(agent, path)), contents()) == ([], before)
        path.chmod(0o444)
        folder.chmod(0o555)
        assert (in_child(replay_as_nobody, agent, path), contents()) == ([], before)
    finally:
        folder.chmod(0o700)
        shutil.rmtree(folder)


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


def test_a_missing_journal_is_not_created(tmp_path):
    with pytest.raises(JournalError, match="no journal"):
        replay(Shop().agent("done"), tmp_path / "runs.db")
    assert not list(tmp_path.iterdir())
