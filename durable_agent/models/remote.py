"""What every model behind the OpenAI SDK shares: its settings, the request and the retries."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from durable_agent.checks import is_number, require
from durable_agent.errors import InvalidInputError
from durable_agent.logs import logger
from durable_agent.models import faults, streams
from durable_agent.models.endpoint import Endpoint, provider_of, redact
from durable_agent.models.protocol import ModelRequest, Reply, ToolCall
from durable_agent.models.sizes import uncounted_tokens
from durable_agent.models.usage import usage_of
from durable_agent.records import Usage
from durable_agent.text import printable, shorten, to_json
from durable_agent.tools import retry as retrying
from durable_agent.tools.retry import Retry

if TYPE_CHECKING:
    from openai import AsyncOpenAI

log = logger(__name__)

_DEFAULT_RETRY = Retry()
# OpenAI rejects these in a request without tools.
_ONLY_WITH_TOOLS = ("tool_choice", "parallel_tool_calls")
_NOT_SETTINGS = {
    "model": "the model's name is the first argument",
    "messages": "pass prompt and instructions to the run",
    "input": "pass prompt to the run",
    "instructions": "pass instructions to the run",
    "previous_response_id": "the journal holds the history, so pass thread_id to the run",
    "conversation": "the journal holds the history, so pass thread_id to the run",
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
        stream: bool = False,
        retry: Retry = _DEFAULT_RETRY,
        **settings: Any,
    ) -> None:
        require(isinstance(name, str) and name.strip(), "The model's name", "text such as 'gpt-5'", name)
        require(isinstance(retry, Retry), "retry", "a Retry, such as Retry(attempts=5)", retry)
        require(isinstance(stream, bool), "stream", "True or False", stream)
        self.name = name.strip()
        self.stream = stream
        self.retry = retry
        self._endpoint = Endpoint(base_url, api_key, client)
        self._options, fields = _split(settings)
        self._settings = self._named(fields)
        self._unwelcome: set[str] = set()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    async def complete(self, request: ModelRequest) -> Reply:
        client = await self._endpoint.client()
        provider = provider_of(client)
        # Reasoning fields mean nothing to the provider's other API, or to another maker's model behind one router.
        origin = provider + self._path + (f"#{self.name.partition('/')[0]}" if "/" in self.name else "")
        streamed = self.stream or request.stream
        settings = {name: value for name, value in self._settings.items() if _applies(name, request, streamed)}
        body = {"model": self.name, **settings, **self._body(request, origin), **({"stream": True} if streamed else {})}
        attempt = 0
        while True:
            attempt += 1
            wishes = {name: value for name, value in self._wishes(streamed).items() if name not in self._unwelcome}
            try:
                return await self._attempt(client, wishes | body, origin, request)
            except faults.Fault as fault:
                if request.sink:
                    request.sink.discard()
                unwelcome = {name for name in wishes if name not in body and fault.objects_to(name)}
                self._unwelcome |= unwelcome
                kind, transient = fault.kind, fault.transient or bool(unwelcome)
                detail = shorten(redact(fault.detail, client, fault.request), 1000).rstrip(". ")
                story = f"Model {self.name!r} at {provider} {fault.what}" + (f": {detail}." if detail else ".")
                story = printable(f"{story} {fault.remedy}".rstrip())
                if wait := fault.retry_after if fault.transient else None:
                    story += f" It asks for a wait of {wait:.0f} s."
                delay = self.retry.delay(attempt, fault.retry_after) if transient else None
            # Outside the handler, so that the SDK's exception, which is not redacted, is in no traceback.
            if delay is None:
                raise kind(story + (f" Gave up after {attempt} attempts." if attempt > 1 else ""), transient, wait)
            log.info("%s Trying again in %.1f s.", story, delay)
            await retrying.back_off(delay)

    async def _attempt(self, client: "AsyncOpenAI", body: dict[str, Any], origin: str, request: ModelRequest) -> Reply:
        from openai import APIError, AsyncStream

        said = False

        def say(text: str) -> None:
            nonlocal said
            if text and isinstance(text, str) and request.sink:
                said = True
                request.sink.text(text)

        sent = None
        try:
            # create() would walk the whole history to transform it, and build models of the reply.
            # Only as a stream does the SDK hand over the response itself, and with it the request that was sent.
            async with await client.post(
                self._path, cast_to=object, body=body, options=self._options, stream=True, stream_cls=AsyncStream[Any]
            ) as stream:
                sent = stream.response.request
                if "stream" in body:
                    answer = await streams.read(stream.response, self._assembly(say))
                else:
                    answer = streams.decode(await stream.response.aread())
            with faults.shape_of(answer):
                if answer.get("error") or answer.get("object") == "error":
                    raise faults.reported(answer.get("error") or answer)
                reply = self._read(answer, origin)
        except Exception as error:
            fault = error if isinstance(error, faults.Fault) else faults.raised(error)
            fault.request = error.request if isinstance(error, APIError) else sent
            raise fault from None
        if "stream" in body and not said:  # The server answered all at once.
            say(reply.text or "")
        url = f"{client.base_url.scheme}://{provider_of(client)}"
        usage = await usage_of(answer, url, self.name)
        return replace(reply, usage=usage, estimated_tokens=uncounted_tokens(request, reply, usage or Usage()))

    def _named(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The user's settings as this API has them."""
        return settings

    @abstractmethod
    def _wishes(self, streamed: bool) -> dict[str, Any]:
        """Fields that a request can do without. One that the provider rejects is not sent again."""

    @abstractmethod
    def _body(self, request: ModelRequest, origin: str) -> dict[str, Any]:
        """The history and the tools. Only natives tagged with `origin` go in it."""

    @abstractmethod
    def _assembly(self, say: streams.Say) -> streams.Assembly:
        """Something that makes an answer of one stream, and tells `say` its text on the way."""

    @abstractmethod
    def _read(self, answer: dict[str, Any], origin: str) -> Reply:
        """A whole reply, its native tagged with `origin`; or raise a `Fault`."""


def call_of(function: dict[str, Any], call_id: Any) -> ToolCall:
    name = function.get("name")
    if not name or not isinstance(name, str):
        raise faults.unreadable("one of its calls names no tool")
    return ToolCall(name, function.get("arguments"), None if call_id is None else str(call_id))


def short_id(call_id: str, longest: int | None) -> str:
    """The id, or a constant stand-in if it is too long. With no `longest`, only nine letters and digits will do."""
    fits = len(call_id) <= longest if longest else len(call_id) == 9 and call_id.isascii() and call_id.isalnum()
    return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _applies(setting: str, request: ModelRequest, streamed: bool) -> bool:
    return bool(request.tools) if setting in _ONLY_WITH_TOOLS else streamed or setting != "stream_options"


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
    require("stream" not in fields, "stream", "a keyword of the model, not part of extra_body", fields.get("stream"))
    require(not fields.get("background"), "background", "False, since a run waits for its reply", True)
    require(fields.get("n", 1) == 1, "n", "1, since a run follows one reply", fields.get("n"))
    for name, value in fields.items():
        if name in _NOT_SETTINGS:
            raise InvalidInputError(f"{name} is not a model setting: {_NOT_SETTINGS[name]}.")
        try:
            to_json(value)
        except (TypeError, ValueError) as error:
            raise InvalidInputError(f"The model setting {name} must be a JSON value: {error}.") from None
    return options, fields
