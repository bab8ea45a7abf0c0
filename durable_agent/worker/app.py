"""Where the agents' code is, for the commands that the command line and the inspector print."""

import os

from durable_agent.commands import ANY_APP

APP_VARIABLE = "DURABLE_AGENT_APP"


def app_words(app: str | None = None) -> list[str]:
    return ["--app", app or os.environ.get(APP_VARIABLE) or ANY_APP]
