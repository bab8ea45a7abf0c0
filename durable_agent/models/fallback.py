"""Several models, of which the first that answers is used."""

import time

from durable_agent.checks import is_number, require
from durable_agent.errors import ContextOverflowError, ModelError, ModelRefusedError, PermanentError, TransientError
from durable_agent.logs import logger
from durable_agent.models.named import NamedModel
from durable_agent.models.protocol import Model, ModelRequest, Reply

log = logger(__name__)


class FallbackModel:
    """Moves on to the next model when one has failed, its own retries included.

    One that was down goes last for `cooldown` seconds, so that not every step waits out its retries.
    """

    def __init__(self, first: Model | str, *others: Model | str, cooldown: float = 30.0) -> None:
        for model in (first, *others):
            is_model = isinstance(model, str | Model) and not isinstance(model, type)
            require(is_model, "Each argument of FallbackModel", "a model's name or a Model", model)
        require(is_number(cooldown), "cooldown", "0 or more seconds", cooldown)
        self.models = tuple(NamedModel(model) if isinstance(model, str) else model for model in (first, *others))
        self.cooldown = cooldown
        self._down_until = [0.0] * len(self.models)

    def __repr__(self) -> str:
        return f"FallbackModel({', '.join(map(repr, self.models))})"

    async def complete(self, request: ModelRequest) -> Reply:
        stories, waits, now = [], [], time.monotonic()
        for n in sorted(range(len(self.models)), key=lambda n: self._down_until[n] > now):
            try:
                return await self.models[n].complete(request)
            except (ContextOverflowError, ModelRefusedError):
                raise  # The model is up. The engine compacts for the first, and the second is its answer.
            except (ModelError, TransientError, PermanentError) as error:
                stories.append(str(error))
                log.warning("%r failed: %s", self.models[n], error)
                if error.transient if isinstance(error, ModelError) else isinstance(error, TransientError):
                    waits.append(getattr(error, "retry_after", None) or 0)
                    self._down_until[n] = time.monotonic() + self.cooldown
            if request.sink:
                request.sink.discard()
        told = "Every model failed." + "".join(f"\n  {story}" for story in stories)
        # One model that is back is enough.
        raise ModelError(told, bool(waits), min(waits, default=0) or None)
