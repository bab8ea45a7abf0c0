"""Prices. They depend on a hosted address, to which a test sends nothing, so these read an answer directly."""

from decimal import Decimal

import pytest

from durable_agent.models.usage import usage_of

pytestmark = pytest.mark.anyio

OPENAI = "https://api.openai.com/v1"
MODEL = "gpt-4o-2024-08-06"  # $2.50 a million tokens in, $1.25 if cached, $10 out.
TOKENS = {"prompt_tokens": 1000, "completion_tokens": 100}


@pytest.mark.parametrize(
    ("url", "model", "usage", "cost"),
    [
        (OPENAI, MODEL, TOKENS, "0.0035"),
        (OPENAI, MODEL, TOKENS | {"prompt_tokens_details": {"cached_tokens": 400}}, "0.003"),
        (OPENAI, MODEL, TOKENS | {"total_tokens": 1200}, "0.0045"),
        ("https://shop.openai.azure.com/openai/v1", MODEL, TOKENS, "0.0035"),
        (OPENAI, MODEL, TOKENS | {"cost": 0}, "0"),
        (OPENAI, MODEL, {"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}, "2.1"),
        (OPENAI, "not-a-model", TOKENS, None),
        (OPENAI, MODEL, {}, None),
        ("https://llm.example.com/v1", MODEL, TOKENS, None),
    ],
)
async def test_cost_is_the_reported_one_or_the_list_price_at_that_address_or_unknown(url, model, usage, cost):
    used = await usage_of({"model": model, "usage": usage}, url, "my-deployment")
    assert used.cost == (cost and Decimal(cost))
