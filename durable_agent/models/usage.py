"""Reading the tokens that a reply used from either of OpenAI's APIs, and working out their cost."""

from dataclasses import replace
from decimal import Decimal
from typing import Any

import anyio
import anyio.to_thread

from durable_agent import clock
from durable_agent.checks import is_count, is_number
from durable_agent.records import Usage


async def usage_of(answer: dict[str, Any], url: str, name: str) -> Usage | None:
    """Return the tokens and cost of an answer, or None if it reports no usage.

    `url` is where the answer came from, and `name` is the model that was asked for.
    """
    told = answer.get("usage")
    if not isinstance(told, dict):
        return None
    details = _part(told, "prompt_tokens_details") or _part(told, "input_tokens_details")
    sent = _count(told, "prompt_tokens", "input_tokens")
    received = _count(told, "completion_tokens", "output_tokens")
    if sent:  # Gemini and xAI bill reasoning as output, yet count it only in the total.
        received = max(received, _count(told, "total_tokens") - sent)
    cached = _count(details, "cached_tokens") or _count(
        told, "prompt_cache_hit_tokens", "cached_tokens", "num_cached_tokens"
    )
    usage = Usage(sent, received, min(cached, sent), _reported_cost(told))
    # A price is looked up by address, since any server can borrow a model's name. No listed address is plain http.
    if usage.cost is not None or not sent or not url.startswith("https://"):
        return usage
    # Loading the price list would stall the loop. The limiter is a new one, since the application's may be used up.
    limiter = anyio.CapacityLimiter(1)
    cost = await anyio.to_thread.run_sync(_listed_cost, usage, details, answer, url, name, limiter=limiter)
    return replace(usage, cost=cost)


def _reported_cost(told: dict[str, Any]) -> Decimal | None:
    amounts = [_part(told, "cost").get("total_cost", told.get("cost"))]
    if told.get("is_byok"):  # OpenRouter's figure is then only its own fee.
        amounts.append(_part(told, "cost_details").get("upstream_inference_cost"))
    return sum((Decimal(str(amount)) for amount in amounts), Decimal()) if all(map(is_number, amounts)) else None


def _listed_cost(usage: Usage, details: dict[str, Any], answer: dict[str, Any], url: str, name: str) -> Decimal | None:
    import genai_prices

    counts = {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cache_read_tokens": usage.cached_tokens,
        "cache_write_tokens": min(_count(details, "cache_write_tokens"), usage.input_tokens - usage.cached_tokens),
        "input_audio_tokens": _count(details, "audio_tokens"),
    }
    tier = answer.get("service_tier")
    try:
        return genai_prices.calc_price(
            genai_prices.Usage(**{unit: count for unit, count in counts.items() if count}),
            str(answer.get("model") or name),  # On Azure, the name that was asked for is only that of a deployment.
            provider_api_url=url,
            genai_request_timestamp=clock.now(),
            price_context={"service_tier": tier} if isinstance(tier, str) else None,
        ).total_price
    except (LookupError, ValueError):
        return None


def _part(source: dict[str, Any], name: str) -> dict[str, Any]:
    part = source.get(name)
    return part if isinstance(part, dict) else {}


def _count(source: dict[str, Any], *names: str) -> int:
    return next((source[name] for name in names if is_count(source.get(name))), 0)
