"""OpenAIChat, through the real SDK and a server on loopback."""

import asyncio
import copy
import subprocess
import sys
import threading
import traceback

import pytest
from openai import AsyncAzureOpenAI, AsyncOpenAI, DefaultAsyncHttpxClient, OpenAI
from provider import Provider, Response, fails, says, tool_call

from durable_agent import ModelError, ModelRequest, OpenAIChat, Retry, ToolCall, run_durable_sync
from durable_agent.errors import InvalidInputError

pytestmark = pytest.mark.usefixtures("waits")

HELLO = ModelRequest([{"role": "user", "content": "Hello"}], [], 0)
KEY = "tok_4f9a1c77e2b0"


def ask(provider, request=HELLO, **settings):
    return asyncio.run(OpenAIChat("m", base_url=provider.url, **settings).complete(request))


def test_settings_tools_and_headers_reach_the_provider():
    spec = {"name": "refund", "description": "Refund.", "parameters": {"type": "object"}}
    with Provider(says("Hi", usage={"prompt_tokens": 7, "completion_tokens": 2})) as provider:
        extras = {"extra_body": {"top_k": 4}, "extra_headers": {"X-Team": "a"}, "extra_query": {"v": "1"}}
        reply = ask(provider, ModelRequest(HELLO.messages, [spec], 0), api_key=f" {KEY}\n", temperature=0, **extras)
    [sent] = provider.requests
    tools = [{"type": "function", "function": spec}]
    assert sent.body == {"model": "m", "messages": HELLO.messages, "tools": tools, "temperature": 0, "top_k": 4}
    assert sent.path == "/v1/chat/completions?v=1"
    assert (sent.headers["Authorization"], sent.headers["X-Team"]) == (f"Bearer {KEY}", "a")
    assert (reply.text, reply.usage.input_tokens, reply.usage.output_tokens) == ("Hi", 7, 2)


def test_azure_client_reaches_its_deployment():
    with Provider(says("Hi")) as provider:
        client = AsyncAzureOpenAI(azure_endpoint=provider.url.removesuffix("/v1"), api_key=KEY, api_version="v9")
        asyncio.run(OpenAIChat("prod", client=client).complete(HELLO))
    [sent] = provider.requests
    assert (sent.path, sent.headers["api-key"]) == ("/openai/deployments/prod/chat/completions?api-version=v9", KEY)


@pytest.mark.parametrize("arguments", ["", None, {"a": 1}, '"{}"', '{"a":'])
def test_calls_pass_as_they_came_even_when_the_turn_ends_with_stop(arguments):
    with Provider(says(None, tool_calls=[tool_call("refund", arguments, id=None)])) as provider:
        reply = ask(provider)
    assert (reply.text, reply.calls, reply.usage) == (None, [ToolCall("refund", arguments, None)], None)


def test_content_in_parts_is_read_without_the_thinking():
    parts = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "Do"}, {"type": "text", "text": "ne"}]
    with Provider(says(parts)) as provider:
        assert ask(provider).text == "Done"


@pytest.mark.parametrize(
    "response",
    [
        fails(500),
        fails(429),
        fails(400, code="tool_use_failed"),
        fails(200),
        fails(200, code=502),
        says("Half", finish="error"),
        says(None, finish=None),
        says("Refunding", finish="tool_calls"),
        says(None, tool_calls=[{"id": "a"}]),
        Response({"choices": []}),
        Response([]),
        Response(b"<html>Gateway</html>"),
        Response(None),
    ],
)
def test_passing_fault_is_retried(response, waits):
    with Provider(response, says("Hi")) as provider:
        assert ask(provider, retry=Retry(jitter=False)).text == "Hi"
    assert (len(provider.requests), waits) == (2, [0.5])


@pytest.mark.parametrize(
    ("response", "words"),
    [
        (fails(400, "Bad schema"), "HTTP 400.*Bad schema"),
        (fails(401), "Check api_key"),
        (fails(429, code="insufficient_quota"), "insufficient_quota"),
        (fails(429, headers={"Retry-After": 3600}), "wait of 3600 s"),
        (fails(200, "Bad schema", code=400), "Bad schema"),
        (says("Half", finish="length", tool_calls=[tool_call("refund")]), "cut off"),
        (says(None, refusal="Not that"), "refused to answer: Not that"),
        (says("Half", finish="content_filter"), "content filter"),
    ],
)
def test_lasting_fault_fails_at_once(response, words):
    with Provider(response, says("Hi")) as provider, pytest.raises(ModelError, match=words):
        ask(provider)
    assert len(provider.requests) == 1


def test_retry_after_is_obeyed_and_the_sdk_adds_no_retries(waits):
    with Provider(fails(429, headers={"Retry-After": 7})) as provider, pytest.raises(ModelError, match="3 attempts"):
        client = AsyncOpenAI(base_url=provider.url, api_key=KEY, max_retries=5)
        asyncio.run(OpenAIChat("m", client=client).complete(HELLO))
    assert (len(provider.requests), waits, client.max_retries) == (3, [7, 7], 5)


def test_silent_provider_times_out():
    release = threading.Event()
    with Provider(lambda _: release.wait(10) and Response(None)) as provider:
        with pytest.raises(ModelError, match="Timeout"):
            ask(provider, timeout=0.05, retry=Retry(attempts=1))
        release.set()


