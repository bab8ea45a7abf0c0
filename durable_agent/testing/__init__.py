"""Helpers for testing agents, workflows and tools.

    ScriptedModel, call    A model that follows a script, so that a test needs no model provider.
    crash_everywhere       Kills a run at every point, resumes it, and checks the outside world.
    tool_context           A `ToolContext` for calling a tool or a hook directly.
    skip_backoff           Makes retries happen at once.

To see how the crash test works, start with `crashes.py`. It runs each process through `victim.py`, which hooks into the
engine with `probes.py`.
"""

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
