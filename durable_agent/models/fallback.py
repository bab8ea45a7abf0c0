"""Turning what is given as `model=` into a `Model`, and falling back from one model to the next."""

import sys
import time
from dataclasses import replace
from typing import Any, TypeAlias

from durable_agent.checks import is_number, require
from durable_agent.errors import ContextOverflowError, ModelError, ModelRefusedError, PermanentError, TransientError
from durable_agent.logs import logger
from durable_agent.models.adapter import ForeignModel, PydanticAIModel, is_pydantic_ai
from durable_agent.models.named import NamedModel
from durable_agent.models.protocol import Model, ModelRequest, Reply, name_of

log = logger(__name__)

AnyModel: TypeAlias = Model | ForeignModel | str


class FallbackModel:
    """A model that asks several models in order, and returns the reply of the first that answers.

    Each model uses up its own retries before the next is asked.

    Args:
        first: The preferred model, as anything that `model=` accepts.
        *others: The models to fall back on, in order.
        cooldown: The seconds for which a model goes last after a temporary failure, so that not every step waits out
            its retries.
    """

    def __init__(self, first: AnyModel, *others: AnyModel, cooldown: float = 30.0) -> None:
        require(is_number(cooldown), "cooldown", "0 or more seconds", cooldown)
        self.models = tuple(model_of(model, "Each argument of FallbackModel") for model in (first, *others))
        self.cooldown = cooldown
        self._down_until = [0.0] * len(self.models)

    def __repr__(self) -> str:
        return f"FallbackModel({', '.join(map(repr, self.models))})"

    async def complete(self, request: ModelRequest) -> Reply:
        """Return the reply of the first model that answers.

        Raises:
            ContextOverflowError: The history is too long for a model. The next one is not asked.
            ModelRefusedError: A model refused to answer. The next one is not asked.
            ModelError: Every model failed. The message gives each one's reason.
        """
        stories, waits, now = [], [], time.monotonic()
        for n in sorted(range(len(self.models)), key=lambda n: self._down_until[n] > now):
            try:
                reply = await self.models[n].complete(request)
                is_nameless = isinstance(reply, Reply) and not reply.model
                return replace(reply, model=name_of(self.models[n])) if is_nameless else reply
            except (ContextOverflowError, ModelRefusedError):
                raise  # The model is up. The engine compacts a history that overflows, and a refusal is an answer.
            except (ModelError, TransientError, PermanentError) as error:
                stories.append(str(error))
                log.warning("%r failed: %s", self.models[n], error)
                if error.transient if isinstance(error, ModelError) else isinstance(error, TransientError):
                    waits.append(getattr(error, "retry_after", None) or 0)
                    self._down_until[n] = time.monotonic() + self.cooldown
            if request.sink:
                request.sink.discard()
        told = "Every model failed." + "".join(f"\n  {story}" for story in stories)
        # The shortest wait is reported, since one model that is back is enough.
        raise ModelError(told, bool(waits), min(waits, default=0) or None)


def model_of(given: Any, field: str) -> Model:
    """Return the `Model` for anything that `model=` accepts. `field` names the argument in the error."""
    if is_pydantic_ai(given):
        # Pydantic AI's own fallback would ask its next model after a provider has stopped the run.
        theirs = sys.modules.get("pydantic_ai.models.fallback")
        is_several = theirs and isinstance(given, theirs.FallbackModel)
        return FallbackModel(*given.models) if is_several else PydanticAIModel(given)
    is_model = isinstance(given, str) or (callable(getattr(given, "complete", None)) and not isinstance(given, type))
    require(
        is_model and given, field, 'a name such as "gpt-5", a Model such as OpenAIChat, or one of Pydantic AI', given
    )
    return NamedModel(given) if isinstance(given, str) else given
