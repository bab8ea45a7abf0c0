"""The inspector: mounted in a service, as a command, and in real Chromium."""

import html
import os
import pwd
import re
import signal
import subprocess
import sys
from contextlib import ExitStack

import httpx2
import pytest
from pointer import aim_at, press, stop_animations
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient
from world import BY_ORDER, REFUND, Gate, Gateway, asked, blocked, held_at, run

from durable_agent import ApprovalRequiredError, InvalidInputError, NotAppliedError, Retry, TransientError, tool
from durable_agent.inspector import Inspector, User
from durable_agent.testing import call

sqlite = pytest.mark.only_on("sqlite")
OWN_PAGE = {"Sec-Fetch-Site": "same-origin"}
ODD_ID = "../a/b?c=1&d#é ☃%2F+"
SCRIPT = "<script>document.title='ran'</script><img src=x>"


def mounted(journal, user=User("ops"), **options):  # noqa: B008
    inspector = Inspector(journal, **{"authorize": lambda request: user} | options)
    return TestClient(Starlette(routes=[Mount("/admin/agents", inspector)]), "http://testserver/admin/agents/")


def answer(client, question, decision, headers=OWN_PAGE, **fields):
    return client.post(f"answer?id={question.id}", data={"decision": decision, **fields}, headers=headers)


def approval(journal, *replies, **settings):
    return asked(journal, [Gateway().refund_tool(needs_approval=True)], *replies or [REFUND], **settings)


def links(page):
    return [html.unescape(found) for found in re.findall(r'(?:href|src)="(/[^"]*)"', page.text)]


def crawl(client):
    """Every page that links lead to from the inbox."""
    pages, waiting = {}, ["/admin/agents/"]
    while waiting:
        if (path := waiting.pop().partition("#")[0]) not in pages:
            pages[path] = client.get(f"http://testserver{path}").raise_for_status()
            waiting += links(pages[path])
    return pages


@pytest.fixture
def start(journal, journal_url):
    """Starts `durable-agent inspect`, and gives its process and the address that it prints."""
    with ExitStack() as stack:

        def start(*options):
            command = [sys.executable, "-m", "durable_agent", "inspect", "--journal", journal_url, *options]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            stack.callback(process.kill)
            url = process.stdout.readline().strip()
            assert url, process.stderr.read()
            return process, url

        yield start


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
    assert page.locator("details[open] pre").all_inner_texts() == [SCRIPT]
    assert "read_mail" in page.locator(":focus").inner_text()
    assert page.locator("main script, main img").count() == 0
    places = page.locator("rect.bar-model").evaluate_all("bars => bars.map(bar => bar.getBoundingClientRect().x)")
    assert len(places) == 3 and places[0] < places[1] < places[2]
    assert complaints == []  # A breach of the content security policy would be one.
    # What the browser would send to a server on another port.
    assert browser.cookies("http://127.0.0.1:1/") == []


@sqlite
def test_typed_text_survives_updates_even_when_someone_else_answers(journal, start, browser):
    question = approval(journal)
    page = browser.new_page()
    page.goto(start()[1])
    page.get_by_role("link", name="run", exact=True).click()
    page.get_by_text("Add a message").click()
    page.get_by_label("Note for the record").press_sequentially("called\nthe bank")
    assert journal.pending() == [question]

    journal.resolve(question.id, "deny", by="night-shift")
    page.get_by_text("settled while you were on it").wait_for()
    assert page.locator(":focus").input_value() == "called\nthe bank"
    assert page.get_by_role("button", name="Approve").count() == 0


@pytest.fixture
def approvals(journal):
    """The ids of four questions of one run, whose cards are of one size."""
    refunds = [call("refund", order_id=order, amount=80) for order in "ABCD"]
    with pytest.raises(ApprovalRequiredError) as raised:
        run(journal, [Gateway().refund_tool(needs_approval=True)], refunds)
    return [question.id for question in raised.value.pending]


def decisions(journal, ids):
    return [journal.evidence(number).decision for number in ids]


