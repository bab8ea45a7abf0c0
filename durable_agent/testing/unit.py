"""Helpers for ordinary unit tests of tools and hooks."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import anyio.lowlevel

from durable_agent import ToolContext
from durable_agent.tools import retry


def tool_context(
    *,
    run_id: str = "test",
    thread_id: str | None = None,
    tenant: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    attempt: int = 1,
    idempotency_key: str | None = None,
    deps: Any = None,
) -> ToolContext[Any]:
    """Return a `ToolContext` for calling a tool or a hook directly. The arguments become its fields.

    Each context has a new random `idempotency_key` unless it is given one.
    """
    return ToolContext(
        run_id=run_id,
        thread_id=thread_id,
        tenant=tenant,
        metadata=dict(metadata or {}),
        attempt=attempt,
        # A sandbox provider would answer a fixed key with what it stored for an earlier test.
        idempotency_key=f"test-{secrets.token_hex(16)}" if idempotency_key is None else idempotency_key,
        deps=deps,
    )


@contextmanager
def skip_backoff() -> Iterator[list[float]]:
    """Make tools and models retry without waiting, in the whole process, for the length of a `with` block.

    The block's value is a list, which collects the seconds of each wait that is skipped.
    """
    skipped: list[float] = []

    async def back_off(seconds: float) -> None:
        skipped.append(seconds)
        await anyio.lowlevel.checkpoint()

    original, retry.back_off = retry.back_off, back_off
    try:
        yield skipped
    finally:
        retry.back_off = original
