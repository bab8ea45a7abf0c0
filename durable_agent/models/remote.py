"""The base of the models on the OpenAI SDK, which checks their settings and sends their requests."""

import hashlib
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from durable_agent.checks import is_number, require
from durable_agent.errors import InvalidInputError
from durable_agent.models import faults, streams
from durable_agent.models.attempts import DEFAULT_RETRY, ProviderModel, Route, address_of, credentials_in, maker_of
from durable_agent.models.endpoint import Endpoint
from durable_agent.models.protocol import ModelRequest, Reply, ToolCall
from durable_agent.models.usage import usage_of
from durable_agent.text import to_json
from durable_agent.tools.retry import Retry

if TYPE_CHECKING:
    from openai import AsyncOpenAI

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


class RemoteModel(ProviderModel["AsyncOpenAI"]):
    """A model on the OpenAI SDK. A subclass implements one API: its path, its request body and its reply."""

    _path: ClassVar[str]

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: "AsyncOpenAI | None" = None,
        stream: bool = False,
        retry: Retry = DEFAULT_RETRY,
        **settings: Any,
    ) -> None:
        super().__init__(name, stream, retry)
        self._endpoint = Endpoint(base_url, api_key, client)
        self._options, fields = _split(settings)
        self._settings = self._named(fields)
        self._objected: set[str] = set()
        """The fields that are added or left out by a guess, and about which the provider has complained."""

    async def _route(self) -> Route["AsyncOpenAI"]:
        client = await self._endpoint.client()
        return Route(client, address_of(client.base_url))

    async def _attempt(self, route: Route["AsyncOpenAI"], request: ModelRequest, say: streams.Say) -> Reply:
        from openai import APIError, AsyncStream

        client, heeded = route.client, self._objected
        # The origin includes the path, since reasoning from one API means nothing to the other.
        origin = route.address + self._path + maker_of(self.name)
        body = {name: value for name, value in self._wishes(request.stream).items() if name not in self._objected}
        body |= {"model": self.name, **_applying(self._settings, request), **self._body(request, origin)}
        if request.stream:
            body["stream"] = True
        sent = None
        try:
            # This uses post() because create() would walk the whole history to transform it, and build models of the
            # reply. It always asks for a stream object, since only then does the SDK hand over the response itself, and
            # with it the request that was sent.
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
            fault.secrets = [client.api_key, client.base_url.password]
            fault.secrets += credentials_in(error.request if isinstance(error, APIError) else sent)
            fault.heeded = heeded
            raise fault from None
        usage = await usage_of(answer, f"{client.base_url.scheme}://{route.address}", self.name)
        return replace(reply, usage=usage, model=answer.get("model"))

    def _adapt(self, fault: faults.Fault) -> bool:
        # Concurrent requests get the same complaint, and each must be sent again. So a complaint counts as new if this
        # request was built without knowing of it.
        new = self._objections(fault) - fault.heeded
        self._objected = self._objected | new
        return bool(new)

    def _objections(self, fault: faults.Fault) -> set[str]:
        """Return the guessed fields that this fault complains about."""
        return {name for name in self._wishes(True) if name not in self._settings and fault.objects_to(name)}

    def _named(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the user's settings under the names that this API has for them."""
        return settings

    @abstractmethod
    def _wishes(self, streamed: bool) -> dict[str, Any]:
        """Return the optional fields to add to a request. One that the provider rejects is not sent again."""

    @abstractmethod
    def _body(self, request: ModelRequest, origin: str) -> dict[str, Any]:
        """Return the request's history and tools in this API's form, with only the natives of this `origin`."""

    @abstractmethod
    def _assembly(self, say: streams.Say) -> streams.Assembly:
        """Return an `Assembly` for one stream, which passes the text to `say` as it comes."""

    @abstractmethod
    def _read(self, answer: dict[str, Any], origin: str) -> Reply:
        """Return the reply in a provider's answer, with its native tagged with `origin`, or raise a `Fault`."""


def call_of(function: dict[str, Any], call_id: Any) -> ToolCall:
    name = function.get("name")
    if not name or not isinstance(name, str):
        raise faults.unreadable("one of its calls names no tool")
    return ToolCall(name, function.get("arguments"), None if call_id is None else str(call_id))


def short_id(call_id: str, longest: int | None) -> str:
    """Return the id if it has at most `longest` characters, or else a short hash of it.

    With `longest` None, Mistral's rule applies: the id must be exactly nine letters and digits.
    """
    fits = len(call_id) <= longest if longest else len(call_id) == 9 and call_id.isascii() and call_id.isalnum()
    return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _applying(settings: dict[str, Any], request: ModelRequest) -> dict[str, Any]:
    """Return those of the user's settings that apply to this request."""
    idle = (*(() if request.tools else _ONLY_WITH_TOOLS), *(() if request.stream else ("stream_options",)))
    applying = {name: value for name, value in settings.items() if name not in idle}
    if request.step and "tool_choice" in applying:
        applying["tool_choice"] = _unforced(applying["tool_choice"])
    return applying


def _unforced(choice: Any) -> Any:
    """Return a `tool_choice` that forces no call. A model that must call a tool on every turn can never answer."""
    match choice:
        case {"type": "allowed_tools", "allowed_tools": dict(allowed)}:
            return choice | {"allowed_tools": allowed | {"mode": "auto"}}
        case {"type": "allowed_tools"}:
            return choice | {"mode": "auto"}
    return choice if choice == "none" else "auto"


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
