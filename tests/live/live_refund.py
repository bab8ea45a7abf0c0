"""The refund agent against the real model at OPENAI_BASE_URL. Only `make test-live` collects this file."""

import os
import sys
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import pytest
from openai import OpenAI

from durable_agent import (
    Journal,
    LimitExceededError,
    Limits,
    ModelError,
    OpenAIChat,
    OpenAIResponses,
    PermanentError,
    PydanticAIModel,
    SideEffectRetryBlockedError,
    run_durable_sync,
    tool,
)

# The process that is killed has no pytest to do this.
sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from world import BY_ORDER, Gateway, crash, die

APIS = {"chat": OpenAIChat, "responses": OpenAIResponses}
MESSAGES = pytest.mark.skipif(
    not os.getenv("LIVE_MESSAGES"), reason="LIVE_MESSAGES=1 says that the server also speaks Anthropic's API"
)
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def offered():
    if not os.getenv("OPENAI_BASE_URL"):
        pytest.exit("Set OPENAI_BASE_URL to the server to test, such as http://localhost:8080/v1.", 2)
    with OpenAI(api_key=os.getenv("OPENAI_API_KEY") or "none") as client:
        return [] if os.getenv("LIVE_MODEL") else client.models.list().data


@pytest.fixture(scope="module")
def name(offered):
    if not os.getenv("LIVE_MODEL") and len(offered) != 1:
        pytest.exit(f"The server offers {len(offered)} models. Set LIVE_MODEL to the name of one.", 2)
    return os.getenv("LIVE_MODEL") or offered[0].id


def model(api, name, **settings):
    # Small local models stay on track only when greedy, and hosted reasoning models refuse a temperature.
    greedy = {"temperature": 0} if os.environ["OPENAI_BASE_URL"].startswith("http://") else {}
    return APIS[api](name, **greedy, **settings) if api in APIS else adapted(api, name, **greedy, **settings)


def adapted(api, name, stream, **settings):
    """Through Pydantic AI: its class for Chat Completions, or for Anthropic's Messages at the same server."""
    url, key = os.environ["OPENAI_BASE_URL"].rstrip("/"), os.getenv("OPENAI_API_KEY") or "none"
    if api == "adapter":
        from pydantic_ai.models.openai import OpenAIChatModel as kind
        from pydantic_ai.providers.openai import OpenAIProvider

        provider = OpenAIProvider(base_url=url, api_key=key)
    else:
        from pydantic_ai.models.anthropic import AnthropicModel as kind
        from pydantic_ai.providers.anthropic import AnthropicProvider

        provider = AnthropicProvider(base_url=url.removesuffix("/v1"), api_key=key)
        settings["extra_headers"] = {"anthropic-version": "2023-06-01"}  # Later versions take no temperature.
    return PydanticAIModel(kind(name, provider=provider, settings={"max_tokens": 1024} | settings), stream=stream)


def refund_run(folder, model, then=lambda: None, **settings):
    gateway = Gateway(Path(folder, "ledger"))

    @tool(**BY_ORDER)
    def process_refund(order_id: str, amount: float) -> dict:
        """Refund an order."""
        if order_id != "ORD-7788":
            raise PermanentError("There is no such order.")
        gateway.post(order_id, amount, None)
        then()
        # No receipt: a small model takes its id for the next order to refund.
        return {"order_id": order_id, "amount": amount, "status": "refunded"}

    settings |= {"journal": Path(folder, "runs.db"), "model": model, "tools": [process_refund]}
    return run_durable_sync(run_id="refund", prompt="Refund $49.99 on order ORD-7788.", **settings)


def paid(folder):
    return [(entry["order_id"], Decimal(entry["amount"])) for entry in Gateway(Path(folder, "ledger")).ledger]


def killed_after_paying(folder, api, name, stream):
    refund_run(folder, model(api, name, stream=stream == "True"), then=die)


@pytest.mark.parametrize(
    ("first", "second", "stream"),
    [
        ("chat", "chat", False),
        ("responses", "responses", False),
        ("chat", "responses", True),
        ("responses", "chat", True),
        ("adapter", "adapter", False),
        pytest.param("messages", "messages", True, marks=MESSAGES),
    ],
)
def test_refund_that_is_killed_and_resumed_is_paid_once(tmp_path, monkeypatch, name, first, second, stream):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    crash(killed_after_paying, tmp_path, first, name, stream, seconds=600)
    resumed, events = model(second, name, stream=stream), []
    with pytest.raises(SideEffectRetryBlockedError) as blocked:
        refund_run(tmp_path, resumed)
    with Journal(tmp_path / "runs.db") as journal:
        journal.resolve(blocked.value.pending[0].id, "done", result="Refunded as RF-1")

    result = refund_run(tmp_path, resumed, on_event=events.append)
    deltas = [event.text for event in events if event.type == "text-delta"]
    print(f"\n{first} then {second}: {result.output!r}, {len(deltas)} deltas, {result.usage}")
    assert paid(tmp_path) == [("ORD-7788", Decimal("49.99"))]
    assert result.output.strip() and result.usage.input_tokens and result.usage.output_tokens
    assert (len(deltas) > 1 and "".join(deltas).endswith(result.output)) if stream else not deltas


def test_model_that_asks_again_and_again_is_paid_once(tmp_path, name):
    if not os.getenv("LIVE_BARE_RESULTS"):
        pytest.skip("LIVE_BARE_RESULTS=1 says that the server's chat template has the argument bare_results")
    forgetful = model("chat", name, extra_body={"chat_template_kwargs": {"bare_results": True}})
    with suppress(LimitExceededError):
        refund_run(tmp_path, forgetful, limits=Limits(max_steps=4))
    with Journal(tmp_path / "runs.db") as journal:
        asked = [entry for entry in journal.timeline("refund") if entry.tool and "ORD-7788" in str(entry.args)]
    print(f"\nasked {len(asked)} times, ledger {paid(tmp_path)}")
    assert len(asked) >= 3
    assert paid(tmp_path) == [("ORD-7788", Decimal("49.99"))]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", [*APIS, "adapter", pytest.param("messages", marks=MESSAGES)])
def test_reply_that_is_cut_off_is_not_the_answer(journal, name, api, stream):
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
    short = model(api, name, stream=stream, **{"max_completion_tokens" if api in APIS else "max_tokens": 16})
    with pytest.raises(ModelError, match="cut off"):
        run_durable_sync(run_id="r", journal=journal, model=short, history=history, prompt="Count from 1 to 100.")
