"""What a plain string means as a model."""

import os

from durable_agent.models.chat import OpenAIChat
from durable_agent.models.protocol import Model, ModelRequest, Reply
from durable_agent.models.responses import OpenAIResponses


class NamedModel:
    """The model of a name: through Chat Completions at `OPENAI_BASE_URL`, or else through Responses at OpenAI."""

    def __init__(self, name: str) -> None:
        self._chat, self._responses = OpenAIChat(name), OpenAIResponses(name)

    def __repr__(self) -> str:
        return repr(self.chosen())

    async def complete(self, request: ModelRequest) -> Reply:
        return await self.chosen().complete(request)

    def chosen(self) -> Model:
        # As late as the address is read: agents are often defined before a .env file is loaded.
        return self._chat if os.getenv("OPENAI_BASE_URL") else self._responses
