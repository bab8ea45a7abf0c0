"""Each reply is journaled with its model, instructions and tools, which are stored once and go with their last run."""

import asyncio
import sqlite3
import threading
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta

import psycopg
import pytest
from crowds import sql
from effort import Effort
from fixture_journal import FIXTURES, story
from plain_sql import select
from provider import Provider, chunk, fails, message_item, responds, says, streams
from pydantic import BaseModel
from world import REFUND, Gateway, Listener, run

from durable_agent import (
    Agent,
    FallbackModel,
    Journal,
    Limits,
    ModelError,
    OpenAIChat,
    OpenAIResponses,
    Reply,
    Retry,
    RunCancelledError,
    RunNotFoundError,
    tool,
)
from durable_agent.journal.retention import origins
from durable_agent.testing import ScriptedModel, call

DOWN = ModelError("The provider is down.")
LOOK = call("look")
postgres_only = pytest.mark.only_on("postgres")


def reader(name, description="Reads."):
    return tool(lambda: "seen", name=name, description=description, side_effect=False)


def named(name, *script):
    model = ScriptedModel(script)
    model.name = name
    return model


def models(journal, run_id="run"):
    return [entry.model for entry in journal.timeline(run_id) if entry.kind == "model"]


def stored(url):
    """How many texts the journal has, and how many origins."""
    return select(url, "SELECT count(content), count(model) FROM origins")[0]


def connect(url):
    server, _, schema = url.partition("?schema=")
    return psycopg.connect(server, options=f"-c search_path={schema}")


def test_instructions_and_tools_are_those_that_were_sent(journal):
    class Answer(BaseModel):
        total: int

    model = Listener([LOOK, '{"total": 1}'])
    settings = {"instructions": lambda ctx: f"Serve {ctx.tenant} \0 ü.", "tenant": "acme", "output_type": Answer}
    run(journal, [reader("look")], model=model, **settings)
    [origin] = journal.origins("run")
    assert [origin.instructions] == model.heard("system")
    assert "Serve acme" in origin.instructions and "total" in origin.instructions
    assert (origin.seq, origin.model, origin.host, origin.tools) == (2, "Listener", None, model.requests[0].tools)
    assert [entry.model for entry in journal.timeline("run")] == [None, "Listener", None, "Listener"]


def test_resume_adds_an_origin_only_for_a_change_and_says_which(journal):
    old = [reader("look"), reader("gone"), reader("same")]
    for looks in (1, 2):
        with pytest.raises(ModelError):
            run(journal, old, *[LOOK] * looks, DOWN, instructions="Be brief.")
    assert len(journal.origins("run")) == 1
    run(journal, [reader("look", "Looks."), reader("same"), reader("new")], LOOK, LOOK, instructions="Be kind.")
    first, second = journal.origins("run")
    assert (first.instructions, second.instructions) == ("Be brief.", "Be kind.")
    assert (second.seq, second.has_new_model, second.has_new_instructions) == (journal.timeline("run")[-1].seq, 0, 1)
    assert (second.tools_added, second.tools_removed, second.tools_altered) == (("new",), ("gone",), ("look",))


def test_fallback_records_the_model_that_answered(journal, journal_url):
    model = FallbackModel(named("first", LOOK, DOWN, LOOK, "done"), named("second", DOWN, LOOK))
    run(journal, [reader("look")], model=model, instructions="Be brief.")
    assert models(journal) == ["first", "second", "first", "first"]
    assert [origin.has_new_model for origin in journal.origins("run")] == [False, True, True]
    assert stored(journal_url) == (2, 2)


