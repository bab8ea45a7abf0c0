"""The retry loop that all built-in models share, and the error that it raises when it gives up.

This is the only layer of retries. Those of the SDKs are turned off.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import urlsplit

from durable_agent import credentials
from durable_agent.checks import require
from durable_agent.logs import logger
from durable_agent.models.faults import Fault
from durable_agent.models.protocol import ModelRequest, Reply
from durable_agent.models.reasoning import RejectedReasoning
from durable_agent.models.sizes import with_estimate
from durable_agent.models.streams import Say
from durable_agent.text import printable, shorten
from durable_agent.tools import retry as retrying
from durable_agent.tools.retry import Retry

log = logger(__name__)

DEFAULT_RETRY = Retry()
Client = TypeVar("Client")


class Route(NamedTuple, Generic[Client]):
    """The client with which a provider is reached, and its address."""

    client: Client
    address: str
    """The host and path, without credentials or query, so that errors and the journal can show it."""


class ProviderModel(ABC, Generic[Client]):
    """The base of the built-in models. A subclass makes single attempts, and raises a `Fault` for one that fails."""

    system = "openai"
    """The kind of provider, as traces name it."""

    def __init__(self, name: str, stream: bool, retry: Retry) -> None:
        require(isinstance(name, str) and name.strip(), "The model's name", "text such as 'gpt-5'", name)
        require(isinstance(retry, Retry), "retry", "a Retry, such as Retry(attempts=5)", retry)
        require(isinstance(stream, bool), "stream", "True or False", stream)
        self.name = name.strip()
        self.stream = stream
        self.retry = retry
        self._rejected = RejectedReasoning()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    async def complete(self, request: ModelRequest) -> Reply:
        """Ask the provider for a whole reply, and retry temporary failures as `retry` allows.

        Raises:
            ContextOverflowError: The history is too long for the model.
            ModelRefusedError: The model, or the provider's content filter, refused to answer.
            ModelError: The request failed for any other reason. Its `transient` says whether a later try may work.
        """
        route = await self._route()
        if self.stream:
            request = replace(request, stream=True)
        failures = 0
        while True:
            sent = self._rejected.left_out_of(request)
            try:
                return self._signed(with_estimate(sent, await self._heard(route, sent)), route)
            except Fault as fault:
                if request.sink:
                    request.sink.discard()
                story = self._story(fault, route.address)
                # A changed request does not count as a retry. The loop still ends, since few changes are possible.
                if (fault.is_about_reasoning and self._rejected.add(sent)) or self._adapt(fault):
                    log.info("%s Asking again with that changed.", story)
                    continue
                failures += 1
                wait = fault.retry_after if fault.transient else None
                story += f" It asks for a wait of {wait:.0f} s." if wait else ""
                delay = self.retry.delay(failures, wait) if fault.transient else None
                gave_up = f" Gave up after {failures} attempts." if failures > 1 else ""
                error = fault.kind(story + gave_up, fault.transient, wait)
            # The error is raised outside the handler, so that no traceback has the SDK's unredacted exception.
            if delay is None:
                raise error
            log.info("%s Trying again in %.1f s.", story, delay)
            await retrying.back_off(delay)

    async def _heard(self, route: Route[Client], request: ModelRequest) -> Reply:
        """Make one attempt, and pass the reply's text to the request's sink if it is streamed."""
        said = False

        def say(text: str) -> None:
            nonlocal said
            if text and isinstance(text, str) and request.sink:
                said = True
                request.sink.text(text)

        reply = await self._attempt(route, request, say)
        if request.stream and not said:  # The server answered all at once.
            say(reply.text or "")
        return reply

    def _signed(self, reply: Reply, route: Route[Client]) -> Reply:
        """Return the reply with the name and host of the model that answered.

        A provider may name the version behind an alias, or the model that its router has chosen.
        """
        told = reply.model if reply.model and isinstance(reply.model, str) else self.name
        name = told if told.startswith(self.name) else f"{self.name} ({told})"
        # Only the host is kept, since some gateways have a token in their path.
        return replace(reply, model=name, host=route.address.partition("/")[0])

    def _story(self, fault: Fault, address: str) -> str:
        """Describe a fault for an error or the log, without any credentials."""
        detail = shorten(credentials.redact(fault.detail, *fault.secrets), 1000).rstrip(". ")
        story = f"Model {self.name!r} at {address} {fault.what}" + (f": {detail}." if detail else ".")
        return printable(f"{story} {fault.remedy}".rstrip())

    @abstractmethod
    async def _route(self) -> Route[Client]:
        """Return the route to the provider for the running event loop."""

    @abstractmethod
    async def _attempt(self, route: Route[Client], request: ModelRequest, say: Say) -> Reply:
        """Make one request, and return a whole reply or raise a `Fault`. Streamed text is passed to `say`."""

    def _adapt(self, fault: Fault) -> bool:
        """Change later requests if the fault says how, and return whether it did. Each change is made only once."""
        return False


def address_of(url: object) -> str:
    """Return a URL's host and path, without its scheme, credentials or query."""
    parts = urlsplit(str(url))
    return parts.netloc.rpartition("@")[2] + parts.path.rstrip("/")


def maker_of(name: str) -> str:
    """Return the suffix of an origin for a name like "google/gemini", or "" if the name has no maker.

    Reasoning means nothing to another maker's model behind the same router.
    """
    return f"#{name.partition('/')[0]}" if "/" in name else ""


def credentials_in(request: Any) -> list[str]:
    """Return the credentials in a request of the HTTP library, which may be None.

    A token that was fetched for this one request is known nowhere else.
    """
    sent = [*request.headers.multi_items(), *request.url.params.multi_items()] if request else []
    return credentials.in_request(sent)
