"""Helpers for testing agents without a provider."""

from durable_agent.testing.scripted import ScriptedModel, call

__all__ = ["ScriptedModel", "call"]
