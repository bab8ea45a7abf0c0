"""What providers really send, through the engine and the real SDK: both APIs, streamed and not."""

import json
import re
from functools import partial
from urllib.parse import parse_qs

import pytest
from openai import AsyncAzureOpenAI
from provider import Provider, Response, call_item, chunk, fails, message_item, responds, says, streams, tool_call

from durable_agent import (
    Agent,
    Attachment,
    ContextOverflowError,
    FallbackModel,
    ImageUrl,
    InvalidInputError,
    LimitExceededError,
    Limits,
    ModelError,
    ModelRefusedError,
    OpenAIChat,
    OpenAIResponses,
    Reply,
    Retry,
    ToolCall,
    run_durable_sync,
    tool,
)
from durable_agent.testing import ScriptedModel, call

# The database has no bearing on the providers' wire formats.
pytestmark = [pytest.mark.only_on("sqlite"), pytest.mark.usefixtures("waits")]


class Dialect:
    """Says the same things in one API, streamed or not."""

    def __init__(self, api, stream):
        self.chat, self.stream = api is OpenAIChat, stream
        self.model = lambda provider, **settings: api("m", base_url=provider.url, stream=stream, **settings)

    def reply(self, text=None, calls=(), end="stop", thought=None, usage=None):
        """`calls` holds an id and the arguments for each call of `pay`."""
        if self.chat:
            asked = [tool_call("pay", arguments, call_id, index=n) for n, (call_id, arguments) in enumerate(calls)]
            if not self.stream:
                return says(text, end, usage, tool_calls=asked, reasoning_content=thought)
            pieces = [chunk(reasoning_content=letter) for letter in thought or ""]
            pieces += [chunk(content=letter) for letter in text or ""]
            return streams(*pieces, chunk(tool_calls=asked), chunk(end), {"choices": [], "usage": usage}, "[DONE]")
        output = [{"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": thought}] if thought else []
        output += [message_item(text)] if text else []
        output += [call_item("pay", arguments, call_id) for call_id, arguments in calls]
        status = {"stop": "completed", "error": "failed"}.get(end, "incomplete")
        why = {"reason": {"length": "max_output_tokens"}.get(end, end)} if status == "incomplete" else None
        whole = responds(*output, status=status, incomplete_details=why, usage=usage)
        if not self.stream:
            return whole
        pieces = [{"type": "response.output_text.delta", "delta": letter} for letter in text or ""]
        return streams(*pieces, {"type": f"response.{status}", "response": whole.body})


DIALECTS = {
    f"{api.__name__}-{stream}": Dialect(api, stream)
    for api in (OpenAIChat, OpenAIResponses)
    for stream in (False, True)
}
CHAT, CHAT_STREAM, RESPONSES, RESPONSES_STREAM = DIALECTS.values()
FIVE = [("call_1", '{"amount":5}')]


@pytest.fixture(params=DIALECTS)
def api(request):
    return DIALECTS[request.param]


@pytest.fixture
def paid():
    return []


@pytest.fixture
def run(journal, paid):
    @tool(idempotency="call")
    def pay(amount: int = 1) -> str:
        """Pay."""
        paid.append(amount)
        return f"paid {amount}"

    return partial(run_durable_sync, run_id="r", journal=journal, tools=[pay], prompt="Pay.")


def echoed(request):
    """The id and arguments of each call in a request, which must each have a result."""
    items = request.body.get("messages") or request.body["input"]
    calls = [(call["id"], call["function"]["arguments"]) for item in items for call in item.get("tool_calls", ())]
    calls += [(item["call_id"], item["arguments"]) for item in items if item.get("type") == "function_call"]
    results = [item.get("tool_call_id") or item["call_id"] for item in items if {"tool_call_id", "output"} & set(item)]
    assert results == [call_id for call_id, _ in calls]
    return [(call_id, json.loads(arguments)) for call_id, arguments in calls]


