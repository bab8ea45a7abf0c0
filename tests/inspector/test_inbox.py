"""The inspector's inbox and its question cards, mostly in real Chromium."""

import html
import re
import signal
from urllib.parse import urlsplit

import pytest
from inspecting import answer, approval, mounted, sqlite
from pointer import aim_at, press, stop_animations
from world import REFUND, Gateway, blocked, run

from durable_agent import ApprovalRequiredError, TransientError
from durable_agent.inspector import User
from durable_agent.testing import call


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
    aim_at(approve)
    place, go_on = approve.bounding_box(), stop_animations(page)
    press(page)
    page.get_by_text(f"Question {approvals[0]} was answered").wait_for()
    # An answered card keeps its place, so the next one's button comes under the pointer only by scrolling.
    page.evaluate("y => scrollBy(0, y)", approve.bounding_box()["y"] - place["y"])
    assert approve.bounding_box() == pytest.approx(place, abs=1)
    if second == "quick":
        press(page)
        go_on()
    else:
        go_on()
        aim_at(approve)
        press(page, count=2)

    page.get_by_role("button", name="Deny").first.click()
    page.get_by_text("“Deny”").first.wait_for()
    assert decisions(journal, approvals) == ["approve", "deny", None, None]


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
    page.get_by_role("link", name="Runs", exact=True).click()
    page.go_back()
    aim_at(page.locator(f"#question-{b}").get_by_role("button", name="It happened"))
    assert page.locator(f"#result-{b}").input_value() == ""

    press(page)
    page.get_by_text(f"Question {b} was answered").wait_for()
    page.reload()
    assert page.locator(f"#result-{c}").is_visible()
    page.locator(f"#question-{c}").get_by_role("button", name="It happened").click()
    page.get_by_text(f"Question {c} was answered").wait_for()
    assert [run(*story, run_id=name).calls[0].result for name, story in stories.items()] == ["RF-A", None, "RF-C"]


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
    assert not re.search('method="post"|type="checkbox"', client.get("").text)
    page = client.get(f"question?id={question.id}").text
    assert 'method="post"' in page and "x" * 9000 + "END" in page
    assert "<bdi>\u05d0</bdi> 12 34" in page
    assert "AU+202EBU+200BCU+3164D\\u001b" in re.sub("<.*?>", "", page)


def top_of(page, number):
    return page.locator(f"#question-{number}").bounding_box()["y"]


@sqlite
def test_live_inbox_keeps_the_place_the_focus_and_the_drafts(journal, approvals, inbox):
    page, (first, second, third, fourth), complaints = inbox(), approvals, []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error.message))
    page.get_by_label(f"Select question {second}").check()
    page.locator(f"#words-{fourth} summary").click()
    page.locator(f"#note-{fourth}").fill("half a thought")
    page.locator(f"#question-{third}").get_by_role("button", name="Deny").focus()
    place = top_of(page, third)
    page.keyboard.press("Enter")
    page.locator(".verdict:focus").get_by_text(f"Question {third} was answered").wait_for()

    journal.resolve(first, "deny")
    new = approval(journal, run_id="new")
    page.locator(f"#question-{new.id}").wait_for()
    shown = page.locator(".question").evaluate_all("cards => cards.map(card => card.id)")
    assert shown == [f"question-{number}" for number in (second, third, fourth, new.id)]
    assert top_of(page, third) == pytest.approx(place, abs=1)
    assert page.locator(".verdict:focus").count() == 1 and page.get_by_text("3 open questions").is_visible()
    assert page.locator(f"#note-{fourth}").input_value() == "half a thought"
    assert page.get_by_label(f"Select question {second}").is_checked() and complaints == []


@sqlite
def test_answer_without_the_script_returns_to_its_page_and_filters(journal, approvals):
    view = f"tool=refund&after={approvals[0]}"
    back = answer(mounted(journal), journal.evidence(approvals[2]).question, "deny", view=view)
    assert str(back.url).endswith(f"/?{view}&answered={approvals[2]}#question-{approvals[2]}")
    assert re.findall(r'id="question-(\d+)"', back.text) == [str(number) for number in approvals[1:]]


@sqlite
def test_page_says_when_it_is_refused_and_the_new_token_leads_back_to_it(journal, start, browser):
    question, page = approval(journal), browser.new_page()
    server, url = start()
    page.goto(url)
    page.goto(f"{page.url}?tool=refund")
    page.get_by_text("Add a message").click()
    page.get_by_label("Note for the record").fill("called the bank")
    server.kill()
    server.wait()
    page.get_by_text("lost contact").wait_for()
    page.get_by_role("button", name="Approve").press("Enter")
    page.get_by_role("alert").get_by_text("did not reply").wait_for()

    _, new_url = start("--port", str(urlsplit(url).port))
    page.locator("#offline").get_by_text("not signed in").wait_for()
    assert not page.get_by_text("Live").is_visible()
    page.get_by_role("button", name="Approve").press("Enter")
    page.get_by_role("alert").get_by_text("not recorded").wait_for()
    page.get_by_role("button", name="Reload").click()
    for pasted, expected in ((url, "not the present token"), (f" {new_url} ", "1 open question")):
        page.get_by_label("or its token").fill(pasted)
        page.get_by_role("button", name="Open this page").click()
        page.get_by_text(expected).wait_for()
    assert page.url.endswith("/?tool=refund") and journal.pending() == [question]
    page.wait_for_load_state()  # The scripts, which restore the draft, load after the text appears.
    assert page.get_by_label("Note for the record").input_value() == "called the bank"