@pytest.mark.parametrize("status", [200, 401])
def test_credentials_that_the_provider_quotes_are_in_no_error(status):
    headers = {"X-Proxy-Token": "gate_55aa66bb"}
    with Provider(lambda request: fails(status, str(request.headers))) as provider, pytest.raises(ModelError) as error:
        ask(provider, api_key=KEY, extra_headers=headers)
    shown = "".join(traceback.format_exception(error.value)) + repr(OpenAIChat("m", api_key=KEY))
    assert "Bearer [redacted]" in shown
    assert KEY not in shown and headers["X-Proxy-Token"] not in shown


def test_missing_key_is_named_before_any_request(monkeypatch):
    monkeypatch.setattr(AsyncOpenAI, "post", lambda *_, **__: pytest.fail("A request was made."))
    with pytest.raises(ModelError, match="Set OPENAI_API_KEY"):
        asyncio.run(OpenAIChat("gpt-5").complete(HELLO))


@pytest.mark.parametrize(
    "settings",
    [
        {"base_url": "localhost:80/v1"},
        {"api_key": "a\nb"},
        {"retry": 3},
        {"tools": []},
        {"timeout": "9"},
        {"seed": {1}},
    ],
)
def test_wrong_setting_is_refused_at_definition(settings):
    with pytest.raises(InvalidInputError, match=next(iter(settings))):
        OpenAIChat("m", **settings)


def test_blocking_client_is_refused():
    with OpenAI(api_key=KEY) as client, pytest.raises(InvalidInputError, match="AsyncOpenAI"):
        OpenAIChat("m", client=client)


def test_reasoning_returns_only_to_its_provider_and_the_history_is_untouched():
    class Replied(dict):
        native = None

    signed = tool_call("look", extra_content={"google": {"thought_signature": "c2ln"}})
    with Provider(says(None, tool_calls=[signed], reasoning_content="Hm")) as first, Provider(says("Hi")) as second:
        plain = {"role": "assistant", "content": None, "tool_calls": [tool_call("look")]}
        message = Replied(copy.deepcopy(plain))
        message.native = ask(first).native
        for provider in (first, second):
            ask(provider, ModelRequest([message], [], 1))
    assert first.requests[1].body["messages"] == [plain | {"tool_calls": [signed], "reasoning_content": "Hm"}]
    assert second.requests[0].body["messages"] == [plain] == [message]


def test_failed_run_resumes_with_its_reasoning_and_without_a_second_refund(journal, monkeypatch):
    refunds = []

    def refund() -> str:
        """Refund the order."""
        refunds.append(1)
        return "refunded"

    asks = says(None, tool_calls=[tool_call("refund")], reasoning_content="Hm")
    with Provider(asks, fails(401), says("Done")) as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
        run = {"run_id": "r", "journal": journal, "model": "m", "tools": [refund], "prompt": "Refund it."}
        with pytest.raises(ModelError):
            run_durable_sync(**run)
        assert run_durable_sync(**run).output == "Done"
    assert refunds == [1]
    assert provider.requests[2].body["messages"][-2]["reasoning_content"] == "Hm"


def test_new_models_on_one_loop_share_a_connection_but_no_cookies():
    async def main():
        for _ in range(5):
            await OpenAIChat("m", base_url=provider.url).complete(HELLO)

    with Provider(Response(says("Hi").body, headers={"Set-Cookie": "who=first"})) as provider:
        asyncio.run(main())
    assert len({request.port for request in provider.requests}) == 1
    assert [request.headers["Cookie"] for request in provider.requests] == [None] * 5


def test_client_with_its_own_transport_keeps_it_across_loops():
    with Provider(says("Hi")) as provider:
        http = DefaultAsyncHttpxClient(headers={"X-Via": "mine"})
        client = AsyncOpenAI(base_url=provider.url, api_key=KEY, http_client=http)
        model = OpenAIChat("m", client=client, retry=Retry(attempts=1))
        for _ in range(2):
            asyncio.run(model.complete(HELLO))
    assert [request.headers["X-Via"] for request in provider.requests] == ["mine", "mine"]


MANY_LOOPS = """
import asyncio, gc, os, sys
from concurrent.futures import ThreadPoolExecutor
from durable_agent import ModelRequest, OpenAIChat, Retry

model = OpenAIChat("m", base_url=sys.argv[1], retry=Retry(attempts=1))
assert "openai" not in sys.modules

def ask(model):
    return asyncio.run(model.complete(ModelRequest([{"role": "user", "content": "Hello"}], [], 0))).text

def from_threads(model):
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ask, [model] * 8)) == ["Hi"] * 8

gc.disable()
before = len(os.listdir("/dev/fd"))
from_threads(model)
from openai import AsyncOpenAI
from_threads(OpenAIChat("m", client=AsyncOpenAI(base_url=sys.argv[1], api_key="k"), retry=Retry(attempts=1)))
assert len(os.listdir("/dev/fd")) == before
if os.fork() == 0:
    os._exit(ask(model) != "Hi")
assert os.wait()[1] == 0
gc.collect()
"""


def test_one_model_serves_many_loops_threads_and_a_fork_and_leaks_nothing():
    with Provider(says("Hi")) as provider:
        # From 3.12 on, Python warns of any fork beside a thread.
        warnings = ["-W", "error::ResourceWarning", "-W", "ignore:This process:DeprecationWarning"]
        command = [sys.executable, *warnings, "-c", MANY_LOOPS, provider.url]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr, len(provider.requests)) == (0, "", 17)
