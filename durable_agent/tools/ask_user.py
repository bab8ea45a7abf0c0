"""A ready-made tool with which a model asks its user a question."""

from durable_agent.errors import PermanentError
from durable_agent.tools.definition import tool
from durable_agent.tools.waits import Ask


@tool(side_effect=False)
async def ask_user(question: str) -> Ask:
    """Ask the user one question and get their answer. Use it when you need a fact or a choice that only they have."""
    if not question.strip():
        raise PermanentError("The question is blank, so nobody was asked.")
    return Ask(question)
