"""Acting on a run from its page: messages, results, cancelling and undoing."""

import html
import re

import pytest
from inspecting import ODD_ID, OWN_PAGE, SCRIPT, approval, mounted, sqlite
from world import REFUND, Gateway, Listener, run

from durable_agent import RunCancelledError, RunPausedError, WaitFor, tool
from durable_agent.inspector import User
from durable_agent.testing import call


@tool(side_effect=False)
def await_signature(contract: str) -> WaitFor:
    """Wait for the customer to sign."""
    return WaitFor("signed/é")


SIGN = call("await_signature", contract="C-7")


def parked(journal, tools=(), *replies, **settings):
    with pytest.raises(RunPausedError):
        run(journal, [await_signature, *tools], *replies, SIGN, **settings)


def sent(journal, run_id="run"):
    return [note.data["text"] for note in journal.notes(run_id) if note.kind == "message"]


def post(client, path, headers=OWN_PAGE, **fields):
    return client.post(path, data=fields, headers=headers)


def open_run(browser, start, run_id="run"):
    page = browser.new_page()
    page.goto(start()[1])
    page.get_by_role("link", name="Runs", exact=True).click()
    page.get_by_role("link", name=run_id, exact=True).click()
    return page


@sqlite
def test_message_typed_through_updates_stops_the_call_and_is_kept_if_the_run_ends(journal, start, browser):
    gateway = Gateway()
    tools, script = [gateway.refund_tool(needs_approval=True)], [REFUND, call("refund", order_id="B", amount=5)]
    approval(journal)
    page = open_run(browser, start)
    page.get_by_text("Send the agent a message").click()
    page.get_by_label("Your message").fill(f"STOP\n{SCRIPT}")
    journal.send("run", "From the customer")
    page.locator("#unread").get_by_text("From the customer").wait_for()
    assert page.locator(":focus").input_value() == f"STOP\n{SCRIPT}"
    page.get_by_role("button", name="Send", exact=True).dblclick()
    page.get_by_text("2 messages sent, and not yet read").wait_for()
    page.wait_for_load_state()
    assert sent(journal) == ["From the customer", f"STOP\n{SCRIPT}"]
    assert page.get_by_label("Your message").input_value() == ""

    model = Listener(script)
    with pytest.raises(RunPausedError):
        run(journal, tools, model=model)
    page.locator("summary", has_text=re.compile("Message read +STOP")).wait_for()
    assert (model.heard("user")[-1].endswith(SCRIPT), gateway.ledger) == (True, [])
    assert page.locator("#unread, main script, main img").count() == 0

    page.get_by_text("Send the agent a message").click()
    page.get_by_label("Your message").fill("Too late")
    journal.cancel("run")
    page.get_by_text("this message cannot be sent").wait_for()
    assert page.locator(":focus").input_value() == "Too late"


@sqlite
def test_result_is_delivered_and_a_run_is_undone_without_javascript(journal, start, browser):
    returned = []

    def take_back(order_id: str) -> None:
        returned.append(order_id)

    gateway = Gateway()
    tools = [gateway.refund_tool(undo=take_back)]
    parked(journal, tools, REFUND, run_id=ODD_ID)
    page = open_run(browser.browser.new_context(java_script_enabled=False), start, ODD_ID)
    page.get_by_role("link", name="Deliver a result").click()
    page.get_by_label("Result").fill("{signer: Ann}")
    page.get_by_label("Read it as JSON").check()
    page.get_by_role("button", name="Deliver").press("Enter")
    assert "not JSON" in page.get_by_role("alert").inner_text()
    assert page.get_by_label("Result").input_value() == "{signer: Ann}"
    page.get_by_label("Result").fill('{"signer": "Ann"}')
    page.get_by_role("button", name="Deliver").press("Enter")
    page.get_by_text("The result was delivered").wait_for()
    story = (journal, [await_signature, *tools], REFUND, SIGN)
    assert run(*story, run_id=ODD_ID).calls[1].result == {"signer": "Ann"}

    page.get_by_role("link", name="Back to the run").click()
    page.get_by_role("link", name="Undo…").click()
    assert page.locator(".effect .values").all_inner_texts() == ['order_id="A", amount=80']
    assert journal.run(ODD_ID).status == "completed"
    page.get_by_role("button", name="Undo the run").press("Enter")
    page.get_by_text("being undone").wait_for()
    with pytest.raises(RunCancelledError):
        run(*story, run_id=ODD_ID)
    page.reload()
    assert (returned, page.locator("#undone").inner_text().strip()) == (["A"], "1 effect undone.")


