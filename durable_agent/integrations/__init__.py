"""Adapters for other libraries. Each needs its own extra to be installed, so none is imported here.

    pydantic_ai, openai_agents, langchain    Guards, which put another framework's tool calls under the guarantee.
    mcp                                      The tools of an MCP server, as tools of this engine.
    celery                                   An agent or a workflow as a Celery task.
    otel                                     OpenTelemetry spans and metrics.

The three guards share `guard.py`, which is the place to start reading them. A module whose name starts with `guard_`,
`mcp_` or `celery_` is an internal part of that adapter.
"""
