"""What the pages of a run and of a thread say has happened."""

import pytest
from inspecting import approval, sqlite
from world import REFUND, Gateway, asked, crash, die, run

from durable_agent import RunPausedError, WaitFor, ask_user, tool
from durable_agent.testing import call


def words(locator):
    return [" ".join(text.split()) for text in locator.all_inner_texts()]


def go_to(browser, url, path):
    page = browser.new_page()
    page.goto(url)
    page.goto(page.url + path)
    return page


@sqlite
def test_rows_give_their_time_their_call_both_versions_of_an_edit_and_a_question_with_its_answer(
    journal, start, browser
):
    tools = [Gateway().refund_tool(needs_approval=True), ask_user]
    story = (journal, tools, call("ask_user", question="Which order?"), REFUND)
    with pytest.raises(RunPausedError):
        run(*story)
    journal.resolve(journal.pending()[0].id, "answer", result="The blue one", by="customer")
    journal.resolve(asked(*story).id, "approve", args={"order_id": "A", "amount": 15}, by="ops", note="Only shipping")
    run(*story)

    page = go_to(browser, start()[1], "run?id=run")
    rows = words(page.locator(".row .what"))
    assert "Answered “The blue one”, by customer, to Which order?" in rows
    assert 'Decision “Approve”, by ops, on refund order_id="A", amount=15' in rows
    decided = [f"{note.at:%H:%M:%S}" for note in journal.notes("run") if note.kind == "decision"]
    assert words(page.locator(".row summary", has_text=", by ").locator(".at")) == decided
    assert all(words(page.locator(".row .at")))
    edited = page.locator(".row", has=page.locator(".badge.edited"))
    edited.locator("summary").click()
    assert words(edited.locator(".args")) == ['order_id "A" amount 15', 'order_id "A" amount 80']


def die_in_a_refund(journal_url):
    run(journal_url, [Gateway().refund_tool(before=[die])], REFUND, run_id="crashed", thread_id="chat")


@sqlite
def test_thread_tells_the_truth_about_stopped_calls_and_shows_imported_history(journal, journal_url, start, browser):
    history = [{"role": "user", "content": "Old\r\nquestion"}, {"role": "assistant", "content": "x" * 1500 + "END"}]
    sign = tool(lambda: WaitFor("signed"), name="sign", description="Wait.", side_effect=False)
    with pytest.raises(RunPausedError):
        run(journal, [sign], call("sign"), run_id="waited", thread_id="chat", history=history, prompt="Dear all,\r\nhi")
    journal.send("waited", "Never mind")
    journal.cancel("waited")
    approval(journal, run_id="asked", thread_id="chat")
    journal.cancel("asked")
    crash(die_in_a_refund, journal_url)

    page = go_to(browser, start()[1], "thread?id=chat")
    assert words(page.locator(".call .badge")) == ["not run", "cancelled", "cut off"]
    assert page.locator(".prompt pre").all_inner_texts()[:3] == ["Old\nquestion", "Dear all,\nhi", "Never mind"]
    page.get_by_role("link", name="waited").click()
    page.get_by_text("Imported history").click()
    assert "\\r" not in page.locator("main").text_content()
    page.get_by_role("link", name="Read in full").click()
    assert page.locator(".bubble pre").last.inner_text() == history[1]["content"]
