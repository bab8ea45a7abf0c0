"""What a plain string means as a model."""

import os

from durable_agent.models.adapter import PydanticAIModel
from durable_agent.models.chat import OpenAIChat
from durable_agent.models.protocol import Model, ModelRequest, Reply
from durable_agent.models.responses import OpenAIResponses


class NamedModel:
    """The model of a name.

    With `OPENAI_BASE_URL` set, every name is asked there through Chat Completions, since "mistral:7b" is one of
    Ollama's. Otherwise "provider:name" goes through Pydantic AI, and any other name to OpenAI's Responses.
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
        # As late as the address is read: agents are often defined before a .env file is loaded.
        return self._chat if os.getenv("OPENAI_BASE_URL") else self._hosted
