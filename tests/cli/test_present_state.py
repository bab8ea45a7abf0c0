"""What an operator is told of a process, an earlier call or a failed run is true when it is read."""

import asyncio
import socket
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from freezegun import freeze_time
from inspecting import mounted
from journal.test_postgres_outages import terminate_sessions
from processes import Child
from test_cli import cli  # noqa: F401
from world import REFUND, Gateway, asked, eventually, run

from durable_agent import Agent, ApprovalRequiredError, CodeChangedError, SideEffectRetryBlockedError, Worker
from durable_agent.testing import ScriptedModel, call

sqlite = pytest.mark.only_on("sqlite")


def shop(tools):
    return Agent(name="shop", model=ScriptedModel([REFUND, "done"]), tools=tools)


def hang_in_a_refund(url, reached, is_elsewhere):
    if is_elsewhere:
        socket.gethostname = lambda: "another-machine"

    def hang():
        reached.touch()
        eventually(Path(f"{reached}.go").exists)

    shop([Gateway().refund_tool(before=[hang])]).run_sync(journal=url, run_id="run", prompt="Help.")


@pytest.mark.only_on("postgres")
@pytest.mark.anyio
@pytest.mark.parametrize(
    ("fate", "in_status", "now", "then"),
    [
        ("alive", "in flight in a live process", "is alive and may still act", "but was alive"),
        ("lost", "out of touch and may still act", "is out of touch and may still act", "was out of touch"),
    ],
)
async def test_process_that_has_only_lost_its_session_is_not_called_dead(
    cli,  # noqa: F811
    journal,
    journal_url,
    postgres,
    tmp_path,
    fate,
    in_status,
    now,
    then,
):
    def told():
        client = mounted(journal)
        texts = cli("show", "run").stdout, client.get("run?id=run").text, client.get("").text
        said = [" ".join(text.split()) for text in texts]
        for untrue in ("process died", "found dead", "(gone)", "lost its process"):
            assert untrue not in " ".join(said)
        return said

    reached, gateway = tmp_path / "reached", Gateway()
    with Child(hang_in_a_refund, journal_url, reached, fate == "lost"):
        eventually(reached.exists)
        terminate_sessions(postgres)
        assert [(effect.alive, effect.fate) for effect in journal.overview().in_flight] == [(True, fate)]
        status = " ".join(cli("status", code=3).stdout.split())
        assert in_status in status and "died" not in status
        shown, page, inbox = told()
        assert now in shown and now in page
        assert ("may still happen" in inbox) == (fate == "lost")

        async with Worker(journal, [shop([gateway.refund_tool()])], grace=0):
            while not any(note.kind == "resumed" for note in journal.notes("run")):
                await asyncio.sleep(0.01)
            shown, page, _ = told()
            assert then in shown and then in page
    assert gateway.ledger == []


@pytest.mark.only_on("postgres")
def test_doubt_does_not_say_that_a_process_died_which_is_only_out_of_touch(journal, journal_url, tmp_path):
    reached = tmp_path / "reached"
    with Child(hang_in_a_refund, journal_url, reached, True):
        eventually(reached.exists)
    eventually(lambda: journal.run("run").status == "crashed")
    past_the_deadline = freeze_time(datetime.now(UTC) + timedelta(hours=1), tick=True, real_asyncio=True)
    with past_the_deadline, pytest.raises(SideEffectRetryBlockedError) as raised:
        shop([Gateway().refund_tool()]).run_sync(journal=journal, run_id="run")
    detail = raised.value.pending[0].detail
    assert "lost touch" in detail and "died" not in detail


@sqlite
@pytest.mark.parametrize(("decision", "state"), [("approve", "is done: RF-1"), ("deny", "was not run")])
def test_repeat_question_speaks_of_when_it_was_asked_and_resolve_of_the_present(cli, journal, decision, state):  # noqa: F811
    tools = [Gateway().refund_tool(needs_approval=True)]
    first = asked(journal, tools, REFUND, run_id="first", thread_id="chat")
    second = asked(journal, tools, call("refund", order_id="B", amount=5), run_id="second", thread_id="chat")
    assert "When this was asked, it had not run" in second.detail and "may still run" not in second.detail

    def shown():
        return " ".join(cli("resolve", second.id, code=3).stdout.split())

    assert "that call waits for a person's answer" in shown() and "None" not in shown()
    journal.resolve(first.id, decision)
    run(journal, tools, REFUND, run_id="first", thread_id="chat")
    assert f"that call {state}" in shown() and "may still run" not in shown()


@sqlite
def test_status_says_that_a_worker_with_the_right_code_continues_a_run(cli, journal):  # noqa: F811
    with pytest.raises(ApprovalRequiredError) as raised:
        shop([Gateway().refund_tool(needs_approval=True)]).run_sync(journal=journal, run_id="run", prompt="Help.")
    journal.resolve(raised.value.pending[0].id, "approve")
    with pytest.raises(CodeChangedError):
        shop([]).run_sync(journal=journal, run_id="run")
    status = " ".join(cli("status", code=3).stdout.split())
    assert "waiting for code that can continue it" in status and "no worker will retry" not in status
