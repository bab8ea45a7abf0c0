"""What every model behind the OpenAI SDK shares: its settings, the request and the retries."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from durable_agent.errors import InvalidInputError, ModelError
from durable_agent.models import faults
from durable_agent.models.endpoint import Endpoint, provider_of, redact
from durable_agent.models.protocol import ModelRequest, Reply
from durable_agent.text import printable, shorten, to_json
from durable_agent.tools import retry as retrying
from durable_agent.tools.options import is_number, require
from durable_agent.tools.retry import Retry

if TYPE_CHECKING:
    from openai import AsyncOpenAI

log = logging.getLogger(__name__)

_DEFAULT_RETRY = Retry()
_NOT_SETTINGS = {
    "model": "the model's name is the first argument",
    "messages": "pass prompt and instructions to the run",
    "tools": "pass tools to the run",
    "max_retries": "pass retry=Retry(attempts=...)",
    "default_headers": "pass extra_headers",
    "http_client": "pass client=AsyncOpenAI(http_client=...)",
}


class RemoteModel(ABC):
    """A subclass speaks one API: it names the path, writes the body and reads the reply."""

    _path: ClassVar[str]

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: "AsyncOpenAI | None" = None,
        retry: Retry = _DEFAULT_RETRY,
        **settings: Any,
    ) -> None:
        require(isinstance(name, str) and name.strip(), "The model's name", "text such as 'gpt-5'", name)
        require(isinstance(retry, Retry), "retry", "a Retry, such as Retry(attempts=5)", retry)
        self.name = name.strip()
        self.retry = retry
        self._endpoint = Endpoint(base_url, api_key, client)
        self._options, self._settings = _split(settings)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    async def complete(self, request: ModelRequest) -> Reply:
        client = await self._endpoint.client()
        provider = provider_of(client)
        # An API's reasoning fields mean nothing to the same provider's other API.
        origin = provider + self._path
        body = {"model": self.name, **self._body(request, origin)}
        attempt = 0
        while True:
            attempt += 1
            try:
                return await self._attempt(client, body, origin)
            except faults.Fault as fault:
                detail = shorten(redact(fault.detail, client, self._options.get("headers", {})), 1000).rstrip(". ")
                story = f"Model {self.name!r} at {provider} {fault.what}" + (f": {detail}." if detail else ".")
                story = printable(f"{story} {fault.remedy}".rstrip())
                if fault.transient and fault.retry_after:
                    story += f" It asks for a wait of {fault.retry_after:.0f} s."
                delay = self.retry.delay(attempt, fault.retry_after) if fault.transient else None
            # Outside the handler, so that the SDK's exception, which is not redacted, is in no traceback.
            if delay is None:
                raise ModelError(story + (f" Gave up after {attempt} attempts." if attempt > 1 else ""))
            log.info("%s Trying again in %.1f s.", story, delay)
            await retrying.back_off(delay)

    async def _attempt(self, client: "AsyncOpenAI", body: dict[str, Any], origin: str) -> Reply:
        try:
            # create() would walk the whole history to transform it, and build models of the reply.
            raw = await client.post(self._path, cast_to=bytes, body=body, options=self._options)
        except Exception as error:
            raise faults.raised(error) from error
        try:
            answer = json.loads(raw)
        except (ValueError, RecursionError) as error:
            raise faults.unreadable(f"it is not JSON: {raw.decode(errors='replace')}") from error
        try:
            if answer.get("error"):
                raise faults.reported(answer["error"])
            return self._read(answer, origin)
        except (AttributeError, LookupError, TypeError) as error:
            raise faults.unreadable(f"it has an unexpected shape: {answer}") from error

    @abstractmethod
    def _body(self, request: ModelRequest, origin: str) -> dict[str, Any]:
        """The request's JSON, settings included. Only natives tagged with `origin` go in it."""

    @abstractmethod
    def _read(self, answer: dict[str, Any], origin: str) -> Reply:
        """A whole reply, its native tagged with `origin`; or raise a `Fault`."""


def _split(settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Separate the SDK's request options from the fields of the body."""
    # Without this the SDK may also consider OPENAI_ADMIN_KEY.
    options: dict[str, Any] = {"security": {"bearer_auth": True}}
    for setting, option in (("extra_headers", "headers"), ("extra_query", "params"), ("extra_body", "body")):
        if (value := settings.pop(setting, None)) is not None:
            if not isinstance(value, Mapping):
                raise InvalidInputError(f"{setting} must be a dict; got {type(value).__name__}.")
            options[option] = dict(value)
    if "timeout" in settings:
        timeout = options["timeout"] = settings.pop("timeout")
        valid = timeout is None or hasattr(timeout, "connect") or (is_number(timeout) and timeout > 0)
        require(valid, "timeout", "more than 0 seconds, an openai.Timeout or None", timeout)

    fields = {name: value for name, value in settings.items() if value is not None} | options.pop("body", {})
    require(not fields.pop("stream", False), "stream", "False, since replies are read whole", True)
    require(fields.get("n", 1) == 1, "n", "1, since a run follows one reply", fields.get("n"))
    for name, value in fields.items():
        if name in _NOT_SETTINGS:
            raise InvalidInputError(f"{name} is not a model setting: {_NOT_SETTINGS[name]}.")
        try:
            to_json(value)
        except (TypeError, ValueError) as error:
            raise InvalidInputError(f"The model setting {name} must be a JSON value: {error}.") from None
    return options, fields