def test_custom_model_may_name_who_answered(journal):
    run(journal, [reader("look")], Reply(calls=[LOOK], model="small"), Reply("done", model="large"))
    assert models(journal) == ["small", "large"]


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("api", ["chat", "stream", "responses", "adapter"])
@pytest.mark.parametrize(
    ("told", "recorded"), [("m", "m"), ("m-2027-01-01", "m-2027-01-01"), ("other/large", "m (other/large)")]
)
def test_provider_is_named_by_its_version_and_host_and_by_no_secret_of_its_url(journal, api, told, recorded):
    answer = responds(message_item("done")) if api == "responses" else says("done")
    answer.body |= {"id": "1", "object": "chat.completion", "created": 1, "model": told}
    if api == "stream":
        answer = streams(chunk("stop", content="done") | {"model": told}, "[DONE]")
    with Provider(fails(500)) as broken, Provider(answer) as provider:
        url = provider.url.replace("//", "//user:hunter2@") + "/token-in-path"
        model = (OpenAIResponses if api == "responses" else OpenAIChat)("m", base_url=url, stream=api == "stream")
        if api == "adapter":
            theirs = pytest.importorskip("pydantic_ai.models.openai")
            from pydantic_ai.providers.openai import OpenAIProvider

            model = theirs.OpenAIChatModel("m", provider=OpenAIProvider(base_url=url, api_key="none"))
        first = OpenAIChat("broken", base_url=broken.url, retry=Retry(attempts=1))
        run(journal, model=FallbackModel(first, model))
    [origin] = journal.origins("run")
    assert (origin.model, origin.host) == (recorded, f"127.0.0.1:{provider.server_port}")


def test_sub_agent_has_its_own(journal):
    helper = Agent(name="helper", model=named("small", "found"), instructions="Search.")
    run(journal, [helper.as_tool("Searches.")], call("helper", prompt="Find it."), instructions="Lead.")
    found = [journal.origins(branch.run.run_id) for branch in journal.tree("run")]
    assert [(origin.model, origin.instructions) for [origin] in found] == [("Listener", "Lead."), ("small", "Search.")]


def test_known_credential_reaches_the_model_and_not_the_journal(journal):
    @dataclass
    class Deps:
        api_key: str = "Zq81-instructions-key"

    model = Listener(["done"])
    run(journal, model=model, deps=Deps(), instructions=lambda ctx: f"Use {ctx.deps.api_key}. The password: 'ask'.")
    assert Deps.api_key in model.heard("system")[0]
    assert journal.origins("run")[0].instructions == "Use [redacted]. The password: 'ask'."