@sqlite
def test_cancel_says_what_will_happen_first(journal, start, browser):
    approval(journal)
    page = open_run(browser, start)
    page.get_by_role("link", name="Cancel…").click()
    said = page.locator(".consequences").inner_text()
    assert "1 open question will be closed" in said and "Nothing is undone" in said
    assert journal.run("run").status == "paused"
    page.get_by_role("button", name="Cancel the run").click()
    page.locator("#heading").get_by_text("cancelled").wait_for()
    assert (journal.pending(), page.locator("#cancel, #undo, #send").count()) == ([], 0)
    assert page.locator("summary", has_text="refund").locator(".badge").inner_text() == "cancelled"


def test_form_that_arrives_twice_is_one_message_and_a_late_one_is_handed_back(journal):
    approval(journal)
    client = mounted(journal)
    first, second = (re.search(r'name="form" value="(.*?)"', client.get("run?id=run").text)[1] for _ in "12")
    for form, text in ((first, "Yes\r\nplease"), (first, "Yes\r\nplease"), (first, "No"), (second, "No")):
        post(client, "send?id=run", form=form, text=text).raise_for_status()
    assert post(client, "send?id=run", form=second, text=" ").status_code == 400

    journal.cancel("run")
    late = post(client, "send?id=run", form=second, text=SCRIPT)
    assert (late.status_code, "has ended" in late.text, SCRIPT in late.text) == (409, True, False)
    assert SCRIPT in html.unescape(late.text)
    assert sent(journal) == ["Yes\nplease", "No", "No"]
    assert "cancelled before its model read these messages" in client.get("run?id=run").text


@sqlite
def test_second_result_and_late_cancel_are_refused_with_the_reason(journal):
    parked(journal)
    client = mounted(journal)
    post(client, "deliver?id=run&name=signed/é", result="first").raise_for_status()
    again = post(client, "deliver?id=run&name=signed/é", result="second")
    assert (again.status_code, "already" in again.text, ">second</textarea>" in again.text) == (409, True, True)
    assert run(journal, [await_signature], SIGN).calls[0].result == "first"
    late = post(client, "cancel?id=run")
    assert (late.status_code, "has completed" in late.text, journal.run("run").status) == (409, True, "completed")


def test_only_a_user_who_may_acts_on_a_run_and_only_from_our_own_page(journal):
    parked(journal, tenant="south")
    before = journal.run("run"), journal.notes("run")
    outsider, reader = mounted(journal, User("ops", tenant="north")), mounted(journal, User("ops", read_only=True))
    for path in ("send?id=run", "deliver?id=run&name=signed/é", "cancel?id=run", "cancel?id=run&undo=1"):
        fields = {"text": "Stop", "result": "yes"}
        assert post(outsider, path, **fields).status_code == 404
        assert post(reader, path, **fields).status_code == 403
        assert post(mounted(journal), path, {"Sec-Fetch-Site": "same-site"}, **fields).status_code == 403
        assert "C-7" not in outsider.get(path).text and "<form" not in reader.get(path).text
    assert not re.search("<form|/cancel|/deliver", reader.get("run?id=run").text)
    assert (journal.run("run"), journal.notes("run")) == before
