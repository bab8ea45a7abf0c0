"""Each of the inspector's forms, sent from Firefox. The other files test their details, in Chromium."""

import json

import pytest
from firefox import ENTER, headless_firefox
from inspecting import approval, sqlite
from world import REFUND, Gateway, asked, blocked, run

from durable_agent import RunCancelledError, RunPausedError, TransientError, WaitFor, ask_user, tool
from durable_agent.testing import call

pytestmark = sqlite


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with headless_firefox(tmp_path_factory.mktemp("firefox")) as tab:
        yield tab


def test_answers_on_a_card(journal, start, tab):
    gateway = Gateway()
    edited = (journal, [gateway.refund_tool(needs_approval=True)], call("refund", order_id="B", amount=2000))
    question = asked(*edited, run_id="edited")
    tab.open(start()[1])
    tab.click("Change the arguments")
    assert json.loads(tab.value("All the arguments")) == {"order_id": "B", "amount": 2000}
    tab.fill("All the arguments", '{"order_id": "B", "amount": 1,500}')
    tab.press("Approve")
    tab.wait_for("not JSON")
    assert tab.value("All the arguments") == '{"order_id": "B", "amount": 1,500}' and journal.pending() == [question]
    tab.fill("All the arguments", '{"order_id": "B", "amount": 1500}')
    tab.press("Approve")
    tab.wait_for(f"Question {question.id} was answered")
    run(*edited, run_id="edited")
    assert gateway.total == 1500

    asking = (journal, [ask_user], call("ask_user", question="Which day?"))
    with pytest.raises(RunPausedError) as paused:
        run(*asking, run_id="asking")
    tab.fill("Your answer", "Friday,\nat the café")
    tab.press("Answer")
    tab.wait_for(f"Question {paused.value.pending[0].id} was answered")
    assert run(*asking, run_id="asking").calls[0].result == "Friday,\nat the café"

    doubt = blocked(journal, [Gateway().refund_tool(after=[TransientError()])], REFUND)
    tab.click("Add a result, a message or a note")
    tab.fill("Note for the record", "asked the bank")
    tab.click("It did not: skip it")
    tab.wait_for(f"Question {doubt.id} was answered")
    assert journal.evidence(doubt.id).decision == "skip"
    assert [note.data["note"] for note in journal.notes("run") if note.kind == "decision"] == ["asked the bank"]


def test_token_filters_and_several_answers(journal, start, tab):
    orders = ["Größe-1", "Größe-2", "Größe-3", "other"]
    questions = [approval(journal, call("refund", order_id=order, amount=80), run_id=order) for order in orders]
    root, token = start()[1].split("?token=")
    tab.open(root)
    tab.fill("or its token", token)
    tab.click("Open this page")
    tab.wait_for("4 open questions")

    tab.fill("Search", f"größe{ENTER}")
    tab.wait_for("3 open questions")
    for question in questions[:3]:
        tab.click(f"Select question {question.id}")
    tab.click("Answer the selected questions…")
    tab.click(f"Answer question {questions[1].id}")
    tab.click("Deny")
    tab.press("Confirm")
    tab.wait_for("Answers recorded: 2 of 2")
    assert [journal.evidence(question.id).decision for question in questions] == ["deny", None, "deny", None]

    journal.cancel("other")
    tab.click("Runs")
    tab.wait_for("4 runs")
    tab.click("cancelled")
    tab.click("Filter")
    tab.wait_for("1 run")
    tab.click("Calls")
    tab.wait_for("4 calls")
    tab.fill("Search", f"größe{ENTER}")
    tab.wait_for("3 calls")


def test_deliver_send_and_cancel_with_undo(journal, start, tab):
    returned = []

    def take_back(order_id: str) -> None:
        returned.append(order_id)

    @tool(side_effect=False)
    def await_signature(contract: str) -> WaitFor:
        """Wait for the customer to sign."""
        return WaitFor(contract)

    tools = [Gateway().refund_tool(undo=take_back), await_signature]
    story = (journal, tools, REFUND, call("await_signature", contract="C-7"), call("await_signature", contract="C-8"))
    with pytest.raises(RunPausedError):
        run(*story)
    tab.open(start()[1])
    tab.click("Runs")
    tab.click("run")
    tab.click("Deliver a result…")
    tab.fill("Result", '{"signer": "Ann"}')
    tab.click("Read it as JSON")
    tab.press("Deliver")
    tab.wait_for("The result was delivered")
    with pytest.raises(RunPausedError):
        run(*story)
    assert [json.loads(entry.content) for entry in journal.calls(search="signer")] == [{"signer": "Ann"}]

    tab.click("Back to the run")
    tab.click("Send the agent a message")
    tab.fill("Your message", "Stop,\nwrong order")
    tab.click("Send")
    tab.wait_for("1 message sent")
    assert [note.data["text"] for note in journal.notes("run") if note.kind == "message"] == ["Stop,\nwrong order"]

    tab.click("Cancel and undo…")
    tab.press("Cancel the run and undo it")
    tab.wait_for("being undone")
    with pytest.raises(RunCancelledError):
        run(*story)
    assert returned == ["A"]
