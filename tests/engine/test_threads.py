"""Conversations, and the tenants that own them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from provider import Provider, fails, says
from world import REFUND, Gate, Gateway, Listener, asked, blocked, held_at, run

from durable_agent import DecisionError, Limits, ModelError, OpenAIChat, RunBusyError, RunNotFoundError
from durable_agent.testing import call


def next_turn(journal, run_id="next", **settings):
    """The model of one more turn of the chat."""
    model = Listener(["done"])
    run(journal, model=model, run_id=run_id, thread_id="chat", prompt="And now?", **settings)
    return model


def test_earlier_runs_of_a_thread_are_its_history(journal):
    first = run(journal, [Gateway().refund_tool()], REFUND, run_id="z", thread_id="chat")
    run(journal, run_id="elsewhere", thread_id="other")
    model = Listener(["You are welcome."])
    second = run(journal, model=model, run_id="a", thread_id="chat", prompt="Thanks.")
    [request] = model.requests
    assert (request.step, request.messages) == (0, [*first.messages, {"role": "user", "content": "Thanks."}])
    assert [message["content"] for message in second.messages] == ["Thanks.", "You are welcome."]
    assert second.calls == []
    assert journal.messages("chat") == first.messages + second.messages
    assert run(journal, run_id="z", thread_id="chat") == first


def test_paused_run_does_not_lock_the_chat_and_its_open_calls_are_told_truthfully(journal):
    refund = Gateway().refund_tool(after=[None, TimeoutError()])
    reply = [call("refund", order_id=order, amount=1) for order in "ABC"]
    question = blocked(journal, [refund], reply, thread_id="chat")
    assert [text.split()[0] for text in next_turn(journal).heard()] == ["RF-1", "[unknown]", "[not-run]"]
    journal.resolve(question.id, "done", result="RF-2")
    run(journal, [refund], reply, thread_id="chat")
    assert all(f"RF-{number}" in text for number, text in enumerate(next_turn(journal, "last").heard(), 1))


def test_later_run_sees_a_call_that_awaits_approval_as_not_run(journal):
    asked(journal, [Gateway().refund_tool(needs_approval=True)], REFUND, thread_id="chat")
    assert next_turn(journal).heard()[0].startswith("[not-run] ")


def test_later_run_that_repeats_a_doubted_call_meets_its_question(journal):
    gateway = Gateway()
    refund = gateway.refund_tool(after=[TimeoutError()])
    question = blocked(journal, [refund], REFUND, thread_id="chat")
    assert blocked(journal, [refund], REFUND, run_id="next", thread_id="chat").id == question.id
    assert gateway.total == 80


def test_failed_run_does_not_lock_the_chat(journal):
    with pytest.raises(ModelError):
        run(journal, [], ModelError("down"), thread_id="chat")
    assert next_turn(journal).heard("user") == ["Help.", "And now?"]


def test_one_run_of_a_thread_executes_at_a_time(journal):
    gate = Gate()
    refund = Gateway().refund_tool(before=[gate])
    with ThreadPoolExecutor(1) as pool, held_at(gate, journal, [refund], REFUND, thread_id="chat"):
        waiting = pool.submit(next_turn, journal)
        with pytest.raises(RunBusyError):
            next_turn(journal, "impatient", busy_timeout=0.05)
        assert next_turn(journal, "neighbour", tenant="other", busy_timeout=0).heard("user") == ["And now?"]
    assert waiting.result().heard() == ["RF-1"]


def test_tenant_confines_every_journal_method(journal):
    refund = Gateway().refund_tool(needs_approval=True)
    ours, theirs = (
        asked(journal, [refund], REFUND, run_id=name, prompt=name, thread_id="chat", tenant=name)
        for name in ("acme", "globex")
    )
    assert [info.run_id for info in journal.runs(tenant="acme")] == ["acme"]
    assert journal.pending(tenant="acme") == [ours]
    assert journal.messages("chat", tenant="acme")[0]["content"] == "acme"
    assert "globex" not in repr(journal.messages("chat", tenant="acme"))
    for method in (journal.run, journal.timeline, journal.cancel):
        with pytest.raises(RunNotFoundError):
            method("globex", tenant="acme")
    with pytest.raises(DecisionError):
        journal.resolve(theirs.id, "approve", tenant="acme")
    journal.resolve(ours.id, "approve", tenant="acme")
    assert journal.pending() == [theirs]
    assert {info.run_id for info in journal.runs()} == {"acme", "globex"}


LEFT_OUT = "[An attachment is left out here: it could not be shown to you.]"
BAD_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/heic;base64,AA=="}}


def takes_no_images(request):
    return fails(400, "Invalid image") if "image_url" in str(request.body) else says("done")


@pytest.mark.parametrize(
    ("history", "prompt", "heard"),
    [
        ("Earlier.", ["Look.", BAD_IMAGE], ["Earlier.", f"Look.\n{LEFT_OUT}"]),
        ([BAD_IMAGE], "Look.", [LEFT_OUT, "Look."]),
    ],
)
def test_attachment_that_the_provider_rejects_does_not_lock_the_chat(journal, history, prompt, heard):
    with Provider(takes_no_images) as provider:
        chat = {"model": OpenAIChat("m", base_url=provider.url), "thread_id": "chat"}
        with pytest.raises(ModelError, match="Invalid image"):
            run(journal, prompt=prompt, history=[{"role": "user", "content": history}], **chat)
        for run_id in ("second", "third"):
            run(journal, run_id=run_id, **chat)
    sent = [message["content"] for message in provider.requests[-1].body["messages"]]
    assert sent == [heard[0], "[No reply yet.]", heard[1], "[No reply yet.]", "Help.", "done", "Help."]


def test_attachment_joins_the_chat_once_its_run_has_a_reply_even_after_a_compaction(journal):
    history = [{"role": "user", "content": "Earlier. " * 3000}]
    settings = {"thread_id": "chat", "history": history, "limits": Limits(max_context_tokens=3000)}
    with pytest.raises(ModelError):
        run(journal, [], ModelError("down"), prompt=[BAD_IMAGE], **settings)
    digest, *said = next_turn(journal).heard("user")
    assert ("left out" in digest, said) == (True, [LEFT_OUT, "And now?"])
    run(journal, prompt=[BAD_IMAGE], **settings)
    assert next_turn(journal, "last").heard("user") == [digest, [BAD_IMAGE], "And now?", "And now?"]