def shown(events):
    marks = {"text-delta": lambda event: event.text, "text-discarded": lambda _: "|"}
    return "".join(marks[event.type](event) for event in events if event.type in marks)


def test_arguments_in_any_encoding_are_the_object_meant_and_broken_ones_run_nothing(api, run, paid):
    forms = ["", None, "null", {"amount": 2}, json.dumps('{"amount":3}'), '{"amount":4']
    with Provider(api.reply(calls=[(f"c{n}", form) for n, form in enumerate(forms)]), api.reply("Done")) as provider:
        result = run(model=api.model(provider))
    assert (paid, result.calls[-1].category, result.output) == ([1, 1, 1, 2, 3], "malformed", "Done")
    assert [args for _, args in echoed(provider.requests[1])][3:] == [{"amount": 2}, {"amount": 3}, {}]


@pytest.mark.parametrize(
    ("end", "kind", "asked"),
    [("length", ModelError, 1), ("content_filter", ModelRefusedError, 1), ("error", ModelError, 3)],
)
def test_unfinished_reply_runs_nothing_and_is_not_journaled(api, run, paid, journal, end, kind, asked):
    with Provider(api.reply("Paying", FIVE, end)) as provider, pytest.raises(ModelError) as error:
        run(model=api.model(provider))
    assert (error.type, error.value.transient, len(provider.requests), paid) == (kind, asked > 1, asked, [])
    assert [entry.kind for entry in journal.timeline("r")] == ["prompt"]


@pytest.mark.parametrize(
    ("api", "refusal"),
    [
        (CHAT_STREAM, streams(chunk(refusal="Not "), chunk("stop", refusal="that"))),
        (RESPONSES, responds({"type": "message", "content": [{"type": "refusal", "refusal": "Not that"}]})),
        (CHAT, fails(400, "Not that", "content_filter")),
    ],
)
def test_refusal_is_not_taken_to_another_attempt_or_model(api, run, refusal):
    with Provider(refusal) as provider, pytest.raises(ModelRefusedError, match="Not that"):
        run(model=FallbackModel(api.model(provider), api.model(provider)))
    assert len(provider.requests) == 1


@pytest.mark.parametrize("api", [CHAT_STREAM, RESPONSES_STREAM])
@pytest.mark.parametrize("how", ["ends", "drops", "garbles", "reports"])
def test_broken_stream_is_discarded_and_asked_again(api, run, paid, how):
    broken, events = api.reply("Hm", FIVE), []
    broken.body = b"\n\n".join(broken.body.split(b"\n\n")[: 3 if api.chat else 2]) + b"\n\n"
    broken.body += {"garbles": b'data: {"cho', "reports": b'event: error\ndata: {"code":"server_error"}'}.get(how, b"")
    if how == "drops":
        broken.headers |= {"Content-Length": 10_000, "Connection": "close"}
    with Provider(broken, api.reply("Done\u2028é")) as provider:
        result = run(model=api.model(provider), on_event=events.append)
    assert (result.output, shown(events), paid) == ("Done\u2028é", "Hm|Done\u2028é", [])


@pytest.mark.parametrize(
    "response",
    [
        streams(chunk(content="Hi"), "[DONE]"),
        streams(chunk("stop", content="Hi")),
        streams(
            {"choices": []}, {"choices": [{"delta": None}]}, chunk("stop", content=[{"type": "text", "text": "Hi"}])
        ),
        Response(streams(chunk("stop", content="Hi")).body.strip(), headers={"Content-Type": "text/plain"}),
        streams(chunk(content="Hi"), "[DONE]", **{"Content-Length": 10_000}),  # The server then stays silent.
        says("Hi"),
    ],
)
def test_stream_that_is_odd_but_whole_is_read(run, response):
    events = []
    with Provider(response) as provider:
        result = run(model=CHAT_STREAM.model(provider), on_event=events.append)
    assert (result.output, shown(events), result.usage.cost, len(provider.requests)) == ("Hi", "Hi", None, 1)


