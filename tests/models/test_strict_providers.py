"""Whatever a thread has been through, the strictest provider accepts its next request."""

import itertools
import json
from contextlib import suppress

import pytest
import strict
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from mistral_common.tokens.tokenizers.base import TokenizerVersion
from provider import Provider, fails, says, tool_call
from world import REFUND, Gateway, Listener, asked, run

from durable_agent import (
    Attachment,
    DecisionError,
    FallbackModel,
    ImageUrl,
    LimitExceededError,
    Limits,
    ModelError,
    ModelRefusedError,
    OpenAIChat,
    Reply,
    Retry,
    RunPausedError,
    ToolCall,
    tool,
)
from durable_agent.testing import call

ONCE = Retry(attempts=1)
threads = itertools.count()


@tool(side_effect=False)
def read(size: int = 0) -> str:
    return "x" * size


@tool(side_effect=False)
def photo() -> Attachment:
    return Attachment(b"png", "image/png")


@tool(needs_approval=True)
def close_account() -> str:
    return " "


def wire() -> str:
    raise TimeoutError


class Recorded:
    """Keeps what the engine gives to a model, before any adapter has had a say."""

    def __init__(self, model):
        self.model, self.requests = model, []

    async def complete(self, request):
        self.requests.append(request.messages)
        return await self.model.complete(request)


calls = st.builds(
    tool_call,
    st.sampled_from(["read", "read", "photo", "close_account", "wire", "functions.read", "9 lives", "é" * 70]),
    st.sampled_from(["{}", "{}", '{"size": 3000}', '{"size":', "[]", ""]),
    st.sampled_from(["call_0", "abcdefghi", "functions.read:0", "null", "c" * 90, "", None]),
)
replies = st.one_of(
    st.builds(says, st.sampled_from([None, "", "\n", "On it."]), tool_calls=st.lists(calls, min_size=1, max_size=3)),
    st.builds(says, st.sampled_from(["Done.", "Long. " * 300, "", " ", None, '{"name": "read", "arguments": {}}'])),
    st.sampled_from(
        [
            fails(503),
            fails(401),
            fails(400, "Too long", "context_length_exceeded"),
            fails(400, "Invalid image"),
            says(None, refusal="No."),
            says("Cut", finish="length"),
        ]
    ),
)
prompts = st.sampled_from(["Help.", "Long. " * 400, ["Look.", " ", ImageUrl("https://example.com/a.png")]])
imported_calls = [tool_call("a.b", id="x:1"), tool_call("read", id="call_0"), tool_call("read", id="call_0")]
imported = st.sampled_from(
    [
        *([{"role": role, "content": text}] for role in ("user", "assistant", "system") for text in ("Hi.", "", [])),
        [{"role": "developer", "content": [{"type": "text", "text": "Be kind."}]}],
        [{"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}],
        [
            {"role": "assistant", "content": "", "tool_calls": imported_calls},
            *({"role": "tool", "tool_call_id": asked["id"], "content": ""} for asked in reversed(imported_calls)),
        ],
    ]
)
turns = st.fixed_dictionaries(
    {
        "act": st.sampled_from(["start", "start", "resume", "answer", "cancel", "erase"]),
        "which": st.integers(0, 5),
        "prompt": prompts,
        "script": st.lists(replies, max_size=5),
        "limits": st.sampled_from([Limits(), Limits(max_context_tokens=400), Limits(max_steps=1, max_tool_calls=1)]),
    }
)


@pytest.mark.only_on("sqlite")
@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck), max_examples=150)
@given(st.lists(imported, max_size=4), st.lists(turns, min_size=2, max_size=7))
def test_any_mixture_of_mishaps_leaves_a_history_that_every_provider_accepts(journal, history, turns):
    thread, script, runs = f"chat-{next(threads)}", [], []
    with Provider(lambda request: script.pop(0) if script else says("Done.")) as provider:
        models = (OpenAIChat(name, base_url=provider.url, retry=ONCE) for name in ("lax", "mistral-large"))
        model = Recorded(FallbackModel(*models, cooldown=0))
        chat = {"model": model, "thread_id": thread, "instructions": "Be brief."}
        tools, history = [read, photo, close_account, wire], list(itertools.chain(*history))
        for n, turn in enumerate(turns):
            script[:] = turn["script"]
            unfinished = [run_id for run_id in runs if journal.run(run_id).status in ("paused", "failed")]
            run_id = unfinished[turn["which"] % len(unfinished)] if unfinished else None
            start = {"run_id": run_id, "prompt": None}
            if turn["act"] == "answer" and run_id:
                for question in journal.pending(run_id):
                    journal.resolve(question.id, "done" if question.reason == "unknown-outcome" else "approve")
            elif turn["act"] != "resume" or not run_id:
                if turn["act"] == "cancel" and run_id:
                    journal.cancel(run_id)
                elif turn["act"] == "erase" and runs:
                    with suppress(DecisionError):  # A run with a call in doubt cannot be erased yet.
                        journal.erase(runs[turn["which"] % len(runs)])
                start = {"run_id": f"{thread}/{n}", "prompt": turn["prompt"], "history": None if runs else history}
                runs.append(start["run_id"])
            with suppress(ModelError, RunPausedError, LimitExceededError):
                run(journal, tools, limits=turn["limits"], **start, **chat)
        script.clear()
        assert run(journal, tools, run_id=f"{thread}/last", **chat).output == "Done."

    for messages in model.requests:
        strict.check(messages)
    for request in provider.requests:
        if request.body["model"] == "mistral-large":
            strict.mistral(request.body["messages"], TokenizerVersion.v11)


