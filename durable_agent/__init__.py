"""AI agents that survive kill -9 and never repeat a side effect.

To use the package, start with `tool`, `Agent` and `Journal`. For fixed steps in place of a model's choices, see
`workflow`, and for a single call, `run_tool`. Import them all from here.

To read the source, start with `policy.py`, which defines the project's words and holds the rules behind the guarantee.
Then follow one run:

    agent.py              `Agent.run` checks its keywords, and `launch.py` opens the journal.
    engine/ownership.py   Claims the run, so that only one caller executes it.
    engine/loop.py        Asks the model, and passes on the calls that it asks for.
    engine/calls/call.py  Takes one call to its outcome, asking the journal what to do next.
    actions.py            Makes that decision, inside a transaction of `journal/transitions/`.

The packages are:

    engine/        Executes runs.
    journal/       Stores runs in SQLite or PostgreSQL. `migrations/` holds the changes to its tables.
    tools/         Turns functions into tools.
    models/        Talks to model providers.
    worker/        Executes and resumes runs in the background.
    replay/        Tries new code on a recorded run.
    preflight/     Checks a deploy against the unfinished runs.
    cli/           The `durable-agent` command.
    inspector/     The web pages that show a journal.
    integrations/  Connects to other frameworks.
    testing/       Helps users test their own agents.
"""

import importlib
import logging
import sys
from typing import TYPE_CHECKING

if sys.platform == "win32":
    raise ImportError(
        "durable-agent does not run on Windows itself, because it needs POSIX file locks to tell which processes are "
        "alive. Run it under WSL 2 or in a Linux container, and keep the journal on the Linux file system."
    )

from durable_agent import events
from durable_agent.errors import (
    ApprovalRequiredError,
    CodeChangedError,
    ContextOverflowError,
    DecisionError,
    DurableAgentError,
    InvalidInputError,
    JournalError,
    LimitExceededError,
    ModelError,
    ModelRefusedError,
    NotAppliedError,
    PermanentError,
    RunBusyError,
    RunCancelledError,
    RunConflictError,
    RunNotFoundError,
    RunPausedError,
    RunWaitingError,
    SideEffectRetryBlockedError,
    StepFailedError,
    ToolTimeout,
    TransientError,
)
from durable_agent.journal.api import Journal
from durable_agent.journal.schema.keys import new_key
from durable_agent.records import Question, RunInfo, RunResult, ToolOutcome, Usage

if TYPE_CHECKING:
    from durable_agent.agent import Agent, run_durable, run_durable_sync
    from durable_agent.console import ConsolePrinter
    from durable_agent.direct import run_tool, run_tool_sync
    from durable_agent.engine.limits import Limits
    from durable_agent.engine.model.prompts import Attachment, ImageUrl
    from durable_agent.flow import Flow
    from durable_agent.models.adapter import PydanticAIModel
    from durable_agent.models.chat import OpenAIChat
    from durable_agent.models.fallback import FallbackModel
    from durable_agent.models.protocol import Model, ModelRequest, Reply, ToolCall
    from durable_agent.models.responses import OpenAIResponses
    from durable_agent.replay.results import Difference, Replay
    from durable_agent.tools.ask_user import ask_user
    from durable_agent.tools.context import Done, NotDone, ToolContext
    from durable_agent.tools.definition import Tool, tool
    from durable_agent.tools.receipts import receipts_table
    from durable_agent.tools.retry import Retry
    from durable_agent.tools.waits import Ask, WaitFor, WaitUntil
    from durable_agent.worker.api import RunHandle, Worker
    from durable_agent.workflows import Workflow, workflow

__all__ = [
    "Agent",
    "ApprovalRequiredError",
    "Ask",
    "Attachment",
    "CodeChangedError",
    "ConsolePrinter",
    "ContextOverflowError",
    "DecisionError",
    "Difference",
    "Done",
    "DurableAgentError",
    "FallbackModel",
    "Flow",
    "ImageUrl",
    "InvalidInputError",
    "Journal",
    "JournalError",
    "LimitExceededError",
    "Limits",
    "Model",
    "ModelError",
    "ModelRefusedError",
    "ModelRequest",
    "NotAppliedError",
    "NotDone",
    "OpenAIChat",
    "OpenAIResponses",
    "PermanentError",
    "PydanticAIModel",
    "Question",
    "Replay",
    "Reply",
    "Retry",
    "RunBusyError",
    "RunCancelledError",
    "RunConflictError",
    "RunHandle",
    "RunInfo",
    "RunNotFoundError",
    "RunPausedError",
    "RunResult",
    "RunWaitingError",
    "SideEffectRetryBlockedError",
    "StepFailedError",
    "Tool",
    "ToolCall",
    "ToolContext",
    "ToolOutcome",
    "ToolTimeout",
    "TransientError",
    "Usage",
    "WaitFor",
    "WaitUntil",
    "Worker",
    "Workflow",
    "ask_user",
    "events",
    "new_key",
    "receipts_table",
    "run_durable",
    "run_durable_sync",
    "run_tool",
    "run_tool_sync",
    "tool",
    "workflow",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())

# Reading a journal needs none of these, and the command line starts sooner without them.
_ON_FIRST_USE = {
    "direct": ("run_tool", "run_tool_sync"),
    "tools.receipts": ("receipts_table",),
    "tools.waits": ("Ask", "WaitFor", "WaitUntil"),
    "tools.ask_user": ("ask_user",),
    "agent": ("Agent", "run_durable", "run_durable_sync"),
    "flow": ("Flow",),
    "workflows": ("Workflow", "workflow"),
    "console": ("ConsolePrinter",),
    "engine.limits": ("Limits",),
    "engine.model.prompts": ("Attachment", "ImageUrl"),
    "models.adapter": ("PydanticAIModel",),
    "models.chat": ("OpenAIChat",),
    "models.fallback": ("FallbackModel",),
    "models.protocol": ("Model", "ModelRequest", "Reply", "ToolCall"),
    "models.responses": ("OpenAIResponses",),
    "replay.results": ("Difference", "Replay"),
    "tools.context": ("Done", "NotDone", "ToolContext"),
    "tools.definition": ("Tool", "tool"),
    "tools.retry": ("Retry",),
    "worker.api": ("RunHandle", "Worker"),
}

if not TYPE_CHECKING:  # With this function in sight, a type checker would accept any misspelt name.

    def __getattr__(name: str) -> object:
        for module, names in _ON_FIRST_USE.items():
            if name in names:
                globals()[name] = value = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
