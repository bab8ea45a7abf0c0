"""Making one request to a model of Pydantic AI, through `pydantic_ai.direct`."""

import inspect
import re
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any

import anyio
import anyio.to_thread
import httpx2
from openai import AsyncOpenAI
from pydantic_ai import direct
from pydantic_ai.exceptions import UserError
from pydantic_ai.messages import ModelResponse, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.providers import Provider, infer_provider, infer_provider_class
from pydantic_ai.tools import ToolDefinition

from durable_agent import credentials
from durable_agent.errors import ModelError
from durable_agent.models.attempts import address_of, maker_of
from durable_agent.models.endpoint import is_openai, withheld_headers
from durable_agent.models.pools import NO_KEEP_ALIVE, Pool
from durable_agent.models.protocol import ModelRequest, Reply
from durable_agent.models.pydantic_ai import boto, failures, history
from durable_agent.models.streams import Say
from durable_agent.records import Usage


class Link:
    """A model of Pydantic AI, set up for use on one event loop."""

    def __init__(self, given: Model | str, pool: Pool) -> None:
        self._model = inner = _named(given, pool) if isinstance(given, str) else given
        while isinstance(inner, WrapperModel):
            inner = inner.wrapped
        self._url = inner.base_url or ""
        self.address = address_of(self._url) or inner.system
        # Bedrock is a router too, with names such as "eu.anthropic.claude-sonnet-5-5".
        makers = re.findall(r"[a-z]+(?=\.[a-z])", inner.model_name) if inner.system == "bedrock" else []
        self._origin = f"{self.address} {type(inner).__name__}{maker_of(inner.model_name)}{''.join(makers[-1:])}"
        self._client = inner.provider and inner.provider.client
        self._fits_ids = not isinstance(inner, FallbackModel) and bool(inner.profile.get("tool_call_id_length"))
        self._own_settings: dict[str, Any] = dict(self._model.settings or {})
        headers = self._own_settings.get("extra_headers") or {}

        settings: dict[str, Any] = {"max_retries": 0}
        if isinstance(given, str):
            settings["cache"] = True  # Claude caches only on request, and each step sends the whole history again.
            if isinstance(self._client, AsyncOpenAI):
                settings["extra_headers"] = withheld_headers(self._url, self._client.api_key)
        elif self._client and not boto.is_client(self._client):
            settings["extra_headers"] = NO_KEEP_ALIVE | headers
        self._settings = {name: value for name, value in settings.items() if name not in inner.unsupported_settings}
        if boto.is_client(self._client):
            boto.watch(self._client)

        keys = [getattr(self._client, name, None) for name in ("api_key", "auth_token")]
        keys.append(inner.provider and inner.provider.credential_from_env())
        self._secrets = [key for key in keys if isinstance(key, str)]
        for key in self._secrets:
            credentials.remember(key)
        self._secrets += credentials.in_request(headers.items())

    async def ask(self, request: ModelRequest, say: Say) -> Reply:
        """Make one attempt, and return a whole reply or raise a `Fault`."""
        with boto.single_attempt() as signed:
            try:
                response = await self._respond_once_open(request, say)
                failures.check_whole(response)
                reply = history.reply_of(response, self._origin)
            except ModelError:
                raise
            except Exception as error:
                fault = failures.fault_of(error)
                fault.secrets = [*self._secrets, *signed, *failures.credentials_behind(error)]
                raise fault from None
        used = response.usage
        usage = Usage(used.input_tokens, used.output_tokens, used.cache_read_tokens, await self._cost(response))
        return replace(reply, usage=usage, model=response.model_name)

    async def _respond_once_open(self, request: ModelRequest, say: Say) -> ModelResponse:
        try:
            return await self._respond(request, say)
        except Exception as error:
            if not failures.is_closed(error):
                raise
        # The end of a user's `async with model` closes its client. Entering the model again makes a new client, and
        # asking again is safe because nothing was sent.
        async with self._model:
            return await self._respond(request, say)

    async def _respond(self, request: ModelRequest, say: Say) -> ModelResponse:
        # A strict schema would make every optional parameter required.
        tools = [
            ToolDefinition(
                name=tool["name"],
                description=tool.get("description"),
                parameters_json_schema=tool["parameters"],
                strict=False,
            )
            for tool in request.tools
        ]
        parameters = ModelRequestParameters(function_tools=tools)
        messages = history.messages_of(request.messages, self._origin, self._model)
        # Preparing costs a third of a long run's step, and the engine's histories need it only for Mistral's ids.
        if self._fits_ids:
            messages = self._model.prepare_messages(messages, parameters)
        keywords: dict[str, Any] = {
            "model_settings": self._settings_of(request),
            "model_request_parameters": parameters,
        }
        if not request.stream:
            return await direct.model_request(self._model, messages, **keywords)
        async with direct.model_request_stream(self._model, messages, **keywords) as stream:
            async for event in stream:
                if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                    say(event.part.content)
                elif isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                    say(event.delta.content_delta)
        response = stream.get()
        # For OpenAI's APIs, Pydantic AI makes up a reason when the stream ends without one.
        told = (response.provider_details or {}).keys() & {"finish_reason", "refusal"}
        if self._client and not (told if isinstance(self._client, AsyncOpenAI) else response.finish_reason):
            return replace(response, state="incomplete")
        return response

    def _settings_of(self, request: ModelRequest) -> dict[str, Any]:
        choice = self._own_settings.get("tool_choice")
        is_forced = choice == "required" or (isinstance(choice, list) and choice)
        # A call is forced only in a run's first reply, since a model that must always call a tool can never answer.
        return self._settings | ({"tool_choice": "auto"} if is_forced and (request.step or not request.tools) else {})

    async def _cost(self, response: ModelResponse) -> Decimal | None:
        if response.usage.cost is not None or not response.usage.input_tokens:
            return response.usage.cost
        if response.provider_name == "openai" and not is_openai(self._url):
            # Any server can imitate OpenAI and borrow a model's name, so only its address may give it a price.
            if not self._url.startswith("https://"):
                return None
            response = replace(response, provider_name=None)
        try:
            # Loading the price list would stall the loop. The limiter is new, since the application's may be used up.
            return (await anyio.to_thread.run_sync(response.cost, limiter=anyio.CapacityLimiter(1))).total_price
        except (LookupError, ValueError):
            return None


def _named(name: str, pool: Pool) -> Model:
    try:
        return infer_model(name, partial(_provider, pool))
    except (UserError, ValueError) as error:
        problem = credentials.redact(str(error))
    raise ModelError(
        f"Model {name!r} cannot be used: {problem.rstrip('.')}. "
        "If the name is one of a local server, set OPENAI_BASE_URL."
    )


def _provider(pool: Pool, name: str) -> Provider[Any]:
    kind: Any = infer_provider_class(name)
    takes_pool = not name.startswith("gateway/") and "http_client" in inspect.signature(kind).parameters
    # Older versions of the OpenAI SDK, which makes the pool, are built on another HTTP library than Pydantic AI.
    is_pooled = takes_pool and isinstance(pool.http(), httpx2.AsyncClient)
    provider: Provider[Any] = kind(http_client=pool.http()) if is_pooled else infer_provider(name)
    return provider
