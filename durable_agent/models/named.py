"""Choosing the model for a plain string such as "gpt-5"."""

import os

from durable_agent.models.adapter import PydanticAIModel
from durable_agent.models.chat import OpenAIChat
from durable_agent.models.protocol import Model, ModelRequest, Reply
from durable_agent.models.responses import OpenAIResponses


class NamedModel:
    """The model that a plain name stands for.

    With `OPENAI_BASE_URL` set, every name goes to that server through Chat Completions, since even "mistral:7b" may be
    an Ollama name. Otherwise "provider:name" goes through Pydantic AI, and any other name to OpenAI's Responses API.
    """

    def __init__(self, name: str) -> None:
        self._chat = OpenAIChat(name)
        self._hosted: Model
        provider, colon, rest = self._chat.name.partition(":")
        if provider == "openai" and colon:
            self._hosted = OpenAIResponses(rest)
        else:  # OpenAI's fine-tuned models have names such as "ft:gpt-5:acme::id".
            self._hosted = PydanticAIModel(name) if colon and provider != "ft" else OpenAIResponses(name)

    def __repr__(self) -> str:
        return repr(self.chosen())

    async def complete(self, request: ModelRequest) -> Reply:
        return await self.chosen().complete(request)

    def chosen(self) -> Model:
        # The variable is read at each request, since agents are often defined before a .env file is loaded.
        return self._chat if os.getenv("OPENAI_BASE_URL") else self._hosted
