"""What a question's card shows, and the answers that it takes: in Chromium, with and without JavaScript."""

import json

import pytest
from inspecting import SCRIPT, answer, approval, mounted, reword, sqlite
from world import REFUND, Gateway, asked, blocked, run

from durable_agent import RunPausedError, TransientError, ask_user, workflow
from durable_agent.testing import call

pytestmark = sqlite


def test_approval_runs_with_changed_arguments_and_a_refusal_keeps_what_was_typed(journal, inbox_with_or_without_script):
    gateway = Gateway()
    story = (journal, [gateway.refund_tool(needs_approval=True)], call("refund", order_id="A", amount=2000))
    question, page = asked(*story), inbox_with_or_without_script()
    page.get_by_text("Add a message").click()
    warning = page.get_by_text("A message does not change the call")
    assert not warning.is_visible()
    page.get_by_label("Message for the model").fill("OK but only 1500")
    assert warning.is_visible()

    page.locator("summary", has_text="Change the arguments").click()
    box = page.get_by_label("All the arguments")
    assert json.loads(box.input_value()) == {"order_id": "A", "amount": 2000}
    box.fill('{"order_id": "A", "amount": 1,500}')
    page.get_by_role("button", name="Approve").press("Enter")
    page.get_by_role("alert").get_by_text("not JSON").wait_for()
    assert box.input_value() == '{"order_id": "A", "amount": 1,500}' and journal.pending() == [question]

    box.fill('{"order_id": "A", "amount": 1500}')
    page.get_by_role("button", name="Approve").press("Enter")
    verdict = page.locator(".verdict").inner_text()
    assert "“Approve”" in verdict and "2000" in verdict and "OK but only 1500" in verdict
    assert page.get_by_role("alert").count() == 0
    run(*story)
    assert gateway.total == 1500


def test_question_about_completing_a_workflow_has_no_arguments_to_change(journal, inbox):
    async def old(flow):
        await flow.call("pay", Gateway().refund_tool(), "A", 80)
        await flow.wait_for("go")

    async def new(flow): ...

    for version in (old, new):
        with pytest.raises(RunPausedError):
            workflow(version, name="job").run_sync(run_id="run", journal=journal)
    page = inbox()
    card = page.locator(".card.question").inner_text()
    assert "May the run complete" in card and "'pay'" in card and "arguments" not in card.lower()
    page.get_by_role("button", name="Approve Complete the run").press("Enter")
    page.locator(".verdict").wait_for()
    assert journal.pending() == []


def test_question_of_a_tool_is_answered_and_then_shows_its_answer(journal, inbox_with_or_without_script):
    story = (journal, [ask_user], call("ask_user", question=f"Which day?\r\n{SCRIPT}"))
    with pytest.raises(RunPausedError):
        run(*story)
    page = inbox_with_or_without_script()
    assert page.locator(".asks").inner_text() == f"Which day?\n{SCRIPT}"
    send = page.get_by_role("button", name="Answer The run")
    send.press("Enter")
    page.get_by_role("alert").get_by_text("The answer is empty").wait_for()
    page.get_by_label("Your answer").fill("Friday,\nat 9")
    send.press("Enter")
    assert "Friday,\nat 9" in page.locator(".verdict").inner_text()
    assert run(*story).calls[0].result == "Friday,\nat 9"


@pytest.mark.parametrize(
    ("typed", "why"),
    [
        ("", "is empty"),
        ("1500", "a JSON object"),
        ("{“amount”: 1}", "straight quotes"),
        ('{"amount": 1, "amount": 2}', "2 times"),
    ],
)
def test_arguments_that_cannot_be_read_approve_nothing(journal, typed, why):
    question = approval(journal)
    refused = answer(mounted(journal), question, "approve", args=typed, shown="a digest")
    assert refused.status_code == 400 and why in refused.text and journal.pending() == [question]


def test_untouched_box_of_arguments_is_no_edit_whatever_they_hold(journal, inbox):
    question = approval(journal, call("refund", order_id="A\u202e\u2028\r\n</textarea>é", amount=1.0))
    page = inbox()
    assert "A\\u202e\\u2028\\r\\n</textarea>é" in page.get_by_label("All the arguments").input_value()
    page.get_by_role("button", name="Approve").press("Enter")
    page.locator(".verdict").wait_for()
    journal.resolve(question.id, "approve")  # It would be refused if the first approval had come with arguments.


@pytest.mark.plain_journal
def test_answer_to_a_question_that_has_changed_is_refused_until_it_was_shown_again(journal, journal_url, inbox):
    question, page = blocked(journal, [Gateway().refund_tool(after=[TransientError()])], REFUND), inbox()
    page.get_by_text("Add a result").click()
    page.get_by_label("Note for the record").fill("asked the bank")
    reword(journal_url, question, "the provider now says otherwise")
    page.get_by_text("provider now says otherwise").wait_for()
    page.get_by_role("button", name="It happened").press("Enter")
    page.get_by_role("alert").get_by_text("has changed since it was shown").wait_for()
    assert page.get_by_label("Note for the record").input_value() == "asked the bank" and journal.pending()

    page.get_by_role("button", name="It happened").press("Enter")
    assert "asked the bank" in page.locator(".verdict").inner_text()


def test_card_shows_the_prompt_and_what_its_thread_has_said_since(journal, inbox):
    run(journal, run_id="before", thread_id="chat", prompt="Hello.")
    prompt = "Refund order A. " + "Please. " * 40 + "Thank you."
    story = (journal, [Gateway().refund_tool(after=[TransientError()])], REFUND)
    blocked(*story, thread_id="chat", prompt=prompt)
    run(journal, run_id="elsewhere", thread_id="chat", tenant="south", prompt="Another tenant's words.")
    page = inbox()
    assert page.locator("section.said pre").inner_text() == prompt
    assert page.locator(".later").count() == 0

    journal.send("run", "STOP,\r\nwrong order")
    journal.cancel("run")
    run(journal, run_id="after", thread_id="chat", prompt=SCRIPT)
    page.get_by_text(SCRIPT).wait_for()
    assert page.locator(".later pre").all_inner_texts() == ["STOP,\nwrong order", SCRIPT]

    assert page.get_by_text("Its run was cancelled").is_visible()
    assert page.locator(".choices b").all_inner_texts() == ["It happened", "It did not: skip it", "Nobody can tell"]


def test_repeat_shows_both_calls_with_the_difference_marked(journal, inbox):
    refund = Gateway().refund_tool(idempotency="args")
    first = call("refund", order_id="A", amount=2000, note="the box was wet")
    asked(journal, [refund], first, call("refund", order_id="A", amount="2000", note="the BOX was wet"))
    page = inbox()
    assert page.locator(".comparison del").all_inner_texts() == ["2000", "box"]
    assert page.locator(".comparison ins").all_inner_texts() == ['"2000"', "BOX"]
    assert page.locator(".comparison tr", has_text="order_id").locator("td").all_inner_texts() == ['"A"', '"A"']
