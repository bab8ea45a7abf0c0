"""AI agents that survive kill -9 and never repeat a side effect."""

import logging

from durable_agent import events
from durable_agent.agent import Agent, run_durable, run_durable_sync
from durable_agent.console import ConsolePrinter
from durable_agent.engine.limits import Limits
from durable_agent.engine.prompts import Attachment, ImageUrl
from durable_agent.errors import (
    ApprovalRequiredError,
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
    SideEffectRetryBlockedError,
    ToolTimeout,
    TransientError,
)
from durable_agent.journal.api import Journal
from durable_agent.models.chat import OpenAIChat
from durable_agent.models.fallback import FallbackModel
from durable_agent.models.protocol import Model, ModelRequest, Reply, ToolCall
from durable_agent.models.responses import OpenAIResponses
from durable_agent.records import Question, Release, Removal, RunInfo, RunResult, TimelineEntry, ToolOutcome, Usage
from durable_agent.tools.context import Done, NotDone, ToolContext
from durable_agent.tools.definition import Tool, tool
from durable_agent.tools.retry import Retry
from durable_agent.worker.api import RunHandle, Worker

__all__ = [
    "Agent",
    "ApprovalRequiredError",
    "Attachment",
    "ConsolePrinter",
    "ContextOverflowError",
    "DecisionError",
    "Done",
    "DurableAgentError",
    "FallbackModel",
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
    "Question",
    "Release",
    "Removal",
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
    "SideEffectRetryBlockedError",
    "TimelineEntry",
    "Tool",
    "ToolCall",
    "ToolContext",
    "ToolOutcome",
    "ToolTimeout",
    "TransientError",
    "Usage",
    "Worker",
    "events",
    "run_durable",
    "run_durable_sync",
    "tool",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
