"""The inspector's pages on runs, threads, calls and tools."""

import os
import pwd
import re

import pytest
from inspecting import ODD_ID, SCRIPT, answer, approval, crawl, links, mounted, sqlite
from world import BY_ORDER, REFUND, Gate, Gateway, asked, blocked, held_at, run

from durable_agent import NotAppliedError, Retry, TransientError, tool
from durable_agent.inspector import User
from durable_agent.testing import call


@sqlite
def test_operator_opens_a_blocked_run_answers_it_and_sees_it_finish(journal, start, browser):
    @tool(side_effect=False)
    def read_mail() -> str:
        """Read the mail."""
        return SCRIPT

    gateway, gate = Gateway(), Gate()
    tools = [read_mail, gateway.refund_tool(before=[TransientError("no answer"), gate])]
    story = (journal, tools, call("read_mail"), REFUND)
    question = blocked(*story, run_id=ODD_ID)
    page, complaints = browser.new_page(), []
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(start()[1])
    assert "token" not in page.url
    page.get_by_role("link", name=ODD_ID).click()
    assert page.locator(".question .key").inner_text() == gateway.keys[0]
    page.get_by_role("button", name="It did not: run it again").press("Enter")
    page.get_by_text("Its questions are settled").wait_for()

    page.locator("summary", has_text="read_mail").press("Enter")
    with held_at(gate, *story, run_id=ODD_ID):
        page.get_by_text("in flight").wait_for()
    page.locator("#heading").get_by_text("completed").wait_for()

    assert len(gateway.ledger) == 1
    assert journal.evidence(question.id).decided_by == pwd.getpwuid(os.getuid()).pw_name
    assert page.locator("details[open] pre").all_inner_texts() == [SCRIPT, "RF-1"]
    assert "read_mail" in page.locator(":focus").inner_text()
    assert page.locator("main script, main img").count() == 0
    places = page.locator("rect.bar-model").evaluate_all("bars => bars.map(bar => bar.getBoundingClientRect().x)")
    assert len(places) == 3 and places[0] < places[1] < places[2]
    assert complaints == []  # A breach of the content security policy would be one.
    # What the browser would send to a server on another port.
    assert browser.cookies("http://127.0.0.1:1/") == []


def test_every_link_works_under_a_prefix_and_a_tenant_reaches_nothing_of_another(journal):
    approval(journal, run_id=ODD_ID, thread_id=ODD_ID, tenant="north", prompt="north words " * 500)
    secret = tool(lambda: "", name="secret_tool", description="Secret.", needs_approval=True)
    settings = {"run_id": "secret-run", "thread_id": ODD_ID, "tenant": "south", "prompt": "secret words " * 500}
    theirs = asked(journal, [secret], call("secret_tool"), **settings)

    everything = crawl(mounted(journal))
    assert {path.partition("?")[0].split("/")[3] for path in everything} == {
        *("", "question", "several", "runs", "run", "entry", "thread", "calls", "tools", "cancel", "fork", "static")
    }
    for page in everything.values():
        assert "frame-ancestors 'none'" in page.headers["content-security-policy"]

    for tenant in ("north", None):
        confined = mounted(journal, User("ops", tenant=tenant))
        assert ("north words" in confined.get("runs").text) == bool(tenant)
        guesses = ["runs?tenant=south", "runs?search=words", f"?answered={theirs.id}"]
        for path in [*everything, *(f"/admin/agents/{guess}" for guess in guesses)]:
            page = confined.get(f"http://testserver{path}")
            assert page.status_code in (200, 404)
            assert "secret" in path or "secret" not in page.text
            assert "secret words" not in page.text and "<code>secret_tool" not in page.text
        assert answer(confined, theirs, "approve").status_code == 404
    assert theirs in journal.pending()


@sqlite
def test_long_lists_are_paged_and_long_results_folded(journal):
    for n in range(21):
        approval(journal, run_id=f"run-{n}")
    big = tool(lambda: "y" * 50_000 + "END", name="big", description="Big.", side_effect=False)
    run(journal, [big], call("big"))
    client = mounted(journal)
    first = client.get("")
    [following] = [path for path in links(first) if "after=" in path]
    assert [page.text.count("<article") for page in (first, client.get(f"http://testserver{following}"))] == [20, 1]
    folded = client.get("run?id=run")
    [whole] = [path for path in links(folded) if "/entry" in path and not path.endswith("#origin")]
    assert len(folded.text) < 10_000 and "y" * 50_000 + "END" in client.get(f"http://testserver{whole}").text


@sqlite
def test_waterfall_draws_attempts_and_backoff_and_tools_counts_duplicates(journal):
    refund = Gateway().refund_tool(before=[NotAppliedError("busy")], **BY_ORDER)
    run(journal, [refund], REFUND, REFUND)
    client = mounted(journal)
    blocked(journal, [Gateway().refund_tool(after=[TransientError()], retry=Retry())], REFUND, run_id="stopped")
    bars = [re.findall(r'<rect class="bar-(?!mark)(\w+)', client.get(f"run?id={id}").text) for id in ("run", "stopped")]
    assert bars == [["model", "failed", "backoff", "tool", "model", "model"], ["model", "doubt"]]
    assert "<b>1</b> <span>duplicates prevented" in client.get("tools").text


@sqlite
@pytest.mark.parametrize(("variable", "app"), [("shop:agent", "shop:agent"), ("", "MODULE:AGENT")])
def test_resume_command_names_the_app_of_the_environment(journal, monkeypatch, variable, app):
    monkeypatch.setenv("DURABLE_AGENT_APP", variable)
    journal.resolve(approval(journal).id, "approve")
    assert f"durable-agent resume run --app {app} " in mounted(journal).get("run?id=run").text