def test_each_request_starts_with_the_one_before_across_failures_resumes_and_runs(journal):
    odd = [ToolCall("functions.read", "{}", "a:0"), ToolCall("read", "{}", "same")]
    model = Listener([odd, "", odd, call("photo"), call("close_account"), "done"])
    chat = {"tools": [read, photo, close_account], "thread_id": "chat"}
    down = Listener([ModelError("Down.", transient=True)])
    with pytest.raises(ModelError):
        run(journal, run_id="first", model=down, **chat)
    for run_id in ("second", "third"):
        journal.resolve(asked(journal, run_id=run_id, model=model, **chat).id, "deny")
        run(journal, run_id=run_id, model=model, **chat)

    sent = [request.messages for request in down.requests + model.requests]
    assert len(sent) == 13
    for before, after in itertools.pairwise(sent):
        assert after[: len(before)] == before
    strict.check(sent[-1])
    assert "There is no tool 'functions.read'" in model.heard()[0]


def test_a_step_does_not_build_the_earlier_messages_again(journal):
    model = Listener([*[ToolCall("functions.read", "{}", "same")] * 3, "done"])
    run(journal, [read], model=model)
    before, after = (request.messages for request in model.requests[-2:])
    assert all(old is new for old, new in zip(before, after, strict=False))


def test_mended_reply_keeps_its_native_fields_and_the_journal_keeps_what_was_said(journal):
    model = Listener([Reply(" ", [ToolCall("functions.read", "{}", "a:0")], native={"signature": "c2ln"}), "done"])
    result = run(journal, [read], model=model)
    assert model.requests[1].messages[1].native == {"signature": "c2ln"}
    assert result.messages[1]["tool_calls"] == [tool_call("functions.read", id="a:0")]


def rejecting(marker, error, script):
    """A model that raises for any request with the marker in it."""
    return Listener(lambda request: error if marker in json.dumps(request.messages) else script[request.step])


def test_link_that_expires_costs_only_the_links_and_only_one_failed_request(journal):
    prompt = ["Look.", ImageUrl("https://example.com/a.png"), Attachment(b"png", "image/png")]
    gateway = Gateway()
    tools, script = [gateway.refund_tool(needs_approval=True), read], [REFUND, call("read"), "done"]
    journal.resolve(asked(journal, tools, *script, prompt=prompt, thread_id="chat").id, "approve")

    model = rejecting("example.com", ModelError("Error while downloading the file."), script)
    assert run(journal, tools, model=model, prompt=None).output == "done"
    run(journal, model=(later := Listener(["ok"])), run_id="later", thread_id="chat")
    assert ["example.com" in str(request.messages) for request in model.requests] == [True, False, False]
    assert [part["type"] for part in later.heard("user")[0]] == ["text", "text", "image_url"]
    assert gateway.total == 80


def test_thread_with_a_picture_goes_on_with_a_model_that_takes_only_text(journal):
    run(journal, prompt=["Look.", Attachment(b"png", "image/png")], thread_id="chat")
    model = rejecting("image_url", ModelError("This model does not support images."), ["ok"])
    assert run(journal, model=model, run_id="later", thread_id="chat").output == "ok"
    assert model.heard("user")[0].startswith("Look.\n[An attachment is left out")


@pytest.mark.parametrize("error", [ModelError("Invalid image."), ModelError("No image server.", transient=True)])
def test_failure_that_leaving_out_does_not_cure_costs_no_attachment(journal, error):
    run(journal, prompt=[Attachment(b"png", "image/png")], thread_id="chat")
    with pytest.raises(ModelError, match="image"):
        run(journal, [], error, run_id="later", thread_id="chat")
    run(journal, model=(model := Listener(["ok"])), run_id="later", thread_id="chat")
    assert model.heard("user")[0][0]["type"] == "image_url"


@pytest.mark.parametrize("source", ["prompt", "result"])
def test_text_that_a_content_filter_refuses_does_not_lock_the_chat(journal, source):
    def fetch() -> str:
        return "forbidden words"

    model = rejecting("forbidden", ModelRefusedError("Filtered."), [call("fetch"), "done"])
    refused = {"prompt": "forbidden words" if source == "prompt" else "Help.", "thread_id": "chat"}
    for _ in range(2):
        with pytest.raises(ModelRefusedError):
            run(journal, [fetch], model=model, **refused)

    later = rejecting("forbidden", ModelRefusedError("Filtered."), ["ok"])
    assert run(journal, model=later, run_id="later", thread_id="chat").output == "ok"
    assert [text[:23] for text in later.heard()] == ["[ok] The call succeeded"] * (source == "result")
    assert "forbidden" in str(journal.messages("chat"))

    run(journal, [fetch], call("fetch"), **refused)  # Another model does reply to it.
    run(journal, model=(last := Listener(["ok"])), run_id="last", thread_id="chat")
    assert "forbidden" in str(last.requests[0].messages)