@pytest.mark.parametrize("api", [RESPONSES, RESPONSES_STREAM])
def test_reply_that_fills_the_token_limit_is_cut_off_whatever_its_status(api, run):
    with Provider(api.reply("1, 2,", usage={"input_tokens": 9, "output_tokens": 16})) as provider:
        with pytest.raises(ModelError, match="cut off"):
            run(model=api.model(provider, max_tokens=16))
        assert run(model=api.model(provider, max_tokens=17)).output == "1, 2,"


def test_items_that_the_last_event_does_not_repeat_are_kept(run):
    item = {"type": "response.output_item.done", "item": message_item("Hi")}
    with Provider(streams(item, {"type": "response.completed", "response": {"output": []}})) as provider:
        assert run(model=RESPONSES_STREAM.model(provider)).output == "Hi"


def piece(index, call_id, name, arguments):
    return chunk(tool_calls=[{"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}])


START, A, B = '{"amount":', '{"amount":5}', '{"amount":6}'
PIECES = {
    "interleaved": [(0, "a", "pay", START), (1, "b", "pay", START), (0, None, None, "5}"), (1, None, None, "6}")],
    "no index": [(None, "a", "pay", START), (None, "b", "pay", START), (None, "a", "", "5}"), (None, "b", "", "6}")],
    "one index": [(0, "a", "pay", ""), (0, None, None, A), (0, "b", "pay", ""), (0, None, None, B)],
    "one index and id": [(0, "a", "pay", A), (0, "a", "pay", ""), (0, None, None, START), (0, None, None, "6}")],
    "neither": [(None, None, "pay", A), (None, None, "pay", B)],
    "name each time": [(0, "a", "pay", START), (0, "a", "pay", "5}"), (0, "a", "pay", ""), (1, "b", "pay", B)],
    "sent twice": [(0, "a", "pay", START), (0, None, None, "5}"), (0, "a", "pay", A), (1, "b", "pay", B)],
    "name in pieces": [(0, "a", "p", ""), (0, None, "ay", ""), (0, "x", None, A), (1, "b", "pay", B)],
}


@pytest.mark.parametrize("shape", PIECES)
def test_streamed_calls_each_run_once_however_they_are_numbered(run, paid, shape):
    with Provider(streams(*(piece(*each) for each in PIECES[shape]), chunk("stop")), says("Done")) as provider:
        run(model=CHAT_STREAM.model(provider))
    assert paid == [5, 6]


def test_resume_returns_reasoning_and_the_made_up_id_to_the_provider(api, run, paid):
    asks = api.reply(calls=[(None, A)], thought="c2lnbmVk")
    with Provider(asks, fails(401), api.reply("Done")) as provider:
        with pytest.raises(ModelError):
            run(model=api.model(provider))
        assert run(model=api.model(provider)).output == "Done"
    _, before, after = provider.requests
    assert (before.body, paid) == (after.body, [5])
    assert re.fullmatch("[A-Za-z0-9]{9}", echoed(after)[0][0]) and "c2lnbmVk" in str(after.body)


@pytest.mark.parametrize(("first", "second"), [(CHAT, RESPONSES), (RESPONSES, CHAT), (RESPONSES, RESPONSES)])
def test_run_resumes_on_another_api_or_provider_without_the_reasoning(run, paid, first, second):
    script = first.reply("Paying", FIVE, thought="c2lnbmVk"), fails(401), second.reply("Done")
    with Provider(*script) as provider, Provider(script[-1]) as other:
        with pytest.raises(ModelError):
            run(model=first.model(provider))
        resumed = other if first is second else provider
        assert run(model=second.model(resumed)).output == "Done"
    sent = resumed.requests[-1]
    assert (echoed(sent), paid) == ([("call_1", {"amount": 5})], [5])
    assert "c2lnbmVk" not in str(sent.body) and "Paying" in str(sent.body)


def test_mistral_gets_ids_of_its_own_form_and_no_other_makers_reasoning(run):
    with Provider(CHAT.reply(calls=FIVE, thought="c2lnbmVk"), fails(402), says("Done")) as router:
        names = "google/gemini", "mistralai/devstral-small"
        run(model=FallbackModel(*(OpenAIChat(name, base_url=router.url) for name in names)))
    sent = router.requests[-1]
    assert re.fullmatch("[A-Za-z0-9]{9}", echoed(sent)[0][0]) and "c2lnbmVk" not in str(sent.body)


def test_streamed_reasoning_returns_as_whole_signed_blocks(run):
    block, sealed = {"type": "reasoning.text", "index": 0}, {"type": "reasoning.encrypted", "data": "ZW5j"}
    details = [block | {"text": "Let "}, block | {"text": "me"}, block | {"signature": "c2ln"}, sealed]
    signed = tool_call("pay", extra_content={"google": {"thought_signature": "Zw"}})
    asks = streams(*(chunk(reasoning_details=[each]) for each in details), chunk("stop", tool_calls=[signed]))
    with Provider(asks, says("Done")) as provider:
        run(model=CHAT_STREAM.model(provider))
    sent = provider.requests[1].body["messages"][1]
    assert sent["reasoning_details"] == [block | {"text": "Let me", "signature": "c2ln"}, sealed]
    assert sent["tool_calls"] == [signed]


@pytest.mark.parametrize("sealed", ["ZW5j", None])
def test_responses_items_return_in_order_and_never_as_a_reference_to_the_store(run, sealed):
    thought = {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": sealed}
    aside = message_item("Paying", id="msg", phase="commentary")
    answer = responds(aside, message_item("Done", phase="final_answer"))
    with Provider(responds(thought, aside, call_item("pay", id="fc")), answer) as provider:
        assert run(model=RESPONSES.model(provider)).output == "Done"
    sent = provider.requests[1].body["input"][1:-1]
    assert [item.get("id") for item in sent] == (["rs", "msg", "fc"] if sealed else [None, None])
    assert (thought in sent, sent[-2]["phase"]) == (bool(sealed), "commentary")


def test_responses_request_has_that_apis_forms(run):
    history = [{"role": role, "content": [{"type": "text", "text": role}]} for role in ("developer", "assistant")]
    audio = {"type": "input_audio", "input_audio": {"data": "AA==", "format": "wav"}}
    prompt = [ImageUrl("data:image/png;base64,AA=="), Attachment(b"%", "application/pdf", "a.pdf"), audio]
    with Provider(RESPONSES.reply("Done")) as provider:
        model = RESPONSES.model(provider, max_tokens=99, reasoning_effort="low")
        run(model=model, history=history, prompt=prompt, instructions="Be brief.")
    body = provider.requests[0].body
    image = {"type": "input_image", "image_url": "data:image/png;base64,AA==", "detail": "auto"}
    file = {"type": "input_file", "filename": "a.pdf", "file_data": "data:application/pdf;base64,JQ=="}
    assert [(item["role"], item["content"]) for item in body.pop("input")] == [
        ("system", "Be brief.\n\ndeveloper"),
        ("user", "[No message.]"),
        ("assistant", "assistant"),
        ("user", [image, file, audio]),
    ]
    assert [(each["type"], each["name"], each["strict"]) for each in body.pop("tools")] == [("function", "pay", False)]
    settings = {"max_output_tokens": 99, "reasoning": {"effort": "low"}}
    assert body == {"model": "m", "store": False, "include": ["reasoning.encrypted_content"], **settings}


@pytest.mark.parametrize("reasoning", ["low", ["low"], {"effort": "high"}])
def test_reasoning_that_is_no_dict_or_names_another_effort_is_refused(reasoning):
    with pytest.raises(InvalidInputError, match="reasoning_effort"):
        OpenAIResponses("m", reasoning=reasoning, reasoning_effort="low")


def test_azure_client_streams_responses(run):
    with Provider(RESPONSES_STREAM.reply("Done")) as provider:
        client = AsyncAzureOpenAI(azure_endpoint=provider.url.removesuffix("/v1"), api_key="k", api_version="v9")
        assert run(model=OpenAIResponses("prod", client=client, stream=True)).output == "Done"
    [sent] = provider.requests
    assert (sent.path, sent.headers["api-key"], sent.body["model"]) == ("/openai/responses?api-version=v9", "k", "prod")


@pytest.mark.parametrize("token", [{"azure_ad_token_provider": lambda: "hush-entra"}, {"azure_ad_token": "hush-entra"}])
@pytest.mark.parametrize("status", [200, 401])
def test_credentials_from_anywhere_in_an_echoed_request_reach_neither_error_nor_journal(
    api, run, journal, status, token
):
    def echo(request):
        error = fails(status, f"{request.path} {parse_qs(request.path)} {request.headers}")
        return streams(error.body) if api.stream and status == 200 else error

    with Provider(echo) as provider, pytest.raises(ModelError) as error:
        client = AsyncAzureOpenAI(
            azure_endpoint=provider.url,
            api_version="2025-04-01-preview",
            **token,
            default_query={"code": "a/b+c hush=="},
            default_headers={"Cookie": "id=hush-cookie", "X-Gateway": "hush-gateway"},
        )
        kind = OpenAIChat if api.chat else OpenAIResponses
        run(model=kind("m", client=client, stream=api.stream, extra_query={"key": "hush"}))
    for told in (str(error.value), journal.run("r").error):
        assert "hush" not in told
        assert "Bearer [redacted]" in told and "api-version=2025-04-01-preview" in told


@pytest.mark.parametrize(("api", "field"), [(CHAT_STREAM, "stream_options"), (RESPONSES, "include")])
def test_field_that_we_added_is_dropped_once_the_provider_rejects_it(api, run, field):
    rejection = Response({"error": {"message": "Not supported with this model.", "param": field}}, 400)
    with Provider(rejection, api.reply(calls=FIVE), api.reply("Done")) as provider:
        assert run(model=api.model(provider)).output == "Done"
    assert [field in request.body for request in provider.requests] == [True, False, False]


def test_body_that_is_garbled_on_its_way_is_asked_for_again(api, run):
    with Provider(Response(b"no gzip", headers={"Content-Encoding": "gzip"}), api.reply("Done")) as provider:
        assert run(model=api.model(provider)).output == "Done"


def test_rate_limit_and_the_models_own_slip_are_retried(api, run, waits):
    script = fails(429, headers={"Retry-After": 7}), fails(400, code="tool_use_failed"), api.reply("Done")
    with Provider(*script) as provider:
        assert run(model=api.model(provider)).output == "Done"
    assert (len(waits), waits[0]) == (2, 7)


@pytest.mark.parametrize("fault", [fails(429, code="insufficient_quota"), fails(400), fails(200, code=401)])
def test_lasting_fault_fails_at_once_and_the_run_resumes(api, run, fault):
    with Provider(fault, api.reply("Done")) as provider:
        with pytest.raises(ModelError) as error:
            run(model=api.model(provider))
        assert (error.value.transient, len(provider.requests)) == (False, 1)
        assert run(model=api.model(provider)).output == "Done"


@pytest.mark.parametrize(
    "overflow",
    [
        fails(400, code="context_length_exceeded"),
        fails(200, "Your input exceeds the context window of this model."),
        fails(400, "request (5000 tokens) exceeds the available context size (4096 tokens)"),
        fails(500, "Context size has been exceeded."),
        fails(400, "Please reduce the length of the messages or completion."),
        fails(413),
        Response({"object": "error", "message": "too large for model with 32768 maximum context length"}, 400),
        Response({"error": {"message": "Provider returned error", "metadata": {"raw": "prompt is too long"}}}, 400),
        Response([{"error": {"message": "The input token count (9) exceeds the maximum number allowed (8)"}}], 400),
    ],
)
def test_each_providers_words_for_a_full_context_are_known(run, overflow):
    with Provider(overflow) as provider, pytest.raises(ContextOverflowError):
        run(model=CHAT.model(provider))


def test_huge_results_are_abridged_and_a_full_context_does_not_wedge_the_run(api, run):
    @tool(name="pay", side_effect=False)
    def statement() -> str:
        """Read a statement."""
        return "x" * 700_000

    def full_or(reply):
        return lambda sent: fails(400, code="context_length_exceeded") if len(str(sent.body)) > 30_000 else reply

    asks = api.reply(calls=[("a", "{}")], thought="Hm")
    with Provider(asks, full_or(asks), full_or(api.reply("Done"))) as provider:
        result = run(model=api.model(provider), tools=[statement])
    assert (result.output, [len(call.result) for call in result.calls]) == ("Done", [700_000] * 2)
    assert len(provider.requests) == 4
    echoed(provider.requests[-1])


def test_fallback_takes_over_mid_run_and_spares_later_steps_the_wait(run, paid):
    events = []
    with (
        Provider(CHAT.reply(calls=FIVE), streams(chunk(content="Hm"))) as down,
        Provider(RESPONSES.reply(calls=[("call_2", B)]), RESPONSES_STREAM.reply("Done")) as spare,
    ):
        run(model=FallbackModel(CHAT_STREAM.model(down), RESPONSES_STREAM.model(spare)), on_event=events.append)
    assert (paid, shown(events), len(down.requests)) == ([5, 6], "Hm|Hm|Hm|Done", 4)


def test_fallback_names_every_failure_and_returns_to_its_first_model(run):
    with Provider(*[fails(503)] * 3, says("First")) as first, Provider(fails(401), says("Second")) as second:
        model = FallbackModel(CHAT.model(first), CHAT.model(second), cooldown=0)
        with pytest.raises(ModelError, match=r"HTTP 503.*\n.*HTTP 401") as error:
            run(model=model)
        assert (error.value.transient, run(model=model).output) == (True, "First")


def test_fallback_refuses_a_list():
    with pytest.raises(InvalidInputError, match="Each argument"):
        FallbackModel(["a", "b"])


def test_plain_name_means_chat_only_while_a_base_url_is_set(monkeypatch):
    model = FallbackModel("m")
    assert "OpenAIResponses('m')" in repr(model)
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    assert "OpenAIChat('m')" in repr(model)


def test_usage_and_reported_cost_add_up_over_the_run(api, run):
    sent, received = ("prompt", "completion") if api.chat else ("input", "output")
    usage = {f"{sent}_tokens": 9, f"{received}_tokens": 2, f"{sent}_tokens_details": {"cached_tokens": 4}, "cost": 0.1}
    with Provider(api.reply(calls=FIVE, usage=usage), api.reply("Done", usage=usage | {"cost": 0.2})) as provider:
        used = run(model=api.model(provider)).usage
    assert (used.input_tokens, used.output_tokens, used.cached_tokens, str(used.cost)) == (18, 4, 8, "0.3")


def test_local_server_that_borrows_a_name_has_no_price(run):
    with Provider(says("Hi", usage={"prompt_tokens": 9, "completion_tokens": 2})) as provider:
        used = run(model=OpenAIChat("gpt-4o", base_url=provider.url)).usage
    assert (used.total_tokens, used.cost) == (11, None)


@pytest.mark.parametrize("usage", [None, {"total_tokens": 0}, {"completion_tokens": 2}])
def test_token_limit_holds_across_resumes_when_the_provider_does_not_count(api, run, usage):
    run = partial(run, prompt=["word " * 800, Attachment(bytes(100_000), "image/png")])  # About 2,000 tokens.
    with Provider(*[api.reply(calls=FIVE, usage=usage)] * 3, api.reply("Done")) as provider:
        model = api.model(provider)
        with pytest.raises(LimitExceededError, match="max_steps"):
            run(model=model, limits=Limits(max_steps=1))
        for _ in range(2):
            with pytest.raises(LimitExceededError, match=r"max_tokens=5000.*estimate"):
                run(model=model, limits=Limits(max_tokens=5000))
            assert len(provider.requests) == 3
        assert run(model=model, limits=Limits(max_tokens=7000)).usage.input_tokens == 0


@pytest.mark.only_on("sqlite", "postgres")
def test_uncounted_tokens_of_a_sub_agent_count_against_the_root_across_resumes(run):
    with Provider(says("word " * 800)) as provider:
        clerk = Agent(name="clerk", model=CHAT.model(provider))
        boss = ScriptedModel(lambda _: call("clerk", prompt="Write."))
        for _ in range(2):
            with pytest.raises(LimitExceededError, match="'r' reached max_tokens"):
                run(model=boss, tools=[clerk.as_tool()], limits=Limits(max_tokens=1500))
            assert len(provider.requests) == 2


@pytest.mark.parametrize("is_meant", [False, True])
def test_openai_credentials_go_only_to_the_address_that_they_are_for(api, run, monkeypatch, is_meant):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "hush-account")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: hush-gateway")
    with Provider(api.reply("Done")) as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", provider.url + ("/" if is_meant else "/another"))
        run(model=api.model(provider))
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: Bearer hush-gateway")
        run(model=api.model(provider, api_key="own"), run_id="with-key")
    first, second = (request.headers for request in provider.requests)
    assert str(first).count("hush") == 4 * is_meant
    assert is_meant or ("hush" not in str(second) and second["Authorization"] == "Bearer own")


def reported(api, code):
    """An error that comes after HTTP 200."""
    error = {"code": code, "message": "Stopped."}
    answer = {"error": error} if api.chat else responds(status="failed", error=error).body
    if not api.stream:
        return Response(answer)
    return streams(answer if api.chat else {"type": "response.failed", "response": answer})


@pytest.mark.parametrize("code", ["misalignment_policy_violation", "bio_policy", "cyber_policy"])
def test_stop_for_policy_is_neither_retried_nor_passed_to_the_next_model(api, run, paid, code):
    spare = ScriptedModel([call("pay"), "Done"])
    with Provider(fails(403, code=code), reported(api, code)) as provider:
        for _ in range(2):
            with pytest.raises(ModelRefusedError, match=code):
                run(model=FallbackModel(api.model(provider), spare))
    assert (len(provider.requests), paid) == (2, [])


@pytest.mark.parametrize("code", ["credit_balance_exhausted", "project_spend_limit_exceeded", "invalid_image_url"])
def test_lasting_code_is_not_retried_wherever_it_comes(api, run, code):
    with Provider(reported(api, code)) as provider, pytest.raises(ModelError) as error:
        run(model=api.model(provider))
    assert (error.value.transient, len(provider.requests)) == (False, 1)


def test_request_too_large_for_the_rate_limit_is_a_full_context(api, run, waits):
    too_large = fails(429, "Request too large for m on tokens per min (TPM): Limit 9", "rate_limit_exceeded")
    with Provider(too_large) as provider, pytest.raises(ContextOverflowError):
        run(model=api.model(provider))
    assert waits == []


def test_wait_in_milliseconds_is_kept(api, run, waits):
    script = (fails(429, headers={"retry-after-ms": wait, "Retry-After": 9}) for wait in (8250, "soon"))
    with Provider(*script, api.reply("Done")) as provider:
        run(model=api.model(provider))
    assert waits == [8.25, 9]


@pytest.mark.parametrize(
    ("choice", "later"),
    [
        ("required", "auto"),
        ("none", "none"),
        ({"type": "function", "function": {"name": "pay"}}, "auto"),
        ({"type": "allowed_tools", "mode": "required"}, {"type": "allowed_tools", "mode": "auto"}),
    ],
)
def test_only_the_first_reply_is_forced_to_call_a_tool(api, run, choice, later):
    with Provider(api.reply(calls=FIVE), api.reply("Done")) as provider:
        run(model=api.model(provider, tool_choice=choice))
    assert [request.body["tool_choice"] for request in provider.requests] == [choice, later]


def test_reasoning_of_another_organisation_is_left_out_and_new_reasoning_is_kept(run, paid):
    def with_new_key(reply):
        rejection = fails(400, "The encrypted content could not be verified.", "invalid_encrypted_content")
        return lambda request: rejection if "old-key" in str(request.body) else reply

    again, done = RESPONSES.reply(calls=[("call_2", B)], thought="new-key"), RESPONSES.reply("Done")
    with Provider(RESPONSES.reply(calls=FIVE, thought="old-key"), *map(with_new_key, [again, again, done])) as provider:
        assert run(model=RESPONSES.model(provider, retry=Retry(attempts=1))).output == "Done"
    assert (paid, len(provider.requests)) == ([5, 6], 4) and "new-key" in str(provider.requests[-1].body)


@pytest.mark.parametrize("code", ["invalid_image_url", "failed_to_download_image"])
def test_image_that_has_expired_by_an_error_inside_a_reply_does_not_block_its_thread(api, run, code):
    def expired(request):
        return reported(api, code) if "a.png" in json.dumps(request.body) else api.reply("Done")

    with Provider(api.reply("Seen"), expired) as provider:
        run = partial(run, model=api.model(provider), thread_id="t")
        run(prompt=["Look.", ImageUrl("http://127.0.0.1/a.png")])
        assert [run(run_id=run_id).output for run_id in "ab"] == ["Done", "Done"]
    assert len(provider.requests) == 4


@pytest.mark.parametrize(
    ("field", "name", "wants", "requests"),
    [
        ("thought_signature", "gemini-3-pro", True, 1),
        ("thought_signature", "alias", True, 2),
        ("thought_signature", "gemini-2.5-pro", False, 1),
        ("reasoning_content", "deepseek-v4", True, 1),
        ("reasoning_content", "alias", True, 2),
        ("reasoning_content", "deepseek-hosted-elsewhere", False, 2),
    ],
)
def test_another_models_call_gets_the_placeholder_that_the_provider_wants(run, field, name, wants, requests):
    def strict(request):
        return says("Done") if (field in str(request.body)) == wants else fails(400, f"Mind the {field} field.")

    with Provider(CHAT.reply(calls=FIVE, thought="Hm"), fails(401)) as first, Provider(strict) as second:
        assert run(model=FallbackModel(CHAT.model(first), OpenAIChat(name, base_url=second.url))).output == "Done"
    assert len(second.requests) == requests and "Hm" not in str(second.requests[-1].body)


@pytest.mark.parametrize("first", [Limits(max_steps=2), Limits(max_steps=2, max_tokens=2500)])
def test_token_limit_holds_across_resumes_for_a_model_of_ones_own_that_reports_no_usage(run, first):
    class Own:
        asked = 0

        async def complete(self, request):
            self.asked += 1
            return Reply(calls=[ToolCall("pay", {"amount": self.asked})])

    model = Own()
    run = partial(run, model=model, prompt="word " * 800)  # About 1,000 tokens.
    with pytest.raises(LimitExceededError, match="max_steps"):
        run(limits=first)
    for _ in range(2):
        with pytest.raises(LimitExceededError, match=r"max_tokens=2500.*estimate"):
            run(limits=Limits(max_tokens=2500))
        assert model.asked == 3
