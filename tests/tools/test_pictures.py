"""An attachment that a tool returns reaches the model."""

import json

import pytest
from provider import Provider, fails, says, tool_call
from world import Listener, run

from durable_agent import Attachment, ContextOverflowError, Limits, ModelError, OpenAIChat, tool
from durable_agent.testing import call

PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,cG5n"}}
PHOTO = call("photo")


@tool(side_effect=False)
def photo() -> Attachment:
    return Attachment(b"png", "image/png")


@tool(side_effect=False)
def read(size: int) -> str:
    return "x" * size


def pictures(messages):
    return sum(message["content"].count(PICTURE) for message in messages if isinstance(message["content"], list))


def test_picture_follows_all_results_of_its_reply_also_on_a_resume_and_in_later_runs(journal):
    script = [[PHOTO, call("read", size=1)], ModelError("Down.", transient=True)]
    with pytest.raises(ModelError):
        run(journal, [photo, read], model=(first := Listener(script)), thread_id="chat")
    result = run(journal, model=(resumed := Listener([None, "A mug."])), thread_id="chat")
    run(journal, model=(later := Listener(["ok"])), run_id="later", thread_id="chat")
    run(journal, model=(elsewhere := Listener(["ok"])), run_id="elsewhere", history=result.messages)

    sent = first.requests[-1].messages
    assert [message["role"] for message in sent] == ["user", "assistant", "tool", "tool", "assistant", "user"]
    assert all(isinstance(text, str) for text in first.heard())
    assert sent[-1]["content"][1:] == [PICTURE]
    assert sent[2]["tool_call_id"] in sent[-1]["content"][0]["text"]
    assert [model.requests[0].messages[:6] for model in (resumed, later, elsewhere)] == [sent] * 3


@pytest.mark.parametrize("complaint", ["image_url needs a vision model", "messages[4].content must be a string"])
def test_picture_that_the_provider_rejects_is_left_out_and_the_model_is_told(journal, caplog, complaint):
    script = [says(None, tool_calls=[tool_call("photo")]), says(None, tool_calls=[tool_call("read", '{"size": 1}')])]

    def takes_only_text(request):
        if not all(isinstance(message["content"], str | None) for message in request.body["messages"]):
            return fails(400, complaint)
        return script.pop(0) if script else says("done")

    with Provider(takes_only_text) as provider:
        chat = {"model": OpenAIChat("m", base_url=provider.url), "thread_id": "chat"}
        for run_id in ("run", "later"):
            assert run(journal, [photo, read], run_id=run_id, **chat).output == "done"
    assert [pictures(request.body["messages"]) for request in provider.requests] == [0, 1, 0, 0, 0]
    assert "could not be shown" in provider.requests[-1].body["messages"][2]["content"]
    assert complaint in caplog.text


def test_reply_that_is_cut_off_does_not_cost_the_picture(journal):
    with Provider(says(None, tool_calls=[tool_call("photo")]), says("A m", "length"), says("A mug.")) as provider:
        model = OpenAIChat("m", base_url=provider.url)
        with pytest.raises(ModelError, match="cut off"):
            run(journal, [photo], model=model)
        run(journal, [photo], model=model)
    assert [pictures(request.body["messages"]) for request in provider.requests] == [0, 1, 1]


def test_compaction_keeps_the_newest_picture_and_drops_old_ones(journal):
    model = Listener([*[PHOTO] * 30, "done"])
    run(journal, [photo], model=model, limits=Limits(max_context_tokens=10_000))
    assert all(PICTURE in request.messages[-1]["content"] for request in model.requests[1:])
    assert max(pictures(request.messages) for request in model.requests) < 10


def test_picture_that_can_never_fit_does_not_wedge_the_run(journal):
    def script(request):
        return ContextOverflowError("Too large.") if pictures(request.messages) else [PHOTO, "done"][request.step]

    assert run(journal, [photo], model=(model := Listener(script))).output == "done"
    assert "could not be shown" in json.dumps(model.requests[-1].messages)


def test_text_file_is_sent_as_a_result_within_its_limit(journal):
    def export() -> Attachment:
        return Attachment(b"mug,49.99\n" * 1000, "text/csv", "sales.csv")

    run(journal, [export], model=(model := Listener([call("export"), "done"])), limits=Limits(max_result_chars=500))
    [text] = model.heard()
    assert "sales.csv:\nmug,49.99" in text
    assert len(text) < 700
