"""Helpers for testing agents: a scripted model, a crash at every point, and two aids for unit tests."""

from durable_agent.testing.crashes import crash_everywhere
from durable_agent.testing.report import CrashPoint, CrashReport, CrashTestError
from durable_agent.testing.scripted import ScriptedModel, call
from durable_agent.testing.unit import skip_backoff, tool_context

__all__ = [
    "CrashPoint",
    "CrashReport",
    "CrashTestError",
    "ScriptedModel",
    "call",
    "crash_everywhere",
    "skip_backoff",
    "tool_context",
]
