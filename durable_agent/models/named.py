"""What a plain string means as a model."""

from durable_agent.models.chat import OpenAIChat
from durable_agent.models.protocol import Model


def model_named(name: str) -> Model:
    """The model of that name at `OPENAI_BASE_URL`, or else at OpenAI."""
    return OpenAIChat(name)