@sqlite
@pytest.mark.parametrize("where", ["inbox", "run"])
@pytest.mark.parametrize("second", ["quick", "slow"])
def test_double_click_does_not_answer_the_question_that_moves_under_the_pointer(
    journal, approvals, start, browser, where, second
):
    page = browser.new_page()
    page.goto(start()[1])
    if where == "run":
        page.get_by_role("link", name="run", exact=True).first.click()
    approve = page.get_by_role("button", name="Approve").first
    approve.click()  # Each later page has a notice at the top, so their first cards are in one place.
    page.get_by_text(f"Question {approvals[0]} was answered").wait_for()
    aim_at(approve)
    place, go_on = approve.bounding_box(), stop_animations(page)
    press(page)
    page.get_by_text(f"Question {approvals[1]} was answered").wait_for()
    page.wait_for_load_state()
    assert approve.bounding_box() == place
    if second == "quick":
        press(page)
        go_on()
    else:
        go_on()
        aim_at(approve)
        press(page, count=2)

    page.get_by_role("button", name="Deny").first.click()
    page.get_by_text("“Deny”").first.wait_for()
    assert decisions(journal, approvals) == ["approve", "approve", "deny", None]


@sqlite
def test_buttons_that_an_update_moves_ignore_the_pointer_at_first(journal, approvals, start, browser):
    page = browser.new_page()
    page.goto(start()[1])
    page.get_by_role("link", name="run", exact=True).first.click()
    aim_at(page.get_by_role("button", name="Approve").first)
    go_on = stop_animations(page)
    journal.resolve(approvals[0], "approve")
    page.locator(f"#question-{approvals[0]}").wait_for(state="detached")
    press(page)
    go_on()

    page.get_by_role("button", name="Deny").first.click()
    page.get_by_text("“Deny”").first.wait_for()
    assert decisions(journal, approvals) == ["approve", "deny", None, None]


@sqlite
def test_answer_is_sent_once_while_the_server_is_slow_to_reply(journal, start, browser):
    question, page, sent = approval(journal), browser.new_page(), []
    server, url = start()
    page.goto(url)
    page.get_by_text("Add a message").click()
    page.get_by_label("Note for the record").fill("called the bank")
    page.on("request", lambda request: request.method == "POST" and sent.append(request))
    aim_at(page.get_by_role("button", name="Approve"))
    server.send_signal(signal.SIGSTOP)
    with page.expect_request("**/answer?*"):
        press(page)
    page.keyboard.press("Enter")
    press(page)
    server.send_signal(signal.SIGCONT)
    page.get_by_role("status").get_by_text("was answered").wait_for()
    assert (len(sent), journal.evidence(question.id).decision) == (1, "approve")


@sqlite
def test_answer_that_arrives_twice_is_not_reported_as_unrecorded(journal):
    question, client = approval(journal), mounted(journal)
    answer(client, question, "approve", note="first words").raise_for_status()
    again = answer(client, question, "approve", note="other words").text
    assert "This decision is recorded" in again and "not recorded" not in again and "other words" in again


@sqlite
def test_back_button_shows_typed_text_beside_its_own_question_only(journal, start, browser):
    stories = {name: (journal, [Gateway().refund_tool(after=[TransientError()])], REFUND) for name in "abc"}
    a, b, c = (blocked(*story, run_id=name).id for name, story in stories.items())
    page = browser.new_page()
    page.goto(start()[1])
    for number, result in ((c, "RF-C"), (a, "RF-A")):
        page.locator(f"#words-{number} summary").click()
        page.locator(f"#result-{number}").fill(result)
    page.locator(f"#question-{a}").get_by_role("button", name="It happened").click()
    page.get_by_text(f"Question {a} was answered").wait_for()
    page.go_back()
    aim_at(page.locator(f"#question-{b}").get_by_role("button", name="It happened"))
    assert page.locator(f"#result-{b}").input_value() == ""

    press(page)
    page.get_by_text(f"Question {b} was answered").wait_for()
    page.wait_for_load_state()
    assert page.locator(f"#result-{c}").is_visible()
    page.locator(f"#question-{c}").get_by_role("button", name="It happened").click()
    page.get_by_text(f"Question {c} was answered").wait_for()
    assert [run(*story, run_id=name).calls[0].result for name, story in stories.items()] == ["RF-A", None, "RF-C"]


