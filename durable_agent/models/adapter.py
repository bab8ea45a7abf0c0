"""The adapter that makes any model of Pydantic AI a `Model`. It imports that library only when first asked."""

import sys
from typing import TYPE_CHECKING, Any, Protocol

from durable_agent.checks import require
from durable_agent.errors import ModelError
from durable_agent.models.attempts import DEFAULT_RETRY, ProviderModel, Route
from durable_agent.models.pools import Pool, client_of
from durable_agent.models.protocol import ModelRequest, Reply
from durable_agent.models.streams import Say
from durable_agent.tools.retry import Retry

if TYPE_CHECKING:
    from durable_agent.models.pydantic_ai.link import Link

_EXTRAS = ("anthropic", "bedrock", "cohere", "google", "groq", "huggingface", "mistral", "xai")
"""The extras of pydantic-ai-slim that install a provider's own SDK. The other providers use OpenAI's."""


class ForeignModel(Protocol):
    """A `pydantic_ai.models.Model`, as a type that can be named where that library is not installed."""

    @property
    def model_name(self) -> str: ...

    @property
    def system(self) -> str: ...


def is_pydantic_ai(model: object) -> bool:
    models = sys.modules.get("pydantic_ai.models")
    return isinstance(model, getattr(models, "Model", ()))  # Another thread may be in the middle of importing it.


class PydanticAIModel(ProviderModel["Link"]):
    """A model of Pydantic AI, with this package's retries and errors.

    `model=` accepts such a model or name directly. Wrap it in this class to set `stream` or `retry`, or to use such a
    name while `OPENAI_BASE_URL` is set.

    Args:
        model: A model object of Pydantic AI, or a name such as "anthropic:claude-sonnet-5-5".
        stream: True to stream replies, so that `on_event` gets text as it comes.
        retry: How often to try a request that fails in a way that may be temporary, and how long to wait.
    """

    def __init__(self, model: ForeignModel | str, *, stream: bool = False, retry: Retry = DEFAULT_RETRY) -> None:
        is_model = ":" in model if isinstance(model, str) else is_pydantic_ai(model)
        require(is_model, "model", 'a model of Pydantic AI, or a name such as "anthropic:claude-sonnet-5-5"', model)
        self.system, name = model.strip().split(":", 1) if isinstance(model, str) else (model.system, model.model_name)
        super().__init__(name, stream, retry)
        self._model: Any = model.strip() if isinstance(model, str) else model

    async def _route(self) -> Route["Link"]:
        link = await client_of(self, self._link)
        return Route(link, link.address)

    def _link(self, pool: Pool) -> "Link":
        try:
            from durable_agent.models.pydantic_ai.link import Link

            return Link(self._model, pool)
        except ImportError as error:
            extra = next((f"[{name}]" for name in _EXTRAS if name in self.system), "")
            raise ModelError(
                f"Model '{self.system}:{self.name}' needs a package that is missing or too old "
                f"({error.__cause__ or error}). Install it: pip install --upgrade 'pydantic-ai-slim{extra}'. "
                "If the name is one of a local server, set OPENAI_BASE_URL instead."
            ) from None

    async def _attempt(self, route: Route["Link"], request: ModelRequest, say: Say) -> Reply:
        return await route.client.ask(request, say)
