"""Models of Pydantic AI, through the engine and the real SDKs of Anthropic, Google and AWS over loopback."""

import asyncio
import base64
import json
import subprocess
import sys
from decimal import Decimal
from functools import partial

import pydantic_ai
import pytest
from provider import Provider, Response, chunk, fails, says, streams, tool_call
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.bedrock import BedrockConverseModel
from pydantic_ai.models.fallback import FallbackModel as TheirFallback
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.bedrock import BedrockProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider

from durable_agent import (
    Agent,
    Attachment,
    ContextOverflowError,
    FallbackModel,
    ImageUrl,
    LimitExceededError,
    Limits,
    ModelError,
    ModelRefusedError,
    OpenAIChat,
    PydanticAIModel,
    Retry,
    run_durable_sync,
    tool,
)
from durable_agent.testing import ScriptedModel

# The database has no bearing on the providers' wire formats.
pytestmark = [pytest.mark.only_on("sqlite"), pytest.mark.usefixtures("waits")]

SIGNATURE = base64.b64encode(b"signed thought.").decode()


def root(provider):
    return provider.url.removesuffix("/v1")


class Claude:
    history, stop, full = "messages", "end_turn", "prompt is too long: 9 tokens > 8 maximum"
    length, refusal, forced = "max_tokens", "refusal", '"any"'
    bad_signature = "messages.1.content.0: Invalid `signature` in `thinking` block"

    def __init__(self, stream):
        self.stream = stream

    def theirs(self, provider, key="dummy-key", **settings):
        at = AnthropicProvider(base_url=root(provider), api_key=key)
        return AnthropicModel("claude-sonnet-4-6", provider=at, settings={"max_tokens": 1024, **settings})

    def model(self, provider, **settings):
        model = self.theirs(provider, **settings)
        return PydanticAIModel(model, stream=True) if self.stream else model

    def reply(self, text=None, amount=None, end=None, whole=True):
        blocks = [{"type": "thinking", "thinking": "Hm", "signature": SIGNATURE}] if amount else []
        blocks += [{"type": "text", "text": text}] if text else []
        blocks += [{"type": "tool_use", "id": f"t{amount}", "name": "pay", "input": {"amount": amount}}] * bool(amount)
        end = {"stop_reason": end or ("tool_use" if amount else self.stop)}
        usage = {"input_tokens": 600, "cache_read_input_tokens": 400, "output_tokens": 100}
        message = {"id": "m", "type": "message", "role": "assistant", "model": "claude-sonnet-4-6", "usage": usage}
        if not self.stream:
            return Response(message | end | {"content": blocks})
        events = [{"type": "message_start", "message": message | {"content": []}}]
        for n, block in enumerate(blocks):
            deltas = [{"type": "text_delta", "text": letter} for letter in block.get("text", "")]
            if "input" in block:
                deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
            empty = {name: type(block[name])() for name in ("text", "input") if name in block}
            events.append({"type": "content_block_start", "index": n, "content_block": block | empty})
            events += [{"type": "content_block_delta", "index": n, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": n})
        events += [{"type": "message_delta", "delta": end, "usage": usage}, {"type": "message_stop"}] * whole
        body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
        return Response(body.encode(), headers={"Content-Type": "text/event-stream"})

    def fails(self, status, message="It went wrong", **headers):
        kind = "invalid_request_error" if status == 400 else "api_error"
        return Response({"type": "error", "error": {"type": kind, "message": message}}, status, headers)


class Gemini(Claude):
    history, stop, full = "contents", "STOP", "The input token count (9) exceeds the maximum number of tokens allowed"
    length, refusal, forced = "MAX_TOKENS", "SAFETY", '"ANY"'
    bad_signature = "Corrupted thought signature."

    def theirs(self, provider, key="dummy-key", **settings):
        at = GoogleProvider(base_url=root(provider), api_key=key)
        return GoogleModel("gemini-3-flash-preview", provider=at, settings=settings)

    def reply(self, text=None, amount=None, end=None, whole=True):
        def answer(parts, **more):
            usage = {"promptTokenCount": 1000, "cachedContentTokenCount": 400, "candidatesTokenCount": 100}
            candidate = {"content": {"role": "model", "parts": parts}, **more}
            return {"candidates": [candidate], "modelVersion": "gemini-3-flash-preview", "usageMetadata": usage}

        call = {"functionCall": {"name": "pay", "args": {"amount": amount}}, "thoughtSignature": SIGNATURE}
        calls, finish = [call] * bool(amount), {"finishReason": end or self.stop} if whole else {}
        if not self.stream:
            return Response(answer([{"text": text}] * bool(text) + calls, **finish))
        return streams(*(answer([{"text": letter}]) for letter in text or ""), answer(calls, **finish))

    def fails(self, status, message="It went wrong", **headers):
        return Response({"error": {"code": status, "message": message}}, status, headers)


APIS = {f"{kind.__name__}-{stream}": kind(stream) for kind in (Claude, Gemini) for stream in (False, True)}
CLAUDE, CLAUDE_STREAM, GEMINI, GEMINI_STREAM = APIS.values()


@pytest.fixture(params=APIS)
def api(request):
    return APIS[request.param]


@pytest.fixture
def paid():
    return []


@pytest.fixture
def run(journal, paid):
    @tool(idempotency="call")
    def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return f"paid {amount}"

    return partial(run_durable_sync, run_id="r", journal=journal, tools=[pay], prompt="Pay.")


def sent(provider):
    return [json.dumps(request.body) for request in provider.requests]


def openai_model(provider, kind=OpenAIChatModel):
    return kind("gpt-4o", provider=OpenAIProvider(base_url=provider.url, api_key="dummy-key"))


def test_run_has_calls_typed_output_streamed_text_usage_and_cost(api, run, paid):
    events = []
    with Provider(api.reply("Ok", amount=5), api.reply("[5]")) as provider:
        result = run(model=api.model(provider), output_type=list[int], instructions="Be brief.", on_event=events.append)
    assert (result.output, paid) == ([5], [5])
    assert [event.text for event in events if event.type == "text-delta"] == list("Ok[5]" * api.stream)
    assert (result.usage.input_tokens, result.usage.cached_tokens, result.usage.output_tokens) == (2000, 800, 200)
    assert result.usage.cost == Decimal("0.00124" if isinstance(api, Gemini) else "0.00684")
    assert "Be brief." in sent(provider)[1] and "paid 5" in sent(provider)[1]


def test_resume_sends_the_same_request_with_its_signatures(api, run, paid):
    script = api.reply("One", amount=5), api.reply(amount=6), api.fails(401), api.reply("Done")
    with Provider(*script) as provider:
        with pytest.raises(ModelError, match="HTTP 401"):
            run(model=api.model(provider))
        assert (run(model=api.model(provider)).output, paid) == ("Done", [5, 6])
    _, second, before, after = sent(provider)
    assert before == after and after.count(SIGNATURE) == 2
    assert json.loads(second)[api.history] == json.loads(after)[api.history][:3]


@pytest.mark.parametrize("other", [CLAUDE, GEMINI])
def test_signatures_go_to_no_other_provider_or_address(api, other, run, paid):
    with Provider(api.reply(amount=5), api.fails(503)) as first, Provider(other.reply("Done")) as second:
        assert (run(model=FallbackModel(api.model(first), other.model(second))).output, paid) == ("Done", [5])
    [request] = sent(second)
    assert "paid 5" in request and SIGNATURE not in request and "Hm" not in request
    assert (base64.b64encode(b"skip_thought_signature").decode()[:28] in request) == (other is GEMINI)


def test_signature_that_the_provider_rejects_is_left_out_from_then_on(api, run, paid):
    script = api.reply("A", amount=5), api.fails(400, api.bad_signature), api.reply(amount=6), api.reply("Done")
    with Provider(*script) as provider:
        assert (run(model=api.model(provider)).output, paid) == ("Done", [5, 6])
    assert [request.count(SIGNATURE) for request in sent(provider)] == [0, 1, 0, 1]


def test_attachments_are_sent(api, run):
    files = {"image/png": b"\x89PNG\r\n\x1a\nimage..", "application/pdf": b"%PDF-1.7 bill.."}
    with Provider(api.reply("Done")) as provider:
        run(model=api.model(provider), prompt=["Read.", *(Attachment(data, kind) for kind, data in files.items())])
    for kind, data in files.items():
        assert kind in sent(provider)[0] and base64.b64encode(data).decode() in sent(provider)[0]


def test_image_that_cannot_be_loaded_fails_its_own_run_but_not_its_thread(api, run):
    def answer(request):
        return api.fails(400, "Unable to download the file.") if "gone.png" in str(request.body) else api.reply("Done")

    with Provider(answer) as provider:
        run = partial(run, model=api.model(provider), thread_id="t")
        prompt = ["Look.", ImageUrl(f"{provider.url}/gone.png")]
        run(run_id="earlier", model=ScriptedModel(["Seen"]), prompt=prompt)
        with pytest.raises(ModelError, match=r"cannot load an image|Unable to download"):
            run(prompt=prompt)
        assert run(run_id="next").output == "Done"
    assert "could not be shown" in sent(provider)[-1]


def test_cut_off_reply_and_refusal_run_nothing(api, run, paid):
    with Provider(api.reply("Pay", amount=5, end=api.length), api.reply("No", amount=5, end=api.refusal)) as provider:
        with pytest.raises(ModelError, match="cut off"):
            run(model=api.model(provider))
        with pytest.raises(ModelRefusedError):
            run(model=FallbackModel(api.model(provider), ScriptedModel(["Done"])))
    assert (paid, len(provider.requests)) == ([], 2)


@pytest.mark.parametrize("api", [CLAUDE_STREAM, GEMINI_STREAM])
def test_stream_that_breaks_off_is_discarded_and_asked_for_again(api, run, paid):
    events = []
    with Provider(api.reply("Do", amount=5, whole=False), api.reply("Done")) as provider:
        assert (run(model=api.model(provider), on_event=events.append).output, paid) == ("Done", [])
    assert [event.type for event in events].count("text-discarded") == 1


def test_chat_stream_that_breaks_off_is_not_the_answer(run):
    with Provider(streams(chunk(content="Do")), streams(chunk(content="Done"), chunk("stop"), "[DONE]")) as provider:
        assert run(model=PydanticAIModel(openai_model(provider), stream=True)).output == "Done"


def test_only_the_engine_retries(api, run, waits):
    with Provider(api.fails(429, **{"Retry-After": 7}), api.fails(503)) as provider, pytest.raises(ModelError) as error:
        run(model=PydanticAIModel(api.theirs(provider), stream=api.stream, retry=Retry(attempts=2)))
    assert (error.value.transient, len(provider.requests), waits) == (True, 2, [7])


def test_dropped_connection_and_a_body_with_no_reply_are_retried(api, run):
    with Provider(Response(None), Response({"status": "busy"}), api.reply("Done")) as provider:
        assert run(model=api.model(provider)).output == "Done"


def test_bedrock_is_retried_only_by_the_engine_and_its_token_is_not_quoted(run, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    message = {"role": "assistant", "content": [{"text": "Done"}]}
    usage = {"inputTokens": 9, "outputTokens": 2, "totalTokens": 11}
    done = Response({"output": {"message": message}, "stopReason": "end_turn", "usage": usage})
    with Provider(*[Response({"message": "Busy, hush-session"}, 503)] * 3, done) as provider:
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "aws_session_token": "hush-session"}
        at = BedrockProvider(base_url=root(provider), region_name="us-east-1", **keys)
        model = BedrockConverseModel("us.amazon.nova-pro-v1:0", provider=at, settings={"max_tokens": 99})
        with pytest.raises(ModelError, match=r"Busy, \[redacted\]"):
            run(model=model)
        assert (len(provider.requests), run(model=model).output) == (3, "Done")
        at.client.close()


def test_full_context_is_compacted(api, run):
    @tool(name="pay", side_effect=False)
    def statement(amount: int) -> str:
        """Read a statement."""
        return "x" * 15_000

    def done_if_short(request):
        return api.fails(400, api.full) if len(str(request.body)) > 10_000 else api.reply("Done")

    with Provider(api.reply(amount=5), done_if_short) as provider:
        assert run(model=api.model(provider), tools=[statement]).output == "Done"
        with pytest.raises(ContextOverflowError):
            run(model=api.model(provider), run_id="long", prompt="x" * 15_000)


def test_credentials_in_an_echoed_request_reach_neither_error_nor_journal(api, run, journal):
    with Provider(lambda request: api.fails(401, str(request.headers))) as provider, pytest.raises(ModelError) as error:
        run(model=api.model(provider, key=f"hush-{provider.server_port}", extra_headers={"X-Gateway": "hush-gateway"}))
    assert "[redacted]" in str(error.value) and "hush" not in f"{error.value} {journal.run('r').error}"
    assert error.value.__context__ is None


def test_only_the_first_reply_is_forced_to_call_a_tool(api, run):
    with Provider(api.reply(amount=5), api.reply("Done")) as provider:
        run(model=api.model(provider, tool_choice="required"))
    assert [api.forced in request for request in sent(provider)] == [True, False]


STOP = {"code": "misalignment_policy_violation", "message": "Stopped."}
FAILED = {"id": "r", "created_at": 1, "model": "gpt-4o", "status": "failed", "error": STOP, "output": []}


@pytest.mark.parametrize(
    ("stop", "stream"),
    [
        (Response({"error": STOP}, 403), False),
        (Response(FAILED), False),
        (streams({"type": "error", "error": STOP}), True),
        (streams({"type": "response.failed", "response": FAILED}), True),
    ],
)
def test_stop_for_policy_is_a_refusal(run, stop, stream):
    with Provider(stop) as provider, pytest.raises(ModelRefusedError):
        run(model=PydanticAIModel(openai_model(provider, OpenAIResponsesModel), stream=stream))
    assert len(provider.requests) == 1


def test_their_fallback_moves_on_after_an_outage_but_not_after_a_stop(run):
    with Provider(Response({"error": STOP}, 403), fails(503)) as first, Provider(CLAUDE.reply("Done")) as second:
        model = TheirFallback(openai_model(first), CLAUDE.theirs(second))
        with pytest.raises(ModelRefusedError):
            run(model=model)
        assert not second.requests
        assert run(model=model).output == "Done"


def test_run_moves_between_a_built_in_model_and_the_adapter(run, paid):
    with (
        Provider(says(None, tool_calls=[tool_call("pay", '{"amount":5}', "a.b:0")]), says("Done")) as chat,
        Provider(CLAUDE.reply(amount=6)) as claude,
    ):
        own = OpenAIChat("m", base_url=chat.url)
        for steps, model in enumerate([own, CLAUDE.model(claude)], 1):
            with pytest.raises(LimitExceededError):
                run(model=model, limits=Limits(max_steps=steps))
        assert (run(model=own).output, paid) == ("Done", [5, 6])
    assert "a.b:0" not in sent(claude)[0] and SIGNATURE not in sent(chat)[1]


def test_one_model_object_serves_any_event_loop_and_their_own_agent(api, journal):
    with Provider(api.reply("Done")) as provider:
        model = api.theirs(provider)
        agent = Agent(model=PydanticAIModel(model, stream=api.stream))
        keywords = {"journal": journal, "prompt": "Hi"}
        assert agent.run_sync(run_id="a", **keywords).output == "Done"
        assert asyncio.run(agent.run(run_id="b", **keywords)).output == "Done"

        async def use_and_close():
            async with pydantic_ai.Agent(model):
                pass

        asyncio.run(use_and_close())
        assert agent.run_sync(run_id="c", **keywords).output == "Done"


def test_model_that_has_no_provider_works(run, paid):
    assert (run(model=TestModel(custom_output_text="Done")).output, paid) == ("Done", [0])


def test_local_server_that_borrows_a_name_has_no_price(run):
    answer = says("Hi", usage={"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11})
    answer.body |= {"id": "c", "created": 1, "model": "gpt-4o", "object": "chat.completion"}
    with Provider(answer) as provider:
        used = run(model=openai_model(provider)).usage
    assert (used.total_tokens, used.cost) == (11, None)


def test_name_is_resolved_late_asks_for_caching_and_keeps_its_connection(run, monkeypatch):
    model = FallbackModel("anthropic:claude-sonnet-4-6")
    with Provider(CLAUDE_STREAM.reply(amount=5), CLAUDE_STREAM.reply("Done")) as provider:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", root(provider))
        with pytest.raises(ModelError, match="ANTHROPIC_API_KEY"):
            run(model=model)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-key")
        assert run(model=model).output == "Done"
    first, second = provider.requests
    assert "dummy-key" in str(first.headers) and "cache_control" in second.body and first.port == second.port


def test_name_of_another_provider_is_not_told_the_openai_account(run, monkeypatch):
    with Provider(fails(400)) as provider:
        monkeypatch.setenv("OLLAMA_BASE_URL", provider.url)
        for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
            monkeypatch.setenv(name, "hush-account")
        with pytest.raises(ModelError, match="HTTP 400"):
            run(model="ollama:qwen3")
    assert "hush" not in str(provider.requests[0].headers)


def test_name_with_a_colon_is_the_servers_own_while_a_base_url_is_set(run, monkeypatch):
    assert "OpenAIResponses('ft:gpt-5:acme::1')" in repr(FallbackModel("ft:gpt-5:acme::1"))
    with pytest.raises(ModelError, match="OPENAI_BASE_URL"):
        run(model="qwen3:8b")
    with Provider(says("Done")) as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
        assert run(model="mistral:7b").output == "Done"
    assert provider.requests[0].body["model"] == "mistral:7b"


@pytest.mark.parametrize("missing", ["pydantic_ai", "anthropic"])
def test_missing_package_is_told_with_its_install_command(tmp_path, missing):
    program = (
        f"import sys; sys.modules[{missing!r}] = None; from durable_agent import run_durable_sync\n"
        "run_durable_sync(run_id='r', journal='runs.db', model='anthropic:claude-sonnet-4-6', prompt='Hi')"
    )
    told = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True).stderr
    assert "ModelError" in told and "pip install --upgrade 'pydantic-ai-slim[anthropic]'" in told


def test_file_of_a_kind_that_the_model_cannot_take_stops_neither_its_run_nor_its_thread(journal):
    def pay(amount: int):
        return Attachment(b"PK\xff", "application/zip", "receipts.zip")

    claude = Claude(stream=False)
    with Provider(claude.reply(amount=5), claude.reply("Paid."), claude.reply("Bye.")) as provider:
        agent = Agent(model=claude.model(provider), tools=[pay])
        turns = [
            agent.run_sync(journal=journal, run_id=text, thread_id="chat", prompt=text) for text in ("Pay.", "Hi.")
        ]
    assert [turn.output for turn in turns] == ["Paid.", "Bye."]