@sqlite
def test_command_is_closed_without_its_token_and_never_logs_it(journal, start):
    question = approval(journal)
    process, url = start("--read-only")
    root, token = url.split("?token=")
    assert root.startswith("http://127.0.0.1:")
    with httpx2.Client(trust_env=False) as client, httpx2.Client(trust_env=False) as stranger:
        inbox = client.get(url, follow_redirects=True)
        assert "refund" in inbox.text and token not in f"{inbox.url}{inbox.text}{client.cookies}"
        assert "<form" not in inbox.text
        client.base_url = inbox.url
        assert answer(client, question, "approve").status_code == 403
        assert client.get(inbox.url, headers={"Host": "localhost:9000"}).status_code == 200
        assert client.get(url, headers={"Host": "localhost.example.com"}).status_code == 403
        for address in (root, f"{root}?token=é", url[:-1], inbox.url, f"{inbox.url}runs"):
            refused = stranger.get(address)
            assert refused.status_code == 403 and inbox.url.path not in f"{refused.text}{refused.headers}"
    process.send_signal(signal.SIGINT)
    assert token not in "".join(process.communicate())
    assert process.returncode == 0 and journal.pending() == [question]


def test_every_link_works_under_a_prefix_and_a_tenant_reaches_nothing_of_another(journal):
    approval(journal, run_id=ODD_ID, thread_id=ODD_ID, tenant="north", prompt="north words " * 500)
    secret = tool(lambda: "", name="secret_tool", description="Secret.", needs_approval=True)
    settings = {"run_id": "secret-run", "thread_id": ODD_ID, "tenant": "south", "prompt": "secret words " * 500}
    theirs = asked(journal, [secret], call("secret_tool"), **settings)

    everything = crawl(mounted(journal))
    assert {path.partition("?")[0].split("/")[3] for path in everything} == {
        *("", "question", "runs", "run", "entry", "thread", "tools", "static")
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
def test_nothing_is_answered_without_a_user_who_may_and_a_form_of_our_own(journal):
    async def by_header(request):
        name = request.headers.get("x-user")
        return name and User(name, read_only=name == "auditor")

    question = approval(journal)
    client = mounted(journal, authorize=by_header)
    assert client.get("runs").status_code == 403
    for headers in (
        OWN_PAGE,
        {"X-User": "auditor", **OWN_PAGE},
        {"X-User": "ops"},
        {"X-User": "ops", "Sec-Fetch-Site": "same-site"},
        {"X-User": "ops", "Origin": "http://testserver:81"},
    ):
        assert answer(client, question, "approve", headers).status_code == 403
    assert answer(mounted(journal, read_only=True), question, "approve").status_code == 403
    with pytest.raises(InvalidInputError, match="a User, or None"):
        answer(mounted(journal, True), question, "approve")
    with pytest.raises(InvalidInputError, match="authorize"):
        Inspector(journal, authorize=None)
    assert journal.pending() == [question]

    assert answer(client, question, "approve", {"X-User": "ops", "Origin": "http://testserver"}).status_code == 200
    assert journal.evidence(question.id).decided_by == "ops"


@sqlite
def test_refused_answer_says_why_and_keeps_what_was_typed(journal):
    story = (journal, [Gateway().refund_tool(after=[TransientError()])], REFUND)
    question, client = blocked(*story), mounted(journal)
    for decision, why in (("retry", "fits only"), ("done", "not JSON")):
        refused = answer(client, question, decision, result="RF-1", json="on")
        assert why in refused.text and ">RF-1</textarea>" in refused.text
    answer(client, question, "done", result='{"id": 1, "eth": 1.000000000000000001}', json="on").raise_for_status()

    late = answer(mounted(journal, User("other")), question, "retry", note="asked the bank")
    assert late.status_code == 409
    assert "already answered 'done' by ops" in html.unescape(late.text) and "asked the bank" in late.text
    assert run(*story).calls[0].result == {"id": 1, "eth": "1.000000000000000001"}


@sqlite
def test_approver_sees_all_of_the_arguments_with_nothing_hidden(journal):
    disguised = call(
        "refund", order_id="A\u202eB\u200bC\u3164D\x1b", amount=1, note="\u05d0 12 34 " + "x" * 9000 + "END"
    )
    question, client = approval(journal, disguised), mounted(journal)
    assert "<form" not in client.get("").text
    page = client.get(f"question?id={question.id}").text
    assert "<form" in page and "x" * 9000 + "END" in page
    assert "<bdi>\u05d0</bdi> 12 34" in page
    assert "AU+202EBU+200BCU+3164D\\u001b" in re.sub("<.*?>", "", page)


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
    [whole] = [path for path in links(folded) if "/entry" in path]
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