@pytest.mark.plain_journal
def test_replies_of_format_1_do_not_get_the_origin_of_a_later_one(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as db:
        db.executescript((FIXTURES / "journal-0001.sql").read_text())
    with Journal(tmp_path / "old.db") as journal:
        journal.migrate()
        assert journal.origins("failed") == []
        story(journal, "failed")
        assert models(journal, "failed") == [None, "Listener"]
        assert [origin.seq for origin in journal.origins("failed")] == [journal.timeline("failed")[-1].seq]


@pytest.mark.anyio
async def test_what_runs_share_is_stored_once_and_marks_one_reply_of_each(journal, journal_url):
    agent = Agent(
        model=ScriptedModel([LOOK, LOOK, "done"]), tools=[reader("look")], instructions=lambda ctx: ctx.tenant
    )
    for wave in range(2):
        ids = {f"{wave}-{n}": f"customer {n % 3}" for n in range(12)}
        await asyncio.gather(*(agent.run(run_id=i, tenant=ids[i], journal=journal, prompt="Go.") for i in ids))
    assert stored(journal_url) == (3 + 1, 3)
    assert select(journal_url, "SELECT count(origin) FROM entries") == [(24,)]


def test_tenant_reads_and_backs_up_only_its_own(journal, tmp_path):
    for tenant in ("acme", "other"):
        run(journal, [Gateway().refund_tool()], REFUND, run_id=tenant, tenant=tenant, instructions=f"Serve {tenant}.")
    with pytest.raises(RunNotFoundError):
        journal.origins("other", tenant="acme")
    journal.backup(tmp_path / "all.db")
    journal.backup(tmp_path / "acme.db", tenant="acme")
    for name, counts in (("all.db", (3, 2)), ("acme.db", (2, 1))):
        with Journal(tmp_path / name) as copy:
            assert copy.origins("acme") == journal.origins("acme")
        assert stored(str(tmp_path / name)) == counts


def test_erase_and_prune_drop_what_only_their_runs_used_and_a_later_run_stores_it_again(journal, journal_url):
    for run_id, instructions in (("private", "Serve Ada."), ("one", "Be brief."), ("two", "Be brief.")):
        run(journal, run_id=run_id, instructions=instructions)
    journal.erase("private")
    journal.erase("one")
    assert (journal.origins("private"), stored(journal_url)) == ([], (2, 1))
    assert journal.origins("two")[0].instructions == "Be brief."
    journal.prune(timedelta(0))
    assert stored(journal_url) == (0, 0)
    run(journal, instructions="Be brief.")
    assert journal.origins("run")[0].instructions == "Be brief."


@pytest.mark.only_on("sqlite")
@pytest.mark.plain_journal
def test_erased_instructions_are_in_no_file(journal_url, tmp_path):
    def on_disk():
        return any(b"Ada Byron" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())

    run(journal_url, instructions="Serve Ada Byron. " * 1000)
    assert on_disk()
    with Journal(journal_url) as journal:
        journal.erase("run")
    assert not on_disk()


def test_erasing_again_finishes_an_erasure_that_was_cut_short(journal, journal_url, monkeypatch):
    run(journal, instructions="Serve Ada.")
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(origins, "_drop", lambda db, ids: 1 / 0)
        journal.erase("run")
    journal.erase("run")
    assert stored(journal_url) == (0, 0)


def test_reply_that_is_not_journaled_leaves_no_text(journal, journal_url):
    with pytest.raises(RunCancelledError):
        run(journal, model=ScriptedModel(lambda request: (journal.cancel("run") and "") or "late"), instructions="Ada")
    assert stored(journal_url) == (0, 0)


def test_text_that_a_run_takes_up_after_prune_has_found_it_unused_stays(journal, monkeypatch):
    run(journal, run_id="old", instructions="Be brief.")
    find = origins._unused

    def find_and_be_overtaken(db):
        found = find(db)
        run(journal, instructions="Be brief.")
        return found

    monkeypatch.setattr(origins, "_unused", find_and_be_overtaken)
    assert journal.prune(timedelta(0)).runs == 1
    assert journal.origins("run")[0].instructions == "Be brief."


@postgres_only
def test_run_neither_waits_for_a_deletion_under_way_nor_loses_its_text_to_it(journal, journal_url):
    run(journal, run_id="old", instructions="Be brief.")
    with connect(journal_url) as upkeep:
        upkeep.execute("DELETE FROM origins")
        run(journal, instructions="Be brief.")
    assert journal.origins("run")[0].instructions == "Be brief."


@postgres_only
def test_run_does_not_wait_for_another_process_that_stores_or_uses_the_same_text(journal, journal_url):
    run(journal, run_id="old", instructions="Be brief.")
    with connect(journal_url) as other:
        other.execute("SELECT FROM origins FOR KEY SHARE")
        run(journal, run_id="beside", instructions="Be brief.")
        assert stored(journal_url) == (2, 1)
        other.execute("CREATE TEMPORARY TABLE kept AS SELECT * FROM origins")
        other.execute("DELETE FROM origins")
        other.commit()
        other.execute("INSERT INTO origins SELECT * FROM kept")
        run(journal, instructions="Be brief.")
    assert stored(journal_url) == (4, 2)
    assert [origin.instructions for origin in journal.origins("run")] == ["Be brief."]
    journal.prune(timedelta(0))
    assert stored(journal_url) == (0, 0)


@postgres_only
def test_erase_waits_for_a_commit_that_holds_the_text_and_then_comes_to_nothing(journal, journal_url):
    run(journal, instructions="Serve Ada.")
    with connect(journal_url) as other:
        other.execute("SELECT FROM origins FOR KEY SHARE")
        threading.Timer(0.3, other.rollback).start()
        journal.erase("run")
        assert stored(journal_url) == (0, 0)


@pytest.mark.anyio
async def test_reading_a_runs_origins_costs_no_more_among_many_other_runs(journal, journal_url, database, monkeypatch):
    long = Agent(model=ScriptedModel([*[LOOK] * 100, "done"]), tools=[reader("look")], limits=Limits(max_steps=None))
    await long.run(run_id="long", journal=journal, prompt="Look.")
    effort = Effort(monkeypatch, database)

    def cost():
        if database == "postgres":
            # With statistics, PostgreSQL sees that nearly all runs have the same origin, and may plan otherwise.
            sql(journal_url, "ANALYZE entries; ANALYZE origins")
        before = effort.spent
        assert len(journal.origins("long")) == 1 and len(journal.timeline("long")) == 202
        return effort.spent - before

    alone = cost()
    short = Agent(model=ScriptedModel(["done"]), tools=[reader("look")])
    await asyncio.gather(*(short.run(run_id=f"other-{n}", journal=journal, prompt="Hi.") for n in range(2000)))
    assert cost() < 1.5 * alone
