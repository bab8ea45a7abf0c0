"""Hooks that turn off the retries of Bedrock's client, which no setting of Pydantic AI does.

They also note the credentials that are sent. The client may be the user's, so the hooks act only on requests that are
made inside `single_attempt`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from durable_agent import credentials

_signed: ContextVar[list[str] | None] = ContextVar("signed", default=None)


def is_client(client: object) -> bool:
    return hasattr(getattr(client, "meta", None), "events")


def watch(client: Any) -> None:
    """Install the hooks on a client. Doing so again changes nothing."""
    for event, hook in (("needs-retry", _decline_retry), ("before-send", _note_credentials)):
        client.meta.events.register_first(f"{event}.bedrock-runtime", hook, unique_id=f"durable-agent-{event}")


@contextmanager
def single_attempt() -> Iterator[list[str]]:
    """Turn off retries inside the block, and give a list that collects the credentials that are sent."""
    signed: list[str] = []
    token = _signed.set(signed)
    try:
        yield signed
    finally:
        _signed.reset(token)


def _decline_retry(**_: Any) -> bool | None:
    return None if _signed.get() is None else False  # botocore follows the first hook that does not answer None.


def _note_credentials(request: Any, **_: Any) -> None:
    if (signed := _signed.get()) is not None:
        headers = request.headers.items()
        signed += credentials.in_request((k, v.decode() if isinstance(v, bytes) else v) for k, v in headers)
